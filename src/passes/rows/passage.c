// Row rules go from inputs to outputs. So the way back is guessed from the shapes, and the rule then confirms it.
#include "passes/rows/passage.h"

#include <string.h>

#include "passes/row_trace.h"

// The rule is asked once for each input, so a node with more stays whole, which keeps planning linear.
#define MOST_INPUTS 64

static bool may_hold(const fr_row_trace *trace, int input, fr_rows rows) {
    const fr_tensor *tensor = trace->call.in[input];
    return tensor && rows.axis < tensor->shape.rank &&
           tensor->shape.dims[rows.axis] == rows.outer * trace->size * rows.inner;
}

// The axis of the input that leads to `wanted` when no other input is split.
static fr_rows guess_alone(fr_row_trace *trace, int input, int output, fr_rows wanted) {
    fr_rows rows = wanted, found = {FR_ROWS_SAME};
    for (rows.axis = 0; rows.axis < FR_MAX_RANK && found.kind == FR_ROWS_SAME; rows.axis++) {
        if (!may_hold(trace, input, rows)) continue;
        trace->in[input] = rows;
        if (fr_row_trace_guess(trace) && fr_rows_equal(trace->out[output], wanted)) found = rows;
    }
    trace->in[input] = (fr_rows){FR_ROWS_SAME};
    return found;
}

static fr_status confirm(fr_row_trace *trace, int output, fr_rows wanted, bool *holds) {
    bool has_rows = false;
    for (int i = 0; i < trace->call.node->input_count; i++) has_rows |= trace->in[i].kind == FR_ROWS_SPLIT;
    *holds = false;
    if (has_rows) FR_TRY(fr_row_trace_check(trace, holds));
    *holds = *holds && fr_rows_equal(trace->out[output], wanted);
    return NULL;
}

// Sets the trace's inputs to the rows that lead to `wanted`.
static fr_status trace_back(fr_row_trace *trace, int output, fr_rows wanted, bool *holds) {
    size_t count = (size_t)trace->call.node->input_count;
    fr_rows *guesses = fr_arena_alloc(trace->call.scratch, count, sizeof *guesses);
    FR_NEED(guesses);
    for (size_t i = 0; i < count; i++) guesses[i] = guess_alone(trace, (int)i, output, wanted);
    memcpy(trace->in, guesses, count * sizeof *guesses);
    FR_TRY(confirm(trace, output, wanted, holds));
    if (*holds) return NULL;
    // Some rules, such as Concat's, need several inputs to be split alike.
    for (size_t i = 0; i < count; i++)
        trace->in[i] = may_hold(trace, (int)i, wanted) ? wanted : (fr_rows){FR_ROWS_SAME};
    return confirm(trace, output, wanted, holds);
}

// Follows one axis of the span. The rows that it finds in each edge must lie just outside the `below` positions that
// the axes after it make, and those in the same edges.
static fr_status follow_axis(const fr_node *node, int output, fr_rows wanted, int64_t size, int64_t below,
                             fr_arena *scratch, int64_t *strides, bool *passes) {
    fr_row_trace trace;
    FR_TRY(fr_row_trace_start(&trace, node, size, scratch));
    FR_TRY(trace_back(&trace, output, wanted, passes));
    for (int i = 0; *passes && i < node->input_count + node->output_count; i++) {
        const fr_edge *edge = fr_edge_at(node, i);
        if (!edge) continue;
        fr_rows rows = i < node->input_count ? trace.in[i] : trace.out[i - node->input_count];
        int64_t stride =
            rows.kind == FR_ROWS_SPLIT ? rows.inner * fr_shape_span(&edge->shape, rows.axis + 1, edge->shape.rank) : 0;
        if (below == 1) strides[i] = stride;
        *passes = stride == strides[i] * below && (!stride == (rows.kind != FR_ROWS_SPLIT));
    }
    return NULL;
}

// A weight is packed once for all shapes, so it is never cut. Nor is an input whose bad elements are errors.
static bool may_cut(const fr_node *node, int input) {
    if (input < 32 && node->op->checked_inputs >> input & 1) return false;
    return !node->inputs[input]->weight || node->op->flags & (FR_OP_ELEMENTWISE | FR_OP_MOVES_DATA);
}

static fr_status follow_span(const fr_node *node, int output, const fr_selection *selection, fr_span span,
                             fr_arena *scratch, int64_t *strides, bool *passes) {
    if (span.first == span.last) {
        fr_rows wanted = {FR_ROWS_SPLIT, span.last, span.outer, span.inner};
        return follow_axis(node, output, wanted, selection->size, 1, scratch, strides, passes);
    }
    // The rows may be more than the span's last axis had, and the bounds of a Slice would then drop some.
    const fr_shape *shape = &node->outputs[output]->shape;
    *passes = !fr_node_is(node, OP_Slice) || selection->count <= shape->dims[span.last];
    for (int axis = span.last; *passes && axis >= span.first; axis--) {
        if (shape->dims[axis] == 1) continue;
        FR_TRY(follow_axis(node, output, (fr_rows){FR_ROWS_SPLIT, axis, 1, 1}, shape->dims[axis],
                           fr_shape_span(shape, axis + 1, span.last + 1), scratch, strides, passes));
    }
    return NULL;
}

fr_status fr_find_passage(const fr_node *node, int output, const fr_selection *selection, int64_t stride,
                          fr_arena *scratch, int64_t *strides, bool *passes) {
    fr_span span;
    *passes = node->input_count <= MOST_INPUTS && fr_row_trace_applies(node) &&
              fr_span_find(&node->outputs[output]->shape, selection->size, stride, &span);
    if (!*passes) return NULL;
    if (node->op->flags & FR_OP_RESHAPE)
        strides[0] = strides[node->input_count] = stride;
    else
        FR_TRY(follow_span(node, output, selection, span, scratch, strides, passes));
    for (int i = 0; *passes && i < node->input_count + node->output_count; i++) {
        if (!strides[i]) continue;
        *passes = fr_span_find(&fr_edge_at(node, i)->shape, selection->size, strides[i], &span) &&
                  (i >= node->input_count || may_cut(node, i));
    }
    return NULL;
}
