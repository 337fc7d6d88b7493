#include "fuzzing.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/checksum.h"

// The linker's --wrap gives these names their meaning.
__typeof__(fr_checksum_add) __wrap_fr_checksum_add;
__typeof__(fr_checksum_read) __wrap_fr_checksum_read, __real_fr_checksum_read;
__typeof__(fr_checksum_chunks) __wrap_fr_checksum_chunks, __real_fr_checksum_chunks;

void __wrap_fr_checksum_add(fr_key *sum, size_t position, const void *bytes, size_t size) {
    (void)sum, (void)position, (void)bytes, (void)size;
}

fr_status __wrap_fr_checksum_read(fr_read_fn read, const void *context, int64_t offset, size_t size, void *into,
                                  const fr_executor *executor, fr_key *sum) {
    fr_status status = __real_fr_checksum_read(read, context, offset, size, into, executor, sum);
    *sum = (fr_key){0};
    return status;
}

fr_status __wrap_fr_checksum_chunks(fr_read_fn read, const void *context, size_t size, const fr_executor *executor,
                                    fr_key *chunk_sums) {
    fr_status status = __real_fr_checksum_chunks(read, context, size, executor, chunk_sums);
    for (size_t i = 0; i < fr_checksum_chunk_count(size); i++) chunk_sums[i] = (fr_key){0};
    return status;
}

void require(ferrule_status *status) {
    if (!status) return;
    fprintf(stderr, "error %d: %s\n", ferrule_status_code(status), ferrule_status_message(status));
    abort();
}

bool succeeds(ferrule_status *status) {
    if (ferrule_status_code(status) == FERRULE_INTERNAL_ERROR || !*ferrule_status_message(status)) require(status);
    ferrule_status_free(status);
    return !status;
}

ferrule_options *bounded_options(void) {
    static const char *const settings[][2] = {
        {"backends", "cpu"}, {"threads", "1"},      {"compile_mode", "strict"},
        {"cache_dir", ""},   {"run_bytes", "4MiB"}, {"run_seconds", "0.02"},
        {"device", ""},      {"placement", ""},     {"batch_split", "off"},
    };
    ferrule_options *options;
    require(ferrule_options_create(&options));
    for (size_t i = 0; i < FR_COUNT_OF(settings); i++)
        require(ferrule_options_set(options, settings[i][0], settings[i][1]));
    return options;
}

void describe(ferrule_session *session) {
    ferrule_status *(*const questions[])(ferrule_session *, char **) = {
        ferrule_session_metadata, ferrule_session_report, ferrule_session_summary, ferrule_session_stats,
        ferrule_session_profiles};
    for (size_t i = 0; i < FR_COUNT_OF(questions); i++) {
        char *text;
        if (succeeds(questions[i](session, &text))) ferrule_string_free(text);
    }
}

const char *seed_folder(void) {
    return getenv("FUZZ_SEEDS");
}

void for_each_file(const char *folder, const char *pattern, void (*visit)(const char *path)) {
    char whole[PATH_MAX];
    glob_t found;
    snprintf(whole, sizeof whole, "%s/%s", folder, pattern);
    if (glob(whole, 0, NULL, &found) != 0) return;
    for (size_t i = 0; i < found.gl_pathc; i++) visit(found.gl_pathv[i]);
    globfree(&found);
}

void write_file(const char *folder, const char *name, const void *bytes, size_t size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    if (file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0) return;
    perror(path);
    abort();
}
