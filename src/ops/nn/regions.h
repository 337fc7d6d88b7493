// Where the bins of RoiAlign and MaxRoiPool lie in their image. Axis 0 is y, and axis 1 is x.
#ifndef FR_OPS_NN_REGIONS_H
#define FR_OPS_NN_REGIONS_H

#include "ops/nn/sample.h"

// RoiAlign's attributes.
typedef struct fr_roi_align {
    int takes_max, without_half_pixel;
    int64_t bins[2], samples; // 0 samples: as many as a bin has elements
    float scale;
} fr_roi_align;

fr_status fr_roi_align_of(const fr_node *node, fr_roi_align *alignment);

// One axis of a region, cut into bins.
typedef struct fr_region_side {
    float start, bin;
    int64_t samples, size; // in a bin, and of the image
} fr_region_side;

// What one region of RoiAlign reads.
typedef struct fr_region {
    int64_t image;
    fr_region_side sides[2];
} fr_region;

// `boxes` and `images` are the node's second and third inputs. It is an error if the image is not in the batch, or if
// the box decides the number of samples and is too large.
fr_status fr_region_of(const fr_roi_align *alignment, const fr_shape *input, const fr_tensor *boxes,
                       const fr_tensor *images, int64_t index, fr_region *region);

// Where a sample lies, from 0 to size - 1. One that is up to an element outside takes the edge's place. For any
// farther, whose value is 0, the result is negative.
static inline double fr_sample_place(const fr_region_side *side, int64_t bin, int64_t sample) {
    double x = side->start + (float)bin * side->bin + ((float)sample + 0.5f) * side->bin / (float)side->samples;
    double last = (double)(side->size - 1);
    if (!(x >= -1 && x <= (double)side->size) || side->size == 0) return -1;
    return x < 0 ? 0 : x > last ? last : x;
}

// The same for MaxRoiPool, whose boxes begin with their image's number. Its sides have no samples.
fr_status fr_pooled_region_of(const fr_node *node, const fr_shape *input, const fr_tensor *boxes, int64_t index,
                              fr_region *region);

// The elements from `from` to `to - 1`. There are none if `to` is not the greater.
typedef struct fr_bin_span {
    int64_t from, to;
} fr_bin_span;

fr_bin_span fr_pooled_span(const fr_region_side *side, int64_t bin);

#endif
