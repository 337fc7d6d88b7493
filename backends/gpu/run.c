// Running a plan. Inputs are copied into a lane's arena and outputs out of it, so that the steps between them always
// have the same addresses, and can be replayed.
#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "gpu/backend.h"
#include "gpu/plan.h"
#include "ops/rules.h"

// A plan is recorded on the run after this many on one lane.
#define RUNS_BEFORE_RECORDING 2
// Another thread can void a recording by synchronising the device, so each failure only doubles the wait.
#define MOST_DOUBLINGS 10

static gpu_address locate(const gpu_plan *plan, const gpu_lane *lane, gpu_reference reference) {
    const gpu_buffer *buffer = &plan->buffers.items[reference.buffer];
    gpu_address address = {buffer->address.memory, buffer->address.offset + reference.offset};
    if (buffer->kind == GPU_IN_ARENA) address.memory = lane->arena;
    if (buffer->kind == GPU_IN_CONSTANTS) address.memory = plan->constants;
    if (buffer->kind == GPU_IN_FAULT) address.memory = lane->fault;
    return address;
}

static fr_status queue_step(const gpu_plan *plan, const gpu_lane *lane, const gpu_step *step) {
    const gpu_driver *driver = plan->device->driver;
    gpu_address addresses[GPU_MAX_BUFFERS];
    for (int i = 0; i < step->reference_count; i++) addresses[i] = locate(plan, lane, step->references[i]);
    if (step->routine) return driver->call(lane->queue, step->routine, addresses);
    return driver->launch(lane->queue, &(gpu_launch){step->program->kernel, step->groups, addresses, step->words,
                                                     step->reference_count, step->word_count});
}

static fr_status queue_steps(const gpu_plan *plan, const gpu_lane *lane, const ferrule_run *run) {
    for (size_t at = 0; at < plan->steps.count; at++) {
        const gpu_step *step = &plan->steps.items[at];
        FR_TRY(ferrule_run_check(run));
        FR_TRY(fr_context(queue_step(plan, lane, step), "step '%s' (%s)", step->name, step->kind));
    }
    return NULL;
}

static fr_status trace_steps(const gpu_plan *plan, const gpu_lane *lane, const ferrule_run *run) {
    FR_TRY(plan->device->driver->finish(lane->queue));
    for (size_t i = 0; i < plan->steps.count; i++) {
        const gpu_step *step = &plan->steps.items[i];
        FR_TRY(ferrule_run_check(run));
        int64_t start = fr_now_ns();
        FR_TRY(queue_step(plan, lane, step));
        FR_TRY(plan->device->driver->finish(lane->queue));
        FR_TRY(fr_trace_add(run->trace, step->name, step->kind, start, step->flops, step->bytes));
    }
    return NULL;
}

// ---- Recording ----

// Only the holder of the lane uses what this gives. NULL if there is no memory.
static gpu_replay *replay_for(gpu_plan *plan, const gpu_lane *lane) {
    gpu_device *device = plan->device;
    fr_monitor_enter(&device->monitor);
    gpu_replay *replay = plan->replays;
    while (replay && replay->lane != lane) replay = replay->next;
    if (!replay && (replay = fr_alloc(1, sizeof *replay))) {
        *replay = (gpu_replay){plan->replays, lane, lane->generation};
        plan->replays = replay;
    }
    fr_monitor_leave(&device->monitor);
    if (replay && replay->generation != lane->generation) {
        if (replay->recording) device->driver->free_recording(device->context, replay->recording);
        replay->recording = NULL;
        replay->generation = lane->generation;
        replay->runs = 0;
    }
    return replay;
}

static fr_status record(const gpu_plan *plan, const gpu_lane *lane, gpu_recording **result) {
    const gpu_driver *driver = plan->device->driver;
    FR_TRY(driver->begin_recording(lane->queue));
    fr_status status = queue_steps(plan, lane, &(ferrule_run){0});
    gpu_recording *recording = NULL;
    fr_status ended = driver->end_recording(lane->queue, &recording);
    if (!status && !ended) *result = recording;
    if (!status) return ended;
    if (!ended) driver->free_recording(plan->device->context, recording);
    ferrule_status_free(ended);
    return status;
}

