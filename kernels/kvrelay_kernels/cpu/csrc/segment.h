/* Finds 256 positions of one piece of a KV head, and copies them if the matmul loop cannot read
 * them in place. */
#pragma once

enum {
    SEGMENT = 256, /* An item's scores for one segment stay in the L1 cache. */
    SEGMENT_GROUPS = SEGMENT / GROUP,
};

/* The entries that some queries see. Usually entry i is at position i. */
struct visible {
    const int32_t *table;
    const float *selected; /* NULL, or the position of each. */
    int64_t oldest, end;   /* What is before the oldest may hold anything. */
};

/* Where each 16 positions of a segment start. Entries past its end repeat the last 16. */
struct segment {
    const char *keys[SEGMENT_GROUPS], *values[SEGMENT_GROUPS];
    int64_t first, length, slots;
};

INLINE int64_t position_of_entry(const struct kv_layer *kv, int64_t entry) {
    return (entry + 1) * kv->rate - 1 - kv->lead - kv->lane;
}

INLINE int64_t padded_dims(const struct kv_layer *kv, bool values) {
    return round_up(dims_of(kv, values), GROUP);
}

/* The most that a copy of a segment takes. */
INLINE int64_t segment_floats(const struct kv_layer *kv) {
    return SEGMENT * (padded_dims(kv, false) + padded_dims(kv, true));
}

INLINE void find_in_place(const struct kv_layer *kv, const int32_t *table, int64_t piece,
                          int64_t start, struct segment *found) {
    const int64_t size = element_bytes(kv->dtype);
    found->slots = kv->slots;
    for (int g = 0; g < SEGMENT_GROUPS; g++) {
        const uint32_t position = start + smaller_of(g, (found->length - 1) / GROUP) * GROUP;
        const int64_t slot = position % (uint32_t)kv->block_size;
        const char *keys = piece_in_block(kv, table, position, piece, false);
        found->keys[g] = keys + slot * pair_of(kv->dtype) * size;
        found->values[g] =
            keys + (kv->slots * width_of(kv, false) + slot * width_of(kv, true)) * size;
    }
}

/* Copies the segment into blocks of 16 slots. */
INLINE void gather_segment(int dtype, const struct kv_layer *kv, const struct visible *visible,
                           int64_t piece, int64_t start, char *to, struct segment *segment) {
    const int64_t size = element_bytes(dtype), groups = divide_up(segment->length, GROUP);
    const int64_t key_bytes = GROUP * padded_dims(kv, false) * size;
    const int64_t group_bytes = key_bytes + GROUP * padded_dims(kv, true) * size;
    const int64_t key_width = width_of(kv, false), value_width = width_of(kv, true);
    const int64_t value_stride = kv->codes[0] ? value_width : padded_dims(kv, true);
    const int64_t slots = kv->slots;
    memset(to, 0, groups * group_bytes);
    for (int64_t i = segment->first; i < segment->length; i++) {
        const int64_t position = visible->selected ? (int64_t)visible->selected[start + i]
                                                   : position_of_entry(kv, start + i);
        const char *keys = piece_in_block(kv, visible->table, position, piece, false),
                   *values = piece_in_block(kv, visible->table, position, piece, true);
        char *group = to + i / GROUP * group_bytes;
        const int64_t slot = position % kv->block_size;
        for (int64_t dim = 0; dim < key_width; dim++)
            memcpy(group + key_index(dtype, GROUP, i % GROUP, dim) * size,
                   keys + key_index(dtype, slots, slot, dim) * size, size);
        for (int64_t dim = 0; dim < value_width; dim++)
            memcpy(group + key_bytes + value_index(dtype, value_stride, i % GROUP, dim) * size,
                   values + value_index(dtype, value_width, slot, dim) * size, size);
    }
    segment->slots = GROUP;
    for (int g = 0; g < SEGMENT_GROUPS; g++) {
        segment->keys[g] = to + smaller_of(g, groups - 1) * group_bytes;
        segment->values[g] = segment->keys[g] + key_bytes;
    }
}

/* Finds the segment in each piece of a head. `room` is for copies of them all. */
INLINE void find_segments(int dtype, const struct kv_layer *kv, const struct visible *visible,
                          int64_t head, int64_t start, float *room, struct segment *segments) {
    const bool in_place =
        !visible->selected && kv->rate == 1 && !(kv->block_size % GROUP || kv->value_dim % GROUP);
    for (int64_t i = 0; i < kv->pieces; i++, room += segment_floats(kv)) {
        const int64_t piece = head * kv->pieces + i;
        segments[i].first = visible->oldest > start ? visible->oldest - start : 0;
        segments[i].length = smaller_of(SEGMENT, visible->end - start);
        if (in_place) find_in_place(kv, visible->table, piece, start, segments + i);
        else gather_segment(dtype, kv, visible, piece, start, (char *)room, segments + i);
    }
}

/* What to prefetch while a segment is worked on: the same piece of the next segment, or else of the
 * next head. Half of it is fetched with the keys, and half with the values. */
INLINE void look_ahead(const struct kv_layer *kv, const struct visible *visible, int64_t piece,
                       int64_t start, struct lookahead ahead[2]) {
    start += SEGMENT;
    if (start >= visible->end) start = 0, piece = (piece + kv->pieces) % (kv->heads * kv->pieces);
    const uint32_t stride = (uint32_t)(GROUP * pair_of(kv->dtype) * token_bytes(kv)) /
                            (uint32_t)(kv->head_dim + kv->value_dim);
    ahead[0] = ahead[1] = (struct lookahead){.stride = stride};
    for (int g = 0; g < SEGMENT_GROUPS; g++) {
        const uint32_t position = smaller_of(start + g * GROUP, (visible->end - 1) / GROUP * GROUP);
        ahead[g / STREAMS].stream[g % STREAMS] =
            piece_in_block(kv, visible->table, position, piece, false) +
            position % (uint32_t)kv->block_size * token_bytes(kv);
    }
}
