// The public calibrator: it collects samples, runs a calibration or a search on them, and has the session adopt the
// result.
#include <math.h>
#include <stdlib.h>

#include "base/float_mode.h"
#include "ferrule/precision.h"
#include "graph/pointer_buffer.h"
#include "onnx/ports.h"
#include "precision/adopt.h"
#include "precision/calibration.h"
#include "precision/screening.h"
#include "precision/search.h"
#include "session/call.h"

struct ferrule_calibrator {
    ferrule_session *session;
    double max_error; // 0 for a calibration alone
    fr_samples samples;
    size_t dropped;
    atomic_bool cancelled;
    bool has_verdict;
    fr_verdict verdict;
};

static bool has_int8_layers(const fr_edition *edition) {
    for (size_t i = 0; i < edition->choices.layers.count; i++)
        if (edition->choices.layers.items[i]->choice.precision == FR_PRECISION_INT8) return true;
    return fr_precision_named(edition->session->settings.precision) == FR_PRECISION_INT8;
}

// The error that a search measured would not hold with another calibration.
static bool takes_calibration(const fr_edition *edition) {
    return edition->choices.outcome.max_error == 0 && has_int8_layers(edition) && fr_takes_choices(edition->program);
}

bool ferrule_session_takes_calibration(ferrule_session *session) {
    if (!session) return false;
    fr_edition *edition = fr_session_hold(session);
    bool takes = takes_calibration(edition);
    fr_edition_release(edition);
    return takes;
}

ferrule_status *ferrule_calibrator_create(ferrule_session *session, ferrule_calibrator **calibrator) {
    if (!session || !calibrator)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the calibrator are needed");
    FR_NEED(*calibrator = fr_alloc(1, sizeof **calibrator));
    atomic_fetch_add(&session->references, 1);
    (*calibrator)->session = session;
    return NULL;
}

void ferrule_calibrator_free(ferrule_calibrator *calibrator) {
    if (!calibrator) return;
    fr_arena_free(&calibrator->verdict.arena);
    fr_samples_free(&calibrator->samples);
    ferrule_session_release(calibrator->session);
    fr_free(calibrator);
}

ferrule_status *ferrule_calibrator_set_max_error(ferrule_calibrator *calibrator, double max_error) {
    if (!calibrator) return fr_error(FERRULE_INVALID_ARGUMENT, "the calibrator is NULL");
    if (!(max_error > 0) || isinf(max_error)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "max_error is a relative error above 0, such as 0.01 for 1%%, not %g",
                        max_error);
    }
    calibrator->max_error = max_error;
    return NULL;
}

void ferrule_calibrator_cancel(ferrule_calibrator *calibrator) {
    if (calibrator) calibrator->cancelled = true;
}

// ---- Samples ----

// Whether the program is one segment that reads the model's inputs, so that its signature is known without a run.
static bool shows_signature(const ferrule_session *session, const fr_program *program, ferrule_value *const *feeds) {
    return !program->next && !session->settings.batch_split && program->plan->step_count == 1 &&
           program->plan->steps->slot && !program->plan->constants.count && fr_feeds_are_plain(session->model, feeds);
}

// `values` has room for the segment's inputs.
static fr_status record_signature(const fr_edition *edition, const fr_sample_inputs *sample, ferrule_value **values) {
    const fr_step *step = edition->program->plan->steps;
    for (size_t i = 0; i < step->part->inputs.count; i++) values[i] = sample->inputs[step->inputs[i]];
    FR_TRY(fr_slot_record(step->slot, values));
    return fr_cache_record_inputs(edition->cache, sample->inputs);
}

// If the session is recording, it notes the sample's shapes as often as the sample was given.
static fr_status record(ferrule_calibrator *calibrator, const fr_sample_inputs *sample) {
    ferrule_session *session = calibrator->session;
    size_t output_count = session->model->outputs.count;
    fr_buffer buffer;
    ferrule_value **outputs = fr_buffer_open(&buffer, output_count + sample->input_count);
    FR_NEED(outputs);
    fr_edition *edition = fr_session_hold(session);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < sample->repeats && fr_cache_is_recording(edition->cache); i++) {
        status = shows_signature(session, edition->program, sample->inputs)
                     ? record_signature(edition, sample, outputs + output_count)
                     : fr_session_call(session, &(fr_execution){.stop = {&calibrator->cancelled}},
                                       &(fr_plan_call){sample->inputs, outputs});
        fr_values_clear(outputs, output_count);
    }
    fr_edition_release(edition);
    fr_buffer_close(&buffer);
    return status;
}

static int compare_numbers(const void *a, const void *b) {
    size_t x = (*(fr_sample_inputs *const *)a)->number, y = (*(fr_sample_inputs *const *)b)->number;
    return (x > y) - (x < y);
}

// In the order in which they came, so that the profiles are those that running them would give.
static fr_status record_kept(ferrule_calibrator *calibrator) {
    const fr_sample_list *kept = &calibrator->samples.kept;
    fr_sample_inputs **sorted = fr_alloc(kept->count, sizeof *sorted);
    FR_NEED(sorted);
    for (size_t i = 0; i < kept->count; i++) sorted[i] = kept->items[i];
    qsort(sorted, kept->count, sizeof *sorted, compare_numbers);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < kept->count; i++) status = record(calibrator, sorted[i]);
    fr_free(sorted);
    return status;
}

