// Writing a model that is newer than the library. ONNX Runtime refuses a whole model whose opset it does not know,
// although most of its operators are as they were.
#include "vendor/opset.h"
#include "onnxruntime/onnxruntime.h"

// Operators that came to mean something else with the same attributes, inputs and types. The trial refuses any other
// change, such as a new attribute.
static const struct {
    int opset;
    fr_opcode op;
} redefined[] = {
    {24, OP_Attention},
    {27, OP_Range},
    {28, OP_BitShift},
    {28, OP_Mod},
    {29, OP_Gemm},
    {29, OP_HammingWindow},
    {29, OP_LinearAttention},
    {29, OP_MeanVarianceNormalization},
    {29, OP_ScatterElements},
    {29, OP_ScatterND},
};

int fr_ort_model_opset(const ferrule_device *device) {
    const fr_ort_device *state = device->state;
    return state ? state->opset : device->model_opset;
}

int fr_ort_opset(const ferrule_device *device, const fr_node *node) {
    int opset = fr_vendor_opset(device, node), newest = fr_ort_model_opset(device);
    return !*node->domain && newest && opset > newest ? newest : opset;
}

const char *fr_ort_check_opset(const ferrule_device *device, const fr_node *node) {
    int wanted = fr_vendor_opset(device, node), written = fr_ort_opset(device, node);
    for (size_t i = 0; i < FR_COUNT_OF(redefined); i++) {
        if (written < redefined[i].opset && redefined[i].opset <= wanted && fr_node_is(node, redefined[i].op))
            return "ONNX Runtime knows only an older version of it";
    }
    return fr_vendor_check_opset(device, node);
}

ferrule_status *fr_ort_prepare(const ferrule_device *device, ferrule_graph *segment) {
    for (size_t i = 0; i < segment->nodes.count; i++) {
        fr_node *node = segment->nodes.items[i];
        if (!fr_ort_check_opset(device, node)) node->opset = fr_ort_opset(device, node);
    }
    if (fr_ort_model_opset(device) < device->model_opset) segment->opset = fr_ort_model_opset(device);
    return NULL;
}
