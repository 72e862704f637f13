/* How the workers on one host share its cores, through a board in shared memory.
 * A worker that is computing marks its seat, and those that are computing divide what is left. */
#pragma once
#include <stdint.h>

#include "api.h"

/* The other workers keep off this one's cores for that long from now. */
void cores_claim(const struct sharing *, int64_t nanoseconds);
/* How many threads this worker may run now: its own, and its part of the idle cores. */
int cores_allowed(const struct sharing *);
/* Rises whenever a worker starts or stops computing, which may outdate what was allowed. */
uint32_t cores_changes(const struct sharing *);
