// com.microsoft's GroupQueryAttention.
#include <math.h>
#include <string.h>

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"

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
    KEY_SCALE,
    VALUE_SCALE,
    QUERY_NORM,
    KEY_NORM,
    QUERY_COUNTS,
};

static fr_status check_form(const fr_node *node) {
    static const char *const refused[] = {"qk_output", "kv_cache_bit_width"};
    static const char *const quantisations[] = {"k_quant_type", "v_quant_type"};
    FR_TRY(fr_refuse_input(node, KEY_SCALE, "k_scale"));
    FR_TRY(fr_refuse_input(node, VALUE_SCALE, "v_scale"));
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
    FR_CHECK_SUPPORT(!ferrule_node_int(node, "sliding_window_cache", 0) ||
                         (window > 0 && fr_node_input(node, PAST_KEY) && !fr_node_input(node, SCORE_BIAS)),
                     "'sliding_window_cache' is supported only with a window, a past and no 'attention_bias'");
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
    FR_CHECK_MODEL(!fr_node_input(node, QUERY_NORM) == !fr_node_input(node, KEY_NORM),
                   "it needs both 'q_norm_weight' and 'k_norm_weight', or neither");
    FR_CHECK_MODEL(!fr_node_input(node, QUERY_COUNTS) ||
                       (node->inputs[PAST_KEY] && ferrule_node_int(node, "causal", 1)),
                   "'query_seqlens' needs a past and a causal mask");
    uint32_t integers = FR_INPUT(LAST_KEYS) | FR_INPUT(TOTAL) | FR_INPUT(POSITIONS) | FR_INPUT(QUERY_COUNTS);
    FR_TRY(fr_inputs_among(node, integers, FR_INDICES));
    return fr_inputs_alike(node, ~integers, FR_FLOATS);
}

static fr_status read_epsilons(const fr_node *node, fr_attention_parameters *p) {
    float shared = ferrule_node_float(node, "qk_norm_epsilon", 1e-6f);
    p->q_epsilon = ferrule_node_float(node, "q_norm_epsilon", shared);
    p->k_epsilon = ferrule_node_float(node, "k_norm_epsilon", shared);
    FR_CHECK_MODEL(p->q_epsilon > 0 && p->k_epsilon > 0 && isfinite(p->q_epsilon) && isfinite(p->k_epsilon),
                   "the epsilons of its norms must be finite and positive");
    return NULL;
}

static fr_status parameters_of(const fr_node *node, fr_attention_parameters *p) {
    *p = (fr_attention_parameters){.packed = !node->inputs[KEY],
                                   .cache = FR_CACHE_AT_LENGTH,
                                   .evicts = ferrule_node_int(node, "sliding_window_cache", 0),
                                   .softcap = ferrule_node_float(node, "softcap", 0),
                                   .causal = ferrule_node_int(node, "causal", 1),
                                   .window = fr_max(ferrule_node_int(node, "local_window_size", -1), 0),
                                   .may_skip = true,
                                   .ragged_masks = fr_node_input(node, SCORE_BIAS),
                                   .interleaved = ferrule_node_int(node, "rotary_interleaved", 0)};
    fr_attention_take_scale(p, node);
    fr_attention_fill_all(p, -INFINITY, true);
    FR_TRY(fr_heads_attribute(node, "num_heads", true, &p->heads));
    FR_TRY(fr_heads_attribute(node, "kv_num_heads", true, &p->key_heads));
    FR_CHECK_MODEL(p->heads % p->key_heads == 0, "'num_heads' is not a multiple of 'kv_num_heads'");
    return fr_node_input(node, QUERY_NORM) ? read_epsilons(node, p) : NULL;
}

static fr_status grouped_attention_expand(fr_builder *b, fr_node *node) {
    fr_attention_parameters p;
    FR_TRY(parameters_of(node, &p));
    fr_edge *const *given = node->inputs, *outputs[FR_ATTENTION_OUTPUTS];
    fr_edge *in[FR_ATTENTION_INPUTS] = {given[QUERY],
                                        given[KEY],
                                        given[VALUE],
                                        given[PAST_KEY],
                                        given[PAST_VALUE],
                                        [FR_ATTENTION_BIAS] = fr_node_input(node, SCORE_BIAS),
                                        [FR_ATTENTION_LENGTHS] = given[LAST_KEYS],
                                        [FR_ATTENTION_TOTAL] = given[TOTAL],
                                        [FR_ATTENTION_QUERY_COUNTS] = fr_node_input(node, QUERY_COUNTS),
                                        [FR_ATTENTION_SINKS] = fr_node_input(node, SINKS),
                                        [FR_ATTENTION_Q_NORM] = fr_node_input(node, QUERY_NORM),
                                        [FR_ATTENTION_K_NORM] = fr_node_input(node, KEY_NORM)};
    if (ferrule_node_int(node, "do_rotary", 0)) {
        in[FR_ATTENTION_COS] = given[COS];
        in[FR_ATTENTION_SIN] = given[SIN];
        in[FR_ATTENTION_POSITIONS] = fr_node_input(node, POSITIONS);
    }
    if (!in[FR_ATTENTION_SINKS] && ferrule_node_int(node, "smooth_softmax", 0) == 1)
        in[FR_ATTENTION_SINKS] = fr_emit_scalar(b, fr_input_dtype(node, QUERY), 0);
    fr_emit_attention(b, &p, in, fr_presents_are_used(node), outputs);
    fr_emit_attention_results(b, node, outputs);
    return NULL;
}

FR_OPERATOR(MS_GroupQueryAttention, 1, FR_INPUTS(1, 17), .max_outputs = 4, .types = grouped_attention_types,
            .expand = grouped_attention_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"causal", ATTR_SWITCH}, {"do_rotary", ATTR_SWITCH}, {"k_norm_epsilon", ATTR_FLOAT},
                          {"k_quant_type", ATTR_STRING}, {"kv_cache_bit_width", ATTR_INT}, {"kv_num_heads", ATTR_INT},
                          {"local_window_size", ATTR_INT}, {"num_heads", ATTR_INT}, {"q_norm_epsilon", ATTR_FLOAT},
                          {"qk_norm_epsilon", ATTR_FLOAT}, {"qk_output", ATTR_INT}, {"rotary_interleaved", ATTR_SWITCH},
                          {"scale", ATTR_FLOAT}, {"sliding_window_cache", ATTR_SWITCH}, {"smooth_softmax", ATTR_INT},
                          {"softcap", ATTR_FLOAT}, {"v_quant_type", ATTR_STRING}));
