// com.microsoft's GroupQueryAttention.
#include <string.h>

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"
#include "ops/nn/rotary.h"

enum {
    QUERY,
    KEY,
    VALUE,
    PAST_KEY,
    PAST_VALUE,
    LAST_KEYS, // for each row, the place of its last key
    TOTAL,     // the most keys that a row has
    COS,
    SIN,
    POSITIONS,
    SCORE_BIAS,
    SINKS,
    FIRST_UNSUPPORTED,
};

static fr_status check_form(const fr_node *node) {
    static const char *const inputs[] = {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"};
    static const char *const refused[] = {"sliding_window_cache", "qk_output", "kv_cache_bit_width"};
    static const char *const quantisations[] = {"k_quant_type", "v_quant_type"};
    for (int i = 0; i < (int)FR_COUNT_OF(inputs); i++) FR_TRY(fr_refuse_input(node, FIRST_UNSUPPORTED + i, inputs[i]));
    for (size_t i = 0; i < FR_COUNT_OF(refused); i++) FR_TRY(fr_refuse_flag(node, refused[i]));
    for (size_t i = 0; i < FR_COUNT_OF(quantisations); i++)
        FR_CHECK_SUPPORT(strcmp(ferrule_node_string(node, quantisations[i], "NONE"), "NONE") == 0,
                         "'%s' is not supported", quantisations[i]);
    // Exporters write -1 as well as 0 for no smoothing.
    int64_t smooth = ferrule_node_int(node, "smooth_softmax", 0),
            window = ferrule_node_int(node, "local_window_size", -1);
    FR_CHECK_SUPPORT(smooth >= -1 && smooth <= 1, "'smooth_softmax' is %" PRId64 ", not 0 or 1", smooth);
    FR_CHECK_SUPPORT(window == -1 || (window > 0 && window <= INT32_MAX && ferrule_node_int(node, "causal", 1)),
                     "'local_window_size' must be -1, or positive and causal");
    FR_CHECK_SUPPORT(ferrule_node_float(node, "softcap", 0) >= 0, "a negative 'softcap' is not supported");
    FR_CHECK_SUPPORT(!fr_output_is_used(node, 3), "the output 'output_qk' is not supported");
    FR_CHECK_SUPPORT(!fr_node_input(node, PAST_KEY) || fr_input_dtype(node, PAST_KEY) == fr_input_dtype(node, QUERY),
                     "a 'past_key' of another type than 'query' is not supported");
    return NULL;
}

static fr_status grouped_attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    for (int i = 0; i < 2 && fr_node_input(node, PAST_KEY + i); i++)
        fr_set_output_dtype(node, 1 + i, fr_input_dtype(node, PAST_KEY + i));
    FR_TRY(check_form(node));
    FR_CHECK_MODEL(fr_node_input(node, LAST_KEYS) && fr_node_input(node, TOTAL),
                   "it needs 'seqlens_k' and 'total_sequence_length'");
    FR_CHECK_MODEL(!node->inputs[KEY] == !node->inputs[VALUE] && !node->inputs[PAST_KEY] == !node->inputs[PAST_VALUE],
                   "keys and values must come in pairs");
    FR_CHECK_MODEL(!ferrule_node_int(node, "do_rotary", 0) || (fr_node_input(node, COS) && fr_node_input(node, SIN)),
                   "'do_rotary' needs 'cos_cache' and 'sin_cache'");
    uint32_t integers = FR_INPUT(LAST_KEYS) | FR_INPUT(TOTAL) | FR_INPUT(POSITIONS);
    FR_TRY(fr_inputs_among(node, integers, FR_INDICES));
    return fr_inputs_alike(node, ~integers, FR_FLOATS);
}

// The positions of each row's queries and new keys in the KV cache. The cache may be longer than what it holds, and
// rows may hold different amounts. There is a new key for each query, or none at all if another layer has filled the
// cache.
typedef struct cache_layout {
    fr_edge *length, *added, *capacity; // sizes: of the queries, the new keys, and the cache after this step
    fr_edge *is_prompt;                 // the queries are all there are, and rows may be padded at their end
    fr_edge *last, *kept;               // [batch, 1]: the place of the last key, and how many past keys stay
    fr_edge *positions;                 // [batch, length]: the places of the queries
} cache_layout;

static fr_edge *count_new_keys(fr_builder *b, const fr_node *node, fr_edge *queries) {
    if (!node->inputs[KEY]) return queries;
    fr_edge *keys = fr_emit_size(b, node->inputs[KEY], 1), *agree = FR_EMIT(b, OP_Equal, keys, queries);
    if (node->inputs[PAST_KEY]) agree = FR_EMIT(b, OP_Or, agree, FR_EMIT(b, OP_Equal, keys, FR_INTS(b, 0)));
    return fr_emit_requirement(b, keys, agree, "a new key for each query, or none and a past");
}

