// Writing bodies. reference_codec.py is the specification, and docs/format.md explains it.

int bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

// Counts in lanes as narrow as the items, which spares the vectorised loop any widening.
template <class T, class Test>
u32 count_if(const T* items, i64 count, Test test) {
    constexpr i64 BLOCK = sizeof(T) == 1 ? 3 * LINE : 1 << 15;
    u32 total = 0;
    for (i64 at = 0; at < count; at += BLOCK) {
        T part = 0;
        for (i64 i = at, end = std::min(count, at + BLOCK); i < end; ++i) part += test(items[i]);
        total += u32(part);
    }
    return total;
}

// Appends bits, lowest first. It stores whole words, so it needs 8 bytes of slack.
class BitWriter {
public:
    static constexpr u32 MOST = 56;

    explicit BitWriter(u8* out) : out_(out) {}

    void put(u64 value, u32 bits) {
        pending_ |= value << filled_;
        filled_ += bits;
        store(out_, pending_);
        out_ += filled_ / 8;
        pending_ >>= filled_ & ~7u;
        filled_ %= 8;
    }

    void put_wide(u64 value, u32 bits) {
        if (bits <= MOST) return put(value, bits);
        put(u32(value), 32);
        put(value >> 32, bits - 32);
    }

    void put_unary(u32 run) {
        for (; __builtin_expect(run >= MOST, 0); run -= MOST) put(0, MOST);
        put(u64(1) << run, run + 1);
    }

private:
    u8* out_;
    u64 pending_ = 0;
    u32 filled_ = 0;
};

// The changes of one class in rank order, and the codes chosen for them.
template <class T>
struct ClassCode {
    u32* ranks;  // ranks[-1] can be written
    T* steps;
    u32 count, k = 0, mode = 0;
    i64 unary_bits = 0, tail_bits = 0;

    static bool is_down(T step) { return step >> (8 * sizeof(T) - 1); }
    static T size_of(T step) { return is_down(step) ? T(~step) : T(step - 1); }
    u32 gap(i64 i) const { return ranks[i] - ranks[i - 1] - 1; }

    void choose() {
        if (count == 0) return;
        ranks[-1] = u32(-1);
        const u64 gaps = ranks[count - 1] + 1 - count;
        k = std::max(bit_length((2 * gaps + count) / (2 * count)) - 1, 0);
        u32 runs = 0;
        T any = 0;
        for (i64 i = 0; i < count; ++i) runs += gap(i) >> k;
        for (i64 i = 0; i < count; ++i) any |= size_of(steps[i]);
        unary_bits = runs + count;
        if (any) choose_order(bit_length(any));
    }

    // At order j, a size of length l takes max(l - j, 0) + 1 unary bits and max(l - 1, j) more.
    // Both totals follow from how many sizes are longer than each j.
    void choose_order(int longest) {
        i64 excess = 0, best = INT64_MAX, best_excess = 0;
        for (int j = std::min(longest, 63); j >= 0; --j) {
            const T most = T((u64(1) << j) - 1);
            const u32 longer = count_if(steps, count, [=](T step) { return size_of(step) > most; });
            excess += longer;
            const i64 tails = i64(count) * j + excess - longer;
            if (j < 63 && excess + tails <= best) {
                best = excess + tails;
                best_excess = excess;
                tail_bits = tails;
                mode = j + 1;
            }
        }
        unary_bits += best_excess + count;
    }

    // Each takes and returns the writer by value, which keeps it in registers.
    BitWriter write_fixed(BitWriter out) const {
        const ClassCode code = *this;
        const auto field = [&](i64 i) {
            return low_bits(code.gap(i), code.k) | u64(is_down(code.steps[i])) << code.k;
        };
        const u32 bits = k + 1;
        i64 i = 0;
        for (; i + 2 <= code.count; i += 2) out.put(field(i) | field(i + 1) << bits, 2 * bits);
        if (i < code.count) out.put(field(i), bits);
        return out;
    }

