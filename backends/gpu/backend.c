// The entries that make, save and release an engine.
#include "gpu/backend.h"

#include "gpu/plan.h"

fr_status fr_gpu_compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    gpu_plan *plan;
    FR_TRY(fr_gpu_plan_create(ferrule_device_state(device), job, &plan));
    ferrule_job_set_bytes(job, sizeof *plan + plan->arena.bytes + plan->steps.capacity * sizeof(gpu_step) +
                                   plan->buffers.capacity * sizeof(gpu_buffer) + (size_t)plan->constant_bytes);
    *engine = plan;
    return NULL;
}

void fr_gpu_release(void *engine) {
    fr_gpu_plan_free(engine);
}

fr_status fr_gpu_save(void *engine, ferrule_value **blob) {
    const gpu_plan *plan = engine;
    if (!fr_claim_holds(plan->device->process))
        return fr_error(FERRULE_UNAVAILABLE, "the child of a fork cannot read the kernels of %s", plan->device->name);
    return fr_gpu_programs_save(plan->device, plan->programs.items, plan->programs.count, blob);
}
