#include "padding/token_axes.h"

#include "ops/parameters.h"
#include "ops/row_rules.h"
#include "ops/rules.h"
#include "padding/bounds.h"
#include "padding/head_weights.h"

#define ALL_AXES UINT32_MAX

// ---- Factors ----

bool fr_has_all_tokens(const fr_token_axes *tokens) {
    for (int f = 0; f < FR_TOKEN_FACTORS; f++)
        if (!tokens->of[f].size || (tokens->of[f].size > 1 && tokens->of[f].axis == FR_NO_AXIS)) return false;
    return true;
}

bool fr_token_axes_equal(const fr_token_axes *a, const fr_token_axes *b) {
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        const fr_token_factor *x = &a->of[f], *y = &b->of[f];
        if (x->size != y->size || x->axis != y->axis || (x->axis != FR_NO_AXIS && x->inner != y->inner)) return false;
    }
    return true;
}

uint32_t fr_token_axis_bits(const fr_token_axes *tokens) {
    uint32_t bits = 0;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++)
        if (tokens->of[f].axis != FR_NO_AXIS) bits |= fr_only_axis(tokens->of[f].axis);
    return bits;
}

int64_t fr_size_per_token(const fr_shape *shape, const fr_token_axes *tokens, int axis) {
    int64_t size = shape->dims[axis];
    for (int f = 0; f < FR_TOKEN_FACTORS; f++)
        if (tokens->of[f].axis == axis) size /= tokens->of[f].size;
    return size;
}

int64_t fr_factor_stride(const fr_shape *shape, const fr_token_factor *factor) {
    return factor->inner * fr_shape_span(shape, factor->axis + 1, shape->rank);
}

bool fr_place_factor(const fr_shape *shape, int64_t stride, fr_token_factor *factor) {
    factor->axis = FR_NO_AXIS;
    if (factor->size == 1) return true;
    int64_t inside = 1;
    for (int axis = shape->rank - 1; axis >= 0; inside *= shape->dims[axis--]) {
        int64_t through = inside * shape->dims[axis];
        if (through <= stride) continue;
        factor->axis = axis;
        factor->inner = stride / inside;
        return stride % inside == 0 && through % (stride * factor->size) == 0;
    }
    return false;
}

fr_token_axes fr_broadcast_tokens(const fr_token_axes *result, int rank, const fr_shape *operand) {
    fr_token_axes tokens = *result;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        int *axis = &tokens.of[f].axis;
        if (*axis != FR_NO_AXIS) *axis -= rank - operand->rank;
        if (result->of[f].axis == FR_NO_AXIS || *axis < 0 || operand->dims[*axis] == 1) *axis = FR_NO_AXIS;
    }
    return tokens;
}

// ---- Which nodes have a rule ----

static bool is_reduction(const fr_node *node) {
    return node->op->rows == fr_rows_reduce;
}

static bool is_norm(const fr_node *node) {
    return fr_node_is(node, OP_LayerNormalization) || fr_node_is(node, OP_RMSNormalization);
}

static bool is_product(const fr_node *node) {
    fr_opcode op = node->opcode;
    return op == OP_MatMul || op == OP_Gemm || op == OP_MatMulInteger || op == OP_MS_MatMulNBits;
}

static fr_token_rule rule_of_operator(const fr_node *node) {
    if (node->op->flags & FR_OP_NEVER_FOLDED) return FR_NO_TOKEN_RULE;
    if (node->op->flags & FR_OP_ELEMENTWISE) return FR_TOKENS_BROADCAST;
    if (node->op->flags & FR_OP_RESHAPE) return FR_TOKENS_RESHAPED;
    if (is_product(node)) return FR_TOKENS_MULTIPLIED;
    if (is_norm(node) || is_reduction(node)) return FR_TOKENS_BESIDE;
    switch (node->opcode) {
    case OP_Expand: return FR_TOKENS_BROADCAST;
    case OP_Transpose: return FR_TOKENS_TRANSPOSED;
    case OP_Concat:
    case OP_DequantizeLinear:
    case OP_Gather:
    case OP_GatherElements:
    case OP_LogSoftmax:
    case OP_MS_DequantizeLinear:
    case OP_MS_QuantizeLinear:
    case OP_QuantizeLinear:
    case OP_Slice:
    case OP_Softmax:
    case OP_Split: return FR_TOKENS_BESIDE;
    default: return FR_NO_TOKEN_RULE;
    }
}

bool fr_is_token_input(const fr_node *node, int input) {
    if (!node->inputs[input]) return false;
    if (fr_node_is(node, OP_Concat) || fr_node_is(node, OP_GatherElements)) return true;
    return input == 0 || (node->op->flags & FR_OP_ELEMENTWISE && !fr_node_is(node, OP_Clip));
}

