/* The ops that copy rows or columns, or change each number on its own. */
#pragma once

/* The table is a packed matrix with a column per token, so tied embeddings need no second copy. */
INLINE void read_floats(int dtype, const struct matrix *m, const char *group, int column,
                        float *out) {
    const int64_t pair = pair_of(dtype);
    for (int64_t k = 0; k < m->inputs; k++)
        out[k] = load_element(dtype, group, (k / pair * GROUP + column) * pair + k % pair);
}

INLINE void read_codes(const struct matrix *m, const char *run, int column, float *out) {
    const int dtype = m->dtype, v = column / LANES, lane = column % LANES;
    const int size = inputs_in_block(dtype);
    float row[256]; /* The longest run. */
    for (int64_t k = 0; k < m->inputs; k += m->run, run += steps_in_run(m) * QUANTIZED_STEP_BYTES) {
        const char *block = run + m->header_words * QUANTIZED_STEP_BYTES;
        for (int first = 0; first < m->run; first += size) {
            const struct line line = line_of(dtype, m, run, v, first / size);
            for (int i = 0; i < size; i++) {
                const uint32_t quad = load_quad(dtype, block + v * sizeof(vec), i / 4, false)[lane];
                const float code =
                    dtype == FP8
                        ? load_fp8(block + i / 4 * QUANTIZED_STEP_BYTES, v, i % 4)[lane] * FP8_UNIT
                        : (uint8_t)(quad >> i % 4 * 8) - middle_code(dtype);
                row[first + i] = code * line.scale[lane];
                if (m->has_zeros) row[first + i] += line.offset[lane];
            }
            block += steps_in_block(dtype) * QUANTIZED_STEP_BYTES;
        }
        for (int first = 0; m->rotated && first < m->run; first += ROTATED)
            rotate_block(row + first, true);
        memcpy(out + k, row, smaller_of(m->run, m->inputs - k) * sizeof *out);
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
