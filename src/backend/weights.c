// What a backend makes of weights, once for a session: prepared forms on the host, and tensors on its device.
#include <string.h>

#include "backend/engine.h"
#include "backend/prepared.h"
#include "backend/registry.h"
#include "base/map.h"

struct fr_device_weights {
    pthread_mutex_t uploading; // held while a weight is made, so that it is made once
    fr_monitor monitor;        // guards the map, so that looking one up never waits for an upload
    fr_map tensors;
};

// False if the result belongs to one engine, as does a weight that was folded from a signature.
static bool find_key(const ferrule_device *device, const ferrule_recipe *recipe, fr_key *key) {
    *key = fr_key_string(fr_key_string((fr_key){0}, device->backend.name), device->version);
    *key = fr_key_bytes(*key, recipe->parameters, recipe->parameter_bytes);
    *key = fr_key_int(*key, recipe->fill ? (int64_t)recipe->result_bytes : -1);
    for (size_t i = 0; i < recipe->source_count; i++) {
        if (fr_key_equal(recipe->sources[i]->key, (fr_key){0})) return false;
        *key = fr_key_join(*key, recipe->sources[i]->key);
    }
    return true;
}

ferrule_status *ferrule_job_prepare_weight(ferrule_job *job, const ferrule_recipe *recipe, const void **bytes) {
    if (!recipe->fill) return fr_error(FERRULE_INVALID_ARGUMENT, "a prepared weight needs a recipe with `fill`");
    fr_key key;
    if (find_key(job->device, recipe, &key))
        return fr_prepared_get(job->device->prepared, key, recipe->result_bytes, recipe->fill, recipe->context, bytes);
    char *memory = fr_arena_alloc(job->arena, recipe->result_bytes + FR_ALIGNMENT, 1);
    FR_NEED(memory);
    memory += -(uintptr_t)memory % FR_ALIGNMENT;
    *bytes = memory;
    return recipe->fill(recipe->context, memory);
}

// ---- On a device ----

ferrule_status *ferrule_device_set_driver(const ferrule_device *device, const ferrule_driver *driver, void *context,
                                          const void *domain, size_t max_bytes) {
    ferrule_driver own;
    fr_copy_sized(&own, sizeof own, driver);
    bool has_basics = own.close && own.allocate && own.free && own.create_stream && own.destroy_stream && own.upload &&
                      own.download && own.copy && own.synchronize;
    bool has_events =
        own.record_event && own.wait_for_event && own.synchronize_event && own.query_event && own.free_event;
    if (device->space || !has_basics || ((own.record_event || own.wrap_stream) && !has_events)) {
        if (own.close) own.close(context);
        return fr_error(
            FERRULE_INVALID_ARGUMENT,
            device->space ? "the device has a driver already"
                          : "a driver needs its size and its first nine entries, and all of those for events or none");
    }
    ferrule_device *opening = (ferrule_device *)device;
    FR_TRY(fr_space_create(device->name, &own, context, domain, max_bytes, &opening->space));
    FR_NEED(opening->weights = fr_alloc(1, sizeof *opening->weights));
    pthread_mutex_init(&opening->weights->uploading, NULL);
    fr_monitor_init(&opening->weights->monitor);
    return NULL;
}

void fr_device_release_memory(ferrule_device *device) {
    fr_device_weights *weights = device->weights;
    if (weights) {
        for (size_t i = 0; i < weights->tensors.capacity; i++) ferrule_value_release(weights->tensors.slots[i].value);
        fr_map_free(&weights->tensors);
        pthread_mutex_destroy(&weights->uploading);
        fr_monitor_destroy(&weights->monitor);
        fr_free(weights);
    }
    if (device->space) fr_space_trim(device->space);
    fr_space_release(device->space);
}

static fr_status make_on_host(const ferrule_recipe *recipe, ferrule_value **tensor) {
    if (!recipe->fill) return ferrule_weight_load(recipe->sources[0], tensor);
    FR_TRY(fr_value_create(FERRULE_UINT8, &(fr_shape){1, {(int64_t)recipe->result_bytes}}, tensor));
    void *bytes = memset((*tensor)->tensor.data, 0, recipe->result_bytes);
    return fr_value_drop_on_failure(recipe->fill(recipe->context, bytes), tensor);
}

static fr_status upload(fr_space *space, const ferrule_recipe *recipe, ferrule_value **tensor) {
    ferrule_value *on_host;
    FR_TRY(make_on_host(recipe, &on_host));
    fr_status status = fr_value_upload_weight(space, on_host, tensor);
    ferrule_value_release(on_host);
    return status;
}

static ferrule_value *find_uploaded(fr_device_weights *weights, fr_key key) {
    fr_monitor_enter(&weights->monitor);
    ferrule_value *tensor = ferrule_value_retain(fr_map_get(&weights->tensors, key));
    fr_monitor_leave(&weights->monitor);
    return tensor;
}

static fr_status upload_once(const ferrule_device *device, fr_key key, const ferrule_recipe *recipe,
                             ferrule_value **tensor) {
    fr_device_weights *weights = device->weights;
    if ((*tensor = find_uploaded(weights, key))) return NULL;
    FR_TRY(upload(device->space, recipe, tensor));
    fr_monitor_enter(&weights->monitor);
    bool kept = fr_map_put(&weights->tensors, key, *tensor);
    fr_monitor_leave(&weights->monitor);
    if (kept) ferrule_value_retain(*tensor);
    return fr_value_drop_on_failure(kept ? NULL : fr_out_of_memory(), tensor);
}

ferrule_status *ferrule_job_upload_weight(ferrule_job *job, const ferrule_recipe *recipe, ferrule_value **tensor) {
    const ferrule_device *device = job->device;
    *tensor = NULL;
    if (!device->space || (!recipe->fill && recipe->source_count != 1))
        return fr_error(FERRULE_INVALID_ARGUMENT, "an upload needs a driver, and a recipe with `fill` or one source");
    FR_TRY(fr_space_check_process(device->space));
    fr_key key;
    if (!recipe->source_count || !find_key(device, recipe, &key)) return upload(device->space, recipe, tensor);
    if ((*tensor = find_uploaded(device->weights, key))) return NULL;
    pthread_mutex_lock(&device->weights->uploading);
    fr_status status = upload_once(device, key, recipe, tensor);
    pthread_mutex_unlock(&device->weights->uploading);
    return status;
}
