// Running a plan. Inputs are copied into the stream's arena and outputs out of it, so that the steps between them
// always have the same addresses, and can be captured as a CUDA graph.
#include "base/log.h"
#include "base/numbers.h"
#include "gpu/backend.h"
#include "gpu/plan.h"
#include "ops/rules.h"

// A plan is captured on the run after this many on one stream.
#define RUNS_BEFORE_CAPTURE 2
// Another thread can void a capture by synchronising the device, so a failure is not final, and only doubles the wait.
#define MOST_DOUBLINGS 10

typedef struct gpu_run {
    gpu_plan *plan;
    const gpu_driver *driver;
    ferrule_run *run;
    ferrule_stream *stream;
    void *arena;
} gpu_run;

static ferrule_address locate(const gpu_run *self, gpu_reference reference) {
    const gpu_buffer *buffer = &self->plan->buffers.items[reference.buffer];
    ferrule_address address = {0};
    if (buffer->kind == GPU_IN_ARENA) address.memory = self->arena;
    if (buffer->kind == GPU_IN_WEIGHT) address = ferrule_tensor_address(buffer->tensor);
    if (buffer->kind == GPU_IN_CONSTANTS) address = ferrule_tensor_address(self->plan->constants);
    address.offset += buffer->offset + reference.offset;
    return address;
}

static fr_status queue_step(const gpu_run *self, const gpu_step *step) {
    ferrule_address addresses[GPU_MAX_BUFFERS];
    for (int i = 0; i < step->reference_count; i++) addresses[i] = locate(self, step->references[i]);
    if (step->routine) return self->driver->call(self->stream, step->routine, addresses);
    return self->driver->launch(self->stream, &(gpu_launch){step->program->kernel, step->groups, addresses, step->words,
                                                            step->reference_count, step->word_count});
}

static fr_status queue_steps(const gpu_run *self, bool may_stop) {
    for (size_t at = 0; at < self->plan->steps.count; at++) {
        const gpu_step *step = &self->plan->steps.items[at];
        if (may_stop) FR_TRY(ferrule_run_check(self->run));
        FR_TRY(fr_context(queue_step(self, step), "step '%s' (%s)", step->name, step->kind));
    }
    return NULL;
}

static fr_status trace_steps(const gpu_run *self) {
    FR_TRY(self->driver->base->synchronize(self->stream));
    for (size_t i = 0; i < self->plan->steps.count; i++) {
        const gpu_step *step = &self->plan->steps.items[i];
        FR_TRY(ferrule_run_check(self->run));
        ferrule_run_begin_step(self->run);
        FR_TRY(queue_step(self, step));
        FR_TRY(self->driver->base->synchronize(self->stream));
        FR_TRY(ferrule_run_end_step(self->run, step->name, step->kind, step->flops, step->bytes));
    }
    return NULL;
}

// ---- CUDA graphs ----

// Only the run that has the stream uses what this gives. NULL if there is no memory.
static gpu_capture *find_capture(const gpu_run *self) {
    gpu_plan *plan = self->plan;
    fr_monitor_enter(&plan->device->monitor);
    gpu_capture *capture = plan->captures;
    while (capture && capture->stream != self->stream) capture = capture->next;
    if (!capture && (capture = fr_alloc(1, sizeof *capture))) {
        *capture = (gpu_capture){plan->captures, self->stream, self->arena};
        plan->captures = capture;
    }
    fr_monitor_leave(&plan->device->monitor);
    if (capture && capture->arena != self->arena) {
        if (capture->graph) self->driver->free_graph(plan->device->context, capture->graph);
        capture->graph = NULL;
        capture->arena = self->arena;
        capture->runs = 0;
    }
    return capture;
}

static fr_status capture_steps(const gpu_run *self, gpu_graph **result) {
    FR_TRY(self->driver->begin_capture(self->stream));
    fr_status status = queue_steps(self, false);
    gpu_graph *graph = NULL;
    fr_status ended = self->driver->end_capture(self->stream, &graph);
    if (!status && !ended) *result = graph;
    if (!status) return ended;
    if (!ended) self->driver->free_graph(self->plan->device->context, graph);
    ferrule_status_free(ended);
    return status;
}

