// Following queries, keys and values back from the MatMuls, to where they have one head for each that is stored.
#include "rewrites/attention/match.h"
#include "rewrites/patterns.h"

// Scales are applied as one, which must not overflow or vanish where the graph's own steps would not.
#define MIN_SCALE 1e-6f
#define MAX_SCALE 1e6f
#define MAX_NODES 16

typedef fr_symbolic_shape shape;

bool fr_is_private(const fr_edge *edge, int readers) {
    for (int i = 0; i < edge->use_count && !edge->replacement; i++) readers -= !fr_node_is(edge->uses[i], OP_Shape);
    return readers >= 0 && !edge->is_output && !edge->replacement;
}

fr_edge *fr_unscaled(fr_symbols *symbols, const fr_edge *edge, float *factor) {
    const fr_node *quotient = fr_made_by(edge, OP_Div), *node = quotient ? quotient : fr_made_by(edge, OP_Mul);
    for (int side = 0; node && side < (quotient ? 1 : 2); side++) {
        if (fr_symbolic_shape_of(symbols, node->inputs[!side])->rank > 4 ||
            fr_symbolic_shape_of(symbols, node->inputs[side])->rank != fr_symbolic_shape_of(symbols, edge)->rank ||
            !fr_fixed_scalar(symbols, node->inputs[!side], factor) || !(*factor > MIN_SCALE && *factor < MAX_SCALE))
            continue;
        if (quotient) *factor = 1 / *factor;
        return node->inputs[side];
    }
    return NULL;
}

// torch.export writes one layer's length for another's, so the two are broadcast together and then taken as one.
static bool are_one_extent(fr_attention_match *m, const fr_size *a, const fr_size *b, fr_attention_extent extent) {
    return a == b || (extent != FR_EXTENTS && (fr_size_covers(a, b) || fr_size_covers(b, a)) &&
                      fr_assume(m, a, FR_EQUALS, extent) && fr_assume(m, b, FR_EQUALS, extent));
}

bool fr_keeps_matrices(fr_attention_match *m, const fr_node *node, fr_attention_extent rows,
                       fr_attention_extent columns) {
    const shape *x = fr_symbolic_shape_of(m->symbols, node->inputs[0]);
    const shape *y = fr_symbolic_shape_of(m->symbols, node->outputs[0]);
    return x->rank >= 3 && y->rank >= 3 && are_one_extent(m, x->dims[x->rank - 2], y->dims[y->rank - 2], rows) &&
           are_one_extent(m, x->dims[x->rank - 1], y->dims[y->rank - 1], columns);
}

static bool swaps_last_axes(const fr_node *node, int rank) {
    int order[FR_MAX_RANK];
    if (rank < 3 || !fr_transpose_order(node, rank, order)) return false;
    for (int axis = 0; axis < rank - 2; axis++) {
        if (order[axis] != axis) return false;
    }
    return order[rank - 1] == rank - 2;
}

// From [B, G, 1, length, size] to [B, G, repeats, length, size].
static bool repeats_heads(fr_attention_match *m, const fr_node *node, fr_operand *x) {
    const shape *from = fr_symbolic_shape_of(m->symbols, node->inputs[0]);
    const shape *to = fr_symbolic_shape_of(m->symbols, node->outputs[0]);
    if (x->repeats || x->is_transposed || from->rank != 5 || to->rank != 5 || !fr_size_is(from->dims[2], 1))
        return false;
    x->repeats = to->dims[2];
    return are_one_extent(m, from->dims[0], to->dims[0], FR_EXTENT_BATCH) && from->dims[1] == to->dims[1] &&
           are_one_extent(m, from->dims[3], to->dims[3], FR_EXTENT_KEYS) && from->dims[4] == to->dims[4];
}

// Moves to the input of the node that makes the operand, if that node leaves each matrix whole and in its order.
static bool step_back(fr_attention_match *m, int which, fr_operand *x) {
    const fr_node *node = x->edge->producer;
    if (!node || !node->op) return false;
    fr_attention_extent length = which == FR_ATTENTION_Q ? FR_EXTENT_QUERIES : FR_EXTENT_KEYS;
    float factor = 1;
    fr_edge *result = x->edge;
    bool may_scale = which != FR_ATTENTION_V && fr_is_private(result, 1);
    if (may_scale && (x->edge = fr_unscaled(m->symbols, result, &factor))) {
        x->scale *= factor;
        return true;
    }
    x->edge = fr_node_input(node, 0);
    if (node->op->flags & FR_OP_RESHAPE)
        return fr_keeps_matrices(m, node, x->is_transposed ? FR_EXTENTS : length,
                                 x->is_transposed ? length : FR_EXTENTS);
    if (fr_node_is(node, OP_Transpose) && which == FR_ATTENTION_K) {
        x->is_transposed = !x->is_transposed;
        return swaps_last_axes(node, fr_symbolic_shape_of(m->symbols, result)->rank);
    }
    // The result has the type of the queries, so theirs stays.
    if (fr_node_is(node, OP_Cast)) return which != FR_ATTENTION_Q && x->edge->type.dtype == FERRULE_FLOAT16;
    return which != FR_ATTENTION_Q && (fr_node_is(node, OP_Expand) || fr_node_is(node, OP_Tile)) &&
           repeats_heads(m, node, x);
}

// Whether the operand has four axes, of which the first is the batch of what the MatMul reads.
static bool is_usable(fr_attention_match *m, const shape *read, fr_operand *x) {
    int rank = fr_symbolic_shape_of(m->symbols, x->edge)->rank;
    // A Transpose tells the rank of its input.
    if (rank != 4 && !(rank == FR_UNKNOWN && read->rank == 4)) return false;
    for (int axis = 0; axis < 4; axis++)
        x->dims[axis] = fr_axis_size(m->symbols, x->edge, axis >= 2 && x->is_transposed ? 5 - axis : axis);
    return read->rank == 3 || are_one_extent(m, read->dims[0], x->dims[0], FR_EXTENT_BATCH);
}

bool fr_match_operand(fr_attention_match *m, int which, fr_edge *edge, bool is_transposed) {
    const shape *read = fr_symbolic_shape_of(m->symbols, edge);
    fr_operand x = {edge, is_transposed, .scale = 1}, *best = &m->operands[which];
    int assumption_count = m->assumption_count;
    *best = (fr_operand){0};
    if (read->rank != m->rank) return false;
    for (int i = 0; i < MAX_NODES; i++) {
        bool is_worse = x.is_transposed && best->edge && !best->is_transposed;
        if (!is_worse && is_usable(m, read, &x)) *best = x, assumption_count = m->assumption_count;
        if (!step_back(m, which, &x)) break;
    }
    m->assumption_count = assumption_count;
    return best->edge && !best->edge->weight;
}
