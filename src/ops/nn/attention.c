// Attention and RotaryEmbedding, and the parts that com.microsoft's attention operators share with them.
#include "ops/nn/attention.h"

#include <math.h>

#include "ops/nn/checks.h"

fr_status fr_heads_attribute(const fr_node *node, const char *name, bool required, int64_t *heads) {
    *heads = ferrule_node_int(node, name, 0);
    FR_CHECK_MODEL(*heads >= required && *heads <= INT32_MAX, "'%s' is missing or out of range", name);
    return NULL;
}

// How many of the heads lie side by side in the last axis: all of them with 3 axes, and 1 with 4.
static fr_edge *heads_in_last_axis(fr_builder *b, fr_edge *x, int64_t heads) {
    return FR_EMIT(b, "Div", FR_INTS(b, heads), fr_emit_span(b, x, 1, -2));
}

// As [batch, outer heads, length, inner heads, size].
static fr_edge *expose_heads(fr_builder *b, fr_edge *x, fr_edge *inner_heads) {
    fr_edge *size = FR_EMIT(b, "Div", fr_emit_size(b, x, -1), inner_heads);
    return FR_RESHAPE(b, x, fr_emit_size(b, x, 0), fr_emit_span(b, x, 1, -2), fr_emit_size(b, x, -2), inner_heads,
                      size);
}

fr_edge *fr_emit_split_heads(fr_builder *b, fr_edge *x, int64_t heads) {
    fr_edge *moved = FR_TRANSPOSE(b, expose_heads(b, x, heads_in_last_axis(b, x, heads)), 0, 1, 3, 2, 4);
    return FR_RESHAPE(b, moved, fr_emit_size(b, x, 0), FR_INTS(b, heads), fr_emit_dims(b, moved, 3, 5));
}

fr_edge *fr_emit_join_heads(fr_builder *b, fr_edge *x) {
    fr_edge *moved = FR_TRANSPOSE(b, x, 0, 2, 1, 3);
    return FR_RESHAPE(b, moved, fr_emit_dims(b, moved, 0, 2), fr_emit_span(b, moved, 2, 4));
}

// Undoes fr_emit_split_heads(like), whatever its rank.
static fr_edge *join_heads_like(fr_builder *b, fr_edge *x, fr_edge *like, int64_t heads) {
    fr_edge *inner = heads_in_last_axis(b, like, heads);
    fr_edge *exposed =
        FR_RESHAPE(b, x, fr_emit_size(b, x, 0), fr_emit_span(b, like, 1, -2), inner, fr_emit_dims(b, x, 2, 4));
    fr_edge *moved = FR_TRANSPOSE(b, exposed, 0, 1, 3, 2, 4);
    return FR_RESHAPE(b, moved, fr_emit_dims(b, like, 0, -1), fr_emit_span(b, moved, 3, 5));
}

fr_edge *fr_emit_causal_mask(fr_builder *b, fr_edge *queries, fr_edge *keys, fr_edge *offset) {
    fr_edge *last = FR_EMIT(b, "Unsqueeze", FR_EMIT(b, "Add", fr_emit_range(b, queries), offset), FR_INTS(b, 1));
    return FR_EMIT(b, "LessOrEqual", fr_emit_range(b, keys), last);
}

static fr_edge *repeat_heads(fr_builder *b, fr_edge *x, fr_edge *heads) {
    fr_edge *group = FR_EMIT(b, "Div", heads, fr_emit_size(b, x, 1));
    fr_edge *repeated =
        FR_EMIT(b, "Expand", FR_EMIT(b, "Unsqueeze", x, FR_INTS(b, 2)), FR_CONCAT(b, 0, group, FR_INTS(b, 1, 1)));
    return FR_RESHAPE(b, repeated, fr_emit_size(b, x, 0), heads, fr_emit_dims(b, x, 2, 4));
}

static fr_edge *softmax_with_sinks(fr_builder *b, fr_edge *scores, fr_edge *sinks) {
    fr_edge *shape = FR_CONCAT(b, 0, fr_emit_dims(b, scores, 0, 3), FR_INTS(b, 1));
    fr_edge *column = FR_EMIT(b, "Expand", fr_emit_reshape(b, sinks, FR_INTS(b, -1, 1, 1)), shape);
    fr_edge *weights = FR_EMIT(b, "Softmax", FR_CONCAT(b, 3, scores, column));
    return fr_emit_slice(b, weights, 3, FR_INTS(b, 0), FR_INTS(b, -1));
}

