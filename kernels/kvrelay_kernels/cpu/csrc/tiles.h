/* Cuts the rows of a product into tiles, and picks the loop for each. */
#pragma once

/* Each shape is a function of its own, so that the compiler gives it all the registers. */
typedef void (*tile_fn)(const struct rows *, const struct panel *);
#define EACH_HEIGHT(apply, dtype) \
    apply(dtype, 1) apply(dtype, 2) apply(dtype, 3) apply(dtype, 4) apply(dtype, 5) apply(dtype, 6)
#define DEFINE_TILE(dtype, height)                                                            \
    KERNEL void tile_##dtype##_##height(const struct rows *rows, const struct panel *panel) { \
        if (height > TILE_ROWS) return;                                                       \
        if (is_quantized(dtype)) multiply_quantized_tile(dtype, height, rows, panel);         \
        else multiply_tile(dtype, height, rows, panel);                                       \
    }
#define NAME_TILE(dtype, height) tile_##dtype##_##height,
EACH_HEIGHT(DEFINE_TILE, F32)
EACH_HEIGHT(DEFINE_TILE, F16)
EACH_HEIGHT(DEFINE_TILE, BF16)
EACH_HEIGHT(DEFINE_TILE, INT8)
EACH_HEIGHT(DEFINE_TILE, INT4)
EACH_HEIGHT(DEFINE_TILE, FP8)
EACH_HEIGHT(DEFINE_TILE, MXFP4)
EACH_HEIGHT(DEFINE_TILE, NVFP4)
static const tile_fn TILES[][6] = {
    [F32] = {EACH_HEIGHT(NAME_TILE, F32)},     [F16] = {EACH_HEIGHT(NAME_TILE, F16)},
    [BF16] = {EACH_HEIGHT(NAME_TILE, BF16)},   [INT8] = {EACH_HEIGHT(NAME_TILE, INT8)},
    [INT4] = {EACH_HEIGHT(NAME_TILE, INT4)},   [FP8] = {EACH_HEIGHT(NAME_TILE, FP8)},
    [MXFP4] = {EACH_HEIGHT(NAME_TILE, MXFP4)}, [NVFP4] = {EACH_HEIGHT(NAME_TILE, NVFP4)},
};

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
        panel.ahead = NULL; /* The first tile has done the prefetching. */
        rows.left += height * rows.left_stride;
        rows.out += height * rows.out_stride;
        count -= height;
    }
}
