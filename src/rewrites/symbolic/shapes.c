#include "rewrites/symbolic/shapes.h"

#include "base/numbers.h"
#include "ops/nn/inner_attention.h"
#include "ops/parameters.h"
#include "rewrites/symbolic/elements.h"

typedef fr_symbolic_shape shape;

static const shape unknown = {FR_UNKNOWN};

static const shape *input_shape(const fr_symbols *s, const fr_node *node, int input) {
    return fr_node_input(node, input) ? fr_symbolic_shape_of(s, node->inputs[input]) : &unknown;
}

static void append(shape *to, const shape *from, int first, int end) {
    for (int axis = first; axis < end && to->rank != FR_UNKNOWN; axis++) {
        if (to->rank == FR_MAX_RANK)
            *to = unknown;
        else
            to->dims[to->rank++] = from->dims[axis];
    }
}

static int resolved(int64_t axis, int rank) {
    return axis >= -rank && axis < rank ? (int)(axis < 0 ? axis + rank : axis) : -1;
}

int fr_axis_within(const fr_node *node, int64_t otherwise, int rank) {
    return resolved(ferrule_node_int(node, "axis", otherwise), rank);
}

const fr_size *fr_axis_size(fr_symbols *symbols, fr_edge *edge, int64_t axis) {
    const shape *known = fr_symbolic_shape_of(symbols, edge);
    if (known->rank == FR_UNKNOWN)
        return axis >= 0 && axis < FR_MAX_RANK ? fr_size_axis(&symbols->table, edge, axis) : NULL;
    int at = resolved(axis, known->rank);
    return at < 0 ? NULL : known->dims[at];
}

// ---- Lists of integers ----

// The items of an input, or else of an attribute, as the "dims" of a shape. An item that is not known is NULL.
static shape list_of(fr_symbols *s, const fr_node *node, int input, const char *attribute) {
    size_t count = 0;
    const int64_t *ints = attribute ? ferrule_node_ints(node, attribute, &count) : NULL;
    fr_edge *edge = fr_node_input(node, input);
    const shape *form = input_shape(s, node, input);
    if (form->rank == 1 && fr_size_is_fixed(form->dims[0]))
        count = (size_t)form->dims[0]->constant;
    else if (edge || !ints)
        return unknown;
    if (count > FR_MAX_RANK) return unknown;
    shape list = {(int)count};
    for (int i = 0; i < list.rank; i++)
        list.dims[i] = edge ? fr_integer_at(s, edge, i) : fr_size_number(&s->table, ints[i]);
    return list;
}

// A bit for each axis in the list; -1 unless they are all known, valid and distinct.
static int64_t axes_of(const shape *list, int rank) {
    int64_t axes = list->rank == FR_UNKNOWN || rank == FR_UNKNOWN ? -1 : 0;
    for (int i = 0; i < list->rank && axes >= 0; i++) {
        int axis = fr_size_is_fixed(list->dims[i]) ? resolved(list->dims[i]->constant, rank) : -1;
        axes = axis < 0 || axes >> axis & 1 ? -1 : axes | INT64_C(1) << axis;
    }
    return axes;
}

// ---- Moving data ----

static shape broadcast(fr_symbols *s, const shape *a, const shape *b) {
    if (a->rank == FR_UNKNOWN || b->rank == FR_UNKNOWN) return unknown;
    if (a->rank < b->rank) return broadcast(s, b, a);
    shape result = *a;
    for (int axis = 0; axis < b->rank; axis++) {
        const fr_size **size = &result.dims[a->rank - b->rank + axis];
        *size = fr_size_combine(&s->table, FR_ATOM_BROADCAST, *size, b->dims[axis]);
    }
    return result;
}

static shape only_sizes(shape list) {
    for (int i = 0; i < list.rank; i++) list.dims[i] = fr_size_is_natural(list.dims[i]) ? list.dims[i] : NULL;
    return list;
}

