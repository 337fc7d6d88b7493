#include "rewrites/patterns.h"

#include "base/numbers.h"
#include "ops/parameters.h"

bool fr_is_plain(const fr_node *node, fr_opcode opcode) {
    return fr_node_is(node, opcode) && node->op && !fr_broadcasts_by_axis(node);
}

const fr_node *fr_made_by(const fr_edge *edge, fr_opcode opcode) {
    return edge && fr_is_plain(edge->producer, opcode) ? edge->producer : NULL;
}

bool fr_match_scalar(const fr_edge *edge, double *value, int *rank) {
    if (!fr_edge_scalar(edge, value)) return false;
    *rank = (int)fr_max(*rank, edge->weight->tensor.shape.rank);
    return true;
}

void fr_emit_result_of_rank(fr_builder *builder, fr_node *node, fr_edge *edge, int rank) {
    int64_t ones[FR_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) ones[axis] = 1;
    if (rank > 0) edge = FR_EMIT(builder, OP_Expand, edge, fr_emit_ints(builder, ones, (size_t)rank));
    fr_emit_result(builder, node, 0, edge);
}

fr_edge *fr_emit_computed(fr_builder *builder, const char *name, fr_weight weight) {
    fr_arena *arena = &builder->graph->arena;
    fr_weight *kept =
        builder->status ? NULL : fr_builder_need(builder, fr_arena_copy(arena, &weight, 1, sizeof weight));
    if (kept && fr_shape_count(&weight.tensor.shape) <= FR_SMALL_ELEMENTS)
        fr_builder_try(builder, fr_weight_make_resident(arena, kept));
    return builder->status ? NULL : fr_builder_need(builder, fr_graph_add_constant(builder->graph, name, kept));
}
