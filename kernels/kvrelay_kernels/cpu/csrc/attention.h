/* Paged causal attention, the same routine for a prompt's rows and for a generated token's.
 * Order: a score is one chain along the head's dims (tile.h). Softmax subtracts the row's true
 * maximum and sums in 16 lanes by position. An output is one chain along positions, from 0.
 * Later positions enter with weight zero, so a row's bits do not depend on its batch or on the
 * block size. */
#pragma once

enum { QUERIES_PER_ITEM = 24 }; /* Tokens times the heads of a group: they share each KV read. */

struct attend_job {
    const struct attend *op;
    const struct scratch *own;
    int64_t group, tokens_per_item, padded_dims;
};

/* One KV head of one sequence, up to a length. */
struct history {
    const struct kv_layer *kv;
    const int32_t *table;
    int64_t head, length, padded_dims;
    char *gathered; /* Room for a tile of 64 positions. */
};

/* The pool is read where it lies if its blocks are made of whole groups of columns. */
INLINE bool reads_in_place(const struct kv_layer *kv) {
    return kv->block_size % GROUP == 0 && kv->head_dim % GROUP == 0;
}

/* Any other shape is first copied, a tile at a time, into one block of 64 slots. */
INLINE void gather_tile_as(int dtype, const struct history *h, int64_t start, bool values) {
    const struct kv_layer *kv = h->kv;
    const int64_t size = element_bytes(dtype);
    if (start + PANEL > h->length) memset(h->gathered, 0, PANEL * h->padded_dims * size);
    for (int64_t i = 0; i < smaller_of(PANEL, h->length - start); i++) {
        const char *source = head_in_block(kv, h->table, start + i, h->head, values);
        const int64_t slot = (start + i) % kv->block_size;
        for (int64_t dim = 0; dim < kv->head_dim; dim++) {
            int64_t to = values ? value_index(dtype, h->padded_dims, i, dim)
                                : key_index(dtype, PANEL, i, dim);
            int64_t from = values ? value_index(dtype, kv->head_dim, slot, dim)
                                  : key_index(dtype, kv->slots, slot, dim);
            memcpy(h->gathered + to * size, source + from * size, size);
        }
    }
}

/* Where 16 positions start. Past the end the last 16 stand in: readable, and never counted. */
INLINE const char *find_group(int dtype, const struct history *h, int64_t position, bool values) {
    position = smaller_of(position, (h->length - 1) / GROUP * GROUP);
    const bool in_place = reads_in_place(h->kv);
    const char *block =
        in_place ? head_in_block(h->kv, h->table, position, h->head, values) : h->gathered;
    const int64_t slot =
        in_place ? (uint32_t)position % (uint32_t)h->kv->block_size : position % PANEL;
    return block + slot * (values ? h->padded_dims : pair_of(dtype)) * element_bytes(dtype);
}

INLINE void score_keys(int dtype, const struct history *h, struct rows rows, int count) {
    const int64_t slots = reads_in_place(h->kv) ? h->kv->slots : PANEL, pair = pair_of(dtype);
    for (int64_t start = 0; start < h->length; start += PANEL, rows.out += PANEL) {
        if (!reads_in_place(h->kv)) gather_tile_as(dtype, h, start, false);
        struct slab slab = {.steps = h->kv->head_dim / pair};
        for (int g = 0; g < PANEL_GROUPS; g++) {
            slab.group[g] = find_group(dtype, h, start + g * GROUP, false);
            slab.ahead[g] = start + PANEL < h->length
                                ? find_group(dtype, h, start + PANEL + g * GROUP, false)
                                : find_group(dtype, h, g * GROUP, true);
        }
        struct panel panel = {&slab, 1, slots * pair * element_bytes(dtype),
                              smaller_of(PANEL, h->length - start)};
        multiply(dtype, rows, count, &panel);
    }
}

/* Turns a row's scores into the left side for the values, in place, and returns its sum. */
INLINE float soften(int dtype, float *scores, int64_t visible, int64_t length, float scale) {
    length = round_up(length, GROUP);
    for (int64_t i = visible; i < length; i++) scores[i] = -INFINITY;
    const float top = largest(scores, length);
    struct lanes sums = {0};
    for (int64_t i = 0; i < length; i += GROUP)
        UNROLLED (v, GROUP_VECS) {
            vec weight = exp_negative((load(scores + i + v * LANES) - top) * scale);
            sums.part[v] += store_left(dtype, (char *)scores, i + v * LANES, weight);
        }
    return fold(sums);
}

