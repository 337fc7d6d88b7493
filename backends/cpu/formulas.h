// Element-wise operators as operations of a chain.
#ifndef CPU_FORMULAS_H
#define CPU_FORMULAS_H

#include "cpu/chain.h"

// A chain, with the edges that it has read or computed so far.
typedef struct cpu_formulas {
    cpu_lowering *lowering;
    cpu_chain chain;
    int edge_count;
    const fr_edge *edges[CPU_CHAIN_VALUES];
    int values[CPU_CHAIN_VALUES];
    fr_view main; // the input whose layout the results should keep
    int64_t main_weight;
    fr_status status; // the first failure; after it, the chain is of no use
} cpu_formulas;

// Whether a chain can compute the node, which is in a specialised graph.
bool fr_cpu_has_formula(const fr_node *node);

// How a formula gets an input: as a number that it holds; as the edge's value, which others may read or compute too;
// or through a view of its own, of an edge that must be ready.
typedef enum cpu_reading { CPU_READS_NO_VIEW, CPU_READS_SHARED_VIEW, CPU_READS_OWN_VIEW } cpu_reading;

cpu_reading fr_cpu_formula_reading(const fr_node *node, int index);
// The most values that the node adds to a chain, its output included.
int fr_cpu_formula_size(const fr_node *node);

void fr_cpu_formulas_start(cpu_formulas *formulas, cpu_lowering *lowering, const fr_shape *shape);
// Appends the node, whose inputs are ready or have been appended, and returns its value.
int fr_cpu_formulas_add(cpu_formulas *formulas, const fr_node *node);

// (x - mean) * factor + offset, all float32.
typedef struct cpu_standardising {
    fr_view x, mean, factor, offset;
} cpu_standardising;

// Appends that as the value of `result`.
int fr_cpu_formulas_standardise(cpu_formulas *formulas, const fr_edge *result, const cpu_standardising *terms);

#endif
