// The expansion of ferrule.Attention up to its scores: heads, norms, rotation and the cache.
#include "ops/nn/attention.h"
#include "ops/nn/inner_attention_rules.h"
#include "ops/nn/rotary.h"

// Where each row's queries and new keys stand in the cache. The cache may be longer than what it holds, and rows may
// hold different amounts.
typedef struct layout {
    fr_edge *queries, *added, *past; // sizes: S, N and P
    fr_edge *lengths;                // [batch, 1], or NULL
    fr_edge *first;                  // [batch or 1, 1]: the position of the first query

    fr_edge *is_prompt; // one bool; NULL without TOTAL

    // Only under FR_CACHE_AT_LENGTH:
    fr_edge *capacity;            // T, a size
    fr_edge *write_at, *appended; // [batch or 1, 1]: where the new keys go, and how many of them
    fr_edge *base, *dropped;      // [batch, 1], as in fr_attention_row; NULL unless the cache evicts
} layout;

static fr_edge *column(fr_builder *b, fr_edge *const *in, int input) {
    fr_edge *batch = fr_emit_size(b, in[FR_ATTENTION_Q], 0);
    return FR_RESHAPE(b, fr_emit_cast(b, in[input], FERRULE_INT64), batch, FR_INTS(b, 1));
}

static fr_edge *is_within(fr_builder *b, fr_edge *x, fr_edge *least, fr_edge *most) {
    return FR_EMIT(b, OP_And, FR_EMIT(b, OP_GreaterOrEqual, x, least), FR_EMIT(b, OP_LessOrEqual, x, most));
}

// How many positions a cache that evicts has lost when it has seen `lengths`.
static fr_edge *evicted(fr_builder *b, const layout *c, fr_edge *slack, fr_edge *lengths) {
    fr_edge *excess = FR_EMIT(b, OP_Max, FR_EMIT(b, OP_Sub, lengths, c->past), FR_INTS(b, 0));
    fr_edge *step = FR_EMIT(b, OP_Add, slack, FR_INTS(b, 1));
    return FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_Div, FR_EMIT(b, OP_Add, excess, slack), step), step);
}

// Attention reads the past with the new keys after it, and positions count from the past's first key.
static void lay_out_evicting(fr_builder *b, const fr_attention_parameters *p, fr_edge *const *in, fr_edge *counts,
                             layout *c) {
    fr_edge *one = FR_INTS(b, 1), *window = FR_INTS(b, p->window), *lengths = FR_EMIT(b, OP_Add, c->lengths, one);
    fr_edge *slack =
        fr_emit_requirement(b, FR_EMIT(b, OP_Sub, c->past, window), FR_EMIT(b, OP_GreaterOrEqual, c->past, window),
                            "room for a window in the past");
    c->added = fr_emit_requirement(b, c->added, FR_EMIT(b, OP_Equal, c->added, c->queries), "a new key for each query");
    fr_edge *least = FR_EMIT(b, OP_Max, in[FR_ATTENTION_QUERY_COUNTS] ? counts : one, one);
    fr_edge *most = FR_EMIT(b, OP_Where, c->is_prompt, c->queries, FR_INTS(b, 2 * FR_MAX_ELEMENTS));
    lengths = fr_emit_checked(b, lengths, is_within(b, lengths, least, most), "seqlens_k within the past and new keys");
    c->appended = FR_EMIT(b, OP_Min, counts, lengths);
    fr_edge *first = FR_EMIT(b, OP_Sub, lengths, c->appended);
    c->base = evicted(b, c, slack, first);
    c->dropped = FR_EMIT(b, OP_Sub, evicted(b, c, slack, lengths), c->base);
    c->lengths = FR_EMIT(b, OP_Sub, lengths, c->base);
    c->first = c->write_at = FR_EMIT(b, OP_Sub, first, c->base);
    c->capacity = FR_EMIT(b, OP_Add, c->past, c->added);
}

