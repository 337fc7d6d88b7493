#include "precision/search.h"

#include <math.h>

#include "base/log.h"
#include "precision/calibration.h"
#include "precision/fit.h"
#include "precision/screening.h"
#include "precision/sensitivity.h"
#include "precision/timing.h"

// What measuring one point may cost, in float32 operations; see fr_harness.
#define POINT_WORK 1e12
// An error of f16 in all layers that is this far under the budget takes so little of it that it is not itemised.
#define NEGLIGIBLE_SHARE 0.2
// Points that differ by less than this share of float32's time are not told apart.
#define RESOLUTION 0.004
// The point that was found is timed against those that end this many equal parts of the path's gain.
#define CHECKPOINTS 4
// A rougher point must be faster by this share.
#define LEAST_SPEEDUP 0.02

typedef struct search {
    fr_harness *harness;
    double max_error;
    fr_groups groups;
    fr_sample_list samples; // those that are held back come first
    size_t held_back;
    fr_path path;
    double float32_seconds; // of all groups
    double *errors;         // room for each sample's
    fr_difference *differences;
    fr_verdict *verdict;
} search;

// ---- The furthest point within the budget ----

// Errors are measured with every choice forced, so they also hold where the backend takes other methods than it does
// here. It stops early once a sample is over the budget.
static fr_status measure_point(search *work, size_t point, fr_reading *reading) {
    fr_go_to_point(&work->groups, &work->path, point);
    ferrule_session *trial = NULL;
    fr_status status = fr_open_trial_of_groups(work->harness, &work->groups, true, &trial);
    size_t most = fr_harness_affordable_runs(work->harness, POINT_WORK, 16, 64), count = 0;
    for (bool is_hopeless = false; !status && !is_hopeless && count < most && count < work->samples.count; count++) {
        status =
            fr_measure_error(work->harness, trial, work->samples.items[count], work->differences, &work->errors[count]);
        is_hopeless = count >= 3 && work->errors[count] > work->max_error;
    }
    ferrule_session_release(trial);
    FR_TRY(status);
    size_t held_back = count < work->held_back ? count : work->held_back;
    double needed = fr_budget_needed(work->errors, count, held_back, work->samples.count + work->verdict->unmeasured);
    *reading = (fr_reading){point, fr_quantile(work->errors, count, 0.5), needed};
    fr_log(FERRULE_LOG_DEBUG, "precision: %zu of %zu moves have a median error of %.3g, and need a budget of %.3g",
           point, work->path.count - 1, reading->median, needed);
    return NULL;
}

// Finds the furthest point before `end` that keeps the budget.
static fr_status find_point(search *work, size_t end, size_t *point) {
    fr_fit fit = {&work->path, work->max_error, RESOLUTION * work->float32_seconds, .end = end};
    FR_NEED(fit.readings = fr_arena_alloc(&work->harness->arena, end, sizeof *fit.readings));
    for (size_t next; (next = fr_fit_next_point(&fit));) {
        fr_reading reading;
        FR_TRY(measure_point(work, next, &reading));
        fr_fit_add(&fit, reading);
        fr_harness_advance(work->harness, fit.count, fit.count + 2);
    }
    *point = fit.fits;
    return NULL;
}

// ---- The fastest point up to that one ----

static size_t list_checkpoints(const fr_path *path, size_t last, size_t *points) {
    double part = path->items[path->count - 1].saved_seconds / CHECKPOINTS;
    size_t count = 1;
    points[0] = 0;
    for (size_t i = 1; i < last && count < CHECKPOINTS; i++)
        if (floor(path->items[i].saved_seconds / part) > floor(path->items[i - 1].saved_seconds / part))
            points[count++] = i;
    if (last) points[count++] = last;
    return count;
}

// Gains were predicted from runs with one method throughout, so here the candidates run as they really would.
static fr_status find_fastest(search *work, size_t *point, fr_timing *float32, fr_timing *chosen) {
    size_t points[CHECKPOINTS + 1], count = list_checkpoints(&work->path, *point, points), best = 0;
    fr_timing timings[CHECKPOINTS + 1] = {{work->harness->float32}};
    fr_status status = NULL;
    for (size_t i = 1; !status && i < count; i++) {
        fr_go_to_point(&work->groups, &work->path, points[i]);
        status = fr_open_trial_of_groups(work->harness, &work->groups, false, &timings[i].trial);
    }
    if (!status) status = fr_time_trials(work->harness, &work->groups, &work->samples, timings, count);
    for (size_t i = 1; i < count; i++) {
        ferrule_session_release(timings[i].trial);
        fr_log(FERRULE_LOG_DEBUG, "precision: %zu moves take %.3g s, and float32 %.3g s", points[i], timings[i].seconds,
               timings[0].seconds);
        // Between two rounded points, a small gain that was also predicted is believed.
        if (timings[i].seconds < timings[best].seconds * (best ? 1 : 1 - LEAST_SPEEDUP)) best = i;
    }
    *point = points[best];
    *float32 = timings[0];
    *chosen = timings[best];
    return status;
}

