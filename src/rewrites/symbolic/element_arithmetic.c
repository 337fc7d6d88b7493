// Element-wise operators on symbolic sizes, and on tables of cases.
#include <math.h>

#include "graph/element.h"
#include "ops/rules.h"
#include "rewrites/symbolic/elements.h"

#define LARGEST_EXACT_INTEGER 0x1p24 // in a float

typedef struct cell {
    fr_cell_kind kind;
    double number;
} cell;

static const cell unknown;

static cell number(double value) {
    return isnan(value) ? unknown : (cell){FR_CELL_NUMBER, value};
}

static bool is(cell x, double value) {
    return x.kind == FR_CELL_NUMBER && x.number == value;
}

static cell rounded(cell x, ferrule_dtype dtype) {
    if (x.kind != FR_CELL_NUMBER) return x;
    if (dtype == FERRULE_BOOL) return number(x.number != 0);
    if (dtype == FERRULE_FLOAT32) return number((float)x.number);
    if (dtype == FERRULE_FLOAT16) return number(fr_float16_to_float(fr_float_to_float16((float)x.number)));
    if (fr_dtype_in(dtype, FR_INDICES) && fabs(x.number) <= LARGEST_EXACT_INTEGER) return number(trunc(x.number));
    return dtype == FERRULE_UINT8 && (is(x, 0) || is(x, 1)) ? x : unknown;
}

static void set_cell(fr_element *table, int at, cell x) {
    table->kinds[at] = (uint8_t)x.kind;
    table->numbers[at] = (float)x.number;
}

static cell cell_at(const fr_element *table, int at) {
    return (cell){table->kinds[at], table->numbers[at]};
}

static bool fill(fr_element *table, cell x) {
    table->size = NULL;
    for (int at = 0; at < FR_CASES; at++) set_cell(table, at, x);
    return x.kind != FR_CELL_UNKNOWN;
}

bool fr_element_tabulate(fr_element *element) {
    if (!element->size) return true;
    return fr_size_is_fixed(element->size) &&
           fill(element, rounded(number((double)element->size->constant), FERRULE_INT64));
}

bool fr_element_of_number(fr_inquiry *inquiry, double value, ferrule_dtype dtype, fr_element *element) {
    cell x = rounded(number(value), dtype);
    if (fr_dtype_is_float(dtype) || x.kind != FR_CELL_NUMBER) return fill(element, x);
    return (element->size = fr_size_number(&inquiry->symbols->table, (int64_t)x.number));
}

// ---- Comparing sizes ----

bool fr_element_not_positive(fr_inquiry *inquiry, const fr_size *difference, fr_element *result) {
    fr_size_table *table = &inquiry->symbols->table;
    const fr_size *key = inquiry->variables[FR_KEY], *zero = fr_size_number(table, 0);
    if (fr_size_at_most(table, difference, zero)) return fr_element_of_number(inquiry, 1, FERRULE_BOOL, result);
    if (fr_size_is_natural(fr_size_shift(table, difference, -1)))
        return fr_element_of_number(inquiry, 0, FERRULE_BOOL, result);
    int64_t sign = fr_size_factor(difference, key);
    if (sign != 1 && sign != -1) return false;

    // The difference is sign * (key - query - threshold), and a >= t is the opposite of a <= t - 1.
    const fr_size *distance = fr_size_add(table, key, -1, inquiry->variables[FR_QUERY]);
    const fr_size *threshold = fr_size_shift(table, fr_size_add(table, distance, -sign, difference), -(sign < 0));
    if (!threshold || threshold->has_index) return false;
    int bit = 0;
    while (bit < inquiry->threshold_count && inquiry->thresholds[bit] != threshold) bit++;
    if (bit == FR_MAX_THRESHOLDS) return false;
    if (bit == inquiry->threshold_count) inquiry->thresholds[inquiry->threshold_count++] = threshold;
    result->size = NULL;
    for (int at = 0; at < FR_CASES; at++) set_cell(result, at, number((at >> bit & 1) == (sign > 0)));
    return true;
}

static bool sizes_equal(fr_inquiry *inquiry, const fr_size *a, const fr_size *b, fr_element *result) {
    fr_size_table *table = &inquiry->symbols->table;
    bool differ =
        fr_size_at_most(table, fr_size_shift(table, a, 1), b) || fr_size_at_most(table, fr_size_shift(table, b, 1), a);
    return (a == b || differ) && fr_element_of_number(inquiry, a == b, FERRULE_BOOL, result);
}

// ---- Sizes ----

static const fr_size *size_arithmetic(fr_size_table *table, fr_opcode op, const fr_size *a, const fr_size *b) {
    switch (op) {
    case OP_Cast: return a;
    case OP_Abs: return fr_size_is_natural(a) ? a : fr_size_is_fixed(a) ? size_arithmetic(table, OP_Neg, a, b) : NULL;
    case OP_Neg: return fr_size_add(table, fr_size_number(table, 0), -1, a);
    case OP_Add: return fr_size_add(table, a, 1, b);
    case OP_Sub: return fr_size_add(table, a, -1, b);
    case OP_Mul: return fr_size_combine(table, FR_ATOM_PRODUCT, a, b);
    case OP_Min: return fr_size_combine(table, FR_ATOM_MIN, a, b);
    case OP_Max: return fr_size_add(table, b, 1, fr_size_combine(table, FR_ATOM_EXCESS, a, b));
    case OP_Div:
        if (!fr_size_is_fixed(b) || b->constant <= 0) return NULL;
        return fr_size_is_fixed(a) ? fr_size_number(table, a->constant / b->constant)
                                   : fr_size_ratio(table, &a, 1, &b, 1);
    default: return NULL;
    }
}

