// Computing once what would be the same along an axis. Exporters build a padding mask at the size of the scores:
//
//     m [B, 1, 1, S] -> And(all true [1, 1, S, 1]) -> Expand -> Cast -> Sub -> Where -> Add(scores [B, H, S, S])
//
// A value that repeats is kept as an Expand of a smaller one, its core. A node that reads such values runs on their
// cores, and the Expand moves to its result, until it meets a node that broadcasts by itself.
#include <string.h>

#include "graph/element.h"
#include "ops/nn/inner_attention.h"
#include "passes/exact_shapes.h"
#include "passes/row_trace.h"
#include "passes/steps.h"

// A vector that follows from constants is worked out to see whether it repeats, if it has at most this many elements
// and takes at most this many nodes.
#define MOST_COMPUTED_ELEMENTS (INT64_C(1) << 15)
#define MOST_COMPUTED_NODES 16
#define MOST_OPERANDS 8
// No more masks and biases than this are looked for between scores and their Softmax.
#define MOST_MASKS 8

static bool is_plain(const fr_edge *edge) {
    return edge->type.dtype != FERRULE_STRING && fr_shape_count(&edge->shape) > 0;
}

static fr_edge *core_of(fr_edge *edge) {
    while (edge && fr_node_is(edge->producer, OP_Expand) && is_plain(edge)) edge = edge->producer->inputs[0];
    return edge;
}

// The size along the axis that is `back` places from the end, as broadcasting sees it.
static int64_t size_from_end(const fr_shape *shape, int back) {
    return back <= shape->rank ? shape->dims[shape->rank - back] : 1;
}

// ---- Constants ----

// The model's file may be gone, while the backend still has what it prepared from it. So a failed read is no error.
static bool read_weight(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    fr_status failure = fr_weight_reads_in_parts(weight) ? ferrule_weight_read(weight, first, count, elements) : NULL;
    ferrule_status_free(failure);
    return fr_weight_reads_in_parts(weight) && !failure;
}

static bool is_short_vector(const fr_shape *shape) {
    int64_t count = fr_shape_count(shape);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->dims[axis] == count) return count <= MOST_COMPUTED_ELEMENTS;
    }
    return false;
}

// Sets `elements` to those of a constant in memory, or of a short vector that follows from constants; else to NULL.
static fr_status find_elements(const fr_edge *edge, int *allowance, fr_arena *scratch, void **elements) {
    const fr_node *node = edge->producer;
    *elements = edge->weight ? edge->weight->tensor.data : NULL;
    if (*elements || !(node || edge->weight) || !is_plain(edge) || !is_short_vector(&edge->shape)) return NULL;
    fr_tensor tensor = {edge->type.dtype, edge->shape};
    if (edge->weight) {
        FR_NEED(*elements = fr_arena_alloc(scratch, 1, fr_tensor_bytes(&tensor)));
        if (!read_weight(edge->weight, 0, fr_shape_count(&edge->shape), *elements)) *elements = NULL;
        return NULL;
    }
    bool is_cheap = node->op->evaluate && !(node->op->flags & (FR_OP_NEVER_FOLDED | FR_OP_HEAVY));
    if (!is_cheap || node->output_count != 1 || --*allowance < 0) return NULL;
    fr_call call;
    FR_TRY(fr_call_of(node, scratch, &call));
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        FR_TRY(find_elements(node->inputs[i], allowance, scratch, &((fr_tensor *)call.in[i])->data));
        if (!call.in[i]->data) return NULL;
    }
    FR_NEED(call.out[0].data = fr_arena_alloc(scratch, 1, fr_tensor_bytes(&tensor)));
    fr_status failure = fr_call_evaluate(&call);
    if (!failure) *elements = call.out[0].data;
    return fr_unless_fatal(failure);
}

