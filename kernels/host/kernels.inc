// The work on one segment, for the primitives that the including file has defined.
// portable.cpp says what each primitive does.

#include "cursor.inc"
#include "digest.inc"
#include "changes.inc"
#include "merge.inc"
#include "classes.inc"
#include "encode.inc"
#include "decode.inc"

template <class T>
class Kernels final : public SegmentKernels {
public:
    u64 digest(const Segment& segment) const override { return digest_segment<T>(segment); }

    void copy(const Segment& source, const Segment& target) const override {
        copy_segment<T>(source, target);
    }

    i64 compare(const Segment& old, const Segment& now, bool advance, i64 most,
                Scratch& scratch) const override {
        return compare_segment<T>(old, now, advance, most, scratch);
    }

    Record pack(const Segment& now, const Entries& old, Form form, const Claim& claim,
                Scratch& scratch) const override {
        return pack_segment<T>(now, old, form, claim, scratch);
    }

    Decoded unpack(const Segment& base, const Record& record, const u8* body, const Entries& out,
                   Scratch& scratch) const override {
        return unpack_segment<T>(base, record, body, out, scratch);
    }

    Sums swap(const Segment& segment, const Entries& entries) const override {
        return swap_segment<T>(segment, entries);
    }

    i64 merge(const Segment& now, Entries* logs, i64 steps, const Entries& out) const override {
        return merge_segment<T>(now, logs, steps, out);
    }
};

template <class T>
constexpr Kernels<T> KERNELS;

const SegmentKernels& kernels_of_width(int width) {
    switch (width) {
        case 1: return KERNELS<u8>;
        case 2: return KERNELS<u16>;
        case 4: return KERNELS<u32>;
        case 8: return KERNELS<u64>;
        default: throw std::invalid_argument("no dtype has this width");
    }
}
