/* What every tier provides, and what the runtime lends it. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "api.h"
#include "threads.h"

/* Older compilers lack the BF16 intrinsics; the other tiers still build there. */
#if defined(__x86_64__) && (__clang_major__ >= 12 || __GNUC__ >= 10)
#define HAVE_AVX512_BF16 1
#endif

struct tier {
    const char *name;
    bool (*run[OP_KINDS])(struct runtime *, const void *arguments);
    bool (*sample)(struct runtime *, struct draw *, int64_t count, int64_t vocabulary);
    uint64_t (*checksum)(const char *block, int64_t bytes);
    void (*encode)(const struct code *, const float *vectors, uint16_t *units, int64_t count);
    void (*decode)(const struct code *, const uint16_t *units, float *vectors, int64_t count);
    double (*probe_multiply_add)(int64_t rounds, bool integers);
    double (*probe_read)(const char *data, int64_t bytes, int streams);
};

extern const struct tier tier_avx512_bf16, tier_avx512, tier_avx2, tier_neon, tier_portable;

struct scratch {
    char *data;
    size_t bytes;
};

struct runtime {
    const struct tier *tier;
    struct team *team;
    int threads;
    struct scratch shared, own[]; /* One for the op, and one for each thread. */
};

/* Ops ask for what their largest batch would need, so only a program's first run allocates. */
bool reserve_scratch(struct runtime *, size_t shared_bytes, size_t own_bytes);
