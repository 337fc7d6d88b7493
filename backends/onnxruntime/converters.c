// What the `onnxruntime` backend takes: a table of the common cases, and a probe for anything else. The table is that
// of the CPU provider, which runs whatever another provider leaves.
#include <string.h>

#include "onnxruntime.h"

#define FLOAT32 FERRULE_BIT(FERRULE_FLOAT32)
#define FLOATS (FLOAT32 | FERRULE_BIT(FERRULE_FLOAT16))
#define DOUBLES FERRULE_BIT(FERRULE_FLOAT64)
#define INDICES (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))
#define BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define BOOLS FERRULE_BIT(FERRULE_BOOL)
#define STRINGS FERRULE_BIT(FERRULE_STRING)
#define FLOAT6 (FERRULE_BIT(FERRULE_FLOAT6_E2M3) | FERRULE_BIT(FERRULE_FLOAT6_E3M2))
#define PACKED_INTEGERS \
    (FERRULE_BIT(FERRULE_INT2) | FERRULE_BIT(FERRULE_UINT2) | FERRULE_BIT(FERRULE_INT4) | FERRULE_BIT(FERRULE_UINT4))
#define ALL_FLOATS                                                                                                    \
    (FLOATS | DOUBLES | FLOAT6 | FERRULE_BIT(FERRULE_BFLOAT16) | FERRULE_BIT(FERRULE_FLOAT8_E4M3FN) |                 \
     FERRULE_BIT(FERRULE_FLOAT8_E4M3FNUZ) | FERRULE_BIT(FERRULE_FLOAT8_E5M2) | FERRULE_BIT(FERRULE_FLOAT8_E5M2FNUZ) | \
     FERRULE_BIT(FERRULE_FLOAT8_E8M0) | FERRULE_BIT(FERRULE_FLOAT4_E2M1))
#define NUMBERS (FLOATS | DOUBLES | INDICES)
#define COMMON_TYPES (NUMBERS | BYTES | BOOLS | STRINGS)

// Every release that we load has all the float32 kernels of this opset.
#define FULLY_SUPPORTED_OPSET 20
// The newest opset that the table has been tested at. Newer nodes are probed.
#define TESTED_OPSET 29

// The positions of some optional inputs and outputs.
enum { ATTENTION_QK_OUTPUT = 3, ATTENTION_KEY_LENGTHS = 6, CONV_WEIGHT_ZERO_POINT = 3 };

// `edge` may be NULL.
static bool holds(const ferrule_edge *edge, uint64_t dtypes) {
    return edge && FERRULE_BIT(fr_ort_element_type(edge)) & dtypes;
}

static bool has_dilations(const ferrule_node *node) {
    size_t count;
    const int64_t *dilations = ferrule_node_ints(node, "dilations", &count);
    while (count && dilations[count - 1] == 1) count--;
    return count;
}

// Cases that a probe would accept, but in which ONNX Runtime then fails, or gives an answer that is not ONNX's.
static const char *check_known_faults(const ferrule_node *node) {
    for (size_t i = 0; i < ferrule_node_input_count(node) || i < ferrule_node_output_count(node); i++) {
        if (holds(ferrule_node_input(node, i), FLOAT6) || holds(ferrule_node_output(node, i), FLOAT6))
            return "ONNX Runtime's C API has no 6-bit floats";
    }
    const ferrule_edge *input = ferrule_node_input(node, 0), *output = ferrule_node_output(node, 0);
    if (fr_vendor_is(node, "GRU LSTM") && holds(input, DOUBLES)) return "ONNX Runtime cannot run it in float64";
    if (!input || !output) return NULL;
    if (fr_vendor_is(node, "Attention") &&
        (ferrule_node_output(node, ATTENTION_QK_OUTPUT) || ferrule_node_input(node, ATTENTION_KEY_LENGTHS)))
        return "ONNX Runtime treats qk_matmul_output and nonpad_kv_seqlen otherwise";
    const ferrule_edge *zero =
        fr_vendor_is(node, "ConvInteger") ? ferrule_node_input(node, CONV_WEIGHT_ZERO_POINT) : NULL;
    if (zero && ferrule_edge_rank(zero) == 1 && ferrule_edge_dims(zero)[0] > 1)
        return "ONNX Runtime takes only one zero point here";
    bool pools = fr_vendor_is(node, "AveragePool LpPool MaxPool");
    if (pools && has_dilations(node) && !strncmp(ferrule_node_string(node, "auto_pad", ""), "SAME", 4))
        return "ONNX Runtime pads as if it had no dilations";
    size_t axes = 0;
    if (fr_vendor_is(node, "Col2Im") && has_dilations(node)) ferrule_node_ints(node, "dilations", &axes);
    if (axes && axes != 2) return "ONNX Runtime dilates the blocks wrongly, unless the image has two axes";
    if (fr_vendor_is(node, "Resize Upsample") && !holds(input, ALL_FLOATS) &&
        strcmp(ferrule_node_string(node, "mode", "nearest"), "nearest") != 0)
        return "ONNX Runtime interpolates integers otherwise";
    const int rank = ferrule_edge_rank(input);
    if (fr_vendor_is(node, "GridSample") && rank >= 0 && rank != 4 &&
        (rank != 5 || strstr(ferrule_node_string(node, "mode", ""), "cubic")))
        return "ONNX Runtime samples 2 axes, or 3 in any mode but cubic";
    if (fr_vendor_is(node, "Cast CastLike") && holds(input, ALL_FLOATS) && holds(output, PACKED_INTEGERS))
        return "ONNX Runtime rounds otherwise to integers of 2 and 4 bits";
    if (fr_vendor_is(node, "MaxUnpool") && rank > 5) return "ONNX Runtime unpools at most 3 axes";
    if (fr_vendor_is(node, "ReduceMax ReduceMin") && holds(input, BOOLS))
        return "ONNX Runtime cannot reduce an empty set of truth values";
    return NULL;
}

