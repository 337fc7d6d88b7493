#include "report/agreement.h"

#include <math.h>
#include <string.h>

#include "ferrule/precision.h"
#include "graph/element.h"

// Trained transformers amplify the rounding of a few tokens, whose elements are then off by about this many times the
// error of the whole.
#define OUTLIER_FACTOR 10
// Other inputs than a build's samples may be off by this many times its budget.
#define BUDGET_FACTOR 10

// ---- Differences ----

static bool strings_equal(const ferrule_value *a, const ferrule_value *b) {
    for (size_t i = 0; i < ferrule_tensor_count(a); i++) {
        size_t a_length, b_length;
        const char *x = ferrule_tensor_string(a, i, &a_length), *y = ferrule_tensor_string(b, i, &b_length);
        if (a_length != b_length || memcmp(x, y, a_length) != 0) return false;
    }
    return true;
}

// The largest difference over the largest finite magnitude expected. In a lower precision it is the ratio of the norms
// if that is less, though a single wrong element still shows.
static double relative_error(const fr_tensor *got, const fr_tensor *expected, bool is_lowered) {
    double difference = 0, scale = 0, difference_squares = 0, squares = 0;
    for (int64_t i = 0, count = fr_shape_count(&got->shape); i < count; i++) {
        double x = fr_get_real(got, i), y = fr_get_real(expected, i);
        if (isfinite(y)) {
            scale = fmax(scale, fabs(y));
            squares += y * y;
        }
        if (x == y || (isnan(x) && isnan(y))) continue;
        difference = fmax(difference, isfinite(x - y) ? fabs(x - y) : INFINITY);
        difference_squares += (x - y) * (x - y);
    }
    if (scale == 0) return difference;
    double largest = difference / scale;
    return is_lowered ? fmax(fmin(largest, sqrt(difference_squares / squares)), largest / OUTLIER_FACTOR) : largest;
}

double fr_error_between(const ferrule_value *got, const ferrule_value *expected, bool is_lowered) {
    if (got->kind != expected->kind || got->item_count != expected->item_count) return INFINITY;
    double error = 0;
    for (size_t i = 0; i < got->item_count; i++)
        error = fmax(error, fr_error_between(got->items[i], expected->items[i], is_lowered));
    if (got->kind != FERRULE_TENSOR) return error;
    const fr_tensor *x = &got->tensor, *y = &expected->tensor;
    if (x->dtype != y->dtype || !fr_shape_equal(&x->shape, &y->shape)) return INFINITY;
    if (fr_dtype_is_float(x->dtype)) return relative_error(x, y, is_lowered);
    bool equal =
        x->dtype == FERRULE_STRING ? strings_equal(got, expected) : !memcmp(x->data, y->data, fr_tensor_bytes(x));
    return equal ? 0 : INFINITY;
}

// ---- Tolerances ----

// Each is several times the error of a deep model, and far below that of a wrong operator.
static const double tolerances[FR_PRECISION_COUNT] = {
    [FR_PRECISION_F32] = 1e-4,          [FR_PRECISION_F16] = 1e-2, [FR_PRECISION_BF16] = 5e-2,
    [FR_PRECISION_WEIGHTS_INT8] = 5e-2, [FR_PRECISION_INT8] = 0.2, [FR_PRECISION_WEIGHTS_INT4] = 0.5};

static double tolerance_of_lowest_precision(const fr_edition *edition) {
    double tolerance = tolerances[fr_precision_named(edition->session->settings.precision)];
    for (size_t i = 0; i < edition->choices.layers.count; i++)
        tolerance = fmax(tolerance, tolerances[edition->choices.layers.items[i]->choice.precision]);
    return tolerance;
}

bool fr_edition_is_lowered(const fr_edition *edition) {
    return tolerance_of_lowest_precision(edition) > tolerances[FR_PRECISION_F32];
}

double ferrule_session_tolerance(ferrule_session *session) {
    if (!session) return tolerances[FR_PRECISION_F32];
    fr_edition *edition = fr_session_hold(session);
    double tolerance = tolerance_of_lowest_precision(edition);
    // A budget bounds the model's outputs, and not the values between segments.
    const fr_outcome *outcome = &edition->choices.outcome;
    if (outcome->samples && edition->program->plan->step_count == 1)
        tolerance = fmin(tolerance, fmax(BUDGET_FACTOR * outcome->max_error, tolerances[FR_PRECISION_F32]));
    fr_edition_release(edition);
    return tolerance;
}
