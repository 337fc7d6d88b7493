#include "gpu/space.h"

#include <string.h>

#include "base/monitor.h"
#include "base/numbers.h"

// Allocating on a device is slow, and freeing waits for all its work, so the blocks freed last are kept for reuse.
#define IDLE_BLOCKS 256
#define IDLE_BYTES ((size_t)512 << 20)
#define SIZES_PER_DOUBLING 8

typedef struct block {
    void *memory;
    size_t bytes;
    bool lent;
} block;

typedef struct gpu_space {
    fr_space base;
    const gpu_driver *driver;
    gpu_context *context;
    size_t max_bytes;

    fr_monitor monitor; // guards the rest
    FR_LIST(gpu_queue *) idle_queues;
    block idle[IDLE_BLOCKS]; // the oldest first
    size_t idle_count, idle_bytes;
    char name[];
} gpu_space;

static gpu_address address_of(fr_place place) {
    return (gpu_address){place.memory, place.offset};
}

// ---- Blocks ----

// Rounded up, so that a tensor that grows a little with each run fits a block that an earlier run freed.
static size_t block_bytes(const gpu_space *space, size_t bytes) {
    size_t step = GPU_ALIGNMENT;
    while (step * 2 * SIZES_PER_DOUBLING <= bytes) step *= 2;
    size_t rounded = (size_t)fr_round_up((int64_t)bytes, (int64_t)step);
    return rounded <= space->max_bytes ? rounded : bytes;
}

static block remove_idle(gpu_space *space, size_t index) {
    block removed = space->idle[index];
    memmove(&space->idle[index], &space->idle[index + 1], (--space->idle_count - index) * sizeof(block));
    space->idle_bytes -= removed.bytes;
    return removed;
}

// Frees the oldest blocks until `kept`, which may be empty, fits within the limit beside those left; then adds it.
static void keep_within(gpu_space *space, block kept, size_t limit) {
    fr_monitor_enter(&space->monitor);
    while (space->idle_count == IDLE_BLOCKS || space->idle_bytes + kept.bytes > limit) {
        block oldest = remove_idle(space, 0);
        fr_monitor_leave(&space->monitor);
        space->driver->free(space->context, oldest.memory);
        fr_monitor_enter(&space->monitor);
    }
    if (kept.memory) space->idle[space->idle_count++] = kept;
    space->idle_bytes += kept.bytes;
    fr_monitor_leave(&space->monitor);
}

static void trim(fr_space *base) {
    keep_within((gpu_space *)base, (block){0}, 0);
}

// Our queues are not ordered after any of the user's.
static fr_status wait_for_user(const gpu_space *space) {
    return space->driver->wait_for_user ? space->driver->wait_for_user(space->context) : NULL;
}

static fr_status adopt(fr_space *base, void *memory, size_t bytes) {
    gpu_space *space = (gpu_space *)base;
    if (space->driver->check_memory) FR_TRY(space->driver->check_memory(space->context, memory, bytes));
    return wait_for_user(space);
}

static block take_idle(gpu_space *space, size_t bytes) {
    block found = {0};
    fr_monitor_enter(&space->monitor);
    for (size_t i = space->idle_count; i-- > 0 && !found.memory;) {
        if (space->idle[i].bytes == bytes) found = remove_idle(space, i);
    }
    fr_monitor_leave(&space->monitor);
    return found;
}

static fr_status allocate(fr_space *base, size_t bytes, void **memory) {
    gpu_space *space = (gpu_space *)base;
    bytes = block_bytes(space, bytes);
    block found = take_idle(space, bytes);
    if (found.memory) {
        fr_status status = found.lent ? wait_for_user(space) : NULL;
        if (status) space->driver->free(space->context, found.memory);
        *memory = status ? NULL : found.memory;
        return status;
    }
    fr_status status = space->driver->allocate(space->context, bytes, memory);
    if (ferrule_status_code(status) != FERRULE_OUT_OF_MEMORY) return status;
    ferrule_status_free(status);
    trim(base);
    return space->driver->allocate(space->context, bytes, memory);
}

static void free_block(fr_space *base, void *memory, size_t bytes, bool lent) {
    gpu_space *space = (gpu_space *)base;
    block freed = {memory, block_bytes(space, bytes), lent};
    if (freed.bytes <= IDLE_BYTES) {
        keep_within(space, freed, IDLE_BYTES);
    } else {
        space->driver->free(space->context, memory);
    }
}

// ---- Copies outside a run ----

