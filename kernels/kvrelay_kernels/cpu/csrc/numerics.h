/* Rounding, reductions and elementary functions that give the same bits at every vector width. */
#pragma once

/* Sums run in 16 logical lanes on every backend: lane j takes terms j, j + 16, ... in order. */
enum { GROUP = 16, GROUP_VECS = GROUP / LANES };
struct lanes {
    vec part[GROUP_VECS];
};

/* Sums the 16 lanes: lane j is added to lane j + 8, then j + 4, j + 2 and j + 1. */
INLINE float sum_lanes(struct lanes sums) {
    typedef float four __attribute__((vector_size(16)));
    four quarter[4];
    memcpy(quarter, &sums, sizeof quarter);
    const four lane = (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
    return (lane[0] + lane[2]) + (lane[1] + lane[3]);
}

INLINE float sum_of_products(const float *a, const float *b, int64_t count) {
    struct lanes sums = {0};
    for (int64_t i = 0; i < count; i += GROUP)
        UNROLLED (v, GROUP_VECS) {
            const int64_t at = i + v * LANES;
            sums.part[v] =
                fused(load_some(a + at, count - at), load_some(b + at, count - at), sums.part[v]);
        }
    return sum_lanes(sums);
}

/* count is a multiple of GROUP. */
INLINE float largest(const float *x, int64_t count) {
    struct lanes best;
    memcpy(&best, x, sizeof best);
    IN_FOURS (i, count, GROUP)
        UNROLLED (v, GROUP_VECS) best.part[v] = larger(best.part[v], load(x + i + v * LANES));
    float lane[GROUP];
    memcpy(lane, &best, sizeof best);
    UNROLLED (level, 4) {
        const int width = GROUP / 2 >> level;
        UNROLLED (j, width) lane[j] = lane[j + width] > lane[j] ? lane[j + width] : lane[j];
    }
    return lane[0];
}

/* e^x for x <= 0, to about 2e-7. Zero below -60, which keeps later products clear of underflow. */
INLINE vec exp_negative(vec x) {
    const vec rounder = splat(0x1.8p23f + 127); /* Leaves the biased exponent in the low bits. */
    vec shifted = fused(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    vec p = fused(r, splat(1.f / 720), splat(1.f / 120));
    p = fused(p, r, splat(1.f / 24));
    p = fused(p, r, splat(1.f / 6));
    p = fused(p, r, splat(0.5f));
    p = fused(p, r, splat(1));
    p = fused(p, r, splat(1));
    return (vec)(~(x < splat(-60)) & (ivec)(p * (vec)((uvec)shifted << 23)));
}

/* 2^(x * factor) for x <= 0, to 1e-4. That is enough for a result that is rounded to BF16, and
 * takes half the time of exp_negative. */
INLINE vec rough_exp2(vec x, float factor) {
    const vec rounder = splat(0x1.8p23f + 127);
    vec shifted = fused(x, splat(factor), rounder), r = fused(x, splat(factor), rounder - shifted);
    vec p = fused(r, splat(0.05500857f), splat(0.24221096f));
    p = fused(fused(p, r, splat(0.69328297f)), r, splat(1));
    return (vec)(~(shifted < rounder - 86) & (ivec)(p * (vec)((uvec)shifted << 23)));
}

INLINE vec times_sigmoid(vec x, vec of) {
    vec e = exp_negative((vec)((uvec)of | 0x80000000));
    return choose(of < splat(0), x * e, x) / (e + 1);
}

INLINE float sigmoid(float x) { return times_sigmoid(splat(1), splat(x))[0]; }

/* x times the normal distribution's CDF, by formula 26.2.17 of Abramowitz and Stegun, to 1e-7. */
INLINE vec exact_gelu(vec x) {
    const vec t = 1 / fused((vec)((uvec)x & 0x7fffffff), splat(0.2316419f), splat(1));
    vec p = fused(t, splat(0.530702714f), splat(-0.726576014f));
    p = fused(fused(fused(p, t, splat(0.710706871f)), t, splat(-0.142248368f)), t,
              splat(0.127414796f));
    const vec tail = p * t * exp_negative(x * x * -0.5f);
    return x * choose(x < splat(0), tail, 1 - tail);
}

INLINE vec activate(int64_t activation, vec x) {
    if (activation == EXACT_GELU) return exact_gelu(x);
    if (activation == SIGMOID) return times_sigmoid(splat(1), x);
    if (activation == SQUARED_RELU) return choose(x < splat(0), splat(0), x * x);
    if (activation == GELU) return times_sigmoid(x, x * (x * x * 0.0713548163f + 1.59576912f));
    if (activation == QUICK_GELU) return times_sigmoid(x, x * 1.702f);
    return activation == SILU ? times_sigmoid(x, x) : x;
}

/* A NaN stays one. */
INLINE vec at_most(vec x, float limit) { return choose(x > splat(limit), splat(limit), x); }

/* cap * tanh(x / cap) */
INLINE vec soft_cap(vec x, float cap) {
    const vec e = exp_negative((vec)((uvec)x | 0x80000000) * (2 / cap));
    return (vec)((uvec)((1 - e) / (1 + e) * cap) | ((uvec)x & 0x80000000));
}

/* ln x for a positive x, by the series of 2 atanh: C libraries round their own log differently. */
INLINE double natural_log(double x) {
    int exponent;
    double mantissa = 2 * frexp(x, &exponent), z = (mantissa - 1) / (mantissa + 1), series = 0;
    for (int k = 25; k > 0; k -= 2) series = series * z * z + 1.0 / k;
    return 2 * z * series + (exponent - 1) * 0.6931471805599453;
}

INLINE float exp_of(float x) {
    const float small = exp_negative(splat(-fabsf(x)))[0];
    return x > 0 ? 1 / small : small;
}

INLINE float softplus(float x) {
    return (float)((x > 0 ? x : 0) + natural_log(1.0 + exp_of(-fabsf(x))));
}

/* Rounds to nearest, ties to even. It takes the bits of a float or of a vector. */
#define ROUND_TO_BF16(bits) (((bits) + 0x7fff + ((bits) >> 16 & 1)) & 0xffff0000)

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE uint16_t to_f16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, magnitude = bits_of(x) & 0x7fffffff;
    if (magnitude >= 143u << 23) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
    /* Adding one half leaves a denormal's ten bits, rounded, at the bottom of the float. */
    if (magnitude < 113u << 23) return sign | (bits_of(float_of(magnitude) + 0.5f) & 0x7ff);
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

INLINE vec load_bf16(const char *p) {
    uint16_t raw[LANES];
    uint32_t wide[LANES];
    memcpy(raw, p, sizeof raw);
    /* A loop becomes one instruction, where GCC makes four of __builtin_convertvector. */
    for (int i = 0; i < LANES; i++) wide[i] = raw[i];
    return (vec)((uvec)load(wide) << 16);
}

INLINE int64_t element_bytes(int64_t dtype) { return dtype == F32 ? 4 : 2; }
INLINE int64_t pair_of(int64_t dtype) { return dtype == BF16 ? 2 : 1; }

INLINE void store_element(int64_t dtype, char *data, int64_t index, float x) {
    if (dtype == F32) ((float *)data)[index] = x;
    else ((uint16_t *)data)[index] = dtype == F16 ? to_f16(x) : ROUND_TO_BF16(bits_of(x)) >> 16;
}

INLINE float load_element(int64_t dtype, const char *data, int64_t index) {
    if (dtype == F32) return ((const float *)data)[index];
    uint16_t lanes[LANES] = {((const uint16_t *)data)[index]};
    return dtype == F16 ? load_f16(lanes)[0] : float_of((uint32_t)lanes[0] << 16);
}

/* Calls an inline function with its first argument, a dtype, as a compile-time constant. */
#define WITH_DTYPE(function, dtype, ...)            \
    ((dtype) == BF16  ? function(BF16, __VA_ARGS__) \
     : (dtype) == F16 ? function(F16, __VA_ARGS__)  \
                      : function(F32, __VA_ARGS__))