// GroupQueryAttention's rules. There is a new key for each query, or none at all if another layer has filled the cache.
static void lay_out_grouped(fr_builder *b, const fr_attention_parameters *p, fr_edge *const *in, layout *c) {
    fr_edge *zero = FR_INTS(b, 0), *one = FR_INTS(b, 1), *counts = c->queries;
    fr_edge *agree = FR_EMIT(b, OP_Equal, c->added, c->queries), *adds_none = FR_EMIT(b, OP_Equal, c->added, zero);
    if (in[FR_ATTENTION_PAST_K]) agree = FR_EMIT(b, OP_Or, agree, adds_none);
    c->added = fr_emit_requirement(b, c->added, agree, "a new key for each query, or none and a past");
    fr_edge *total = fr_emit_reshape(b, fr_emit_cast(b, in[FR_ATTENTION_TOTAL], FERRULE_INT64), one);
    c->capacity = FR_EMIT(b, OP_Max, total, c->past);
    c->is_prompt = FR_EMIT(b, OP_Equal, c->queries, total);
    if (in[FR_ATTENTION_QUERY_COUNTS]) {
        counts = column(b, in, FR_ATTENTION_QUERY_COUNTS);
        counts = fr_emit_checked(b, counts, is_within(b, counts, zero, c->queries), "query_seqlens within the queries");
        c->is_prompt = fr_emit_scalar(b, FERRULE_BOOL, 0);
    }
    if (p->evicts) {
        lay_out_evicting(b, p, in, counts, c);
        return;
    }
    c->appended = FR_EMIT(b, OP_Min, c->added, counts);
    fr_edge *least =
        FR_EMIT(b, OP_Max, FR_EMIT(b, OP_Where, c->is_prompt, zero, counts), FR_EMIT(b, OP_Min, c->queries, one));
    fr_edge *starts_afresh = FR_EMIT(b, OP_And, c->is_prompt, FR_EMIT(b, OP_Not, adds_none));
    fr_edge *most = FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Where, starts_afresh, zero, c->past), c->appended);
    fr_edge *lengths = FR_EMIT(b, OP_Add, c->lengths, one);
    c->lengths = fr_emit_checked(b, lengths, is_within(b, lengths, least, FR_EMIT(b, OP_Min, most, c->capacity)),
                                 "seqlens_k within the past and new keys");
    c->first = FR_EMIT(b, OP_Where, c->is_prompt, zero, FR_EMIT(b, OP_Sub, c->lengths, counts));
    c->write_at = FR_EMIT(b, OP_Where, adds_none, c->lengths, c->first);
}

static void lay_out_buffer(fr_builder *b, fr_edge *const *in, layout *c) {
    fr_edge *zero = FR_INTS(b, 0);
    fr_edge *starts =
        in[FR_ATTENTION_STARTS] ? column(b, in, FR_ATTENTION_STARTS) : FR_RESHAPE(b, zero, FR_INTS(b, 1, 1));
    c->capacity = c->past;
    c->appended = c->added;
    c->write_at = fr_emit_checked(b, starts, is_within(b, starts, zero, FR_EMIT(b, OP_Sub, c->past, c->added)),
                                  "room for the new keys in the cache");
}

static layout layout_of(fr_builder *b, const fr_attention_parameters *p, fr_edge *const *in) {
    fr_edge *zero = FR_INTS(b, 0), *keys = in[FR_ATTENTION_K], *past = in[FR_ATTENTION_PAST_K];
    layout c = {fr_emit_size(b, in[FR_ATTENTION_Q], -2), .past = past ? fr_emit_size(b, past, 2) : zero};
    c.added = keys ? fr_emit_size(b, keys, -2) : p->packed ? c.queries : zero;
    if (in[FR_ATTENTION_LENGTHS]) c.lengths = column(b, in, FR_ATTENTION_LENGTHS);
    if (in[FR_ATTENTION_TOTAL]) {
        lay_out_grouped(b, p, in, &c);
        return c;
    }
    if (p->cache == FR_CACHE_AT_LENGTH) lay_out_buffer(b, in, &c);
    if (p->alignment == FR_ALIGN_END) {
        c.first = FR_EMIT(b, OP_Sub, c.lengths ? c.lengths : FR_EMIT(b, OP_Add, c.past, c.added), c.queries);
    } else {
        c.first = p->cache == FR_CACHE_AT_LENGTH ? c.write_at : c.past;
    }
    c.first = fr_emit_reshape(b, c.first, FR_INTS(b, -1, 1));
    return c;
}

