#include "runtime.h"
#ifdef __x86_64__
#define TIER tier_avx512
#define TIER_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#include "avx512.h"

#include "body.h"
#endif
