#include "rewrites/symbolic/sizes.h"

#include "ops/nn/emit.h"

#define MAX_ATOMS 48
#define MAX_FACTORS (2 * FR_MAX_RANK)

void fr_size_table_free(fr_size_table *table) {
    fr_arena_free(&table->arena);
    fr_map_free(&table->interned);
}

// ---- Interning ----

static const void *intern(fr_size_table *table, const int64_t *words, size_t count, const void *item, size_t bytes) {
    fr_key key = fr_key_bytes(fr_key_int((fr_key){0}, (int64_t)bytes), words, count * sizeof *words);
    void *kept = fr_map_get(&table->interned, key);
    if (kept) return kept;
    kept = fr_arena_copy(&table->arena, item, 1, bytes);
    if (kept && fr_map_put(&table->interned, key, kept)) return kept;
    table->out_of_memory = true;
    return NULL;
}

// The terms are in the order of their atoms' serial numbers.
static const fr_size *make_size(fr_size_table *table, fr_size size) {
    int64_t words[1 + 2 * FR_MAX_TERMS] = {size.constant};
    for (int i = 0; i < size.count; i++) {
        const fr_atom *atom = size.terms[i].atom;
        words[1 + 2 * i] = (int64_t)atom->serial;
        words[2 + 2 * i] = size.terms[i].factor;
        size.atoms += 1 + (atom->a ? atom->a->atoms + atom->b->atoms : 0);
        size.has_index |= atom->kind == FR_ATOM_INDEX || (atom->a && (atom->a->has_index || atom->b->has_index));
    }
    size.serial = table->interned.count;
    return size.atoms <= MAX_ATOMS ? intern(table, words, 1 + 2 * (size_t)size.count, &size, sizeof size) : NULL;
}

static const fr_size *size_of_atom(fr_size_table *table, const fr_atom *atom) {
    return atom ? make_size(table, (fr_size){.count = 1, .terms = {{atom, 1}}}) : NULL;
}

static const fr_size *make_atom(fr_size_table *table, fr_atom atom) {
    int64_t words[] = {atom.kind, atom.number, atom.edge ? (int64_t)atom.edge->id : 0,
                       atom.a ? (int64_t)atom.a->serial : 0, atom.b ? (int64_t)atom.b->serial : 0};
    atom.serial = table->interned.count;
    return size_of_atom(table, intern(table, words, FR_COUNT_OF(words), &atom, sizeof atom));
}

const fr_size *fr_size_number(fr_size_table *table, int64_t number) {
    return make_size(table, (fr_size){number});
}

const fr_size *fr_size_axis(fr_size_table *table, fr_edge *edge, int64_t axis) {
    return make_atom(table, (fr_atom){FR_ATOM_AXIS, axis, edge});
}

const fr_size *fr_size_index(fr_size_table *table, int variable) {
    return make_atom(table, (fr_atom){FR_ATOM_INDEX, variable});
}

// ---- Questions ----

const fr_atom *fr_size_atom(const fr_size *size) {
    return size && !size->constant && size->count == 1 && size->terms[0].factor == 1 ? size->terms[0].atom : NULL;
}

int64_t fr_size_factor(const fr_size *size, const fr_size *part) {
    for (int i = 0; size && i < size->count; i++) {
        if (size->terms[i].atom == fr_size_atom(part)) return size->terms[i].factor;
    }
    return 0;
}

bool fr_size_is_natural(const fr_size *size) {
    for (int i = 0; size && i < size->count; i++) {
        if (size->terms[i].factor < 0) return false;
    }
    return size && size->constant >= 0;
}

bool fr_size_at_most(fr_size_table *table, const fr_size *a, const fr_size *b) {
    if (fr_size_is_natural(fr_size_add(table, b, -1, a))) return true;
    const fr_atom *atom = fr_size_atom(a);
    // Exporters write "to the end" as the largest integer.
    if (atom && atom->kind == FR_ATOM_AXIS) return fr_size_is_fixed(b) && b->constant >= FR_MAX_ELEMENTS;
    return atom && atom->kind == FR_ATOM_MIN &&
           (fr_size_at_most(table, atom->a, b) || fr_size_at_most(table, atom->b, b));
}

