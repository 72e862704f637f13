/* How the workers on one host share its cores, through a table in shared memory.
 * A worker marks its slot while it computes, and the busy workers divide the idle cores equally. */
#pragma once
#include <stdint.h>

#include "api.h"

/* Keeps other workers off this one's cores for that long from now. */
void cores_claim(const struct sharing *, int64_t nanoseconds);
/* How many threads this worker may run now: its own, and its part of the idle cores. */
int cores_allowed(const struct sharing *);
/* Rises whenever a worker starts or stops computing. cores_allowed may then have changed. */
uint32_t cores_changes(const struct sharing *);
