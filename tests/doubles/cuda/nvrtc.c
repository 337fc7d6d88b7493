// NVRTC, by way of the host's C++ compiler.
#include <fcntl.h>
#include <nvrtc.h>
#include <regex.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "double.h"
#include "image.h"

static const int architectures[] = {80, 90};

// Each source is compiled once in a process, for each way of contracting.
typedef struct build {
    struct build *next;
    char *source, *library, *log;
    size_t library_bytes, log_bytes;
    bool contracts;
} build;

typedef struct program {
    object base;
    char *source;
    const build *result; // NULL until it has been compiled
    image_header header; // zeroed unless that went well
} program;

static build *builds;

// ---- The host's compiler ----

// Each `asm("..." : "=r"(out) : "r"(in))` becomes `out = ptx(in)`.
static void write_for_host(int file, const char *source) {
    regex_t pattern;
    regmatch_t found[3];
    if (regcomp(&pattern, "asm\\(\"[^\"]*\" : \"=.\"\\(([a-z]+)\\) : \".\"\\(([a-z]+)\\)\\)", REG_EXTENDED)) abort();
    for (; !regexec(&pattern, source, 3, found, 0); source += found[0].rm_eo) {
        dprintf(file, "%.*s%.*s = ptx(%.*s)", found[0].rm_so, source, found[1].rm_eo - found[1].rm_so,
                source + found[1].rm_so, found[2].rm_eo - found[2].rm_so, source + found[2].rm_so);
    }
    regfree(&pattern);
    dprintf(file, "%s\nkernel_entry entry = entry_of<fused>(fused);\n", source);
    lseek(file, 0, SEEK_SET);
}

// Closes the file. What it gives ends with a NUL, which `bytes` leaves out.
static char *read_whole(int file, size_t *bytes) {
    off_t size = lseek(file, 0, SEEK_END);
    char *content = size < 0 ? NULL : calloc(1, (size_t)size + 1);
    if (!content || pread(file, content, (size_t)size, 0) != size) abort();
    close(file);
    *bytes = (size_t)size;
    return content;
}

// The instruction is optional only on x86-64.
static char *host_fma_option(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) return "-mfma";
#endif
    return "-w";
}

