// The expansion of ferrule.Attention from its scores on. It keeps the form that backends fuse: a product, a few
// element-wise steps, a softmax and a product.
#include <math.h>

#include "ops/nn/attention.h"
#include "ops/nn/inner_attention_rules.h"

// Each edge broadcasts to the scores, or is NULL.
typedef struct masks {
    const fr_attention_parameters *p;
    ferrule_dtype work;
    fr_edge *placed, *unflagged, *live; // false where a key is ruled out by position, by a flag, or is absent
    fr_edge *bias, *added;              // BIAS, and a MASK of floats
} masks;

static fr_edge *both(fr_builder *b, fr_edge *x, fr_edge *y) {
    return x && y ? FR_EMIT(b, OP_And, x, y) : x ? x : y;
}

static fr_edge *sum(fr_builder *b, fr_edge *x, fr_edge *y) {
    return x ? fr_emit_add_optional(b, x, y) : y;
}

// ---- Making the masks ----

static fr_edge *allowed_by_position(fr_builder *b, const fr_attention_parameters *p, const fr_spelled_operands *x,
                                    fr_edge *keys) {
    fr_edge *early = NULL, *recent = NULL;
    if (p->causal) {
        fr_edge *last = p->lookahead ? FR_EMIT(b, OP_Add, x->places, FR_INTS(b, p->lookahead)) : x->places;
        if (p->alignment == FR_ALIGN_LAST_SEES_ALL) {
            fr_edge *queries = fr_emit_size(b, x->q, 2);
            fr_edge *is_last = FR_EMIT(b, OP_Equal, fr_emit_query_places(b, queries, FR_INTS(b, 1)), queries);
            last = FR_EMIT(b, OP_Where, is_last, fr_emit_size(b, x->keys, 2), last);
        }
        early = FR_EMIT(b, OP_LessOrEqual, keys, last);
    }
    if (p->window) recent = FR_EMIT(b, OP_Greater, keys, FR_EMIT(b, OP_Sub, x->places, FR_INTS(b, p->window)));
    return both(b, early, recent);
}

// MASK or BIAS, with a last axis that fits the keys.
static fr_edge *fitted(fr_builder *b, const masks *m, fr_edge *mask, fr_edge *width, double beyond) {
    if (!mask) return NULL;
    ferrule_dtype dtype = mask->type.dtype == FERRULE_BOOL ? FERRULE_BOOL : m->work;
    mask = fr_emit_cast(b, mask, dtype);
    if (!m->p->ragged_masks) return FR_EMIT(b, OP_Expand, mask, FR_INTS(b, 1)); // a scalar needs an axis to reduce
    return fr_emit_pad_to(b, mask, width, fr_emit_scalar(b, dtype, dtype == FERRULE_BOOL ? 0 : beyond));
}

static masks masks_of(fr_builder *b, const fr_attention_parameters *p, fr_edge *const *in, const fr_spelled_operands *x,
                      ferrule_dtype work) {
    fr_edge *width = fr_emit_size(b, x->keys, 2), *keys = fr_emit_range(b, width);
    masks m = {p, work, allowed_by_position(b, p, x, keys)};
    m.bias = fitted(b, &m, in[FR_ATTENTION_BIAS], width, 0);
    fr_edge *mask = fitted(b, &m, in[FR_ATTENTION_MASK], width, -INFINITY), *padding = in[FR_ATTENTION_PADDING];
    *(mask && mask->type.dtype == FERRULE_BOOL ? &m.unflagged : &m.added) = mask;
    if (padding) {
        fr_edge *flags = fr_emit_slice(b, padding, 1, FR_INTS(b, 0), width);
        flags = FR_RESHAPE(b, flags, fr_emit_size(b, padding, 0), FR_INTS(b, 1, 1), width);
        m.unflagged = both(b, m.unflagged, flags);
    }
    // No query of GroupQueryAttention stands after its row's last key, so its causal mask hides the absent keys too.
    bool are_hidden = in[FR_ATTENTION_TOTAL] && p->may_skip && p->causal && !p->lookahead && !m.added;
    if (x->lengths && !are_hidden) m.live = FR_EMIT(b, OP_Less, keys, x->lengths);
    return m;
}

// ---- Applying them ----

// For each key, the one of `cases` that says why it is ruled out, or else `otherwise`.
static fr_edge *by_case(fr_builder *b, const masks *m, fr_edge *otherwise, fr_edge *const cases[FR_FILL_CASES]) {
    return FR_EMIT(b, OP_Where, m->placed, FR_EMIT(b, OP_Where, m->unflagged, otherwise, cases[FR_BY_FLAG]),
                   FR_EMIT(b, OP_Where, m->unflagged, cases[FR_BY_POSITION], cases[FR_BY_BOTH]));
}

