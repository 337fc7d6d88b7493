// The range of a weight's elements, which decides whether a scale can be folded into them.
#ifndef CPU_MAGNITUDES_H
#define CPU_MAGNITUDES_H

#include "cpu/lowering.h"

// Of the absolute values, passing over 0 and NaN. With nothing left, `smallest` is infinite and `largest` is 0.
typedef struct cpu_magnitudes {
    float smallest, largest;
} cpu_magnitudes;

// For a float32 constant. The answer is a prepared form, so that neither a new signature nor a warm start reads the
// weight for it.
fr_status fr_cpu_weight_magnitudes(cpu_lowering *lowering, const fr_edge *edge, cpu_magnitudes *magnitudes);

#endif
