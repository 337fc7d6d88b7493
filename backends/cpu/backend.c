// The cpu backend's entries.
#include "cpu/constant_matmul.h"
#include "cpu/converters/converters.h"
#include "cpu/embedding_tables.h"
#include "cpu/plan.h"

static fr_status list_devices(const ferrule_device *device, ferrule_device_list *list) {
    const char *isa = fr_cpu_isa_name(fr_cpu_choose_isa(device->settings->cpu_isa));
    return ferrule_device_list_add(list, NULL, isa);
}

static fr_status open_device(const ferrule_device *device, void **state) {
    (void)device;
    cpu_tables *tables;
    FR_TRY(fr_cpu_tables_create(&tables));
    *state = tables;
    return NULL;
}

static void close_device(void *state) {
    fr_cpu_tables_free(state);
}

static fr_status prepare(const ferrule_device *device, fr_graph *segment) {
    return fr_cpu_fold_constant_matmuls(segment, fr_cpu_choose_isa(device->settings->cpu_isa));
}

static fr_status compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    cpu_plan *plan;
    FR_TRY(fr_cpu_plan_create(device, job->graph, job->quick, &plan));
    job->engine_bytes = sizeof *plan + plan->arena.bytes + plan->steps.capacity * sizeof(cpu_step) +
                        plan->buffers.capacity * sizeof(cpu_buffer);
    *engine = plan;
    return NULL;
}

static fr_status run(void *engine, ferrule_run *request) {
    return fr_cpu_plan_run(engine, request);
}

static void release(void *engine) {
    fr_cpu_plan_free(engine);
}

const ferrule_backend fr_cpu_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "cpu",
    .flags = FERRULE_BACKEND_QUICK_PLANS,
    .converters = fr_cpu_converters,
    .list_devices = list_devices,
    .open = open_device,
    .close = close_device,
    .prepare = prepare,
    .compile = compile,
    .run = run,
    .release = release,
    .rewrites = "unsigned_activations integer_matmul lowbit_matmul dequantise_weights widen_float16 fuse_activations "
                "fuse_norms fuse_padding einsum_to_matmul quantised_add",
};
