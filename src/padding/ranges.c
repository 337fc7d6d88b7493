// What range rules share: their operands, and the rounding and overflow of their results.
#include "padding/ranges.h"

#include "graph/element.h"

// Of a float's magnitude. It covers one rounding to float16, and the worst that a sum of 16,384 float32 terms can do.
#define ROUNDING 0x1p-10
#define BFLOAT16_ROUNDING 0x1p-7
#define FLOAT16_MAX 65504
#define FLOAT16_LEAST 0x1p-24

static fr_value_range plain(double value) {
    return (fr_value_range){value, value, .norm = fabs(value)};
}

fr_value_range fr_range_fault(fr_range_call *call, const char *cause) {
    if (!call->fault.node) call->fault = (fr_bounds_fault){call->node, cause};
    return plain(1);
}

fr_value_range fr_integer_range(ferrule_dtype dtype) {
    if (dtype == FERRULE_BOOL) return fr_range_between(0, 1);
    double count = ldexp(1, fr_dtype_bits(dtype)), low = fr_dtype_is_signed(dtype) ? -count / 2 : 0;
    return fr_range_between(low, low + count - 1);
}

double fr_row_width(const fr_range_call *call, const fr_edge *edge) {
    return (double)fr_shape_count(&edge->shape) / (double)(edge->token_set ? call->tokens : 1);
}

// ---- Operands ----

fr_status fr_summarise_elements(const fr_weight *weight, int64_t count, fr_weight_summary *summary) {
    fr_tensor tensor = {weight->tensor.dtype, {1, {count}}};
    FR_NEED(tensor.data = fr_alloc(1, fr_tensor_bytes(&tensor)));
    fr_status status = ferrule_weight_read(weight, 0, count, tensor.data);
    double low = INFINITY, high = -INFINITY, squares = 0, centre = fr_summary_centre(tensor.dtype);
    for (int64_t i = 0; i < count; i++) {
        double x = fr_get_real(&tensor, i);
        low = fmin(low, x);
        high = fmax(high, x);
        squares += (x - centre) * (x - centre);
    }
    *summary = (fr_weight_summary){low, high, .norm = sqrt(squares)};
    fr_free(tensor.data);
    return status;
}

fr_weight_summary fr_input_matrix(fr_range_call *call, int input, int64_t columns, bool is_transposed) {
    const fr_summariser *summariser = call->summariser;
    fr_weight_summary summary = {0};
    if (!call->status)
        call->status =
            summariser->summarise(summariser->context, call->node->inputs[input], columns, is_transposed, &summary);
    if (isfinite(summary.norm)) return summary;
    fr_range_fault(call, "has a weight that is huge, infinite or NaN");
    return (fr_weight_summary){0};
}

static fr_value_range constant_range(fr_range_call *call, int input) {
    const fr_edge *edge = call->node->inputs[input];
    double value;
    if (fr_edge_scalar(edge, &value))
        return isfinite(value) ? plain(value) : fr_range_fault(call, "has a constant that is not finite");
    if (!fr_shape_count(&edge->shape)) return plain(0);
    fr_weight_summary summary = fr_input_matrix(call, input, 0, false);
    return (fr_value_range){summary.low, summary.high, fr_summary_centre(edge->type.dtype), summary.norm};
}

fr_value_range fr_stored_range(fr_range_call *call, int input) {
    const fr_edge *edge = fr_node_input(call->node, input);
    if (!edge) return plain(0);
    if (edge->weight) return constant_range(call, input);
    if (!edge->token_set) return fr_range_fault(call, "has an operand that the run does not measure");
    const fr_value_range *range = &call->ranges[edge->id];
    if (!call->fault.node) call->fault = range->fault;
    return range->fault.node ? plain(1) : *range;
}

fr_value_range fr_input_range(fr_range_call *call, int input) {
    fr_value_range range = fr_stored_range(call, input);
    if (range.centre != 0) range.norm = fr_norm_about(range, plain(0), fr_row_width(call, call->node->inputs[input]));
    range.centre = 0;
    return range;
}

fr_value_range fr_broadcast_range(fr_range_call *call, int input) {
    fr_value_range range = fr_input_range(call, input);
    const fr_edge *edge = fr_node_input(call->node, input);
    if (edge) range.norm *= sqrt(fmax(1, fr_row_width(call, call->node->outputs[0]) / fr_row_width(call, edge)));
    return range;
}

// ---- Results ----

// An integer is never NaN, so one that is made from a doubtful value, or that wraps round, is just any of its type.
static fr_value_range as_integer(const fr_range_call *call, fr_value_range y, ferrule_dtype dtype) {
    fr_value_range all = fr_integer_range(dtype);
    y.low = floor(y.low);
    y.high = ceil(y.high);
    return !call->fault.node && y.low >= all.low && y.high <= all.high ? y : all;
}

// Rounding can make a number 0, but never changes its sign.
static double rounded_up(double x, double rounding, double least) {
    return x > 0 ? x * (1 + rounding) + least : fmin(0, x * (1 - rounding) + least);
}

static fr_value_range as_float(fr_range_call *call, fr_value_range y, ferrule_dtype dtype, double width) {
    bool is_float16 = dtype == FERRULE_FLOAT16;
    double rounding = dtype == FERRULE_BFLOAT16 ? BFLOAT16_ROUNDING : ROUNDING;
    double least = is_float16 ? FLOAT16_LEAST : FLT_MIN;
    double limit = (is_float16 ? FLOAT16_MAX : FLT_MAX) * (1 - rounding);
    if (!(y.low >= -limit && y.high <= limit))
        fr_range_fault(call, is_float16 ? "may overflow float16" : "may overflow");
    y.low = -rounded_up(-y.low, rounding, least);
    y.high = rounded_up(y.high, rounding, least);
    y.norm = y.norm * (1 + rounding) + least * sqrt(width);
    y.fault = call->fault;
    return y;
}

fr_value_range fr_range_of_result(fr_range_call *call, fr_value_range y, const fr_edge *output) {
    ferrule_dtype dtype = output->type.dtype;
    double width = fr_row_width(call, output);
    y = fr_dtype_is_float(dtype) ? as_float(call, y, dtype, width) : as_integer(call, y, dtype);
    y.norm = fmin(y.norm, fr_range_reach(y, y.centre) * sqrt(width));
    y.tokens = call->tokens;
    return y;
}
