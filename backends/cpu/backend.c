// The cpu backend's implementation of the backend interface.
#include "backend/layer_log.h"
#include "cpu/constant_matmul.h"
#include "cpu/converters/converters.h"
#include "cpu/device.h"
#include "cpu/plan.h"

static fr_status list_devices(const ferrule_device *device, ferrule_device_list *list) {
    return ferrule_device_list_add(list, NULL, fr_cpu_target(device->settings).isa.name);
}

static fr_status open_device(const ferrule_device *device, void **state) {
    cpu_device *cpu = fr_alloc(1, sizeof *cpu);
    FR_NEED(cpu);
    cpu->target = fr_cpu_target(device->settings);
    fr_status status = fr_cpu_tables_create(&cpu->tables);
    if (status)
        fr_free(cpu);
    else
        *state = cpu;
    return status;
}

static void close_device(void *state) {
    cpu_device *cpu = state;
    if (cpu) fr_cpu_tables_free(cpu->tables);
    fr_free(cpu);
}

static fr_status prepare(const ferrule_device *device, fr_graph *segment) {
    return fr_cpu_fold_constant_matmuls(segment, &((const cpu_device *)device->state)->target);
}

static fr_status compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    cpu_plan *plan;
    FR_TRY(fr_cpu_plan_create(device, job->graph, job->quick, &plan));
    fr_status status = NULL;
    for (size_t i = 0; !status && i < plan->steps.count; i++)
        status = fr_layer_log_note(job->layer_log, plan->steps.items[i].node, plan->steps.items[i].precision);
    if (status) {
        fr_cpu_plan_free(plan);
        return status;
    }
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

#define CONVERTER_ADDRESS(name) &fr_cpu_##name##_converter,
static const ferrule_converter *const converters[] = {CPU_CONVERTERS(CONVERTER_ADDRESS) NULL};

const ferrule_backend fr_cpu_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "cpu",
    .flags = FERRULE_BACKEND_QUICK_PLANS,
    .converters = converters,
    .list_devices = list_devices,
    .open = open_device,
    .close = close_device,
    .prepare = prepare,
    .compile = compile,
    .run = run,
    .release = release,
    .rewrites = "unsigned_activations integer_matmul lowbit_matmul dequantise_weights fuse_cache_updates "
                "widen_bfloat16 raise_attention widen_float16 fuse_activations "
                "fuse_norms sink_transposes fuse_padding einsum_to_matmul quantise_weights keep_bytes quantised_add "
                "merge_int8_projections quantise_convolutions typed_einsum_to_matmul "
                "narrow_broadcasts skip_unread_rows pack_tokens hoist_constants",
};
