// Makes one list of several steps' logs, a stretch of the segment at a time.
//
// The old values are laid out by position, the oldest last, and a mask says which there are. A
// weight is read only where two steps meet, since only there can one have been put back.

template <class T>
class Stretch {
public:
    static constexpr i64 LENGTH = (32 << 10) / sizeof(T);

    explicit Stretch(const Segment& now) : ahead_(now), reader_(now) {}

    // Takes the entries that lie in this stretch from the front of a step's log.
    void lay(Entries& log) {
        const i32* const positions = log.positions;
        const T* const values = reinterpret_cast<const T*>(log.values);
        const i64 count = log.count, from = from_;
        i64 n = 0;
        for (; n < count && positions[n] < from + LENGTH; ++n) {
            const u64 i = positions[n] - from, bit = u64(1) << i % 64;
            olds_[i] = values[n];
            again_[i / 64] |= changed_[i / 64] & bit;
            changed_[i / 64] |= bit;
        }
        log = {log.positions + n, log.values + n * sizeof(T), count - n, true};
    }

    // Lists what differs from the present values, returns how many do, and moves to the next.
    i64 list(i32* positions, T* values) {
        // Nearly every one of these reads is a cache miss, so all are requested first.
        const int repeats = drain(again_);
        for (int n = 0; n < repeats; ++n) {
            __builtin_prefetch(ahead_.at(from_ + found_[n]).address());
        }
        for (int n = 0; n < repeats; ++n) {
            const u32 i = found_[n];
            T present;
            Cursor<T>(reader_.at(from_ + i)).copy_to(&present, 1);
            changed_[i / 64] ^= u64(olds_[i] == present) << i % 64;
        }
        const int count = drain(changed_);
        for (int n = 0; n < count; ++n) {
            positions[n] = i32(from_ + found_[n]);
            values[n] = olds_[found_[n]];
        }
        from_ += LENGTH;
        return count;
    }

private:
    struct Seeker {
        Cursor<T> cursor;
        i64 position = 0;

        explicit Seeker(const Segment& segment) : cursor(segment) {}

        const Cursor<T>& at(i64 later) {
            cursor.skip(later - position);
            position = later;
            return cursor;
        }
    };

    // Moves a mask's bits to `found_`, and returns their number.
    int drain(u64* mask) {
        int count = 0;
        for (int w = 0; w < LENGTH / 64; ++w) {
            u64 bits = mask[w];
            mask[w] = 0;
            // Most words have a few bits or none. Writing that many regardless spares a branch.
            const int end = count + __builtin_popcountll(bits);
            do {
                for (int k = 0; k < 4; ++k, bits &= bits - 1) {
                    found_[count++] = u16(64 * w + __builtin_ctzll(bits | u64(1) << 63));
                }
            } while (bits);
            count = end;
        }
        return count;
    }

    Seeker ahead_, reader_;
    i64 from_ = 0;
    u64 changed_[LENGTH / 64] = {}, again_[LENGTH / 64] = {};
    T olds_[LENGTH];
    u16 found_[LENGTH + 4];
};

template <class T>
i64 merge_segment(const Segment& now, Entries* logs, i64 steps, const Entries& out) {
    const auto is_empty = [](const Entries& log) { return log.count == 0; };
    steps = std::remove_if(logs, logs + steps, is_empty) - logs;
    for (i64 step = 0; step < steps; ++step) require_ascending(logs[step], now.length);
    if (steps == 1) {
        std::memcpy(out.positions, logs->positions, logs->count * 4);
        std::memcpy(out.values, logs->values, logs->count * sizeof(T));
        return logs->count;
    }
    Stretch<T> stretch(now);
    i64 count = 0;
    for (i64 from = 0; from < now.length; from += stretch.LENGTH) {
        for (i64 step = steps - 1; step >= 0; --step) stretch.lay(logs[step]);
        count += stretch.list(out.positions + count, reinterpret_cast<T*>(out.values) + count);
    }
    return count;
}
