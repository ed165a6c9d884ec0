// The Kernels protocol of interface.py over raw tables: a batch is checked, then its segments are
// shared among threads. Tables that do not fit together throw std::invalid_argument.
#pragma once

#include <deque>
#include <vector>

#include "pool.h"
#include "segment.h"

namespace sparsesync {

template <class T>
struct Array {
    T* data;
    i64 size;

    T& operator[](i64 i) const { return data[i]; }
    T* begin() const { return data; }
    T* end() const { return data + size; }
};

struct Views {
    Element element;
    Array<const Span> spans;
    Array<const SegmentRow> segments;

    i64 size() const { return segments.size; }
    Segment operator[](i64 i) const {
        return {element, spans.data + segments[i].span, segments[i].spans, segments[i].length};
    }
};

struct Changes {
    Array<i32> positions;
    Array<u8> values;
    Array<i64> starts, counts;
};

struct Unpacked {
    Array<bool> valid;
    Array<u64> base, result;
    Array<Sums> shift;
};

struct NamedSet {
    const char* name;
    InstructionSet kernels;
};

// Those that this CPU runs, the fastest first.
std::vector<NamedSet> instruction_sets();

class Batches {
public:
    explicit Batches(InstructionSet kernels) : kernels_(kernels) {}

    int threads = 1;  // at most; a small batch takes fewer

    void digest(const Views&, Array<u64> digests);
    void copy(const Views& source, const Views& target);
    // Fills `starts` and `counts`, and returns how many entries are listed. Once the caller has
    // made room for just that many, `collect` hands them over.
    i64 compare(const Views& old, const Views& now, bool advance, Array<const i64> most, i64 room,
                Array<i64> starts, Array<i64> counts);
    void collect(const Changes&, int width);
    void pack(const Views& now, const Changes&, Form, Array<u8> out, Array<Record> records);
    // The changes must have an entry for each one that the records count.
    void unpack(const Views& base, Array<const Record>, Array<const u8> data, const Changes&,
                const Unpacked&);
    void swap(const Views&, const Changes&, Array<Sums> shift);
    void trade(const Views& one, const Views& other);
    void overlay(Array<const OverlayJob>, int width);
    // Counts each job's entries. As after `compare`, `collect` hands them over.
    void select(Array<const OverlayJob>, int width, Array<i64> found);
    // Each segment has a row of logs. Its count in `out` is its room, and becomes what it used.
    void merge(const Views& now, Array<const Log>, const Changes& out);

private:
    struct Listing {
        Scratch* scratch;
        i64 at;
    };

    int seats_for(i64 tasks, i64 bytes);
    template <class Task>
    void each(i64 tasks, i64 bytes, Task task);

    InstructionSet kernels_;
    std::deque<Scratch> scratch_;    // one for each seat in the pool
    std::vector<Listing> listings_;  // where `compare` or `select` left each list
    Pool pool_;
};

}  // namespace sparsesync
