#include "padding/sinks.h"

#include "graph/element.h"
#include "ops/parameters.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

// ---- Matching ----

// The axes of a gather's first input that its indices choose along, or that they share with it.
static uint32_t indexed_axes(const fr_node *node) {
    fr_edge_call storage;
    if (!fr_node_is(node, OP_GatherND)) return fr_mixes_axis_or_first(fr_call_from_edges(&storage, node));
    const fr_shape *indices = &node->inputs[1]->shape;
    return ~fr_axes_from(ferrule_node_int(node, "batch_dims", 0) + indices->dims[indices->rank - 1]);
}

// Positions that do not depend on the mask are worth following only if they leave out at least half of the tokens.
static bool match_positions(fr_sink *sink) {
    const fr_node *node = sink->node;
    const fr_edge *result = node->outputs[0];
    if (sink->input || !fr_shape_count(&result->shape)) return false;
    bool is_slice = fr_node_is(node, OP_Slice);
    uint32_t axes = is_slice ? fr_working_axes(node) : indexed_axes(node);
    if (axes == UINT32_MAX || !(axes & fr_only_axis(sink->tokens.of[FR_SEQUENCE].axis))) return false;
    if (is_slice || (fr_node_is(node, OP_Gather) && fr_edge_tensor(node->inputs[1]))) {
        sink->kind = FR_FIXED_POSITIONS;
        return 2 * fr_shape_count(&result->shape) <= fr_shape_count(&node->inputs[0]->shape);
    }
    sink->kind = FR_RUN_TIME_POSITIONS;
    sink->selector = node->inputs[1];
    return true;
}

// Steps back over nodes that only repeat the selector, or that keep its zeros as zeros.
static void narrow_selector(fr_sink *sink) {
    for (const fr_node *node; (node = sink->selector->producer);) {
        fr_edge *before = fr_node_input(node, 0);
        bool keeps_zeros = fr_node_is(node, OP_Cast) && sink->kind == FR_NONZERO_WEIGHTS &&
                           fr_dtype_in(before->type.dtype, FR_NUMBERS | FR_BOOLS);
        if (!keeps_zeros && !fr_node_is(node, OP_Expand)) return;
        sink->selector_tokens = fr_broadcast_tokens(&sink->selector_tokens, sink->selector->shape.rank, &before->shape);
        sink->selector = before;
    }
}

// A matmul's other operand weighs the tokens if the sequence is along the axis that is summed.
static bool weigh_by_matmul(fr_sink *sink) {
    int rank = sink->node->inputs[sink->input]->shape.rank;
    int summed = rank - 1 - sink->input, unsummed = rank - 2 + sink->input;
    if (rank < 2 || sink->selector->shape.rank < 2 || sink->tokens.of[FR_SEQUENCE].axis != summed) return false;
    fr_token_axes weighed = sink->tokens;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        int *axis = &weighed.of[f].axis;
        *axis = *axis == summed ? unsummed : *axis == unsummed ? FR_NO_AXIS : *axis;
    }
    sink->selector_tokens = fr_broadcast_tokens(&weighed, rank, &sink->selector->shape);
    return true;
}

static bool match_weights(fr_sink *sink) {
    const fr_node *node = sink->node;
    bool chooses = fr_node_is(node, OP_Where), sums = fr_node_is(node, OP_MatMul);
    if (chooses ? !sink->input : !sums && !(node->op->flags & FR_OP_ELEMENTWISE)) return false;
    sink->kind = chooses && sink->input == 2 ? FR_FALSE_CONDITION : FR_NONZERO_WEIGHTS;
    sink->selector = node->inputs[chooses ? 0 : 1 - sink->input];
    const fr_shape *selector = &sink->selector->shape;
    if (!fr_shape_count(&node->outputs[0]->shape) || !fr_dtype_in(sink->selector->type.dtype, FR_NUMBERS | FR_BOOLS))
        return false;
    if (!sums)
        sink->selector_tokens = fr_broadcast_tokens(&sink->tokens, node->inputs[sink->input]->shape.rank, selector);
    else if (!weigh_by_matmul(sink))
        return false;
    narrow_selector(sink);
    return sink->selector_tokens.of[FR_SEQUENCE].axis != FR_NO_AXIS;
}

bool fr_match_sink(const fr_node *node, int input, const fr_token_axes *tokens, fr_sink *sink) {
    *sink = (fr_sink){.node = node, .input = input, .tokens = *tokens};
    switch (node->opcode) {
    case OP_Gather:
    case OP_GatherElements:
    case OP_GatherND:
    case OP_Slice: return match_positions(sink);
    case OP_MatMul:
    case OP_Mul:
    case OP_Where: return match_weights(sink);
    default: return false;
    }
}

