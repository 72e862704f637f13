/* The inner loop of matmul for quantized weights, which it unpacks in registers.
 * A run is 32 to 128 consecutive inputs that share a scale and a zero point. In FP4 each quarter of
 * a run has a scale of its own, and is summed as a run is.
 * Order of summation: with integer or FP4 weights the input is rounded to 16-bit integers, so a
 * run's sum is exact and cannot overflow. With FP8 it is a sequential sum by fused multiply-adds.
 * The runs' sums, times their scales, are then added in the same way along k. */
#pragma once

/* A run is stored as one step of 16 columns' scales and zero points (../../quantized.py), and then
 * the steps of its codes. An integer step is [16 columns][2 shorts], and a short holds every other
 * term, lowest first. An FP8 step is [2 pairs][16 columns][2 terms]. */
enum {
    QUANTIZED_STEP_BYTES = 4 * GROUP,
    FP8_UNIT = 256, /* FP8 bits read as F16 are too small by this factor. */
    FP4_UNIT = 512, /* An FP4 number times this is a whole number of 256s: a short's high byte. */
    FP4_INPUT_TOP = INT32_MAX / (32 * 6 * FP4_UNIT), /* So that 32 products fit in an int32. */
};

INLINE bool is_quantized(int64_t dtype) { return dtype >= INT8; }
INLINE bool is_fp4(int64_t dtype) { return dtype >= MXFP4; }
INLINE int terms_in_step(int64_t dtype) { return dtype == INT4 || is_fp4(dtype) ? 8 : 4; }

/* The FP4 number in one nibble of each short, times FP4_UNIT. */
INLINE shorts fp4_numbers(shorts codes, int nibble) {
#define EACH_FP4(unit)                                                                         \
    0, unit, 2 * unit, 3 * unit, 4 * unit, 6 * unit, 8 * unit, 12 * unit, 0, -unit, -2 * unit, \
        -3 * unit, -4 * unit, -6 * unit, -8 * unit, -12 * unit
#ifdef look_up_bytes /* A short's low byte looks up entry 0, which is zero. */
    static const int8_t high_bytes[32] = {EACH_FP4(1), EACH_FP4(1)};
    const shorts raised = nibble < 2 ? codes << (8 - 4 * nibble) : codes >> (4 * nibble - 8);
    return look_up_bytes(high_bytes, raised & 0x0f00);
#else
    static const int16_t numbers[32] = {EACH_FP4(256), EACH_FP4(256)};
    return look_up((const uint16_t *)numbers, codes >> 4 * nibble, 4);
#endif
#undef EACH_FP4
}

