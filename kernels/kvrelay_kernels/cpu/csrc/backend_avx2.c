#include "runtime.h"
#ifdef __x86_64__
#include <immintrin.h>

#define BACKEND backend_avx2
#define BACKEND_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define REGISTERS 16
#define TILE_ROWS 6
#define WIDENS_PANELS 1
#include "vector.h"

INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

/* A shuffle looks up 16 bytes, so the low and high bytes of a level take one each. A fifth bit of
 * the code is the sign. */
INLINE shorts look_up(const uint16_t levels[32], shorts codes, int bits) {
    const shorts table = (shorts)load(levels);
    const __m256i bytes = _mm256_packus_epi16((__m256i)(table & 255), (__m256i)(table >> 8));
    const __m256i lows = _mm256_permute4x64_epi64(bytes, 0x88), index = (__m256i)(codes & 15),
                  highs = _mm256_permute4x64_epi64(bytes, 0xdd);
    const shorts found = ((shorts)_mm256_shuffle_epi8(lows, index) & 255) |
                         (shorts)_mm256_shuffle_epi8(highs, index) << 8;
    return bits == 5 ? found | codes >> 4 << 15 : found;
}

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (uvec)_mm256_shuffle_epi8(twice, (__m256i)indices);
}

/* In assembly, for the same reason as fused_exact in tile.h. */
INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sum), "=&x"(products)
                     : "x"(a), "xm"(b));
    return sum;
}

#define HAS_DOT_BYTE_PAIRS
INLINE ivec dot_byte_pairs(ivec codes, ivec terms, ivec sum) {
    ivec products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                     : "+x"(sum), "=&x"(products)
                     : "x"(codes), "xm"(terms));
    return sum;
}

INLINE ivec add_short_pairs(ivec x) {
    return (ivec)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
}

#include "body.h"
#endif
