// What the `openvino` backend takes. Its C API cannot be asked, so this is a table, and it leaves out the cases in
// which OpenVINO's answer is not ONNX's. tests/python/test_vendors.py holds it against ONNX's own test cases.
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "graph/element.h"
#include "openvino/openvino.h"
#include "ops/op.h"
#include "vendor/opset.h"

#define FLOAT32 FERRULE_BIT(FERRULE_FLOAT32)
#define FLOATS (FLOAT32 | FERRULE_BIT(FERRULE_FLOAT16))
#define INDICES (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))
#define BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define BOOLS FERRULE_BIT(FERRULE_BOOL)
#define ANY_TYPE (FLOATS | INDICES | BYTES | BOOLS)

// ---- Integers ----
//
// OpenVINO holds int64 in 32 bits, and does some integer operations in float32. Both are exact for small values.

#define EXACT_IN_FLOAT32 16777216.0
#define MOST_EDGES_VISITED 512

bool fr_openvino_is_data_input(const fr_node *node, int input) {
    static const fr_opcode first_only[] = {OP_CumSum,    OP_Expand,    OP_Gather,     OP_GatherElements, OP_GatherND,
                                           OP_ReduceMax, OP_ReduceMin, OP_ReduceProd, OP_ReduceSum,      OP_Reshape,
                                           OP_Slice,     OP_Split,     OP_Squeeze,    OP_Tile,           OP_Trilu,
                                           OP_Unsqueeze, OP_UNKNOWN};
    static const fr_opcode none[] = {OP_ConstantOfShape, OP_Shape, OP_Size, OP_UNKNOWN};
    return !fr_openvino_is_one_of(node, none) && (input == 0 || !fr_openvino_is_one_of(node, first_only));
}

static double largest_in(const fr_weight *weight) {
    return fr_openvino_extremes(weight).largest;
}

// A bound on the edge's values if they follow from constants, truth values and sizes, with every size counted as 1.
// Infinite if they may come from the caller's data.
static double magnitude(const fr_edge *edge, int *visits_left) {
    static const fr_opcode counts[] = {OP_ArgMax, OP_ArgMin, OP_NonZero, OP_Shape, OP_Size, OP_UNKNOWN};
    static const fr_opcode never_grow[] = {
        OP_Abs,        OP_Cast,      OP_Ceil,      OP_Clip,   OP_Concat,         OP_CumSum,    OP_Div,
        OP_Expand,     OP_Flatten,   OP_Floor,     OP_Gather, OP_GatherElements, OP_GatherND,  OP_Identity,
        OP_Max,        OP_Min,       OP_Mod,       OP_Neg,    OP_Range,          OP_ReduceMax, OP_ReduceMin,
        OP_ReduceProd, OP_ReduceSum, OP_Reshape,   OP_Round,  OP_Slice,          OP_Split,     OP_Sqrt,
        OP_Squeeze,    OP_Tile,      OP_Transpose, OP_Trilu,  OP_Unsqueeze,      OP_Where,     OP_UNKNOWN};
    const fr_node *node = edge->producer;
    if (edge->type.dtype == FERRULE_BOOL || fr_openvino_is_one_of(node, counts)) return 1;
    if (!fr_openvino_type(edge->type.dtype) || --*visits_left < 0) return INFINITY;
    if (edge->weight) return largest_in(edge->weight);
    if (fr_node_is(node, OP_ConstantOfShape)) {
        const fr_attribute *value = fr_node_attribute(node, "value", FR_ATTRIBUTE_TENSOR);
        return value ? largest_in(value->tensor) : 0;
    }
    bool multiplies = fr_node_is(node, OP_Mul), adds = fr_node_is(node, OP_Add) || fr_node_is(node, OP_Sub);
    if (!multiplies && !adds && !fr_openvino_is_one_of(node, never_grow)) return INFINITY;
    double bound = multiplies;
    for (int i = 0; i < node->input_count && isfinite(bound); i++) {
        if (!node->inputs[i] || !fr_openvino_is_data_input(node, i)) continue;
        double next = magnitude(node->inputs[i], visits_left);
        bound = multiplies ? bound * fmax(next, 1) : adds ? bound + next : fmax(bound, next);
    }
    return bound;
}

static bool is_small(const fr_edge *edge) {
    int visits_left = MOST_EDGES_VISITED;
    return edge && magnitude(edge, &visits_left) < EXACT_IN_FLOAT32;
}

static const char not_exact[] = "OpenVINO's integer arithmetic is not exact on values that may be large";

