// Passes and analyses that every backend benefits from. None changes a result. pipeline/pipeline.c puts them in order.
#ifndef FR_PASSES_PASSES_H
#define FR_PASSES_PASSES_H

#include "ops/builder.h"

// A composite operator is one that Ferrule defines by its expansion into simpler ones, such as Attention. An inner
// operator counts as one: though it has rules of its own, a backend that does not name it gets its expansion.
bool fr_op_is_composite(const fr_op *op);
bool fr_node_is_composite(const fr_node *node);
bool fr_graph_has_composites(const fr_graph *graph);

// The width of fr_op.shape_inputs.
#define FR_MAX_SHAPE_INPUTS 32

// Whether the elements of this input decide the shapes of the node's outputs.
static inline bool fr_decides_shape(const fr_node *node, int input) {
    return node->op && node->inputs[input] && input < FR_MAX_SHAPE_INPUTS && node->op->shape_inputs >> input & 1;
}

// What to do with a node that has an expansion.
typedef enum fr_keeping {
    FR_EXPAND,
    FR_KEEP,           // for a backend that serves any shape
    FR_KEEP_IF_STATIC, // for one that compiles for exact shapes; see fr_derive_rules
} fr_keeping;

typedef fr_keeping (*fr_keep_fn)(const fr_node *node, void *context);

// Replaces nodes whose inputs are all constant. Small results are computed now; large ones become weights that
// are computed when read. A node whose result is much larger than its inputs stays, and so does
// DequantizeLinear, so that backends see the small form.
fr_status fr_fold_constants(fr_graph *graph);

// If `edge` is a large weight folded from one node, that node, whose inputs are constants; else NULL. It lets a
// backend pack Transpose(W) straight from W.
const fr_node *fr_folded_from(const fr_edge *edge);

// Sets edges' shapes and nodes' flops, as hints, by applying the shape rules at nominal sizes. `input_shapes`
// (which may be NULL) gives sizes to estimate the costs at instead. The nominal size of a dynamic axis is 1 for
// axis 0; else 16000 for a float input of rank 2 (audio), 224 for one of rank 4 (images), and 128 for the rest.
fr_status fr_estimate_shapes(fr_graph *graph, const fr_shape *input_shapes);

// Marks, by edge id, the values that follow from constants and the shapes of other values alone.
void fr_mark_shape_derived(const fr_graph *graph, bool *derived);

// Makes a tidy copy of a graph of static nodes in which every shape is exact. `inputs` has one tensor for each
// of the graph's inputs; those with data count as constants. Whatever follows from shapes and constants is
// folded if it is small or decides a shape, and otherwise stays to be computed by the engine. The copy keeps
// every input, used or not. This runs for each new signature, so it touches no large weight.
fr_status fr_specialise(const fr_graph *graph, const fr_tensor *inputs, fr_graph **specialised);

#endif
