/* The ops that copy rows or columns, or change each number on its own. */
#pragma once

/* The table is a packed matrix with a column per token, so tied embeddings need no second copy. */
INLINE void read_floats(int dtype, const struct matrix *m, const char *group, int column,
                        float *out) {
    const int64_t pair = pair_of(dtype);
    for (int64_t k = 0; k < m->inputs; k++)
        out[k] = load_element(dtype, group, (k / pair * GROUP + column) * pair + k % pair);
}

INLINE void read_codes(const struct matrix *m, const char *step, int column, float *out) {
    const int terms = terms_in_step(m->dtype), v = column / LANES, lane = column % LANES;
    for (int64_t k = 0; k < m->inputs;) {
        const vec headers = load(step + v * sizeof(vec));
        const float scale = scales_of(headers)[lane], zero = zeros_of(headers)[lane];
        step += QUANTIZED_STEP_BYTES;
        for (const int64_t end = k + m->run; k < end; k += terms, step += QUANTIZED_STEP_BYTES)
            for (int i = 0; i < smaller_of(terms, m->inputs - k); i++) {
                const vec part = load_part(m->dtype, step, v, m->dtype == FP8 ? i : i / 2);
                const float code = m->dtype == FP8 ? part[lane] * FP8_UNIT
                                                   : ((signed_shorts)part)[2 * lane + i % 2];
                out[k + i] = (code - zero) * scale;
            }
    }
}

KERNEL void embed_row(const void *context, int64_t row, int thread) {
    const struct embed *op = context;
    const struct matrix *table = &op->table;
    const int64_t token = op->batch.tokens[row] - op->first_token, depth = table->inputs;
    float *out = op->out + row * depth;
    if (token < 0 || token >= table->outputs) {
        memset(out, 0, depth * sizeof *out);
        return;
    }
    const char *group = group_start(table, token / PANEL, token % PANEL / GROUP);
    if (is_quantized(table->dtype)) read_codes(table, group, token % GROUP, out);
    else WITH_DTYPE(read_floats, table->dtype, table, group, token % GROUP, out);
    for (int64_t k = 0; k < depth; k++) out[k] *= op->scale;
    for (int64_t k = 0; op->positions && k < depth; k++)
        out[k] += op->positions[op->batch.positions[row] * depth + k];
}

KERNEL bool run_embed(struct runtime *runtime, const void *arguments) {
    const struct embed *op = arguments;
    parallel_for(runtime->pool, embed_row, op, *op->batch.rows);
    return true;
}

KERNEL bool run_select_rows(struct runtime *runtime, const void *arguments) {
    const struct select_rows *op = arguments;
    for (int64_t row = 0; row < *op->batch.rows; row++)
        memcpy(op->out + row * op->width, op->x + op->batch.sources[row] * op->width,
               op->width * sizeof(float));
    return true;
}

KERNEL void map_row(const void *context, int64_t row, int thread) {
    const struct map_columns *op = context;
    if (op->only && !op->only[row]) return;
    const float *x = op->x + row * op->width + op->first;
    float *out = op->out + row * op->out_width + op->at;
    for (int64_t k = 0; k < op->count; k += LANES) {
        vec y = at_most(load_some(x + k, op->count - k) * op->scale, op->high);
        y = activate(op->activation, choose(y < splat(op->low), splat(op->low), y));
        if (op->accumulate) y += load_some(out + k, op->count - k);
        if (op->multiply) y *= load_some(out + k, op->count - k);
        store_some(out + k, y, op->count - k);
    }
}

KERNEL bool run_map_columns(struct runtime *runtime, const void *arguments) {
    const struct map_columns *op = arguments;
    parallel_for(runtime->pool, map_row, op, *op->batch.rows);
    return true;
}

KERNEL void gather_row(const void *context, int64_t row, int thread) {
    const struct gather_columns *op = context;
    const float *x = op->x + row * op->width;
    for (int64_t i = 0; i < op->out_width; i++)
        op->out[row * op->out_width + i] =
            op->sources[i] < 0 ? op->missing : x[(int64_t)op->sources[i]];
}

KERNEL bool run_gather_columns(struct runtime *runtime, const void *arguments) {
    const struct gather_columns *op = arguments;
    parallel_for(runtime->pool, gather_row, op, *op->batch.rows);
    return true;
}
