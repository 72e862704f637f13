/* Where keys and values lie in the pool, and the op that rotates and stores them. */
#pragma once

INLINE int64_t key_index(int dtype, int64_t slots, int64_t slot, int64_t dim) {
    const int64_t pair = pair_of(dtype);
    return (dim / pair * slots + slot) * pair + dim % pair;
}

INLINE int64_t value_index(int dtype, int64_t dims, int64_t slot, int64_t dim) {
    const int64_t pair = pair_of(dtype);
    return (slot / pair * dims + dim) * pair + slot % pair;
}

/* How many elements a key has, or a value. */
INLINE int64_t width_of(const struct kv_layer *kv, bool values) {
    return kv->codes[0] ? kv->codes[values]->units : kv->head_dim;
}

INLINE int64_t token_bytes(const struct kv_layer *kv) {
    return (width_of(kv, false) + width_of(kv, true)) * element_bytes(kv->dtype);
}

/* One head's keys, or its values, in the block that holds a position. */
INLINE char *head_in_block(const struct kv_layer *kv, const int32_t *table, int64_t position,
                           int64_t head, bool values) {
    return kv->data + table[(uint32_t)position / (uint32_t)kv->block_size] * kv->block_bytes +
           (head * token_bytes(kv) + values * width_of(kv, false) * element_bytes(kv->dtype)) *
               kv->slots;
}

INLINE const int32_t *table_of(const struct kv_layer *kv, const struct batch *batch, int64_t row) {
    return kv->tables + batch->slots[row] * kv->table_stride;
}

/* Whether two adjacent rows are adjacent positions of one sequence. */
INLINE bool same_sequence(const struct batch *batch, int64_t row, int64_t other) {
    return other >= 0 && other < *batch->rows && batch->slots[row] == batch->slots[other] &&
           batch->positions[row] - batch->positions[other] == row - other;
}

/* Rotates dim i with dim i + half. rotation holds the cosines, then the sines. */
INLINE void rotate(float *restrict x, const float *restrict rotation, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float a = x[i], b = x[half + i], cosine = rotation[i], sine = rotation[half + i];
        x[i] = a * cosine - b * sine;
        x[half + i] = b * cosine + a * sine;
    }
}

INLINE void store_quantized(const struct kv_layer *kv, const int32_t *table, int64_t position,
                            const float *vectors, bool values) {
    const int64_t width = width_of(kv, values), slot = position % kv->block_size;
    uint16_t units[TILE_ROWS * MAX_CODE_UNITS];
    for (int64_t head = 0; head < kv->heads; head++) {
        if (head % TILE_ROWS == 0)
            encode_vectors(kv->codes[values], vectors + head * kv->head_dim, units,
                           smaller_of(TILE_ROWS, kv->heads - head));
        uint16_t *half = (uint16_t *)head_in_block(kv, table, position, head, values);
        for (int64_t i = 0; i < width; i++)
            half[values ? value_index(BF16, width, slot, i) : key_index(BF16, kv->slots, slot, i)] =
                units[head % TILE_ROWS * width + i];
    }
}

INLINE void rope_store_row_as(int dtype, const struct rope_store *op, int64_t row) {
    const struct kv_layer *kv = &op->layer;
    const int64_t dims = kv->head_dim, slots = kv->slots, heads = kv->heads;
    const int64_t position = op->batch.positions[row], slot = position % kv->block_size;
    const int32_t *table = table_of(kv, &op->batch, row);
    float *qkv = op->qkv + row * (op->query_heads + 2 * heads) * dims;
    for (int64_t head = 0; head < op->query_heads + heads; head++) {
        const struct norm *norm = op->norms + (head >= op->query_heads);
        if (norm->weight) normalize(norm, qkv + head * dims, qkv + head * dims, dims);
        rotate(qkv + head * dims, op->rotations + op->batch.rotation_rows[row] * dims, dims / 2);
    }
    if (dtype == BF16 && kv->codes[0]) {
        for (int half = 0; half < 2; half++)
            store_quantized(kv, table, position, qkv + (op->query_heads + half * heads) * dims,
                            half);
        return;
    }

    /* Attention reads BF16 values in pairs of slots. After a sequence's last token, the other slot
     * of the pair is cleared, since zero times a stale NaN is not zero. */
    bool clear_partner = dtype == BF16 && slot % 2 == 0 && !same_sequence(&op->batch, row, row + 1);
    for (int64_t head = 0; head < heads; head++) {
        const float *key = qkv + (op->query_heads + head) * dims, *value = key + heads * dims;
        char *keys = head_in_block(kv, table, position, head, false);
        char *values = head_in_block(kv, table, position, head, true);
        for (int64_t dim = 0; dim < dims; dim += pair_of(dtype))
            UNROLLED (term, pair_of(dtype))
                store_element(dtype, keys, key_index(dtype, slots, slot, dim) + term,
                              key[dim + term]);
        for (int64_t dim = 0; dim < dims; dim++)
            store_element(dtype, values, value_index(dtype, dims, slot, dim), value[dim]);
        for (int64_t dim = 0; clear_partner && dim < dims; dim++)
            store_element(dtype, values, value_index(dtype, dims, slot + 1, dim), 0);
    }
}

/* Whether the step is mostly prefill, judged by its two middle rows. */
INLINE bool has_long_runs(const struct batch *batch) {
    return same_sequence(batch, *batch->rows / 2, *batch->rows / 2 - 1);
}

/* A prompt's rows share cache lines in the pool, so one thread takes several. */
INLINE int64_t rows_stored_at_once(const struct batch *batch) {
    return has_long_runs(batch) ? GROUP : 1;
}

KERNEL void rope_store_rows(const void *context, int64_t item, int thread) {
    const struct rope_store *op = context;
    const int64_t count = rows_stored_at_once(&op->batch);
    for (int64_t row = item * count; row < smaller_of((item + 1) * count, *op->batch.rows); row++)
        WITH_DTYPE(rope_store_row_as, op->layer.dtype, op, row);
}

KERNEL bool run_rope_store(struct runtime *runtime, const void *arguments) {
    const struct rope_store *op = arguments;
    const int64_t items = divide_up(*op->batch.rows, rows_stored_at_once(&op->batch));
    parallel_for(runtime->pool, rope_store_rows, op, items);
    return true;
}
