#include <string.h>

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"

// ---- Attributes ----

fr_status fr_heads_attribute(const fr_node *node, const char *name, bool required, int64_t *heads) {
    *heads = ferrule_node_int(node, name, 0);
    FR_CHECK_MODEL(*heads >= required && *heads <= INT32_MAX, "'%s' is missing or out of range", name);
    return NULL;
}

fr_status fr_refuse_flag(const fr_node *node, const char *name) {
    FR_CHECK_SUPPORT(!ferrule_node_int(node, name, 0), "'%s' is not supported", name);
    return NULL;
}

fr_status fr_refuse_input(const fr_node *node, int input, const char *name) {
    FR_CHECK_SUPPORT(!fr_node_input(node, input), "the input '%s' is not supported", name);
    return NULL;
}

void fr_attention_take_scale(fr_attention_parameters *parameters, const fr_node *node) {
    parameters->scale = ferrule_node_float(node, "scale", 0);
    parameters->has_scale = parameters->scale != 0;
}

// ---- Requirements ----

// An assertion is built from ONNX's own operators, so that every backend can keep it within a segment. The error that
// it causes names its node.
static fr_edge *named_after(fr_builder *b, fr_edge *checked, const char *need) {
    if (!checked) return NULL;
    const char *name = fr_arena_format(&b->graph->arena, "%s/needs %s", b->name, need);
    if (name) checked->producer->name = name;
    if (!name) b->status = fr_out_of_memory();
    return name ? checked : NULL;
}

fr_edge *fr_emit_requirement(fr_builder *b, fr_edge *size, fr_edge *condition, const char *need) {
    return named_after(b, fr_emit_reshape(b, size, fr_emit_cast(b, condition, FERRULE_INT64)), need);
}

fr_edge *fr_emit_checked(fr_builder *b, fr_edge *x, fr_edge *condition, const char *need) {
    fr_edge *index = FR_EMIT(b, OP_Where, condition, FR_INTS(b, 0), FR_INTS(b, 1));
    return FR_EMIT(b, OP_Add, x, named_after(b, FR_EMIT(b, OP_Gather, FR_INTS(b, 0), index), need));
}

// ---- Heads ----

fr_edge *fr_emit_inner_heads(fr_builder *b, fr_edge *x, int64_t heads) {
    return FR_EMIT(b, OP_Div, FR_INTS(b, heads), fr_emit_span(b, x, 1, -2));
}

fr_edge *fr_emit_expose_heads(fr_builder *b, fr_edge *x, fr_edge *inner_heads) {
    fr_edge *size = FR_EMIT(b, OP_Div, fr_emit_size(b, x, -1), inner_heads);
    return FR_RESHAPE(b, x, fr_emit_size(b, x, 0), fr_emit_span(b, x, 1, -2), fr_emit_size(b, x, -2), inner_heads,
                      size);
}

fr_edge *fr_emit_split_heads(fr_builder *b, fr_edge *x, int64_t heads) {
    fr_edge *moved = FR_TRANSPOSE(b, fr_emit_expose_heads(b, x, fr_emit_inner_heads(b, x, heads)), 0, 1, 3, 2, 4);
    return FR_RESHAPE(b, moved, fr_emit_size(b, x, 0), FR_INTS(b, heads), fr_emit_dims(b, moved, 3, 5));
}

fr_edge *fr_emit_join_heads_like(fr_builder *b, fr_edge *x, fr_edge *like, int64_t heads) {
    fr_edge *inner = fr_emit_inner_heads(b, like, heads);
    fr_edge *exposed =
        FR_RESHAPE(b, x, fr_emit_size(b, x, 0), fr_emit_span(b, like, 1, -2), inner, fr_emit_dims(b, x, 2, 4));
    fr_edge *moved = FR_TRANSPOSE(b, exposed, 0, 1, 3, 2, 4);
    return FR_RESHAPE(b, moved, fr_emit_dims(b, like, 0, -1), fr_emit_span(b, moved, 3, 5));
}