    BitWriter write_gap_runs(BitWriter out) const {
        const ClassCode code = *this;
        for (i64 i = 0; i < code.count; ++i) out.put_unary(code.gap(i) >> code.k);
        return out;
    }

    BitWriter write_size_runs(BitWriter out) const {
        const ClassCode code = *this;
        for (i64 i = 0; code.mode && i < code.count; ++i) {
            out.put_unary(bit_length(u64(size_of(code.steps[i])) >> (code.mode - 1)));
        }
        return out;
    }

    BitWriter write_tails(BitWriter out) const {
        const ClassCode code = *this;
        for (i64 i = 0; code.tail_bits && i < code.count; ++i) {
            const u64 size = size_of(code.steps[i]);
            const u32 kept = std::max<u32>(bit_length(size >> 1), code.mode - 1);
            out.put_wide(low_bits(size, kept), kept);
        }
        return out;
    }
};

template <class T>
class CompactEncoder {
public:
    CompactEncoder(const Segment& segment, const Entries& old, Scratch& scratch)
        : segment_(segment),
          codec_(segment.element),
          positions_(old.positions),
          old_(reinterpret_cast<const T*>(old.values)),
          count_(old.count),
          scratch_(scratch) {}

    // The one pass over the segment. Returns its sums, and sets how the base's differ from them.
    Sums rank(Sums& shift) {
        low_ = window();
        u8* const classes = scratch_.classes.reserve<u8>(count_);
        codec_.classify(old_, count_, low_, classes);
        u32* const ranks = scratch_.ranks.reserve<u32>(count_ + CLASSES);
        T* const steps = scratch_.steps.reserve<T>(count_ + CLASSES);
        u32* const unsorted = scratch_.unsorted.reserve<u32>(count_);
        T* const now = scratch_.others.reserve<T>(count_);
        u32 counts[CLASSES], slots[CLASSES];
        for (u32 c = 0, end = 0; c < CLASSES; ++c) {
            counts[c] = count_if(classes, count_, [c](u8 other) { return other == u8(c); });
            slots[c] = end + 1;
            end = slots[c] + counts[c];
            codes_[c] = {ranks + slots[c], steps + slots[c], counts[c]};
        }

        ClassIndex index;
        i64 next = 0;
        const auto visit = [&](const T* chunk, i32 at, int count, Lookahead& ahead) {
            // Classes are those of the base, which differs from this chunk at the changes.
            index.classify(codec_, chunk, count, low_);
            const i64 end = index.reclassify(positions_, classes, next, count_, at + count);
            index.build<T>(counts, ahead);
            index.rank(chunk, positions_ + next, classes + next, end - next, unsorted + next,
                       now + next);
            next = end;
        };
        const Sums sums = scan<T, Members::DIGEST_SHARE>(segment_, visit);

        shift = shift_of(positions_, now, old_, count_);
        const Codec<T> codec = codec_;
        const T* const old = old_;
        const i64 count = count_;
        for (i64 i = 0; i < count; ++i) now[i] = T(codec.ordered(now[i]) - codec.ordered(old[i]));
        for (i64 i = 0; i < count; ++i) {
            const u32 slot = slots[classes[i]]++;
            ranks[slot] = unsorted[i];
            steps[slot] = now[i];
        }
        return sums;
    }

    // Chooses the codes, and returns the size of the body.
    i64 measure() {
        i64 bits = 0;
        for (ClassCode<T>& code : codes_) {
            code.choose();
            bits += i64(code.count) * (code.k + 1) + code.unary_bits + code.tail_bits;
        }
        return HEADER_BYTES + (bits + 31) / 32 * 4;
    }

