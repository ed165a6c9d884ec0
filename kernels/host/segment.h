// The seam between batches (batch.cpp) and the work on one segment.
//
// The work on one segment is written once, in the *.inc files, and compiled three times: each of
// portable.cpp, avx2.cpp and avx512.cpp defines a few primitives and then includes kernels.inc.
// They include this header before they turn their instructions on, so that no inline function
// shared between them, the standard library's included, is compiled for a newer CPU.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <new>
#include <stdexcept>
#include <type_traits>

#include "tables.h"

namespace sparsesync {

// Segments are read a chunk at a time: few enough elements that every stage finds the output of
// the one before in L1, and a whole number of digest tiles at every width.
constexpr int CHUNK = 4096;
constexpr int WORDS = CHUNK / 64;  // of a mask with one bit for each element of a chunk
constexpr int LINE = 64;
constexpr int SLACK = 64;  // entries past the end of a list that a vector store may overwrite
constexpr int PREFETCH_BYTES = 4096;  // how far ahead a loop that only streams asks for memory

// Memory that is kept between calls, and grows without losing its contents.
class Buffer {
public:
    Buffer() = default;
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { std::free(data_); }

    template <class T>
    T* reserve(i64 count) {
        const i64 bytes = count * i64(sizeof(T));
        if (bytes > size_) resize(std::max(bytes, size_ + size_ / 2));
        return static_cast<T*>(data_);
    }

    void shrink_to(i64 bytes) {
        if (size_ > bytes) resize(bytes);
    }

private:
    void resize(i64 bytes) {
        void* moved = std::realloc(data_, bytes);
        if (!moved) throw std::bad_alloc();
        data_ = moved;
        size_ = bytes;
    }

    void* data_ = nullptr;
    i64 size_ = 0;
};

// One thread's working memory. Only the first two outlive a segment.
struct Scratch {
    Buffer positions, values;  // what `compare` has listed in this batch
    i64 listed = 0;
    Buffer ranks, steps;  // in order of class
    Buffer classes;       // in order of position
    Buffer others;        // in order of position: the values on the other side of each change
    Buffer unsorted;      // what ranks are made from: ranks by position, or the places of ones
    Buffer body;
};

struct Segment {
    const Element& element;
    const Span* spans;
    i64 span_count, length;
};

// One segment's part of a Changes.
struct Entries {
    i32* positions;
    u8* values;
    i64 count;
    bool listed;
};

struct Decoded {
    bool valid;
    u64 base, result;
    Sums shift;
};

// Given the size of a body, returns where it goes. It is called exactly once for each segment.
using Claim = std::function<u8*(i64)>;

class SegmentKernels {
public:
    virtual u64 digest(const Segment&) const = 0;
    virtual void copy(const Segment& source, const Segment& target) const = 0;
    // Returns the count. If that is at most `most`, the changes lie in the scratch at `listed`.
    virtual i64 compare(const Segment& old, const Segment& now, bool advance, i64 most,
                        Scratch&) const = 0;
    virtual Record pack(const Segment& now, const Entries& old, Form, const Claim&,
                        Scratch&) const = 0;
    virtual Decoded unpack(const Segment& base, const Record&, const u8* body, const Entries& out,
                           Scratch&) const = 0;
    virtual Sums swap(const Segment&, const Entries&) const = 0;
    // Uses up `logs`, which are oldest first, and returns how many entries it wrote to `out`.
    virtual i64 merge(const Segment& now, Entries* logs, i64 steps, const Entries& out) const = 0;

protected:
    ~SegmentKernels() = default;
};

using InstructionSet = const SegmentKernels& (*)(int width);

const SegmentKernels& portable_kernels(int width);
const SegmentKernels& avx2_kernels(int width);
const SegmentKernels& avx512_kernels(int width);

// A mask over a chunk, with the number of bits set before each of its words.
struct alignas(LINE) RankedMask {
    u64 bits[WORDS];
    u16 before[WORDS];
};

template <class T>
T load(const void* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class T>
void store(void* at, T value) {
    std::memcpy(at, &value, sizeof value);
}

// Prefetches memory that a pass is about to read. The stages of the pass each request a share as
// they go, so that memory is busy while they compute.
//
// A long run is requested a block of four pages ahead, a line from each page in turn. Hardware
// prefetchers follow each page by itself, so this keeps more reads in flight than address order.
class Lookahead {
public:
    static constexpr int STEP = 4 * LINE;  // the bytes that one request covers

    // Covers `bytes`, starting `distance` past `base`, of a run that has `run_bytes` left.
    Lookahead(const void* base, i64 distance, i64 bytes, i64 run_bytes)
        : at_(reinterpret_cast<std::uintptr_t>(base) + distance),
          end_(at_ + bytes),
          long_run_(run_bytes >= 2 * BLOCK) {}

    // Left to itself, GCC makes this a call from the inner loops, which slows comparing by a fifth.
    __attribute__((always_inline)) void request(int steps = 1) {
        for (int i = 0; i < steps && at_ < end_; ++i, at_ += STEP) {
            const u64 next_block = at_ / BLOCK * BLOCK + BLOCK;
            const u64 first = long_run_ ? next_block + at_ % BLOCK / 4 : at_;
            const u64 stride = long_run_ ? PAGE : LINE;
            for (int line = 0; line < 4; ++line) {
                __builtin_prefetch(reinterpret_cast<const void*>(first + line * stride));
            }
        }
    }

    void finish() { request(INT32_MAX); }

private:
    static constexpr int PAGE = 4096, BLOCK = 4 * PAGE;

    u64 at_, end_;
    bool long_run_;
};

// Whether a loop that only streams asks by pages. On Zen 5, address order is a sixth faster.
inline bool streams_by_pages() {
#ifdef __x86_64__
    return !__builtin_cpu_is("amd");
#else
    return true;
#endif
}

template <class T>
struct Stream {
    const T* elements;
    Lookahead ahead;
};

}  // namespace sparsesync
