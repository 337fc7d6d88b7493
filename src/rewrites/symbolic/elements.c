// Following an index back through the nodes that move data.
//
// An operand whose size is 1 in some run is broadcast in that run, and read at 0 whatever the index says. So wherever
// an index becomes a value, the inquiry records that the axis must be long enough for it (`lies_within`).
#include "rewrites/symbolic/elements.h"

#include <string.h>

#include "ops/rules.h"

#define MAX_DEPTH 64

typedef fr_symbolic_shape shape;
typedef const fr_size *const *indices;

static bool element_at(fr_inquiry *q, fr_edge *edge, indices at, fr_element *out);

static const shape *shape_of(const fr_inquiry *q, const fr_edge *edge) {
    return fr_symbolic_shape_of(q->symbols, edge);
}

static const fr_size *number(const fr_inquiry *q, int64_t value) {
    return fr_size_number(&q->symbols->table, value);
}

static const fr_size *sum(const fr_inquiry *q, const fr_size *a, int64_t factor, const fr_size *b) {
    return fr_size_add(&q->symbols->table, a, factor, b);
}

// The index is a variable, perhaps shifted.
static bool bound(fr_inquiry *q, const fr_size *index, const fr_size *size, bool is_exact) {
    int variable = 0;
    while (variable < FR_VARIABLES && fr_size_factor(index, q->variables[variable]) != 1) variable++;
    if (variable == FR_VARIABLES) return false;
    size = sum(q, size, -1, sum(q, index, -1, q->variables[variable]));
    if (!size || size->has_index) return false;
    for (int i = 0; i < q->bound_count; i++) {
        const fr_bound *old = &q->bounds[i];
        if (old->size == size && old->variable == variable && old->is_exact >= is_exact) return true;
    }
    if (q->bound_count == FR_MAX_BOUNDS) return false;
    q->bounds[q->bound_count++] = (fr_bound){size, variable, is_exact};
    return true;
}

static bool lies_within(fr_inquiry *q, const fr_size *index, const fr_size *size) {
    return fr_size_is(index, 0) || bound(q, index, size, false) || fr_size_is_fixed(size);
}

static bool broadcast_at(fr_inquiry *q, fr_edge *edge, indices at, int rank, fr_element *out) {
    const shape *x = edge ? shape_of(q, edge) : NULL;
    if (!x || x->rank == FR_UNKNOWN || x->rank > rank) return false;
    const fr_size *inner[FR_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        inner[axis] = fr_size_is(x->dims[axis], 1) ? number(q, 0) : at[rank - x->rank + axis];
    return element_at(q, edge, inner, out);
}

// ---- Padding masks ----

static bool may_be_flags(const fr_inquiry *q, const fr_edge *edge, indices at) {
    const shape *x = shape_of(q, edge);
    return x->rank == 2 && (!q->flags || q->flags == edge) && fr_dtype_in(edge->type.dtype, FR_INTEGERS | FR_BOOLS) &&
           fr_size_atom(at[1]) && at[1] == q->variables[FR_KEY] &&
           (at[0] == q->variables[FR_ROW] || fr_size_is(x->dims[0], 1));
}

static bool flag_at(fr_inquiry *q, fr_edge *edge, fr_element *out) {
    q->flags = edge;
    out->size = NULL;
    for (int at = 0; at < FR_CASES; at++) {
        bool is_other = at / FR_COMPARISONS == FR_FLAG_OTHER && edge->type.dtype != FERRULE_BOOL;
        out->kinds[at] = is_other ? FR_CELL_NOT_0_OR_1 : FR_CELL_NUMBER;
        out->numbers[at] = at / FR_COMPARISONS != FR_FLAG_0;
    }
    return true;
}

// ---- Nodes ----

static int long_axes(const shape *x, int *axes) {
    int count = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        if (!fr_size_is(x->dims[axis], 1)) axes[count++] = axis;
    }
    return count;
}

