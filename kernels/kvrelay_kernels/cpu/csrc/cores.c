#include "cores.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* Zeros are an empty board. Each part has a cache line to itself. */
struct board {
    _Atomic uint32_t changes, seats_used;
    struct seat {
        _Alignas(64) _Atomic int64_t busy_until; /* A time, so that a dead worker's claim lapses. */
        _Atomic uint16_t threads;
    } seats[BOARD_SEATS];
};
_Static_assert(sizeof(struct board) == 64 * (BOARD_SEATS + 1),
               "../../cores.py maps this much, and more");

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

void cores_claim(const struct sharing *sharing, int64_t nanoseconds) {
    struct board *board = sharing->board;
    if (!board) return;
    struct seat *seat = &board->seats[sharing->seat];
    const int64_t time = now();
    const bool was_busy = atomic_exchange(&seat->busy_until, time + nanoseconds) > time;
    if (was_busy == (nanoseconds > 0) && seat->threads == sharing->own_threads) return;
    seat->threads = sharing->own_threads;
    for (uint32_t used = board->seats_used; used <= sharing->seat;)
        atomic_compare_exchange_weak(&board->seats_used, &used, sharing->seat + 1);
    board->changes++;
}

int cores_allowed(const struct sharing *sharing) {
    const struct board *board = sharing->board;
    if (!board) return sharing->own_threads;
    const int64_t time = now(), used = board->seats_used;
    int64_t idle = sharing->most_threads - sharing->own_threads, busy = 1, rank = 0;
    for (int64_t other = 0; other < used && other < BOARD_SEATS; other++) {
        if (other == sharing->seat || board->seats[other].busy_until <= time) continue;
        idle -= board->seats[other].threads;
        busy++;
        rank += other < sharing->seat;
    }
    return sharing->own_threads + (idle > 0 ? idle / busy + (rank < idle % busy) : 0);
}

uint32_t cores_changes(const struct sharing *sharing) {
    const struct board *board = sharing->board;
    return board ? board->changes : 0;
}