// The opset that the node will be written at, if it is of ONNX's own domain.
static int written_opset(const ferrule_device *device, const ferrule_node *node) {
    int opset = ferrule_node_opset(node), newest = fr_ort_max_opset(device);
    return newest && opset > newest ? newest : opset;
}

// Where the library is older than the model, a probe refuses new operators and attributes, but not new meanings.
static const char *check_without_probe(const ferrule_device *device, const ferrule_node *node) {
    const char *reason = fr_vendor_check_opset(device, node);
    if (reason) return reason;
    if (!*ferrule_node_domain(node) &&
        ferrule_node_meaning_at(node, written_opset(device, node)) == FERRULE_MEANING_CHANGED)
        return "ONNX Runtime knows only an older version of it";
    return check_known_faults(node);
}

static const char *check_by_probe(const ferrule_device *device, const ferrule_node *node) {
    const char *reason = check_without_probe(device, node);
    return reason ? reason : fr_ort_probe_node(device, node);
}

static bool is_tensor_of(const ferrule_edge *edge, uint64_t dtypes) {
    return holds(edge, dtypes) && ferrule_edge_kind(edge) == FERRULE_TENSOR;
}

// Which other types have kernels varies with the release and the opset, so those nodes are probed.
static const char *check_listed(const ferrule_device *device, const ferrule_node *node) {
    bool certain = written_opset(device, node) <= FULLY_SUPPORTED_OPSET &&
                   is_tensor_of(ferrule_node_input(node, 0), FLOAT32) &&
                   is_tensor_of(ferrule_node_output(node, 0), FLOAT32);
    for (size_t i = 1; i < ferrule_node_input_count(node); i++) {
        const ferrule_edge *input = ferrule_node_input(node, i);
        certain &= !input || is_tensor_of(input, FLOAT32 | INDICES);
    }
    return certain ? check_without_probe(device, node) : check_by_probe(device, node);
}

#define CONVERTER(since, types, names)                                                                      \
    &(const ferrule_converter) {                                                                            \
        .size = sizeof(ferrule_converter), .ops = (names), .min_opset = (since), .max_opset = TESTED_OPSET, \
        .dtypes = (types), .check = check_listed                                                            \
    }

// A forest's attributes are too large to load twice, so these are not probed.
#define ML_CONVERTER(types, names)                                                                                 \
    &(const ferrule_converter) {                                                                                   \
        .size = sizeof(ferrule_converter), .ops = (names), .domain = "ai.onnx.ml", .min_opset = 1, .max_opset = 4, \
        .dtypes = (types)                                                                                          \
    }

