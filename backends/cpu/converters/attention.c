// Lowering ferrule.Attention.
#include "cpu/converters/attention_step.h"
#include "cpu/converters/converters.h"
#include "cpu/device.h"
#include "cpu/matrix_batch.h"
#include "ops/rules.h"

// Views queries, new keys or new values as [batch, head, position, size], with contiguous rows.
static fr_status view_heads(cpu_lowering *lowering, const fr_edge *edge, fr_attention_operand operand, fr_view *view) {
    FR_TRY(fr_cpu_view(lowering, edge, view));
    if (cpu_column_stride(view) != 1) FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, view));
    if (view->shape.rank == 4) return NULL;
    view->offset += operand.first_head * operand.size;
    view->strides[2] = view->strides[1];
    view->strides[1] = operand.size;
    return NULL;
}

static cpu_head_rows use_heads(cpu_lowering *lowering, const fr_view *view) {
    return (cpu_head_rows){fr_cpu_use(lowering, view), view->strides[0], view->strides[1], view->strides[2]};
}

// A table of rotations has a row for each position of the longest context, and most texts need few of them.
static fr_status find_input(cpu_lowering *lowering, int input, cpu_attention_step *step) {
    const fr_edge *edge = fr_node_input(step->node, input);
    bool is_rotation = edge && (input == FR_ATTENTION_COS || input == FR_ATTENTION_SIN);
    if (!is_rotation || !fr_cpu_is_table(edge->weight) || !fr_shape_equal(&edge->shape, &edge->weight->tensor.shape))
        return fr_cpu_input_operand(lowering, edge, &step->inputs[input]);
    const cpu_device *cpu = lowering->device->state;
    fr_tensor tensor = {edge->type.dtype, edge->shape};
    fr_view view;
    FR_TRY(fr_cpu_table_of(cpu->tables, edge->weight, &step->rotations[input - FR_ATTENTION_COS], &tensor.data));
    FR_TRY(fr_cpu_constant_view(lowering, &tensor, &view));
    step->inputs[input] = (cpu_operand){.kind = CPU_BUFFER_OPERAND, .ref = {view.buffer}, .edge = edge};
    return NULL;
}

static fr_status add_temporaries(cpu_lowering *lowering, const fr_attention_sizes *z, cpu_attention_step *step) {
    const fr_node *node = step->node;
    const bool rotates = fr_node_input(node, FR_ATTENTION_COS);
    for (int i = 0; i < CPU_CACHES; i++) {
        const fr_edge *past = fr_node_input(node, FR_ATTENTION_PAST_K + i);
        step->is_f16[i] = past && past->type.dtype == FERRULE_FLOAT16;
        bool changes = step->is_f16[i] || (i == CPU_KEYS && (rotates || fr_node_input(node, FR_ATTENTION_K_NORM)));
        int64_t floats = z->batch * z->key_heads * z->added * (i == CPU_KEYS ? z->size : z->value_size);
        if (floats && (step->parameters.evicts || (changes && step->presents[i].kind == CPU_NO_OPERAND)))
            FR_TRY(fr_cpu_temporary(lowering, floats * (int64_t)sizeof(float), &step->scratch[i]));
    }
    int64_t angles = z->batch * (z->skipped + z->queries);
    if (rotates) FR_TRY(fr_cpu_temporary(lowering, angles * (int64_t)sizeof(int64_t), &step->angles));
    FR_TRY(fr_cpu_temporary(lowering, z->batch * (int64_t)sizeof(fr_attention_row), &step->rows));
    return fr_cpu_plan_attention(lowering, &step->plan);
}

