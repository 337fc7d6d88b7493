#include "session/session.h"

#include <stdio.h>
#include <string.h>

#include "backend/prepared.h"
#include "base/cpus.h"
#include "base/log.h"
#include "onnx/ports.h"
#include "onnx/source.h"
#include "ops/random.h"
#include "session/batch_run.h"

// Each set of fed defaults gets a program of its own, up to this number. Later sets share one program that takes every
// default as an input.
#define MOST_VARIANTS 8

// ---- Programs ----

void fr_session_lock(ferrule_session *session) {
    fr_monitor_enter(&session->monitor);
    while (fr_claim_holds(session->changing)) fr_monitor_wait(&session->monitor);
    session->changing = fr_claim_now();
    fr_monitor_leave(&session->monitor);
}

void fr_session_unlock(ferrule_session *session) {
    fr_monitor_enter(&session->monitor);
    session->changing = 0;
    fr_monitor_notify(&session->monitor);
    fr_monitor_leave(&session->monitor);
}

static fr_status graph_with_inputs(const fr_model *model, const bool *fed, fr_graph **graph) {
    FR_TRY(fr_graph_clone(model->graph, graph));
    // An input that is declared a scalar takes any shape.
    for (size_t i = 0; i < (*graph)->inputs.count; i++)
        (*graph)->inputs.items[i]->shape_is_checked = (*graph)->inputs.items[i]->shape.rank > 0;
    for (size_t i = 0; fed && i < model->default_edges.count; i++) {
        if (!fed[i]) continue;
        const ferrule_port *port = &model->default_inputs.items[i];
        fr_edge *edge = (*graph)->edges.items[model->default_edges.items[i]->id];
        edge->weight = NULL;
        edge->shape.rank = port->rank <= FR_MAX_RANK ? port->rank : FR_UNKNOWN;
        for (int axis = 0; axis < edge->shape.rank; axis++) edge->shape.dims[axis] = port->dims[axis];
        if (FR_PUSH(&(*graph)->arena, (*graph)->inputs, edge)) continue;
        fr_graph_free(*graph);
        return fr_out_of_memory();
    }
    return NULL;
}

fr_status fr_session_add_program(ferrule_session *session, const bool *fed, const ferrule_device *first,
                                 const char *prefix, fr_program **program) {
    FR_NEED(FR_PUSH(NULL, session->unfinished, NULL));
    fr_program **made = &session->unfinished.items[session->unfinished.count - 1];
    fr_graph *graph;
    fr_status status = graph_with_inputs(session->model, fed, &graph);
    if (!status) status = fr_program_create(graph, &session->devices, first, session->cache, prefix, made);
    if (!*made) session->unfinished.count--;
    FR_TRY(status);
    if (fed)
        FR_NEED((*made)->fed = fr_arena_copy(&(*made)->arena, fed, session->model->default_edges.count, sizeof *fed));
    *program = *made;
    session->unfinished.count--;

    fr_program *last = session->program;
    while (last && last->next) last = last->next;
    if (last) last->next = *program;
    if (!last) session->program = *program;
    return NULL;
}

// The program that takes just what `fed` marks, or once there are many, one that takes at least that.
static fr_program *find_variant(const ferrule_session *session, const bool *fed, size_t *variant_count) {
    size_t count = session->model->default_edges.count;
    *variant_count = 0;
    for (fr_program *program = session->program->next; program; program = program->next) {
        if (!program->fed) continue;
        if (++*variant_count > MOST_VARIANTS || !memcmp(program->fed, fed, count * sizeof *fed)) return program;
    }
    return NULL;
}

static fr_status add_variant(ferrule_session *session, const bool *fed, fr_program **program) {
    size_t variant_count;
    *program = find_variant(session, fed, &variant_count);
    if (*program) return NULL;
    const fr_edge_list *defaults = &session->model->default_edges;
    bool *taken = fr_alloc(defaults->count, sizeof *taken);
    FR_NEED(taken);
    for (size_t i = 0; i < defaults->count; i++)
        taken[i] = variant_count < MOST_VARIANTS ? fed[i] : fr_edge_is_read(defaults->items[i]);
    char prefix[32];
    snprintf(prefix, sizeof prefix, "fed_%016llx/",
             (unsigned long long)fr_key_bytes((fr_key){0}, taken, defaults->count * sizeof *taken).low);
    *program = variant_count < MOST_VARIANTS ? NULL : find_variant(session, taken, &variant_count);
    fr_status status = *program ? NULL : fr_session_add_program(session, taken, NULL, prefix, program);
    fr_free(taken);
    return status;
}

fr_status fr_session_program_for(ferrule_session *session, const bool *fed, const fr_program **program) {
    size_t variant_count;
    *program = session->program;
    if (!memchr(fed, true, session->model->default_edges.count)) return NULL;
    *program = find_variant(session, fed, &variant_count);
    if (*program) return NULL;
    fr_program *added = NULL;
    fr_session_lock(session);
    fr_status status = add_variant(session, fed, &added);
    fr_session_unlock(session);
    *program = added;
    return status;
}

// ---- Opening and closing ----