// Finds the same element under another shape, if that adds or drops axes of size 1, or is [rows, keys] to a flat one.
static bool reshape_index(fr_inquiry *q, const shape *y, indices at, const shape *x, bool may_bound,
                          const fr_size **inner) {
    int from[FR_MAX_RANK], to[FR_MAX_RANK], count = long_axes(y, from), inner_count = long_axes(x, to);
    for (int axis = 0; axis < x->rank; axis++) inner[axis] = number(q, 0);
    if (count == 1 && inner_count == 2) {
        const fr_size *row = inner[to[0]] = q->variables[FR_ROW], *key = inner[to[1]] = q->variables[FR_KEY];
        const fr_size *flat = sum(q, key, 1, fr_size_combine(&q->symbols->table, FR_ATOM_PRODUCT, row, x->dims[to[1]]));
        return flat && flat == at[from[0]] && lies_within(q, key, x->dims[to[1]]);
    }
    if (x->rank == FR_UNKNOWN || count != inner_count) return false;
    for (int i = 0; i < count; i++) {
        const fr_size *index = inner[to[i]] = at[from[i]], *a = y->dims[from[i]], *b = x->dims[to[i]];
        bool may_agree = may_bound && (fr_size_covers(a, b) || fr_size_covers(b, a));
        if (a != b && !(may_agree && bound(q, index, a, true) && bound(q, index, b, true))) return false;
    }
    return true;
}

static bool reshaped_at(fr_inquiry *q, const fr_edge *edge, indices at, fr_element *out) {
    const fr_size *inner[FR_MAX_RANK];
    int bound_count = q->bound_count;
    for (const fr_node *node = edge->producer; node && node->op && node->op->flags & FR_OP_RESHAPE;) {
        fr_edge *source = node->inputs[0];
        if (reshape_index(q, shape_of(q, edge), at, shape_of(q, source), !may_be_flags(q, edge, at), inner))
            return element_at(q, source, inner, out);
        q->bound_count = bound_count;
        node = source->producer;
    }
    return false;
}

static bool part_at(fr_inquiry *q, const fr_edge *edge, indices at, fr_element *out) {
    fr_edge *whole = edge->producer->inputs[0];
    const shape *y = shape_of(q, edge), *x = shape_of(q, whole);
    const fr_size *inner[FR_MAX_RANK];
    if (!fr_part_starts(q->symbols, edge, inner)) return false;
    for (int axis = 0; axis < y->rank; axis++) {
        if (y->dims[axis] != x->dims[axis] && !lies_within(q, at[axis], y->dims[axis])) return false;
        if (!(inner[axis] = sum(q, inner[axis], 1, at[axis]))) return false;
    }
    return element_at(q, whole, inner, out);
}

static bool transposed_at(fr_inquiry *q, const fr_node *node, indices at, int rank, fr_element *out) {
    int order[FR_MAX_RANK];
    const fr_size *inner[FR_MAX_RANK];
    if (!fr_transpose_order(node, rank, order)) return false;
    for (int axis = 0; axis < rank; axis++) inner[order[axis]] = at[axis];
    return broadcast_at(q, node->inputs[0], inner, rank, out);
}

// A causal mask for the new keys, after a block that lets the past through. The second part's table serves for both if,
// continued backwards, it has the block's value. Those keys are before `width`, and so is key - query.
static bool extended_at(fr_inquiry *q, const fr_node *node, indices at, int rank, fr_element *out) {
    const fr_size *inner[FR_MAX_RANK], *width = fr_axis_size(q->symbols, node->inputs[0], rank - 1);
    memcpy(inner, at, (size_t)rank * sizeof *inner);
    inner[rank - 1] = sum(q, at[rank - 1], -1, width);
    const fr_node *block = node->inputs[0]->producer;
    fr_element before;
    if (!fr_node_is(block, OP_ConstantOfShape) || !fr_filled_at(q, block, &before) || !fr_element_tabulate(&before) ||
        !broadcast_at(q, node->inputs[1], inner, rank, out) || !fr_element_tabulate(out))
        return false;
    int holding = 0;
    for (int bit = 0; bit < q->threshold_count; bit++)
        holding |= fr_size_at_most(&q->symbols->table, width, sum(q, q->thresholds[bit], 1, number(q, 1))) << bit;
    for (int each = 0; each < FR_CASES; each++) {
        if ((each & holding) == holding &&
            (out->kinds[each] != FR_CELL_NUMBER || out->numbers[each] != before.numbers[each]))
            return false;
    }
    return true;
}

