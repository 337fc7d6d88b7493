// The host has no call that lists the supplied weights, but it refuses a second one of the same name. So each name is
// tried on a copy of the options. A refusal for any other reason errs on the safe side.
#include "supplied.h"

static void try_names(ep_graph *graph, OrtSessionOptions *copy, const OrtValue *placeholder) {
    for (ep_value *value = graph->values; value; value = value->next) {
        if (!value->is_constant) continue;
        OrtStatus *refusal = ep_ort->AddInitializer(copy, value->name, placeholder);
        value->is_supplied = refusal != NULL;
        ep_ort->ReleaseStatus(refusal);
    }
}

OrtStatus *ep_mark_supplied(ep_graph *graph, const OrtSessionOptions *options) {
    float element = 0;
    OrtMemoryInfo *memory = NULL;
    OrtValue *placeholder = NULL;
    OrtSessionOptions *copy = NULL;
    OrtStatus *status = ep_ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory);
    if (!status) {
        status = ep_ort->CreateTensorWithDataAsOrtValue(memory, &element, sizeof element, &(int64_t){1}, 1,
                                                        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &placeholder);
    }
    if (!status) status = ep_ort->CloneSessionOptions(options, &copy);
    if (!status) try_names(graph, copy, placeholder);
    ep_ort->ReleaseSessionOptions(copy);
    ep_ort->ReleaseValue(placeholder);
    ep_ort->ReleaseMemoryInfo(memory);
    return status;
}
