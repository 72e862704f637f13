/* What each row's own adapter adds to a matmul: x @ down.T @ up.
 * Order of summation: the first product runs in 16 logical lanes, and the second is one sequential
 * sum over the rank. So a row's bits do not depend on the others, or on the instruction set. */
#pragma once

enum { RANKS_AT_ONCE = 4 };

/* Like load_some, for the floats of a factor from the index `at` on. */
INLINE vec load_factor(int dtype, const char *factor, int64_t at, int64_t count) {
    if (dtype == F32) return load_some((const float *)factor + at, count);
    if (count >= LANES) return load_bf16(factor + 2 * at);
    uint16_t lanes[LANES] = {0};
    if (count > 0) memcpy(lanes, factor + 2 * at, count * sizeof *lanes);
    return load_bf16((const char *)lanes);
}

/* Adds the products of the 16 inputs from k on, of which `count` exist. */
INLINE void shrink_group(int dtype, int ranks, struct lanes *sums, const float *x, const char *down,
                         int64_t inputs, int64_t k, int64_t count) {
    UNROLLED (v, GROUP_VECS) {
        const int64_t at = k + v * LANES, left = count - v * LANES;
        const vec terms = load_some(x + at, left);
        UNROLLED (r, ranks)
            sums[r].part[v] =
                fused(terms, load_factor(dtype, down, r * inputs + at, left), sums[r].part[v]);
    }
}

/* Adds so many ranks to the vector of columns from c on, of which `count` exist. */
INLINE void expand_vector(int dtype, int ranks, const vec *shrunk, const char *up, int64_t width,
                          float *out, int64_t c, int64_t count) {
    vec sum = load_some(out + c, count);
    UNROLLED (r, ranks) sum = fused(shrunk[r], load_factor(dtype, up, r * width + c, count), sum);
    store_some(out + c, sum, count);
}

/* Each loop has its last, partial turn apart, so that the others compile with no test. */
INLINE void add_ranks(int dtype, int ranks, const float *x, const char *down, int64_t inputs,
                      const char *up, int64_t width, float *out) {
    const int64_t size = element_bytes(dtype);
    struct lanes sums[RANKS_AT_ONCE];
    UNROLLED (r, ranks)
        UNROLLED (v, GROUP_VECS) sums[r].part[v] = splat(0);
    int64_t k = 0, c = 0;
    for (; k + GROUP <= inputs; k += GROUP) {
        UNROLLED (line, 2) prefetch(down + ranks * (inputs + k) * size + line * 2 * GROUP * size);
        shrink_group(dtype, ranks, sums, x, down, inputs, k, GROUP);
    }
    if (k < inputs) shrink_group(dtype, ranks, sums, x, down, inputs, k, inputs - k);
    vec shrunk[RANKS_AT_ONCE];
    UNROLLED (r, ranks) shrunk[r] = splat(sum_lanes(sums[r]));
    for (; c + LANES <= width; c += LANES) {
        prefetch(up + ranks * (width + c) * size);
        expand_vector(dtype, ranks, shrunk, up, width, out, c, LANES);
    }
    if (c < width) expand_vector(dtype, ranks, shrunk, up, width, out, c, width - c);
}

INLINE void add_factors(int dtype, const struct factors *own, const float *x, int64_t inputs,
                        float *out, int64_t width) {
    const int64_t size = element_bytes(dtype);
    for (int64_t r = 0; r < own->rank;) {
        const char *down = own->down + r * inputs * size, *up = own->up + r * width * size;
        const bool several = r + RANKS_AT_ONCE <= own->rank;
        if (several) add_ranks(dtype, RANKS_AT_ONCE, x, down, inputs, up, width, out);
        else add_ranks(dtype, 1, x, down, inputs, up, width, out);
        r += several ? RANKS_AT_ONCE : 1;
    }
}

/* A row and a part of the matrix. */
struct low_rank_item {
    int32_t row, part;
};

struct low_rank_job {
    const struct low_rank *op;
    const struct low_rank_item *items;
};

KERNEL void low_rank_part(const void *context, int64_t index, int thread) {
    const struct low_rank_job *job = context;
    const struct low_rank *op = job->op;
    const struct low_rank_table *table = &op->table;
    const int64_t row = job->items[index].row, part = job->items[index].part;
    const struct factors *own = table->entries + op->batch.adapters[row] * table->parts + part;
    const int64_t first = table->starts[part], width = table->starts[part + 1] - first;
    const float *x = op->x + row * table->inputs;
    float *out = memset(op->out + row * table->columns + first, 0, width * sizeof *out);
    if (table->dtype == F32) add_factors(F32, own, x, table->inputs, out, width);
    else add_factors(BF16, own, x, table->inputs, out, width);
}

/* Items with the same factors are made adjacent, so that those come from memory only once. */
KERNEL bool run_low_rank(struct runtime *runtime, const void *arguments) {
    const struct low_rank *op = arguments;
    const int32_t *adapters = op->batch.adapters, rows = *op->batch.rows;
    const int64_t parts = op->table.parts;
    const size_t bytes = op->batch.max_rows * parts * sizeof(struct low_rank_item);
    if (!reserve_scratch(runtime, bytes, 0)) return false;
    struct low_rank_item *items = (void *)runtime->shared.data;
    bool listed[MOST_ADAPTERS] = {0};
    int64_t count = 0;
    for (int32_t first = 0; first < rows; first++) {
        const int32_t adapter = adapters[first];
        if (adapter < 0 || listed[adapter]) continue;
        listed[adapter] = true;
        for (int32_t part = 0; part < parts; part++)
            for (int32_t row = first; row < rows; row++)
                if (adapters[row] == adapter) items[count++] = (struct low_rank_item){row, part};
    }
    const struct low_rank_job job = {op, items};
    parallel_for(runtime->pool, low_rank_part, &job, count);
    return true;
}
