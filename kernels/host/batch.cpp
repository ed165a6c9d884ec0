#include "batch.h"

#include <atomic>

namespace sparsesync {
namespace {

// Waking a thread costs about as much as reading this many bytes.
constexpr i64 BYTES_PER_THREAD = 256 << 10;
// What a thread's lists may keep between calls, so that one huge batch is not paid for forever.
constexpr i64 KEPT_BYTES = 8 << 20;

void require(bool condition, const char* otherwise) {
    if (!condition) throw std::invalid_argument(otherwise);
}

// Returns the bytes that the segments cover. The addresses in the spans have to be trusted.
i64 check(const Views& views, i64 longest = MAX_SEGMENT_ELEMENTS) {
    i64 bytes = 0;
    for (const SegmentRow& row : views.segments) {
        require(row.span >= 0 && row.spans > 0 && row.spans <= views.spans.size - row.span,
                "a segment's spans are outside the span table");
        require(row.length > 0 && row.length <= longest, "a segment is empty or too long");
        bytes += row.length * views.element.width;
    }
    return bytes;
}

i64 check_for_digest(const Views& views) {
    return check(views, std::min(MAX_SEGMENT_ELEMENTS, MAX_SEGMENT_BYTES / views.element.width));
}

i64 check_pair(const Views& one, const Views& other) {
    require(one.size() == other.size() && one.element.width == other.element.width,
            "the two sides differ in their number of segments or in dtype");
    for (i64 i = 0; i < one.size(); ++i) {
        require(one[i].length == other[i].length, "the two sides differ in a segment's length");
    }
    check(one, INT32_MAX);
    return check(other, INT32_MAX);
}

// Returns the number of listed entries.
i64 check(const Changes& changes, i64 segments, int width) {
    require(changes.starts.size == segments && changes.counts.size == segments,
            "the changes are for another number of segments");
    const i64 entries = std::min(changes.positions.size, changes.values.size / width);
    i64 listed = 0;
    for (i64 i = 0; i < segments; ++i) {
        const i64 start = changes.starts[i], count = changes.counts[i];
        if (start == UNLISTED) continue;
        require(start >= 0 && count >= 0 && count <= entries - start,
                "a segment's changes are outside their tensors");
        listed += count;
    }
    return listed;
}

Entries entries_of(const Changes& changes, i64 i, int width) {
    const i64 start = changes.starts[i];
    if (start == UNLISTED) return {nullptr, nullptr, 0, false};
    return {changes.positions.data + start, changes.values.data + start * width, changes.counts[i],
            true};
}

// The part of check_records on which memory safety rests.
bool fits(const Record& record, i64 length, int width) {
    if (record.count > length) return false;
    if (record.form == PLAIN) return record.size == plain_size(record.count, width);
    if (record.form == COMPACT) return record.count > 0 && record.size >= HEADER_BYTES;
    return record.form == DENSE && record.count == 0 && record.size == length * width;
}

// Returns the entries that the jobs look at.
i64 check(Array<const OverlayJob> jobs) {
    i64 entries = 0;
    for (const OverlayJob& job : jobs) {
        require(job.ndim >= 1 && job.ndim <= MAX_DIMS, "a job has too few or too many dimensions");
        require(job.count >= 0, "a job has a negative count");
        entries += job.count;
    }
    return entries;
}

// Calls `work` with a value of the unsigned type that is `width` bytes wide.
template <class Work>
void with_width(int width, Work work) {
    switch (width) {
        case 1: return work(u8());
        case 2: return work(u16());
        case 4: return work(u32());
        case 8: return work(u64());
        default: throw std::invalid_argument("no dtype has this width");
    }
}

// Calls `visit(index, value, inside)` for each entry from `low` to `high`. The index is row-major
// in the part, and means something only if the entry is inside it.
template <class T, class Visit>
void each_entry(const OverlayJob job, Visit visit) {
    const i32* const positions = reinterpret_cast<const i32*>(job.positions);
    const T* const values = reinterpret_cast<const T*>(job.values);
    const int last = int(job.ndim) - 1;
    const i32* const end = positions + job.count;
    i64 i = std::lower_bound(positions, end, job.low - job.origin) - positions;
    const i64 stop = std::upper_bound(positions, end, job.high - job.origin) - positions;
    // Divisions are paid once for each row of the source box that has entries.
    while (i < stop) {
        i64 row = (job.origin + positions[i]) / job.shape[last], stride = job.extent[last];
        const i64 row_start = row * job.shape[last] - job.origin;
        const i64 row_end = row_start + job.shape[last], corner = row_start + job.corner[last];
        i64 part_row = 0;
        u64 columns = job.extent[last];
        for (int d = last - 1; d >= 0; --d) {
            const i64 place = (d ? row % job.shape[d] : row) - job.corner[d];
            if (place < 0 || place >= job.extent[d]) columns = 0;
            part_row += place * stride;
            stride *= job.extent[d];
            if (d) row /= job.shape[d];
        }
        do {
            const i64 column = positions[i] - corner;
            visit(part_row + column, values[i], u64(column) < columns);
        } while (++i < stop && positions[i] < row_end);
    }
}

}  // namespace

std::vector<NamedSet> instruction_sets() {
    std::vector<NamedSet> sets;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    // Every CPU that has AVX2 also has F16C and LZCNT, which older compilers cannot ask about.
    if (HAS("avx2") && HAS("bmi") && HAS("bmi2")) {
        if (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512cd") &&
            HAS("avx512vbmi") && HAS("avx512vbmi2") && HAS("avx512vpopcntdq")) {
            sets.push_back({"avx512", avx512_kernels});
        }
        sets.push_back({"avx2", avx2_kernels});
    }
#undef HAS
#endif
    sets.push_back({"portable", portable_kernels});
    return sets;
}

int Batches::seats_for(i64 tasks, i64 bytes) {
    const i64 seats = std::max<i64>(1, std::min({i64(threads), tasks, bytes / BYTES_PER_THREAD}));
    while (i64(scratch_.size()) < seats) scratch_.emplace_back();
    return int(seats);
}

template <class Task>
void Batches::each(i64 tasks, i64 bytes, Task task) {
    std::atomic<i64> next{0};
    pool_.run(seats_for(tasks, bytes), [&](int seat) {
        for (i64 i; (i = next++) < tasks;) task(i, scratch_[seat]);
    });
}

void Batches::digest(const Views& views, Array<u64> digests) {
    const SegmentKernels& kernels = kernels_(views.element.width);
    each(views.size(), check_for_digest(views),
         [&](i64 i, Scratch&) { digests[i] = kernels.digest(views[i]); });
}

void Batches::copy(const Views& source, const Views& target) {
    const SegmentKernels& kernels = kernels_(source.element.width);
    each(source.size(), check_pair(source, target),
         [&](i64 i, Scratch&) { kernels.copy(source[i], target[i]); });
}

i64 Batches::compare(const Views& old, const Views& now, bool advance, Array<const i64> most,
                     i64 room, Array<i64> starts, Array<i64> counts) {
    const SegmentKernels& kernels = kernels_(old.element.width);
    const int seats = seats_for(old.size(), check_pair(old, now));
    require(most.size == old.size(), "`most` is for another number of segments");
    room = std::max<i64>(room, 0);
    listings_.resize(old.size());
    for (Scratch& scratch : scratch_) scratch.listed = 0;

    std::atomic<i64> next{0}, spent{0};
    pool_.run(seats, [&](int seat) {
        Scratch& scratch = scratch_[seat];
        while (true) {
            // Read before the task is taken, `spent` counts only earlier segments. So the limit
            // is never too low, and the lists outgrow `room` by at most a segment for each thread.
            const i64 left = room - spent, i = next++;
            if (i >= old.size()) return;
            const i64 limit = std::min(most[i], left);
            const i64 count = kernels.compare(old[i], now[i], advance, limit, scratch);
            counts[i] = count;
            listings_[i] = {&scratch, scratch.listed};
            if (count <= limit) scratch.listed += count;
            if (count <= most[i]) spent += count;
        }
    });

    i64 listed = 0;
    for (i64 i = 0; i < old.size(); ++i) {
        const bool eligible = counts[i] <= most[i];
        if (eligible) room -= counts[i];
        starts[i] = counts[i] == 0 || (eligible && room >= 0) ? listed : UNLISTED;
        if (starts[i] != UNLISTED) listed += counts[i];
    }
    return listed;
}

void Batches::collect(const Changes& changes, int width) {
    const i64 listed = check(changes, listings_.size(), width);
    each(listings_.size(), listed * (4 + width), [&](i64 i, Scratch&) {
        const Entries out = entries_of(changes, i, width);
        const auto [from, at] = listings_[i];
        if (out.count == 0) return;
        std::memcpy(out.positions, from->positions.reserve<i32>(0) + at, out.count * 4);
        std::memcpy(out.values, from->values.reserve<u8>(0) + at * width, out.count * width);
    });
    listings_.clear();
    for (Scratch& scratch : scratch_) {
        scratch.positions.shrink_to(KEPT_BYTES);
        scratch.values.shrink_to(KEPT_BYTES);
    }
}

void Batches::pack(const Views& now, const Changes& changes, Form form, Array<u8> out,
                   Array<Record> records) {
    const int width = now.element.width;
    const SegmentKernels& kernels = kernels_(width);
    check(changes, now.size(), width);
    Turns turns;
    each(now.size(), check_for_digest(now), [&](i64 i, Scratch& scratch) {
        const auto claim = [&](i64 size) {
            const i64 at = turns.claim(i, aligned(size));
            require(aligned(size) <= out.size - at, "the bodies do not fit in `out`");
            std::fill(out.data + at + size, out.data + at + aligned(size), 0);
            return out.data + at;
        };
        try {
            const Entries old = entries_of(changes, i, width);
            records[i] = kernels.pack(now[i], old, form, std::cref(claim), scratch);
        } catch (const Turns::Abandoned&) {
            // The task that failed reports why.
        } catch (...) {
            turns.abandon();
            throw;
        }
    });
}

void Batches::unpack(const Views& base, Array<const Record> records, Array<const u8> data,
                     const Changes& changes, const Unpacked& out) {
    const int width = base.element.width;
    const SegmentKernels& kernels = kernels_(width);
    const i64 bytes = check_for_digest(base);
    require(records.size == base.size(), "the records are for another number of segments");
    std::vector<i64> bodies(base.size());
    i64 at = 0, entries = 0;
    for (i64 i = 0; i < base.size(); ++i) {
        const Record& record = records[i];
        require(fits(record, base[i].length, width), "a record does not fit its segment");
        require(record.size <= data.size - at, "the records describe more bytes than there are");
        bodies[i] = at;
        changes.starts[i] = record.form == DENSE ? UNLISTED : entries;
        changes.counts[i] = record.count;
        at += aligned(record.size);
        entries += record.count;
    }
    check(changes, base.size(), width);
    each(base.size(), bytes, [&](i64 i, Scratch& scratch) {
        const Decoded decoded = kernels.unpack(base[i], records[i], data.data + bodies[i],
                                               entries_of(changes, i, width), scratch);
        out.valid[i] = decoded.valid;
        out.base[i] = decoded.base;
        out.result[i] = decoded.result;
        out.shift[i] = decoded.shift;
        if (!decoded.valid) changes.starts[i] = UNLISTED;
    });
}

void Batches::swap(const Views& views, const Changes& changes, Array<Sums> shift) {
    const int width = views.element.width;
    const SegmentKernels& kernels = kernels_(width);
    check_for_digest(views);
    each(views.size(), check(changes, views.size(), width) * LINE, [&](i64 i, Scratch&) {
        shift[i] = kernels.swap(views[i], entries_of(changes, i, width));
    });
}

void Batches::trade(const Views& one, const Views& other) {
    const int width = one.element.width;
    const SegmentKernels& kernels = kernels_(width);
    each(one.size(), check_pair(one, other), [&](i64 i, Scratch& scratch) {
        const i64 length = one[i].length;
        const i64 address = reinterpret_cast<i64>(scratch.body.reserve<u8>(length * width));
        const Span span = {address, 0, length, 0, NO_CAST, 1, {length}, {1}};
        const Segment aside = {one.element, &span, 1, length};
        kernels.copy(one[i], aside);
        kernels.copy(other[i], one[i]);
        kernels.copy(aside, other[i]);
    });
}

void Batches::overlay(Array<const OverlayJob> jobs, int width) {
    with_width(width, [&](auto zero) {
        using T = decltype(zero);
        each(jobs.size, check(jobs) * LINE, [&](i64 i, Scratch&) {
            T* const part = reinterpret_cast<T*>(jobs[i].address);
            each_entry<T>(jobs[i], [&](i64 index, T value, bool inside) {
                if (inside) part[index] = value;
            });
        });
    });
}

void Batches::select(Array<const OverlayJob> jobs, int width, Array<i64> found) {
    require(found.size == jobs.size, "`found` is for another number of jobs");
    listings_.resize(jobs.size);
    for (Scratch& scratch : scratch_) scratch.listed = 0;
    with_width(width, [&](auto zero) {
        using T = decltype(zero);
        each(jobs.size, check(jobs) * (4 + width), [&](i64 i, Scratch& scratch) {
            const i64 first = scratch.listed, shift = jobs[i].address;
            i32* const positions = scratch.positions.reserve<i32>(first + jobs[i].count);
            T* const values = scratch.values.reserve<T>(first + jobs[i].count);
            i64 next = first;
            // An entry outside the part is overwritten by the next, which spares a branch.
            each_entry<T>(jobs[i], [&](i64 index, T value, bool inside) {
                positions[next] = i32(shift + index);
                values[next] = value;
                next += inside;
            });
            listings_[i] = {&scratch, first};
            found[i] = next - first;
            scratch.listed = next;
        });
    });
}

void Batches::merge(const Views& now, Array<const Log> logs, const Changes& out) {
    const int width = now.element.width;
    const SegmentKernels& kernels = kernels_(width);
    const i64 steps = logs.size / std::max<i64>(now.size(), 1);
    require(logs.size == steps * now.size(), "the logs are for another number of segments");
    check(now);
    each(now.size(), check(out, now.size(), width) * LINE, [&](i64 i, Scratch& scratch) {
        Entries* const row = scratch.body.reserve<Entries>(steps);
        i64 total = 0;
        for (i64 step = 0; step < steps; ++step) {
            const auto [positions, values, count] = logs[i * steps + step];
            require(count >= 0, "a log has a negative count");
            row[step] = {reinterpret_cast<i32*>(positions), reinterpret_cast<u8*>(values), count,
                         true};
            total += count;
        }
        const Entries room = entries_of(out, i, width);
        require(room.count >= std::min(total, now[i].length), "a merged list has too little room");
        out.counts[i] = total ? kernels.merge(now[i], row, steps, room) : 0;
    });
}

}  // namespace sparsesync