INLINE void weigh_values(int dtype, const struct history *h, struct rows rows, int count) {
    const int64_t column_bytes = pair_of(dtype) * element_bytes(dtype);
    for (int64_t start = 0; start < h->length; start += PANEL) {
        if (!reads_in_place(h->kv)) gather_tile_as(dtype, h, start, true);
        for (int64_t dim = 0; dim < h->padded_dims; dim += PANEL) {
            struct slab slabs[PANEL / GROUP];
            struct panel panel = {slabs, 0, h->padded_dims * column_bytes,
                                  smaller_of(PANEL, h->padded_dims - dim)};
            for (int64_t at = start; at < smaller_of(start + PANEL, h->length); at += GROUP) {
                struct slab *slab = &slabs[panel.slab_count++];
                slab->steps = divide_up(smaller_of(GROUP, h->length - at), pair_of(dtype));
                const char *here = find_group(dtype, h, at, true),
                           *next = find_group(dtype, h, at + PANEL, true);
                for (int g = 0; g < PANEL_GROUPS; g++) {
                    int64_t offset =
                        smaller_of(dim + g * GROUP, h->padded_dims - GROUP) * column_bytes;
                    slab->group[g] = here + offset;
                    slab->ahead[g] = next + offset;
                }
            }
            struct rows part = {rows.left + start * left_bytes(dtype), rows.out + dim,
                                rows.left_stride, rows.out_stride, start > 0};
            multiply(dtype, part, count, &panel);
        }
    }
}

INLINE void attend_tokens(int dtype, const struct attend_job *job, int64_t head, int64_t first,
                          int64_t tokens, char *scratch) {
    const struct attend *op = job->op;
    const int64_t dims = op->kv.head_dim, group = job->group, width = round_up(dims, PANEL);
    const int64_t qkv_heads = op->query_heads + 2 * op->kv.heads,
                  position = op->batch.positions[first];
    const int count = tokens * group;

    float *gathered = (float *)scratch, *queries = gathered + PANEL * width,
          *mixed = queries + count * width;
    float *scores = mixed + count * width;
    const int64_t score_stride = round_up(position + tokens, PANEL) + GROUP;
    float *totals = scores + count * score_stride;
    struct history history = {&op->kv,
                              op->batch.blocks + op->batch.table_starts[first],
                              head,
                              position + tokens,
                              job->padded_dims,
                              (char *)gathered};

    for (int q = 0; q < count; q++) {
        const float *query =
            op->qkv + ((first + q / group) * qkv_heads + head * group + q % group) * dims;
        for (int64_t k = 0; k < dims; k += LANES)
            store_left(dtype, (char *)(queries + q * width), k, load_some(query + k, dims - k));
    }
    score_keys(dtype, &history,
               (struct rows){(char *)queries, scores, 4 * width, score_stride, false}, count);
    for (int q = 0; q < count; q++)
        totals[q] = soften(dtype, scores + q * score_stride, position + q / group + 1,
                           history.length, op->scale);
    weigh_values(dtype, &history,
                 (struct rows){(char *)scores, mixed, 4 * score_stride, width, false}, count);
    for (int q = 0; q < count; q++) {
        float *out =
            op->out + ((first + q / group) * op->query_heads + head * group + q % group) * dims;
        for (int64_t k = 0; k < dims; k += LANES)
            store_some(out + k, load(mixed + q * width + k) / totals[q], dims - k);
    }
}

INLINE bool starts_item(const struct attend_job *job, int64_t row) {
    const struct batch *batch = &job->op->batch;
    return !same_sequence(batch, row, row - 1) || batch->positions[row] % job->tokens_per_item == 0;
}

/* There is an item for each row and KV head, longest first. A row that starts a run of tokens
 * computes the whole run, and the others return at once. */
KERNEL void attend_item(const void *context, int64_t item, int thread) {
    const struct attend_job *job = context;
    const int64_t rows = *job->op->batch.rows, first = rows - 1 - item % rows;
    if (!starts_item(job, first)) return;
    int64_t tokens = 1;
    while (first + tokens < rows && !starts_item(job, first + tokens)) tokens++;
    WITH_DTYPE(attend_tokens, job->op->kv.dtype, job, item / rows, first, tokens,
               job->own[thread].data);
}

KERNEL bool run_attend(struct runtime *runtime, const void *arguments) {
    const struct attend *op = arguments;
    const int64_t group = op->query_heads / op->kv.heads, width = round_up(op->kv.head_dim, PANEL);
    struct attend_job job = {op, runtime->own, group, divide_up(QUERIES_PER_ITEM, group),
                             round_up(op->kv.head_dim, GROUP)};
    const int64_t per_query = 2 * width + round_up(op->batch.max_context, PANEL) + GROUP + 1;
    const int64_t floats = PANEL * width + job.tokens_per_item * group * per_query;
    if (!reserve_scratch(runtime, 0, floats * sizeof(float))) return false;
    team_run(runtime->team, attend_item, &job, *op->batch.rows * op->kv.heads);
    return true;
}
