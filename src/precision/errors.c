#include "precision/errors.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "graph/element.h"

// Masks fill with -10000 or less. Elements of at least this size are taken for fills if the others are FILL_GAP times
// smaller.
#define SMALLEST_FILL 5000.0
#define FILL_GAP 100.0

// ---- Differences ----

static double real_at(const fr_tensor *tensor, int64_t index) {
    return tensor->dtype == FERRULE_FLOAT32 ? ((const float *)tensor->data)[index] : fr_get_real(tensor, index);
}

static bool is_float_tensor(const ferrule_value *value) {
    return value->kind == FERRULE_TENSOR && fr_dtype_is_float(value->tensor.dtype);
}

fr_output_kind fr_output_kind_of(const ferrule_value *expected) {
    fr_output_kind kind = FR_OUTPUT_NO_FLOATS;
    for (size_t i = 0; i < expected->item_count; i++) {
        fr_output_kind item = fr_output_kind_of(expected->items[i]);
        if (item > kind) kind = item;
    }
    int64_t count = is_float_tensor(expected) ? fr_shape_count(&expected->tensor.shape) : 0;
    if (count) kind = FR_OUTPUT_NO_SCALE;
    for (int64_t i = 0; i < count; i++) {
        double value = real_at(&expected->tensor, i);
        if (isnan(value)) return FR_OUTPUT_HAS_NAN;
        if (value != 0 && isfinite(value)) kind = FR_OUTPUT_COMPARABLE;
    }
    return kind;
}

// Sums of squares, in units of 2^exponent so that they neither overflow nor underflow.
typedef struct sums {
    int exponent;
    double unit, inverse; // 2^exponent, or 0 before any element that is not zero
    double differences, sizes;
    int64_t count;
} sums;

typedef struct tally {
    sums small, large; // by SMALLEST_FILL
    double least_large;
    fr_difference found;
} tally;

static void raise_unit(sums *part, double size) {
    int exponent = (int)fr_clamp(ilogb(size) + 1, DBL_MIN_EXP, DBL_MAX_EXP - 2);
    part->differences = ldexp(part->differences, 2 * (part->exponent - exponent));
    part->sizes = ldexp(part->sizes, 2 * (part->exponent - exponent));
    part->exponent = exponent;
    part->unit = ldexp(1, exponent);
    part->inverse = 1 / part->unit;
}

static void add_floats(tally *total, const fr_tensor *got, const fr_tensor *expected) {
    for (int64_t i = 0, count = fr_shape_count(&got->shape); i < count; i++) {
        double x = real_at(got, i), y = real_at(expected, i);
        if (!isfinite(x) || !isfinite(y)) {
            if (x != y && !(isnan(x) && isnan(y))) total->found.error = INFINITY;
            continue;
        }
        sums *part = fabs(y) < SMALLEST_FILL ? &total->small : &total->large;
        if (part == &total->large) total->least_large = fmin(total->least_large, fabs(y));
        if (fabs(x) > part->unit || fabs(y) > part->unit) raise_unit(part, fmax(fabs(x), fabs(y)));
        x *= part->inverse;
        y *= part->inverse;
        part->differences += (x - y) * (x - y);
        part->sizes += y * y;
        part->count++;
    }
}

static bool elements_equal(const fr_tensor *a, const fr_tensor *b, size_t index) {
    if (a->dtype == FERRULE_STRING) {
        fr_string x = ((const fr_string *)a->data)[index], y = ((const fr_string *)b->data)[index];
        return x.length == y.length && (!x.length || !memcmp(x.bytes, y.bytes, x.length));
    }
    size_t size = ferrule_dtype_size(a->dtype);
    return !memcmp((const char *)a->data + index * size, (const char *)b->data + index * size, size);
}

