#include "runtime.h"
#ifdef __x86_64__
#define BACKEND backend_avx512
#define BACKEND_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#include "avx512.h"

INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    return sum + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#define HAS_DOT_BYTE_PAIRS
INLINE ivec dot_byte_pairs(ivec codes, ivec terms, ivec sum) {
    return (ivec)((shorts)sum + (shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)terms));
}

INLINE ivec add_short_pairs(ivec x) { return dot_shorts(x, (ivec){0} + 0x10001, (ivec){0}); }

#include "body.h"
#endif
