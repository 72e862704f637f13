/* out = activation(norm(x) @ weights + bias), with each row by its own expert's weights. */
#pragma once

/* So many rows of input stay in the L2 cache while the weights stream past. */
enum { ROWS_PER_BLOCK = 96 };

/* With no BF16 dot product, each tile would widen the weights to floats again. For a block of at
 * least so many rows it is quicker to widen a panel once, if that fits in the L2 cache or nearly.
 */
enum { FEWEST_ROWS_TO_WIDEN = 36, MOST_INPUTS_TO_WIDEN = 3072 };

/* Adjacent rows of the prepared input, which is sorted by expert. */
struct row_block {
    int64_t expert, first, end;
};

struct matmul_job {
    const struct matmul *op;
    const struct scratch *per_thread;
    char *left;
    struct row_block *blocks;
    int64_t left_stride;
    int64_t widened_rows; /* The rows before this one are multiplied by widened panels. */
};

INLINE int64_t matrix_steps(const struct matrix *m) {
    if (is_quantized(m->dtype)) return m->runs * steps_in_run(m);
    return divide_up(m->inputs, pair_of(m->dtype));
}
INLINE int64_t matrix_step_bytes(const struct matrix *m) {
    return GROUP * (m->dtype == F16 ? 2 : 4);
}

INLINE const char *group_start(const struct matrix *m, int64_t panel, int64_t group) {
    return m->data +
           (group * m->experts * m->panels + panel) * matrix_steps(m) * matrix_step_bytes(m);
}

INLINE int64_t assignment_of(const struct matmul *op, int64_t row) {
    return op->routes.order ? op->routes.order[row] : row;
}

KERNEL void prepare_row(const void *context, int64_t row, int thread) {
    const struct matmul_job *job = context;
    const struct matmul *op = job->op;
    const int64_t depth = op->weights.inputs, dtype = op->weights.dtype;
    const float *x = op->x + assignment_of(op, row) / (op->out_rows / op->x_rows) * depth;
    float *normed = (float *)job->per_thread[thread].data, *ordered = normed + depth;
    if (op->norm.weight) {
        normalize(&op->norm, x, normed, depth);
        x = normed;
    }
    if (op->weights.order) {
        for (int64_t k = 0; k < depth; k++) ordered[k] = x[op->weights.order[k]];
        x = ordered;
    }
    char *left = job->left + row * job->left_stride;
    const float weight = op->weighs_inputs ? op->routes.weights[assignment_of(op, row)] : 1;
    float *weighed = ordered + depth;
    char *floats = is_quantized(dtype) ? (char *)weighed : left;
    for (int64_t k = 0; k < depth; k += LANES)
        store_left(dtype, floats, k, load_some(x + k, depth - k) * weight);
    if (is_quantized(dtype)) quantize_input(&op->weights, weighed, left);
    for (int64_t k = 0; row < job->widened_rows && k < depth; k += 2) { /* See widen_panel. */
        float *pair = (float *)left + k, even = pair[0];
        pair[0] = pair[1], pair[1] = even;
    }
}

/* Turns a BF16 panel into one of floats. The odd term of each pair goes first, so the sums keep
 * their order and their bits. */
INLINE void widen_panel(struct slab *slab, float *room) {
    for (int g = 0; g < PANEL_GROUPS; g++) {
        const char *wide = (char *)room;
        for (int64_t step = 0; step < slab->steps; step++)
            for (int term = 1; term >= 0; term--)
                UNROLLED (v, GROUP_VECS) {
                    store(room, load_right(BF16, slab->group + g, step * 4 * GROUP, v, term));
                    room += LANES;
                }
        slab->group[g] = wide;
    }
    slab->steps *= 2;
}

/* A gated panel holds 32 columns of the gate, then the matching 32 of the up projection. */
INLINE int64_t panel_outputs(const struct matrix *m) { return m->gated ? PANEL / 2 : PANEL; }

