// CausalConvWithState: a depthwise convolution along time, which carries its last inputs over to the next call.
#include <string.h>

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"

enum { INPUT, WEIGHT, BIAS, PAST_STATE };

static bool is_activated(const fr_node *node) {
    return strcmp(ferrule_node_string(node, "activation", "none"), "none") != 0;
}

static fr_status causal_conv_types(fr_node *node, fr_arena *arena) {
    const char *activation = ferrule_node_string(node, "activation", "none");
    int64_t dilation = ferrule_node_int(node, "dilation", 1);
    FR_TRY(fr_types_all_floats(node, arena));
    FR_CHECK_SUPPORT(!is_activated(node) || strcmp(activation, "silu") == 0 || strcmp(activation, "swish") == 0,
                     "the 'activation' \"%s\" is not supported", activation);
    FR_CHECK_MODEL(dilation >= 1, "'dilation' must be at least 1");
    FR_CHECK_SUPPORT(dilation <= INT32_MAX, "'dilation' is too large");
    return NULL;
}

// Zeros of the shape [batch, channels, length], with the batch and channels of `x`. `length` is a size.
static fr_edge *zeros_like(fr_builder *b, fr_edge *x, fr_edge *length, ferrule_dtype dtype) {
    return FR_EMIT(b, OP_Expand, fr_emit_scalar(b, dtype, 0), FR_CONCAT(b, 0, fr_emit_dims(b, x, 0, 2), length));
}

// Conv needs the number of channels as an attribute, so this is for a constant weight. It also needs room for one
// window, so an empty input gets a column of zeros.
static fr_edge *convolve(fr_builder *b, fr_edge *samples, fr_edge *weight, fr_edge *bias, fr_edge *length,
                         int64_t channels, int64_t dilation) {
    ferrule_dtype dtype = samples ? samples->type.dtype : FERRULE_FLOAT32;
    fr_edge *missing = FR_EMIT(b, OP_Max, FR_EMIT(b, OP_Sub, FR_INTS(b, 1), length), FR_INTS(b, 0));
    fr_edge *padded = FR_CONCAT(b, 2, samples, zeros_like(b, samples, missing, dtype));
    fr_with_int(b, "group", channels);
    fr_with_ints(b, "dilations", &dilation, 1);
    fr_edge *y = FR_EMIT(b, OP_Conv, padded, weight, bias);
    return fr_emit_slice(b, y, 2, FR_INTS(b, 0), length);
}

// For any weight: the taps of each output are gathered into [batch, channels, length, taps].
static fr_edge *weigh_windows(fr_builder *b, fr_edge *samples, fr_edge *weight, fr_edge *bias, fr_edge *length,
                              int64_t dilation) {
    fr_edge *channels = fr_emit_size(b, samples, 1), *taps = fr_emit_size(b, weight, 2), *one = FR_INTS(b, 1);
    fr_edge *places = fr_emit_query_places(b, length, FR_EMIT(b, OP_Mul, fr_emit_range(b, taps), FR_INTS(b, dilation)));
    fr_edge *columns = FR_RESHAPE(b, weight, channels, taps, one);
    fr_with_int(b, "axis", 2);
    fr_edge *windows = FR_EMIT(b, OP_Gather, samples, places);
    fr_edge *y = FR_EMIT(b, OP_Squeeze, FR_EMIT(b, OP_MatMul, windows, columns), FR_INTS(b, 3));
    return bias ? FR_EMIT(b, OP_Add, y, FR_RESHAPE(b, bias, channels, one)) : y;
}

static fr_status causal_conv_expand(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, INPUT), work = fr_working_dtype(dtype);
    int64_t dilation = ferrule_node_int(node, "dilation", 1);
    fr_edge *x = node->inputs[INPUT], *given = node->inputs[WEIGHT], *past = fr_node_input(node, PAST_STATE);
    fr_edge *gaps = FR_EMIT(b, OP_Sub, fr_emit_size(b, given, 2), FR_INTS(b, 1));
    fr_edge *history = FR_EMIT(b, OP_Mul, gaps, FR_INTS(b, dilation));
    fr_edge *length = fr_emit_requirement(b, fr_emit_size(b, x, -1), fr_emit_has_rank(b, x, 3), "an input with 3 axes");
    if (past) {
        length = fr_emit_requirement(b, length, FR_EMIT(b, OP_Equal, fr_emit_size(b, past, -1), history),
                                     "a past_state of (taps - 1) * dilation samples");
    }
    fr_edge *samples = FR_CONCAT(b, 2, past ? past : zeros_like(b, x, history, dtype), x);
    fr_emit_result(b, node, 1, fr_emit_slice(b, samples, 2, length, FR_INTS(b, FR_TO_END)));

    samples = fr_emit_cast(b, samples, work);
    fr_edge *weight = fr_emit_cast(b, given, work), *bias = fr_emit_cast(b, fr_node_input(node, BIAS), work);
    bool has_channels = given->weight && given->shape.rank == 3 && given->shape.dims[0] > 0;
    fr_edge *y = has_channels ? convolve(b, samples, weight, bias, length, given->shape.dims[0], dilation)
                              : weigh_windows(b, samples, weight, bias, length, dilation);
    if (is_activated(node)) y = FR_EMIT(b, OP_Mul, y, FR_EMIT(b, OP_Sigmoid, y));
    fr_emit_result(b, node, 0, fr_emit_cast(b, y, dtype));
    return NULL;
}

FR_OPERATOR(CausalConvWithState, 27, FR_INPUTS(2, 4), .max_outputs = 2, .types = causal_conv_types,
            .expand = causal_conv_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"activation", ATTR_STRING}, {"dilation", ATTR_INT, .since = 29}));
