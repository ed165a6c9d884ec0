// Reading and writing a segment's elements, whatever their strides and dtype in memory.

u16 round_to_bfloat16(u32 bits, u16 nan) {
    const u32 rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return u16(i32(bits & 0x7FFFFFFF) > 0x7F800000 ? nan : rounded);
}

constexpr int CAST_BLOCK = 64;

// Converts up to CAST_BLOCK contiguous floats to the element's dtype, by way of float32.
__attribute__((always_inline)) inline void convert(const void* __restrict source, int cast,
                                                   int count, const Element& element,
                                                   void* __restrict target) {
    u32 buffer[CAST_BLOCK];
    const u32* floats = static_cast<const u32*>(source);
    if (cast != FLOAT32) {
        const u16* const halves = static_cast<const u16*>(source);
        if (cast == FLOAT16) {
            widen_float16(halves, count, buffer);
        } else {
            for (int i = 0; i < count; ++i) buffer[i] = u32(halves[i]) << 16;
        }
        floats = buffer;
    }
    u16* const halves = static_cast<u16*>(target);
    if (element.cast == FLOAT32) {
        std::memcpy(target, floats, 4 * count);
    } else if (element.cast == FLOAT16) {
        narrow_to_float16(floats, count, halves);
    } else {
        const u16 nan = cast == FLOAT16 ? element.nan_of_float16 : element.nan_of_float32;
        for (int i = 0; i < count; ++i) halves[i] = round_to_bfloat16(floats[i], nan);
    }
}

template <class T>
void gather(const u8* source, i64 step, i64 count, T* target) {
    for (i64 i = 0; i < count; ++i) target[i] = load<T>(source + i * step);
}

// A row of a transposed box touches a line for every element. Readers therefore turn several rows
// at once into a contiguous panel. There are two, since a cursor moves on to the next panel while
// the end of the last is still in use.
class Panels {
public:
    static constexpr i64 MOST_BYTES = 512 << 10;

    // The elements of a column lie next to each other, and columns lie `step` bytes apart.
    template <class T>
    u8* fill(const u8* source, i64 step, i64 rows, i64 columns) {
        constexpr i64 BLOCK = LINE / sizeof(T);
        T* const panel = buffers_[turn_ ^= 1].reserve<T>(rows * columns);
        for (i64 column = 0; column < columns; column += BLOCK) {
            const i64 count = std::min(BLOCK, columns - column);
            T block[BLOCK][BLOCK];
            for (i64 i = 0; i < count; ++i) {
                const u8* const from = source + (column + i) * step;
                if (column + i + BLOCK < columns) __builtin_prefetch(from + BLOCK * step, 0, 2);
                for (i64 r = 0; r < rows; ++r) block[r][i] = load<T>(from + r * sizeof(T));
            }
            for (i64 row = 0; row < rows; ++row) {
                std::memcpy(panel + row * columns + column, block[row], count * sizeof(T));
            }
        }
        return reinterpret_cast<u8*>(panel);
    }

private:
    Buffer buffers_[2];
    int turn_ = 0;
};

// A place in a segment, which only moves forward. It always stands in a run: evenly spaced
// elements, up to the end of a span or of a row of its box.
template <class T>
class Cursor {
public:
    // A cursor with panels must only read.
    explicit Cursor(const Segment& segment, Panels* panels = nullptr)
        : element_(&segment.element),
          panels_(panels),
          span_(segment.spans),
          last_(segment.spans + segment.span_count - 1) {
        enter(0);
    }

    i64 run() const { return run_; }
    i64 step() const { return step_; }  // in bytes
    u8* address() const { return address_; }

    // How many elements from here can be used where they lie.
    i64 direct() const { return cast_ == NO_CAST && step_ == sizeof(T) ? run_ : 0; }

    // For `count` elements, `distance` bytes from here. A cast does its own prefetching.
    Lookahead lookahead(i64 distance, i64 count, bool by_pages = true) const {
        return {address_, distance, direct() ? count * step_ : 0, by_pages ? run_ * step_ : 0};
    }

    void require_no_cast() const {
        if (cast_ != NO_CAST) throw std::invalid_argument("a span with a cast cannot be written");
    }

    void skip(i64 count) {
        if (count >= run_) return enter(run_end_ - run_ + count);
        run_ -= count;
        address_ += count * step_;
    }

    // The next elements, where they lie or else in `buffer`.
    const T* read(i64 count, T* buffer) {
        if (direct() < count) return copy_to(buffer, count), buffer;
        const T* const elements = reinterpret_cast<const T*>(address_);
        skip(count);
        return elements;
    }

    // The same, for a loop that prefetches as it reads.
    Stream<T> stream(i64 count, T* buffer) {
        const Lookahead ahead = lookahead(PREFETCH_BYTES, count, streams_by_pages());
        return {read(count, buffer), ahead};
    }

    // The same for the next chunk, which is filled up with zeros if fewer elements are left.
    const T* read_chunk(i64 left, T* buffer) {
        if (left >= CHUNK) return read(CHUNK, buffer);
        copy_to(buffer, left);
        std::fill(buffer + left, buffer + CHUNK, 0);
        return buffer;
    }