// Without `allowzero`, an item that turns out to be 0 copies the input's size. So it is taken at its word only if it
// cannot be 0, or the input is then empty.
static bool means_itself(const fr_size *item, const shape *x) {
    bool is_safe = fr_size_is_natural(item) && item->constant > 0;
    for (int axis = 0; axis < x->rank; axis++) is_safe |= fr_size_is_zero_with(x->dims[axis], item);
    return is_safe;
}

static shape reshaped(fr_symbols *s, const fr_node *node, const shape *x) {
    shape y = list_of(s, node, 1, "shape");
    bool allows_zero = ferrule_node_int(node, "allowzero", 0);
    int open = -1;
    for (int axis = 0; axis < y.rank; axis++) {
        const fr_size **size = &y.dims[axis];
        if (fr_size_is(*size, -1)) open = axis;
        if (fr_size_is(*size, 0) && !allows_zero)
            *size = fr_axis_size(s, node->inputs[0], axis);
        else if (!allows_zero && !means_itself(*size, x))
            *size = NULL;
    }
    y = only_sizes(y);
    if (open < 0 || x->rank == FR_UNKNOWN) return y;
    y.dims[open] = fr_size_number(&s->table, 1);
    y.dims[open] = fr_size_ratio(&s->table, x->dims, x->rank, y.dims, y.rank);
    return y;
}

static shape flattened(fr_symbols *s, const fr_node *node, const shape *x) {
    int axis = ferrule_node_int(node, "axis", 1) == x->rank ? x->rank : fr_axis_within(node, 1, x->rank);
    if (axis < 0) return (shape){2};
    return (shape){2,
                   {fr_size_ratio(&s->table, x->dims, axis, NULL, 0),
                    fr_size_ratio(&s->table, x->dims + axis, x->rank - axis, NULL, 0)}};
}

static shape unsqueezed(fr_symbols *s, const fr_node *node, const shape *x) {
    shape list = list_of(s, node, 1, "axes"), y = {x->rank + list.rank};
    int64_t axes = x->rank == FR_UNKNOWN || y.rank > FR_MAX_RANK ? -1 : axes_of(&list, y.rank);
    if (axes < 0) return unknown;
    for (int axis = 0, next = 0; axis < y.rank; axis++)
        y.dims[axis] = axes >> axis & 1 ? fr_size_number(&s->table, 1) : x->dims[next++];
    return y;
}

static shape reduced(fr_symbols *s, const fr_node *node, const shape *x, bool keeps_axes) {
    shape list = list_of(s, node, 1, "axes"), y = {0};
    int64_t axes = list.rank > 0 ? axes_of(&list, x->rank) : -1;
    if (axes < 0)
        return x->rank == 1 && fr_node_is(node, OP_Squeeze) && fr_size_is(x->dims[0], 1) && list.rank ? y : unknown;
    for (int axis = 0; axis < x->rank; axis++) {
        if (!(axes >> axis & 1))
            y.dims[y.rank++] = x->dims[axis];
        else if (keeps_axes)
            y.dims[y.rank++] = fr_size_number(&s->table, 1);
    }
    return y;
}

bool fr_transpose_order(const fr_node *node, int rank, int order[FR_MAX_RANK]) {
    fr_status status = rank == FR_UNKNOWN ? NULL : fr_permutation_of(node, rank, order);
    bool is_valid = rank != FR_UNKNOWN && !status;
    ferrule_status_free(status);
    return is_valid;
}

static shape transposed(fr_symbols *s, const fr_node *node, const shape *x) {
    shape y = {x->rank == FR_UNKNOWN ? list_of(s, node, 1, "perm").rank : x->rank};
    int order[FR_MAX_RANK];
    if (!fr_transpose_order(node, y.rank, order) || !y.rank) return unknown;
    for (int axis = 0; axis < y.rank; axis++) y.dims[axis] = fr_axis_size(s, node->inputs[0], order[axis]);
    return y;
}