// Builds these `places` of the present under FR_CACHE_AT_LENGTH. Each row has its past keys, then its new ones, then
// zeros or the rest of its past, all gathered from the concatenation [past, new, zero].
static fr_edge *gather_present(fr_builder *b, const layout *c, fr_edge *places, fr_edge *past, fr_edge *added,
                               ferrule_dtype dtype) {
    fr_edge *one = FR_INTS(b, 1), *outer = fr_emit_dims(b, added, 0, 2), *size = fr_emit_size(b, added, 3);
    fr_edge *blank = FR_EMIT(b, OP_Expand, fr_emit_scalar(b, dtype, 0), FR_CONCAT(b, 0, outer, one, size));
    fr_edge *all = past ? FR_CONCAT(b, 2, past, added, blank) : FR_CONCAT(b, 2, added, blank);
    fr_edge *into_new = FR_EMIT(b, OP_Sub, places, c->write_at);
    fr_edge *rest = c->is_prompt ? FR_EMIT(b, OP_Add, c->past, c->added) : places;
    fr_edge *rows =
        FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Less, into_new, c->appended), FR_EMIT(b, OP_Add, into_new, c->past), rest);
    rows = FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Less, places, c->write_at), places, rows);
    fr_edge *head_starts = FR_EMIT(b, OP_Mul, fr_emit_range(b, fr_emit_span(b, added, 0, 2)), fr_emit_size(b, all, 2));
    fr_edge *indices = FR_EMIT(b, OP_Add, FR_RESHAPE(b, head_starts, outer, one), FR_EMIT(b, OP_Unsqueeze, rows, one));
    return FR_EMIT(b, OP_Gather, FR_RESHAPE(b, all, fr_emit_span(b, all, 0, 3), size), indices);
}

static fr_edge *present_of(fr_builder *b, const fr_attention_parameters *p, const layout *c, fr_edge *places,
                           fr_edge *past, fr_edge *added) {
    if (b->status) return NULL;
    ferrule_dtype dtype = (past ? past : added)->type.dtype;
    added = fr_emit_cast(b, added, dtype);
    if (p->cache == FR_CACHE_AT_LENGTH)
        return gather_present(b, c, places, past, added ? added : fr_emit_slice(b, past, 2, c->added, c->added), dtype);
    if (!past || !added) return past ? past : added;
    return FR_CONCAT(b, 2, past, added);
}

// The rows of the rotary tables, as [batch or 1, S].
static fr_edge *angles_of(fr_builder *b, fr_edge *const *in, const layout *c, fr_edge *positions, fr_edge *clamped) {
    fr_edge *zero = FR_INTS(b, 0), *given = fr_emit_cast(b, in[FR_ATTENTION_POSITIONS], FERRULE_INT64);
    if (!given) return fr_emit_add_optional(b, in[FR_ATTENTION_QUERY_COUNTS] || c->base ? clamped : positions, c->base);
    fr_edge *angles = fr_emit_slice(b, given, 1, zero, c->queries);
    if (c->is_prompt) { // only the first position id is read, and every row counts up from it
        fr_edge *first = FR_EMIT(b, OP_Slice, given, FR_INTS(b, 0, 0), FR_INTS(b, 1, 1));
        angles = FR_EMIT(b, OP_Where, c->is_prompt, FR_EMIT(b, OP_Add, first, positions), angles);
    }
    return fr_emit_checked(b, angles, FR_EMIT(b, OP_GreaterOrEqual, angles, zero), "no position id out of range");
}

