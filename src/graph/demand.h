// What a graph needs if only some of its outputs are wanted. A `wanted` array has a flag for each output.
#ifndef FR_GRAPH_DEMAND_H
#define FR_GRAPH_DEMAND_H

#include "graph/graph.h"
#include "graph/value.h"

// Drops the other outputs, and the nodes that only they need. Every input stays, read or not.
fr_status fr_graph_keep_outputs(fr_graph *graph, const bool *wanted);

// For each input, the set of outputs that depend on it.
typedef struct fr_dependents {
    size_t input_count, output_count;
    size_t words; // in each set
    uint64_t sets[];
} fr_dependents;

// Empty sets for a graph with these inputs and outputs, as one block that fr_free frees. NULL if there is no memory.
fr_dependents *fr_dependents_create(const fr_graph *graph);
// Adds what holds in a tidy graph with the same inputs and outputs.
fr_status fr_dependents_add(fr_dependents *dependents, const fr_graph *graph);
// Sets the flag of each input to whether a wanted output depends on it.
void fr_dependents_find_inputs(const fr_dependents *dependents, const bool *wanted, bool *inputs);

// Takes the place of an input that was not computed, because no wanted output depends on it.
extern ferrule_value fr_absent_input;

// Whether this is the tensor of fr_absent_input, or a copy of it. A container has no type either, but has rank 0.
static inline bool fr_tensor_is_absent(const fr_tensor *tensor) {
    return tensor->dtype == FERRULE_UNDEFINED && tensor->shape.rank == 1;
}

#endif
