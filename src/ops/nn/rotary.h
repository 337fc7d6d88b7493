// Rotary position embedding.
#ifndef FR_OPS_NN_ROTARY_H
#define FR_OPS_NN_ROTARY_H

#include "ops/nn/emit.h"

typedef struct fr_rotation {
    fr_edge *cos, *sin; // [batch or 1, length, turned / 2]
    bool interleaved;   // pairs are neighbours, and not half the turned part apart
    bool partial;       // a head may be longer than the turned part
} fr_rotation;

// Turns x, which is [batch, ..., length, heads * size] with `heads` a size, and keeps its shape.
fr_edge *fr_emit_rotation(fr_builder *b, fr_edge *x, fr_edge *heads, const fr_rotation *rotation);

#endif
