// What the `openvino` backend takes. Its C API cannot be asked, so this is a table, and it leaves out the cases in
// which OpenVINO's answer is not ONNX's. tests/python/test_vendors.py checks it against ONNX's own test cases.
#include <math.h>
#include <string.h>

#include "openvino.h"

#define INDICES (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))
#define BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define BOOLS FERRULE_BIT(FERRULE_BOOL)
#define ANY_TYPE (FLOATS | INDICES | BYTES | BOOLS)

// The positions of some optional inputs and outputs.
enum { LSTM_PEEPHOLES = 7, RESIZE_SIZES = 3, PAD_AXES = 3, ATTENTION_QK_OUTPUT = 3 };

// ---- Integers ----
//
// OpenVINO holds int64 in 32 bits, and does some integer operations in float32. Both are exact for small values.

#define EXACT_IN_FLOAT32 16777216.0
#define MOST_EDGES_VISITED 512

bool fr_openvino_is_data_input(const ferrule_node *node, size_t input) {
    if (fr_vendor_is(node, "ConstantOfShape Shape Size")) return false;
    return input == 0 ||
           !fr_vendor_is(node, "CumSum Expand Gather GatherElements GatherND ReduceMax ReduceMin ReduceProd "
                               "ReduceSum Reshape Slice Split Squeeze Tile Trilu Unsqueeze");
}

static double largest_in(const ferrule_weight *weight) {
    return fr_openvino_extremes(weight).largest;
}

// A bound on the edge's values if they follow from constants, truth values and sizes, with every size counted as 1.
// Infinite if they may come from the caller's data.
static double magnitude(const ferrule_edge *edge, int *visits_left) {
    static const char counts[] = "ArgMax ArgMin NonZero Shape Size";
    static const char never_grow[] =
        "Abs Cast Ceil Clip Concat CumSum Div Expand Flatten Floor Gather GatherElements GatherND Identity Max Min "
        "Mod Neg Range ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round Slice Split Sqrt Squeeze Tile "
        "Transpose Trilu Unsqueeze Where";
    const ferrule_node *node = ferrule_edge_producer(edge);
    if (ferrule_edge_dtype(edge) == FERRULE_BOOL || fr_vendor_is(node, counts)) return 1;
    if (!fr_openvino_type(ferrule_edge_dtype(edge)) || --*visits_left < 0) return INFINITY;
    if (ferrule_edge_is_constant(edge)) return largest_in(ferrule_edge_weight(edge));
    if (fr_vendor_is(node, "ConstantOfShape")) {
        const ferrule_attribute *value = ferrule_node_find_attribute(node, "value", FERRULE_ATTRIBUTE_TENSOR);
        return value ? largest_in(value->tensor) : 0;
    }
    bool multiplies = fr_vendor_is(node, "Mul"), adds = fr_vendor_is(node, "Add Sub");
    if (!multiplies && !adds && !fr_vendor_is(node, never_grow)) return INFINITY;
    double bound = multiplies;
    for (size_t i = 0; i < ferrule_node_input_count(node) && isfinite(bound); i++) {
        const ferrule_edge *input = ferrule_node_input(node, i);
        if (!input || !fr_openvino_is_data_input(node, i)) continue;
        double next = magnitude(input, visits_left);
        bound = multiplies ? bound * fmax(next, 1) : adds ? bound + next : fmax(bound, next);
    }
    return bound;
}

static bool is_small(const ferrule_edge *edge) {
    int visits_left = MOST_EDGES_VISITED;
    return edge && magnitude(edge, &visits_left) < EXACT_IN_FLOAT32;
}

static const char not_exact[] = "OpenVINO's integer arithmetic is not exact on values that may be large";

// ---- Checks ----

static bool is_usable(const ferrule_edge *edge) {
    return !edge || (ferrule_edge_kind(edge) == FERRULE_TENSOR && fr_openvino_type(ferrule_edge_dtype(edge)));
}

// Every converter's check ends with this one.
static const char *check_types(const ferrule_device *device, const ferrule_node *node) {
    bool usable = true;
    for (size_t i = 0; i < ferrule_node_input_count(node); i++) usable &= is_usable(ferrule_node_input(node, i));
    for (size_t i = 0; i < ferrule_node_output_count(node); i++) usable &= is_usable(ferrule_node_output(node, i));
    if (!usable) return "it has an input or output whose type OpenVINO does not compute in, or is not known";
    const char *reason = fr_vendor_check_opset(device, node);
    return reason ? reason : fr_openvino_check_constants(device, node);
}

