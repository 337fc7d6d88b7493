// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear. They work in float32, as ONNX Runtime does.
#include "ops/nn/quantise.h"

#include <math.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

#define QUANTISED_TYPES                                                                                             \
    (FR_BYTES | FR_FLOAT8S | FERRULE_BIT(FERRULE_INT16) | FERRULE_BIT(FERRULE_UINT16) | FERRULE_BIT(FERRULE_INT4) | \
     FERRULE_BIT(FERRULE_UINT4) | FERRULE_BIT(FERRULE_INT2) | FERRULE_BIT(FERRULE_UINT2) |                          \
     FERRULE_BIT(FERRULE_FLOAT4_E2M1) | FERRULE_BIT(FERRULE_FLOAT6_E2M3) | FERRULE_BIT(FERRULE_FLOAT6_E3M2) |       \
     FERRULE_BIT(FERRULE_INT32))
#define SCALE_TYPES (FR_FLOATS | FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_FLOAT8_E8M0))

fr_status fr_quantisation_of(const fr_node *node, const fr_shape *x, const fr_shape *scale, fr_quantisation *layout) {
    *layout = (fr_quantisation){FR_PER_TENSOR, .outer = 1, .length = fr_shape_count(x), .inner = 1};
    int64_t block = ferrule_node_int(node, "block_size", 0);
    FR_CHECK_MODEL(block >= 0 && block <= FR_MAX_ELEMENTS, "'block_size' is out of range");
    if (scale->rank <= 1 && fr_shape_count(scale) == 1) return NULL;

    int axis;
    FR_TRY(fr_node_axis(node, 1, x->rank, &axis));
    *layout = (fr_quantisation){block ? FR_PER_BLOCK : FR_PER_AXIS, axis,          block,
                                fr_shape_span(x, 0, axis),          x->dims[axis], fr_shape_span(x, axis + 1, x->rank)};
    fr_shape needed = block ? *x : FR_SHAPE(x->dims[axis]);
    if (block) needed.dims[axis] = fr_ceil_div(x->dims[axis], block);
    FR_CHECK_INPUT(fr_shape_equal(scale, &needed), "the scale has shape %s, but needs %s for axis %d of %s",
                   fr_shape_text(scale).chars, fr_shape_text(&needed).chars, axis, fr_shape_text(x).chars);
    return NULL;
}

int64_t fr_quantise_value(float value, int64_t zero_point, ferrule_dtype dtype) {
    int64_t range = INT64_C(1) << fr_dtype_bits(dtype), lowest = fr_dtype_is_signed(dtype) ? -range / 2 : 0;
    double rounded = (double)rintf(value) + (double)zero_point;
    if (!(rounded > (double)lowest)) return lowest;
    return rounded < (double)(lowest + range) ? (int64_t)rounded : lowest + range - 1;
}

bool fr_is_byte_quantiser(const fr_node *node, fr_opcode op) {
    if (!fr_node_is(node, op) || !node->op || !node->outputs[0]) return false;
    bool quantises = op == OP_QuantizeLinear;
    const fr_edge *bytes = quantises ? node->outputs[0] : node->inputs[0];
    const fr_edge *floats = quantises ? node->inputs[0] : node->outputs[0];
    int64_t precision = ferrule_node_int(node, "precision", 0);
    return fr_edge_is_bytes(bytes) && floats->type.dtype == FERRULE_FLOAT32 &&
           (!precision || precision == FERRULE_FLOAT32) && node->inputs[1]->type.dtype == FERRULE_FLOAT32 &&
           node->inputs[1]->weight && (!fr_node_input(node, 2) || node->inputs[2]->weight);
}

bool fr_match_byte_quantiser(const fr_node *node, fr_opcode op, double *scale, double *zero) {
    *zero = 0;
    return fr_is_byte_quantiser(node, op) && fr_edge_scalar(node->inputs[1], scale) &&
           (!fr_node_input(node, 2) || fr_edge_scalar(node->inputs[2], zero));
}

