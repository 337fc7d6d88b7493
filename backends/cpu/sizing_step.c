#include "cpu/sizing_step.h"

#include "cpu/kernels/indexed.h"
#include "ops/loops.h"

#define MAX_OUTPUTS 4

typedef struct sizing_step {
    const fr_node *node;
    cpu_sizing_fn *run;
    cpu_operand inputs[CPU_MAX_SIZING_INPUTS], outputs[MAX_OUTPUTS];
} sizing_step;

static fr_status run_sizing(const void *params, const cpu_context *context) {
    const sizing_step *step = params;
    cpu_sizing call = {step->node, context, .outputs = step->outputs};
    fr_tensor room[CPU_MAX_SIZING_INPUTS];
    for (int i = 0; i < CPU_MAX_SIZING_INPUTS; i++) {
        call.in[i] = fr_cpu_operand_tensor(context, &step->inputs[i], &room[i]);
        if (call.in[i] && call.in[i]->dtype != step->node->inputs[i]->type.dtype)
            return fr_node_context(fr_error(FERRULE_INVALID_ARGUMENT, "input %d has the wrong type", i), step->node);
    }
    fr_status status = step->run(&call);
    for (size_t i = 0; i < call.temporaries.count; i++) ferrule_value_release(call.temporaries.items[i]);
    fr_free(call.temporaries.items);
    return fr_node_context(status, step->node);
}

// The operands are ports or constants, so none has a lifetime to note.
fr_status fr_cpu_sizing_step(cpu_lowering *lowering, const fr_node *node, const char *kind, cpu_sizing_fn *run) {
    sizing_step made = {node, run};
    for (int i = 0; i < CPU_MAX_SIZING_INPUTS; i++)
        FR_TRY(fr_cpu_input_operand(lowering, fr_node_input(node, i), &made.inputs[i]));
    for (int i = 0; i < MAX_OUTPUTS; i++)
        FR_TRY(fr_cpu_output_operand(lowering, fr_node_output(node, i), &made.outputs[i]));
    sizing_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, kind, run_sizing, sizeof *step});
    FR_NEED(step);
    *step = made;
    return NULL;
}

fr_status fr_cpu_sized_output(cpu_sizing *call, int index, fr_shape shape, void **data) {
    return fr_cpu_operand_memory(call->context, &call->outputs[index], &shape, data);
}

// A value's memory is recycled from run to run, and counts against the option `run_bytes`.
void *fr_cpu_sized_temporary(cpu_sizing *call, int64_t count, size_t size) {
    ferrule_value *value;
    ferrule_status_free(fr_value_create(FERRULE_UINT8, &(fr_shape){2, {count, (int64_t)size}}, &value));
    if (value && FR_PUSH(NULL, call->temporaries, value)) return value->tensor.data;
    ferrule_value_release(value);
    return NULL;
}

typedef struct take_job {
    cpu_slices slices; // for the first position of the axes before
    int64_t data_stride;
} take_job;

static void take_slices(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const take_job *job = params;
    const int64_t count = job->slices.count;
    for (int64_t at = begin; at < end;) {
        cpu_slices part = job->slices;
        part.data += at / count * job->data_stride;
        part.dense += at * part.length * part.element_size;
        part.offsets += at % count;
        part.count = fr_min(count - at % count, end - at);
        context->target->isa.indexed->gather(&part);
        at += part.count;
    }
}

fr_status fr_cpu_output_slices(cpu_sizing *call, const fr_tensor *input, int axis, const int64_t *positions,
                               int64_t count) {
    fr_shape shape = input->shape;
    shape.dims[axis] = count;
    void *result;
    FR_TRY(fr_cpu_sized_output(call, 0, shape, &result));
    if (!result || !fr_shape_count(&shape)) return NULL;
    const fr_around around = fr_around_axis(&input->shape, axis);
    const int64_t bytes = around.inner * (int64_t)ferrule_dtype_size(input->dtype);
    take_job job = {{input->data, result, positions, count, 1, bytes}, around.size * bytes};
    fr_cpu_parallel(call->context, around.outer * count, cpu_slice_cost(bytes), take_slices, &job);
    return NULL;
}
