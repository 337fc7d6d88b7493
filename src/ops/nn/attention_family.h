// The rules of the operators that are listed with Attention, or with com.microsoft's, but have files of their own.
#ifndef FR_OPS_NN_ATTENTION_FAMILY_H
#define FR_OPS_NN_ATTENTION_FAMILY_H

#include "ops/op.h"

// rotary.c. ONNX has the inputs x, cos, sin, positions; com.microsoft has x, positions, cos, sin.
enum fr_rotary_variant { FR_POSITIONS_LAST, FR_POSITIONS_FIRST };
fr_status fr_rotary_types(fr_node *node, fr_arena *arena);
fr_status fr_rotary_expand(fr_builder *b, fr_node *node);

// attention_flex.c
fr_status fr_flex_attention_types(fr_node *node, fr_arena *arena);
fr_status fr_flex_attention_expand(fr_builder *b, fr_node *node);

// attention_linear.c
fr_status fr_linear_attention_types(fr_node *node, fr_arena *arena);
fr_status fr_linear_attention_shapes(fr_call *call);
fr_status fr_linear_attention_evaluate(fr_call *call);
double fr_linear_attention_flops(const fr_call *call);

// causal_conv.c
fr_status fr_causal_conv_types(fr_node *node, fr_arena *arena);
fr_status fr_causal_conv_expand(fr_builder *b, fr_node *node);

// microsoft_grouped_attention.c
fr_status fr_grouped_attention_types(fr_node *node, fr_arena *arena);
fr_status fr_grouped_attention_expand(fr_builder *b, fr_node *node);

#endif
