// Constant folding of large matmuls, with the fast GEMM.
#ifndef CPU_CONSTANT_MATMUL_H
#define CPU_CONSTANT_MATMUL_H

#include "cpu/target.h"
#include "ops/builder.h"

fr_status fr_cpu_fold_constant_matmuls(fr_graph *segment, const cpu_target *target);

#endif
