#include <math.h>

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

void fr_attention_take_scale(fr_attention *a, const fr_node *node) {
    a->scale = ferrule_node_float(node, "scale", 0);
    a->has_scale = a->scale != 0;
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

fr_edge *fr_emit_join_heads(fr_builder *b, fr_edge *x) {
    fr_edge *moved = FR_TRANSPOSE(b, x, 0, 2, 1, 3);
    return FR_RESHAPE(b, moved, fr_emit_dims(b, moved, 0, 2), fr_emit_span(b, moved, 2, 4));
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

static fr_edge *softmax_with_sinks(fr_builder *b, fr_edge *scores, fr_edge *sinks) {
    fr_edge *shape = FR_CONCAT(b, 0, fr_emit_dims(b, scores, 0, 3), FR_INTS(b, 1));
    fr_edge *column = FR_EMIT(b, OP_Expand, fr_emit_reshape(b, sinks, FR_INTS(b, -1, 1, 1)), shape);
    fr_edge *weights = FR_EMIT(b, OP_Softmax, FR_CONCAT(b, 3, scores, column));
    return fr_emit_slice(b, weights, 3, FR_INTS(b, 0), FR_INTS(b, -1));
}

static fr_edge *scale_of(fr_builder *b, const fr_attention *a, ferrule_dtype work) {
    if (a->has_scale) return fr_emit_scalar(b, work, a->scale);
    fr_edge *size = FR_EMIT(b, OP_Squeeze, fr_emit_size(b, a->q, 3));
    return FR_EMIT(b, OP_Reciprocal, FR_EMIT(b, OP_Sqrt, fr_emit_cast(b, size, work)));
}

// Keys or values, with a head for each of the queries'.
static fr_edge *operand(fr_builder *b, const fr_attention *a, fr_edge *x, ferrule_dtype work) {
    x = fr_emit_cast(b, x, work);
    return a->grouped ? fr_emit_repeat_heads(b, x, fr_emit_size(b, a->q, 1)) : x;
}

fr_edge *fr_emit_scores(fr_builder *b, const fr_attention *a, ferrule_dtype work) {
    fr_edge *q = fr_emit_cast(b, a->q, work), *k = operand(b, a, a->k, work);
    return FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_MatMul, q, FR_TRANSPOSE(b, k, 0, 1, 3, 2)), scale_of(b, a, work));
}

// The bias and the mask as one addend; NULL if there is neither.
static fr_edge *addend_of(fr_builder *b, const fr_attention *a, ferrule_dtype work) {
    fr_edge *bias = fr_emit_cast(b, a->bias, work);
    if (!a->allowed) return bias;
    return FR_EMIT(b, OP_Where, a->allowed, bias ? bias : fr_emit_scalar(b, work, 0),
                   fr_emit_scalar(b, work, -INFINITY));
}

// Whether each row is -infinity throughout, with a last axis of 1. Some runtimes' ReduceMax never gives -infinity, and
// more of them reduce floats than bools.
static fr_edge *rows_masked_by(fr_builder *b, fr_edge *addend) {
    fr_with_int(b, "detect_positive", 0);
    fr_edge *masked = fr_emit_cast(b, FR_EMIT(b, OP_IsInf, addend), FERRULE_FLOAT32);
    return FR_EMIT(b, OP_Greater, FR_EMIT(b, OP_ReduceMin, masked, FR_INTS(b, -1)),
                   fr_emit_scalar(b, FERRULE_FLOAT32, 0));
}

static fr_edge *weights_of(fr_builder *b, const fr_attention *a, ferrule_dtype work) {
    if (a->sinks) return softmax_with_sinks(b, a->masked, fr_emit_cast(b, a->sinks, work));
    fr_edge *scores = fr_emit_cast(b, a->masked, a->double_softmax ? FERRULE_FLOAT64 : work);
    return fr_emit_cast(b, FR_EMIT(b, OP_Softmax, scores), work);
}

fr_edge *fr_emit_attention(fr_builder *b, fr_attention *a, ferrule_dtype dtype) {
    ferrule_dtype work = fr_working_dtype(dtype);
    a->capped = a->scaled = fr_emit_scores(b, a, work);
    if (a->softcap > 0) {
        fr_edge *cap = fr_emit_scalar(b, work, a->softcap);
        a->capped = FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_Tanh, FR_EMIT(b, OP_Div, a->scaled, cap)), cap);
    }
    fr_edge *addend = addend_of(b, a, work);
    a->masked = fr_emit_add_optional(b, a->capped, a->hides_keys ? fr_emit_cast(b, a->bias, work) : addend);
    if (a->hides_keys) a->masked = FR_EMIT(b, OP_Where, a->allowed, a->masked, fr_emit_scalar(b, work, -INFINITY));
    a->weights = weights_of(b, a, work);
    fr_edge *y = FR_EMIT(b, OP_MatMul, a->weights, operand(b, a, a->v, work));
    if (a->zeroes_masked) {
        // Fully masked rows are found from the mask and not from the result, so a NaN that comes from the inputs stays
        // a NaN. They are zeroed after the second matmul, which leaves intact the pattern that backends fuse.
        fr_edge *is_masked = rows_masked_by(b, addend), *zero = fr_emit_scalar(b, work, 0);
        a->weights = FR_EMIT(b, OP_Where, is_masked, zero, a->weights);
        y = FR_EMIT(b, OP_Where, is_masked, zero, y);
    }
    return fr_emit_cast(b, y, dtype);
}
