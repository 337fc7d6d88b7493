// Modules and launches. The threads of a block take turns, each running until its next barrier.
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "../../../src/base/float_mode.h"
#include "double.h"
#include "image.h"

#define MOST_THREADS 1024
#define MOST_PARAMETER_BYTES 4096
#define STACK_BYTES (64 << 10)

// It stands for its one function too. One from the real NVRTC has no entry, and cannot be launched.
typedef struct module {
    object base;
    void *library;
    kernel_entry *entry;
    bool flushes;
} module;

// ---- Loading ----

static void *open_library(const char *bytes, size_t size) {
    char path[] = P_tmpdir "/cuda-double-XXXXXX";
    int file = mkstemp(path);
    if (file < 0) return NULL;
    void *library = write(file, bytes, size) == (ssize_t)size ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    close(file);
    unlink(path);
    return library;
}

static bool is_real_image_for(const char *image, int architecture) {
    const char *target = strncmp(image, "//", 2) != 0 ? NULL : strstr(image, "\n.target sm_");
    if (target) return strtol(strchr(target, '_') + 1, NULL, 10) <= architecture;
    Elf64_Ehdr header;
    if (strncmp(image, ELFMAG, SELFMAG) != 0) return false;
    memcpy(&header, image, sizeof header);
    unsigned field = header.e_ident[EI_ABIVERSION] < 8 ? header.e_flags : header.e_flags >> 8;
    return header.e_machine == EM_CUDA && (int)(field & 0xff) == architecture;
}

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
    ENTER();
    REQUIRE(current_device() != ANY_DEVICE, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(spares_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    int architecture = architecture_of(current_device());
    void *library = NULL;
    image_header header = {0};
    if (!strcmp(image, IMAGE_MAGIC)) {
        memcpy(&header, image, sizeof header);
        if (header.is_virtual ? header.architecture > architecture : header.architecture != architecture)
            return CUDA_ERROR_NO_BINARY_FOR_GPU;
        library = open_library((const char *)image + sizeof header, header.library_bytes);
        REQUIRE(library, CUDA_ERROR_INVALID_IMAGE);
    } else {
        REQUIRE(is_real_image_for(image, architecture), CUDA_ERROR_INVALID_IMAGE);
    }
    module *created = CREATE(module, current_device());
    created->library = library;
    created->flushes = header.flushes;
    created->entry = library ? dlsym(library, "entry") : NULL;
    *handle = (CUmodule)created;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    ENTER();
    REQUIRE(USABLE(module, handle), CUDA_ERROR_INVALID_HANDLE);
    void *library = ((module *)handle)->library;
    REQUIRE(!library || dlsym(library, name), CUDA_ERROR_NOT_FOUND);
    *function = (CUfunction)handle;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle) {
    ENTER();
    REQUIRE(spares_captures() && DESTROY(module, handle), CUDA_ERROR_INVALID_HANDLE);
    if (((module *)handle)->library) dlclose(((module *)handle)->library);
    return CUDA_SUCCESS;
}

// ---- Running. All of it is under the one lock. ----

typedef struct launch {
    const module *code;
    unsigned blocks, threads;
    CUdeviceptr addresses[MOST_POINTERS];
    max_align_t last[MOST_PARAMETER_BYTES / sizeof(max_align_t)];
} launch;

static struct {
    kernel_entry *entry;
    void *pointers[MOST_POINTERS];
    const void *last;
    ucontext_t scheduler, threads[MOST_THREADS];
    unsigned waiting; // at the barrier
} block;

static _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];

static void run_thread(void) {
    block.entry->run(block.pointers, block.last);
}

static void wait_at_barrier(void) {
    block.waiting++;
    swapcontext(&block.threads[block.entry->thread.x], &block.scheduler);
}

static void start_thread(unsigned index) {
    ucontext_t *thread = &block.threads[index];
    getcontext(thread);
    thread->uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    thread->uc_link = &block.scheduler;
    makecontext(thread, run_thread, 0);
}

static void meet_stray_barrier(void) {
    violation("thread %u came to a barrier that the first thread did not", block.entry->thread.x);
}

static void resume(unsigned thread) {
    block.entry->thread.x = thread;
    swapcontext(&block.scheduler, &block.threads[thread]);
}

// If the first thread meets no barrier, the others need no stacks of their own.
static void run_block(unsigned threads) {
    block.entry->barrier = wait_at_barrier;
    block.waiting = 0;
    start_thread(0);
    resume(0);
    if (!block.waiting) {
        block.entry->barrier = meet_stray_barrier;
        for (block.entry->thread.x = 1; block.entry->thread.x < threads; block.entry->thread.x++) run_thread();
        return;
    }
    for (unsigned i = 1; i < threads; i++) {
        start_thread(i);
        resume(i);
    }
    while (block.waiting == threads) {
        block.waiting = 0;
        for (unsigned i = 0; i < threads; i++) resume(i);
    }
    if (block.waiting) violation("only %u of %u threads came to a barrier", block.waiting, threads);
}

static void run_launch(const void *arguments, int device) {
    const launch *call = arguments;
    if (!is_usable(call->code, "module", device)) return;
    block.entry = call->code->entry;
    block.last = call->last;
    for (unsigned i = 0; i < block.entry->pointer_count; i++) {
        block.pointers[i] = call->addresses[i] ? double_resolve(call->addresses[i], 1, device) : NULL;
        if (call->addresses[i] && !block.pointers[i]) return;
    }
    block.entry->block_size.x = call->threads;
    block.entry->grid_size.x = call->blocks;
    fr_float_mode callers = fr_float_mode_get();
    fr_float_mode_set(call->code->flushes ? FR_FLOAT_FLUSH : FR_FLOAT_STANDARD);
    for (block.entry->block.x = 0; block.entry->block.x < call->blocks; block.entry->block.x++)
        run_block(call->threads);
    fr_float_mode_set(callers);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
    ENTER();
    REQUIRE(USABLE(module, function), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(grid_x > 0 && grid_x <= INT32_MAX && grid_y == 1 && grid_z == 1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(block_x > 0 && block_x <= MOST_THREADS && block_y == 1 && block_z == 1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(shared_bytes == 0 && parameters && !extra, CUDA_ERROR_INVALID_VALUE);
    launch call = {(module *)function, grid_x, block_x};
    const kernel_entry *entry = call.code->entry;
    if (!entry) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(entry->pointer_count <= MOST_POINTERS, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(entry->pointer_count * sizeof(CUdeviceptr) + entry->struct_bytes <= MOST_PARAMETER_BYTES,
            CUDA_ERROR_INVALID_VALUE);
    for (unsigned i = 0; i < entry->pointer_count; i++) call.addresses[i] = *(CUdeviceptr *)parameters[i];
    memcpy(call.last, parameters[entry->pointer_count], entry->struct_bytes);
    return enqueue(stream, run_launch, &call, offsetof(launch, last) + entry->struct_bytes);
}