/* Adds what adapters give to a row's sums. */
INLINE void add_adapted(const struct matmul *op, float *sums, int64_t row, int64_t index) {
    const struct matrix *weights = &op->weights;
    const int64_t width = panel_outputs(weights);
    const int64_t count = smaller_of(width, weights->outputs - index * width);
    for (int half = 0; half <= weights->gated; half++, sums += width) {
        const float *added =
            op->added + row * op->added_width + half * weights->outputs + index * width;
        for (int64_t c = 0; c < count; c += LANES)
            store(sums + c, load(sums + c) + load_some(added + c, count - c));
    }
}

/* Sets the first columns of `height` rows of `sums` to an expression. That may use their value `x`,
 * their column `c` and their row `own`. With a loop for each optional step, no vector branches. */
#define MAP_SUMS(columns, expression)                                  \
    for (float *own = sums; own < sums + height * PANEL; own += PANEL) \
        for (int c = 0; c < columns; c += LANES) {                     \
            const vec x = load(own + c);                               \
            store(own + c, expression);                                \
        }

/* Turns a tile's sums into outputs. It is in panel `index` of its expert, whose first column among
 * all experts' is `first_column`. */
INLINE void finish_tile(const struct matmul *op, float *restrict sums, int64_t first_row,
                        int height, int64_t index, int64_t first_column) {
    const struct matrix *weights = &op->weights;
    const int64_t width = panel_outputs(weights), outputs = weights->outputs;
    const float limit = op->limit, cap = op->cap;
    if (weights->dtype == FP8) MAP_SUMS(PANEL, x * (float)FP8_UNIT)
    if (weights->factors) MAP_SUMS(PANEL, x * load(weights->factors + first_column + c))
    if (weights->bias) MAP_SUMS(PANEL, x + load(weights->bias + first_column + c))
    for (int i = 0; op->added && i < height; i++)
        if (op->batch.adapters[first_row + i] >= 0)
            add_adapted(op, sums + i * PANEL, first_row + i, index);
    if (limit && weights->gated)
        MAP_SUMS(PANEL, c < PANEL / 2 ? at_most(x, limit)
                                      : at_most(-at_most(-x, limit), limit) + op->up_offset)
    UNROLLED (kind, ACTIVATIONS)
        if (kind != NO_ACTIVATION && kind == op->activation) MAP_SUMS(width, activate(kind, x))
    if (weights->gated) MAP_SUMS(PANEL / 2, x * load(own + c + PANEL / 2))
    if (cap) MAP_SUMS(width, soft_cap(x, cap))
    if (op->scale != 1) MAP_SUMS(width, x * op->scale)

    const int64_t count = smaller_of(width, outputs - index * width);
    const bool accumulate = op->accumulate, multiplies = op->multiply;
    for (int i = 0; i < height; i++, sums += PANEL) {
        float *out = op->out + assignment_of(op, first_row + i) * outputs + index * width;
        for (int64_t c = 0; c < count; c += LANES) {
            vec value = load(sums + c);
            if (multiplies) value *= load_some(out + c, count - c);
            if (accumulate) value += load_some(out + c, count - c);
            store_some(out + c, value, count - c);
        }
    }
}
#undef MAP_SUMS

