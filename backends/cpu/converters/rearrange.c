// Operators that are nothing but copies between views: Pad, CenterCropPad, Tile, DepthToSpace, SpaceToDepth and
// ConstantOfShape.
#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "ops/parameters.h"

// The padding at one end of an axis: `length` elements from `start` on, copied from those at `source`, `source + step`
// and so on.
typedef struct margin {
    int64_t start, length, source, step;
} margin;

// `region` is the result, narrowed to what is filled so far along the axes that are still to come.
static fr_status fill_margin(cpu_lowering *lowering, const fr_node *node, const fr_view *region, int axis, margin m,
                             const fr_view *value) {
    if (m.length == 0) return NULL;
    fr_view target = fr_view_narrow(region, axis, m.start, m.length);
    fr_view source = value ? fr_view_broadcast(value, &target.shape) : fr_view_narrow(region, axis, m.source, m.length);
    source.strides[axis] *= m.step;
    return fr_cpu_copy(lowering, node, &source, &target);
}

static fr_status fill_margins(cpu_lowering *lowering, const fr_node *node, const fr_view *region, int axis,
                              const fr_padding *padding, const fr_view *value) {
    int64_t before = padding->before[axis], after = padding->after[axis], end = region->shape.dims[axis] - after;
    margin first = {0, before, before, 0}, second = {end, after, end - 1, 0};
    if (padding->mode == FR_PAD_REFLECT) {
        first = (margin){0, before, 2 * before, -1};
        second = (margin){end, after, end - 2, -1};
    } else if (padding->mode == FR_PAD_WRAP) {
        first = (margin){0, before, end - before, 1};
        second = (margin){end, after, before, 1};
    }
    FR_TRY(fill_margin(lowering, node, region, axis, first, value));
    return fill_margin(lowering, node, region, axis, second, value);
}

// Applies negative padding by narrowing the view. Returns false if nothing is left, or if a margin would have to repeat
// it more than once.
static bool crop(fr_view *view, fr_padding *padding) {
    for (int axis = 0; axis < view->shape.rank; axis++) {
        int64_t start = fr_max(-padding->before[axis], 0);
        int64_t size = view->shape.dims[axis] - start - fr_max(-padding->after[axis], 0);
        padding->before[axis] = fr_max(padding->before[axis], 0);
        padding->after[axis] = fr_max(padding->after[axis], 0);
        int64_t widest = fr_max(padding->before[axis], padding->after[axis]);
        if (size <= 0 || (padding->mode == FR_PAD_REFLECT && widest >= size) ||
            (padding->mode == FR_PAD_WRAP && widest > size))
            return false;
        *view = fr_view_narrow(view, axis, start, size);
    }
    return true;
}

static fr_status pad_value(cpu_lowering *lowering, const fr_node *node, fr_view *value) {
    const fr_edge *given = fr_node_input(node, 2);
    if (!given || fr_shape_count(&given->shape) == 0)
        return fr_cpu_scalar_view(lowering, node->inputs[0]->type.dtype, ferrule_node_float(node, "value", 0), value);
    FR_TRY(fr_cpu_view(lowering, given, value));
    value->shape.rank = 0;
    return NULL;
}

static fr_status convert_pad(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_edge_call call;
    fr_padding padding;
    fr_view source, result, value;
    FR_TRY(fr_padding_of(fr_call_from_edges(&call, node), &padding));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &source));
    if (!crop(&source, &padding)) return fr_cpu_generic_step(lowering, node);
    if (fr_shape_equal(&source.shape, &node->outputs[0]->shape)) {
        fr_cpu_bind(lowering, node->outputs[0], &source);
        return NULL;
    }
    if (padding.mode == FR_PAD_CONSTANT) FR_TRY(pad_value(lowering, node, &value));
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &source, &result));
    fr_view region = result;
    int rank = source.shape.rank;
    for (int axis = 0; axis < rank; axis++)
        region = fr_view_narrow(&region, axis, padding.before[axis], source.shape.dims[axis]);
    FR_TRY(fr_cpu_copy(lowering, node, &source, &region));
    fr_order order = fr_view_order(&result);
    for (int position = rank - 1; position >= 0; position--) {
        int axis = order.axes[position];
        region.offset -= padding.before[axis] * region.strides[axis];
        region.shape.dims[axis] = result.shape.dims[axis];
        FR_TRY(fill_margins(lowering, node, &region, axis, &padding, padding.mode == FR_PAD_CONSTANT ? &value : NULL));
    }
    return NULL;
}

static fr_status convert_tile(void *builder, const fr_node *node) {
    bool done;
    FR_TRY(fr_cpu_repeat(builder, node, true, &done));
    return done ? NULL : fr_cpu_generic_step(builder, node);
}

static fr_status convert_block_move(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_edge_call call;
    fr_block_move move;
    fr_view image, source, result, target;
    FR_TRY(fr_block_move_of(fr_call_from_edges(&call, node), &move));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &image));
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &image, &result));
    // Strides can always express the splitting of axes.
    fr_view_reshape(&image, &move.split, &source);
    source = fr_view_permute(&source, move.permutation);
    fr_view_reshape(&result, &source.shape, &target);
    return fr_cpu_copy(lowering, node, &source, &target);
}

static fr_status convert_fill(void *builder, const fr_node *node) {
    const fr_attribute *given = ferrule_node_find_attribute(node, "value", FERRULE_ATTRIBUTE_TENSOR);
    fr_view view;
    FR_TRY(given ? fr_cpu_constant_view(builder, &given->tensor->tensor, &view)
                 : fr_cpu_scalar_view(builder, FERRULE_FLOAT32, 0, &view));
    view.shape.rank = 0;
    view = fr_view_broadcast(&view, &node->outputs[0]->shape);
    fr_cpu_bind(builder, node->outputs[0], &view);
    return NULL;
}

CPU_CONVERTER(pad, FR_OPS(Pad, CenterCropPad), CPU_NOT_STRINGS, convert_pad);
CPU_CONVERTER(tile, FR_OPS(Tile), CPU_NOT_STRINGS, convert_tile);
CPU_CONVERTER(block_move, FR_OPS(DepthToSpace, SpaceToDepth), CPU_NOT_STRINGS, convert_block_move);
CPU_CONVERTER(fill, FR_OPS(ConstantOfShape), CPU_NOT_STRINGS, convert_fill);