    void copy_to(T* target, i64 count) {
        for (i64 n; count > 0; target += n, count -= n) {
            n = available(count);
            if (cast_ != NO_CAST) {
                convert_to(target, n);
            } else if (step_ == sizeof(T)) {
                std::memcpy(target, address_, n * sizeof(T));
            } else {
                gather(address_, step_, n, target);
            }
            skip(n);
        }
    }

    void copy_from(const T* source, i64 count) {
        for (i64 n; count > 0; source += n, count -= n) {
            n = available(count);
            require_no_cast();
            if (step_ == sizeof(T)) {
                std::memcpy(address_, source, n * sizeof(T));
            } else {
                u8* const target = address_;
                for (i64 i = 0, step = step_; i < n; ++i) store(target + i * step, source[i]);
            }
            skip(n);
        }
    }

    // How many of the next `count` elements are in this run.
    i64 available(i64 count) const {
        if (run_ == 0) throw std::invalid_argument("a segment is longer than its spans");
        return std::min(count, run_);
    }

private:
    static int width_of(i64 cast) { return cast == NO_CAST ? sizeof(T) : cast == FLOAT32 ? 4 : 2; }

    // Moves to an offset from the start of the current span, which may lie in a later one.
    void enter(i64 offset) {
        for (; offset >= span_->count; ++span_) {
            if (span_ == last_) {
                run_ = 0;
                run_end_ = offset;
                return;
            }
            offset -= span_->count;
        }
        const Span& span = *span_;
        if (span.ndim < 1 || span.ndim > MAX_DIMS || (span.cast && element_->cast == NO_CAST)) {
            throw std::invalid_argument("a span's dimensions or cast are out of range");
        }
        const int last = int(span.ndim) - 1;
        i64 index = span.first + offset, elements = 0;
        run_ = span.count - offset;
        for (int d = last; d > 0; --d) {
            const i64 place = index % span.shape[d];
            if (d == last) run_ = std::min(run_, span.shape[d] - place);
            elements += place * span.strides[d];
            index /= span.shape[d];
        }
        elements += index * span.strides[0];
        cast_ = int(span.cast);
        step_ = span.strides[last] * width_of(cast_);
        address_ = reinterpret_cast<u8*>(span.address + elements * width_of(cast_));
        if (panels_ && last > 0 && span.strides[last - 1] == 1 && run_ == span.shape[last]) {
            const i64 height = span.shape[last - 1], row = (span.first + offset) / run_ % height;
            take_rows(std::min(height - row, (span.count - offset) / run_));
        }
        run_end_ = offset + run_;
    }

    // Makes one run of this row and some of the whole rows that follow it in a transposed box.
    void take_rows(i64 rows) {
        const i64 width = width_of(cast_);
        rows = std::min({rows, LINE / width, Panels::MOST_BYTES / (run_ * width)});
        if (rows < 4 || run_ * width < LINE) return;
        address_ = cast_ == NO_CAST ? panels_->fill<T>(address_, step_, rows, run_)
                   : width == 4     ? panels_->fill<u32>(address_, step_, rows, run_)
                                    : panels_->fill<u16>(address_, step_, rows, run_);
        step_ = width;
        run_ *= rows;
    }

    void convert_to(T* target, i64 count) const {
        const int width = width_of(cast_);
        const int cast = cast_;
        const Element element = *element_;
        const u8* const source = address_;
        i64 done = 0;
        if (step_ == width) {
            Lookahead ahead(source, PREFETCH_BYTES, count * width, run_ * width);
            for (; done + CAST_BLOCK <= count; done += CAST_BLOCK) {
                ahead.request();
                convert(source + done * width, cast, CAST_BLOCK, element, target + done);
            }
        }
        for (; done < count; done += CAST_BLOCK) {
            const int n = int(std::min<i64>(CAST_BLOCK, count - done));
            u32 packed[CAST_BLOCK];
            if (width == 4) {
                gather(source + done * step_, step_, n, packed);
            } else {
                gather(source + done * step_, step_, n, reinterpret_cast<u16*>(packed));
            }
            convert(packed, cast, n, element, target + done);
        }
    }

    const Element* element_;
    Panels* panels_;
    const Span *span_, *last_;
    u8* address_ = nullptr;
    i64 step_ = 0, run_ = 0;
    i64 run_end_ = 0;  // as an offset in the span
    int cast_ = NO_CAST;
};

template <class T>
void copy_segment(const Segment& source, const Segment& target) {
    Panels panels;
    Cursor<T> from(source, &panels), to(target);
    alignas(LINE) T buffer[CHUNK];
    for (i64 left = source.length, n; left > 0; left -= n) {
        n = std::min(left, to.direct());
        if (n > 0) {
            from.copy_to(reinterpret_cast<T*>(to.address()), n);
            to.skip(n);
        } else {
            n = std::min<i64>(left, CHUNK);
            to.copy_from(from.read(n, buffer), n);
        }
    }
}
