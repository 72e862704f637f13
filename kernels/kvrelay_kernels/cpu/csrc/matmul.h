/* out = epilogue(norm(x) @ weights + bias), and the two ops that only move rows. */
#pragma once

enum {
    ROWS_PER_ITEM = 96
}; /* Their left side stays in the L2 cache while the panels stream past. */

struct matmul_job {
    const struct matmul *op;
    char *left;
    float *units; /* Against INT8 weights: what 1 stands for in each row of left. */
    int64_t rows, left_stride, panels, row_blocks;
};

INLINE int64_t matrix_steps(const struct matrix *m) {
    if (m->dtype == INT8) return divide_up(m->depth, RUN_TERMS) * RUN_STEPS;
    return divide_up(m->depth, pair_of(m->dtype));
}
INLINE int64_t matrix_step_bytes(const struct matrix *m) {
    return GROUP * (m->dtype == F16 || m->dtype == INT8 ? 2 : 4);
}

INLINE const char *group_start(const struct matrix *m, int64_t panel, int64_t group) {
    return m->data +
           (group * (m->columns / PANEL) + panel) * matrix_steps(m) * matrix_step_bytes(m);
}

INLINE float inverse_rms(const float *x, int64_t count, float epsilon) {
    return 1 / sqrtf(sum_of_products(x, x, count) / (float)count + epsilon);
}

KERNEL void prepare_row(const void *context, int64_t row, int thread) {
    const struct matmul_job *job = context;
    const struct matmul *op = job->op;
    const int64_t depth = op->weights.depth, dtype = op->weights.dtype;
    const float *x = op->x + row * depth, *norm = op->norm;
    char *left = job->left + row * job->left_stride;
    float scale = norm ? inverse_rms(x, depth, op->epsilon) : 1;
    for (int64_t k = 0; k < depth; k += LANES) {
        vec value = load_some(x + k, depth - k);
        if (norm) value = value * scale * load_some(norm + k, depth - k);
        store_left(dtype, left, k, value);
    }
    if (dtype != INT8) return;
    const int64_t padded = round_up(depth, RUN_TERMS);
    memset(left + 4 * depth, 0, 4 * (padded - depth));
    job->units[row] = round_to_shorts(left, padded);
}

/* For SWIGLU a panel holds 32 gate columns, then the 32 columns that they gate. */
INLINE int64_t panel_outputs(const struct matmul *op) {
    return op->epilogue == SWIGLU ? PANEL / 2 : PANEL;
}

INLINE void finish_row(const struct matmul_job *job, float *sums, int64_t row, int64_t panel) {
    const struct matmul *op = job->op;
    if (op->weights.dtype == INT8)
        UNROLLED (v, PANEL / LANES)
            store(sums + v * LANES, load(sums + v * LANES) * job->units[row]);
    if (op->bias)
        for (int c = 0; c < PANEL; c++) sums[c] += op->bias[panel * PANEL + c];
    const int64_t epilogue = op->epilogue, width = panel_outputs(op);
    const int64_t count = smaller_of(width, op->out_width - panel * width);
    float *out = op->out + row * op->out_width + panel * width;
    for (int64_t c = 0; c < count; c += LANES) {
        vec value = load(sums + c);
        if (epilogue == SWIGLU) value = silu(value) * load(sums + PANEL / 2 + c);
        if (epilogue == ADD) value += load_some(out + c, count - c);
        store_some(out + c, value, count - c);
    }
}