static fr_status queue_graph_or_steps(const gpu_run *self) {
    const gpu_device *device = self->plan->device;
    if (!device->traits.captures_graphs || self->plan->steps.count < 2) return queue_steps(self, true);
    gpu_capture *capture = find_capture(self);
    FR_NEED(capture);
    if (!capture->graph && capture->runs >= RUNS_BEFORE_CAPTURE << fr_min(capture->failures, MOST_DOUBLINGS)) {
        fr_status status = capture_steps(self, &capture->graph);
        if (status) {
            fr_log(capture->failures ? FERRULE_LOG_DEBUG : FERRULE_LOG_WARNING,
                   "%s launches step by step for now, because it cannot record a CUDA graph: %s", device->name,
                   ferrule_status_message(status));
            capture->failures++;
            capture->runs = 0;
        }
        ferrule_status_free(status);
    }
    if (capture->graph) return self->driver->launch_graph(self->stream, capture->graph);
    FR_TRY(queue_steps(self, true));
    capture->runs++;
    return NULL;
}

// ---- A run ----

static fr_status give_output(const gpu_run *self, size_t index) {
    const fr_edge *edge = self->plan->graph->outputs.items[index];
    const fr_shape *shape = &edge->shape;
    if (!edge->weight) {
        return ferrule_run_write_output(self->run, index, edge->type.dtype, shape->dims, shape->rank,
                                        locate(self, self->plan->outputs[index]));
    }
    void *data;
    FR_TRY(ferrule_run_output(self->run, index, edge->type.dtype, shape->dims, shape->rank, &data));
    int64_t count = fr_shape_count(shape);
    return count ? ferrule_weight_read(edge->weight, 0, count, data) : NULL;
}

// The fault is downloaded to the run's scratch, which is still there if the copy ends only after a failure.
static fr_status read_fault(const gpu_run *self) {
    const gpu_plan *plan = self->plan;
    void *memory;
    FR_TRY(ferrule_run_scratch(self->run, sizeof(gpu_fault), &memory));
    FR_TRY(self->driver->base->download(self->stream, memory, locate(self, plan->fault), sizeof(gpu_fault)));
    FR_TRY(self->driver->base->synchronize(self->stream));
    gpu_fault *fault = memory;
    if (!fault->check) return NULL;
    const gpu_check *check = &plan->checks.items[(uint64_t)(fault->check - 1) % plan->checks.count];
    // Two checks that fail at once may have left the number of one with the index of the other.
    fr_status status = fr_index_resolve(&fault->index, check->size);
    return fr_node_context(status ? status : fr_error(FERRULE_INVALID_ARGUMENT, "an index is out of range"),
                           check->node);
}

fr_status fr_gpu_run(void *engine, ferrule_run *run) {
    static const gpu_fault no_fault;
    gpu_plan *plan = engine;
    gpu_run self = {plan, plan->device->driver, run, ferrule_run_stream(run)};
    FR_TRY(ferrule_run_check(run));
    FR_TRY(ferrule_run_device_scratch(run, (size_t)plan->arena_bytes, &self.arena));
    if (plan->checks.count)
        FR_TRY(self.driver->base->upload(self.stream, locate(&self, plan->fault), &no_fault, sizeof no_fault));
    for (size_t i = 0; i < plan->graph->inputs.count; i++) {
        if (plan->inputs[i].buffer) FR_TRY(ferrule_run_read_input(run, i, locate(&self, plan->inputs[i])));
    }
    FR_TRY(ferrule_run_begin_step(run) ? trace_steps(&self) : queue_graph_or_steps(&self));
    for (size_t i = 0; i < plan->graph->outputs.count; i++) FR_TRY(give_output(&self, i));
    return plan->checks.count ? read_fault(&self) : NULL;
}
