// The primitives of portable.cpp for AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "segment.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,bmi,bmi2,f16c,lzcnt,popcnt"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,bmi,bmi2,f16c,lzcnt,popcnt")
#endif

namespace sparsesync {
namespace {

#include "x86.inc"

u64 top_bits(__m256i low, __m256i high) {
    return u32(_mm256_movemask_epi8(low)) | u64(_mm256_movemask_epi8(high)) << 32;
}

// Two vectors of 16-bit lanes as one of bytes, in order.
__m256i pack_bytes(__m256i low, __m256i high) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xD8);
}

struct BitPlaces {
    u8 of[256][8] = {};

    constexpr BitPlaces() {
        for (int byte = 0; byte < 256; ++byte) {
            for (int bit = 0, count = 0; bit < 8; ++bit) {
                if (byte >> bit & 1) of[byte][count++] = u8(bit);
            }
        }
    }
};
constexpr BitPlaces BIT_PLACES;

int list_bits(u32 word, u32 first, u32* out) {
    int count = 0;
    for (int at = 0; at < 32; at += 8) {
        const u8 byte = u8(word >> at);
        const __m256i places = _mm256_cvtepu8_epi32(_mm_loadu_si64(BIT_PLACES.of[byte]));
        store256(out + count, _mm256_add_epi32(places, _mm256_set1_epi32(first + at)));
        count += popcount(byte);
    }
    return count;
}

u32 count_bits(RankedMask& mask) {
    u32 total = 0;
#pragma GCC unroll 16
    for (int w = 0; w < WORDS; ++w) {
        mask.before[w] = u16(total);
        total += popcount(mask.bits[w]);
    }
    return total;
}

template <class T>
i64 classify_vectors(const T* elements, i64 count, int shift, T mask, T floor, u8* classes) {
    if constexpr (sizeof(T) != 2) return 0;
    const __m128i by = _mm_cvtsi32_si128(shift);
    const __m256i masks = _mm256_set1_epi16(short(mask)), floors = _mm256_set1_epi8(char(floor));
    i64 i = 0;
#pragma GCC unroll 4
    for (; i + 32 <= count; i += 32) {
        const __m256i low = _mm256_srl_epi16(load256(elements + i), by) & masks;
        const __m256i high = _mm256_srl_epi16(load256(elements + i + 16), by) & masks;
        const __m256i exponents = _mm256_permute4x64_epi64(_mm256_packus_epi16(low, high), 0xD8);
        const __m256i above = _mm256_subs_epu8(exponents, floors);
        store256(classes + i, _mm256_min_epu8(above, _mm256_set1_epi8(CLASSES - 1)));
    }
    return i;
}

// The odd words, moved to where a multiplication looks. This is done by the load unit.
__m256i load_odd(const void* at) {
    return _mm256_castps_si256(_mm256_movehdup_ps(_mm256_loadu_ps(static_cast<const float*>(at))));
}

using Vector = u64 __attribute__((vector_size(32)));

// Each lane has the products of two pairs of words, added up.
Vector word_products(const void* a, const void* b) {
    const __m256i even = _mm256_mul_epu32(load256(a), load256(b));
    return Vector(even) + Vector(_mm256_mul_epu32(load_odd(a), load_odd(b)));
}

#include "tiles.inc"

// One bit for each of 64 elements, set where they are equal.
template <class T>
u64 equal_bits(const T* old, const T* now) {
    constexpr int LANES = 32 / sizeof(T);
    __m256i equal[64 / LANES];
    for (int v = 0; v < 64 / LANES; ++v) {
        const __m256i a = load256(old + v * LANES), b = load256(now + v * LANES);
        equal[v] = sizeof(T) == 1   ? _mm256_cmpeq_epi8(a, b)
                   : sizeof(T) == 2 ? _mm256_cmpeq_epi16(a, b)
                   : sizeof(T) == 4 ? _mm256_cmpeq_epi32(a, b)
                                    : _mm256_cmpeq_epi64(a, b);
    }
    if constexpr (sizeof(T) == 1) {
        return top_bits(equal[0], equal[1]);
    } else if constexpr (sizeof(T) == 2) {
        return top_bits(pack_bytes(equal[0], equal[1]), pack_bytes(equal[2], equal[3]));
    } else {
        u64 bits = 0;
        for (int v = 0; v < 64 / LANES; ++v) {
            const u64 lanes = sizeof(T) == 4 ? _mm256_movemask_ps(_mm256_castsi256_ps(equal[v]))
                                             : _mm256_movemask_pd(_mm256_castsi256_pd(equal[v]));
            bits |= lanes << v * LANES;
        }
        return bits;
    }
}

template <class T>
int list_differences(Stream<T> old_stream, Stream<T> new_stream, int count, i32 first,
                     i32* positions, T* values) {
    const T *const old = old_stream.elements, *const now = new_stream.elements;
    int found = 0, at = 0;
    for (; at + 64 <= count; at += 64) {
        if (at * sizeof(T) % Lookahead::STEP == 0) {
            old_stream.ahead.request((sizeof(T) + 3) / 4);
            new_stream.ahead.request((sizeof(T) + 3) / 4);
        }
        u64 mask = ~equal_bits(old + at, now + at);
        // Three are written whether or not they exist, which makes the branch below a rare one.
        i32* const out = positions + found;
        const int here = popcount(mask);
        u64 rest = mask;
        for (int i = 0; i < 3; ++i, rest = _blsr_u64(rest)) {
            out[i] = i32(first + at + _tzcnt_u64(rest));
        }
        if (rest) {
            const int low = list_bits(u32(mask), first + at, reinterpret_cast<u32*>(out));
            list_bits(u32(mask >> 32), first + at + 32, reinterpret_cast<u32*>(out + low));
        }
        found += here;
    }
    for (; at < count; ++at) {
        positions[found] = first + at;
        found += old[at] != now[at];
    }
    for (int i = 0; i < found; ++i) values[i] = old[positions[i] - first];
    return found;
}

#include "avx2_members.inc"
#include "kernels.inc"

}  // namespace
}  // namespace sparsesync

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const sparsesync::SegmentKernels& sparsesync::avx2_kernels(int width) {
    return kernels_of_width(width);
}
#endif