static bool joined_at(fr_inquiry *q, const fr_node *node, indices at, int rank, fr_element *out) {
    int axis = fr_axis_within(node, 1, rank);
    if (axis < 0) return false;
    if (!fr_size_is_fixed(at[axis])) {
        return axis == rank - 1 && at[axis] == q->variables[FR_KEY] && node->input_count == 2 &&
               extended_at(q, node, at, rank, out);
    }
    const fr_size *inner[FR_MAX_RANK];
    memcpy(inner, at, (size_t)rank * sizeof *inner);
    int64_t place = at[axis]->constant;
    for (int i = 0; i < node->input_count; i++) {
        const fr_size *size = fr_axis_size(q->symbols, node->inputs[i], axis);
        if (!fr_size_is_fixed(size)) return false;
        inner[axis] = number(q, place);
        if (place < size->constant) return broadcast_at(q, node->inputs[i], inner, rank, out);
        place -= size->constant;
    }
    return false;
}

// An element of a list of indices, counted from the front of an axis.
static const fr_size *index_at(fr_inquiry *q, fr_edge *list, indices at, const fr_size *size) {
    fr_element index;
    if (!element_at(q, list, at, &index)) return NULL;
    if (fr_size_is_fixed(index.size) && index.size->constant < 0) index.size = sum(q, index.size, 1, size);
    return fr_size_is_natural(index.size) ? index.size : NULL;
}

static bool gathered_at(fr_inquiry *q, const fr_node *node, indices at, fr_element *out) {
    const shape *x = shape_of(q, node->inputs[0]);
    int along = fr_axis_within(node, 0, x->rank), added = shape_of(q, node->inputs[1])->rank - 1;
    const fr_size *inner[FR_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        inner[axis] = axis == along ? index_at(q, node->inputs[1], at + axis, x->dims[axis])
                                    : at[axis < along ? axis : axis + added];
    }
    return element_at(q, node->inputs[0], inner, out);
}

// The tuple that a GatherND or a ScatterND has at an index, if it names one element of the data.
static bool tuple_at(fr_inquiry *q, const fr_node *node, indices at, int rank, const fr_size **tuple) {
    const shape *x = shape_of(q, node->inputs[0]), *list = shape_of(q, node->inputs[1]);
    if (list->rank != rank + 1 || !fr_size_is(list->dims[rank], x->rank)) return false;
    const fr_size *inner[FR_MAX_RANK];
    memcpy(inner, at, (size_t)rank * sizeof *inner);
    for (int axis = 0; axis < x->rank; axis++) {
        inner[rank] = number(q, axis);
        if (!(tuple[axis] = index_at(q, node->inputs[1], inner, x->dims[axis]))) return false;
    }
    return true;
}

// PyTorch writes `x[...] = y` as a ScatterND in which each update goes to its own index.
static bool scattered_at(fr_inquiry *q, const fr_node *node, indices at, int rank, fr_element *out) {
    const fr_size *tuple[FR_MAX_RANK];
    if (strcmp(ferrule_node_string(node, "reduction", "none"), "none") != 0 || !tuple_at(q, node, at, rank, tuple))
        return false;
    for (int axis = 0; axis < rank; axis++) {
        const fr_size *size = shape_of(q, node->inputs[1])->dims[axis];
        // Along an axis that is read only at 0, a second update might land there too.
        if (tuple[axis] != at[axis] ||
            !(fr_size_is(at[axis], 0) ? fr_size_is(size, 1) : bound(q, at[axis], size, false)))
            return false;
    }
    return broadcast_at(q, node->inputs[2], at, rank, out);
}

static bool triangle_at(fr_inquiry *q, const fr_node *node, indices at, const shape *y, fr_element *out) {
    int row = y->rank - 2, column = y->rank - 1;
    if (row < 0 || !lies_within(q, at[row], y->dims[row]) || !lies_within(q, at[column], y->dims[column])) return false;
    const fr_size *above = sum(q, at[column], -1, at[row]);
    if (fr_node_input(node, 1)) above = sum(q, above, -1, fr_integer_at(q->symbols, node->inputs[1], 0));
    if (ferrule_node_int(node, "upper", 1)) above = sum(q, number(q, 0), -1, above);
    ferrule_dtype dtype = node->outputs[0]->type.dtype;
    fr_element in[3];
    return element_at(q, node->inputs[0], at, &in[0]) && fr_element_of_number(q, 0, dtype, &in[1]) &&
           fr_element_choose(q, above, in, dtype, out);
}

static const fr_size *size_at(fr_inquiry *q, const fr_node *node, const fr_size *index) {
    int rank = shape_of(q, node->inputs[0])->rank, from, to;
    if (!fr_size_is_fixed(index) || (rank == FR_UNKNOWN && ferrule_node_int(node, "start", 0) < 0)) return NULL;
    fr_shape_node_axes(node, rank == FR_UNKNOWN ? FR_MAX_RANK : rank, &from, &to);
    return index->constant < to - from ? fr_axis_size(q->symbols, node->inputs[0], from + index->constant) : NULL;
}