static fr_edge *scale_of(fr_builder *b, const fr_attention *a, ferrule_dtype work) {
    if (a->scale != 0) return fr_emit_scalar(b, work, a->scale);
    fr_edge *size = FR_EMIT(b, "Squeeze", fr_emit_size(b, a->q, 3));
    return FR_EMIT(b, "Reciprocal", FR_EMIT(b, "Sqrt", fr_emit_cast(b, size, work)));
}

// The bias and the mask become one addend where they can.
static void cap_and_mask(fr_builder *b, fr_attention *a, ferrule_dtype work) {
    fr_edge *bias = fr_emit_cast(b, a->bias, work);
    a->capped = a->scaled;
    if (a->softcap > 0) {
        if (a->caps_bias) a->capped = fr_emit_add_optional(b, a->capped, bias);
        if (a->caps_bias) bias = NULL;
        fr_edge *cap = fr_emit_scalar(b, work, a->softcap);
        a->capped = FR_EMIT(b, "Mul", FR_EMIT(b, "Tanh", FR_EMIT(b, "Div", a->capped, cap)), cap);
    }
    if (a->allowed)
        bias = FR_EMIT(b, "Where", a->allowed, bias ? bias : fr_emit_scalar(b, work, 0),
                       fr_emit_scalar(b, work, -INFINITY));
    a->masked = fr_emit_add_optional(b, a->capped, bias);
}

fr_edge *fr_emit_attention(fr_builder *b, fr_attention *a, ferrule_dtype dtype) {
    ferrule_dtype work = fr_working_dtype(dtype);
    fr_edge *q = fr_emit_cast(b, a->q, work), *k = fr_emit_cast(b, a->k, work), *v = fr_emit_cast(b, a->v, work);
    if (a->grouped) {
        k = repeat_heads(b, k, fr_emit_size(b, q, 1));
        v = repeat_heads(b, v, fr_emit_size(b, q, 1));
    }
    a->scaled = FR_EMIT(b, "Mul", FR_EMIT(b, "MatMul", q, FR_TRANSPOSE(b, k, 0, 1, 3, 2)), scale_of(b, a, work));
    cap_and_mask(b, a, work);
    a->weights =
        a->sinks ? softmax_with_sinks(b, a->masked, fr_emit_cast(b, a->sinks, work)) : FR_EMIT(b, "Softmax", a->masked);
    if (a->zeroes_masked)
        a->weights = FR_EMIT(b, "Where", FR_EMIT(b, "IsNaN", a->weights), fr_emit_scalar(b, work, 0), a->weights);
    return fr_emit_cast(b, FR_EMIT(b, "MatMul", a->weights, v), dtype);
}

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };

static fr_status attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    fr_set_output_dtype(node, 2, fr_input_dtype(node, VALUE));
    FR_TRY(fr_inputs_alike(node, 1 << QUERY | 1 << KEY | 1 << PAST_KEY, FR_FLOATS));
    FR_TRY(fr_inputs_alike(node, 1 << VALUE | 1 << PAST_VALUE, FR_FLOATS));
    FR_TRY(fr_expect_dtype(node, MASK, FR_NUMBERS | FR_BOOLS));
    FR_CHECK_MODEL(!fr_node_input(node, PAST_KEY) == !fr_node_input(node, PAST_VALUE),
                   "it needs both past inputs, or neither");
    return fr_expect_dtype(node, KEY_COUNTS, FERRULE_BIT(FERRULE_INT64));
}

static void allow_only(fr_builder *b, fr_attention *a, fr_edge *allowed) {
    a->allowed = a->allowed ? FR_EMIT(b, "And", a->allowed, allowed) : allowed;
}

static void add_masks(fr_builder *b, const fr_node *node, fr_attention *a) {
    fr_edge *mask = fr_node_input(node, MASK), *past = fr_node_input(node, PAST_KEY);
    fr_edge *counts = fr_node_input(node, KEY_COUNTS), *keys = fr_emit_size(b, a->k, 2);
    a->zeroes_masked = mask || counts;
    if (mask) {
        bool boolean = mask->type.dtype == FERRULE_BOOL;
        ferrule_dtype dtype = boolean ? FERRULE_BOOL : fr_working_dtype(fr_input_dtype(node, QUERY));
        mask = fr_emit_cast(b, mask, dtype);
        if (node->opset >= 24) mask = fr_emit_pad_to(b, mask, keys, fr_emit_scalar(b, dtype, boolean ? 0 : -INFINITY));
        *(boolean ? &a->allowed : &a->bias) = mask;
    }
    if (ferrule_node_int(node, "is_causal", 0)) {
        fr_edge *offset = past ? fr_emit_size(b, past, 2) : FR_INTS(b, 0);
        allow_only(b, a, fr_emit_causal_mask(b, fr_emit_size(b, a->q, 2), keys, offset));
    }
    if (counts)
        allow_only(b, a,
                   FR_EMIT(b, "Less", fr_emit_range(b, keys), fr_emit_reshape(b, counts, FR_INTS(b, -1, 1, 1, 1))));
}

