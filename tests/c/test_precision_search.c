// The parts of the search for precisions that involve no timing, and the calibrator's C interface.
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "ferrule/precision.h"
#include "precision/fit.h"
#include "support/check.h"
#include "support/exercise.h"

// ---- Errors ----

static fr_difference difference_of(const double *got, const double *expected, int64_t count) {
    ferrule_value x = {.tensor = {FERRULE_FLOAT64, {1, {count}}, (void *)got}}, y = x;
    y.tensor.data = (void *)expected;
    return fr_difference_between(&x, &y);
}

#define ERROR_OF(count, got, expected) difference_of(got, expected, count).error
#define NUMBERS(...) ((const double[]){__VA_ARGS__})

static void the_error_is_a_ratio_of_norms(void **state) {
    (void)state;
    assert_float_equal(ERROR_OF(2, NUMBERS(3, 4.5), NUMBERS(3, 4)), 0.1, 1e-6);
    assert_float_equal(ERROR_OF(2, NUMBERS(3e200, 4.5e200), NUMBERS(3e200, 4e200)), 0.1, 1e-6);
    assert_float_equal(ERROR_OF(2, NUMBERS(3e-200, 4.5e-200), NUMBERS(3e-200, 4e-200)), 0.1, 1e-6);
    assert_true(ERROR_OF(2, NUMBERS(0, 0), NUMBERS(0, 0)) == 0);
    assert_true(isinf(ERROR_OF(2, NUMBERS(0, 1e-9), NUMBERS(0, 0))));
    assert_true(isinf(ERROR_OF(2, NUMBERS(3, NAN), NUMBERS(3, 4))));
    assert_true(isinf(ERROR_OF(2, NUMBERS(3, -1e38), NUMBERS(3, -INFINITY))));
}

static void the_fill_of_a_mask_hides_no_error(void **state) {
    (void)state;
    static const double fills[] = {-INFINITY, -1.7e308, -3.4e38, -1e9, -1e4};
    for (size_t i = 0; i < FR_COUNT_OF(fills); i++)
        assert_float_equal(ERROR_OF(3, NUMBERS(3, fills[i], 4.5), NUMBERS(3, fills[i], 4)), 0.1, 1e-6);
    // Large values with no such gap below them are ordinary ones.
    assert_float_equal(ERROR_OF(2, NUMBERS(12000, 4987), NUMBERS(12000, 4999)), 12.0 / 13000, 1e-6);
}

#define BUDGET_FOR(held_back, ...) \
    fr_budget_needed((double[]){__VA_ARGS__}, FR_COUNT_OF(((double[]){__VA_ARGS__})), held_back, 8)

static void the_margin_follows_the_spread_and_the_held_back_samples(void **state) {
    (void)state;
    double alike = BUDGET_FOR(2, 1, 1, 1, 1, 1, 1, 1, 1);
    assert_true(alike >= 1 && alike < 1.3);
    assert_true(BUDGET_FOR(2, 0.5, 0.4, 0.2, 0.3, 0.4, 0.6, 0.8, 1) > 2);
    assert_true(BUDGET_FOR(2, 1, 1, 1, 1, 1, 1, 1, 1e-6) == alike);
    assert_true(BUDGET_FOR(2, 1, 1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1) == alike);
    assert_true(BUDGET_FOR(2, 1e-6, 1, 1e-6, 1e-6, 1e-6, 1, 1, 1) < 4);
    assert_true(BUDGET_FOR(1, 0, 0, 0, 0) == 0);
    assert_true(isinf(BUDGET_FOR(1, 1, 1, INFINITY, 1)));
}

static void draw_log_normal(double *errors, size_t count, double spread, uint64_t *seed) {
    for (size_t i = 0; i < count; i++) {
        double normal = -6;
        for (int term = 0; term < 12; term++)
            normal += (double)((*seed = *seed * 6364136223846793005 + 1) >> 11) * 0x1p-53;
        errors[i] = exp(spread * normal);
    }
}

// Counts the builds in which any of 500 samples is over the budget that 25 of them need.
static void samples_that_are_not_measured_seldom_exceed_the_budget(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (double spread = 0.025; spread < 0.15; spread *= 2) {
        int failures = 0;
        for (int trial = 0; trial < 200; trial++) {
            double errors[500];
            draw_log_normal(errors, FR_COUNT_OF(errors), spread, &seed);
            double budget = fr_budget_needed(errors, 25, 25, FR_COUNT_OF(errors));
            failures += fr_quantile(errors, FR_COUNT_OF(errors), 1) > budget;
        }
        assert_in_range(failures, 0, 30);
    }
}

// Draws log-normal errors, and counts the unseen ones that are over 1.5 times the budget that 16 samples need.
static void unseen_errors_seldom_exceed_the_allowance(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (double spread = 0.05; spread < 0.5; spread *= 2) {
        int exceeded = 0;
        for (int trial = 0; trial < 500; trial++) {
            double errors[116];
            draw_log_normal(errors, FR_COUNT_OF(errors), spread, &seed);
            double budget = fr_budget_needed(errors, 16, 4, 16);
            for (size_t i = 16; i < FR_COUNT_OF(errors); i++) exceeded += errors[i] > 1.5 * budget;
        }
        assert_in_range(exceeded, 0, 250); // of 50,000
    }
}

