/* Attention over quantized KV, 64 positions at a time, so that they stay in the L1 cache.
 * The codes are unpacked to BF16, but are neither rotated back nor scaled. Instead the rotations
 * are applied to the queries and the outputs, and the scales to the scores and the weights.
 * Order of summation: a score adds one sequential sum for each section of the key, and an output
 * adds one for each 64 positions. */
#pragma once

/* The rotated queries are kept in `out`. A work item reads its own before it overwrites them. */
KERNEL void rotate_queries(const void *context, int64_t row, int thread) {
    const struct attend *op = context;
    const int64_t heads = op->query_heads, dims = op->layer.head_dim;
    rotate_rows(op->layer.codes[0]->rotation, dims,
                op->qkv + row * (heads + 2 * op->layer.heads) * dims, op->out + row * heads * dims,
                heads);
}

KERNEL void rotate_outputs(const void *context, int64_t row, int thread) {
    const struct attend *op = context;
    float *out = op->out + row * op->query_heads * op->layer.head_dim;
    rotate_rows(op->layer.codes[1]->inverse_rotation, op->layer.head_dim, out, out,
                op->query_heads);
}

INLINE void score_panel(const struct attend_job *job, const struct queries *q,
                        const struct segment *segment, struct lookahead *ahead, int64_t at) {
    const struct code *code = job->op->layer.codes[0];
    const char *const *keys = segment->keys + at / GROUP;
    for (int index = 0; index < 2; index++) {
        const struct section *s = code->sections + index;
        struct slab slab = {.steps = s->dims / 2};
        struct packed packed = {.row_bytes = 4 * GROUP,
                                .from_row_stride = 4 * segment->slots,
                                .rows = slab.steps,
                                .count = 1};
        for (int g = 0; g < PANEL_GROUPS; g++) {
            packed.from = keys[g] + 2 * s->first_unit * segment->slots;
            slab.group[g] = packed.to = q->unpacked + 2 * g * GROUP * s->dims;
            unpack(s, packed);
        }
        struct rows rows = {(char *)q->left + s->first_dim * left_bytes(BF16),
                            index ? q->partial : q->scores + at, 4 * job->width,
                            index ? PANEL : SCORE_STRIDE};
        multiply(BF16, rows, q->count, (struct panel){&slab, 1, 4 * GROUP, PANEL, ahead});
        ahead->turn += PANEL_GROUPS * slab.steps;
    }
    for (int v = 0; v < PANEL / LANES; v++) {
        const char *scales = keys[v / GROUP_VECS] + 2 * code->first_scale * segment->slots;
        const uvec both = (uvec)load(scales + v % GROUP_VECS * sizeof(vec));
        for (int i = 0; i < q->count; i++) {
            float *score = q->scores + i * SCORE_STRIDE + at + v * LANES;
            const vec second = load(q->partial + i * PANEL + v * LANES) * (vec)(both & 0xffff0000);
            store(score, fused(load(score), (vec)(both << 16), second));
        }
    }
}

INLINE void weigh_panel(const struct attend_job *job, const struct queries *q,
                        const struct segment *segment, struct lookahead *ahead, int64_t at,
                        struct softmax_state *states) {
    const struct code *code = job->op->layer.codes[1];
    const int64_t dims = code->dims, length = smaller_of(PANEL, segment->length - at);
    const int64_t row_bytes = 4 * code->streams, rows = (uint32_t)dims / (uint32_t)code->streams;
    struct packed packed = {NULL, NULL,      row_bytes,       row_bytes,
                            rows, GROUP / 2, 4 * code->units, 4 * dims};
    for (int64_t i = 0; i < length; i += GROUP) {
        char copy[2 * GROUP * MAX_CODE_UNITS + sizeof(vec)];
        packed.from = segment->values[(at + i) / GROUP], packed.to = q->unpacked + 2 * i * dims;
        if (row_bytes % sizeof(vec)) /* unpack would read past the rows, and maybe past the pool. */
            packed.from = memcpy(copy, packed.from, 2 * GROUP * code->units);
        unpack(code->sections, packed);
    }
    for (int64_t dim = 0; dim < dims; dim += PANEL) {
        struct slab slab = {.steps = divide_up(length, 2)};
        for (int g = 0; g < PANEL_GROUPS; g++)
            slab.group[g] = q->unpacked + 4 * smaller_of(dim + g * GROUP, dims - GROUP);
        const struct panel panel = {&slab, 1, 4 * dims, smaller_of(PANEL, dims - dim), ahead};
        const char *weights = (char *)q->scores + at * left_bytes(BF16);
        multiply(BF16, (struct rows){weights, q->partial, 4 * SCORE_STRIDE, PANEL}, q->count,
                 panel);
        ahead->turn += PANEL_GROUPS * slab.steps;
        for (int i = 0; i < q->count; i++) {
            float *sums = state_at(job, states, i)->values + dim;
            for (int64_t k = 0; k < panel.columns; k += LANES)
                store(sums + k,
                      load(q->partial + i * PANEL + k) + (at ? load(sums + k) : splat(0)));
        }
    }
}

KERNEL void attend_quantized(const struct attend_job *job, const struct queries *q, int64_t start,
                             const struct segment *segment, struct lookahead ahead[2],
                             struct softmax_state *states) {
    const int64_t length = segment->length, units = job->op->layer.codes[1]->units;

    for (int64_t at = 0; at < length; at += PANEL) score_panel(job, q, segment, ahead, at);

    uint16_t stored[SEGMENT];
    float scales[SEGMENT];
    for (int64_t g = 0; g * GROUP < length; g++)
        UNROLLED (pair, GROUP / 2)
            memcpy(stored + g * GROUP + 2 * pair, segment->values[g] + 4 * ((pair + 1) * units - 1),
                   4);
    /* A stale scale may be NaN, and zero times NaN is not zero. Stale codes are all finite. */
    memset(stored, 0, segment->first * sizeof *stored);
    for (int64_t i = length; i % GROUP; i++) stored[i] = 0;
    for (int64_t i = 0; i < round_up(length, GROUP); i += LANES)
        store(scales + i, load_bf16((char *)(stored + i)));
    softmax_all(BF16, job, q, start, length, scales, states);

    for (int64_t at = 0; at < length; at += PANEL)
        weigh_panel(job, q, segment, ahead + 1, at, states);
}
