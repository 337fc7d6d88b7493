#include "graph/space.h"

#include <string.h>

#include "base/numbers.h"
#include "graph/stream.h"

// Allocating on a device is slow, and freeing waits for all its work, so the blocks freed last are kept for reuse.
#define MOST_IDLE_BYTES ((size_t)512 << 20)
#define SMALLEST_BLOCK 256
#define SIZES_PER_DOUBLING 8

// ---- The pool of blocks ----

// Rounded up, so that a tensor that grows a little with each run fits a block that an earlier run freed.
static size_t block_bytes(const fr_space *space, size_t bytes) {
    size_t step = SMALLEST_BLOCK;
    while (step * 2 * SIZES_PER_DOUBLING <= bytes) step *= 2;
    size_t rounded = (size_t)fr_round_up((int64_t)bytes, (int64_t)step);
    return rounded <= space->max_bytes ? rounded : bytes;
}

static fr_idle_block remove_idle(fr_space *space, size_t index) {
    fr_idle_block removed = space->idle[index];
    memmove(&space->idle[index], &space->idle[index + 1], (--space->idle_count - index) * sizeof removed);
    space->idle_bytes -= removed.bytes;
    return removed;
}

// Frees the oldest blocks until `kept`, which may be empty, fits within the limit beside those left; then adds it.
static void keep_within(fr_space *space, fr_idle_block kept, size_t limit) {
    fr_monitor_enter(&space->monitor);
    while (space->idle_count == FR_MOST_IDLE_BLOCKS || space->idle_bytes + kept.bytes > limit) {
        fr_idle_block oldest = remove_idle(space, 0);
        fr_monitor_leave(&space->monitor);
        space->driver.free(space->context, oldest.memory);
        fr_monitor_enter(&space->monitor);
    }
    if (kept.memory) space->idle[space->idle_count++] = kept;
    space->idle_bytes += kept.bytes;
    fr_monitor_leave(&space->monitor);
}

static fr_status take_block(fr_space *space, size_t bytes, void **memory) {
    bytes = block_bytes(space, bytes);
    fr_idle_block found = {0};
    fr_monitor_enter(&space->monitor);
    for (size_t i = space->idle_count; i-- > 0 && !found.memory;) {
        if (space->idle[i].bytes == bytes) found = remove_idle(space, i);
    }
    fr_monitor_leave(&space->monitor);
    if (!found.memory) return fr_space_allocate(space, bytes, memory);
    fr_status status = found.lent ? fr_space_synchronize_user(space) : NULL;
    if (status) space->driver.free(space->context, found.memory);
    *memory = status ? NULL : found.memory;
    return status;
}

static void free_memory(void *context) {
    const ferrule_value *value = context;
    const fr_space *space = value->place.space;
    if (fr_claim_holds(space->process)) space->driver.free(space->context, value->place.memory);
}

static void give_block_back(void *context) {
    const ferrule_value *value = context;
    fr_space *space = value->place.space;
    fr_idle_block freed = {value->place.memory, block_bytes(space, fr_tensor_bytes(&value->tensor)), value->lent};
    if (freed.bytes <= MOST_IDLE_BYTES && fr_claim_holds(space->process)) {
        keep_within(space, freed, MOST_IDLE_BYTES);
    } else {
        free_memory(context);
    }
}

// ---- The space ----

fr_status fr_space_create(const char *name, const ferrule_driver *driver, void *context, const void *domain,
                          size_t max_bytes, fr_space **space) {
    size_t name_size = strlen(name) + 1;
    fr_space *created = *space = fr_alloc(1, sizeof *created + name_size);
    if (!created) {
        driver->close(context);
        return fr_out_of_memory();
    }
    created->references = 1;
    created->driver = *driver;
    created->context = context;
    created->domain = domain ? domain : created;
    created->max_bytes = max_bytes;
    created->process = fr_claim_now();
    memcpy(created->name, name, name_size);
    fr_monitor_init(&created->monitor);
    return NULL;
}