static fr_status attention_expand(fr_builder *b, fr_node *node) {
    int64_t heads, key_heads, stage = ferrule_node_int(node, "qk_matmul_output_mode", 0);
    FR_TRY(fr_heads_attribute(node, "q_num_heads", false, &heads));
    FR_TRY(fr_heads_attribute(node, "kv_num_heads", false, &key_heads));
    FR_CHECK_MODEL(stage >= 0 && stage <= 3, "'qk_matmul_output_mode' is out of range");
    fr_edge *const *in = node->inputs;
    fr_attention a = {heads ? fr_emit_split_heads(b, in[QUERY], heads) : in[QUERY],
                      key_heads ? fr_emit_split_heads(b, in[KEY], key_heads) : in[KEY],
                      key_heads ? fr_emit_split_heads(b, in[VALUE], key_heads) : in[VALUE],
                      .grouped = !heads || heads != key_heads,
                      .scale = ferrule_node_float(node, "scale", 0),
                      .softcap = ferrule_node_float(node, "softcap", 0),
                      .caps_bias = true};
    if (fr_node_input(node, PAST_KEY)) {
        a.k = FR_CONCAT(b, 2, in[PAST_KEY], a.k);
        a.v = FR_CONCAT(b, 2, in[PAST_VALUE], a.v);
    }
    add_masks(b, node, &a);
    ferrule_dtype dtype = fr_input_dtype(node, QUERY);
    fr_edge *y = fr_emit_attention(b, &a, dtype);
    fr_emit_result(b, node, 0, heads ? join_heads_like(b, y, in[QUERY], heads) : y);
    fr_emit_result(b, node, 1, a.k);
    fr_emit_result(b, node, 2, a.v);
    if (!fr_node_output(node, 3)) return NULL;
    fr_attention uncapped = a;
    uncapped.softcap = 0;
    cap_and_mask(b, &uncapped, fr_working_dtype(dtype));
    fr_edge *stages[] = {a.scaled, uncapped.masked, a.masked, a.weights};
    fr_emit_result(b, node, 3, fr_emit_cast(b, stages[stage], dtype));
    return NULL;
}

fr_edge *fr_emit_rotation(fr_builder *b, fr_edge *x, fr_edge *heads, const fr_rotation *rotation) {
    ferrule_dtype dtype = x ? x->type.dtype : FERRULE_FLOAT32, work = fr_working_dtype(dtype);
    fr_edge *exposed = expose_heads(b, fr_emit_cast(b, x, work), heads), *last = FR_INTS(b, 4), *zero = FR_INTS(b, 0);
    fr_edge *cosine = FR_EMIT(b, "Unsqueeze", fr_emit_cast(b, rotation->cos, work), FR_INTS(b, 1, 3));
    fr_edge *sine = FR_EMIT(b, "Unsqueeze", fr_emit_cast(b, rotation->sin, work), FR_INTS(b, 1, 3));
    fr_edge *half = fr_emit_size(b, cosine, 4), *turned = FR_EMIT(b, "Add", half, half), *two = FR_INTS(b, 2);
    bool interleaved = rotation->interleaved;
    fr_edge *re = interleaved ? FR_EMIT(b, "Slice", exposed, zero, turned, last, two)
                              : FR_EMIT(b, "Slice", exposed, zero, half, last);
    fr_edge *im = interleaved ? FR_EMIT(b, "Slice", exposed, FR_INTS(b, 1), turned, last, two)
                              : FR_EMIT(b, "Slice", exposed, half, turned, last);
    fr_edge *new_re = FR_EMIT(b, "Sub", FR_EMIT(b, "Mul", re, cosine), FR_EMIT(b, "Mul", im, sine));
    fr_edge *new_im = FR_EMIT(b, "Add", FR_EMIT(b, "Mul", re, sine), FR_EMIT(b, "Mul", im, cosine));

    fr_edge *parts[3] = {new_re, new_im};
    int count = 2;
    if (interleaved) {
        fr_edge *added = FR_INTS(b, 5);
        fr_edge *pairs =
            FR_CONCAT(b, 5, FR_EMIT(b, "Unsqueeze", new_re, added), FR_EMIT(b, "Unsqueeze", new_im, added));
        parts[0] = FR_RESHAPE(b, pairs, fr_emit_dims(b, exposed, 0, 4), turned);
        count = 1;
    }
    if (rotation->partial) parts[count++] = FR_EMIT(b, "Slice", exposed, turned, FR_INTS(b, FR_TO_END), last);
    fr_edge *y = count > 1 ? fr_emit_concat(b, 4, parts, count) : parts[0];
    return fr_emit_cast(b, fr_emit_reshape(b, y, FR_EMIT(b, "Shape", x)), dtype);
}