// The inputs agree on the other axes. The last input's sizes are taken, as a cache's new keys have the sizes that the
// rest of the model uses.
static shape joined(fr_symbols *s, const fr_node *node) {
    shape y = unknown;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) return unknown;
        if (input_shape(s, node, i)->rank != FR_UNKNOWN) y = *input_shape(s, node, i);
    }
    int along = fr_axis_within(node, 1, y.rank);
    if (along < 0) return unknown;
    y.dims[along] = fr_size_number(&s->table, 0);
    for (int i = 0; i < node->input_count; i++) {
        for (int axis = 0; axis < y.rank; axis++) {
            const fr_size *size = fr_axis_size(s, node->inputs[i], axis);
            if (axis == along)
                y.dims[axis] = fr_size_add(&s->table, y.dims[axis], 1, size);
            else if (fr_size_is_fixed(size))
                y.dims[axis] = size;
        }
    }
    return y;
}

static shape tiled(fr_symbols *s, const fr_node *node) {
    shape y = only_sizes(list_of(s, node, 1, NULL));
    for (int axis = 0; axis < y.rank; axis++)
        y.dims[axis] =
            fr_size_combine(&s->table, FR_ATOM_PRODUCT, y.dims[axis], fr_axis_size(s, node->inputs[0], axis));
    return y;
}

static shape gathered(fr_symbols *s, const fr_node *node, const shape *x, const char *attribute) {
    const shape *indices = input_shape(s, node, 1);
    int axis = resolved(ferrule_node_int(node, attribute, 0), x->rank);
    if (axis < 0 || indices->rank == FR_UNKNOWN) return unknown;
    shape y = {0};
    append(&y, x, 0, axis);
    append(&y, indices, 0, indices->rank);
    append(&y, x, axis + 1, x->rank);
    // Its table may hold two elements in a byte.
    if (fr_node_is(node, OP_MS_GatherBlockQuantized) && y.rank > 0) y.dims[y.rank - 1] = NULL;
    return y;
}

static shape gathered_by_tuples(const fr_node *node, const shape *x, const shape *indices) {
    const fr_size *depth = indices->rank > 0 ? indices->dims[indices->rank - 1] : NULL;
    if (!fr_size_is_fixed(depth) || depth->constant > x->rank || ferrule_node_int(node, "batch_dims", 0))
        return unknown;
    shape y = {0};
    append(&y, indices, 0, indices->rank - 1);
    append(&y, x, (int)depth->constant, x->rank);
    return y;
}

// ---- Parts ----

// A slice's start or end, counted from the front. It may lie beyond the axis.
static const fr_size *from_front(fr_symbols *s, const fr_size *bound, const fr_size *size) {
    if (fr_size_is_natural(bound)) return bound;
    if (!fr_size_is_fixed(bound)) return NULL;
    if (bound->constant < -FR_MAX_ELEMENTS) return fr_size_number(&s->table, 0);
    return fr_size_combine(&s->table, FR_ATOM_EXCESS, size, fr_size_number(&s->table, -bound->constant));
}

static shape sliced(fr_symbols *s, const fr_node *node, const fr_size **starts) {
    shape y = *input_shape(s, node, 0), from = list_of(s, node, 1, "starts"), to = list_of(s, node, 2, "ends");
    shape axes = list_of(s, node, 3, "axes"), steps = list_of(s, node, 4, NULL);
    if (!fr_node_input(node, 3) && !ferrule_node_ints(node, "axes", &(size_t){0})) {
        axes.rank = from.rank;
        for (int i = 0; i < axes.rank; i++) axes.dims[i] = fr_size_number(&s->table, i);
    }
    if (axes_of(&axes, y.rank) < 0 || from.rank != axes.rank || to.rank != axes.rank) {
        for (int axis = 0; axis < y.rank; axis++) starts[axis] = NULL;
        return (shape){y.rank};
    }
    for (int i = 0; i < axes.rank; i++) {
        int axis = resolved(axes.dims[i]->constant, y.rank);
        bool is_dense = !fr_node_input(node, 4) || (i < steps.rank && fr_size_is(steps.dims[i], 1));
        const fr_size *size = y.dims[axis], *end = from_front(s, to.dims[i], size);
        bool is_to_end = fr_size_is_fixed(end) && end->constant >= FR_MAX_ELEMENTS;
        starts[axis] = is_dense ? from_front(s, from.dims[i], size) : NULL;
        end = is_to_end ? size : fr_size_combine(&s->table, FR_ATOM_MIN, end, size);
        y.dims[axis] = fr_size_combine(&s->table, FR_ATOM_EXCESS, end, starts[axis]);
    }
    return y;
}