static fr_edge *fill_each_case(fr_builder *b, const masks *m, fr_edge *scores) {
    fr_edge *values[FR_FILL_CASES], *replaces[FR_FILL_CASES], *zero = fr_emit_scalar(b, m->work, 0);
    bool any_replaces = false;
    for (int i = 0; i < FR_FILL_CASES; i++) {
        values[i] = fr_emit_scalar(b, m->work, m->p->fills[i].value);
        replaces[i] = fr_emit_scalar(b, m->work, m->p->fills[i].replaces);
        any_replaces |= m->p->fills[i].replaces;
    }
    fr_edge *addend = sum(b, by_case(b, m, zero, values), m->added);
    if (!any_replaces) return sum(b, scores, addend);
    fr_edge *is_replaced = FR_EMIT(b, OP_Greater, by_case(b, m, zero, replaces), zero);
    return sum(b, scores ? FR_EMIT(b, OP_Where, is_replaced, zero, scores) : NULL, addend);
}

static fr_edge *fill_alike(fr_builder *b, const masks *m, fr_edge *scores, fr_attention_fill fill) {
    fr_edge *allowed = both(b, m->placed, m->unflagged), *zero = fr_emit_scalar(b, m->work, 0);
    fr_edge *value = fr_emit_scalar(b, m->work, fill.value);
    if (allowed && fill.replaces) return sum(b, FR_EMIT(b, OP_Where, allowed, scores ? scores : zero, value), m->added);
    fr_edge *addend = allowed ? FR_EMIT(b, OP_Where, allowed, zero, value) : NULL;
    return sum(b, scores, sum(b, addend, m->added));
}

static bool are_alike(fr_attention_fill x, fr_attention_fill y) {
    return x.value == y.value && x.replaces == y.replaces;
}

// With `scores` NULL, it gives what the masks make of a score of 0, or NULL if there are none.
static fr_edge *apply_masks(fr_builder *b, const masks *m, fr_edge *scores) {
    const fr_attention_fill *fills = m->p->fills;
    bool differ = m->placed && m->unflagged && !(are_alike(fills[0], fills[1]) && are_alike(fills[0], fills[2]));
    // Adding the bias to the fill first would save a step, but would round a wholly masked row differently.
    scores = sum(b, scores, m->bias);
    scores = differ ? fill_each_case(b, m, scores)
                    : fill_alike(b, m, scores, fills[m->placed ? FR_BY_POSITION : FR_BY_FLAG]);
    if (!m->live) return scores;
    return FR_EMIT(b, OP_Where, m->live, scores ? scores : fr_emit_scalar(b, m->work, 0),
                   fr_emit_scalar(b, m->work, -INFINITY));
}

// Whether each row is -infinity throughout, with a last axis of 1. Some runtimes' ReduceMax never gives -infinity, and
// more of them reduce floats than bools.
static fr_edge *rows_masked_by(fr_builder *b, fr_edge *addend) {
    fr_with_int(b, "detect_positive", 0);
    fr_edge *masked = fr_emit_cast(b, FR_EMIT(b, OP_IsInf, addend), FERRULE_FLOAT32);
    return FR_EMIT(b, OP_Greater, FR_EMIT(b, OP_ReduceMin, masked, FR_INTS(b, -1)),
                   fr_emit_scalar(b, FERRULE_FLOAT32, 0));
}

// The rows whose result is 0 whatever their scores; NULL if there can be none. They are found from the masks and not
// from the result, so a NaN that comes from the inputs stays a NaN.
static fr_edge *zero_rows(fr_builder *b, const masks *m, fr_edge *const *in, const fr_spelled_operands *x) {
    if (m->p->masked_rows == FR_MASKED_ROWS_ZERO) {
        fr_edge *addend = apply_masks(b, m, NULL);
        return addend ? rows_masked_by(b, addend) : NULL;
    }
    return x->lengths && !in[FR_ATTENTION_TOTAL] ? FR_EMIT(b, OP_LessOrEqual, x->lengths, FR_INTS(b, 0)) : NULL;
}

// ---- The weights and the result ----

