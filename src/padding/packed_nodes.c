// The packed form of each ordinary node of a region.
//
// A packed edge need only have each token's elements in their order, so a Reshape vanishes, as does a Transpose that
// moves only token axes. Every other node reshapes its inputs to what it needs, which they usually have already:
//
//     [batch, heads, sequence, size]  ->  [T, heads, size]        [sequence, batch, width]  ->  [T, width]
//     [batch * heads, size, sequence] ->  [T, heads, size]        [batch, sequence, 1]      ->  [T, 1]
#include "ops/parameters.h"
#include "ops/row_rules.h"
#include "padding/head_weights.h"
#include "padding/rewrite.h"

// The axes that a node sees after T.
typedef struct frame {
    int rank;      // of the original
    uint32_t kept; // a bit for each of its axes that stays
} frame;

// Drops the axes, up to the last that holds tokens, that have one element for each token and are not worked along.
static frame frame_of(const fr_shape *shape, const fr_token_axes *tokens, uint32_t worked) {
    frame f = {shape->rank};
    for (int axis = 0; axis < shape->rank; axis++) {
        bool is_after_tokens = !(fr_token_axis_bits(tokens) & fr_axes_from(axis));
        if (is_after_tokens || worked & fr_only_axis(axis) || fr_size_per_token(shape, tokens, axis) > 1)
            f.kept |= fr_only_axis(axis);
    }
    return f;
}

static int packed_axis(frame f, int axis) {
    return 1 + __builtin_popcount(f.kept & ~fr_axes_from(axis));
}

// The shape in the frame of a tensor that is broadcast to the frame's rank, with `rows` as its first size.
static fr_shape shape_in(frame f, int64_t rows, const fr_shape *shape, const fr_token_axes *tokens) {
    fr_shape result = {1, {rows}};
    for (int axis = 0; axis < f.rank; axis++) {
        int own = axis - (f.rank - shape->rank);
        if (f.kept & fr_only_axis(axis))
            result.dims[result.rank++] = own < 0 ? 1 : fr_size_per_token(shape, tokens, own);
    }
    return result;
}

static int64_t count_tokens(const fr_token_axes *tokens) {
    return tokens->of[FR_BATCH].size * tokens->of[FR_SEQUENCE].size;
}

static fr_shape without_leading_ones(fr_shape shape) {
    int first = 0;
    while (first < shape.rank && shape.dims[first] == 1) first++;
    fr_shape result = {shape.rank - first};
    for (int axis = 0; axis < result.rank; axis++) result.dims[axis] = shape.dims[first + axis];
    return result;
}

// Reshapes each input that holds values for the frame. One that is not packed is a constant that all tokens share.
static void fit_inputs(fr_builder *b, const fr_node *node, const fr_node_facts *facts, frame f, fr_edge **inputs) {
    for (int i = 0; i < node->input_count && !b->status; i++) {
        fr_token_axes tokens;
        if (!fr_is_token_input(node, i) || !fr_tokens_before(node, i, &facts->tokens, &tokens)) continue;
        bool is_shared = inputs[i]->weight;
        fr_shape shape = shape_in(f, is_shared ? 1 : count_tokens(&tokens), &node->inputs[i]->shape, &tokens);
        if (is_shared) shape = without_leading_ones(shape);
        inputs[i] = fr_reshape_to(b, inputs[i], &shape);
    }
}

static void emit_copy(fr_builder *b, const fr_node *node, fr_edge *const *inputs, int axis, fr_edge **outputs) {
    const fr_node *copy = fr_emit_like(b, node, inputs, axis);
    for (int i = 0; copy && i < node->output_count; i++) outputs[i] = copy->outputs[i];
}