static fr_status open_devices(ferrule_session *session, const ferrule_options *options, const fr_setting_list *stored) {
    FR_TRY(fr_settings_resolve(options, stored, &session->settings));
    // A model that comes from memory may have been decrypted there, so its weights go to disk only on request.
    if (!session->settings.cache_dir_is_named && !fr_source_has_name(session->model->sources.items[0])) {
        session->settings.cache_dir = "";
    }
    return fr_runtime_open_devices(session->runtime, &session->settings, session->prepared,
                                   session->model->graph->opset, &session->devices);
}

static bool names_devices(const char *option) {
    return !strcmp(option, "backends") || !strcmp(option, "device") || !strcmp(option, "placement") ||
           !strcmp(option, "batch_split") || !strcmp(option, "require_full");
}

// A bundle opens even where the devices that it was made for are missing.
static fr_status open_without_stored_devices(ferrule_session *session, const ferrule_options *options,
                                             const fr_setting_list *stored, fr_status cause) {
    fr_setting_list rest = {0};
    fr_status status = NULL;
    for (size_t i = 0; !status && i < stored->count; i++) {
        if (!names_devices(stored->items[i].name) && !FR_PUSH(NULL, rest, stored->items[i]))
            status = fr_out_of_memory();
    }
    fr_device_set_close(&session->devices);
    fr_settings_free(&session->settings);
    if (!status) status = open_devices(session, options, &rest);
    if (!status)
        fr_log(FERRULE_LOG_WARNING, "not using the devices that the bundle names: %s", ferrule_status_message(cause));
    ferrule_status_free(cause);
    fr_free(rest.items);
    return status;
}

static fr_status start_session(ferrule_session *session, ferrule_runtime *runtime, const ferrule_options *options,
                               const fr_setting_list *stored) {
    FR_TRY(fr_runtime_acquire(runtime, &session->runtime));
    fr_admission_count_cores(fr_quota_cpus());
    FR_TRY(fr_prepared_create(&session->prepared));
    fr_status status = open_devices(session, options, stored);
    if (stored && ferrule_status_code(status) == FERRULE_UNAVAILABLE) {
        status = open_without_stored_devices(session, options, stored, status);
    }
    FR_TRY(status);
    FR_TRY(fr_context(fr_keep_outputs(session->model, &session->settings.outputs), "option outputs"));
    FR_TRY(fr_cache_create(&session->settings, session->model, session->prepared, &session->cache));
    FR_TRY(fr_start_random_streams(session->model->graph));
    fr_program *program;
    FR_TRY(fr_session_add_program(session, NULL, NULL, "", &program));
    FR_TRY(fr_cache_guard_model(session->cache));
    return fr_batch_prepare(session);
}

fr_status fr_session_create(ferrule_runtime *runtime, fr_model *model, const ferrule_options *options,
                            const fr_setting_list *stored, ferrule_session **session) {
    ferrule_session *created = *session = fr_alloc(1, sizeof *created);
    if (!created) {
        fr_model_free(model);
        return fr_out_of_memory();
    }
    atomic_init(&created->references, 1);
    created->model = model;
    fr_monitor_init(&created->monitor);
    fr_status status = start_session(created, runtime, options, stored);
    if (status) {
        ferrule_session_release(created);
        *session = NULL;
    }
    return status;
}

void ferrule_session_release(ferrule_session *session) {
    if (!session || atomic_fetch_sub(&session->references, 1) != 1) return;
    fr_splitter_free(session->splitter);
    if (session->cache) fr_cache_free(session->cache);
    for (fr_program *program = session->program, *next; program; program = next) {
        next = program->next;
        fr_program_free(program);
    }
    for (size_t i = 0; i < session->unfinished.count; i++) fr_program_free(session->unfinished.items[i]);
    fr_free(session->unfinished.items);
    fr_device_set_close(&session->devices);
    if (session->prepared) fr_prepared_free(session->prepared);
    fr_model_free(session->model);
    fr_settings_free(&session->settings);
    fr_monitor_destroy(&session->monitor);
    ferrule_runtime_release(session->runtime);
    fr_free(session);
}

// ---- Ports ----

static const ferrule_port *port_at(const fr_port_list *ports, size_t index) {
    return index < ports->count ? &ports->items[index] : NULL;
}

size_t ferrule_session_input_count(const ferrule_session *session) {
    return session ? session->model->inputs.count : 0;
}

const ferrule_port *ferrule_session_input(const ferrule_session *session, size_t index) {
    return session ? port_at(&session->model->inputs, index) : NULL;
}

size_t ferrule_session_default_input_count(const ferrule_session *session) {
    return session ? session->model->default_inputs.count : 0;
}

const ferrule_port *ferrule_session_default_input(const ferrule_session *session, size_t index) {
    return session ? port_at(&session->model->default_inputs, index) : NULL;
}

size_t ferrule_session_output_count(const ferrule_session *session) {
    return session ? session->model->outputs.count : 0;
}

const ferrule_port *ferrule_session_output(const ferrule_session *session, size_t index) {
    return session ? port_at(&session->model->outputs, index) : NULL;
}
