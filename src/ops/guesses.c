#include "ops/guesses.h"

#include "ops/rules.h"

// Returns -1 if a tensor of this rank has no such axis.
static int axis_within(int64_t axis, int rank) {
    return axis < -rank || axis >= rank ? -1 : (int)(axis < 0 ? axis + rank : axis);
}

fr_shape fr_guess_selection(const fr_node *node) {
    int64_t given = ferrule_node_int(node, "axis", INT64_MAX);
    if (given == INT64_MAX) return fr_any_sizes(1);
    fr_shape shape = node->inputs[0]->shape;
    int axis = axis_within(given, shape.rank);
    if (axis < 0) return fr_any_sizes(FR_UNKNOWN);
    shape.dims[axis] = FR_UNKNOWN;
    return shape;
}

fr_shape fr_guess_new_axis(const fr_node *node) {
    const fr_shape *input = &node->inputs[0]->shape;
    int axis = axis_within(ferrule_node_int(node, "axis", -1), input->rank + 1);
    if (axis < 0 || input->rank == FR_MAX_RANK) return fr_any_sizes(FR_UNKNOWN);
    fr_shape shape = fr_any_sizes(input->rank + 1);
    for (int i = 0; i < input->rank; i++) shape.dims[i + (i >= axis)] = input->dims[i];
    return shape;
}
