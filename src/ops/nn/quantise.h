// Linear quantisation: real = (quantised - zero point) * scale.
#ifndef FR_OPS_NN_QUANTISE_H
#define FR_OPS_NN_QUANTISE_H

#include "base/numbers.h"
#include "ops/op.h"

typedef enum fr_granularity { FR_PER_TENSOR, FR_PER_AXIS, FR_PER_BLOCK } fr_granularity;

// Which scale and zero point go with each element of a tensor that is seen as [outer, length, inner].
typedef struct fr_quantisation {
    fr_granularity granularity;
    int axis;      // the middle one; 0 for FR_PER_TENSOR, where `length` is every element
    int64_t block; // elements along it that share a scale, for FR_PER_BLOCK
    int64_t outer, length, inner;
} fr_quantisation;

// For QuantizeLinear and DequantizeLinear, from the shapes of inputs 0 and 1.
fr_status fr_quantisation_of(const fr_node *node, const fr_shape *x, const fr_shape *scale, fr_quantisation *layout);

static inline int64_t fr_scale_index(const fr_quantisation *q, int64_t outer, int64_t along, int64_t inner) {
    if (q->granularity != FR_PER_BLOCK) return q->granularity == FR_PER_AXIS ? along : 0;
    return (outer * fr_ceil_div(q->length, q->block) + along / q->block) * q->inner + inner;
}

// Rounds to the nearest even, adds the zero point, and saturates to the integer type. NaN gives the type's lowest
// value.
int64_t fr_quantise_value(float value, int64_t zero_point, ferrule_dtype dtype);

static inline bool fr_edge_is_bytes(const fr_edge *edge) {
    return edge->type.dtype == FERRULE_UINT8 || edge->type.dtype == FERRULE_INT8;
}

// Whether the node, which may be NULL, is `op` (QuantizeLinear or DequantizeLinear) between bytes and float32,
// computed in float32 with constant scales and zero points.
bool fr_is_byte_quantiser(const fr_node *node, fr_opcode op);
// Whether it is that with one scale and one zero point. If so it gives those.
bool fr_match_byte_quantiser(const fr_node *node, fr_opcode op, double *scale, double *zero);

#endif
