/* Picks a backend, owns threads and scratch memory, and replays recorded ops. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

#include "float_mode.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_dot_product(void) { return true; }
#elif defined(__aarch64__)
static bool has_dot_product(void) { return false; }
#endif

static const struct backend *usable_backend(int index) {
    const struct backend *backends[4];
    int count = 0;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef HAVE_AVX512_BF16
    if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
        backends[count++] = &backend_avx512_bf16;
#endif
    if (avx512) backends[count++] = &backend_avx512;
    if (avx2) backends[count++] = &backend_avx2;
#elif defined(__aarch64__)
    if (has_dot_product()) backends[count++] = &backend_neon_dot;
    backends[count++] = &backend_neon;
#endif
    backends[count++] = &backend_portable;
    return index < count ? backends[index] : NULL;
}

const char *kvk_backend(int index) {
    const struct backend *backend = usable_backend(index);
    return backend ? backend->name : NULL;
}

struct runtime *kvk_open(const char *name, const struct sharing *sharing) {
    const int threads = sharing->most_threads;
    const struct backend *backend;
    for (int index = 0; (backend = usable_backend(index)) && strcmp(backend->name, name); index++) {
    }
    if (!backend) return NULL;
    struct runtime *runtime = calloc(1, sizeof *runtime + threads * sizeof(struct scratch));
    if (!runtime) return NULL;
    runtime->backend = backend;
    runtime->threads = threads;
    runtime->pool = pool_start(sharing);
    if (runtime->pool) return runtime;
    free(runtime);
    return NULL;
}

void kvk_close(struct runtime *runtime) {
    pool_stop(runtime->pool);
    free(runtime->shared.data);
    for (int thread = 0; thread < runtime->threads; thread++)
        free(runtime->per_thread[thread].data);
    free(runtime);
}

static bool grow(struct scratch *scratch, size_t bytes) {
    if (bytes <= scratch->bytes) return true;
    void *data;
    if (posix_memalign(&data, 64, bytes)) return false;
    free(scratch->data);
    *scratch = (struct scratch){memset(data, 0, bytes), bytes}; /* Fault the pages in now. */
    return true;
}

bool reserve_scratch(struct runtime *runtime, size_t shared_bytes, size_t thread_bytes) {
    for (int thread = 0; thread < runtime->threads; thread++)
        if (!grow(&runtime->per_thread[thread], thread_bytes)) return false;
    return grow(&runtime->shared, shared_bytes);
}

int kvk_run(struct runtime *runtime, const struct op *ops, int64_t count) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    bool ok = true;
    for (int64_t i = 0; ok && i < count; i++)
        ok = runtime->backend->run[ops[i].kind](runtime, ops[i].arguments);
    swap_float_mode(callers_mode);
    return ok ? 0 : -1;
}

int kvk_sample(struct runtime *runtime, const struct sampling *sampling) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    bool ok = runtime->backend->sample(runtime, sampling);
    swap_float_mode(callers_mode);
    return ok ? 0 : -1;
}

void kvk_checksums(uint64_t *blocks, int64_t count, int64_t bytes) {
    const struct backend *backend = usable_backend(0);
    for (int64_t i = 0; i < count; i++)
        blocks[i] = backend->checksum((const char *)blocks[i], bytes);
}

void kvk_uniforms(const uint64_t *keys, double *out, int64_t count) {
    usable_backend(0)->uniforms(keys, out, count);
}

void kvk_encode(const struct code *code, const float *vectors, uint16_t *units, int64_t count) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    usable_backend(0)->encode(code, vectors, units, count);
    swap_float_mode(callers_mode);
}

void kvk_decode(const struct code *code, const uint16_t *units, float *vectors, int64_t count) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    usable_backend(0)->decode(code, units, vectors, count);
    swap_float_mode(callers_mode);
}

void kvk_release_cores(struct runtime *runtime) { pool_release_cores(runtime->pool); }
uint64_t kvk_progress(const struct runtime *runtime) { return pool_progress(runtime->pool); }
int kvk_threads(const struct runtime *runtime) { return pool_size(runtime->pool); }
