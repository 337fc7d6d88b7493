// Conversions between element types.
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

#include "ops/builder.h"
#include "ops/loops.h"
#include "ops/rules.h"

#define CASTABLE (FR_REALS | FR_STRINGS)

enum { ROUND_UP, ROUND_DOWN, ROUND_NEAREST };

// How reals are written to the output.
typedef struct rounding {
    bool saturate;
    bool infinity_is_nan; // before opset 24, in the float8 types that have no negative zero
    int mode;             // for float8_e8m0
} rounding;

static bool has_no_negative_zero(ferrule_dtype dtype) {
    return dtype == FERRULE_FLOAT8_E4M3FNUZ || dtype == FERRULE_FLOAT8_E5M2FNUZ;
}

static fr_status rounding_of(const fr_node *node, ferrule_dtype to, rounding *rule) {
    rule->saturate = ferrule_node_int(node, "saturate", 1);
    rule->infinity_is_nan = node->opset < 24 && has_no_negative_zero(to);
    return fr_choice_attribute(node, "round_mode", (const char *[]){"up", "down", "nearest", NULL}, &rule->mode);
}

static double round_to_power_of_two(double value, int mode) {
    if (mode == ROUND_NEAREST || value == 0 || !isfinite(value)) return value;
    double below = ldexp(1, ilogb(value));
    return mode == ROUND_UP && below < fabs(value) ? 2 * below : below;
}

// The standard leaves a real that is out of range undefined. Its tests have 0 for the integers narrower than a byte.
static void store_narrow_integers(const fr_tensor *to, int64_t first, int64_t count, const double *values) {
    double range = 1 << fr_dtype_bits(to->dtype), lowest = fr_dtype_is_signed(to->dtype) ? -range / 2 : 0;
    for (int64_t i = 0; i < count; i++)
        fr_set_real(to, first + i, values[i] > lowest - 1 && values[i] < lowest + range ? values[i] : 0);
}

static void store_rounded(const fr_tensor *to, const rounding *rule, int64_t first, int64_t count,
                          const double *values) {
    if (fr_dtype_is_integer(to->dtype) && fr_dtype_bits(to->dtype) < 8) {
        store_narrow_integers(to, first, count, values);
        return;
    }
    if (!fr_dtype_in(to->dtype, FR_FLOAT8S | FERRULE_BIT(FERRULE_FLOAT8_E8M0))) {
        fr_store_reals(to, first, count, values);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        double value = to->dtype == FERRULE_FLOAT8_E8M0 ? round_to_power_of_two(values[i], rule->mode) : values[i];
        if (rule->infinity_is_nan && isinf(value)) value = NAN;
        if (rule->saturate)
            fr_set_real(to, first + i, value);
        else
            fr_set_real_unsaturated(to, first + i, value);
    }
}

static fr_status cast_numbers(fr_call *call, const rounding *rule) {
    const fr_tensor *from = call->in[0], *to = &call->out[0];
    // Integers are converted straight to float32, because going through double would round twice.
    bool as_ints = !fr_dtype_is_float(from->dtype) &&
                   (!fr_dtype_is_float(to->dtype) || (to->dtype == FERRULE_FLOAT32 && from->dtype != FERRULE_UINT64));
    int64_t count = fr_shape_count(&from->shape);
    for (int64_t first = 0; first < count; first += FR_RUN) {
        int64_t length = fr_min(FR_RUN, count - first);
        if (as_ints) {
            int64_t values[FR_RUN];
            fr_load_ints(from, first, 1, length, values);
            fr_store_ints(to, first, length, values);
        } else {
            double values[FR_RUN];
            fr_load_reals(from, first, 1, length, values);
            store_rounded(to, rule, first, length, values);
        }
    }
    return NULL;
}

