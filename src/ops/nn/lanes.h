// How Softmax, its kin and LpNormalization see their input.
#ifndef FR_OPS_NN_LANES_H
#define FR_OPS_NN_LANES_H

#include "ops/op.h"

// The input is [outer, length, inner], and the operator works along the middle axis. Before opset 13, Softmax,
// LogSoftmax and Hardmax take all axes from `axis` on as one.
typedef struct fr_lanes {
    int64_t outer, length, inner;
} fr_lanes;

fr_status fr_lanes_of(const fr_node *node, const fr_shape *input, fr_lanes *lanes);

#endif
