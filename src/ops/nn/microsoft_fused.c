// The float operators that ONNX Runtime's optimisers fuse, taken apart again for backends to fuse their own way.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/normalise.h"
#include "ops/window.h"

enum { ERF, TANH };
enum { CENTRED, UNCENTRED };

static fr_status gelu_expand(fr_builder *b, fr_node *node) {
    fr_edge *x = fr_emit_add_optional(b, node->inputs[0], fr_node_input(node, 1));
    if (node->op->variant == TANH) fr_with_string(b, "approximate", "tanh");
    fr_emit_result(b, node, 0, FR_EMIT(b, OP_Gelu, x));
    return NULL;
}

static fr_status quick_gelu_expand(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, 0), work = fr_working_dtype(dtype);
    float alpha = ferrule_node_float(node, "alpha", 1.702f);
    fr_edge *x = fr_emit_cast(b, node->inputs[0], work);
    fr_edge *gate = FR_EMIT(b, OP_Sigmoid, alpha == 1 ? x : FR_EMIT(b, OP_Mul, x, fr_emit_scalar(b, work, alpha)));
    fr_emit_result(b, node, 0, fr_emit_cast(b, FR_EMIT(b, OP_Mul, x, gate), dtype));
    return NULL;
}

static fr_edge *working_input(fr_builder *b, const fr_node *node, int input, ferrule_dtype dtype) {
    return fr_emit_cast(b, fr_node_input(node, input), fr_working_dtype(dtype));
}

static fr_status skip_types(fr_node *node, fr_arena *arena) {
    FR_TRY(fr_types_all_floats(node, arena));
    for (int i = 1; i <= 2; i++) fr_set_output_dtype(node, i, FERRULE_FLOAT32);
    return NULL;
}

// The optional statistics are computed apart from the norm, so that backends can still fuse the norm. Without centring,
// the mean is 0.
static void emit_statistics(fr_builder *b, fr_node *node, fr_edge *sum, float epsilon) {
    bool centred = node->op->variant == CENTRED;
    fr_edge *mean = centred ? FR_EMIT(b, OP_ReduceMean, sum, FR_INTS(b, -1))
                            : FR_EMIT(b, OP_Expand, fr_emit_scalar(b, FERRULE_FLOAT32, 0),
                                      FR_CONCAT(b, 0, fr_emit_dims(b, sum, 0, -1), FR_INTS(b, 1)));
    fr_edge *factors = fr_emit_inverse_rms(b, centred ? FR_EMIT(b, OP_Sub, sum, mean) : sum, epsilon);
    fr_emit_result(b, node, 1, fr_emit_cast(b, mean, FERRULE_FLOAT32));
    fr_emit_result(b, node, 2, fr_emit_cast(b, factors, FERRULE_FLOAT32));
}

static fr_status skip_expand(fr_builder *b, fr_node *node) {
    enum { INPUT, SKIP, GAMMA, BETA };
    bool centred = node->op->variant == CENTRED;
    ferrule_dtype dtype = fr_input_dtype(node, INPUT);
    fr_edge *biased =
        fr_emit_add_optional(b, working_input(b, node, INPUT, dtype), working_input(b, node, BETA + centred, dtype));
    fr_edge *sum = FR_EMIT(b, OP_Add, biased, working_input(b, node, SKIP, dtype));
    fr_edge *operands[] = {sum, working_input(b, node, GAMMA, dtype), working_input(b, node, BETA, dtype)};
    float epsilon = ferrule_node_float(node, "epsilon", 1e-12f);
    if (fr_output_is_used(node, 1) || fr_output_is_used(node, 2)) emit_statistics(b, node, sum, epsilon);
    fr_with_float(b, "epsilon", epsilon);
    fr_edge *y = fr_emit_edge(b, centred ? OP_LayerNormalization : OP_RMSNormalization, operands, 2 + centred);
    fr_emit_result(b, node, 0, fr_emit_cast(b, y, dtype));
    fr_emit_result(b, node, 3, fr_emit_cast(b, sum, dtype));
    return NULL;
}

enum { E_WORDS, E_SEGMENTS, E_WORD_TABLE, E_POSITION_TABLE, E_SEGMENT_TABLE, E_GAMMA, E_BETA, E_MASK, E_POSITIONS };
// The quantised form has no positions. A scale for each of the five weights follows the mask, and then a zero point.
enum { E_WEIGHTS = E_MASK - E_WORD_TABLE, E_SCALES = E_MASK + 1, E_ZERO_POINTS = E_SCALES + E_WEIGHTS };

