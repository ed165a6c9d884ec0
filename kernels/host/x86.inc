// The primitives that AVX2 and AVX-512 share.

int popcount(u64 word) { return __builtin_popcountll(word); }

u32 select_bit(u64 word, u32 rank) { return u32(_tzcnt_u64(_pdep_u64(u64(1) << rank, word))); }

__m256i load256(const void* at) { return _mm256_loadu_si256(static_cast<const __m256i*>(at)); }
void store256(void* at, __m256i value) { _mm256_storeu_si256(static_cast<__m256i*>(at), value); }

void widen_float16(const u16* halves, int count, u32* floats) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + i));
        store256(floats + i, _mm256_castps_si256(_mm256_cvtph_ps(eight)));
    }
    for (; i < count; ++i) store(floats + i, _cvtsh_ss(halves[i]));
}

void narrow_to_float16(const u32* floats, int count, u16* halves) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        const __m256 eight = _mm256_castsi256_ps(load256(floats + i));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(halves + i),
                         _mm256_cvtps_ph(eight, _MM_FROUND_TO_NEAREST_INT));
    }
    for (; i < count; ++i) {
        halves[i] = _cvtss_sh(load<float>(floats + i), _MM_FROUND_TO_NEAREST_INT);
    }
}
