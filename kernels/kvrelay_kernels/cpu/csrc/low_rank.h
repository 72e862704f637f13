/* What each row's own adapter adds to a matmul: x @ down.T @ up.
 * Order of summation: the first product runs in 16 logical lanes, and the second is one sequential
 * sum over the rank. So a row's bits do not depend on the others, or on the instruction set. */
#pragma once

enum { RANKS_AT_ONCE = 4, ROWS_AT_ONCE = 2 };

/* Like load_some, for the floats of a factor from the index `at` on. */
INLINE vec load_factor(int dtype, const char *factor, int64_t at, int64_t count) {
    if (dtype == F32) return load_some((const float *)factor + at, count);
    if (count >= LANES) return load_bf16(factor + 2 * at);
    uint16_t lanes[LANES] = {0};
    if (count > 0) memcpy(lanes, factor + 2 * at, count * sizeof *lanes);
    return load_bf16((const char *)lanes);
}

/* Rows with the same adapter, and a part of the matrix. */
struct low_rank_item {
    int32_t row[ROWS_AT_ONCE], rows, part;
};

/* An item's rows, and where it is in its factors. */
struct low_rank_cursor {
    const float *x[ROWS_AT_ONCE];
    float *out[ROWS_AT_ONCE];
    int64_t inputs, width;
    const char *down, *up;
    const char *next_down, *next_up; /* What to prefetch meanwhile. */
};

/* Adds the products of the 16 inputs from k on, of which `count` exist. */
INLINE void shrink_group(int dtype, int rows, int ranks, const struct low_rank_cursor *at,
                         struct lanes sums[][RANKS_AT_ONCE], int64_t k, int64_t count) {
    UNROLLED (v, GROUP_VECS) {
        const int64_t first = k + v * LANES, left = count - v * LANES;
        vec terms[ROWS_AT_ONCE];
        UNROLLED (i, rows) terms[i] = load_some(at->x[i] + first, left);
        UNROLLED (r, ranks) {
            const vec factor = load_factor(dtype, at->down, r * at->inputs + first, left);
            UNROLLED (i, rows) sums[i][r].part[v] = fused(terms[i], factor, sums[i][r].part[v]);
        }
    }
}

/* Adds so many ranks to the vector of columns from c on, of which `count` exist. */
INLINE void expand_vector(int dtype, int rows, int ranks, const struct low_rank_cursor *at,
                          vec shrunk[][RANKS_AT_ONCE], int64_t c, int64_t count) {
    vec sums[ROWS_AT_ONCE];
    UNROLLED (i, rows) sums[i] = load_some(at->out[i] + c, count);
    UNROLLED (r, ranks) {
        const vec factor = load_factor(dtype, at->up, r * at->width + c, count);
        UNROLLED (i, rows) sums[i] = fused(shrunk[i][r], factor, sums[i]);
    }
    UNROLLED (i, rows) store_some(at->out[i] + c, sums[i], count);
}

/* Each loop has its last, partial turn apart, so that the others compile with no test. */
INLINE void add_ranks(int dtype, int rows, int ranks, const struct low_rank_cursor *at) {
    const int64_t size = element_bytes(dtype), inputs = at->inputs, width = at->width;
    struct lanes sums[ROWS_AT_ONCE][RANKS_AT_ONCE];
    UNROLLED (i, rows)
        UNROLLED (r, ranks)
            UNROLLED (v, GROUP_VECS) sums[i][r].part[v] = splat(0);
    int64_t k = 0, c = 0;
    for (; k + GROUP <= inputs; k += GROUP) {
        UNROLLED (line, 2) prefetch(at->next_down + (ranks * k + line * 2 * GROUP) * size);
        shrink_group(dtype, rows, ranks, at, sums, k, GROUP);
    }
    if (k < inputs) shrink_group(dtype, rows, ranks, at, sums, k, inputs - k);
    vec shrunk[ROWS_AT_ONCE][RANKS_AT_ONCE];
    UNROLLED (i, rows)
        UNROLLED (r, ranks) shrunk[i][r] = splat(sum_lanes(sums[i][r]));
    for (; c + LANES <= width; c += LANES) {
        UNROLLED (line, 1 + WIDE) prefetch(at->next_up + (ranks * c + line * 2 * LANES) * size);
        expand_vector(dtype, rows, ranks, at, shrunk, c, LANES);
    }
    if (c < width) expand_vector(dtype, rows, ranks, at, shrunk, c, width - c);
}

/* The last ranks prefetch the first of `next`. */
INLINE void add_factors(int dtype, int rows, struct low_rank_cursor at, const struct factors *own,
                        const struct factors *next) {
    const int64_t size = element_bytes(dtype);
    at.next_down = own->down, at.next_up = own->up;
    for (int64_t left = own->rank; left;) {
        const int ranks = left >= RANKS_AT_ONCE ? RANKS_AT_ONCE : 1;
        at.down = at.next_down, at.up = at.next_up, left -= ranks;
        at.next_down = left || !next->rank ? at.down + ranks * at.inputs * size : next->down;
        at.next_up = left || !next->rank ? at.up + ranks * at.width * size : next->up;
        if (ranks == 1) add_ranks(dtype, rows, 1, &at);
        else add_ranks(dtype, rows, RANKS_AT_ONCE, &at);
    }
}

struct low_rank_job {
    const struct low_rank *op;
    const struct low_rank_item *items;
    int64_t count;
};

INLINE const struct factors *factors_of(const struct low_rank *op,
                                        const struct low_rank_item *item) {
    return op->table.entries + op->batch.adapters[item->row[0]] * op->table.parts + item->part;
}

KERNEL void low_rank_part(const void *context, int64_t index, int thread) {
    const struct low_rank_job *job = context;
    const struct low_rank *op = job->op;
    const struct low_rank_table *table = &op->table;
    const struct low_rank_item *item = job->items + index;
    const struct factors *own = factors_of(op, item);
    const struct factors *next = factors_of(op, item + (index + 1 < job->count));
    const int64_t first = table->starts[item->part], width = table->starts[item->part + 1] - first;
    struct low_rank_cursor at = {.inputs = table->inputs, .width = width};
    for (int i = 0; i < item->rows; i++) {
        const int64_t row = item->row[i];
        at.x[i] = op->x + row * table->inputs;
        at.out[i] = memset(op->out + row * table->columns + first, 0, width * sizeof(float));
    }
    if (table->dtype == F32 && item->rows == 1) add_factors(F32, 1, at, own, next);
    else if (table->dtype == F32) add_factors(F32, ROWS_AT_ONCE, at, own, next);
    else if (item->rows == 1) add_factors(BF16, 1, at, own, next);
    else add_factors(BF16, ROWS_AT_ONCE, at, own, next);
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
        for (int32_t part = 0; part < parts; part++) {
            struct low_rank_item *item = NULL;
            for (int32_t row = first; row < rows; row++) {
                if (adapters[row] != adapter) continue;
                if (!item || item->rows == ROWS_AT_ONCE)
                    *(item = items + count++) = (struct low_rank_item){.part = part};
                item->row[item->rows++] = row;
            }
        }
    }
    const struct low_rank_job job = {op, items, count};
    parallel_for(runtime->pool, low_rank_part, &job, count);
    return true;
}
