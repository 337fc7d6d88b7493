// Joining tensors along an axis and cutting them apart, for Concat, Split and their forms on sequences.
#ifndef FR_OPS_JOIN_H
#define FR_OPS_JOIN_H

#include "graph/tensor.h"

// Lengthens `joined` along the axis by `part`, whose other sizes must match.
fr_status fr_join_shape(fr_shape *joined, const fr_shape *part, int axis);
// These copy between `part` and the same length of `whole`, from position `start` along the axis.
void fr_put_part(const fr_tensor *whole, int axis, int64_t start, const fr_tensor *part);
void fr_take_part(const fr_tensor *whole, int axis, int64_t start, const fr_tensor *part);
// The lengths of parts are not negative, and add up to `total`.
fr_status fr_check_part_lengths(const fr_tensor *lengths, int64_t total);

#endif