static fr_status embed_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_CHECK_MODEL(node->input_count > E_BETA && node->inputs[E_WORD_TABLE] && node->inputs[E_POSITION_TABLE] &&
                       node->inputs[E_GAMMA] && !node->inputs[E_SEGMENTS] == !node->inputs[E_SEGMENT_TABLE],
                   "an embedding table, 'segment_ids' or 'gamma' is missing");
    for (int i = 0; i < 3; i++)
        fr_set_output_dtype(node, i, i == 1 ? FERRULE_INT32 : fr_input_dtype(node, E_WORD_TABLE));
    uint32_t integers = FR_INPUT(E_WORDS) | FR_INPUT(E_SEGMENTS) | FR_INPUT(E_MASK) | FR_INPUT(E_POSITIONS);
    FR_TRY(fr_inputs_among(node, integers, FR_INDICES));
    return fr_inputs_alike(node, ~integers, FR_FLOATS);
}

static fr_status quantised_embed_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_CHECK_MODEL(node->input_count == E_ZERO_POINTS + E_WEIGHTS, "it needs %d inputs", E_ZERO_POINTS + E_WEIGHTS);
    uint32_t bytes = 0, scales = 0;
    for (int i = 0; i < E_WEIGHTS; i++) {
        bool is_needed = E_WORD_TABLE + i != E_SEGMENT_TABLE || node->inputs[E_SEGMENTS];
        FR_CHECK_MODEL(!is_needed || (node->inputs[E_WORD_TABLE + i] && node->inputs[E_SCALES + i] &&
                                      node->inputs[E_ZERO_POINTS + i]),
                       "a weight, its scale or its zero point is missing");
        bytes |= FR_INPUT(E_WORD_TABLE + i) | FR_INPUT(E_ZERO_POINTS + i);
        scales |= FR_INPUT(E_SCALES + i);
    }
    fr_set_output_dtype(node, 0, FERRULE_FLOAT32);
    fr_set_output_dtype(node, 1, FERRULE_INT32);
    FR_TRY(fr_inputs_among(node, ~(bytes | scales), FR_INDICES));
    FR_TRY(fr_inputs_among(node, scales, FERRULE_BIT(FERRULE_FLOAT32)));
    return fr_inputs_alike(node, bytes, FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8));
}

// How many tokens of each row the mask keeps; zeros without a mask.
static fr_edge *mask_lengths(fr_builder *b, const fr_node *node) {
    fr_edge *mask = fr_node_input(node, E_MASK);
    if (!mask)
        return FR_EMIT(b, OP_Expand, fr_emit_scalar(b, FERRULE_INT32, 0), fr_emit_size(b, node->inputs[E_WORDS], 0));
    fr_edge *kept = FR_EMIT(b, OP_Equal, mask, fr_emit_scalar(b, mask->type.dtype, 1)), *axis = FR_INTS(b, 1);
    fr_edge *ones = fr_emit_cast(b, kept, FERRULE_FLOAT32); // more backends sum floats than integers
    fr_with_int(b, "keepdims", 0);
    return fr_emit_cast(b, FR_EMIT(b, OP_ReduceSum, ones, axis), FERRULE_INT32);
}

// Makes floats of `elements`, which are those of the weight at the input `index`, or some of its rows.
static fr_edge *embedding_floats(fr_builder *b, const fr_node *node, int index, fr_edge *elements) {
    if (!fr_node_is(node, OP_MS_QEmbedLayerNormalization))
        return fr_emit_cast(b, elements, fr_working_dtype(fr_input_dtype(node, E_WORD_TABLE)));
    fr_edge *const *parameters = node->inputs + index - E_WORD_TABLE;
    return FR_EMIT(b, OP_DequantizeLinear, elements, parameters[E_SCALES], parameters[E_ZERO_POINTS]);
}

