/* Where keys and values lie in the pool, and the ops that rotate and store them. */
#pragma once

INLINE int64_t key_index(int dtype, int64_t slots, int64_t slot, int64_t dim) {
    const int64_t pair = pair_of(dtype);
    return (dim / pair * slots + slot) * pair + dim % pair;
}

INLINE int64_t value_index(int dtype, int64_t dims, int64_t slot, int64_t dim) {
    const int64_t pair = pair_of(dtype);
    return (slot / pair * dims + dim) * pair + slot % pair;
}

INLINE int64_t dims_of(const struct kv_layer *kv, bool values) {
    return values ? kv->value_dim : kv->head_dim;
}

/* How many elements a piece of a key has, or of a value. */
INLINE int64_t width_of(const struct kv_layer *kv, bool values) {
    return kv->codes[0] ? kv->codes[values]->units : dims_of(kv, values);
}

INLINE int64_t token_bytes(const struct kv_layer *kv) {
    return (width_of(kv, false) + width_of(kv, true)) * element_bytes(kv->dtype);
}

/* One piece's keys, or its values, in the block that holds a position. The pieces are numbered
 * through all of the layer's heads. */
INLINE char *piece_in_block(const struct kv_layer *kv, const int32_t *table, int64_t position,
                            uint32_t piece, bool values) {
    const uint32_t head = piece / (uint32_t)kv->span, layer = piece % (uint32_t)kv->span;
    const int64_t before =
        head * token_bytes(kv) + values * width_of(kv, false) * element_bytes(kv->dtype);
    return kv->data + table[(uint32_t)position / (uint32_t)kv->block_size] * kv->block_bytes +
           layer * kv->layer_bytes + before * kv->slots;
}

INLINE const int32_t *table_of(const struct kv_layer *kv, const struct batch *batch, int64_t row) {
    return kv->tables + batch->slots[row] * kv->table_stride;
}

/* Whether two adjacent rows are adjacent positions of one sequence. */
INLINE bool same_sequence(const struct batch *batch, int64_t row, int64_t other) {
    return other >= 0 && other < *batch->rows && batch->slots[row] == batch->slots[other] &&
           batch->positions[row] - batch->positions[other] == row - other;
}

/* Rotates dim i with dim i + half. rotation holds the cosines, then the sines. If it is NULL, the
 * angles are zero. The products are still taken, so the bits equal those from such a table. */
INLINE void rotate(float *restrict x, const float *restrict rotation, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        const float a = x[i], b = x[half + i];
        const float cosine = rotation ? rotation[i] : 1, sine = rotation ? rotation[half + i] : 0;
        x[i] = a * cosine - b * sine;
        x[half + i] = b * cosine + a * sine;
    }
}

INLINE void norm_and_rotate(const struct norm *norm, float *x, const float *rotation, int64_t dims,
                            int64_t heads) {
    for (; heads--; x += dims) {
        if (norm->weight) normalize(norm, x, x, dims);
        rotate(x, rotation, dims / 2);
    }
}

KERNEL void rotate_row(const void *context, int64_t row, int thread) {
    const struct rotate *op = context;
    const int64_t position = op->batch.rotation_rows[row] - op->earlier, half = op->rotated / 2;
    const int64_t step = op->interleaved ? 2 : 1, partner = op->interleaved ? 1 : half;
    const float *cosines = op->rotations + (position < 0 ? 0 : position) * op->rotated;
    for (int64_t at = 0; at < op->width; at += op->head_dim) {
        float *head = op->x + row * op->width + at, *x = head + op->first_dim;
        if (op->norm.weight) normalize(&op->norm, head, head, op->head_dim);
        for (int64_t i = 0; i < half; i++, x += step) {
            const float a = x[0], b = x[partner], sine = cosines[half + i] * (op->inverse ? -1 : 1);
            x[0] = a * cosines[i] - b * sine;
            x[partner] = b * cosines[i] + a * sine;
        }
    }
}

KERNEL bool run_rotate(struct runtime *runtime, const void *arguments) {
    const struct rotate *op = arguments;
    parallel_for(runtime->pool, rotate_row, op, *op->batch.rows);
    return true;
}

