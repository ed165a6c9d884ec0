// The primitives of portable.cpp for AVX-512 with VBMI2: Ice Lake, Zen 4 and later.
#ifdef __x86_64__
// GCC 12 warns of the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "segment.h"

#ifdef __clang__
#pragma clang attribute push(                                                                   \
    __attribute__((target("avx2,bmi,bmi2,f16c,lzcnt,popcnt,avx512f,avx512bw,avx512cd,avx512dq," \
                          "avx512vl,avx512vbmi,avx512vbmi2,avx512vpopcntdq"))),                 \
    apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,bmi,bmi2,f16c,lzcnt,popcnt,avx512f,avx512bw,avx512cd,avx512dq")
#pragma GCC target("avx512vl,avx512vbmi,avx512vbmi2,avx512vpopcntdq")
#endif

namespace sparsesync {
namespace {

#include "x86.inc"

__m512i load512(const void* at) { return _mm512_loadu_si512(at); }
void store512(void* at, __m512i value) { _mm512_storeu_si512(at, value); }

// Lane i holds i * step.
template <class T, int STEP = 1>
struct Ramp {
    alignas(LINE) T lanes[LINE / sizeof(T)] = {};

    constexpr Ramp() {
        for (unsigned i = 0; i < LINE / sizeof(T); ++i) lanes[i] = T(i * STEP);
    }
};

template <class T, int STEP = 1>
__m512i ramp() {
    static constexpr Ramp<T, STEP> RAMP;
    return load512(RAMP.lanes);
}

int list_bits(u32 word, u32 first, u32* out) {
    const __m512i low = _mm512_add_epi32(ramp<u32>(), _mm512_set1_epi32(first));
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(16));
    store512(out, _mm512_maskz_compress_epi32(u16(word), low));
    store512(out + popcount(u16(word)), _mm512_maskz_compress_epi32(u16(word >> 16), high));
    return popcount(word);
}

// Moves 64-bit lanes up, and fills with zeros.
template <int LANES>
__m512i shift_lanes(__m512i value) {
    return _mm512_alignr_epi64(value, _mm512_setzero_si512(), 8 - LANES);
}

// Field f of lane l holds the count of word 8f + l. This is where each word's count is.
struct WordOrder {
    alignas(LINE) u16 lanes[32] = {};