static fr_edge *softmax_with_sinks(fr_builder *b, fr_edge *scores, fr_edge *sinks) {
    fr_edge *shape = FR_CONCAT(b, 0, fr_emit_dims(b, scores, 0, 3), FR_INTS(b, 1));
    fr_edge *column = FR_EMIT(b, OP_Expand, fr_emit_reshape(b, sinks, FR_INTS(b, -1, 1, 1)), shape);
    fr_edge *weights = FR_EMIT(b, OP_Softmax, FR_CONCAT(b, 3, scores, column));
    return fr_emit_slice(b, weights, 3, FR_INTS(b, 0), FR_INTS(b, -1));
}

static fr_edge *weights_of(fr_builder *b, const masks *m, const fr_spelled_attention *a, fr_edge *sinks) {
    fr_edge *scores = fr_emit_cast(b, a->masked, a->double_softmax ? FERRULE_FLOAT64 : m->work);
    fr_edge *weights = sinks ? softmax_with_sinks(b, a->masked, fr_emit_cast(b, sinks, m->work))
                             : fr_emit_cast(b, FR_EMIT(b, OP_Softmax, scores), m->work);
    if (m->p->masked_rows != FR_NAN_WEIGHTS_ZERO) return weights;
    return FR_EMIT(b, OP_Where, FR_EMIT(b, OP_IsNaN, weights), fr_emit_scalar(b, m->work, 0), weights);
}

// Keys or values, with a head for each of the queries'.
static fr_edge *for_each_head(fr_builder *b, const fr_attention_parameters *p, fr_edge *x, fr_edge *q) {
    return p->heads && p->heads == p->key_heads ? x : fr_emit_repeat_heads(b, x, fr_emit_size(b, q, 1));
}

void fr_spell_out_attention(fr_builder *b, const fr_attention_parameters *parameters,
                            fr_edge *const in[FR_ATTENTION_INPUTS], fr_spelled_attention *spelled) {
    if (b->status) return;
    const fr_attention_parameters *p = parameters;
    fr_spelled_attention *a = spelled;
    ferrule_dtype dtype = in[FR_ATTENTION_Q]->type.dtype, work = fr_working_dtype(dtype);
    fr_spelled_operands x = fr_spell_out_operands(b, p, in);
    masks m = masks_of(b, p, in, &x, work);
    fr_edge *zero = fr_emit_scalar(b, work, 0), *values = fr_emit_cast(b, x.values, work);
    fr_edge *keys = for_each_head(b, p, fr_emit_cast(b, x.keys, work), x.q);
    a->capped = a->scaled = fr_emit_scores(b, fr_emit_cast(b, x.q, work), keys, p->has_scale ? &p->scale : NULL);
    if (p->softcap > 0) {
        fr_edge *cap = fr_emit_scalar(b, work, p->softcap);
        a->capped = FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_Tanh, FR_EMIT(b, OP_Div, a->scaled, cap)), cap);
    }
    a->masked = apply_masks(b, &m, a->capped);
    a->weights = weights_of(b, &m, a, in[FR_ATTENTION_SINKS]);
    if (m.live) values = FR_EMIT(b, OP_Where, FR_TRANSPOSE(b, m.live, 0, 1, 3, 2), values, zero);
    fr_edge *y = FR_EMIT(b, OP_MatMul, a->weights, for_each_head(b, p, values, x.q));
    fr_edge *is_zero = zero_rows(b, &m, in, &x);
    if (is_zero) { // after the second product, which leaves intact the pattern that backends fuse
        a->weights = FR_EMIT(b, OP_Where, is_zero, zero, a->weights);
        y = FR_EMIT(b, OP_Where, is_zero, zero, y);
    }
    y = fr_emit_cast(b, y, dtype);
    a->outputs[FR_ATTENTION_Y] = p->heads ? fr_emit_join_heads_like(b, y, in[FR_ATTENTION_Q], p->heads) : y;
    a->outputs[FR_ATTENTION_PRESENT_K] = x.present[0];
    a->outputs[FR_ATTENTION_PRESENT_V] = x.present[1];
}

fr_status fr_inner_attention_expand(fr_builder *b, fr_node *node) {
    fr_attention_parameters p = fr_attention_parameters_of(node);
    if (p.skipped_queries) return fr_error(FERRULE_INTERNAL_ERROR, "attention that skips queries has no expansion");
    fr_edge *in[FR_ATTENTION_INPUTS];
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) in[i] = fr_node_input(node, i);
    fr_spelled_attention spelled = {0};
    fr_spell_out_attention(b, &p, in, &spelled);
    fr_emit_attention_results(b, node, spelled.outputs);
    return NULL;
}