// OpenVINO fuses integer arithmetic into the reduction before it, and then gets all but the first row wrong.
static bool follows_reduction_of_rows(const ferrule_node *node) {
    for (size_t i = 0; i < ferrule_node_input_count(node); i++) {
        const ferrule_edge *input = ferrule_node_input(node, i);
        const ferrule_node *producer = input ? ferrule_edge_producer(input) : NULL;
        if (!fr_vendor_is(producer, "ReduceMax ReduceMin ReduceProd ReduceSum")) continue;
        const ferrule_edge *reduced = ferrule_node_input(producer, 0);
        if (reduced && ferrule_edge_rank(reduced) != 1) return true;
    }
    return false;
}

static const char *check_arithmetic(const ferrule_device *device, const ferrule_node *node) {
    if (follows_reduction_of_rows(node)) return "OpenVINO miscomputes integer arithmetic straight after a reduction";
    return is_small(ferrule_node_output(node, 0)) ? check_types(device, node) : not_exact;
}

// A comparison in float32 is exact if either side is small, because rounding the other cannot carry it past that side.
static const char *check_comparison(const ferrule_device *device, const ferrule_node *node) {
    bool exact = is_small(ferrule_node_input(node, 0)) || is_small(ferrule_node_input(node, 1));
    return exact ? check_types(device, node) : not_exact;
}

// An int64 that is moved must fit 32 bits. This checks constants, and each run checks its inputs. INT64_MAX as the open
// end of a slice is harmless, because OpenVINO saturates constants.
static const char *check_movement(const ferrule_device *device, const ferrule_node *node) {
    for (size_t i = 0; i < ferrule_node_input_count(node); i++) {
        const ferrule_weight *weight = ferrule_edge_weight(ferrule_node_input(node, i));
        if (!weight || ferrule_weight_dtype(weight) != FERRULE_INT64) continue;
        if (fr_openvino_is_data_input(node, i) && largest_in(weight) > INT32_MAX) {
            return "it moves a constant that does not fit the 32 bits that OpenVINO keeps of an int64";
        }
    }
    return check_types(device, node);
}

static const char *check_constant_of_shape(const ferrule_device *device, const ferrule_node *node) {
    const ferrule_edge *output = ferrule_node_output(node, 0);
    bool is_int64 = output && ferrule_edge_dtype(output) == FERRULE_INT64;
    return is_int64 ? check_arithmetic(device, node) : check_types(device, node);
}

static const char *check_cast(const ferrule_device *device, const ferrule_node *node) {
    const char *reason = check_movement(device, node);
    if (reason || !ferrule_node_output(node, 0)) return reason;
    ferrule_dtype from = ferrule_edge_dtype(ferrule_node_input(node, 0)),
                  to = ferrule_edge_dtype(ferrule_node_output(node, 0));
    if (!(FERRULE_BIT(to) & (INDICES | BYTES)) || from == to || from == FERRULE_BOOL) return NULL;
    if (FERRULE_BIT(to) & BYTES) return "OpenVINO saturates where ONNX wraps round";
    return !(FERRULE_BIT(from) & FLOATS) || is_small(ferrule_node_input(node, 0)) ? NULL : not_exact;
}

static const char *check_quantised(const ferrule_device *device, const ferrule_node *node) {
    if (!strcmp(ferrule_device_precision(device), "f32")) {
        return "OpenVINO's quantised arithmetic is not exact, so it needs a lower `precision`";
    }
    return check_types(device, node);
}

static const char *check_pool(const ferrule_device *device, const ferrule_node *node) {
    size_t rank, stride_count, pad_count;
    const int64_t *kernel = ferrule_node_ints(node, "kernel_shape", &rank);
    const int64_t *strides = ferrule_node_ints(node, "strides", &stride_count);
    const int64_t *pads = ferrule_node_ints(node, "pads", &pad_count);
    for (size_t axis = 0; ferrule_node_int(node, "ceil_mode", 0) && axis < rank; axis++) {
        double reach = (axis < stride_count ? (double)strides[axis] : 1) +
                       (rank + axis < pad_count ? (double)pads[rank + axis] : 0);
        if (reach > (double)kernel[axis])
            return "with ceil_mode, OpenVINO may keep a window that starts past the input";
    }
    return check_types(device, node);
}

