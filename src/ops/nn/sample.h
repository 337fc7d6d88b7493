// Interpolating between the elements of a plane, for the operators whose sampling positions come from data.
#ifndef FR_OPS_NN_SAMPLE_H
#define FR_OPS_NN_SAMPLE_H

#include "ops/op.h"

enum { FR_SAMPLE_LINEAR, FR_SAMPLE_NEAREST, FR_SAMPLE_CUBIC };
enum { FR_PAD_WITH_ZEROS, FR_PAD_WITH_BORDER, FR_PAD_WITH_REFLECTION };

// GridSample's attributes.
typedef struct fr_sampling {
    int mode, padding;
    bool align_corners;
} fr_sampling;

fr_status fr_sampling_of(const fr_node *node, fr_sampling *how);

// DeformConv's inputs after the image.
enum { FR_DEFORM_WEIGHTS = 1, FR_DEFORM_OFFSETS, FR_DEFORM_BIAS, FR_DEFORM_MASK };

// The indices along one axis that a sample interpolates between, all inside the axis, and their weights.
typedef struct fr_taps {
    int count;
    int64_t places[4];
    double weights[4];
} fr_taps;

// Interpolates in a row-major plane of `rank` axes with sizes `dims`, given taps for each axis.
double fr_sample(const double *plane, const int64_t *dims, int rank, const fr_taps *taps);

#endif
