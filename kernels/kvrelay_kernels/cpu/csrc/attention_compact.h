/* Attention over compact KV, a panel of positions at a time, so that they stay in the L1 cache.
 * They are unpacked to BF16 but left rotated and unscaled: the rotations go on the queries and the
 * outputs, and the scales on the scores and the weights.
 * Order: a score adds a chain for each of the key's sections, and an output one for each panel. */
#pragma once

/* Rotated queries wait in `out`: an item reads its own before it writes over them. */
KERNEL void turn_queries(const void *context, int64_t row, int thread) {
    const struct attend *op = context;
    const int64_t heads = op->query_heads, dims = op->kv.head_dim;
    turn_rows(op->kv.codes[0]->turn, dims, op->qkv + row * (heads + 2 * op->kv.heads) * dims,
              op->out + row * heads * dims, heads);
}

KERNEL void turn_outputs(const void *context, int64_t row, int thread) {
    const struct attend *op = context;
    float *out = op->out + row * op->query_heads * op->kv.head_dim;
    turn_rows(op->kv.codes[1]->turn_back, op->kv.head_dim, out, out, op->query_heads);
}

INLINE void score_panel(const struct attend_job *job, const struct queries *q,
                        const struct segment *segment, struct lookahead *ahead, int64_t at) {
    const struct code *code = job->op->kv.codes[0];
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
                        struct mix *mixes) {
    const struct code *code = job->op->kv.codes[1];
    const int64_t dims = code->dims, length = smaller_of(PANEL, segment->length - at);
    const int64_t row_bytes = 4 * code->streams, rows = (uint32_t)dims / (uint32_t)code->streams;
    struct packed packed = {NULL, NULL,      row_bytes,       row_bytes,
                            rows, GROUP / 2, 4 * code->units, 4 * dims};
    for (int64_t i = 0; i < length; i += GROUP) {
        char copy[2 * GROUP * MAX_CODE_UNITS + sizeof(vec)];
        packed.from = segment->values[(at + i) / GROUP], packed.to = q->unpacked + 2 * i * dims;
        if (row_bytes % sizeof(vec)) /* Then it reads past their end, where the pool's may be. */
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
            float *sums = mix_at(job, mixes, i)->values + dim;
            for (int64_t k = 0; k < panel.columns; k += LANES)
                store(sums + k,
                      load(q->partial + i * PANEL + k) + (at ? load(sums + k) : splat(0)));
        }
    }
}

KERNEL void attend_compact(const struct attend_job *job, const struct queries *q, int64_t start,
                           const struct segment *segment, struct lookahead ahead[2],
                           struct mix *mixes) {
    const int64_t length = segment->length, units = job->op->kv.codes[1]->units;

    for (int64_t at = 0; at < length; at += PANEL) score_panel(job, q, segment, ahead, at);

    uint16_t stored[SEGMENT];
    float scales[SEGMENT];
    for (int64_t g = 0; g * GROUP < length; g++)
        UNROLLED (pair, GROUP / 2)
            memcpy(stored + g * GROUP + 2 * pair, segment->values[g] + 4 * ((pair + 1) * units - 1),
                   4);
    for (int64_t i = length; i % GROUP; i++)
        stored[i] = 0; /* Zero times a stale NaN is not zero. */
    for (int64_t i = 0; i < round_up(length, GROUP); i += LANES)
        store(scales + i, load_bf16((char *)(stored + i)));
    soften_all(BF16, job, q, start, length, scales, mixes);

    for (int64_t at = 0; at < length; at += PANEL)
        weigh_panel(job, q, segment, ahead + 1, at, mixes);
}