static cache_layout cache_layout_of(fr_builder *b, const fr_node *node) {
    fr_edge *const *in = node->inputs;
    fr_edge *zero = FR_INTS(b, 0), *one = FR_INTS(b, 1);
    fr_edge *total = fr_emit_reshape(b, fr_emit_cast(b, in[TOTAL], FERRULE_INT64), one);
    fr_edge *room = in[PAST_KEY] ? fr_emit_size(b, in[PAST_KEY], 2) : zero;
    cache_layout c = {fr_emit_size(b, in[QUERY], 1)};
    c.added = count_new_keys(b, node, c.length);
    c.capacity = FR_EMIT(b, OP_Max, total, room);
    c.is_prompt = FR_EMIT(b, OP_Equal, c.length, total);
    fr_edge *last = FR_RESHAPE(b, fr_emit_cast(b, in[LAST_KEYS], FERRULE_INT64), fr_emit_size(b, in[QUERY], 0), one);
    fr_edge *least = FR_EMIT(b, OP_Where, c.is_prompt, zero, FR_EMIT(b, OP_Sub, c.length, one));
    fr_edge *end = FR_EMIT(b, OP_Min, c.capacity, FR_EMIT(b, OP_Add, room, c.added));
    fr_edge *is_inside = FR_EMIT(b, OP_And, FR_EMIT(b, OP_GreaterOrEqual, last, least), FR_EMIT(b, OP_Less, last, end));
    c.last = fr_emit_checked(b, last, is_inside, "seqlens_k within the past and new keys");
    fr_edge *start = FR_EMIT(b, OP_Where, c.is_prompt, zero, FR_EMIT(b, OP_Sub, c.last, least));
    c.kept = FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Equal, c.added, zero), FR_EMIT(b, OP_Add, c.last, one), start);
    c.positions = FR_EMIT(b, OP_Add, start, fr_emit_range(b, c.length));
    return c;
}

// Builds the present cache. Each row has its past keys, then its new ones, then zeros, all gathered from the
// concatenation [past, new, zero].
static fr_edge *update_cache(fr_builder *b, const cache_layout *c, fr_edge *past, fr_edge *added, ferrule_dtype dtype) {
    fr_edge *one = FR_INTS(b, 1), *outer = fr_emit_dims(b, added, 0, 2), *size = fr_emit_size(b, added, 3);
    fr_edge *blank = FR_EMIT(b, OP_Expand, fr_emit_scalar(b, dtype, 0), FR_CONCAT(b, 0, outer, one, size));
    fr_edge *all = past ? FR_CONCAT(b, 2, past, added, blank) : FR_CONCAT(b, 2, added, blank);
    fr_edge *places = fr_emit_range(b, c->capacity), *into_new = FR_EMIT(b, OP_Sub, places, c->kept);
    fr_edge *new_rows =
        FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Min, into_new, c->added), past ? fr_emit_size(b, past, 2) : FR_INTS(b, 0));
    fr_edge *rows = FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Less, places, c->kept), places, new_rows);
    fr_edge *head_starts = FR_EMIT(b, OP_Mul, fr_emit_range(b, fr_emit_span(b, added, 0, 2)), fr_emit_size(b, all, 2));
    fr_edge *indices = FR_EMIT(b, OP_Add, FR_RESHAPE(b, head_starts, outer, one), FR_EMIT(b, OP_Unsqueeze, rows, one));
    return FR_EMIT(b, OP_Gather, FR_RESHAPE(b, all, fr_emit_span(b, all, 0, 3), size), indices);
}

static fr_edge *allowed_by_cache(fr_builder *b, const fr_node *node, const cache_layout *c) {
    fr_edge *places = fr_emit_range(b, c->capacity), *last = FR_EMIT(b, OP_Unsqueeze, c->last, FR_INTS(b, 1, 3));
    if (!ferrule_node_int(node, "causal", 1)) return FR_EMIT(b, OP_LessOrEqual, places, last);
    last = FR_EMIT(b, OP_Min, last, FR_EMIT(b, OP_Unsqueeze, c->positions, FR_INTS(b, 1, 3)));
    fr_edge *allowed = FR_EMIT(b, OP_LessOrEqual, places, last);
    int64_t window = ferrule_node_int(node, "local_window_size", -1);
    if (window <= 0) return allowed;
    return FR_EMIT(b, OP_And, allowed, FR_EMIT(b, OP_Greater, places, FR_EMIT(b, OP_Sub, last, FR_INTS(b, window))));
}

// In a prompt, only the first position id is read, and every row counts up from it.
static fr_edge *given_positions(fr_builder *b, const cache_layout *c, fr_edge *given) {
    fr_edge *first = FR_EMIT(b, OP_Slice, given, FR_INTS(b, 0, 0), FR_INTS(b, 1, 1));
    return FR_EMIT(b, OP_Where, c->is_prompt, FR_EMIT(b, OP_Add, first, c->positions),
                   fr_emit_slice(b, given, 1, FR_INTS(b, 0), c->length));
}