static bool has_text(const ferrule_node *node, const char *attribute, const char *text) {
    return !strcmp(ferrule_node_string(node, attribute, ""), text);
}

static const char *check_resize(const ferrule_device *device, const ferrule_node *node) {
    const char *mapping = "coordinate_transformation_mode";
    if (ferrule_node_int(node, "antialias", 0) || ferrule_node_int(node, "exclude_outside", 0) ||
        ferrule_node_find_attribute(node, "axes", FERRULE_ATTRIBUTE_INTS) ||
        strcmp(ferrule_node_string(node, "keep_aspect_ratio_policy", "stretch"), "stretch") != 0) {
        return "OpenVINO ignores antialias, exclude_outside, axes and keep_aspect_ratio_policy";
    }
    if (has_text(node, mapping, "tf_crop_and_resize") || has_text(node, mapping, "half_pixel_symmetric") ||
        (has_text(node, mapping, "align_corners") && !ferrule_node_input(node, RESIZE_SIZES))) {
        return "OpenVINO lacks this coordinate_transformation_mode, or computes it otherwise";
    }
    return check_types(device, node);
}

static const char *check_recurrent(const ferrule_device *device, const ferrule_node *node) {
    if (ferrule_node_input(node, LSTM_PEEPHOLES) || ferrule_node_int(node, "input_forget", 0)) {
        return "OpenVINO ignores peepholes and input_forget";
    }
    if (ferrule_node_find_attribute(node, "activations", FERRULE_ATTRIBUTE_STRINGS) ||
        ferrule_node_float(node, "clip", 0) != 0) {
        return "OpenVINO has only the default activations, unclipped";
    }
    return check_types(device, node);
}

static const char *check_expand(const ferrule_device *device, const ferrule_node *node) {
    const ferrule_weight *shape = ferrule_edge_weight(ferrule_node_input(node, 1));
    if (shape && fr_openvino_extremes(shape).minimum == 0) return "OpenVINO does not expand a size of 1 to 0";
    return check_movement(device, node);
}

static const char *check_pad(const ferrule_device *device, const ferrule_node *node) {
    if (has_text(node, "mode", "wrap")) return "OpenVINO cannot pad by wrapping";
    const ferrule_edge *given = ferrule_node_input(node, 1);
    const ferrule_weight *pads = ferrule_edge_weight(given);
    bool may_crop = given && (!pads || fr_openvino_extremes(pads).minimum < 0);
    size_t count;
    const int64_t *listed = ferrule_node_ints(node, "pads", &count);
    for (size_t i = 0; i < count; i++) may_crop |= listed[i] < 0;
    return may_crop ? "OpenVINO writes out of bounds if a pad is negative" : check_movement(device, node);
}

static const char *check_inference_only(const ferrule_device *device, const ferrule_node *node) {
    bool trains = ferrule_node_int(node, "training_mode", 0) || ferrule_node_output(node, 1);
    return trains ? "it is in training mode" : check_types(device, node);
}

static const char *check_attention(const ferrule_device *device, const ferrule_node *node) {
    if (ferrule_node_int(node, "left_window_size", -1) != -1 || ferrule_node_int(node, "right_window_size", -1) != -1)
        return "OpenVINO ignores windows";
    if (ferrule_node_output(node, ATTENTION_QK_OUTPUT)) return "OpenVINO computes qk_matmul_output otherwise";
    return check_types(device, node);
}

// For operators to which opsets 28 and 29 added what OpenVINO ignores or lacks.
static const char *check_older_form(const ferrule_device *device, const ferrule_node *node) {
    if (fr_vendor_is(node, "SpaceToDepth") && has_text(node, "mode", "CRD")) return "OpenVINO ignores its mode";
    if (has_text(node, "reduction", "mean")) return "OpenVINO lacks this reduction";
    if (fr_vendor_is(node, "Mod") && !ferrule_node_int(node, "fmod", 0)) return "OpenVINO has only fmod for floats";
    if (fr_vendor_is(node, "Gemm") && ferrule_node_input(node, 2) && ferrule_node_float(node, "beta", 1) == 0)
        return "OpenVINO may read C although beta is 0";
    return check_types(device, node);
}

// ---- The table ----

