// Threads that sleep between jobs, and a way for their tasks to take turns.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "tables.h"

namespace sparsesync {

class Pool {
public:
    ~Pool() {
        {
            std::lock_guard lock(mutex_);
            stopping_ = true;
        }
        wake_.notify_all();
        for (std::thread& thread : threads_) thread.join();
    }

    // Runs job(0) here, and job(1) to job(threads - 1) on whichever helpers wake before it ends.
    // So a job must take its tasks from a shared queue, and busy cores delay nobody.
    void run(int threads, const std::function<void(int)>& job) {
        if (threads <= 1) return job(0);
        grow(threads - 1);
        std::unique_lock lock(mutex_);
        job_ = &job;
        seats_ = threads - 1;
        error_ = nullptr;
        lock.unlock();
        for (int i = 1; i < threads; ++i) wake_.notify_one();
        attempt(0);
        lock.lock();
        seats_ = 0;
        done_.wait(lock, [&] { return working_ == 0; });
        if (error_) std::rethrow_exception(error_);
    }

private:
    void grow(std::size_t helpers) {
        try {
            while (threads_.size() < helpers) {
                threads_.emplace_back([this] { serve(); });
#ifdef __linux__
                pthread_setname_np(threads_.back().native_handle(), "sparsesync-host");
#endif
            }
        } catch (const std::system_error&) {
            // At the system's limit on threads, those that exist do all the work.
        }
    }

    void serve() {
        std::unique_lock lock(mutex_);
        while (true) {
            wake_.wait(lock, [&] { return stopping_ || seats_ > 0; });
            if (stopping_) return;
            const int seat = seats_--;
            ++working_;
            lock.unlock();
            attempt(seat);
            lock.lock();
            if (--working_ == 0) done_.notify_one();
        }
    }

    void attempt(int seat) {
        try {
            (*job_)(seat);
        } catch (...) {
            std::lock_guard lock(mutex_);
            if (!error_) error_ = std::current_exception();
        }
    }

    std::mutex mutex_;
    std::condition_variable wake_, done_;
    std::vector<std::thread> threads_;
    const std::function<void(int)>* job_ = nullptr;
    std::exception_ptr error_;
    int seats_ = 0, working_ = 0;
    bool stopping_ = false;
};

// Lays the outputs of tasks end to end in task order, as their sizes become known.
// Tasks must start in order, so that each waits only for tasks that are already running.
class Turns {
public:
    struct Abandoned {};

    i64 claim(i64 task, i64 size) {
        std::unique_lock lock(mutex_);
        moved_.wait(lock, [&] { return next_ == task || abandoned_; });
        if (abandoned_) throw Abandoned();
        ++next_;
        end_ += size;
        moved_.notify_all();
        return end_ - size;
    }

    // For a task that failed, and so may never take its turn.
    void abandon() {
        std::lock_guard lock(mutex_);
        abandoned_ = true;
        moved_.notify_all();
    }

private:
    std::mutex mutex_;
    std::condition_variable moved_;
    i64 next_ = 0, end_ = 0;
    bool abandoned_ = false;
};

}  // namespace sparsesync
