// The parts of the converter for MatMulNBits: packed weights, and the step that multiplies by them.
#ifndef CPU_CONVERTERS_LOWBIT_H
#define CPU_CONVERTERS_LOWBIT_H

#include "cpu/epilogue.h"
#include "cpu/kernels/lowbit.h"
#include "cpu/matrix.h"
#include "ops/nn/nbits.h"

// The panels lie end to end. The layout does not depend on the number of rows, so one copy serves every signature.
typedef struct cpu_lowbit_matrix {
    const cpu_microkernel *kernel;
    cpu_lowbit_form form;
    fr_nbits sizes;
    int64_t panel_count, panel_bytes;
    const char *panels;
} cpu_lowbit_matrix;

// Packs the weights of a MatMulNBits node, or finds them packed.
fr_status fr_cpu_pack_lowbit(cpu_lowering *lowering, const fr_node *node, cpu_lowbit_matrix *matrix);
// Dequantises the K weights of one column.
void fr_cpu_lowbit_column(const cpu_lowbit_matrix *matrix, int64_t column, float *weights);

// One GEMM with its epilogue.
typedef struct cpu_lowbit_factor {
    cpu_lowbit_matrix weights;
    const float *bias;
    cpu_planned_epilogue epilogue;
} cpu_lowbit_factor;

// A result of the step: one GEMM, or the element-wise product of two, as in a gated linear unit.
typedef struct cpu_lowbit_output {
    cpu_lowbit_factor factors[2];
    int factor_count;
    cpu_ref rows;
    int64_t stride;
} cpu_lowbit_output;

// A layer norm or RMS norm that the input's rows go through before they are rounded.
typedef struct cpu_lowbit_norm {
    bool present, centred;
    float epsilon;
    cpu_ref scale, bias;
} cpu_lowbit_norm;

// GEMMs that read one input, and agree in their kernel, bits and block size. They share one parallel loop, and one
// rounding of the input.
typedef struct cpu_lowbit_step {
    cpu_ref input;
    int64_t M, input_stride;
    cpu_lowbit_norm norm;
    int output_count;

    // fr_cpu_plan_lowbit sets these. The panels are numbered through all the outputs. A task is one block of rows
    // by one group of panels.
    double columns; // of all the factors
    int threads;
    int64_t block_rows, row_blocks, panels, groups;
    cpu_matrix float_layout; // for the float GEMM, which multiplies by dequantised blocks
    int64_t expanded_blocks;
    cpu_ref workspace;
    // A thread has rounded rows or dequantised blocks, and then room for normalised rows or for two factors.
    int64_t operand_bytes, workspace_bytes;
    cpu_next_weights next_weights;

    cpu_lowbit_output outputs[];
} cpu_lowbit_step;

// Whether the edge's only readers would share one step that rounds it. That step can then normalise the rows too.
bool fr_cpu_is_only_rounded(const cpu_lowering *lowering, const fr_edge *edge);
// Lowers `norm`, which works along the last axis and gives `result`, together with those readers. `scale` and `bias`
// are dense views of one row, or NULL.
fr_status fr_cpu_lower_norm_into_lowbit(cpu_lowering *lowering, const fr_node *norm, const fr_view *scale,
                                        const fr_view *bias, const fr_edge *result);

// Divides the work of the step that was added last, whose input and outputs are set.
fr_status fr_cpu_plan_lowbit(cpu_lowering *lowering, cpu_lowbit_step *step);
fr_status fr_cpu_run_lowbit(const void *params, const cpu_context *context);

#endif
