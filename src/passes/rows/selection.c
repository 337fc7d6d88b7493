#include "passes/rows/selection.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "ops/nn/checks.h"
#include "passes/exact_shapes.h"

// Two sets of positions are merged one by one only up to this size, which keeps planning quick.
#define MOST_MERGED 1024

// ---- Spans ----

bool fr_span_find(const fr_shape *shape, int64_t size, int64_t stride, fr_span *span) {
    if (!fr_shape_count(shape)) return false;
    int last = shape->rank - 1;
    int64_t below = 1;
    while (last >= 0 && below * shape->dims[last] <= stride) below *= shape->dims[last--];
    if (last < 0 || stride % below) return false;
    int64_t inner = stride / below, covered = shape->dims[last];
    *span = (fr_span){last, last, covered / (size * inner), inner};
    if (covered % (size * inner) == 0) return true;
    while (covered < size && span->first > 0) covered *= shape->dims[--span->first];
    span->outer = 1;
    return inner == 1 && covered == size;
}

fr_shape fr_span_shape(fr_shape shape, fr_span span, int64_t count) {
    for (int axis = span.first; axis < span.last; axis++) shape.dims[axis] = 1;
    shape.dims[span.last] = span.outer * count * span.inner;
    return shape;
}

// ---- Fixed positions ----

static int64_t position_at(const fr_positions *positions, int64_t index) {
    return positions->list ? positions->list[index] : positions->start + index * positions->step;
}

fr_status fr_positions_of(fr_arena *arena, const int64_t *list, int64_t count, fr_positions *positions) {
    *positions = (fr_positions){count, count ? list[0] : 0, count > 1 ? list[1] - list[0] : 1};
    bool is_even = positions->step != 0;
    for (int64_t i = 2; is_even && i < count; i++) is_even = list[i] == position_at(positions, i);
    if (!is_even) FR_NEED(positions->list = fr_arena_copy(arena, list, (size_t)count, sizeof *list));
    return NULL;
}

static bool positions_equal(const fr_positions *a, const fr_positions *b) {
    if (a->count != b->count || !a->list != !b->list) return false;
    if (a->list) return !memcmp(a->list, b->list, (size_t)a->count * sizeof *a->list);
    return a->start == b->start && a->step == b->step;
}

