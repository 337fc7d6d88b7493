// ONNX's Attention.
#include "ops/nn/attention.h"

#include <math.h>

#include "ops/nn/checks.h"
#include "ops/row_rules.h"

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };
enum { UNBOUNDED = -1 };

// Reads a size of the sliding window: how many keys before, or after, its own position a query may see.
static int64_t window_of(const fr_node *node, const char *name) {
    return fr_min(ferrule_node_int(node, name, UNBOUNDED), FR_MAX_ELEMENTS);
}

static fr_status check_attributes(const fr_node *node) {
    ferrule_dtype precision;
    int64_t stage = ferrule_node_int(node, "qk_matmul_output_mode", 0);
    FR_CHECK_SUPPORT(stage >= 0 && stage <= 3, "'qk_matmul_output_mode' is %" PRId64 ", not from 0 to 3", stage);
    FR_CHECK_SUPPORT(ferrule_node_float(node, "softcap", 0) >= 0, "a negative 'softcap' is not supported");
    FR_CHECK_SUPPORT(window_of(node, "left_window_size") >= UNBOUNDED, "'left_window_size' is below -1");
    FR_CHECK_SUPPORT(window_of(node, "right_window_size") >= UNBOUNDED, "'right_window_size' is below -1");
    return fr_float_dtype_attribute(node, "softmax_precision", FERRULE_FLOAT32, &precision);
}

static fr_status attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    fr_set_output_dtype(node, 2, fr_input_dtype(node, VALUE));
    FR_TRY(fr_inputs_alike(node, FR_INPUT(QUERY) | FR_INPUT(KEY) | FR_INPUT(PAST_KEY), FR_FLOATS));
    FR_TRY(fr_inputs_alike(node, FR_INPUT(VALUE) | FR_INPUT(PAST_VALUE), FR_FLOATS));
    FR_TRY(fr_expect_dtype(node, MASK, FR_NUMBERS | FR_BOOLS));
    FR_CHECK_MODEL(!fr_node_input(node, PAST_KEY) == !fr_node_input(node, PAST_VALUE),
                   "it needs both past inputs, or neither");
    FR_TRY(fr_expect_dtype(node, KEY_COUNTS, FERRULE_BIT(FERRULE_INT64)));
    FR_CHECK_SUPPORT(!fr_node_input(node, KEY_COUNTS) || !fr_node_input(node, PAST_KEY),
                     "'nonpad_kv_seqlen' has no agreed meaning together with 'past_key'");
    return check_attributes(node);
}

static void allow_only(fr_builder *b, fr_attention *a, fr_edge *allowed) {
    a->allowed = a->allowed ? FR_EMIT(b, OP_And, a->allowed, allowed) : allowed;
}

static void add_given_mask(fr_builder *b, const fr_node *node, fr_attention *a) {
    fr_edge *mask = node->inputs[MASK];
    bool boolean = mask->type.dtype == FERRULE_BOOL;
    ferrule_dtype dtype = boolean ? FERRULE_BOOL : fr_working_dtype(fr_input_dtype(node, QUERY));
    mask = fr_emit_cast(b, mask, dtype);
    if (node->opset >= 24) {
        mask = fr_emit_pad_to(b, mask, fr_emit_size(b, a->k, 2), fr_emit_scalar(b, dtype, boolean ? 0 : -INFINITY));
    } else {
        mask = FR_EMIT(b, OP_Expand, mask, FR_INTS(b, 1)); // a scalar needs an axis to reduce
    }
    *(boolean ? &a->allowed : &a->bias) = mask;
}

// Applies the causal mask, the sliding window, and the mask for the unused end of a KV cache that the caller keeps. The
// queries' positions follow the past keys, or are the last ones that such a cache holds. With neither, they start at
// the first key.
static void add_place_masks(fr_builder *b, const fr_node *node, fr_attention *a) {
    fr_edge *past = fr_node_input(node, PAST_KEY), *counts = fr_node_input(node, KEY_COUNTS);
    fr_edge *queries = fr_emit_size(b, a->q, 2), *keys = fr_emit_range(b, fr_emit_size(b, a->k, 2));
    fr_edge *offset = past ? fr_emit_size(b, past, 2) : FR_INTS(b, 0);
    if (counts) {
        counts = fr_emit_reshape(b, counts, FR_INTS(b, -1, 1, 1, 1));
        offset = FR_EMIT(b, OP_Sub, counts, queries);
    }
    fr_edge *places = fr_emit_query_places(b, queries, offset);
    int64_t left = window_of(node, "left_window_size");
    int64_t right = ferrule_node_int(node, "is_causal", 0) ? 0 : window_of(node, "right_window_size");
    if (right != UNBOUNDED)
        allow_only(b, a,
                   FR_EMIT(b, OP_LessOrEqual, keys, right ? FR_EMIT(b, OP_Add, places, FR_INTS(b, right)) : places));
    if (left != UNBOUNDED)
        allow_only(b, a, FR_EMIT(b, OP_GreaterOrEqual, keys, FR_EMIT(b, OP_Sub, places, FR_INTS(b, left))));
    if (counts && right != 0) allow_only(b, a, FR_EMIT(b, OP_Less, keys, counts));
    a->hides_keys = counts;
    a->zeroes_masked = fr_node_input(node, MASK) || counts || left != UNBOUNDED;
}

