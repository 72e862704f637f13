#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "float_mode.h"

/* A waiting thread spins briefly, then yields so that a busy neighbour gets the core, then sleeps.
 * Together these bridge the gap between two ops, but not an idle worker's. */
enum { SPINS = 200, YIELDS = 400 };

struct team {
    _Atomic int64_t unclaimed, unfinished;
    /* Read only by a thread that holds an unfinished item, so never while they change. */
    task_fn task;
    const void *context;
    int64_t items;

    _Atomic uint64_t progress;
    _Atomic int sleepers, next_thread;
    _Atomic bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int helpers;
    pthread_t threads[];
};

static void wait_a_moment(int waited) {
    if (waited >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Only the caller's thread counts, so that the count needs no locked instruction. */
static void run_item(struct team *team, int64_t item, int thread) {
    team->task(team->context, item, thread);
    if (thread == 0)
        atomic_store_explicit(&team->progress, team->progress + 1, memory_order_relaxed);
}

uint64_t team_progress(const struct team *team) { return team->progress; }

static bool work(struct team *team, int thread) {
    bool worked = false;
    for (int64_t left = team->unclaimed; left > 0;) {
        if (!atomic_compare_exchange_weak(&team->unclaimed, &left, left - 1)) continue;
        run_item(team, team->items - left, thread);
        team->unfinished--;
        worked = true;
        left = team->unclaimed;
    }
    return worked;
}

static void sleep_until_needed(struct team *team) {
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    if (team->unclaimed == 0 && !team->stopping) pthread_cond_wait(&team->wake, &team->lock);
    team->sleepers--;
    pthread_mutex_unlock(&team->lock);
}

static void wake_all(struct team *team) {
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->lock);
}

static void *help(void *argument) {
    struct team *team = argument;
    int thread = ++team->next_thread;
    swap_float_mode(KERNEL_FLOAT_MODE);
    for (int waited = 0; !team->stopping;) {
        if (work(team, thread)) {
            waited = 0;
        } else if (waited < SPINS + YIELDS) {
            wait_a_moment(waited++);
        } else {
            sleep_until_needed(team);
            waited = 0;
        }
    }
    return NULL;
}

struct team *team_start(int threads) {
    struct team *team = calloc(1, sizeof *team + threads * sizeof(pthread_t));
    if (!team) return NULL;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->wake, NULL);
    for (; team->helpers < threads - 1; team->helpers++) {
        if (pthread_create(&team->threads[team->helpers], NULL, help, team)) {
            team_stop(team);
            return NULL;
        }
    }
    return team;
}

void team_stop(struct team *team) {
    team->stopping = true;
    wake_all(team);
    for (int i = 0; i < team->helpers; i++) pthread_join(team->threads[i], NULL);
    pthread_cond_destroy(&team->wake);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

void team_run(struct team *team, task_fn task, const void *context, int64_t items) {
    team->task = task;
    team->context = context;
    if (team->helpers == 0 || items <= 1) {
        for (int64_t item = 0; item < items; item++) run_item(team, item, 0);
        return;
    }
    team->items = items;
    team->unfinished = items;
    team->unclaimed = items;
    if (team->sleepers) wake_all(team);
    work(team, 0);
    /* Wait for items, not threads: a helper that the OS never scheduled delays nothing. */
    for (int waited = 0; team->unfinished; waited += waited < SPINS) wait_a_moment(waited);
}
