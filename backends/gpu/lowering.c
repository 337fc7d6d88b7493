// Making a plan: calls a converter for each node, decides which values wait to be fused, and lays out the memory.
#include "gpu/lowering.h"

#include <string.h>

#include "backend/planner.h"
#include "base/numbers.h"
#include "ops/op.h"

// How far to look for the node where an edge's readers meet again.
#define MOST_NODES_BEFORE_MEETING 16

bool fr_gpu_try(gpu_lowering *lowering, fr_status status) {
    return fr_keep_first_failure(&lowering->status, status);
}

static fr_status too_large(void) {
    return fr_error(FERRULE_UNSUPPORTED, "it needs indices above %d, which is the limit on a GPU", GPU_MAX_ELEMENTS);
}

void fr_gpu_check_size(gpu_lowering *lowering, int64_t count) {
    if (count > GPU_MAX_ELEMENTS) fr_gpu_try(lowering, too_large());
}

fr_status fr_gpu_check_shape(const fr_shape *shape) {
    double count = 1;
    for (int axis = 0; axis < shape->rank; axis++) count *= (double)fr_max(shape->dims[axis], 1);
    return count > GPU_MAX_ELEMENTS ? too_large() : NULL;
}

void *fr_gpu_keep(gpu_lowering *lowering, const void *bytes, size_t size) {
    void *copy = fr_arena_copy(&lowering->work, bytes, 1, size);
    if (!copy) fr_gpu_try(lowering, fr_out_of_memory());
    return copy;
}

const char *fr_gpu_check_text(gpu_lowering *lowering, const char *text) {
    return fr_gpu_try(lowering, text ? NULL : fr_out_of_memory()) ? text : "";
}

// ---- Buffers and steps ----

int fr_gpu_add_buffer(gpu_lowering *lowering, gpu_buffer buffer) {
    if (FR_PUSH(NULL, lowering->plan->buffers, buffer)) return (int)lowering->plan->buffers.count - 1;
    fr_gpu_try(lowering, fr_out_of_memory());
    return 0;
}

int fr_gpu_arena_buffer(gpu_lowering *lowering, int64_t bytes) {
    return fr_gpu_add_buffer(lowering, (gpu_buffer){.kind = GPU_IN_ARENA, .bytes = bytes});
}

// Extends the buffer's lifetime to the end of the next step that is added.
static void keep_alive(gpu_plan *plan, int index) {
    gpu_buffer *buffer = &plan->buffers.items[index];
    if (!buffer->steps_through) buffer->steps_before = plan->steps.count;
    buffer->steps_through = plan->steps.count + 1;
}

void fr_gpu_add_step(gpu_lowering *lowering, gpu_step step) {
    gpu_plan *plan = lowering->plan;
    for (int i = 0; i < step.reference_count; i++) {
        keep_alive(plan, step.references[i].buffer);
        step.bytes += (double)plan->buffers.items[step.references[i].buffer].bytes;
    }
    step.references = fr_arena_copy(&plan->arena, step.references, step.reference_count, sizeof *step.references);
    if (step.program) step.words = fr_arena_copy(&plan->arena, step.words, step.word_count, sizeof *step.words);
    if (step.references && (step.words || step.routine) && FR_PUSH(NULL, plan->steps, step)) return;
    if (step.routine) plan->device->driver->free_routine(plan->device->context, step.routine);
    fr_gpu_try(lowering, fr_out_of_memory());
}

// ---- Edges ----

gpu_expression *fr_gpu_table(gpu_lowering *lowering, ferrule_dtype dtype, const void *elements, int64_t count) {
    gpu_buffer buffer = {GPU_IN_CONSTANTS, .bytes = count * (int64_t)ferrule_dtype_size(dtype), .constant = elements};
    return fr_gpu_memory(lowering, fr_gpu_add_buffer(lowering, buffer), dtype, count);
}

gpu_expression *fr_gpu_constant(gpu_lowering *lowering, const fr_weight *weight, bool transposed) {
    const fr_tensor *tensor = &weight->tensor;
    int64_t count = fr_shape_count(&tensor->shape);
    if (count == 1 && tensor->data) return fr_gpu_scalar(lowering, tensor, 1);
    if (fr_key_equal(weight->key, (fr_key){0})) return fr_gpu_table(lowering, tensor->dtype, tensor->data, count);
    gpu_buffer buffer = {GPU_IN_WEIGHT, .bytes = (int64_t)fr_tensor_bytes(tensor), .weight = weight,
                         .transposed = transposed};
    return fr_gpu_memory(lowering, fr_gpu_add_buffer(lowering, buffer), tensor->dtype, count);
}

