// com.microsoft's Attention, QAttention and MultiHeadAttention.
#include <float.h>

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"
#include "ops/nn/inner_attention_rules.h"

// Reads `mask` as each row's end, followed, if it is twice as long as the batch, by each row's start.
static fr_edge *allowed_by_bounds(fr_builder *b, fr_edge *mask, fr_edge *batch, fr_edge *keys) {
    fr_edge *flat = fr_emit_cast(b, fr_emit_reshape(b, mask, FR_INTS(b, -1)), FERRULE_INT64);
    fr_edge *twice = FR_EMIT(b, OP_Add, batch, batch), *column = FR_INTS(b, -1, 1, 1, 1), *zero = FR_INTS(b, 0);
    fr_edge *has_starts = FR_EMIT(b, OP_Equal, FR_EMIT(b, OP_Shape, flat), twice);
    fr_edge *ends = fr_emit_reshape(b, fr_emit_slice(b, flat, 0, zero, batch), column);
    fr_edge *tail = fr_emit_slice(b, flat, 0, FR_EMIT(b, OP_Neg, batch), FR_INTS(b, FR_TO_END));
    fr_edge *starts = FR_EMIT(b, OP_Where, has_starts, fr_emit_reshape(b, tail, column), zero);
    fr_edge *places = fr_emit_range(b, keys);
    return FR_EMIT(b, OP_And, FR_EMIT(b, OP_Less, places, ends), FR_EMIT(b, OP_GreaterOrEqual, places, starts));
}

// A mask with one axis holds each row's bounds, and one that is [batch, keys] or [batch, queries, keys] holds a flag
// for each key. The rank may not be known at load, so both readings are emitted, and the rank selects one when it is
// known. A mask with a single flag for a whole row masks nothing.
static fr_edge *allowed_by_mask(fr_builder *b, fr_edge *mask, fr_edge *batch, fr_edge *keys) {
    fr_edge *holds_bounds = fr_emit_has_rank(b, mask, 1), *one = FR_INTS(b, 1);
    fr_edge *width = FR_EMIT(b, OP_Where, holds_bounds, one, fr_emit_size(b, mask, -1));
    fr_edge *flags = FR_RESHAPE(b, mask, fr_emit_size(b, mask, 0), one, fr_emit_span(b, mask, 1, -1), width);
    flags =
        FR_EMIT(b, OP_Greater, fr_emit_slice(b, flags, 0, FR_INTS(b, 0), batch), fr_emit_scalar(b, FERRULE_INT32, 0));
    flags =
        FR_EMIT(b, OP_Or, flags, FR_EMIT(b, OP_And, fr_emit_has_rank(b, mask, 2), FR_EMIT(b, OP_Equal, width, one)));
    return FR_EMIT(b, OP_Or, FR_EMIT(b, OP_And, holds_bounds, allowed_by_bounds(b, mask, batch, keys)),
                   FR_EMIT(b, OP_And, FR_EMIT(b, OP_Not, holds_bounds), flags));
}

// The keys that the mask must cover. In a buffer, a mask with a flag for each key ends where the live keys do.
static fr_edge *mask_width(fr_builder *b, const fr_attention_parameters *p, fr_edge *const *in, fr_edge *mask) {
    fr_edge *past = in[FR_ATTENTION_PAST_K], *added = fr_emit_size(b, in[FR_ATTENTION_K], -2);
    if (p->cache == FR_CACHE_CONCAT) return past ? FR_EMIT(b, OP_Add, fr_emit_size(b, past, 2), added) : added;
    fr_edge *width = fr_emit_size(b, mask, -1);
    fr_edge *fits_any = FR_EMIT(b, OP_Or, fr_emit_has_rank(b, mask, 1), FR_EMIT(b, OP_Equal, width, FR_INTS(b, 1)));
    return FR_EMIT(b, OP_Where, fits_any, fr_emit_size(b, past, 2), width);
}

