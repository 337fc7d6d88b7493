// com.microsoft's Attention, QAttention, MultiHeadAttention and GroupQueryAttention.
#include "ops/nn/attention.h"
#include "ops/nn/checks.h"

static fr_status refuse_flag(const fr_node *node, const char *name) {
    FR_CHECK_SUPPORT(!ferrule_node_int(node, name, 0), "'%s' is not supported", name);
    return NULL;
}

static fr_status refuse_input(const fr_node *node, int input, const char *name) {
    FR_CHECK_SUPPORT(!fr_node_input(node, input), "the input '%s' is not supported", name);
    return NULL;
}

// Reads `mask` as each row's end, followed, if it is twice as long as the batch, by each row's start.
static fr_edge *allowed_by_bounds(fr_builder *b, fr_edge *mask, fr_edge *batch, fr_edge *keys) {
    fr_edge *flat = fr_emit_cast(b, fr_emit_reshape(b, mask, FR_INTS(b, -1)), FERRULE_INT64);
    fr_edge *twice = FR_EMIT(b, "Add", batch, batch), *column = FR_INTS(b, -1, 1, 1, 1), *zero = FR_INTS(b, 0);
    fr_edge *has_starts = FR_EMIT(b, "Equal", FR_EMIT(b, "Shape", flat), twice);
    fr_edge *ends = fr_emit_reshape(b, fr_emit_slice(b, flat, 0, zero, batch), column);
    fr_edge *tail = fr_emit_slice(b, flat, 0, FR_EMIT(b, "Neg", batch), FR_INTS(b, FR_TO_END));
    fr_edge *starts = FR_EMIT(b, "Where", has_starts, fr_emit_reshape(b, tail, column), zero);
    fr_edge *places = fr_emit_range(b, keys);
    return FR_EMIT(b, "And", FR_EMIT(b, "Less", places, ends), FR_EMIT(b, "GreaterOrEqual", places, starts));
}

// A mask with one axis holds bounds, and one that is [batch, keys] or [batch, queries, keys] holds flags. Both
// readings are emitted, in ways that fit every rank, and the rank picks one.
static fr_edge *allowed_by_mask(fr_builder *b, fr_edge *mask, fr_edge *batch, fr_edge *keys) {
    fr_edge *holds_bounds = fr_emit_has_rank(b, mask, 1), *one = FR_INTS(b, 1);
    fr_edge *width = FR_EMIT(b, "Where", holds_bounds, one, fr_emit_size(b, mask, -1));
    fr_edge *flags = FR_RESHAPE(b, mask, fr_emit_size(b, mask, 0), one, fr_emit_span(b, mask, 1, -1), width);
    flags =
        FR_EMIT(b, "Greater", fr_emit_slice(b, flags, 0, FR_INTS(b, 0), batch), fr_emit_scalar(b, FERRULE_INT32, 0));
    return FR_EMIT(b, "Or", FR_EMIT(b, "And", holds_bounds, allowed_by_bounds(b, mask, batch, keys)),
                   FR_EMIT(b, "And", FR_EMIT(b, "Not", holds_bounds), flags));
}

// Appends the keys and values to the past ones, if any, and attends under a mask that may be NULL.
static fr_edge *attend(fr_builder *b, const fr_node *node, fr_attention *a, fr_edge *mask, fr_edge *past_key,
                       fr_edge *past_value, ferrule_dtype dtype) {
    ferrule_dtype work = fr_working_dtype(dtype);
    if (past_key) {
        a->k = FR_CONCAT(b, 2, past_key, a->k);
        a->v = FR_CONCAT(b, 2, past_value, a->v);
    }
    fr_edge *keys = fr_emit_size(b, a->k, 2);
    a->scale = ferrule_node_float(node, "scale", 0);
    if (mask) {
        fr_edge *penalty = fr_emit_scalar(b, work, ferrule_node_float(node, "mask_filter_value", -10000));
        fr_edge *allowed = allowed_by_mask(b, mask, fr_emit_size(b, a->q, 0), keys);
        fr_edge *penalties = FR_EMIT(b, "Where", allowed, fr_emit_scalar(b, work, 0), penalty);
        a->bias = fr_emit_add_optional(b, penalties, fr_emit_cast(b, a->bias, work));
    }
    if (ferrule_node_int(node, "unidirectional", 0)) {
        fr_edge *offset = past_key ? fr_emit_size(b, past_key, 2) : FR_INTS(b, 0);
        a->allowed = fr_emit_causal_mask(b, fr_emit_size(b, a->q, 2), keys, offset);
    }
    return fr_emit_join_heads(b, fr_emit_attention(b, a, dtype));
}

