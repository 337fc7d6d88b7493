#include "gpu/library.h"

#include "gpu/lowering.h"

typedef struct match {
    const gpu_expression *anchor;
    gpu_epilogue epilogue;
    gpu_reference operands[GPU_OPERAND_COUNT];
    double flops;
} match;

static bool match_addend(match *m, const gpu_expression *addend) {
    const gpu_view *bias = &m->anchor->library->bias;
    bool is_view = addend->kind == GPU_VIEW;
    const gpu_expression *memory = is_view ? fr_gpu_operand_at(addend, 0) : addend;
    if (memory->kind != GPU_MEMORY || (is_view && !fr_gpu_maps_agree(addend->view, bias))) return false;
    int role = is_view || (!m->epilogue.bias && fr_view_is_dense(bias, NULL)) ? GPU_BIAS : GPU_RESIDUAL;
    if (m->operands[role].buffer) return false;
    m->operands[role].buffer = memory->buffer;
    *(role == GPU_BIAS ? &m->epilogue.bias : &m->epilogue.residual) = true;
    return true;
}

static bool match_sum(match *m, gpu_expression *value) {
    m->flops += value->flops;
    if (value == m->anchor) return true;
    if (value->role != GPU_ROLE_SUM) return false;
    int side = fr_gpu_anchor_of(fr_gpu_operand_at(value, 0)) != m->anchor;
    return match_sum(m, fr_gpu_operand_at(value, side)) && match_addend(m, fr_gpu_operand_at(value, !side));
}

static fr_status plan_routine(const gpu_device *device, const match *m, gpu_routine **routine, size_t *workspace) {
    gpu_library_call call = *m->anchor->library;
    const gpu_driver *driver = device->driver;
    if (call.is_convolution && !driver->plan_convolution) return NULL;
    call.gemm.epilogue = call.convolution.epilogue = m->epilogue;
    return call.is_convolution ? driver->plan_convolution(device->context, &call.convolution, routine, workspace)
                               : driver->plan_gemm(device->context, &call.gemm, routine, workspace);
}

bool fr_gpu_call_library(gpu_expression *anchor, gpu_expression *value, const gpu_expression *memory) {
    gpu_lowering *lowering = anchor->lowering;
    const gpu_library_call *call = anchor->library;
    match m = {anchor, .operands = {[GPU_A] = call->a, [GPU_B] = call->b, [GPU_RESULT] = {memory->buffer}}};
    if (lowering->status || !match_sum(&m, value)) return false;

    gpu_routine *routine = NULL;
    size_t workspace = 0;
    if (!fr_gpu_try(lowering, plan_routine(lowering->plan->device, &m, &routine, &workspace)) || !routine) {
        if (value == anchor) anchor->library = NULL;
        return false;
    }
    if (workspace) m.operands[GPU_WORKSPACE].buffer = fr_gpu_arena_buffer(lowering, (int64_t)workspace);
    fr_gpu_add_step(lowering, (gpu_step){.routine = routine,
                                         .reference_count = GPU_OPERAND_COUNT,
                                         .references = m.operands,
                                         .name = anchor->node->name,
                                         .kind = call->is_convolution ? "library convolution" : "library product",
                                         .flops = m.flops});
    return true;
}
