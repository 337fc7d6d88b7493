// The pool of lanes. There are as many as there have been requests at once, and their arenas follow the recent need.
#include "gpu/device.h"

// An arena is freed when this many runs have needed less than half of it, or have all used other lanes.
#define PATIENCE 64
#define SMALL_ARENA ((size_t)1 << 20)

static void free_lane(gpu_device *device, gpu_lane *lane) {
    if (lane->arena) device->driver->free(device->context, lane->arena);
    if (lane->fault) device->driver->free(device->context, lane->fault);
    if (lane->queue) device->driver->destroy_queue(lane->queue);
    fr_free(lane);
}

// Makes sure that it can be given back without allocating.
static fr_status count_lane(gpu_device *device) {
    fr_monitor_enter(&device->monitor);
    size_t count = device->lane_count + 1;
    gpu_lane **items = fr_realloc(device->idle.items, count, sizeof *items);
    if (items) {
        device->idle.items = items;
        device->lane_count = device->idle.capacity = count;
    }
    fr_monitor_leave(&device->monitor);
    return items ? NULL : fr_out_of_memory();
}

fr_status fr_gpu_lane_take(gpu_device *device, gpu_lane **lane) {
    fr_monitor_enter(&device->monitor);
    *lane = device->idle.count ? device->idle.items[--device->idle.count] : NULL;
    fr_monitor_leave(&device->monitor);
    if (*lane) return NULL;

    FR_NEED(*lane = fr_alloc(1, sizeof **lane));
    gpu_queue *queue;
    fr_status status = device->driver->create_queue(device->context, &queue);
    if (!status) (*lane)->queue = queue;
    if (!status) status = fr_gpu_allocate(device, GPU_ALIGNMENT, &(*lane)->fault);
    if (!status) status = count_lane(device);
    if (status) free_lane(device, *lane);
    return status;
}

// The caller frees what it returns.
static void *detach_arena(gpu_lane *lane) {
    void *arena = lane->arena;
    lane->arena = NULL;
    lane->arena_bytes = 0;
    lane->generation++;
    return arena;
}

fr_status fr_gpu_lane_reserve(gpu_device *device, gpu_lane *lane, size_t bytes) {
    if (bytes > lane->recent_bytes) lane->recent_bytes = bytes;
    size_t wanted = bytes, held = lane->arena_bytes;
    bool too_large = false;
    if (++lane->recent_runs == PATIENCE) {
        too_large = held > SMALL_ARENA && held / 2 > lane->recent_bytes;
        if (too_large) wanted = lane->recent_bytes;
        lane->recent_runs = 0;
        lane->recent_bytes = 0;
    }
    if (bytes <= held && !too_large) return NULL;

    if (lane->arena) device->driver->free(device->context, detach_arena(lane));
    // A decoder asks for a little more at each step.
    if (!too_large && held + held / 4 > bytes) wanted = held + held / 4;
    if (wanted > bytes) ferrule_status_free(fr_gpu_allocate(device, wanted, &lane->arena));
    if (!lane->arena && bytes) FR_TRY(fr_gpu_allocate(device, wanted = bytes, &lane->arena));
    lane->arena_bytes = lane->arena ? wanted : 0;
    return NULL;
}

fr_status fr_gpu_lane_finish(gpu_device *device, gpu_lane *lane, fr_status status) {
    fr_status finished = device->driver->finish(lane->queue);
    fr_monitor_enter(&device->monitor);
    uint64_t now = lane->last_used = ++device->clock;
    device->idle.items[device->idle.count++] = lane;
    fr_monitor_leave(&device->monitor);
    if (now % PATIENCE == 0) fr_gpu_lanes_trim(device, PATIENCE);
    if (!status) return finished;
    ferrule_status_free(finished);
    return status;
}

static void *detach_idle_arena(gpu_device *device, uint64_t ticks) {
    void *arena = NULL;
    fr_monitor_enter(&device->monitor);
    for (size_t i = 0; i < device->idle.count && !arena; i++) {
        gpu_lane *lane = device->idle.items[i];
        if (lane->arena && device->clock - lane->last_used >= ticks) arena = detach_arena(lane);
    }
    fr_monitor_leave(&device->monitor);
    return arena;
}

void fr_gpu_lanes_trim(gpu_device *device, uint64_t ticks) {
    for (void *arena; (arena = detach_idle_arena(device, ticks));) device->driver->free(device->context, arena);
}

void fr_gpu_lanes_free(gpu_device *device) {
    while (device->idle.count) free_lane(device, device->idle.items[--device->idle.count]);
}
