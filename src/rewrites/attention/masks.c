// Turning the steps that mask the scores into the operator's parameters where they prove to be causal, and into its
// mask inputs where they do not.
#include "ops/nn/emit.h"
#include "rewrites/attention/match.h"

#define NO_THRESHOLD (-1)

static const fr_attention_extent extent_of[FR_VARIABLES] = {FR_EXTENT_BATCH, FR_EXTENT_HEADS, FR_EXTENT_QUERIES,
                                                            FR_EXTENT_KEYS};

// What the steps that were understood do to a score, in each case.
typedef struct effect {
    fr_inquiry inquiry;
    fr_attention_fill cases[FR_CASES];
    bool is_understood[FR_MAX_MASK_STEPS];
    int steps_before_flags;
} effect;

// A key is visible where key - query is at most the threshold `upper`, and over the threshold `lower`.
typedef struct band {
    int upper, lower;
    bool only_1_passes;
    fr_attention_fill fills[FR_FILL_CASES];
} band;

// ---- What the steps do ----

static bool add_step(effect *e, const fr_mask_step *step) {
    fr_element table;
    if (!fr_table_at(&e->inquiry, step->edge, e->inquiry.variables, FR_VARIABLES, &table)) return false;
    for (int at = 0; at < FR_CASES; at++) {
        fr_attention_fill *fill = &e->cases[at];
        if (table.kinds[at] != FR_CELL_NUMBER) return false;
        if (!step->is_choice)
            fill->value += table.numbers[at];
        else if ((table.numbers[at] != 0) != step->keeps)
            *fill =
                step->fill.replaces ? step->fill : (fr_attention_fill){fill->value + step->fill.value, fill->replaces};
    }
    return true;
}

static effect effect_of_steps(const fr_attention_match *m, int count) {
    effect e = {{m->symbols}};
    fr_size_table *table = &m->symbols->table;
    for (int i = 0; i < FR_VARIABLES; i++)
        e.inquiry.variables[i] =
            fr_size_is(m->extents[extent_of[i]], 1) ? fr_size_number(table, 0) : fr_size_index(table, i);
    for (int i = 0; i < count; i++) {
        effect tried = e;
        tried.is_understood[i] = true;
        if (!m->steps[i].is_flat && add_step(&tried, &m->steps[i])) e = tried;
        if (!e.inquiry.flags) e.steps_before_flags++;
    }
    return e;
}

// ---- Whether that is a band ----

static bool can_occur(const fr_inquiry *q, int at) {
    for (int a = 0; a < q->threshold_count; a++) {
        for (int b = 0; b < q->threshold_count; b++) {
            if (at >> a & 1 && !(at >> b & 1) &&
                fr_size_at_most(&q->symbols->table, q->thresholds[a], q->thresholds[b]))
                return false;
        }
    }
    return true;
}

static bool fits(const effect *e, band *b) {
    bool is_set[FR_FILL_CASES] = {0};
    for (int at = 0; at < FR_CASES; at++) {
        if (!can_occur(&e->inquiry, at)) continue;
        int flag = at / FR_COMPARISONS;
        bool by_flag = e->inquiry.flags && (flag == FR_FLAG_0 || (flag == FR_FLAG_OTHER && b->only_1_passes));
        bool by_position =
            (b->upper != NO_THRESHOLD && !(at >> b->upper & 1)) || (b->lower != NO_THRESHOLD && at >> b->lower & 1);
        int which = !by_flag ? FR_BY_POSITION : by_position ? FR_BY_BOTH : FR_BY_FLAG;
        fr_attention_fill found = e->cases[at], wanted = {0};
        if (by_flag || by_position) {
            if (!is_set[which]) b->fills[which] = found;
            is_set[which] = true;
            wanted = b->fills[which];
            // A fill that is no large penalty is a bias, and the operator would gain nothing by it.
            if (!(found.value <= -1000)) return false;
        }
        if (found.value != wanted.value || found.replaces != wanted.replaces) return false;
    }
    for (int i = 0; i < FR_FILL_CASES; i++) {
        if (!is_set[i]) b->fills[i] = b->fills[FR_BY_POSITION];
    }
    return is_set[FR_BY_POSITION];
}

static bool find_band(const effect *e, band *b) {
    for (int lower = NO_THRESHOLD; lower < e->inquiry.threshold_count; lower++) {
        for (int upper = NO_THRESHOLD; upper < e->inquiry.threshold_count; upper++) {
            for (int only_1_passes = 0; only_1_passes < 2 && upper != lower; only_1_passes++) {
                *b = (band){upper, lower, only_1_passes};
                if (fits(e, b)) return true;
            }
        }
    }
    return false;
}

