// A channels-last export puts each convolution between two Transposes, which keep its bias, activation and residual
// from being fused into it. This moves the Transpose after an image operator down, until it meets its inverse:
//
//     Conv -> Transpose -> Add -> Relu -> Pad -> Transpose -> Conv
//     Conv -> Add -> Relu -> Pad -> Conv
//
// Other Transposes stay where they are, since the patterns of attention look for them there.
#include "graph/calibrated.h"
#include "graph/element.h"
#include "ops/parameters.h"
#include "passes/passes.h"
#include "rewrites/patterns.h"

#define MOST_OPERANDS 16

// By edge id: the rank of an image, which is what a convolution or pooling gives or what is computed from such results
// in their own order of axes. It is 0 for any other edge.
typedef FR_LIST(int) image_ranks;

// Axis i of a transposed image is axis order[i] of the image.
typedef struct transposition {
    int rank;
    int order[FR_MAX_RANK];
} transposition;

static int image_rank(const image_ranks *ranks, const fr_edge *edge) {
    return edge && edge->id < ranks->count ? ranks->items[edge->id] : 0;
}

static fr_status mark_image(image_ranks *ranks, const fr_edge *edge, int rank) {
    if (!edge || rank < 3 || rank > FR_MAX_RANK) return NULL;
    while (ranks->count <= edge->id) FR_NEED(FR_PUSH(NULL, *ranks, 0));
    ranks->items[edge->id] = rank;
    return NULL;
}

// Whether the operand is one number, or a constant that varies along just one axis, such as a bias.
static bool is_vector_constant(const fr_edge *edge, int rank) {
    int varying = 0;
    for (int axis = 0; edge->weight && axis < edge->shape.rank; axis++) varying += edge->shape.dims[axis] != 1;
    return edge->weight && edge->shape.rank <= rank && varying <= 1;
}

// The rank of the node's first output if that is an image, and else 0.
static int result_rank(const image_ranks *ranks, const fr_node *node) {
    size_t spatial = 0;
    if (fr_node_is(node, OP_Conv) || fr_node_is(node, OP_ConvTranspose))
        return node->inputs[1]->weight ? node->inputs[1]->shape.rank : 0;
    if (fr_node_is(node, OP_MaxPool) || fr_node_is(node, OP_AveragePool))
        return ferrule_node_ints(node, "kernel_shape", &spatial) && spatial < FR_MAX_RANK ? (int)spatial + 2 : 0;
    int rank = image_rank(ranks, fr_node_input(node, 0));
    if (fr_node_is(node, OP_BatchNormalization) || fr_node_is(node, OP_GlobalAveragePool) ||
        fr_node_is(node, OP_GlobalMaxPool) || fr_node_is(node, OP_Resize) || fr_node_is(node, OP_Concat))
        return rank;
    if (!(node->op->flags & FR_OP_ELEMENTWISE)) return 0;
    for (int i = 1; !rank && i < node->input_count; i++) rank = image_rank(ranks, node->inputs[i]);
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && image_rank(ranks, input) != rank && !is_vector_constant(input, rank)) return 0;
    }
    return rank;
}

static bool read_order(const fr_node *transpose, int rank, transposition *found) {
    found->rank = rank;
    fr_status fault = fr_permutation_of(transpose, rank, found->order);
    ferrule_status_free(fault);
    return !fault;
}

// The image that the edge is a Transpose of, or NULL.
static fr_edge *transposed_image(const image_ranks *ranks, const fr_edge *edge, transposition *found) {
    const fr_node *transpose = fr_made_by(edge, OP_Transpose);
    int rank = transpose ? image_rank(ranks, transpose->inputs[0]) : 0;
    return rank && read_order(transpose, rank, found) ? transpose->inputs[0] : NULL;
}

// The same, if it is transposed in the given way.
static fr_edge *image_transposed_as(const image_ranks *ranks, const fr_edge *edge, const transposition *wanted) {
    transposition found;
    fr_edge *image = transposed_image(ranks, edge, &found);
    bool same = image && found.rank == wanted->rank;
    for (int axis = 0; same && axis < found.rank; axis++) same = found.order[axis] == wanted->order[axis];
    return same ? image : NULL;
}