static fr_string format_integer(uint64_t magnitude, bool is_negative, fr_arena *arena) {
    char digits[sizeof "18446744073709551615"], *end = digits + sizeof digits, *first = end;
    do *--first = (char)('0' + magnitude % 10);
    while (magnitude /= 10);
    if (is_negative) *--first = '-';
    return (fr_string){fr_arena_string(arena, first, (size_t)(end - first)), (size_t)(end - first)};
}

// The bytes are NULL if there is no memory.
static fr_string format_number(const fr_tensor *from, int64_t index, fr_arena *arena) {
    if (!fr_dtype_is_float(from->dtype)) {
        int64_t whole = fr_get_int(from, index);
        bool is_negative = whole < 0 && from->dtype != FERRULE_UINT64;
        return format_integer(is_negative ? -(uint64_t)whole : (uint64_t)whole, is_negative, arena);
    }
    double value = fr_get_real(from, index);
    const char *text = isfinite(value) ? fr_arena_format(arena, "%.8g", value)
                       : isnan(value)  ? "NaN"
                       : value > 0     ? "INF"
                                       : "-INF";
    return (fr_string){text, text ? strlen(text) : 0};
}

static fr_status cast_to_strings(fr_call *call) {
    fr_string *strings = call->out[0].data;
    for (int64_t i = 0, count = fr_shape_count(&call->in[0]->shape); i < count; i++) {
        strings[i] = format_number(call->in[0], i, call->scratch);
        FR_NEED(strings[i].bytes);
    }
    return NULL;
}

// Reads a decimal such as "-12.5" that has at most 15 digits. Its digits and its power of ten are both exact in a
// double, so their quotient is rounded correctly. Returns false for any other text.
static bool parse_short_decimal(fr_string text, double *value, bool *has_point) {
    enum { MOST_DIGITS = 15 };
    bool is_negative = text.length && text.bytes[0] == '-';
    int64_t digits = 0, divisor = 1;
    int count = 0;
    *has_point = false;
    for (size_t at = is_negative; at < text.length; at++) {
        char c = text.bytes[at];
        if (c == '.' && !*has_point) {
            *has_point = true;
            continue;
        }
        if (c < '0' || c > '9' || ++count > MOST_DIGITS) return false;
        digits = 10 * digits + (c - '0');
        if (*has_point) divisor *= 10;
    }
    *value = (is_negative ? -(double)digits : (double)digits) / (double)divisor;
    return count > 0;
}

static bool only_spaces(const char *text) {
    return text[strspn(text, " \t\r\n")] == '\0';
}

static fr_status parse_number(const char *text, const fr_tensor *to, const rounding *rule, int64_t index) {
    char *end = NULL;
    if (fr_dtype_is_integer(to->dtype)) {
        errno = 0;
        int64_t whole = to->dtype == FERRULE_UINT64 ? (int64_t)strtoull(text, &end, 10) : strtoll(text, &end, 10);
        FR_CHECK_INPUT(errno != ERANGE, "'%.60s' is too large for %s", text, ferrule_dtype_name(to->dtype));
        fr_set_int(to, index, whole);
        if (end != text && only_spaces(end)) return NULL;
    }
    double value = strtod(text, &end);
    FR_CHECK_INPUT(end != text && only_spaces(end), "'%.60s' is not a number", text);
    store_rounded(to, rule, index, 1, &value);
    return NULL;
}

static fr_status cast_from_strings(fr_call *call, const rounding *rule) {
    const fr_string *strings = call->in[0]->data;
    const fr_tensor *to = &call->out[0];
    bool to_integers = fr_dtype_is_integer(to->dtype);
    for (int64_t i = 0, count = fr_shape_count(&to->shape); i < count; i++) {
        double value;
        bool has_point;
        if (!parse_short_decimal(strings[i], &value, &has_point)) {
            const char *text = fr_arena_string(call->scratch, strings[i].bytes, strings[i].length);
            FR_NEED(text);
            FR_TRY(parse_number(text, to, rule, i));
        } else if (to_integers && !has_point) {
            fr_set_int(to, i, (int64_t)value);
        } else {
            store_rounded(to, rule, i, 1, &value);
        }
    }
    return NULL;
}

