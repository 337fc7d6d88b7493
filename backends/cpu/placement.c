#include "cpu/placement.h"

#include "cpu/lowering_state.h"

// A longer chain of Concats starts a new buffer, which keeps planning linear.
#define MOST_NESTING 64

// Where a value lies in the result of a Concat.
typedef struct slot {
    const fr_node *concat; // NULL for none
    int64_t start;         // along its axis
} slot;

static int axis_of(const fr_node *concat) {
    int64_t axis = ferrule_node_int(concat, "axis", 1);
    return (int)(axis < 0 ? axis + concat->outputs[0]->shape.rank : axis);
}

static bool is_pending_concat(const cpu_lowering *lowering, const fr_node *node) {
    return fr_node_is(node, OP_Concat) && !fr_cpu_is_absorbed(lowering, node) &&
           !fr_cpu_is_ready(lowering, node->outputs[0]);
}

static slot slot_in(const fr_node *concat, const fr_edge *edge) {
    slot found = {concat};
    for (int i = 0; concat->inputs[i] != edge; i++) {
        if (concat->inputs[i]->shape.rank == edge->shape.rank)
            found.start += concat->inputs[i]->shape.dims[axis_of(concat)];
    }
    return found;
}

// The next Concat that reads this one's first input, if it begins with all the same inputs; else NULL.
static const fr_node *extension_of(const cpu_lowering *lowering, const fr_node *concat) {
    const fr_edge *first = concat->inputs[0];
    const fr_node *next = NULL;
    for (int i = 0; !next && i < first->use_count; i++) {
        if (first->uses[i]->id > concat->id && is_pending_concat(lowering, first->uses[i])) next = first->uses[i];
    }
    if (!next || next->input_count < concat->input_count || axis_of(next) != axis_of(concat)) return NULL;
    for (int i = 0; i < concat->input_count; i++) {
        if (next->inputs[i] != concat->inputs[i]) return NULL;
    }
    return next;
}

// Only along the Concat's own axis, so that its rows keep one stride.
static slot outer_slot(const cpu_lowering *lowering, const fr_node *concat) {
    const fr_edge *result = concat->outputs[0];
    if (result->is_output) return (slot){0};
    for (int i = 0; i < result->use_count; i++) {
        const fr_node *reader = result->uses[i];
        if (is_pending_concat(lowering, reader) && axis_of(reader) == axis_of(concat)) return slot_in(reader, result);
    }
    return (slot){extension_of(lowering, concat)};
}

static fr_view view_of_slot(const fr_view *whole, slot where, const fr_edge *edge) {
    int axis = axis_of(where.concat);
    return fr_view_narrow(whole, axis, where.start, edge->shape.dims[axis]);
}

bool fr_cpu_placed_view(const cpu_lowering *lowering, const fr_edge *edge, fr_view *view) {
    const fr_view *placed = lowering->edges[edge->id].placed;
    if (placed) *view = *placed;
    return placed;
}

// The slots from the edge's own outwards, as far as a result that has its memory or is in no other.
typedef struct nest {
    slot slots[MOST_NESTING];
    int count;
} nest;

static const fr_edge *result_at(const nest *around, int level) {
    return around->slots[level].concat->outputs[0];
}

static fr_view innermost_view(const nest *around, fr_view view, const fr_edge *edge) {
    for (int level = around->count; level-- > 0;)
        view = view_of_slot(&view, around->slots[level], level ? result_at(around, level - 1) : edge);
    return view;
}

static fr_status set_aside(cpu_lowering *lowering, const nest *around, fr_view view) {
    for (int level = around->count; level-- > 0;) {
        cpu_edge_state *state = &lowering->edges[result_at(around, level)->id];
        FR_NEED(state->placed = fr_arena_copy(&lowering->work, &view, 1, sizeof view));
        if (level) view = view_of_slot(&view, around->slots[level], result_at(around, level - 1));
    }
    return NULL;
}

static fr_status place_in(cpu_lowering *lowering, const fr_edge *edge, const fr_node *concat, int axis, fr_view *view,
                          int64_t *row_stride, bool *placed) {
    nest around = {{slot_in(concat, edge)}, 1};
    fr_view whole;
    bool exists = fr_cpu_placed_view(lowering, concat->outputs[0], &whole);
    while (!exists && around.count < MOST_NESTING && axis_of(concat) == axis) {
        slot outer = outer_slot(lowering, around.slots[around.count - 1].concat);
        if (!outer.concat) break;
        around.slots[around.count++] = outer;
        exists = fr_cpu_placed_view(lowering, outer.concat->outputs[0], &whole);
    }
    const fr_edge *outermost = result_at(&around, around.count - 1);
    fr_order order = fr_order_axis_last(edge->shape.rank, axis);
    if (!exists) {
        whole = (fr_view){.shape = outermost->shape};
        fr_view_lay_out(&whole, &order);
    }
    *view = innermost_view(&around, whole, edge);
    *placed = fr_view_rows(view, axis, row_stride);
    if (!*placed) return NULL;
    if (!exists) FR_TRY(fr_cpu_new_view(lowering, edge->type.dtype, &outermost->shape, &order, &whole));
    *view = innermost_view(&around, whole, edge);
    return set_aside(lowering, &around, whole);
}

fr_status fr_cpu_place_rows(cpu_lowering *lowering, const fr_edge *edge, int axis, fr_view *view, int64_t *row_stride,
                            bool *placed) {
    *placed = false;
    for (int i = 0; i < edge->use_count && !*placed && !edge->is_output; i++) {
        if (is_pending_concat(lowering, edge->uses[i]))
            FR_TRY(place_in(lowering, edge, edge->uses[i], axis, view, row_stride, placed));
    }
    return NULL;
}

int fr_cpu_inputs_in_place(cpu_lowering *lowering, const fr_node *concat) {
    const cpu_edge_state *own = &lowering->edges[concat->outputs[0]->id];
    const fr_node *next = own->placed ? extension_of(lowering, concat) : NULL;
    cpu_edge_state *outer = next ? &lowering->edges[next->outputs[0]->id] : NULL;
    if (outer && outer->placed && outer->placed->buffer == own->placed->buffer &&
        outer->placed->offset == own->placed->offset)
        outer->inputs_in_place = concat->input_count;
    return own->inputs_in_place;
}
