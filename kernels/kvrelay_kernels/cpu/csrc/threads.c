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

struct member {
    /* Its unclaimed items: the first in the low half, and the end in the high half. */
    _Alignas(64) _Atomic uint64_t items;
    _Alignas(64) _Atomic bool asleep;
    struct team *team;
    pthread_cond_t wake;
    pthread_t thread;
};

struct team {
    struct sharing sharing;
    int started;
    pthread_mutex_t lock;
    _Alignas(64) _Atomic uint64_t progress;
    _Alignas(64) _Atomic int64_t unfinished;

    /* Read only by a thread that holds an unfinished item, so never while they change. */
    _Alignas(64) task_fn task;
    const void *context;
    _Atomic uint32_t invitations, changes;
    _Atomic int size, shares; /* Who may work now, and among whom the run was first divided. */
    _Atomic bool stopping;
    struct member members[];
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
static void count_progress(struct team *team) {
    atomic_store_explicit(&team->progress, team->progress + 1, memory_order_relaxed);
    if (team->progress % ITEMS_PER_RENEWAL == 0) cores_claim(&team->sharing, CLAIM_NANOSECONDS);
}

uint64_t team_progress(const struct team *team) { return team->progress; }
int team_size(const struct team *team) { return team->size; }

/* A borrowed core goes back as soon as the board changes, until the caller has counted again. */
static bool may_work(const struct team *team, int thread) {
    return thread < team->size &&
           (thread < team->sharing.own_threads || team->changes == cores_changes(&team->sharing));
}

/* A member takes its own items from the front, and others take them from the back. -1 is none. */
static int64_t claim(struct member *from, bool own) {
    for (uint64_t items = from->items; (uint32_t)items < items >> 32;)
        if (atomic_compare_exchange_weak(&from->items, &items,
                                         own ? items + 1 : items - (1ull << 32)))
            return own ? (uint32_t)items : (items >> 32) - 1;
    return -1;
}

static void sleep_until_needed(struct team *team, int thread, uint32_t answered) {
    struct member *self = &team->members[thread];
    pthread_mutex_lock(&team->lock);
    self->asleep = true;
    if ((team->invitations == answered || thread >= team->size) && !team->stopping)
        pthread_cond_wait(&self->wake, &team->lock);
    self->asleep = false;
    pthread_mutex_unlock(&team->lock);
}

static void wake(struct team *team, struct member *member) {
    if (!member->asleep || !atomic_exchange(&member->asleep, false)) return;
    pthread_mutex_lock(&team->lock); /* Once it has let go of this, it is waiting. */
    pthread_mutex_unlock(&team->lock);
    pthread_cond_signal(&member->wake);
}

/* Opens the current run to as many threads as there are cores for. */
static void invite(struct team *team, uint32_t changes, int size) {
    team->changes = changes;
    team->size = size;
    team->invitations++;
    for (int i = 1; i < size; i++) wake(team, &team->members[i]);
}

static void follow_board(struct team *team) {
    const uint32_t changes = cores_changes(&team->sharing);
    if (changes != team->changes) invite(team, changes, cores_allowed(&team->sharing));
}

static void work(struct team *team, int thread) {
    int64_t done = 0, item;
    for (int shares = team->shares, turn = 0; turn < shares; turn++) {
        const int from = (thread + turn) % shares;
        while (may_work(team, thread) &&
               (item = claim(&team->members[from], from == thread)) >= 0) {
            team->task(team->context, item, thread);
            done++;
            if (thread) continue;
            count_progress(team);
            follow_board(team);
        }
    }
    if (done) team->unfinished -= done;
}

static void *help(void *argument) {
    struct team *team = ((struct member *)argument)->team;
    const int thread = (struct member *)argument - team->members;
    swap_float_mode(KERNEL_FLOAT_MODE);
    uint32_t answered = 0;
    for (int waited = 0; !team->stopping; waited++) {
        const uint32_t invitation = team->invitations;
        if (!may_work(team, thread) || (invitation == answered && waited >= SPINS + YIELDS)) {
            sleep_until_needed(team, thread, invitation);
            waited = 0;
        } else if (invitation != answered) {
            work(team, thread);
            answered = invitation;
            waited = 0;
        } else {
            wait_a_moment(waited);
        }
    }
    return NULL;
}

struct team *team_start(const struct sharing *sharing) {
    const size_t bytes = sizeof(struct team) + sharing->most_threads * sizeof(struct member);
    struct team *team = aligned_alloc(64, bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    team->sharing = *sharing;
    pthread_mutex_init(&team->lock, NULL);
    for (team->started = 1; team->started < sharing->most_threads; team->started++) {
        struct member *member = &team->members[team->started];
        member->team = team;
        pthread_cond_init(&member->wake, NULL);
        if (pthread_create(&member->thread, NULL, help, member)) {
            team_stop(team);
            return NULL;
        }
    }
    return team;
}

void team_stop(struct team *team) {
    team->stopping = true;
    for (struct member *member = team->members + 1; member < team->members + team->started;
         member++) {
        wake(team, member);
        pthread_join(member->thread, NULL);
        pthread_cond_destroy(&member->wake);
    }
    pthread_mutex_destroy(&team->lock);
    free(team);
}

void team_run(struct team *team, task_fn task, const void *context, int64_t items) {
    if (items <= 1) {
        if (items) task(context, 0, 0);
        count_progress(team);
        return;
    }
    cores_claim(&team->sharing, CLAIM_NANOSECONDS);
    const uint32_t changes = cores_changes(&team->sharing);
    const int size = cores_allowed(&team->sharing);
    team->task = task;
    team->context = context;
    team->shares = size;
    team->unfinished = items;
    for (int i = 0; i < size; i++)
        team->members[i].items =
            (items * (i + 1) + size - 1) / size << 32 | (items * i + size - 1) / size;
    invite(team, changes, size);
    work(team, 0);
    /* Wait for items, not threads: a helper that the OS never scheduled delays nothing. */
    for (int waited = 0; team->unfinished; waited += waited < SPINS) wait_a_moment(waited);
}

void team_rest(struct team *team) { cores_claim(&team->sharing, 0); }
