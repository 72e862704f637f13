/* Paged causal attention, with one routine for prefill and decode.
 * Order of summation: positions are split into segments at fixed multiples of 256. Within a
 * segment, a score is a sequential sum over the head's dims (tile.h), the softmax subtracts the
 * segment's maximum and sums in 16 lanes, and an output is a sequential sum over positions, in
 * which masked ones have weight zero. The segments' partial results are then merged first to last,
 * as in flash decoding, and a fully masked one changes nothing. So a row's bits do not depend on
 * its batch, the block size, or which thread took which segment. */
#pragma once

enum {
    QUERIES_PER_ITEM = 24, /* Tokens times query heads in one work item. They share each KV read. */
    SCORE_STRIDE = SEGMENT + GROUP,
};

#define NO_SCORE -1e30f /* Finite, so that a segment with no visible key weighs zero. */

/* One query's attention over some of its segments, before the division by the weights' total. */
struct softmax_state {
    float top, total;
    _Alignas(64) float values[];
};

struct attend_job {
    const struct attend *op;
    const struct scratch *per_thread;
    int64_t group, tokens_per_item, padded_dims;
    int64_t width;    /* The dims, padded to whole panels. */
    int64_t segments; /* If each segment is a work item: how many the longest row has. */
    struct softmax_state *parts;
    bool rotated; /* The KV is stored rotated, as TurboQuant does. */
};

/* Consecutive tokens of one sequence, against one KV head. */
struct queries {
    int64_t first_row, tokens, head;
    int count;
    const int32_t *table;
    int64_t position;
    float *left, *partial, *scores; /* These five point into the thread's scratch memory. */
    char *gathered, *unpacked;
};

INLINE int64_t state_floats(const struct attend_job *job) { return GROUP + job->width; }
INLINE struct softmax_state *state_at(const struct attend_job *job, struct softmax_state *first,
                                      int64_t index) {
    return (struct softmax_state *)((float *)first + index * state_floats(job));
}

INLINE void score_keys(int dtype, const struct attend_job *job, const struct queries *q,
                       const struct segment *segment, struct lookahead ahead) {
    const int64_t pair = pair_of(dtype);
    for (int64_t at = 0; at < segment->length; at += PANEL) {
        struct slab slab = {.steps = job->op->layer.head_dim / pair};
        for (int g = 0; g < PANEL_GROUPS; g++) slab.group[g] = segment->keys[at / GROUP + g];
        struct panel panel = {&slab, 1, segment->slots * pair * element_bytes(dtype),
                              smaller_of(PANEL, segment->length - at), &ahead};
        struct rows rows = {(char *)q->left, q->scores + at, 4 * job->width, SCORE_STRIDE};
        multiply(dtype, rows, q->count, panel);
        ahead.turn += PANEL_GROUPS * slab.steps;
    }
}

/* Replaces a row's scores with unnormalized softmax weights, in the form that the product with the
 * values takes. value_scales is NULL unless the KV is quantized. */
INLINE void softmax(int dtype, const struct attend *op, float *scores, int64_t visible,
                    int64_t length, bool skips_first, const float *value_scales,
                    struct softmax_state *state) {
    const float scale = op->scale, cap = op->cap / scale;
    length = round_up(length, GROUP);
    for (int64_t i = 0; cap && i < length; i += LANES)
        store(scores + i, soft_cap(load(scores + i), cap));
    const int64_t before_window = op->window ? smaller_of(visible - op->window, length) : 0;
    for (int64_t i = 0; i < before_window; i++) scores[i] = -INFINITY;
    if (skips_first) scores[0] = -INFINITY;
    for (int64_t i = visible; i < length; i++) scores[i] = -INFINITY;
    const float top = before_window == length ? NO_SCORE : largest(scores, length);
    struct lanes sums = {0};
    for (int64_t i = 0; i < length; i += GROUP)
        UNROLLED (v, GROUP_VECS) {
            const vec below = load(scores + i + v * LANES) - top;
            const vec weight = dtype == BF16 ? rough_exp2(below, scale * 1.44269504f)
                                             : exp_negative(below * scale);
            const vec scaled = value_scales ? weight * load(value_scales + i + v * LANES) : weight;
            const vec rounded = store_left(dtype, (char *)scores, i + v * LANES, scaled);
            sums.part[v] += value_scales ? weight : rounded;
        }
    state->top = top;
    state->total = sum_lanes(sums);
}