// Whether the size can only be meant as the length of the past: it is that of another cache, or of a mask less the
// queries.
static bool stands_for_past(const fr_size *size) {
    const fr_atom *added = NULL;
    for (int i = 0; i < size->count; i++) {
        if (size->terms[i].factor == 1 && !added)
            added = size->terms[i].atom;
        else if (size->terms[i].factor != -1)
            return false;
    }
    return added && added->kind == FR_ATOM_AXIS && !added->edge->producer && added->number == 3 - size->count;
}

// Sets the parameters that place the band, if its thresholds are at fixed distances from a position that the operator
// knows.
static bool place_band(fr_attention_match *m, const fr_size *upper, const fr_size *lower) {
    fr_size_table *table = &m->symbols->table;
    fr_attention_parameters *p = &m->parameters;
    const fr_size *either = upper ? upper : lower, *first = m->extents[FR_EXTENT_PAST];
    const fr_size *from_end = fr_size_add(table, m->extents[FR_EXTENT_KEYS], -1, m->extents[FR_EXTENT_QUERIES]);
    const fr_size *offset = fr_size_add(table, either, -1, first);
    p->alignment = FR_ALIGN_NEW_KEYS;
    if (!fr_size_is_fixed(offset) || (upper && offset->constant < 0)) {
        if (fr_size_is_fixed(fr_size_add(table, either, -1, from_end))) {
            first = from_end;
            p->alignment = FR_ALIGN_END;
        } else {
            first = fr_size_shift(table, either, -fr_clamp(either->constant, -FR_MAX_ELEMENTS, FR_MAX_ELEMENTS));
            if (!first || !m->grows || !stands_for_past(first) || !fr_assume(m, first, FR_EQUALS, FR_EXTENT_PAST))
                return false;
        }
    }
    const fr_size *ahead = fr_size_add(table, upper, -1, first), *behind = fr_size_add(table, first, -1, lower);
    if (upper && !(fr_size_is_fixed(ahead) && ahead->constant >= 0 && ahead->constant < FR_MAX_ELEMENTS)) return false;
    if (lower && !(fr_size_is_fixed(behind) && behind->constant > 0 && behind->constant < FR_MAX_ELEMENTS))
        return false;
    p->causal = upper;
    p->lookahead = upper ? ahead->constant : 0;
    p->window = lower ? behind->constant : 0;
    return true;
}

// The mask will not be computed, so the operator checks that it would have fitted the scores.
static bool assume_fit(fr_attention_match *m, const fr_edge *mask) {
    const fr_symbolic_shape *shape = fr_symbolic_shape_of(m->symbols, mask);
    for (int axis = 0; axis < shape->rank; axis++) {
        int variable = FR_VARIABLES - shape->rank + axis;
        if (!fr_size_is(shape->dims[axis], 1) &&
            !fr_assume(m, shape->dims[axis], variable < FR_QUERY ? FR_AT_MOST : FR_EQUALS, extent_of[variable]))
            return false;
    }
    return true;
}

static bool take_band(fr_attention_match *m, const effect *e, const band *b) {
    const fr_inquiry *q = &e->inquiry;
    if (!place_band(m, b->upper == NO_THRESHOLD ? NULL : q->thresholds[b->upper],
                    b->lower == NO_THRESHOLD ? NULL : q->thresholds[b->lower]))
        return false;
    for (int i = 0; i < q->bound_count; i++) {
        const fr_bound *each = &q->bounds[i];
        if (!fr_assume(m, each->size, each->is_exact ? FR_EQUALS : FR_AT_LEAST, extent_of[each->variable]))
            return false;
    }
    // The operator adds its bias before any fill and its mask after, so only a sum may stand between two choices.
    bool has_chosen = false;
    for (int i = 0; i < m->step_count; i++) {
        const fr_mask_step *step = &m->steps[i];
        if (step->is_choice && (!e->is_understood[i] || m->addend_counts[1])) return false;
        if (e->is_understood[i] && !assume_fit(m, step->edge)) return false;
        has_chosen |= step->is_choice;
        if (e->is_understood[i]) continue;
        m->addends[has_chosen][m->addend_counts[has_chosen]++] = *step;
        m->adds_before_flags |= q->flags && i < e->steps_before_flags;
    }
    m->step_count = 0;
    for (int i = 0; i < FR_FILL_CASES; i++) m->parameters.fills[i] = b->fills[i];
    m->parameters.may_skip = false;
    m->flags = q->flags;
    m->only_1_passes = b->only_1_passes;
    return true;
}