// ---- The path ----

// Float32 takes one second. A time of 0 is no offer.
static fr_group group_of(double f16_seconds, double f16_error, double int8_seconds, double int8_error) {
    return (fr_group){.with = {[FR_PRECISION_F32] = {false, 1, 0},
                               [FR_PRECISION_F16] = {f16_seconds > 0, f16_seconds, f16_error * f16_error},
                               [FR_PRECISION_INT8] = {int8_seconds > 0, int8_seconds, int8_error * int8_error}}};
}

// `expected` has a group's letter for each move, in capitals for int8.
static void check_path(fr_group *items, size_t count, const char *expected) {
    fr_groups groups = {items, count};
    fr_arena arena = {0};
    fr_path path;
    fr_withdraw_useless_offers(&groups);
    assert_ok(fr_find_path(&groups, &arena, &path));
    char moves[16] = "";
    for (size_t i = 1; i < path.count; i++) {
        const fr_point *point = &path.items[i];
        moves[i - 1] = (char)((point->precision == FR_PRECISION_INT8 ? 'A' : 'a') + (point->group - items));
        assert_true(point->saved_seconds > point[-1].saved_seconds && point->squared_error >= point[-1].squared_error);
    }
    assert_string_equal(moves, expected);
    fr_arena_free(&arena);
}

static void moves_come_in_the_order_of_gain_for_error(void **state) {
    (void)state;
    fr_group groups[] = {group_of(0.6, 1e-4, 0.3, 1e-2), group_of(0.6, 2e-4, 0.3, 2e-3), group_of(0.6, 5e-3, 0.3, 1)};
    check_path(groups, 3, "abBcAC");
}

static void a_gain_within_noise_or_an_infinite_error_is_no_move(void **state) {
    (void)state;
    fr_group groups[] = {group_of(0.98, 0, 1.2, 0), group_of(0.6, 1e-4, 0.59, 1e-3), group_of(0.6, 2e-4, 0.3, INFINITY),
                         group_of(0, 0, 0.5, 1e-2), group_of(0.6, INFINITY, 0.3, INFINITY)};
    check_path(groups, 5, "bcD");
}

static void a_convolution_that_gains_nothing_still_joins_neighbours_in_bytes(void **state) {
    (void)state;
    fr_group groups[] = {group_of(0, 0, 0.3, 1e-2), group_of(0, 0, 1, 1e-3), group_of(0, 0, 0.3, 2e-2)};
    for (size_t i = 0; i < 3; i++) {
        groups[i].source = i ? &groups[i - 1] : NULL;
        groups[i].conversion_seconds = 0.1;
    }
    check_path(groups, 3, "ACB");
}

// Point N of 100 has a predicted error of N, and a median of `bias` times that. It needs `margin` times its median, but
// only just its median if it is the lucky one.
static size_t fit_for(double budget, double bias, double margin, size_t lucky) {
    fr_point points[101];
    fr_reading readings[101];
    for (size_t i = 0; i <= 100; i++)
        points[i] = (fr_point){.squared_error = (double)(i * i), .saved_seconds = (double)i};
    fr_fit fit = {&(fr_path){points, 101}, budget, 0.5, readings, .end = 101};
    for (size_t next; (next = fr_fit_next_point(&fit));) {
        double median = bias * (double)next;
        fr_fit_add(&fit, (fr_reading){next, median, next == lucky ? median : margin * median});
    }
    assert_in_range(fit.count, 1, 12);
    return fit.fits;
}

static void a_fit_finds_the_furthest_point_even_if_the_predictions_are_off(void **state) {
    (void)state;
    static const double biases[] = {1.0 / 64, 0.5, 1, 4, 64};
    for (size_t i = 0; i < FR_COUNT_OF(biases); i++)
        for (int point = 0; point <= 100; point++)
            assert_int_equal(fit_for(2 * biases[i] * (point + 0.5), biases[i], 2, 0), point);
}

static void a_fit_does_not_settle_on_a_lucky_point(void **state) {
    (void)state;
    for (size_t lucky = 21; lucky < 54; lucky++) assert_in_range(fit_for(81, 1, 4, lucky), 15, 40);
}

// ---- The calibrator ----

static ferrule_session *open_digits(void) {
    ferrule_options *options;
    ferrule_session *session;
    assert_ok(ferrule_options_create(&options));
    const char *settings[][2] = {
        {"threads", "1"}, {"compile_mode", "strict"}, {"cache_dir", ""}, {"precision", "int8"}};
    for (size_t i = 0; i < FR_COUNT_OF(settings); i++)
        assert_ok(ferrule_options_set(options, settings[i][0], settings[i][1]));
    assert_ok(ferrule_session_open(NULL, SOURCE_DIR "/examples/digits/digits.onnx", options, &session));
    ferrule_options_free(options);
    return session;
}

