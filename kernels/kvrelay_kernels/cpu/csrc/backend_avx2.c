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

#define look_up_bytes(table, indices) \
    (shorts) _mm256_shuffle_epi8((__m256i)load(table), (__m256i)(indices))

/* In assembly, for the same reason as fused_exact in tile.h. */
INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sum), "=&x"(products)
                     : "x"(a), "x"(b));
    return sum;
}

#include "body.h"
#endif
