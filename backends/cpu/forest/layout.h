// A forest in the form that kernels/forest.h describes. It is a prepared weight, so all shapes share it.
#ifndef CPU_FOREST_LAYOUT_H
#define CPU_FOREST_LAYOUT_H

#include "cpu/kernels/forest.h"
#include "cpu/lowering.h"
#include "ops/ml/forest.h"

// For samples of `dtype`, which is float32 or float64.
fr_status fr_cpu_prepare_forest(cpu_lowering *lowering, const fr_forest *source, ferrule_dtype dtype,
                                cpu_forest *forest);

#endif
