#include "session/trial.h"

#include "base/log.h"
#include "ops/random.h"

struct fr_trials {
    fr_edition *edition; // whose prepared weights the trials read
    fr_prepared *prepared;
};

fr_status fr_trials_create(ferrule_session *session, fr_trials **trials) {
    *trials = NULL;
    fr_prepared *prepared;
    FR_TRY(fr_prepared_create(&prepared));
    *trials = fr_alloc(1, sizeof **trials);
    if (!*trials) {
        fr_prepared_free(prepared);
        return fr_out_of_memory();
    }
    **trials = (fr_trials){fr_session_hold(session), prepared};
    fr_prepared_borrow_from(prepared, (*trials)->edition->prepared);
    return NULL;
}

void fr_trials_free(fr_trials *trials) {
    if (!trials) return;
    fr_prepared_free(trials->prepared);
    fr_edition_release(trials->edition);
    fr_free(trials);
}

static fr_status add_output(fr_model *view, const fr_edge *edge) {
    ferrule_port port = {sizeof port, edge->name, "", edge->type.kind, edge->type.dtype, .rank = FR_UNKNOWN};
    FR_NEED(FR_PUSH(&view->arena, view->outputs, port));
    FR_NEED(FR_PUSH(&view->graph->arena, view->graph->outputs, view->graph->edges.items[edge->id]));
    return NULL;
}

// The view has a graph and a list of outputs of its own, and borrows the rest.
static fr_status view_model(const fr_model *model, const fr_trial_options *options, fr_model *view) {
    *view = *model;
    view->arena = (fr_arena){0};
    view->outputs = (fr_port_list){0};
    FR_TRY(fr_graph_clone(model->graph, &view->graph));
    for (size_t i = 0; i < model->outputs.count; i++)
        FR_NEED(FR_PUSH(&view->arena, view->outputs, model->outputs.items[i]));
    for (size_t i = 0; i < options->extra_count; i++) FR_TRY(add_output(view, options->extra_outputs[i]));
    FR_TRY(fr_graph_tidy(view->graph));
    return fr_start_random_streams(view->graph); // so that every trial draws the same numbers from a seed
}

void fr_trial_model_free(fr_model *view) {
    if (!view) return;
    fr_graph_free(view->graph);
    fr_arena_free(&view->arena);
    fr_free(view);
}

// The result borrows its strings and lists.
static fr_settings trial_settings(fr_settings settings, const char *precision) {
    settings.arena = (fr_arena){0};
    settings.precision = precision ? precision : "f32";
    settings.compile_mode = FR_COMPILE_STRICT;
    settings.cache_dir = "";
    settings.run_bytes = settings.run_ns = settings.batch_split = 0;
    settings.batch_devices = (fr_name_list){0};
    settings.batch_axes = (fr_setting_list){0};
    settings.require_full = false;
    return settings;
}

static fr_status start_trial(fr_trials *trials, const fr_trial_options *options, ferrule_session *trial) {
    const ferrule_session *session = trials->edition->session;
    trial->settings = trial_settings(session->settings, options->precision);
    FR_TRY(fr_runtime_acquire(session->runtime, &trial->runtime));
    FR_NEED(trial->model = fr_alloc(1, sizeof *trial->model));
    FR_TRY(view_model(session->model, options, trial->model));
    FR_TRY(fr_runtime_open_devices(trial->runtime, &trial->settings, trials->prepared, trial->model->graph->opset,
                                   &trial->devices));
    fr_edition *edition;
    FR_TRY(fr_edition_create(trial, options->choices, trials->prepared, &edition));
    trial->edition = edition;
    return NULL;
}

fr_status fr_trial_open(fr_trials *trials, const fr_trial_options *options, ferrule_session **trial) {
    ferrule_session *made = *trial = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    atomic_init(&made->references, 1);
    made->is_trial = true;
    fr_monitor_init(&made->monitor);
    bool was_muted = fr_log_mute(true); // the model's warnings were given when it was opened
    fr_status status = start_trial(trials, options, made);
    fr_log_mute(was_muted);
    if (status) {
        ferrule_session_release(made);
        *trial = NULL;
    }
    return status;
}
