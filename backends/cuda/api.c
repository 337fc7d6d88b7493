#include "cuda/api.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "vendor/library.h"

#define OLDEST_MAJOR 12
#define NEWEST_MAJOR 13
#define TOOLKIT_FOLDER "/usr/local/cuda"

// ---- Finding a library ----

// In the layouts of a plain folder, a toolkit or an environment, and of the `nvidia` folder that the wheels share.
static bool find_under(const char *root, const char *file, char path[PATH_MAX]) {
    static const char *const layouts[] = {"", "/lib64", "/lib", "/*/lib", "/lib*/python3*/site-packages/nvidia/*/lib"};
    for (size_t i = 0; root && *root && i < FR_COUNT_OF(layouts); i++) {
        if (fr_vendor_find_file(root, layouts[i], file, path)) return true;
    }
    return false;
}

static bool find_preferred(const char *folders, const char *file, char path[PATH_MAX]) {
    while (folders && *folders) {
        char root[PATH_MAX];
        const char *end = strchrnul(folders, ':');
        snprintf(root, sizeof root, "%.*s", (int)(end - folders), folders);
        if (find_under(root, file, path)) return true;
        folders = *end ? end + 1 : end;
    }
    return find_under(secure_getenv("VIRTUAL_ENV"), file, path) ||
           find_under(secure_getenv("CONDA_PREFIX"), file, path);
}

// NULL if it fails, and dlerror then says why. `path` is what was opened.
static void *open_library(const char *folders, const char *file, char path[PATH_MAX]) {
    if (find_preferred(folders, file, path)) return dlopen(path, RTLD_NOW | RTLD_LOCAL);
    snprintf(path, PATH_MAX, "%s", file);
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (handle) return handle;
    bool in_toolkit = find_under(secure_getenv("CUDA_HOME"), file, path) || find_under(TOOLKIT_FOLDER, file, path);
    return in_toolkit ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
}

static fr_status missing_library(const char *name, const char *wheel) {
    return fr_error(FERRULE_UNAVAILABLE,
                    "cannot load %s (%s); run `pip install %s` in the active virtual environment, or name its folder "
                    "in the option cuda." FR_LIBRARY_SETTING,
                    name, dlerror(), wheel);
}

typedef struct symbol {
    const char *name;
    void *pointer;
} symbol;

#define TEXT_OF(name) #name
#define SYMBOL(function) {TEXT_OF(function), &table->function},

static fr_status look_up(void *handle, const char *path, const symbol *symbols, size_t count) {
    for (size_t i = 0; i < count; i++)
        FR_TRY(fr_context(fr_vendor_symbol(handle, symbols[i].name, symbols[i].pointer), "%s", path));
    return NULL;
}

// ---- The libraries ----

fr_status fr_cuda_check(const cuda_api *api, const char *function, CUresult result) {
    if (result == CUDA_SUCCESS) return NULL;
    const char *name = NULL, *meaning = NULL;
    api->cuGetErrorName(result, &name);
    api->cuGetErrorString(result, &meaning);
    return fr_error(result == CUDA_ERROR_OUT_OF_MEMORY ? FERRULE_OUT_OF_MEMORY : FERRULE_BACKEND_ERROR,
                    "%s failed: %s (%s)%s", function, meaning ? meaning : "no reason given",
                    name ? name : "an unknown code",
                    result == CUDA_ERROR_NOT_INITIALIZED ? "; CUDA does not work in the child of a fork" : "");
}

static fr_status load_driver(const char *folders, cuda_api *table, int *major) {
    char path[PATH_MAX];
    void *handle = open_library(folders, "libcuda.so.1", path);
    if (!handle) return fr_error(FERRULE_UNAVAILABLE, "NVIDIA's driver is not installed (%s)", dlerror());
    const symbol symbols[] = {CUDA_DRIVER_FUNCTIONS(SYMBOL)};
    FR_TRY(look_up(handle, path, symbols, FR_COUNT_OF(symbols)));
    int version = 0;
    FR_TRY(CUDA_CALL(table, cuDriverGetVersion, &version));
    *major = version / 1000;
    if (*major < OLDEST_MAJOR) {
        return fr_error(FERRULE_UNAVAILABLE, "NVIDIA's driver is for CUDA %d.%d, and %d.0 or later is needed", *major,
                        version % 1000 / 10, OLDEST_MAJOR);
    }
    return NULL;
}

// NVRTC opens this part of itself by name, which fails in some wheels unless it is loaded already.
static void preload_builtins(const char *nvrtc_path, const cuda_api *api) {
    const char *slash = strrchr(nvrtc_path, '/');
    if (!slash) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - nvrtc_path), nvrtc_path, api->major,
             api->minor);
    dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

// A driver runs what the toolkits of its own major version and of earlier ones make.
static void *open_nvrtc(const char *folders, int driver_major, char path[PATH_MAX]) {
    int newest = driver_major < NEWEST_MAJOR ? driver_major : NEWEST_MAJOR;
    void *handle = NULL;
    for (int anywhere = 0; anywhere < 2; anywhere++) {
        for (int major = newest; !handle && major >= OLDEST_MAJOR; major--) {
            char file[32];
            snprintf(file, sizeof file, "libnvrtc.so.%d", major);
            if (anywhere || find_preferred(folders, file, path)) handle = open_library(folders, file, path);
        }
    }
    return handle;
}

fr_status fr_cuda_load(const char *folders, cuda_api *table) {
    int driver_major = 0;
    FR_TRY(load_driver(folders, table, &driver_major));
    char path[PATH_MAX];
    void *handle = open_nvrtc(folders, driver_major, path);
    if (!handle) return missing_library("NVRTC", "nvidia-cuda-nvrtc-cu12");
    const symbol symbols[] = {CUDA_NVRTC_FUNCTIONS(SYMBOL)};
    FR_TRY(look_up(handle, path, symbols, FR_COUNT_OF(symbols)));
    if (table->nvrtcVersion(&table->major, &table->minor))
        return fr_error(FERRULE_UNAVAILABLE, "%s has no version", path);
    preload_builtins(path, table);
    return NULL;
}

fr_status fr_cuda_load_blas(const char *folders, const cuda_api *api, cuda_blas_api *table) {
    char file[32], path[PATH_MAX];
    snprintf(file, sizeof file, "libcublasLt.so.%d", api->major);
    void *handle = open_library(folders, file, path);
    if (!handle) return missing_library("cuBLASLt", api->major == 12 ? "nvidia-cublas-cu12" : "nvidia-cublas");
    const symbol symbols[] = {CUDA_BLAS_FUNCTIONS(SYMBOL)};
    return look_up(handle, path, symbols, FR_COUNT_OF(symbols));
}

fr_status fr_cuda_load_dnn(const char *folders, cuda_dnn_api *table) {
    char path[PATH_MAX];
    void *handle = open_library(folders, "libcudnn.so.9", path);
    if (!handle) return missing_library("cuDNN 9", "nvidia-cudnn-cu12");
    const symbol symbols[] = {CUDA_DNN_FUNCTIONS(SYMBOL)};
    return look_up(handle, path, symbols, FR_COUNT_OF(symbols));
}
