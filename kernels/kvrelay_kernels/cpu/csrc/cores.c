#include "cores.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* All zeros is an empty table. Each slot has a cache line to itself. */
struct core_table {
    _Atomic uint32_t changes, slots_used;
    struct core_slot {
        _Alignas(64) _Atomic int64_t busy_until; /* A time, so that a dead worker's claim lapses. */
        _Atomic uint16_t threads;
    } slots[CORE_SLOTS];
};
_Static_assert(sizeof(struct core_table) == 64 * (CORE_SLOTS + 1),
               "../../cores.py maps this much, and more");

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

void cores_claim(const struct sharing *sharing, int64_t nanoseconds) {
    struct core_table *table = sharing->table;
    if (!table) return;
    struct core_slot *slot = &table->slots[sharing->slot];
    const int64_t time = now();
    const bool was_busy = atomic_exchange(&slot->busy_until, time + nanoseconds) > time;
    if (was_busy == (nanoseconds > 0) && slot->threads == sharing->own_threads) return;
    slot->threads = sharing->own_threads;
    for (uint32_t used = table->slots_used; used <= sharing->slot;)
        atomic_compare_exchange_weak(&table->slots_used, &used, sharing->slot + 1);
    table->changes++;
}

int cores_allowed(const struct sharing *sharing) {
    const struct core_table *table = sharing->table;
    if (!table) return sharing->own_threads;
    const int64_t time = now(), used = table->slots_used;
    int64_t idle = sharing->most_threads - sharing->own_threads, busy = 1, rank = 0;
    for (int64_t other = 0; other < used && other < CORE_SLOTS; other++) {
        if (other == sharing->slot || table->slots[other].busy_until <= time) continue;
        idle -= table->slots[other].threads;
        busy++;
        rank += other < sharing->slot;
    }
    return sharing->own_threads + (idle > 0 ? idle / busy + (rank < idle % busy) : 0);
}

uint32_t cores_changes(const struct sharing *sharing) {
    const struct core_table *table = sharing->table;
    return table ? table->changes : 0;
}