    constexpr WordOrder() {
        for (int w = 0; w < 32; ++w) lanes[w] = u16(w % 8 * 4 + w / 8);
    }
};
constexpr WordOrder WORD_ORDER;

u32 count_bits(RankedMask& mask) {
    constexpr u64 FIELDS = 0x0001000100010001;
    u64 total = 0;
    for (int half = 0; half < WORDS; half += 32) {
        // Four vectors of counts share one as 16-bit fields, so one prefix sum serves them all.
        __m512i counts = _mm512_setzero_si512();
        for (int f = 0; f < 4; ++f) {
            const __m512i eight = _mm512_popcnt_epi64(load512(mask.bits + half + 8 * f));
            counts = _mm512_or_si512(counts, _mm512_slli_epi64(eight, 16 * f));
        }
        __m512i sums = _mm512_add_epi64(counts, shift_lanes<1>(counts));
        sums = _mm512_add_epi64(sums, shift_lanes<2>(sums));
        sums = _mm512_add_epi64(sums, shift_lanes<4>(sums));
        const __m512i last = _mm512_alignr_epi64(sums, sums, 7);
        const u64 fields = _mm_cvtsi128_si64(_mm512_castsi512_si128(last));
        const u64 through = (fields + total) * FIELDS;
        sums = _mm512_sub_epi64(sums, counts);
        sums = _mm512_add_epi64(sums, _mm512_set1_epi64(through - fields));
        store512(mask.before + half, _mm512_permutexvar_epi16(load512(WORD_ORDER.lanes), sums));
        total = through >> 48;
    }
    return u32(total);
}

u32 word_of_rank(const RankedMask& mask, u32 rank) {
    const __m512i wanted = _mm512_set1_epi16(short(rank));
    return popcount(_mm512_cmpge_epu16_mask(wanted, load512(mask.before))) +
           popcount(_mm512_cmpge_epu16_mask(wanted, load512(mask.before + 32))) - 1;
}

void split_planes(const u8* classes, u64* planes) {
    const __m512i bytes = load512(classes);
    for (int b = 0; b < 4; ++b) {
        planes[b * WORDS] = _mm512_test_epi8_mask(bytes, _mm512_set1_epi8(char(1 << b)));
    }
}

template <class T>
i64 classify_vectors(const T* elements, i64 count, int shift, T mask, T floor, u8* classes) {
    if constexpr (sizeof(T) != 2) return 0;
    const __m512i by = _mm512_set1_epi16(short(shift)), even_bytes = ramp<u8, 2>();
    const __m512i masks = _mm512_set1_epi8(char(mask)), floors = _mm512_set1_epi8(char(floor));
    i64 i = 0;
    for (; i + 64 <= count; i += 64) {
        const __m512i low = _mm512_srlv_epi16(load512(elements + i), by);
        const __m512i high = _mm512_srlv_epi16(load512(elements + i + 32), by);
        const __m512i exponents = _mm512_permutex2var_epi8(low, even_bytes, high) & masks;
        const __m512i above = _mm512_subs_epu8(exponents, floors);
        store512(classes + i, _mm512_min_epu8(above, _mm512_set1_epi8(CLASSES - 1)));
    }
    return i;
}

// The odd words, moved to where a multiplication looks. This is done by the load unit.
__m512i load_odd(const void* at) {
    return _mm512_castps_si512(_mm512_movehdup_ps(_mm512_loadu_ps(at)));
}

using Vector = u64 __attribute__((vector_size(64)));

// Each lane has the products of two pairs of words, added up.
Vector word_products(const void* a, const void* b) {
    const __m512i even = _mm512_mul_epu32(load512(a), load512(b));
    return Vector(even) + Vector(_mm512_mul_epu32(load_odd(a), load_odd(b)));
}

#include "tiles.inc"

// Appends the lanes of `old` that differ from `now`, and returns their mask.
template <class T>
u64 keep_different(__m512i old, __m512i now, T* out) {
    u64 mask;
    if constexpr (sizeof(T) == 1) {
        mask = _mm512_cmpneq_epi8_mask(old, now);
        store512(out, _mm512_maskz_compress_epi8(mask, old));
    } else if constexpr (sizeof(T) == 2) {
        mask = _mm512_cmpneq_epi16_mask(old, now);
        store512(out, _mm512_maskz_compress_epi16(u32(mask), old));
    } else if constexpr (sizeof(T) == 4) {
        mask = _mm512_cmpneq_epi32_mask(old, now);
        store512(out, _mm512_maskz_compress_epi32(u16(mask), old));
    } else {
        mask = _mm512_cmpneq_epi64_mask(old, now);
        store512(out, _mm512_maskz_compress_epi64(u8(mask), old));
    }
    return mask;
}

// No branch depends on the data, so the loads never stop.
template <class T>
int list_differences(Stream<T> old_stream, Stream<T> new_stream, int count, i32 first,
                     i32* positions, T* values) {
    const T *const old = old_stream.elements, *const now = new_stream.elements;
    constexpr int LANES = LINE / sizeof(T), STRIDE = std::min(LANES, 32);
    u16 places[CHUNK + SLACK];
    __m512i next_places = ramp<u16>();
    i64 found = 0;
    const auto append = [&](__m512i a, __m512i b) {
        const u64 mask = keep_different(a, b, values + found);
        for (int lane = 0; lane < LANES; lane += STRIDE) {
            store512(places + found, _mm512_maskz_compress_epi16(u32(mask >> lane), next_places));
            next_places = _mm512_add_epi16(next_places, _mm512_set1_epi16(STRIDE));
            found += popcount(u32(mask >> lane));
        }
    };
    int at = 0;
    for (; at + LANES <= count; at += LANES) {
        if (at * sizeof(T) % Lookahead::STEP == 0) {
            old_stream.ahead.request();
            new_stream.ahead.request();
        }
        append(load512(old + at), load512(now + at));
    }
    if (at < count) {
        const u64 bytes = _bzhi_u64(~u64(0), (count - at) * sizeof(T));
        append(_mm512_maskz_loadu_epi8(bytes, old + at), _mm512_maskz_loadu_epi8(bytes, now + at));
    }
    for (i64 i = 0; i < found; i += 16) {
        const __m512i wide = _mm512_cvtepu16_epi32(load256(places + i));
        store512(positions + i, _mm512_add_epi32(wide, _mm512_set1_epi32(first)));
    }
    return int(found);
}

#include "planes.inc"
#include "kernels.inc"

}  // namespace
}  // namespace sparsesync

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const sparsesync::SegmentKernels& sparsesync::avx512_kernels(int width) {
    return kernels_of_width(width);
}
#endif