static shape split(fr_symbols *s, const fr_node *node, const fr_edge *part, const fr_size **starts) {
    shape y = *input_shape(s, node, 0), sizes = only_sizes(list_of(s, node, 1, "split"));
    int axis = fr_axis_within(node, 0, y.rank);
    if (axis < 0) return unknown;
    const fr_size *parts = fr_size_number(&s->table, node->output_count), *even = NULL;
    if (!fr_node_input(node, 1) && !ferrule_node_ints(node, "split", &(size_t){0}))
        even = fr_size_ratio(&s->table, &y.dims[axis], 1, &parts, 1);
    for (int i = 0; i < node->output_count; i++) {
        y.dims[axis] = i < sizes.rank ? sizes.dims[i] : even;
        if (node->outputs[i] == part) break;
        starts[axis] = fr_size_add(&s->table, starts[axis], 1, y.dims[axis]);
    }
    return y;
}

static shape part_of(fr_symbols *s, const fr_edge *part, const fr_size **starts) {
    const fr_node *node = part->producer;
    for (int axis = 0; axis < FR_MAX_RANK; axis++) starts[axis] = fr_size_number(&s->table, 0);
    return fr_node_is(node, OP_Slice) ? sliced(s, node, starts) : split(s, node, part, starts);
}

bool fr_part_starts(fr_symbols *symbols, const fr_edge *part, const fr_size *starts[FR_MAX_RANK]) {
    return part_of(symbols, part, starts).rank != FR_UNKNOWN;
}

// ---- The rest ----

void fr_shape_node_axes(const fr_node *node, int rank, int *from, int *to) {
    int64_t start = ferrule_node_int(node, "start", 0), end = ferrule_node_int(node, "end", rank);
    *from = (int)fr_clamp(start < 0 ? start + rank : start, 0, rank);
    *to = (int)fr_clamp(end < 0 ? end + rank : end, *from, rank);
}

static shape of_shape(fr_symbols *s, const fr_node *node, const shape *x) {
    if (x->rank == FR_UNKNOWN) return (shape){1};
    int from, to;
    fr_shape_node_axes(node, x->rank, &from, &to);
    return (shape){1, {fr_size_number(&s->table, to - from)}};
}

static shape of_range(fr_symbols *s, const fr_node *node) {
    if (!fr_size_is(fr_integer_at(s, node->inputs[2], 0), 1)) return (shape){1};
    const fr_size *start = fr_integer_at(s, node->inputs[0], 0), *end = fr_integer_at(s, node->inputs[1], 0);
    return (shape){1, {fr_size_combine(&s->table, FR_ATOM_EXCESS, end, start)}};
}

static shape multiplied(fr_symbols *s, shape a, shape b) {
    if (a.rank < 2 || b.rank < 2) return unknown;
    a.dims[a.rank - 1] = b.dims[b.rank - 2] = fr_size_number(&s->table, 1);
    return broadcast(s, &a, &b);
}

static shape with_last(shape x, const fr_size *size) {
    if (x.rank > 0) x.dims[x.rank - 1] = size;
    return x;
}

