/* A team of threads that claim numbered items as they go. Its size follows the idle cores. */
#pragma once
#include <stdint.h>

#include "api.h"

/* thread is 0 for the caller and below most_threads for the rest. */
typedef void (*task_fn)(const void *context, int64_t item, int thread);

struct team;
struct team *team_start(const struct sharing *);
void team_stop(struct team *);
/* A count that rises with the items that are done. Any thread may ask. */
uint64_t team_progress(const struct team *);
/* How many threads the last run is, or was, open to. Any thread may ask. */
int team_size(const struct team *);
/* Returns once task has run for every item in [0, items). The caller works too.
 * A thread's items are mostly consecutive, so it pays for one to prefetch for the next. */
void team_run(struct team *, task_fn task, const void *context, int64_t items);
/* Lends the cores to other workers, until the next run. */
void team_rest(struct team *);