// Undoes fr_emit_split_heads(like), whatever its rank.
static fr_edge *join_heads_like(fr_builder *b, fr_edge *x, fr_edge *like, int64_t heads) {
    fr_edge *inner = fr_emit_inner_heads(b, like, heads);
    fr_edge *exposed =
        FR_RESHAPE(b, x, fr_emit_size(b, x, 0), fr_emit_span(b, like, 1, -2), inner, fr_emit_dims(b, x, 2, 4));
    fr_edge *moved = FR_TRANSPOSE(b, exposed, 0, 1, 3, 2, 4);
    return FR_RESHAPE(b, moved, fr_emit_dims(b, like, 0, -1), fr_emit_span(b, moved, 3, 5));
}

static fr_status attention_expand(fr_builder *b, fr_node *node) {
    int64_t heads, key_heads;
    FR_TRY(fr_heads_attribute(node, "q_num_heads", false, &heads));
    FR_TRY(fr_heads_attribute(node, "kv_num_heads", false, &key_heads));
    fr_edge *const *in = node->inputs;
    fr_attention a = {heads ? fr_emit_split_heads(b, in[QUERY], heads) : in[QUERY],
                      key_heads ? fr_emit_split_heads(b, in[KEY], key_heads) : in[KEY],
                      key_heads ? fr_emit_split_heads(b, in[VALUE], key_heads) : in[VALUE],
                      .grouped = !heads || heads != key_heads,
                      .has_scale = ferrule_node_find_attribute(node, "scale", FERRULE_ATTRIBUTE_FLOAT),
                      .scale = ferrule_node_float(node, "scale", 0),
                      .softcap = ferrule_node_float(node, "softcap", 0),
                      .double_softmax = ferrule_node_int(node, "softmax_precision", 0) == FERRULE_FLOAT64};
    if (fr_node_input(node, PAST_KEY)) {
        a.k = FR_CONCAT(b, 2, in[PAST_KEY], a.k);
        a.v = FR_CONCAT(b, 2, in[PAST_VALUE], a.v);
    }
    if (fr_node_input(node, MASK)) add_given_mask(b, node, &a);
    add_place_masks(b, node, &a);
    ferrule_dtype dtype = fr_input_dtype(node, QUERY);
    fr_edge *y = fr_emit_attention(b, &a, dtype);
    fr_emit_result(b, node, 0, heads ? join_heads_like(b, y, in[QUERY], heads) : y);
    fr_emit_result(b, node, 1, a.k);
    fr_emit_result(b, node, 2, a.v);
    fr_edge *stages[] = {a.scaled, a.capped, a.masked, a.weights};
    fr_emit_result(b, node, 3, fr_emit_cast(b, stages[ferrule_node_int(node, "qk_matmul_output_mode", 0)], dtype));
    return NULL;
}

static const char *attention_rows(fr_row_case *at) {
    static const fr_batch_roles roles = {.inputs = {[QUERY] = FR_BATCH_FIRST,
                                                    [KEY] = FR_BATCH_FIRST,
                                                    [VALUE] = FR_BATCH_FIRST,
                                                    [MASK] = FR_BATCH_FIRST_IF_4D,
                                                    [PAST_KEY] = FR_BATCH_FIRST,
                                                    [PAST_VALUE] = FR_BATCH_FIRST,
                                                    [KEY_COUNTS] = FR_BATCH_FIRST},
                                         .outputs = {FR_BATCH_FIRST, FR_BATCH_FIRST, FR_BATCH_FIRST, FR_BATCH_FIRST}};
    return fr_rows_by_roles(at, &roles);
}

FR_OPERATOR(Attention, 23, FR_INPUTS(3, 7), .max_outputs = 4, .types = attention_types, .expand = attention_expand,
            .flags = FR_OP_HEAVY, .rows = attention_rows,
            FR_ATTRIBUTES({"is_causal", ATTR_SWITCH}, {"kv_num_heads", ATTR_INT}, {"q_num_heads", ATTR_INT},
                          {"qk_matmul_output_mode", ATTR_INT}, {"scale", ATTR_FLOAT}, {"softcap", ATTR_FLOAT},
                          {"softmax_precision", ATTR_INT}, {"left_window_size", ATTR_INT, .since = 25},
                          {"right_window_size", ATTR_INT, .since = 25}),
            FR_HISTORY({24, FR_EXTENDED, .old_max_inputs = 6}));
