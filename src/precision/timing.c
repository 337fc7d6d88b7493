#include "precision/timing.h"

#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"

// In float32 operations, for each trial; see fr_harness.
#define TIMING_WORK 3e11
// A turn is this many runs. The first fills the processor's caches.
#define RUNS_PER_TURN 2
#define MOST_SAMPLES 3
// Rounding weights alone is tried for dense layers with up to this many rows. With more, memory is not the limit.
#define MOST_ROWS_FOR_WEIGHTS 32

// One trial on one sample.
typedef struct best_run {
    fr_trace trace;      // each step has its least duration
    int64_t overhead_ns; // outside the steps
} best_run;

static fr_status run_once(fr_harness *harness, ferrule_session *trial, const fr_sample_inputs *sample, best_run *best) {
    fr_trace trace = {0};
    int64_t start = fr_now_ns();
    fr_status status = fr_harness_trace(harness, trial, sample, &trace);
    int64_t overhead = fr_now_ns() - start;
    bool is_alike = !status && best->overhead_ns && best->trace.steps.count == trace.steps.count;
    for (size_t i = 0; i < trace.steps.count; i++) {
        int64_t *duration = &trace.steps.items[i].duration_ns;
        overhead -= *duration;
        if (is_alike) *duration = fr_min(*duration, best->trace.steps.items[i].duration_ns);
    }
    fr_arena_free(&best->trace.arena);
    *best = (best_run){trace, fr_max(1, is_alike ? fr_min(overhead, best->overhead_ns) : overhead)};
    return status;
}

static void add_run(const fr_groups *groups, const best_run *run, double share, fr_timing *timing) {
    double waiting = 0;
    timing->seconds += share * 1e-9 * (double)run->overhead_ns;
    for (size_t i = 0; i < run->trace.steps.count; i++) {
        const fr_trace_step *step = &run->trace.steps.items[i];
        double seconds = share * 1e-9 * (double)step->duration_ns;
        timing->seconds += seconds;
        waiting += seconds;
        const fr_group *group = fr_group_of(groups, step->layer);
        if (!group) continue;
        fr_group_time *time = &timing->groups[group - groups->items];
        time->seconds += waiting;
        waiting = 0;
        double facts[] = {step->flops, step->bytes, step->precision};
        time->steps = fr_key_bytes(fr_key_string(time->steps, step->kind), facts, sizeof facts);
    }
}

static size_t pick_samples(fr_sample_inputs **sorted, size_t count, const fr_sample_inputs **picked) {
    qsort(sorted, count, sizeof *sorted, fr_compare_sample_sizes);
    size_t picked_count = 0;
    for (size_t i = 0; i < MOST_SAMPLES; i++) {
        const fr_sample_inputs *sample = sorted[count * (2 * i + 1) / (2 * (size_t)MOST_SAMPLES)];
        if (!picked_count || picked[picked_count - 1]->bytes != sample->bytes) picked[picked_count++] = sample;
    }
    return picked_count;
}

fr_status fr_time_trials(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples,
                         fr_timing *timings, size_t count) {
    fr_sample_inputs **sorted = fr_arena_copy(&harness->arena, samples->items, samples->count, sizeof *sorted);
    best_run *runs = fr_arena_alloc(&harness->arena, count * MOST_SAMPLES, sizeof *runs);
    FR_NEED(sorted && runs);
    for (size_t i = 0; i < count; i++) {
        timings[i].seconds = 0;
        FR_NEED(timings[i].groups = fr_arena_alloc(&harness->arena, groups->count, sizeof *timings[i].groups));
    }
    const fr_sample_inputs *picked[MOST_SAMPLES];
    size_t sample_count = pick_samples(sorted, samples->count, picked), pairs = count * sample_count;
    size_t turns =
        pairs * fr_harness_affordable_runs(harness, TIMING_WORK / (double)(RUNS_PER_TURN * sample_count), 3, 24);

    fr_status status = NULL;
    for (size_t run = 0; !status && run < turns * RUNS_PER_TURN; run++) {
        size_t pair = run / RUNS_PER_TURN % pairs;
        status = run_once(harness, timings[pair % count].trial, picked[pair / count], &runs[pair]);
        fr_harness_advance(harness, run, turns * RUNS_PER_TURN);
    }
    for (size_t pair = 0; pair < pairs; pair++) {
        if (!status) add_run(groups, &runs[pair], 1 / (double)sample_count, &timings[pair % count]);
        fr_arena_free(&runs[pair].trace.arena);
    }
    return status;
}