/* Multiplies the weights by the values, starting at the window's edge. Earlier values would only
 * add zeros, but may be NaN. */
INLINE void weigh_values(int dtype, const struct attend_job *job, const struct queries *q,
                         const struct segment *segment, struct lookahead ahead,
                         struct softmax_state *states) {
    const int64_t pair = pair_of(dtype), dims = job->padded_dims;
    const int64_t column_bytes = pair * element_bytes(dtype), step_bytes = dims * column_bytes;
    const char *starts[SEGMENT_GROUPS + 1];
    struct slab slabs[SEGMENT_GROUPS + 1];
    int64_t count = 0;
    for (int64_t at = segment->first, end; at < segment->length; at = end, count++) {
        end = smaller_of(round_up(at + 1, GROUP), segment->length);
        starts[count] = segment->values[at / GROUP] + at % GROUP / pair * step_bytes;
        if (at % pair) { /* The edge splits a BF16 pair, so read a copy without its older half. */
            for (int64_t i = 0; i < step_bytes; i += sizeof(vec))
                store(q->unpacked + i, (vec)((uvec)load(starts[count] + i) & 0xffff0000));
            starts[count] = q->unpacked;
            end = at + 1;
        }
        slabs[count].steps = divide_up(end - at, pair);
    }
    const char *weights = (char *)q->scores + segment->first / pair * pair * left_bytes(dtype);
    for (int64_t dim = 0; dim < dims; dim += PANEL) {
        struct panel panel = {slabs, count, step_bytes, smaller_of(PANEL, dims - dim), &ahead};
        for (int s = 0; s < count; s++)
            for (int g = 0; g < PANEL_GROUPS; g++) {
                const int64_t offset = smaller_of(dim + g * GROUP, dims - GROUP) * column_bytes;
                slabs[s].group[g] = starts[s] + offset;
            }
        struct rows rows = {weights, states->values + dim, 4 * SCORE_STRIDE, state_floats(job)};
        multiply(dtype, rows, q->count, panel);
        ahead.turn += PANEL_GROUPS * SEGMENT / pair;
    }
}

INLINE void softmax_all(int dtype, const struct attend_job *job, const struct queries *q,
                        int64_t start, int64_t length, const float *value_scales,
                        struct softmax_state *states) {
    for (uint32_t i = 0; i < q->count; i++)
        softmax(dtype, job->op, q->scores + i * SCORE_STRIDE,
                q->position + i / (uint32_t)job->group + 1 - start, length,
                job->op->skips_first && !start, value_scales, state_at(job, states, i));
}

#include "attention_quantized.h"

INLINE int64_t oldest_visible(const struct attend *op, int64_t position) {
    return op->window && position >= op->window ? position - op->window + 1 : 0;
}

/* Writes each query's softmax state for one segment. */
INLINE void attend_segment_as(int dtype, const struct attend_job *job, const struct queries *q,
                              int64_t start, struct softmax_state *states) {
    const struct kv_layer *kv = &job->op->layer;
    const int64_t end = q->position + q->tokens;
    struct segment segment;
    find_segment(kv, q->table, q->head, start, end, &segment);
    const int64_t oldest = oldest_visible(job->op, q->position);
    segment.first = oldest > start ? oldest - start : 0;
    if (!reads_in_place(kv))
        gather_segment(dtype, kv, q->table, q->head, start, q->gathered, &segment);

    /* Half of the next segment is prefetched with the keys, and half with the values. */
    const char *next[SEGMENT_GROUPS];
    if (start + SEGMENT < end) find_pieces(kv, q->table, q->head, start + SEGMENT, end, next);
    else find_pieces(kv, q->table, (q->head + 1) % kv->heads, 0, end, next);
    const uint32_t stride =
        (uint32_t)(GROUP * pair_of(dtype) * token_bytes(kv)) / (uint32_t)(2 * kv->head_dim);
    struct lookahead ahead[2] = {{.stride = stride}, {.stride = stride}};
    for (int g = 0; g < SEGMENT_GROUPS; g++) ahead[g / STREAMS].stream[g % STREAMS] = next[g];

    if (dtype == BF16 && kv->codes[0])
        return attend_quantized(job, q, start, &segment, ahead, states);
    score_keys(dtype, job, q, &segment, ahead[0]);
    softmax_all(dtype, job, q, start, segment.length, NULL, states);
    weigh_values(dtype, job, q, &segment, ahead[1], states);
}

