// RotaryEmbedding, of ONNX and of com.microsoft.
#include "ops/nn/rotary.h"

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"

fr_edge *fr_emit_rotation(fr_builder *b, fr_edge *x, fr_edge *heads, const fr_rotation *rotation) {
    ferrule_dtype dtype = x ? x->type.dtype : FERRULE_FLOAT32, work = fr_working_dtype(dtype);
    fr_edge *exposed = fr_emit_expose_heads(b, fr_emit_cast(b, x, work), heads), *last = FR_INTS(b, 4),
            *zero = FR_INTS(b, 0);
    fr_edge *cosine = FR_EMIT(b, OP_Unsqueeze, fr_emit_cast(b, rotation->cos, work), FR_INTS(b, 1, 3));
    fr_edge *sine = FR_EMIT(b, OP_Unsqueeze, fr_emit_cast(b, rotation->sin, work), FR_INTS(b, 1, 3));
    fr_edge *half = fr_emit_size(b, cosine, 4), *turned = FR_EMIT(b, OP_Add, half, half), *two = FR_INTS(b, 2);
    bool interleaved = rotation->interleaved;
    fr_edge *re = interleaved ? FR_EMIT(b, OP_Slice, exposed, zero, turned, last, two)
                              : FR_EMIT(b, OP_Slice, exposed, zero, half, last);
    fr_edge *im = interleaved ? FR_EMIT(b, OP_Slice, exposed, FR_INTS(b, 1), turned, last, two)
                              : FR_EMIT(b, OP_Slice, exposed, half, turned, last);
    fr_edge *new_re = FR_EMIT(b, OP_Sub, FR_EMIT(b, OP_Mul, re, cosine), FR_EMIT(b, OP_Mul, im, sine));
    fr_edge *new_im = FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Mul, re, sine), FR_EMIT(b, OP_Mul, im, cosine));

    fr_edge *parts[3] = {new_re, new_im};
    int count = 2;
    if (interleaved) {
        fr_edge *added = FR_INTS(b, 5);
        fr_edge *pairs =
            FR_CONCAT(b, 5, FR_EMIT(b, OP_Unsqueeze, new_re, added), FR_EMIT(b, OP_Unsqueeze, new_im, added));
        parts[0] = FR_RESHAPE(b, pairs, fr_emit_dims(b, exposed, 0, 4), turned);
        count = 1;
    }
    if (rotation->partial) parts[count++] = FR_EMIT(b, OP_Slice, exposed, turned, FR_INTS(b, FR_TO_END), last);
    fr_edge *y = count > 1 ? fr_emit_concat(b, 4, parts, count) : parts[0];
    return fr_emit_cast(b, fr_emit_reshape(b, y, FR_EMIT(b, OP_Shape, x)), dtype);
}

// ONNX has the inputs x, cos, sin, positions; com.microsoft has x, positions, cos, sin.
enum { POSITIONS_LAST, POSITIONS_FIRST };

static int positions_input(const fr_node *node) {
    return node->op->variant == POSITIONS_FIRST ? 1 : 3;
}

static fr_status rotary_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_refuse_flag(node, "is_packed_batching"));
    // com.microsoft's schema has a scale, but does not say what it multiplies.
    float scale = ferrule_node_float(node, "scale", 1);
    FR_CHECK_SUPPORT(scale == 1 || scale == 0, "a 'scale' of %g is not supported", (double)scale);
    FR_TRY(fr_expect_dtype(node, positions_input(node), FERRULE_BIT(FERRULE_INT64)));
    return fr_inputs_alike(node, ~FR_INPUT(positions_input(node)), FR_FLOATS);
}

// If only one position is given, it is that of the first token, and the others count up from it.
static fr_edge *spell_out_positions(fr_builder *b, fr_edge *given, fr_edge *length) {
    fr_edge *is_single = FR_EMIT(b, OP_Equal, FR_EMIT(b, OP_Size, given), FR_INTS(b, 1));
    fr_edge *steps = FR_EMIT(b, OP_Mul, fr_emit_range(b, length), fr_emit_cast(b, is_single, FERRULE_INT64));
    return FR_EMIT(b, OP_Add,
                   FR_RESHAPE(b, given, fr_emit_span(b, given, 0, -1), fr_emit_span(b, given, -1, FR_TO_END)), steps);
}

static fr_status rotary_expand(fr_builder *b, fr_node *node) {
    bool microsoft = node->op->variant == POSITIONS_FIRST;
    int64_t heads, turned = ferrule_node_int(node, "rotary_embedding_dim", 0);
    FR_TRY(fr_heads_attribute(node, "num_heads", false, &heads));
    FR_CHECK_MODEL(turned >= 0 && turned % 2 == 0, "'rotary_embedding_dim' must be even");
    fr_edge *x = node->inputs[0], *positions = fr_node_input(node, positions_input(node));
    fr_edge *tables[] = {node->inputs[1 + microsoft], node->inputs[2 + microsoft]};
    if (microsoft) positions = spell_out_positions(b, positions, fr_emit_size(b, x, -2));
    for (int i = 0; i < 2; i++) {
        if (positions) tables[i] = FR_EMIT(b, OP_Gather, tables[i], positions);
        // This reshape fails unless the table is as wide as the attribute says.
        if (turned) tables[i] = FR_RESHAPE(b, tables[i], fr_emit_dims(b, tables[i], 0, -1), FR_INTS(b, turned / 2));
    }
    fr_edge *inner_heads = heads ? fr_emit_inner_heads(b, x, heads) : FR_INTS(b, 1);
    if (!heads && !turned && microsoft) {
        fr_edge *half = fr_emit_size(b, tables[0], -1);
        inner_heads = FR_EMIT(b, OP_Where, fr_emit_has_rank(b, x, 4), inner_heads,
                              FR_EMIT(b, OP_Div, fr_emit_size(b, x, -1), FR_EMIT(b, OP_Add, half, half)));
    }
    fr_rotation rotation = {tables[0], tables[1], ferrule_node_int(node, "interleaved", 0), turned > 0};
    fr_emit_result(b, node, 0, fr_emit_rotation(b, x, inner_heads, &rotation));
    return NULL;
}

FR_OPERATOR(RotaryEmbedding, 23, FR_INPUTS(3, 4), .variant = POSITIONS_LAST, .types = rotary_types,
            .expand = rotary_expand,
            FR_ATTRIBUTES({"interleaved", ATTR_SWITCH}, {"num_heads", ATTR_INT}, {"rotary_embedding_dim", ATTR_INT}));
FR_OPERATOR(MS_RotaryEmbedding, 1, FR_INPUTS(4, 4), .variant = POSITIONS_FIRST, .types = rotary_types,
            .expand = rotary_expand,
            FR_ATTRIBUTES({"interleaved", ATTR_SWITCH}, {"is_packed_batching", ATTR_INT}, {"num_heads", ATTR_INT},
                          {"rotary_embedding_dim", ATTR_INT}, {"scale", ATTR_FLOAT}));
