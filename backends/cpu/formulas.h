// Element-wise operators as operations of a chain.
#ifndef CPU_FORMULAS_H
#define CPU_FORMULAS_H

#include "cpu/program.h"

// A chain, with the edges that it has read or computed so far.
typedef struct cpu_emitter {
    cpu_lowering *lowering;
    cpu_program program;
    int edge_count;
    const fr_edge *edges[CPU_PROGRAM_VALUES];
    int values[CPU_PROGRAM_VALUES];
    fr_view main; // the input whose layout the results should keep
    int64_t main_weight;
    fr_status status; // the first failure; after it, the chain is of no use
} cpu_emitter;

// Whether a chain can compute the node, which is in a specialised graph.
bool fr_cpu_can_emit(const fr_node *node);

// How a formula gets an input: as a number that it holds; as the edge's value, which others may read or compute too;
// or through a view of its own, of an edge that must be ready.
typedef enum cpu_reading { CPU_READS_NO_VIEW, CPU_READS_SHARED_VIEW, CPU_READS_OWN_VIEW } cpu_reading;

cpu_reading fr_cpu_input_reading(const fr_node *node, int index);
// The most values that the node adds to a chain, its output included.
int fr_cpu_emitted_values(const fr_node *node);

void fr_cpu_emitter_start(cpu_emitter *emitter, cpu_lowering *lowering, const fr_shape *shape);
// Appends the node, whose inputs are ready or have been appended, and returns its value.
int fr_cpu_emit_node(cpu_emitter *emitter, const fr_node *node);

// (x - mean) * factor + offset, all float32.
typedef struct cpu_standardising {
    fr_view x, mean, factor, offset;
} cpu_standardising;

// Appends that as the value of `result`.
int fr_cpu_emit_standardising(cpu_emitter *emitter, const fr_edge *result, const cpu_standardising *terms);

#endif