// Cuts the last axis into queries up to `first`, keys up to `second`, and values.
static void split_projection(fr_builder *b, fr_edge *x, fr_edge *first, fr_edge *second, fr_edge **parts) {
    fr_edge *cuts[] = {FR_INTS(b, 0), first, second, FR_INTS(b, FR_TO_END)};
    for (int i = 0; i < 3; i++) parts[i] = fr_emit_slice(b, x, -1, cuts[i], cuts[i + 1]);
}

// What Attention and QAttention do once their input is projected. `past` is [2, batch, heads, length, size].
static fr_status attend_to_projection(fr_builder *b, fr_node *node, fr_edge *projection, fr_edge *mask, fr_edge *past,
                                      fr_edge *bias, ferrule_dtype dtype) {
    int64_t heads;
    size_t count = 0;
    const int64_t *widths = ferrule_node_ints(node, "qkv_hidden_sizes", &count);
    FR_TRY(fr_heads_attribute(node, "num_heads", true, &heads));
    FR_TRY(refuse_flag(node, "do_rotary"));
    FR_TRY(refuse_flag(node, "past_present_share_buffer"));
    FR_CHECK_MODEL(count == 0 || (count == 3 && widths[0] > 0 && widths[0] == widths[1]),
                   "'qkv_hidden_sizes' needs 3 values, the first two equal");
    fr_edge *width = count ? FR_INTS(b, widths[0]) : FR_EMIT(b, "Div", fr_emit_size(b, projection, -1), FR_INTS(b, 3));
    fr_edge *parts[3];
    split_projection(b, projection, width, FR_EMIT(b, "Add", width, width), parts);
    for (int i = 0; i < 3; i++) parts[i] = fr_emit_split_heads(b, parts[i], heads);
    fr_attention a = {parts[0], parts[1], parts[2], .bias = bias};
    fr_edge *past_key = past ? fr_emit_pick(b, past, 0, 0) : NULL,
            *past_value = past ? fr_emit_pick(b, past, 0, 1) : NULL;
    fr_emit_result(b, node, 0, attend(b, node, &a, mask, past_key, past_value, dtype));
    fr_edge *front = FR_INTS(b, 0);
    fr_emit_result(b, node, 1,
                   FR_CONCAT(b, 0, FR_EMIT(b, "Unsqueeze", a.k, front), FR_EMIT(b, "Unsqueeze", a.v, front)));
    return NULL;
}

static fr_status attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_expect_dtype(node, 3, FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_alike(node, ~(1u << 3 | 1u << 6), FR_FLOATS);
}

static fr_status attention_expand(fr_builder *b, fr_node *node) {
    enum { INPUT, WEIGHTS, BIAS, MASK, PAST, SCORE_BIAS };
    fr_edge *product = FR_EMIT(b, "MatMul", node->inputs[INPUT], node->inputs[WEIGHTS]);
    return attend_to_projection(b, node, fr_emit_add_optional(b, product, fr_node_input(node, BIAS)),
                                fr_node_input(node, MASK), fr_node_input(node, PAST), fr_node_input(node, SCORE_BIAS),
                                fr_input_dtype(node, INPUT));
}

enum { Q_INPUT, Q_WEIGHTS, Q_BIAS, Q_INPUT_SCALE, Q_WEIGHT_SCALE, Q_MASK, Q_INPUT_ZERO, Q_WEIGHT_ZERO, Q_PAST };

static fr_status quantised_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    for (int i = 0; i < 2; i++) fr_set_output_dtype(node, i, FERRULE_FLOAT32);
    FR_TRY(fr_expect_dtype(node, Q_MASK, FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_among(node, 1 << Q_BIAS | 1 << Q_INPUT_SCALE | 1 << Q_WEIGHT_SCALE | 1 << Q_PAST,
                           FERRULE_BIT(FERRULE_FLOAT32));
}

static fr_status quantised_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    fr_edge *product = fr_emit_integer_product(b, in[Q_INPUT], fr_node_input(node, Q_INPUT_ZERO), in[Q_WEIGHTS],
                                               fr_node_input(node, Q_WEIGHT_ZERO),
                                               FR_EMIT(b, "Mul", in[Q_INPUT_SCALE], in[Q_WEIGHT_SCALE]));
    return attend_to_projection(b, node, FR_EMIT(b, "Add", product, in[Q_BIAS]), fr_node_input(node, Q_MASK),
                                fr_node_input(node, Q_PAST), NULL, FERRULE_FLOAT32);
}

