#include "session/batch_run.h"

#include "base/numbers.h"
#include "graph/pointer_buffer.h"
#include "graph/slicing.h"
#include "session/call.h"
#include "session/workers.h"

static fr_status add_device_programs(fr_edition *edition) {
    ferrule_session *session = edition->session;
    const fr_name_list *names = &session->settings.batch_devices;
    fr_arena *arena = &edition->program->arena;
    FR_NEED(edition->batch_programs = fr_arena_alloc(arena, names->count, sizeof *edition->batch_programs));
    for (size_t i = 0; i < names->count; i++) {
        const ferrule_device *device;
        FR_TRY(fr_device_set_get(&session->devices, names->items[i], &device));
        fr_program *program = edition->program;
        while (program && program->partition->preferred != device) program = program->next;
        if (!program) {
            const char *prefix = fr_arena_format(arena, "%s/", device->name);
            FR_NEED(prefix);
            FR_TRY(fr_edition_add_program(edition, NULL, device, prefix, &program));
        }
        edition->batch_programs[i] = program;
    }
    return NULL;
}

fr_status fr_batch_prepare(fr_edition *edition) {
    const ferrule_session *session = edition->session;
    FR_TRY(fr_splitter_create(session->model, &session->settings, &edition->splitter));
    return edition->splitter && session->settings.batch_devices.count ? add_device_programs(edition) : NULL;
}

typedef struct part {
    ferrule_value **inputs, **outputs;
    fr_trace trace;
    fr_status status;
    fr_task helper;
} part;

// The caller and its helpers each take the next part until none is left.
typedef struct split_run {
    ferrule_session *session; // its monitor guards `helpers_done`
    const fr_program *program;
    const fr_execution *execution;
    const fr_plan_call *call;
    fr_split split;
    part *parts;
    atomic_llong next_part;
    int64_t helpers_done;
} split_run;

static fr_status run_part(const split_run *run, int64_t index) {
    const fr_split *split = &run->split;
    part *own = &run->parts[index];
    int64_t least = split->rows / split->parts, spare = split->rows % split->parts;
    int64_t first = index * least + fr_min(index, spare), count = least + (index < spare);
    for (size_t i = 0; i < run->program->graph->inputs.count; i++) {
        ferrule_value *whole = run->call->inputs[i];
        if (split->input_axes[i] == FR_NO_AXIS) {
            own->inputs[i] = ferrule_value_retain(whole);
        } else {
            FR_TRY(fr_axis_slice(whole, split->input_axes[i], first, count, &own->inputs[i]));
        }
    }
    fr_execution execution = *run->execution;
    if (execution.trace) execution.trace = &own->trace;
    const fr_program *program =
        execution.edition->batch_programs ? execution.edition->batch_programs[index] : run->program;
    fr_budget *outer = fr_budget_swap(execution.budget);
    fr_status status =
        fr_plan_run(program->plan, &execution, &(fr_plan_call){own->inputs, own->outputs, .wanted = run->call->wanted});
    fr_budget_swap(outer);
    return status;
}

static void take_parts(split_run *run) {
    for (int64_t index; (index = atomic_fetch_add(&run->next_part, 1)) < run->split.parts;) {
        run->parts[index].status = run_part(run, index);
    }
}

static void help(void *context) {
    split_run *run = context;
    fr_monitor *monitor = &run->session->monitor;
    fr_turn turn = fr_session_turn(run->session, run->execution);
    fr_turn_begin(&turn);
    take_parts(run);
    fr_turn_end(&turn);
    fr_monitor_enter(monitor);
    run->helpers_done++;
    fr_monitor_notify(monitor);
    fr_monitor_leave(monitor);
}

// The caller withdraws the helpers that have not begun, and never waits for them. So busy workers cannot block a run.
static void run_parts(split_run *run) {
    // A `run_segment` hook is not thread-safe, so with one the caller runs every part itself.
    int64_t wanted = run->execution->run_segment ? 0 : run->split.parts - 1, submitted = 0, begun = 0;
    for (; submitted < wanted; submitted++) {
        run->parts[submitted].helper =
            (fr_task){.run = help, .context = run, .owner = run->execution->edition->splitter};
        fr_status no_worker = fr_workers_submit(&run->parts[submitted].helper);
        ferrule_status_free(no_worker);
        if (no_worker) break;
    }
    take_parts(run);
    fr_turn_step_aside(); // a helper may be waiting for this core
    for (int64_t i = 0; i < submitted; i++) begun += !fr_workers_withdraw(&run->parts[i].helper);
    fr_monitor_enter(&run->session->monitor);
    while (run->helpers_done < begun) fr_monitor_wait(&run->session->monitor);
    fr_monitor_leave(&run->session->monitor);
}