static fr_status add_feeds(ferrule_calibrator *calibrator, ferrule_value *const *feeds) {
    const fr_model *model = calibrator->session->model;
    for (size_t i = 0; i < model->inputs.count; i++)
        if (!feeds[i] && model->inputs.items[i].kind != FERRULE_OPTIONAL) return fr_missing_inputs(model, feeds);
    FR_TRY(fr_samples_add(&calibrator->samples, feeds, fr_feed_count(calibrator->session)));
    for (fr_sample_inputs *surplus; (surplus = fr_samples_take_surplus(&calibrator->samples));) {
        calibrator->dropped += surplus->repeats;
        fr_status status = record(calibrator, surplus);
        fr_sample_free(surplus);
        FR_TRY(status);
    }
    return NULL;
}

ferrule_status *ferrule_calibrator_add(ferrule_calibrator *calibrator, const char *const *input_names,
                                       ferrule_value *const *inputs, size_t input_count) {
    if (!calibrator) return fr_error(FERRULE_INVALID_ARGUMENT, "the calibrator is NULL");
    fr_buffer buffer;
    ferrule_value **feeds = fr_buffer_open(&buffer, fr_feed_count(calibrator->session));
    FR_NEED(feeds);
    fr_status status = fr_bind_inputs(calibrator->session->model, input_names, inputs, input_count, feeds);
    if (!status) status = add_feeds(calibrator, feeds);
    fr_buffer_close(&buffer);
    return status;
}

// ---- Running ----

// Sets `changes` if `choices` are to take the place of the session's.
static fr_status calibrate(ferrule_calibrator *calibrator, fr_harness *harness, fr_choices *choices, bool *changes) {
    const fr_sample_list *samples = &calibrator->samples.kept;
    bool has_content = false;
    for (size_t i = 0; i < samples->count; i++) has_content |= !samples->items[i]->is_blank;
    fr_edition *edition = fr_session_hold(calibrator->session);
    *changes = has_content && takes_calibration(edition);
    fr_status status = *changes ? fr_harness_open(harness) : NULL;
    if (!status && *changes)
        status = fr_recalibrate(harness, samples, &edition->choices, choices, &calibrator->verdict);
    *changes &= choices->values.count || edition->choices.values.count;
    fr_edition_release(edition);
    return status;
}

static fr_status find_choices(ferrule_calibrator *calibrator, fr_harness *harness, fr_choices *choices, bool *changes) {
    if (calibrator->max_error == 0) return calibrate(calibrator, harness, choices, changes);
    *changes = true;
    FR_TRY(fr_harness_open(harness));
    return fr_search(harness, &calibrator->samples, calibrator->max_error, choices, &calibrator->verdict);
}

static fr_status run(ferrule_calibrator *calibrator, ferrule_progress_fn progress, void *context, fr_choices *choices) {
    const fr_sample_list *samples = &calibrator->samples.kept;
    fr_harness harness = {calibrator->session, {&calibrator->cancelled}, progress, context};
    bool changes = false;
    fr_status status = find_choices(calibrator, &harness, choices, &changes);
    fr_harness_close(&harness);
    for (size_t i = 0; i < samples->count; i++) fr_sample_forget_outputs(samples->items[i]);
    FR_TRY(status);
    // The last call comes while a callback that cancels can still leave the session as it was.
    if (progress && harness.stage) progress(context, 100, 100, harness.stage);
    FR_TRY(fr_stop_check(harness.stop));
    FR_TRY(record_kept(calibrator));
    return changes ? fr_session_adopt(calibrator->session, choices) : NULL;
}

ferrule_status *ferrule_calibrator_run(ferrule_calibrator *calibrator, ferrule_progress_fn progress, void *context) {
    if (!calibrator) return fr_error(FERRULE_INVALID_ARGUMENT, "the calibrator is NULL");
    fr_arena_free(&calibrator->verdict.arena);
    calibrator->verdict = (fr_verdict){.given = calibrator->samples.given,
                                       .unmeasured = calibrator->dropped,
                                       .distinct = calibrator->samples.kept.count,
                                       .error = NAN,
                                       .held_back_error = NAN,
                                       .max_error = calibrator->max_error};
    fr_choices choices = {0};
    fr_float_mode callers = fr_float_mode_enter();
    fr_status status = run(calibrator, progress, context, &choices);
    fr_float_mode_set(callers);
    fr_choices_free(&choices);
    calibrator->cancelled = false;
    calibrator->has_verdict = !status;
    return fr_context(status, "the precision is unchanged");
}

static fr_status check_verdict(const ferrule_calibrator *calibrator, char **text) {
    if (!calibrator || !text)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a calibrator and a place for the text are needed");
    *text = NULL;
    return calibrator->has_verdict ? NULL : fr_error(FERRULE_INVALID_ARGUMENT, "the calibrator has not finished a run");
}

ferrule_status *ferrule_calibrator_report(const ferrule_calibrator *calibrator, char **json) {
    FR_TRY(check_verdict(calibrator, json));
    return fr_verdict_json(&calibrator->verdict, json);
}

ferrule_status *ferrule_calibrator_summary(const ferrule_calibrator *calibrator, char **text) {
    FR_TRY(check_verdict(calibrator, text));
    return fr_verdict_text(&calibrator->verdict, text);
}
