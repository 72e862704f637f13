/* The recurrence of Mamba 2 and of a gated delta net, one token after another in both phases.
 *
 * The columns of a head's matrix never mix, so a work item takes one strip of them through all of a
 * sequence's rows while it stays in the L1 cache. Every sum is over key_dim, in order, by fused
 * multiply-add. So the bits depend on neither the vector width, the threads, nor the chunks. */
#pragma once

enum { STRIP_VECS = STRIP / LANES };

/* What one head does in one row. Scaling these costs less than scaling its key and query. */
struct scan_factors {
    float decay, strength, key_scale, query_scale;
};

struct scan_job {
    const struct scan *op;
    const struct scratch *per_thread;
    struct scan_factors *factors; /* [row][head] */
    const int32_t *starts;
    int64_t heads, strips;
};

INLINE float exp_of(float x) {
    const float small = exp_negative(splat(-fabsf(x)))[0];
    return x > 0 ? 1 / small : small;
}

INLINE float softplus(float x) {
    return (float)((x > 0 ? x : 0) + natural_log(1.0 + exp_of(-fabsf(x))));
}

INLINE float inverse_length(const float *x, int64_t count) {
    return 1 / sqrtf(sum_of_products(x, x, count) + 1e-6f);
}

KERNEL void find_factors(const void *context, int64_t row, int thread) {
    const struct scan_job *job = context;
    const struct scan *op = job->op;
    for (int64_t own = 0; own < job->heads; own++) {
        const int64_t head = op->first_head + own;
        const float *gates = op->gates + row * op->gates_width + head;
        float step = softplus(gates[0] + op->step_bias[head]);
        step = step < op->least_step ? op->least_step : step > op->most_step ? op->most_step : step;
        struct scan_factors found = {exp_of(-exp_of(op->log_rates[head]) * step), step, 1, 1};
        if (op->delta_rule) {
            const float *x = op->x + row * op->width + head / op->heads_per_key * op->key_dim;
            found.strength = sigmoid(gates[op->all_heads]);
            found.key_scale = inverse_length(x + op->keys_at, op->key_dim);
            found.query_scale =
                inverse_length(x + op->queries_at, op->key_dim) / sqrtf(op->key_dim);
        }
        job->factors[row * job->heads + own] = found;
    }
}

/* Takes a strip of the matrix through one sequence's rows. With the delta rule, the pass that
 * updates it for one row also multiplies it by the next row's key. */
INLINE void scan_rows(bool delta_rule, const struct scan_job *job, int64_t item, float *matrix) {
    const struct scan *op = job->op;
    const int64_t strip = item % job->strips, own = item / job->strips % job->heads;
    const int64_t sequence = item / job->strips / job->heads, head = op->first_head + own;
    const int64_t first = job->starts[sequence], end = job->starts[sequence + 1];
    const int64_t dims = op->key_dim, floats = dims * STRIP, share = own / op->state.per_share;
    const int64_t at = (own % op->state.per_share * job->strips + strip) * floats;
    const int64_t columns = op->value_dim - strip * STRIP;
    const float *keys = op->x + op->keys_at + head / op->heads_per_key * dims;
    const float *queries = op->x + op->queries_at + head / op->heads_per_key * dims;
    const float *values = op->x + op->values_at + head * op->value_dim + strip * STRIP;
    load_state(&op->state, &op->batch, first, share, at, matrix, floats);

    vec recalled[STRIP_VECS] = {0};
    for (int64_t k = 0; delta_rule && k < dims; k++)
        UNROLLED (v, STRIP_VECS)
            recalled[v] = fused(load(matrix + k * STRIP + v * LANES),
                                splat(keys[first * op->width + k]), recalled[v]);
    for (int64_t row = first; row < end; row++) {
        const struct scan_factors by = job->factors[row * job->heads + own];
        const float *key = keys + row * op->width, *query = queries + row * op->width;
        const float *value = values + row * op->width;
        const float *next_key = row + 1 < end ? key + op->width : key;
        for (int64_t k = 0; row + 2 < end && k < dims; k += GROUP) {
            __builtin_prefetch(key + 2 * op->width + k);
            __builtin_prefetch(query + op->width + k);
            if (k < STRIP) __builtin_prefetch(value + op->width + k);
        }
        vec update[STRIP_VECS], sums[STRIP_VECS] = {0};
        UNROLLED (v, STRIP_VECS) {
            update[v] = load_some(value + v * LANES, columns - v * LANES);
            if (delta_rule) update[v] -= recalled[v] * (by.decay * by.key_scale);
            update[v] *= by.strength * by.key_scale;
            recalled[v] = splat(0);
        }
        for (int64_t k = 0; k < dims; k++) {
            const vec with_key = splat(key[k]), with_query = splat(query[k]);
            const vec with_next = splat(next_key[k]);
            UNROLLED (v, STRIP_VECS) {
                float *entries = matrix + k * STRIP + v * LANES;
                const vec updated = fused(with_key, update[v], load(entries) * by.decay);
                store(entries, updated);
                sums[v] = fused(updated, with_query, sums[v]);
                if (delta_rule) recalled[v] = fused(updated, with_next, recalled[v]);
            }
        }
        float *out = op->out + row * op->out_width + own * op->value_dim + strip * STRIP;
        UNROLLED (v, STRIP_VECS) {
            const int64_t left = columns - v * LANES;
            vec result = sums[v] * by.query_scale;
            if (op->skip) result += load_some(value + v * LANES, left) * op->skip[head];
            store_some(out + v * LANES, result, left);
        }
        store_state(&op->state, &op->batch, row, share, at, matrix, floats);
    }
}

KERNEL void scan_strip(const void *context, int64_t item, int thread) {
    const struct scan_job *job = context;
    float *matrix = (float *)job->per_thread[thread].data;
    if (job->op->delta_rule) scan_rows(true, job, item, matrix);
    else scan_rows(false, job, item, matrix);
}

KERNEL bool run_scan(struct runtime *runtime, const void *arguments) {
    const struct scan *op = arguments;
    const int64_t heads = op->out_width / op->value_dim, most = op->batch.max_rows;
    const size_t shared = most * heads * sizeof(struct scan_factors) + (most + 1) * sizeof(int32_t);
    if (!reserve_scratch(runtime, shared, op->key_dim * STRIP * sizeof(float))) return false;
    struct scan_factors *factors = (struct scan_factors *)runtime->shared.data;
    int32_t *starts = (int32_t *)(factors + most * heads);
    const struct scan_job job = {
        op, runtime->per_thread, factors, starts, heads, divide_up(op->value_dim, STRIP)};
    parallel_for(runtime->pool, find_factors, &job, *op->batch.rows);
    parallel_for(runtime->pool, scan_strip, &job,
                 find_sequences(&op->batch, starts) * heads * job.strips);
    return true;
}
