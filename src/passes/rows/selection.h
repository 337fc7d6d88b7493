// The positions of a value that are read, and the nodes that pick them out.
//
// A selection sees the value's elements as [any, size, stride], and keeps some of the `size` positions, which are its
// rows. A reshape therefore changes nothing in it. For [batch, tokens, 64], the first token of each sequence is
// position 0 of `tokens` at a stride of 64, and one token of each, chosen at run time, is `batch` of batch * tokens
// positions.
#ifndef FR_PASSES_ROWS_SELECTION_H
#define FR_PASSES_ROWS_SELECTION_H

#include "ops/builder.h"

// Positions that are known now: those in `list`, or without one start, start + step and so on.
typedef struct fr_positions {
    int64_t count, start, step;
    const int64_t *list;
} fr_positions;

// The positions that a Gather, GatherElements or GatherND finds at run time.
typedef struct fr_lookup {
    const fr_node *node;
    fr_shape data; // the node's first input, before any row is left out
    int end_axis;  // the positions span the axes before this one, or for a Gather just the last of those
    int64_t count;
    bool may_follow_a_selection; // its indices may be computed from rows that another node has picked
    fr_edge *indices;            // a vector of the positions; made when first needed
} fr_lookup;

#define FR_MOST_LOOKUPS 4

// Its rows are the fixed positions, and then those of each lookup. A position may come more than once.
typedef struct fr_selection {
    int64_t size, count;
    fr_positions fixed;
    fr_lookup *lookups[FR_MOST_LOOKUPS];
    int lookup_count;
} fr_selection;

// Where the positions lie in a shape: axes `first` to `last`, flattened, are [outer, size, inner]. If there are several
// such axes, `outer` and `inner` are 1.
typedef struct fr_span {
    int first, last;
    int64_t outer, inner;
} fr_span;

bool fr_span_find(const fr_shape *shape, int64_t size, int64_t stride, fr_span *span);
// The shape when `count` rows are left. They go on the last axis of the span.
fr_shape fr_span_shape(fr_shape shape, fr_span span, int64_t count);

// Copies the list unless it is evenly spaced.
fr_status fr_positions_of(fr_arena *arena, const int64_t *list, int64_t count, fr_positions *positions);
// Whether it leaves out enough rows to pay for the copies that it may bring.
bool fr_selection_is_worthwhile(const fr_selection *selection);
// Gives a worthwhile selection that covers two of one size, or NULL if there is none.
fr_status fr_selection_unite(fr_arena *arena, const fr_selection *a, const fr_selection *b, const fr_selection **both);

// Emits the nodes that take the `wanted` rows from `x`. `held` is the selection that `x` has been cut to, which covers
// them, or NULL if it is whole. `span` is from before any cut.
fr_edge *fr_emit_selection(fr_builder *builder, fr_edge *x, fr_span span, const fr_selection *held,
                           const fr_selection *wanted);

#endif
