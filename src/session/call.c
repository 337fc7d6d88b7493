#include "session/call.h"

#include "graph/alias.h"
#include "graph/pointer_buffer.h"
#include "onnx/ports.h"
#include "session/batch_run.h"
#include "session/device_memory.h"
#include "session/overlap.h"

// ---- Inputs ----

bool fr_feeds_are_plain(const fr_model *model, ferrule_value *const *feeds) {
    for (size_t i = 0; i < model->inputs.count; i++) {
        if (!feeds[i] || feeds[i]->kind == FERRULE_OPTIONAL || model->inputs.items[i].kind == FERRULE_OPTIONAL)
            return false;
    }
    for (size_t i = 0; i < model->default_inputs.count; i++) {
        if (feeds[model->inputs.count + i]) return false;
    }
    return true;
}

// Swaps a reference, or NULL, for an optional that holds it.
static fr_status make_optional(ferrule_value **value) {
    if (*value) FR_TRY(fr_value_move_to(NULL, value));
    ferrule_value *item = *value;
    fr_status status = ferrule_optional_create(item, value);
    ferrule_value_release(item);
    return status;
}

// Finds the program for the feeds, and gives a reference to each of its inputs. `fed` is room for flags.
static fr_status gather_inputs(fr_edition *edition, ferrule_value *const *feeds, bool *fed, const fr_program **program,
                               ferrule_value **inputs) {
    const fr_model *model = edition->session->model;
    size_t count = 0;
    for (; count < model->inputs.count; count++) {
        ferrule_value *feed = feeds[count];
        bool is_optional = model->inputs.items[count].kind == FERRULE_OPTIONAL;
        if (!feed && !is_optional) return fr_missing_inputs(model, feeds);
        if (!is_optional && fr_value_is_none(feed)) feed = &fr_unfed_input;
        inputs[count] = ferrule_value_retain(feed);
        if (is_optional && ferrule_value_kind(feed) != FERRULE_OPTIONAL) FR_TRY(make_optional(&inputs[count]));
    }
    ferrule_value *const *overrides = feeds + model->inputs.count;
    for (size_t i = 0; i < model->default_inputs.count; i++) {
        const fr_edge *edge = model->default_edges.items[i];
        fed[i] = overrides[i] && fr_edge_is_read(edge);
    }
    FR_TRY(fr_edition_program_for(edition, fed, program));
    for (size_t i = 0; (*program)->fed && i < model->default_inputs.count; i++) {
        if (!(*program)->fed[i]) continue;
        inputs[count] = ferrule_value_retain(overrides[i]);
        if (!overrides[i]) FR_TRY(ferrule_weight_load(model->default_edges.items[i]->weight, &inputs[count]));
        count++;
    }
    return NULL;
}

static fr_status run_program(ferrule_session *session, const fr_program *program, const fr_execution *execution,
                             const fr_plan_call *call) {
    FR_TRY(execution->edition->splitter ? fr_batch_run(session, program, execution, call)
                                        : fr_plan_run(program->plan, execution, call));
    fr_status status = fr_cache_record_inputs(execution->edition->cache, call->inputs);
    if (status) fr_values_clear(call->outputs, session->model->outputs.count);
    return status;
}

static fr_status run_feeds(ferrule_session *session, const fr_execution *execution, const fr_plan_call *call) {
    if (fr_feeds_are_plain(session->model, call->inputs))
        return run_program(session, execution->edition->program, execution, call);
    size_t count = fr_feed_count(session);
    fr_buffer buffer;
    ferrule_value **inputs = fr_buffer_open(&buffer, count + fr_slots_for_flags(count));
    FR_NEED(inputs);
    const fr_program *program = NULL;
    fr_status status = gather_inputs(execution->edition, call->inputs, (bool *)(inputs + count), &program, inputs);
    fr_plan_call gathered = *call;
    gathered.inputs = inputs;
    // A run that lacks an input can be neither split nor recorded.
    bool is_whole = true;
    for (size_t i = 0; i < count; i++) is_whole &= inputs[i] != &fr_unfed_input;
    if (!status)
        status = is_whole ? run_program(session, program, execution, &gathered)
                          : fr_plan_run(program->plan, execution, &gathered);
    fr_values_clear(inputs, count);
    fr_buffer_close(&buffer);
    return status;
}

// ---- Outputs ----

