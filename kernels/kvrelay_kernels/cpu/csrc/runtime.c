/* Picks a tier, owns threads and scratch memory, and replays recorded ops. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

#include "float_mode.h"

static const struct tier *usable_tier(int index) {
    const struct tier *tiers[4];
    int count = 0;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef HAVE_AVX512_BF16
    if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
        tiers[count++] = &tier_avx512_bf16;
#endif
    if (avx512) tiers[count++] = &tier_avx512;
    if (avx2) tiers[count++] = &tier_avx2;
#elif defined(__aarch64__)
    tiers[count++] = &tier_neon;
#endif
    tiers[count++] = &tier_portable;
    return index < count ? tiers[index] : NULL;
}

const char *kvk_tier(int index) {
    const struct tier *tier = usable_tier(index);
    return tier ? tier->name : NULL;
}

struct runtime *kvk_open(const char *name, const struct sharing *sharing) {
    const int threads = sharing->most_threads;
    const struct tier *tier;
    for (int index = 0; (tier = usable_tier(index)) && strcmp(tier->name, name); index++) {
    }
    if (!tier) return NULL;
    struct runtime *runtime = calloc(1, sizeof *runtime + threads * sizeof(struct scratch));
    if (!runtime) return NULL;
    runtime->tier = tier;
    runtime->threads = threads;
    runtime->team = team_start(sharing);
    if (runtime->team) return runtime;
    free(runtime);
    return NULL;
}

void kvk_close(struct runtime *runtime) {
    team_stop(runtime->team);
    free(runtime->shared.data);
    for (int thread = 0; thread < runtime->threads; thread++) free(runtime->own[thread].data);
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

bool reserve_scratch(struct runtime *runtime, size_t shared_bytes, size_t own_bytes) {
    for (int thread = 0; thread < runtime->threads; thread++)
        if (!grow(&runtime->own[thread], own_bytes)) return false;
    return grow(&runtime->shared, shared_bytes);
}

int kvk_run(struct runtime *runtime, const struct op *ops, int64_t count) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    bool ok = true;
    for (int64_t i = 0; ok && i < count; i++)
        ok = runtime->tier->run[ops[i].kind](runtime, ops[i].arguments);
    swap_float_mode(callers_mode);
    return ok ? 0 : -1;
}

int kvk_sample(struct runtime *runtime, struct draw *draws, int64_t count, int64_t vocabulary) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    bool ok = runtime->tier->sample(runtime, draws, count, vocabulary);
    swap_float_mode(callers_mode);
    return ok ? 0 : -1;
}

void kvk_checksums(uint64_t *blocks, int64_t count, int64_t bytes) {
    const struct tier *tier = usable_tier(0);
    for (int64_t i = 0; i < count; i++) blocks[i] = tier->checksum((const char *)blocks[i], bytes);
}

void kvk_encode(const struct code *code, const float *vectors, uint16_t *units, int64_t count) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    usable_tier(0)->encode(code, vectors, units, count);
    swap_float_mode(callers_mode);
}

void kvk_decode(const struct code *code, const uint16_t *units, float *vectors, int64_t count) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    usable_tier(0)->decode(code, units, vectors, count);
    swap_float_mode(callers_mode);
}

void kvk_rest(struct runtime *runtime) { team_rest(runtime->team); }
uint64_t kvk_progress(const struct runtime *runtime) { return team_progress(runtime->team); }
int kvk_threads(const struct runtime *runtime) { return team_size(runtime->team); }

double kvk_probe_multiply_add(struct runtime *runtime, int64_t rounds, int integers) {
    return runtime->tier->probe_multiply_add(rounds, integers);
}

double kvk_probe_read(struct runtime *runtime, const char *data, int64_t bytes, int streams) {
    return runtime->tier->probe_read(data, bytes, streams);
}