static fr_edge *emit_transposed(fr_builder *builder, fr_edge *image, const transposition *by) {
    int64_t order[FR_MAX_RANK];
    bool moves = false;
    for (int axis = 0; axis < by->rank; axis++) moves |= (order[axis] = by->order[axis]) != axis;
    return moves ? fr_emit_transpose(builder, image, order, (size_t)by->rank) : image;
}

// ---- One function for each kind of node. It emits the node's work on the image itself, or returns NULL. ----

static fr_edge *untransposed_constant(fr_builder *builder, fr_edge *constant, const transposition *by) {
    if (fr_shape_count(&constant->shape) == 1) return constant;
    int64_t dims[FR_MAX_RANK];
    int missing = by->rank - constant->shape.rank;
    for (int axis = 0; axis < by->rank; axis++)
        dims[by->order[axis]] = axis < missing ? 1 : constant->shape.dims[axis - missing];
    return fr_emit_reshape(builder, constant, fr_emit_ints(builder, dims, (size_t)by->rank));
}

static fr_edge *sink_elementwise(fr_builder *builder, const image_ranks *ranks, const fr_node *node,
                                 const transposition *by) {
    fr_edge *inputs[MOST_OPERANDS] = {0};
    for (int i = 0; i < node->input_count; i++) {
        inputs[i] = image_transposed_as(ranks, node->inputs[i], by);
        if (!inputs[i] && node->inputs[i] && !is_vector_constant(node->inputs[i], by->rank)) return NULL;
    }
    for (int i = 0; i < node->input_count; i++) {
        if (!inputs[i] && node->inputs[i]) inputs[i] = untransposed_constant(builder, node->inputs[i], by);
    }
    return fr_emit_copy(builder, node, inputs);
}

static fr_edge *sink_concat(fr_builder *builder, const image_ranks *ranks, const fr_node *node,
                            const transposition *by) {
    fr_edge *inputs[MOST_OPERANDS];
    int64_t axis = ferrule_node_int(node, "axis", 1);
    if (axis < -by->rank || axis >= by->rank) return NULL;
    for (int i = 0; i < node->input_count; i++) {
        if (!(inputs[i] = image_transposed_as(ranks, node->inputs[i], by))) return NULL;
    }
    return fr_emit_concat(builder, by->order[axis < 0 ? axis + by->rank : axis], inputs, node->input_count);
}

static fr_edge *sink_pad(fr_builder *builder, const fr_node *node, fr_edge *image, const transposition *by) {
    const fr_tensor *given = fr_edge_tensor(fr_node_input(node, 1));
    if (!given || given->shape.rank != 1 || given->shape.dims[0] != 2 * (int64_t)by->rank || fr_node_input(node, 3))
        return NULL;
    int64_t amounts[2 * FR_MAX_RANK];
    for (int i = 0; i < 2 * by->rank; i++)
        amounts[i / by->rank * by->rank + by->order[i % by->rank]] = fr_get_int(given, i);
    fr_edge *inputs[] = {image, fr_emit_ints(builder, amounts, 2 * (size_t)by->rank), fr_node_input(node, 2), NULL};
    return fr_emit_copy(builder, node, inputs);
}

// Only a mean over all of an image's pixels, which is how these exports pool.
static fr_edge *sink_mean(fr_builder *builder, const fr_node *node, fr_edge *image, transposition *by) {
    if (fr_node_input(node, 1) && !fr_edge_tensor(node->inputs[1])) return NULL;
    fr_edge_call storage;
    const fr_call *call = fr_call_from_edges(&storage, node);
    storage.tensors[0].shape.rank = by->rank;
    uint32_t reduced = 0;
    fr_status fault = fr_reduced_axes_of(call, &reduced);
    ferrule_status_free(fault);
    if (fault || by->order[0] != 0) return NULL;
    int64_t pixels[FR_MAX_RANK];
    for (int axis = 0; axis < by->rank; axis++) {
        if ((reduced >> axis & 1) != (by->order[axis] >= 2)) return NULL;
        pixels[axis] = axis + 2;
    }
    fr_edge *axes = fr_emit_ints(builder, pixels, (size_t)by->rank - 2);
    int64_t keeps = ferrule_node_int(node, "keepdims", 1);
    if (!keeps) *by = (transposition){2, {0, 1}};
    fr_with_int(builder, "keepdims", keeps);
    return FR_EMIT(builder, OP_ReduceMean, image, axes);
}

