// Element-wise operators. elementwise.c fuses nodes into groups, and elementwise_ops.c turns each node of a group into
// instructions of one program (see program.h).
#ifndef CPU_CONVERTERS_ELEMENTWISE_H
#define CPU_CONVERTERS_ELEMENTWISE_H

#include "cpu/program.h"

// (x - mean) * factor + offset, all float32: the last pass of a normalisation.
typedef struct cpu_standardising {
    fr_view x, mean, factor, offset;
} cpu_standardising;

// ---- Groups ----

fr_status fr_cpu_convert_elementwise(void *builder, const fr_node *node);
// Makes the node's first output from `terms`, in a step that the element-wise nodes after it can join. The node is the
// one being converted, or one that it has absorbed.
fr_status fr_cpu_standardise(cpu_lowering *lowering, const fr_node *node, const cpu_standardising *terms);

// ---- Emitting instructions ----

// A program under construction, with the value of each edge that it has read or computed so far.
typedef struct cpu_emitter {
    cpu_lowering *lowering;
    cpu_program program;
    int edge_count;
    const fr_edge *edges[CPU_PROGRAM_VALUES];
    int values[CPU_PROGRAM_VALUES];
    fr_view main; // the largest input that is not constant, whose layout the results keep
    int64_t main_elements;
    fr_status status; // the first failure; after it, the program is of no use
} cpu_emitter;

// Whether a program can compute this case of a node that an element-wise converter has matched.
bool fr_cpu_can_emit(const fr_node *node);
typedef enum cpu_reading {
    CPU_READS_NO_VIEW,     // the input is absent, or becomes a constant of the program
    CPU_READS_SHARED_VIEW, // it is the edge's value, which other nodes of the group may read or compute too
    CPU_READS_OWN_VIEW,    // it takes a view of its own, so the edge must be in memory already
} cpu_reading;
cpu_reading fr_cpu_input_reading(const fr_node *node, int index);
// The most values that the node adds to a program, its output included.
int fr_cpu_emitted_values(const fr_node *node);

void fr_cpu_emitter_start(cpu_emitter *e, cpu_lowering *lowering, const fr_shape *shape);
// Appends the node, whose inputs are ready or have been appended, and returns its value.
int fr_cpu_emit_node(cpu_emitter *e, const fr_node *node);
// Appends `terms` as the value of `result`.
int fr_cpu_emit_standardising(cpu_emitter *e, const fr_edge *result, const cpu_standardising *terms);
// The value of one of the node's inputs.
int fr_cpu_emit_input(cpu_emitter *e, const fr_node *node, int index);

// ---- Operators with a term for each channel, in elementwise_channels.c ----

bool fr_cpu_is_inference_batch_norm(const fr_node *node);
bool fr_cpu_is_simple_quantiser(const fr_node *node);
// These have the form of an emitter in elementwise_table.h, and ignore `operation`.
int fr_cpu_emit_batch_norm(cpu_emitter *e, const fr_node *node, cpu_operation operation);
int fr_cpu_emit_quantiser(cpu_emitter *e, const fr_node *node, cpu_operation operation);
// A quantiser with a scale for each block needs an axis more than its result has, so it joins no group.
bool fr_cpu_is_blocked_quantiser(const fr_node *node);
fr_status fr_cpu_lower_blocked_quantiser(cpu_lowering *lowering, const fr_node *node);

#endif
