// Asking an operator's row rule (ops/row_rules.h) about one node of a specialised graph.
#ifndef FR_PASSES_ROW_TRACE_H
#define FR_PASSES_ROW_TRACE_H

#include "ops/row_rules.h"

typedef struct fr_row_trace {
    fr_call call;
    int64_t size;      // how many rows there are; at least 2
    fr_rows *in, *out; // the caller sets `in`, which starts as FR_ROWS_SAME throughout
} fr_row_trace;

// Whether the node has a row rule that can be asked, and may be left out or run on other shapes.
bool fr_row_trace_applies(const fr_node *node);
// All that the trace needs is in `scratch`.
fr_status fr_row_trace_start(fr_row_trace *trace, const fr_node *node, int64_t size, fr_arena *scratch);
// Sets `out` to where the rule says that the rows go, and returns whether it knows. This is only a guess, since an
// input that is said to be the same for all rows may not be.
bool fr_row_trace_guess(fr_row_trace *trace);
// Sets `out`, and finds whether the node really computes each row apart, from that row of each split input. It holds
// the rule against the node's shapes for fewer rows. A reshape or an Expand is taken to be given the shape that fits.
fr_status fr_row_trace_check(fr_row_trace *trace, bool *holds);

#endif