/* Loads what one multiply-add takes of a step: a pair of integers, or one float. */
INLINE vec load_part(int dtype, const char *step, int v, int part) {
    if (dtype == FP8) {
        typedef int16_t signed_halves __attribute__((vector_size(2 * LANES)));
        halves pairs;
        memcpy(&pairs, step + part / 2 * 2 * GROUP + v * sizeof pairs, sizeof pairs);
        pairs = (halves)((signed_halves)(part % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
        return load_f16(&pairs);
    }
    const int bits = 32 / terms_in_step(dtype);
    const shorts codes = (shorts)load(step + v * sizeof(vec));
    if (is_fp4(dtype)) return (vec)fp4_numbers(codes, part);
    return (vec)((signed_shorts)(codes << (16 - bits * (part + 1))) >> (16 - bits));
}

INLINE vec scales_of(vec headers) { return (vec)((uvec)headers & ~0xffu); }

/* MXFP4's scale is an exponent alone. NVFP4's is E4M3, whose denormals have no leading one. */
INLINE vec fp4_scales(int dtype, vec headers, int quarter) {
    const uvec byte = (uvec)headers >> 8 * quarter;
    if (dtype == MXFP4) return (vec)(byte << 23 & 0x7f800000);
    const vec normal = (vec)(((byte & 0x7f) << 20) + (120 << 23));
    return choose(normal < splat(0x1p-6f), normal + normal - 0x1p-6f, normal);
}

INLINE ivec zeros_of(vec headers) { return (ivec)((uvec)headers << 24) >> 24; }

/* Rounds a row of floats to integers of at most `most` in place, and returns the value of one unit.
 * That is not finite if any float was not. count is a multiple of LANES. */
INLINE float round_to_shorts(char *row, int64_t count, float most) {
    ivec tops = (ivec)splat(0x1p-100f); /* As integers, magnitudes order as floats do, NaN last. */
    for (int64_t k = 0; k < count; k += LANES) {
        ivec magnitude = (ivec)load(row + 4 * k) & 0x7fffffff;
        tops = (ivec)choose(magnitude > tops, (vec)magnitude, (vec)tops);
    }
    int32_t top = 0;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    const float per_unit = most / float_of(top);
    for (int64_t k = 0; k < count; k += LANES) {
        /* The sum's low bits are the nearest integer. */
        vec shifted = load(row + 4 * k) * per_unit + 0x1.8p23f;
        halves shorts = __builtin_convertvector((uvec)shifted, halves);
        memcpy(row + 2 * k, &shorts, sizeof shorts);
    }
    return float_of(top) / most;
}

/* Converts a row of floats in place to the left operand for m, and returns its scale. The integers
 * are followed by each run's negated sum, which the zero point is multiplied by. */
INLINE float quantize_input(const struct matrix *m, char *row) {
    const int64_t padded = m->runs * m->run;
    memset(row + 4 * m->inputs, 0, 4 * (padded - m->inputs));
    if (m->dtype == FP8) return FP8_UNIT;
    if (is_fp4(m->dtype)) return round_to_shorts(row, padded, FP4_INPUT_TOP) / FP4_UNIT;
    const float unit = round_to_shorts(row, padded, INT16_MAX);
    for (int64_t run = 0; m->has_zeros && run < m->runs; run++) {
        int32_t sum = 0;
        for (int64_t k = run * m->run; k < (run + 1) * m->run; k++) {
            int16_t term;
            memcpy(&term, row + 2 * k, sizeof term);
            sum -= term;
        }
        memcpy(row + 2 * padded + 4 * run, &sum, sizeof sum);
    }
    return unit;
}

INLINE ivec splat_word(const char *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return (ivec){0} + word;
}

/* Except in FP8, the vectors hold integers. */
INLINE vec add_product(int dtype, ivec left, vec right, vec sum) {
    if (dtype == FP8) return fused((vec)left, right, sum);
    return (vec)dot_shorts(left, (ivec)right, (ivec)sum);
}

INLINE void multiply_quantized_tile(int dtype, int rows, const struct rows *tile,
                                    const struct panel *panel) {
    const int groups = groups_at_once(rows), vecs = groups * GROUP_VECS;
    const int parts = dtype == INT8 ? 2 : 4;
    const int64_t left_stride = tile->left_stride, out_stride = tile->out_stride;
    const struct matrix *m = panel->weights;
    const int64_t run = dtype == MXFP4 ? 128 : dtype == NVFP4 ? 64 : m->run;
    const int64_t run_bytes = (1 + run / terms_in_step(dtype)) * QUANTIZED_STEP_BYTES;
    const int scales = is_fp4(dtype) ? 4 : 1;
    const int64_t bytes_per_scale = (run_bytes - QUANTIZED_STEP_BYTES) / scales;
    const struct lookahead *ahead = panel->ahead;
    uint64_t turn = WIDE && ahead ? ahead->turn : 0;

    for (int first = 0; first * GROUP < panel->columns; first += groups) {
        float *out = tile->out + first * GROUP;
        const char *left = tile->left, *run_sums = left + 2 * m->runs * m->run;
        UNROLLED (row, rows)
            UNROLLED (v, vecs) store(out + row * out_stride + v * LANES, splat(0));

        const char *group[PANEL_GROUPS];
        UNROLLED (g, groups) group[g] = panel->slabs->group[first + g];
#define HEADERS(v) load(group[v / GROUP_VECS] + start + v % GROUP_VECS * sizeof(vec))
#define PART(v) load_part(dtype, group[v / GROUP_VECS] + offset, v % GROUP_VECS, part)
        for (int64_t start = 0; start < m->runs * run_bytes; start += run_bytes, run_sums += 4) {
            prefetch_step(ahead, turn, group, groups, start, QUANTIZED_STEP_BYTES);
            turn += groups;
            int64_t offset = start + QUANTIZED_STEP_BYTES;
            _Pragma("GCC unroll 1") for (int quarter = 0; quarter < scales; quarter++) {
                vec sums[TILE_ROWS][PANEL / LANES], right[PANEL / LANES];
                UNROLLED (row, rows)
                    UNROLLED (v, vecs) sums[row][v] = splat(0);
                if ((dtype == INT8 || dtype == INT4) && m->has_zeros)
                    UNROLLED (row, rows)
                        UNROLLED (v, vecs)
                            sums[row][v] = (vec)(zeros_of(HEADERS(v)) *
                                                 splat_word(run_sums + row * left_stride));
                const int64_t end = offset + bytes_per_scale;
                _Pragma("GCC unroll 1") for (; offset != end; offset += QUANTIZED_STEP_BYTES) {
                    prefetch_step(ahead, turn, group, groups, offset, QUANTIZED_STEP_BYTES);
                    turn += groups;
                    UNROLLED (part, parts) {
                        if (rows > 1) {
                            __asm__ volatile("" : "+r"(offset)); /* As in multiply_tile. */
                            UNROLLED (v, vecs) right[v] = PART(v);
                        }
                        UNROLLED (row, rows) {
                            const ivec term = splat_word(left + row * left_stride + 4 * part);
                            UNROLLED (v, vecs) {
                                if (rows == 1) right[v] = PART(v);
                                sums[row][v] = add_product(dtype, term, right[v], sums[row][v]);
                            }
                        }
                    }
                    left += 4 * parts;
                }
                UNROLLED (v, vecs) {
                    const vec scale = is_fp4(dtype) ? fp4_scales(dtype, HEADERS(v), quarter)
                                                    : scales_of(HEADERS(v));
                    UNROLLED (row, rows) {
                        float *total = out + row * out_stride + v * LANES;
                        const vec sum = dtype == FP8
                                            ? sums[row][v]
                                            : __builtin_convertvector((ivec)sums[row][v], vec);
                        store(total, fused(sum, scale, load(total)));
                    }
                }
            }
        }
#undef HEADERS
#undef PART
    }
}
