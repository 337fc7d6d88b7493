#include "precision/sensitivity.h"

#include <math.h>
#include <stdlib.h>

#include "precision/screening.h"

#define MOST_PROBES 8

// What measuring each method may cost, in float32 operations; see fr_harness. Errors of int8 decide the most.
static const double method_work[FR_PRECISION_COUNT] = {[FR_PRECISION_F16] = 1.5e12,
                                                       [FR_PRECISION_INT8] = 4e12,
                                                       [FR_PRECISION_WEIGHTS_INT8] = 1e12,
                                                       [FR_PRECISION_WEIGHTS_INT4] = 1e12};

fr_status fr_measure_error(fr_harness *harness, ferrule_session *trial, fr_sample_inputs *sample,
                           fr_difference *differences, double *error) {
    FR_TRY(fr_harness_compare(harness, trial, sample, differences));
    *error = 0;
    for (size_t i = 0; i < harness->output_count; i++) {
        *error = fmax(*error, differences[i].error);
        if (differences[i].is_reshaped) return fr_reshaped_error(harness->session->model->outputs.items[i].name);
    }
    return NULL;
}

typedef struct survey {
    fr_harness *harness;
    const fr_groups *groups;
    fr_sample_list probes;
    fr_difference *differences;
    fr_group **order; // of those that are offered the method in hand
    size_t done, total;
} survey;

// Rounds these groups alone, and shares the mean squared error out among them.
static fr_status measure(const survey *work, fr_precision precision, fr_group *const *rounded, size_t count,
                         size_t probe_count, double *squared_error) {
    fr_give_groups(work->groups, FR_PRECISION_F32);
    for (size_t i = 0; i < count; i++) rounded[i]->precision = precision;
    ferrule_session *trial = NULL;
    fr_status status = fr_open_trial_of_groups(work->harness, work->groups, true, &trial);
    *squared_error = 0;
    for (size_t i = 0; !status && i < probe_count; i++) {
        double error = 0;
        status = fr_measure_error(work->harness, trial, work->probes.items[i], work->differences, &error);
        *squared_error += error * error / (double)probe_count;
    }
    ferrule_session_release(trial);
    for (size_t i = 0; i < count; i++) rounded[i]->with[precision].squared_error = *squared_error / (double)count;
    return status;
}

// Groups that do the same work go together, since they tend to be about as sensitive.
static int compare_groups(const void *a, const void *b) {
    const fr_group *x = *(fr_group *const *)a, *y = *(fr_group *const *)b;
    if (x->kind.low != y->kind.low) return x->kind.low < y->kind.low ? -1 : 1;
    return (x > y) - (x < y);
}

static size_t list_offered(const survey *work, fr_precision precision) {
    size_t count = 0;
    for (size_t i = 0; i < work->groups->count; i++)
        if (work->groups->items[i].with[precision].is_offered) work->order[count++] = &work->groups->items[i];
    qsort(work->order, count, sizeof *work->order, compare_groups);
    return count;
}

static fr_status measure_method(survey *work, fr_precision precision, double negligible) {
    fr_harness *harness = work->harness;
    size_t count = list_offered(work, precision), before = work->done;
    if (!count) return NULL;
    work->done += count;
    // Each group gets as many samples as the work allows. If it allows not even one, groups share a trial.
    double allowed = method_work[precision];
    size_t probes =
        fr_harness_affordable_runs(harness, allowed / (double)count - harness->open_work, 1, work->probes.count);
    size_t trials = (size_t)fmin((double)count, fmax(8, allowed / (harness->run_work + harness->open_work)));

    double squared_error;
    size_t whole_probes = fr_harness_affordable_runs(harness, allowed / 16, 2, work->probes.count);
    FR_TRY(measure(work, precision, work->order, count, whole_probes, &squared_error));
    if (squared_error < negligible * negligible) return NULL;
    for (size_t trial = 0; trial < trials; trial++) {
        size_t first = count * trial / trials, end = count * (trial + 1) / trials;
        FR_TRY(measure(work, precision, work->order + first, end - first, probes, &squared_error));
        fr_harness_advance(harness, before + end, work->total);
    }
    return NULL;
}

fr_status fr_measure_sensitivities(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples,
                                   double negligible) {
    survey work = {harness, groups};
    FR_NEED(work.differences = fr_arena_alloc(&harness->arena, harness->output_count, sizeof *work.differences));
    FR_NEED(work.order = fr_arena_alloc(&harness->arena, groups->count, sizeof *work.order));
    for (size_t i = 0; i < samples->count && work.probes.count < MOST_PROBES; i++)
        if (!samples->items[i]->is_held_back) FR_NEED(FR_PUSH(&harness->arena, work.probes, samples->items[i]));
    for (size_t method = 1; method < FR_METHOD_COUNT; method++) work.total += list_offered(&work, fr_methods[method]);
    for (size_t method = 1; method < FR_METHOD_COUNT; method++)
        FR_TRY(measure_method(&work, fr_methods[method], fr_methods[method] == FR_PRECISION_F16 ? negligible : 0));
    return NULL;
}
