/* A vector of LANES floats, in the compiler's own notation. A backend adds the few primitives that
 * the notation lacks. Build with -ffp-contract=off: only fused() may fuse. */
#pragma once
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define KERNEL static TARGET

/* A loop whose count is known once inlined. Unrolling it keeps its vectors in registers. */
#ifdef __clang__
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < count; i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < count; i++)
#endif

/* For a loop whose body is so short that counting would take a good part of its time. */
#define IN_FOURS(i, end, step) _Pragma("GCC unroll 4") for (int64_t i = 0; i < end; i += step)

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE int64_t smaller_of(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }

INLINE vec load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

/* Like load and store, but touching at most count floats. Missing lanes read as zero. */
INLINE vec load_some(const float *p, int64_t count) {
    if (count >= LANES) return load(p);
    float lanes[LANES] = {0};
    if (count > 0) memcpy(lanes, p, count * sizeof *p);
    return load(lanes);
}

INLINE void store_some(float *p, vec v, int64_t count) {
    if (count >= LANES) {
        store(p, v);
        return;
    }
    float lanes[LANES];
    store(lanes, v);
    if (count > 0) memcpy(p, lanes, count * sizeof *p);
}
