// AVX-512 on AVX2, from SIMDe. The few instructions that it lacks are done on each half of a register.

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

typedef union {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
} wide;

typedef union {
    __m256i whole;
    __m128i halves[2];
} half_wide;

#define _mm512_cvtph_ps emulated_cvtph_ps
static inline __m512 _mm512_cvtph_ps(__m256i x) {
    half_wide in = {x};
    return (wide){.float_halves = {_mm256_cvtph_ps(in.halves[0]), _mm256_cvtph_ps(in.halves[1])}}.floats;
}

#define _mm512_cvtps_ph(x, mode)                                                                                       \
    _mm256_set_m128i(_mm256_cvtps_ph((wide){x}.float_halves[1], mode), _mm256_cvtps_ph((wide){x}.float_halves[0], mode))

#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
static inline __m512i _mm512_cvtepi8_epi32(__m128i x) {
    return (wide){.integer_halves = {_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))}}.integers;
}

#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
static inline __m512 _mm512_cvtepi32_ps(__m512i x) {
    const __m256i *in = (wide){.integers = x}.integer_halves;
    return (wide){.float_halves = {_mm256_cvtepi32_ps(in[0]), _mm256_cvtepi32_ps(in[1])}}.floats;
}

#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
static inline __m512i _mm512_cvtps_epi32(__m512 x) {
    const __m256 *in = (wide){x}.float_halves;
    return (wide){.integer_halves = {_mm256_cvtps_epi32(in[0]), _mm256_cvtps_epi32(in[1])}}.integers;
}

#undef _mm512_reduce_max_ps
#define _mm512_reduce_max_ps emulated_reduce_max_ps
static inline float _mm512_reduce_max_ps(__m512 x) {
    float lanes[16];
    _mm512_storeu_ps(lanes, x);
    for (int lane = 1; lane < 16; lane++)
        lanes[0] = lanes[lane] > lanes[0] ? lanes[lane] : lanes[0];
    return lanes[0];
}
