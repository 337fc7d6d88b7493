// What a step of a plan sees while it runs.
#ifndef CPU_STEP_H
#define CPU_STEP_H

#include "backend/engine.h"
#include "cpu/target.h"

// A place in memory that is known only when the plan runs. A zeroed ref is a null pointer.
typedef struct cpu_ref {
    int buffer;
    int64_t offset; // in bytes
} cpu_ref;

typedef struct cpu_skipping cpu_skipping;

typedef struct cpu_context {
    char *const *buffers;
    fr_pool *pool;
    int threads;
    const cpu_target *target;
    ferrule_run *run;       // see operand.h
    cpu_skipping *skipping; // NULL unless the plan has packed tensors; see live_rows.h
} cpu_context;

// `params` is shared by every run of the plan, so it is never written.
typedef fr_status (*cpu_step_fn)(const void *params, const cpu_context *context);
// Divides a step's work again, in a run's own copy of its parameters. See live_rows.h.
typedef void (*cpu_divide_fn)(void *params, const cpu_target *target);

static inline void *cpu_at(const cpu_context *context, cpu_ref ref) {
    return ref.buffer ? context->buffers[ref.buffer] + ref.offset : NULL;
}

// Handles items `begin` to `end - 1`. `thread` is below context->threads.
typedef void (*cpu_range_fn)(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread);

// Runs `range` over items 0 to count - 1, and wakes other threads only if there is enough work. `item_cost` is roughly
// the number of floats that one item reads and writes. This many multiply-adds cost as much as one such float:
#define CPU_MULTIPLIES_PER_COST 16
// A run of contiguous floats costs at least this much, however short it is.
#define CPU_MIN_RUN_COST 4
void fr_cpu_parallel(const cpu_context *context, int64_t count, int64_t item_cost, cpu_range_fn range,
                     const void *params);

#endif
