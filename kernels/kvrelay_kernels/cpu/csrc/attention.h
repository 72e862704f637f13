/* Paged causal attention, with one routine for prefill and decode.
 * Order of summation: positions are split into segments at fixed multiples of 256. Within a
 * segment, scores are as scores.h says, the softmax subtracts the segment's maximum and sums in 16
 * lanes, and an output is a sequential sum over positions, in which masked ones have weight zero.
 * The segments' partial results are then merged first to last, as in flash decoding, and a fully
 * masked one changes nothing. So a row's bits do not depend on its batch, the block size, or which
 * thread took which segment. Sparse attention does the same over its list of selected positions. */
#pragma once

/* Tokens times query heads in one work item. They share each KV read and, in latent attention, the
 * cost of transposing it. */
enum { QUERIES_PER_ITEM = 24, LATENT_QUERIES_PER_ITEM = 48 };

#define NO_SCORE -1e30f /* Finite, so that a segment with no visible key weighs zero. */

/* One query's attention over some of its segments, before the division by the weights' total. */
struct softmax_state {
    float top, total;
    _Alignas(64) float values[];
};

struct attend_job {
    const struct attend *op;
    const struct scratch *per_thread;
    const float *queries, *latent_queries; /* The op's own, or else rotated copies. */
    int64_t stride, group, tokens_per_item;
    int64_t piece_floats; /* A piece of a value in a state, padded to whole panels. */
    int64_t segments;     /* If each segment is a work item: how many the longest row has. */
    struct softmax_state *parts;
};

/* Consecutive tokens of one sequence, against one KV head. */
struct attend_item {
    struct queries q;
    struct visible visible;
    int64_t head, first_row;
    float *raw_scores;
    struct softmax_state *states; /* Room for two for each query. */
};

INLINE int64_t state_floats(const struct attend_job *job) {
    return GROUP + job->op->layer.pieces * job->piece_floats;
}
INLINE struct softmax_state *state_at(const struct attend_job *job, struct softmax_state *first,
                                      int64_t index) {
    return (struct softmax_state *)((float *)first + index * state_floats(job));
}

/* The position of the first (-1) or last (1) of the step's rows in a row's sequence. */
INLINE int64_t end_of_block(const struct batch *batch, int64_t row, int direction) {
    while (same_sequence(batch, row, row + direction)) row += direction;
    return batch->positions[row];
}

INLINE struct visible visible_to(const struct attend *op, int64_t row) {
    const int64_t position = op->batch.positions[row], window = op->window;
    struct visible found = {table_of(&op->layer, &op->batch, row), NULL, 0, position + 1};
    if (op->selected) {
        const float *list = op->selected + row * op->list_width;
        found.end = list[0];
        if (found.end <= position || op->layer.rate > 1) found.selected = list + 1; /* Not all. */
    }
    if (op->sight == WHOLE_BLOCK) found.end = end_of_block(&op->batch, row, 1) + 1;
    if (op->ahead && op->ahead[row] > 0) /* The bound keeps even a wrong one inside the table. */
        found.end = fminf(found.end + op->ahead[row], op->batch.max_context);
    const int64_t from = op->sight >= BLOCK ? end_of_block(&op->batch, row, -1) : position;
    if (window && from >= window)
        found.oldest = op->sight == CHUNKED ? from - from % window : from - window + 1;
    return found;
}

/* Caps a query's scores, hides all but those from `first` to `end`, and returns the largest. */
INLINE float mask_scores(const struct attend *op, float *scores, int64_t first, int64_t end,
                         int64_t length) {
    if (end <= 0) first = end = length; /* Only a later row, which sees ahead, gets this far. */
    const float cap = op->cap / op->scale;
    for (int64_t i = 0; cap && i < length; i += LANES)
        store(scores + i, soft_cap(load(scores + i), cap));
    for (int64_t i = 0; i < smaller_of(first, length); i++) scores[i] = -INFINITY;
    for (int64_t i = end; i < length; i++) scores[i] = -INFINITY;
    return first >= length ? NO_SCORE : largest(scores, length);
}

/* Replaces a query's scores with unnormalized softmax weights, in the form that the product with
 * the values takes, and returns their total. value_scales is NULL unless those are quantized. */