bool fr_find_causal_mask(fr_attention_match *m) {
    // Masks that are no band together may be one without the last, which then stays a tensor.
    for (int count = m->step_count; count > 0; count--) {
        effect e = effect_of_steps(m, count);
        band b;
        fr_attention_match tried = *m;
        if (!find_band(&e, &b) || !take_band(&tried, &e, &b)) continue;
        *m = tried;
        return true;
    }
    return false;
}

// ---- Masks that stay tensors ----

static bool would_widen_scores(const fr_attention_match *m, const fr_edge *mask) {
    const fr_symbolic_shape *shape = fr_symbolic_shape_of(m->symbols, mask);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (fr_size_is(m->extents[extent_of[FR_VARIABLES - shape->rank + axis]], 1) &&
            fr_size_is_fixed(shape->dims[axis]) && !fr_size_is(shape->dims[axis], 1))
            return true;
    }
    return shape->rank == FR_UNKNOWN && !m->inputs[FR_ATTENTION_PAST_K];
}

bool fr_choose_masks(fr_attention_match *m) {
    for (int i = 0; i < m->step_count; i++) {
        const fr_mask_step *step = &m->steps[i];
        if (m->choice) return false;
        if (step->is_choice)
            m->choice = step;
        else
            m->addends[0][m->addend_counts[0]++] = *step;
    }
    if (m->choice) fr_attention_fill_all(&m->parameters, m->choice->fill.value, m->choice->fill.replaces);
    // Where no fill replaces a score, the last addend becomes the mask, which lets a kernel skip keys. But an addend
    // that the graph has before the padding stays the bias: a wholly masked row rounds differently if it comes after
    // the fill.
    bool any_replaces = m->choice;
    for (int i = 0; i < FR_FILL_CASES; i++) any_replaces |= m->parameters.fills[i].replaces;
    if (!any_replaces && m->addend_counts[0] > m->adds_before_flags && !m->addend_counts[1])
        m->addends[1][m->addend_counts[1]++] = m->addends[0][--m->addend_counts[0]];
    for (int part = 0; part < 2; part++) {
        for (int i = 0; i < m->addend_counts[part]; i++) {
            if (!m->addends[part][i].is_flat && would_widen_scores(m, m->addends[part][i].edge)) return false;
        }
    }
    return !m->choice || !would_widen_scores(m, m->choice->edge);
}

static fr_edge *emit_sum(fr_builder *b, const fr_attention_match *m, int part) {
    fr_edge *sum = NULL;
    for (int i = 0; i < m->addend_counts[part]; i++) {
        fr_edge *addend = m->addends[part][i].edge;
        if (m->addends[part][i].is_flat) {
            fr_edge *heads = fr_emit_symbolic_size(b, m->extents[FR_EXTENT_HEADS]);
            fr_edge *batch = FR_EMIT(b, OP_Div, fr_emit_size(b, addend, 0), heads);
            addend = FR_RESHAPE(b, addend, batch, heads, fr_emit_dims(b, addend, 1, FR_TO_END));
        }
        sum = i ? FR_EMIT(b, OP_Add, fr_emit_cast(b, sum, FERRULE_FLOAT32), fr_emit_cast(b, addend, FERRULE_FLOAT32))
                : addend;
    }
    return sum;
}

void fr_emit_masks(fr_builder *b, fr_attention_match *m) {
    fr_edge **in = m->inputs;
    if (m->addend_counts[0]) in[FR_ATTENTION_BIAS] = emit_sum(b, m, 0);
    in[FR_ATTENTION_MASK] = emit_sum(b, m, 1);
    if (m->choice) in[FR_ATTENTION_MASK] = m->choice->keeps ? m->choice->edge : FR_EMIT(b, OP_Not, m->choice->edge);
    if (!m->flags) return;
    if (m->only_1_passes) {
        fr_edge *one = fr_emit_scalar(b, m->flags->type.dtype, 1);
        in[FR_ATTENTION_PADDING] = FR_EMIT(b, OP_Equal, m->flags, one);
    } else {
        in[FR_ATTENTION_PADDING] = fr_emit_cast(b, m->flags, FERRULE_BOOL);
    }
}
