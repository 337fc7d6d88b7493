// Rewrites of a segment that do not depend on shapes, and so are done once.
#ifndef CPU_REWRITES_REWRITES_H
#define CPU_REWRITES_REWRITES_H

#include "cpu/isa.h"
#include "ops/builder.h"

fr_status fr_cpu_rewrite(fr_graph *segment);
// Turns products of constants into weights.
fr_status fr_cpu_fold_products(fr_graph *segment, fr_isa isa);

#endif
