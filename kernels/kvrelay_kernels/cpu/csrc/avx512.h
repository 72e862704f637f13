/* The primitives that both AVX-512 backends share. */
#include <immintrin.h>

#define LANES 16
#define REGISTERS 32
#define TILE_ROWS 6
#include "vector.h"

INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE shorts look_up(const uint16_t levels[32], shorts codes, int bits) {
    return (shorts)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)load(levels));
}
INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    const __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (uvec)_mm512_shuffle_epi8(repeated, (__m512i)indices);
}