bool fr_size_covers(const fr_size *whole, const fr_size *part) {
    const fr_atom *atom = fr_size_atom(whole), *parts = fr_size_atom(part);
    if (whole == part) return whole;
    if (!atom || atom->kind != FR_ATOM_BROADCAST) return false;
    if (parts && parts->kind == FR_ATOM_BROADCAST)
        return fr_size_covers(whole, parts->a) && fr_size_covers(whole, parts->b);
    return fr_size_covers(atom->a, part) || fr_size_covers(atom->b, part);
}

bool fr_size_is_zero_with(const fr_size *size, const fr_size *part) {
    if (!size || !part) return false;
    if (size == part) return true;
    if (size->constant || size->count != 1) return false;
    const fr_atom *atom = size->terms[0].atom;
    if (!part->constant && part->count == 1 && part->terms[0].atom == atom) return true;
    if (!atom->a || atom->kind == FR_ATOM_EXCESS) return false;
    return fr_size_is_zero_with(atom->a, part) || fr_size_is_zero_with(atom->b, part);
}

bool fr_size_has(const fr_size *size, bool (*test)(const fr_atom *atom, const void *context), const void *context) {
    for (int i = 0; size && i < size->count; i++) {
        const fr_atom *atom = size->terms[i].atom;
        if (test(atom, context) || fr_size_has(atom->a, test, context) || fr_size_has(atom->b, test, context))
            return true;
    }
    return false;
}

// ---- Arithmetic ----

static bool add_multiple(int64_t *sum, int64_t factor, int64_t value) {
    return !__builtin_mul_overflow(factor, value, &value) && !__builtin_add_overflow(*sum, value, sum);
}

const fr_size *fr_size_add(fr_size_table *table, const fr_size *a, int64_t factor, const fr_size *b) {
    if (!a || !b) return NULL;
    fr_size sum = {a->constant};
    if (!add_multiple(&sum.constant, factor, b->constant)) return NULL;
    for (int i = 0, j = 0; i < a->count || j < b->count;) {
        size_t left = i < a->count ? a->terms[i].atom->serial : SIZE_MAX;
        size_t right = j < b->count ? b->terms[j].atom->serial : SIZE_MAX;
        fr_term term = left <= right ? a->terms[i++] : (fr_term){b->terms[j].atom};
        if (right <= left && !add_multiple(&term.factor, factor, b->terms[j++].factor)) return NULL;
        if (!term.factor) continue;
        if (sum.count == FR_MAX_TERMS) return NULL;
        sum.terms[sum.count++] = term;
    }
    return make_size(table, sum);
}

const fr_size *fr_size_shift(fr_size_table *table, const fr_size *a, int64_t number) {
    return fr_size_add(table, a, number, fr_size_number(table, 1));
}

static const fr_size *times(fr_size_table *table, int64_t factor, const fr_size *size) {
    return fr_size_add(table, fr_size_number(table, 0), factor, size);
}

static const fr_size *symmetric(fr_size_table *table, fr_atom_kind kind, const fr_size *a, const fr_size *b) {
    if (!fr_size_is_natural(a) || !fr_size_is_natural(b)) return NULL;
    return make_atom(table, a->serial < b->serial ? (fr_atom){kind, .a = a, .b = b} : (fr_atom){kind, .a = b, .b = a});
}

static bool is_multiple_of_atom(const fr_size *size) {
    return !size->constant && size->count == 1 && size->terms[0].factor != 1;
}

static const fr_size *product(fr_size_table *table, const fr_size *a, const fr_size *b) {
    if (!a || !b) return NULL;
    if (!a->count || !b->count) return a->count ? times(table, b->constant, a) : times(table, a->constant, b);
    if (is_multiple_of_atom(a))
        return times(table, a->terms[0].factor, product(table, b, size_of_atom(table, a->terms[0].atom)));
    return is_multiple_of_atom(b) ? product(table, b, a) : symmetric(table, FR_ATOM_PRODUCT, a, b);
}

const fr_size *fr_size_combine(fr_size_table *table, fr_atom_kind kind, const fr_size *a, const fr_size *b) {
    if (!a || !b) return NULL;
    if (kind == FR_ATOM_PRODUCT) return product(table, a, b);
    if (kind == FR_ATOM_BROADCAST) {
        if (fr_size_is(a, 1) || fr_size_is(b, 1)) return fr_size_is(a, 1) ? b : a;
        if (!a->count || !b->count) return a->count ? b : a;
        return fr_size_covers(a, b) ? a : fr_size_covers(b, a) ? b : symmetric(table, kind, a, b);
    }
    if (fr_size_at_most(table, a, b)) return kind == FR_ATOM_MIN ? a : fr_size_number(table, 0);
    if (kind == FR_ATOM_MIN) return fr_size_at_most(table, b, a) ? b : symmetric(table, kind, a, b);
    const fr_size *difference = fr_size_add(table, a, -1, b);
    return fr_size_is_natural(difference) ? difference : make_atom(table, (fr_atom){kind, .a = a, .b = b});
}

