// Folding the arithmetic with constants that follows a product into one scale and one bias for each channel.
//
// That changes the order of the operations, so it is done only where the values of the constants show that the answer
// stays the graph's, within rounding. What is refused runs as it is written.
#ifndef CPU_AFFINE_H
#define CPU_AFFINE_H

#include "cpu/epilogue.h"

// Sums start from the bias, so a larger one would round each of their terms to its own last place.
#define CPU_LARGEST_BIAS 1024.0f

// Absorbs a run of Add, Sub, Mul, Div and BatchNormalization nodes, and the reshapes between them, into the
// epilogue's scale and bias. Without `can_scale`, the run ends before the first that would change the scale.
fr_status fr_cpu_fold_affine(cpu_lowering *lowering, cpu_fusion *fusion, bool can_scale);
// Whether the epilogue's scale can be multiplied into the product's weights, with none overflowing or fading.
fr_status fr_cpu_weights_take_scale(cpu_lowering *lowering, const cpu_fusion *fusion, bool *safe);

#endif