static fr_edge *join_transposes(const fr_node *node, fr_edge *image, transposition *by) {
    transposition both;
    if (!read_order(node, by->rank, &both)) return NULL;
    for (int axis = 0; axis < by->rank; axis++) both.order[axis] = by->order[both.order[axis]];
    *by = both;
    return image;
}

// tf2onnx writes the Transpose of a single pixel, such as a gate of squeeze-and-excitation, as a Reshape to
// [batch, 1, 1, channels]. That equals a Reshape to [batch, channels, 1, 1] and a Transpose.
static fr_edge *sink_reshape(fr_builder *builder, const image_ranks *ranks, const fr_node *node, transposition *by) {
    const fr_tensor *given = fr_edge_tensor(fr_node_input(node, 1));
    int rank = image_rank(ranks, node->inputs[0]);
    if (!rank || !given || given->shape.rank != 1 || given->shape.dims[0] != rank) return NULL;
    int64_t dims[FR_MAX_RANK];
    *by = (transposition){rank};
    for (int axis = 0; axis < rank; axis++) {
        int64_t size = fr_get_int(given, axis);
        bool is_spatial = axis > 0 && axis < rank - 1;
        if (is_spatial ? size != 1 : size == 0) return NULL;
        by->order[axis] = is_spatial ? axis + 1 : axis > 0;
        dims[by->order[axis]] = size;
    }
    return fr_emit_reshape(builder, node->inputs[0], fr_emit_ints(builder, dims, (size_t)rank));
}

// `by` becomes what is still to be done to the result.
static fr_edge *sink(fr_builder *builder, const image_ranks *ranks, const fr_node *node, transposition *by) {
    if (node->output_count != 1 || node->input_count > MOST_OPERANDS || node->op->flags & FR_OP_NEVER_FOLDED)
        return NULL;
    if (fr_node_is(node, OP_Reshape)) return sink_reshape(builder, ranks, node, by);
    bool is_elementwise = node->op->flags & FR_OP_ELEMENTWISE;
    fr_edge *image = transposed_image(ranks, fr_node_input(node, 0), by);
    for (int i = 1; is_elementwise && !image && i < node->input_count; i++)
        image = transposed_image(ranks, node->inputs[i], by);
    if (!image) return NULL;
    if (is_elementwise) return sink_elementwise(builder, ranks, node, by);
    switch (node->opcode) {
    case OP_Transpose: return join_transposes(node, image, by);
    case OP_Concat: return sink_concat(builder, ranks, node, by);
    case OP_Pad: return sink_pad(builder, node, image, by);
    case OP_ReduceMean: return sink_mean(builder, node, image, by);
    default: return NULL;
    }
}

// Gives an image the calibration of its transposed form, if that is along the image's channels.
static void move_calibration(fr_builder *builder, const fr_edge *transposed, fr_edge *image, const transposition *by) {
    const fr_calibration *known = transposed->calibration;
    int axis = known ? fr_calibrated_axis(known, by->rank) : -1;
    if (axis < 0 || axis >= by->rank || by->order[axis] != 1 || by->rank < 3) return;
    fr_calibration *moved = fr_builder_need(builder, fr_arena_copy(&builder->graph->arena, known, 1, sizeof *known));
    if (!moved) return;
    moved->axis = 1;
    moved->key = fr_key_string(known->key, "axis 1");
    fr_edge_inherit_calibration(image, moved);
}

typedef struct sweep {
    image_ranks ranks;
    bool changed;
} sweep;

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    sweep *state = context;
    if (!node->op || !fr_node_output(node, 0)) return NULL;
    transposition by;
    fr_edge *result = sink(builder, &state->ranks, node, &by);
    if (!result) return mark_image(&state->ranks, node->outputs[0], result_rank(&state->ranks, node));
    state->changed = true;
    fr_emit_result(builder, node, 0, emit_transposed(builder, result, &by));
    move_calibration(builder, node->outputs[0], result, &by);
    return mark_image(&state->ranks, result, by.rank);
}

fr_status fr_sink_transposes(fr_graph *graph) {
    sweep state = {0};
    fr_status status = fr_graph_rewrite(graph, visit, &state);
    fr_free(state.ranks.items);
    return status || !state.changed ? status : fr_fold_constants(graph);
}