static fr_edge *normalised(fr_builder *b, fr_edge *x, fr_edge *inner_heads, fr_edge *weight, float epsilon) {
    if (!weight || b->status) return x;
    ferrule_dtype work = fr_working_dtype(x->type.dtype);
    fr_edge *exposed = fr_emit_expose_heads(b, fr_emit_cast(b, x, work), inner_heads);
    weight = fr_emit_reshape(b, fr_emit_cast(b, weight, work), fr_emit_size(b, exposed, -1));
    fr_with_float(b, "epsilon", epsilon);
    fr_with_int(b, "stash_type", work);
    fr_edge *y = FR_EMIT(b, OP_RMSNormalization, exposed, weight);
    return fr_emit_cast(b, fr_emit_reshape(b, y, FR_EMIT(b, OP_Shape, x)), x->type.dtype);
}

static void unpack(fr_builder *b, const fr_attention_parameters *p, fr_edge *parts[3]) {
    fr_edge *size = FR_EMIT(b, OP_Div, fr_emit_size(b, parts[0], -1), FR_INTS(b, p->heads + 2 * p->key_heads));
    fr_emit_split_projection(b, parts[0], FR_EMIT(b, OP_Mul, size, FR_INTS(b, p->heads)),
                             FR_EMIT(b, OP_Mul, size, FR_INTS(b, p->heads + p->key_heads)), parts);
}

fr_spelled_operands fr_spell_out_operands(fr_builder *b, const fr_attention_parameters *parameters,
                                          fr_edge *const in[FR_ATTENTION_INPUTS]) {
    const fr_attention_parameters *p = parameters;
    layout c = layout_of(b, p, in);
    fr_edge *positions = FR_EMIT(b, OP_Add, c.first, fr_emit_range(b, c.queries)), *clamped = positions;
    if (c.is_prompt) clamped = FR_EMIT(b, OP_Min, positions, FR_EMIT(b, OP_Sub, c.lengths, FR_INTS(b, 1)));
    fr_edge *angles = in[FR_ATTENTION_COS] ? angles_of(b, in, &c, positions, clamped) : NULL;
    fr_edge *parts[] = {in[FR_ATTENTION_Q], in[FR_ATTENTION_K], in[FR_ATTENTION_V]};
    if (p->packed) unpack(b, p, parts);
    for (int i = 0; i < 2 && parts[i]; i++) {
        int64_t heads = i ? p->key_heads : p->heads;
        fr_edge *inner_heads = heads ? fr_emit_inner_heads(b, parts[i], heads) : FR_INTS(b, 1);
        parts[i] = normalised(b, parts[i], inner_heads, in[FR_ATTENTION_Q_NORM + i], i ? p->k_epsilon : p->q_epsilon);
        if (!angles) continue;
        fr_rotation rotation = {FR_EMIT(b, OP_Gather, in[FR_ATTENTION_COS], angles),
                                FR_EMIT(b, OP_Gather, in[FR_ATTENTION_SIN], angles), p->interleaved, .partial = true};
        if (i) rotation.cos = fr_emit_slice(b, rotation.cos, 1, FR_INTS(b, 0), c.added);
        if (i) rotation.sin = fr_emit_slice(b, rotation.sin, 1, FR_INTS(b, 0), c.added);
        parts[i] = fr_emit_rotation(b, parts[i], inner_heads, &rotation);
    }
    fr_edge *places = c.capacity ? fr_emit_range(b, c.capacity) : NULL;
    fr_spelled_operands x = {p->heads ? fr_emit_split_heads(b, parts[0], p->heads) : parts[0]};
    for (int i = 0; i < 2; i++) {
        fr_edge *added = parts[1 + i];
        if (added && p->key_heads) added = fr_emit_split_heads(b, added, p->key_heads);
        fr_edge *past = in[FR_ATTENTION_PAST_K + i];
        x.present[i] = *(i ? &x.values : &x.keys) = present_of(b, p, &c, places, past, added);
        if (c.dropped)
            x.present[i] = present_of(b, p, &c, FR_EMIT(b, OP_Add, fr_emit_range(b, c.past), c.dropped), past, added);
    }
    x.places = FR_EMIT(b, OP_Unsqueeze, clamped, FR_INTS(b, 1, 3));
    if (c.lengths) x.lengths = FR_EMIT(b, OP_Unsqueeze, c.lengths, FR_INTS(b, 1, 3));
    return x;
}