// Like cudaMemcpy, such a copy comes after the user's work, which may be on either of its tensors.
static fr_status take_queue(gpu_space *space, gpu_queue **queue) {
    FR_TRY(wait_for_user(space));
    fr_monitor_enter(&space->monitor);
    *queue = space->idle_queues.count ? space->idle_queues.items[--space->idle_queues.count] : NULL;
    fr_monitor_leave(&space->monitor);
    return *queue ? NULL : space->driver->create_queue(space->context, queue);
}

// `queued` is how the queueing of a copy went.
static fr_status finish_and_give_back(gpu_space *space, gpu_queue *queue, fr_status queued) {
    fr_status finished = space->driver->finish(queue);
    fr_monitor_enter(&space->monitor);
    bool kept = FR_PUSH(NULL, space->idle_queues, queue);
    fr_monitor_leave(&space->monitor);
    if (!kept) space->driver->destroy_queue(queue);
    if (queued) ferrule_status_free(finished);
    return fr_context(queued ? queued : finished, "copying a tensor of %s", space->name);
}

static fr_status upload(fr_space *base, fr_place target, const void *source, size_t bytes) {
    gpu_space *space = (gpu_space *)base;
    gpu_queue *queue;
    FR_TRY(take_queue(space, &queue));
    return finish_and_give_back(space, queue, space->driver->upload(queue, address_of(target), source, bytes));
}

static fr_status download(fr_space *base, void *target, fr_place source, size_t bytes) {
    gpu_space *space = (gpu_space *)base;
    gpu_queue *queue;
    FR_TRY(take_queue(space, &queue));
    return finish_and_give_back(space, queue, space->driver->download(queue, target, address_of(source), bytes));
}

static fr_status copy(fr_space *base, fr_place target, fr_place source, size_t bytes) {
    gpu_space *space = (gpu_space *)base;
    gpu_queue *queue;
    FR_TRY(take_queue(space, &queue));
    return finish_and_give_back(space, queue,
                                space->driver->copy(queue, address_of(target), address_of(source), bytes));
}

// ---- The space ----

static void destroy(fr_space *base) {
    gpu_space *space = (gpu_space *)base;
    trim(base);
    for (size_t i = 0; i < space->idle_queues.count; i++) space->driver->destroy_queue(space->idle_queues.items[i]);
    fr_free(space->idle_queues.items);
    space->driver->close(space->context);
    fr_monitor_destroy(&space->monitor);
    fr_free(space);
}

static const fr_space_entries entries = {allocate, free_block, adopt, upload, download, copy, trim, destroy};

fr_status fr_gpu_space_create(const gpu_driver *driver, gpu_context *context, const gpu_traits *traits,
                              const ferrule_device *device, fr_space **space) {
    size_t name_size = strlen(device->name) + 1;
    gpu_space *created = fr_alloc(1, sizeof *created + name_size);
    *space = (fr_space *)created;
    if (!created) {
        driver->close(context);
        return fr_out_of_memory();
    }
    created->base = (fr_space){.references = 1,
                               .entries = &entries,
                               .name = memcpy(created->name, device->name, name_size),
                               .domain = traits->domain ? traits->domain : context};
    created->driver = driver;
    created->context = context;
    created->max_bytes = traits->max_bytes;
    fr_monitor_init(&created->monitor);
    fr_device_set_space(device, *space);
    return NULL;
}

// ---- In and out of a run ----

// The user may have queued work on memory that either side has lent to the other, at any time since the loan.
static fr_status wait_if_shared(const fr_space *space, const ferrule_value *value) {
    return value->place.space && (value->lent || value->borrowed) ? wait_for_user((const gpu_space *)space) : NULL;
}

fr_status fr_gpu_read_input(fr_space *space, gpu_queue *queue, const ferrule_value *input, gpu_address target) {
    const gpu_driver *driver = ((gpu_space *)space)->driver;
    size_t bytes = fr_tensor_bytes(&input->tensor);
    if (!bytes) return NULL;
    FR_TRY(wait_if_shared(space, input));
    return input->place.space ? driver->copy(queue, target, address_of(input->place), bytes)
                              : driver->upload(queue, target, input->tensor.data, bytes);
}

fr_status fr_gpu_write_output(fr_space *space, gpu_queue *queue, ferrule_run *run, size_t index, ferrule_dtype dtype,
                              const fr_shape *shape, gpu_address source) {
    const gpu_driver *driver = ((gpu_space *)space)->driver;
    FR_TRY(fr_run_output_in(run->stays && run->stays[index] ? space : NULL, run, index, dtype, shape));
    const ferrule_value *output = run->outputs[index];
    size_t bytes = fr_tensor_bytes(&output->tensor);
    if (!bytes) return NULL;
    FR_TRY(wait_if_shared(space, output));
    return output->place.space ? driver->copy(queue, address_of(output->place), source, bytes)
                               : driver->download(queue, output->tensor.data, source, bytes);
}
