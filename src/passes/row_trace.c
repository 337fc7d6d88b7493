#include "passes/row_trace.h"

#include "passes/exact_shapes.h"
#include "passes/steps.h"

// The rows of strings are left alone, because few backends can move them.
static bool has_strings(fr_edge *const *edges, int count) {
    for (int i = 0; i < count; i++) {
        if (edges[i] && edges[i]->type.dtype == FERRULE_STRING) return true;
    }
    return false;
}

bool fr_row_trace_applies(const fr_node *node) {
    const fr_op *op = node->op;
    if (!fr_shapes_are_at_hand(node) || op->flags & FR_OP_NEVER_FOLDED) return false;
    if (has_strings(node->inputs, node->input_count) || has_strings(node->outputs, node->output_count)) return false;
    return op->rows || op->mixed_axes || op->flags & (FR_OP_ELEMENTWISE | FR_OP_RESHAPE);
}

fr_status fr_row_trace_start(fr_row_trace *trace, const fr_node *node, int64_t size, fr_arena *scratch) {
    trace->size = size;
    FR_NEED(trace->in = fr_arena_alloc(scratch, (size_t)node->input_count + node->output_count, sizeof *trace->in));
    trace->out = trace->in + node->input_count;
    return fr_call_of(node, scratch, &trace->call);
}

static fr_row_case case_of(const fr_row_trace *trace) {
    return (fr_row_case){trace->call.node,
                         {trace->size, trace->size, trace->size},
                         {trace->call, trace->call, trace->call},
                         trace->in,
                         trace->out};
}

bool fr_row_trace_guess(fr_row_trace *trace) {
    fr_row_case at = case_of(trace);
    return !fr_rows_apply_rule(&at);
}

static fr_shape with_rows(fr_shape shape, fr_rows rows, int64_t size) {
    if (rows.kind == FR_ROWS_SPLIT) shape.dims[rows.axis] = rows.outer * size * rows.inner;
    return shape;
}

// The node's call for `size` rows. Clears `holds` if its shape rule refuses them, or gives other shapes than expected.
static fr_status shrink(const fr_row_trace *trace, int64_t size, fr_call *call, bool *holds) {
    const fr_node *node = trace->call.node;
    FR_TRY(fr_call_of(node, trace->call.scratch, call));
    for (int i = 0; i < node->input_count; i++) {
        if (trace->in[i].kind != FR_ROWS_SPLIT) continue;
        *(fr_tensor *)call->in[i] = (fr_tensor){call->in[i]->dtype, with_rows(call->in[i]->shape, trace->in[i], size)};
    }
    if (node->op->flags & FR_OP_RESHAPE || fr_node_is(node, OP_Expand)) {
        call->out[0].shape = with_rows(call->out[0].shape, trace->out[0], size);
        return NULL;
    }
    fr_status refusal = fr_call_shapes(call);
    *holds = !refusal;
    for (int i = 0; *holds && i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        fr_shape expected = with_rows(node->outputs[i]->shape, trace->out[i], size);
        *holds = fr_shape_equal(&call->out[i].shape, &expected);
    }
    return fr_unless_fatal(refusal);
}

static bool fits(const fr_edge *edge, fr_rows rows, int64_t size) {
    return !edge || (rows.kind == FR_ROWS_SPLIT && rows.axis >= 0 && rows.axis < edge->shape.rank &&
                     edge->shape.dims[rows.axis] == rows.outer * size * rows.inner);
}

fr_status fr_row_trace_check(fr_row_trace *trace, bool *holds) {
    const fr_node *node = trace->call.node;
    *holds = fr_row_trace_guess(trace);
    for (int i = 0; *holds && i < node->input_count; i++)
        *holds = trace->in[i].kind == FR_ROWS_SAME || !fr_decides_shape(node, i);
    for (int i = 0; *holds && i < node->output_count; i++) *holds = fits(node->outputs[i], trace->out[i], trace->size);
    fr_row_case at = case_of(trace);
    for (int size = 1; *holds && size < FR_SIZES; size++) {
        at.sizes[size] = size;
        FR_TRY(shrink(trace, size, &at.calls[size], holds));
    }
    *holds = *holds && !fr_rows_apply_rule(&at);
    return NULL;
}