static fr_status quantise_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(fr_expect_dtype(node, 0, FR_FLOATS | FERRULE_BIT(FERRULE_INT32)));
    FR_TRY(fr_expect_dtype(node, 1, SCALE_TYPES));
    ferrule_dtype dtype = fr_node_input(node, 2) ? fr_input_dtype(node, 2) : FERRULE_UINT8;
    if (ferrule_node_int(node, "output_dtype", 0))
        FR_TRY(fr_dtype_attribute(node, "output_dtype", dtype, QUANTISED_TYPES, &dtype));
    if (ferrule_node_int(node, "precision", 0))
        FR_TRY(fr_dtype_attribute(node, "precision", FERRULE_FLOAT32, FR_FLOATS, &(ferrule_dtype){0}));
    fr_set_output_dtype(node, 0, dtype);
    return fr_expect_dtype(node, 2, QUANTISED_TYPES & FERRULE_BIT(dtype));
}

static fr_status dequantise_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(fr_expect_dtype(node, 0, QUANTISED_TYPES));
    FR_TRY(fr_expect_dtype(node, 1, SCALE_TYPES));
    ferrule_dtype dtype = fr_dtype_in(fr_input_dtype(node, 1), FR_FLOATS) ? fr_input_dtype(node, 1) : FERRULE_FLOAT32;
    if (ferrule_node_int(node, "output_dtype", 0))
        FR_TRY(fr_dtype_attribute(node, "output_dtype", dtype, FR_FLOATS, &dtype));
    fr_set_output_dtype(node, 0, dtype);
    return fr_expect_dtype_of(node, 2, 0);
}

static fr_status linear_shapes(fr_call *call) {
    fr_quantisation layout;
    call->out[0].shape = call->in[0]->shape;
    FR_TRY(fr_quantisation_of(call->node, &call->in[0]->shape, &call->in[1]->shape, &layout));
    if (layout.granularity == FR_PER_TENSOR) return fr_input_is_single(call, 2);
    return fr_input_has_shape(call, 2, call->in[1]->shape);
}

// Converts one element, given its scale and zero point.
typedef void (*convert_fn)(const fr_call *call, int64_t index, float scale, double zero_point, const void *settings);

static fr_status convert_all(fr_call *call, convert_fn convert, const void *settings) {
    fr_quantisation q;
    FR_TRY(fr_quantisation_of(call->node, &call->in[0]->shape, &call->in[1]->shape, &q));
    double *scales = fr_reals(call, call->in[1]);
    double *zero_points = fr_reals_or_zeros(call, 2, fr_shape_count(&call->in[1]->shape));
    FR_NEED(scales && zero_points);
    for (int64_t outer = 0, index = 0; outer < q.outer; outer++) {
        for (int64_t along = 0; along < q.length; along++) {
            for (int64_t inner = 0; inner < q.inner; inner++, index++) {
                int64_t at = fr_scale_index(&q, outer, along, inner);
                convert(call, index, (float)scales[at], zero_points[at], settings);
            }
        }
    }
    return NULL;
}

typedef struct rounding {
    ferrule_dtype precision;
    bool saturate;
} rounding;

static float rounded_to(ferrule_dtype dtype, float value) {
    if (dtype != FERRULE_FLOAT16 && dtype != FERRULE_BFLOAT16) return value;
    uint16_t bits;
    fr_tensor element = {.dtype = dtype, .data = &bits};
    fr_set_real(&element, 0, value);
    return (float)fr_get_real(&element, 0);
}

static void quantise_one(const fr_call *call, int64_t index, float scale, double zero_point, const void *settings) {
    const rounding *how = settings;
    const fr_tensor *y = &call->out[0];
    float x = rounded_to(how->precision, (float)fr_get_real(call->in[0], index));
    float quotient = rounded_to(how->precision, x / rounded_to(how->precision, scale));
    if (fr_dtype_is_integer(y->dtype))
        fr_set_int(y, index, fr_quantise_value(quotient, (int64_t)zero_point, y->dtype));
    else if (how->saturate)
        fr_set_real(y, index, quotient + zero_point);
    else
        fr_set_real_unsaturated(y, index, quotient + zero_point);
}

