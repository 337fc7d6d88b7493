// A step that runs an operator's plain evaluation on the plan's buffers.
#include "cpu/lowering.h"
#include "ops/op.h"

typedef struct generic_step {
    const fr_node *node;
    cpu_ref *operands; // the inputs, then the outputs
    cpu_ref tensors;   // room for an fr_tensor, and a pointer to it, for each operand
} generic_step;

static const fr_edge *operand(const fr_node *node, int index) {
    return index < node->input_count ? node->inputs[index] : node->outputs[index - node->input_count];
}

static fr_status run_generic(const void *params, const cpu_context *context) {
    const generic_step *step = params;
    const fr_node *node = step->node;
    int count = node->input_count + node->output_count;
    fr_tensor *tensors = cpu_at(context, step->tensors);
    const fr_tensor **inputs = (const fr_tensor **)(tensors + count);
    for (int i = 0; i < count; i++) {
        const fr_edge *edge = operand(node, i);
        tensors[i] =
            edge ? (fr_tensor){edge->type.dtype, edge->shape, cpu_at(context, step->operands[i])} : (fr_tensor){0};
        inputs[i] = edge ? &tensors[i] : NULL;
    }
    fr_arena scratch = {0};
    fr_call call = {node, inputs, tensors + node->input_count, &scratch};
    fr_status status = fr_call_shapes(&call); // an evaluation may read the shape of an output that is left out
    for (int i = node->input_count; i < count; i++) tensors[i].data = cpu_at(context, step->operands[i]);
    if (!status) status = fr_call_evaluate(&call);
    fr_arena_free(&scratch);
    return status;
}

fr_status fr_cpu_generic_step(cpu_lowering *lowering, const fr_node *node) {
    int count = node->input_count + node->output_count;
    fr_view *views = fr_arena_alloc(&lowering->work, count, sizeof *views);
    cpu_ref *operands = fr_arena_alloc(lowering->arena, count, sizeof *operands);
    const char *kind = fr_arena_format(lowering->arena, "plain %s", node->op_type);
    FR_NEED(views && operands && kind);
    for (int i = 0; i < count; i++) {
        const fr_edge *edge = operand(node, i);
        if (!edge) continue;
        FR_TRY(i < node->input_count ? fr_cpu_dense_view(lowering, edge, NULL, &views[i])
                                     : fr_cpu_output(lowering, edge, NULL, &views[i]));
    }
    generic_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, kind, run_generic, sizeof *step, node->flops});
    FR_NEED(step);
    *step = (generic_step){node, operands};
    for (int i = 0; i < count; i++)
        if (operand(node, i)) operands[i] = fr_cpu_use(lowering, &views[i]);
    return fr_cpu_temporary(lowering, count * (int64_t)(sizeof(fr_tensor) + sizeof(fr_tensor *)), &step->tensors);
}
