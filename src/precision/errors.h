// The relative error of an output, and what the errors on some samples say of other inputs.
#ifndef FR_PRECISION_ERRORS_H
#define FR_PRECISION_ERRORS_H

#include "graph/value.h"

// What an output of the float32 run offers to compare with. Of a container's tensors, the last in this order counts.
typedef enum fr_output_kind {
    FR_OUTPUT_NO_FLOATS, // other types, or no elements
    FR_OUTPUT_NO_SCALE,  // only zeros and infinities
    FR_OUTPUT_COMPARABLE,
    FR_OUTPUT_HAS_NAN,
} fr_output_kind;

fr_output_kind fr_output_kind_of(const ferrule_value *expected);

typedef struct fr_difference {
    // ||got - expected|| / ||expected|| over the floats, those of a container together. Infinities and NaNs must match,
    // or it is infinite. Where the fill of a mask dwarfs the other elements, their error alone counts if it is larger.
    double error;
    bool is_reshaped;          // the shapes differ, so the error is infinite
    int64_t discrete, changed; // the elements that are not floats, and how many of those differ
} fr_difference;

fr_difference fr_difference_between(const ferrule_value *got, const ferrule_value *expected);

// The smallest budget that these errors fit. Each must be within it, and an input that is like the samples must be very
// unlikely to exceed 1.5 times it. The first `held_back` are of samples that the calibration never saw. It changes
// them. They are a selection from `all` samples, which must be likely to be within the budget too.
double fr_budget_needed(double *errors, size_t count, size_t held_back, size_t all);

// Sorts the values, and returns the one that this share of them comes before, rounding down. `count` is not 0.
double fr_quantile(double *values, size_t count, double share);

#endif
