// Running each segment beside `reference`, on the same inputs, to find the one that is wrong.
//
// The segment's engine is compiled here and not taken from the cache, where a stand-in could hide it. The run goes
// on with the values of `reference`, so that one wrong segment does not disturb those after it.
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/map.h"
#include "graph/pointer_buffer.h"
#include "report/agreement.h"
#include "session/call.h"

// A segment on one device, with the engine for the last inputs.
typedef struct contender {
    const ferrule_device *device;
    ferrule_device for_jobs; // a copy of it that shares the edition's prepared weights
    fr_graph *prepared;
    fr_engine engine;
} contender;

typedef struct finding {
    const fr_step *step;
    contender tested, oracle;
    int64_t runs;
    bool compared;
    double error;
    const char *worst_output;
} finding;

typedef struct verifier {
    fr_edition *edition;
    double tolerance;
    fr_arena arena;
    fr_map by_step;
    FR_LIST(finding *) findings; // in the order in which they first ran
    const finding *first_difference;
    fr_scratch scratch;
} verifier;

// ---- Running ----

static void retire(contender *runner) {
    fr_engine_release(&runner->engine);
    fr_graph_free(runner->prepared);
    *runner = (contender){0};
}

static fr_status compile(const verifier *work, contender *runner, const ferrule_device *device,
                         const fr_segment *segment, const fr_tensor *signature) {
    if (runner->device != device) retire(runner);
    if (runner->engine.device && !runner->engine.specialised) return NULL;
    fr_engine_release(&runner->engine);
    runner->device = device;
    runner->for_jobs = *device;
    runner->for_jobs.prepared = work->edition->prepared;
    if (!runner->prepared) FR_TRY(fr_engine_prepare(&runner->for_jobs, segment->graph, NULL, &runner->prepared));
    return fr_engine_compile(
        &(ferrule_job){.device = &runner->for_jobs, .graph = runner->prepared, .segment = segment->graph}, signature,
        &runner->engine);
}

// If the device fails to build the segment, the slot learns so, and its next candidate is the one tested.
static fr_status compile_tested(const verifier *work, finding *found, const fr_tensor *signature) {
    const fr_step *step = found->step;
    const ferrule_device *device = fr_slot_inspect(step->slot).device;
    fr_status failure = compile(work, &found->tested, device, &step->part->segment, signature);
    if (!failure || ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY) return failure;
    ferrule_status_free(fr_slot_dry_run(step->slot, signature));
    if (fr_slot_inspect(step->slot).device == device) return failure;
    ferrule_status_free(failure);
    return compile_tested(work, found, signature);
}

static bool has_oracle(const verifier *work, const fr_segment *segment) {
    for (size_t i = 0; i < segment->graph->nodes.count; i++) {
        if (!fr_device_converter(work->edition->session->devices.reference, segment->graph->nodes.items[i], NULL))
            return false;
    }
    return true;
}

static fr_status compare_outputs(verifier *work, finding *found, const fr_tensor *signature, ferrule_run *run) {
    const fr_part *part = found->step->part;
    FR_TRY(compile(work, &found->oracle, work->edition->session->devices.reference, &part->segment, signature));
    ferrule_run oracle_run = *run;
    FR_NEED(oracle_run.outputs = fr_alloc(run->output_count, sizeof *run->outputs));
    fr_status status = fr_engine_run(&found->oracle.engine, &oracle_run);
    for (size_t i = 0; !status && i < run->output_count; i++) {
        double error = fr_error_between(run->outputs[i], oracle_run.outputs[i], fr_edition_is_lowered(work->edition));
        if (error > found->error) found->worst_output = part->outputs.items[i]->name;
        found->error = fmax(found->error, error);
        ferrule_run_set_output(run, i, ferrule_value_retain(oracle_run.outputs[i]));
    }
    fr_values_clear(oracle_run.outputs, run->output_count);
    fr_free(oracle_run.outputs);
    found->compared = true;
    if (found->error > work->tolerance && !work->first_difference) work->first_difference = found;
    return status;
}

