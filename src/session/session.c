#include "session/session.h"

#include <string.h>

#include "backend/prepared.h"
#include "base/cpus.h"
#include "base/log.h"
#include "onnx/overrides.h"
#include "onnx/ports.h"
#include "onnx/source.h"
#include "ops/random.h"
#include "session/trial.h"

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

// ---- Opening and closing ----

static fr_status open_devices(ferrule_session *session, const ferrule_options *options, const fr_setting_list *stored) {
    FR_TRY(fr_settings_resolve(options, stored, &session->settings));
    // A model that comes from memory may have been decrypted there, so its weights go to disk only on request.
    bool is_in_files =
        fr_source_has_name(session->model->sources.items[0]) && !fr_model_has_given_weights(session->model);
    if (!session->settings.cache_dir_is_named && !is_in_files) session->settings.cache_dir = "";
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
                               const fr_setting_list *stored, const fr_choices *choices) {
    FR_TRY(fr_runtime_acquire(runtime, &session->runtime));
    fr_admission_count_cores(fr_quota_cpus());
    FR_TRY(fr_prepared_create(&session->prepared));
    fr_status status = open_devices(session, options, stored);
    if (stored && ferrule_status_code(status) == FERRULE_UNAVAILABLE) {
        status = open_without_stored_devices(session, options, stored, status);
    }
    FR_TRY(status);
    FR_TRY(fr_context(fr_keep_outputs(session->model, &session->settings.outputs), "option outputs"));
    FR_TRY(fr_start_random_streams(session->model->graph));
    fr_edition *first;
    FR_TRY(fr_edition_create(session, choices, NULL, &first));
    session->edition = first;
    return fr_cache_guard_model(first->cache);
}

fr_status fr_session_create(ferrule_runtime *runtime, fr_model *model, const ferrule_options *options,
                            const fr_setting_list *stored, const fr_choices *choices, ferrule_session **session) {
    ferrule_session *created = *session = fr_alloc(1, sizeof *created);
    if (!created) {
        fr_model_free(model);
        return fr_out_of_memory();
    }
    atomic_init(&created->references, 1);
    created->model = model;
    fr_monitor_init(&created->monitor);
    fr_status status = start_session(created, runtime, options, stored, choices);
    if (status) {
        ferrule_session_release(created);
        *session = NULL;
    }
    return status;
}

void ferrule_session_release(ferrule_session *session) {
    if (!session || atomic_fetch_sub(&session->references, 1) != 1) return;
    fr_session_free_editions(session);
    fr_device_set_close(&session->devices);
    if (session->prepared) fr_prepared_free(session->prepared);
    if (session->is_trial) {
        fr_trial_model_free(session->model);
    } else {
        fr_model_free(session->model);
    }
    fr_settings_free(&session->settings);
    fr_monitor_destroy(&session->monitor);
    ferrule_runtime_release(session->runtime);
    fr_free(session);
}

void ferrule_session_set_seed(ferrule_session *session, uint64_t seed) {
    if (session) fr_seed_random_streams(session->model->graph, &(fr_key){seed, 0});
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
