/* Finds 256 positions of one head's KV, and copies them if the matmul loop cannot read them in
 * place. */
#pragma once

enum {
    SEGMENT = 256, /* An item's scores for one segment stay in the L1 cache. */
    SEGMENT_GROUPS = SEGMENT / GROUP,
};

/* Where each 16 positions of a segment start. Entries past its end repeat the last 16. */
struct segment {
    const char *keys[SEGMENT_GROUPS], *values[SEGMENT_GROUPS];
    int64_t length, slots;
    int64_t first; /* Positions before this one are outside the window, and may hold anything. */
};

/* The pool is read in place if the block size and head_dim are multiples of 16. */
INLINE bool reads_in_place(const struct kv_layer *kv) {
    return kv->block_size % GROUP == 0 && kv->head_dim % GROUP == 0;
}

INLINE void find_segment(const struct kv_layer *kv, const int32_t *table, int64_t head,
                         int64_t start, int64_t end, struct segment *found) {
    const int64_t size = element_bytes(kv->dtype);
    found->length = smaller_of(SEGMENT, end - start);
    found->slots = kv->slots;
    for (int g = 0; g < SEGMENT_GROUPS; g++) {
        const uint32_t position = start + smaller_of(g, (found->length - 1) / GROUP) * GROUP;
        const int64_t slot = position % (uint32_t)kv->block_size;
        const char *keys = head_in_block(kv, table, position, head, false);
        found->keys[g] = keys + slot * pair_of(kv->dtype) * size;
        found->values[g] =
            keys + (kv->slots * width_of(kv, false) + slot * width_of(kv, true)) * size;
    }
}

/* Splits a segment's memory into equal pieces, for prefetching. */
INLINE void find_pieces(const struct kv_layer *kv, const int32_t *table, int64_t head,
                        int64_t start, int64_t end, const char *pieces[SEGMENT_GROUPS]) {
    for (int g = 0; g < SEGMENT_GROUPS; g++) {
        const uint32_t position = smaller_of(start + g * GROUP, (end - 1) / GROUP * GROUP);
        pieces[g] = head_in_block(kv, table, position, head, false) +
                    position % (uint32_t)kv->block_size * token_bytes(kv);
    }
}

/* KV that cannot be read in place is copied into blocks of 16 slots. */
INLINE void gather_segment(int dtype, const struct kv_layer *kv, const int32_t *table, int64_t head,
                           int64_t start, char *to, struct segment *segment) {
    const int64_t size = element_bytes(dtype), padded = round_up(kv->head_dim, GROUP);
    const int64_t half_bytes = GROUP * padded * size, groups = divide_up(segment->length, GROUP);
    const int64_t key_width = width_of(kv, false), value_width = width_of(kv, true);
    const int64_t value_stride = kv->codes[0] ? value_width : padded;
    memset(to, 0, groups * 2 * half_bytes);
    for (int64_t i = segment->first; i < segment->length; i++) {
        const char *keys = head_in_block(kv, table, start + i, head, false),
                   *values = head_in_block(kv, table, start + i, head, true);
        char *group = to + i / GROUP * 2 * half_bytes;
        const int64_t slot = (start + i) % kv->block_size;
        for (int64_t dim = 0; dim < key_width; dim++)
            memcpy(group + key_index(dtype, GROUP, i % GROUP, dim) * size,
                   keys + key_index(dtype, kv->slots, slot, dim) * size, size);
        for (int64_t dim = 0; dim < value_width; dim++)
            memcpy(group + half_bytes + value_index(dtype, value_stride, i % GROUP, dim) * size,
                   values + value_index(dtype, value_width, slot, dim) * size, size);
    }
    segment->slots = GROUP;
    for (int g = 0; g < SEGMENT_GROUPS; g++) {
        segment->keys[g] = to + smaller_of(g, groups - 1) * 2 * half_bytes;
        segment->values[g] = segment->keys[g] + half_bytes;
    }
}