static bool repeats_along(const fr_tensor *tensor, int axis) {
    const fr_shape *shape = &tensor->shape;
    size_t row = (size_t)fr_shape_span(shape, axis + 1, shape->rank) * ferrule_dtype_size(tensor->dtype);
    size_t block = row * (size_t)shape->dims[axis];
    for (const char *at = tensor->data, *end = at + fr_tensor_bytes(tensor); at < end; at += block) {
        if (memcmp(at, at + row, block - row) != 0) return false;
    }
    return true;
}

// Gives the first position along the axis of an operand that is known to repeat along it; else NULL.
static fr_edge *first_of_repeats(fr_builder *builder, fr_edge *edge, int axis, fr_arena *scratch) {
    fr_tensor tensor = {edge->type.dtype, edge->shape};
    if (fr_edge_tensor(edge) || edge->type.dtype == FERRULE_BOOL)
        fr_builder_try(builder, find_elements(edge, &(int){MOST_COMPUTED_NODES}, scratch, &tensor.data));
    if (builder->status || !tensor.data || !repeats_along(&tensor, axis)) return NULL;
    if (!is_short_vector(&tensor.shape)) return fr_exact_slice(builder, edge, axis, 0, 1, 1);
    tensor.shape.dims[axis] = 1;
    return fr_emit_constant(builder, &tensor);
}

// Whether the edge is a constant whose elements all equal `value`. A large one is read until one does not.
static bool is_all(const fr_edge *edge, double value) {
    int64_t count = fr_shape_count(&edge->shape);
    bool is_uniform = edge->weight && ferrule_dtype_size(edge->type.dtype) <= sizeof(double);
    for (int64_t first = 0; is_uniform && first < count; first += FR_SMALL_ELEMENTS) {
        double room[FR_SMALL_ELEMENTS];
        fr_tensor part = {edge->type.dtype, {1, {fr_min(FR_SMALL_ELEMENTS, count - first)}}, room};
        is_uniform = read_weight(edge->weight, first, part.shape.dims[0], room) && fr_get_real(&part, 0) == value &&
                     repeats_along(&part, 0);
    }
    return is_uniform;
}

// ---- Element-wise nodes ----

// Narrows the constants along each axis on which the other operands are narrow already.
static bool narrow_constants(fr_builder *builder, fr_edge **operands, int count, int rank, fr_arena *scratch) {
    bool has_narrowed = false;
    for (int back = 1; back <= rank; back++) {
        int wide = -1, wide_count = 0;
        for (int i = 0; i < count; i++) {
            if (operands[i] && size_from_end(&operands[i]->shape, back) != 1) wide = i, wide_count++;
        }
        if (wide_count != 1) continue;
        fr_edge *first = first_of_repeats(builder, operands[wide], operands[wide]->shape.rank - back, scratch);
        if (first) operands[wide] = first, has_narrowed = true;
    }
    return has_narrowed;
}

// Whether the edge only reaches a Softmax, through additions. There the sign of a zero makes no difference.
static bool is_scores(const fr_edge *edge) {
    for (int count = 0; count < MOST_MASKS && !edge->is_output && edge->use_count == 1; count++) {
        if (!fr_node_is(edge->uses[0], OP_Add)) return fr_node_is(edge->uses[0], OP_Softmax);
        edge = edge->uses[0]->outputs[0];
    }
    return false;
}

// Gives the operand that is the node's result, if the node masks nothing; else NULL. A branch of a Where that is
// computed stays, since computing it may be an error.
static fr_edge *unmasked_operand(const fr_node *node, fr_edge *const *operands) {
    bool is_logic = fr_node_is(node, OP_And) || fr_node_is(node, OP_Or);
    bool has_identity = is_logic || (fr_node_is(node, OP_Add) && is_scores(node->outputs[0]));
    for (int i = 0; i < 2; i++) {
        if (fr_node_is(node, OP_Where) && !operands[2 - i]->producer && is_all(operands[0], !i)) return operands[1 + i];
        if (has_identity && is_all(operands[i], fr_node_is(node, OP_And))) return operands[1 - i];
    }
    return NULL;
}

