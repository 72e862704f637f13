/* Finds a step's sequences, and copies parts of their recurrent states out of and into the pool. */
#pragma once

/* Writes each sequence's first row, and then the number of rows. Returns how many there are. */
INLINE int64_t find_sequences(const struct batch *batch, int32_t *starts) {
    int64_t count = 0;
    for (int32_t row = 0; row < *batch->rows; row++)
        if (batch->source_cells[row] != SAME_SEQUENCE) starts[count++] = row;
    starts[count] = *batch->rows;
    return count;
}

/* Copies between `own` and the floats from `at` on, in one share of the state in a slot's cell. */
INLINE void copy_state(const struct state_layer *state, int64_t slot, int64_t cell, int64_t share,
                       int64_t at, float *own, int64_t count, bool stores) {
    const int32_t *blocks = state->tables + slot * state->table_stride + cell * state->state_blocks;
    int64_t piece = (state->offset + at) / state->piece_floats;
    int64_t skip = (state->offset + at) % state->piece_floats;
    for (int64_t some; count; count -= some, own += some, piece++, skip = 0) {
        const int64_t layer = blocks[piece / state->layers] * state->layers + piece % state->layers;
        float *stored = state->data + (layer * state->heads + share) * state->piece_floats + skip;
        some = smaller_of(count, state->piece_floats - skip);
        memcpy(stores ? stored : own, stores ? own : stored, some * sizeof *own);
    }
}

/* Reads part of the state before a sequence's first row. */
INLINE void load_state(const struct state_layer *state, const struct batch *batch, int64_t row,
                       int64_t share, int64_t at, float *into, int64_t count) {
    const int64_t cell = batch->source_cells[row];
    if (cell == NO_CELL) memset(into, 0, count * sizeof *into);
    else copy_state(state, batch->slots[row], cell, share, at, into, count, false);
}

/* Writes part of the state after a row, if the batch asks for that. */
INLINE void store_state(const struct state_layer *state, const struct batch *batch, int64_t row,
                        int64_t share, int64_t at, const float *from, int64_t count) {
    const int64_t cell = batch->target_cells[row];
    if (cell != NO_CELL)
        copy_state(state, batch->slots[row], cell, share, at, (float *)from, count, true);
}