bool fr_match_range_of_positions(const fr_node *node, const fr_token_axes *tokens, fr_position_range *range) {
    const int axis = tokens->of[FR_SEQUENCE].axis;
    const int64_t length = tokens->of[FR_SEQUENCE].size;
    if (!(fr_node_is(node, OP_Slice) || fr_node_is(node, OP_Gather)) || node->inputs[0]->shape.dims[axis] != length ||
        fr_working_axes(node) != fr_only_axis(axis))
        return false;
    if (fr_node_is(node, OP_Gather)) {
        const fr_tensor *indices = fr_edge_tensor(node->inputs[1]);
        int64_t index = indices && fr_shape_count(&indices->shape) == 1 ? fr_get_int(indices, 0) : length;
        *range = (fr_position_range){index < 0 ? index + length : index, 1};
        return range->first >= 0 && range->first < length;
    }
    fr_edge_call storage;
    fr_slice slice = {0};
    ferrule_status_free(fr_slice_of(fr_call_from_edges(&storage, node), &slice));
    *range = (fr_position_range){slice.start[axis], slice.shape.dims[axis]};
    return slice.step[axis] == 1;
}

// ---- Finding the wanted tokens ----

// The place along a factor that an index of its axis has.
static int64_t place_at(const fr_token_factor *factor, int64_t index) {
    return index / factor->inner % factor->size;
}

// Marks the tokens that have elements at this index of the sequence's axis. A bad index is left to the sink to report.
static void mark_index(const fr_sink *sink, int64_t index, bool *wanted) {
    const fr_token_factor *batch = &sink->tokens.of[FR_BATCH], *sequence = &sink->tokens.of[FR_SEQUENCE];
    int64_t size = sink->node->inputs[0]->shape.dims[sequence->axis];
    if (index < -size || index >= size) return;
    if (index < 0) index += size;
    for (int64_t row = 0; row < batch->size; row++)
        if (batch->axis != sequence->axis || row == place_at(batch, index))
            wanted[row * sequence->size + place_at(sequence, index)] = true;
}

static fr_status mark_fixed_positions(const fr_sink *sink, bool *wanted) {
    if (fr_node_is(sink->node, OP_Gather)) {
        const fr_tensor *indices = fr_edge_tensor(sink->node->inputs[1]);
        for (int64_t i = 0; i < fr_shape_count(&indices->shape); i++) mark_index(sink, fr_get_int(indices, i), wanted);
        return NULL;
    }
    fr_edge_call storage;
    fr_slice slice;
    FR_TRY(fr_slice_of(fr_call_from_edges(&storage, sink->node), &slice));
    int axis = sink->tokens.of[FR_SEQUENCE].axis;
    for (int64_t i = 0; i < slice.shape.dims[axis]; i++)
        mark_index(sink, slice.start[axis] + i * slice.step[axis], wanted);
    return NULL;
}

// A constant that broadcasts to the sink's input, and holds each token's number in the batch.
static fr_edge *emit_token_numbers(fr_builder *b, const fr_sink *sink) {
    fr_tensor numbers = {FERRULE_INT64, sink->node->inputs[0]->shape};
    for (int axis = 0; axis < numbers.shape.rank; axis++)
        if (!(fr_token_axis_bits(&sink->tokens) & fr_only_axis(axis))) numbers.shape.dims[axis] = 1;
    int64_t count = fr_shape_count(&numbers.shape), *items = numbers.data = fr_alloc((size_t)count, sizeof *items);
    if (!fr_builder_need(b, items)) return NULL;
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        const fr_token_factor *factor = &sink->tokens.of[f];
        int64_t stride = factor->axis == FR_NO_AXIS ? 1 : fr_factor_stride(&numbers.shape, factor);
        for (int64_t i = 0; i < count; i++) items[i] = items[i] * factor->size + i / stride % factor->size;
    }
    fr_edge *constant = fr_emit_constant(b, &numbers);
    fr_free(items);
    return constant;
}

