// Any bytes as one of the disk tier's files, among the sound ones of a small model. The first byte picks the file.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/file.h"
#include "fuzzing.h"

#define MAX_FILES 16

static char folder[] = "/tmp/ferrule-fuzz-XXXXXX";
static struct {
    char name[128];
    bytes contents;
} files[MAX_FILES];
static size_t file_count;

static void serve(bool until_stored) {
    ferrule_options *options = bounded_options();
    ferrule_session *session;
    require(ferrule_options_set(options, "cache_dir", folder));
    require(ferrule_options_set(options, "run_seconds", "0"));
    require(ferrule_session_open(NULL, SAMPLE_MODEL, options, &session));
    require(exercise(session, 1, 0, false, NULL)); // any fault there is a miss
    if (until_stored) ferrule_session_wait(session);
    ferrule_session_release(session);
    ferrule_options_free(options);
}

static void keep_file(const char *path) {
    if (file_count == MAX_FILES) return;
    snprintf(files[file_count].name, sizeof files->name, "%s", strrchr(path, '/') + 1);
    require(file_read(path, &files[file_count++].contents));
}

static void remove_file(const char *path) {
    remove(path);
}

static void remove_folder(void) {
    for_each_file(folder, "*", remove_file);
    rmdir(folder);
}

static void write_seed(size_t index) {
    bytes contents = files[index].contents;
    uint8_t *seed = malloc(1 + contents.size);
    seed[0] = index;
    memcpy(seed + 1, contents.data, contents.size);
    write_file(seed_folder(), files[index].name, seed, 1 + contents.size);
    free(seed);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    if (!mkdtemp(folder)) abort();
    atexit(remove_folder);
    serve(true);
    for_each_file(folder, "*.*", keep_file);
    if (!file_count) abort();
    for (size_t i = 0; seed_folder() && i < file_count; i++) write_seed(i);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    for_each_file(folder, "*.*", remove_file);
    for (size_t i = 0; i < file_count; i++) {
        if (i == data[0] % file_count)
            write_file(folder, files[i].name, data + 1, size - 1);
        else
            write_file(folder, files[i].name, files[i].contents.data, files[i].contents.size);
    }
    serve(data[0] >= 240);
    return 0;
}
