#include "precision/adopt.h"

#include <malloc.h>
#include <string.h>

#include "base/log.h"
#include "bundle/profiles.h"
#include "ferrule/precision.h"
#include "graph/json_numbers.h"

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

// A device that knows only the option `precision` may have gained or lost layers.
static bool is_partitioned_alike(const fr_edition *edition, const fr_edition *old) {
    for (size_t i = 0; i < edition->program->segments.count; i++)
        if (!counterpart(old, edition->program->segments.items[i])) return false;
    return true;
}

static fr_status inherit_profiles(fr_edition *edition, fr_edition *old) {
    for (const fr_program *program = old->program, *twin; program; program = program->next)
        if (program->fed) FR_TRY(fr_edition_program_for(edition, program->fed, &twin));
    if (!is_partitioned_alike(edition, old)) return fr_edition_derive_profiles(edition, old);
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
    bool has_recorded = fr_cache_inherit_history(edition->cache, NULL, old->cache, NULL);
    edition->lacks_recordings = old->lacks_recordings || (has_recorded && !is_partitioned_alike(edition, old));
    for (const fr_program *program = edition->program; program; program = program->next) {
        for (size_t i = 0; i < program->segments.count; i++) {
            fr_slot *slot = counterpart(old, program->segments.items[i]);
            if (slot) fr_cache_inherit_history(edition->cache, program->segments.items[i]->slot, old->cache, slot);
        }
    }
}

fr_status fr_session_adopt(ferrule_session *session, const fr_choices *choices) {
    fr_edition *old = fr_session_hold_steady(session), *edition;
    if (fr_choices_equal(choices, &old->choices)) {
        fr_session_release_steady(old);
        return NULL;
    }
    fr_session_lock(session);
    bool was_muted = fr_log_mute(true); // the model's warnings were given when it was opened
    fr_status status = fr_edition_create(session, choices, NULL, &edition);
    fr_log_mute(was_muted);
    fr_session_unlock(session);
    if (!status) status = fr_cache_inherit_guard(edition->cache);
    if (!status) status = inherit_profiles(edition, old);
    if (!status) status = fr_cache_build(edition->cache, false, NULL, NULL);
    if (!status) {
        inherit_history(edition, old);
        session->edition = edition;
    }
    fr_session_release_steady(old);
    if (!status) fr_cache_retire(old->cache);
    fr_edition_release(status ? edition : old); // the session's own hold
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
    if (!status) status = fr_choices_read(root, NULL, session->model->graph, &choices);
    cJSON_Delete(root);
    if (!status) status = fr_session_adopt(session, &choices);
    fr_choices_free(&choices);
    return fr_context(status, "choices");
}
