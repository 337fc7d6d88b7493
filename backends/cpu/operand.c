#include "cpu/operand.h"

#include "cpu/lowering_state.h"

// Returns the edge's place in the list, or -1 unless it is there exactly once.
static int only_place(const fr_edge_list *list, const fr_edge *edge) {
    int place = -1;
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i] != edge) continue;
        if (place >= 0) return -1;
        place = (int)i;
    }
    return place;
}

static cpu_operand in_buffer(const fr_edge *edge, const fr_view *view) {
    cpu_ref ref = {view->buffer, view->offset * (int64_t)ferrule_dtype_size(view->dtype)};
    return (cpu_operand){.kind = CPU_BUFFER_OPERAND, .ref = ref, .edge = edge};
}

fr_status fr_cpu_input_operand(cpu_lowering *lowering, const fr_edge *edge, cpu_operand *operand) {
    *operand = (cpu_operand){0};
    if (!edge) return NULL;
    int port = edge->producer || edge->weight ? -1 : only_place(&lowering->graph->inputs, edge);
    if (port >= 0) {
        *operand = (cpu_operand){.kind = CPU_INPUT_OPERAND, .port = port, .edge = edge};
        return NULL;
    }
    fr_view view;
    FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, &view));
    *operand = in_buffer(edge, &view);
    return NULL;
}

fr_status fr_cpu_output_operand(cpu_lowering *lowering, const fr_edge *edge, cpu_operand *operand) {
    *operand = (cpu_operand){0};
    if (!edge || !fr_edge_is_read(edge)) return NULL;
    int port = edge->use_count ? -1 : only_place(&lowering->graph->outputs, edge);
    if (port >= 0) {
        lowering->edges[edge->id].is_sized_by_step = true;
        *operand = (cpu_operand){.kind = CPU_OUTPUT_OPERAND, .port = port, .edge = edge};
        return NULL;
    }
    fr_view view;
    FR_TRY(fr_cpu_output(lowering, edge, NULL, &view));
    *operand = in_buffer(edge, &view);
    return NULL;
}

void fr_cpu_use_operand(cpu_lowering *lowering, const cpu_operand *operand) {
    if (operand->kind == CPU_BUFFER_OPERAND) fr_cpu_use(lowering, &(fr_view){.buffer = operand->ref.buffer});
}

ferrule_value *fr_cpu_operand_value(const cpu_context *context, const cpu_operand *operand) {
    return operand->kind == CPU_INPUT_OPERAND ? context->run->inputs[operand->port] : NULL;
}

const fr_tensor *fr_cpu_operand_tensor(const cpu_context *context, const cpu_operand *operand, fr_tensor *room) {
    if (operand->kind == CPU_NO_OPERAND) return NULL;
    if (operand->kind == CPU_INPUT_OPERAND) return &context->run->inputs[operand->port]->tensor;
    *room = (fr_tensor){operand->edge->type.dtype, operand->edge->shape, cpu_at(context, operand->ref)};
    return room;
}

fr_status fr_cpu_operand_memory(const cpu_context *context, const cpu_operand *operand, const fr_shape *shape,
                                void **data) {
    const fr_edge *edge = operand->edge;
    *data = cpu_at(context, operand->ref);
    if (operand->kind == CPU_OUTPUT_OPERAND)
        return ferrule_run_output(context->run, operand->port, edge->type.dtype, shape->dims, shape->rank, data);
    if (operand->kind == CPU_NO_OPERAND || fr_shape_equal(shape, &edge->shape)) return NULL;
    return fr_error(FERRULE_INTERNAL_ERROR, "'%s' was planned as %s, but is %s", edge->name,
                    fr_shape_text(&edge->shape).chars, fr_shape_text(shape).chars);
}

fr_status fr_cpu_operand_pass(const cpu_context *context, const cpu_operand *present, ferrule_value *past) {
    if (present->kind == CPU_BUFFER_OPERAND)
        return fr_error(FERRULE_INTERNAL_ERROR, "'%s' is paged, but another step reads it", present->edge->name);
    if (present->kind == CPU_OUTPUT_OPERAND)
        ferrule_run_set_output(context->run, present->port, ferrule_value_retain(past));
    return NULL;
}
