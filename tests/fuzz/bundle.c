// Any bytes as a bundle, through opening, building and running.
#include <limits.h>
#include <stdio.h>

#include "fuzzing.h"

// The seeds are bundles of the models in FUZZ_SEEDS, which they replace.
static void save_seed(const char *path) {
    ferrule_options *options = bounded_options();
    ferrule_session *session;
    char bundle[PATH_MAX];
    snprintf(bundle, sizeof bundle, "%s.ferrule", path);
    require(ferrule_options_set(options, "run_seconds", "0"));
    require(ferrule_session_open(NULL, path, options, &session));
    ferrule_session_record(session, true);
    for (int size = 1; size <= 2; size++) require(exercise(session, size, 0, false, NULL));
    require(ferrule_session_build(session, "range+optimal", NULL, NULL));
    require(ferrule_session_save(session, bundle));
    ferrule_session_release(session);
    ferrule_options_free(options);
    remove(path);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    if (seed_folder()) for_each_file(seed_folder(), "*.onnx", save_seed);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ferrule_options *options = bounded_options();
    ferrule_session *session;
    if (succeeds(ferrule_session_open_memory(NULL, data, size, options, &session))) {
        succeeds(exercise(session, 2, 0, false, NULL));
        describe(session);
        ferrule_session_release(session);
    }
    ferrule_options_free(options);
    return 0;
}