// ---- Checks ----

static const char *check_edges(fr_edge *const *edges, int count) {
    for (int i = 0; i < count; i++) {
        if (edges[i] && (edges[i]->type.kind != FERRULE_TENSOR || !fr_openvino_type(edges[i]->type.dtype))) {
            return "it has an input or output whose type OpenVINO does not compute in, or is not known";
        }
    }
    return NULL;
}

// Every converter's check ends with this one.
static const char *check_types(const ferrule_device *device, const fr_node *node) {
    const char *reason = check_edges(node->inputs, node->input_count);
    if (!reason) reason = check_edges(node->outputs, node->output_count);
    if (!reason) reason = fr_vendor_check_opset(device, node);
    return reason ? reason : fr_openvino_check_constants(device, node);
}

// OpenVINO fuses the two, and then gets all but the first row wrong.
static bool follows_reduction_of_rows(const fr_node *node) {
    static const fr_opcode reductions[] = {OP_ReduceMax, OP_ReduceMin, OP_ReduceProd, OP_ReduceSum, OP_UNKNOWN};
    for (int i = 0; i < node->input_count; i++) {
        const fr_node *producer = node->inputs[i] ? node->inputs[i]->producer : NULL;
        const fr_edge *reduced = fr_openvino_is_one_of(producer, reductions) ? fr_node_input(producer, 0) : NULL;
        if (reduced && reduced->shape.rank != 1) return true;
    }
    return false;
}

static const char *check_arithmetic(const ferrule_device *device, const fr_node *node) {
    if (follows_reduction_of_rows(node)) return "OpenVINO miscomputes integer arithmetic straight after a reduction";
    return is_small(node->outputs[0]) ? check_types(device, node) : not_exact;
}

// Rounding a large value cannot carry it past a small one.
static const char *check_comparison(const ferrule_device *device, const fr_node *node) {
    bool exact = is_small(fr_node_input(node, 0)) || is_small(fr_node_input(node, 1));
    return exact ? check_types(device, node) : not_exact;
}

// Inputs are checked when they arrive; constants here. The open end of a slice survives, since constants saturate.
static const char *check_movement(const ferrule_device *device, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input || !input->weight || input->type.dtype != FERRULE_INT64) continue;
        if (fr_openvino_is_data_input(node, i) && largest_in(input->weight) > INT32_MAX) {
            return "it moves a constant that does not fit the 32 bits that OpenVINO keeps of an int64";
        }
    }
    return check_types(device, node);
}

static const char *check_constant_of_shape(const ferrule_device *device, const fr_node *node) {
    bool is_int64 = node->outputs[0] && node->outputs[0]->type.dtype == FERRULE_INT64;
    return is_int64 ? check_arithmetic(device, node) : check_types(device, node);
}

static const char *check_cast(const ferrule_device *device, const fr_node *node) {
    const char *reason = check_movement(device, node);
    if (reason || !node->outputs[0]) return reason;
    ferrule_dtype from = node->inputs[0]->type.dtype, to = node->outputs[0]->type.dtype;
    if (!fr_dtype_is_integer(to) || from == to || from == FERRULE_BOOL) return NULL;
    if (FERRULE_BIT(to) & BYTES) return "OpenVINO saturates where ONNX wraps round";
    return !fr_dtype_is_float(from) || is_small(node->inputs[0]) ? NULL : not_exact;
}

static const char *check_quantised(const ferrule_device *device, const fr_node *node) {
    if (!strcmp(ferrule_device_precision(device), "f32")) {
        return "OpenVINO's quantised arithmetic is not exact, so it needs a lower `precision`";
    }
    return check_types(device, node);
}

