// Integer GEMM with constant weights: what MatMulInteger and ConvInteger share.
#ifndef CPU_CONVERTERS_INTEGER_H
#define CPU_CONVERTERS_INTEGER_H

#include "cpu/converters/conv.h"
#include "cpu/converters/integer_fusion.h"
#include "cpu/kernels/integer.h"
#include "cpu/matrix.h"

// The columns of the integer kernels' widest panel.
int64_t fr_cpu_integer_panel_width(const cpu_target *target);
// Whether the target has an instruction for the dot product of bytes.
bool fr_cpu_has_byte_dot(const cpu_target *target);

// One group's weights, packed as int8. Unsigned weights and their zero points have 128 subtracted.
typedef struct cpu_integer_matrix {
    cpu_matrix layout; // its K counts 32-bit words
    const int32_t *column_sums;
    // NULL unless the kernel is for CPU_U8_S8_SAFE_PAIRS. Each panel has room for `outlier_room` outliers.
    const struct cpu_outlier_counts *panel_counts;
    const cpu_outlier *outliers;
    int64_t outlier_room;
} cpu_integer_matrix;

// K is packed as runs of `run_length`, each padded to whole words.
fr_status fr_cpu_pack_integers(cpu_lowering *lowering, const cpu_matrix_source *source, int64_t run_length,
                               cpu_integer_matrix *matrix);
// The same for `count` matrices that follow each other in the weight, as the groups of a convolution do.
fr_status fr_cpu_pack_integer_groups(cpu_lowering *lowering, const cpu_matrix_source *first, int64_t run_length,
                                     int64_t count, cpu_integer_matrix *matrices);
// Whether a panel has had its outliers taken out. If so, sets the members of `gemm` that list them.
bool fr_cpu_panel_has_safe_pairs(const cpu_integer_matrix *matrix, int64_t index, cpu_integer_gemm *gemm);

// The zero points of the node's weights as they are packed, for each column. Leaves `zeros` NULL if they are all 0.
fr_status fr_cpu_weight_zero_points(cpu_lowering *lowering, const fr_node *node, int64_t columns,
                                    const int32_t **zeros);

// As fr_cpu_link_prefetch. Where threads divide the rows, they all start at the first weight.
void fr_cpu_link_integer_prefetch(cpu_lowering *lowering, const void *weights, int64_t bytes, bool divides_rows,
                                  cpu_next_weights *next_weights);

// `im2col` gives the rows of the first input, which is dense.
fr_status fr_cpu_add_integer_step(cpu_lowering *lowering, const fr_node *node, const cpu_im2col *im2col,
                                  const cpu_integer_matrix *groups, int64_t group_count,
                                  const cpu_integer_fusion *fused);

// Lowers the convolution by Winograd's method, if that is exact for it and faster.
fr_status fr_cpu_try_integer_winograd(cpu_lowering *lowering, const cpu_conv *conv, const cpu_integer_fusion *fused,
                                      bool *lowered);

bool fr_cpu_is_integer_depthwise(const cpu_conv *conv);
fr_status fr_cpu_lower_integer_depthwise(cpu_lowering *lowering, const cpu_conv *conv, const cpu_integer_fusion *fused);

#endif