// ---- The check on every sample ----

static void note_differences(const search *work, const fr_sample_inputs *sample, double error) {
    fr_verdict *verdict = work->verdict;
    verdict->error = fmax(verdict->error, error);
    if (sample->is_held_back) verdict->held_back_error = fmax(verdict->held_back_error, error);
    for (size_t i = 0; i < verdict->output_count; i++) {
        fr_difference *total = &verdict->outputs[i].difference;
        total->error = fmax(total->error, work->differences[i].error);
        total->discrete += work->differences[i].discrete;
        total->changed += work->differences[i].changed;
    }
}

// The option `precision` may still decide how layers are fused, so this trial has the session's.
static fr_status open_final_trial(const search *work, ferrule_session **trial) {
    fr_choices choices = {.outcome.max_error = work->max_error};
    const fr_trial_options options = {&choices, work->harness->session->settings.precision};
    fr_status status = fr_choices_of_groups(&work->groups, false, &choices);
    if (!status) status = fr_trial_open(work->harness->trials, &options, trial);
    fr_choices_free(&choices);
    return status;
}

// Runs the point as the session will, and stops at the first sample that is over the budget.
static fr_status check_point(search *work, size_t point) {
    fr_verdict *verdict = work->verdict;
    verdict->error = verdict->held_back_error = 0;
    for (size_t i = 0; i < verdict->output_count; i++) verdict->outputs[i].difference = (fr_difference){0};
    fr_go_to_point(&work->groups, &work->path, point);
    if (!point) return NULL;
    ferrule_session *trial = NULL;
    fr_status status = open_final_trial(work, &trial);
    for (size_t i = 0; !status && i < work->samples.count && verdict->error <= work->max_error; i++) {
        double error = 0;
        status = fr_measure_error(work->harness, trial, work->samples.items[i], work->differences, &error);
        if (!status) note_differences(work, work->samples.items[i], error);
        fr_harness_advance(work->harness, i, work->samples.count);
        if (error <= work->max_error) continue;
        // From now on it is measured with the held-back samples, and first.
        fr_sample_inputs *culprit = work->samples.items[i];
        memmove(work->samples.items + 1, work->samples.items, i * sizeof *work->samples.items);
        work->samples.items[0] = culprit;
        work->held_back += i >= work->held_back;
    }
    ferrule_session_release(trial);
    return status;
}

// `furthest` is the furthest point that kept the budget.
static fr_status list_layers(const search *work, size_t furthest, const fr_timing *float32, const fr_timing *chosen) {
    fr_verdict *verdict = work->verdict;
    const fr_node_list *nodes = &work->harness->layers.nodes;
    verdict->is_too_tight = work->path.count > 1 && !furthest;
    verdict->float32_seconds = float32->seconds;
    verdict->seconds = chosen->seconds;
    FR_NEED(verdict->layers = fr_arena_alloc(&verdict->arena, nodes->count, sizeof *verdict->layers));
    for (size_t i = 0; i < nodes->count; i++) {
        const fr_node *node = nodes->items[i];
        const fr_group *group = fr_group_of(&work->groups, node->name);
        size_t index = (size_t)(group - work->groups.items);
        double share = 1 / (double)group->layers.count;
        verdict->layers[verdict->layer_count++] =
            (fr_layer_verdict){node->name,
                               node->op_type,
                               group->precision,
                               sqrt(share * group->with[group->precision].squared_error),
                               share * float32->groups[index].seconds,
                               share * chosen->groups[index].seconds};
    }
    return NULL;
}

// Leaves the groups with the precisions that it chose.
static fr_status choose(search *work) {
    size_t end = work->path.count, furthest = 0;
    for (bool is_first = true;; is_first = false) {
        fr_timing float32, chosen;
        fr_harness_begin_stage(work->harness, "fitting the budget", is_first ? 80 : 99);
        FR_TRY(find_point(work, end, &furthest));
        size_t point = furthest;
        fr_harness_begin_stage(work->harness, "timing the choices", is_first ? 88 : 99);
        FR_TRY(find_fastest(work, &point, &float32, &chosen));
        fr_harness_begin_stage(work->harness, "checking every sample", 99);
        FR_TRY(check_point(work, point));
        if (work->verdict->error <= work->max_error) return list_layers(work, furthest, &float32, &chosen);
        // Back off by at least as much as the sample was over.
        double allowed = work->path.items[point].squared_error * pow(work->max_error / work->verdict->error, 2);
        end = point;
        while (isfinite(work->verdict->error) && end > point / 2 + 1 &&
               work->path.items[end - 1].squared_error > allowed)
            end--;
    }
}