// Completes what these operators have in common. `in` has the operands and the bias, and `mask` may be NULL.
//
// With 'unidirectional', the queries start at the first new key, and the last one sees every key. That is what ONNX
// Runtime's CPU provider does where there are more new keys than queries, a case that the schema leaves open.
static fr_status add_masks(fr_builder *b, const fr_node *node, fr_edge *mask, fr_edge **in,
                           fr_attention_parameters *p) {
    FR_TRY(fr_heads_attribute(node, "num_heads", true, &p->heads));
    p->key_heads = p->heads;
    fr_attention_take_scale(p, node);
    p->causal = ferrule_node_int(node, "unidirectional", 0);
    p->alignment = FR_ALIGN_LAST_SEES_ALL;
    fr_attention_fill_all(p, -FLT_MAX, false);
    if (!mask) return NULL;
    p->fills[FR_BY_FLAG].value = ferrule_node_float(node, "mask_filter_value", -10000);
    in[FR_ATTENTION_MASK] =
        allowed_by_mask(b, mask, fr_emit_size(b, in[FR_ATTENTION_Q], 0), mask_width(b, p, in, mask));
    return NULL;
}

static fr_status check_projected_form(const fr_node *node) {
    FR_TRY(fr_refuse_flag(node, "do_rotary"));
    return fr_refuse_flag(node, "past_present_share_buffer");
}

// What Attention and QAttention do once their input is projected. `past` is [2, batch, heads, length, size].
static fr_status attend_to_projection(fr_builder *b, fr_node *node, fr_edge *projection, fr_edge *mask, fr_edge *past,
                                      fr_edge *bias) {
    size_t count = 0;
    const int64_t *widths = ferrule_node_ints(node, "qkv_hidden_sizes", &count);
    FR_CHECK_MODEL(count == 0 || (count == 3 && widths[0] > 0 && widths[0] == widths[1]),
                   "'qkv_hidden_sizes' needs 3 values, the first two equal");
    fr_edge *width = count ? FR_INTS(b, widths[0]) : FR_EMIT(b, OP_Div, fr_emit_size(b, projection, -1), FR_INTS(b, 3));
    fr_edge *in[FR_ATTENTION_INPUTS] = {[FR_ATTENTION_BIAS] = bias}, *out[FR_ATTENTION_OUTPUTS], *front = FR_INTS(b, 0);
    fr_emit_split_projection(b, projection, width, FR_EMIT(b, OP_Add, width, width), in);
    for (int i = 0; past && i < 2; i++) in[FR_ATTENTION_PAST_K + i] = fr_emit_pick(b, past, 0, i);
    fr_attention_parameters p = {0};
    FR_TRY(add_masks(b, node, mask, in, &p));
    fr_emit_attention(b, &p, in, fr_output_is_used(node, 1), out);
    fr_emit_result(b, node, 0, out[FR_ATTENTION_Y]);
    if (!out[FR_ATTENTION_PRESENT_K]) return NULL;
    fr_emit_result(b, node, 1,
                   FR_CONCAT(b, 0, FR_EMIT(b, OP_Unsqueeze, out[FR_ATTENTION_PRESENT_K], front),
                             FR_EMIT(b, OP_Unsqueeze, out[FR_ATTENTION_PRESENT_V], front)));
    return NULL;
}

