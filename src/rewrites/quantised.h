// Rewrites for weights and activations that are narrower than float32.
#ifndef FR_REWRITES_QUANTISED_H
#define FR_REWRITES_QUANTISED_H

#include "ops/builder.h"

// Each returns whether it replaced the node's output.
// Turns int8 levels that are only dequantised again into uint8, and replaces their readers' outputs instead.
bool fr_make_levels_unsigned(fr_builder *builder, fr_node *node);
// Gives an Add of two dequantised tensors DequantizeLinear nodes of its own, so that no reals are stored for it.
bool fr_dequantise_beside_addition(fr_builder *builder, fr_node *node);
// Spells a QLinear operator, or a product of two DequantizeLinear, with MatMulInteger or ConvInteger.
bool fr_rewrite_integer_product(fr_builder *builder, fr_node *node);
// Turns a product of floats by dequantised weights into MatMulNBits, so that they stay small.
bool fr_rewrite_lowbit_product(fr_builder *builder, fr_node *node);
// Folds DequantizeLinear of constants, for the consumers that the two above left.
bool fr_fold_dequantisation(fr_builder *builder, fr_node *node);

// Has float16 operators compute in float32, with casts where values enter and leave.
fr_status fr_widen_halves(fr_graph *graph);

// The node that makes `edge`, if it is DequantizeLinear to float32 with constant parameters.
const fr_node *fr_dequantised_by(const fr_edge *edge);

#endif