// The newest opset that the table has been tested at.
#define TESTED_OPSET 29
#define OLDEST_RELEASE "2026.0"

#define CONVERTER(since, types, checked_by, ...)                                                    \
    &(const ferrule_converter) {                                                                    \
        .size = sizeof(ferrule_converter), .min_opset = (since), .max_opset = TESTED_OPSET,         \
        .min_version = OLDEST_RELEASE, .dtypes = (types), .check = (checked_by), .ops = __VA_ARGS__ \
    }

#define ARITHMETIC "Abs Add Clip CumSum Div Max Min Mul Neg Range Sub"
#define REDUCTIONS "ReduceProd ReduceSum"
#define COMPARISONS "Equal Greater GreaterOrEqual Less LessOrEqual"
#define SECOND_INPUT FERRULE_BIT(1)

const ferrule_converter *const fr_openvino_converters[] = {
    CONVERTER(
        7, FLOATS, check_types,
        "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf "
        "IsNaN LeakyRelu Log Mean Mish Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
        "Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu " ARITHMETIC " " COMPARISONS),
    CONVERTER(7, FLOATS, check_types,
              "ArgMax ArgMin Conv ConvTranspose DepthToSpace Einsum GlobalAveragePool Hardmax "
              "InstanceNormalization LayerNormalization LogSoftmax LpNormalization LRN MatMul "
              "RMSNormalization RotaryEmbedding Softmax"),
    CONVERTER(7, FLOATS, check_older_form, "Gemm Mod ScatterElements ScatterND SpaceToDepth"),
    CONVERTER(7, FLOAT32, check_types, "Celu"),
    &(const ferrule_converter){.size = sizeof(ferrule_converter),
                               .ops = "MeanVarianceNormalization",
                               .min_opset = 9,
                               .max_opset = 28,
                               .min_version = OLDEST_RELEASE,
                               .dtypes = FLOATS,
                               .check = check_types},
    // ReduceMax, ReduceMin and GlobalMaxPool of floats are left out, because OpenVINO turns an infinite result into the
    // largest finite value.
    CONVERTER(7, FLOATS, check_types,
              "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare TopK " REDUCTIONS,
              .constant_inputs = SECOND_INPUT),
    CONVERTER(21, FLOATS, check_types, "GroupNormalization"),
    CONVERTER(9, FLOATS, check_inference_only, "BatchNormalization"),
    CONVERTER(7, FLOATS, check_pool, "AveragePool LpPool MaxPool"),
    CONVERTER(11, FLOATS, check_resize, "Resize"),
    CONVERTER(16, FLOATS, check_types, "GridSample", .ranks = FERRULE_BIT(4)),
    CONVERTER(7, FLOATS, check_recurrent, "GRU LSTM RNN"),
    CONVERTER(23, FLOATS, check_attention, "Attention"),

    CONVERTER(7, INDICES, check_arithmetic, "Mod " ARITHMETIC),
    CONVERTER(7, INDICES, check_arithmetic, "ReduceMax ReduceMin " REDUCTIONS, .constant_inputs = SECOND_INPUT),
    CONVERTER(7, INDICES, check_comparison, COMPARISONS),
    CONVERTER(7, BOOLS, check_types, "And Equal Not Or Xor"),
    CONVERTER(9, INDICES, check_constant_of_shape, "ConstantOfShape"),
    CONVERTER(7, ANY_TYPE, check_cast, "Cast"),

    CONVERTER(7, ANY_TYPE, check_movement,
              "Concat Flatten Gather GatherElements GatherND Identity NonZero Reshape Shape Size Slice Split "
              "Transpose Trilu Where"),
    CONVERTER(7, ANY_TYPE, check_movement, "Squeeze Tile Unsqueeze", .constant_inputs = SECOND_INPUT),
    CONVERTER(8, ANY_TYPE, check_expand, "Expand"),
    CONVERTER(7, ANY_TYPE, check_pad, "Pad", .constant_inputs = FERRULE_BIT(PAD_AXES)),

    CONVERTER(10, BYTES | FERRULE_BIT(FERRULE_INT32), check_types, "DequantizeLinear"),
    CONVERTER(10, FLOATS, check_quantised, "QuantizeLinear"),
    CONVERTER(10, BYTES, check_quantised, "ConvInteger MatMulInteger QLinearConv"),
    NULL,
};