INLINE float exponentiate(int dtype, float *scores, int64_t length, float top, float scale,
                          const float *value_scales) {
    struct lanes sums = {0};
    IN_FOURS (i, length, GROUP)
        UNROLLED (v, GROUP_VECS) {
            const vec below = load(scores + i + v * LANES) - top;
            const vec weight = dtype == BF16 ? rough_exp2(below, scale * 1.44269504f)
                                             : exp_negative(below * scale);
            const vec scaled = value_scales ? weight * load(value_scales + i + v * LANES) : weight;
            const vec rounded = store_left(dtype, (char *)scores, i + v * LANES, scaled);
            sums.part[v] += value_scales ? weight : rounded;
        }
    return sum_lanes(sums);
}

/* All maxima come first, so that the processor need not wait for each before its exponentials. */
INLINE void softmax_all(int dtype, const struct attend_job *job, const struct attend_item *item,
                        int64_t start, int64_t length, const float *value_scales,
                        struct softmax_state *states) {
    const struct attend *op = job->op;
    length = round_up(length, GROUP);
    for (int64_t i = 0, row = item->first_row; i < item->q.count; row++) {
        const struct visible own = visible_to(op, row);
        const int64_t oldest = own.oldest ? own.oldest : op->skips_first;
        for (const int64_t end = i + job->group; i < end; i++)
            state_at(job, states, i)->top = mask_scores(op, item->q.scores + i * SCORE_STRIDE,
                                                        oldest - start, own.end - start, length);
    }
    for (int64_t i = 0; i < item->q.count; i++) {
        struct softmax_state *state = state_at(job, states, i);
        state->total = exponentiate(dtype, item->q.scores + i * SCORE_STRIDE, length, state->top,
                                    op->scale, value_scales);
    }
}

/* Multiplies the weights by the values, starting at the window's edge. Earlier values would only
 * add zeros, but may be NaN. Each query's sums are `stride` floats after the last one's. */
INLINE void weigh_values(int dtype, const struct queries *q, const struct segment *segment,
                         struct lookahead ahead, float *sums, int64_t stride) {
    const int64_t pair = pair_of(dtype), dims = padded_dims(q->kv, true);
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
        multiply(dtype, (struct rows){weights, sums + dim, 4 * SCORE_STRIDE, stride}, q->count,
                 panel);
        ahead.turn += PANEL_GROUPS * SEGMENT / pair;
    }
}

/* Writes each query's softmax state for one segment. */
INLINE void attend_segment_as(int dtype, const struct attend_job *job,
                              const struct attend_item *item, int64_t start,
                              struct softmax_state *states) {
    const struct queries *q = &item->q;
    const struct kv_layer *kv = q->kv;
    const bool quantized = dtype == BF16 && kv->codes[0];
    struct segment segments[MOST_PIECES];
    struct lookahead ahead[MOST_PIECES][2];
    find_segments(dtype, kv, &item->visible, item->head, start, q->gathered, segments);
    for (int64_t i = 0; i < kv->pieces; i++)
        look_ahead(kv, &item->visible, item->head * kv->pieces + i, start, ahead[i]);
    score_segment(dtype, q, segments, ahead);

    /* The weights include the scales of quantized values, so each piece of those has its own. */
    const int64_t length = segments->length, score_bytes = 4 * q->count * SCORE_STRIDE;
    if (!quantized) softmax_all(dtype, job, item, start, length, NULL, states);
    else if (kv->pieces > 1) memcpy(item->raw_scores, q->scores, score_bytes);
    for (int64_t i = 0; i < kv->pieces; i++) {
        float *sums = states->values + i * job->piece_floats, scales[SEGMENT];
        if (quantized) {
            if (i) memcpy(q->scores, item->raw_scores, score_bytes);
            load_value_scales(kv, segments + i, scales);
            softmax_all(BF16, job, item, start, length, scales, states);
            weigh_quantized_values(q, segments + i, ahead[i][1], sums, state_floats(job));
        } else {
            weigh_values(dtype, q, segments + i, ahead[i][1], sums, state_floats(job));
        }
    }
}

