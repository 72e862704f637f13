/* A work-stealing thread pool. It uses more threads while other workers' cores are idle. */
#pragma once
#include <stdint.h>

#include "api.h"

/* thread is 0 for the caller and below most_threads for the rest. */
typedef void (*task_fn)(const void *context, int64_t item, int thread);

struct thread_pool;
struct thread_pool *pool_start(const struct sharing *);
void pool_stop(struct thread_pool *);
/* A count that rises with the items that are done. Any thread may ask. */
uint64_t pool_progress(const struct thread_pool *);
/* How many threads the latest loop could use. Any thread may ask. */
int pool_size(const struct thread_pool *);
/* Returns once task has run for every item in [0, items). The caller works too.
 * A thread's items are mostly consecutive, so it pays for one to prefetch for the next. */
void parallel_for(struct thread_pool *, task_fn task, const void *context, int64_t items);
/* Lets other workers borrow the cores, until the next loop. */
void pool_release_cores(struct thread_pool *);
