#include "precision/calibration.h"

#include <math.h>

#include "base/log.h"

// In float32 operations; see fr_harness.
#define RANGES_WORK 2e12
#define CHECK_WORK 2e11

// Fixed scales make convolutions much faster and somewhat less accurate. They are given up only where they ruin the
// answers: if the error is over RUINOUS_ERROR, and also RUINOUS_FACTOR times that of scales found at run time.
#define RUINOUS_ERROR 0.15
#define RUINOUS_FACTOR 3
// Convolutions with less than this share of the arithmetic, such as a transformer's patches, have no speed to gain.
// Their calibration, like that of dense layers, is used only if it adds no error.
#define SMALL_SHARE 0.1

void fr_hold_samples_back(const fr_sample_list *samples) {
    for (size_t i = 0; i < samples->count; i++) samples->items[i]->is_held_back = i % 4 == 1;
}

static fr_status pick(fr_harness *harness, const fr_sample_list *samples, bool held_back, size_t most,
                      fr_sample_list *picked) {
    *picked = (fr_sample_list){0};
    for (size_t i = 0; i < samples->count && picked->count < most; i++) {
        fr_sample_inputs *sample = samples->items[i];
        if (sample->is_held_back == held_back && !sample->is_blank) FR_NEED(FR_PUSH(&harness->arena, *picked, sample));
    }
    return NULL;
}

// ---- The check ----

typedef struct check {
    fr_harness *harness;
    const fr_ranges *ranges;
    const fr_choices *layers;
    fr_precision precision;
    fr_sample_list samples;
    fr_difference *differences; // room for each output's
    double *errors;             // and for each sample's
} check;

typedef struct check_result {
    double typical, largest;
    const char *reshaped;
} check_result;

static fr_status open_trial(const check *work, unsigned kinds, ferrule_session **trial) {
    const fr_node_list *nodes = &work->harness->layers.nodes;
    fr_choices choices = {0};
    fr_status status = NULL;
    for (size_t i = 0; !status && i < nodes->count; i++) {
        fr_precision own = fr_choices_layer(work->layers, nodes->items[i]->name).precision;
        status =
            fr_choices_set_layer(&choices, nodes->items[i]->name, (fr_layer_choice){own ? own : work->precision, true});
    }
    if (!status) status = fr_ranges_export(work->ranges, kinds, &choices);
    if (!status) status = fr_trial_open(work->harness->trials, &(fr_trial_options){&choices}, trial);
    fr_choices_free(&choices);
    return status;
}

// The mean without the worst quarter, so that a wild sample does not decide.
static double typical_error(double *errors, size_t count) {
    double bound = fr_quantile(errors, count, 0.75), sum = 0;
    size_t kept = 0;
    for (; kept < count && errors[kept] <= bound; kept++) sum += errors[kept];
    return sum / (double)kept;
}

static fr_status measure(const check *work, unsigned kinds, check_result *result) {
    ferrule_session *trial = NULL;
    FR_TRY(open_trial(work, kinds, &trial));
    *result = (check_result){0};
    fr_status status = NULL;
    for (size_t i = 0; !status && i < work->samples.count; i++) {
        status = fr_harness_compare(work->harness, trial, work->samples.items[i], work->differences);
        double error = 0;
        for (size_t output = 0; !status && output < work->harness->output_count; output++) {
            error = fmax(error, work->differences[output].error);
            if (work->differences[output].is_reshaped)
                result->reshaped = work->harness->session->model->outputs.items[output].name;
        }
        work->errors[i] = error;
        result->largest = fmax(result->largest, error);
    }
    ferrule_session_release(trial);
    if (!status) result->typical = typical_error(work->errors, work->samples.count);
    return status;
}

static bool convolutions_matter(const fr_layers *layers) {
    double all = 0, convolutions = 0;
    for (size_t i = 0; i < layers->nodes.count; i++) {
        const fr_node *layer = layers->nodes.items[i];
        all += layer->flops;
        if (fr_node_is(layer, OP_Conv)) convolutions += layer->flops;
    }
    return convolutions >= SMALL_SHARE * all;
}

static fr_status run_check(const check *work, fr_checked_calibration *result) {
    check_result with, without;
    FR_TRY(measure(work, result->kinds, &with));
    for (unsigned kind = FR_CALIBRATE_IMAGES; kind <= FR_CALIBRATE_ROWS; kind *= 2) {
        fr_harness_advance(work->harness, kind, 3);
        bool buys_speed = kind == FR_CALIBRATE_IMAGES && convolutions_matter(&work->harness->layers);
        if (!(result->kinds & kind) || (buys_speed && with.typical <= RUINOUS_ERROR)) continue;
        FR_TRY(measure(work, result->kinds & ~kind, &without));
        if (with.typical <= (buys_speed ? RUINOUS_FACTOR : 1) * without.typical) continue;
        result->kinds &= ~kind;
        result->was_ruinous |= buys_speed;
        with = without;
    }
    result->error = with.largest;
    result->reshaped = with.reshaped;
    result->compared = work->samples.count;
    return NULL;
}

