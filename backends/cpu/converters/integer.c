// MatMulInteger and ConvInteger, fused with the nodes that dequantise their sums and quantise the result again.
// Rewrites turn the other spellings of a quantised matmul or convolution into these.
#include "cpu/converters/integer.h"

#include "cpu/converters/converters.h"
#include "cpu/converters/matmul_typed.h"

typedef struct integer_group {
    const fr_node *node;
    cpu_integer_fusion fused;
} integer_group;

static fr_status lower_matmul(cpu_lowering *lowering, const fr_node *node, const cpu_integer_fusion *fused) {
    const fr_edge *b = node->inputs[1];
    cpu_im2col im2col = {.runs = 1, .run_length = b->shape.dims[0]};
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &im2col.input));
    im2col.rows = (fr_view){.shape = {1, {fr_shape_count(&im2col.input.shape) / im2col.run_length}},
                            .strides = {im2col.run_length}};
    cpu_matrix_source source = fr_cpu_matrix_source(b, im2col.run_length, b->shape.dims[1], false);
    cpu_integer_matrix *matrix = fr_arena_alloc(lowering->arena, 1, sizeof *matrix);
    FR_NEED(matrix);
    FR_TRY(fr_cpu_pack_integers(lowering, &source, im2col.run_length, matrix));
    return fr_cpu_add_integer_step(lowering, node, &im2col, matrix, 1, fused);
}

static fr_status lower_conv(cpu_lowering *lowering, const fr_node *node, const cpu_integer_fusion *fused) {
    cpu_conv conv;
    cpu_im2col im2col;
    FR_TRY(fr_cpu_conv_geometry(node, &conv));
    if (fr_cpu_is_integer_depthwise(&conv)) return fr_cpu_lower_integer_depthwise(lowering, &conv, fused);
    bool lowered;
    FR_TRY(fr_cpu_try_integer_winograd(lowering, &conv, fused, &lowered));
    if (lowered) return NULL;
    FR_TRY(fr_cpu_implicit_im2col(lowering, &conv, fr_node_input(node, 2), &im2col));
    cpu_integer_matrix *groups = fr_arena_alloc(lowering->arena, conv.groups, sizeof *groups);
    FR_NEED(groups);
    cpu_matrix_source first = fr_cpu_filter_matrix(&conv, 0);
    FR_TRY(fr_cpu_pack_integer_groups(lowering, &first, im2col.run_length, conv.groups, groups));
    return fr_cpu_add_integer_step(lowering, node, &im2col, groups, conv.groups, fused);
}

static fr_status lower_group(cpu_lowering *lowering, const fr_node *last, const void *context) {
    (void)last;
    integer_group group = *(const integer_group *)context;
    FR_TRY(fr_cpu_finish_integer_fusion(lowering, group.node, &group.fused));
    return (fr_node_is(group.node, OP_ConvInteger) ? lower_conv : lower_matmul)(lowering, group.node, &group.fused);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *a_zero = fr_node_input(node, 2);
    bool is_conv = fr_node_is(node, OP_ConvInteger);
    if ((a_zero && fr_shape_count(&a_zero->shape) != 1) || (!is_conv && node->inputs[1]->shape.rank != 2))
        return is_conv ? fr_cpu_generic_step(lowering, node) : fr_cpu_lower_centred_matmul(lowering, node);

    integer_group group = {node};
    FR_TRY(fr_cpu_start_integer_fusion(lowering, node, &group.fused));
    if (!group.fused.factor) return lower_group(lowering, node, &group);
    // Dynamic quantisation computes the scale, perhaps after this node, so the step waits for the Mul.
    const integer_group *kept = fr_arena_copy(&lowering->work, &group, 1, sizeof group);
    FR_NEED(kept);
    fr_cpu_defer(lowering, group.fused.fusion.result->producer, lower_group, kept);
    return NULL;
}

CPU_CONVERTER(integer_gemm, FR_OPS(ConvInteger, MatMulInteger), CPU_BYTES, convert,
              .constant_inputs = FERRULE_BIT(1) | FERRULE_BIT(3));

// These are rewritten before any converter is called.
CPU_CONVERTER(qlinear, FR_OPS(QLinearConv, QLinearMatMul), CPU_BYTES, NULL,
              .constant_inputs = FERRULE_BIT(3) | FERRULE_BIT(5));
