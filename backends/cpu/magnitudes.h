// The range of a weight's elements, which decides whether a scale can be folded into them.
#ifndef CPU_MAGNITUDES_H
#define CPU_MAGNITUDES_H

#include "cpu/lowering.h"

// The extremes of the absolute values, ignoring 0 and NaN. If nothing is left, `smallest` is infinite and `largest` is
// 0.
typedef struct cpu_magnitudes {
    float smallest, largest;
} cpu_magnitudes;

// Measures a float32 constant. The result is cached as a prepared weight, so that neither a new signature nor a warm
// start reads the constant again.
fr_status fr_cpu_weight_magnitudes(cpu_lowering *lowering, const fr_edge *edge, cpu_magnitudes *magnitudes);

#endif