// ONNX has the inputs x, cos, sin, positions; com.microsoft has x, positions, cos, sin.
enum { POSITIONS_LAST, POSITIONS_FIRST };

static int positions_input(const fr_node *node) {
    return node->op->variant == POSITIONS_FIRST ? 1 : 3;
}

static fr_status rotary_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_expect_dtype(node, positions_input(node), FERRULE_BIT(FERRULE_INT64)));
    return fr_inputs_alike(node, ~(1u << positions_input(node)), FR_FLOATS);
}

// A single position is that of the first of `length`.
static fr_edge *spell_out_positions(fr_builder *b, fr_edge *given, fr_edge *length) {
    fr_edge *is_single = FR_EMIT(b, "Equal", FR_EMIT(b, "Size", given), FR_INTS(b, 1));
    fr_edge *steps = FR_EMIT(b, "Mul", fr_emit_range(b, length), fr_emit_cast(b, is_single, FERRULE_INT64));
    return FR_EMIT(b, "Add", FR_RESHAPE(b, given, fr_emit_span(b, given, 0, -1), fr_emit_span(b, given, -1, FR_TO_END)),
                   steps);
}

static fr_status rotary_expand(fr_builder *b, fr_node *node) {
    bool microsoft = node->op->variant == POSITIONS_FIRST;
    int64_t heads, turned = ferrule_node_int(node, "rotary_embedding_dim", 0);
    FR_TRY(fr_heads_attribute(node, "num_heads", false, &heads));
    FR_CHECK_MODEL(turned >= 0 && turned % 2 == 0, "'rotary_embedding_dim' must be even");
    FR_CHECK_SUPPORT(!ferrule_node_int(node, "is_packed_batching", 0), "'is_packed_batching' is not supported");
    fr_edge *x = node->inputs[0], *positions = fr_node_input(node, positions_input(node));
    fr_edge *tables[] = {node->inputs[1 + microsoft], node->inputs[2 + microsoft]};
    if (microsoft) positions = spell_out_positions(b, positions, fr_emit_size(b, x, -2));
    for (int i = 0; i < 2; i++) {
        if (positions) tables[i] = FR_EMIT(b, "Gather", tables[i], positions);
        // This reshape fails unless the table is as wide as the attribute says.
        if (turned) tables[i] = FR_RESHAPE(b, tables[i], fr_emit_dims(b, tables[i], 0, -1), FR_INTS(b, turned / 2));
    }
    fr_edge *inner_heads = heads ? heads_in_last_axis(b, x, heads) : FR_INTS(b, 1);
    if (!heads && !turned && microsoft) {
        fr_edge *half = fr_emit_size(b, tables[0], -1);
        inner_heads = FR_EMIT(b, "Div", fr_emit_size(b, x, -1), FR_EMIT(b, "Add", half, half));
    }
    fr_rotation rotation = {tables[0], tables[1], ferrule_node_int(node, "interleaved", 0), turned > 0};
    fr_emit_result(b, node, 0, fr_emit_rotation(b, x, inner_heads, &rotation));
    return NULL;
}

const fr_op fr_attention_ops[] = {
    {"Attention", .since = 23, .min_inputs = 3, .max_inputs = 7, .max_outputs = 4, .types = attention_types,
     .expand = attention_expand},
    {"RotaryEmbedding", .since = 23, .min_inputs = 3, .max_inputs = 4, .variant = POSITIONS_LAST, .types = rotary_types,
     .expand = rotary_expand},
    {"RotaryEmbedding", FR_MICROSOFT, .since = 1, .min_inputs = 4, .max_inputs = 4, .variant = POSITIONS_FIRST,
     .types = rotary_types, .expand = rotary_expand},
    {0},
};
