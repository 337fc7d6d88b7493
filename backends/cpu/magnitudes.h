// What is measured of weights: their range, which decides whether a scale can be folded into them, and the norms that
// the proof for skipped tokens needs.
#ifndef CPU_MAGNITUDES_H
#define CPU_MAGNITUDES_H

#include "cpu/lowering.h"
#include "padding/bounds.h"

// The extremes of the absolute values, ignoring 0 and NaN. If nothing is left, `smallest` is infinite and `largest` is
// 0.
typedef struct cpu_magnitudes {
    float smallest, largest;
} cpu_magnitudes;

// Measures a float32 constant. The result is cached as a prepared weight, so that neither a new signature nor a warm
// start reads the constant again.
fr_status fr_cpu_weight_magnitudes(cpu_lowering *lowering, const fr_edge *edge, cpu_magnitudes *magnitudes);

// fr_bounds_check for a run on this device. A weight is summarised when a check first needs it, so a session that
// gets no padding never reads it for this, and the summary is cached as a prepared weight. The answer is false, with
// the cause in the log, if the check fails or a weight cannot be read.
bool fr_cpu_skipping_is_exact(const ferrule_device *device, const fr_graph *packed, const fr_measured *measured,
                              void *scratch);

#endif