// Not every operator lets every operand broadcast.
static fr_status takes_operands(const fr_node *node, fr_edge **operands, fr_arena *scratch, bool *takes) {
    fr_node changed = *node;
    changed.inputs = operands;
    fr_call call;
    FR_TRY(fr_call_of(&changed, scratch, &call));
    fr_status refusal = fr_call_shapes(&call);
    *takes = !refusal;
    return fr_unless_fatal(refusal);
}

static fr_status narrow_elementwise(fr_builder *builder, fr_node *node, fr_arena *scratch) {
    const fr_shape *shape = &node->outputs[0]->shape;
    fr_edge *operands[MOST_OPERANDS] = {0};
    bool has_changed = false;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !is_plain(node->inputs[i])) return NULL;
        operands[i] = core_of(node->inputs[i]);
        has_changed |= operands[i] != node->inputs[i];
    }
    has_changed |= narrow_constants(builder, operands, node->input_count, shape->rank, scratch);
    fr_edge *result = unmasked_operand(node, operands);
    if (has_changed && !result) {
        FR_TRY(takes_operands(node, operands, scratch, &has_changed));
        if (has_changed) result = fr_exact_copy(builder, node, operands);
    }
    if (result) fr_emit_result(builder, node, 0, fr_exact_expand(builder, result, shape));
    return NULL;
}

// ---- Other nodes ----

static fr_shape with_rank(const fr_shape *shape, int rank) {
    fr_shape result = {rank};
    for (int back = 1; back <= rank; back++) result.dims[rank - back] = size_from_end(shape, back);
    return result;
}

// Token types and positions are often constants that are the same for each sequence.
static fr_edge *core_of_indices(fr_builder *builder, fr_edge *indices) {
    const fr_tensor *tensor = is_plain(indices) ? fr_edge_tensor(indices) : NULL;
    for (int axis = 0; tensor && axis < tensor->shape.rank; axis++) {
        if (repeats_along(tensor, axis)) indices = fr_exact_slice(builder, indices, axis, 0, 1, 1);
    }
    return core_of(indices);
}

// Between two values, a product may be part of attention, whose shapes a backend must recognise.
static bool multiplies_values(const fr_node *node) {
    for (int i = 1; node->op->flags & FR_OP_HEAVY && i < node->input_count; i++) {
        if (node->inputs[i] && !node->inputs[i]->weight) return true;
    }
    return false;
}

// Runs a node such as a Transpose, a reduction or a lookup on one row along each axis that its operand repeats, and
// that it keeps apart. Reshapes that merge such an axis with another, as for shared heads, stay as they are.
static fr_status narrow_rows(fr_builder *builder, fr_node *node, fr_arena *scratch) {
    int which = fr_node_is(node, OP_Gather) && node->inputs[0]->weight;
    fr_edge *operand = node->inputs[which], *core = which ? core_of_indices(builder, operand) : core_of(operand);
    if (!core || core == operand || multiplies_values(node) || !fr_row_trace_applies(node)) return NULL;
    fr_shape in = operand->shape, out = node->outputs[0]->shape, narrowest = with_rank(&core->shape, in.rank);
    for (int axis = 0; axis < in.rank; axis++) {
        if (narrowest.dims[axis] == in.dims[axis]) continue;
        fr_row_trace trace;
        bool holds;
        FR_TRY(fr_row_trace_start(&trace, node, in.dims[axis], scratch));
        trace.in[which] = (fr_rows){FR_ROWS_SPLIT, axis, 1, 1};
        FR_TRY(fr_row_trace_check(&trace, &holds));
        if (holds && trace.out[0].outer * trace.out[0].inner == 1) in.dims[axis] = out.dims[trace.out[0].axis] = 1;
    }
    if (fr_shape_equal(&in, &operand->shape)) return NULL;
    fr_edge *operands[MOST_OPERANDS];
    memcpy(operands, node->inputs, (size_t)node->input_count * sizeof *operands);
    operands[which] = fr_exact_expand(builder, core, &in);
    fr_edge *result = node->op->flags & FR_OP_RESHAPE ? fr_exact_reshape(builder, operands[0], &out)
                                                      : fr_exact_copy(builder, node, operands);
    fr_emit_result(builder, node, 0, fr_exact_expand(builder, result, &node->outputs[0]->shape));
    return NULL;
}

