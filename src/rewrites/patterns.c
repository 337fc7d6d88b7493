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
