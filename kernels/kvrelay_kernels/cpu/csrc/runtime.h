/* The functions that every backend provides, and the threads and memory that they may use. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "ops.h"
#include "threads.h"

/* Older compilers lack the BF16 intrinsics; the other backends still build there. */
#if defined(__x86_64__) && (__clang_major__ >= 12 || __GNUC__ >= 10)
#define HAVE_AVX512_BF16 1
#endif

struct backend {
    const char *name;
    bool (*run[OP_KINDS])(struct runtime *, const void *arguments);
    bool (*sample)(struct runtime *, const struct sampling *);
    void (*uniforms)(const uint64_t *keys, double *out, int64_t count);
    uint64_t (*checksum)(const char *block, int64_t bytes);
    void (*encode)(const struct code *, const float *vectors, uint16_t *units, int64_t count);
    void (*decode)(const struct code *, const uint16_t *units, float *vectors, int64_t count);
};

extern const struct backend backend_avx512_bf16, backend_avx512, backend_avx2, backend_neon_dot,
    backend_neon, backend_portable;

struct scratch {
    char *data;
    size_t bytes;
};

struct runtime {
    const struct backend *backend;
    struct thread_pool *pool;
    int threads;
    struct scratch shared, per_thread[]; /* One for all threads, and one for each. */
};

/* Ops ask for what their largest batch would need, so only a program's first run allocates. */
bool reserve_scratch(struct runtime *, size_t shared_bytes, size_t thread_bytes);