enum { M_QUERY, M_KEY, M_VALUE, M_BIAS, M_MASK, M_SCORE_BIAS, M_PAST_KEY, M_PAST_VALUE, M_PAST_LENGTH, M_BEAMS };

static fr_status multi_head_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(refuse_input(node, M_PAST_LENGTH, "past_sequence_length"));
    FR_TRY(refuse_input(node, M_BEAMS, "cache_indirection"));
    FR_CHECK_MODEL(!fr_node_input(node, M_PAST_KEY) == !fr_node_input(node, M_PAST_VALUE),
                   "it needs both past inputs, or neither");
    FR_CHECK_MODEL(fr_node_input(node, M_KEY) || !fr_node_input(node, M_VALUE), "it has a value but no key");
    FR_TRY(fr_expect_dtype(node, M_MASK, FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_alike(node, ~(1u << M_MASK), FR_FLOATS);
}

// One part of [batch, length, heads, parts, size], as [batch, length, heads * size].
static fr_edge *unpack(fr_builder *b, fr_edge *packed, int part) {
    fr_edge *x = fr_emit_pick(b, packed, 3, part);
    return FR_RESHAPE(b, x, fr_emit_dims(b, x, 0, 2), fr_emit_span(b, x, 2, 4));
}

// Keys and values that come already split into heads have had their bias.
static fr_edge *add_projection_bias(fr_builder *b, fr_edge *x, fr_edge *bias, ferrule_dtype dtype) {
    fr_edge *due = FR_EMIT(b, "Where", fr_emit_has_rank(b, x, 3), bias, fr_emit_scalar(b, dtype, 0));
    return FR_EMIT(b, "Add", x, fr_emit_slice(b, due, 0, FR_INTS(b, 0), fr_emit_size(b, x, -1)));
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
        split_projection(b, node->inputs[M_BIAS], width, FR_EMIT(b, "Add", width, width), biases);
    }
    for (int i = 0; i < 3; i++)
        parts[i] =
            fr_emit_split_heads(b, biases[i] ? add_projection_bias(b, parts[i], biases[i], dtype) : parts[i], heads);
    fr_attention a = {parts[0], parts[1], parts[2], .bias = fr_node_input(node, M_SCORE_BIAS)};
    fr_emit_result(b, node, 0,
                   attend(b, node, &a, fr_node_input(node, M_MASK), fr_node_input(node, M_PAST_KEY),
                          fr_node_input(node, M_PAST_VALUE), dtype));
    fr_emit_result(b, node, 1, a.k);
    fr_emit_result(b, node, 2, a.v);
    fr_emit_result(b, node, 3, fr_emit_cast(b, a.masked, dtype));
    return NULL;
}

enum {
    G_QUERY,
    G_KEY,
    G_VALUE,
    G_PAST_KEY,
    G_PAST_VALUE,
    G_LAST_KEYS, // for each row, the place of its last key
    G_TOTAL,     // the most keys that a row has
    G_COS,
    G_SIN,
    G_POSITIONS,
    G_SCORE_BIAS,
    G_SINKS,
    G_FIRST_UNSUPPORTED,
};

static fr_status grouped_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    static const char *const unsupported[] = {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"};
    fr_type_outputs_as_input(node);
    for (int i = 0; i < (int)FR_COUNT_OF(unsupported); i++)
        FR_TRY(refuse_input(node, G_FIRST_UNSUPPORTED + i, unsupported[i]));
    FR_TRY(refuse_flag(node, "sliding_window_cache"));
    FR_TRY(refuse_flag(node, "qk_output"));
    FR_CHECK_MODEL(fr_node_input(node, G_LAST_KEYS) && fr_node_input(node, G_TOTAL),
                   "it needs 'seqlens_k' and 'total_sequence_length'");
    FR_CHECK_MODEL(!node->inputs[G_KEY] == !node->inputs[G_VALUE] &&
                       !node->inputs[G_PAST_KEY] == !node->inputs[G_PAST_VALUE],
                   "keys and values must come in pairs");
    FR_CHECK_MODEL(!ferrule_node_int(node, "do_rotary", 0) ||
                       (fr_node_input(node, G_COS) && fr_node_input(node, G_SIN)),
                   "'do_rotary' needs 'cos_cache' and 'sin_cache'");
    uint32_t integers = 1 << G_LAST_KEYS | 1 << G_TOTAL | 1 << G_POSITIONS;
    FR_TRY(fr_inputs_among(node, integers, FR_INDICES));
    return fr_inputs_alike(node, ~integers, FR_FLOATS);
}

