// Trying each segment's conversion without running anything, at shapes followed from nominal inputs.
#include "backend/sizing.h"
#include "passes/passes.h"
#include "report/nominal_signatures.h"
#include "session/session.h"

// Checks the made-up shapes against the segment's shape rules first, so that the backend is not blamed for bad ones.
static fr_status fits(const fr_step *step, const fr_tensor *signature, bool *usable) {
    *usable = true;
    if (!fr_device_specialises(fr_slot_inspect(step->slot).device, step->part->segment.graph)) return NULL;
    fr_graph *specialised = NULL;
    fr_status failure = fr_specialise(step->part->segment.graph, signature, &specialised);
    if (ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY) return failure;
    *usable = !failure;
    if (!failure) fr_graph_free(specialised);
    ferrule_status_free(failure);
    return NULL;
}

static fr_status try_segment(fr_step *step, const fr_tensor *signature, void *context) {
    const ferrule_session *session = context;
    bool usable;
    FR_TRY(fits(step, signature, &usable));
    if (!usable) {
        step->dry_run = "not tried: no nominal shapes fit it";
        return NULL;
    }
    fr_status failure = fr_slot_dry_run(step->slot, signature);
    bool fell_back = fr_slot_inspect(step->slot).device != step->part->segment.candidates[0];
    step->dry_run = failure ? "failed" : fell_back ? "fell back" : "passed";
    if (session->settings.require_full || ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY) return failure;
    ferrule_status_free(failure);
    return NULL;
}

ferrule_status *ferrule_session_dry_run(ferrule_session *session) {
    if (!session) return fr_error(FERRULE_INVALID_ARGUMENT, "the session is NULL");
    fr_edition *edition = fr_session_hold(session);
    fr_status status = NULL;
    for (const fr_program *program = edition->program; program && !status; program = program->next)
        status = fr_visit_nominal_signatures(program->plan, try_segment, session);
    fr_edition_release(edition);
    return status;
}
