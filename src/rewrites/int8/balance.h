// Choosing a scale for each channel of an image, balanced against the filters that read it.
//
// A channel's scale is folded into those filters before they are rounded. The least scale that covers its range rounds
// the channel best, but may leave its weights tiny beside the others of their filter, so that they are rounded badly.
// The scales are chosen to make the two errors together least, relative to each reader's result.
#ifndef FR_REWRITES_INT8_BALANCE_H
#define FR_REWRITES_INT8_BALANCE_H

#include <math.h>

#include "graph/graph.h"

// Within these, a scale, its inverse and its products with ordinary weights are normal float32 numbers.
#define FR_LEAST_SCALE 1e-20f
#define FR_GREATEST_SCALE 1e20f

// The range that a channel must cover. It includes 0.
typedef struct fr_slot {
    float lowest, highest;
    float headroom; // that is in the range already, as a share; the more, the less the samples were to be trusted
} fr_slot;

typedef struct fr_slot_reader {
    const int32_t *slots; // of the channels that it reads
    const fr_calibration *seen;
    const fr_node *conv; // NULL for a node that reads the image as floats, such as a residual sum
} fr_slot_reader;

typedef struct fr_balance {
    const fr_slot *slots;
    int32_t slot_count;
    const fr_slot_reader *readers;
    size_t reader_count;
} fr_balance;

// Gives a scale for each slot, and one zero point. It leaves the scales as they are if every range is empty. Weights
// that are not finite count as 0.
fr_status fr_balance_scales(const fr_balance *problem, fr_arena *scratch, float *result, int32_t *zero);

// A channel's variance. One that hardly varied in the samples is taken to vary a little.
static inline double fr_channel_variance(const fr_calibration *seen, int64_t c) {
    double square = (double)seen->rms[c] * seen->rms[c];
    return fmax(square - (double)seen->mean[c] * seen->mean[c], 1e-3 * square);
}

#endif
