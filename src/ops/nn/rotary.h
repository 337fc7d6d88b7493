// Rotary position embedding.
#ifndef FR_OPS_NN_ROTARY_H
#define FR_OPS_NN_ROTARY_H

#include "ops/nn/emit.h"

typedef struct fr_rotation {
    fr_edge *cos, *sin; // [batch or 1, length, rotated / 2]
    bool interleaved;   // a pair is two neighbours, and not elements i and i + rotated / 2
    bool partial;       // a head may be longer than its rotated part
} fr_rotation;

// Rotates x, which is [batch, ..., length, heads * size] with `heads` a size, and keeps its shape.
fr_edge *fr_emit_rotation(fr_builder *b, fr_edge *x, fr_edge *heads, const fr_rotation *rotation);

#endif