KERNEL void attend_segment(const struct attend_job *job, const struct attend_item *item,
                           int64_t start, struct softmax_state *states) {
    WITH_DTYPE(attend_segment_as, job->op->layer.dtype, job, item, start, states);
}

/* Rescales each pair of states to their common maximum, and adds the later to the earlier. */
INLINE void merge(const struct attend_job *job, struct softmax_state *earlier,
                  struct softmax_state *later, int count) {
    const struct kv_layer *kv = &job->op->layer;
    const int64_t end = kv->pieces * job->piece_floats, dims = padded_dims(kv, true);
    for (int i = 0; i < count; i++) {
        struct softmax_state *a = state_at(job, earlier, i), *b = state_at(job, later, i);
        const float top = a->top > b->top ? a->top : b->top;
        const vec factors = exp_negative(((vec){a->top, b->top} - top) * job->op->scale);
        for (int64_t first = 0; first < end; first += job->piece_floats)
            for (int64_t k = first; k < first + dims; k += LANES)
                store(a->values + k,
                      load(a->values + k) * factors[0] + load(b->values + k) * factors[1]);
        a->total = a->total * factors[0] + b->total * factors[1];
        a->top = top;
    }
}

/* What a state's sums are divided by. A sink adds to the total, and to nothing else. */
INLINE float total_with_sink(const struct attend *op, const struct softmax_state *state,
                             int64_t head) {
    if (!op->sinks) return state->total;
    const float above = op->sinks[head] - state->top * op->scale;
    return state->total + exp_of(above < 50 ? above : 50); /* Finite, and nothing else counts. */
}

INLINE void write_outputs(const struct attend_job *job, int64_t first_row, int64_t kv_head,
                          struct softmax_state *states, int count) {
    const struct attend *op = job->op;
    const int64_t dims = op->layer.value_dim, pieces = op->layer.pieces, group = job->group;
    for (int i = 0; i < count; i++) {
        const struct softmax_state *state = state_at(job, states, i);
        const int64_t row = first_row + i / group, head = kv_head * group + i % group;
        const int64_t query = row * op->query_heads + head;
        float *out = op->out + query * pieces * dims;
        if (op->selected && !op->selected[row * op->list_width]) {
            memset(out, 0, pieces * dims * sizeof *out);
            if (op->log_totals) op->log_totals[query] = NO_SCORE;
            continue;
        }
        const float total = total_with_sink(op, state, head);
        if (op->log_totals) op->log_totals[query] = state->top * op->scale + natural_log(total);
        for (int64_t piece = 0; piece < pieces; piece++, out += dims)
            for (int64_t k = 0; k < dims; k += LANES)
                store_some(out + k, load(state->values + piece * job->piece_floats + k) / total,
                           dims - k);
    }
}

INLINE struct queries queries_for(const struct attend_job *job, int64_t tokens) {
    const struct kv_layer *kv = &job->op->layer;
    return (struct queries){kv, tokens * job->group, kv->pieces * kv->head_dim,
                            job->op->latent_queries ? kv->pieces * kv->value_dim : 0};
}

INLINE struct attend_item load_item(const struct attend_job *job, int64_t first_row, int64_t tokens,
                                    int64_t kv_head, int thread) {
    const struct attend *op = job->op;
    const int64_t group = job->group;
    struct attend_item item = {queries_for(job, tokens), visible_to(op, first_row), kv_head,
                               first_row};
    item.visible.end = visible_to(op, first_row + tokens - 1).end;
    const struct queries *q = &item.q;
    float *room = (float *)job->per_thread[thread].data;
    item.raw_scores = room + place_queries(&item.q, room);
    item.states = (struct softmax_state *)(item.raw_scores + q->count * SCORE_STRIDE);
    for (int i = 0; i < q->count; i++) {
        const int64_t row = first_row + i / group, head = kv_head * group + i % group;
        const float factor = op->query_scales ? op->query_scales[op->batch.positions[row]] : 1;
        load_query(q, i, 0, job->queries + row * job->stride + head * q->key_dims, q->key_dims,
                   factor);
        if (q->latent_dims)
            load_query(q, i, q->key_dims,
                       job->latent_queries + (row * op->query_heads + head) * q->latent_dims,
                       q->latent_dims, factor);
    }
    return item;
}

