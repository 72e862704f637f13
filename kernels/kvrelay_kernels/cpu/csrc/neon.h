/* The primitives that both Arm backends share. */
#include <arm_neon.h>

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

INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}
