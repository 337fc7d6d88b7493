// Emitting nodes into a graph, for expansions and rewrites.
//
// The first failure is kept in `status`, and after it every call does nothing and returns NULL, so a sequence
// of calls needs one check at its end.
#ifndef FR_OPS_BUILDER_H
#define FR_OPS_BUILDER_H

#include "ops/op.h"

struct fr_builder {
    fr_graph *graph;
    const char *name; // new nodes and edges are named after it
    fr_status status;
    fr_attribute pending[24]; // for the next node
    int pending_count;
    fr_layer_choice choice; // of new nodes. In a rewrite it starts as that of the visited node
};

// Keeps the status, if it is the first failure. Returns whether there has been none.
bool fr_builder_try(fr_builder *builder, fr_status status);
// Passes the result of an allocation through, noting a failure.
void *fr_builder_need(fr_builder *builder, void *allocated);

// Attributes for the next node that is emitted. Values are copied, names are not.
void fr_with_int(fr_builder *builder, const char *name, int64_t value);
void fr_with_float(fr_builder *builder, const char *name, float value);
void fr_with_ints(fr_builder *builder, const char *name, const int64_t *values, size_t count);
void fr_with_floats(fr_builder *builder, const char *name, const float *values, size_t count);
void fr_with_string(fr_builder *builder, const char *name, const char *value);
void fr_with_attribute(fr_builder *builder, const fr_attribute *attribute);

// Appends a node at FR_BASE_OPSET or later (1 in other domains), and infers its outputs' types. Inputs
// may be NULL where optional.
fr_node *fr_emit_node(fr_builder *builder, fr_opcode op, fr_edge *const *inputs, int input_count, int output_count);
// The same with one output, which it returns.
fr_edge *fr_emit_edge(fr_builder *builder, fr_opcode op, fr_edge *const *inputs, int input_count);
#define FR_EMIT(builder, op, ...) \
    fr_emit_edge(builder, op, (fr_edge *[]){__VA_ARGS__}, (int)FR_COUNT_OF(((fr_edge *[]){__VA_ARGS__})))

// Appends a copy of a node that has one output, with other inputs of the same types. The result's shape is unknown.
fr_edge *fr_emit_copy(fr_builder *builder, const fr_node *node, fr_edge *const *inputs);

fr_edge *fr_emit_constant(fr_builder *builder, const fr_tensor *tensor);
fr_edge *fr_emit_scalar(fr_builder *builder, ferrule_dtype dtype, double value);
fr_edge *fr_emit_ints(fr_builder *builder, const int64_t *values, size_t count);
#define FR_INTS(builder, ...) fr_emit_ints(builder, (int64_t[]){__VA_ARGS__}, FR_COUNT_OF(((int64_t[]){__VA_ARGS__})))

// Replaces an output of `node` with `edge`, unless that output is left out or the builder has failed.
void fr_emit_result(fr_builder *builder, fr_node *node, int output, fr_edge *edge);

// Visits the nodes in order, each with its inputs' replacements applied, then tidies the graph. What `visit`
// emits goes before the node, and is not visited. Uses are as they were when the rewrite began, except that a
// replacement takes over the `use_count` and `is_output` of what it replaces (and its `uses` are not valid).
// `visit` may leave the builder's status for this function to return.
typedef fr_status (*fr_visit_fn)(fr_builder *builder, fr_node *node, void *context);
fr_status fr_graph_rewrite(fr_graph *graph, fr_visit_fn visit, void *context);

#endif
