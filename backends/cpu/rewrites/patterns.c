#include "cpu/rewrites/patterns.h"

#include "base/numbers.h"
#include "cpu/layout.h"

const fr_node *fr_cpu_made_by(const fr_edge *edge, const char *op_type) {
    const fr_node *node = edge ? edge->producer : NULL;
    return fr_node_is(node, op_type) && node->op && node->opset >= 7 ? node : NULL;
}

bool fr_cpu_match_scalar(const fr_edge *edge, double *value, int *rank) {
    if (!fr_cpu_scalar_of(edge, value)) return false;
    *rank = (int)fr_max(*rank, edge->weight->tensor.shape.rank);
    return true;
}

void fr_cpu_finish_pattern(fr_builder *builder, fr_node *node, fr_edge *edge, int rank) {
    int64_t ones[FR_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) ones[axis] = 1;
    if (rank > 0) edge = FR_EMIT(builder, "Expand", edge, fr_emit_ints(builder, ones, (size_t)rank));
    fr_emit_result(builder, node, 0, edge);
}

fr_edge *fr_cpu_emit_sizes(fr_builder *builder, fr_edge *edge, int64_t start, int64_t end) {
    fr_with_int(builder, "start", start);
    fr_with_int(builder, "end", end);
    return FR_EMIT(builder, "Shape", edge);
}

fr_edge *fr_cpu_emit_reshape(fr_builder *builder, fr_edge *edge, fr_edge *first, fr_edge *second, fr_edge *third) {
    fr_edge *lists[3] = {first};
    int count = first != NULL;
    if (second) lists[count++] = second;
    if (third) lists[count++] = third;
    if (count > 1) fr_with_int(builder, "axis", 0);
    fr_edge *shape = count > 1 ? fr_emit_edge(builder, "Concat", lists, count) : lists[0];
    fr_with_int(builder, "allowzero", 1);
    return FR_EMIT(builder, "Reshape", edge, shape);
}

fr_edge *fr_cpu_emit_cast(fr_builder *builder, fr_edge *edge, ferrule_dtype to) {
    fr_with_int(builder, "to", to);
    return FR_EMIT(builder, "Cast", edge);
}