INLINE void store_quantized(const struct kv_layer *kv, const int32_t *table, int64_t position,
                            const float *vectors, bool values) {
    const int64_t width = width_of(kv, values), slot = position % kv->block_size;
    const int64_t pieces = kv->heads * kv->pieces;
    uint16_t units[TILE_ROWS * MAX_CODE_UNITS];
    for (int64_t piece = 0; piece < pieces; piece++) {
        if (piece % TILE_ROWS == 0)
            encode_vectors(kv->codes[values], vectors + piece * dims_of(kv, values), units,
                           smaller_of(TILE_ROWS, pieces - piece));
        uint16_t *half = (uint16_t *)piece_in_block(kv, table, position, piece, values);
        for (int64_t i = 0; i < width; i++)
            half[values ? value_index(BF16, width, slot, i) : key_index(BF16, kv->slots, slot, i)] =
                units[piece % TILE_ROWS * width + i];
    }
}

/* Rounds a vector of dims at once, and stores them in pairs. */
INLINE void store_bf16_key(char *keys, int64_t slots, int64_t slot, const float *key,
                           int64_t dims) {
    for (int64_t dim = 0; dim < dims; dim += LANES) {
        const uvec rounded = ROUND_TO_BF16((uvec)load_some(key + dim, dims - dim));
        const halves narrow = __builtin_convertvector(rounded >> 16, halves);
        UNROLLED (pair, LANES / 2)
            if (dim + 2 * pair < dims)
                memcpy(keys + 2 * key_index(BF16, slots, slot, dim + 2 * pair),
                       (const char *)&narrow + 4 * pair, 4);
    }
}

INLINE void rope_store_row_as(int dtype, const struct rope_store *op, int64_t row) {
    const struct kv_layer *kv = &op->layer;
    const int64_t key_dim = kv->pieces * kv->head_dim, value_dim = kv->pieces * kv->value_dim;
    if ((op->batch.positions[row] + 1 + kv->lead) % kv->rate) return;
    const int64_t position = op->batch.positions[row] - kv->lane, slot = position % kv->block_size;
    const int32_t *table = table_of(kv, &op->batch, row);
    const float *rotation =
        op->rotations ? op->rotations + op->batch.rotation_rows[row] * key_dim : NULL;
    float *queries =
        op->qkv + row * (op->query_heads * key_dim + kv->heads * (key_dim + value_dim));
    float *key = queries + op->query_heads * key_dim, *value = key + kv->heads * key_dim;
    norm_and_rotate(op->norms, queries, rotation, key_dim, op->query_heads);
    norm_and_rotate(op->norms + 1, key, rotation, key_dim, kv->heads);
    for (int64_t at = 0; op->value_norm.weight && at < kv->heads * value_dim; at += value_dim)
        normalize(&op->value_norm, value + at, value + at, value_dim);
    if (dtype == BF16 && kv->codes[0]) {
        store_quantized(kv, table, position, key, false);
        store_quantized(kv, table, position, value, true);
        return;
    }

    /* Attention reads BF16 values in pairs of slots. After a sequence's last token, the other slot
     * of the pair is cleared, since zero times a stale NaN is not zero. Compressed entries are
     * gathered one by one, and need no such care. */
    bool clear_partner =
        dtype == BF16 && kv->rate == 1 && slot % 2 == 0 && !same_sequence(&op->batch, row, row + 1);
    const int64_t slots = kv->slots, key_dims = kv->head_dim, dims = kv->value_dim;
    for (int64_t piece = 0; piece < kv->heads * kv->pieces;
         piece++, key += key_dims, value += dims) {
        char *keys = piece_in_block(kv, table, position, piece, false);
        char *values = piece_in_block(kv, table, position, piece, true);
        if (dtype == BF16) store_bf16_key(keys, slots, slot, key, key_dims);
        else
            for (int64_t dim = 0; dim < key_dims; dim++)
                store_element(dtype, keys, key_index(dtype, slots, slot, dim), key[dim]);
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