static bool varies_along_last_axis_only(const fr_edge *edge) {
    return !edge || !edge->shape.rank || fr_shape_span(&edge->shape, 0, edge->shape.rank - 1) == 1;
}

// Whether every row of the product has the same weights, zero point and bias.
static bool shares_weights(const fr_node *node) {
    if (fr_node_is(node, OP_MS_MatMulNBits)) return true;
    if (node->inputs[1]->shape.rank != 2) return false;
    const fr_edge *third = fr_node_input(node, 2);
    if (fr_node_is(node, OP_Gemm)) return !ferrule_node_int(node, "transA", 0) && varies_along_last_axis_only(third);
    return !third || fr_shape_count(&third->shape) == 1;
}

// Whether a norm's scale and bias reach over none but the axes that it normalises.
static bool shares_scales(const fr_node *node) {
    int normalised = node->inputs[0]->shape.rank - __builtin_ctz(fr_working_axes(node));
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->shape.rank > normalised) return false;
    return true;
}

// Whether the indices of a GatherElements reach over the whole of every axis but its own.
static bool covers_other_axes(const fr_node *node) {
    const fr_shape *data = &node->inputs[0]->shape, *indices = &node->inputs[1]->shape;
    uint32_t own = fr_working_axes(node);
    for (int axis = 0; axis < data->rank; axis++)
        if (!(own & fr_only_axis(axis)) && data->dims[axis] != indices->dims[axis]) return false;
    return true;
}

fr_token_rule fr_token_rule_of(const fr_node *node) {
    fr_token_rule rule = rule_of_operator(node);
    if (!rule || !fr_node_output(node, 0) || !fr_bounds_has_rule(node)) return FR_NO_TOKEN_RULE;
    if (fr_match_head_weights(node, &(fr_head_weights){0}))
        return fr_shape_count(&node->outputs[0]->shape) ? rule : FR_NO_TOKEN_RULE;
    if (fr_node_is(node, OP_GatherElements) && !covers_other_axes(node)) return FR_NO_TOKEN_RULE;
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && !(fr_is_token_input(node, i) ? fr_shape_count(&input->shape) > 0 : input->weight != NULL))
            return FR_NO_TOKEN_RULE;
    }
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (!output) continue;
        if (!fr_shape_count(&output->shape) || (i && !fr_node_is(node, OP_Split) && fr_edge_is_read(output)))
            return FR_NO_TOKEN_RULE;
    }
    bool shares = is_product(node) ? shares_weights(node) : !is_norm(node) || shares_scales(node);
    return shares ? rule : FR_NO_TOKEN_RULE;
}

bool fr_may_begin_region(const fr_node *node) {
    return is_product(node) || is_norm(node);
}

// ---- Following axes ----

static bool succeeded(fr_status status) {
    ferrule_status_free(status);
    return !status;
}

static uint32_t sliced_axes(const fr_call *call) {
    fr_slice slice;
    if (!succeeded(fr_slice_of(call, &slice))) return ALL_AXES;
    uint32_t axes = 0;
    for (int axis = 0; axis < slice.shape.rank; axis++)
        if (slice.shape.dims[axis] != call->in[0]->shape.dims[axis] || slice.step[axis] != 1)
            axes |= fr_only_axis(axis);
    return axes;
}

uint32_t fr_working_axes(const fr_node *node) {
    if (is_product(node)) return fr_only_axis(node->inputs[0]->shape.rank - 1);
    fr_edge_call storage;
    const fr_call *call = fr_call_from_edges(&storage, node);
    if (node->op->mixed_axes) return node->op->mixed_axes(call);
    if (fr_node_is(node, OP_Slice)) return sliced_axes(call);
    if (!is_reduction(node)) return fr_mixes_axis_or_first(call);
    uint32_t axes = 0;
    return succeeded(fr_reduced_axes_of(call, &axes)) && axes ? axes : ALL_AXES;
}

