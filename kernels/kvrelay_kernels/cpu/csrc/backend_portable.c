#include "runtime.h"

#define BACKEND backend_portable
#define BACKEND_NAME "portable"
#define TARGET
#define LANES 4
#define REGISTERS 16
#define TILE_ROWS 2
#include "vector.h"

INLINE vec fused(vec a, vec b, vec c) {
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

/* A product of two BF16 values is exact in float32, so the slow fmaf would change no bit. */
#define fused_exact(a, b, c) ((a) * (b) + (c))

INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE vec load_f16(const void *p) {
    halves raw;
    memcpy(&raw, p, sizeof raw);
    uvec bits = __builtin_convertvector(raw, uvec), magnitude = bits & 0x7fff;
    vec normal = (vec)((magnitude << 13) + (112u << 23));
    vec denormal = __builtin_convertvector((ivec)magnitude, vec) * 0x1p-24f;
    vec value = choose(magnitude < 0x400, denormal, normal);
    return (vec)((uvec)value | ((uvec)(magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

/* The entry that each lane's low five bits name. */
INLINE shorts look_up(const uint16_t levels[32], shorts codes, int bits) {
    for (int lane = 0; lane < 2 * LANES; lane++) codes[lane] = levels[codes[lane] & 31];
    return codes;
}

/* Not inlined, since hundreds of copies would take long to compile. */
static __attribute__((noinline)) uvec look_up_bytes(const uint8_t table[16], uvec indices) {
    typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
    bytes found = (bytes)indices;
    for (int i = 0; i < 4 * LANES; i++) found[i] = table[found[i]];
    return (uvec)found;
}

/* Each lane holds two 16-bit integers. */
INLINE ivec dot_shorts(ivec a, ivec b, ivec sum) {
    return sum + (a >> 16) * (b >> 16) +
           ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16);
}

#include "body.h"