// In the child of a fork the driver cannot be called, so what it holds is left.
void fr_space_release(fr_space *space) {
    if (!space || atomic_fetch_sub_explicit(&space->references, 1, memory_order_acq_rel) != 1) return;
    if (!fr_claim_holds(space->process)) return;
    fr_space_trim(space);
    fr_streams_destroy(space);
    space->driver.close(space->context);
    fr_monitor_destroy(&space->monitor);
    fr_free(space);
}

fr_status fr_space_check_process(const fr_space *space) {
    if (fr_claim_holds(space->process)) return NULL;
    return fr_error(FERRULE_UNAVAILABLE, "%s was opened before a fork, and a child process cannot use it", space->name);
}

fr_status fr_space_allocate(fr_space *space, size_t bytes, void **memory) {
    *memory = NULL;
    if (bytes > space->max_bytes) {
        return fr_error(FERRULE_OUT_OF_MEMORY,
                        "%s is out of memory: %zu bytes are needed at once, and its limit is %zu", space->name, bytes,
                        space->max_bytes);
    }
    fr_status status = space->driver.allocate(space->context, bytes, memory);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) {
        ferrule_status_free(status);
        fr_space_trim(space);
        status = space->driver.allocate(space->context, bytes, memory);
    }
    if (status) *memory = NULL;
    return status;
}

void fr_space_trim(fr_space *space) {
    fr_work_drain(space);
    fr_streams_trim(space, 0);
    if (fr_claim_holds(space->process)) keep_within(space, (fr_idle_block){0}, 0);
}

fr_status fr_space_synchronize_user(const fr_space *space) {
    return space->driver.synchronize_user ? space->driver.synchronize_user(space->context) : NULL;
}

// ---- Tensors ----

static bool holds_numbers(const ferrule_value *value) {
    return value && value->kind == FERRULE_TENSOR && value->tensor.dtype != FERRULE_STRING;
}

fr_status fr_value_wrap_place(fr_place place, ferrule_dtype dtype, const fr_shape *shape, void (*release)(void *),
                              void *context, ferrule_value **value) {
    *value = NULL;
    if (dtype == FERRULE_STRING || !ferrule_dtype_size(dtype)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "only a tensor of numbers can be on %s", place.space->name);
    }
    FR_TRY(fr_shape_check(shape));
    FR_TRY(fr_space_check_process(place.space));
    FR_NEED(*value = fr_alloc(1, sizeof **value));
    **value = (ferrule_value){.references = 1,
                              .tensor = {dtype, *shape},
                              .place = place,
                              .borrowed = true,
                              .release = release,
                              .release_context = context};
    atomic_fetch_add_explicit(&place.space->references, 1, memory_order_relaxed);
    return NULL;
}

static fr_status create_on_device(fr_space *space, ferrule_dtype dtype, const fr_shape *shape, bool pooled,
                                  ferrule_value **value) {
    FR_TRY(fr_value_wrap_place((fr_place){space}, dtype, shape, NULL, NULL, value));
    ferrule_value *created = *value;
    created->borrowed = false;
    size_t bytes = fr_tensor_bytes(&created->tensor);
    if (!bytes) return NULL;
    fr_status status = (pooled ? take_block : fr_space_allocate)(space, bytes, &created->place.memory);
    if (!status) {
        created->release = pooled ? give_block_back : free_memory;
        created->release_context = created;
        if (space->driver.init_tensor)
            status = space->driver.init_tensor(space->context, created->place.memory, created);
    }
    if (!status) return NULL;
    status = fr_context(status, "%s tensor of shape %s on %s", ferrule_dtype_name(dtype), fr_shape_text(shape).chars,
                        space->name);
    return fr_value_drop_on_failure(status, value);
}

fr_status fr_value_create_in(fr_space *space, ferrule_dtype dtype, const fr_shape *shape, ferrule_value **value) {
    if (!space) return fr_value_create(dtype, shape, value);
    return create_on_device(space, dtype, shape, !space->driver.init_tensor, value);
}

