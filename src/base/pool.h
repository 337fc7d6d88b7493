// The compute threads, which all sessions of a runtime share.
#ifndef FR_BASE_POOL_H
#define FR_BASE_POOL_H

#include "base/status.h"

#define FR_MAX_THREADS 256

typedef struct fr_pool fr_pool;

// `thread` is less than the `threads` given to fr_pool_for. No two tasks run at once with the same value, so it can
// index scratch memory.
typedef void (*fr_task_fn)(const void *context, int64_t task, int thread);

// Returns how many processors the affinity mask and the cgroup quota allow, which is at least 1.
int fr_available_cpus(void);

// Workers start when first needed, and again in the child of a fork.
fr_status fr_pool_create(fr_pool **pool);
void fr_pool_free(fr_pool *pool);

// Runs tasks 0 to count - 1 on the caller and up to threads - 1 workers, under the caller's floating-point
// mode, and returns when all are done. It never waits for a worker that has not begun, so it cannot fail:
// with busy or missing workers the caller does more. Any thread may call it, but a task may not. After
// ferrule_host_lend_threads, the host's threads take the workers' place.
void fr_pool_for(fr_pool *pool, int threads, int64_t count, fr_task_fn task, const void *context);

// Memory that the caller's next loop will read, each thread starting on an equal part. It need not stay valid.
typedef struct fr_upcoming {
    const void *bytes;
    int64_t size;
} fr_upcoming;

// As fr_pool_for. Then, for as long as a thread has to wait, it prefetches the start of its part of `upcoming`. That
// keeps the memory busy between loops that are bound by it.
void fr_pool_for_then(fr_pool *pool, int threads, int64_t count, fr_task_fn task, const void *context,
                      fr_upcoming upcoming);

#endif
