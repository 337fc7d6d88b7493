// Operators that move no data: their results are other views of their input's memory.
#include "cpu/converters/converters.h"
#include "ops/parameters.h"

static fr_status convert_reshape(void *builder, const fr_node *node) {
    fr_view view;
    FR_TRY(fr_cpu_bound_view(builder, node->inputs[0], &view));
    fr_cpu_bind(builder, node->outputs[0], &view);
    return NULL;
}

static fr_status convert_transpose(void *builder, const fr_node *node) {
    const fr_edge *input = node->inputs[0];
    int axes[FR_MAX_RANK];
    fr_view view;
    FR_TRY(fr_permutation_of(node, input->shape.rank, axes));
    FR_TRY(fr_cpu_bound_view(builder, input, &view));
    if (!fr_view_reshape_permute(&view, &input->shape, axes, &view)) {
        FR_TRY(fr_cpu_view(builder, input, &view));
        view = fr_view_permute(&view, axes);
    }
    fr_cpu_bind(builder, node->outputs[0], &view);
    return NULL;
}

static fr_status convert_expand(void *builder, const fr_node *node) {
    fr_view view;
    FR_TRY(fr_cpu_view(builder, node->inputs[0], &view));
    view = fr_view_broadcast(&view, &node->outputs[0]->shape);
    fr_cpu_bind(builder, node->outputs[0], &view);
    return NULL;
}

static fr_status convert_slice(void *builder, const fr_node *node) {
    fr_edge_call call;
    fr_slice slice;
    fr_view view;
    FR_TRY(fr_slice_of(fr_call_from_edges(&call, node), &slice));
    FR_TRY(fr_cpu_view(builder, node->inputs[0], &view));
    view.shape = slice.shape;
    for (int axis = 0; axis < view.shape.rank; axis++) {
        view.offset += slice.start[axis] * view.strides[axis];
        view.strides[axis] *= slice.step[axis];
    }
    fr_cpu_bind(builder, node->outputs[0], &view);
    return NULL;
}

// The length of a part that nothing reads, and that is therefore left out, is known only to the shape rule.
static fr_status split_lengths(cpu_lowering *lowering, const fr_node *node, fr_tensor **parts) {
    fr_edge_call storage;
    fr_call call = *fr_call_from_edges(&storage, node);
    FR_NEED(*parts = call.out = fr_arena_alloc(&lowering->work, node->output_count, sizeof **parts));
    call.scratch = &lowering->work;
    return fr_call_shapes(&call);
}

static fr_status convert_split(void *builder, const fr_node *node) {
    fr_view view;
    fr_tensor *parts;
    int axis;
    FR_TRY(fr_cpu_view(builder, node->inputs[0], &view));
    FR_TRY(fr_axis_resolve(ferrule_node_int(node, "axis", 0), view.shape.rank, &axis));
    FR_TRY(split_lengths(builder, node, &parts));
    int64_t start = 0;
    for (int i = 0; i < node->output_count; i++) {
        int64_t length = parts[i].shape.dims[axis];
        fr_view part = fr_view_narrow(&view, axis, length ? start : 0, length);
        if (node->outputs[i]) fr_cpu_bind(builder, node->outputs[i], &part);
        start += length;
    }
    return NULL;
}

CPU_CONVERTER(reshape, FR_OPS(Reshape, Flatten, Squeeze, Unsqueeze, Identity), CPU_NOT_STRINGS, convert_reshape);
CPU_CONVERTER(transpose, FR_OPS(Transpose), CPU_NOT_STRINGS, convert_transpose);
CPU_CONVERTER(expand, FR_OPS(Expand), CPU_NOT_STRINGS, convert_expand);
CPU_CONVERTER(slice, FR_OPS(Slice), CPU_NOT_STRINGS, convert_slice);
CPU_CONVERTER(split, FR_OPS(Split), CPU_NOT_STRINGS, convert_split);
