// Whole numbers that are written in terms of sizes which are not known yet, such as "axis 2 of the past, plus axis 1 of
// the tokens". They let a rewrite prove something for every shape that the model can run with.
//
// A size is a constant plus a few multiples of atoms, and no atom is negative. Sizes are interned, so two that are the
// same sum are the same pointer. NULL is a number that cannot be written so; every function takes it and passes it on.
#ifndef FR_REWRITES_SYMBOLIC_SIZES_H
#define FR_REWRITES_SYMBOLIC_SIZES_H

#include "base/map.h"
#include "ops/builder.h"

#define FR_MAX_TERMS 6

typedef struct fr_size fr_size;

typedef enum fr_atom_kind {
    FR_ATOM_AXIS,      // the size of axis `number` of `edge`
    FR_ATOM_INDEX,     // variable `number`, which runs along an axis
    FR_ATOM_MIN,       // min(a, b)
    FR_ATOM_EXCESS,    // max(a - b, 0)
    FR_ATOM_BROADCAST, // the size that a and b broadcast to
    FR_ATOM_PRODUCT,   // a * b
} fr_atom_kind;

typedef struct fr_atom {
    fr_atom_kind kind;
    int64_t number;
    fr_edge *edge;
    const fr_size *a, *b;
    size_t serial;
} fr_atom;

typedef struct fr_term {
    const fr_atom *atom;
    int64_t factor; // not 0
} fr_term;

struct fr_size {
    int64_t constant;
    int count;
    fr_term terms[FR_MAX_TERMS];
    int atoms; // in all, however deep they lie. It is limited, which bounds every walk over a size
    bool has_index;
    size_t serial;
};

// Owns sizes. A zeroed struct is an empty table. Once memory has run out, no conclusion is to be trusted.
typedef struct fr_size_table {
    fr_arena arena;
    fr_map interned;
    bool out_of_memory;
} fr_size_table;

void fr_size_table_free(fr_size_table *table);

const fr_size *fr_size_number(fr_size_table *table, int64_t number);
const fr_size *fr_size_axis(fr_size_table *table, fr_edge *edge, int64_t axis);
const fr_size *fr_size_index(fr_size_table *table, int variable);
// a + factor * b.
const fr_size *fr_size_add(fr_size_table *table, const fr_size *a, int64_t factor, const fr_size *b);
const fr_size *fr_size_shift(fr_size_table *table, const fr_size *a, int64_t number);
// One of the last four kinds of atom, simplified where that is possible.
const fr_size *fr_size_combine(fr_size_table *table, fr_atom_kind kind, const fr_size *a, const fr_size *b);
// The product of `above` over that of `below`, if each factor of the second cancels one of the first.
const fr_size *fr_size_ratio(fr_size_table *table, const fr_size *const *above, int above_count,
                             const fr_size *const *below, int below_count);
const fr_size *fr_size_substitute(fr_size_table *table, const fr_size *size, const fr_atom *atom, const fr_size *value);

// The atom, if the size is just that.
const fr_atom *fr_size_atom(const fr_size *size);
// The multiple of `part`, which is an atom, in the size.
int64_t fr_size_factor(const fr_size *size, const fr_size *part);
// These answer true only with proof.
bool fr_size_is_natural(const fr_size *size); // not negative
bool fr_size_at_most(fr_size_table *table, const fr_size *a, const fr_size *b);
bool fr_size_is_zero_with(const fr_size *size, const fr_size *part); // the size is 0 whenever `part` is
// Whether `whole` is `part`, or what `part` and other sizes broadcast to.
bool fr_size_covers(const fr_size *whole, const fr_size *part);
// Whether `test` holds for any atom in the size, however deep.
bool fr_size_has(const fr_size *size, bool (*test)(const fr_atom *atom, const void *context), const void *context);

// Emits the arithmetic on shapes that gives a size without indices, as a vector of one int64.
fr_edge *fr_emit_symbolic_size(fr_builder *b, const fr_size *size);

static inline bool fr_size_is_fixed(const fr_size *size) {
    return size && !size->count;
}

static inline bool fr_size_is(const fr_size *size, int64_t number) {
    return fr_size_is_fixed(size) && size->constant == number;
}

#endif