/* Where the first segment with a visible entry starts. */
INLINE int64_t first_start(struct visible visible) { return visible.oldest / SEGMENT * SEGMENT; }

INLINE bool starts_item(const struct attend_job *job, int64_t row) {
    const struct batch *batch = &job->op->batch;
    return !same_sequence(batch, row, row - 1) ||
           (batch->positions[row] & (job->tokens_per_item - 1)) == 0;
}

/* A head's queries and outputs are a whole row apart, too far for the processor to foresee. */
INLINE void prefetch_rows(const struct attend_job *job, const float *first, int64_t stride,
                          int64_t dims, int64_t kv_head, int64_t row, int64_t tokens) {
    first += kv_head * job->group * dims;
    for (const int64_t end = smaller_of(row + tokens, *job->op->batch.rows); row < end; row++)
        for (int64_t k = 0; k < job->group * dims; k += GROUP)
            prefetch((const char *)(first + row * stride + k));
}

/* There is a work item for each row and KV head. The first row of a run of tokens computes the
 * whole run, and the other rows return at once. */
KERNEL void attend_run(const void *context, int64_t index, int thread) {
    const struct attend_job *job = context;
    const int64_t rows = *job->op->batch.rows, heads = job->op->layer.heads;
    /* A prompt's rows go head by head, so that one head's KV stays in the cache. */
    const bool by_head = has_long_runs(&job->op->batch);
    const int64_t row = by_head ? index % rows : index / heads,
                  head = by_head ? index / rows : index % heads;
    if (!starts_item(job, row)) return;
    int64_t tokens = 1;
    while (row + tokens < rows && !starts_item(job, row + tokens)) tokens++;

    const struct attend_item item = load_item(job, row, tokens, head, thread);
    if (by_head) { /* This item's outputs, and the next one's queries. */
        const int64_t dims = job->op->layer.pieces * job->op->layer.value_dim;
        prefetch_rows(job, job->op->out, job->op->query_heads * dims, dims, head, row, tokens);
        prefetch_rows(job, job->queries, job->stride, item.q.key_dims, head, row + tokens, tokens);
    }
    struct softmax_state *part = state_at(job, item.states, item.q.count);
    const int64_t first = first_start(item.visible);
    for (int64_t start = first; start < item.visible.end; start += SEGMENT) {
        attend_segment(job, &item, start, start > first ? part : item.states);
        if (start > first) merge(job, item.states, part, item.q.count);
    }
    write_outputs(job, row, head, item.states, item.q.count);
}

/* When there are too few rows and heads to occupy the threads, each segment is a work item. */
KERNEL void attend_part(const void *context, int64_t index, int thread) {
    const struct attend_job *job = context;
    const int64_t heads = job->op->layer.heads, row = index / job->segments / heads;
    const struct visible visible = visible_to(job->op, row);
    const int64_t start = first_start(visible) + index % job->segments * SEGMENT;
    if (start >= visible.end) return;
    const struct attend_item item = load_item(job, row, 1, index / job->segments % heads, thread);
    attend_segment(job, &item, start, state_at(job, job->parts, index * job->group));
}

INLINE int64_t segments_seen(const struct attend *op, int64_t row) {
    const struct visible visible = visible_to(op, row);
    return divide_up(visible.end - first_start(visible), SEGMENT);
}

KERNEL void merge_parts(const void *context, int64_t index, int thread) {
    const struct attend_job *job = context;
    const int64_t heads = job->op->layer.heads, row = index / heads;
    struct softmax_state *states = state_at(job, job->parts, index * job->segments * job->group);
    for (int64_t segment = 1; segment < segments_seen(job->op, row); segment++)
        merge(job, states, state_at(job, states, segment * job->group), job->group);
    write_outputs(job, row, index % heads, states, job->group);
}

/* Rotates the queries into `room`, and the latent ones into `out`, where a work item reads its own
 * before it overwrites them. */
