/* Included ahead of every source, this runs the AVX-512 backends on a CPU with only AVX2: their
 * 16-lane code is compiled as it is, and their intrinsics become plain loops. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define EMULATED_VECTORS
#define target(features) target("avx2,fma,f16c")
#define __builtin_cpu_supports(feature) 1

#define EMULATION static inline __attribute__((always_inline, target("")))

EMULATION __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

EMULATION __m512 emulated_max(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

EMULATION __m512 emulated_cvtph(__m256i halves) {
    __m512 wide = {0};
    for (int i = 0; i < 16; i++) wide[i] = _cvtsh_ss(((__v16hu)halves)[i]);
    return wide;
}

EMULATION __m512 emulated_dpbf16(__m512 sum, __m512bh a, __m512bh b) {
    __v16su x = (__v16su)a, y = (__v16su)b;
    sum = emulated_fmadd((__m512)(x & 0xffff0000), (__m512)(y & 0xffff0000), sum);
    return emulated_fmadd((__m512)(x << 16), (__m512)(y << 16), sum);
}

/* To nearest even. Denormals become zero, and a NaN stays one. */
EMULATION __m256i emulated_cvtne(__m512 x) {
    __v16hu narrow = {0};
    for (int i = 0; i < 16; i++) {
        const uint32_t bits = ((__v16su)x)[i], magnitude = bits & 0x7fffffff;
        narrow[i] = magnitude > 0x7f800000   ? bits >> 16 | 0x40
                    : magnitude < 0x00800000 ? (bits - magnitude) >> 16
                                             : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return (__m256i)narrow;
}

EMULATION __m512i emulated_dpbusd(__m512i sum, __m512i a, __m512i b) {
    __v16si out = (__v16si)sum;
    for (int i = 0; i < 64; i++) out[i / 4] += ((__v64qu)a)[i] * (int8_t)((__v64qu)b)[i];
    return (__m512i)out;
}

/* The rest are AVX2's instructions, on each half. */
union emulated_halves {
    __m512i whole;
    __m256i half[2];
};
#define ON_HALVES(instruction, a, b)                                               \
    ({                                                                             \
        union emulated_halves x = {a}, y = {b};                                    \
        for (int i = 0; i < 2; i++) x.half[i] = instruction(x.half[i], y.half[i]); \
        x.whole;                                                                   \
    })

EMULATION __m512i emulated_broadcast(__m128i quarter) {
    const __m256i half = _mm256_broadcastsi128_si256(quarter);
    return (union emulated_halves){.half = {half, half}}.whole;
}

EMULATION __m512i emulated_permute(__m512i index, __m512i table) {
    __v32hi found = (__v32hi)index;
    for (int i = 0; i < 32; i++) found[i] = ((__v32hi)table)[found[i] & 31];
    return (__m512i)found;
}

#define _mm512_permutexvar_epi16 emulated_permute
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_madd_epi16(a, b) ON_HALVES(_mm256_madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) ON_HALVES(_mm256_maddubs_epi16, a, b)
#define _mm512_shuffle_epi8(a, b) ON_HALVES(_mm256_shuffle_epi8, a, b)
#define _mm512_broadcast_i32x4 emulated_broadcast
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_max_ps emulated_max
#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_cvtneps_pbh emulated_cvtne
#define _mm512_cvtepu16_epi32(narrow) __builtin_convertvector((__v16hu)(narrow), __v16su)
#define _mm512_dpbf16_ps emulated_dpbf16
