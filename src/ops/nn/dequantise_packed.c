// DequantizePacked: a tensor from the bytes of its quantised blocks.
#include <string.h>

#include "ops/loops.h"
#include "ops/nn/checks.h"
#include "ops/nn/gguf.h"

static fr_status format_of(const fr_node *node, const fr_gguf_format **format) {
    const char *name = ferrule_node_string(node, "format", NULL);
    *format = fr_gguf_formats;
    FR_CHECK_MODEL(name, "attribute 'format' is missing");
    while ((*format)->name && strcmp((*format)->name, name) != 0) ++*format;
    FR_CHECK_SUPPORT((*format)->name, "attribute 'format' is '%.60s', which is not supported", name);
    return NULL;
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const fr_gguf_format *format;
    ferrule_dtype dtype;
    size_t rank = 0;
    const int64_t *dims = ferrule_node_ints(node, "shape", &rank);
    FR_TRY(format_of(node, &format));
    FR_TRY(fr_dtype_attribute(node, "output_dtype", FERRULE_FLOAT32, FR_FLOATS, &dtype));
    FR_CHECK_MODEL(rank > 0 && dims[rank - 1] % format->elements == 0,
                   "attribute 'shape' must end with a multiple of %d, the length of a block of %s", format->elements,
                   format->name);
    fr_set_output_dtype(node, 0, dtype);
    return fr_expect_dtype(node, 0, FERRULE_BIT(FERRULE_UINT8));
}

static fr_status shapes(fr_call *call) {
    const fr_gguf_format *format;
    size_t rank = 0;
    const int64_t *dims = ferrule_node_ints(call->node, "shape", &rank);
    FR_TRY(format_of(call->node, &format));
    FR_TRY(fr_shape_make(dims, rank, &call->out[0].shape));
    return fr_input_has_shape(call, 0,
                              FR_SHAPE(fr_shape_count(&call->out[0].shape) / format->elements * format->bytes));
}

static fr_status evaluate(fr_call *call) {
    const fr_gguf_format *format;
    FR_TRY(format_of(call->node, &format));
    const uint8_t *block = call->in[0]->data;
    int64_t count = fr_shape_count(&call->out[0].shape);
    for (int64_t first = 0; first < count; first += format->elements, block += format->bytes) {
        double values[FR_GGUF_LONGEST_BLOCK];
        for (int i = 0; i < format->elements; i++) values[i] = format->element(block, i);
        fr_store_reals(&call->out[0], first, format->elements, values);
    }
    return NULL;
}

FR_OPERATOR(DequantizePacked, 29, FR_INPUTS(1, 1), .types = types, .shapes = shapes, .evaluate = evaluate,
            FR_ATTRIBUTES({"format", ATTR_STRING}, {"output_dtype", ATTR_INT}, {"shape", ATTR_INTS}));
