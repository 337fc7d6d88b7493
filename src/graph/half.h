// The two 16-bit float types, float16 and bfloat16, for code that treats them alike.
#ifndef FR_GRAPH_HALF_H
#define FR_GRAPH_HALF_H

#include <string.h>

#include "graph/element.h"

static inline bool fr_dtype_is_half(ferrule_dtype dtype) {
    return dtype == FERRULE_FLOAT16 || dtype == FERRULE_BFLOAT16;
}

static inline float fr_half_to_float(ferrule_dtype dtype, uint16_t code) {
    if (dtype == FERRULE_FLOAT16) return fr_float16_to_float(code);
    uint32_t bits = (uint32_t)code << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#endif
