// What one element of an edge is, found by following its index back through the nodes that make it.
//
// The index may hold variables, which stand for any place in attention's scores. The answer is then either a symbolic
// size, or a table with a number for each *case*. A case says how `key - query` compares with each of a few thresholds,
// and what a padding mask holds for the key. A causal mask gives the same table however it is spelled:
//
//     Where(And(LessOrEqual(Range(0, P + S), Range(P, P + S)[:, None]), Cast(padding)), 0, -inf)
//
//                              padding is 0      is 1      is something else
//     key - query <= P         -inf              0         0
//     key - query > P          -inf              -inf      -inf
#ifndef FR_REWRITES_SYMBOLIC_ELEMENTS_H
#define FR_REWRITES_SYMBOLIC_ELEMENTS_H

#include "rewrites/symbolic/shapes.h"

enum fr_variable { FR_ROW, FR_HEAD, FR_QUERY, FR_KEY, FR_VARIABLES };
enum fr_flag_class { FR_FLAG_0, FR_FLAG_1, FR_FLAG_OTHER, FR_FLAG_CLASSES };

// Case c has the flag class c / FR_COMPARISONS, and its bit t says whether key - query <= thresholds[t].
#define FR_MAX_THRESHOLDS 4
#define FR_COMPARISONS (1 << FR_MAX_THRESHOLDS)
#define FR_CASES (FR_FLAG_CLASSES * FR_COMPARISONS)
#define FR_MAX_BOUNDS 16
#define FR_MAX_INQUIRY_STEPS 4096

typedef enum fr_cell_kind { FR_CELL_UNKNOWN, FR_CELL_NUMBER, FR_CELL_NOT_0_OR_1 } fr_cell_kind;

typedef struct fr_element {
    const fr_size *size; // if not NULL, the table is unused
    uint8_t kinds[FR_CASES];
    float numbers[FR_CASES]; // never NaN
} fr_element;

// A size that must be at least the number of values that a variable takes.
typedef struct fr_bound {
    const fr_size *size;
    int variable;
    bool is_exact; // it must be just that number
} fr_bound;

// What the answers so far are in terms of, and what they hold under. Copying it saves its state.
typedef struct fr_inquiry {
    fr_symbols *symbols;
    const fr_size *variables[FR_VARIABLES]; // an index atom each, or 0 for an axis whose size is 1
    const fr_size *thresholds[FR_MAX_THRESHOLDS];
    int threshold_count;
    fr_edge *flags; // the padding mask: integers or bools, which are read at [row, key]
    fr_bound bounds[FR_MAX_BOUNDS];
    int bound_count;
    int depth, steps;
} fr_inquiry;

// The element at `index`, which has `rank` axes and is broadcast to the edge's shape, as a table. False if it cannot be
// told; the inquiry may have changed even so.
bool fr_table_at(fr_inquiry *inquiry, fr_edge *edge, const fr_size *const *index, int rank, fr_element *table);
// An element of a vector of integers, or the one element of a scalar. NULL if it is not known.
const fr_size *fr_integer_at(fr_symbols *symbols, fr_edge *edge, int64_t index);
// Whether the edge has one element, whose value follows from constants and fixed sizes.
bool fr_fixed_scalar(fr_symbols *symbols, fr_edge *edge, float *value);

// ---- Within this folder. Each returns false if the result cannot be told. ----

bool fr_element_of_number(fr_inquiry *inquiry, double number, ferrule_dtype dtype, fr_element *element);
// Turns a fixed size into a table. False for any other size.
bool fr_element_tabulate(fr_element *element);
// Whether `difference` is at most 0.
bool fr_element_not_positive(fr_inquiry *inquiry, const fr_size *difference, fr_element *result);
// An element-wise operator of up to three operands, which it may change.
bool fr_element_apply(fr_inquiry *inquiry, fr_opcode op, fr_element *in, int count, ferrule_dtype dtype,
                      fr_element *result);
// `in[0]` where `difference` is at most 0, and else `in[1]`. It changes `in`.
bool fr_element_choose(fr_inquiry *inquiry, const fr_size *difference, fr_element in[3], ferrule_dtype dtype,
                       fr_element *result);
bool fr_constant_at(fr_inquiry *q, const fr_weight *weight, const fr_size *const *at, fr_element *out);
// Any element of a ConstantOfShape.
bool fr_filled_at(fr_inquiry *q, const fr_node *node, fr_element *out);

#endif