static fr_status embed_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    bool is_quantised = fr_node_is(node, OP_MS_QEmbedLayerNormalization);
    ferrule_dtype dtype = is_quantised ? FERRULE_FLOAT32 : fr_input_dtype(node, E_WORD_TABLE);
    fr_edge *positions = is_quantised ? NULL : fr_node_input(node, E_POSITIONS), *sum = NULL;
    fr_edge *indices[] = {in[E_WORDS], positions ? positions : fr_emit_range(b, fr_emit_size(b, in[E_WORDS], 1)),
                          in[E_SEGMENTS]};
    for (int i = 0; i < 3 && indices[i]; i++) {
        fr_edge *rows =
            embedding_floats(b, node, E_WORD_TABLE + i, FR_EMIT(b, OP_Gather, in[E_WORD_TABLE + i], indices[i]));
        sum = sum ? FR_EMIT(b, OP_Add, sum, rows) : rows;
    }
    fr_edge *gamma = embedding_floats(b, node, E_GAMMA, in[E_GAMMA]);
    fr_edge *beta = embedding_floats(b, node, E_BETA, in[E_BETA]);
    fr_with_float(b, "epsilon", ferrule_node_float(node, "epsilon", 1e-12f));
    fr_emit_result(b, node, 0, fr_emit_cast(b, FR_EMIT(b, OP_LayerNormalization, sum, gamma, beta), dtype));
    fr_emit_result(b, node, 1, mask_lengths(b, node));
    fr_emit_result(b, node, 2, fr_emit_cast(b, sum, dtype));
    return NULL;
}

// Moves the first axis to just before the last.
static fr_edge *batch_to_front(fr_builder *b, fr_edge *x) {
    fr_edge *first = fr_emit_size(b, x, 0), *last = fr_emit_size(b, x, -1);
    fr_edge *moved =
        FR_TRANSPOSE(b, FR_RESHAPE(b, x, first, fr_emit_span(b, x, 1, -2), fr_emit_size(b, x, -2), last), 1, 2, 0, 3);
    return FR_RESHAPE(b, moved, fr_emit_dims(b, x, 1, -1), first, last);
}

// A vector stays as it is.
static fr_edge *swap_last_axes(fr_builder *b, fr_edge *x) {
    if (x && x->weight && x->shape.rank == 2) return FR_TRANSPOSE(b, x, 1, 0);
    fr_edge *last = fr_emit_size(b, x, -1);
    fr_edge *four_axes =
        FR_RESHAPE(b, x, fr_emit_span(b, x, 0, -3), fr_emit_span(b, x, -3, -2), fr_emit_span(b, x, -2, -1), last);
    return FR_RESHAPE(b, FR_TRANSPOSE(b, four_axes, 0, 1, 3, 2), fr_emit_dims(b, x, 0, -2), last,
                      fr_emit_dims(b, x, -2, -1));
}

static fr_status matmul_expand(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, 0), work = fr_working_dtype(dtype);
    float alpha = ferrule_node_float(node, "alpha", 1);
    fr_edge *operands[2];
    for (int i = 0; i < 2; i++) {
        // A 16-bit product might overflow before it is scaled.
        operands[i] = fr_emit_cast(b, node->inputs[i], alpha == 1 ? dtype : work);
        if (ferrule_node_int(node, i ? "transBatchB" : "transBatchA", 0)) operands[i] = batch_to_front(b, operands[i]);
        if (ferrule_node_int(node, i ? "transB" : "transA", 0)) operands[i] = swap_last_axes(b, operands[i]);
    }
    fr_edge *y = fr_emit_edge(b, OP_MatMul, operands, 2);
    if (alpha != 1) y = FR_EMIT(b, OP_Mul, y, fr_emit_scalar(b, work, alpha));
    fr_emit_result(b, node, 0, fr_emit_cast(b, y, dtype));
    return NULL;
}

// FusedConv lists an activation's parameters, and FusedGemm names them.
static fr_status emit_activated(fr_builder *b, fr_node *node, fr_edge *x) {
    static const struct {
        fr_opcode op;
        const char *parameters[2];
    } activations[] = {
        {OP_Relu},
        {OP_Tanh},
        {OP_Sigmoid},
        {OP_Softplus},
        {OP_Softsign},
        {OP_HardSwish},
        {OP_LeakyRelu, {"alpha"}},
        {OP_Elu, {"alpha"}},
        {OP_ThresholdedRelu, {"alpha"}},
        {OP_HardSigmoid, {"alpha", "beta"}},
        {OP_Selu, {"alpha", "gamma"}},
    };
    const char *op = ferrule_node_string(node, "activation", "");
    size_t count = 0, which = 0;
    const float *listed = ferrule_node_floats(node, "activation_params", &count);
    if (strcmp(op, fr_opcode_name(OP_Clip)) == 0 && count == 2) {
        ferrule_dtype dtype = fr_input_dtype(node, 0);
        x = FR_EMIT(b, OP_Clip, x, fr_emit_scalar(b, dtype, listed[0]), fr_emit_scalar(b, dtype, listed[1]));
    } else if (*op) {
        while (which < FR_COUNT_OF(activations) && strcmp(op, fr_opcode_name(activations[which].op)) != 0) which++;
        FR_CHECK_SUPPORT(which < FR_COUNT_OF(activations), "the activation \"%s\" is not supported", op);
        for (size_t i = 0; i < 2 && activations[which].parameters[i]; i++) {
            const char *name = activations[which].parameters[i];
            char attribute[32];
            snprintf(attribute, sizeof attribute, "activation_%s", name);
            float value = i < count ? listed[i] : ferrule_node_float(node, attribute, NAN);
            if (!isnan(value)) fr_with_float(b, name, value);
        }
        x = FR_EMIT(b, activations[which].op, x);
    }
    fr_emit_result(b, node, 0, x);
    return NULL;
}

