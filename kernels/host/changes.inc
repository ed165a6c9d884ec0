// Finding the changes between two segments, and applying them.

bool ascend_within(const i32* positions, i64 count, i64 length) {
    if (count == 0) return true;
    int disorder = 0;
    for (i64 i = 1; i < count; ++i) disorder |= positions[i] <= positions[i - 1];
    return !disorder && positions[0] >= 0 && positions[count - 1] < length;
}

void require_ascending(const Entries& entries, i64 length) {
    if (!ascend_within(entries.positions, entries.count, length)) {
        throw std::invalid_argument("the positions of changes do not ascend within their segment");
    }
}

template <class T>
int count_differences(Stream<T> old_stream, Stream<T> new_stream, int count) {
    constexpr int BLOCK = Lookahead::STEP / sizeof(T);
    const T *const old = old_stream.elements, *const now = new_stream.elements;
    // As narrow as the elements allow, so that the compiler keeps to one vector width.
    std::conditional_t<sizeof(T) == 1, u16, T> total = 0;
    int at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        old_stream.ahead.request();
        new_stream.ahead.request();
        for (int i = 0; i < BLOCK; ++i) total += old[at + i] != now[at + i];
    }
    for (; at < count; ++at) total += old[at] != now[at];
    return int(total);
}

template <class T>
i64 compare_segment(const Segment& old_segment, const Segment& new_segment, bool advance, i64 most,
                    Scratch& scratch) {
    // Shorter runs are cheaper to gather into a chunk than to compare one by one.
    constexpr i64 SHORT_RUN = 32;
    Panels old_panels, new_panels;
    Cursor<T> old_cursor(old_segment, advance ? nullptr : &old_panels);
    Cursor<T> new_cursor(new_segment, &new_panels);
    alignas(LINE) T old_buffer[CHUNK], new_buffer[CHUNK];
    i64 total = 0;
    for (i64 at = 0, n; at < old_segment.length; at += n) {
        n = std::min<i64>(CHUNK, old_segment.length - at);
        if (old_cursor.direct() >= SHORT_RUN) n = std::min(n, old_cursor.direct());
        if (new_cursor.direct() >= SHORT_RUN) n = std::min(n, new_cursor.direct());
        Cursor<T> writer = old_cursor;
        const Stream<T> old_stream = old_cursor.stream(n, old_buffer);
        const Stream<T> new_stream = new_cursor.stream(n, new_buffer);
        const T *const old = old_stream.elements, *const now = new_stream.elements;

        i32* positions = nullptr;
        int found;
        if (total <= most) {
            const i64 end = scratch.listed + total;
            positions = scratch.positions.reserve<i32>(end + n + SLACK) + end;
            T* const values = scratch.values.reserve<T>(end + n + SLACK) + end;
            found = list_differences(old_stream, new_stream, int(n), i32(at), positions, values);
        } else {
            found = count_differences(old_stream, new_stream, int(n));
        }
        total += found;

        if (!advance || found == 0) continue;
        if (positions && old != old_buffer && found < n / 16) {
            // Lines with no change stay clean, and are never written back to memory.
            T* const target = const_cast<T*>(old);
            for (int i = 0; i < found; ++i) target[positions[i] - at] = now[positions[i] - at];
        } else {
            writer.copy_from(now, n);
        }
    }
    return total;
}

template <class T>
Sums swap_segment(const Segment& segment, const Entries& entries) {
    // Nearly every change is a cache miss, so addresses are worked out and requested ahead.
    constexpr int AHEAD = 64;
    if (entries.count == 0) return {};
    require_ascending(entries, segment.length);
    const i32* const positions = entries.positions;
    T* const values = reinterpret_cast<T*>(entries.values);
    Cursor<T> cursor(segment);
    u8 *pending[AHEAD], *run = nullptr;
    i64 run_start = 0, run_end = 0, step = 0;
    Sums shift;
    for (i64 i = 0, count = entries.count; i < count + AHEAD; ++i) {
        u8*& address = pending[u64(i) % AHEAD];
        if (i >= AHEAD) {
            const T old = load<T>(address), now = values[i - AHEAD];
            store(address, now);
            values[i - AHEAD] = old;
            shift = shift + shift_of(positions[i - AHEAD], old, now);
        }
        if (i >= count) continue;
        if (positions[i] >= run_end) {
            cursor.skip(positions[i] - run_start);
            cursor.require_no_cast();
            run_start = positions[i];
            run_end = run_start + cursor.available(segment.length);
            run = cursor.address();
            step = cursor.step();
        }
        address = run + (positions[i] - run_start) * step;
        __builtin_prefetch(address, 0, 2);
    }
    return shift;
}
