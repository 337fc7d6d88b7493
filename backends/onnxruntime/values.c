// Values on their way to and from ONNX Runtime.
#include <string.h>

#include "onnxruntime/onnxruntime.h"

// Its element types are numbered as ONNX's and ours are, but for these three, which are 24, 25 and 26 there.
#define FIRST_REORDERED 24
static const ferrule_dtype reordered[] = {FERRULE_UINT2, FERRULE_INT2, FERRULE_FLOAT8_E8M0};

static ONNXTensorElementDataType their_type(ferrule_dtype dtype) {
    for (size_t i = 0; i < FR_COUNT_OF(reordered); i++) {
        if (reordered[i] == dtype) return (ONNXTensorElementDataType)(FIRST_REORDERED + i);
    }
    return (ONNXTensorElementDataType)dtype;
}

static ferrule_dtype our_type(ONNXTensorElementDataType type) {
    size_t index = (size_t)type - FIRST_REORDERED;
    if (index < FR_COUNT_OF(reordered)) return reordered[index];
    return type < FIRST_REORDERED ? (ferrule_dtype)type : FERRULE_UNDEFINED;
}

// ---- To ONNX Runtime ----

static fr_status fill_strings(const fr_ort *ort, const fr_tensor *tensor, OrtValue *target) {
    const fr_string *strings = tensor->data;
    for (size_t i = 0, count = (size_t)fr_shape_count(&tensor->shape); i < count; i++) {
        if (!strings[i].bytes || !strings[i].length) continue;
        char *bytes;
        FR_TRY(FR_ORT(ort, GetResizedStringTensorElementBuffer(target, i, strings[i].length, &bytes)));
        memcpy(bytes, strings[i].bytes, strings[i].length);
    }
    return NULL;
}

// It keeps several narrow elements in a byte, the first in the low bits.
static fr_status fill_packed(const fr_ort *ort, const fr_tensor *tensor, OrtValue *target) {
    void *data;
    FR_TRY(FR_ORT(ort, GetTensorMutableData(target, &data)));
    uint8_t *packed = data;
    const uint8_t *elements = tensor->data;
    int bits = fr_dtype_bits(tensor->dtype);
    for (int64_t i = 0, count = fr_shape_count(&tensor->shape); i < count; i++) {
        int shift = (int)(i * bits % 8);
        packed[i * bits / 8] = (uint8_t)((shift ? packed[i * bits / 8] : 0) | elements[i] << shift);
    }
    return NULL;
}

static bool is_packed(ferrule_dtype dtype) {
    return dtype != FERRULE_STRING && fr_dtype_bits(dtype) < 8;
}

static fr_status tensor_from(const fr_ort *ort, const fr_tensor *tensor, OrtValue **converted) {
    ONNXTensorElementDataType type = their_type(tensor->dtype);
    if (our_type(type) != tensor->dtype)
        return fr_error(FERRULE_UNSUPPORTED, "ONNX Runtime takes no tensor of %s", ferrule_dtype_name(tensor->dtype));
    const int64_t *dims = tensor->shape.dims;
    size_t rank = (size_t)tensor->shape.rank;
    if (tensor->dtype != FERRULE_STRING && !is_packed(tensor->dtype)) {
        return FR_ORT(ort, CreateTensorWithDataAsOrtValue(ort->host_memory, tensor->data, fr_tensor_bytes(tensor), dims,
                                                          rank, type, converted));
    }
    FR_TRY(FR_ORT(ort, CreateTensorAsOrtValue(ort->allocator, dims, rank, type, converted)));
    fr_status status = (tensor->dtype == FERRULE_STRING ? fill_strings : fill_packed)(ort, tensor, *converted);
    if (status) {
        ort->api->ReleaseValue(*converted);
        *converted = NULL;
    }
    return status;
}

static fr_status container_from(const ferrule_device *device, const ferrule_value *value, const fr_type *item_type,
                                OrtValue **converted) {
    const fr_ort *ort = ((const fr_ort_device *)device->state)->ort;
    OrtValue **items = fr_alloc(value->item_count, sizeof *items);
    FR_NEED(items);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < value->item_count; i++) {
        status = fr_ort_value_from(device, value->items[i], item_type, &items[i]);
        if (!status && !items[i]) status = fr_error(FERRULE_UNSUPPORTED, "ONNX Runtime has no sequence of optionals");
    }
    ONNXType kind = value->kind == FERRULE_MAP ? ONNX_TYPE_MAP : ONNX_TYPE_SEQUENCE;
    if (!status) status = FR_ORT(ort, CreateValue((const OrtValue *const *)items, value->item_count, kind, converted));
    for (size_t i = 0; i < value->item_count; i++) ort->api->ReleaseValue(items[i]);
    fr_free(items);
    return status;
}

fr_status fr_ort_value_from(const ferrule_device *device, const ferrule_value *value, const fr_type *type,
                            OrtValue **converted) {
    *converted = NULL;
    const fr_type *item_type = type ? type->item : NULL;
    if (value->kind == FERRULE_TENSOR) {
        return tensor_from(((const fr_ort_device *)device->state)->ort, &value->tensor, converted);
    }
    if (value->kind == FERRULE_OPTIONAL) {
        return value->item_count ? fr_ort_value_from(device, value->items[0], item_type, converted) : NULL;
    }
    if (value->item_count) return container_from(device, value, item_type, converted);
    return fr_ort_empty_sequence(device, item_type && item_type->dtype ? item_type->dtype : FERRULE_FLOAT32, converted);
}