static const char *check_pool(const ferrule_device *device, const fr_node *node) {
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

static bool has_text(const fr_node *node, const char *attribute, const char *text) {
    return !strcmp(ferrule_node_string(node, attribute, ""), text);
}

static const char *check_resize(const ferrule_device *device, const fr_node *node) {
    const char *mapping = "coordinate_transformation_mode";
    if (ferrule_node_int(node, "antialias", 0) || ferrule_node_int(node, "exclude_outside", 0) ||
        fr_node_attribute(node, "axes", FR_ATTRIBUTE_INTS) ||
        strcmp(ferrule_node_string(node, "keep_aspect_ratio_policy", "stretch"), "stretch") != 0) {
        return "OpenVINO ignores antialias, exclude_outside, axes and keep_aspect_ratio_policy";
    }
    if (has_text(node, mapping, "tf_crop_and_resize") || has_text(node, mapping, "half_pixel_symmetric") ||
        (has_text(node, mapping, "align_corners") && !fr_node_input(node, 3))) {
        return "OpenVINO lacks this coordinate_transformation_mode, or computes it otherwise";
    }
    return check_types(device, node);
}

static const char *check_recurrent(const ferrule_device *device, const fr_node *node) {
    if (fr_node_input(node, 7) || ferrule_node_int(node, "input_forget", 0)) {
        return "OpenVINO ignores peepholes and input_forget";
    }
    if (fr_node_attribute(node, "activations", FR_ATTRIBUTE_STRINGS) || ferrule_node_float(node, "clip", 0) != 0) {
        return "OpenVINO has only the default activations, unclipped";
    }
    return check_types(device, node);
}

static int64_t least_in(const fr_tensor *integers) {
    int64_t least = INT64_MAX;
    for (int64_t i = 0; i < fr_shape_count(&integers->shape); i++) least = fr_min(least, fr_get_int(integers, i));
    return least;
}

static const char *check_expand(const ferrule_device *device, const fr_node *node) {
    const fr_tensor *shape = fr_node_input(node, 1) ? fr_edge_tensor(node->inputs[1]) : NULL;
    return shape && !least_in(shape) ? "OpenVINO does not expand a size of 1 to 0" : check_movement(device, node);
}

static const char *check_pad(const ferrule_device *device, const fr_node *node) {
    if (has_text(node, "mode", "wrap")) return "OpenVINO cannot pad by wrapping";
    const fr_edge *given = fr_node_input(node, 1);
    const fr_tensor *pads = given ? fr_edge_tensor(given) : NULL;
    bool may_crop = given && (!pads || least_in(pads) < 0);
    size_t count;
    const int64_t *listed = ferrule_node_ints(node, "pads", &count);
    for (size_t i = 0; i < count; i++) may_crop |= listed[i] < 0;
    return may_crop ? "OpenVINO writes out of bounds if a pad is negative" : check_movement(device, node);
}

static const char *check_inference_only(const ferrule_device *device, const fr_node *node) {
    bool trains = ferrule_node_int(node, "training_mode", 0) || fr_node_output(node, 1);
    return trains ? "it is in training mode" : check_types(device, node);
}

static const char *check_attention(const ferrule_device *device, const fr_node *node) {
    if (ferrule_node_int(node, "left_window_size", -1) != -1 || ferrule_node_int(node, "right_window_size", -1) != -1)
        return "OpenVINO ignores windows";
    return fr_node_output(node, 3) ? "OpenVINO computes qk_matmul_output otherwise" : check_types(device, node);
}

// For operators to which opsets 28 and 29 added what OpenVINO ignores or lacks.
static const char *check_older_form(const ferrule_device *device, const fr_node *node) {
    if (fr_node_is(node, OP_SpaceToDepth) && has_text(node, "mode", "CRD")) return "OpenVINO ignores its mode";
    if (has_text(node, "reduction", "mean")) return "OpenVINO lacks this reduction";
    if (fr_node_is(node, OP_Mod) && !ferrule_node_int(node, "fmod", 0)) return "OpenVINO has only fmod for floats";
    if (fr_node_is(node, OP_Gemm) && fr_node_input(node, 2) && ferrule_node_float(node, "beta", 1) == 0)
        return "OpenVINO may read C although beta is 0";
    return check_types(device, node);
}

// ---- The table ----

#define CONVERTER(since, types, checked_by, ...)                                                           \
    &(const ferrule_converter) {                                                                           \
        .size = sizeof(ferrule_converter), .min_opset = (since), .max_opset = 29, .min_version = "2026.0", \
        .dtypes = (types), .check = (checked_by), .ops = __VA_ARGS__                                       \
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
                               .min_version = "2026.0",
                               .dtypes = FLOATS,
                               .check = check_types},
    // ReduceMax, ReduceMin and GlobalMaxPool of floats are left out: OpenVINO gives a finite value where infinity is
    // due.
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
    CONVERTER(7, ANY_TYPE, check_pad, "Pad", .constant_inputs = FERRULE_BIT(3)),

    CONVERTER(10, BYTES | FERRULE_BIT(FERRULE_INT32), check_types, "DequantizeLinear"),
    CONVERTER(10, FLOATS, check_quantised, "QuantizeLinear"),
    CONVERTER(10, BYTES, check_quantised, "ConvInteger MatMulInteger QLinearConv"),
    NULL,
};
