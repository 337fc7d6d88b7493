// MatMulInteger and ConvInteger, fused with the nodes that dequantise their sums and quantise the result again.
// Rewrites turn the other spellings of a quantised matmul or convolution into these.
#include "cpu/converters/integer.h"

#include <float.h>
#include <limits.h>
#include <math.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "rewrites/quantised.h"

// Within this range, a scale and its inverse are both normal float32 numbers.
#define MIN_SCALE 1e-30
#define MAX_SCALE 1e30

typedef struct integer_group {
    const fr_node *node;
    cpu_integer_fusion fused;
} integer_group;

static void advance(cpu_lowering *lowering, cpu_fusion *fusion, const fr_node *node) {
    fr_cpu_absorb(lowering, node);
    fusion->result = node->outputs[0];
}

static fr_status absorb_integer_bias(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion *fusion = &fused->fusion;
    const fr_node *node = fr_cpu_sole_reader(lowering, fusion->result);
    const fr_edge *bias = fr_node_is(node, OP_Add) ? fr_cpu_other_operand(fusion, node) : NULL;
    if (!bias || !bias->weight || !fr_cpu_is_per_channel(fusion, bias)) return NULL;
    cpu_constant given;
    FR_TRY(fr_cpu_read_constant(lowering, bias, &given));
    int32_t *int_bias = fr_arena_alloc(lowering->arena, fusion->channels + CPU_MAX_LANES, sizeof *int_bias);
    FR_NEED(fused->terms.int_bias = int_bias);
    for (int64_t n = 0; n < fusion->channels; n++) int_bias[n] = ((const int32_t *)given.elements)[n * given.step];
    advance(lowering, fusion, node);
    return NULL;
}

// Whether the node is `op`, between bytes and float32, with one zero point and one scale that is safe to invert.
static bool is_simple_quantiser(const fr_node *node, fr_opcode op, double *scale, double *zero) {
    return fr_match_byte_quantiser(node, op, scale, zero) && *scale > MIN_SCALE && *scale < MAX_SCALE;
}

// Whether x * (1 / scale) will not do for x / scale. The two round differently at a tie between quantised values, and
// ties are common only if the scale has few significant bits. A power of two has an exact inverse.
static bool needs_division(double scale) {
    double digits = ldexp(frexp(scale, &(int){0}), FLT_MANT_DIG - CHAR_BIT);
    return digits == floor(digits) && frexp(scale, &(int){0}) != 0.5;
}

static bool quantiser_of(const fr_node *node, cpu_quantiser *quantiser) {
    double scale, zero;
    if (!is_simple_quantiser(node, OP_QuantizeLinear, &scale, &zero)) return false;
    float lowest = node->outputs[0]->type.dtype == FERRULE_INT8 ? INT8_MIN : 0;
    *quantiser = (cpu_quantiser){(float)scale, (float)zero, lowest, lowest + UINT8_MAX,
                                 needs_division(scale) ? 0 : (float)(1 / scale)};
    return true;
}

static float quantise_value(cpu_quantiser q, float value) {
    return fminf(fmaxf(rintf(value / q.scale) + q.zero, q.lowest), q.highest);
}

// Folds a clamp into the limits of the quantiser that follows it.
static cpu_quantiser with_clamp(cpu_quantiser q, fr_activation clamp) {
    return (cpu_quantiser){q.scale, q.zero, quantise_value(q, clamp.alpha), quantise_value(q, clamp.beta), q.inverse};
}

static void absorb_quantisation(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion *fusion = &fused->fusion;
    const fr_node *node = fr_cpu_sole_reader(lowering, fusion->result);
    if (!quantiser_of(node, &fused->terms.quantiser)) return;
    fused->terms.result = CPU_OUT_QUANTISED;
    if (fusion->activation.kind == FR_ACT_CLAMP && !fusion->has_residual && !fused->factor) {
        fused->terms.quantiser = with_clamp(fused->terms.quantiser, fusion->activation);
        fusion->activation.kind = FR_ACT_IDENTITY;
    }
    advance(lowering, fusion, node);
}

// The nodes of a quantised residual connection. Only `clamp` may be missing.
typedef struct addition_nodes {
    const fr_node *own, *other; // each dequantises an operand
    const fr_node *add, *clamp, *quantise;
} addition_nodes;

static const fr_node *next_node(const cpu_lowering *lowering, const fr_node *node) {
    return fr_cpu_sole_reader(lowering, node->outputs[0]);
}

// Matches a quantised residual connection that reads `quantised`. `own_zero` gets the zero point that this operand is
// dequantised with.
static bool match_addition(const cpu_lowering *lowering, const fr_edge *quantised, addition_nodes *nodes,
                           cpu_quantised_add *addition, double *own_zero) {
    double own_scale, scale, zero;
    *nodes = (addition_nodes){fr_cpu_sole_reader(lowering, quantised)};
    if (!is_simple_quantiser(nodes->own, OP_DequantizeLinear, &own_scale, own_zero)) return false;
    nodes->add = next_node(lowering, nodes->own);
    if (!fr_node_is(nodes->add, OP_Add)) return false;
    const fr_edge *other = nodes->add->inputs[nodes->add->inputs[0] == nodes->own->outputs[0]];
    nodes->other = other->producer;
    if (!is_simple_quantiser(nodes->other, OP_DequantizeLinear, &scale, &zero) ||
        !fr_shape_equal(&other->shape, &quantised->shape) || !fr_cpu_is_ready(lowering, nodes->other->inputs[0]) ||
        fr_cpu_is_absorbed(lowering, nodes->other) || next_node(lowering, nodes->other) != nodes->add)
        return false;
    *addition = (cpu_quantised_add){.is_signed = nodes->other->inputs[0]->type.dtype == FERRULE_INT8,
                                    .own_scale = (float)own_scale,
                                    .zero = (float)zero,
                                    .scale = (float)scale};
    fr_activation function;
    const fr_node *next = next_node(lowering, nodes->add);
    if (next && fr_activation_of(next, &function) && function.kind == FR_ACT_CLAMP) nodes->clamp = next;
    nodes->quantise = nodes->clamp ? next_node(lowering, next) : next;
    if (!quantiser_of(nodes->quantise, &addition->quantiser)) return false;
    addition->quantiser.inverse = 0;
    if (nodes->clamp) addition->quantiser = with_clamp(addition->quantiser, function);
    return true;
}

