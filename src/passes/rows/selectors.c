#include "passes/rows/selectors.h"

#include "graph/element.h"
#include "ops/row_rules.h"
#include "ops/window.h"
#include "passes/exact_shapes.h"

// A search for what an index follows from gives up after this many nodes.
#define MOST_SEARCHED 64

static bool has_window(const fr_node *node) {
    return fr_node_is(node, OP_Conv) || fr_node_is(node, OP_ConvInteger) ||
           (fr_node_is(node, OP_MaxPool) && node->output_count == 1);
}

static bool may_select(const fr_node *node) {
    bool is_gather =
        fr_node_is(node, OP_Gather) || fr_node_is(node, OP_GatherElements) || fr_node_is(node, OP_GatherND);
    return (is_gather || fr_node_is(node, OP_Slice) || fr_node_is(node, OP_Split) || has_window(node)) &&
           node->inputs[0]->producer;
}

// ---- Finding ----

typedef struct search {
    fr_call call;
    const fr_shape *data;
    uint32_t tried_axes;
    fr_selector best; // has a count of 0 until there is one
} search;

static void offer(search *at, int axis, fr_selection selection) {
    const fr_selection *best = &at->best.selection;
    if (at->tried_axes >> axis & 1 || !fr_selection_is_worthwhile(&selection)) return;
    if (best->count && (double)selection.count * (double)best->size >= (double)best->count * (double)selection.size)
        return;
    at->best.selection = selection;
    at->best.stride = fr_shape_span(at->data, axis + 1, at->data->rank);
    at->best.axis = axis;
}

static void offer_positions(search *at, int axis, fr_positions positions) {
    offer(at, axis, (fr_selection){at->data->dims[axis], positions.count, positions});
}

static fr_status search_slice(search *at) {
    fr_slice *slice = &at->best.slice;
    FR_TRY(fr_slice_of(&at->call, slice));
    for (int axis = 0; axis < at->data->rank; axis++)
        offer_positions(at, axis, (fr_positions){slice->shape.dims[axis], slice->start[axis], slice->step[axis]});
    return NULL;
}

static fr_status search_window(search *at) {
    const fr_node *node = at->call.node;
    fr_window window;
    FR_TRY(fr_window_of(node, at->data, fr_node_is(node, OP_MaxPool) ? NULL : &node->inputs[1]->shape, &window));
    for (int axis = 0; axis < window.rank; axis++) {
        if (!fr_window_is_pointwise(&window, axis)) continue;
        int64_t count = window.output[axis];
        offer_positions(at, 2 + axis, (fr_positions){count, 0, count > 1 ? window.stride[axis] : 1});
    }
    return NULL;
}

static fr_selection part_of_split(const fr_edge *part, int axis, int64_t start, int64_t size) {
    return (fr_selection){size, part->shape.dims[axis], {part->shape.dims[axis], start, 1}};
}

// The length of a part that is left out is known only to the shape rule.
static fr_status search_split(search *at) {
    const fr_node *node = at->call.node;
    fr_arena *arena = at->call.scratch;
    FR_TRY(fr_call_shapes(&at->call));
    int axis = fr_call_axis(&at->call, 0);
    int64_t *starts = fr_arena_alloc(arena, (size_t)node->output_count, sizeof *starts), start = 0;
    FR_NEED(at->best.starts = starts);
    const fr_selection *read = NULL;
    for (int i = 0; i < node->output_count; start += at->call.out[i++].shape.dims[axis]) {
        starts[i] = start;
        if (!node->outputs[i] || !fr_edge_is_read(node->outputs[i])) continue;
        fr_selection own = part_of_split(node->outputs[i], axis, start, at->data->dims[axis]);
        const fr_selection *part = fr_arena_copy(arena, &own, 1, sizeof own);
        FR_NEED(part);
        if (read) FR_TRY(fr_selection_unite(arena, read, part, &part));
        if (!own.count || !part) return NULL;
        read = part;
    }
    if (read) offer(at, axis, *read);
    return NULL;
}

// A bad index is left for each run to report.
static fr_status search_constant_indices(search *at, int axis, const fr_tensor *indices) {
    int64_t count = fr_shape_count(&indices->shape), size = at->data->dims[axis];
    int64_t *list = fr_arena_alloc(at->call.scratch, (size_t)count, sizeof *list);
    FR_NEED(list);
    for (int64_t i = 0; i < count; i++) {
        list[i] = fr_get_int(indices, i);
        if (list[i] < -size || list[i] >= size) return NULL;
        if (list[i] < 0) list[i] += size;
    }
    fr_positions positions;
    FR_TRY(fr_positions_of(at->call.scratch, list, count, &positions));
    offer_positions(at, axis, positions);
    return NULL;
}

static bool may_follow_a_selection(const fr_edge *edge, int *allowance) {
    const fr_node *node = edge ? edge->producer : NULL;
    if (!node) return false;
    if (--*allowance < 0 || may_select(node)) return true;
    for (int i = 0; i < node->input_count; i++) {
        if (may_follow_a_selection(node->inputs[i], allowance)) return true;
    }
    return false;
}

// The positions span the axes from `first` to before `end`.
static fr_status offer_lookup(search *at, int first, int end, int64_t count) {
    const fr_node *node = at->call.node;
    fr_lookup lookup = {node, *at->data, end, count, may_follow_a_selection(node->inputs[1], &(int){MOST_SEARCHED})};
    fr_selection selection = {fr_shape_span(at->data, first, end), count, .lookup_count = 1};
    FR_NEED(selection.lookups[0] = fr_arena_copy(at->call.scratch, &lookup, 1, sizeof lookup));
    offer(at, end - 1, selection);
    return NULL;
}