static bool shares_nothing(const ferrule_value *value) {
    if (value->borrowed || fr_value_holders(value) != 1) return false;
    if (fr_alias_base(value)) return shares_nothing(fr_alias_base(value));
    for (size_t i = 0; i < value->item_count; i++) {
        if (value->items[i]->whole != value && !shares_nothing(value->items[i])) return false;
    }
    return true;
}

static fr_status make_unshared(ferrule_value **value) {
    if (shares_nothing(*value)) return NULL;
    ferrule_value *copy;
    FR_TRY(fr_value_copy(*value, &copy));
    ferrule_value_release(*value);
    *value = copy;
    return NULL;
}

static fr_status check_destination(const char *name, const ferrule_value *result, ferrule_value *destination) {
    if (result->kind != FERRULE_TENSOR || destination->kind != FERRULE_TENSOR) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "output '%s': only a tensor can be written into a tensor", name);
    }
    const fr_tensor *from = &result->tensor, *to = &destination->tensor;
    FR_TRY(fr_context(fr_value_place(destination, from->dtype, &from->shape), "output '%s'", name));
    if (from->dtype == to->dtype && fr_shape_equal(&from->shape, &to->shape)) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "output '%s' is %s %s, but the tensor given for it is %s %s", name,
                    ferrule_dtype_name(from->dtype), fr_shape_text(&from->shape).chars, ferrule_dtype_name(to->dtype),
                    fr_shape_text(&to->shape).chars);
}

// Fills the destination, and puts it in the result's place.
static fr_status fill(ferrule_value *destination, ferrule_value **result) {
    if (*result == destination) return NULL;
    const fr_tensor *from = &(*result)->tensor;
    if (from->dtype == FERRULE_STRING) {
        const fr_string *strings = from->data;
        for (size_t i = 0, count = ferrule_tensor_count(*result); i < count; i++) {
            FR_TRY(
                ferrule_tensor_set_string(destination, i, strings[i].bytes, strings[i].bytes ? strings[i].length : 0));
        }
    } else {
        FR_TRY(fr_value_transfer(destination, *result));
    }
    ferrule_value_release(*result);
    *result = ferrule_value_retain(destination);
    return NULL;
}

static fr_status deliver(const fr_model *model, const fr_plan_call *call, bool over_inputs) {
    for (size_t i = 0; i < model->outputs.count; i++) {
        ferrule_value *destination = call->destinations ? call->destinations[i] : NULL;
        if (!call->outputs[i] || call->outputs[i]->paged) continue;
        const char *name = model->outputs.items[i].name;
        fr_space *space = call->spaces ? call->spaces[i] : NULL;
        if (destination) FR_TRY(check_destination(name, call->outputs[i], destination));
        if (!destination && !fr_value_is_in(call->outputs[i], space))
            FR_TRY(fr_context(fr_value_move_to(space, &call->outputs[i]), "output '%s'", name));
        if (!destination || over_inputs) FR_TRY(make_unshared(&call->outputs[i]));
    }
    for (size_t i = 0; call->destinations && i < model->outputs.count; i++) {
        if (call->destinations[i] && call->outputs[i] && !call->outputs[i]->paged)
            FR_TRY(fill(call->destinations[i], &call->outputs[i]));
    }
    return NULL;
}

static fr_status run_to_devices(ferrule_session *session, const fr_execution *execution, const fr_plan_call *call,
                                fr_plan_call *safe) {
    size_t count = session->model->outputs.count;
    fr_buffer buffer;
    bool *stays = (bool *)fr_buffer_open(&buffer, fr_slots_for_flags(count));
    FR_NEED(stays);
    for (size_t i = 0; i < count; i++) {
        const ferrule_value *destination = call->destinations ? call->destinations[i] : NULL;
        stays[i] = destination ? destination->place.space != NULL : call->spaces && call->spaces[i];
    }
    safe->stays = stays;
    fr_status status = run_feeds(session, execution, safe);
    safe->stays = NULL;
    fr_buffer_close(&buffer);
    return status;
}

static fr_status run_and_deliver(ferrule_session *session, const fr_execution *execution, const fr_plan_call *call,
                                 bool over_inputs) {
    fr_plan_call safe = *call;
    if (over_inputs) safe.destinations = NULL;
    FR_TRY(call->destinations || call->spaces ? run_to_devices(session, execution, call, &safe)
                                              : run_feeds(session, execution, &safe));
    fr_turn_step_aside(); // delivery may wait for a device
    return deliver(session->model, call, over_inputs);
}

