// How precisely a node must multiply, and what samples have shown of the values on an edge.
#ifndef FR_GRAPH_PRECISION_H
#define FR_GRAPH_PRECISION_H

#include "base/hash.h"

// The least precision that is accepted for float32 products. A backend may always use a more accurate method.
typedef enum fr_precision {
    FR_PRECISION_UNSET, // the node comes from no layer of a session, so the option `precision` applies
    FR_PRECISION_F32,
    FR_PRECISION_F16, // at least as accurate as products of float16 or tf32 operands
    FR_PRECISION_BF16,
    FR_PRECISION_INT8,
    FR_PRECISION_WEIGHTS_INT8, // only the weights are rounded to 8 bits
    FR_PRECISION_WEIGHTS_INT4,
    FR_PRECISION_COUNT,
} fr_precision;

// A layer's own precision, which takes the place of the session's.
typedef struct fr_layer_choice {
    fr_precision precision;
    // The backend must round as the precision says, even where a more accurate method would be faster. Errors are
    // measured in this way, so that they also hold for other shapes and processors.
    bool is_forced;
    const char *layer; // the name of the model's layer that the node comes from, or NULL
} fr_layer_choice;

// Statistics of a float tensor over some samples, with one entry for each channel. It is immutable.
typedef struct fr_calibration {
    int axis; // of the channels: 1 for an image, and -1 for the rows that a dense layer reads
    int64_t channels;
    const float *lowest, *highest, *mean, *rms;
    double count; // of the values that were seen in each channel, or 0 if that is not known
    fr_key key;   // of all the above
} fr_calibration;

// "f32", "f16", "bf16", "int8", "w8" or "w4"; "" for FR_PRECISION_UNSET.
const char *fr_precision_name(fr_precision precision);
// The inverse, which also takes "tf32". Returns FR_PRECISION_UNSET for any other name.
fr_precision fr_precision_named(const char *name);

// Whether whatever meets `precision` also meets `least`. Neither is FR_PRECISION_UNSET.
bool fr_precision_meets(fr_precision precision, fr_precision least);
// The choice for a node that does the work of two. It is no looser than either, and names the layer of `a` if that has
// one.
fr_layer_choice fr_stricter_choice(fr_layer_choice a, fr_layer_choice b);

// What applies to a layer in a session whose option `precision` has this value.
static inline fr_precision fr_layer_precision(fr_layer_choice choice, const char *option) {
    return choice.precision ? choice.precision : fr_precision_named(option);
}

#endif