static fr_status run_both(verifier *work, finding *found, fr_tensor *signature, ferrule_run *run) {
    const fr_segment *segment = &found->step->part->segment;
    for (size_t i = 0; i < run->input_count; i++) {
        signature[i] = run->inputs[i]->tensor;
        if (!segment->keyed_inputs[i]) signature[i].data = NULL;
    }
    found->runs++;
    run->scratch = &work->scratch;
    FR_TRY(compile_tested(work, found, signature));
    FR_TRY(fr_engine_run(&found->tested.engine, run));
    if (fr_device_is_reference(found->tested.device)) {
        found->compared = true;
        return NULL;
    }
    return has_oracle(work, segment) ? compare_outputs(work, found, signature, run) : NULL;
}

static fr_status run_segment(void *context, const fr_step *step, ferrule_run *run) {
    verifier *work = context;
    fr_key key = fr_name_key(step->part->segment.name);
    finding *found = fr_map_get(&work->by_step, key);
    if (!found) {
        FR_NEED(found = fr_arena_alloc(&work->arena, 1, sizeof *found));
        found->step = step;
        FR_NEED(fr_map_put(&work->by_step, key, found) && FR_PUSH(&work->arena, work->findings, found));
    }
    fr_tensor *signature = fr_alloc(run->input_count, sizeof *signature);
    FR_NEED(signature);
    fr_status status = run_both(work, found, signature, run);
    fr_free(signature);
    return fr_context(status, "%s", step->part->segment.name);
}

// ---- The result ----

static void add_finding(fr_json *out, const finding *found, double tolerance) {
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "name", found->step->part->segment.name);
    fr_json_string(out, "backend", found->tested.device->backend.name);
    fr_json_string(out, "device", found->tested.device->name);
    fr_json_number(out, "runs", (double)found->runs);
    // JSON has no infinity.
    if (found->compared) fr_json_number(out, "error", fmin(found->error, 1e30));
    if (found->compared) fr_json_bool(out, "agrees", found->error <= tolerance);
    if (!found->compared) fr_json_null(out, "error");
    if (!found->compared) fr_json_null(out, "agrees");
    fr_json_string(out, "worst_output", found->worst_output);
    fr_json_end(out);
}

static fr_status describe(const verifier *work, char **json) {
    fr_json out = {0};
    fr_json_begin_object(&out, NULL);
    fr_json_begin_array(&out, "segments");
    for (size_t i = 0; i < work->findings.count; i++) add_finding(&out, work->findings.items[i], work->tolerance);
    fr_json_end(&out);
    const finding *first = work->first_difference;
    fr_json_string(&out, "first_difference", first ? first->step->part->segment.name : NULL);
    fr_json_number(&out, "tolerance", work->tolerance);
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}

ferrule_status *ferrule_session_verify(ferrule_session *session, const char *const *input_names,
                                       ferrule_value *const *inputs, size_t input_count, double tolerance,
                                       char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    *json = NULL;
    if (!(tolerance >= 0)) return fr_error(FERRULE_INVALID_ARGUMENT, "the tolerance is %g, not 0 or more", tolerance);
    size_t output_count = session->model->outputs.count;
    ferrule_value **outputs = fr_alloc(output_count, sizeof *outputs);
    FR_NEED(outputs);
    verifier work = {.edition = fr_session_hold(session), .tolerance = tolerance};
    fr_execution execution = {.edition = work.edition, .run_segment = run_segment, .context = &work};
    fr_status status =
        fr_session_run_named(session, &execution, input_names, inputs, input_count, NULL, outputs, output_count);
    if (!status) status = describe(&work, json);
    fr_values_clear(outputs, output_count);
    fr_free(outputs);
    for (size_t i = 0; i < work.findings.count; i++) {
        retire(&work.findings.items[i]->tested);
        retire(&work.findings.items[i]->oracle);
    }
    fr_scratch_free(&work.scratch);
    fr_map_free(&work.by_step);
    fr_arena_free(&work.arena);
    fr_edition_release(work.edition);
    return status;
}