static fr_status attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(check_projected_form(node));
    FR_TRY(fr_expect_dtype(node, 3, FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_alike(node, ~(FR_INPUT(3) | FR_INPUT(6)), FR_FLOATS);
}

static fr_status attention_expand(fr_builder *b, fr_node *node) {
    enum { INPUT, WEIGHTS, BIAS, MASK, PAST, SCORE_BIAS };
    fr_edge *product = FR_EMIT(b, OP_MatMul, node->inputs[INPUT], node->inputs[WEIGHTS]);
    return attend_to_projection(b, node, fr_emit_add_optional(b, product, fr_node_input(node, BIAS)),
                                fr_node_input(node, MASK), fr_node_input(node, PAST), fr_node_input(node, SCORE_BIAS));
}

enum { Q_INPUT, Q_WEIGHTS, Q_BIAS, Q_INPUT_SCALE, Q_WEIGHT_SCALE, Q_MASK, Q_INPUT_ZERO, Q_WEIGHT_ZERO, Q_PAST };

static fr_status quantised_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    for (int i = 0; i < 2; i++) fr_set_output_dtype(node, i, fr_input_dtype(node, Q_BIAS));
    FR_TRY(check_projected_form(node));
    FR_CHECK_SUPPORT(fr_input_dtype(node, Q_BIAS) != FERRULE_FLOAT16, "a float16 'bias' is not supported");
    FR_TRY(fr_expect_dtype(node, Q_MASK, FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_among(node,
                           FR_INPUT(Q_BIAS) | FR_INPUT(Q_INPUT_SCALE) | FR_INPUT(Q_WEIGHT_SCALE) | FR_INPUT(Q_PAST),
                           FERRULE_BIT(FERRULE_FLOAT32));
}

static fr_status quantised_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    fr_edge *product = fr_emit_integer_matmul(b, in[Q_INPUT], fr_node_input(node, Q_INPUT_ZERO), in[Q_WEIGHTS],
                                              fr_node_input(node, Q_WEIGHT_ZERO),
                                              FR_EMIT(b, OP_Mul, in[Q_INPUT_SCALE], in[Q_WEIGHT_SCALE]));
    return attend_to_projection(b, node, FR_EMIT(b, OP_Add, product, in[Q_BIAS]), fr_node_input(node, Q_MASK),
                                fr_node_input(node, Q_PAST), NULL);
}

enum { M_QUERY, M_KEY, M_VALUE, M_BIAS, M_MASK, M_SCORE_BIAS, M_PAST_KEY, M_PAST_VALUE, M_PAST_LENGTH, M_BEAMS };
enum { M_SCORES = FR_ATTENTION_OUTPUTS }; // the other outputs are the inner operator's

static fr_status multi_head_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype declared = fr_node_output(node, M_SCORES) ? node->outputs[M_SCORES]->type.dtype : FERRULE_UNDEFINED;
    fr_type_outputs_as_input(node);
    // The scores have a type of their own, which only a declaration can tell.
    if (fr_dtype_in(declared, FR_FLOATS)) fr_set_output_dtype(node, M_SCORES, declared);
    FR_CHECK_SUPPORT(!fr_node_input(node, M_BEAMS) || fr_node_input(node, M_PAST_LENGTH),
                     "'cache_indirection' is not supported without 'past_sequence_length'");
    // The schema gives the bias a row for each beam, and ONNX Runtime reads one for each sequence.
    FR_CHECK_SUPPORT(!fr_node_input(node, M_BEAMS) || !fr_node_input(node, M_SCORE_BIAS),
                     "'attention_bias' has no agreed meaning together with 'cache_indirection'");
    FR_CHECK_MODEL(!fr_node_input(node, M_PAST_KEY) == !fr_node_input(node, M_PAST_VALUE),
                   "it needs both past inputs, or neither");
    FR_CHECK_MODEL(fr_node_input(node, M_KEY) || !fr_node_input(node, M_VALUE), "it has a value but no key");
    uint32_t integers = FR_INPUT(M_MASK) | FR_INPUT(M_PAST_LENGTH) | FR_INPUT(M_BEAMS);
    FR_TRY(fr_inputs_among(node, integers, FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_alike(node, ~integers, FR_FLOATS);
}

// One part of [batch, length, heads, parts, size], as [batch, length, heads * size].
static fr_edge *unpack(fr_builder *b, fr_edge *packed, int part) {
    fr_edge *x = fr_emit_pick(b, packed, 3, part);
    return FR_RESHAPE(b, x, fr_emit_dims(b, x, 0, 2), fr_emit_span(b, x, 2, 4));
}

// Keys and values that arrive already split into heads have had their bias added.
static fr_edge *add_projection_bias(fr_builder *b, fr_edge *x, fr_edge *bias, ferrule_dtype dtype) {
    if (x && x->shape_is_checked && x->shape.rank == 4) return x; // cross-attention's cache, which must not be copied
    fr_edge *due = FR_EMIT(b, OP_Where, fr_emit_has_rank(b, x, 3), bias, fr_emit_scalar(b, dtype, 0));
    return FR_EMIT(b, OP_Add, x, fr_emit_slice(b, due, 0, FR_INTS(b, 0), fr_emit_size(b, x, -1)));
}

// In a step of a beam search, the indirection is [batch, width, capacity], and names for each row and place the beam
// whose past it continues. Gives the rows of [batch * width * heads * held, size] to read, as [batch * width, heads,
// held]. A prompt of several tokens reads its own rows.
static fr_edge *rows_of_beams(fr_builder *b, const fr_node *node, fr_edge *q, fr_edge *held) {
    fr_edge *beams = node->inputs[M_BEAMS], *mask = node->inputs[M_MASK];
    if (mask) held = fr_emit_requirement(b, held, fr_emit_has_rank(b, mask, 2), "a mask with 2 axes, having beams");
    fr_edge *one = FR_INTS(b, 1), *rows = fr_emit_size(b, q, 0), *heads = fr_emit_size(b, q, 1);
    fr_edge *width = fr_emit_size(b, beams, 1), *own = FR_RESHAPE(b, fr_emit_range(b, rows), rows, one, one);
    fr_edge *named = fr_emit_cast(b, fr_emit_slice(b, beams, 2, FR_INTS(b, 0), held), FERRULE_INT64);
    fr_edge *own_beam = FR_EMIT(b, OP_Mod, own, width);
    fr_edge *beam = FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Equal, fr_emit_size(b, q, 2), one),
                            FR_RESHAPE(b, named, rows, one, held), own_beam);
    fr_edge *exists =
        FR_EMIT(b, OP_And, FR_EMIT(b, OP_GreaterOrEqual, beam, FR_INTS(b, 0)), FR_EMIT(b, OP_Less, beam, width));
    beam = fr_emit_checked(b, beam, exists, "a cache_indirection within the beam width");
    fr_edge *source = FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Sub, own, own_beam), beam);
    fr_edge *head = fr_emit_query_places(b, heads, FR_EMIT(b, OP_Mul, source, heads));
    return FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Mul, head, held), fr_emit_range(b, held));
}