// Where each row's new keys go. The cache may be longer than what it holds, and rows may hold different amounts.
typedef struct cache_layout {
    fr_edge *length, *capacity; // sizes: of the new part, and of the cache after this step
    fr_edge *is_prompt;         // the new part is all there is, and rows may be padded at its end
    fr_edge *last, *start;      // [batch, 1]: the places of the last key and of the first new one
    fr_edge *positions;         // [batch, length]: the places of the new keys
} cache_layout;

static cache_layout cache_layout_of(fr_builder *b, const fr_node *node) {
    fr_edge *const *in = node->inputs;
    fr_edge *one = FR_INTS(b, 1), *total = fr_emit_reshape(b, fr_emit_cast(b, in[G_TOTAL], FERRULE_INT64), one);
    cache_layout c = {fr_emit_size(b, in[G_QUERY], 1)};
    c.capacity = in[G_PAST_KEY] ? FR_EMIT(b, "Max", total, fr_emit_size(b, in[G_PAST_KEY], 2)) : total;
    c.is_prompt = FR_EMIT(b, "Equal", c.length, total);
    c.last = FR_RESHAPE(b, fr_emit_cast(b, in[G_LAST_KEYS], FERRULE_INT64), fr_emit_size(b, in[G_QUERY], 0), one);
    c.start =
        FR_EMIT(b, "Where", c.is_prompt, FR_INTS(b, 0), FR_EMIT(b, "Sub", c.last, FR_EMIT(b, "Sub", c.length, one)));
    c.positions = FR_EMIT(b, "Add", c.start, fr_emit_range(b, c.length));
    return c;
}

// The past up to each row's start, then the new part, then zeros: gathered from rows of [past, new, zero].
static fr_edge *update_cache(fr_builder *b, const cache_layout *c, fr_edge *past, fr_edge *added, ferrule_dtype dtype) {
    fr_edge *one = FR_INTS(b, 1), *outer = fr_emit_dims(b, added, 0, 2), *size = fr_emit_size(b, added, 3);
    fr_edge *blank = FR_EMIT(b, "Expand", fr_emit_scalar(b, dtype, 0), FR_CONCAT(b, 0, outer, one, size));
    fr_edge *all = past ? FR_CONCAT(b, 2, past, added, blank) : FR_CONCAT(b, 2, added, blank);
    fr_edge *places = fr_emit_range(b, c->capacity), *into_new = FR_EMIT(b, "Sub", places, c->start);
    fr_edge *new_rows =
        FR_EMIT(b, "Add", FR_EMIT(b, "Min", into_new, c->length), past ? fr_emit_size(b, past, 2) : FR_INTS(b, 0));
    fr_edge *rows = FR_EMIT(b, "Where", FR_EMIT(b, "Less", places, c->start), places, new_rows);
    fr_edge *head_starts = FR_EMIT(b, "Mul", fr_emit_range(b, fr_emit_span(b, added, 0, 2)), fr_emit_size(b, all, 2));
    fr_edge *indices = FR_EMIT(b, "Add", FR_RESHAPE(b, head_starts, outer, one), FR_EMIT(b, "Unsqueeze", rows, one));
    return FR_EMIT(b, "Gather", FR_RESHAPE(b, all, fr_emit_span(b, all, 0, 3), size), indices);
}

static fr_edge *allowed_by_cache(fr_builder *b, const fr_node *node, const cache_layout *c) {
    fr_edge *places = fr_emit_range(b, c->capacity), *last = FR_EMIT(b, "Unsqueeze", c->last, FR_INTS(b, 1, 3));
    if (!ferrule_node_int(node, "causal", 1)) return FR_EMIT(b, "LessOrEqual", places, last);
    last = FR_EMIT(b, "Min", last, FR_EMIT(b, "Unsqueeze", c->positions, FR_INTS(b, 1, 3)));
    fr_edge *allowed = FR_EMIT(b, "LessOrEqual", places, last);
    int64_t window = ferrule_node_int(node, "local_window_size", -1);
    if (window <= 0) return allowed;
    return FR_EMIT(b, "And", allowed, FR_EMIT(b, "Greater", places, FR_EMIT(b, "Sub", last, FR_INTS(b, window))));
}

