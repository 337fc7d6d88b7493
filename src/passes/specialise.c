// Copying a graph for one signature. A probe finds every shape first, so only what is left to compute is copied.
#include "passes/specialise.h"

#include "graph/calibrated.h"

fr_status fr_probe_graph(const fr_graph *graph, const fr_tensor *inputs, fr_probed_graph *probed) {
    fr_probe *probe = &probed->probe;
    probed->graph = graph;
    FR_TRY(fr_probe_start(probe, graph, FR_PROBE_SPECIALISE));
    FR_NEED(probed->flops = fr_arena_alloc(&probe->arena, graph->nodes.count, sizeof *probed->flops));
    for (size_t i = 0; i < graph->inputs.count; i++) {
        FR_TRY(fr_shape_check(&inputs[i].shape));
        probe->tensors[graph->inputs.items[i]->id] = &inputs[i];
    }
    for (size_t i = 0; i < graph->nodes.count; i++)
        FR_TRY(fr_probe_must_step(probe, graph->nodes.items[i], &probed->flops[i]));
    return NULL;
}

typedef struct specialiser {
    const fr_graph *graph;
    const fr_tensor *const *tensors; // by edge id
    const fr_edge_list *inputs, *outputs;
    fr_graph *copy;
    fr_arena scratch;
    bool *stays;      // by node id
    bool *is_needed;  // by edge id
    bool *is_input;   // by edge id
    fr_edge **copies; // by edge id; made when first read or written
} specialiser;

// Marks the nodes that stay, and makes room in the copy for them.
static bool choose_nodes(specialiser *state) {
    const fr_graph *graph = state->graph;
    size_t nodes = 0, links = 0, edges = state->inputs->count + state->outputs->count;
    for (size_t i = 0; i < state->inputs->count; i++) state->is_input[state->inputs->items[i]->id] = true;
    for (size_t i = 0; i < state->outputs->count; i++) state->is_needed[state->outputs->items[i]->id] = true;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->output_count; i++) {
            const fr_edge *output = node->outputs[i];
            if (!output || state->is_input[output->id]) continue;
            state->stays[index] |= state->is_needed[output->id] && !state->tensors[output->id]->data;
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
    copy->type.dtype = state->tensors[edge->id]->dtype;
    copy->shape = state->tensors[edge->id]->shape;
    fr_edge_inherit_calibration(copy, edge->calibration);
    return copy;
}

// The copy's edge for `edge`. Producers are copied before their readers, so an edge with no copy yet is a constant.
static fr_edge *copy_to_read(specialiser *state, const fr_edge *edge) {
    if (state->copies[edge->id]) return state->copies[edge->id];
    const fr_weight *weight =
        edge->weight ? edge->weight : keep_elements(&state->copy->arena, state->tensors[edge->id]);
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

static fr_status copy_part(specialiser *state, const double *flops) {
    const fr_graph *graph = state->graph;
    fr_graph *copy = state->copy;
    fr_arena *scratch = &state->scratch;
    FR_NEED(state->stays = fr_arena_alloc(scratch, graph->nodes.count, sizeof *state->stays));
    FR_NEED(state->is_needed = fr_arena_alloc(scratch, graph->edges.count, sizeof *state->is_needed));
    FR_NEED(state->is_input = fr_arena_alloc(scratch, graph->edges.count, sizeof *state->is_input));
    FR_NEED(state->copies = fr_arena_alloc(scratch, graph->edges.count, sizeof *state->copies));
    FR_NEED(choose_nodes(state));

    for (size_t i = 0; i < state->inputs->count; i++) {
        const fr_edge *edge = state->inputs->items[i];
        fr_edge *input = copy_variable(state, edge);
        FR_NEED(input && FR_PUSH(&copy->arena, copy->inputs, input));
        if (!state->tensors[edge->id]->data) state->copies[edge->id] = input;
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (state->stays[i]) FR_TRY(copy_node(state, graph->nodes.items[i], flops[i]));
    }
    for (size_t i = 0; i < state->outputs->count; i++) {
        fr_edge *output = copy_to_read(state, state->outputs->items[i]);
        FR_NEED(output && FR_PUSH(&copy->arena, copy->outputs, output));
    }
    return fr_graph_tidy(copy);
}

fr_status fr_copy_probed(const fr_probed_graph *probed, const fr_edge_list *inputs, const fr_edge_list *outputs,
                         fr_graph **copy) {
    const fr_graph *graph = probed->graph;
    specialiser state = {graph, probed->probe.tensors, inputs, outputs, fr_graph_create(graph->name, graph->opset)};
    fr_status status = state.copy ? copy_part(&state, probed->flops) : fr_out_of_memory();
    fr_arena_free(&state.scratch);
    if (status) fr_graph_free(state.copy);
    *copy = status ? NULL : state.copy;
    return status;
}

fr_status fr_specialise(const fr_graph *graph, const fr_tensor *inputs, fr_graph **specialised) {
    *specialised = NULL;
    fr_probed_graph probed;
    fr_status status = fr_probe_graph(graph, inputs, &probed);
    if (!status) status = fr_copy_probed(&probed, &graph->inputs, &graph->outputs, specialised);
    fr_probe_free(&probed.probe);
    return status;
}