static fr_status queue_or_replay(gpu_plan *plan, const gpu_lane *lane, const ferrule_run *run) {
    const gpu_driver *driver = plan->device->driver;
    if (!plan->device->traits.records || plan->steps.count < 2) return queue_steps(plan, lane, run);
    gpu_replay *replay = replay_for(plan, lane);
    FR_NEED(replay);
    if (!replay->recording && replay->runs >= RUNS_BEFORE_RECORDING << fr_min(replay->failures, MOST_DOUBLINGS)) {
        fr_status status = record(plan, lane, &replay->recording);
        if (status) {
            fr_log(replay->failures ? FERRULE_LOG_DEBUG : FERRULE_LOG_WARNING,
                   "%s launches step by step for now, because it cannot record: %s", plan->device->name,
                   ferrule_status_message(status));
            replay->failures++;
            replay->runs = 0;
        }
        ferrule_status_free(status);
    }
    if (replay->recording) return driver->replay(lane->queue, replay->recording);
    FR_TRY(queue_steps(plan, lane, run));
    replay->runs++;
    return NULL;
}

// ---- A run ----

static fr_status give_output(const gpu_plan *plan, const gpu_lane *lane, ferrule_run *run, size_t index) {
    const fr_edge *edge = plan->graph->outputs.items[index];
    int64_t count = fr_shape_count(&edge->shape);
    if (!edge->weight) {
        return fr_gpu_write_output(plan->device->space, lane->queue, run, index, edge->type.dtype, &edge->shape,
                                   locate(plan, lane, plan->outputs[index]));
    }
    void *data;
    FR_TRY(ferrule_run_output(run, index, edge->type.dtype, edge->shape.dims, edge->shape.rank, &data));
    return count ? fr_weight_read(edge->weight, 0, count, data) : NULL;
}

static fr_status read_fault(const gpu_plan *plan, gpu_lane *lane, gpu_fault *fault) {
    const gpu_driver *driver = plan->device->driver;
    FR_TRY(driver->download(lane->queue, fault, (gpu_address){lane->fault}, sizeof *fault));
    FR_TRY(driver->finish(lane->queue));
    lane->fault_is_clear = !fault->check;
    if (!fault->check) return NULL;
    const gpu_check *check = &plan->checks.items[(uint64_t)(fault->check - 1) % plan->checks.count];
    // Two checks that fail at once may have left the number of one with the index of the other.
    fr_status status = fr_index_resolve(&fault->index, check->size);
    return fr_node_context(status ? status : fr_error(FERRULE_INVALID_ARGUMENT, "an index is out of range"),
                           check->node);
}

// `fault` must last until the lane is finished.
static fr_status queue_run(gpu_plan *plan, gpu_lane *lane, ferrule_run *run, gpu_fault *fault) {
    static const gpu_fault no_fault;
    gpu_device *device = plan->device;
    FR_TRY(fr_gpu_lane_reserve(device, lane, (size_t)plan->arena_bytes));
    if (plan->checks.count) {
        if (!lane->fault_is_clear)
            FR_TRY(device->driver->upload(lane->queue, (gpu_address){lane->fault}, &no_fault, sizeof no_fault));
        lane->fault_is_clear = false;
    }
    for (size_t i = 0; i < run->input_count; i++) {
        if (!plan->inputs[i].buffer) continue;
        FR_TRY(fr_gpu_read_input(device->space, lane->queue, run->inputs[i], locate(plan, lane, plan->inputs[i])));
    }
    FR_TRY(run->trace ? trace_steps(plan, lane, run) : queue_or_replay(plan, lane, run));
    for (size_t i = 0; i < run->output_count; i++) FR_TRY(give_output(plan, lane, run, i));
    return plan->checks.count ? read_fault(plan, lane, fault) : NULL;
}

fr_status fr_gpu_run(void *engine, ferrule_run *run) {
    gpu_plan *plan = engine;
    gpu_lane *lane;
    gpu_fault fault;
    FR_TRY(fr_gpu_check_process(plan->device));
    FR_TRY(ferrule_run_check(run));
    FR_TRY(fr_gpu_lane_take(plan->device, &lane));
    return fr_gpu_lane_finish(plan->device, lane, queue_run(plan, lane, run, &fault));
}
