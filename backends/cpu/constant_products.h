// Turning products of constants into weights, with the fast GEMM.
#ifndef CPU_CONSTANT_PRODUCTS_H
#define CPU_CONSTANT_PRODUCTS_H

#include "cpu/isa.h"
#include "ops/builder.h"

fr_status fr_cpu_fold_products(fr_graph *segment, fr_isa isa);

#endif
