// Rules for a composite operator that is kept whole, taken from its expansion.
//
// Each rule expands the one node in a scratch graph, and walks that graph. Nothing is stored with the node, so the
// rules stay right when a later pass changes its types or makes one of its inputs constant.
#include <string.h>

#include "passes/probe.h"

typedef struct expanded_node {
    fr_graph *graph; // its inputs and outputs are those of the node that are not left out, in order
    fr_probe probe;
    double flops;
} expanded_node;

static fr_status copy_ports(fr_graph *graph, fr_edge *const *edges, int count, fr_edge **copies, fr_edge_list *ports) {
    for (int i = 0; i < count; i++) {
        if (!edges[i]) continue;
        FR_NEED(copies[i] = fr_graph_copy_edge(graph, edges[i]));
        FR_NEED(FR_PUSH(&graph->arena, *ports, copies[i]));
    }
    return NULL;
}

// `work` starts zeroed, and is to be released even if this fails.
static fr_status expand_alone(const fr_node *node, fr_probe_purpose purpose, expanded_node *work) {
    fr_graph *graph = work->graph = fr_graph_create(node->name, *node->domain ? FR_BASE_OPSET : node->opset);
    fr_node *copy = graph ? fr_graph_add_node(graph, node) : NULL;
    FR_NEED(copy);
    FR_TRY(copy_ports(graph, node->inputs, node->input_count, copy->inputs, &graph->inputs));
    FR_TRY(copy_ports(graph, node->outputs, node->output_count, copy->outputs, &graph->outputs));
    FR_TRY(fr_graph_tidy(graph));
    FR_TRY(fr_expand_composites(graph, NULL, NULL, &(bool){false}));
    return fr_probe_start(&work->probe, graph, purpose);
}

static void release(expanded_node *work) {
    fr_probe_free(&work->probe);
    fr_graph_free(work->graph);
}

// ---- The rules ----

static fr_status walk(const fr_call *call, fr_probe_purpose purpose, expanded_node *work) {
    const fr_node *node = call->node;
    FR_TRY(expand_alone(node, purpose, work));
    fr_edge *const *input = work->graph->inputs.items;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) work->probe.tensors[(*input++)->id] = call->in[i];
    }
    for (size_t i = 0; i < work->graph->nodes.count; i++) {
        double flops;
        FR_TRY(fr_probe_must_step(&work->probe, work->graph->nodes.items[i], &flops));
        work->flops += flops;
    }
    return NULL;
}

// Copies out the results' shapes, or for FR_PROBE_EVALUATE their elements.
static fr_status find_results(fr_call *call, fr_probe_purpose purpose) {
    expanded_node work = {0};
    fr_status status = walk(call, purpose, &work);
    for (int i = 0, present = 0; !status && i < call->node->output_count; i++) {
        if (!call->node->outputs[i]) continue;
        const fr_tensor *result = work.probe.tensors[work.graph->outputs.items[present++]->id];
        if (purpose != FR_PROBE_EVALUATE) {
            call->out[i].shape = result->shape;
        } else if (fr_tensor_bytes(result)) {
            memcpy(call->out[i].data, result->data, fr_tensor_bytes(result));
        }
    }
    release(&work);
    return status;
}

static fr_status expansion_shapes(fr_call *call) {
    return find_results(call, FR_PROBE_SPECIALISE);
}

static fr_status expansion_evaluate(fr_call *call) {
    return find_results(call, FR_PROBE_EVALUATE);
}

// The shape rule has passed, so only a lack of memory can fail here, and a cost is only an estimate.
static double expansion_flops(const fr_call *call) {
    expanded_node work = {0};
    ferrule_status_free(walk(call, FR_PROBE_SPECIALISE, &work));
    release(&work);
    return work.flops;
}

// ---- Deriving them ----

static bool is_static_expansion(const fr_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        if (!fr_node_is_static(node) || node->op->flags & FR_OP_RANDOM) return false;
    }
    for (size_t id = 0; id < graph->edges.count; id++) {
        if (graph->edges.items[id]->type.dtype == FERRULE_STRING) return false; // it would not outlive the graph
    }
    return true;
}

static fr_status give_descriptor(fr_node *node, const expanded_node *work, fr_arena *arena) {
    fr_op op = *node->op;
    op.shapes = expansion_shapes;
    op.evaluate = expansion_evaluate;
    op.flops = expansion_flops;
    fr_edge *const *input = work->graph->inputs.items;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i] || !work->probe.decides_shape[(*input++)->id]) continue;
        if (i >= FR_MAX_SHAPE_INPUTS) return NULL;
        op.shape_inputs |= UINT32_C(1) << i;
    }
    const fr_op *derived = fr_arena_copy(arena, &op, 1, sizeof op);
    FR_NEED(derived);
    node->op = derived;
    return NULL;
}

fr_status fr_derive_rules(fr_node *node, fr_arena *arena) {
    if (node->op->shapes) return NULL;
    for (int i = 0; i < node->attribute_count; i++) {
        if (fr_body_at(node, i)) return NULL; // the scratch graph would share the body with other threads
    }
    expanded_node work = {0};
    fr_status status = expand_alone(node, FR_PROBE_SPECIALISE, &work);
    if (!status && is_static_expansion(work.graph)) status = give_descriptor(node, &work, arena);
    release(&work);
    return fr_unless_fatal(status);
}

bool fr_op_is_composite(const fr_op *op) {
    if (!op || !op->expand || op->evaluate_values) return false;
    return !op->evaluate || op->evaluate == expansion_evaluate || op->flags & FR_OP_INNER;
}

bool fr_node_is_composite(const fr_node *node) {
    return fr_op_is_composite(node->op);
}

bool fr_graph_has_composites(const fr_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (fr_node_is_composite(graph->nodes.items[i])) return true;
    }
    return false;
}
