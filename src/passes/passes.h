// Graph rewrites that every backend benefits from. None changes a result.
#ifndef FR_PASSES_PASSES_H
#define FR_PASSES_PASSES_H

#include "ops/builder.h"

// Says that a node is to stay whole although Ferrule could expand it, because a backend takes it as it is.
typedef bool (*fr_keep_fn)(const fr_node *node, void *context);

// Readies a loaded graph and its bodies for partitioning: finds each node's descriptor, infers types, expands
// composite operators, removes identities, folds constants and constant branches, merges equal nodes, and
// estimates shapes and costs. Unknown operators stay, with their declared types. `keep` may be NULL.
fr_status fr_normalise(fr_graph *graph, fr_keep_fn keep, void *context);

// Expands every node that has an expansion, until none is left but those kept, and simplifies the result.
fr_status fr_expand(fr_graph *graph, fr_keep_fn keep, void *context);

// Replaces nodes whose inputs are all constant. Small results are computed now; large ones become weights that
// are computed when read. A node whose result is much larger than its inputs stays, and so does
// DequantizeLinear, so that backends see the small form.
fr_status fr_fold_constants(fr_graph *graph);

// If `edge` is a large weight folded from one node, that node, whose inputs are constants; else NULL. It lets a
// backend pack Transpose(W) straight from W.
const fr_node *fr_folded_from(const fr_edge *edge);

// Sets edges' shapes and nodes' flops, as hints, by trying the shape rules at nominal sizes. `input_shapes`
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