INLINE void rotate_queries(struct runtime *runtime, struct attend_job *job, float *room) {
    const struct attend *op = job->op;
    const struct kv_layer *kv = &op->layer;
    const int64_t count = op->query_heads * kv->pieces;
    const struct rotation_job of_keys = {kv->codes[0]->rotation, op->queries, room,
                                         kv->head_dim,           count,       op->stride};
    const struct rotation_job of_values = {
        kv->codes[1]->rotation, op->latent_queries, op->out, kv->value_dim, count,
        count * kv->value_dim};
    parallel_for(runtime->pool, rotate_pieces, &of_keys, *op->batch.rows);
    if (op->latent_queries) parallel_for(runtime->pool, rotate_pieces, &of_values, *op->batch.rows);
    job->queries = room, job->stride = count * kv->head_dim, job->latent_queries = op->out;
}

INLINE void rotate_outputs(struct runtime *runtime, const struct attend *op) {
    const struct kv_layer *kv = &op->layer;
    const int64_t count = op->query_heads * kv->pieces;
    const struct rotation_job back = {
        kv->codes[1]->inverse_rotation, op->out, op->out, kv->value_dim, count,
        count * kv->value_dim};
    parallel_for(runtime->pool, rotate_pieces, &back, *op->batch.rows);
}

KERNEL bool run_attend(struct runtime *runtime, const void *arguments) {
    const struct attend *op = arguments;
    const struct kv_layer *kv = &op->layer;
    const int64_t rows = *op->batch.rows, heads = kv->heads;
    struct attend_job job = {op,
                             runtime->per_thread,
                             op->queries,
                             op->latent_queries,
                             op->stride,
                             .group = op->query_heads / heads,
                             .tokens_per_item = 1,
                             .piece_floats = round_up(kv->value_dim, PANEL)};
    /* A power of two, so that no run of tokens straddles two segments. */
    const int64_t wanted = op->latent_queries ? LATENT_QUERIES_PER_ITEM : QUERIES_PER_ITEM;
    while (!op->selected && job.tokens_per_item * job.group < wanted) job.tokens_per_item *= 2;

    const int64_t few_rows = divide_up(2 * runtime->threads, heads);
    for (int64_t row = 0; rows <= few_rows && row < rows; row++)
        if (segments_seen(op, row) > job.segments) job.segments = segments_seen(op, row);
    const int64_t most_segments =
        divide_up(op->selected ? op->list_width : op->batch.max_context, SEGMENT);
    const int64_t parts = few_rows * op->query_heads * most_segments * state_floats(&job);
    const int64_t rotated =
        is_rotated(kv) * op->batch.max_rows * op->query_heads * kv->pieces * kv->head_dim;
    struct queries most = queries_for(&job, job.tokens_per_item);
    const int64_t own =
        place_queries(&most, NULL) + most.count * (SCORE_STRIDE + 2 * state_floats(&job));
    if (!reserve_scratch(runtime, (parts + rotated) * sizeof(float), own * sizeof(float)))
        return false;

    if (rotated) rotate_queries(runtime, &job, (float *)runtime->shared.data + parts);
    if (job.segments > 1) {
        job.parts = (struct softmax_state *)runtime->shared.data;
        parallel_for(runtime->pool, attend_part, &job, rows * heads * job.segments);
        parallel_for(runtime->pool, merge_parts, &job, rows * heads);
    } else {
        parallel_for(runtime->pool, attend_run, &job, rows * heads);
    }
    if (rotated) rotate_outputs(runtime, op);
    return true;
}

KERNEL void merge_attended_row(const void *context, int64_t row, int thread) {
    const struct merge_attended *op = context;
    const int64_t dims = op->width / op->heads;
    for (int64_t head = row * op->heads; head < (row + 1) * op->heads; head++) {
        const float above = op->x_log_totals[head] - op->out_log_totals[head];
        const float of_x = sigmoid(above), of_out = sigmoid(-above);
        for (int64_t k = head * dims; k < (head + 1) * dims; k++)
            op->out[k] = op->out[k] * of_out + op->x[k] * of_x;
    }
}

KERNEL bool run_merge_attended(struct runtime *runtime, const void *arguments) {
    const struct merge_attended *op = arguments;
    parallel_for(runtime->pool, merge_attended_row, op, *op->batch.rows);
    return true;
}
