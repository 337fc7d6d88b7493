// Replacing nodes whose inputs are all constant by weights.
#include "base/numbers.h"
#include "passes/folded_weight.h"
#include "passes/steps.h"

// A node is folded only if its results have at most this many elements, or GROWTH times as many as its source weights.
#define FREE_ELEMENTS 65536
#define GROWTH 4
// Folding evaluates with plain loops, so a costlier node, such as a large matmul, is left to a backend.
#define FREE_FLOPS 1e8
#define FLOPS_PER_ELEMENT 64
// Reading a folded weight evaluates at most this many nodes.
#define MAX_STEPS 64

typedef struct folder {
    fr_graph *graph;
    fr_arena scratch;
    bool changed;
} folder;

static bool may_fold(const fr_node *node) {
    if (!node->op || node->op->flags & FR_OP_RANDOM || !(node->op->evaluate || node->op->evaluate_values)) return false;
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && (!input->weight || (fr_decides_shape(node, i) && !fr_edge_tensor(input)))) return false;
    }
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (output && (output->type.kind != FERRULE_TENSOR || !fr_type_is_known(&output->type))) return false;
    }
    return !fr_node_is(node, OP_DequantizeLinear) && fr_fold_cost_of(node).steps < MAX_STEPS;
}

static fr_status replace(folder *state, fr_edge *edge, const fr_weight *weight) {
    fr_edge *constant = fr_graph_add_constant(state->graph, edge->name, weight);
    FR_NEED(constant);
    fr_edge_replace(edge, constant);
    state->changed = true;
    return NULL;
}

// For operators whose results' shapes depend on data, and for strings.
static fr_status fold_now(folder *state, const fr_node *node) {
    ferrule_value **results = fr_arena_alloc(&state->scratch, (size_t)node->output_count, sizeof *results);
    FR_NEED(results);
    fr_status status = fr_evaluate_constants(node, results);
    for (int i = 0; i < node->output_count; i++) {
        if (!status && results[i] && ferrule_tensor_count(results[i]) <= FREE_ELEMENTS) {
            status = replace(state, node->outputs[i], fr_weight_create(&state->graph->arena, &results[i]->tensor));
        }
        ferrule_value_release(results[i]);
    }
    return status;
}

static bool is_worth_folding(const fr_call *call) {
    int64_t inputs = fr_fold_cost_of(call->node).elements, results = 0;
    for (int i = 0; i < call->node->output_count; i++) {
        if (call->node->outputs[i]) results = fr_min(results + fr_shape_count(&call->out[i].shape), FR_MAX_ELEMENTS);
    }
    return results <= fr_max(FREE_ELEMENTS, GROWTH * inputs) &&
           fr_call_flops(call) <= FREE_FLOPS + FLOPS_PER_ELEMENT * (double)inputs;
}

static fr_status fold_shape_query(folder *state, fr_call *call) {
    fr_tensor *result = &call->out[0];
    FR_NEED(result->data = fr_arena_alloc(&state->scratch, 1, fr_tensor_bytes(result)));
    FR_TRY(fr_call_evaluate(call));
    return replace(state, call->node->outputs[0], fr_weight_create(&state->graph->arena, result));
}

static fr_status fold_static(folder *state, const fr_node *node) {
    const fr_tensor **in = fr_arena_alloc(&state->scratch, (size_t)node->input_count, sizeof *in);
    fr_call call = {node, in, fr_arena_alloc(&state->scratch, (size_t)node->output_count, sizeof(fr_tensor)),
                    &state->scratch};
    FR_NEED(in && call.out);
    for (int i = 0; i < node->input_count; i++) in[i] = node->inputs[i] ? &node->inputs[i]->weight->tensor : NULL;
    FR_TRY(fr_call_shapes(&call));
    if (!is_worth_folding(&call)) return NULL;

    bool must_be_resident = true;
    for (int i = 0; i < node->output_count; i++) {
        const fr_tensor *out = &call.out[i];
        if (node->outputs[i] && out->dtype != FERRULE_STRING && fr_shape_count(&out->shape) > FR_SMALL_ELEMENTS) {
            must_be_resident = false;
        }
    }
    if (must_be_resident)
        return node->op->flags & FR_OP_SHAPE_ONLY ? fold_shape_query(state, &call) : fold_now(state, node);

    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i] || call.out[i].dtype == FERRULE_STRING) continue;
        fr_weight *weight = fr_folded_weight_create(&state->graph->arena, node, i, &call.out[i].shape);
        FR_NEED(weight);
        if (fr_shape_count(&call.out[i].shape) <= FR_SMALL_ELEMENTS)
            FR_TRY(fr_weight_make_resident(&state->graph->arena, weight));
        FR_TRY(replace(state, node->outputs[i], weight));
    }
    return NULL;
}

static fr_status fold_node(folder *state, fr_node *node) {
    for (int i = 0; i < node->input_count; i++) node->inputs[i] = fr_edge_resolve(node->inputs[i]);
    if (!may_fold(node)) return NULL;
    fr_arena_reset(&state->scratch);
    if (fr_node_is_static(node)) return fold_static(state, node);
    return fr_fold_cost_of(node).elements <= FREE_ELEMENTS ? fold_now(state, node) : NULL;
}

fr_status fr_fold_constants(fr_graph *graph) {
    folder state = {graph};
    fr_status status = NULL;
    for (size_t i = 0; i < graph->nodes.count && !status; i++) {
        status = fr_unless_fatal(fold_node(&state, graph->nodes.items[i]));
    }
    fr_arena_free(&state.scratch);
    return status || !state.changed ? status : fr_graph_tidy(graph);
}
