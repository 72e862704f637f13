/* Cuts the rows of a product into tiles, and picks the loop for each. */
#pragma once

/* Each shape is a function of its own, so that the compiler gives it all the registers. */
typedef void (*tile_fn)(const struct rows *, const struct panel *);
#define EACH_HEIGHT(apply, dtype) \
    apply(dtype, 1) apply(dtype, 2) apply(dtype, 3) apply(dtype, 4) apply(dtype, 5) apply(dtype, 6)
#define DEFINE_TILE(dtype, height)                                                            \
    KERNEL void tile_##dtype##_##height(const struct rows *rows, const struct panel *panel) { \
        if (height > TILE_ROWS) return;                                                       \
        if (dtype == FP8) multiply_fp8_tile(height, rows, panel);                             \
        else if (is_quantized(dtype)) multiply_integer_tile(dtype, height, rows, panel);      \
        else multiply_tile(dtype, height, rows, panel);                                       \
    }
#define NAME_TILE(dtype, height) tile_##dtype##_##height,
#define EACH_DTYPE(apply)                                                                         \
    apply(F32) apply(F16) apply(BF16) apply(INT8) apply(INT5) apply(INT4) apply(FP8) apply(MXFP4) \
        apply(NVFP4) apply(Q4K) apply(Q5K) apply(Q6K)
#define DEFINE_TILES(dtype) EACH_HEIGHT(DEFINE_TILE, dtype)
#define NAME_TILES(dtype) [dtype] = {EACH_HEIGHT(NAME_TILE, dtype)},
EACH_DTYPE(DEFINE_TILES)
static const tile_fn TILES[][6] = {EACH_DTYPE(NAME_TILES)};

/* At the end, two tiles of half height are faster than a full one and a very short one. */
INLINE int next_height(int rows_left) {
    return rows_left <= TILE_ROWS      ? rows_left
           : rows_left < 2 * TILE_ROWS ? (rows_left + 1) / 2
                                       : TILE_ROWS;
}

INLINE void multiply(int64_t dtype, struct rows rows, int count, struct panel panel) {
    while (count) {
        const int height = next_height(count);
        TILES[dtype][height - 1](&rows, &panel);
        /* The first tile has done the prefetching, so the others skip all but their first step. */
        panel.ahead = NULL, panel.skips = INT32_MAX;
        rows.left += height * rows.left_stride;
        rows.out += height * rows.out_stride;
        count -= height;
    }
}
