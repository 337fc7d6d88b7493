// Integer products with constant weights: what MatMulInteger and ConvInteger share.
#ifndef CPU_CONVERTERS_INTEGER_H
#define CPU_CONVERTERS_INTEGER_H

#include "cpu/converters/conv.h"
#include "cpu/kernels/integer.h"
#include "cpu/matrix.h"

// One group's weights as signed bytes. Unsigned ones, and their zero points, are lowered by 128.
typedef struct cpu_integer_matrix {
    cpu_matrix layout; // its depth counts words
    const int32_t *column_sums;
    // NULL unless it is packed for multiply_safe_pairs. Each panel has room for `outlier_room` outliers.
    const struct cpu_outlier_counts *panel_counts;
    const cpu_outlier *outliers;
    int64_t outlier_room;
} cpu_integer_matrix;

// The depth is packed as runs of `run_length`, each padded to whole words.
fr_status fr_cpu_pack_integers(cpu_lowering *lowering, const cpu_matrix_source *source, int64_t run_length,
                               cpu_integer_matrix *matrix);
// Whether a panel is for multiply_safe_pairs. If so, the product is told of its outliers.
bool fr_cpu_panel_has_safe_pairs(const cpu_integer_matrix *matrix, int64_t index, cpu_integer_gemm *gemm);

// The nodes after the product that its step covers.
typedef struct cpu_integer_fusion {
    cpu_integer_gemm terms; // those of its members that are constant
    cpu_fusion fusion;
    const fr_edge *factor; // a computed scale, for all columns or for each; or NULL
    fr_view addend;        // for CPU_OUT_QUANTISED_SUM
} cpu_integer_fusion;

// `im2col` gives the rows of the first input, which is dense.
fr_status fr_cpu_add_integer_step(cpu_lowering *lowering, const fr_node *node, const cpu_im2col *im2col,
                                  const cpu_integer_matrix *groups, int64_t group_count,
                                  const cpu_integer_fusion *tail);

#endif
