// Batched GEMMs, whose B is computed and so is packed during the run.
#ifndef CPU_CONVERTERS_MATMUL_BATCHED_H
#define CPU_CONVERTERS_MATMUL_BATCHED_H

#include "cpu/epilogue.h"

// Whether the product is [outer, inner, 1, K] by [inner, K, N], as for packed tokens whose heads each have weights. It
// is then one GEMM of `outer` rows for each inner index, rather than a GEMV for each pair.
bool fr_cpu_has_outer_rows(const fr_node *node);
// `shape` is the result's as a stack of matrices, whose rows on the left are contiguous.
fr_status fr_cpu_lower_batched_matmul(cpu_lowering *lowering, const fr_node *node, const fr_view *left,
                                      const fr_view *right, const fr_shape *shape, const cpu_fusion *fusion);

#endif
