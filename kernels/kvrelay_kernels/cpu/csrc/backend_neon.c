#include "runtime.h"
#ifdef __aarch64__
#include <arm_neon.h>

#define BACKEND backend_neon
#define BACKEND_NAME "neon"
#define TARGET
#define LANES 4
#define REGISTERS 32
#define TILE_ROWS 5
#include "vector.h"

INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

INLINE shorts look_up(const uint16_t levels[32], shorts codes, int bits) {
    const shorts byte_numbers = (codes & 31) * 0x0202 + 0x0100;
    return (shorts)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)levels), (uint8x16_t)byte_numbers);
}

INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum +
           (ivec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#include "body.h"
#endif
