#include "runtime.h"
#ifdef __aarch64__
#define BACKEND backend_neon
#define BACKEND_NAME "neon"
#define TARGET
#include "neon.h"

INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum +
           (ivec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#include "body.h"
#endif
