// Every edge's shape in terms of symbolic sizes, as it is in any run that does not fail. Only the declared shapes that
// runs are held to are trusted. Where a rule is missing, a size is an atom of its own, or the rank is not known.
#ifndef FR_REWRITES_SYMBOLIC_SHAPES_H
#define FR_REWRITES_SYMBOLIC_SHAPES_H

#include "rewrites/symbolic/sizes.h"

typedef struct fr_symbolic_shape {
    int rank; // or FR_UNKNOWN
    const fr_size *dims[FR_MAX_RANK];
} fr_symbolic_shape;

typedef struct fr_symbols {
    fr_size_table table;
    fr_symbolic_shape *shapes; // by edge id
} fr_symbols;

// The graph is tidy. Free `symbols->table` even if this fails.
fr_status fr_find_symbolic_shapes(const fr_graph *graph, fr_symbols *symbols);

static inline const fr_symbolic_shape *fr_symbolic_shape_of(const fr_symbols *symbols, const fr_edge *edge) {
    return &symbols->shapes[edge->id];
}

// The size of an axis that the edge is known to have, whether or not its rank is known.
const fr_size *fr_axis_size(fr_symbols *symbols, fr_edge *edge, int64_t axis);
// The node's attribute "axis", in [0, rank); -1 if it is out of range or the rank is not known.
int fr_axis_within(const fr_node *node, int64_t otherwise, int rank);
// The axes [*from, *to) that a Shape node reads from an input of this rank.
void fr_shape_node_axes(const fr_node *node, int rank, int *from, int *to);
// Output axis i of a Transpose is input axis order[i]. False if the node's order is not valid at this rank.
bool fr_transpose_order(const fr_node *node, int rank, int order[FR_MAX_RANK]);
// For an output of a Slice or a Split, where it starts in the input along each axis: NULL where that is not known, or
// the step is not 1. False if the input's rank is not known.
bool fr_part_starts(fr_symbols *symbols, const fr_edge *part, const fr_size *starts[FR_MAX_RANK]);

#endif
