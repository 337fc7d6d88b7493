// MatMulInteger, ConvInteger, QLinearMatMul and QLinearConv.
//
// Sums of products of 9-bit numbers are exact in double, so these share the float operators' loops. A sum is then
// wrapped to int32; the QLinear operators multiply it by (x scale * w scale) / y scale in float32, and round that.
#include "ops/nn/checks.h"
#include "ops/nn/conv.h"
#include "ops/nn/matmul.h"
#include "ops/nn/quantise.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

enum { TO_INT32, REQUANTISED };
enum { X_SCALE = 1, W_SCALE = 4, Y_SCALE = 6, Y_ZERO = 7, BIAS = 8 };

// Indices of inputs.
typedef struct operands {
    int w, x_zero, w_zero;
} operands;

static bool requantises(const fr_node *node) {
    return node->op->variant == REQUANTISED;
}

static operands operands_of(const fr_node *node) {
    return requantises(node) ? (operands){3, 2, 5} : (operands){1, 2, 3};
}

static fr_status integer_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    operands at = operands_of(node);
    FR_TRY(fr_check_auto_pad(node));
    fr_set_output_dtype(node, 0, requantises(node) ? fr_input_dtype(node, Y_ZERO) : FERRULE_INT32);
    FR_TRY(fr_inputs_alike(node, FR_INPUT(0) | FR_INPUT(at.x_zero), FR_BYTES));
    FR_TRY(fr_inputs_alike(node, FR_INPUT(at.w) | FR_INPUT(at.w_zero), FR_BYTES));
    if (!requantises(node)) return NULL;
    FR_TRY(fr_inputs_alike(node, FR_INPUT(X_SCALE) | FR_INPUT(W_SCALE) | FR_INPUT(Y_SCALE), FR_FLOATS));
    FR_TRY(fr_expect_dtype(node, Y_ZERO, FR_BYTES));
    return fr_expect_dtype(node, BIAS, FERRULE_BIT(FERRULE_INT32));
}

// Reshapes a scale or zero point so that it broadcasts. A vector gets `after` trailing axes of size 1.
static fr_tensor parameter_of(const fr_call *call, int input, int after) {
    static uint8_t zero;
    const fr_tensor *given = fr_call_input(call, input);
    fr_tensor tensor = given ? *given : (fr_tensor){.dtype = FERRULE_UINT8, .data = &zero};
    if (fr_shape_count(&tensor.shape) == 1) tensor.shape.rank = 0;
    if (tensor.shape.rank == 1)
        while (after--) tensor.shape.dims[tensor.shape.rank++] = 1;
    return tensor;
}

// The operand less its zero point.
static double *centred(const fr_call *call, int input, fr_tensor zero_point) {
    const fr_tensor *tensor = call->in[input];
    double *values = fr_reals(call, tensor), *zeros = fr_broadcast_reals(call, &zero_point, &tensor->shape, 0);
    if (!values || !zeros) return NULL;
    for (int64_t i = 0, count = fr_shape_count(&tensor->shape); i < count; i++) values[i] -= zeros[i];
    return values;
}

// `shape` has the output's elements, and the scales broadcast to it.
static fr_status write_sums(fr_call *call, const double *sums, const fr_shape *shape, fr_tensor x_scale,
                            fr_tensor w_scale) {
    const fr_tensor *y = &call->out[0];
    int64_t count = fr_shape_count(shape);
    if (!requantises(call->node)) {
        for (int64_t i = 0; i < count; i++) fr_set_int(y, i, (int64_t)sums[i]);
        return NULL;
    }
    double *x_scales = fr_broadcast_reals(call, &x_scale, shape, 1),
           *w_scales = fr_broadcast_reals(call, &w_scale, shape, 1);
    FR_NEED(x_scales && w_scales);
    float y_scale = (float)fr_get_real(call->in[Y_SCALE], 0);
    int64_t y_zero = fr_get_int(call->in[Y_ZERO], 0);
    for (int64_t i = 0; i < count; i++) {
        float factor = (float)x_scales[i] * (float)w_scales[i] / y_scale;
        fr_set_int(y, i, fr_quantise_value((float)(int32_t)(int64_t)sums[i] * factor, y_zero, y->dtype));
    }
    return NULL;
}

static fr_status check_output_parameters(const fr_call *call) {
    FR_TRY(fr_input_is_single(call, Y_SCALE));
    return fr_input_is_single(call, Y_ZERO);
}

// A scale or zero point is a scalar, or has one value for each row of the left operand or each column of the right.
static fr_status check_matrix_parameter(const fr_call *call, int input, int operand) {
    bool left = operand == 0;
    fr_shape shape = parameter_of(call, input, left).shape, most = call->in[operand]->shape, joined;
    most.dims[left || most.rank == 1 ? most.rank - 1 : most.rank - 2] = 1;
    fr_status status = fr_shape_broadcast(&shape, &most, &joined);
    bool fits = !status && fr_shape_equal(&joined, &most);
    ferrule_status_free(status);
    FR_CHECK_INPUT(fits, "input '%s' has shape %s, but needs one element, or one for each %s of %s",
                   call->node->inputs[input]->name, fr_shape_text(&call->in[input]->shape).chars,
                   left ? "row" : "column", fr_shape_text(&call->in[operand]->shape).chars);
    return NULL;
}

