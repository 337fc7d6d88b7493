// What a match takes for granted of sizes, as the operator's ASSUMED input.
#include "ops/nn/emit.h"
#include "rewrites/attention/match.h"

bool fr_assume(fr_attention_match *m, const fr_size *size, fr_attention_relation relation, fr_attention_extent extent) {
    for (int i = 0; i < m->assumption_count; i++) {
        const fr_assumption *old = &m->assumptions[i];
        if (old->size == size && old->extent == extent && old->relation == relation) return true;
    }
    if (!size || m->assumption_count == FR_MAX_ASSUMPTIONS) return false;
    m->assumptions[m->assumption_count++] = (fr_assumption){size, relation, extent};
    return true;
}

static bool holds(fr_size_table *table, const fr_size *size, fr_attention_relation relation, const fr_size *extent) {
    if (relation == FR_EQUALS) return size == extent;
    return relation == FR_AT_MOST ? fr_size_at_most(table, size, extent) || fr_size_covers(extent, size)
                                  : fr_size_at_most(table, extent, size);
}

static bool is_own_length(const fr_atom *atom, const void *context) {
    const fr_attention_match *m = context;
    return atom->edge && atom->number == 2 &&
           (atom->edge == m->inputs[FR_ATTENTION_PAST_K] || atom->edge == m->inputs[FR_ATTENTION_PAST_V]);
}

static const fr_size *with_past(const fr_attention_match *m, const fr_size *size, const fr_size *past) {
    const fr_size *restated = size;
    for (int i = 0; past && i < 2; i++) {
        const fr_atom *own = fr_size_atom(fr_axis_size(m->symbols, m->inputs[FR_ATTENTION_PAST_K + i], 2));
        if (own) restated = fr_size_substitute(&m->symbols->table, restated, own, past);
    }
    return restated ? restated : size;
}

// Once the past is assumed to be as long as another layer's, the rest are written in terms of that one, so that all
// layers share them.
bool fr_settle_assumptions(fr_attention_match *m) {
    fr_size_table *table = &m->symbols->table;
    const fr_size *past = NULL;
    for (int i = 0; i < m->assumption_count; i++) {
        const fr_assumption *each = &m->assumptions[i];
        if (each->extent == FR_EXTENT_PAST && !fr_size_has(each->size, is_own_length, m)) past = each->size;
    }
    int count = m->assumption_count;
    m->assumption_count = 0;
    for (int i = 0; i < count; i++) {
        fr_assumption each = m->assumptions[i];
        const fr_size *size = with_past(m, each.size, past), *extent = m->extents[each.extent];
        if (each.extent != FR_EXTENT_PAST) extent = with_past(m, extent, past);
        if (holds(table, size, each.relation, extent)) continue;
        if (fr_size_is_fixed(fr_size_add(table, size, -1, extent))) return false;
        fr_assume(m, size, each.relation, each.extent);
    }
    return true;
}

fr_edge *fr_emit_assumptions(fr_builder *b, const fr_attention_match *m) {
    fr_edge *parts[2 * FR_MAX_ASSUMPTIONS];
    for (int i = 0, part = 0; i < m->assumption_count; i++) {
        parts[part++] = fr_emit_symbolic_size(b, m->assumptions[i].size);
        parts[part++] = FR_INTS(b, m->assumptions[i].relation, m->assumptions[i].extent);
    }
    return m->assumption_count ? fr_emit_concat(b, 0, parts, 2 * m->assumption_count) : NULL;
}