static fr_status gemm_expand(fr_builder *b, fr_node *node) {
    FR_WITH_ATTRIBUTES_OF(b, node, "alpha", "beta", "transA", "transB");
    return emit_activated(b, node, fr_emit_edge(b, OP_Gemm, node->inputs, node->input_count));
}

static fr_status conv_expand(fr_builder *b, fr_node *node) {
    FR_WITH_ATTRIBUTES_OF(b, node, FR_WINDOW_ATTRIBUTE_NAMES);
    fr_edge *y = FR_EMIT(b, OP_Conv, node->inputs[0], node->inputs[1], fr_node_input(node, 2));
    return emit_activated(b, node, fr_emit_add_optional(b, y, fr_node_input(node, 3)));
}

FR_OPERATOR(MS_Gelu, 1, FR_INPUTS(1, 1), .variant = ERF, .types = fr_types_all_floats, .expand = gelu_expand);
FR_OPERATOR(MS_BiasGelu, 1, FR_INPUTS(2, 2), .variant = ERF, .types = fr_types_all_floats, .expand = gelu_expand);
FR_OPERATOR(MS_FastGelu, 1, FR_INPUTS(1, 2), .variant = TANH, .types = fr_types_all_floats, .expand = gelu_expand);
FR_OPERATOR(MS_QuickGelu, 1, FR_INPUTS(1, 1), .types = fr_types_all_floats, .expand = quick_gelu_expand,
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT}));
FR_OPERATOR(MS_SkipLayerNormalization, 1, FR_INPUTS(3, 5), .max_outputs = 4, .variant = CENTRED, .types = skip_types,
            .expand = skip_expand, FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}));
FR_OPERATOR(MS_SkipSimplifiedLayerNormalization, 1, FR_INPUTS(3, 4), .max_outputs = 4, .variant = UNCENTRED,
            .types = skip_types, .expand = skip_expand, FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}));
FR_OPERATOR(MS_EmbedLayerNormalization, 1, FR_INPUTS(1, 9), .max_outputs = 3, .types = embed_types,
            .expand = embed_expand, FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}, {"mask_index_type", ATTR_INT}));
FR_OPERATOR(MS_QEmbedLayerNormalization, 1, FR_INPUTS(1, 18), .max_outputs = 2, .types = quantised_embed_types,
            .expand = embed_expand, FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}));
FR_OPERATOR(MS_FusedMatMul, 1, FR_INPUTS(2, 2), .types = fr_types_all_floats, .expand = matmul_expand,
            .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT}, {"transA", ATTR_INT}, {"transB", ATTR_INT}, {"transBatchA", ATTR_INT},
                          {"transBatchB", ATTR_INT}));
FR_OPERATOR(MS_TransposeMatMul, 1, FR_INPUTS(2, 2), .types = fr_types_all_floats, .expand = matmul_expand,
            .flags = FR_OP_HEAVY, FR_ATTRIBUTES({"alpha", ATTR_FLOAT}, {"transA", ATTR_INT}, {"transB", ATTR_INT}));
FR_OPERATOR(MS_FusedGemm, 1, FR_INPUTS(2, 3), .types = fr_types_all_floats, .expand = gemm_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"activation", ATTR_STRING}, {"activation_alpha", ATTR_FLOAT},
                          {"activation_beta", ATTR_FLOAT}, {"activation_gamma", ATTR_FLOAT}, {"alpha", ATTR_FLOAT},
                          {"beta", ATTR_FLOAT}, {"transA", ATTR_INT}, {"transB", ATTR_INT}));
FR_OPERATOR(MS_FusedConv, 1, FR_INPUTS(2, 4), .types = fr_types_all_floats, .expand = conv_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES(FR_CONV_ATTRIBUTES, {"activation", ATTR_STRING}, {"activation_params", ATTR_FLOATS}));