static int compare_positions(const void *a, const void *b) {
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

static bool is_run(const fr_positions *positions) {
    return !positions->list && positions->step == 1;
}

// The result is one of the two if they are equal or the other is empty, and is otherwise in ascending order.
static fr_status merge(fr_arena *arena, const fr_positions *a, const fr_positions *b, fr_positions *both) {
    *both = a->count ? *a : *b;
    if (!a->count || !b->count || positions_equal(a, b)) return NULL;
    int64_t from = INT64_MAX, to = 0, total = a->count + b->count;
    for (const fr_positions *each = a; each; each = each == a ? b : NULL) {
        for (int64_t i = 0; i < each->count; i += each->list ? 1 : fr_max(1, each->count - 1)) {
            from = fr_min(from, position_at(each, i));
            to = fr_max(to, position_at(each, i) + 1);
        }
    }
    *both = (fr_positions){to - from, from, 1};
    if (total > MOST_MERGED || (is_run(a) && is_run(b) && total >= to - from)) return NULL;
    int64_t list[MOST_MERGED], count = 0;
    for (int64_t i = 0; i < total; i++) list[i] = i < a->count ? position_at(a, i) : position_at(b, i - a->count);
    qsort(list, (size_t)total, sizeof *list, compare_positions);
    for (int64_t i = 0; i < total; i++) {
        if (!count || list[i] != list[count - 1]) list[count++] = list[i];
    }
    return fr_positions_of(arena, list, count, both);
}

// Where a position is in the result of `merge`.
static int64_t rank_of(const fr_positions *merged, int64_t position) {
    if (!merged->list) return (position - merged->start) / merged->step;
    const int64_t *found = bsearch(&position, merged->list, (size_t)merged->count, sizeof position, compare_positions);
    return found - merged->list;
}

// ---- Unions ----

bool fr_selection_is_worthwhile(const fr_selection *selection) {
    return selection->count > 0 && 4 * selection->count <= 3 * selection->size;
}

// The rank of the lookup's first row, or -1 if the selection does not have it.
static int64_t offset_of(const fr_selection *selection, const fr_lookup *lookup) {
    int64_t offset = selection->fixed.count;
    for (int i = 0; i < selection->lookup_count; offset += selection->lookups[i++]->count) {
        if (selection->lookups[i] == lookup) return offset;
    }
    return -1;
}

// Rows that are computed for several readers need all their indices first, so none may follow from another's rows.
static bool may_share(const fr_selection *selection) {
    for (int i = 0; i < selection->lookup_count; i++) {
        if (selection->lookups[i]->may_follow_a_selection) return false;
    }
    return true;
}

fr_status fr_selection_unite(fr_arena *arena, const fr_selection *a, const fr_selection *b, const fr_selection **both) {
    *both = a == b ? a : NULL;
    if (a == b || !may_share(a) || !may_share(b)) return NULL;
    fr_selection united = *a;
    FR_TRY(merge(arena, &a->fixed, &b->fixed, &united.fixed));
    united.count += united.fixed.count - a->fixed.count;
    for (int i = 0; i < b->lookup_count; i++) {
        if (offset_of(a, b->lookups[i]) >= 0) continue;
        if (united.lookup_count == FR_MOST_LOOKUPS) return NULL;
        united.lookups[united.lookup_count++] = b->lookups[i];
        united.count += b->lookups[i]->count;
    }
    if (fr_selection_is_worthwhile(&united)) FR_NEED(*both = fr_arena_copy(arena, &united, 1, sizeof united));
    return NULL;
}

// ---- Emitting ----

static fr_edge *emit_gather(fr_builder *b, fr_edge *x, int axis, fr_edge *indices) {
    fr_with_int(b, "axis", axis);
    return fr_exact(b, FR_EMIT(b, OP_Gather, x, indices));
}

static fr_edge *emit_list(fr_builder *b, const fr_positions *positions) {
    if (positions->list) return fr_emit_ints(b, positions->list, (size_t)positions->count);
    fr_edge *start = fr_emit_scalar(b, FERRULE_INT64, (double)positions->start);
    fr_edge *limit = fr_emit_scalar(b, FERRULE_INT64, (double)position_at(positions, positions->count));
    return fr_exact(b, FR_EMIT(b, OP_Range, start, limit, fr_emit_scalar(b, FERRULE_INT64, (double)positions->step)));
}

// A GatherElements or a GatherND is applied to a tensor of the positions' numbers. That checks its indices as the node
// itself would, and turns each tuple of them into one number.
static fr_edge *emit_lookup(fr_builder *b, const fr_lookup *lookup) {
    const fr_node *node = lookup->node;
    fr_edge *indices = fr_edge_resolve(node->inputs[1]);
    if (!fr_node_is(node, OP_Gather)) {
        fr_shape places = lookup->data;
        places.rank = lookup->end_axis;
        fr_edge *numbers = fr_exact_reshape(b, emit_list(b, &(fr_positions){fr_shape_count(&places), 0, 1}), &places);
        if (fr_node_is(node, OP_GatherElements)) {
            fr_shape kept = node->inputs[1]->shape;
            for (int axis = kept.rank; axis-- > lookup->end_axis; kept.rank--)
                indices = fr_exact_slice(b, indices, axis, 0, 1, 1);
            indices = fr_exact_reshape(b, indices, &kept);
            fr_with_int(b, "axis", lookup->end_axis - 1);
        } else {
            fr_with_int(b, "batch_dims", ferrule_node_int(node, "batch_dims", 0));
        }
        indices = fr_exact(b, FR_EMIT(b, node->opcode, numbers, indices));
    }
    return fr_exact_reshape(b, indices, &FR_SHAPE(lookup->count));
}

// The nodes are named after the one that they stand for, since they report its bad indices.
static fr_edge *gather_lookups(fr_builder *b, fr_edge *x, int axis, const fr_selection *wanted) {
    fr_edge *parts[1 + FR_MOST_LOOKUPS];
    int count = 0;
    const char *name = b->name;
    if (wanted->fixed.count) parts[count++] = emit_list(b, &wanted->fixed);
    for (int i = 0; i < wanted->lookup_count; i++) {
        fr_lookup *lookup = wanted->lookups[i];
        b->name = lookup->node->name;
        if (!lookup->indices) lookup->indices = emit_lookup(b, lookup);
        parts[count++] = lookup->indices;
    }
    for (int i = 0; !b->status && count > 1 && i < count; i++) {
        if (parts[i]->type.dtype == FERRULE_INT64) continue;
        fr_with_int(b, "to", FERRULE_INT64);
        parts[i] = fr_exact(b, FR_EMIT(b, OP_Cast, parts[i]));
    }
    if (count > 1) fr_with_int(b, "axis", 0);
    x = emit_gather(b, x, axis, count > 1 ? fr_exact(b, fr_emit_edge(b, OP_Concat, parts, count)) : parts[0]);
    b->name = name;
    return x;
}

// Where the wanted rows are among those that are held.
static fr_status find_ranks(fr_arena *arena, const fr_selection *held, const fr_selection *wanted,
                            fr_positions *ranks) {
    int64_t *list = fr_arena_alloc(arena, (size_t)wanted->count, sizeof *list), count = 0;
    FR_NEED(list);
    bool is_same = positions_equal(&held->fixed, &wanted->fixed);
    for (; count < wanted->fixed.count; count++)
        list[count] = is_same ? count : rank_of(&held->fixed, position_at(&wanted->fixed, count));
    for (int i = 0; i < wanted->lookup_count; i++) {
        int64_t offset = offset_of(held, wanted->lookups[i]);
        for (int64_t row = 0; row < wanted->lookups[i]->count; row++) list[count++] = offset + row;
    }
    return fr_positions_of(arena, list, count, ranks);
}

static fr_edge *take_positions(fr_builder *b, fr_edge *x, int axis, const fr_positions *positions) {
    if (positions->list) return emit_gather(b, x, axis, emit_list(b, positions));
    return fr_exact_slice(b, x, axis, positions->start, positions->step, positions->count);
}

fr_edge *fr_emit_selection(fr_builder *b, fr_edge *x, fr_span span, const fr_selection *held,
                           const fr_selection *wanted) {
    if (b->status || held == wanted) return b->status ? NULL : x;
    const fr_shape *shape = &x->shape, result = fr_span_shape(*shape, span, wanted->count);
    int axis = span.last;
    int64_t rows = held ? held->count : wanted->size;
    if (shape->dims[axis] != rows || span.outer * span.inner != 1 || (!held && span.first != span.last)) {
        int64_t before = fr_shape_span(shape, 0, span.first) * span.outer;
        int64_t after = span.inner * fr_shape_span(shape, span.last + 1, shape->rank);
        x = fr_exact_reshape(b, x, before > 1 ? &FR_SHAPE(before, rows, after) : &FR_SHAPE(rows, after));
        axis = before > 1;
    }
    if (held) {
        fr_arena scratch = {0};
        fr_positions ranks = {0};
        if (fr_builder_try(b, find_ranks(&scratch, held, wanted, &ranks))) x = take_positions(b, x, axis, &ranks);
        fr_arena_free(&scratch);
    } else {
        x = wanted->lookup_count ? gather_lookups(b, x, axis, wanted) : take_positions(b, x, axis, &wanted->fixed);
    }
    return fr_exact_reshape(b, x, &result);
}