KERNEL void attend_segment(const struct attend_job *job, const struct queries *q, int64_t start,
                           struct softmax_state *states) {
    WITH_DTYPE(attend_segment_as, job->op->layer.dtype, job, q, start, states);
}

/* Rescales each pair of states to their common maximum, and adds the later to the earlier. */
INLINE void merge(const struct attend_job *job, struct softmax_state *earlier,
                  struct softmax_state *later, int count) {
    for (int i = 0; i < count; i++) {
        struct softmax_state *a = state_at(job, earlier, i), *b = state_at(job, later, i);
        const float top = a->top > b->top ? a->top : b->top;
        const vec factors = exp_negative(((vec){a->top, b->top} - top) * job->op->scale);
        for (int64_t k = 0; k < job->padded_dims; k += LANES)
            store(a->values + k,
                  load(a->values + k) * factors[0] + load(b->values + k) * factors[1]);
        a->total = a->total * factors[0] + b->total * factors[1];
        a->top = top;
    }
}

INLINE void write_outputs(const struct attend_job *job, int64_t first_row, int64_t head,
                          struct softmax_state *states, int count) {
    const int64_t dims = job->op->layer.head_dim, group = job->group;
    for (int i = 0; i < count; i++) {
        const struct softmax_state *state = state_at(job, states, i);
        const int64_t row = first_row + i / group;
        float *out = job->op->out + (row * job->op->query_heads + head * group + i % group) * dims;
        for (int64_t k = 0; k < dims; k += LANES)
            store_some(out + k, load(state->values + k) / state->total, dims - k);
    }
}

INLINE struct queries load_queries(const struct attend_job *job, int64_t first_row, int64_t tokens,
                                   int64_t head, int thread) {
    const struct attend *op = job->op;
    const int64_t dims = op->layer.head_dim, group = job->group;
    struct queries q = {first_row,
                        tokens,
                        head,
                        tokens * group,
                        table_of(&op->layer, &op->batch, first_row),
                        op->batch.positions[first_row],
                        .gathered = job->per_thread[thread].data};
    /* Gathered BF16 and quantized KV fill only the first half of their room. */
    q.unpacked = q.gathered + 4 * SEGMENT * job->width;
    q.left = (float *)q.gathered + 2 * SEGMENT * job->width;
    q.partial = q.left + q.count * job->width;
    q.scores = q.partial + q.count * PANEL;
    const int64_t row_heads = op->query_heads + (job->rotated ? 0 : 2 * op->layer.heads);
    for (int i = 0; i < q.count; i++) {
        const int64_t heads_before = (first_row + i / group) * row_heads + head * group + i % group;
        const float *query = (job->rotated ? op->out : op->qkv) + heads_before * dims;
        for (int64_t k = 0; k < dims; k += LANES)
            store_left(op->layer.dtype, (char *)(q.left + i * job->width), k,
                       load_some(query + k, dims - k));
    }
    return q;
}

/* Where the first segment that a position sees starts. */
INLINE int64_t first_start(const struct attend *op, int64_t position) {
    return oldest_visible(op, position) / SEGMENT * SEGMENT;
}

INLINE bool starts_item(const struct attend_job *job, int64_t row) {
    const struct batch *batch = &job->op->batch;
    return !same_sequence(batch, row, row - 1) ||
           (batch->positions[row] & (job->tokens_per_item - 1)) == 0;
}

/* There is a work item for each row and KV head. The first row of a run of tokens computes the
 * whole run, and the other rows return at once. */
