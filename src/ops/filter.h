// Picking slices out of a tensor, for operators whose output's shape depends on data.
#ifndef FR_OPS_FILTER_H
#define FR_OPS_FILTER_H

#include "ops/op.h"

// Resolves the attribute "axis". If there is none, it flattens the shape and gives axis 0.
fr_status fr_axis_or_flatten(const fr_node *node, fr_shape *shape, int *axis);
// A new value made of the slices at these positions along the axis, all of which exist.
fr_status fr_take_slices(const fr_tensor *input, int axis, const int64_t *positions, int64_t count,
                         ferrule_value **result);

#endif