// ---- From ONNX Runtime ----

static fr_status read_layout(const fr_ort *ort, const OrtTensorTypeAndShapeInfo *info, fr_tensor *tensor) {
    ONNXTensorElementDataType type;
    size_t rank;
    FR_TRY(FR_ORT(ort, GetTensorElementType(info, &type)));
    FR_TRY(FR_ORT(ort, GetDimensionsCount(info, &rank)));
    if (rank > FR_MAX_RANK || !ferrule_dtype_size(our_type(type))) {
        return fr_error(FERRULE_LIMIT_EXCEEDED, "ONNX Runtime gave a tensor of element type %d and rank %zu", type,
                        rank);
    }
    tensor->dtype = our_type(type);
    tensor->shape.rank = (int)rank;
    return FR_ORT(ort, GetDimensions(info, tensor->shape.dims, rank));
}

static fr_status read_strings(const fr_ort *ort, const OrtValue *source, ferrule_value *value) {
    fr_string *strings = value->tensor.data;
    for (size_t i = 0, count = ferrule_tensor_count(value); i < count; i++) {
        size_t length;
        FR_TRY(FR_ORT(ort, GetStringTensorElementLength(source, i, &length)));
        char *bytes = fr_arena_alloc(&value->strings, length + 1, 1);
        FR_NEED(bytes);
        FR_TRY(FR_ORT(ort, GetStringTensorElement(source, length, i, bytes)));
        strings[i] = (fr_string){bytes, length};
    }
    return NULL;
}

static void unpack(const uint8_t *packed, const fr_tensor *tensor) {
    uint8_t *elements = tensor->data;
    int bits = fr_dtype_bits(tensor->dtype);
    for (int64_t i = 0, count = fr_shape_count(&tensor->shape); i < count; i++) {
        elements[i] = (uint8_t)(packed[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1));
    }
}

typedef struct held_value {
    const OrtApi *api;
    OrtValue *value;
} held_value;

static void release_held(void *context) {
    held_value *held = context;
    held->api->ReleaseValue(held->value);
    fr_free(held);
}

static fr_status adopt(const fr_ort *ort, OrtValue **source, const fr_tensor *tensor, ferrule_value **value) {
    held_value *held = fr_alloc(1, sizeof *held);
    FR_NEED(held);
    *held = (held_value){ort->api, *source};
    fr_status status = ferrule_tensor_wrap(tensor->dtype, tensor->shape.dims, (size_t)tensor->shape.rank, tensor->data,
                                           fr_tensor_bytes(tensor), release_held, held, value);
    if (status) {
        fr_free(held);
        return status;
    }
    (*value)->borrowed = false; // nothing else refers to it
    *source = NULL;
    return NULL;
}

static fr_status tensor_to(const fr_ort *ort, OrtValue **source, ferrule_value **value) {
    OrtTensorTypeAndShapeInfo *info;
    FR_TRY(FR_ORT(ort, GetTensorTypeAndShape(*source, &info)));
    fr_tensor tensor = {0};
    fr_status status = read_layout(ort, info, &tensor);
    ort->api->ReleaseTensorTypeAndShapeInfo(info);
    FR_TRY(status);
    if (tensor.dtype == FERRULE_STRING) {
        FR_TRY(fr_value_create(tensor.dtype, &tensor.shape, value));
        return read_strings(ort, *source, *value);
    }
    FR_TRY(FR_ORT(ort, GetTensorMutableData(*source, &tensor.data)));
    if (!is_packed(tensor.dtype)) return adopt(ort, source, &tensor, value);
    FR_TRY(fr_value_create(tensor.dtype, &tensor.shape, value));
    unpack(tensor.data, &(*value)->tensor);
    return NULL;
}

static fr_status container_to(const fr_ort *ort, const OrtValue *source, ONNXType kind, ferrule_value **value) {
    size_t count;
    FR_TRY(FR_ORT(ort, GetValueCount(source, &count)));
    ferrule_value **items = fr_alloc(count, sizeof *items);
    FR_NEED(items);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < count; i++) {
        OrtValue *item;
        status = FR_ORT(ort, GetValue(source, (int)i, ort->allocator, &item));
        if (!status) status = fr_ort_value_to(ort, item, &items[i]);
    }
    if (!status) {
        status = kind == ONNX_TYPE_MAP ? ferrule_map_create(items[0], items[1], value)
                                       : ferrule_sequence_create(items, count, value);
    }
    for (size_t i = 0; i < count; i++) ferrule_value_release(items[i]);
    fr_free(items);
    return status;
}

static fr_status convert(const fr_ort *ort, OrtValue **source, ferrule_value **value) {
    ONNXType kind;
    FR_TRY(FR_ORT(ort, GetValueType(*source, &kind)));
    if (kind == ONNX_TYPE_TENSOR) return tensor_to(ort, source, value);
    if (kind == ONNX_TYPE_SEQUENCE || kind == ONNX_TYPE_MAP) return container_to(ort, *source, kind, value);
    return fr_error(FERRULE_UNSUPPORTED, "ONNX Runtime gave a value that is no dense tensor, sequence or map");
}

fr_status fr_ort_value_to(const fr_ort *ort, OrtValue *source, ferrule_value **value) {
    *value = NULL;
    fr_status status = convert(ort, &source, value);
    ort->api->ReleaseValue(source);
    if (status) {
        ferrule_value_release(*value);
        *value = NULL;
    }
    return status;
}