const ferrule_converter *const fr_ort_converters[] = {
    CONVERTER(7, FLOATS,
              "Acos Asin Atan AveragePool Conv ConvTranspose Elu GlobalAveragePool GlobalLpPool GlobalMaxPool GRU "
              "HardSigmoid Hardmax InstanceNormalization LeakyRelu LpPool LRN LSTM MaxPool MaxRoiPool Mean PRelu RNN "
              "Selu Softplus Softsign Tan"),
    CONVERTER(9, FLOATS, "Acosh Asinh Atanh Cosh Erf IsNaN MaxUnpool MeanVarianceNormalization Shrink Sinh"),
    CONVERTER(10, FLOATS, "IsInf NonMaxSuppression QuantizeLinear RoiAlign ThresholdedRelu"),
    CONVERTER(11, FLOATS, "Det DynamicQuantizeLinear Round"),
    CONVERTER(12, FLOATS, "Celu"),
    CONVERTER(14, FLOATS, "HardSwish"),
    CONVERTER(16, FLOATS, "GridSample"),
    CONVERTER(18, FLOATS, "Col2Im Mish"),
    CONVERTER(20, FLOATS, "AffineGrid Gelu"),
    CONVERTER(21, FLOATS, "GroupNormalization"),
    CONVERTER(23, FLOATS, "Attention RMSNormalization RotaryEmbedding"),
    CONVERTER(7, FLOATS | DOUBLES,
              "BatchNormalization Ceil Cos DepthToSpace Dropout Exp Floor Gemm Log LogSoftmax LpNormalization "
              "Reciprocal Relu Sigmoid Sin Softmax SpaceToDepth Sqrt Sum Tanh"),
    CONVERTER(17, FLOATS | DOUBLES, "DFT LayerNormalization STFT"),

    CONVERTER(7, NUMBERS,
              "Abs Add ArgMax ArgMin Clip Div Equal Greater Less MatMul Max Min Mul Neg Pad Pow ReduceL1 ReduceL2 "
              "ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare "
              "Sub TopK"),
    CONVERTER(9, NUMBERS, "ConstantOfShape EyeLike NonZero OneHot Sign TfIdfVectorizer"),
    CONVERTER(10, NUMBERS, "Mod Resize"),
    CONVERTER(11, NUMBERS, "CumSum Range Unique"),
    CONVERTER(12, NUMBERS, "Einsum GreaterOrEqual LessOrEqual"),
    CONVERTER(14, NUMBERS, "Trilu"),
    CONVERTER(7, BOOLS, "And Not Or Where Xor"),
    CONVERTER(10, BYTES | INDICES, "ConvInteger DequantizeLinear MatMulInteger QLinearConv QLinearMatMul"),
    CONVERTER(18, BYTES | INDICES, "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor"),

    CONVERTER(7, COMMON_TYPES,
              "Cast Concat Flatten Gather Identity Reshape Shape Size Slice Split Squeeze Tile Transpose Unsqueeze"),
    CONVERTER(8, COMMON_TYPES, "Expand"),
    CONVERTER(
        11, COMMON_TYPES,
        "Compress ConcatFromSequence GatherElements GatherND ReverseSequence ScatterElements ScatterND SequenceAt "
        "SequenceConstruct SequenceErase SequenceInsert SequenceLength SplitToSequence"),
    CONVERTER(15, COMMON_TYPES, "CastLike Optional OptionalGetElement OptionalHasElement"),
    CONVERTER(10, STRINGS, "StringNormalizer"),
    CONVERTER(20, STRINGS, "RegexFullMatch StringConcat StringSplit"),

    ML_CONVERTER(FLOAT32, "Binarizer LinearRegressor SVMRegressor ZipMap"),
    ML_CONVERTER(FLOAT32 | DOUBLES, "TreeEnsembleRegressor"),
    ML_CONVERTER(FLOAT32 | DOUBLES | INDICES,
                 "FeatureVectorizer LinearClassifier Normalizer Scaler SVMClassifier TreeEnsembleClassifier"),
    ML_CONVERTER(FLOAT32 | FERRULE_BIT(FERRULE_INT64), "Imputer"),
    ML_CONVERTER(FLOAT32 | DOUBLES | FERRULE_BIT(FERRULE_INT64) | STRINGS, "ArrayFeatureExtractor OneHotEncoder"),
    ML_CONVERTER(FERRULE_BIT(FERRULE_INT64) | STRINGS, "CategoryMapper"),

    // Ferrule would expand these composite operators. Naming them here keeps them whole for this backend.
    &(const ferrule_converter){
        .size = sizeof(ferrule_converter),
        .ops =
            "Attention BiasGelu DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization FastGelu FusedConv "
            "FusedGemm FusedMatMul Gelu GroupQueryAttention MatMulIntegerToFloat MatMulNBits MultiHeadAttention "
            "QAttention QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu "
            "QLinearMul QLinearSigmoid QLinearSoftmax QuickGelu RotaryEmbedding SkipLayerNormalization "
            "SkipSimplifiedLayerNormalization",
        .domain = "com.microsoft",
        .check = check_by_probe},
    &(const ferrule_converter){
        .size = sizeof(ferrule_converter), .ops = "*", .domain = "*", .priority = -1, .check = check_by_probe},
    NULL,
};
