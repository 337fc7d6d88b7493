// What the expansions of fused norms share.
#ifndef FR_OPS_NN_NORMALISE_H
#define FR_OPS_NN_NORMALISE_H

#include "ops/nn/emit.h"

// 1 / sqrt(mean(x * x) + epsilon) along the last axis, which stays with a size of 1.
fr_edge *fr_emit_inverse_rms(fr_builder *b, fr_edge *x, float epsilon);

#endif
