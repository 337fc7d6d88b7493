// What GridSample and DeformConv share.
#ifndef CPU_CONVERTERS_SAMPLE_H
#define CPU_CONVERTERS_SAMPLE_H

#include "cpu/kernels/sample.h"
#include "cpu/lowering.h"

// Gives each axis of `points` the size and stride of the image's. Returns false if the kernels' offsets, which have 32
// bits and are not negative, cannot reach all of it.
bool fr_cpu_sample_axes(const fr_view *image, cpu_sample_points *points);

#endif