// ---- Before the choice ----

static fr_status order_samples(search *work, const fr_sample_list *usable) {
    fr_hold_samples_back(usable);
    for (int held_back = 1; held_back >= 0; held_back--) {
        for (size_t i = 0; i < usable->count; i++)
            if (usable->items[i]->is_held_back == held_back)
                FR_NEED(FR_PUSH(&work->harness->arena, work->samples, usable->items[i]));
        if (held_back) work->held_back = work->samples.count;
    }
    work->verdict->held_back = work->held_back;
    work->verdict->compared = usable->count;
    FR_NEED(work->errors = fr_arena_alloc(&work->harness->arena, usable->count, sizeof *work->errors));
    return NULL;
}

static fr_status list_outputs(search *work) {
    fr_verdict *verdict = work->verdict;
    const fr_port_list *ports = &work->harness->session->model->outputs;
    FR_NEED(work->differences = fr_arena_alloc(&work->harness->arena, ports->count, sizeof *work->differences));
    FR_NEED(verdict->outputs = fr_arena_alloc(&verdict->arena, ports->count, sizeof *verdict->outputs));
    for (size_t i = 0; i < ports->count; i++) verdict->outputs[verdict->output_count++].port = &ports->items[i];
    return NULL;
}

static fr_status lay_out_path(search *work) {
    fr_harness *harness = work->harness;
    fr_groups *groups = &work->groups;
    fr_checked_calibration checked;
    FR_TRY(fr_calibrate(harness, &work->samples, &(fr_choices){0}, FR_PRECISION_INT8, 22, &checked));
    if (checked.reshaped) return fr_reshaped_error(checked.reshaped);
    FR_TRY(fr_join_fused_groups(harness, groups, work->samples.items[0]));
    FR_TRY(fr_calibrate_groups(harness, groups, checked.ranges, checked.kinds));
    fr_harness_begin_stage(harness, "timing the layers", 30);
    FR_TRY(fr_time_groups(harness, groups, &work->samples));
    fr_withdraw_useless_offers(groups);
    for (size_t i = 0; i < groups->count; i++) work->float32_seconds += groups->items[i].with[FR_PRECISION_F32].seconds;
    fr_harness_begin_stage(harness, "measuring the layers' errors", 65);
    FR_TRY(fr_measure_sensitivities(harness, groups, &work->samples, NEGLIGIBLE_SHARE * work->max_error));
    return fr_find_path(groups, &harness->arena, &work->path);
}

static fr_status run_search(search *work, const fr_samples *samples, fr_choices *choices) {
    fr_harness *harness = work->harness;
    fr_sample_list usable;
    size_t skipped;
    FR_TRY(fr_find_groups(harness, &work->groups));
    fr_harness_begin_stage(harness, "running the samples in float32", 8);
    FR_TRY(fr_screen(harness, &work->groups, samples, work->max_error, &usable, &skipped));
    work->verdict->unmeasured += skipped;
    work->verdict->incomparable = samples->kept.count - skipped - usable.count;
    FR_TRY(order_samples(work, &usable));
    FR_TRY(list_outputs(work));
    FR_TRY(lay_out_path(work));
    FR_TRY(choose(work));
    FR_TRY(fr_choices_of_groups(&work->groups, false, choices));

    fr_verdict *verdict = work->verdict;
    for (size_t i = 0; i < choices->values.count; i++)
        verdict->calibrated |=
            choices->values.items[i]->calibration.axis == 1 ? FR_CALIBRATE_IMAGES : FR_CALIBRATE_ROWS;
    verdict->calibration_samples = verdict->calibrated ? fr_ranges_sample_count(work->groups.ranges) : 0;
    choices->outcome = (fr_outcome){work->max_error, verdict->error, verdict->float32_seconds / verdict->seconds,
                                    (int64_t)usable.count};
    return NULL;
}

fr_status fr_search(fr_harness *harness, const fr_samples *samples, double max_error, fr_choices *choices,
                    fr_verdict *verdict) {
    search work = {.harness = harness, .max_error = max_error, .verdict = verdict};
    fr_status status = run_search(&work, samples, choices);
    fr_map_free(&work.groups.by_layer);
    return status;
}
