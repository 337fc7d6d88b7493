#include "batch/split.h"

#include <stdio.h>

#include "base/numbers.h"
#include "base/pointer_buffer.h"
#include "batch/axes.h"
#include "graph/slicing.h"
#include "session/call.h"
#include "session/nominal.h"
#include "session/workers.h"

// Decisions are kept for this many sets of input shapes; a new one takes the place that its key picks.
#define KEPT_DECISIONS 64

typedef struct decision {
    fr_key shapes;
    fr_split split;
} decision;

struct fr_batching {
    fr_monitor monitor; // guards what follows, and each run's count of busy helpers
    fr_arena arena;
    const fr_program **programs; // for each of the devices named, or NULL
    decision decisions[KEPT_DECISIONS];
    bool has_state;
    fr_batch_state state;
};

// ---- Setting up ----

static fr_status add_device_programs(ferrule_session *session, fr_batching *batching) {
    const fr_name_list *names = &session->settings.batch_devices;
    FR_NEED(batching->programs = fr_arena_alloc(&batching->arena, names->count, sizeof *batching->programs));
    for (size_t i = 0; i < names->count; i++) {
        const ferrule_device *device;
        FR_TRY(fr_device_set_get(&session->devices, names->items[i], &device));
        fr_program *program = session->program;
        while (program && program->partition->preferred != device) program = program->next;
        if (!program) {
            const char *prefix = fr_arena_format(&batching->arena, "%s/", device->name);
            FR_NEED(prefix);
            FR_TRY(fr_session_add_program(session, NULL, device, prefix, &program));
        }
        batching->programs[i] = program;
    }
    return NULL;
}

fr_status fr_batching_create(ferrule_session *session, fr_batching **batching) {
    *batching = NULL;
    FR_TRY(fr_context(fr_batch_axes_check(session), "option batch_axes"));
    if (session->settings.batch_devices.count == 1) {
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "option batch_split: a batch needs at least two devices to be split over");
    }
    if (session->settings.batch_split < 2) return NULL;
    fr_batching *created = *batching = fr_alloc(1, sizeof *created);
    FR_NEED(created);
    fr_monitor_init(&created->monitor);
    for (size_t i = 0; i < KEPT_DECISIONS; i++) {
        fr_split *split = &created->decisions[i].split;
        FR_NEED(split->input_axes = fr_arena_alloc(&created->arena, fr_feed_count(session), sizeof(int)));
        FR_NEED(split->output_axes = fr_arena_alloc(&created->arena, session->model->outputs.count, sizeof(int)));
    }
    return session->settings.batch_devices.count ? add_device_programs(session, created) : NULL;
}

void fr_batching_free(fr_batching *batching) {
    if (!batching) return;
    fr_monitor_destroy(&batching->monitor);
    fr_arena_free(&batching->arena);
    fr_free(batching);
}

// ---- Deciding ----

static void copy_split(const fr_graph *graph, fr_split *to, const fr_split *from) {
    fr_split copy = *from;
    copy.input_axes = memcpy(to->input_axes, from->input_axes, graph->inputs.count * sizeof(int));
    copy.output_axes = memcpy(to->output_axes, from->output_axes, graph->outputs.count * sizeof(int));
    *to = copy;
}

// Under the monitor.
static void note_state(fr_batching *batching, const fr_split *split) {
    if (!split->parts && !*split->reason) return;
    batching->has_state = true;
    batching->state.splits = split->parts;
    memcpy(batching->state.reason, split->reason, sizeof split->reason);
}

static fr_status allocate_split(fr_arena *arena, const fr_graph *graph, fr_tensor **inputs, fr_split *split) {
    FR_NEED(*inputs = fr_arena_alloc(arena, graph->inputs.count, sizeof **inputs));
    FR_NEED(split->input_axes = fr_arena_alloc(arena, graph->inputs.count, sizeof(int)));
    FR_NEED(split->output_axes = fr_arena_alloc(arena, graph->outputs.count, sizeof(int)));
    return NULL;
}

static fr_status decide(ferrule_session *session, const fr_program *program, ferrule_value *const *values,
                        fr_arena *arena, fr_split *split) {
    fr_batching *batching = session->batching;
    fr_tensor *inputs;
    FR_TRY(allocate_split(arena, program->graph, &inputs, split));
    fr_key shapes = fr_key_int((fr_key){0}, (int64_t)(uintptr_t)program);
    for (size_t i = 0; i < program->graph->inputs.count; i++) {
        if (values[i]->kind == FERRULE_TENSOR) inputs[i] = values[i]->tensor;
        shapes = fr_key_int(shapes, inputs[i].shape.rank * FR_DTYPE_COUNT + (int)inputs[i].dtype);
        shapes = fr_key_bytes(shapes, inputs[i].shape.dims, (size_t)inputs[i].shape.rank * sizeof(int64_t));
    }
    decision *kept = &batching->decisions[shapes.low % KEPT_DECISIONS];
    fr_monitor_enter(&batching->monitor);
    if (fr_key_equal(kept->shapes, shapes)) {
        copy_split(program->graph, split, &kept->split);
    } else {
        fr_monitor_leave(&batching->monitor);
        FR_TRY(fr_split_decide(session, program, inputs, split));
        fr_monitor_enter(&batching->monitor);
        kept->shapes = shapes;
        copy_split(program->graph, &kept->split, split);
    }
    note_state(batching, split);
    batching->state.split_runs += split->parts > 0;
    fr_monitor_leave(&batching->monitor);
    return NULL;
}

