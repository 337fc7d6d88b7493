// A step that runs an operator's plain evaluation on the plan's buffers.
#include <string.h>

#include "backend/engine.h"
#include "base/clock.h"
#include "cpu/operand.h"
#include "ops/op.h"

typedef struct generic_step {
    const fr_node *node;
    cpu_operand *operands; // the inputs, then the outputs
    cpu_ref tensors;       // room for an fr_tensor and a pointer for each operand
} generic_step;

static bool is_an_input(const fr_call *call, const void *data) {
    for (int i = 0; i < call->node->input_count; i++) {
        if (call->in[i] && call->in[i]->data == data) return true;
    }
    return false;
}

// An output that nothing reads, or that is to go where an input is, is computed in temporary memory.
static fr_status evaluate(const generic_step *step, const cpu_context *context, fr_call *call, void **targets) {
    const fr_node *node = step->node;
    FR_TRY(fr_call_shapes(call)); // an evaluation may read the shape of an output that is left out
    for (int i = 0; i < node->output_count; i++) {
        fr_tensor *out = &call->out[i];
        FR_TRY(fr_cpu_operand_memory(context, &step->operands[node->input_count + i], &out->shape, &targets[i]));
        out->data = targets[i];
        if (node->outputs[i] && (!targets[i] || is_an_input(call, targets[i])))
            FR_NEED(out->data = fr_arena_alloc(call->scratch, 1, fr_tensor_bytes(out)));
    }
    FR_TRY(fr_call_evaluate(call));
    for (int i = 0; i < node->output_count; i++) {
        const fr_tensor *out = &call->out[i];
        if (targets[i] && targets[i] != out->data) memcpy(targets[i], out->data, fr_tensor_bytes(out));
    }
    return NULL;
}

static fr_status run_generic(const void *params, const cpu_context *context) {
    const generic_step *step = params;
    const fr_node *node = step->node;
    int count = node->input_count + node->output_count;
    fr_tensor *tensors = memset(cpu_at(context, step->tensors), 0, count * sizeof *tensors);
    const fr_tensor **inputs = (const fr_tensor **)(tensors + count);
    for (int i = 0; i < node->input_count; i++) {
        const ferrule_value *value = fr_cpu_operand_value(context, &step->operands[i]);
        if (value && value->paged)
            return fr_node_context(fr_error(FERRULE_UNSUPPORTED, "this form of it cannot read a paged cache"), node);
        inputs[i] = fr_cpu_operand_tensor(context, &step->operands[i], &tensors[i]);
    }
    fr_arena scratch = {0};
    fr_call call = {node, inputs, tensors + node->input_count, &scratch};
    int64_t start_ns = fr_now_ns();
    fr_status status = evaluate(step, context, &call, (void **)(inputs + node->input_count));
    fr_arena_free(&scratch);
    fr_plain_time_add(context->run->plain_time, node, fr_now_ns() - start_ns);
    return status;
}

fr_status fr_cpu_generic_step(cpu_lowering *lowering, const fr_node *node) {
    int count = node->input_count + node->output_count;
    cpu_operand *operands = fr_arena_alloc(lowering->arena, count, sizeof *operands);
    const char *kind = fr_arena_format(lowering->arena, "plain %s", node->op_type);
    FR_NEED(operands && kind);
    for (int i = 0; i < node->input_count; i++) FR_TRY(fr_cpu_input_operand(lowering, node->inputs[i], &operands[i]));
    for (int i = 0; i < node->output_count; i++)
        FR_TRY(fr_cpu_output_operand(lowering, node->outputs[i], &operands[node->input_count + i]));
    generic_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, kind, run_generic, sizeof *step, node->flops});
    FR_NEED(step);
    *step = (generic_step){node, operands};
    for (int i = 0; i < count; i++) fr_cpu_use_operand(lowering, &operands[i]);
    return fr_cpu_temporary(lowering, count * (int64_t)(sizeof(fr_tensor) + sizeof(fr_tensor *)), &step->tensors);
}
