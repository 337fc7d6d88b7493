// Keeping calibrations on the edges that passes make.
#ifndef FR_GRAPH_CALIBRATED_H
#define FR_GRAPH_CALIBRATED_H

#include "graph/graph.h"

// The axis of a shape of this rank that has the calibration's channels. It may be out of range.
static inline int fr_calibrated_axis(const fr_calibration *calibration, int rank) {
    return calibration->axis < 0 ? calibration->axis + rank : calibration->axis;
}

// False if the shape is known to have another number of channels.
static inline bool fr_calibration_fits(const fr_calibration *calibration, const fr_shape *shape) {
    if (shape->rank == FR_UNKNOWN) return true;
    int axis = fr_calibrated_axis(calibration, shape->rank);
    return axis >= 0 && axis < shape->rank &&
           (shape->dims[axis] == FR_UNKNOWN || shape->dims[axis] == calibration->channels);
}

// Gives the edge the calibration of another that has the same channels along the same axis, unless it has its own.
// Either may be NULL.
static inline void fr_edge_inherit_calibration(fr_edge *edge, const fr_calibration *calibration) {
    if (edge && calibration && !edge->calibration && fr_calibration_fits(calibration, &edge->shape))
        edge->calibration = calibration;
}

// For a copy of a node that reads fewer rows than the original, or the same rows in another arrangement. A dense
// layer's input keeps its channels through that, since they are what the layer sums over.
static inline void fr_inherit_input_calibration(const fr_node *copy, const fr_node *original) {
    bool is_dense =
        fr_node_is(original, OP_MatMul) || (fr_node_is(original, OP_Gemm) && !ferrule_node_int(original, "transA", 0));
    const fr_calibration *calibration = is_dense ? original->inputs[0]->calibration : NULL;
    if (calibration && calibration->axis == -1) fr_edge_inherit_calibration(copy->inputs[0], calibration);
}

#endif
