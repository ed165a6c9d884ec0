// The tables and constants of views.py, format.py and interface.py, as C++ sees them.
#pragma once

#include <cstddef>
#include <cstdint>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

namespace sparsesync {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

constexpr int MAX_DIMS = 8;
constexpr i64 MAX_SEGMENT_ELEMENTS = 1 << 20;
constexpr i64 MAX_SEGMENT_BYTES = 1 << 22;
constexpr i64 ALIGNMENT = 16;
constexpr int CLASSES = 12;
constexpr i64 HEADER_BYTES = 4 * (2 + CLASSES);
constexpr int TILE_WORDS = 1024;
constexpr int TILE_BYTES = 4 * TILE_WORDS;
constexpr i64 UNLISTED = -1;

enum Form { PLAIN, COMPACT, DENSE };
enum Cast { NO_CAST, FLOAT32, FLOAT16, BFLOAT16 };

struct Span {
    i64 address, first, count, position, cast, ndim, shape[MAX_DIMS], strides[MAX_DIMS];
};

struct SegmentRow {
    i64 span, spans, length;
};

struct OverlayJob {
    i64 positions, values, count, origin, low, high, address, ndim;
    i64 shape[MAX_DIMS], corner[MAX_DIMS], extent[MAX_DIMS];
};

struct Log {
    i64 positions, values, count;
};

struct __attribute__((packed)) Record {
    u8 form;
    u32 size, count;
    u64 base, result;
};

struct Element {
    int width, exponent_shift, exponent_bits;
    int cast;  // this dtype as a Cast, if it is one
    // The bfloat16 that torch makes of a NaN, which depends on its build and on the source.
    u16 nan_of_float32, nan_of_float16;
};

struct Sums {
    u64 first = 0, second = 0;

    Sums operator+(Sums other) const { return {first + other.first, second + other.second}; }
    Sums operator-(Sums other) const { return {first - other.first, second - other.second}; }
};

constexpr i64 aligned(i64 size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
constexpr i64 plain_values_at(i64 count) { return (count + count % 2) * 4; }
constexpr i64 plain_size(i64 count, i64 width) { return plain_values_at(count) + count * width; }

constexpr u64 mix(u64 value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
    value = (value ^ value >> 27) * 0x94D049BB133111EB;
    return value ^ value >> 31;
}

constexpr u64 fold(Sums sums, i64 length) { return mix(mix(sums.first + length) + sums.second); }

struct Keys {
    static constexpr int TILES = MAX_SEGMENT_BYTES / TILE_BYTES;
    alignas(64) u32 word[2][TILE_WORDS] = {};
    u64 tile[TILES][2] = {};

    constexpr Keys() {
        for (int s = 0; s < 2; ++s) {
            for (int j = 0; j < TILE_WORDS; ++j) word[s][j] = u32(key(1 + s * TILE_WORDS + j));
            for (int t = 0; t < TILES; ++t) tile[t][s] = key((u64(1) << 32) + s * TILES + t);
        }
    }

    static constexpr u64 key(u64 step) { return mix(step * 0x9E3779B97F4A7C15) | 1; }
};

inline constexpr Keys KEYS;

}  // namespace sparsesync
