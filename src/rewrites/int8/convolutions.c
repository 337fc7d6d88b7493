// Quantises the convolutions whose precision is int8 and whose input is calibrated. Each becomes
//
//     QuantizeLinear -> ConvInteger -> Cast -> Mul (scales) -> Add (bias)
//
// The nodes after it stay as they are, up to the next QuantizeLinear, and a backend fuses them. plan.c decides where
// bytes take the place of floats.
#include <string.h>

#include "passes/passes.h"
#include "rewrites/int8/guard.h"
#include "rewrites/patterns.h"

// The nodes that turn an image into bytes and back share these.
typedef struct rounded_image {
    fr_edge *bytes, *scales, *zeros;
} rounded_image;

typedef struct emitter {
    fr_builder builder;
    fr_int8_plan plan;
    size_t edge_count;      // before the rewrite
    rounded_image *rounded; // by edge id
} emitter;

static fr_edge *emit_vector(fr_builder *builder, ferrule_dtype dtype, int rank, int64_t count, const void *elements) {
    fr_tensor vector = {dtype, {rank, {count}}, (void *)elements};
    for (int axis = 1; axis < rank; axis++) vector.shape.dims[axis] = 1;
    return fr_emit_constant(builder, &vector);
}

// ---- Bytes and floats ----

static rounded_image *parameters_of(emitter *state, const fr_edge *image) {
    rounded_image *rounded = &state->rounded[image->id];
    if (rounded->scales) return rounded;
    fr_byte_format format = state->plan.planned[image->id].format;
    int64_t channels = state->plan.images[image->id].channels;
    uint8_t *zeros = fr_builder_need(&state->builder, fr_alloc(channels, 1));
    if (zeros) memset(zeros, format.zero, channels);
    rounded->scales = emit_vector(&state->builder, FERRULE_FLOAT32, 1, channels, format.scales);
    rounded->zeros = emit_vector(&state->builder, FERRULE_UINT8, 1, channels, zeros);
    fr_free(zeros);
    return rounded;
}

static fr_edge *bytes_of(emitter *state, fr_edge *image) {
    if (state->rounded[image->id].bytes) return state->rounded[image->id].bytes;
    rounded_image *rounded = parameters_of(state, image);
    fr_with_int(&state->builder, "axis", 1);
    return rounded->bytes = FR_EMIT(&state->builder, OP_QuantizeLinear, image, rounded->scales, rounded->zeros);
}

// Each reader gets a node of its own, so that a backend can fuse the two.
static fr_edge *emit_dequantised(emitter *state, fr_edge *image) {
    fr_edge *bytes = bytes_of(state, image);
    const rounded_image *rounded = parameters_of(state, image);
    fr_with_int(&state->builder, "axis", 1);
    return FR_EMIT(&state->builder, OP_DequantizeLinear, bytes, rounded->scales, rounded->zeros);
}

// ---- One function for each kind of node ----

static fr_edge *emit_bias(fr_builder *builder, const fr_node *conv, const float *corrections) {
    const fr_shape *filters = &conv->inputs[1]->shape;
    const int64_t count = filters->dims[0];
    float *bias = fr_builder_need(builder, fr_alloc(count, sizeof *bias));
    if (bias && fr_node_input(conv, 2))
        fr_builder_try(builder, ferrule_weight_read(conv->inputs[2]->weight, 0, count, bias));
    for (int64_t n = 0; bias && n < count; n++) bias[n] += corrections[n];
    fr_edge *edge = emit_vector(builder, FERRULE_FLOAT32, filters->rank - 1, count, bias);
    fr_free(bias);
    return edge;
}

// The new nodes write the Conv's own output, which so keeps its id.
static void emit_conv(emitter *state, const fr_node *conv) {
    fr_builder *builder = &state->builder;
    fr_edge *input = conv->inputs[0], *output = conv->outputs[0];
    const fr_shape *shape = &conv->inputs[1]->shape;
    fr_rounded_filters filters = state->plan.planned[output->id].filters;
    fr_edge *bytes = bytes_of(state, input);
    fr_edge *weights = fr_emit_computed(builder, conv->inputs[1]->name, *filters.weights);
    fr_edge *zero = fr_emit_scalar(builder, FERRULE_UINT8, state->plan.planned[input->id].format.zero);
    FR_WITH_ATTRIBUTES_OF(builder, conv, FR_WINDOW_ATTRIBUTE_NAMES);
    fr_edge *sums = fr_emit_cast(builder, FR_EMIT(builder, OP_ConvInteger, bytes, weights, zero), FERRULE_FLOAT32);
    fr_edge *scales = emit_vector(builder, FERRULE_FLOAT32, shape->rank - 1, shape->dims[0], filters.scales);
    fr_edge *scaled = FR_EMIT(builder, OP_Mul, sums, scales);
    fr_edge *result = FR_EMIT(builder, OP_Add, scaled, emit_bias(builder, conv, filters.corrections));
    if (builder->status) return;
    output->producer = result->producer;
    output->producer->outputs[0] = output;
    result->producer = NULL;
}

