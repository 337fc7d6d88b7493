// FlexAttention: attention whose scores and weights pass through graphs of the model's own.
#include "ops/nn/attention.h"
#include "ops/nn/checks.h"

enum { QUERY, KEY, VALUE, OWN_INPUTS };

// The type of the scores and the weights.
static fr_status precision_of(const fr_node *node, ferrule_dtype *precision) {
    return fr_float_dtype_attribute(node, "softmax_precision", fr_working_dtype(fr_input_dtype(node, QUERY)),
                                    precision);
}

static fr_status check_modifier(const fr_node *node, const char *name, ferrule_dtype precision) {
    const fr_graph *body = fr_body_named(node, name);
    if (!body) return NULL;
    FR_CHECK_MODEL(body->inputs.count == 1 + (size_t)node->capture_count && body->outputs.count == 1,
                   "'%s' needs one input and one output", name);
    const fr_type *ends[] = {&body->inputs.items[0]->type, &body->outputs.items[0]->type};
    for (int i = 0; i < 2; i++)
        FR_CHECK_MODEL(ends[i]->kind == FERRULE_TENSOR && (!ends[i]->dtype || ends[i]->dtype == precision),
                       "'%s' must take and give %s", name, ferrule_dtype_name(precision));
    return NULL;
}

static fr_status flex_attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype precision;
    fr_type_outputs_as_input(node);
    for (int i = 0; i < OWN_INPUTS; i++) {
        FR_TRY(fr_expect_dtype(node, i, FR_FLOATS));
        FR_TRY(fr_expect_dtype_of(node, i, QUERY));
    }
    FR_TRY(precision_of(node, &precision));
    FR_TRY(check_modifier(node, "score_mod", precision));
    return check_modifier(node, "prob_mod", precision);
}

// Applies a modifier as the branch of an If that is always taken, and so is inlined. The branch captures `x`, and
// then whatever the node captures.
static fr_status modify(fr_builder *b, const fr_node *node, const char *name, fr_edge **x) {
    fr_graph *body = fr_body_named(node, name);
    if (!body || b->status) return NULL;
    int count = 2 + node->capture_count;
    fr_edge **inputs = fr_arena_alloc(&b->graph->arena, (size_t)count, sizeof *inputs);
    FR_NEED(inputs);
    inputs[0] = fr_emit_scalar(b, FERRULE_BOOL, 1);
    inputs[1] = *x;
    for (int i = 0; i < node->capture_count; i++)
        inputs[2 + i] = node->inputs[node->input_count - node->capture_count + i];
    fr_with_attribute(b, &(fr_attribute){"then_branch", FERRULE_ATTRIBUTE_GRAPH, 1, .graph = body});
    fr_with_attribute(b, &(fr_attribute){"else_branch", FERRULE_ATTRIBUTE_GRAPH, 1, .graph = body});
    fr_node *choice = fr_emit_node(b, OP_If, inputs, 1, 1);
    if (!choice) return NULL;
    for (int i = 1; i < count; i++) inputs[i] = fr_edge_resolve(inputs[i]);
    choice->inputs = inputs;
    choice->input_count = count;
    choice->capture_count = count - 1;
    choice->outputs[0]->type = (*x)->type;
    *x = choice->outputs[0];
    return NULL;
}

static fr_status flex_attention_expand(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, QUERY), precision;
    FR_TRY(precision_of(node, &precision));
    ferrule_dtype work = dtype == FERRULE_FLOAT64 ? dtype : fr_working_dtype(precision);
    fr_edge *const *in = node->inputs;
    const fr_attribute *scale = ferrule_node_find_attribute(node, "scale", FERRULE_ATTRIBUTE_FLOAT);
    fr_edge *keys = fr_emit_repeat_heads(b, fr_emit_cast(b, in[KEY], work), fr_emit_size(b, in[QUERY], 1));
    fr_edge *scores = fr_emit_scores(b, fr_emit_cast(b, in[QUERY], work), keys, scale ? scale->floats : NULL);
    scores = fr_emit_cast(b, scores, precision);
    FR_TRY(modify(b, node, "score_mod", &scores));
    fr_edge *weights = FR_EMIT(b, OP_Softmax, scores);
    FR_TRY(modify(b, node, "prob_mod", &weights));
    fr_edge *values = fr_emit_repeat_heads(b, fr_emit_cast(b, in[VALUE], work), fr_emit_size(b, in[QUERY], 1));
    fr_emit_result(b, node, 0, fr_emit_cast(b, FR_EMIT(b, OP_MatMul, fr_emit_cast(b, weights, work), values), dtype));
    return NULL;
}

FR_OPERATOR(PREVIEW_FlexAttention, 1, FR_INPUTS(3, 3), .types = flex_attention_types, .expand = flex_attention_expand,
            .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"prob_mod", ATTR_GRAPH}, {"scale", ATTR_FLOAT}, {"score_mod", ATTR_GRAPH},
                          {"softmax_precision", ATTR_INT}));