static void compile_for_host(build *result) {
    char path[] = P_tmpdir "/cuda-double-XXXXXX", dialect[] = DOUBLE_DIR "/dialect.hpp";
    int source = memfd_create("source", MFD_CLOEXEC), log = memfd_create("log", MFD_CLOEXEC), status = -1;
    int library = mkstemp(path);
    if (source < 0 || log < 0 || library < 0) abort();
    close(library);
    write_for_host(source, result->source);
    char *arguments[] = {"c++",
                         "-std=c++17",
                         "-O1",
                         "-fexpensive-optimizations", // of which contraction is one
                         result->contracts ? "-ffp-contract=fast" : "-ffp-contract=off",
                         host_fma_option(),
                         "-w",
                         "-pipe",
                         "-fPIC",
                         "-shared",
                         "-fno-strict-aliasing",
                         "-fno-gnu-unique",
                         "-nodefaultlibs",
                         "-include",
                         dialect,
                         "-xc++",
                         "-",
                         "-o",
                         path,
                         "-lm",
                         "-lgcc",
                         NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, source, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
    pid_t child;
    if (posix_spawnp(&child, *arguments, &actions, NULL, arguments, environ)) {
        dprintf(log, "the test double needs a C++ compiler named c++");
    } else {
        waitpid(child, &status, 0);
    }
    posix_spawn_file_actions_destroy(&actions);
    close(source);
    result->log = read_whole(log, &result->log_bytes);
    library = status ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (library >= 0) result->library = read_whole(library, &result->library_bytes);
    unlink(path);
}

static const build *build_of(const char *source, bool contracts) {
    for (const build *each = builds; each; each = each->next) {
        if (each->contracts == contracts && !strcmp(each->source, source)) return each;
    }
    build *added = malloc(sizeof *added);
    if (!added) abort();
    *added = (build){builds, strdup(source), .contracts = contracts};
    compile_for_host(added);
    return builds = added;
}

// ---- The interface ----

#define INVALID NVRTC_ERROR_INVALID_PROGRAM

nvrtcResult nvrtcVersion(int *major, int *minor) {
    *major = 12;
    *minor = 0;
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) {
    return result == NVRTC_ERROR_INTERNAL_ERROR ? "NVRTC_ERROR_INTERNAL_ERROR" : "another NVRTC_ERROR";
}

nvrtcResult nvrtcGetNumSupportedArchs(int *count) {
    *count = sizeof architectures / sizeof *architectures;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *supported) {
    memcpy(supported, architectures, sizeof architectures);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *handle, const char *source, const char *name, int header_count,
                               const char *const *headers, const char *const *header_names) {
    ENTER();
    REQUIRE(source && name && !header_count && !headers && !header_names, NVRTC_ERROR_INVALID_INPUT);
    program *created = CREATE(program, ANY_DEVICE);
    created->source = strdup(source);
    *handle = (nvrtcProgram)created;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *handle) {
    ENTER();
    REQUIRE(DESTROY(program, *handle), INVALID);
    free(((program *)*handle)->source);
    return NVRTC_SUCCESS;
}

static bool read_architecture(const char *option, image_header *header) {
    for (size_t i = 0; i < 2 * sizeof architectures / sizeof *architectures; i++) {
        char known[64];
        snprintf(known, sizeof known, "--gpu-architecture=%s_%d", i % 2 ? "compute" : "sm", architectures[i / 2]);
        if (strcmp(option, known) != 0) continue;
        header->architecture = architectures[i / 2];
        header->is_virtual = (int)(i % 2);
        return true;
    }
    return false;
}

static bool read_switch(const char *option, const char *name, int *on) {
    const char *value = option + strlen(name);
    if (strncmp(option, name, strlen(name)) != 0) return false;
    *on = !strcmp(value, "true");
    return *on || !strcmp(value, "false");
}

// As NVRTC does, it fuses multiplies with adds and keeps subnormal numbers unless told otherwise. Any other option,
// such as one for fast arithmetic, is refused.
nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int option_count, const char *const *options) {
    ENTER();
    REQUIRE(USABLE(program, handle), INVALID);
    image_header header = {IMAGE_MAGIC};
    int contracts = true;
    for (int i = 0; i < option_count; i++) {
        REQUIRE(read_architecture(options[i], &header) || read_switch(options[i], "--fmad=", &contracts) ||
                    read_switch(options[i], "--ftz=", &header.flushes),
                NVRTC_ERROR_INVALID_OPTION);
    }
    REQUIRE(header.architecture, NVRTC_ERROR_INVALID_OPTION);
    const build *result = ((program *)handle)->result = build_of(((program *)handle)->source, contracts);
    if (!result->library) return NVRTC_ERROR_COMPILATION;
    header.library_bytes = result->library_bytes;
    ((program *)handle)->header = header;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram handle, size_t *size) {
    ENTER();
    REQUIRE(USABLE(program, handle), INVALID);
    const build *result = ((program *)handle)->result;
    *size = result ? result->log_bytes + 1 : 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram handle, char *log) {
    ENTER();
    REQUIRE(USABLE(program, handle), INVALID);
    const build *result = ((program *)handle)->result;
    memcpy(log, result ? result->log : "", result ? result->log_bytes + 1 : 1);
    return NVRTC_SUCCESS;
}

// There is no cubin for a virtual architecture. Either pointer may be NULL.
static nvrtcResult get_image(nvrtcProgram handle, bool is_virtual, size_t *size, char *image) {
    const program *compiled = (program *)handle;
    REQUIRE(USABLE(program, handle) && compiled->header.architecture && compiled->header.is_virtual == is_virtual,
            INVALID);
    if (size) *size = sizeof compiled->header + compiled->header.library_bytes;
    if (!image) return NVRTC_SUCCESS;
    memcpy(image, &compiled->header, sizeof compiled->header);
    memcpy(image + sizeof compiled->header, compiled->result->library, compiled->header.library_bytes);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram handle, size_t *size) {
    ENTER();
    return get_image(handle, false, size, NULL);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram handle, char *image) {
    ENTER();
    return get_image(handle, false, NULL, image);
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram handle, size_t *size) {
    ENTER();
    return get_image(handle, true, size, NULL);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram handle, char *image) {
    ENTER();
    return get_image(handle, true, NULL, image);
}