// With 'past_sequence_length' the past inputs are buffers that hold so many keys, and the new ones go after those.
static void append_at_length(fr_builder *b, const fr_node *node, fr_edge **in, fr_attention_parameters *p) {
    fr_edge *held = fr_emit_reshape(b, fr_emit_cast(b, node->inputs[M_PAST_LENGTH], FERRULE_INT64), FR_INTS(b, 1));
    in[FR_ATTENTION_STARTS] = FR_EMIT(b, OP_Expand, held, fr_emit_size(b, in[FR_ATTENTION_Q], 0));
    in[FR_ATTENTION_LENGTHS] = FR_EMIT(b, OP_Add, in[FR_ATTENTION_STARTS], fr_emit_size(b, in[FR_ATTENTION_K], -2));
    p->cache = FR_CACHE_AT_LENGTH;
    p->ragged_masks = true;
}

// The same where beams read each other's past, or the scores are an output, which is as wide as the live keys. Gives
// back the buffers with the new keys and values written, and leaves as the past in `in` what the queries see of them.
static void update_buffers(fr_builder *b, const fr_node *node, fr_edge **in, int64_t heads, fr_edge **present) {
    fr_edge **past = &in[FR_ATTENTION_PAST_K], *q = fr_emit_split_heads(b, in[FR_ATTENTION_Q], heads);
    fr_edge *zero = FR_INTS(b, 0), *end = FR_INTS(b, FR_TO_END), *beams = fr_node_input(node, M_BEAMS);
    fr_edge *given = fr_emit_reshape(b, fr_emit_cast(b, node->inputs[M_PAST_LENGTH], FERRULE_INT64), FR_INTS(b, 1));
    // A negative length leaves no room for new keys. The length is never combined with a size of this layer's tensors,
    // because that would cut the segment here.
    fr_edge *held = FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Less, given, zero), end, given);
    fr_edge *added[] = {fr_emit_split_heads(b, in[FR_ATTENTION_K], heads),
                        fr_emit_split_heads(b, in[FR_ATTENTION_V], heads)};
    fr_edge *rows = NULL;
    for (int i = 0; i < 2; i++) {
        fr_edge *room = fr_emit_slice(b, past[i], 2, held, end), *count = fr_emit_size(b, added[i], 2);
        count = fr_emit_requirement(b, count, FR_EMIT(b, OP_LessOrEqual, count, fr_emit_size(b, room, 2)),
                                    "room for the new keys after past_sequence_length");
        past[i] = fr_emit_slice(b, past[i], 2, zero, held);
        fr_edge *rest = fr_emit_slice(b, room, 2, count, end);
        present[i] = FR_CONCAT(b, 2, past[i], added[i], rest);
        if (!beams) continue;
        if (!rows) rows = rows_of_beams(b, node, q, fr_emit_size(b, past[i], 2));
        fr_edge *flat = FR_RESHAPE(b, past[i], fr_emit_span(b, past[i], 0, 3), fr_emit_size(b, past[i], 3));
        past[i] = FR_EMIT(b, OP_Gather, flat, rows);
    }
}

// A mask or a bias may end before the buffer does, but not before the live keys.
static void require_covered_keys(fr_builder *b, fr_edge **in) {
    for (int input = FR_ATTENTION_MASK; input <= FR_ATTENTION_BIAS; input++) {
        if (!in[input]) continue;
        fr_edge *covers = FR_EMIT(b, OP_LessOrEqual, in[FR_ATTENTION_LENGTHS], fr_emit_size(b, in[input], -1));
        in[FR_ATTENTION_LENGTHS] =
            fr_emit_checked(b, in[FR_ATTENTION_LENGTHS], covers, "a mask and a bias for all past and new keys");
    }
}