// Whether the edge is known to repeat one element along the axis.
static bool repeats_along(const fr_edge *edge, int axis) {
    if (edge->shape.dims[axis] == 1) return true;
    if (!fr_node_is(edge->producer, OP_Expand) && !fr_node_is(edge->producer, OP_Tile)) return false;
    const fr_shape *source = &edge->producer->inputs[0]->shape;
    axis -= edge->shape.rank - source->rank;
    return axis < 0 || source->dims[axis] == 1;
}

// It picks whole rows if its indices are the same across the axes after its own.
static fr_status search_elements(search *at) {
    const fr_edge *indices = at->call.node->inputs[1];
    int end = fr_call_axis(&at->call, 0) + 1;
    for (int axis = end; axis < at->data->rank; axis++) {
        if (indices->shape.dims[axis] != at->data->dims[axis] || !repeats_along(indices, axis)) return NULL;
    }
    return offer_lookup(at, 0, end, fr_shape_span(&indices->shape, 0, end));
}

static fr_status search_node(search *at) {
    const fr_node *node = at->call.node;
    if (has_window(node)) return search_window(at);
    if (fr_node_is(node, OP_Slice)) return search_slice(at);
    if (fr_node_is(node, OP_Split)) return search_split(at);
    if (fr_node_is(node, OP_GatherElements)) return search_elements(at);
    const fr_tensor *indices = at->call.in[1];
    if (fr_node_is(node, OP_GatherND)) {
        int last = indices->shape.rank - 1;
        int end = (int)(ferrule_node_int(node, "batch_dims", 0) + indices->shape.dims[last]);
        return end ? offer_lookup(at, 0, end, fr_shape_span(&indices->shape, 0, last)) : NULL;
    }
    int axis = fr_call_axis(&at->call, 0);
    int64_t count = fr_shape_count(&indices->shape);
    if (indices->data && count <= FR_SMALL_ELEMENTS) return search_constant_indices(at, axis, indices);
    return offer_lookup(at, axis, axis + 1, count);
}

fr_status fr_find_selector(const fr_node *node, uint32_t tried_axes, fr_arena *arena, const fr_selector **selector) {
    *selector = NULL;
    if (!may_select(node) || !fr_shapes_are_at_hand(node)) return NULL;
    if (has_window(node) && !ferrule_node_find_attribute(node, "strides", FERRULE_ATTRIBUTE_INTS)) return NULL;
    const fr_edge *data = node->inputs[0], *result = fr_node_output(node, 0);
    if (!fr_shape_count(&data->shape) || (result && !fr_shape_count(&result->shape))) return NULL;
    search at = {.data = &data->shape, .tried_axes = tried_axes};
    FR_TRY(fr_call_of(node, arena, &at.call));
    FR_TRY(search_node(&at));
    if (at.best.selection.count) FR_NEED(*selector = fr_arena_copy(arena, &at.best, 1, sizeof at.best));
    return NULL;
}

// ---- Replacing ----

static fr_edge *without_stride(fr_builder *builder, const fr_node *node, int axis, fr_edge *x) {
    fr_arena *arena = &builder->graph->arena;
    fr_attribute *attributes = fr_arena_copy(arena, node->attributes, node->attribute_count, sizeof *attributes);
    const fr_attribute *old = ferrule_node_find_attribute(node, "strides", FERRULE_ATTRIBUTE_INTS);
    int64_t *strides = fr_arena_copy(arena, old->ints, old->count, sizeof *strides);
    fr_edge **inputs = fr_arena_copy(arena, node->inputs, (size_t)node->input_count, sizeof *inputs);
    if (!fr_builder_try(builder, attributes && strides && inputs ? NULL : fr_out_of_memory())) return NULL;
    strides[axis - 2] = 1;
    attributes[old - node->attributes].ints = strides;
    inputs[0] = x;
    fr_node like = *node;
    like.attributes = attributes;
    return fr_exact_copy(builder, &like, inputs);
}

void fr_replace_selector(fr_builder *b, fr_node *node, const fr_selector *selector, fr_span span,
                         const fr_selection *held) {
    if (fr_node_is(node, OP_Split)) {
        for (int i = 0; i < node->output_count; i++) {
            const fr_edge *part = node->outputs[i];
            if (!part || !fr_edge_is_read(part)) continue;
            fr_selection own = part_of_split(part, selector->axis, selector->starts[i], held->size);
            fr_emit_result(b, node, i, fr_emit_selection(b, node->inputs[0], span, held, &own));
        }
        return;
    }
    fr_edge *x = fr_emit_selection(b, node->inputs[0], span, held, &selector->selection);
    const fr_slice *slice = &selector->slice;
    for (int axis = 0; fr_node_is(node, OP_Slice) && axis < slice->shape.rank; axis++) {
        if (axis != selector->axis)
            x = fr_exact_slice(b, x, axis, slice->start[axis], slice->step[axis], slice->shape.dims[axis]);
    }
    if (has_window(node)) x = without_stride(b, node, selector->axis, x);
    fr_emit_result(b, node, 0, fr_exact_reshape(b, x, &node->outputs[0]->shape));
}
