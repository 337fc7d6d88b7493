// Reading the quantised forms of a graph, for rewrites and for backends that fuse them.
//
// In the QDQ form, a quantised operator is spelled as a float one between DequantizeLinear and QuantizeLinear:
//
//     bytes -> DequantizeLinear -> Conv -> QuantizeLinear -> bytes          float = (byte - zero point) * scale
//
// For scales along an axis or by block, see fr_quantisation_of.
#ifndef FR_REWRITES_QUANTISED_H
#define FR_REWRITES_QUANTISED_H

#include "ops/nn/quantise.h"

static inline bool fr_edge_is_bytes(const fr_edge *edge) {
    return edge->type.dtype == FERRULE_UINT8 || edge->type.dtype == FERRULE_INT8;
}

// The node that makes `edge`, if it is DequantizeLinear to float32 with constant parameters.
const fr_node *fr_dequantised_by(const fr_edge *edge);

// Whether the node, which may be NULL, is `op` (QuantizeLinear or DequantizeLinear) between bytes and float32,
// computed in float32 with one constant scale and zero point. If so it gives those.
bool fr_match_byte_quantiser(const fr_node *node, fr_opcode op, double *scale, double *zero);

#endif
