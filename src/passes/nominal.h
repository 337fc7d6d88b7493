// Shapes to try a graph at before any real input has come.
#ifndef FR_PASSES_NOMINAL_H
#define FR_PASSES_NOMINAL_H

#include "passes/probe.h"

// Sizes for dynamic axes, in the order to try them: a short sequence, an image, and so on.
static const int64_t fr_nominal_sizes[] = {16, 224, 1, 3};

// The hint with `size` for each unknown size, but 1 for an unknown first one. An unknown rank is taken to be 1.
static inline fr_shape fr_nominal_shape(const fr_shape *hint, int64_t size) {
    fr_shape shape = hint->rank < 0 ? (fr_shape){1, {size}} : *hint;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.dims[axis] < 0) shape.dims[axis] = axis ? size : 1;
    }
    return shape;
}

// onnxruntime-genai's models leave a past's head size open, and only one size fits. Call this before stepping a node:
// if it is attention, the made-up tensors of such inputs get the size of its new keys and values.
fr_status fr_fit_nominal_pasts(fr_probe *probe, const fr_node *node);

// As fr_estimate_shapes, but every dynamic axis is taken to have this size, those that depend on data included.
fr_status fr_estimate_shapes_assuming(fr_graph *graph, int64_t size);

#endif