static fr_status absorb_addition(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_integer_gemm *terms = &fused->terms;
    addition_nodes nodes;
    double own_zero;
    if (!match_addition(lowering, fused->fusion.result, &nodes, &terms->addition, &own_zero)) return NULL;
    FR_TRY(fr_cpu_rows_view(lowering, nodes.other->inputs[0], fused->fusion.axis, &fused->addend,
                            &terms->addition.stride));
    terms->result = CPU_OUT_QUANTISED_SUM;
    terms->quantiser.zero -= (float)own_zero;
    terms->quantiser.lowest -= (float)own_zero;
    terms->quantiser.highest -= (float)own_zero;
    const fr_node *covered[] = {nodes.other, nodes.own, nodes.add, nodes.clamp, nodes.quantise};
    for (size_t i = 0; i < FR_COUNT_OF(covered); i++)
        if (covered[i]) advance(lowering, &fused->fusion, covered[i]);
    return NULL;
}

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
    FR_TRY(fr_cpu_implicit_im2col(lowering, &conv, fr_node_input(node, 2), &im2col));
    cpu_integer_matrix *groups = fr_arena_alloc(lowering->arena, conv.groups, sizeof *groups);
    FR_NEED(groups);
    for (int64_t i = 0; i < conv.groups; i++) {
        cpu_matrix_source source = fr_cpu_filter_matrix(&conv, i);
        FR_TRY(fr_cpu_pack_integers(lowering, &source, im2col.run_length, &groups[i]));
    }
    return fr_cpu_add_integer_step(lowering, node, &im2col, groups, conv.groups, fused);
}

static fr_status lower_group(cpu_lowering *lowering, const fr_node *last, const void *context) {
    (void)last;
    integer_group group = *(const integer_group *)context;
    if (group.fused.terms.result == CPU_OUT_FLOAT) {
        // A computed factor has no known range, so no constant one is multiplied into it.
        FR_TRY(fr_cpu_fuse_readers(lowering, &group.fused.fusion, !group.fused.factor));
        absorb_quantisation(lowering, &group.fused);
    }
    if (group.fused.terms.result == CPU_OUT_QUANTISED) FR_TRY(absorb_addition(lowering, &group.fused));
    return (fr_node_is(group.node, OP_ConvInteger) ? lower_conv : lower_matmul)(lowering, group.node, &group.fused);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *out = node->outputs[0], *a_zero = fr_node_input(node, 2);
    bool is_conv = fr_node_is(node, OP_ConvInteger);
    if ((a_zero && fr_shape_count(&a_zero->shape) != 1) || (!is_conv && node->inputs[1]->shape.rank != 2))
        return fr_cpu_generic_step(lowering, node);

    integer_group group = {node, {.fusion = fr_cpu_fusion_start(out, is_conv ? 1 : out->shape.rank - 1)}};
    cpu_fusion *fusion = &group.fused.fusion;
    fusion->scales_sums = true;
    FR_TRY(absorb_integer_bias(lowering, &group.fused));
    const fr_node *cast = fr_cpu_sole_reader(lowering, fusion->result);
    if (!fr_node_is(cast, OP_Cast) || cast->outputs[0]->type.dtype != FERRULE_FLOAT32)
        return lower_group(lowering, node, &group);
    advance(lowering, fusion, cast);
    group.fused.terms.result = CPU_OUT_FLOAT;

    // Dynamic quantisation computes the scale, perhaps after this node, so the step waits for the Mul.
    const fr_node *scaling = fr_cpu_sole_reader(lowering, fusion->result);
    const fr_edge *factor = fr_node_is(scaling, OP_Mul) ? fr_cpu_other_operand(fusion, scaling) : NULL;
    if (!factor || factor->weight || !fr_cpu_is_per_channel(fusion, factor)) return lower_group(lowering, node, &group);
    group.fused.factor = factor;
    fusion->result = scaling->outputs[0];
    const integer_group *kept = fr_arena_copy(&lowering->work, &group, 1, sizeof group);
    FR_NEED(kept);
    fr_cpu_defer(lowering, scaling, lower_group, kept);
    return NULL;
}

CPU_CONVERTER(integer_gemm, FR_OPS(ConvInteger, MatMulInteger), CPU_BYTES, convert,
              .constant_inputs = FERRULE_BIT(1) | FERRULE_BIT(3));

// These are rewritten before any converter is called.
CPU_CONVERTER(qlinear, FR_OPS(QLinearConv, QLinearMatMul), CPU_BYTES, NULL,
              .constant_inputs = FERRULE_BIT(3) | FERRULE_BIT(5));