// Gathers from the tokens' numbers as the sink does from their values, and gives the numbers as a list. The axes that
// neither hold tokens nor have indices of their own are left at one element.
static fr_edge *emit_gathered_numbers(fr_builder *b, const fr_sink *sink) {
    const fr_node *node = sink->node;
    uint32_t kept = indexed_axes(node) | fr_token_axis_bits(&sink->tokens);
    fr_edge *indices = sink->selector;
    if (fr_node_is(node, OP_GatherElements)) {
        fr_shape narrow = indices->shape;
        if (fr_node_is(indices->producer, OP_Expand)) indices = indices->producer->inputs[0];
        for (int axis = 0; axis < narrow.rank; axis++) {
            int own = axis - (narrow.rank - indices->shape.rank);
            if (own >= 0 && indices->shape.dims[own] > 1) kept |= fr_only_axis(axis);
            if (!(kept & fr_only_axis(axis))) narrow.dims[axis] = 1;
        }
        indices = fr_exact_expand(b, indices, &narrow);
    }
    fr_shape shape = node->inputs[0]->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (!(kept & fr_only_axis(axis))) shape.dims[axis] = 1;
    fr_edge *inputs[] = {fr_exact_expand(b, emit_token_numbers(b, sink), &shape), indices};
    const fr_node *gather = fr_emit_like(b, node, inputs, FR_NO_AXIS);
    if (!gather) return NULL;
    return fr_reshape_to(b, gather->outputs[0], &FR_SHAPE(fr_shape_count(&gather->outputs[0]->shape)));
}

// Gives bool [batch or 1, length].
static fr_edge *emit_selected(fr_builder *b, const fr_sink *sink) {
    fr_edge *chosen = fr_cast_to(b, sink->selector, FERRULE_BOOL);
    if (sink->kind == FR_FALSE_CONDITION) chosen = FR_EMIT_EXACT(b, OP_Not, chosen);
    chosen = fr_emit_tokens_first(b, chosen, &sink->selector_tokens);
    if (!chosen) return NULL;
    fr_shape rows = FR_SHAPE(chosen->shape.dims[0], chosen->shape.dims[1]);
    int64_t each = fr_shape_span(&chosen->shape, 2, chosen->shape.rank);
    if (each > 1) {
        chosen = fr_reshape_to(b, fr_cast_to(b, chosen, FERRULE_FLOAT32), &FR_SHAPE(rows.dims[0], rows.dims[1], each));
        chosen = fr_cast_to(b, FR_EMIT_EXACT(b, OP_ReduceMax, chosen, FR_INTS(b, 2)), FERRULE_BOOL);
    }
    return fr_reshape_to(b, chosen, &rows);
}

static fr_edge *emit_fixed_positions(fr_builder *b, const fr_shape *shape, const fr_sink *const *sinks, size_t count) {
    fr_tensor wanted = {FERRULE_BOOL, *shape, fr_alloc((size_t)fr_shape_count(shape), sizeof(bool))};
    if (!fr_builder_need(b, wanted.data)) return NULL;
    for (size_t i = 0; i < count && !b->status; i++)
        if (sinks[i]->kind == FR_FIXED_POSITIONS) b->status = mark_fixed_positions(sinks[i], wanted.data);
    fr_edge *constant = fr_emit_constant(b, &wanted);
    fr_free(wanted.data);
    return constant;
}

fr_edge *fr_emit_wanted_tokens(fr_builder *b, int64_t batch, int64_t length, const fr_sink *const *sinks,
                               size_t count) {
    const fr_shape table = FR_SHAPE(batch, length), list = FR_SHAPE(batch * length);
    bool needs_constant = !count;
    for (size_t i = 0; i < count; i++) needs_constant |= sinks[i]->kind <= FR_RUN_TIME_POSITIONS;
    fr_edge *wanted = needs_constant ? emit_fixed_positions(b, &table, sinks, count) : NULL;
    for (size_t i = 0; i < count; i++) {
        if (sinks[i]->kind != FR_RUN_TIME_POSITIONS) continue;
        fr_edge *numbers = emit_gathered_numbers(b, sinks[i]);
        if (!numbers) return NULL;
        fr_edge *marks = fr_exact_expand(b, fr_emit_scalar(b, FERRULE_BOOL, 1), &numbers->shape);
        wanted = FR_EMIT_EXACT(b, OP_ScatterElements, fr_reshape_to(b, wanted, &list), numbers, marks);
        wanted = fr_reshape_to(b, wanted, &table);
    }
    for (size_t i = 0; i < count; i++) {
        if (sinks[i]->kind <= FR_RUN_TIME_POSITIONS) continue;
        fr_edge *selected = emit_selected(b, sinks[i]);
        wanted = wanted ? FR_EMIT_EXACT(b, OP_Or, wanted, selected) : selected;
    }
    return fr_exact_expand(b, wanted, &table);
}
