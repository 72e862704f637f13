#include "runtime.h"
#ifdef __aarch64__
#include <arm_neon.h>

#define TIER tier_neon
#define TIER_NAME "neon"
#define TARGET
#define LANES 4
#define REGISTERS 32
#define TILE_ROWS 5
#include "vector.h"

INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

#include "body.h"
#endif
