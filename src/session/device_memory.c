#include "session/device_memory.h"

fr_status fr_session_space(ferrule_session *session, const char *device, fr_space **space) {
    if (!session || !device) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a device's name are needed");
    const ferrule_device *opened;
    fr_session_lock(session);
    fr_status status = fr_device_set_get(&session->devices, device, &opened);
    fr_session_unlock(session);
    if (!status) *space = opened->space;
    return status;
}

// Gives the session's spaces one at a time, and then NULL. The lock is not kept, since callers may wait for the device.
static fr_space *next_space(ferrule_session *session, size_t *index) {
    fr_space *space = NULL;
    fr_session_lock(session);
    while (!space && *index < session->devices.opened.count) space = session->devices.opened.items[(*index)++]->space;
    fr_session_unlock(session);
    return space;
}

void fr_session_trim_spaces(ferrule_session *session) {
    size_t index = 0;
    for (fr_space *space; (space = next_space(session, &index));) fr_space_trim(space);
}

fr_status fr_session_end_timeline(ferrule_session *session, fr_timeline *timeline, fr_status status) {
    size_t index = 0;
    for (fr_space *space; timeline->has_work && (space = next_space(session, &index));)
        fr_timeline_join(timeline, space);
    return fr_timeline_end(timeline, status);
}

static fr_status resolve(ferrule_session *session, const char *device, const int64_t *dims, size_t rank,
                         ferrule_value **tensor, fr_space **space, fr_shape *shape) {
    if (!tensor) return fr_error(FERRULE_INVALID_ARGUMENT, "'tensor' is NULL");
    *tensor = NULL;
    FR_TRY(fr_shape_make(dims, rank, shape));
    return fr_session_space(session, device, space);
}

ferrule_status *ferrule_device_tensor_create(ferrule_session *session, const char *device, ferrule_dtype dtype,
                                             const int64_t *dims, size_t rank, ferrule_value **tensor) {
    fr_space *space = NULL;
    fr_shape shape = {0};
    FR_TRY(resolve(session, device, dims, rank, tensor, &space, &shape));
    return fr_value_create_in(space, dtype, &shape, tensor);
}

ferrule_status *ferrule_device_tensor_wrap(ferrule_session *session, const char *device, ferrule_dtype dtype,
                                           const int64_t *dims, size_t rank, void *memory, size_t bytes,
                                           void (*release)(void *context), void *context, ferrule_value **tensor) {
    fr_space *space = NULL;
    fr_tensor form = {.dtype = dtype};
    FR_TRY(resolve(session, device, dims, rank, tensor, &space, &form.shape));
    if (!space) return ferrule_tensor_wrap(dtype, dims, rank, memory, bytes, release, context, tensor);
    FR_TRY(fr_tensor_check_memory(&form, memory, bytes));
    FR_TRY(fr_space_check_process(space));
    size_t needed = fr_tensor_bytes(&form);
    if (needed && space->driver.check_memory) FR_TRY(space->driver.check_memory(space->context, memory, needed));
    return fr_value_wrap_place((fr_place){space, memory}, dtype, &form.shape, release, context, tensor);
}
