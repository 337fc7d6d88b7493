#include "cache/scratch_pool.h"

#include <string.h>

#define WINDOW_REQUESTS 4
#define MAX_PATIENCE 8
// A block is freed as too large if it is this many times the largest request of a whole window, and big enough to
// matter.
#define TOO_LARGE_FACTOR 4
#define TOO_LARGE_BYTES ((size_t)4 << 20)

static fr_scratch remove_idle(fr_scratch_pool *pool, size_t index) {
    fr_scratch block = pool->idle[index];
    pool->idle_count--;
    memmove(&pool->idle[index], &pool->idle[index + 1], (pool->idle_count - index) * sizeof block);
    pool->idle_bytes -= block.bytes;
    if (pool->idle_count < pool->window_fewest_idle) pool->window_fewest_idle = pool->idle_count;
    return block;
}

static size_t largest_idle(const fr_scratch_pool *pool) {
    size_t largest = 0;
    for (size_t i = 1; i < pool->idle_count; i++) {
        if (pool->idle[i].bytes > pool->idle[largest].bytes) largest = i;
    }
    return largest;
}

fr_scratch fr_scratch_pool_take(fr_scratch_pool *pool) {
    if (pool->idle_count == 0) return (fr_scratch){0};
    fr_scratch block = remove_idle(pool, pool->idle_count - 1);
    block.asked = 0;
    pool->lent_bytes += block.bytes;
    return block;
}

static fr_scratch end_window(fr_scratch_pool *pool) {
    fr_scratch surplus = {0};
    size_t largest = largest_idle(pool);
    size_t bytes = pool->idle_count ? pool->idle[largest].bytes : 0;
    if (bytes > TOO_LARGE_BYTES && bytes / TOO_LARGE_FACTOR > pool->window_peak) {
        pool->shrunk_from = bytes;
        surplus = remove_idle(pool, largest);
    } else if (pool->window_fewest_idle > 0) {
        surplus = remove_idle(pool, 0); // nothing has needed it
    }
    pool->window_runs = pool->window_peak = 0;
    pool->window_fewest_idle = pool->idle_count;
    return surplus;
}

fr_scratch fr_scratch_pool_give(fr_scratch_pool *pool, fr_scratch block, size_t taken_bytes, size_t runs_per_request) {
    pool->lent_bytes -= taken_bytes;
    if (block.asked > pool->window_peak) pool->window_peak = block.asked;
    if (pool->shrunk_from && block.asked > pool->shrunk_from / 2) {
        pool->shrunk_from = 0;
        pool->patience += pool->patience < MAX_PATIENCE;
    }
    if (block.data) {
        if (pool->idle_count == FR_MAX_IDLE_SCRATCH) return block;
        pool->idle[pool->idle_count++] = block;
        pool->idle_bytes += block.bytes;
    }
    if (++pool->window_runs < (WINDOW_REQUESTS * runs_per_request) << pool->patience) return (fr_scratch){0};
    return end_window(pool);
}

fr_scratch fr_scratch_pool_remove_largest(fr_scratch_pool *pool) {
    return remove_idle(pool, largest_idle(pool));
}