// Whether the kernel reads each float input in its type. `widen` says that 16-bit types will be widened first.
static bool has_kernel_types(const fr_node *node, bool widen) {
    for (int i = 0; i < node->input_count; i++) {
        ferrule_dtype dtype = node->inputs[i] ? node->inputs[i]->type.dtype : FERRULE_FLOAT32;
        bool may_be_f16 = i >= FR_ATTENTION_PAST_K && i <= FR_ATTENTION_BIAS;
        bool is_read = widen ? fr_dtype_in(dtype, CPU_FLOATS)
                             : dtype == FERRULE_FLOAT32 || (dtype == FERRULE_FLOAT16 && may_be_f16);
        if (fr_dtype_in(dtype, FR_FLOATS) && !is_read) return false;
    }
    return true;
}

static const char *check(const ferrule_device *device, const ferrule_node *node) {
    (void)device;
    return has_kernel_types(node, true) ? NULL : "one of its inputs is not float32, float16 or bfloat16";
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    cpu_attention_step made = {node, fr_attention_parameters_of(node)};
    fr_tensor tensors[FR_ATTENTION_INPUTS];
    const fr_tensor *in[FR_ATTENTION_INPUTS] = {0};
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) {
        const fr_edge *edge = fr_node_input(node, i);
        if (!edge || (i > FR_ATTENTION_PAST_V && i != FR_ATTENTION_TOTAL)) continue; // the others do not size a plan
        tensors[i] = (fr_tensor){edge->type.dtype, edge->shape};
        in[i] = &tensors[i];
        if (i < FR_ATTENTION_PAST_K) made.shapes[i] = tensors[i];
    }
    fr_attention_sizes z;
    FR_TRY(fr_attention_measure(&made.parameters, in, &z));
    const fr_edge *y = node->outputs[FR_ATTENTION_Y];
    if (!y || !fr_shape_count(&y->shape) || !has_kernel_types(node, false)) return fr_cpu_generic_step(lowering, node);

    fr_view views[3], result;
    for (int i = 0; i < (z.added ? 3 : 1); i++) {
        fr_attention_operand operand = fr_attention_operand_of(&made.parameters, &z, FR_ATTENTION_Q + i);
        FR_TRY(view_heads(lowering, node->inputs[operand.input], operand, &views[i]));
    }
    for (int i = FR_ATTENTION_PAST_K; i < FR_ATTENTION_INPUTS; i++) FR_TRY(find_input(lowering, i, &made));
    for (int i = 0; i < CPU_CACHES && FR_ATTENTION_PRESENT_K + i < node->output_count; i++)
        FR_TRY(fr_cpu_output_operand(lowering, node->outputs[FR_ATTENTION_PRESENT_K + i], &made.presents[i]));
    FR_TRY(y->shape.rank == 4 ? fr_cpu_batch_output(lowering, y, &result) : fr_cpu_output(lowering, y, NULL, &result));
    if (y->shape.rank == 3) result.strides[2] = result.strides[1], result.strides[1] = z.value_size;

    made.plan = (cpu_attention_plan){z.batch * z.key_heads, z.queries * (z.heads / z.key_heads), z.size, z.value_size};
    made.plan.choice = fr_cpu_choose_attention(lowering, node->choice, made.plan.rows, z.size, NULL);
    double width = (double)z.batch * (double)(z.size + z.value_size);
    double bytes = 4 * width * ((double)z.heads * (double)z.queries + (double)z.key_heads * (double)z.present);
    cpu_attention_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, "attention", fr_cpu_run_attention, sizeof *step, node->flops,
                                                   bytes, .is_float_gemm = true, made.plan.choice.precision});
    FR_NEED(step);
    *step = made;
    step->queries = use_heads(lowering, &views[0]);
    step->result = use_heads(lowering, &result);
    for (int i = 0; i < CPU_CACHES; i++) {
        if (z.added) step->added[i] = use_heads(lowering, &views[1 + i]);
        fr_cpu_use_operand(lowering, &step->presents[i]);
    }
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) fr_cpu_use_operand(lowering, &step->inputs[i]);
    return add_temporaries(lowering, &z, step);
}

CPU_CONVERTER(attention, FR_OPS(INNER_Attention), CPU_FLOATS, convert, .domain = FR_INNER, .check = check);
