// The memory planner: places buffers in one arena so that those alive at the same step never overlap.
#ifndef FR_BACKEND_PLANNER_H
#define FR_BACKEND_PLANNER_H

#include "base/status.h"

typedef struct fr_lifetime {
    int64_t bytes;
    size_t first_step, last_step; // inclusive
    int64_t offset;               // the result; a multiple of FR_ALIGNMENT
} fr_lifetime;

fr_status fr_plan_memory(fr_lifetime *buffers, size_t count, size_t step_count, int64_t *arena_bytes);

#endif
