// GeGLU and SwiGLU: an activation of the first input, times the second.
#include "ops/nn/emit.h"
#include "ops/rules.h"

enum { GELU, SWISH };

static fr_status gated_types(fr_node *node, fr_arena *arena) {
    FR_TRY(FR_CHOICE(node, "approximate", &(int){0}, "none", "tanh"));
    return fr_types_all_floats(node, arena);
}

static fr_status gated_expand(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, 0), working = fr_working_dtype(dtype);
    fr_edge *gate = fr_emit_cast(b, node->inputs[0], working), *value = fr_emit_cast(b, node->inputs[1], working);
    FR_WITH_ATTRIBUTES_OF(b, node, "approximate", "alpha");
    gate = FR_EMIT(b, node->op->variant == GELU ? OP_Gelu : OP_Swish, gate);
    fr_emit_result(b, node, 0, fr_emit_cast(b, FR_EMIT(b, OP_Mul, gate, value), dtype));
    return NULL;
}

#define GATED(kind) FR_INPUTS(2, 2), .variant = (kind), .types = gated_types, .expand = gated_expand

FR_OPERATOR(GeGLU, 29, GATED(GELU), FR_ATTRIBUTES({"approximate", ATTR_STRING}));
FR_OPERATOR(SwiGLU, 28, GATED(SWISH), FR_ATTRIBUTES({"alpha", ATTR_FLOAT}));
