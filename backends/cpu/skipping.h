// What a run of a plan with token sets keeps, and what the runner does for its steps. Steps use live_rows.h instead.
#ifndef CPU_SKIPPING_H
#define CPU_SKIPPING_H

#include "cpu/live_rows.h"
#include "cpu/plan.h"

struct cpu_skipping {
    const cpu_plan *plan;
    char **addresses;
    char *arena;
    bool is_allowed, has_skipped;
    cpu_live_tokens *sets;
    fr_measured *measured;
    void *params, *proof_scratch;
    size_t next_use; // in the plan's `packed_uses`
    double share;    // of the present step's arithmetic
};

// The memory that a run needs for fr_cpu_skipping_start, which must be aligned.
size_t fr_cpu_skipping_bytes(const cpu_plan *plan);
void fr_cpu_skipping_start(cpu_skipping *skipping, const cpu_plan *plan, char **addresses, char *arena, char *memory);
// Call it before each step. It fills the dead rows that the step will read, and returns the step's parameters.
const void *fr_cpu_skipping_enter(cpu_skipping *skipping, size_t index);
// Call it after the last step, or one that failed. If it returns true, what was skipped may have mattered, and the
// steps must run again. They then skip nothing.
bool fr_cpu_skipping_failed(cpu_skipping *skipping);

#endif
