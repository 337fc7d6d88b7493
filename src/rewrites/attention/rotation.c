// Finding rotary position embeddings that are spelled out on queries and new keys. With x1 and x2 the two halves of
// the elements that turn, they come in two forms, and either may be joined to elements that stay as they are:
//
//     x * Concat(c, c) + Concat(-x2, x1) * Concat(s, s)
//     Concat(x1 * c - x2 * s, x2 * c + x1 * s)
#include "ops/nn/emit.h"
#include "rewrites/attention/match.h"
#include "rewrites/patterns.h"

#define MAX_NODES 12

typedef fr_symbolic_shape shape;

typedef struct rotated {
    fr_edge *x;
    fr_found_rotation by;
} rotated;

static int64_t width_of(const fr_symbols *s, const fr_edge *edge) {
    const shape *x = fr_symbolic_shape_of(s, edge);
    return x->rank == 4 && fr_size_is_fixed(x->dims[3]) ? x->dims[3]->constant : -1;
}

// What the edge is the columns [from, to) of, or NULL.
static fr_edge *columns_of(fr_symbols *s, const fr_edge *edge, int64_t from, int64_t to) {
    const fr_size *starts[FR_MAX_RANK];
    if (!(fr_made_by(edge, OP_Slice) || fr_made_by(edge, OP_Split)) || width_of(s, edge) != to - from ||
        !fr_part_starts(s, edge, starts) || !fr_size_is(starts[3], from))
        return NULL;
    fr_edge *whole = edge->producer->inputs[0];
    for (int axis = 0; axis < 3; axis++) {
        if (!fr_size_is(starts[axis], 0) || fr_axis_size(s, whole, axis) != fr_symbolic_shape_of(s, edge)->dims[axis])
            return NULL;
    }
    return whole;
}

static const fr_node *joined_columns(const fr_symbols *s, const fr_edge *edge) {
    const fr_node *node = fr_made_by(edge, OP_Concat);
    int rank = fr_symbolic_shape_of(s, edge)->rank;
    return node && node->input_count == 2 && rank > 0 && fr_axis_within(node, 1, rank) == rank - 1 ? node : NULL;
}

// Whether the last axis holds the same elements twice.
static bool is_doubled(fr_symbols *s, const fr_edge *edge) {
    for (int i = 0; i < MAX_NODES && edge->producer && edge->producer->op; i++) {
        const fr_node *node = edge->producer;
        if (joined_columns(s, edge)) return node->inputs[0] == node->inputs[1];
        float factor;
        const fr_edge *inner = fr_unscaled(s, edge, &factor);
        bool is_unary = node->op->flags & FR_OP_ELEMENTWISE && node->input_count == 1;
        if (!inner && !is_unary && !(node->op->flags & FR_OP_RESHAPE)) return false;
        const shape *y = fr_symbolic_shape_of(s, edge),
                    *x = fr_symbolic_shape_of(s, edge = inner ? inner : node->inputs[0]);
        if (x->rank < 1 || y->rank < 1 || x->dims[x->rank - 1] != y->dims[y->rank - 1]) return false;
    }
    return false;
}

static bool is_table(const fr_symbols *s, const fr_edge *edge, int64_t width) {
    return width_of(s, edge) == width && fr_size_is(fr_symbolic_shape_of(s, edge)->dims[1], 1);
}

// What `x` is multiplied by to give the edge, or NULL.
static fr_edge *other_factor(const fr_edge *edge, const fr_edge *x) {
    const fr_node *product = fr_made_by(edge, OP_Mul);
    if (!product || !x) return NULL;
    return product->inputs[0] == x ? product->inputs[1] : product->inputs[1] == x ? product->inputs[0] : NULL;
}

// x, if the edge is Concat(-x2, x1).
static fr_edge *before_turn(fr_symbols *s, const fr_edge *edge, int64_t half) {
    const fr_node *join = joined_columns(s, edge), *negation = join ? fr_made_by(join->inputs[0], OP_Neg) : NULL;
    fr_edge *x = negation ? columns_of(s, negation->inputs[0], half, 2 * half) : NULL;
    return x && x == columns_of(s, join->inputs[1], 0, half) ? x : NULL;
}

static bool match_whole(fr_symbols *s, const fr_node *sum, rotated *r) {
    int64_t half = r->by.half;
    for (int i = 0; i < 4; i++) {
        const fr_node *turned = fr_made_by(sum->inputs[i / 2], OP_Mul);
        if (!turned || !(r->x = before_turn(s, turned->inputs[i % 2], half))) continue;
        fr_edge *cos = r->by.tables[0] = other_factor(sum->inputs[!(i / 2)], r->x);
        fr_edge *sin = r->by.tables[1] = turned->inputs[!(i % 2)];
        return cos && width_of(s, r->x) == 2 * half && is_table(s, cos, 2 * half) && is_table(s, sin, 2 * half) &&
               is_doubled(s, cos) && is_doubled(s, sin);
    }
    return false;
}

