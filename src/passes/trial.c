#include "passes/trial.h"

static bool reads_elements(const fr_node *node) {
    return !node->op || !(node->op->flags & FR_OP_SHAPE_ONLY);
}

static bool feeds_shape(const fr_trial *trial, const fr_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && trial->decides_shape[node->outputs[i]->id]) return true;
    }
    return false;
}

fr_status fr_trial_start(fr_trial *trial, const fr_graph *graph, fr_trial_purpose purpose) {
    *trial = (fr_trial){purpose};
    trial->tensors = fr_arena_alloc(&trial->arena, graph->edges.count, sizeof *trial->tensors);
    trial->decides_shape = fr_arena_alloc(&trial->arena, graph->edges.count, sizeof *trial->decides_shape);
    FR_NEED(trial->tensors && trial->decides_shape);

    size_t most_inputs = 0, outputs = 0;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        bool all_decide = reads_elements(node) && feeds_shape(trial, node);
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] && (all_decide || fr_decides_shape(node, i)))
                trial->decides_shape[node->inputs[i]->id] = true;
        }
        if ((size_t)node->input_count > most_inputs) most_inputs = (size_t)node->input_count;
        outputs += (size_t)node->output_count;
    }
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_weight *weight = graph->edges.items[id]->weight;
        if (weight) trial->tensors[id] = &weight->tensor;
    }
    trial->in = fr_arena_alloc(&trial->arena, most_inputs, sizeof *trial->in);
    trial->next_out = fr_arena_alloc(&trial->arena, outputs, sizeof *trial->next_out);
    FR_NEED(trial->in && trial->next_out);
    return NULL;
}

void fr_trial_free(fr_trial *trial) {
    fr_arena_free(&trial->arena);
}

static bool may_load(const fr_trial *trial, const fr_edge *edge) {
    if (!edge->weight || trial->purpose == FR_TRIAL_ESTIMATE) return false;
    return trial->purpose == FR_TRIAL_EVALUATE || trial->decides_shape[edge->id];
}

bool fr_trial_can_step(const fr_trial *trial, const fr_node *node) {
    if (!fr_node_is_static(node)) return false;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        const fr_tensor *tensor = trial->tensors[node->inputs[i]->id];
        if (!tensor || (!tensor->data && fr_decides_shape(node, i) && !may_load(trial, node->inputs[i]))) return false;
    }
    return true;
}

// For the rare large weight that a shape depends on.
static fr_status load(fr_trial *trial, const fr_edge *edge) {
    fr_tensor *tensor = fr_arena_copy(&trial->arena, &edge->weight->tensor, 1, sizeof *tensor);
    FR_NEED(tensor && (tensor->data = fr_arena_alloc(&trial->arena, 1, fr_tensor_bytes(tensor))));
    trial->tensors[edge->id] = tensor;
    return fr_weight_read(edge->weight, 0, fr_shape_count(&tensor->shape), tensor->data);
}

static bool is_small(const fr_tensor *tensor) {
    return fr_shape_count(&tensor->shape) <= FR_SMALL_ELEMENTS;
}

static bool should_evaluate(const fr_trial *trial, const fr_call *call) {
    if (trial->purpose == FR_TRIAL_EVALUATE) return true;
    const fr_node *node = call->node;
    bool all_small = true;
    for (int i = 0; reads_elements(node) && i < node->input_count; i++) {
        if (!call->in[i]) continue;
        if (!call->in[i]->data) return false;
        all_small &= is_small(call->in[i]);
    }
    if (node->op->flags & FR_OP_RANDOM) return false;
    for (int i = 0; i < node->output_count; i++) all_small &= !node->outputs[i] || is_small(&call->out[i]);
    if (trial->purpose == FR_TRIAL_ESTIMATE) return all_small && feeds_shape(trial, node);
    return feeds_shape(trial, node) || (all_small && !fr_node_is(node, OP_DequantizeLinear));
}

static fr_status evaluate(fr_trial *trial, fr_call *call) {
    if (call->node->op->flags & FR_OP_RESHAPE && call->node->output_count == 1) {
        call->out[0].data = call->in[0]->data;
        return NULL;
    }
    for (int i = 0; i < call->node->output_count; i++) {
        if (call->node->outputs[i])
            FR_NEED(call->out[i].data = fr_arena_alloc(&trial->arena, 1, fr_tensor_bytes(&call->out[i])));
    }
    return fr_call_evaluate(call);
}

fr_status fr_trial_step(fr_trial *trial, const fr_node *node, double *flops) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *edge = node->inputs[i];
        if (edge && !trial->tensors[edge->id]->data && may_load(trial, edge)) FR_TRY(load(trial, edge));
        trial->in[i] = edge ? trial->tensors[edge->id] : NULL;
    }
    fr_call call = {node, trial->in, trial->next_out, &trial->arena};
    trial->next_out += node->output_count;
    FR_TRY(fr_call_shapes(&call));
    *flops = fr_call_flops(&call);
    if (should_evaluate(trial, &call)) FR_TRY(evaluate(trial, &call));
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) trial->tensors[node->outputs[i]->id] = &call.out[i];
    }
    return NULL;
}

fr_status fr_trial_must_step(fr_trial *trial, const fr_node *node, double *flops) {
    if (fr_trial_can_step(trial, node)) return fr_trial_step(trial, node, flops);
    return fr_node_context(fr_error(FERRULE_UNSUPPORTED, "its shapes do not follow from the signature"), node);
}