// Only the order of the axes that have several elements for each token matters.
static fr_edge *emit_transpose(fr_builder *b, const fr_node *node, const fr_token_axes *tokens, fr_edge *x) {
    const fr_shape *shape = &node->inputs[0]->shape;
    int permutation[FR_MAX_RANK];
    if (!b->status) b->status = fr_permutation_of(node, shape->rank, permutation);
    if (b->status) return NULL;
    frame f = {shape->rank};
    for (int axis = 0; axis < f.rank; axis++)
        if (fr_size_per_token(shape, tokens, axis) > 1) f.kept |= fr_only_axis(axis);
    int64_t axes[FR_MAX_RANK] = {0}, count = 1;
    bool moves = false;
    for (int i = 0; i < f.rank; i++) {
        if (!(f.kept & fr_only_axis(permutation[i]))) continue;
        axes[count] = packed_axis(f, permutation[i]);
        moves |= axes[count] != count;
        count++;
    }
    fr_shape own = shape_in(f, count_tokens(tokens), shape, tokens);
    return moves ? fr_permute(b, fr_reshape_to(b, x, &own), axes) : x;
}

static fr_edge *emit_slice(fr_builder *b, const fr_node *node, frame f, uint32_t worked, fr_edge *x) {
    fr_edge_call storage;
    fr_slice slice;
    if (!b->status) b->status = fr_slice_of(fr_call_from_edges(&storage, node), &slice);
    if (b->status) return NULL;
    for (int axis = 0; axis < f.rank; axis++)
        if (worked & fr_only_axis(axis))
            x = fr_exact_slice(b, x, packed_axis(f, axis), slice.start[axis], slice.step[axis], slice.shape.dims[axis]);
    return x;
}

static fr_edge *emit_reduction(fr_builder *b, const fr_node *node, frame f, uint32_t worked, fr_edge *x) {
    int64_t axes[FR_MAX_RANK];
    size_t count = 0;
    for (int axis = 0; axis < f.rank; axis++)
        if (worked & fr_only_axis(axis)) axes[count++] = packed_axis(f, axis);
    return FR_EMIT_EXACT(b, node->opcode, x, fr_emit_ints(b, axes, count));
}

static void emit_beside(fr_builder *b, const fr_node *node, frame f, uint32_t worked, fr_edge **inputs,
                        fr_edge **outputs) {
    bool has_list = node->op->rows == fr_rows_reduce && !fr_node_is(node, OP_ArgMax) && !fr_node_is(node, OP_ArgMin);
    if (fr_node_is(node, OP_Slice))
        outputs[0] = emit_slice(b, node, f, worked, inputs[0]);
    else if (has_list)
        outputs[0] = emit_reduction(b, node, f, worked, inputs[0]);
    else
        emit_copy(b, node, inputs, worked ? packed_axis(f, __builtin_ctz(worked)) : FR_NO_AXIS, outputs);
}

void fr_emit_packed_node(fr_builder *b, const fr_node *node, const fr_node_facts *facts, fr_edge **inputs,
                         fr_edge **outputs) {
    if (facts->rule == FR_TOKENS_RESHAPED) {
        outputs[0] = inputs[0];
        return;
    }
    const fr_shape *result = &node->outputs[0]->shape;
    if (facts->rule == FR_TOKENS_BROADCAST) {
        frame f = frame_of(result, &facts->tokens, 0);
        fr_shape shape = shape_in(f, count_tokens(&facts->tokens), result, &facts->tokens);
        fit_inputs(b, node, facts, f, inputs);
        if (fr_node_is(node, OP_Expand))
            outputs[0] = fr_exact_expand(b, inputs[0], &shape);
        else
            emit_copy(b, node, inputs, FR_NO_AXIS, outputs);
        return;
    }
    fr_head_weights weights;
    if (fr_match_head_weights(node, &weights)) {
        outputs[0] = fr_emit_head_product(b, node, &weights, inputs[0]);
        return;
    }
    fr_token_axes tokens;
    fr_tokens_before(node, 0, &facts->tokens, &tokens);
    if (facts->rule == FR_TOKENS_TRANSPOSED) {
        outputs[0] = emit_transpose(b, node, &tokens, inputs[0]);
        return;
    }
    uint32_t worked = fr_working_axes(node);
    frame f = frame_of(&node->inputs[0]->shape, &tokens, worked);
    fit_inputs(b, node, facts, f, inputs);
    if (facts->rule == FR_TOKENS_MULTIPLIED)
        emit_copy(b, node, inputs, FR_NO_AXIS, outputs);
    else
        emit_beside(b, node, f, worked, inputs, outputs);
}
