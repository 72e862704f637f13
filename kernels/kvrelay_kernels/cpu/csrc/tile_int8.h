/* The multiply-add loop for INT8 weights, against rows that are rounded to 16-bit integers.
 * Order: each run of 64 terms is summed in integers, which is exact and cannot overflow. The runs
 * then form one chain of fused multiply-adds with their scales, along k. */
#pragma once

/* A run is 32 steps of [16 columns][2 terms], then one step of the columns' BF16 scales. */
enum { RUN_TERMS = 64, RUN_STEPS = RUN_TERMS / 2 + 1, INT8_STEP_BYTES = 2 * GROUP };

INLINE vec load_bf16(const char *p) {
    halves raw;
    memcpy(&raw, p, sizeof raw);
    return (vec)(__builtin_convertvector(raw, uvec) << 16);
}

/* Rounds a row of floats to 16-bit integers in place, and returns the value of one unit.
 * That is not finite if any float was not. count is a multiple of LANES. */
INLINE float round_to_shorts(char *row, int64_t count) {
    ivec tops = (ivec)splat(0x1p-100f); /* As integers, magnitudes order as floats do, NaN last. */
    for (int64_t k = 0; k < count; k += LANES) {
        ivec magnitude = (ivec)load(row + 4 * k) & 0x7fffffff;
        tops = (ivec)choose(magnitude > tops, (vec)magnitude, (vec)tops);
    }
    int32_t top = 0;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    const float per_unit = 32767 / float_of(top);
    for (int64_t k = 0; k < count; k += LANES) {
        /* The sum's low bits are the nearest integer. */
        vec shifted = load(row + 4 * k) * per_unit + 0x1.8p23f;
        halves shorts = __builtin_convertvector((uvec)shifted, halves);
        memcpy(row + 2 * k, &shorts, sizeof shorts);
    }
    return float_of(top) / 32767;
}

INLINE void multiply_int8_tile(int rows, const struct rows *tile, const struct panel *panel) {
    const int groups = groups_at_once(rows), vecs = groups * GROUP_VECS;
    const int64_t left_stride = tile->left_stride, out_stride = tile->out_stride;
    const struct slab *slab = panel->slabs; /* Weights are never paged. */
    const struct lookahead *ahead = panel->ahead;
    uint64_t turn = WIDE && ahead ? ahead->turn : 0;

    for (int first = 0; first * GROUP < panel->columns; first += groups) {
        float *out = tile->out + first * GROUP;
        const char *left = tile->left;
        UNROLLED (row, rows)
            UNROLLED (v, vecs) store(out + row * out_stride + v * LANES, splat(0));

        const char *group[PANEL_GROUPS];
        UNROLLED (g, groups) group[g] = slab->group[first + g];
#define RIGHT(v) (group[v / GROUP_VECS] + offset + v % GROUP_VECS * 2 * LANES)
        for (int64_t offset = 0; offset < slab->steps * INT8_STEP_BYTES;) {
            ivec sums[TILE_ROWS][PANEL / LANES], right[PANEL / LANES];
            UNROLLED (row, rows)
                UNROLLED (v, vecs) sums[row][v] = (ivec){0};
            const int64_t scales = offset + (RUN_STEPS - 1) * INT8_STEP_BYTES;
            _Pragma("GCC unroll 1") for (; offset != scales; offset += INT8_STEP_BYTES, left += 4) {
                prefetch_step(ahead, turn, group, groups, offset, INT8_STEP_BYTES);
                turn += groups;
                if (rows > 1)
                    UNROLLED (v, vecs) right[v] = load_byte_pairs(RIGHT(v));
                UNROLLED (row, rows) {
                    int32_t pair;
                    memcpy(&pair, left + row * left_stride, sizeof pair);
                    UNROLLED (v, vecs) {
                        if (rows == 1) right[v] = load_byte_pairs(RIGHT(v));
                        sums[row][v] = dot_shorts((ivec){0} + pair, right[v], sums[row][v]);
                    }
                }
            }
            UNROLLED (v, vecs) {
                const vec scale = load_bf16(RIGHT(v));
                UNROLLED (row, rows) {
                    float *chain = out + row * out_stride + v * LANES;
                    const vec run = __builtin_convertvector(sums[row][v], vec);
                    store(chain, fused(run, scale, load(chain)));
                }
            }
            offset += INT8_STEP_BYTES;
            turn += groups;
        }
#undef RIGHT
    }
}
