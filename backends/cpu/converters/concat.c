// Concat: a copy of each input that its producer has not written in place.
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/lowering_state.h"
#include "cpu/placement.h"
#include "ops/rules.h"

static bool is_same_place(const fr_view *a, const fr_view *b) {
    for (int axis = 0; axis < a->shape.rank; axis++)
        if (a->shape.dims[axis] > 1 && a->strides[axis] != b->strides[axis]) return false;
    return a->buffer == b->buffer && a->offset == b->offset;
}

// The result takes the layout of the largest input.
static fr_status place_result(cpu_lowering *lowering, const fr_node *node, fr_view *result) {
    fr_view main = {.shape = node->outputs[0]->shape}, bound, view;
    fr_view_lay_out(&main, NULL);
    int64_t largest = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]->weight || fr_shape_count(&node->inputs[i]->shape) == 0) continue;
        FR_TRY(fr_cpu_bound_view(lowering, node->inputs[i], &bound));
        if (fr_cpu_view_distinct(&bound) <= largest || !fr_view_reshape(&bound, &node->inputs[i]->shape, &view))
            continue;
        largest = fr_cpu_view_distinct(&view);
        main = view;
    }
    return fr_cpu_output_like(lowering, node->outputs[0], &main, result);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *output = node->outputs[0];
    int axis = 0;
    FR_TRY(fr_node_axis(node, 1, output->shape.rank, &axis));
    fr_view result;
    if (fr_cpu_placed_view(lowering, output, &result))
        fr_cpu_bind(lowering, output, &result);
    else
        FR_TRY(place_result(lowering, node, &result));

    int64_t start = 0;
    int in_place = fr_cpu_inputs_in_place(lowering, node);
    for (int i = 0; i < node->input_count; i++) {
        if (fr_shape_count(&node->inputs[i]->shape) == 0) continue;
        fr_view source, target = fr_view_narrow(&result, axis, start, node->inputs[i]->shape.dims[axis]);
        start += target.shape.dims[axis];
        if (i < in_place) continue;
        FR_TRY(fr_cpu_bound_view(lowering, node->inputs[i], &source));
        if (!fr_view_reshape(&source, &target.shape, &source))
            FR_TRY(fr_cpu_copy_edge(lowering, node->inputs[i], &target));
        else if (!is_same_place(&source, &target))
            FR_TRY(fr_cpu_copy(lowering, node, &source, &target));
    }
    return NULL;
}

CPU_CONVERTER(concat, FR_OPS(Concat), CPU_NOT_STRINGS, convert);