KERNEL void attend_run(const void *context, int64_t item, int thread) {
    const struct attend_job *job = context;
    const int64_t rows = *job->op->batch.rows, heads = job->op->layer.heads;
    /* A prompt's rows go head by head, so that one head's KV stays in the cache. */
    const bool by_head = has_long_runs(&job->op->batch);
    const int64_t row = by_head ? item % rows : item / heads,
                  head = by_head ? item / rows : item % heads;
    if (!starts_item(job, row)) return;
    int64_t tokens = 1;
    while (row + tokens < rows && !starts_item(job, row + tokens)) tokens++;

    const struct queries q = load_queries(job, row, tokens, head, thread);
    struct softmax_state *states = (struct softmax_state *)(q.scores + q.count * SCORE_STRIDE),
                         *part = state_at(job, states, q.count);
    const int64_t first = first_start(job->op, q.position);
    for (int64_t start = first; start <= q.position; start += SEGMENT) {
        attend_segment(job, &q, start, start > first ? part : states);
        if (start > first) merge(job, states, part, q.count);
    }
    write_outputs(job, row, head, states, q.count);
}

/* When there are too few rows and heads to occupy the threads, each segment is a work item. */
KERNEL void attend_part(const void *context, int64_t item, int thread) {
    const struct attend_job *job = context;
    const int64_t heads = job->op->layer.heads, row = item / job->segments / heads;
    const int64_t position = job->op->batch.positions[row];
    const int64_t start = first_start(job->op, position) + item % job->segments * SEGMENT;
    if (start > position) return;
    const struct queries q = load_queries(job, row, 1, item / job->segments % heads, thread);
    attend_segment(job, &q, start, state_at(job, job->parts, item * job->group));
}

INLINE int64_t segments_seen(const struct attend *op, int64_t row) {
    const int64_t position = op->batch.positions[row];
    return (position - first_start(op, position)) / SEGMENT + 1;
}

KERNEL void merge_parts(const void *context, int64_t item, int thread) {
    const struct attend_job *job = context;
    const int64_t heads = job->op->layer.heads, row = item / heads;
    struct softmax_state *states = state_at(job, job->parts, item * job->segments * job->group);
    for (int64_t segment = 1; segment < segments_seen(job->op, row); segment++)
        merge(job, states, state_at(job, states, segment * job->group), job->group);
    write_outputs(job, row, item % heads, states, job->group);
}

KERNEL bool run_attend(struct runtime *runtime, const void *arguments) {
    const struct attend *op = arguments;
    const int64_t rows = *op->batch.rows, heads = op->layer.heads;
    struct attend_job job = {op,
                             runtime->per_thread,
                             .group = op->query_heads / heads,
                             .tokens_per_item = 1,
                             .padded_dims = round_up(op->layer.head_dim, GROUP),
                             .width = round_up(op->layer.head_dim, PANEL)};
    /* A power of two, so that no run of tokens straddles two segments. */
    while (job.tokens_per_item * job.group < QUERIES_PER_ITEM) job.tokens_per_item *= 2;

    const int64_t few_rows = divide_up(2 * runtime->threads, heads);
    const int64_t parts = few_rows * op->query_heads * divide_up(op->batch.max_context, SEGMENT);
    const int64_t per_query = job.width + PANEL + SCORE_STRIDE + 2 * state_floats(&job);
    const int64_t own = 2 * SEGMENT * job.width + job.tokens_per_item * job.group * per_query;
    if (!reserve_scratch(runtime, parts * state_floats(&job) * sizeof(float), own * sizeof(float)))
        return false;

    for (int64_t row = 0; rows <= few_rows && row < rows; row++)
        if (segments_seen(op, row) > job.segments) job.segments = segments_seen(op, row);
    job.rotated = op->layer.codes[0] && op->layer.codes[0]->rotation;
    if (job.rotated) parallel_for(runtime->pool, rotate_queries, op, rows);
    if (job.segments > 1) {
        job.parts = (struct softmax_state *)runtime->shared.data;
        parallel_for(runtime->pool, attend_part, &job, rows * heads * job.segments);
        parallel_for(runtime->pool, merge_parts, &job, rows * heads);
    } else {
        parallel_for(runtime->pool, attend_run, &job, rows * heads);
    }
    if (job.rotated) parallel_for(runtime->pool, rotate_outputs, op, rows);
    return true;
}
