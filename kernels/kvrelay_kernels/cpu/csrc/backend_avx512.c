#include "runtime.h"
#ifdef __x86_64__
#define BACKEND backend_avx512
#define BACKEND_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#include "avx512.h"

INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    return sum + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#include "body.h"
#endif
