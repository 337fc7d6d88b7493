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
    // If not 0, it is packed: it has equal rows for the tokens of this set, and only the live ones mean anything.
    int token_set;
    // No step touches its dead rows. It then lies in its set's part of the arena, at `place` times the live rows.
    bool is_compact;
} cpu_buffer;

static inline bool cpu_is_compact_in(const cpu_buffer *buffer, int token_set) {
    return buffer->is_compact && buffer->token_set == token_set;
}

#define CPU_MAX_ROW_COUNTS 2

typedef struct cpu_step {
    cpu_step_fn run;
    const void *params;
    bool flush_subnormals;
    const fr_node *node; // NULL for a copy of an input or constant to an output
    const char *kind;
    double flops, bytes;
    size_t params_size;
    fr_precision precision; // see cpu_step_info

    int token_set; // if not 0, it leaves out the dead rows of this set; see live_rows.h
    int count_count;
    uint32_t counts[CPU_MAX_ROW_COUNTS]; // where the parameters hold an int64_t that is proportional to the rows
    cpu_divide_fn divide;
} cpu_step;

typedef struct cpu_token_set {
    int64_t tokens; // live or dead
    int64_t place;  // of its compact buffers in the arena
} cpu_token_set;

typedef struct cpu_packed_use {
    size_t step;
    int buffer;
} cpu_packed_use;

typedef struct cpu_plan {
    fr_arena arena;
    const ferrule_device *device;
    const cpu_target *target;
    const fr_graph *graph;
    FR_LIST(cpu_step) steps;
    FR_LIST(cpu_buffer) buffers; // the first stands for no buffer
    int64_t arena_bytes;

    FR_LIST(cpu_token_set) token_sets; // by number, so the first stands for none; empty if nothing is packed
    // Each use of a packed buffer, in the order of the steps. A finished plan keeps those that read dead rows.
    FR_LIST(cpu_packed_use) packed_uses;
    int64_t scaled_params_size; // the largest among the steps that have `counts`
    struct cpu_skip_record *skip_record;
} cpu_plan;

// The graph is specialised, and outlives the plan.
fr_status fr_cpu_plan_create(const ferrule_device *device, const fr_graph *graph, bool quick, cpu_plan **result);
fr_status fr_cpu_plan_run(const cpu_plan *plan, ferrule_run *run);
void fr_cpu_plan_free(cpu_plan *plan);

#endif
