// The rows of the table in rewrites.c, and the helpers that they share.
// Ranks and sizes are not known yet, so a rewrite must be right for any that the model could run with.
#ifndef FR_REWRITES_PATTERNS_H
#define FR_REWRITES_PATTERNS_H

#include "ops/nn/emit.h"
#include "rewrites/rewrites.h"

// A pattern is shown a node of a known operator that has a first output. If the node ends the pattern, it emits a
// replacement and returns true.

// Turns an int8 activation that is only dequantised again into uint8, which is what integer instructions read.
bool fr_rewrite_signed_activation(fr_builder *builder, fr_node *node);
// Turns a QLinear operator, or a MatMul, Gemm or Conv of two DequantizeLinear, into MatMulInteger or ConvInteger.
bool fr_rewrite_integer_matmul(fr_builder *builder, fr_node *node);
// Turns a MatMul of floats by dequantised weights into MatMulNBits, so that the weights stay small.
bool fr_rewrite_lowbit_matmul(fr_builder *builder, fr_node *node);
// Turns a MatMul or Gemm whose precision is w8 or w4 into MatMulNBits.
bool fr_rewrite_rounded_weights(fr_builder *builder, fr_node *node);
// Folds a DequantizeLinear of constants.
bool fr_rewrite_dequantised_weight(fr_builder *builder, fr_node *node);
// Has MaxPool, Concat, Reshape, Flatten or Transpose between DequantizeLinear and QuantizeLinear work on the bytes.
bool fr_rewrite_selected_bytes(fr_builder *builder, fr_node *node);
// Gives an Add of dequantised tensors DequantizeLinear nodes of its own, so that a backend can fuse them with it.
bool fr_rewrite_quantised_add(fr_builder *builder, fr_node *node);
// Turns the arithmetic that spells out Gelu, Swish, HardSwish or HardSigmoid into that operator.
bool fr_rewrite_activation(fr_builder *builder, fr_node *node);
// The same for LayerNormalization and RMSNormalization.
bool fr_rewrite_normalisation(fr_builder *builder, fr_node *node);
// Moves a Pad with zeros into the `pads` of the Conv that reads it.
bool fr_rewrite_padded_conv(fr_builder *builder, fr_node *node);
// Has attention write its own cache, in place of two TensorScatter.
bool fr_rewrite_scattered_cache(fr_builder *builder, fr_node *node);
// Turns an Einsum of several operands into MatMuls.
bool fr_rewrite_einsum(fr_builder *builder, fr_node *node);
bool fr_rewrite_typed_einsum(fr_builder *builder, fr_node *node);

// Turns spelled-out attention that has a cache, a causal mask, a soft cap, sinks or shared heads into
// ferrule.Attention.
fr_status fr_raise_attention(fr_graph *graph);
// Has float16 operators compute in float32, with casts where values enter and leave.
fr_status fr_widen_float16(fr_graph *graph);
fr_status fr_widen_bfloat16(fr_graph *graph);
// Moves the Transposes after convolutions down past element-wise nodes, and cancels them against their inverses.
fr_status fr_sink_transposes(fr_graph *graph);
// Joins the MatMuls of one value by several weights into one, and splits its result.
fr_status fr_merge_sibling_matmuls(fr_graph *graph);
// The same only for attention's three projections in int8, whose input is then rounded once.
fr_status fr_merge_int8_projections(fr_graph *graph, const fr_rewrite_context *context);
// Turns each Conv whose precision is int8 and whose input is calibrated into ConvInteger, with bytes between them.
fr_status fr_quantise_convolutions(fr_graph *graph, const fr_rewrite_context *context);

// Whether the node, which may be NULL, is this operator in a form that Ferrule knows, and broadcasts as NumPy does.
// Test any node but the one that is shown with this, since a backend with a wildcard converter gets unknown forms too.
bool fr_is_plain(const fr_node *node, fr_opcode opcode);
// The node that makes the edge (which may be NULL), if fr_is_plain holds for it.
const fr_node *fr_made_by(const fr_edge *edge, fr_opcode opcode);
// Whether the edge is a constant with one element. `rank` is raised to the constant's.
bool fr_match_scalar(const fr_edge *edge, double *value, int *rank);
// Replaces the node's output with `edge`, broadcast to at least `rank` axes. A pattern that drops a constant of
// shape [1, 1, 1] must still give a result of rank 3.
void fr_emit_result_of_rank(fr_builder *builder, fr_node *node, fr_edge *edge, int rank);
// Adds a constant that is computed when it is read, or now if it is small. `weight.origin` must outlive the graph.
fr_edge *fr_emit_computed(fr_builder *builder, const char *name, fr_weight weight);

#endif
