// TensorScatter. Where the caller gives one buffer for the cache and the result, only the update is written.
#include "cpu/converters/converters.h"
#include "cpu/operand.h"
#include "cpu/passing.h"
#include "ops/op.h"

enum { CACHE, UPDATE, STARTS, INPUT_COUNT };

typedef struct scatter_step {
    const fr_node *node;
    cpu_operand inputs[INPUT_COUNT], result;
} scatter_step;

static fr_status run_scatter(const void *params, const cpu_context *context) {
    const scatter_step *step = params;
    fr_tensor room[INPUT_COUNT];
    const fr_tensor *in[INPUT_COUNT];
    for (int i = 0; i < INPUT_COUNT; i++) in[i] = fr_cpu_operand_tensor(context, &step->inputs[i], &room[i]);
    fr_tensor result = *in[CACHE];
    FR_TRY(fr_cpu_operand_memory(context, &step->result, &result.shape, &result.data));
    if (result.data != in[CACHE]->data)
        fr_cpu_copy_bytes(context, result.data, in[CACHE]->data, fr_tensor_bytes(&result));
    in[CACHE] = &result;
    return fr_call_evaluate(&(fr_call){step->node, in, &result});
}

static fr_status convert_scatter(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    scatter_step made = {node};
    for (int i = 0; i < INPUT_COUNT; i++)
        FR_TRY(fr_cpu_input_operand(lowering, fr_node_input(node, i), &made.inputs[i]));
    FR_TRY(fr_cpu_output_operand(lowering, node->outputs[0], &made.result));
    scatter_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "append", run_scatter, sizeof *step});
    FR_NEED(step);
    *step = made;
    for (int i = 0; i < INPUT_COUNT; i++) fr_cpu_use_operand(lowering, &step->inputs[i]);
    fr_cpu_use_operand(lowering, &step->result);
    return NULL;
}

CPU_CONVERTER(tensor_scatter, FR_OPS(TensorScatter), CPU_NOT_STRINGS, convert_scatter);
