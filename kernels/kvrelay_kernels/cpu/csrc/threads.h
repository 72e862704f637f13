/* A team of threads that claim numbered items as they go. */
#pragma once
#include <stdint.h>

/* thread is 0 for the caller and below the team's size for the rest. */
typedef void (*task_fn)(const void *context, int64_t item, int thread);

struct team;
struct team *team_start(int threads);
void team_stop(struct team *);
/* A count that rises with the items that are done. Any thread may ask. */
uint64_t team_progress(const struct team *);
/* Returns once task has run for every item in [0, items). The caller works too. */
void team_run(struct team *, task_fn task, const void *context, int64_t items);
