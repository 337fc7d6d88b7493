// Estimates shapes and costs by running two probes side by side, one at the nominal sizes and one at larger sizes. A
// size that differs between them is dynamic. Where a shape rule fails or is missing, both continue from a guess.
#include "ops/nn/inner_attention.h"
#include "ops/rules.h"
#include "passes/nominal.h"

enum { NOMINAL, LARGER, PROBES };

// The nominal sizes of dynamic axes.
#define NOMINAL_BATCH 1
#define NOMINAL_LENGTH 128
#define NOMINAL_IMAGE_SIDE 224
#define NOMINAL_AUDIO_SAMPLES 16000

typedef struct estimator {
    fr_probe probes[PROBES];
    int64_t assumed; // the size of each dynamic axis, or FR_UNKNOWN for the nominal ones
} estimator;

static fr_status estimate_graph(fr_graph *graph, const fr_shape *input_shapes, int64_t assumed);

static const fr_shape unknown_shape = {FR_UNKNOWN};

static int64_t nominal_size(const fr_edge *edge, int axis, bool is_input) {
    if (axis == 0) return NOMINAL_BATCH;
    if (!is_input || !fr_dtype_is_float(edge->type.dtype)) return NOMINAL_LENGTH;
    if (edge->shape.rank == 2) return NOMINAL_AUDIO_SAMPLES;
    return edge->shape.rank == 4 ? NOMINAL_IMAGE_SIDE : NOMINAL_LENGTH;
}

// Lets both probes continue as if the edge's hint were right. `given` may be NULL, or the shape to take as nominal.
static fr_status assume(estimator *state, const fr_edge *edge, const fr_shape *given, bool is_input) {
    const fr_shape *hint = &edge->shape;
    if (given && !fr_shape_is_known(given)) given = NULL;
    if (edge->type.kind != FERRULE_TENSOR || (!given && hint->rank == FR_UNKNOWN)) return NULL;
    fr_tensor nominal = {edge->type.dtype, given ? *given : *hint}, larger = nominal;
    for (int axis = 0; axis < nominal.shape.rank; axis++) {
        int64_t *size = &nominal.shape.dims[axis];
        if (*size == FR_UNKNOWN) *size = state->assumed >= 0 ? state->assumed : nominal_size(edge, axis, is_input);
        bool is_fixed = hint->rank == nominal.shape.rank && hint->dims[axis] != FR_UNKNOWN;
        larger.shape.dims[axis] = is_fixed ? *size : fr_max(2 * fr_min(*size, FR_MAX_ELEMENTS), 1);
    }
    fr_status too_large = fr_shape_check(&larger.shape);
    if (too_large) return fr_unless_fatal(too_large);
    for (int which = 0; which < PROBES; which++) {
        fr_probe *probe = &state->probes[which];
        const fr_tensor **tensor = &probe->tensors[edge->id];
        if (!*tensor) FR_NEED(*tensor = fr_arena_copy(&probe->arena, which ? &larger : &nominal, 1, sizeof nominal));
    }
    return NULL;
}

static fr_shape in_common(const fr_shape *a, const fr_shape *b) {
    if (a->rank != b->rank) return unknown_shape;
    fr_shape shape = *a;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (a->dims[axis] != b->dims[axis]) shape.dims[axis] = FR_UNKNOWN;
    }
    return shape;
}

// ---- Guesses ----

// Broadcasts the hints. The shape rule may have failed only because nominal sizes do not fit each other, as when a mask
// must be as long as two other inputs together.
static fr_shape guess_broadcast(const fr_node *node) {
    fr_shape shape = {0};
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        fr_shape other = node->inputs[i]->shape;
        if (other.rank == FR_UNKNOWN) return unknown_shape;
        if (other.rank > shape.rank) {
            other = shape;
            shape = node->inputs[i]->shape;
        }
        for (int axis = 0; axis < other.rank; axis++) {
            int64_t *size = &shape.dims[shape.rank - other.rank + axis];
            if (*size == 1 || (*size == FR_UNKNOWN && other.dims[axis] > 1)) *size = other.dims[axis];
        }
    }
    return shape;
}

static fr_shape guess_output(const fr_node *node, int output) {
    if (!node->op) return unknown_shape;
    if (fr_node_is(node, OP_INNER_Attention) && output != FR_ATTENTION_Y) return fr_any_sizes(4);
    if (fr_node_is(node, OP_Unique) && output > 0) return fr_any_sizes(1);
    if (fr_node_is(node, OP_StringSplit) && output > 0) return node->inputs[0]->shape;
    if (node->op->guess_shape) return node->op->guess_shape(node);
    return node->op->flags & FR_OP_ELEMENTWISE ? guess_broadcast(node) : unknown_shape;
}

// A multiplication and an addition for each element of each input, which at least tells heavy nodes from light ones.
static double guess_flops(const fr_probe *probe, const fr_node *node) {
    if (node->op && node->op->flags & (FR_OP_RESHAPE | FR_OP_SHAPE_ONLY | FR_OP_CONTROL)) return 0;
    double flops = 0;
    for (int i = 0; i < node->input_count; i++) {
        const fr_tensor *tensor = node->inputs[i] ? probe->tensors[node->inputs[i]->id] : NULL;
        if (tensor) flops += 2 * (double)fr_shape_count(&tensor->shape);
    }
    return flops;
}

