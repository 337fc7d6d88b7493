#include "padding/head_weights.h"

#include "ops/parameters.h"
#include "padding/emit.h"
#include "passes/folded_weight.h"

static bool swaps_last_two_axes(const fr_node *node) {
    size_t count = 0;
    const int64_t *axes = fr_node_is(node, OP_Transpose) ? ferrule_node_ints(node, "perm", &count) : NULL;
    return count == 3 && axes[0] == 0 && axes[1] == 2;
}

// Whether the node at most repeats a whole stack of matrices.
static bool repeats_stack(const fr_node *node) {
    if (!fr_node_is(node, OP_Tile) && !fr_node_is(node, OP_Expand)) return false;
    const fr_shape *in = &node->inputs[0]->shape, *out = &node->outputs[0]->shape;
    return in->rank == 3 && out->rank == 3 && in->dims[1] == out->dims[1] && in->dims[2] == out->dims[2];
}

// In a model of fixed shapes, the repeats have been folded into a constant.
static const fr_node *maker_of(const fr_edge *edge) {
    return edge->weight ? fr_folded_from(edge) : edge->producer;
}

bool fr_match_head_weights(const fr_node *node, fr_head_weights *weights) {
    if (!fr_node_is(node, OP_MatMul)) return false;
    const fr_shape *x = &node->inputs[0]->shape;
    const fr_edge *edge = node->inputs[1];
    if (edge->shape.rank != 3 || x->rank < 3 || x->dims[x->rank - 3] != edge->shape.dims[0]) return false;
    *weights = (fr_head_weights){0};
    for (const fr_node *step; swaps_last_two_axes(step = maker_of(edge)) || repeats_stack(step); edge = step->inputs[0])
        weights->is_transposed ^= fr_node_is(step, OP_Transpose);
    weights->constant = edge;
    weights->heads = edge->shape.dims[0];
    return edge->weight && fr_shape_count(&edge->shape);
}

bool fr_head_weights_fit(const fr_node *node, const fr_head_weights *weights, const fr_token_axes *tokens) {
    const fr_shape *x = &node->inputs[0]->shape;
    const fr_token_factor *batch = &tokens->of[FR_BATCH], *sequence = &tokens->of[FR_SEQUENCE];
    return sequence->axis == x->rank - 2 && sequence->size == x->dims[x->rank - 2] &&
           fr_shape_span(x, 0, x->rank - 2) == batch->size * weights->heads &&
           (batch->size == 1 || fr_factor_stride(x, batch) * batch->size == fr_shape_count(x));
}

// The proof of bounds summarises constants only, so this makes a weight of the Transpose.
static fr_edge *transpose_constant(fr_builder *b, fr_edge *constant) {
    fr_edge *edge = fr_permute(b, constant, (int64_t[]){0, 2, 1});
    if (!edge || edge->weight) return edge;
    const fr_weight *weight = fr_folded_weight_create(&b->graph->arena, edge->producer, 0, &edge->shape);
    edge = fr_graph_add_constant(b->graph, constant->name, weight);
    return fr_builder_need(b, edge);
}

fr_edge *fr_emit_head_product(fr_builder *b, const fr_node *node, const fr_head_weights *weights, fr_edge *packed) {
    const fr_shape *x = &node->inputs[0]->shape;
    fr_edge *rows = fr_reshape_to(b, packed, &FR_SHAPE(packed->shape.dims[0], weights->heads, 1, x->dims[x->rank - 1]));
    fr_edge *matrices = fr_graph_add_constant(b->graph, weights->constant->name, weights->constant->weight);
    fr_builder_need(b, matrices);
    if (b->status) return NULL;
    if (weights->is_transposed) matrices = transpose_constant(b, matrices);
    return fr_exact_copy(b, node, (fr_edge *[]){rows, matrices});
}
