/* The indexer of sparse attention: scores every entry for a row, and selects the best.
 * Order of summation: an entry's score adds its heads in order, by fused multiply-add. */
#pragma once

struct indexer_job {
    const struct select_keys *op;
    const struct scratch *per_thread;
    const float *queries;
    uint32_t *ranks; /* For each row of a pass, its scores as integers that order as they do. */
    int64_t first_row, segments;
};

INLINE uvec as_ordered(vec score) {
    const ivec bits = (ivec)(score + 0.f); /* The sum makes both zeros equal. */
    return (uvec)bits ^ ((uvec)(bits >> 31) | 0x80000000);
}

INLINE int64_t entries_before(const struct select_keys *op, int64_t row) {
    return (op->batch.positions[row] + 1 + op->layer.lead) / op->layer.rate;
}

INLINE struct queries indexer_queries(const struct select_keys *op) {
    return (struct queries){&op->layer, op->query_heads, 0, op->layer.pieces * op->layer.value_dim};
}

INLINE void rank_segment_as(int dtype, const struct indexer_job *job, int64_t index, int thread) {
    const struct select_keys *op = job->op;
    const int64_t row = job->first_row + index / job->segments;
    const int64_t start = index % job->segments * SEGMENT, end = entries_before(op, row);
    if (start >= end || end <= op->top_k) return;

    struct queries q = indexer_queries(op);
    place_queries(&q, (float *)job->per_thread[thread].data);
    for (int head = 0; head < q.count; head++)
        load_query(&q, head, 0, job->queries + (row * q.count + head) * q.latent_dims,
                   q.latent_dims, 1);
    const struct visible visible = {table_of(q.kv, &op->batch, row), NULL, 0, end};
    struct segment segments[MOST_PIECES];
    struct lookahead ahead[MOST_PIECES][2];
    find_segments(dtype, q.kv, &visible, 0, start, q.gathered, segments);
    for (int64_t i = 0; i < q.kv->pieces; i++) look_ahead(q.kv, &visible, i, start, ahead[i]);
    score_segment(dtype, &q, segments, ahead);

    for (int64_t at = 0; at < segments->length; at += GROUP) {
        struct lanes sums = {0};
        for (int head = 0; head < q.count; head++)
            UNROLLED (v, GROUP_VECS) {
                const vec score = load(q.scores + head * SCORE_STRIDE + at + v * LANES);
                sums.part[v] = fused(choose(score < splat(0), splat(0), score),
                                     splat(op->weights[row * q.count + head]), sums.part[v]);
            }
        UNROLLED (v, GROUP_VECS)
            store(job->ranks + index * SEGMENT + at + v * LANES, (vec)as_ordered(sums.part[v]));
    }
}

KERNEL void rank_segment(const void *context, int64_t index, int thread) {
    const struct indexer_job *job = context;
    WITH_DTYPE(rank_segment_as, job->op->layer.dtype, job, index, thread);
}

/* The lowest rank among the `wanted` highest, found byte by byte. Leaves in `wanted` how many of
 * those have just that rank. */
INLINE uint32_t lowest_chosen(const uint32_t *ranks, int64_t count, int64_t *wanted) {
    uint64_t known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t counts[256] = {0}, byte = 255;
        for (int64_t i = 0; i < count; i++)
            if ((uint64_t)ranks[i] >> (shift + 8) == known) counts[ranks[i] >> shift & 255]++;
        for (; counts[byte] < *wanted; byte--) *wanted -= counts[byte];
        known = known << 8 | byte;
    }
    return known;
}

KERNEL void select_row(const void *context, int64_t index, int thread) {
    const struct indexer_job *job = context;
    const struct select_keys *op = job->op;
    const int64_t row = job->first_row + index, count = entries_before(op, row);
    const int64_t rate = op->layer.rate, tokens = op->batch.positions[row] + 1;
    const int64_t lead = op->layer.lead;
    const bool all = count <= op->top_k;
    uint32_t *ranks = job->ranks + index * job->segments * SEGMENT;
    if (!all && op->keeps_first) ranks[0] = UINT32_MAX;
    int64_t ties = op->top_k, length = 0;
    const uint32_t lowest = all ? 0 : lowest_chosen(ranks, count, &ties);
    float *list = op->out + row * op->list_width;
    for (int64_t i = 0; i < count; i++) {
        if (!(all || ranks[i] > lowest || (ranks[i] == lowest && ties-- > 0))) continue;
        if (!op->whole_groups) list[++length] = position_of_entry(&op->layer, i);
        for (int64_t k = i ? 0 : lead; op->whole_groups && k < rate; k++)
            list[++length] = i * rate + k - lead;
    }
    for (int64_t k = count * rate - lead; op->whole_groups && k < tokens; k++) list[++length] = k;
    list[0] = length;
}

/* It takes a few rows in each pass, so that their scores need little memory. */
KERNEL bool run_select_keys(struct runtime *runtime, const void *arguments) {
    const struct select_keys *op = arguments;
    const int64_t rows = *op->batch.rows, at_once = 4 * runtime->threads;
    struct queries q = indexer_queries(op);
    const int64_t ranks = at_once * round_up(op->batch.max_context, SEGMENT);
    const int64_t rotated = is_rotated(q.kv) * op->batch.max_rows * q.count * q.latent_dims;
    if (!reserve_scratch(runtime, 4 * (ranks + rotated), 4 * place_queries(&q, NULL))) return false;
    struct indexer_job job = {op, runtime->per_thread, op->queries,
                              (uint32_t *)runtime->shared.data};
    if (rotated) {
        const struct rotation_job rotation = {q.kv->codes[1]->rotation,   op->queries,
                                              (float *)job.ranks + ranks, q.kv->value_dim,
                                              q.count * q.kv->pieces,     q.count * q.latent_dims};
        parallel_for(runtime->pool, rotate_pieces, &rotation, rows);
        job.queries = rotation.to;
    }
    for (; job.first_row < rows; job.first_row += at_once) {
        const int64_t count = smaller_of(at_once, rows - job.first_row);
        job.segments = 0;
        for (int64_t row = job.first_row; row < job.first_row + count; row++)
            if (entries_before(op, row) > job.segments * SEGMENT)
                job.segments = divide_up(entries_before(op, row), SEGMENT);
        parallel_for(runtime->pool, rank_segment, &job, count * job.segments);
        parallel_for(runtime->pool, select_row, &job, count);
    }
    return true;
}