// ---- Bodies ----

static fr_status estimate_body(const estimator *state, const fr_node *node, fr_graph *body) {
    const fr_probe *probe = &state->probes[NOMINAL];
    fr_shape *shapes = fr_alloc(body->inputs.count, sizeof *shapes);
    FR_NEED(shapes);
    size_t first_capture = body->inputs.count - (size_t)node->capture_count;
    bool is_loop = node->op && fr_node_is(node, OP_Loop);
    for (size_t i = 0; i < body->inputs.count; i++) {
        fr_edge *inner = body->inputs.items[i];
        const fr_edge *outer = NULL;
        if (i >= first_capture) {
            outer = fr_outer_captures(node)[i - first_capture];
            inner->shape = outer->shape;
            inner->shape_is_checked = outer->shape_is_checked;
        } else if (is_loop) { // carried values start as the node's inputs, but may change size
            outer = i >= 2 ? node->inputs[i] : NULL;
            if (inner->shape.rank == FR_UNKNOWN) inner->shape = fr_any_sizes(outer ? outer->shape.rank : 0);
        }
        shapes[i] = outer && probe->tensors[outer->id] ? probe->tensors[outer->id]->shape : unknown_shape;
    }
    fr_status status = estimate_graph(body, shapes, state->assumed);
    fr_free(shapes);
    return status;
}

static fr_shape guess_from_bodies(const fr_node *node, int output) {
    if (fr_node_is(node, OP_If)) {
        return in_common(&fr_body_named(node, "then_branch")->outputs.items[output]->shape,
                         &fr_body_named(node, "else_branch")->outputs.items[output]->shape);
    }
    if (!fr_node_is(node, OP_Loop)) return unknown_shape;
    const fr_shape *step = &fr_body_named(node, "body")->outputs.items[1 + output]->shape;
    if (2 + output < node->input_count - node->capture_count) return in_common(step, &node->inputs[2 + output]->shape);
    fr_shape stacked = step->rank == FR_UNKNOWN ? unknown_shape : fr_any_sizes(step->rank + 1);
    for (int axis = 1; axis < stacked.rank; axis++) stacked.dims[axis] = step->dims[axis - 1];
    return stacked;
}

// ---- The walk ----

static fr_status settle_output(estimator *state, const fr_node *node, int output) {
    fr_edge *edge = node->outputs[output];
    const fr_tensor *nominal = state->probes[NOMINAL].tensors[edge->id];
    const fr_tensor *larger = state->probes[LARGER].tensors[edge->id];
    if (nominal && larger) {
        edge->shape = in_common(&nominal->shape, &larger->shape);
        return NULL;
    }
    if (edge->shape.rank == FR_UNKNOWN && edge->type.kind == FERRULE_TENSOR) {
        edge->shape =
            node->op && node->op->flags & FR_OP_CONTROL ? guess_from_bodies(node, output) : guess_output(node, output);
    }
    if (nominal && edge->shape.rank != nominal->shape.rank) edge->shape = fr_any_sizes(nominal->shape.rank);
    return assume(state, edge, nominal ? &nominal->shape : NULL, false);
}

static fr_status estimate_node(estimator *state, fr_node *node) {
    fr_probe *probes = state->probes;
    double flops[PROBES] = {guess_flops(&probes[NOMINAL], node)};
    for (int which = 0; which < PROBES; which++) {
        FR_TRY(fr_fit_nominal_pasts(&probes[which], node));
        if (fr_probe_can_step(&probes[which], node))
            FR_TRY(fr_unless_fatal(fr_probe_step(&probes[which], node, &flops[which])));
    }
    node->flops = flops[NOMINAL];
    for (int i = 0; i < node->attribute_count; i++) {
        if (fr_body_at(node, i)) FR_TRY(estimate_body(state, node, fr_body_at(node, i)));
    }
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) FR_TRY(settle_output(state, node, i));
    }
    return NULL;
}

static fr_status estimate(estimator *state, fr_graph *graph, const fr_shape *input_shapes) {
    for (int which = 0; which < PROBES; which++)
        FR_TRY(fr_probe_start(&state->probes[which], graph, FR_PROBE_ESTIMATE));
    for (size_t i = 0; i < graph->inputs.count; i++) {
        FR_TRY(assume(state, graph->inputs.items[i], input_shapes ? &input_shapes[i] : NULL, true));
    }
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(estimate_node(state, graph->nodes.items[i]));
    return NULL;
}

static fr_status estimate_graph(fr_graph *graph, const fr_shape *input_shapes, int64_t assumed) {
    estimator state = {.assumed = assumed};
    fr_status status = estimate(&state, graph, input_shapes);
    for (int which = 0; which < PROBES; which++) fr_probe_free(&state.probes[which]);
    return status;
}

fr_status fr_estimate_shapes(fr_graph *graph, const fr_shape *input_shapes) {
    return estimate_graph(graph, input_shapes, FR_UNKNOWN);
}

fr_status fr_estimate_shapes_assuming(fr_graph *graph, int64_t size) {
    return estimate_graph(graph, NULL, size);
}
