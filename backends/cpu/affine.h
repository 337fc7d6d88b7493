// Folding the arithmetic with constants that follows a GEMM or convolution into one scale and one bias for each
// channel.
//
// That reorders the operations, so it is done only where the constants' values show that the answer stays within
// rounding of the graph's. Nodes that are not folded run as they are written.
#ifndef CPU_AFFINE_H
#define CPU_AFFINE_H

#include "cpu/epilogue.h"

// A GEMM's accumulators start from the bias. With a larger one, each term would be rounded at the bias's magnitude.
#define CPU_LARGEST_BIAS 1024.0f

// Absorbs a chain of Add, Sub, Mul, Div and BatchNormalization nodes, and the reshapes between them, into the fusion's
// scale and bias. Without `can_scale`, the chain ends before the first node that would change the scale.
fr_status fr_cpu_fold_affine(cpu_lowering *lowering, cpu_fusion *fusion, bool can_scale);
// Whether the fusion's scale can be multiplied into the weights without any of them overflowing or underflowing.
fr_status fr_cpu_weights_take_scale(cpu_lowering *lowering, const cpu_fusion *fusion, bool *safe);

#endif
