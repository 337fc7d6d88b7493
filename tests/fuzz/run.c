// A well-formed but mutated model, through planning and running on both of Ferrule's own backends.
#include "base/hash.h"
#include "fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const isas[] = {"best", "best", "avx2", "portable"};
    uint64_t seed = fr_key_bytes((fr_key){0}, data, size).low;
    ferrule_options *options = bounded_options();
    require(ferrule_options_set(options, "cpu_isa", isas[seed % 4]));
    if (seed / 4 % 8 == 0) require(ferrule_options_set(options, "batch_split", "2"));
    ferrule_session *session;
    for (int pass = 0; pass < 2 && succeeds(ferrule_session_open_memory(NULL, data, size, options, &session)); pass++) {
        succeeds(exercise(session, (int64_t)(seed / 32 % 5), seed, seed / 160 % 2, NULL));
        ferrule_session_release(session);
        require(ferrule_options_set(options, "backends", "reference"));
    }
    ferrule_options_free(options);
    return 0;
}