// The node itself stays, for any Shape that reads it.
static void emit_picker(emitter *state, const fr_node *node) {
    fr_builder *builder = &state->builder;
    int images = fr_node_is(node, OP_Concat) ? node->input_count : 1;
    for (int i = 0; i < images; i++) bytes_of(state, node->inputs[i]);
    fr_node *copy = builder->status ? NULL : fr_builder_need(builder, fr_graph_add_node(builder->graph, node));
    if (!copy) return;
    for (int i = 0; i < node->input_count; i++)
        copy->inputs[i] = i < images ? bytes_of(state, node->inputs[i]) : node->inputs[i];
    if (fr_node_is(node, OP_MaxPool) && node->opset < FR_BASE_OPSET) { // old versions take only floats
        copy->opset = FR_BASE_OPSET;
        copy->op = fr_op_version(OP_MaxPool, FR_BASE_OPSET);
    }
    for (int i = 0; i < node->output_count; i++) {
        fr_edge *bytes = fr_builder_need(builder, fr_graph_copy_edge(builder->graph, node->outputs[i]));
        if (!bytes) return;
        bytes->type.dtype = FERRULE_UINT8;
        bytes->calibration = NULL;
        bytes->producer = copy;
        state->rounded[node->outputs[i]->id].bytes = copy->outputs[i] = bytes;
    }
}

static bool is_held(const emitter *state, const fr_edge *edge) {
    return edge && edge->id < state->edge_count && state->plan.planned[edge->id].is_held;
}

static void emit_node(emitter *state, fr_node *node) {
    if (fr_is_quantised(&state->plan, node)) {
        emit_conv(state, node);
        return;
    }
    if (fr_image_source_of(state->plan.images, node) == FR_IMAGE_PICKED && is_held(state, node->outputs[0])) {
        emit_picker(state, node);
    } else if (!node->op || !(node->op->flags & FR_OP_SHAPE_ONLY)) {
        for (int i = 0; i < node->input_count; i++)
            if (is_held(state, node->inputs[i])) node->inputs[i] = emit_dequantised(state, node->inputs[i]);
    }
    fr_graph *graph = state->builder.graph;
    if (!FR_PUSH(&graph->arena, graph->nodes, node)) fr_builder_need(&state->builder, NULL);
}

static fr_status quantise(fr_graph *graph, const fr_rewrite_context *context, fr_arena *scratch) {
    emitter state = {{graph}, .edge_count = graph->edges.count};
    FR_TRY(fr_plan_int8(graph, context, scratch, &state.plan));
    if (!state.plan.quantises_any) return NULL;
    fr_guard *guard = fr_guard_create(scratch, graph, &state.plan);
    FR_NEED(guard && (state.rounded = fr_arena_alloc(scratch, graph->edges.count, sizeof *state.rounded)));

    const fr_node_list nodes = graph->nodes;
    graph->nodes = (fr_node_list){0};
    for (size_t i = 0; i < nodes.count && !state.builder.status; i++) {
        state.builder.name = nodes.items[i]->name;
        state.builder.choice = nodes.items[i]->choice;
        fr_guard_node(&state.builder, guard, nodes.items[i]);
        if (!state.builder.status) emit_node(&state, nodes.items[i]);
    }
    state.builder.choice = (fr_layer_choice){0};
    for (size_t i = 0; i < graph->outputs.count && !state.builder.status; i++) {
        state.builder.name = graph->outputs.items[i]->name;
        graph->outputs.items[i] = fr_guarded(&state.builder, guard, graph->outputs.items[i]);
    }
    FR_TRY(state.builder.status);
    return fr_graph_tidy(graph);
}

fr_status fr_quantise_convolutions(fr_graph *graph, const fr_rewrite_context *context) {
    bool any = false;
    for (size_t i = 0; i < graph->nodes.count && !any; i++) any = fr_asks_for_bytes(graph->nodes.items[i]);
    if (!any) return NULL;
    fr_arena scratch = {0};
    fr_status status = quantise(graph, context, &scratch);
    fr_arena_free(&scratch);
    return status;
}