static bool has_elements(const fr_edge *edge) {
    return edge && fr_shape_count(&edge->shape) > 0;
}

gpu_expression *fr_gpu_value(gpu_lowering *lowering, const fr_edge *edge) {
    if (!edge) return NULL;
    if (!has_elements(edge)) return fr_gpu_fill(lowering, edge->type.dtype, 0, 0);
    gpu_expression **value = &lowering->values[edge->id];
    if (!*value) *value = fr_gpu_constant(lowering, edge->weight, false);
    return *value;
}

gpu_expression *fr_gpu_value_as(gpu_lowering *lowering, const fr_edge *edge, const fr_shape *shape) {
    return edge ? fr_gpu_broadcast(fr_gpu_value(lowering, edge), &edge->shape, shape) : NULL;
}

// Whether all the edge's readers are element-wise, and lead to one node, so that one kernel will compute them all.
static bool readers_meet(const fr_edge *edge) {
    const fr_node *waiting[MOST_NODES_BEFORE_MEETING];
    int count = 0, done = 0; // in the graph's order
    for (const fr_edge *next = edge; next && !next->is_output; next = fr_node_output(waiting[done++], 0)) {
        for (int use = 0; use < next->use_count; use++) {
            const fr_node *reader = next->uses[use];
            int at = done;
            while (at < count && waiting[at]->id < reader->id) at++;
            if (at < count && waiting[at] == reader) continue;
            if (count == MOST_NODES_BEFORE_MEETING || !(reader->op->flags & FR_OP_ELEMENTWISE) ||
                fr_shape_count(&reader->outputs[0]->shape) != fr_shape_count(&edge->shape))
                return false;
            memmove(&waiting[at + 1], &waiting[at], (size_t)(count++ - at) * sizeof *waiting);
            waiting[at] = reader;
        }
        if (count - done <= 1) return true;
    }
    return false;
}

void fr_gpu_bind(gpu_lowering *lowering, const fr_edge *edge, gpu_expression *value) {
    if (!has_elements(edge)) return;
    if (edge->is_output)
        fr_gpu_in_memory(value);
    else if (edge->use_count > 1 && !readers_meet(edge))
        fr_gpu_settle(value);
    lowering->values[edge->id] = value;
}

// ---- The graph ----

static fr_status lower_node(gpu_lowering *lowering, const fr_node *node) {
    bool any_output = false;
    for (int i = 0; i < node->output_count; i++) any_output |= has_elements(node->outputs[i]);
    if (!any_output) return NULL;
    char reason[FR_REASON_SIZE] = "its converter is only for shapes";
    const ferrule_converter *converter = fr_device_converter(lowering->job->device, node, reason);
    if (!converter || !converter->convert) return fr_error(FERRULE_UNSUPPORTED, "%s", reason);
    for (int i = 0; i < node->output_count; i++) {
        if (has_elements(node->outputs[i])) FR_TRY(fr_gpu_check_shape(&node->outputs[i]->shape));
    }
    lowering->node = node;
    fr_gpu_try(lowering, converter->convert(lowering, node));
    fr_status status = lowering->status;
    lowering->status = NULL;
    return status;
}

static void bind_inputs(gpu_lowering *lowering) {
    gpu_plan *plan = lowering->plan;
    for (size_t i = 0; i < plan->graph->inputs.count; i++) {
        const fr_edge *edge = plan->graph->inputs.items[i];
        if (!has_elements(edge) || (!edge->use_count && !edge->is_output)) continue;
        gpu_expression *memory = fr_gpu_new_memory(lowering, edge->type.dtype, fr_shape_count(&edge->shape));
        if (lowering->status) return;
        lowering->values[edge->id] = memory;
        plan->inputs[i].buffer = memory->buffer;
        keep_alive(plan, memory->buffer);
    }
}

