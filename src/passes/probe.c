#include "passes/probe.h"

static bool reads_elements(const fr_node *node) {
    return !node->op || !(node->op->flags & FR_OP_SHAPE_ONLY);
}

fr_status fr_probe_start(fr_probe *probe, const fr_graph *graph, fr_probe_purpose purpose) {
    *probe = (fr_probe){purpose};
    probe->tensors = fr_arena_alloc(&probe->arena, graph->edges.count, sizeof *probe->tensors);
    probe->decides_shape = fr_arena_alloc(&probe->arena, graph->edges.count, sizeof *probe->decides_shape);
    FR_NEED(probe->tensors && probe->decides_shape);

    size_t most_inputs = 0, outputs = 0;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        bool all_decide = reads_elements(node) && fr_any_output_is(node, probe->decides_shape);
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] && (all_decide || fr_decides_shape(node, i)))
                probe->decides_shape[node->inputs[i]->id] = true;
        }
        if ((size_t)node->input_count > most_inputs) most_inputs = (size_t)node->input_count;
        outputs += (size_t)node->output_count;
    }
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_weight *weight = graph->edges.items[id]->weight;
        if (weight) probe->tensors[id] = &weight->tensor;
    }
    probe->in = fr_arena_alloc(&probe->arena, most_inputs, sizeof *probe->in);
    probe->next_out = fr_arena_alloc(&probe->arena, outputs, sizeof *probe->next_out);
    FR_NEED(probe->in && probe->next_out);
    return NULL;
}

void fr_probe_free(fr_probe *probe) {
    fr_arena_free(&probe->arena);
}

static bool may_load(const fr_probe *probe, const fr_edge *edge) {
    if (!edge->weight || probe->purpose == FR_PROBE_ESTIMATE) return false;
    return probe->purpose == FR_PROBE_EVALUATE || probe->decides_shape[edge->id];
}

bool fr_probe_can_step(const fr_probe *probe, const fr_node *node) {
    if (!fr_node_is_static(node)) return false;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        const fr_tensor *tensor = probe->tensors[node->inputs[i]->id];
        if (!tensor || (!tensor->data && fr_decides_shape(node, i) && !may_load(probe, node->inputs[i]))) return false;
    }
    return true;
}

fr_status fr_probe_load(fr_probe *probe, const fr_edge *edge) {
    fr_tensor *tensor = fr_arena_copy(&probe->arena, &edge->weight->tensor, 1, sizeof *tensor);
    FR_NEED(tensor && (tensor->data = fr_arena_alloc(&probe->arena, 1, fr_tensor_bytes(tensor))));
    probe->tensors[edge->id] = tensor;
    return ferrule_weight_read(edge->weight, 0, fr_shape_count(&tensor->shape), tensor->data);
}

static bool is_small(const fr_tensor *tensor) {
    return fr_shape_count(&tensor->shape) <= FR_SMALL_ELEMENTS;
}

static bool should_evaluate(const fr_probe *probe, const fr_call *call) {
    if (probe->purpose == FR_PROBE_EVALUATE) return true;
    const fr_node *node = call->node;
    bool all_small = true;
    for (int i = 0; reads_elements(node) && i < node->input_count; i++) {
        if (!call->in[i]) continue;
        if (!call->in[i]->data) return false;
        all_small &= is_small(call->in[i]);
    }
    if (node->op->flags & FR_OP_NEVER_FOLDED) return false;
    for (int i = 0; i < node->output_count; i++) all_small &= !node->outputs[i] || is_small(&call->out[i]);
    if (probe->purpose == FR_PROBE_ESTIMATE) return all_small && fr_any_output_is(node, probe->decides_shape);
    return fr_any_output_is(node, probe->decides_shape) || (all_small && !fr_node_is(node, OP_DequantizeLinear));
}

static fr_status evaluate(fr_probe *probe, fr_call *call) {
    if (call->node->op->flags & FR_OP_RESHAPE && call->node->output_count == 1) {
        call->out[0].data = call->in[0]->data;
        return NULL;
    }
    for (int i = 0; i < call->node->output_count; i++) {
        if (call->node->outputs[i])
            FR_NEED(call->out[i].data = fr_arena_alloc(&probe->arena, 1, fr_tensor_bytes(&call->out[i])));
    }
    return fr_call_evaluate(call);
}

fr_status fr_probe_step(fr_probe *probe, const fr_node *node, double *flops) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *edge = node->inputs[i];
        if (edge && !probe->tensors[edge->id]->data && may_load(probe, edge)) FR_TRY(fr_probe_load(probe, edge));
        probe->in[i] = edge ? probe->tensors[edge->id] : NULL;
    }
    fr_call call = {node, probe->in, probe->next_out, &probe->arena};
    probe->next_out += node->output_count;
    FR_TRY(fr_call_shapes(&call));
    *flops = fr_call_flops(&call);
    if (should_evaluate(probe, &call)) FR_TRY(evaluate(probe, &call));
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) probe->tensors[node->outputs[i]->id] = &call.out[i];
    }
    return NULL;
}

fr_status fr_probe_must_step(fr_probe *probe, const fr_node *node, double *flops) {
    if (fr_probe_can_step(probe, node)) return fr_probe_step(probe, node, flops);
    return fr_node_context(fr_error(FERRULE_UNSUPPORTED, "its shapes do not follow from the signature"), node);
}