static shape rule(fr_symbols *s, const fr_node *node, int output) {
    const shape *x = input_shape(s, node, 0);
    const fr_size *starts[FR_MAX_RANK];
    if (node->op->flags & FR_OP_ELEMENTWISE && !fr_node_is(node, OP_Clip)) {
        shape y = *x;
        for (int i = 1; i < node->input_count; i++) y = broadcast(s, &y, input_shape(s, node, i));
        return y;
    }
    if (fr_node_is(node, OP_Split) || fr_node_is(node, OP_Slice)) return part_of(s, node->outputs[output], starts);
    if (output) return fr_node_is(node, OP_DynamicQuantizeLinear) ? (shape){0} : unknown;
    switch (node->opcode) {
    case OP_Clip:
    case OP_CumSum:
    case OP_DequantizeLinear:
    case OP_DynamicQuantizeLinear:
    case OP_LayerNormalization:
    case OP_QuantizeLinear:
    case OP_RMSNormalization:
    case OP_ScatterND:
    case OP_Softmax:
    case OP_Trilu: return *x;
    case OP_ReduceMax:
    case OP_ReduceMean:
    case OP_ReduceSum: return reduced(s, node, x, ferrule_node_int(node, "keepdims", 1));
    case OP_Squeeze: return reduced(s, node, x, false);
    case OP_Unsqueeze: return unsqueezed(s, node, x);
    case OP_Reshape: return reshaped(s, node, x);
    case OP_Flatten: return flattened(s, node, x);
    case OP_Transpose: return transposed(s, node, x);
    case OP_Concat: return joined(s, node);
    case OP_Tile: return tiled(s, node);
    case OP_Expand: {
        shape target = only_sizes(list_of(s, node, 1, NULL));
        return broadcast(s, x, &target);
    }
    case OP_ConstantOfShape: return only_sizes(list_of(s, node, 0, NULL));
    case OP_Gather: return gathered(s, node, x, "axis");
    case OP_MS_GatherBlockQuantized: return gathered(s, node, x, "gather_axis");
    case OP_GatherND: return gathered_by_tuples(node, x, input_shape(s, node, 1));
    case OP_Shape: return of_shape(s, node, x);
    case OP_Range: return of_range(s, node);
    case OP_MatMul:
    case OP_MatMulInteger: return multiplied(s, *x, *input_shape(s, node, 1));
    case OP_MS_MatMulNBits: return with_last(*x, fr_size_number(&s->table, ferrule_node_int(node, "N", 0)));
    case OP_Gemm:
        return (shape){2,
                       {fr_axis_size(s, node->inputs[0], ferrule_node_int(node, "transA", 0) != 0),
                        fr_axis_size(s, node->inputs[1], ferrule_node_int(node, "transB", 0) == 0)}};
    case OP_INNER_Attention: {
        const shape *values = input_shape(s, node, FR_ATTENTION_V);
        return with_last(*x, x->rank == 4 && values->rank == 4 ? values->dims[3] : NULL);
    }
    default: return unknown;
    }
}

static void settle(fr_symbols *s, fr_edge *edge, shape found) {
    for (int axis = 0; axis < found.rank; axis++) {
        if (!fr_size_is_natural(found.dims[axis])) found.dims[axis] = fr_size_axis(&s->table, edge, axis);
    }
    s->shapes[edge->id] = found;
}

fr_status fr_find_symbolic_shapes(const fr_graph *graph, fr_symbols *symbols) {
    *symbols = (fr_symbols){0};
    FR_NEED(symbols->shapes = fr_arena_alloc(&symbols->table.arena, graph->edges.count, sizeof(shape)));
    for (size_t id = 0; id < graph->edges.count; id++) {
        fr_edge *edge = graph->edges.items[id];
        shape given = {edge->weight || (edge->shape_is_checked && !edge->producer) ? edge->shape.rank : FR_UNKNOWN};
        for (int axis = 0; axis < given.rank; axis++)
            given.dims[axis] = fr_size_number(&symbols->table, edge->shape.dims[axis]);
        settle(symbols, edge, given);
    }
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; node->op && i < node->output_count; i++) {
            if (node->outputs[i]) settle(symbols, node->outputs[i], rule(symbols, node, i));
        }
    }
    FR_NEED(!symbols->table.out_of_memory);
    return NULL;
}