// What a batch of nominal shapes would come to. The first size's reason stands if none of them splits.
static fr_status predict(const ferrule_session *session, fr_arena *arena, fr_split *prediction) {
    const fr_graph *graph = session->program->graph;
    fr_tensor *inputs;
    fr_split split;
    FR_TRY(allocate_split(arena, graph, &inputs, &split));
    for (size_t attempt = 0; attempt < FR_COUNT_OF(fr_nominal_sizes) && !prediction->parts; attempt++) {
        for (size_t i = 0; i < graph->inputs.count; i++) {
            const fr_edge *edge = graph->inputs.items[i];
            if (edge->type.kind != FERRULE_TENSOR) continue;
            inputs[i] = (fr_tensor){edge->type.dtype, fr_nominal_shape(&edge->shape, fr_nominal_sizes[attempt])};
            int axis = fr_likely_batch_axis(session, i);
            if (axis != FR_NO_AXIS && axis < inputs[i].shape.rank)
                inputs[i].shape.dims[axis] = session->settings.batch_split;
            fr_status too_large = fr_shape_check(&inputs[i].shape);
            if (too_large) inputs[i].shape.rank = 0;
            ferrule_status_free(too_large);
        }
        FR_TRY(fr_split_decide(session, session->program, inputs, &split));
        if (!attempt || split.parts) *prediction = split;
    }
    return NULL;
}

fr_status fr_batching_inspect(ferrule_session *session, fr_batch_state *state) {
    fr_batching *batching = session->batching;
    fr_monitor_enter(&batching->monitor);
    bool has_state = batching->has_state;
    *state = batching->state;
    fr_monitor_leave(&batching->monitor);
    if (has_state) return NULL;
    fr_arena arena = {0};
    fr_split prediction = {0};
    fr_status status = predict(session, &arena, &prediction);
    fr_arena_free(&arena);
    state->splits = prediction.parts;
    memcpy(state->reason, prediction.reason, sizeof state->reason);
    return status;
}

fr_status fr_batch_narrow_range(const ferrule_session *session, fr_tensor *min, fr_tensor *opt, fr_tensor *max) {
    const fr_graph *graph = session->program->graph;
    fr_arena arena = {0};
    fr_tensor *unused;
    fr_split split;
    fr_status status = allocate_split(&arena, graph, &unused, &split);
    if (!status) status = fr_split_decide(session, session->program, max, &split);
    for (size_t i = 0; !status && split.parts && i < graph->inputs.count; i++) {
        int axis = split.input_axes[i];
        if (axis == FR_NO_AXIS) continue;
        int64_t parts = session->settings.batch_split, *least = &min[i].shape.dims[axis];
        *least = fr_max(fr_min(*least, 1), *least / parts);
        opt[i].shape.dims[axis] = fr_ceil_div(opt[i].shape.dims[axis], parts);
        max[i].shape.dims[axis] = fr_ceil_div(max[i].shape.dims[axis], parts);
    }
    fr_arena_free(&arena);
    return status;
}

// ---- Running ----

typedef struct part {
    ferrule_value **inputs, **outputs;
    fr_trace trace;
    fr_status status;
    fr_task helper;
} part;

// The caller and its helpers each take the next part until none is left.
typedef struct split_run {
    fr_batching *batching;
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
    const fr_program *program = run->batching->programs ? run->batching->programs[index] : run->program;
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
    fr_monitor *monitor = &run->batching->monitor;
    take_parts(run);
    fr_monitor_enter(monitor);
    run->helpers_done++;
    fr_monitor_notify(monitor);
    fr_monitor_leave(monitor);
}

// It never waits for a helper that has not begun, so busy or missing workers only make it slower.
static void run_parts(split_run *run) {
    // Whatever stands in for the slots is not made for several threads.
    int64_t wanted = run->execution->run_segment ? 0 : run->split.parts - 1, submitted = 0, begun = 0;
    for (; submitted < wanted; submitted++) {
        run->parts[submitted].helper = (fr_task){.run = help, .context = run, .owner = run->batching};
        fr_status no_worker = fr_workers_submit(&run->parts[submitted].helper);
        ferrule_status_free(no_worker);
        if (no_worker) break;
    }
    take_parts(run);
    for (int64_t i = 0; i < submitted; i++) begun += !fr_workers_withdraw(&run->parts[i].helper);
    fr_monitor_enter(&run->batching->monitor);
    while (run->helpers_done < begun) fr_monitor_wait(&run->batching->monitor);
    fr_monitor_leave(&run->batching->monitor);
}

static fr_status merge_trace(fr_trace *whole, const fr_trace *own) {
    for (size_t i = 0; i < own->steps.count; i++) {
        const fr_trace_step *step = &own->steps.items[i];
        whole->segment = step->segment;
        whole->backend = step->backend;
        FR_TRY(fr_trace_add(whole, step->name, step->kind, step->start_ns, step->flops, step->bytes));
        whole->steps.items[whole->steps.count - 1].duration_ns = step->duration_ns;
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
    fr_arena arena = {0};
    split_run run = {.batching = session->batching, .program = program, .execution = execution, .call = call};
    fr_status status = decide(session, program, call->inputs, &arena, &run.split);
    if (!status)
        status =
            run.split.parts ? run_split(&run, session->model, &arena) : fr_plan_run(program->plan, execution, call);
    fr_arena_free(&arena);
    return status;
}
