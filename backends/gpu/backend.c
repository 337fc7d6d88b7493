// The entries that make, save and release an engine.
#include "gpu/backend.h"

#include "gpu/plan.h"
#include "gpu/sibling_products.h"
#include "passes/passes.h"

fr_status fr_gpu_prepare(const ferrule_device *device, fr_graph *segment) {
    (void)device;
    bool changed = false;
    FR_TRY(fr_gpu_merge_sibling_products(segment, &changed));
    return changed ? fr_fold_constants(segment) : NULL;
}

fr_status fr_gpu_compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    gpu_plan *plan;
    FR_TRY(fr_gpu_check_process(device->state));
    FR_TRY(fr_gpu_plan_create(job, &plan));
    job->engine_bytes = sizeof *plan + plan->arena.bytes + plan->steps.capacity * sizeof(gpu_step) +
                        plan->buffers.capacity * sizeof(gpu_buffer) + (size_t)plan->constant_bytes;
    *engine = plan;
    return NULL;
}

void fr_gpu_release(void *engine) {
    fr_gpu_plan_free(engine);
}

fr_status fr_gpu_save(void *engine, ferrule_value **blob) {
    const gpu_plan *plan = engine;
    FR_TRY(fr_gpu_check_process(plan->device));
    return fr_gpu_programs_save(plan->device, plan->programs.items, plan->programs.count, blob);
}
