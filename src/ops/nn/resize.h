// Resize and Upsample in all their versions and modes, as a filter along each axis.
#ifndef FR_OPS_NN_RESIZE_H
#define FR_OPS_NN_RESIZE_H

#include "ops/op.h"

typedef enum fr_resize_mode { FR_RESIZE_NEAREST, FR_RESIZE_LINEAR, FR_RESIZE_CUBIC } fr_resize_mode;

typedef struct fr_resize {
    fr_resize_mode mode;
    fr_shape input, output;
    float extrapolation; // what an element is if it is `outside` along any axis

    // For fr_resize_filter_of.
    int transform, rounding;
    bool antialias, exclude_outside;
    float cubic_a, scale[FR_MAX_RANK], crop_start[FR_MAX_RANK], crop_end[FR_MAX_RANK];
} fr_resize;

// Needs the elements of every input but the first (see fr_call_from_edges); FERRULE_UNSUPPORTED without them.
fr_status fr_resize_of(const fr_call *call, fr_resize *resize);

// Output element i is the sum over t < taps of weights[i * taps + t] * input[sources[i * taps + t]].
typedef struct fr_resize_filter {
    int64_t taps;     // 1 for nearest, where every weight is 1
    int64_t *sources; // always inside the input
    double *weights;
    bool *outside; // for each output element; NULL if none is
    bool identity; // the axis is left as it is
} fr_resize_filter;

// The output must not be empty.
fr_status fr_resize_filter_of(const fr_resize *resize, int axis, fr_arena *arena, fr_resize_filter *filter);

// Keys' cubic kernel at a distance from the centre.
double fr_cubic_weight(double distance, double a);

#endif
