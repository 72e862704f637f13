#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "cores.h"
#include "float_mode.h"

enum {
    /* A waiting thread spins briefly, then yields so that any other gets the core, then sleeps.
     * Together these bridge the gap between two ops, but not an idle worker's. */
    SPINS = 200,
    YIELDS = 400,
    CLAIM_NANOSECONDS = 1000000000,
    ITEMS_PER_RENEWAL = 16,
};

struct pool_thread {
    /* Its unclaimed items: the first in the low half, and the end in the high half. */
    _Alignas(64) _Atomic uint64_t items;
    _Alignas(64) _Atomic bool asleep;
    struct thread_pool *pool;
    pthread_cond_t wake;
    pthread_t thread;
};

struct thread_pool {
    struct sharing sharing;
    int started;
    pthread_mutex_t lock;
    _Alignas(64) _Atomic uint64_t progress;
    _Alignas(64) _Atomic int64_t unfinished;

    /* Read only by a thread that holds an unfinished item, so never while they change. */
    _Alignas(64) task_fn task;
    const void *context;
    _Atomic uint32_t wakeups, changes;
    _Atomic int size;   /* How many threads may work now. */
    _Atomic int shares; /* Among how many the items were first divided. */
    _Atomic bool stopping;
    struct pool_thread threads[];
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
static void count_progress(struct thread_pool *pool) {
    atomic_store_explicit(&pool->progress, pool->progress + 1, memory_order_relaxed);
    if (pool->progress % ITEMS_PER_RENEWAL == 0) cores_claim(&pool->sharing, CLAIM_NANOSECONDS);
}

uint64_t pool_progress(const struct thread_pool *pool) { return pool->progress; }
int pool_size(const struct thread_pool *pool) { return pool->size; }

/* A thread on a borrowed core stops as soon as the table of cores changes, until the caller has
 * worked out the new size. */
static bool may_work(const struct thread_pool *pool, int thread) {
    return thread < pool->size &&
           (thread < pool->sharing.own_threads || pool->changes == cores_changes(&pool->sharing));
}

/* A thread takes its own items from the front, and steals from the back. -1 means none. */
static int64_t claim(struct pool_thread *from, bool own) {
    for (uint64_t items = from->items; (uint32_t)items < items >> 32;)
        if (atomic_compare_exchange_weak(&from->items, &items,
                                         own ? items + 1 : items - (1ull << 32)))
            return own ? (uint32_t)items : (items >> 32) - 1;
    return -1;
}

static void sleep_until_needed(struct thread_pool *pool, int thread, uint32_t seen) {
    struct pool_thread *self = &pool->threads[thread];
    pthread_mutex_lock(&pool->lock);
    self->asleep = true;
    if ((pool->wakeups == seen || thread >= pool->size) && !pool->stopping)
        pthread_cond_wait(&self->wake, &pool->lock);
    self->asleep = false;
    pthread_mutex_unlock(&pool->lock);
}

static void wake(struct thread_pool *pool, struct pool_thread *member) {
    if (!member->asleep || !atomic_exchange(&member->asleep, false)) return;
    pthread_mutex_lock(&pool->lock); /* The sleeper holds this lock until it is in cond_wait. */
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&member->wake);
}

/* Wakes `size` threads to work on the current loop. */
static void wake_threads(struct thread_pool *pool, uint32_t changes, int size) {
    pool->changes = changes;
    pool->size = size;
    pool->wakeups++;
    for (int i = 1; i < size; i++) wake(pool, &pool->threads[i]);
}

static void follow_table(struct thread_pool *pool) {
    const uint32_t changes = cores_changes(&pool->sharing);
    if (changes != pool->changes) wake_threads(pool, changes, cores_allowed(&pool->sharing));
}

static void work(struct thread_pool *pool, int thread) {
    int64_t done = 0, item;
    for (int shares = pool->shares, turn = 0; turn < shares; turn++) {
        const int from = (thread + turn) % shares;
        while (may_work(pool, thread) &&
               (item = claim(&pool->threads[from], from == thread)) >= 0) {
            pool->task(pool->context, item, thread);
            done++;
            if (thread) continue;
            count_progress(pool);
            follow_table(pool);
        }
    }
    if (done) pool->unfinished -= done;
}

static void *thread_main(void *argument) {
    struct thread_pool *pool = ((struct pool_thread *)argument)->pool;
    const int thread = (struct pool_thread *)argument - pool->threads;
    swap_float_mode(KERNEL_FLOAT_MODE);
    uint32_t seen = 0;
    for (int waited = 0; !pool->stopping; waited++) {
        const uint32_t wakeup = pool->wakeups;
        if (!may_work(pool, thread) || (wakeup == seen && waited >= SPINS + YIELDS)) {
            sleep_until_needed(pool, thread, wakeup);
            waited = 0;
        } else if (wakeup != seen) {
            work(pool, thread);
            seen = wakeup;
            waited = 0;
        } else {
            wait_a_moment(waited);
        }
    }
    return NULL;
}

struct thread_pool *pool_start(const struct sharing *sharing) {
    const size_t bytes =
        sizeof(struct thread_pool) + sharing->most_threads * sizeof(struct pool_thread);
    struct thread_pool *pool = aligned_alloc(64, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->sharing = *sharing;
    pthread_mutex_init(&pool->lock, NULL);
    for (pool->started = 1; pool->started < sharing->most_threads; pool->started++) {
        struct pool_thread *member = &pool->threads[pool->started];
        member->pool = pool;
        pthread_cond_init(&member->wake, NULL);
        if (pthread_create(&member->thread, NULL, thread_main, member)) {
            pool_stop(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_stop(struct thread_pool *pool) {
    pool->stopping = true;
    for (struct pool_thread *member = pool->threads + 1; member < pool->threads + pool->started;
         member++) {
        wake(pool, member);
        pthread_join(member->thread, NULL);
        pthread_cond_destroy(&member->wake);
    }
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void parallel_for(struct thread_pool *pool, task_fn task, const void *context, int64_t items) {
    if (items <= 1) {
        if (items) task(context, 0, 0);
        count_progress(pool);
        return;
    }
    cores_claim(&pool->sharing, CLAIM_NANOSECONDS);
    const uint32_t changes = cores_changes(&pool->sharing);
    const int size = cores_allowed(&pool->sharing);
    pool->task = task;
    pool->context = context;
    pool->shares = size;
    pool->unfinished = items;
    for (int i = 0; i < size; i++)
        pool->threads[i].items =
            (items * (i + 1) + size - 1) / size << 32 | (items * i + size - 1) / size;
    wake_threads(pool, changes, size);
    work(pool, 0);
    /* Waits for items, not threads, so a thread that the OS never scheduled delays nothing. */
    for (int waited = 0; pool->unfinished; waited += waited < SPINS) wait_a_moment(waited);
}

void pool_release_cores(struct thread_pool *pool) { cores_claim(&pool->sharing, 0); }
