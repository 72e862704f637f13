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
    float *decays;                /* [row][head][key_dim], if each row of a matrix has its own. */
    const int32_t *starts;
    int64_t heads, strips;
};

INLINE float inverse_length(const float *x, int64_t count) {
    return 1 / sqrtf(sum_of_products(x, x, count) + 1e-6f);
}

INLINE float step_of(const struct scan *op, const float *gates, int64_t gate) {
    const float step = softplus(gates[gate] + op->step_bias[gate]);
    return step < op->least_step ? op->least_step : step > op->most_step ? op->most_step : step;
}

INLINE float decay_of(const struct scan *op, const float *gates, int64_t gate, float rate) {
    if (!op->least_log_decay) return exp_of(-rate * step_of(op, gates, gate));
    return exp_of(op->least_log_decay * sigmoid(rate * (gates[gate] + op->step_bias[gate])));
}

KERNEL void find_factors(const void *context, int64_t row, int thread) {
    const struct scan_job *job = context;
    const struct scan *op = job->op;
    for (int64_t own = 0; own < job->heads; own++) {
        const int64_t head = op->first_head + own;
        const float *gates = op->gates + row * op->gates_width, rate = exp_of(op->log_rates[head]);
        struct scan_factors found = {1, 1, 1, 1};
        if (job->decays) {
            float *decays = job->decays + (row * job->heads + own) * op->key_dim;
            for (int64_t k = 0; k < op->key_dim; k++)
                decays[k] = decay_of(op, gates, head * op->key_dim + k, rate);
        } else {
            if (!op->delta_rule) found.strength = step_of(op, gates, head);
            found.decay = decay_of(op, gates, head, rate);
        }
        if (op->delta_rule) {
            const float *x = op->x + row * op->width + head / op->heads_per_key * op->key_dim;
            found.strength = sigmoid(gates[op->all_gates + head]);
            found.key_scale = inverse_length(x + op->keys_at, op->key_dim);
            found.query_scale =
                inverse_length(x + op->queries_at, op->key_dim) / sqrtf(op->key_dim);
        }
        job->factors[row * job->heads + own] = found;
    }
}

/* Takes a strip of the matrix through one sequence's rows. With the delta rule, the pass that
 * updates it for one row also multiplies it by the next row's key. */
INLINE void scan_rows(bool delta_rule, bool by_dim, const struct scan_job *job, int64_t item,
                      float *matrix) {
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
    const int64_t decay_stride = job->heads * dims;
    const float *decays = by_dim ? job->decays + first * decay_stride + own * dims : NULL;
    load_state(&op->state, &op->batch, first, share, at, matrix, floats);

    vec recalled[STRIP_VECS] = {0};
    for (int64_t k = 0; delta_rule && k < dims; k++)
        UNROLLED (v, STRIP_VECS)
            recalled[v] =
                fused(load(matrix + k * STRIP + v * LANES),
                      splat(keys[first * op->width + k] * (by_dim ? decays[k] : 1)), recalled[v]);
    for (int64_t row = first; row < end; row++) {
        const struct scan_factors by = job->factors[row * job->heads + own];
        const float *key = keys + row * op->width, *query = queries + row * op->width;
        const float *value = values + row * op->width;
        const float *next_key = row + 1 < end ? key + op->width : key;
        const float *next_decays = by_dim && row + 1 < end ? decays + decay_stride : decays;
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
            const vec with_next = splat(by_dim ? next_key[k] * next_decays[k] : next_key[k]);
            const float decay = by_dim ? decays[k] : by.decay;
            UNROLLED (v, STRIP_VECS) {
                float *entries = matrix + k * STRIP + v * LANES;
                const vec updated = fused(with_key, update[v], load(entries) * decay);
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
        decays = next_decays;
    }
}

KERNEL void scan_strip(const void *context, int64_t item, int thread) {
    const struct scan_job *job = context;
    float *matrix = (float *)job->per_thread[thread].data;
    if (job->decays) scan_rows(true, true, job, item, matrix);
    else if (job->op->delta_rule) scan_rows(true, false, job, item, matrix);
    else scan_rows(false, false, job, item, matrix);
}

KERNEL bool run_scan(struct runtime *runtime, const void *arguments) {
    const struct scan *op = arguments;
    const int64_t heads = op->out_width / op->value_dim, most = op->batch.max_rows;
    const int64_t decays = op->all_gates > op->all_heads ? most * heads * op->key_dim : 0;
    const size_t shared = most * heads * sizeof(struct scan_factors) + 4 * (most + 1 + decays);
    if (!reserve_scratch(runtime, shared, op->key_dim * STRIP * sizeof(float))) return false;
    struct scan_factors *factors = (struct scan_factors *)runtime->shared.data;
    int32_t *starts = (int32_t *)(factors + most * heads);
    const struct scan_job job = {op,
                                 runtime->per_thread,
                                 factors,
                                 decays ? (float *)(starts + most + 1) : NULL,
                                 starts,
                                 heads,
                                 divide_up(op->value_dim, STRIP)};
    parallel_for(runtime->pool, find_factors, &job, *op->batch.rows);
    parallel_for(runtime->pool, scan_strip, &job,
                 find_sequences(&op->batch, starts) * heads * job.strips);
    return true;
}
