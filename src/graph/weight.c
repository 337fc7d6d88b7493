#include "graph/weight.h"

#include <string.h>

fr_key fr_tensor_key(const fr_tensor *tensor) {
    const fr_shape *shape = &tensor->shape;
    fr_key key = fr_key_bytes((fr_key){.low = tensor->dtype}, shape->dims, (size_t)shape->rank * sizeof(int64_t));
    if (tensor->dtype != FERRULE_STRING) return fr_key_bytes(key, tensor->data, fr_tensor_bytes(tensor));
    const fr_string *strings = tensor->data;
    for (int64_t i = 0, count = fr_shape_count(shape); i < count; i++) {
        key = fr_key_bytes(key, strings[i].bytes, strings[i].length);
    }
    return key;
}

fr_weight *fr_weight_create(fr_arena *arena, const fr_tensor *tensor) {
    size_t count = (size_t)fr_shape_count(&tensor->shape);
    fr_weight *weight = fr_arena_alloc(arena, 1, sizeof *weight);
    void *data = fr_arena_copy(arena, tensor->data, count, ferrule_dtype_size(tensor->dtype));
    if (!weight || !data) return NULL;
    fr_string *strings = data;
    for (size_t i = 0; tensor->dtype == FERRULE_STRING && i < count; i++) {
        strings[i].bytes = fr_arena_string(arena, strings[i].bytes, strings[i].length);
        if (!strings[i].bytes) return NULL;
    }
    weight->tensor = (fr_tensor){tensor->dtype, tensor->shape, data};
    weight->key = fr_tensor_key(&weight->tensor);
    return weight;
}

ferrule_dtype ferrule_weight_dtype(const ferrule_weight *weight) {
    return weight->tensor.dtype;
}

size_t ferrule_weight_count(const ferrule_weight *weight) {
    return (size_t)fr_shape_count(&weight->tensor.shape);
}

static void copy_run(const fr_tensor *tensor, int64_t first, int64_t count, void *elements) {
    size_t size = ferrule_dtype_size(tensor->dtype);
    memcpy(elements, (const char *)tensor->data + (size_t)first * size, (size_t)count * size);
}

ferrule_status *ferrule_weight_read(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    int64_t total = fr_shape_count(&weight->tensor.shape);
    if (first < 0 || count < 0 || count > total - first) {
        return fr_error(FERRULE_INTERNAL_ERROR, "a read goes past the end of a weight");
    }
    if (count == 0) return NULL;
    if (weight->tensor.data) {
        copy_run(&weight->tensor, first, count, elements);
        return NULL;
    }
    if (weight->read) return weight->read(weight, first, count, elements);
    if (count == total) return weight->compute(weight, elements);

    ferrule_value *whole;
    FR_TRY(ferrule_weight_load(weight, &whole));
    copy_run(&whole->tensor, first, count, elements);
    ferrule_value_release(whole);
    return NULL;
}

fr_status fr_weight_make_resident(fr_arena *arena, fr_weight *weight) {
    if (weight->tensor.data) return NULL;
    fr_tensor tensor = weight->tensor;
    FR_NEED(tensor.data = fr_arena_alloc(arena, 1, fr_tensor_bytes(&tensor)));
    FR_TRY(ferrule_weight_read(weight, 0, fr_shape_count(&tensor.shape), tensor.data));
    *weight = (fr_weight){tensor, fr_tensor_key(&tensor)};
    return NULL;
}

ferrule_status *ferrule_weight_load(const fr_weight *weight, ferrule_value **value) {
    const fr_tensor *tensor = &weight->tensor;
    if (tensor->data) {
        FR_NEED(*value = fr_alloc(1, sizeof **value));
        **value = (ferrule_value){.references = 1, .tensor = *tensor, .borrowed = true};
        return NULL;
    }
    FR_TRY(fr_value_create(tensor->dtype, &tensor->shape, value));
    fr_status status = ferrule_weight_read(weight, 0, fr_shape_count(&tensor->shape), (*value)->tensor.data);
    if (status) {
        ferrule_value_release(*value);
        *value = NULL;
    }
    return status;
}
