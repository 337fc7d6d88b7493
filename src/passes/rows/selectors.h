// Selectors: the nodes that read only some positions of their first input. They are Slice, the gathers, a Split with
// parts that nothing reads, and a convolution or pooling that takes one position at every stride.
#ifndef FR_PASSES_ROWS_SELECTORS_H
#define FR_PASSES_ROWS_SELECTORS_H

#include "ops/parameters.h"
#include "passes/rows/selection.h"

typedef struct fr_selector {
    fr_selection selection;
    int64_t stride;
    int axis;              // the last of the axes that the positions span
    fr_slice slice;        // of a Slice
    const int64_t *starts; // of a Split's parts
} fr_selector;

// Finds the node's narrowest worthwhile selection, along an axis that is not among `tried_axes`. Gives NULL if there
// is none.
fr_status fr_find_selector(const fr_node *node, uint32_t tried_axes, fr_arena *arena, const fr_selector **selector);
// Replaces the node's outputs, once its first input has been cut to `held`, at `span`.
void fr_replace_selector(fr_builder *builder, fr_node *node, const fr_selector *selector, fr_span span,
                         const fr_selection *held);

#endif