    // The writer's slack would spill into the next body, which another thread may be writing,
    // so the bits are put together in the scratch.
    void write(u8* body, i64 size) const {
        u32 header[2 + CLASSES] = {low_, 0};
        for (int c = 0; c < CLASSES; ++c) {
            header[1] += u32(codes_[c].unary_bits);
            header[2 + c] = codes_[c].count | codes_[c].k << 21 | codes_[c].mode << 26;
        }
        u8* const stream = scratch_.body.reserve<u8>(size - HEADER_BYTES + 8);
        BitWriter out(stream);
        for (const ClassCode<T>& code : codes_) out = code.write_fixed(out);
        for (const ClassCode<T>& code : codes_) out = code.write_gap_runs(out);
        for (const ClassCode<T>& code : codes_) out = code.write_size_runs(out);
        for (const ClassCode<T>& code : codes_) out = code.write_tails(out);
        out.put(0, 0);  // clears the padding
        std::memcpy(body, header, HEADER_BYTES);
        std::memcpy(body + HEADER_BYTES, stream, size - HEADER_BYTES);
    }

private:
    // The lowest exponent of the window. The percentile is found a bit at a time, by counting.
    u32 window() const {
        T percentile = 0;
        for (T bit = T(codec_.exponent_mask + 1) / 2; bit; bit /= 2) {
            const T mask = T(codec_.exponent_mask << codec_.shift);
            const T least = T((percentile | bit) << codec_.shift);
            const u32 reached = count_if(old_, count_, [=](T v) { return T(v & mask) >= least; });
            if (reached > count_ / 1000) percentile |= bit;
        }
        return std::max(int(percentile) + 2 - CLASSES, 0);
    }

    const Segment& segment_;
    const Codec<T> codec_;
    const i32* const positions_;
    const T* const old_;
    const i64 count_;
    Scratch& scratch_;
    u32 low_ = 0;
    ClassCode<T> codes_[CLASSES] = {};
};

template <class T>
Record pack_dense(const Segment& now, const Entries& old, u8* body) {
    const T* const values = reinterpret_cast<const T*>(old.values);
    Sums shift;
    i64 i = 0;
    const Sums sums = scan<T>(now, [&](const T* chunk, i32 at, int count, Lookahead&) {
        std::memcpy(body + at * sizeof(T), chunk, count * sizeof(T));
        for (; i < old.count && old.positions[i] < at + count; ++i) {
            shift = shift + shift_of(old.positions[i], chunk[old.positions[i] - at], values[i]);
        }
    });
    const u32 size = u32(now.length * sizeof(T));
    return {DENSE, size, 0, fold(sums + shift, now.length), fold(sums, now.length)};
}

template <class T>
Record pack_plain(const Segment& now, const Entries& old, u8* body) {
    u8* const values = body + plain_values_at(old.count);
    if (old.count) std::memcpy(body, old.positions, 4 * old.count);
    std::fill(body + 4 * old.count, values, 0);
    Sums shift;
    const Sums sums = scan_under<T>(
        now, old, shift, [values](i64 i, T value) { store(values + i * sizeof(T), value); });
    const u32 size = u32(plain_size(old.count, sizeof(T)));
    return {PLAIN, size, u32(old.count), fold(sums + shift, now.length), fold(sums, now.length)};
}

template <class T>
Record pack_segment(const Segment& now, const Entries& old, Form form, const Claim& claim,
                    Scratch& scratch) {
    require_ascending(old, now.length);
    const i64 dense = now.length * sizeof(T), plain = plain_size(old.count, sizeof(T));
    const bool use_plain = old.listed && plain < dense && (form != DENSE || old.count == 0);
    const i64 to_beat = use_plain ? plain : dense;
    if (form == COMPACT && old.count > 0 && to_beat > HEADER_BYTES) {
        CompactEncoder<T> encoder(now, old, scratch);
        Sums shift;
        const Sums sums = encoder.rank(shift);
        if (const i64 size = encoder.measure(); size < to_beat) {
            encoder.write(claim(size), size);
            return {COMPACT, u32(size), u32(old.count), fold(sums + shift, now.length),
                    fold(sums, now.length)};
        }
    }
    u8* const body = claim(to_beat);
    return use_plain ? pack_plain<T>(now, old, body) : pack_dense<T>(now, old, body);
}
