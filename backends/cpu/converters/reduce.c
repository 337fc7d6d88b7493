// Reductions over any axes, global pooling, ArgMax, ArgMin, and Einsum of one operand.
#include <math.h>

#include "cpu/converters/converters.h"
#include "cpu/program.h"
#include "cpu/reduction.h"
#include "ops/nn/einsum.h"
#include "ops/parameters.h"
#include "ops/rules.h"

// Adds the program as a step that stores `value` in a new buffer, which is laid out as `like` is.
static fr_status store_program(cpu_lowering *lowering, const fr_node *node, cpu_program *program, int value,
                               const fr_view *like, fr_view *result) {
    FR_TRY(fr_cpu_new_totals(lowering, like, 0, like->dtype, result));
    fr_cpu_program_output(program, value, result);
    return fr_cpu_program_add_step(lowering, node, "elementwise", program);
}

// The greatest term, or 0 if that is not finite.
static int finite_shift(cpu_program *program, const fr_view *greatest) {
    int value = fr_cpu_program_input(program, greatest), size = cpu_program_unary(program, CPU_OP_ABS, value);
    int is_finite = cpu_program_binary(program, CPU_OP_LESS, size, fr_cpu_program_constant(program, INFINITY));
    return cpu_program_ternary(program, CPU_OP_SELECT, is_finite, value, fr_cpu_program_constant(program, 0));
}

static fr_status add_log_sum_exp(cpu_lowering *lowering, const fr_node *node, const fr_view *source, uint32_t axes,
                                 fr_view *result) {
    fr_view greatest, powers, sums;
    cpu_program program;
    FR_TRY(fr_cpu_add_reduction(lowering, node, source, axes, &(cpu_reduction_settings){.kind = CPU_MAX}, &greatest));
    fr_cpu_program_start(&program, &source->shape);
    int x = fr_cpu_program_input(&program, source);
    int shifted = cpu_program_binary(&program, CPU_OP_SUBTRACT, x, finite_shift(&program, &greatest));
    FR_TRY(store_program(lowering, node, &program, cpu_program_unary(&program, CPU_OP_Exp, shifted), source, &powers));
    FR_TRY(fr_cpu_add_reduction(lowering, node, &powers, axes, &(cpu_reduction_settings){.kind = CPU_SUM}, &sums));
    fr_cpu_program_start(&program, &sums.shape);
    int logarithm = cpu_program_unary(&program, CPU_OP_Log, fr_cpu_program_input(&program, &sums));
    return store_program(lowering, node, &program,
                         cpu_program_binary(&program, CPU_OP_ADD, logarithm, finite_shift(&program, &greatest)), &sums,
                         result);
}

// Replaces the view with its elements cast to `dtype`, if they are of another type.
static fr_status cast(cpu_lowering *lowering, const fr_node *node, ferrule_dtype dtype, fr_view *view) {
    if (view->dtype == dtype) return NULL;
    fr_view like = *view;
    cpu_program program;
    fr_cpu_program_start(&program, &view->shape);
    like.dtype = dtype;
    return store_program(lowering, node, &program, fr_cpu_program_input(&program, view), &like, view);
}

// Replaces the view with its magnitudes to a power. They are float64, since a large power would overflow float32.
static fr_status raise_magnitudes(cpu_lowering *lowering, const fr_node *node, double power, fr_view *view) {
    fr_view like = *view;
    cpu_program program;
    fr_cpu_program_start(&program, &view->shape);
    like.dtype = FERRULE_FLOAT64;
    int size = cpu_program_unary(&program, CPU_OP_ABS,
                                 fr_cpu_program_cast(&program, fr_cpu_program_input(&program, view), like.dtype));
    return store_program(lowering, node, &program,
                         cpu_program_binary(&program, CPU_OP_POWER, size, fr_cpu_program_constant(&program, power)),
                         &like, view);
}

typedef struct reduce_rule {
    fr_opcode op;
    cpu_reduction kind;
    enum { THEN_NOTHING, THEN_AVERAGE, THEN_ROOT, THEN_LOG, THEN_INDEX } then;
} reduce_rule;

static const reduce_rule rules[] = {
    {OP_GlobalAveragePool, CPU_SUM, THEN_AVERAGE},
    {OP_GlobalMaxPool, CPU_MAX},
    {OP_ReduceMean, CPU_SUM, THEN_AVERAGE},
    {OP_ReduceSum, CPU_SUM},
    {OP_ReduceMax, CPU_MAX},
    {OP_ReduceMin, CPU_MIN},
    {OP_ReduceProd, CPU_PRODUCT},
    {OP_ReduceL1, CPU_SUM_OF_ABS},
    {OP_ReduceL2, CPU_SUM_OF_SQUARES, THEN_ROOT},
    {OP_ReduceSumSquare, CPU_SUM_OF_SQUARES},
    {OP_ReduceLogSum, CPU_SUM, THEN_LOG},
    {OP_ArgMax, CPU_MAX, THEN_INDEX},
    {OP_ArgMin, CPU_MIN, THEN_INDEX},
};

