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

// The node that makes `edge`, if it is DequantizeLinear to float32 with constant parameters.
const fr_node *fr_dequantised_by(const fr_edge *edge);

#endif