static void add_values(tally *total, const ferrule_value *got, const ferrule_value *expected) {
    const fr_tensor *x = &got->tensor, *y = &expected->tensor;
    bool is_tensor = got->kind == FERRULE_TENSOR;
    if (got->kind != expected->kind || got->item_count != expected->item_count ||
        (is_tensor && (x->dtype != y->dtype || !fr_shape_equal(&x->shape, &y->shape)))) {
        total->found.is_reshaped = true;
        total->found.error = INFINITY;
    } else if (is_float_tensor(got)) {
        add_floats(total, x, y);
    } else if (is_tensor) {
        size_t count = ferrule_tensor_count(got);
        total->found.discrete += (int64_t)count;
        for (size_t i = 0; i < count; i++) total->found.changed += !elements_equal(x, y, i);
    } else {
        for (size_t i = 0; i < got->item_count; i++) add_values(total, got->items[i], expected->items[i]);
    }
}

static double ratio_of_norms(sums part) {
    if (part.differences == 0) return 0;
    return part.sizes > 0 ? sqrt(part.differences / part.sizes) : INFINITY;
}

static sums together(sums a, sums b) {
    if (a.unit < b.unit) return together(b, a);
    a.differences += ldexp(b.differences, 2 * (b.exponent - a.exponent));
    a.sizes += ldexp(b.sizes, 2 * (b.exponent - a.exponent));
    return a;
}

fr_difference fr_difference_between(const ferrule_value *got, const ferrule_value *expected) {
    tally total = {.least_large = INFINITY};
    add_values(&total, got, expected);
    const sums small = total.small;
    double error = ratio_of_norms(together(small, total.large));
    if (small.sizes > 0 && total.least_large > FILL_GAP * small.unit * sqrt(small.sizes / (double)small.count))
        error = fmax(error, ratio_of_norms(small));
    total.found.error = fmax(total.found.error, error);
    return total.found;
}

// ---- From samples to other inputs ----

// An input that the search never saw may exceed the budget by this factor.
#define ALLOWANCE 1.5
// A few samples may be alike by chance. So the spread of log(error) is worked out as if there were some more samples,
// with a spread that is usual for trained models.
#define USUAL_SPREAD 0.2
#define USUAL_SPREAD_WEIGHT 2

static int compare_numbers(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double fr_quantile(double *values, size_t count, double share) {
    qsort(values, count, sizeof *values, compare_numbers);
    return values[(size_t)(share * (double)(count - 1))];
}

// The standard deviation of log(error), from the errors above the median alone. An input with an unusually small error
// says nothing of large ones.
static double upper_spread(double *errors, size_t count) {
    double median = fr_quantile(errors, count, 0.5);
    double squares = USUAL_SPREAD_WEIGHT * USUAL_SPREAD * USUAL_SPREAD, weight = USUAL_SPREAD_WEIGHT;
    for (size_t i = (count + 1) / 2; i < count; i++, weight++) squares += pow(log(errors[i] / median), 2);
    return sqrt(squares / weight);
}

// A calibrated layer clips what is outside the ranges that it has seen, so it does better on the calibration's own
// samples than it will later. This scales their errors up to the level of the held-back ones.
static void allow_for_clipping(double *errors, size_t count, size_t held_back) {
    if (!held_back || held_back == count) return;
    double unseen = fr_quantile(errors, held_back, 0.5), seen = fr_quantile(errors + held_back, count - held_back, 0.5);
    for (size_t i = held_back; i < count && seen > 0 && unseen > seen; i++) errors[i] *= unseen / seen;
}

// Errors are roughly log-normal, with a longer tail: among 48 photographs, one can be four deviations out. The fewer
// the samples, the less sure the median and the spread are too. Errors that fall into clusters far apart would give an
// absurd spread, so the margin over the largest has a limit.
double fr_budget_needed(double *errors, size_t count, size_t held_back, size_t all) {
    double largest = 0, root = sqrt((double)count);
    for (size_t i = 0; i < count; i++) largest = fmax(largest, errors[i]);
    if (isinf(largest)) return largest;
    allow_for_clipping(errors, count, held_back);
    double median = fr_quantile(errors, count, 0.5), limit = largest * (1 + 4 / root);
    if (median == 0) return limit;
    double spread = upper_spread(errors, count), unlikely = median * exp((4 + 4 / root) * spread);
    // The largest of n normal values is seldom more than sqrt(2 ln n) deviations out.
    if (all > 2 * count) largest = fmax(largest, median * exp(sqrt(2 * log((double)all)) * spread));
    return fmin(fmax(largest, unlikely / ALLOWANCE), limit);
}