static const fr_size *range_at(fr_inquiry *q, const fr_node *node, const fr_size *index, const fr_size *size) {
    fr_element start, step;
    if (!broadcast_at(q, node->inputs[0], NULL, 0, &start) || !broadcast_at(q, node->inputs[2], NULL, 0, &step) ||
        !fr_size_is_fixed(step.size) || !lies_within(q, index, size))
        return NULL;
    return sum(q, start.size, step.size->constant, index);
}

static bool computed_at(fr_inquiry *q, const fr_edge *edge, indices at, fr_element *out) {
    const fr_node *node = edge->producer;
    const shape *y = shape_of(q, edge);
    const fr_size *tuple[FR_MAX_RANK];
    if (node->op->flags & FR_OP_RESHAPE) return reshaped_at(q, edge, at, out);
    if (node->op->flags & FR_OP_ELEMENTWISE) {
        fr_element in[3];
        for (int i = 0; i < node->input_count; i++) {
            if (i == 3 || !broadcast_at(q, node->inputs[i], at, y->rank, &in[i])) return false;
        }
        return fr_element_apply(q, node->opcode, in, node->input_count, edge->type.dtype, out);
    }
    switch (node->opcode) {
    case OP_Shape: return (out->size = size_at(q, node, at[0]));
    case OP_Range: return (out->size = range_at(q, node, at[0], y->dims[0]));
    case OP_ConstantOfShape: return fr_filled_at(q, node, out);
    case OP_Expand: return broadcast_at(q, node->inputs[0], at, y->rank, out);
    case OP_Slice:
    case OP_Split: return part_at(q, edge, at, out);
    case OP_Transpose: return transposed_at(q, node, at, y->rank, out);
    case OP_Concat: return joined_at(q, node, at, y->rank, out);
    case OP_Gather: return gathered_at(q, node, at, out);
    case OP_GatherND: return tuple_at(q, node, at, y->rank, tuple) && element_at(q, node->inputs[0], tuple, out);
    case OP_ScatterND: return scattered_at(q, node, at, y->rank, out);
    case OP_Trilu: return triangle_at(q, node, at, y, out);
    default: return false;
    }
}

static bool element_at(fr_inquiry *q, fr_edge *edge, indices at, fr_element *out) {
    int rank = shape_of(q, edge)->rank, thresholds = q->threshold_count, bounds = q->bound_count;
    fr_edge *flags = q->flags;
    if (rank == FR_UNKNOWN || q->depth == MAX_DEPTH || ++q->steps > FR_MAX_INQUIRY_STEPS) return false;
    for (int axis = 0; axis < rank; axis++) {
        if (!at[axis]) return false;
    }
    q->depth++;
    bool is_known = edge->weight ? fr_constant_at(q, edge->weight, at, out)
                                 : edge->producer && edge->producer->op && computed_at(q, edge, at, out);
    q->depth--;
    if (is_known) return true;
    q->threshold_count = thresholds, q->bound_count = bounds, q->flags = flags;
    return may_be_flags(q, edge, at) && flag_at(q, edge, out);
}

// ---- Questions ----

bool fr_table_at(fr_inquiry *inquiry, fr_edge *edge, const fr_size *const *index, int rank, fr_element *table) {
    inquiry->steps = 0;
    return broadcast_at(inquiry, edge, index, rank, table) && fr_element_tabulate(table);
}

const fr_size *fr_integer_at(fr_symbols *symbols, fr_edge *edge, int64_t index) {
    fr_inquiry q = {symbols};
    fr_element element;
    const fr_size *at = number(&q, index);
    return broadcast_at(&q, edge, &at, 1, &element) ? element.size : NULL;
}

bool fr_fixed_scalar(fr_symbols *symbols, fr_edge *edge, float *value) {
    fr_inquiry q = {symbols};
    const shape *x = shape_of(&q, edge);
    const fr_size *zeros[FR_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        if (!fr_size_is(x->dims[axis], 1)) return false;
        zeros[axis] = number(&q, 0);
    }
    fr_element element;
    if (!fr_table_at(&q, edge, zeros, x->rank, &element)) return false;
    *value = element.numbers[0];
    return element.kinds[0] == FR_CELL_NUMBER;
}
