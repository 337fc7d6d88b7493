// ONNX's Attention.
#include "ops/nn/attention.h"

#include <math.h>

#include "ops/nn/checks.h"
#include "ops/nn/inner_attention_rules.h"
#include "ops/row_rules.h"

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };
enum { SCORES = FR_ATTENTION_OUTPUTS }; // the other outputs are the inner operator's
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

// The queries' positions follow the past keys, or are the last ones that a KV cache which the caller keeps holds. With
// neither, they start at the first key.
static fr_status parameters_of(const fr_node *node, fr_attention_parameters *p) {
    bool has_counts = fr_node_input(node, KEY_COUNTS), has_mask = fr_node_input(node, MASK);
    int64_t left = window_of(node, "left_window_size");
    int64_t right = ferrule_node_int(node, "is_causal", 0) ? 0 : window_of(node, "right_window_size");
    *p = (fr_attention_parameters){
        .has_scale = ferrule_node_find_attribute(node, "scale", FERRULE_ATTRIBUTE_FLOAT),
        .scale = ferrule_node_float(node, "scale", 0),
        .softcap = ferrule_node_float(node, "softcap", 0),
        .alignment = has_counts ? FR_ALIGN_END : FR_ALIGN_NEW_KEYS,
        .causal = right != UNBOUNDED,
        .lookahead = fr_max(right, 0),
        .window = left + 1,
        .masked_rows = has_mask || has_counts || left != UNBOUNDED ? FR_MASKED_ROWS_ZERO : FR_MASKED_ROWS_PLAIN,
        .may_skip = has_counts,
        .ragged_masks = has_mask && node->opset >= 24,
    };
    fr_attention_fill_all(p, -INFINITY, has_counts);
    FR_TRY(fr_heads_attribute(node, "q_num_heads", false, &p->heads));
    return fr_heads_attribute(node, "kv_num_heads", false, &p->key_heads);
}

static fr_status attention_expand(fr_builder *b, fr_node *node) {
    fr_attention_parameters p;
    FR_TRY(parameters_of(node, &p));
    ferrule_dtype dtype = fr_input_dtype(node, QUERY);
    fr_edge *mask = fr_node_input(node, MASK);
    if (mask && !fr_dtype_in(mask->type.dtype, FR_FLOATS | FR_BOOLS))
        mask = fr_emit_cast(b, mask, fr_working_dtype(dtype));
    fr_edge *in[FR_ATTENTION_INPUTS] = {node->inputs[QUERY],
                                        node->inputs[KEY],
                                        node->inputs[VALUE],
                                        fr_node_input(node, PAST_KEY),
                                        fr_node_input(node, PAST_VALUE),
                                        [FR_ATTENTION_MASK] = mask,
                                        [FR_ATTENTION_LENGTHS] = fr_node_input(node, KEY_COUNTS)};
    fr_spelled_attention a = {ferrule_node_int(node, "softmax_precision", 0) == FERRULE_FLOAT64};
    if (a.double_softmax || fr_output_is_used(node, SCORES)) {
        fr_spell_out_attention(b, &p, in, &a);
        fr_edge *stages[] = {a.scaled, a.capped, a.masked, a.weights};
        fr_edge *scores = stages[ferrule_node_int(node, "qk_matmul_output_mode", 0)];
        fr_emit_result(b, node, SCORES, fr_emit_cast(b, scores, dtype));
    } else {
        fr_emit_attention(b, &p, in, fr_presents_are_used(node), a.outputs);
    }
    fr_emit_attention_results(b, node, a.outputs);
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
