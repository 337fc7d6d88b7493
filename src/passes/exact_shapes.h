// Changing a specialised graph, in which every edge has its exact shape and every node its cost.
#ifndef FR_PASSES_EXACT_SHAPES_H
#define FR_PASSES_EXACT_SHAPES_H

#include "ops/builder.h"

// Whether the node has a shape rule, and the inputs that decide its shapes are constants in memory.
bool fr_shapes_are_at_hand(const fr_node *node);
// A call of the node on its edges' shapes, with the elements of the constants that are in memory. Its tensors are in
// `arena`, and the caller may change them.
fr_status fr_call_of(const fr_node *node, fr_arena *arena, fr_call *call);
// Sets the outputs' shapes and the node's cost from its inputs, once those have changed.
fr_status fr_update_shapes(fr_node *node);

// The functions below follow the builder's rule for failures, and emit nothing where nothing would change.

// Completes an edge that has just been emitted: gives it its shape, or returns a constant in its place if it is small
// and follows from constants.
fr_edge *fr_exact(fr_builder *builder, fr_edge *emitted);
// A copy of a node that has one output, on other inputs.
fr_edge *fr_exact_copy(fr_builder *builder, const fr_node *node, fr_edge *const *inputs);
// `x` must have elements.
fr_edge *fr_exact_reshape(fr_builder *builder, fr_edge *x, const fr_shape *shape);
// `x` must have elements, and broadcast to `shape`.
fr_edge *fr_exact_expand(fr_builder *builder, fr_edge *x, const fr_shape *shape);
// Keeps positions `start`, `start + step` and so on, which are `count` in all and at least one.
fr_edge *fr_exact_slice(fr_builder *builder, fr_edge *x, int axis, int64_t start, int64_t step, int64_t count);

#endif
