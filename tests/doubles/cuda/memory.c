// Device memory, and copies.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "double.h"

#define ALIGNMENT 256
#define FRESH_BYTE 0xff

typedef struct allocation {
    object base;
    struct allocation *next_live;
    CUdeviceptr address;
    size_t bytes, mapped_bytes;
    unsigned char *mapping, *data; // the data ends within ALIGNMENT of a page that cannot be touched
} allocation;

static allocation *live;
static CUdeviceptr next_address = 0x0d00000000000000; // the host faults on these
static size_t used[DEVICE_COUNT], limits[DEVICE_COUNT];

static size_t round_up(size_t bytes, size_t step) {
    return (bytes + step - 1) / step * step;
}

static size_t limit_of(int device) {
    return limits[device] ? limits[device] : DEVICE_BYTES;
}

void double_limit_memory(int device, size_t bytes) {
    limits[device] = bytes;
}

static allocation **find(CUdeviceptr address) {
    allocation **link = &live;
    while (*link && address - (*link)->address >= (*link)->bytes) link = &(*link)->next_live;
    return link;
}

void *double_resolve(CUdeviceptr address, size_t bytes, int device) {
    const allocation *found = *find(address);
    if (!found) {
        violation("%#llx is not device memory, or has been freed", address);
    } else if (bytes > found->bytes - (address - found->address)) {
        violation("%zu bytes at offset %llu overrun an allocation of %zu", bytes, address - found->address,
                  found->bytes);
    } else if (is_usable(found, "allocation", device)) {
        return found->data + (address - found->address);
    }
    return NULL;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER();
    int device = current_device();
    REQUIRE(device != ANY_DEVICE, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(bytes > 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(spares_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    if (used[device] + bytes > limit_of(device)) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t page = (size_t)getpagesize(), padded = round_up(bytes, ALIGNMENT), room = round_up(padded, page);
    unsigned char *mapping = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, room, PROT_READ | PROT_WRITE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocation *created = CREATE(allocation, device);
    *created = (allocation){
        created->base, live, next_address, bytes, room + 2 * page, mapping, mapping + page + room - padded};
    memset(created->data, FRESH_BYTE, padded);
    live = created;
    used[device] += bytes;
    *address = next_address;
    next_address += padded + ALIGNMENT;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER();
    allocation **link = find(address), *freed = *link;
    REQUIRE(spares_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(freed && freed->address == address && DESTROY(allocation, freed), CUDA_ERROR_INVALID_VALUE);
    for (size_t i = freed->bytes; i % ALIGNMENT; i++) REQUIRE(freed->data[i] == FRESH_BYTE, CUDA_ERROR_ILLEGAL_ADDRESS);
    *link = freed->next_live;
    used[freed->base.device] -= freed->bytes;
    munmap(freed->mapping, freed->mapped_bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    ENTER();
    int device = current_device();
    REQUIRE(device != ANY_DEVICE, CUDA_ERROR_INVALID_CONTEXT);
    *total_bytes = limit_of(device);
    *free_bytes = *total_bytes > used[device] ? *total_bytes - used[device] : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUDA_ERROR_INVALID_VALUE);
    const allocation *found = *find(address);
    if (!found) return CUDA_ERROR_INVALID_VALUE;
    *(int *)data = found->base.device;
    return CUDA_SUCCESS;
}

// ---- Copies. Each side is on the device unless it has a pointer. ----

typedef struct transfer {
    CUdeviceptr to, from;
    void *host_to;
    const void *host_from;
    size_t bytes;
} transfer;

static void run_transfer(const void *arguments, int device) {
    const transfer *copy = arguments;
    char *to = copy->host_to ? copy->host_to : double_resolve(copy->to, copy->bytes, device);
    const char *from = copy->host_from ? copy->host_from : double_resolve(copy->from, copy->bytes, device);
    if (!to || !from) return;
    if (to < from + copy->bytes && from < to + copy->bytes) violation("the two sides of a copy overlap");
    memmove(to, from, copy->bytes);
}

static CUresult queue_transfer(transfer copy, CUstream stream) {
    REQUIRE(!is_capturing(stream) || (!copy.host_to && !copy.host_from), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return enqueue(stream, run_transfer, &copy, sizeof copy);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    ENTER();
    return queue_transfer((transfer){.to = to, .host_from = from, .bytes = bytes}, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER();
    return queue_transfer((transfer){.host_to = to, .from = from, .bytes = bytes}, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER();
    return queue_transfer((transfer){.to = to, .from = from, .bytes = bytes}, stream);
}

void scribble(CUdeviceptr workspace, size_t bytes, int device) {
    void *data = bytes ? double_resolve(workspace, bytes, device) : NULL;
    if (data) memset(data, FRESH_BYTE, bytes);
}