// Keeps the held-back samples that have an output to compare and no NaN.
static fr_status pick_comparable(check *work, const fr_sample_list *samples) {
    fr_harness *harness = work->harness;
    fr_sample_list held_back;
    FR_TRY(pick(harness, samples, true, fr_harness_affordable_runs(harness, CHECK_WORK, 4, 16), &held_back));
    ferrule_value **outputs = fr_arena_alloc(&harness->arena, harness->output_count, sizeof *outputs);
    FR_NEED(outputs);
    for (size_t i = 0; i < held_back.count; i++) {
        FR_TRY(fr_harness_expected(harness, held_back.items[i], outputs));
        fr_output_kind kind = FR_OUTPUT_NO_FLOATS;
        for (size_t output = 0; output < harness->output_count; output++) {
            fr_output_kind own = fr_output_kind_of(outputs[output]);
            if (own > kind) kind = own;
            ferrule_value_release(outputs[output]);
        }
        if (kind == FR_OUTPUT_COMPARABLE) FR_NEED(FR_PUSH(&harness->arena, work->samples, held_back.items[i]));
    }
    return NULL;
}

static size_t affordable_samples(const fr_harness *harness) {
    return fr_harness_affordable_runs(harness, RANGES_WORK, 32, 512);
}

fr_status fr_calibrate(fr_harness *harness, const fr_sample_list *samples, const fr_choices *layers,
                       fr_precision precision, size_t end, fr_checked_calibration *result) {
    *result = (fr_checked_calibration){.error = NAN};
    fr_harness_begin_stage(harness, "calibrating", (harness->stage_end + 2 * end) / 3);
    fr_sample_list observed;
    FR_TRY(pick(harness, samples, false, affordable_samples(harness), &observed));
    FR_TRY(fr_ranges_create(harness, &result->ranges));
    FR_TRY(fr_ranges_observe(result->ranges, &observed));
    result->kinds = fr_ranges_kinds(result->ranges);

    fr_harness_begin_stage(harness, "checking the calibration", end);
    check work = {harness, result->ranges, layers, precision};
    FR_NEED(work.differences = fr_arena_alloc(&harness->arena, harness->output_count, sizeof *work.differences));
    FR_NEED(work.errors = fr_arena_alloc(&harness->arena, samples->count, sizeof *work.errors));
    if (!fr_harness_random_node(harness)) FR_TRY(pick_comparable(&work, samples));
    return work.samples.count ? run_check(&work, result) : NULL;
}

// ---- A calibration for precisions that are already chosen ----

static fr_status copy_layers(const fr_choices *from, fr_choices *to) {
    for (size_t i = 0; i < from->layers.count; i++)
        FR_TRY(fr_choices_set_layer(to, from->layers.items[i]->name, from->layers.items[i]->choice));
    return NULL;
}

fr_status fr_recalibrate(fr_harness *harness, const fr_sample_list *samples, const fr_choices *current,
                         fr_choices *choices, fr_verdict *verdict) {
    fr_hold_samples_back(samples);
    FR_TRY(fr_harness_estimate_work(harness, samples));
    fr_checked_calibration checked;
    FR_TRY(fr_calibrate(harness, samples, current, fr_precision_named(harness->session->settings.precision), 80,
                        &checked));

    // The held-back samples have done their job, and more samples mean less clipping.
    fr_harness_begin_stage(harness, "calibrating", 100);
    fr_sample_list held_back;
    FR_TRY(pick(harness, samples, true, affordable_samples(harness) / 3, &held_back));
    unsigned refused = fr_ranges_kinds(checked.ranges) & ~checked.kinds;
    if (checked.kinds || !refused) FR_TRY(fr_ranges_observe(checked.ranges, &held_back));
    verdict->calibrated = fr_ranges_kinds(checked.ranges) & ~refused;
    verdict->calibration_samples = fr_ranges_sample_count(checked.ranges);
    verdict->held_back = verdict->compared = checked.compared;
    verdict->error = verdict->held_back_error = checked.error;
    if (checked.was_ruinous) {
        fr_log(FERRULE_LOG_WARNING, "calibrated scales ruin this model's answers on held-back samples, so its "
                                    "convolutions find their scales at run time");
    }
    if (verdict->calibrated && samples->count == 1)
        fr_log(FERRULE_LOG_WARNING, "calibrating from one sample, with none left to check the result on; give more");
    FR_TRY(copy_layers(current, choices));
    return fr_ranges_export(checked.ranges, verdict->calibrated, choices);
}
