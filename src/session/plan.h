// A partition made ready to run: each part has its cache slot, and each value between parts has a register.
#ifndef FR_SESSION_PLAN_H
#define FR_SESSION_PLAN_H

#include "cache/cache.h"
#include "partition/partition.h"

#define FR_NO_REGISTER (-1)

typedef struct fr_plan fr_plan;
typedef struct fr_edition fr_edition;

typedef struct fr_step {
    const fr_part *part;
    fr_slot *slot;                  // of a segment
    fr_plan *bodies[FR_MAX_BODIES]; // of control flow
    int *inputs, *outputs;          // registers that match the part's edges, or FR_NO_REGISTER
    int *last_uses;                 // registers that no later step reads
    int last_use_count;
    _Atomic(const char *) dry_run; // how the last one went, or NULL
} fr_step;

// The registers hold the graph's inputs, then the constants, then what the steps compute.
struct fr_plan {
    const fr_partition *partition;
    const fr_graph *graph;
    fr_step *steps;
    size_t step_count;
    FR_LIST(ferrule_value *) constants; // that control flow reads, or that are outputs of the graph
    int first_computed, register_count;
    int *outputs;       // the register of each of the graph's outputs
    size_t widest_step; // the most inputs and outputs that one step has
    // For each register, whether a step can read it in device memory. NULL if no segment, bodies included, has any.
    bool *stays;
};

// Whether the step reads the elements of this input on the host, whatever device it runs on.
bool fr_step_reads_on_host(const fr_step *step, size_t input);

typedef FR_LIST(fr_step *) fr_step_list;

// A model's graph, from normalised to ready to run.
typedef struct fr_program {
    fr_arena arena;
    fr_graph *graph;
    fr_partition *partition;
    fr_plan *plan;
    fr_step_list segments; // every step that has a slot, those of bodies included, in order
    const bool *fed;       // NULL, or which of the inputs with a default follow the others among the graph's inputs
    _Atomic(fr_cache_port *) cache_ports; // made on first use; see session/cache_ports.h
    _Atomic(struct fr_program *) next;
} fr_program;

// Takes ownership of `graph`, even on failure. For `first` and `prefix`, see fr_partition_create. The cache may refer
// to the program even after a failure, so the caller frees any program that is not NULL, and does so after the cache.
fr_status fr_program_create(fr_graph *graph, fr_device_set *devices, const ferrule_device *first, fr_cache *cache,
                            const char *prefix, fr_program **program);
void fr_program_free(fr_program *program);

#endif
