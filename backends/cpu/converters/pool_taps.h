// Pooling a tap at a time, for what the separable kernel lacks: MaxPool's indices, LpPool, float64, and any rank.
#ifndef CPU_CONVERTERS_POOL_TAPS_H
#define CPU_CONVERTERS_POOL_TAPS_H

#include "cpu/lowering.h"
#include "ops/window.h"

fr_status fr_cpu_lower_tap_pool(cpu_lowering *lowering, const fr_node *node, const fr_window *window);

#endif
