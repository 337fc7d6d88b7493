// Requests: a run's inputs and outputs, kept from one run to the next, and running on another thread.
#include "base/clock.h"
#include "base/json.h"
#include "graph/pointer_buffer.h"
#include "onnx/ports.h"
#include "session/call.h"
#include "session/device_memory.h"
#include "session/workers.h"

struct ferrule_request {
    ferrule_session *session;
    atomic_bool cancelled;
    fr_task task;

    // The monitor guards the rest, except that a run in flight has the values and the trace to itself.
    fr_monitor monitor;
    int references;     // the user's, and one for each run that has not returned from its callback
    fr_claim running;   // set but lapsed in the child of a fork
    fr_claim calling;   // for `callback_count`
    int callback_count; // that have not returned
    bool has_run, tracing;
    fr_status status; // of the last run
    ferrule_done_fn done;
    void *done_context;
    fr_execution execution;
    fr_trace trace;
    int64_t start_ns;
    ferrule_value **destinations, **outputs;
    bool *selected;    // NULL, or which outputs were asked for
    fr_space **spaces; // NULL, or where each output is wanted
    fr_space *lender;  // NULL, or the space of the device whose stream is lent
    void *lent_stream;
    ferrule_value *feeds[];
};

static _Thread_local const ferrule_request *calling_back;

static void run_task(void *context);

static fr_status no_request(void) {
    return fr_error(FERRULE_INVALID_ARGUMENT, "the request is NULL");
}

ferrule_status *ferrule_request_create(ferrule_session *session, ferrule_request **request) {
    if (!session || !request)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the request are needed");
    size_t feed_count = fr_feed_count(session), output_count = session->model->outputs.count;
    ferrule_request *created = *request =
        fr_alloc(1, sizeof *created + (feed_count + 2 * output_count) * sizeof(ferrule_value *));
    FR_NEED(created);
    atomic_fetch_add(&session->references, 1);
    created->session = session;
    created->references = 1;
    created->task = (fr_task){.run = run_task, .context = created, .owner = session};
    created->destinations = created->feeds + feed_count;
    created->outputs = created->destinations + output_count;
    fr_monitor_init(&created->monitor);
    return NULL;
}

// Leaves the monitor, with one reference fewer.
static void leave_and_release(ferrule_request *request) {
    bool last = --request->references == 0;
    fr_monitor_leave(&request->monitor);
    if (!last) return;
    ferrule_session *session = request->session;
    fr_values_clear(request->feeds, fr_feed_count(session) + 2 * session->model->outputs.count);
    ferrule_status_free(request->status);
    fr_arena_free(&request->trace.arena);
    fr_monitor_destroy(&request->monitor);
    fr_free(request->selected);
    fr_free(request->spaces);
    fr_free(request);
    ferrule_session_release(session);
}

void ferrule_request_release(ferrule_request *request) {
    if (!request) return;
    fr_monitor_enter(&request->monitor);
    leave_and_release(request);
}

// The thread that ran it was left behind by a fork, and may have been changing the outputs and the trace.
static void drop_lapsed_run(ferrule_request *request) {
    if (!request->running) return;
    memset(request->outputs, 0, request->session->model->outputs.count * sizeof *request->outputs);
    request->trace = (fr_trace){0};
    request->running = 0;
    request->status = fr_error(FERRULE_CANCELLED, "the run was in flight when the process forked");
}

// Enters the monitor, unless a run is in flight.
static fr_status enter_idle(ferrule_request *request) {
    fr_monitor_enter(&request->monitor);
    if (fr_claim_holds(request->running)) {
        fr_monitor_leave(&request->monitor);
        return fr_error(FERRULE_INVALID_ARGUMENT, "the request is still running");
    }
    drop_lapsed_run(request);
    return NULL;
}

static fr_status replace(ferrule_request *request, ferrule_value **slot, ferrule_value *value) {
    FR_TRY(enter_idle(request));
    ferrule_value *old = *slot;
    *slot = ferrule_value_retain(value);
    fr_monitor_leave(&request->monitor);
    ferrule_value_release(old);
    return NULL;
}

ferrule_status *ferrule_request_set_input(ferrule_request *request, const char *name, ferrule_value *value) {
    if (!request) return no_request();
    size_t index = 0;
    FR_TRY(fr_find_input(request->session->model, name, 0, &index));
    if (value) FR_TRY(fr_check_input(request->session->model, index, value));
    return replace(request, &request->feeds[index], value);
}

ferrule_status *ferrule_request_set_output(ferrule_request *request, const char *name, ferrule_value *tensor) {
    if (!request) return no_request();
    size_t index = 0;
    FR_TRY(fr_find_output(request->session->model, name, 0, &index));
    if (tensor && tensor->kind != FERRULE_TENSOR) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "output '%s' can be written only into a tensor", name);
    }
    return replace(request, &request->destinations[index], tensor);
}