static void bind_outputs(gpu_lowering *lowering) {
    gpu_plan *plan = lowering->plan;
    for (size_t i = 0; i < plan->graph->outputs.count; i++) {
        const fr_edge *edge = plan->graph->outputs.items[i];
        if (edge->weight || !has_elements(edge)) continue;
        plan->outputs[i].buffer = lowering->values[edge->id]->buffer;
        keep_alive(plan, plan->outputs[i].buffer);
    }
    // The fault is cleared before the first step and read after the last.
    if (!plan->fault.buffer) return;
    keep_alive(plan, plan->fault.buffer);
    plan->buffers.items[plan->fault.buffer].steps_before = 0;
}

// With sizes that are multiples of GPU_ALIGNMENT, the planner's offsets are too.
static fr_status lay_out_arena(gpu_lowering *lowering) {
    gpu_plan *plan = lowering->plan;
    fr_lifetime *lifetimes = fr_arena_alloc(&lowering->work, plan->buffers.count, sizeof *lifetimes);
    FR_NEED(lifetimes);
    for (size_t i = 0; i < plan->buffers.count; i++) {
        const gpu_buffer *buffer = &plan->buffers.items[i];
        if (buffer->kind != GPU_IN_ARENA || !buffer->steps_through) continue;
        lifetimes[i] =
            (fr_lifetime){fr_round_up(buffer->bytes, GPU_ALIGNMENT), buffer->steps_before, buffer->steps_through - 1};
    }
    FR_TRY(fr_plan_memory(lifetimes, plan->buffers.count, plan->steps.count + 1, &plan->arena_bytes));
    for (size_t i = 0; i < plan->buffers.count; i++) plan->buffers.items[i].offset = lifetimes[i].offset;
    return NULL;
}

static fr_status lower_graph(gpu_lowering *lowering) {
    gpu_plan *plan = lowering->plan;
    const fr_graph *graph = plan->graph;
    FR_NEED(lowering->values = fr_arena_alloc(&lowering->work, graph->edges.count, sizeof *lowering->values));
    FR_NEED(plan->inputs = fr_arena_alloc(&plan->arena, graph->inputs.count, sizeof *plan->inputs));
    FR_NEED(plan->outputs = fr_arena_alloc(&plan->arena, graph->outputs.count, sizeof *plan->outputs));
    FR_NEED(FR_PUSH(NULL, plan->buffers, (gpu_buffer){GPU_NO_BUFFER}));
    bind_inputs(lowering);
    if (lowering->status) return lowering->status;
    for (size_t i = 0; i < graph->nodes.count; i++)
        FR_TRY(fr_node_context(lower_node(lowering, graph->nodes.items[i]), graph->nodes.items[i]));
    bind_outputs(lowering);
    FR_TRY(lay_out_arena(lowering));
    return fr_gpu_upload_constants(plan, lowering->job);
}

fr_status fr_gpu_plan_create(gpu_device *device, ferrule_job *job, gpu_plan **result) {
    gpu_plan *plan = fr_alloc(1, sizeof *plan);
    FR_NEED(plan);
    plan->device = device;
    plan->graph = ferrule_job_graph(job);
    gpu_lowering lowering = {.job = job, .plan = plan, .traits = plan->device->traits};
    fr_status status = lower_graph(&lowering);
    fr_arena_free(&lowering.work);
    if (status)
        fr_gpu_plan_free(plan);
    else
        *result = plan;
    return status;
}

void fr_gpu_plan_free(gpu_plan *plan) {
    gpu_device *device = plan->device;
    bool has_driver = fr_claim_holds(device->process);
    for (gpu_capture *capture = plan->captures, *next; capture; capture = next) {
        next = capture->next;
        if (has_driver && capture->graph) device->driver->free_graph(device->context, capture->graph);
        fr_free(capture);
    }
    for (size_t i = 0; has_driver && i < plan->steps.count; i++) {
        if (plan->steps.items[i].routine) device->driver->free_routine(device->context, plan->steps.items[i].routine);
    }
    for (size_t i = 0; i < plan->buffers.count; i++) ferrule_value_release(plan->buffers.items[i].tensor);
    ferrule_value_release(plan->constants);
    fr_free(plan->steps.items);
    fr_free(plan->buffers.items);
    fr_arena_free(&plan->arena);
    fr_free(plan);
}
