// Rank rules, for `guess_shape`, of operators whose sizes depend on their inputs' elements.
#ifndef FR_OPS_GUESSES_H
#define FR_OPS_GUESSES_H

#include "graph/graph.h"

// Some of the input's slices along the attribute `axis`, or some of its elements if there is no such attribute.
fr_shape fr_guess_selection(const fr_node *node);
// The input's shape with one more axis, which is at the attribute `axis`, or else last.
fr_shape fr_guess_new_axis(const fr_node *node);

#endif