// The result may be of a wider type than the source.
static fr_status add_by_rule(cpu_lowering *lowering, const fr_node *node, fr_opcode op, fr_view source, uint32_t axes,
                             fr_view *result) {
    const reduce_rule *rule = rules;
    while (rule->op != op) rule++;
    int64_t terms = fr_shape_count(&source.shape) / fr_shape_count(&node->outputs[0]->shape);
    cpu_reduction_settings settings = {.kind = rule->kind,
                                       .divisor = rule->then == THEN_AVERAGE ? terms : 0,
                                       .wants_index = rule->then == THEN_INDEX,
                                       .takes_last = ferrule_node_int(node, "select_last_index", 0)};
    // The sum for a mean of integers is taken in 64 bits, where it does not wrap.
    if (settings.divisor && fr_dtype_is_integer(source.dtype) && ferrule_dtype_size(source.dtype) < 8) {
        settings.kind = CPU_WIDE_SUM;
        if (source.dtype != FERRULE_UINT32) FR_TRY(cast(lowering, node, FERRULE_INT32, &source));
    }
    FR_TRY(fr_cpu_add_reduction(lowering, node, &source, axes, &settings, result));
    if (rule->then != THEN_ROOT && rule->then != THEN_LOG) return NULL;
    fr_view totals = *result;
    cpu_program program;
    fr_cpu_program_start(&program, &totals.shape);
    int value = cpu_program_unary(&program, rule->then == THEN_ROOT ? CPU_OP_Sqrt : CPU_OP_Log,
                                  fr_cpu_program_input(&program, &totals));
    return store_program(lowering, node, &program, value, &totals, result);
}

static fr_status add_lp_norm(cpu_lowering *lowering, const fr_node *node, fr_view source, uint32_t axes,
                             fr_view *result) {
    double p = ferrule_node_float(node, "p", (float)ferrule_node_int(node, "p", 2));
    if (p == 1 || p == 2) return add_by_rule(lowering, node, p == 1 ? OP_ReduceL1 : OP_ReduceL2, source, axes, result);
    FR_TRY(raise_magnitudes(lowering, node, p, &source));
    FR_TRY(add_by_rule(lowering, node, OP_ReduceSum, source, axes, result));
    return raise_magnitudes(lowering, node, 1 / p, result);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *x = node->inputs[0], *y = node->outputs[0];
    const fr_opcode op = node->opcode;
    uint32_t axes = 0;
    fr_edge_call call;
    if (op == OP_GlobalAveragePool || op == OP_GlobalMaxPool || op == OP_GlobalLpPool)
        axes = (1U << x->shape.rank) - (1U << 2); // all but the batch and the channels
    else
        FR_TRY(fr_reduced_axes_of(fr_call_from_edges(&call, node), &axes));

    fr_view source, result;
    FR_TRY(fr_cpu_view(lowering, x, &source));
    if (fr_dtype_is_integer(source.dtype) && (op == OP_ReduceL2 || op == OP_ReduceLogSum || op == OP_ReduceLogSumExp))
        FR_TRY(cast(lowering, node, FERRULE_FLOAT64, &source));
    FR_TRY(fr_cpu_make_reducible(lowering, node, axes, &source));
    if (op == OP_ReduceLogSumExp)
        FR_TRY(add_log_sum_exp(lowering, node, &source, axes, &result));
    else if (op == OP_GlobalLpPool)
        FR_TRY(add_lp_norm(lowering, node, source, axes, &result));
    else
        FR_TRY(add_by_rule(lowering, node, op, source, axes, &result));
    FR_TRY(cast(lowering, node, y->type.dtype, &result));
    fr_cpu_bind(lowering, y, &result);
    return NULL;
}

// Einsum of one operand is a view, with the output's labels first, and then a sum over the others.
static fr_status convert_einsum(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    if (node->input_count > 1) return fr_cpu_generic_step(lowering, node);
    fr_edge_call call;
    fr_einsum einsum;
    fr_view input;
    FR_TRY(fr_einsum_of(fr_call_from_edges(&call, node), &einsum));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &input));
    fr_einsum_term *labelled = &einsum.output;
    fr_view view = {input.dtype, node->outputs[0]->shape, .buffer = input.buffer, .offset = input.offset};
    for (int axis = 0; axis < input.shape.rank; axis++) {
        uint8_t label = einsum.operands[0].labels[axis];
        if (input.shape.dims[axis] == 1) continue;
        int place = 0;
        while (place < view.shape.rank && labelled->labels[place] != label) place++;
        if (place == view.shape.rank) {
            labelled->labels[place] = label;
            view.shape.dims[view.shape.rank++] = input.shape.dims[axis];
        }
        view.strides[place] += input.strides[axis];
    }
    uint32_t summed = (1U << view.shape.rank) - (1U << labelled->rank);
    fr_view result = view;
    if (summed) FR_TRY(fr_cpu_make_reducible(lowering, node, summed, &view));
    if (summed)
        FR_TRY(
            fr_cpu_add_reduction(lowering, node, &view, summed, &(cpu_reduction_settings){.kind = CPU_SUM}, &result));
    fr_cpu_bind(lowering, node->outputs[0], &result);
    return NULL;
}

CPU_CONVERTER(einsum, FR_OPS(Einsum), FR_NUMBERS, convert_einsum);
CPU_CONVERTER(reduce,
              FR_OPS(ReduceSum, ReduceMean, ReduceMax, ReduceMin, ReduceProd, ReduceL1, ReduceL2, ReduceSumSquare,
                     ReduceLogSum, ReduceLogSumExp, ArgMax, ArgMin, GlobalAveragePool, GlobalMaxPool, GlobalLpPool),
              FR_NUMBERS | FR_BOOLS, convert);
