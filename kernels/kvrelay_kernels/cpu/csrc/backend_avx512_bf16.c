#include "runtime.h"
#ifdef HAVE_AVX512_BF16
#define BACKEND backend_avx512_bf16
#define BACKEND_NAME "avx512-bf16"
#define TARGET \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma")))
#include "avx512.h"

/* Two fused multiply-adds in each lane, the odd pair first. */
#define HAS_DOT_PAIRS 1
INLINE vec dot_pairs(uvec a, uvec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

/* Returns x as rounded. A denormal becomes zero, as it does in the product that made x. */
INLINE vec store_bf16(char *p, vec x) {
    const __m256i narrow = (__m256i)_mm512_cvtneps_pbh(x);
    memcpy(p, &narrow, sizeof narrow);
    return (vec)((uvec)_mm512_cvtepu16_epi32(narrow) << 16);
}

#define HAS_DOT_BYTES
INLINE ivec dot_bytes(ivec codes, ivec terms, ivec sum) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)terms);
}

#include "body.h"
#endif