static fr_status quantise_evaluate(fr_call *call) {
    rounding how = {(ferrule_dtype)ferrule_node_int(call->node, "precision", 0),
                    ferrule_node_int(call->node, "saturate", 1)};
    return convert_all(call, quantise_one, &how);
}

static void dequantise_one(const fr_call *call, int64_t index, float scale, double zero_point, const void *settings) {
    (void)settings;
    fr_set_real(&call->out[0], index, (float)(fr_get_real(call->in[0], index) - zero_point) * scale);
}

static fr_status dequantise_evaluate(fr_call *call) {
    return convert_all(call, dequantise_one, NULL);
}

static fr_status dynamic_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_UINT8);
    fr_set_output_dtype(node, 1, FERRULE_FLOAT32);
    fr_set_output_dtype(node, 2, FERRULE_UINT8);
    return fr_expect_dtype(node, 0, FERRULE_BIT(FERRULE_FLOAT32));
}

static fr_status dynamic_shapes(fr_call *call) {
    call->out[0].shape = call->in[0]->shape;
    return NULL;
}

static fr_status dynamic_evaluate(fr_call *call) {
    const float *x = call->in[0]->data;
    int64_t count = fr_shape_count(&call->in[0]->shape);
    float least = 0, greatest = 0;
    for (int64_t i = 0; i < count; i++) {
        least = x[i] < least ? x[i] : least;
        greatest = x[i] > greatest ? x[i] : greatest;
    }
    float scale = greatest == least ? 1 : (greatest - least) / 255;
    int64_t zero_point = fr_quantise_value(-least / scale, 0, FERRULE_UINT8);
    uint8_t *y = call->out[0].data;
    for (int64_t i = 0; i < count && fr_call_output(call, 0); i++)
        y[i] = (uint8_t)fr_quantise_value(x[i] / scale, zero_point, FERRULE_UINT8);
    if (fr_call_output(call, 1)) fr_set_real(&call->out[1], 0, scale);
    if (fr_call_output(call, 2)) fr_set_int(&call->out[2], 0, zero_point);
    return NULL;
}

static uint32_t quantised_axis(const fr_call *call) {
    if (ferrule_node_int(call->node, "block_size", 0)) return UINT32_MAX;
    return fr_shape_count(&call->in[1]->shape) == 1 ? 0 : fr_only_axis(fr_call_axis(call, 1));
}

#define QUANTISE                                                                                   \
    FR_INPUTS(2, 3), .flags = FR_OP_EXACT_TYPES, .types = quantise_types, .shapes = linear_shapes, \
                     .evaluate = quantise_evaluate, .mixed_axes = quantised_axis
#define DEQUANTISE                                                                                   \
    FR_INPUTS(2, 3), .flags = FR_OP_EXACT_TYPES, .types = dequantise_types, .shapes = linear_shapes, \
                     .evaluate = dequantise_evaluate, .mixed_axes = quantised_axis

FR_OPERATOR(QuantizeLinear, 10, QUANTISE,
            FR_ATTRIBUTES({"axis", ATTR_INT, .since = 13}, {"saturate", ATTR_SWITCH, .since = 19},
                          {"block_size", ATTR_INT, .since = 21}, {"output_dtype", ATTR_INT, .since = 21},
                          {"precision", ATTR_INT, .since = 23}),
            FR_HISTORY({13, FR_EXTENDED}));
FR_OPERATOR(DequantizeLinear, 10, DEQUANTISE,
            FR_ATTRIBUTES({"axis", ATTR_INT, .since = 13}, {"block_size", ATTR_INT, .since = 21},
                          {"output_dtype", ATTR_INT, .since = 23}),
            FR_HISTORY({13, FR_EXTENDED}));
FR_OPERATOR(MS_QuantizeLinear, 1, QUANTISE, FR_ATTRIBUTES({"axis", ATTR_INT}));
FR_OPERATOR(MS_DequantizeLinear, 1, DEQUANTISE, FR_ATTRIBUTES({"axis", ATTR_INT}));
FR_OPERATOR(DynamicQuantizeLinear, 11, FR_INPUTS(1, 1), .max_outputs = 3, .types = dynamic_types,
            .shapes = dynamic_shapes, .evaluate = dynamic_evaluate);
