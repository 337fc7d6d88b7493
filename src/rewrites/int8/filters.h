// Rounding a convolution's filters to int8, for an input that is in bytes.
#ifndef FR_REWRITES_INT8_FILTERS_H
#define FR_REWRITES_INT8_FILTERS_H

#include "rewrites/int8/formats.h"

// The convolution is about ConvInteger(bytes, weights, zero) * scales + corrections + its own bias.
typedef struct fr_rounded_filters {
    const fr_weight *weights;          // computed when read; NULL if the filters cannot be rounded
    const float *scales, *corrections; // for each filter
} fr_rounded_filters;

// `conv` passes fr_is_constant_conv, and its input has this format and calibration. The weights live in `arena`.
fr_status fr_round_filters(fr_arena *arena, const fr_rewrite_context *context, const fr_node *conv,
                           fr_byte_format input, const fr_calibration *seen, fr_rounded_filters *rounded);

#endif