static fr_status matmul_shapes(fr_call *call) {
    operands at = operands_of(call->node);
    fr_matmul_sizes sizes;
    FR_TRY(fr_matmul_sizes_of(&call->in[0]->shape, &call->in[at.w]->shape, &sizes));
    call->out[0].shape = sizes.output;
    FR_TRY(check_matrix_parameter(call, at.x_zero, 0));
    FR_TRY(check_matrix_parameter(call, at.w_zero, at.w));
    if (!requantises(call->node)) return NULL;
    FR_TRY(check_matrix_parameter(call, X_SCALE, 0));
    FR_TRY(check_matrix_parameter(call, W_SCALE, at.w));
    return check_output_parameters(call);
}

static fr_status matmul_evaluate(fr_call *call) {
    operands at = operands_of(call->node);
    fr_tensor a = {FERRULE_FLOAT64, call->in[0]->shape, centred(call, 0, parameter_of(call, at.x_zero, 1))};
    fr_tensor b = {FERRULE_FLOAT64, call->in[at.w]->shape, centred(call, at.w, parameter_of(call, at.w_zero, 0))};
    FR_NEED(a.data && b.data);
    fr_matmul_sizes sizes;
    double *sums = NULL;
    FR_TRY(fr_matmul_sizes_of(&a.shape, &b.shape, &sizes));
    FR_TRY(fr_matmul_sums(call, &a, &b, &sums));
    fr_shape matrices = sizes.batch;
    matrices.dims[matrices.rank++] = sizes.m;
    matrices.dims[matrices.rank++] = sizes.n;
    return write_sums(call, sums, &matrices, parameter_of(call, X_SCALE, 1), parameter_of(call, W_SCALE, 0));
}

static fr_status check_filter_parameter(const fr_call *call, int input) {
    if (parameter_of(call, input, 0).shape.rank == 0) return NULL;
    return fr_input_has_shape(call, input, FR_SHAPE(call->out[0].shape.dims[1]));
}

static fr_status conv_shapes(fr_call *call) {
    operands at = operands_of(call->node);
    FR_TRY(fr_conv_shapes(call, at.w, BIAS));
    FR_TRY(fr_input_is_single(call, at.x_zero));
    FR_TRY(check_filter_parameter(call, at.w_zero));
    if (!requantises(call->node)) return NULL;
    FR_TRY(fr_input_is_single(call, X_SCALE));
    FR_TRY(check_filter_parameter(call, W_SCALE));
    return check_output_parameters(call);
}

static fr_status conv_evaluate(fr_call *call) {
    operands at = operands_of(call->node);
    const fr_shape *output = &call->out[0].shape;
    double *x = centred(call, 0, parameter_of(call, at.x_zero, 0));
    double *w = centred(call, at.w, parameter_of(call, at.w_zero, output->rank - 1)), *sums = NULL;
    FR_NEED(x && w);
    FR_TRY(fr_conv_sums(call, at.w, x, w, &sums));
    fr_conv_add_bias(call, BIAS, sums);
    return write_sums(call, sums, output, parameter_of(call, X_SCALE, 0),
                      parameter_of(call, W_SCALE, output->rank - 2));
}

static double conv_flops(const fr_call *call) {
    return fr_conv_flops(call, operands_of(call->node).w);
}

static uint32_t conv_mixed_axes(const fr_call *call) {
    return fr_conv_mixed_axes(call, operands_of(call->node).w);
}

#define MATMUL                                                                                              \
    .types = integer_types, .shapes = matmul_shapes, .evaluate = matmul_evaluate, .flops = fr_matmul_flops, \
    .flags = FR_OP_HEAVY, .rows = fr_rows_matmul
#define CONV                                                                                       \
    .types = integer_types, .shapes = conv_shapes, .evaluate = conv_evaluate, .flops = conv_flops, \
    .flags = FR_OP_HEAVY, .mixed_axes = conv_mixed_axes, FR_ATTRIBUTES(FR_CONV_ATTRIBUTES)

FR_OPERATOR(MatMulInteger, 10, FR_INPUTS(2, 4), MATMUL, .variant = TO_INT32);
FR_OPERATOR(QLinearMatMul, 10, FR_INPUTS(8, 8), MATMUL, .variant = REQUANTISED);
FR_OPERATOR(ConvInteger, 10, FR_INPUTS(2, 4), CONV, .variant = TO_INT32);
FR_OPERATOR(QLinearConv, 10, FR_INPUTS(8, 9), CONV, .variant = REQUANTISED);