static fr_status run_on_timeline(ferrule_session *session, fr_execution *execution, const fr_plan_call *call) {
    size_t output_count = session->model->outputs.count;
    fr_timeline timeline = {0};
    execution->timeline = &timeline;
    fr_overlaps overlaps;
    bool may_append = call->destinations && !execution->run_segment && fr_feeds_are_plain(session->model, call->inputs);
    fr_status status = fr_overlaps_begin(&overlaps, execution->edition, call, may_append);
    if (!status && execution->lender) {
        status = fr_timeline_borrow(&timeline, execution->lender, execution->lent_stream,
                                    (fr_value_span){call->inputs, fr_feed_count(session)},
                                    (fr_value_span){call->destinations, call->destinations ? output_count : 0});
    }
    if (!status) status = run_and_deliver(session, execution, call, overlaps.over_inputs);
    status = fr_session_end_timeline(session, &timeline, status);
    fr_overlaps_end(&overlaps, !status);
    execution->timeline = NULL;
    if (status) fr_values_clear(call->outputs, output_count);
    return status;
}

static bool has_deferred_outputs(const fr_model *model, const fr_plan_call *call) {
    for (size_t i = 0; call->destinations && i < model->outputs.count; i++) {
        if (call->destinations[i] && call->destinations[i]->allocate) return true;
    }
    return false;
}

static fr_status call_edition(fr_edition *edition, const fr_execution *execution, const fr_plan_call *call) {
    ferrule_session *session = edition->session;
    const fr_settings *settings = &session->settings;
    fr_execution limited = *execution;
    limited.edition = edition;
    limited.plain_time = &session->plain_time;
    // Profiles are built for whole segments, so a recording needs every input that those take.
    limited.whole_steps = call->wanted && fr_cache_is_recording(edition->cache);
    int64_t start = fr_now_ns();
    if (!limited.arrival_ns) limited.arrival_ns = start;
    if (settings->run_ns) limited.stop.deadline_ns = start + settings->run_ns;
    if (settings->run_bytes) FR_NEED(limited.budget = fr_budget_create((size_t)settings->run_bytes));
    fr_budget *outer = fr_budget_swap(limited.budget);
    fr_turn turn = fr_session_turn(session, &limited);
    turn.calls_back = has_deferred_outputs(session->model, call);
    turn.waited_ns = start - limited.arrival_ns;
    fr_turn_begin(&turn);
    fr_status status = run_on_timeline(session, &limited, call);
    fr_turn_end(&turn);
    fr_histogram_add(&session->latencies, fr_now_ns() - limited.arrival_ns);
    if (turn.waited_ns) fr_histogram_add(&session->waits, turn.waited_ns);
    fr_budget_swap(outer);
    if (status && fr_budget_ran_out(limited.budget)) {
        fr_status cause = status;
        status = fr_error(FERRULE_LIMIT_EXCEEDED, "the run needs more than the option run_bytes allows (%lld): %s",
                          (long long)settings->run_bytes, ferrule_status_message(cause));
        ferrule_status_free(cause);
    }
    fr_budget_release(limited.budget);
    return status;
}

fr_status fr_session_call(ferrule_session *session, const fr_execution *execution, const fr_plan_call *call) {
    if (execution->edition) return call_edition(execution->edition, execution, call);
    fr_edition *edition = fr_session_hold(session);
    fr_status status = call_edition(edition, execution, call);
    fr_edition_release(edition);
    return status;
}

// ---- By name ----

fr_status fr_bind_inputs(const fr_model *model, const char *const *names, ferrule_value *const *inputs, size_t count,
                         ferrule_value **feeds) {
    if (count && !inputs) return fr_error(FERRULE_INVALID_ARGUMENT, "the array of inputs is NULL");
    if (!names && count > model->inputs.count) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "got %zu inputs, but the model has %zu", count, model->inputs.count);
    }
    for (size_t i = 0; i < count; i++) {
        size_t index = i;
        if (names) FR_TRY(fr_find_input(model, names[i], i, &index));
        if (feeds[index])
            return fr_error(FERRULE_INVALID_ARGUMENT, "input '%s' is fed twice", fr_input_port(model, index)->name);
        if (inputs[i]) FR_TRY(fr_check_input(model, index, inputs[i]));
        feeds[index] = inputs[i];
    }
    return NULL;
}

// What the caller asked for, arranged as the model's outputs are.
typedef struct selection {
    const char *const *names;
    ferrule_value **outputs; // the caller's
    size_t count;
    size_t *indices; // for each of them, the model's output
    ferrule_value **destinations, **results, **handed;
    bool *wanted;
    size_t wanted_count, destination_count;
} selection;

