// A plan: the steps that compute one signature of a segment, and where their buffers lie.
#ifndef CPU_PLAN_H
#define CPU_PLAN_H

#include "cpu/step.h"

typedef enum cpu_buffer_kind { CPU_IN_ARENA, CPU_CONSTANT, CPU_INPUT, CPU_OUTPUT } cpu_buffer_kind;

typedef struct cpu_buffer {
    cpu_buffer_kind kind;
    int64_t place; // the offset in the arena, or the number of the input or output
    const void *constant;
    int64_t bytes;
    size_t steps_before, steps_through; // it is live in steps `steps_before` to `steps_through - 1`
} cpu_buffer;

typedef struct cpu_step {
    cpu_step_fn run;
    const void *params;
    bool flush_subnormals;
    const fr_node *node; // NULL for a copy of an input or constant to an output
    const char *kind;
    double flops, bytes;
} cpu_step;

typedef struct cpu_plan {
    fr_arena arena;
    const ferrule_device *device;
    const cpu_target *target;
    const fr_graph *graph;
    FR_LIST(cpu_step) steps;
    FR_LIST(cpu_buffer) buffers; // the first stands for no buffer
    int64_t arena_bytes;
} cpu_plan;

// The graph is specialised, and outlives the plan.
fr_status fr_cpu_plan_create(const ferrule_device *device, const fr_graph *graph, bool quick, cpu_plan **result);
fr_status fr_cpu_plan_run(const cpu_plan *plan, ferrule_run *run);
void fr_cpu_plan_free(cpu_plan *plan);

#endif
