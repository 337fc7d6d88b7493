// A partition made ready to run: each part has its cache slot, and each value between parts has a register.
#ifndef FR_RUNTIME_PLAN_H
#define FR_RUNTIME_PLAN_H

#include "cache/cache.h"
#include "partition/partition.h"

#define FR_NO_REGISTER (-1)

typedef struct fr_plan fr_plan;

typedef struct fr_step {
    const fr_part *part;
    fr_slot *slot;                  // of a segment
    fr_plan *bodies[FR_MAX_BODIES]; // of control flow
    int *inputs, *outputs;          // registers that match the part's edges, or FR_NO_REGISTER
    int *last_uses;                 // registers that no later step reads
    int last_use_count;
} fr_step;

// A constant that a control-flow node reads, or that is an output of the graph.
typedef struct fr_plan_constant {
    int index; // its register
    ferrule_value *value;
} fr_plan_constant;

// The graph's inputs are in the first registers.
struct fr_plan {
    const fr_graph *graph;
    fr_step *steps;
    size_t step_count;
    int register_count;
    int *outputs; // the register of each of the graph's outputs
    FR_LIST(fr_plan_constant) constants;
    size_t widest_step; // the most inputs and outputs that one step has
};

typedef FR_LIST(const fr_step *) fr_step_list;

// A model's graph, from normalised to ready to run.
typedef struct fr_program {
    fr_arena arena;
    fr_graph *graph;
    fr_partition *partition;
    fr_plan *plan;
    fr_step_list segments; // every step that has a slot, those of bodies included, in order
} fr_program;

// Takes `graph` over, whether or not it succeeds. The program is made, for the caller to free after the cache,
// even when this fails, unless there is no memory for it.
fr_status fr_program_create(fr_graph *graph, fr_device_set *devices, fr_cache *cache, const char *prefix,
                            fr_program **program);
void fr_program_free(fr_program *program);

#endif
