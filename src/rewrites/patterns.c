#include "rewrites/patterns.h"

#include "base/numbers.h"

const fr_node *fr_made_by(const fr_edge *edge, fr_opcode opcode) {
    const fr_node *node = edge ? edge->producer : NULL;
    return fr_node_is(node, opcode) && node->op && node->opset >= 7 ? node : NULL;
}

bool fr_match_scalar(const fr_edge *edge, double *value, int *rank) {
    if (!fr_edge_scalar(edge, value)) return false;
    *rank = (int)fr_max(*rank, edge->weight->tensor.shape.rank);
    return true;
}

void fr_finish_pattern(fr_builder *builder, fr_node *node, fr_edge *edge, int rank) {
    int64_t ones[FR_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) ones[axis] = 1;
    if (rank > 0) edge = FR_EMIT(builder, OP_Expand, edge, fr_emit_ints(builder, ones, (size_t)rank));
    fr_emit_result(builder, node, 0, edge);
}

fr_edge *fr_pattern_sizes(fr_builder *builder, fr_edge *edge, int64_t start, int64_t end) {
    fr_with_int(builder, "start", start);
    fr_with_int(builder, "end", end);
    return FR_EMIT(builder, OP_Shape, edge);
}

fr_edge *fr_pattern_reshape(fr_builder *builder, fr_edge *edge, fr_edge *first, fr_edge *second, fr_edge *third) {
    fr_edge *lists[3] = {first};
    int count = first != NULL;
    if (second) lists[count++] = second;
    if (third) lists[count++] = third;
    if (count > 1) fr_with_int(builder, "axis", 0);
    fr_edge *shape = count > 1 ? fr_emit_edge(builder, OP_Concat, lists, count) : lists[0];
    fr_with_int(builder, "allowzero", 1);
    return FR_EMIT(builder, OP_Reshape, edge, shape);
}

fr_edge *fr_pattern_cast(fr_builder *builder, fr_edge *edge, ferrule_dtype to) {
    fr_with_int(builder, "to", to);
    return FR_EMIT(builder, OP_Cast, edge);
}