ferrule_status *ferrule_request_set_output_device(ferrule_request *request, const char *name, const char *device) {
    if (!request) return no_request();
    size_t index = 0;
    fr_space *space = NULL;
    FR_TRY(fr_find_output(request->session->model, name, 0, &index));
    if (device) FR_TRY(fr_session_space(request->session, device, &space));
    FR_TRY(enter_idle(request));
    if (!request->spaces) request->spaces = fr_alloc(request->session->model->outputs.count, sizeof *request->spaces);
    bool has_room = request->spaces;
    if (has_room) request->spaces[index] = space;
    fr_monitor_leave(&request->monitor);
    FR_NEED(has_room);
    return NULL;
}

static fr_status find_wanted(const fr_model *model, const char *const *names, size_t count, bool **wanted) {
    FR_NEED(*wanted = fr_alloc(model->outputs.count, sizeof **wanted));
    for (size_t i = 0, index = 0; i < count; i++) {
        FR_TRY(fr_find_output(model, names[i], i, &index));
        (*wanted)[index] = true;
    }
    return NULL;
}

ferrule_status *ferrule_request_select_outputs(ferrule_request *request, const char *const *names, size_t count) {
    if (!request) return no_request();
    bool *selected = NULL;
    fr_status status = names ? find_wanted(request->session->model, names, count, &selected) : NULL;
    if (!status) status = enter_idle(request);
    if (status) {
        fr_free(selected);
        return status;
    }
    fr_free(request->selected);
    request->selected = selected;
    fr_monitor_leave(&request->monitor);
    return NULL;
}

ferrule_status *ferrule_request_set_stream(ferrule_request *request, const char *device, void *stream) {
    if (!request) return no_request();
    fr_space *space = NULL;
    if (device) FR_TRY(fr_session_space(request->session, device, &space));
    if (device && (!space || !space->driver.wrap_stream))
        return fr_error(FERRULE_UNSUPPORTED, "the device '%s' cannot be lent a stream", device);
    FR_TRY(enter_idle(request));
    request->lender = space;
    request->lent_stream = stream;
    fr_monitor_leave(&request->monitor);
    return NULL;
}

ferrule_status *ferrule_request_output(ferrule_request *request, const char *name, ferrule_value **value) {
    if (!request || !value) return fr_error(FERRULE_INVALID_ARGUMENT, "a request and a place for the value are needed");
    *value = NULL;
    size_t index = 0;
    FR_TRY(fr_find_output(request->session->model, name, 0, &index));
    FR_TRY(enter_idle(request));
    *value = ferrule_value_retain(request->outputs[index]);
    const char *reason = !request->has_run ? "has not run" : request->status ? "failed" : "did not select it";
    fr_monitor_leave(&request->monitor);
    if (*value) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "there is no output '%s': the request %s", name, reason);
}

// ---- Running ----

// Claims the request for a run, and adds the run's reference.
static fr_status begin(ferrule_request *request, ferrule_done_fn done, void *context) {
    FR_TRY(enter_idle(request));
    request->running = fr_claim_now();
    request->references++;
    request->has_run = true;
    request->done = done;
    request->done_context = context;
    ferrule_status_free(request->status);
    request->status = NULL;
    atomic_store_explicit(&request->cancelled, false, memory_order_relaxed);
    request->execution = (fr_execution){.stop = {&request->cancelled},
                                        .trace = request->tracing ? &request->trace : NULL,
                                        .lender = request->lender,
                                        .lent_stream = request->lent_stream};
    fr_monitor_leave(&request->monitor);
    return NULL;
}

static fr_status compute(ferrule_request *request) {
    size_t output_count = request->session->model->outputs.count;
    fr_values_clear(request->outputs, output_count);
    fr_arena_reset(&request->trace.arena);
    request->trace = (fr_trace){.arena = request->trace.arena};
    if (request->execution.trace) request->start_ns = fr_now_ns();
    fr_plan_call call = {.inputs = request->feeds, .outputs = request->outputs, .spaces = request->spaces};
    for (size_t i = 0; i < output_count; i++) {
        if (request->destinations[i]) call.destinations = request->destinations;
    }
    FR_TRY(fr_stop_check(request->execution.stop));
    if (!request->selected) return fr_session_call(request->session, &request->execution, &call);

    fr_buffer buffer;
    bool *wanted = (bool *)fr_buffer_open(&buffer, fr_slots_for_flags(output_count));
    FR_NEED(wanted);
    for (size_t i = 0; i < output_count; i++) wanted[i] = request->selected[i] || request->destinations[i];
    if (memchr(wanted, false, output_count)) call.wanted = wanted;
    fr_status status = fr_session_call(request->session, &request->execution, &call);
    fr_buffer_close(&buffer);
    return status;
}