static fr_status cast_evaluate(fr_call *call) {
    ferrule_dtype from = call->in[0]->dtype, to = call->out[0].dtype;
    if (from == to) return fr_evaluate_copy(call);
    rounding rule;
    FR_TRY(rounding_of(call->node, to, &rule));
    if (from != FERRULE_STRING && to != FERRULE_STRING) return cast_numbers(call, &rule);

    // The decimal point must not follow the application's locale.
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    FR_NEED(plain);
    locale_t previous = uselocale(plain);
    fr_status status = to == FERRULE_STRING ? cast_to_strings(call) : cast_from_strings(call, &rule);
    uselocale(previous);
    freelocale(plain);
    return status;
}

static fr_status cast_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype to = fr_input_dtype(node, 1);
    if (!fr_node_input(node, 1)) FR_TRY(fr_dtype_attribute(node, "to", FERRULE_UNDEFINED, CASTABLE, &to));
    fr_set_output_dtype(node, 0, to);
    FR_TRY(rounding_of(node, to, &(rounding){0}));
    FR_TRY(fr_expect_dtype(node, 0, CASTABLE));
    return fr_expect_dtype(node, 1, CASTABLE);
}

// CastLike is expanded to Cast, which does not depend on the second input and so folds if the first is constant.
static fr_status cast_like_expand(fr_builder *builder, fr_node *node) {
    for (int i = 0; i < node->attribute_count; i++) fr_with_attribute(builder, &node->attributes[i]);
    fr_with_int(builder, "to", fr_input_dtype(node, 1));
    fr_node *cast = fr_emit_node(builder, OP_Cast, node->inputs, 1, 1);
    if (!cast) return NULL;
    cast->opset = node->opset;
    fr_emit_result(builder, node, 0, cast->outputs[0]);
    return NULL;
}

static fr_status bit_cast_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype from = fr_input_dtype(node, 0), to;
    FR_TRY(fr_dtype_attribute(node, "to", FERRULE_UNDEFINED, FR_ANY_DTYPE & ~FR_STRINGS, &to));
    FR_TRY(fr_expect_dtype(node, 0, FR_ANY_DTYPE & ~FR_STRINGS));
    FR_CHECK_MODEL(from == FERRULE_UNDEFINED || fr_dtype_bits(from) == fr_dtype_bits(to), "%s and %s differ in width",
                   ferrule_dtype_name(from), ferrule_dtype_name(to));
    fr_set_output_dtype(node, 0, to);
    return NULL;
}

static bool gives_no_negative_zero(const fr_node *node) {
    return fr_node_output(node, 0) && has_no_negative_zero(node->outputs[0]->type.dtype);
}

FR_OPERATOR(Cast, 6, FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .types = cast_types, .shapes = fr_shapes_like_input,
            .evaluate = cast_evaluate,
            FR_ATTRIBUTES({"to", ATTR_INT}, {"saturate", ATTR_SWITCH, .since = 19},
                          {"round_mode", ATTR_STRING, .since = 24}),
            FR_HISTORY({9, FR_EXTENDED}, {24, FR_REDEFINED, .only_if = gives_no_negative_zero}));
FR_OPERATOR(CastLike, 15, FR_INPUTS(2, 2), .flags = FR_OP_EXACT_TYPES, .types = cast_types,
            .shapes = fr_shapes_like_input, .evaluate = cast_evaluate, .expand = cast_like_expand,
            FR_ATTRIBUTES({"saturate", ATTR_SWITCH, .since = 19}, {"round_mode", ATTR_STRING, .since = 24}),
            FR_HISTORY({24, FR_REDEFINED, .only_if = gives_no_negative_zero}));
FR_OPERATOR(BitCast, 26, FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE | FR_OP_EXACT_TYPES, .types = bit_cast_types,
            .shapes = fr_shapes_like_input, .evaluate = fr_evaluate_copy, FR_ATTRIBUTES({"to", ATTR_INT}));
