// Interpolating between the elements of a plane, for the operators whose sampling positions come from data.
#ifndef FR_OPS_NN_SAMPLE_H
#define FR_OPS_NN_SAMPLE_H

#include "ops/op.h"

// The indices along one axis that a sample interpolates between, all inside the axis, and their weights.
typedef struct fr_taps {
    int count;
    int64_t places[4];
    double weights[4];
} fr_taps;

// Interpolates in a row-major plane of `rank` axes with sizes `dims`, given taps for each axis.
double fr_sample(const double *plane, const int64_t *dims, int rank, const fr_taps *taps);

#endif
