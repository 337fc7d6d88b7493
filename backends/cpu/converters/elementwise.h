// Ending another operator with a pass that the element-wise nodes after it can share.
#ifndef CPU_CONVERTERS_ELEMENTWISE_H
#define CPU_CONVERTERS_ELEMENTWISE_H

#include "cpu/formulas.h"

// Makes the node's first output from `terms`. The node is the one being converted, or one that it has absorbed.
fr_status fr_cpu_standardise(cpu_lowering *lowering, const fr_node *node, const cpu_standardising *terms);

#endif