fr_edge *fr_emit_repeat_heads(fr_builder *b, fr_edge *x, fr_edge *heads) {
    fr_edge *group = FR_EMIT(b, OP_Div, heads, fr_emit_size(b, x, 1));
    fr_edge *repeated =
        FR_EMIT(b, OP_Expand, FR_EMIT(b, OP_Unsqueeze, x, FR_INTS(b, 2)), FR_CONCAT(b, 0, group, FR_INTS(b, 1, 1)));
    return FR_RESHAPE(b, repeated, fr_emit_size(b, x, 0), heads, fr_emit_dims(b, x, 2, 4));
}

void fr_emit_split_projection(fr_builder *b, fr_edge *x, fr_edge *first, fr_edge *second, fr_edge *parts[3]) {
    fr_edge *cuts[] = {FR_INTS(b, 0), first, second, FR_INTS(b, FR_TO_END)};
    for (int i = 0; i < 3; i++) parts[i] = fr_emit_slice(b, x, -1, cuts[i], cuts[i + 1]);
}

// ---- Attention ----

fr_edge *fr_emit_query_places(fr_builder *b, fr_edge *queries, fr_edge *offset) {
    return FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Unsqueeze, fr_emit_range(b, queries), FR_INTS(b, 1)), offset);
}

static fr_edge *scale_of(fr_builder *b, fr_edge *q, const float *scale) {
    if (scale) return fr_emit_scalar(b, q->type.dtype, *scale);
    fr_edge *size = FR_EMIT(b, OP_Squeeze, fr_emit_size(b, q, 3));
    return FR_EMIT(b, OP_Reciprocal, FR_EMIT(b, OP_Sqrt, fr_emit_cast(b, size, q->type.dtype)));
}

fr_edge *fr_emit_scores(fr_builder *b, fr_edge *q, fr_edge *k, const float *scale) {
    if (b->status) return NULL;
    return FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_MatMul, q, FR_TRANSPOSE(b, k, 0, 1, 3, 2)), scale_of(b, q, scale));
}

static bool is_fed_by_heads(const fr_edge *edge) {
    return edge && edge->shape_is_checked && edge->shape.rank == 4;
}

// Whether the keys and values are a cache that the caller made, as in cross-attention, and nothing depends on their
// being new.
static bool reads_given_cache(const fr_attention_parameters *p, fr_edge *const *in) {
    return is_fed_by_heads(in[FR_ATTENTION_K]) && is_fed_by_heads(in[FR_ATTENTION_V]) && !in[FR_ATTENTION_PAST_K] &&
           !p->causal && !p->window && !in[FR_ATTENTION_LENGTHS] && !in[FR_ATTENTION_COS] && !in[FR_ATTENTION_K_NORM];
}

void fr_emit_attention(fr_builder *b, const fr_attention_parameters *parameters, fr_edge *const in[FR_ATTENTION_INPUTS],
                       bool with_presents, fr_edge *outputs[FR_ATTENTION_OUTPUTS]) {
    fr_edge *inputs[FR_ATTENTION_INPUTS];
    memcpy(inputs, in, sizeof inputs);
    if (!with_presents && reads_given_cache(parameters, in)) { // as a past, it can be paged and have any length
        for (int i = 0; i < 2; i++) {
            inputs[FR_ATTENTION_PAST_K + i] = in[FR_ATTENTION_K + i];
            inputs[FR_ATTENTION_K + i] = NULL;
        }
    }
    fr_node *node = fr_emit_inner_attention(b, parameters, inputs);
    if (node && !with_presents) node->outputs[FR_ATTENTION_PRESENT_K] = node->outputs[FR_ATTENTION_PRESENT_V] = NULL;
    for (int i = 0; i < FR_ATTENTION_OUTPUTS; i++) outputs[i] = node ? node->outputs[i] : NULL;
}

bool fr_presents_are_used(const fr_node *node) {
    return fr_output_is_used(node, FR_ATTENTION_PRESENT_K) || fr_output_is_used(node, FR_ATTENTION_PRESENT_V);
}

void fr_emit_attention_results(fr_builder *b, fr_node *node, fr_edge *const outputs[FR_ATTENTION_OUTPUTS]) {
    for (int i = 0; i < FR_ATTENTION_OUTPUTS; i++) {
        if (outputs[i]) fr_emit_result(b, node, i, outputs[i]);
    }
}