KERNEL void multiply_panel(const void *context, int64_t item, int thread) {
    const struct matmul_job *job = context;
    const struct matmul *op = job->op;
    const struct matrix *weights = &op->weights;
    const struct row_block block = job->blocks[item / weights->panels];
    const int64_t index = item % weights->panels, count = block.end - block.first;
    const int64_t among_all = block.expert * weights->panels + index;

    struct slab slab = {.steps = matrix_steps(weights)};
    const int64_t step_bytes = matrix_step_bytes(weights), tiles = divide_up(count, TILE_ROWS);
    struct lookahead ahead = {.stride = step_bytes};
    struct panel panel = {&slab, 1, step_bytes, PANEL, &ahead, weights, .skips = tiles - 1};
    const int64_t group_bytes = slab.steps * step_bytes;
    for (int g = 0; g < PANEL_GROUPS; g++) slab.group[g] = group_start(weights, among_all, g);
    for (int s = 0; s < STREAMS; s++)
        ahead.stream[s] = slab.group[s / 2] + group_bytes + s % 2 * group_bytes / 2;
    if (count <= TILE_ROWS && groups_for(weights->dtype, count) == PANEL_GROUPS) panel.ahead = NULL;
    const bool widens = block.first < job->widened_rows;
    if (widens) widen_panel(&slab, (float *)job->per_thread[thread].data);

    /* A tile's bias and activation are applied while its sums are in the L1 cache. Its outputs are
     * prefetched first. */
    _Alignas(64) float sums[TILE_ROWS][PANEL];
    const int64_t width = panel_outputs(weights);
    for (int64_t row = block.first, height; row < block.end; row += height) {
        height = next_height(block.end - row);
        for (int64_t i = row; i < row + height; i++)
            for (int64_t c = index * width; c < (index + 1) * width; c += GROUP)
                __builtin_prefetch(op->out + assignment_of(op, i) * weights->outputs + c, 1);
        struct rows rows = {job->left + row * job->left_stride, sums[0], job->left_stride, PANEL};
        multiply(widens ? F32 : weights->dtype, rows, height, panel);
        finish_tile(op, sums[0], row, height, index, among_all * PANEL);
        if (WIDE) ahead.turn += PANEL_GROUPS * divide_up(slab.steps, tiles);
        else panel.ahead = NULL;
    }
}

KERNEL bool run_matmul(struct runtime *runtime, const void *arguments) {
    const struct matmul *op = arguments;
    const struct matrix *weights = &op->weights;
    const int64_t most_rows = op->batch.max_rows * op->routes.top_k;
    const int64_t most_blocks = most_rows / ROWS_PER_BLOCK + weights->experts;
    /* An odd number of cache lines keeps a tile's rows out of each other's cache sets. */
    const int64_t padded = round_up(weights->inputs, weights->run > PANEL ? weights->run : PANEL);
    struct matmul_job job = {op, runtime->per_thread,
                             .left_stride = padded * left_bytes(weights->dtype) | 64};
    const int64_t shared = most_rows * job.left_stride + most_blocks * sizeof *job.blocks;
    const bool may_widen = WIDENS_PANELS && weights->dtype == BF16 && !op->routes.order &&
                           weights->inputs <= MOST_INPUTS_TO_WIDEN;
    const int64_t own = may_widen ? padded * PANEL : 3 * padded;
    if (!reserve_scratch(runtime, shared, own * sizeof(float))) return false;
    const int32_t rows = *op->batch.rows * op->routes.top_k, one_expert[] = {0, rows};
    const int64_t rest = rows % ROWS_PER_BLOCK;
    if (may_widen) job.widened_rows = rest < FEWEST_ROWS_TO_WIDEN ? rows - rest : rows;
    job.left = runtime->shared.data;
    job.blocks = (struct row_block *)(job.left + rows * job.left_stride);

    const int32_t *starts = op->routes.order ? op->routes.starts : one_expert;
    int64_t blocks = 0;
    for (int64_t expert = 0; expert < weights->experts; expert++) {
        const int64_t end = smaller_of(starts[expert + 1], rows);
        for (int64_t first = starts[expert]; first < end; first += ROWS_PER_BLOCK)
            job.blocks[blocks++] =
                (struct row_block){expert, first, smaller_of(first + ROWS_PER_BLOCK, end)};
    }
    parallel_for(runtime->pool, prepare_row, &job, rows);
    parallel_for(runtime->pool, multiply_panel, &job, blocks * weights->panels);
    return true;
}
