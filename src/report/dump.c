// The graph as text after a stage of the pipeline. The stages are run again on a copy, so the session does not change.
#include "backend/engine.h"
#include "backend/sizing.h"
#include "base/text.h"
#include "pipeline/pipeline.h"
#include "report/nominal_signatures.h"
#include "session/session.h"

typedef struct dump {
    const char *stage;
    fr_phase phase;
    fr_text text;
} dump;

static fr_status add_graph(dump *state, const fr_graph *graph) {
    char *printed;
    FR_TRY(fr_graph_print(graph, &printed));
    fr_text_add(&state->text, "%s", printed);
    fr_free(printed);
    return NULL;
}

static fr_status add_model(dump *state, const fr_edition *edition) {
    ferrule_session *session = edition->session;
    fr_graph *graph;
    FR_TRY(fr_graph_clone(session->model->graph, &graph));
    fr_edition_stamp(edition, graph);
    fr_session_lock(session);
    fr_status status = fr_partition_preview(graph, &session->devices, state->stage);
    fr_session_unlock(session);
    if (!status) status = add_graph(state, graph);
    fr_graph_free(graph);
    return status;
}

static fr_status add_prelude_and_body(dump *state, const fr_prelude *prelude, const fr_graph *body) {
    if (prelude->graph && !prelude->serves_one_length) {
        fr_text_add(&state->text, "# the prelude, which each run works out for the length of its cache\n");
        FR_TRY(add_graph(state, prelude->graph));
        fr_text_add(&state->text, "# the body, which serves every length\n");
    }
    return add_graph(state, body);
}

// Nominal shapes are a guess, so a segment that refuses them gets a note, and the others are still shown.
static fr_status add_specialised(dump *state, const ferrule_device *device, const fr_graph *prepared,
                                 const fr_tensor *signature, const fr_cache_input *caches) {
    fr_graph *specialised;
    fr_prelude prelude;
    fr_pipeline pipeline = fr_signature_pipeline(device);
    pipeline.last = state->stage;
    fr_status status = fr_run_signature_stages(prepared, &pipeline, signature, caches, &prelude, &specialised);
    if (!status) status = add_prelude_and_body(state, &prelude, specialised);
    fr_graph_free(prelude.graph);
    fr_graph_free(specialised);
    ferrule_code code = ferrule_status_code(status);
    if (!status || code == FERRULE_OUT_OF_MEMORY || code == FERRULE_IO_ERROR || code == FERRULE_INTERNAL_ERROR)
        return status;
    fr_text_add(&state->text, "# not specialised, because no nominal shapes fit it: ");
    fr_text_add_escaped(&state->text, ferrule_status_message(status));
    fr_text_add(&state->text, "\n");
    ferrule_status_free(status);
    return add_graph(state, prepared);
}

static fr_status add_segment(fr_step *step, const fr_tensor *signature, void *context) {
    dump *state = context;
    const fr_segment *segment = &step->part->segment;
    const ferrule_device *device = fr_slot_inspect(step->slot).device;
    fr_text_add(&state->text, "%s# %s on ", state->text.length ? "\n" : "", segment->name);
    fr_text_add_escaped(&state->text, device->name);
    fr_text_add(&state->text, "\n");

    const fr_cache_input *caches = NULL;
    if (state->phase == FR_PHASE_SIGNATURE && device == segment->candidates[0])
        FR_TRY(fr_slot_cache_inputs(step->slot, &caches));
    if (!fr_anything_varies(caches, segment->graph->inputs.count)) caches = NULL;
    fr_graph *prepared;
    FR_TRY(fr_context(fr_engine_prepare(device, segment->graph, state->stage, &prepared), "%s", segment->name));
    bool specialises = state->phase == FR_PHASE_SIGNATURE && fr_device_specialises(device, segment->graph);
    fr_status status =
        specialises ? add_specialised(state, device, prepared, signature, caches) : add_graph(state, prepared);
    fr_graph_free(prepared);
    return status;
}

ferrule_status *ferrule_session_dump(ferrule_session *session, const char *stage, char **text) {
    if (!session || !stage || !text) return fr_error(FERRULE_INVALID_ARGUMENT, "the session, stage or text is NULL");
    *text = NULL;
    dump state = {stage};
    FR_TRY(fr_phase_of(stage, &state.phase));
    fr_edition *edition = fr_session_hold(session);
    fr_status status = state.phase == FR_PHASE_MODEL
                           ? add_model(&state, edition)
                           : fr_visit_nominal_signatures(edition->program->plan, add_segment, &state);
    fr_edition_release(edition);
    if (!status) return fr_text_finish(&state.text, text);
    fr_text_free(&state.text);
    return status;
}