static void rotate_queries_and_keys(fr_builder *b, const fr_node *node, const cache_layout *c, fr_edge **parts,
                                    const int64_t *heads) {
    fr_edge *positions = fr_node_input(node, POSITIONS);
    fr_edge *at = positions ? given_positions(b, c, fr_emit_cast(b, positions, FERRULE_INT64)) : c->positions;
    fr_edge *cosines = FR_EMIT(b, OP_Gather, node->inputs[COS], at),
            *sines = FR_EMIT(b, OP_Gather, node->inputs[SIN], at);
    fr_rotation rotation = {cosines, sines, ferrule_node_int(node, "rotary_interleaved", 0), .partial = true};
    parts[0] = fr_emit_rotation(b, parts[0], FR_INTS(b, heads[0]), &rotation);
    rotation.cos = fr_emit_slice(b, cosines, 1, FR_INTS(b, 0), c->added);
    rotation.sin = fr_emit_slice(b, sines, 1, FR_INTS(b, 0), c->added);
    parts[1] = fr_emit_rotation(b, parts[1], FR_INTS(b, heads[1]), &rotation);
}

static fr_status grouped_attention_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    int64_t heads[3];
    for (int i = 0; i < 3; i++) FR_TRY(fr_heads_attribute(node, i ? "kv_num_heads" : "num_heads", true, &heads[i]));
    FR_CHECK_MODEL(heads[0] % heads[1] == 0, "'num_heads' is not a multiple of 'kv_num_heads'");
    ferrule_dtype dtype = fr_input_dtype(node, QUERY);
    fr_edge *parts[] = {in[QUERY], in[KEY], in[VALUE]};
    if (!in[KEY]) {
        fr_edge *size = FR_EMIT(b, OP_Div, fr_emit_size(b, in[QUERY], -1), FR_INTS(b, heads[0] + 2 * heads[1]));
        fr_emit_split_projection(b, in[QUERY], FR_EMIT(b, OP_Mul, size, FR_INTS(b, heads[0])),
                                 FR_EMIT(b, OP_Mul, size, FR_INTS(b, heads[0] + heads[1])), parts);
    }
    cache_layout c = cache_layout_of(b, node);
    if (ferrule_node_int(node, "do_rotary", 0)) rotate_queries_and_keys(b, node, &c, parts, heads);
    for (int i = 0; i < 3; i++) parts[i] = fr_emit_split_heads(b, parts[i], heads[i]);
    fr_attention a = {parts[0],
                      update_cache(b, &c, in[PAST_KEY], parts[1], dtype),
                      update_cache(b, &c, in[PAST_VALUE], parts[2], dtype),
                      .grouped = heads[0] != heads[1],
                      .softcap = ferrule_node_float(node, "softcap", 0),
                      .allowed = allowed_by_cache(b, node, &c),
                      .hides_keys = true,
                      .sinks = fr_node_input(node, SINKS)};
    fr_attention_take_scale(&a, node);
    if (!a.sinks && ferrule_node_int(node, "smooth_softmax", 0) == 1) a.sinks = fr_emit_scalar(b, dtype, 0);
    if (fr_node_input(node, SCORE_BIAS)) a.bias = fr_emit_pad_to(b, in[SCORE_BIAS], c.capacity, NULL);
    fr_emit_result(b, node, 0, fr_emit_join_heads(b, fr_emit_attention(b, &a, dtype)));
    fr_emit_result(b, node, 1, a.k);
    fr_emit_result(b, node, 2, a.v);
    return NULL;
}

FR_OPERATOR(MS_GroupQueryAttention, 1, FR_INPUTS(1, 17), .max_outputs = 4, .types = grouped_attention_types,
            .expand = grouped_attention_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"causal", ATTR_SWITCH}, {"do_rotary", ATTR_SWITCH}, {"k_norm_epsilon", ATTR_FLOAT},
                          {"k_quant_type", ATTR_STRING}, {"kv_cache_bit_width", ATTR_INT}, {"kv_num_heads", ATTR_INT},
                          {"local_window_size", ATTR_INT}, {"num_heads", ATTR_INT}, {"q_norm_epsilon", ATTR_FLOAT},
                          {"qk_norm_epsilon", ATTR_FLOAT}, {"qk_output", ATTR_INT}, {"rotary_interleaved", ATTR_SWITCH},
                          {"scale", ATTR_FLOAT}, {"sliding_window_cache", ATTR_INT}, {"smooth_softmax", ATTR_INT},
                          {"softcap", ATTR_FLOAT}, {"v_quant_type", ATTR_STRING}));
