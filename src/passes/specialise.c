// Copying a graph for one signature. A probe finds every shape first, so only what is left to compute is copied.
#include "passes/probe.h"

typedef struct specialiser {
    const fr_graph *graph;
    fr_graph *copy;
    fr_probe probe;
    double *flops;    // by node id
    bool *stays;      // by node id
    bool *is_needed;  // by edge id
    fr_edge **copies; // by edge id; made when first read or written
} specialiser;

static fr_status find_shapes(specialiser *state, const fr_tensor *inputs) {
    const fr_graph *graph = state->graph;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        FR_TRY(fr_shape_check(&inputs[i].shape));
        state->probe.tensors[graph->inputs.items[i]->id] = &inputs[i];
    }
    for (size_t i = 0; i < graph->nodes.count; i++)
        FR_TRY(fr_probe_must_step(&state->probe, graph->nodes.items[i], &state->flops[i]));
    return NULL;
}

// Marks the nodes that stay, and makes room in the copy for them.
static bool choose_nodes(specialiser *state) {
    const fr_graph *graph = state->graph;
    size_t nodes = 0, links = 0, edges = graph->inputs.count + graph->outputs.count;
    for (size_t i = 0; i < graph->outputs.count; i++) state->is_needed[graph->outputs.items[i]->id] = true;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->output_count; i++) {
            const fr_edge *output = node->outputs[i];
            state->stays[index] |= output && state->is_needed[output->id] && !state->probe.tensors[output->id]->data;
        }
        if (!state->stays[index]) continue;
        for (int i = 0; i < node->input_count; i++) {
            if (!node->inputs[i] || state->is_needed[node->inputs[i]->id]) continue;
            state->is_needed[node->inputs[i]->id] = true;
            edges++;
        }
        nodes++;
        links += (size_t)node->input_count + (size_t)node->output_count;
    }
    fr_graph *copy = state->copy;
    size_t pointers = nodes + edges + 2 * links;
    if (!fr_arena_reserve(&copy->arena, nodes * sizeof(fr_node) + edges * sizeof(fr_edge) + pointers * sizeof(void *)))
        return false;
    copy->nodes = (fr_node_list){fr_arena_alloc(&copy->arena, nodes, sizeof(fr_node *)), 0, nodes};
    copy->edges = (fr_edge_list){fr_arena_alloc(&copy->arena, edges, sizeof(fr_edge *)), 0, edges};
    return copy->nodes.items && copy->edges.items;
}

// Makes a weight of the tensor, and leaves out its key to save hashing it. NULL if there is no memory.
static const fr_weight *keep_elements(fr_arena *arena, const fr_tensor *tensor) {
    if (tensor->dtype == FERRULE_STRING) return fr_weight_create(arena, tensor);
    fr_weight weight = {.tensor = *tensor};
    weight.tensor.data = fr_arena_copy(arena, tensor->data, 1, fr_tensor_bytes(tensor));
    return weight.tensor.data ? fr_arena_copy(arena, &weight, 1, sizeof weight) : NULL;
}

static fr_edge *copy_variable(specialiser *state, const fr_edge *edge) {
    fr_edge *copy = fr_graph_add_edge(state->copy, edge->name);
    if (!copy) return NULL;
    copy->type.dtype = state->probe.tensors[edge->id]->dtype;
    copy->shape = state->probe.tensors[edge->id]->shape;
    return copy;
}

// The copy's edge for `edge`. Producers are copied before their readers, so an edge with no copy yet is a constant.
static fr_edge *copy_to_read(specialiser *state, const fr_edge *edge) {
    if (state->copies[edge->id]) return state->copies[edge->id];
    const fr_weight *weight =
        edge->weight ? edge->weight : keep_elements(&state->copy->arena, state->probe.tensors[edge->id]);
    return state->copies[edge->id] = fr_graph_add_constant(state->copy, edge->name, weight);
}

static fr_status copy_node(specialiser *state, const fr_node *node, double flops) {
    fr_node *copy = fr_graph_add_node(state->copy, node);
    FR_NEED(copy);
    copy->flops = flops;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) FR_NEED(copy->inputs[i] = copy_to_read(state, node->inputs[i]));
    }
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (output) FR_NEED(copy->outputs[i] = state->copies[output->id] = copy_variable(state, output));
    }
    return NULL;
}

static fr_status specialise(specialiser *state, const fr_tensor *inputs) {
    const fr_graph *graph = state->graph;
    fr_graph *copy = state->copy;
    FR_TRY(fr_probe_start(&state->probe, graph, FR_PROBE_SPECIALISE));
    fr_arena *scratch = &state->probe.arena;
    FR_NEED(state->flops = fr_arena_alloc(scratch, graph->nodes.count, sizeof *state->flops));
    FR_NEED(state->stays = fr_arena_alloc(scratch, graph->nodes.count, sizeof *state->stays));
    FR_NEED(state->is_needed = fr_arena_alloc(scratch, graph->edges.count, sizeof *state->is_needed));
    FR_NEED(state->copies = fr_arena_alloc(scratch, graph->edges.count, sizeof *state->copies));
    FR_TRY(find_shapes(state, inputs));
    FR_NEED(choose_nodes(state));

    for (size_t i = 0; i < graph->inputs.count; i++) {
        fr_edge *input = copy_variable(state, graph->inputs.items[i]);
        FR_NEED(input && FR_PUSH(&copy->arena, copy->inputs, input));
        if (!inputs[i].data) state->copies[graph->inputs.items[i]->id] = input;
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (state->stays[i]) FR_TRY(copy_node(state, graph->nodes.items[i], state->flops[i]));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        fr_edge *output = copy_to_read(state, graph->outputs.items[i]);
        FR_NEED(output && FR_PUSH(&copy->arena, copy->outputs, output));
    }
    return fr_graph_tidy(copy);
}

fr_status fr_specialise(const fr_graph *graph, const fr_tensor *inputs, fr_graph **specialised) {
    specialiser state = {graph, *specialised = fr_graph_create(graph->name, graph->opset)};
    FR_NEED(state.copy);
    fr_status status = specialise(&state, inputs);
    fr_probe_free(&state.probe);
    if (status) {
        fr_graph_free(state.copy);
        *specialised = NULL;
    }
    return status;
}
