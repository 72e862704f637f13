/* The products of queries with a segment's keys, for attention and for its indexer.
 * Quantized KV is unpacked to BF16, 64 positions at a time, but is neither rotated back nor scaled.
 * Instead the rotation is applied to the queries, and the scales to the scores.
 * Order of summation: a score adds one sequential sum (tile.h) for each piece of the key, in order.
 * A quantized piece has one for each section. In latent attention, those of the value follow. */
#pragma once

enum { SCORE_STRIDE = SEGMENT + GROUP };

/* Queries against one KV head. The pointers are into a thread's scratch memory. */
struct queries {
    const struct kv_layer *kv;
    int count;
    int64_t key_dims, latent_dims; /* A row of left has these, in this order. Either may be none. */
    int64_t left_stride;           /* In floats. */
    float *left, *scores;
    float *partial[2], *gathered;
    char *unpacked, *transposed;
};

/* Lays out the queries' memory from `at` on, and returns how many floats it takes. */
INLINE int64_t place_queries(struct queries *q, float *at) {
    const int64_t panel = PANEL * (padded_dims(q->kv, false) + padded_dims(q->kv, true));
    q->left_stride = round_up(q->key_dims + q->latent_dims + LANES, GROUP) | GROUP;
    const int64_t sizes[] = {q->count * q->left_stride,
                             q->count * SCORE_STRIDE,
                             q->count * PANEL,
                             q->count * PANEL,
                             panel,
                             panel,
                             q->kv->pieces * segment_floats(q->kv)};
    float *starts[7];
    int64_t total = 0;
    for (int i = 0; i < 7; total += sizes[i++]) starts[i] = at ? at + total : NULL;
    q->left = starts[0], q->scores = starts[1], q->partial[0] = starts[2],
    q->partial[1] = starts[3];
    q->unpacked = (char *)starts[4], q->transposed = (char *)starts[5], q->gathered = starts[6];
    return total;
}

/* Stores some dims of one query, times a factor. Store those at lower dims first. */
INLINE void load_query(const struct queries *q, int index, int64_t first_dim, const float *query,
                       int64_t dims, float factor) {
    char *left = (char *)(q->left + index * q->left_stride);
    for (int64_t k = 0; k < dims; k += LANES)
        store_left(q->kv->dtype, left, first_dim + k, load_some(query + k, dims - k) * factor);
}

/* The queries from one of their dims on, and where the scores of 64 positions go. */
INLINE struct rows from_dim(int dtype, const struct queries *q, int64_t dim, float *to,
                            int64_t stride) {
    return (struct rows){(char *)q->left + dim * left_bytes(dtype), to, 4 * q->left_stride, stride};
}

INLINE void score_keys(int dtype, const struct queries *q, const struct segment *segment,
                       int64_t at, struct rows rows, struct lookahead *ahead) {
    const int64_t pair = pair_of(dtype);
    struct slab slab = {.steps = q->kv->head_dim / pair};
    for (int g = 0; g < PANEL_GROUPS; g++) slab.group[g] = segment->keys[at / GROUP + g];
    const struct panel panel = {&slab, 1, segment->slots * pair * element_bytes(dtype),
                                smaller_of(PANEL, segment->length - at), ahead};
    multiply(dtype, rows, q->count, panel);
    ahead->turn += PANEL_GROUPS * slab.steps;
}

KERNEL void score_quantized_keys(const struct queries *q, const struct segment *segment, int64_t at,
                                 struct rows rows, struct lookahead *ahead) {
    const struct code *code = q->kv->codes[0];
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
        struct rows own = rows;
        own.left += s->first_dim * left_bytes(BF16);
        if (index) own.out = q->partial[1], own.out_stride = PANEL;
        multiply(BF16, own, q->count, (struct panel){&slab, 1, 4 * GROUP, PANEL, ahead});
        ahead->turn += PANEL_GROUPS * slab.steps;
    }
    for (int v = 0; v < PANEL / LANES; v++) {
        const char *scales = keys[v / GROUP_VECS] + 2 * code->first_scale * segment->slots;
        const uvec both = (uvec)load(scales + v % GROUP_VECS * sizeof(vec));
        for (int i = 0; i < q->count; i++) {
            float *score = rows.out + i * rows.out_stride + v * LANES;
            const vec second =
                load(q->partial[1] + i * PANEL + v * LANES) * (vec)(both & 0xffff0000);
            store(score, fused(load(score), (vec)(both << 16), second));
        }
    }
}

/* Unpacks the values of up to 64 positions into q->unpacked, where they lie as BF16 ones would. */
INLINE void unpack_values(const struct queries *q, const struct segment *segment, int64_t at) {
    const struct code *code = q->kv->codes[1];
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
}

/* The BF16 scales of the quantized values in a segment's group of 16. */
INLINE void copy_value_scales(const struct kv_layer *kv, const char *values, uint16_t *to) {
    UNROLLED (pair, GROUP / 2)
        memcpy(to + 2 * pair, values + 4 * ((pair + 1) * kv->codes[1]->units - 1), 4);
}