// The factor of the edge that is the columns [from, to) of something.
static fr_edge *half_in(fr_symbols *s, const fr_edge *edge, int64_t from, int64_t to) {
    const fr_node *product = fr_made_by(edge, OP_Mul);
    for (int side = 0; product && side < 2; side++) {
        if (columns_of(s, product->inputs[side], from, to)) return product->inputs[side];
    }
    return NULL;
}

static bool match_halves(fr_symbols *s, const fr_node *join, rotated *r) {
    int64_t half = r->by.half;
    const fr_node *real = fr_made_by(join->inputs[0], OP_Sub), *imaginary = fr_made_by(join->inputs[1], OP_Add);
    if (!real || !imaginary) return false;
    fr_edge *x1 = half_in(s, real->inputs[0], 0, half), *x2 = half_in(s, real->inputs[1], half, 2 * half);
    fr_edge *cos = r->by.tables[0] = other_factor(real->inputs[0], x1);
    fr_edge *sin = r->by.tables[1] = other_factor(real->inputs[1], x2);
    if (!cos || !sin || x2->producer->inputs[0] != (r->x = x1->producer->inputs[0])) return false;
    int side = other_factor(imaginary->inputs[0], x2) != cos;
    return other_factor(imaginary->inputs[side], x2) == cos && other_factor(imaginary->inputs[!side], x1) == sin &&
           width_of(s, r->x) == 2 * half && is_table(s, cos, half) && is_table(s, sin, half);
}

static bool match_turning(fr_symbols *s, const fr_edge *edge, rotated *r) {
    int64_t width = width_of(s, edge);
    r->by.half = width / 2;
    if (width < 2 || width % 2) return false;
    if (fr_made_by(edge, OP_Add)) return match_whole(s, edge->producer, r);
    return joined_columns(s, edge) && match_halves(s, edge->producer, r);
}

static bool match_rotated(fr_symbols *s, const fr_edge *edge, rotated *r) {
    if (!fr_is_private(edge, 1)) return false;
    if (match_turning(s, edge, r)) return true;
    const fr_node *join = joined_columns(s, edge);
    if (!join || !match_turning(s, join->inputs[0], r)) return false;
    fr_edge *whole = columns_of(s, r->x, 0, 2 * r->by.half);
    r->x = whole;
    return whole && whole == columns_of(s, join->inputs[1], 2 * r->by.half, width_of(s, whole));
}

bool fr_find_rotation(fr_attention_match *m, fr_found_rotation *rotation) {
    fr_symbols *s = m->symbols;
    rotated q, k;
    if (!m->inputs[FR_ATTENTION_K] || !match_rotated(s, m->inputs[FR_ATTENTION_Q], &q) ||
        !match_rotated(s, m->inputs[FR_ATTENTION_K], &k) || q.by.half != k.by.half ||
        q.by.tables[0] != k.by.tables[0] || q.by.tables[1] != k.by.tables[1] ||
        fr_axis_size(s, q.x, 2) != fr_axis_size(s, k.x, 2))
        return false;
    for (int axis = 0; axis < 3; axis += 2) {
        const fr_size *size = fr_axis_size(s, q.by.tables[0], axis), *own = fr_axis_size(s, q.x, axis);
        // Tables that give the queries more rows than they had are left to the graph.
        if (size != fr_axis_size(s, q.by.tables[1], axis) ||
            (fr_size_is(own, 1) && fr_size_is_fixed(size) && size != own))
            return false;
    }
    m->inputs[FR_ATTENTION_Q] = q.x;
    m->inputs[FR_ATTENTION_K] = k.x;
    *rotation = q.by;
    return true;
}

// Each token gets a row of the tables to itself.
void fr_emit_rotation_tables(fr_builder *b, fr_attention_match *m, const fr_found_rotation *rotation) {
    fr_edge *cos = rotation->tables[0], *rows = fr_emit_span(b, cos, 0, 3), *half = FR_INTS(b, rotation->half);
    for (int i = 0; i < 2; i++) {
        fr_edge *table = fr_emit_slice(b, rotation->tables[i], 3, FR_INTS(b, 0), half);
        m->inputs[FR_ATTENTION_COS + i] = FR_RESHAPE(b, table, rows, half);
    }
    fr_edge *places = fr_emit_range(b, rows), *batch = fr_emit_size(b, cos, 0);
    places = FR_RESHAPE(b, places, batch, fr_emit_size(b, cos, 2));
    fr_edge *queries = fr_emit_symbolic_size(b, fr_axis_size(m->symbols, m->inputs[FR_ATTENTION_Q], 2));
    m->inputs[FR_ATTENTION_POSITIONS] = FR_EMIT(b, OP_Expand, places, queries);
}