static fr_status select_outputs(const fr_model *model, selection *chosen) {
    if (chosen->count && !chosen->outputs) return fr_error(FERRULE_INVALID_ARGUMENT, "the array of outputs is NULL");
    if (!chosen->names && chosen->count != model->outputs.count) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "got room for %zu outputs, but the model has %zu", chosen->count,
                        model->outputs.count);
    }
    for (size_t i = 0; i < chosen->count; i++) {
        size_t index = i;
        if (chosen->names) FR_TRY(fr_find_output(model, chosen->names[i], i, &index));
        chosen->indices[i] = index;
        chosen->wanted_count += !chosen->wanted[index];
        chosen->wanted[index] = true;
        if (!chosen->outputs[i]) continue;
        if (chosen->destinations[index]) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "output '%s' is given two tensors",
                            model->outputs.items[index].name);
        }
        chosen->destinations[index] = chosen->outputs[i];
        chosen->destination_count++;
    }
    return NULL;
}

// An output that is asked for again gets a copy.
static fr_status hand_over(selection *chosen) {
    for (size_t i = 0; i < chosen->count; i++) {
        size_t index = chosen->indices[i];
        if (chosen->outputs[i]) continue;
        if (chosen->wanted[index] && !chosen->destinations[index]) {
            chosen->handed[i] = ferrule_value_retain(chosen->results[index]);
            chosen->wanted[index] = false;
        } else {
            FR_TRY(fr_value_copy(chosen->results[index], &chosen->handed[i]));
        }
    }
    for (size_t i = 0; i < chosen->count; i++) {
        if (chosen->handed[i]) chosen->outputs[i] = chosen->handed[i];
        chosen->handed[i] = NULL;
    }
    return NULL;
}

static fr_status run_selection(ferrule_session *session, const fr_execution *execution, ferrule_value *const *feeds,
                               selection *chosen) {
    size_t output_count = session->model->outputs.count;
    FR_TRY(select_outputs(session->model, chosen));
    fr_plan_call call = {.inputs = feeds,
                         .outputs = chosen->results,
                         .destinations = chosen->destination_count ? chosen->destinations : NULL,
                         .wanted = chosen->wanted_count < output_count ? chosen->wanted : NULL};
    FR_TRY(fr_session_call(session, execution, &call));
    fr_status status = hand_over(chosen);
    fr_values_clear(chosen->results, output_count);
    if (status) fr_values_clear(chosen->handed, chosen->count);
    return status;
}

fr_status fr_session_run_named(ferrule_session *session, const fr_execution *execution, const char *const *input_names,
                               ferrule_value *const *inputs, size_t input_count, const char *const *output_names,
                               ferrule_value **outputs, size_t output_count) {
    _Static_assert(sizeof(size_t) <= sizeof(ferrule_value *), "a slot holds an index");
    if (!session) return fr_error(FERRULE_INVALID_ARGUMENT, "the session is NULL");
    size_t feed_count = fr_feed_count(session), model_outputs = session->model->outputs.count;
    if (output_count > SIZE_MAX / 64)
        return fr_error(FERRULE_INVALID_ARGUMENT, "%zu outputs are too many", output_count);
    fr_buffer buffer;
    ferrule_value **feeds =
        fr_buffer_open(&buffer, feed_count + 2 * model_outputs + 2 * output_count + fr_slots_for_flags(model_outputs));
    FR_NEED(feeds);
    selection chosen = {
        .names = output_names, .outputs = outputs, .count = output_count, .destinations = feeds + feed_count};
    chosen.results = chosen.destinations + model_outputs;
    chosen.handed = chosen.results + model_outputs;
    chosen.indices = (size_t *)(chosen.handed + output_count);
    chosen.wanted = (bool *)(chosen.handed + 2 * output_count);
    fr_status status = fr_bind_inputs(session->model, input_names, inputs, input_count, feeds);
    if (!status) status = run_selection(session, execution, feeds, &chosen);
    fr_buffer_close(&buffer);
    return status;
}

ferrule_status *ferrule_session_run(ferrule_session *session, const char *const *input_names,
                                    ferrule_value *const *inputs, size_t input_count, const char *const *output_names,
                                    ferrule_value **outputs, size_t output_count) {
    static const fr_execution plain;
    return fr_session_run_named(session, &plain, input_names, inputs, input_count, output_names, outputs, output_count);
}