// Like cudaMemcpy, it comes after the work that the user has queued on either tensor.
static fr_status copy_by_driver(fr_space *space, ferrule_value *target, const ferrule_value *source, size_t bytes) {
    FR_TRY(fr_space_check_process(space));
    FR_TRY(fr_value_await(source, false, NULL));
    FR_TRY(fr_value_await(target, true, NULL));
    if (fr_value_is_shared(source) || fr_value_is_shared(target)) FR_TRY(fr_space_synchronize_user(space));
    fr_stream *stream;
    FR_TRY(fr_stream_take(space, FR_FOR_COPIES, &stream));
    target->is_spoiled = false;
    const ferrule_driver *driver = &space->driver;
    ferrule_address to = ferrule_tensor_address(target), from = ferrule_tensor_address(source);
    fr_status status = !to.memory     ? driver->download(stream->handle, target->tensor.data, from, bytes)
                       : !from.memory ? driver->upload(stream->handle, to, source->tensor.data, bytes)
                                      : driver->copy(stream->handle, to, from, bytes);
    return fr_context(fr_stream_finish(space, stream, status), "copying a tensor of %s", space->name);
}

fr_status fr_value_transfer(ferrule_value *target, const ferrule_value *source) {
    size_t bytes = fr_tensor_bytes(&source->tensor);
    fr_space *to = target->place.space, *from = source->place.space;
    if (!bytes || target == source) return NULL;
    if (!to && !from) {
        memmove(target->tensor.data, source->tensor.data, bytes);
        return NULL;
    }
    if (!to || !from || fr_spaces_share(to, from)) return copy_by_driver(to ? to : from, target, source, bytes);
    ferrule_value *on_host;
    FR_TRY(fr_value_copy_to(NULL, source, &on_host));
    fr_status status = fr_value_transfer(target, on_host);
    ferrule_value_release(on_host);
    return status;
}

fr_status fr_value_copy_to(fr_space *space, const ferrule_value *source, ferrule_value **copy) {
    FR_TRY(fr_value_create_in(space, source->tensor.dtype, &source->tensor.shape, copy));
    return fr_value_drop_on_failure(fr_value_transfer(*copy, source), copy);
}

fr_status fr_value_upload_weight(fr_space *space, const ferrule_value *source, ferrule_value **copy) {
    FR_TRY(create_on_device(space, source->tensor.dtype, &source->tensor.shape, false, copy));
    return fr_value_drop_on_failure(fr_value_transfer(*copy, source), copy);
}

fr_status fr_value_move_to(fr_space *space, ferrule_value **value) {
    if (fr_value_is_in(*value, space)) return NULL;
    if (!holds_numbers(*value))
        return fr_error(FERRULE_INVALID_ARGUMENT, "only a tensor of numbers can be on %s", space->name);
    ferrule_value *copy;
    FR_TRY(fr_value_copy_to(space, *value, &copy));
    ferrule_value_release(*value);
    *value = copy;
    return NULL;
}

const char *ferrule_tensor_device(const ferrule_value *tensor) {
    return tensor && tensor->place.space ? tensor->place.space->name : NULL;
}

ferrule_address ferrule_tensor_address(const ferrule_value *tensor) {
    return (ferrule_address){tensor->place.memory, tensor->place.offset};
}

void *ferrule_tensor_device_memory(ferrule_value *tensor) {
    if (!tensor) return NULL;
    tensor->lent = true;
    return tensor->place.memory;
}

ferrule_status *ferrule_tensor_copy(ferrule_value *target, const ferrule_value *source) {
    if (!holds_numbers(target) || !holds_numbers(source))
        return fr_error(FERRULE_INVALID_ARGUMENT, "only tensors of numbers can be copied into each other");
    const fr_tensor *from = &source->tensor, *to = &target->tensor;
    if (from->dtype == to->dtype && fr_shape_equal(&from->shape, &to->shape)) return fr_value_transfer(target, source);
    return fr_error(FERRULE_INVALID_ARGUMENT, "%s %s cannot be copied into %s %s", ferrule_dtype_name(from->dtype),
                    fr_shape_text(&from->shape).chars, ferrule_dtype_name(to->dtype), fr_shape_text(&to->shape).chars);
}
