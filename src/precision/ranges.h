// Gathering the statistics of a calibration: the range, mean and root mean square of each channel of some values.
#ifndef FR_PRECISION_RANGES_H
#define FR_PRECISION_RANGES_H

#include "precision/harness.h"

// The kinds of value that are calibrated, as flags. Values in the bodies of control flow are not.
enum fr_calibrated_kind {
    FR_CALIBRATE_IMAGES = 1, // those round convolutions, which then have fixed scales
    FR_CALIBRATE_ROWS = 2,   // the inputs of dense layers, which then even out their channels
};

typedef struct fr_ranges fr_ranges;

// It lives in the harness's arena.
fr_status fr_ranges_create(fr_harness *harness, fr_ranges **result);
// Runs the samples in float32, and adds what they show. A sample is left out if it is blank, or if some value is not
// finite in it or is far larger than in most others.
fr_status fr_ranges_observe(fr_ranges *ranges, const fr_sample_list *samples);
// How many samples the statistics come from.
size_t fr_ranges_sample_count(const fr_ranges *ranges);
// The kinds that it has statistics for.
unsigned fr_ranges_kinds(const fr_ranges *ranges);
// The mean number of elements of an edge of `layers.graph`, or 0 if it has no statistics.
double fr_ranges_elements(const fr_ranges *ranges, const fr_edge *edge);
// Sets the calibrations of these kinds that the int8 layers can use. Layers with no choice count as int8.
fr_status fr_ranges_export(const fr_ranges *ranges, unsigned kinds, fr_choices *choices);

// Whether the layer multiplies the rows of its first input by a constant matrix.
bool fr_is_dense_layer(const fr_node *layer);

#endif