// Sets `to[a]` to the axis of the output that axis `a` of an input becomes, or to FR_NO_AXIS if it is worked along.
static bool map_axes(const fr_node *node, int input, int to[FR_MAX_RANK]) {
    int rank = node->inputs[input]->shape.rank, added = node->outputs[0]->shape.rank - rank;
    fr_token_rule rule = rule_of_operator(node);
    if (rule == FR_TOKENS_TRANSPOSED) {
        int permutation[FR_MAX_RANK];
        if (!succeeded(fr_permutation_of(node, rank, permutation))) return false;
        for (int axis = 0; axis < rank; axis++) to[permutation[axis]] = axis;
        return true;
    }
    uint32_t worked = rule == FR_TOKENS_BROADCAST ? 0 : fr_working_axes(node);
    int shift = rule == FR_TOKENS_BROADCAST ? added : 0;
    for (int axis = 0; axis < rank; axis++) {
        bool is_worked = worked & fr_only_axis(axis);
        to[axis] = is_worked ? FR_NO_AXIS : axis + shift;
        // A Gather puts its indices' axes in the place of one, and a reduction may drop each of its own.
        if (is_worked && added) shift += is_reduction(node) ? -1 : added;
    }
    return true;
}

static bool reshape_tokens(const fr_shape *from, const fr_token_axes *tokens, const fr_shape *to,
                           fr_token_axes *result) {
    *result = *tokens;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        const fr_token_factor *factor = &tokens->of[f];
        if (factor->axis != FR_NO_AXIS && !fr_place_factor(to, fr_factor_stride(from, factor), &result->of[f]))
            return false;
    }
    return true;
}

// Gemm takes a matrix, so once it is packed each token must be a single row.
static bool has_rows_that_fit(const fr_node *node, const fr_token_axes *tokens) {
    fr_head_weights weights;
    if (fr_match_head_weights(node, &weights)) return fr_head_weights_fit(node, &weights, tokens);
    return !fr_node_is(node, OP_Gemm) || fr_size_per_token(&node->inputs[0]->shape, tokens, 0) == 1;
}

bool fr_tokens_before(const fr_node *node, int input, const fr_token_axes *output, fr_token_axes *tokens) {
    const fr_shape *in = &node->inputs[input]->shape, *out = &node->outputs[0]->shape;
    fr_token_rule rule = rule_of_operator(node);
    if (rule == FR_TOKENS_RESHAPED) return reshape_tokens(out, output, in, tokens);
    if (rule == FR_TOKENS_BROADCAST) {
        *tokens = fr_broadcast_tokens(output, out->rank, in);
        return true;
    }
    int to[FR_MAX_RANK];
    if (!map_axes(node, input, to)) return false;
    *tokens = *output;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        if (output->of[f].axis == FR_NO_AXIS) continue;
        int axis = 0;
        while (axis < in->rank && to[axis] != output->of[f].axis) axis++;
        if (axis == in->rank) return false;
        tokens->of[f].axis = axis;
    }
    return has_rows_that_fit(node, tokens);
}

bool fr_tokens_after(const fr_node *node, int input, const fr_token_axes *tokens, fr_token_axes *output) {
    if (node->op->flags & FR_OP_RESHAPE)
        return reshape_tokens(&node->inputs[0]->shape, tokens, &node->outputs[0]->shape, output);
    int to[FR_MAX_RANK];
    if (!map_axes(node, input, to)) return false;
    *output = *tokens;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++)
        if (tokens->of[f].axis != FR_NO_AXIS) output->of[f].axis = to[tokens->of[f].axis];
    return fr_has_all_tokens(output) && has_rows_that_fit(node, tokens);
}

// ---- Reasons ----

static bool is_dynamic_quantisation(const fr_node *node) {
    if (fr_node_is(node, OP_DynamicQuantizeLinear)) return true;
    const fr_edge *zero_point = fr_node_is(node, OP_MatMulInteger) ? fr_node_input(node, 2) : NULL;
    return zero_point && fr_node_is(zero_point->producer, OP_DynamicQuantizeLinear);
}

const char *fr_why_tokens_mix(const fr_node *node) {
    if (is_dynamic_quantisation(node)) return "is quantised with one scale, which is taken from all tokens";
    if (node->op->flags & FR_OP_RESHAPE) return "regroups its axes in a way that mixes tokens";
    if (is_reduction(node)) return "reduces over tokens without a mask";
    switch (node->opcode) {
    case OP_Conv:
    case OP_ConvInteger:
    case OP_ConvTranspose: return "is a convolution along the sequence";
    case OP_AveragePool:
    case OP_GlobalAveragePool:
    case OP_GlobalMaxPool:
    case OP_MaxPool: return "pools tokens without a mask";
    case OP_GRU:
    case OP_LSTM:
    case OP_RNN: return "is a recurrence along the sequence";
    case OP_LogSoftmax:
    case OP_Softmax: return "is a softmax along the sequence";
    case OP_Gather:
    case OP_Slice: return "reads most positions, whatever the mask";
    default: break;
    }
    if (is_product(node)) return "multiplies by a matrix that mixes tokens or is not constant";
    return fr_token_rule_of(node) ? "mixes tokens" : "is not known to keep tokens apart";
}
