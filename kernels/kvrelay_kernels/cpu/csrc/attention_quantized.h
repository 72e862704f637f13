/* The product of softmax weights with quantized values, 64 positions at a time, so that they stay
 * in the L1 cache. As in scores.h, the rotation is undone on the outputs, and the scales are
 * applied to the weights. Order of summation: an output adds one sequential sum for each 64
 * positions. */
#pragma once

/* Zero outside the visible positions: a stale scale may be NaN, and zero times NaN is not zero.
 * Stale codes are all finite. */
INLINE void load_value_scales(const struct kv_layer *kv, const struct segment *segment,
                              float *scales) {
    uint16_t stored[SEGMENT];
    for (int64_t g = 0; g * GROUP < segment->length; g++)
        copy_value_scales(kv, segment->values[g], stored + g * GROUP);
    memset(stored, 0, segment->first * sizeof *stored);
    for (int64_t i = segment->length; i % GROUP; i++) stored[i] = 0;
    for (int64_t i = 0; i < round_up(segment->length, GROUP); i += LANES)
        store(scales + i, load_bf16((char *)(stored + i)));
}

/* Each query's sums are `stride` floats after the last one's. */
KERNEL void weigh_quantized_values(const struct queries *q, const struct segment *segment,
                                   struct lookahead ahead, float *sums, int64_t stride) {
    const int64_t dims = q->kv->value_dim;
    for (int64_t at = 0; at < segment->length; at += PANEL) {
        unpack_values(q, segment, at);
        for (int64_t dim = 0; dim < dims; dim += PANEL) {
            struct slab slab = {.steps = divide_up(smaller_of(PANEL, segment->length - at), 2)};
            for (int g = 0; g < PANEL_GROUPS; g++)
                slab.group[g] = q->unpacked + 4 * smaller_of(dim + g * GROUP, dims - GROUP);
            const struct panel panel = {&slab, 1, 4 * dims, smaller_of(PANEL, dims - dim), &ahead};
            const char *weights = (char *)q->scores + at * left_bytes(BF16);
            multiply(BF16, (struct rows){weights, q->partial[0], 4 * SCORE_STRIDE, PANEL}, q->count,
                     panel);
            ahead.turn += PANEL_GROUPS * slab.steps;
            for (int i = 0; i < q->count; i++) {
                float *own = sums + i * stride + dim;
                for (int64_t k = 0; k < panel.columns; k += LANES)
                    store(own + k,
                          load(q->partial[0] + i * PANEL + k) + (at ? load(own + k) : splat(0)));
            }
        }
    }
}
