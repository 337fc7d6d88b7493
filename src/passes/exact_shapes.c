#include "passes/exact_shapes.h"

#include "passes/steps.h"

bool fr_shapes_are_at_hand(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (fr_decides_shape(node, i) && !fr_edge_tensor(node->inputs[i])) return false;
    }
    return node->op && node->op->shapes;
}

fr_status fr_call_of(const fr_node *node, fr_arena *arena, fr_call *call) {
    size_t inputs = (size_t)node->input_count, outputs = (size_t)node->output_count;
    fr_tensor *out = fr_arena_alloc(arena, 1, (inputs + outputs) * sizeof *out + inputs * sizeof(void *));
    FR_NEED(out);
    fr_tensor *given = out + outputs;
    const fr_tensor **in = (const fr_tensor **)(given + inputs);
    for (size_t i = 0; i < inputs; i++) {
        const fr_edge *edge = node->inputs[i];
        if (!edge) continue;
        given[i] = (fr_tensor){edge->type.dtype, edge->shape, edge->weight ? edge->weight->tensor.data : NULL};
        in[i] = &given[i];
    }
    for (size_t i = 0; i < outputs; i++) {
        if (node->outputs[i]) out[i] = (fr_tensor){node->outputs[i]->type.dtype, node->outputs[i]->shape};
    }
    *call = (fr_call){node, in, out, arena};
    return NULL;
}

static fr_status update_shapes(fr_node *node, fr_arena *scratch, fr_call *call) {
    FR_TRY(fr_call_of(node, scratch, call));
    FR_TRY(fr_call_shapes(call));
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) node->outputs[i]->shape = call->out[i].shape;
    }
    node->flops = fr_call_flops(call);
    return NULL;
}

fr_status fr_update_shapes(fr_node *node) {
    fr_arena scratch = {0};
    fr_status status = update_shapes(node, &scratch, &(fr_call){0});
    fr_arena_free(&scratch);
    return status;
}

static bool is_foldable(const fr_call *call) {
    const fr_node *node = call->node;
    for (int i = 0; i < node->input_count; i++) {
        if (call->in[i] && (!call->in[i]->data || fr_shape_count(&call->in[i]->shape) > FR_SMALL_ELEMENTS))
            return false;
    }
    return fr_shape_count(&call->out[0].shape) <= FR_SMALL_ELEMENTS && !(node->op->flags & FR_OP_NEVER_FOLDED) &&
           !fr_node_is(node, OP_DequantizeLinear) && call->out[0].dtype != FERRULE_STRING;
}

// A node that fails, as on a bad index, stays for each run to report. The constant has no key, like any other that is
// folded for one signature.
static fr_status complete(fr_builder *builder, fr_edge **edge, fr_arena *scratch) {
    fr_call call;
    FR_TRY(update_shapes((*edge)->producer, scratch, &call));
    if (!is_foldable(&call)) return NULL;
    fr_graph *graph = builder->graph;
    FR_NEED(call.out[0].data = fr_arena_alloc(&graph->arena, 1, fr_tensor_bytes(&call.out[0])));
    fr_status failure = fr_call_evaluate(&call);
    if (failure) return fr_unless_fatal(failure);
    const fr_weight *weight = fr_arena_copy(&graph->arena, &(fr_weight){call.out[0]}, 1, sizeof *weight);
    FR_NEED(*edge = fr_graph_add_constant(graph, (*edge)->name, weight));
    return NULL;
}

fr_edge *fr_exact(fr_builder *builder, fr_edge *emitted) {
    if (builder->status) return NULL;
    fr_arena scratch = {0};
    fr_builder_try(builder, complete(builder, &emitted, &scratch));
    fr_arena_free(&scratch);
    return builder->status ? NULL : emitted;
}

fr_edge *fr_exact_copy(fr_builder *builder, const fr_node *node, fr_edge *const *inputs) {
    return fr_exact(builder, fr_emit_copy(builder, node, inputs));
}

static fr_edge *emit_shape(fr_builder *builder, const fr_shape *shape) {
    return fr_emit_ints(builder, shape->dims, (size_t)shape->rank);
}

fr_edge *fr_exact_reshape(fr_builder *builder, fr_edge *x, const fr_shape *shape) {
    if (builder->status || fr_shape_equal(&x->shape, shape)) return builder->status ? NULL : x;
    return fr_exact(builder, FR_EMIT(builder, OP_Reshape, x, emit_shape(builder, shape)));
}

// The result is never folded, so that later nodes can tell that it repeats.
fr_edge *fr_exact_expand(fr_builder *builder, fr_edge *x, const fr_shape *shape) {
    if (builder->status || fr_shape_count(&x->shape) == fr_shape_count(shape))
        return fr_exact_reshape(builder, x, shape);
    fr_edge *expanded = FR_EMIT(builder, OP_Expand, x, emit_shape(builder, shape));
    return expanded && fr_builder_try(builder, fr_update_shapes(expanded->producer)) ? expanded : NULL;
}

fr_edge *fr_exact_slice(fr_builder *b, fr_edge *x, int axis, int64_t start, int64_t step, int64_t count) {
    if (b->status) return NULL;
    if (count == 1) step = 1;
    if (step == 1 && count == x->shape.dims[axis]) return x;
    int64_t end = start + (count - 1) * step + (step > 0 ? 1 : -1);
    fr_edge *starts = FR_INTS(b, start), *ends = FR_INTS(b, end < 0 ? INT64_MIN : end), *axes = FR_INTS(b, axis);
    return fr_exact(b, FR_EMIT(b, OP_Slice, x, starts, ends, axes, FR_INTS(b, step)));
}