static bool apply_to_sizes(fr_inquiry *inquiry, fr_opcode op, const fr_size *a, const fr_size *b, ferrule_dtype dtype,
                           fr_element *result) {
    fr_size_table *table = &inquiry->symbols->table;
    if (op == OP_Equal) return sizes_equal(inquiry, a, b, result);
    if (op == OP_Less || op == OP_LessOrEqual)
        return fr_element_not_positive(inquiry, fr_size_shift(table, fr_size_add(table, a, -1, b), op == OP_Less),
                                       result);
    if (op == OP_Greater || op == OP_GreaterOrEqual)
        return apply_to_sizes(inquiry, op == OP_Greater ? OP_Less : OP_LessOrEqual, b, a, dtype, result);
    const fr_size *size = result->size = fr_dtype_in(dtype, FR_INDICES) ? size_arithmetic(table, op, a, b) : NULL;
    if (!size || dtype == FERRULE_INT64) return size;
    // Only what is a small step from a length is taken not to wrap round in 32 bits.
    bool is_small = fabs((double)size->constant) <= LARGEST_EXACT_INTEGER;
    for (int i = 0; i < size->count; i++) is_small &= size->terms[i].factor == 1 || size->terms[i].factor == -1;
    return is_small;
}

// ---- Tables ----

static cell arithmetic(fr_opcode op, double a, double b) {
    switch (op) {
    case OP_Cast: return number(a);
    case OP_Neg: return number(-a);
    case OP_Abs: return number(fabs(a));
    case OP_Sqrt: return number(sqrt(a));
    case OP_Reciprocal: return number(1 / a);
    case OP_Not: return number(a == 0);
    case OP_Add: return number(a + b);
    case OP_Sub: return number(a - b);
    case OP_Mul: return number(a * b);
    case OP_Div: return number(a / b);
    case OP_Pow: return number(pow(a, b));
    case OP_Min: return number(fmin(a, b));
    case OP_Max: return number(fmax(a, b));
    case OP_And: return number(a != 0 && b != 0);
    case OP_Or: return number(a != 0 || b != 0);
    case OP_Xor: return number((a != 0) != (b != 0));
    case OP_Equal: return number(a == b);
    case OP_Less: return number(a < b);
    case OP_LessOrEqual: return number(a <= b);
    case OP_Greater: return number(a > b);
    case OP_GreaterOrEqual: return number(a >= b);
    default: return unknown;
    }
}

// One of the operands is an integer other than 0 and 1, perhaps as a float.
static cell with_other_flag(fr_opcode op, cell a, cell b, ferrule_dtype dtype) {
    cell flag = {FR_CELL_NOT_0_OR_1}, partner = a.kind == FR_CELL_NOT_0_OR_1 ? b : a;
    bool is_wide = dtype == FERRULE_INT64 || dtype == FERRULE_FLOAT32 || dtype == FERRULE_FLOAT16;
    if (op == OP_Cast) return dtype == FERRULE_BOOL ? number(1) : is_wide ? flag : unknown;
    if (op == OP_Equal) return is(partner, 0) || is(partner, 1) ? number(0) : unknown;
    return (op == OP_Add && is(partner, 0)) || (op == OP_Sub && is(a, 1)) ? flag : unknown;
}

static cell apply_to_cells(fr_opcode op, const cell *in, int count, ferrule_dtype dtype) {
    cell a = in[0], b = in[count > 1];
    if (op == OP_Where) {
        if (a.kind == FR_CELL_NUMBER) return a.number != 0 ? b : in[2];
        return b.kind == FR_CELL_NUMBER && is(in[2], b.number) ? b : unknown;
    }
    if (a.kind == FR_CELL_NUMBER && b.kind == FR_CELL_NUMBER) return rounded(arithmetic(op, a.number, b.number), dtype);
    if (op == OP_And && (is(a, 0) || is(b, 0))) return number(0);
    if (op == OP_Or && (is(a, 1) || is(b, 1))) return number(1);
    return a.kind == FR_CELL_UNKNOWN || b.kind == FR_CELL_UNKNOWN ? unknown : with_other_flag(op, a, b, dtype);
}

bool fr_element_apply(fr_inquiry *inquiry, fr_opcode op, fr_element *in, int count, ferrule_dtype dtype,
                      fr_element *result) {
    if (op == OP_Where && fr_size_is_fixed(in[0].size)) {
        *result = in[in[0].size->constant ? 1 : 2];
        return true;
    }
    if (count != (op == OP_Where ? 3 : count > 1 || op == OP_Min || op == OP_Max ? 2 : 1)) return false;
    const fr_size *a = in[0].size, *b = in[count > 1].size;
    if (op != OP_Where && a && b && apply_to_sizes(inquiry, op, a, b, dtype, result)) return true;
    for (int i = 0; i < count; i++) {
        if (!fr_element_tabulate(&in[i])) return false;
    }
    bool is_uniform = true, any_known = false;
    result->size = NULL;
    for (int at = 0; at < FR_CASES; at++) {
        cell operands[3] = {0};
        for (int i = 0; i < count; i++) operands[i] = cell_at(&in[i], at);
        set_cell(result, at, apply_to_cells(op, operands, count, dtype));
        is_uniform &= is(cell_at(result, at), result->numbers[0]);
        any_known |= result->kinds[at] != FR_CELL_UNKNOWN;
    }
    return is_uniform ? fr_element_of_number(inquiry, result->numbers[0], dtype, result) : any_known;
}

bool fr_element_choose(fr_inquiry *inquiry, const fr_size *difference, fr_element in[3], ferrule_dtype dtype,
                       fr_element *result) {
    in[2] = in[1];
    in[1] = in[0];
    return fr_element_not_positive(inquiry, difference, &in[0]) &&
           fr_element_apply(inquiry, OP_Where, in, 3, dtype, result);
}