// Records how the run ended, calls `done` unless it is NULL, and drops the run's reference.
static void finish(ferrule_request *request, const ferrule_status *status, ferrule_done_fn done) {
    fr_status copy = status ? fr_status_copy(status) : NULL;
    void *context = request->done_context;
    fr_monitor_enter(&request->monitor);
    request->status = copy;
    request->running = 0;
    if (done) {
        request->callback_count = fr_claim_holds(request->calling) ? request->callback_count + 1 : 1;
        request->calling = fr_claim_now();
        fr_monitor_leave(&request->monitor);
        calling_back = request;
        done(context, request, status);
        calling_back = NULL;
        fr_monitor_enter(&request->monitor);
        request->callback_count--;
    }
    fr_monitor_notify(&request->monitor);
    leave_and_release(request);
}

static void run_task(void *context) {
    ferrule_request *request = context;
    fr_status status = compute(request);
    finish(request, status, request->done);
    ferrule_status_free(status);
}

ferrule_status *ferrule_request_run(ferrule_request *request) {
    if (!request) return no_request();
    FR_TRY(begin(request, NULL, NULL));
    fr_status status = compute(request);
    finish(request, status, NULL);
    return status;
}

ferrule_status *ferrule_request_start(ferrule_request *request, ferrule_done_fn done, void *context) {
    if (!request) return no_request();
    FR_TRY(begin(request, done, context));
    request->execution.arrival_ns = fr_now_ns();
    fr_status status = fr_workers_submit(&request->task);
    if (status) finish(request, status, NULL);
    return status;
}

// A run is over once its callback has returned, except to that callback itself.
static bool is_busy(const ferrule_request *request) {
    return fr_claim_holds(request->running) ||
           (request->callback_count && fr_claim_holds(request->calling) && calling_back != request);
}

ferrule_status *ferrule_request_wait(ferrule_request *request, double seconds) {
    if (!request) return no_request();
    bool for_ever = !(seconds >= 0 && seconds < 1e9);
    int64_t deadline = for_ever ? INT64_MAX : fr_now_ns() + (int64_t)(seconds * 1e9);
    if (seconds != 0) fr_workers_hurry(&request->task);
    fr_monitor_enter(&request->monitor);
    request->references++;
    while (is_busy(request) && fr_now_ns() < deadline) {
        if (for_ever) fr_monitor_wait(&request->monitor);
        if (!for_ever) fr_monitor_wait_until(&request->monitor, deadline);
    }
    fr_status status = NULL;
    if (is_busy(request)) {
        status = fr_error(FERRULE_TIMED_OUT, "the run is still going after %g s", seconds);
    } else if (!request->has_run) {
        status = fr_error(FERRULE_INVALID_ARGUMENT, "the request has not been started");
    } else {
        drop_lapsed_run(request);
        if (request->status) status = fr_status_copy(request->status);
    }
    leave_and_release(request);
    return status;
}

// One store, so that a signal handler may call it.
void ferrule_request_cancel(ferrule_request *request) {
    if (request) atomic_store_explicit(&request->cancelled, true, memory_order_relaxed);
}

// ---- Tracing ----

void ferrule_request_set_tracing(ferrule_request *request, bool on) {
    if (!request) return;
    fr_monitor_enter(&request->monitor);
    request->tracing = on;
    fr_monitor_leave(&request->monitor);
}

ferrule_status *ferrule_request_trace(ferrule_request *request, char **json) {
    if (!request || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a request and a place for the text are needed");
    *json = NULL;
    FR_TRY(enter_idle(request));
    fr_json out = {0};
    fr_json_begin_array(&out, NULL);
    for (size_t i = 0; i < request->trace.steps.count; i++) {
        const fr_trace_step *step = &request->trace.steps.items[i];
        fr_json_begin_object(&out, NULL);
        fr_json_string(&out, "segment", step->segment);
        fr_json_string(&out, "backend", step->backend);
        fr_json_string(&out, "name", step->name);
        fr_json_string(&out, "kind", step->kind);
        fr_json_number(&out, "start_ns", (double)(step->start_ns - request->start_ns));
        fr_json_number(&out, "duration_ns", (double)step->duration_ns);
        fr_json_number(&out, "flops", step->flops);
        fr_json_number(&out, "bytes", step->bytes);
        if (step->layer) fr_json_string(&out, "layer", step->layer);
        if (step->precision) fr_json_string(&out, "precision", fr_precision_name(step->precision));
        if (step->tokens) {
            fr_json_number(&out, "tokens", (double)step->tokens);
            fr_json_number(&out, "live_tokens", (double)step->live_tokens);
        }
        fr_json_end(&out);
    }
    fr_json_end(&out);
    fr_monitor_leave(&request->monitor);
    return fr_json_finish(&out, json);
}
