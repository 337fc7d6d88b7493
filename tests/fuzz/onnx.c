// Any bytes as a model or as a tensor: reading, normalising and partitioning.
#include "fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ferrule_value *tensor;
    if (succeeds(ferrule_tensor_from_onnx(data, size, &tensor, NULL))) ferrule_value_release(tensor);

    ferrule_options *options = bounded_options();
    ferrule_session *session;
    if (succeeds(ferrule_session_open_memory(NULL, data, size, options, &session))) {
        describe(session);
        ferrule_session_release(session);
    }
    ferrule_options_free(options);
    return 0;
}