static fr_status multi_head_expand(fr_builder *b, fr_node *node) {
    int64_t heads;
    FR_TRY(fr_heads_attribute(node, "num_heads", true, &heads));
    ferrule_dtype dtype = fr_input_dtype(node, M_QUERY);
    fr_edge *query = node->inputs[M_QUERY], *key = fr_node_input(node, M_KEY), *value = fr_node_input(node, M_VALUE);
    fr_edge *parts[] = {query, key, value}, *biases[3] = {NULL};
    for (int i = key ? 1 : 0; !value && i < 3; i++) parts[i] = key ? unpack(b, key, i - 1) : unpack(b, query, i);
    if (fr_node_input(node, M_BIAS)) {
        fr_edge *width = fr_emit_size(b, parts[0], -1);
        fr_emit_split_projection(b, node->inputs[M_BIAS], width, FR_EMIT(b, OP_Add, width, width), biases);
    }
    fr_edge *in[FR_ATTENTION_INPUTS] = {[FR_ATTENTION_PAST_K] = fr_node_input(node, M_PAST_KEY),
                                        [FR_ATTENTION_PAST_V] = fr_node_input(node, M_PAST_VALUE),
                                        [FR_ATTENTION_BIAS] = fr_node_input(node, M_SCORE_BIAS)};
    for (int i = 0; i < 3; i++) in[i] = biases[i] ? add_projection_bias(b, parts[i], biases[i], dtype) : parts[i];
    fr_edge *buffers[2] = {NULL};
    fr_attention_parameters p = {0};
    if (in[FR_ATTENTION_PAST_K] && fr_node_input(node, M_PAST_LENGTH)) {
        if (fr_node_input(node, M_BEAMS) || fr_output_is_used(node, M_SCORES)) {
            update_buffers(b, node, in, heads, buffers);
        } else {
            append_at_length(b, node, in, &p);
        }
    }
    FR_TRY(add_masks(b, node, fr_node_input(node, M_MASK), in, &p));
    if (p.cache == FR_CACHE_AT_LENGTH) require_covered_keys(b, in);
    fr_spelled_attention a = {0};
    if (fr_output_is_used(node, M_SCORES)) {
        fr_spell_out_attention(b, &p, in, &a);
        fr_emit_result(b, node, M_SCORES, fr_emit_cast(b, a.masked, node->outputs[M_SCORES]->type.dtype));
    } else {
        fr_emit_attention(b, &p, in, !buffers[0] && fr_presents_are_used(node), a.outputs);
    }
    for (int i = 0; buffers[0] && i < 2; i++) a.outputs[FR_ATTENTION_PRESENT_K + i] = buffers[i];
    fr_emit_attention_results(b, node, a.outputs);
    return NULL;
}

FR_OPERATOR(MS_Attention, 1, FR_INPUTS(2, 7), .max_outputs = 2, .types = attention_types, .expand = attention_expand,
            .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"do_rotary", ATTR_INT}, {"mask_filter_value", ATTR_FLOAT}, {"num_heads", ATTR_INT},
                          {"past_present_share_buffer", ATTR_INT}, {"qkv_hidden_sizes", ATTR_INTS},
                          {"rotary_embedding_dim", ATTR_INT}, {"scale", ATTR_FLOAT}, {"unidirectional", ATTR_SWITCH}));
FR_OPERATOR(MS_QAttention, 1, FR_INPUTS(5, 9), .max_outputs = 2, .types = quantised_types, .expand = quantised_expand,
            .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"do_rotary", ATTR_INT}, {"mask_filter_value", ATTR_FLOAT}, {"num_heads", ATTR_INT},
                          {"past_present_share_buffer", ATTR_INT}, {"scale", ATTR_FLOAT},
                          {"unidirectional", ATTR_SWITCH}));
FR_OPERATOR(MS_MultiHeadAttention, 1, FR_INPUTS(1, 10), .max_outputs = 4, .types = multi_head_types,
            .expand = multi_head_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"mask_filter_value", ATTR_FLOAT}, {"num_heads", ATTR_INT}, {"scale", ATTR_FLOAT},
                          {"unidirectional", ATTR_SWITCH}));
