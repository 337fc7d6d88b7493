#include "cache/signature.h"

#include <inttypes.h>
#include <string.h>

#include "base/numbers.h"
#include "graph/demand.h"
#include "graph/element.h"

#define PRINTED_ELEMENTS 8
#define DATA_ALIGNMENT 8

static bool has_keyed_data(const fr_inputs *inputs, size_t index) {
    if (!inputs->keyed || !inputs->keyed[index]) return false;
    const fr_tensor *tensor = fr_inputs_at(inputs, index);
    return tensor->data && fr_dtype_can_be_keyed(tensor->dtype);
}

fr_key fr_signature_key_at_any_length(const fr_inputs *inputs, const fr_cache_input *caches) {
    fr_key key = {0};
    int64_t words[128]; // gathered, because one call of the hash is much cheaper than many
    size_t used = 0;
    for (size_t i = 0; i < inputs->count; i++) {
        const fr_tensor *tensor = fr_inputs_at(inputs, i);
        if (used + 1 + FR_MAX_RANK > FR_COUNT_OF(words)) {
            key = fr_key_bytes(key, words, used * sizeof *words);
            used = 0;
        }
        words[used++] = (int64_t)tensor->dtype << 8 | tensor->shape.rank;
        fr_run_time_part varies = caches ? caches[i].varies : FR_NOTHING_VARIES;
        int varying_axis = fr_varying_axis(varies, tensor->shape.rank);
        for (int axis = 0; axis < tensor->shape.rank; axis++)
            words[used++] = axis == varying_axis ? FR_UNKNOWN : tensor->shape.dims[axis];
        if (varies != FR_ELEMENTS_VARY && has_keyed_data(inputs, i))
            key = fr_key_bytes(key, tensor->data, fr_tensor_bytes(tensor));
    }
    return used ? fr_key_bytes(key, words, used * sizeof *words) : key;
}

fr_key fr_signature_key(const fr_inputs *inputs) {
    return fr_signature_key_at_any_length(inputs, NULL);
}

fr_signature *fr_signature_create(const fr_inputs *inputs) {
    size_t flag_bytes = inputs->keyed ? inputs->count * sizeof *inputs->keyed : 0;
    size_t header = sizeof(fr_signature) + inputs->count * sizeof(fr_tensor) + fr_round_up(flag_bytes, DATA_ALIGNMENT);
    size_t bytes = header;
    for (size_t i = 0; i < inputs->count; i++) {
        if (has_keyed_data(inputs, i)) bytes += fr_round_up(fr_tensor_bytes(fr_inputs_at(inputs, i)), DATA_ALIGNMENT);
    }
    fr_signature *signature = fr_alloc(1, bytes);
    if (!signature) return NULL;
    signature->inputs = (fr_inputs){.tensors = signature->tensors, .count = inputs->count};
    if (flag_bytes) signature->inputs.keyed = memcpy(signature->tensors + inputs->count, inputs->keyed, flag_bytes);
    signature->bytes = bytes;

    char *next = (char *)signature + header;
    for (size_t i = 0; i < inputs->count; i++) {
        const fr_tensor *tensor = fr_inputs_at(inputs, i);
        signature->tensors[i] = (fr_tensor){tensor->dtype, tensor->shape, NULL};
        if (!has_keyed_data(inputs, i)) continue;
        signature->tensors[i].data = memcpy(next, tensor->data, fr_tensor_bytes(tensor));
        next += fr_round_up(fr_tensor_bytes(tensor), DATA_ALIGNMENT);
    }
    return signature;
}

static void print_elements(const fr_tensor *tensor, fr_text *text) {
    int64_t count = fr_shape_count(&tensor->shape);
    fr_text_add(text, " = (");
    for (int64_t i = 0; i < fr_min(count, PRINTED_ELEMENTS); i++) {
        if (i) fr_text_add(text, ", ");
        if (fr_dtype_is_float(tensor->dtype)) {
            fr_text_add(text, "%g", fr_get_real(tensor, i));
        } else {
            fr_text_add(text, "%" PRId64, fr_get_int(tensor, i));
        }
    }
    fr_text_add(text, "%s)", count > PRINTED_ELEMENTS ? ", ..." : "");
}

void fr_signature_print(const fr_inputs *inputs, const fr_graph *graph, fr_text *text) {
    if (inputs->count == 0) fr_text_add(text, "no inputs");
    for (size_t i = 0; i < inputs->count; i++) {
        const fr_tensor *tensor = fr_inputs_at(inputs, i);
        if (i) fr_text_add(text, ", ");
        fr_text_add_escaped(text, graph->inputs.items[i]->name);
        fr_text_add(text, ": ");
        if (tensor->dtype == FERRULE_UNDEFINED) {
            fr_text_add(text, "%s", fr_tensor_is_absent(tensor) ? "not needed" : "not a tensor");
            continue;
        }
        fr_text_add(text, "%s%s", ferrule_dtype_name(tensor->dtype), fr_shape_text(&tensor->shape).chars);
        if (has_keyed_data(inputs, i)) print_elements(tensor, text);
    }
}