// ---- Each method in each group ----

static bool rounds_only_weights(fr_precision precision) {
    return precision == FR_PRECISION_WEIGHTS_INT8 || precision == FR_PRECISION_WEIGHTS_INT4;
}

// `rows` has for each group the fewest rows that any step of its layers multiplied, or 0.
static fr_status count_rows(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples, double *rows) {
    const fr_sample_inputs *smallest = samples->items[0];
    for (size_t i = 0; i < samples->count; i++)
        if (samples->items[i]->bytes < smallest->bytes) smallest = samples->items[i];
    fr_trace trace = {0};
    fr_status status = fr_harness_trace(harness, harness->float32, smallest, &trace);
    for (const fr_trace_step *step = trace.steps.items; step < trace.steps.items + trace.steps.count; step++) {
        const fr_group *group = fr_group_of(groups, step->layer);
        if (!group || !fr_is_dense_layer(group->layers.items[0])) continue;
        const fr_shape *weights = &group->layers.items[0]->inputs[1]->shape;
        if (weights->rank != 2 || !fr_shape_is_known(weights)) continue;
        double *known = &rows[group - groups->items];
        *known = fmax(*known, step->flops / (2 * (double)fr_shape_count(weights)));
    }
    fr_arena_free(&trace.arena);
    return status;
}

// Returns whether any group is offered it.
static bool offer(const fr_groups *groups, fr_precision precision, const double *rows) {
    bool any = false;
    for (size_t i = 0; i < groups->count; i++) {
        bool suits = !rounds_only_weights(precision) || (rows[i] > 0 && rows[i] <= MOST_ROWS_FOR_WEIGHTS);
        any |= groups->items[i].with[precision].is_offered = groups->items[i].is_measurable && suits;
    }
    return any;
}

// Groups with the same steps get the median of their times. That takes out more noise, and leaves it to their errors
// alone which of them comes first.
static double pooled_seconds(const fr_groups *groups, const fr_timing *timing, size_t index, double *scratch) {
    size_t count = 0;
    for (size_t i = 0; i < groups->count; i++) {
        if (fr_key_equal(groups->items[i].kind, groups->items[index].kind) &&
            fr_key_equal(timing->groups[i].steps, timing->groups[index].steps))
            scratch[count++] = timing->groups[i].seconds;
    }
    return fr_quantile(scratch, count, 0.5);
}

static void take_times(const fr_groups *groups, const fr_timing *timings, const fr_precision *precisions, size_t count,
                       double *scratch) {
    for (size_t i = 0; i < groups->count; i++) groups->items[i].kind = timings[0].groups[i].steps;
    for (size_t i = 0; i < groups->count; i++) {
        for (size_t method = 0; method < count; method++) {
            fr_method_facts *facts = &groups->items[i].with[precisions[method]];
            facts->seconds = pooled_seconds(groups, &timings[method], i, scratch);
            fr_key steps = timings[method].groups[i].steps;
            if (method && (fr_key_equal(steps, (fr_key){0}) || fr_key_equal(groups->items[i].kind, (fr_key){0})))
                facts->is_offered = false;
            // The backend had nothing faster than a more accurate method, so any difference in time is noise.
            for (size_t earlier = 0; earlier < method; earlier++)
                if (fr_key_equal(steps, timings[earlier].groups[i].steps)) facts->is_offered = false;
        }
    }
}

fr_status fr_time_groups(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples) {
    double *scratch = fr_arena_alloc(&harness->arena, groups->count, sizeof *scratch);
    FR_NEED(scratch);
    FR_TRY(count_rows(harness, groups, samples, scratch));
    fr_timing timings[FR_METHOD_COUNT] = {{harness->float32}};
    fr_precision precisions[FR_METHOD_COUNT] = {FR_PRECISION_F32};
    size_t count = 1;
    fr_status status = NULL;
    for (size_t method = 1; !status && method < FR_METHOD_COUNT; method++) {
        if (!offer(groups, fr_methods[method], scratch)) continue;
        fr_give_groups(groups, precisions[count] = fr_methods[method]);
        status = fr_open_trial_of_groups(harness, groups, false, &timings[count++].trial);
    }
    if (!status) status = fr_time_trials(harness, groups, samples, timings, count);
    if (!status) take_times(groups, timings, precisions, count, scratch);
    for (size_t i = 1; i < count; i++) ferrule_session_release(timings[i].trial);
    return status;
}
