// How each image is written in bytes, if it is: float = (byte - zero) * scales[channel].
//
// A format follows from the graph, its weights and its calibration, and not from which layers are quantised. So a
// layer's quantised filters stay the same whatever is chosen for its neighbours.
#ifndef FR_REWRITES_INT8_FORMATS_H
#define FR_REWRITES_INT8_FORMATS_H

#include "rewrites/int8/images.h"
#include "rewrites/rewrites.h"

typedef struct fr_byte_format {
    const float *scales; // NULL if the calibration gives the image no format
    int zero;
} fr_byte_format;

typedef struct fr_formats fr_formats;

// The result lives in `arena`, and is valid until the graph changes. NULL if there is no memory.
fr_formats *fr_formats_create(fr_arena *arena, const fr_graph *graph, const fr_image *images,
                              const fr_rewrite_context *context);
// Images that are picked from one another agree in their zero point, and in the scales of the channels that they share.
fr_status fr_format_of(fr_formats *formats, const fr_edge *image, fr_byte_format *format);

// The edge's calibration, or NULL if it has none that fits the image.
const fr_calibration *fr_image_calibration(const fr_image *images, const fr_edge *edge);

#endif