// In a prompt, every row counts on from the very first position.
static fr_edge *given_positions(fr_builder *b, const cache_layout *c, fr_edge *given) {
    fr_edge *first = FR_EMIT(b, "Slice", given, FR_INTS(b, 0, 0), FR_INTS(b, 1, 1));
    return FR_EMIT(b, "Where", c->is_prompt, FR_EMIT(b, "Add", first, c->positions),
                   fr_emit_slice(b, given, 1, FR_INTS(b, 0), c->length));
}

static void rotate_queries_and_keys(fr_builder *b, const fr_node *node, const cache_layout *c, fr_edge **parts,
                                    const int64_t *heads) {
    fr_edge *positions = fr_node_input(node, G_POSITIONS);
    fr_edge *at = positions ? given_positions(b, c, fr_emit_cast(b, positions, FERRULE_INT64)) : c->positions;
    fr_rotation rotation = {FR_EMIT(b, "Gather", node->inputs[G_COS], at),
                            FR_EMIT(b, "Gather", node->inputs[G_SIN], at),
                            ferrule_node_int(node, "rotary_interleaved", 0), .partial = true};
    for (int i = 0; i < 2; i++) parts[i] = fr_emit_rotation(b, parts[i], FR_INTS(b, heads[i]), &rotation);
}

static fr_status grouped_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    int64_t heads[3];
    for (int i = 0; i < 3; i++) FR_TRY(fr_heads_attribute(node, i ? "kv_num_heads" : "num_heads", true, &heads[i]));
    FR_CHECK_MODEL(heads[0] % heads[1] == 0, "'num_heads' is not a multiple of 'kv_num_heads'");
    ferrule_dtype dtype = fr_input_dtype(node, G_QUERY);
    fr_edge *parts[] = {in[G_QUERY], in[G_KEY], in[G_VALUE]};
    if (!in[G_KEY]) {
        fr_edge *size = FR_EMIT(b, "Div", fr_emit_size(b, in[G_QUERY], -1), FR_INTS(b, heads[0] + 2 * heads[1]));
        split_projection(b, in[G_QUERY], FR_EMIT(b, "Mul", size, FR_INTS(b, heads[0])),
                         FR_EMIT(b, "Mul", size, FR_INTS(b, heads[0] + heads[1])), parts);
    }
    cache_layout c = cache_layout_of(b, node);
    if (ferrule_node_int(node, "do_rotary", 0)) rotate_queries_and_keys(b, node, &c, parts, heads);
    for (int i = 0; i < 3; i++) parts[i] = fr_emit_split_heads(b, parts[i], heads[i]);
    fr_attention a = {parts[0],
                      update_cache(b, &c, in[G_PAST_KEY], parts[1], dtype),
                      update_cache(b, &c, in[G_PAST_VALUE], parts[2], dtype),
                      .grouped = heads[0] != heads[1],
                      .scale = ferrule_node_float(node, "scale", 0),
                      .softcap = ferrule_node_float(node, "softcap", 0),
                      .allowed = allowed_by_cache(b, node, &c),
                      .sinks = fr_node_input(node, G_SINKS)};
    if (!a.sinks && ferrule_node_int(node, "smooth_softmax", 0) == 1) a.sinks = fr_emit_scalar(b, dtype, 0);
    if (fr_node_input(node, G_SCORE_BIAS)) a.bias = fr_emit_pad_to(b, in[G_SCORE_BIAS], c.capacity, NULL);
    fr_emit_result(b, node, 0, fr_emit_join_heads(b, fr_emit_attention(b, &a, dtype)));
    fr_emit_result(b, node, 1, a.k);
    fr_emit_result(b, node, 2, a.v);
    fr_emit_result(b, node, 3, fr_emit_cast(b, a.masked, dtype));
    return NULL;
}

const fr_op fr_microsoft_attention_ops[] = {
    {"Attention", FR_MICROSOFT, .since = 1, .min_inputs = 2, .max_inputs = 7, .max_outputs = 2,
     .types = attention_types, .expand = attention_expand},
    {"QAttention", FR_MICROSOFT, .since = 1, .min_inputs = 5, .max_inputs = 9, .max_outputs = 2,
     .types = quantised_types, .expand = quantised_expand},
    {"MultiHeadAttention", FR_MICROSOFT, .since = 1, .min_inputs = 1, .max_inputs = 10, .max_outputs = 4,
     .types = multi_head_types, .expand = multi_head_expand},
    {"GroupQueryAttention", FR_MICROSOFT, .since = 1, .min_inputs = 1, .max_inputs = 17, .max_outputs = 4,
     .types = grouped_types, .expand = grouped_expand},
    {0},
};