// Masks broadcast along any axis but the last, where they may be ragged. One that rules out nothing goes, unless
// each run holds its length against the cache's.
static fr_status narrow_masks(fr_builder *builder, fr_node *node, const fr_planning *planning) {
    for (int i = FR_ATTENTION_MASK; i <= FR_ATTENTION_BIAS; i++) {
        fr_edge *mask = fr_node_input(node, i), *core = core_of(mask);
        if (!mask || !is_plain(mask) || (core == mask && !core->weight)) continue;
        bool is_empty = !planning->has_prelude && !fr_attention_parameters_of(node).ragged_masks &&
                        is_all(core, core->type.dtype == FERRULE_BOOL);
        fr_shape shape = with_rank(&core->shape, mask->shape.rank);
        if (shape.rank) shape.dims[shape.rank - 1] = size_from_end(&mask->shape, 1);
        fr_edge *narrow = is_empty ? NULL : fr_exact_expand(builder, core, &shape);
        if (!builder->status) node->inputs[i] = narrow;
    }
    return NULL;
}

// Gives the core of a Tile of single positions, of a ConstantOfShape, or of an Expand that can be simpler; else NULL.
static fr_edge *core_of_repeater(fr_builder *builder, const fr_node *node) {
    fr_edge *source = node->inputs[0];
    const fr_shape *shape = &node->outputs[0]->shape;
    if (fr_node_is(node, OP_ConstantOfShape)) return fr_exact_copy(builder, node, (fr_edge *[]){FR_INTS(builder, 1)});
    if (fr_node_is(node, OP_Expand)) {
        bool is_needless = fr_shape_count(&source->shape) == fr_shape_count(shape);
        return is_needless || core_of(source) != source ? core_of(source) : NULL;
    }
    for (int axis = 0; axis < shape->rank; axis++) {
        if (source->shape.dims[axis] != 1 && source->shape.dims[axis] != shape->dims[axis]) return NULL;
    }
    return core_of(source);
}

typedef struct narrowing {
    const fr_planning *planning;
    fr_arena scratch; // for one node
} narrowing;

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    narrowing *work = context;
    if (fr_node_is(node, OP_INNER_Attention)) return narrow_masks(builder, node, work->planning);
    const fr_edge *output = node->output_count == 1 ? node->outputs[0] : NULL;
    if (!output || !node->input_count || node->input_count > MOST_OPERANDS || !is_plain(output)) return NULL;
    if (node->op->flags & FR_OP_NEVER_FOLDED) return NULL;
    if (fr_node_is(node, OP_Expand) || fr_node_is(node, OP_Tile) || fr_node_is(node, OP_ConstantOfShape)) {
        fr_edge *core = core_of_repeater(builder, node);
        if (core) fr_emit_result(builder, node, 0, fr_exact_expand(builder, core, &output->shape));
        return NULL;
    }
    fr_arena_reset(&work->scratch);
    return (node->op->flags & FR_OP_ELEMENTWISE ? narrow_elementwise : narrow_rows)(builder, node, &work->scratch);
}

fr_status fr_narrow_broadcasts(fr_graph *graph, const fr_planning *planning) {
    narrowing work = {planning};
    fr_status status = fr_graph_rewrite(graph, visit, &work);
    fr_arena_free(&work.scratch);
    return status;
}
