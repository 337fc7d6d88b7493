// Giving a live session other choices of precision.
#include <malloc.h>
#include <string.h>

#include "ferrule/precision.h"
#include "graph/json_numbers.h"
#include "session/session.h"

fr_edition *fr_session_hold_steady(ferrule_session *session) {
    fr_monitor_enter(&session->monitor);
    while (fr_claim_holds(session->steady)) fr_monitor_wait(&session->monitor);
    session->steady = fr_claim_now();
    fr_monitor_leave(&session->monitor);
    return fr_session_hold(session);
}

void fr_session_release_steady(fr_edition *edition) {
    ferrule_session *session = edition->session;
    fr_monitor_enter(&session->monitor);
    session->steady = 0;
    fr_monitor_notify(&session->monitor);
    fr_monitor_leave(&session->monitor);
    fr_edition_release(edition);
}

// ---- What the new edition takes over ----

static bool has_same_inputs(const fr_segment *a, const fr_segment *b) {
    const fr_edge_list *mine = &a->graph->inputs, *other = &b->graph->inputs;
    if (strcmp(a->name, b->name) != 0 || mine->count != other->count) return false;
    for (size_t i = 0; i < mine->count; i++) {
        if (strcmp(mine->items[i]->name, other->items[i]->name) != 0 || a->keyed_inputs[i] != b->keyed_inputs[i] ||
            !fr_type_equal(&mine->items[i]->type, &other->items[i]->type))
            return false;
    }
    return true;
}

// The old edition's slot for the same signatures, or NULL.
static fr_slot *counterpart(const fr_edition *old, const fr_step *step) {
    for (const fr_program *program = old->program; program; program = program->next) {
        for (size_t i = 0; i < program->segments.count; i++) {
            const fr_step *other = program->segments.items[i];
            if (has_same_inputs(&step->part->segment, &other->part->segment)) return other->slot;
        }
    }
    return NULL;
}

static fr_status inherit_profiles(fr_edition *edition, const fr_edition *old) {
    for (const fr_program *program = old->program, *twin; program; program = program->next)
        if (program->fed) FR_TRY(fr_edition_program_for(edition, program->fed, &twin));
    FR_TRY(fr_cache_inherit_profiles(edition->cache, NULL, old->cache, NULL));
    for (const fr_program *program = edition->program; program; program = program->next) {
        for (size_t i = 0; i < program->segments.count; i++) {
            fr_slot *slot = counterpart(old, program->segments.items[i]);
            if (slot)
                FR_TRY(fr_cache_inherit_profiles(edition->cache, program->segments.items[i]->slot, old->cache, slot));
        }
    }
    return NULL;
}

static void inherit_history(fr_edition *edition, const fr_edition *old) {
    fr_cache_record(edition->cache, fr_cache_is_recording(old->cache));
    fr_cache_inherit_history(edition->cache, NULL, old->cache, NULL);
    for (const fr_program *program = edition->program; program; program = program->next) {
        for (size_t i = 0; i < program->segments.count; i++) {
            fr_slot *slot = counterpart(old, program->segments.items[i]);
            if (slot) fr_cache_inherit_history(edition->cache, program->segments.items[i]->slot, old->cache, slot);
        }
    }
}

fr_status fr_session_adopt(ferrule_session *session, const fr_choices *choices) {
    fr_edition *old = fr_session_hold_steady(session), *edition;
    fr_session_lock(session);
    fr_status status = fr_edition_create(session, choices, NULL, &edition);
    fr_session_unlock(session);
    if (!status) status = fr_cache_inherit_guard(edition->cache);
    if (!status) status = inherit_profiles(edition, old);
    if (!status) status = fr_cache_build(edition->cache, false, NULL, NULL);
    if (!status) {
        inherit_history(edition, old);
        session->edition = edition;
    }
    fr_edition_release(status ? edition : old); // the session's own hold
    fr_session_release_steady(old);
#ifdef __GLIBC__
    malloc_trim(0); // or the allocator would keep what the old plans held
#endif
    return status;
}

// ---- The public calls ----

ferrule_status *ferrule_session_choices(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    *json = NULL;
    fr_layers layers;
    fr_status status = fr_layers_find(session->model->graph, &layers);
    fr_json document = {0};
    fr_edition *edition = fr_session_hold(session);
    if (!status) fr_choices_write(&edition->choices, &layers, &document, NULL);
    fr_edition_release(edition);
    fr_layers_free(&layers);
    return status ? status : fr_json_finish(&document, json);
}

ferrule_status *ferrule_session_set_choices(ferrule_session *session, const char *json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and the choices are needed");
    cJSON *root;
    fr_choices choices = {0};
    fr_status status = fr_json_parse_object(json, strlen(json), &root);
    if (!status) status = fr_choices_read(root, session->model->graph, &choices);
    cJSON_Delete(root);
    if (!status) status = fr_session_adopt(session, &choices);
    fr_choices_free(&choices);
    return fr_context(status, "choices");
}