typedef struct factors {
    int64_t number;
    int count;
    const fr_size *items[MAX_FACTORS];
} factors;

static bool factorise(fr_size_table *table, const fr_size *size, factors *all) {
    if (!size) return false;
    if (!size->count) return !__builtin_mul_overflow(all->number, size->constant, &all->number);
    if (is_multiple_of_atom(size)) {
        return !__builtin_mul_overflow(all->number, size->terms[0].factor, &all->number) &&
               factorise(table, size_of_atom(table, size->terms[0].atom), all);
    }
    const fr_atom *atom = fr_size_atom(size);
    if (atom && atom->kind == FR_ATOM_PRODUCT) return factorise(table, atom->a, all) && factorise(table, atom->b, all);
    if (all->count == MAX_FACTORS) return false;
    all->items[all->count++] = size;
    return true;
}

const fr_size *fr_size_ratio(fr_size_table *table, const fr_size *const *above, int above_count,
                             const fr_size *const *below, int below_count) {
    factors top = {1}, bottom = {1};
    for (int i = 0; i < above_count + below_count; i++) {
        if (!factorise(table, i < above_count ? above[i] : below[i - above_count], i < above_count ? &top : &bottom))
            return NULL;
    }
    if (bottom.number <= 0 || top.number % bottom.number) return NULL;
    for (int i = 0; i < bottom.count; i++) {
        int same = 0;
        while (same < top.count && top.items[same] != bottom.items[i]) same++;
        if (same == top.count) return NULL;
        top.items[same] = top.items[--top.count];
    }
    const fr_size *result = fr_size_number(table, top.number / bottom.number);
    for (int i = 0; i < top.count; i++) result = product(table, result, top.items[i]);
    return result;
}

const fr_size *fr_size_substitute(fr_size_table *table, const fr_size *size, const fr_atom *atom,
                                  const fr_size *value) {
    if (!size) return NULL;
    const fr_size *sum = fr_size_number(table, size->constant);
    for (int i = 0; i < size->count; i++) {
        const fr_atom *each = size->terms[i].atom;
        const fr_size *part = each == atom ? value : size_of_atom(table, each);
        if (each != atom && each->a) {
            part = fr_size_combine(table, each->kind, fr_size_substitute(table, each->a, atom, value),
                                   fr_size_substitute(table, each->b, atom, value));
        }
        sum = fr_size_add(table, sum, size->terms[i].factor, part);
    }
    return sum;
}

// ---- Emitting ----

static fr_edge *emit_atom(fr_builder *b, const fr_atom *atom) {
    if (atom->kind == FR_ATOM_AXIS) return fr_emit_size(b, atom->edge, (int)atom->number);
    fr_edge *x = fr_emit_symbolic_size(b, atom->a), *y = fr_emit_symbolic_size(b, atom->b);
    switch (atom->kind) {
    case FR_ATOM_MIN: return FR_EMIT(b, OP_Min, x, y);
    case FR_ATOM_PRODUCT: return FR_EMIT(b, OP_Mul, x, y);
    case FR_ATOM_EXCESS: return FR_EMIT(b, OP_Sub, x, FR_EMIT(b, OP_Min, x, y));
    default: {
        fr_edge *one = FR_INTS(b, 1);
        return FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Equal, x, one), y, x);
    }
    }
}

fr_edge *fr_emit_symbolic_size(fr_builder *b, const fr_size *size) {
    if (!size && !b->status) b->status = fr_out_of_memory(); // callers have ruled out every other cause
    if (!size) return NULL;
    fr_edge *sum = size->constant || !size->count ? FR_INTS(b, size->constant) : NULL;
    for (int i = 0; i < size->count; i++) {
        fr_edge *term = emit_atom(b, size->terms[i].atom);
        if (size->terms[i].factor != 1) term = FR_EMIT(b, OP_Mul, term, FR_INTS(b, size->terms[i].factor));
        sum = fr_emit_add_optional(b, term, sum);
    }
    return sum;
}
