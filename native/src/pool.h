// Threads that share out a task's items. No thread waits for another to arrive, so spare threads do little harm.

#ifndef LLMC_POOL_H
#define LLMC_POOL_H

#include "names.h"

#include <stddef.h>

typedef struct pool pool;
typedef void pool_task(const void *context, size_t item, size_t thread);

// `threads` includes the caller's. Returns NULL if they cannot be started.
pool *pool_start(size_t threads);
void pool_stop(pool *pool);

// Names the weights that a later task will share out evenly, or NULL. Threads fetch them once they have no work.
void pool_expect(pool *pool, const void *weights, size_t bytes);

// Runs the items from `first` up to `end`, which is below 2^32, and returns when all are done.
void pool_run(pool *pool, pool_task *task, const void *context, size_t first, size_t end);

#endif