KERNEL void multiply_panel(const void *context, int64_t item, int thread) {
    const struct matmul_job *job = context;
    const struct matrix *weights = &job->op->weights;
    const int64_t index = item % job->panels, block = item / job->panels;
    const int64_t first = block * ROWS_PER_ITEM;
    const int64_t end = smaller_of(first + ROWS_PER_ITEM, job->rows);

    struct slab slab = {.steps = matrix_steps(weights)};
    const int64_t tiles = divide_up(end - first, TILE_ROWS);
    struct lookahead ahead = {.stride = divide_up(matrix_step_bytes(weights), tiles)};
    struct panel panel = {&slab, 1, matrix_step_bytes(weights), PANEL, &ahead};
    const int64_t group_bytes = slab.steps * panel.step_bytes;
    for (int g = 0; g < PANEL_GROUPS; g++) slab.group[g] = group_start(weights, index, g);
    for (int s = 0; s < STREAMS; s++)
        ahead.stream[s] = slab.group[s / 2] + group_bytes + s % 2 * group_bytes / 2;
    if (end - first <= TILE_ROWS && groups_at_once(end - first) == PANEL_GROUPS) panel.ahead = NULL;

    /* A tile is finished while its sums are in the L1 cache, and once its outputs have come. */
    _Alignas(64) float sums[TILE_ROWS][PANEL];
    const int64_t width = panel_outputs(job->op);
    for (int64_t row = first, height; row < end; row += height) {
        height = next_height(end - row);
        for (int64_t i = row; i < row + height; i++)
            for (int64_t c = 0; c < width; c += GROUP)
                __builtin_prefetch(job->op->out + i * job->op->out_width + index * width + c, 1);
        struct rows rows = {job->left + row * job->left_stride, sums[0], job->left_stride, PANEL};
        multiply(weights->dtype, rows, height, panel);
        for (int64_t i = 0; i < height; i++) finish_row(job, sums[i], row + i, index);
        if (WIDE) ahead.turn += PANEL_GROUPS * slab.steps;
        else panel.ahead = NULL;
    }
}

KERNEL bool run_matmul(struct runtime *runtime, const void *arguments) {
    const struct matmul *op = arguments;
    /* An odd number of cache lines keeps a tile's rows out of each other's cache sets. */
    int64_t left_stride =
        round_up(op->weights.depth, RUN_TERMS) * left_bytes(op->weights.dtype) | 64;
    if (!reserve_scratch(runtime, op->batch.max_rows * (left_stride + sizeof(float)), 0))
        return false;
    int64_t rows = *op->batch.rows;
    struct matmul_job job = {op,
                             runtime->shared.data,
                             (float *)(runtime->shared.data + rows * left_stride),
                             rows,
                             left_stride,
                             divide_up(op->weights.columns, PANEL),
                             divide_up(rows, ROWS_PER_ITEM)};
    team_run(runtime->team, prepare_row, &job, rows);
    team_run(runtime->team, multiply_panel, &job, job.panels * job.row_blocks);
    return true;
}

/* The table is a packed matrix with a column per token, so tied embeddings need no second copy. */
INLINE float table_element(int dtype, const char *group, int64_t column, int64_t k) {
    if (dtype != INT8) {
        const int64_t pair = pair_of(dtype);
        return load_element(dtype, group, (k / pair * GROUP + column) * pair + k % pair);
    }
    const char *run = group + k / RUN_TERMS * RUN_STEPS * INT8_STEP_BYTES;
    const int8_t value = run[k % RUN_TERMS / 2 * INT8_STEP_BYTES + 2 * column + k % 2];
    return value * load_element(BF16, run + (RUN_STEPS - 1) * INT8_STEP_BYTES, column);
}

INLINE void embed_row_as(int dtype, const struct embed *op, int64_t row) {
    const int64_t token = op->batch.tokens[row] - op->first_token, depth = op->table.depth;
    if (token < 0 || token >= op->tokens) {
        memset(op->out + row * depth, 0, depth * sizeof(float));
        return;
    }
    const char *group = group_start(&op->table, token / PANEL, token % PANEL / GROUP);
    for (int64_t k = 0; k < depth; k++)
        op->out[row * depth + k] = table_element(dtype, group, token % GROUP, k);
}

KERNEL void embed_row(const void *context, int64_t row, int thread) {
    const struct embed *op = context;
    if (op->table.dtype == INT8) embed_row_as(INT8, op, row);
    else WITH_DTYPE(embed_row_as, op->table.dtype, op, row);
}

KERNEL bool run_embed(struct runtime *runtime, const void *arguments) {
    const struct embed *op = arguments;
    team_run(runtime->team, embed_row, op, *op->batch.rows);
    return true;
}

KERNEL bool run_select_rows(struct runtime *runtime, const void *arguments) {
    const struct select_rows *op = arguments;
    for (int64_t row = 0; row < *op->batch.rows; row++)
        memcpy(op->out + row * op->width, op->x + op->batch.sources[row] * op->width,
               op->width * sizeof(float));
    return true;
}