/* Rewrites the values of 16 positions as keys would lie. */
INLINE void transpose(int dtype, const char *restrict from, char *restrict to, int64_t dims) {
    const int64_t pair = pair_of(dtype), bytes = pair * pair * element_bytes(dtype);
    for (int64_t step = 0; step < dims / pair; step++)
        UNROLLED (slot, GROUP / pair)
            memcpy(to + (step * GROUP / pair + slot) * bytes,
                   from + (slot * dims / pair + step) * bytes, bytes);
    /* In BF16 that moved squares of two slots by two dims, which are now turned too. */
    typedef uint64_t squares __attribute__((vector_size(sizeof(vec))));
    for (int64_t i = 0; dtype == BF16 && i < 2 * GROUP * dims; i += sizeof(vec)) {
        const squares x = (squares)load(to + i), swapped = (x ^ x >> 16) & 0xffff0000;
        store(to + i, (vec)(x ^ swapped ^ swapped << 16));
    }
}

/* Scores 64 positions with their values in the place of keys. */
INLINE void score_values(int dtype, const struct queries *q, const struct segment *segment,
                         int64_t at, struct rows rows, struct lookahead *ahead) {
    const struct kv_layer *kv = q->kv;
    const bool quantized = dtype == BF16 && kv->codes[0];
    const int64_t length = smaller_of(PANEL, segment->length - at), dims = padded_dims(kv, true);
    const int64_t step_bytes = GROUP * pair_of(dtype) * element_bytes(dtype);
    const int64_t group_bytes = GROUP * dims * element_bytes(dtype);
    struct slab slab = {.steps = kv->value_dim / pair_of(dtype)};
    if (quantized) unpack_values(q, segment, at);
    for (int g = 0; g < PANEL_GROUPS; g++) {
        const char *from =
            quantized ? q->unpacked + g * group_bytes : segment->values[at / GROUP + g];
        if (g * GROUP < length) transpose(dtype, from, q->transposed + g * group_bytes, dims);
        slab.group[g] = q->transposed + smaller_of(g, (length - 1) / GROUP) * group_bytes;
    }
    multiply(dtype, rows, q->count, (struct panel){&slab, 1, step_bytes, length, ahead});
    ahead->turn += PANEL_GROUPS * slab.steps;
    for (int64_t first = 0; quantized && first < length; first += GROUP) {
        uint16_t scales[GROUP];
        copy_value_scales(kv, segment->values[(at + first) / GROUP], scales);
        for (int i = 0; i < q->count; i++)
            UNROLLED (v, GROUP_VECS) {
                float *score = rows.out + i * rows.out_stride + first + v * LANES;
                store(score, load(score) * load_bf16((char *)(scales + v * LANES)));
            }
    }
}

/* Fills q->scores. The scores of positions that are not visible may be anything. */
INLINE void score_segment(int dtype, const struct queries *q, const struct segment *segments,
                          struct lookahead ahead[][2]) {
    const struct kv_layer *kv = q->kv;
    const int64_t key_parts = q->key_dims ? kv->pieces : 0;
    const int64_t parts = key_parts + (q->latent_dims ? kv->pieces : 0);
    for (int64_t part = 0; part < parts; part++) {
        const int64_t piece = part % kv->pieces;
        const struct segment *segment = segments + piece;
        const int64_t dim =
            part < key_parts ? piece * kv->head_dim : q->key_dims + piece * kv->value_dim;
        for (int64_t at = 0; at < segment->length; at += PANEL) {
            const struct rows rows = part ? from_dim(dtype, q, dim, q->partial[0], PANEL)
                                          : from_dim(dtype, q, dim, q->scores + at, SCORE_STRIDE);
            if (part >= key_parts) score_values(dtype, q, segment, at, rows, ahead[piece]);
            else if (dtype == BF16 && kv->codes[0])
                score_quantized_keys(q, segment, at, rows, ahead[piece]);
            else score_keys(dtype, q, segment, at, rows, ahead[piece]);
            for (int i = 0; part && i < q->count; i++)
                UNROLLED (v, PANEL / LANES) {
                    float *score = q->scores + i * SCORE_STRIDE + at + v * LANES;
                    store(score, load(score) + load(q->partial[0] + i * PANEL + v * LANES));
                }
        }
    }
}

/* TurboQuant stores each piece rotated, so the queries are rotated too, once for the whole step. */
struct rotation_job {
    const float *matrix, *from;
    float *to;
    int64_t dims, count, from_stride; /* A row has `count` pieces of so many dims. */
};

KERNEL void rotate_pieces(const void *context, int64_t row, int thread) {
    const struct rotation_job *job = context;
    rotate_rows(job->matrix, job->dims, job->from + row * job->from_stride,
                job->to + row * job->count * job->dims, job->count);
}

INLINE bool is_rotated(const struct kv_layer *kv) { return kv->codes[0] && kv->codes[0]->rotation; }
