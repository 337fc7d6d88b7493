// What the `onnxruntime` backend takes: a table of the common cases, and a trial of anything else. The table is that
// of the CPU provider, which runs whatever another provider leaves.
#include <string.h>

#include "onnxruntime/onnxruntime.h"
#include "ops/op.h"

#define FLOAT32 FERRULE_BIT(FERRULE_FLOAT32)
#define FLOATS (FLOAT32 | FERRULE_BIT(FERRULE_FLOAT16))
#define DOUBLES FERRULE_BIT(FERRULE_FLOAT64)
#define INDICES (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))
#define BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define BOOLS FERRULE_BIT(FERRULE_BOOL)
#define STRINGS FERRULE_BIT(FERRULE_STRING)
#define NUMBERS (FLOATS | DOUBLES | INDICES)
#define COMMON_TYPES (NUMBERS | BYTES | BOOLS | STRINGS)

// Every release that we load has all the float32 kernels of this opset.
#define SETTLED_OPSET 20

static bool has_narrow_type(fr_edge *const *edges, int count, int least_bits, int most_bits) {
    for (int i = 0; i < count; i++) {
        if (!edges[i]) continue;
        const fr_type *type = &edges[i]->type;
        while (type->item) type = type->item;
        int bits = type->dtype && type->dtype != FERRULE_STRING ? fr_dtype_bits(type->dtype) : 0;
        if (bits >= least_bits && bits <= most_bits) return true;
    }
    return false;
}

static bool has_dilations(const fr_node *node) {
    size_t count;
    const int64_t *dilations = ferrule_node_ints(node, "dilations", &count);
    while (count && dilations[count - 1] == 1) count--;
    return count;
}

// Cases for which it makes a kernel, and then fails or answers otherwise than ONNX does.
static const char *check_known_faults(const fr_node *node) {
    if (has_narrow_type(node->inputs, node->input_count, 6, 6) ||
        has_narrow_type(node->outputs, node->output_count, 6, 6))
        return "ONNX Runtime's C API has no 6-bit floats";
    const fr_edge *input = fr_node_input(node, 0), *output = fr_node_output(node, 0);
    if (!input || !output) return NULL;
    if (fr_node_is(node, OP_Attention) && (fr_node_output(node, 3) || fr_node_input(node, 6)))
        return "ONNX Runtime treats qk_matmul_output and nonpad_kv_seqlen otherwise";
    const fr_edge *zero = fr_node_is(node, OP_ConvInteger) ? fr_node_input(node, 3) : NULL;
    if (zero && zero->shape.rank == 1 && zero->shape.dims[0] > 1) return "ONNX Runtime takes only one zero point here";
    bool pools = fr_node_is(node, OP_AveragePool) || fr_node_is(node, OP_LpPool) || fr_node_is(node, OP_MaxPool);
    if (pools && has_dilations(node) && !strncmp(ferrule_node_string(node, "auto_pad", ""), "SAME", 4))
        return "ONNX Runtime pads as if it had no dilations";
    if ((fr_node_is(node, OP_Cast) || fr_node_is(node, OP_CastLike)) && fr_dtype_is_float(input->type.dtype) &&
        fr_dtype_is_integer(output->type.dtype) && has_narrow_type(node->outputs, 1, 2, 4))
        return "ONNX Runtime rounds otherwise to integers of 2 and 4 bits";
    if (fr_node_is(node, OP_MaxUnpool) && input->shape.rank > 5) return "ONNX Runtime unpools at most 3 axes";
    if ((fr_node_is(node, OP_ReduceMax) || fr_node_is(node, OP_ReduceMin)) && input->type.dtype == FERRULE_BOOL)
        return "ONNX Runtime cannot reduce an empty set of truth values";
    return NULL;
}

// A seeded stream belongs to our session. One inside an engine would start again whenever that was built again.
static const char *check_seed(const fr_node *node) {
    static const fr_opcode draws[] = {OP_Bernoulli,        OP_Multinomial,   OP_RandomNormal,
                                      OP_RandomNormalLike, OP_RandomUniform, OP_RandomUniformLike};
    bool is_seeded =
        fr_node_is(node, OP_Dropout) && fr_node_input(node, 2) && fr_node_attribute(node, "seed", FR_ATTRIBUTE_INT);
    for (size_t i = 0; i < FR_COUNT_OF(draws); i++)
        is_seeded |= fr_node_is(node, draws[i]) && fr_node_attribute(node, "seed", FR_ATTRIBUTE_FLOAT);
    return is_seeded && node->op ? "it draws from a seeded stream, which the session keeps" : NULL;
}

static const char *check_without_trial(const ferrule_device *device, const fr_node *node) {
    const char *reason = fr_ort_check_opset(device, node);
    if (!reason) reason = check_seed(node);
    return reason ? reason : check_known_faults(node);
}

static const char *check_by_trial(const ferrule_device *device, const fr_node *node) {
    const char *reason = check_without_trial(device, node);
    return reason ? reason : fr_ort_try_node(device, node);
}

static bool is_tensor_of(const fr_edge *edge, uint64_t dtypes) {
    return edge && edge->type.kind == FERRULE_TENSOR && FERRULE_BIT(edge->type.dtype) & dtypes;
}

// Which other types have kernels varies with the release and the opset, so those nodes are tried.
static const char *check_listed(const ferrule_device *device, const fr_node *node) {
    bool certain = fr_ort_opset(device, node) <= SETTLED_OPSET && is_tensor_of(fr_node_input(node, 0), FLOAT32) &&
                   is_tensor_of(fr_node_output(node, 0), FLOAT32);
    for (int i = 1; i < node->input_count; i++) {
        certain &= !node->inputs[i] || is_tensor_of(node->inputs[i], FLOAT32 | INDICES);
    }
    return certain ? check_without_trial(device, node) : check_by_trial(device, node);
}

#define CONVERTER(since, types, names)                                                                         \
    &(const ferrule_converter) {                                                                               \
        .size = sizeof(ferrule_converter), .ops = (names), .min_opset = (since), .max_opset = FR_NEWEST_OPSET, \
        .dtypes = (types), .check = check_listed                                                               \
    }

// A forest's attributes are too large to load twice, so these are not tried.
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

    // Naming an operator keeps it whole for this backend, where Ferrule could expand it.
    &(const ferrule_converter){
        .size = sizeof(ferrule_converter),
        .ops =
            "Attention BiasGelu DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization FastGelu FusedConv "
            "FusedGemm FusedMatMul Gelu GroupQueryAttention MatMulIntegerToFloat MatMulNBits MultiHeadAttention "
            "QAttention QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu "
            "QLinearMul QLinearSigmoid QLinearSoftmax QuickGelu RotaryEmbedding SkipLayerNormalization "
            "SkipSimplifiedLayerNormalization",
        .domain = FR_MICROSOFT,
        .check = check_by_trial},
    &(const ferrule_converter){
        .size = sizeof(ferrule_converter), .ops = "*", .domain = "*", .priority = -1, .check = check_by_trial},
    NULL,
};
