// The kernels for AVX-512 with VNNI. A vector is one register.

#include "kernels.h"

#if defined(__x86_64__)

#if defined(LLMC_EMULATE_AVX512)
#include "emulated_avx512.h"
#else
#include <immintrin.h>
#endif

#include <string.h>

#define PRODUCT_VECTORS(rows) 4
enum { TILE_INPUTS = 8, TILE_VECTORS = 2 };

typedef __m512 vf;
typedef __m512i vi, vb, vx;

ALWAYS_INLINE vf vf_set(float x) { return _mm512_set1_ps(x); }
ALWAYS_INLINE vf vf_load(const float *x) { return _mm512_loadu_ps(x); }
ALWAYS_INLINE vf vf_add(vf a, vf b) { return _mm512_add_ps(a, b); }
ALWAYS_INLINE vf vf_sub(vf a, vf b) { return _mm512_sub_ps(a, b); }
ALWAYS_INLINE vf vf_mul(vf a, vf b) { return _mm512_mul_ps(a, b); }
ALWAYS_INLINE vf vf_div(vf a, vf b) { return _mm512_div_ps(a, b); }
ALWAYS_INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
ALWAYS_INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
ALWAYS_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE vf vf_abs(vf x) { return _mm512_abs_ps(x); }
ALWAYS_INLINE vf vf_as_exponent(vf x) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23)); }
ALWAYS_INLINE vf vf_load_halves(const void *x) { return _mm512_cvtph_ps(_mm256_loadu_si256(x)); }
ALWAYS_INLINE vf vf_load_bytes(const void *x) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(x))); }
ALWAYS_INLINE void vf_store(float *out, vf x) { _mm512_storeu_ps(out, x); }

ALWAYS_INLINE vf vf_flip_sign(vf x, vf by) {
    vi signs = _mm512_and_si512(_mm512_castps_si512(by), _mm512_set1_epi32(INT32_MIN));
    return _mm512_castsi512_ps(_mm512_xor_si512(_mm512_castps_si512(x), signs));
}

ALWAYS_INLINE void vf_store_halves(void *out, vf x) {
    _mm256_storeu_si256(out, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE void vf_store_bytes(void *out, vf x) {
    _mm_storeu_si128(out, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}

ALWAYS_INLINE __m256 low_half(vf x) { return _mm512_castps512_ps256(x); }
ALWAYS_INLINE __m256 high_half(vf x) { return _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1)); }

ALWAYS_INLINE void vf_fold_sum(vf x, float four[4]) {
    __m256 eight = _mm256_add_ps(low_half(x), high_half(x));
    _mm_storeu_ps(four, _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)));
}

ALWAYS_INLINE float vf_largest(vf x) { return _mm512_reduce_max_ps(x); }

// The instruction takes unsigned weights, so 4-bit ones keep their 8, and 8-bit ones gain 128.
ALWAYS_INLINE vb vb_load(const uint8_t *stored) { return _mm512_loadu_si512(stored); }
ALWAYS_INLINE vb vb_low(vb bytes) { return _mm512_and_si512(bytes, _mm512_set1_epi8(15)); }
ALWAYS_INLINE vb vb_high(vb bytes) { return vb_low(_mm512_srli_epi16(bytes, 4)); }
ALWAYS_INLINE vb vb_whole(vb bytes) { return _mm512_xor_si512(bytes, _mm512_set1_epi8(INT8_MIN)); }
ALWAYS_INLINE int32_t dot_offset(int32_t front, int32_t back) { return -8 * (front + back); }

ALWAYS_INLINE vi vi_start(int32_t offset, bool wide) {
    return wide ? _mm512_slli_epi32(_mm512_set1_epi32(offset), 4) : _mm512_set1_epi32(offset);
}

ALWAYS_INLINE vx vx_load(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, sizeof word);
    return _mm512_set1_epi32(word);
}

ALWAYS_INLINE vi vi_dot(vi dots, vb weights, vx four, bool wide) {
    (void)wide;
    return _mm512_dpbusd_epi32(dots, weights, four);
}

ALWAYS_INLINE vf vi_finish(vi dots, bool wide) {
    (void)wide;
    return _mm512_cvtepi32_ps(dots);
}

#include "floats.inc"
#include "integers.inc"

const kernel_set avx512_kernels = KERNEL_SET("avx512");

#endif
