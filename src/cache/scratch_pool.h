// A pool of scratch memory that a session's segments share. It holds one block for each concurrent run. Not
// thread-safe.
#ifndef FR_CACHE_SCRATCH_POOL_H
#define FR_CACHE_SCRATCH_POOL_H

#include "backend/engine.h"

#define FR_MAX_IDLE_SCRATCH 64

// A zeroed struct is empty.
typedef struct fr_scratch_pool {
    fr_scratch idle[FR_MAX_IDLE_SCRATCH]; // the last one is lent next
    size_t idle_count;
    size_t idle_bytes, lent_bytes;

    // Use is reviewed after each window of runs, so that memory comes back after a burst or a huge batch.
    size_t window_runs, window_peak;
    size_t window_fewest_idle;
    size_t shrunk_from; // the size of the last block that was freed as too large
    int patience;       // the window is doubled this many times: once for each shrink that had to be undone
} fr_scratch_pool;

// Returns an idle block, or an empty one if none is idle.
fr_scratch fr_scratch_pool_take(fr_scratch_pool *pool);
// Takes back a block that had `taken_bytes` when it was lent. A run of the model takes about `runs_per_request`
// blocks. Returns a block for the caller to free, which is usually empty.
fr_scratch fr_scratch_pool_give(fr_scratch_pool *pool, fr_scratch block, size_t taken_bytes, size_t runs_per_request);
// Takes the largest idle block out, for the caller to free. There must be one.
fr_scratch fr_scratch_pool_remove_largest(fr_scratch_pool *pool);

#endif