static fr_status merge_trace(fr_trace *whole, const fr_trace *own) {
    for (size_t i = 0; i < own->steps.count; i++) {
        const fr_trace_step *step = &own->steps.items[i];
        whole->segment = step->segment;
        whole->backend = step->backend;
        FR_TRY(fr_trace_add(whole, step->name, step->kind, step->start_ns, step->flops, step->bytes));
        fr_trace_step *added = &whole->steps.items[whole->steps.count - 1];
        added->duration_ns = step->duration_ns;
        FR_TRY(fr_trace_attribute(whole, step->layer, step->precision));
        added->tokens = step->tokens;
        added->live_tokens = step->live_tokens;
    }
    return NULL;
}

static fr_status join(const split_run *run, const fr_model *model, fr_arena *arena) {
    size_t count = (size_t)run->split.parts;
    for (size_t i = 0; i < count; i++) {
        if (run->parts[i].status) return fr_status_copy(run->parts[i].status);
        if (run->execution->trace) FR_TRY(merge_trace(run->execution->trace, &run->parts[i].trace));
    }
    ferrule_value **pieces = fr_arena_alloc(arena, count, sizeof *pieces);
    FR_NEED(pieces);
    for (size_t output = 0; output < model->outputs.count; output++) {
        int axis = run->split.output_axes[output];
        ferrule_value *first = run->parts[0].outputs[output];
        if (!first || axis == FR_NO_AXIS) {
            run->call->outputs[output] = ferrule_value_retain(first);
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            FR_TRY(fr_value_move_to(NULL, &run->parts[i].outputs[output]));
            pieces[i] = run->parts[i].outputs[output];
        }
        FR_TRY(fr_context(fr_axis_concatenate(pieces, count, axis, &run->call->outputs[output]),
                          "joining the parts of output '%s' as batch_axes says", model->outputs.items[output].name));
    }
    return NULL;
}

static fr_status run_split(split_run *run, const fr_model *model, fr_arena *arena) {
    size_t input_count = run->program->graph->inputs.count, value_count = input_count + model->outputs.count;
    size_t count = (size_t)run->split.parts;
    ferrule_value **values = fr_arena_alloc(arena, count * value_count, sizeof *values);
    FR_NEED(values && (run->parts = fr_arena_alloc(arena, count, sizeof *run->parts)));
    for (size_t i = 0; i < count; i++) {
        run->parts[i].inputs = values + i * value_count;
        run->parts[i].outputs = run->parts[i].inputs + input_count;
    }
    run_parts(run);
    for (size_t i = 0; i < model->outputs.count; i++) run->call->outputs[i] = NULL;
    fr_status status = join(run, model, arena);
    if (status) fr_values_clear(run->call->outputs, model->outputs.count);
    fr_values_clear(values, count * value_count);
    for (size_t i = 0; i < count; i++) {
        ferrule_status_free(run->parts[i].status);
        fr_arena_free(&run->parts[i].trace.arena);
    }
    return status;
}

fr_status fr_batch_run(ferrule_session *session, const fr_program *program, const fr_execution *execution,
                       const fr_plan_call *call) {
    for (size_t i = 0; i < program->graph->inputs.count; i++) {
        if (call->inputs[i]->paged) return fr_plan_run(program->plan, execution, call); // pages cannot be sliced
    }
    fr_arena arena = {0};
    split_run run = {.session = session, .program = program, .execution = execution, .call = call};
    fr_status status =
        fr_splitter_decide(execution->edition->splitter, program->graph, call->inputs, &arena, &run.split);
    if (!status)
        status =
            run.split.parts ? run_split(&run, session->model, &arena) : fr_plan_run(program->plan, execution, call);
    fr_arena_free(&arena);
    return status;
}