static fr_status add_samples(ferrule_session *session, ferrule_calibrator *calibrator) {
    for (uint64_t seed = 0; seed < 4; seed++) {
        ferrule_value *input;
        FR_TRY(made_up_value(ferrule_session_input(session, 0), 2, seed, false, &input));
        fr_status status = ferrule_calibrator_add(calibrator, NULL, &input, 1);
        ferrule_value_release(input);
        FR_TRY(status);
    }
    return NULL;
}

static bool has_choices(ferrule_session *session, const char *expected) {
    char *json;
    assert_ok(ferrule_session_choices(session, &json));
    bool equal = !strcmp(json, expected);
    ferrule_string_free(json);
    return equal;
}

static void cancel_half_way(void *calibrator, size_t done, size_t total, const char *what) {
    (void)what;
    if (2 * done > total) ferrule_calibrator_cancel(calibrator);
}

static void a_cancelled_calibrator_changes_nothing_and_can_run_again(void **state) {
    (void)state;
    ferrule_session *session = open_digits();
    ferrule_calibrator *calibrator;
    char *before, *text;
    assert_ok(ferrule_session_choices(session, &before));
    assert_true(ferrule_session_takes_calibration(session));
    assert_fails(ferrule_calibrator_create(NULL, &calibrator), FERRULE_INVALID_ARGUMENT, "session");
    assert_ok(ferrule_calibrator_create(session, &calibrator));
    assert_fails(ferrule_calibrator_add(calibrator, NULL, NULL, 0), FERRULE_INVALID_ARGUMENT, "missing");
    assert_fails(ferrule_calibrator_set_max_error(calibrator, NAN), FERRULE_INVALID_ARGUMENT, "above 0");
    assert_ok(ferrule_calibrator_set_max_error(calibrator, 0.05));
    assert_fails(ferrule_calibrator_run(calibrator, NULL, NULL), FERRULE_INVALID_ARGUMENT, "too few samples");
    assert_ok(add_samples(session, calibrator));
    assert_fails(ferrule_calibrator_run(calibrator, cancel_half_way, calibrator), FERRULE_CANCELLED, "unchanged");
    assert_fails(ferrule_calibrator_summary(calibrator, &text), FERRULE_INVALID_ARGUMENT, "has not finished");
    assert_true(has_choices(session, before));

    assert_ok(ferrule_calibrator_run(calibrator, NULL, NULL));
    assert_false(has_choices(session, before));
    assert_false(ferrule_session_takes_calibration(session));
    ferrule_session_release(session); // The calibrator keeps it alive.
    assert_ok(ferrule_calibrator_summary(calibrator, &text));
    assert_non_null(strstr(text, "the budget is 0.05"));
    ferrule_string_free(text);
    ferrule_string_free(before);
    ferrule_calibrator_free(calibrator);
}

static fr_status calibrate(ferrule_session *session, double max_error) {
    ferrule_calibrator *calibrator;
    FR_TRY(ferrule_calibrator_create(session, &calibrator));
    fr_status status = max_error > 0 ? ferrule_calibrator_set_max_error(calibrator, max_error) : NULL;
    if (!status) status = add_samples(session, calibrator);
    if (!status) status = ferrule_calibrator_run(calibrator, NULL, NULL);
    ferrule_calibrator_free(calibrator);
    return status;
}

// A search makes too many allocations to fail each, so later ones are taken at growing distances.
static void a_failed_allocation_changes_nothing(void **state) {
    (void)state;
    for (int searches = 0; searches < 2; searches++) {
        int failures = 0;
        for (int64_t count = 0, finished = false; !finished; count += 1 + count / 50) {
            ferrule_session *session = open_digits();
            char *before;
            assert_ok(ferrule_session_choices(session, &before));
            ferrule_session_record(session, true);
            fr_fail_allocation_after(count);
            fr_status status = calibrate(session, searches ? 0.05 : 0);
            finished = fr_fail_allocation_after(-1);
            if (status) {
                assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
                assert_true(has_choices(session, before));
                failures++;
            }
            assert_ok(exercise(session, 2, 0, false, NULL));
            ferrule_string_free(before);
            ferrule_session_release(session);
        }
        assert_true(failures > 30);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_error_is_a_ratio_of_norms),
        cmocka_unit_test(the_fill_of_a_mask_hides_no_error),
        cmocka_unit_test(the_margin_follows_the_spread_and_the_held_back_samples),
        cmocka_unit_test(samples_that_are_not_measured_seldom_exceed_the_budget),
        cmocka_unit_test(unseen_errors_seldom_exceed_the_allowance),
        cmocka_unit_test(moves_come_in_the_order_of_gain_for_error),
        cmocka_unit_test(a_gain_within_noise_or_an_infinite_error_is_no_move),
        cmocka_unit_test(a_convolution_that_gains_nothing_still_joins_neighbours_in_bytes),
        cmocka_unit_test(a_fit_finds_the_furthest_point_even_if_the_predictions_are_off),
        cmocka_unit_test(a_fit_does_not_settle_on_a_lucky_point),
        cmocka_unit_test(a_cancelled_calibrator_changes_nothing_and_can_run_again),
        cmocka_unit_test(a_failed_allocation_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
