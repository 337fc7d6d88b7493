// Values on their way to and from ONNX Runtime.
#include <stdlib.h>
#include <string.h>

#include "onnxruntime.h"

// ONNX Runtime numbers element types as ONNX and Ferrule do, except for these three, which are its 24, 25 and 26.
#define FIRST_REORDERED 24
static const ferrule_dtype reordered[] = {FERRULE_UINT2, FERRULE_INT2, FERRULE_FLOAT8_E8M0};

static ONNXTensorElementDataType their_type(ferrule_dtype dtype) {
    for (size_t i = 0; i < COUNT_OF(reordered); i++) {
        if (reordered[i] == dtype) return (ONNXTensorElementDataType)(FIRST_REORDERED + i);
    }
    return (ONNXTensorElementDataType)dtype;
}

static ferrule_dtype our_type(ONNXTensorElementDataType type) {
    size_t index = (size_t)type - FIRST_REORDERED;
    if (index < COUNT_OF(reordered)) return reordered[index];
    return type < FIRST_REORDERED ? (ferrule_dtype)type : FERRULE_UNDEFINED;
}

// ---- To ONNX Runtime ----

static ferrule_status *fill_strings(const fr_ort *ort, const ferrule_value *tensor, OrtValue *target) {
    for (size_t i = 0, count = ferrule_tensor_count(tensor), length; i < count; i++) {
        const char *string = ferrule_tensor_string(tensor, i, &length);
        if (!string || !length) continue;
        char *bytes;
        FERRULE_TRY(FR_ORT(ort, GetResizedStringTensorElementBuffer(target, i, length, &bytes)));
        memcpy(bytes, string, length);
    }
    return NULL;
}

// Ferrule gives each narrow element a byte. ONNX Runtime packs them, with the first in the low bits.
static ferrule_status *fill_packed(const fr_ort *ort, const ferrule_value *tensor, OrtValue *target) {
    void *data;
    FERRULE_TRY(FR_ORT(ort, GetTensorMutableData(target, &data)));
    uint8_t *packed = data;
    const uint8_t *elements = ferrule_tensor_data(tensor);
    size_t bits = (size_t)ferrule_dtype_bits(ferrule_tensor_dtype(tensor));
    for (size_t i = 0, count = ferrule_tensor_count(tensor); i < count; i++) {
        int shift = (int)(i * bits % 8);
        packed[i * bits / 8] = (uint8_t)((shift ? packed[i * bits / 8] : 0) | elements[i] << shift);
    }
    return NULL;
}

static bool is_packed(ferrule_dtype dtype) {
    return dtype != FERRULE_STRING && ferrule_dtype_bits(dtype) < 8;
}

static ferrule_status *tensor_from(const fr_ort *ort, const ferrule_value *tensor, OrtValue **converted) {
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    ONNXTensorElementDataType type = their_type(dtype);
    if (our_type(type) != dtype)
        return ferrule_status_format(FERRULE_UNSUPPORTED, "ONNX Runtime takes no tensor of %s",
                                     ferrule_dtype_name(dtype));
    const int64_t *dims = ferrule_tensor_dims(tensor);
    size_t rank = ferrule_tensor_rank(tensor);
    if (dtype != FERRULE_STRING && !is_packed(dtype)) {
        size_t bytes = ferrule_tensor_count(tensor) * ferrule_dtype_size(dtype);
        return FR_ORT(ort, CreateTensorWithDataAsOrtValue(ort->host_memory, ferrule_tensor_data(tensor), bytes, dims,
                                                          rank, type, converted));
    }
    FERRULE_TRY(FR_ORT(ort, CreateTensorAsOrtValue(ort->allocator, dims, rank, type, converted)));
    ferrule_status *status = (dtype == FERRULE_STRING ? fill_strings : fill_packed)(ort, tensor, *converted);
    if (status) {
        ort->api->ReleaseValue(*converted);
        *converted = NULL;
    }
    return status;
}

static ferrule_status *container_from(const ferrule_device *device, const ferrule_value *value,
                                      const ferrule_type *item_type, OrtValue **converted) {
    const fr_ort *ort = fr_ort_of(device);
    size_t count = ferrule_value_item_count(value);
    OrtValue **items = calloc(count, sizeof *items);
    NEED(items);
    ferrule_status *status = NULL;
    for (size_t i = 0; !status && i < count; i++) {
        status = fr_ort_value_from(device, ferrule_value_item(value, i), item_type, &items[i]);
        if (!status && !items[i])
            status = ferrule_status_format(FERRULE_UNSUPPORTED, "ONNX Runtime has no sequence of optionals");
    }
    ONNXType kind = ferrule_value_kind(value) == FERRULE_MAP ? ONNX_TYPE_MAP : ONNX_TYPE_SEQUENCE;
    if (!status) status = FR_ORT(ort, CreateValue((const OrtValue *const *)items, count, kind, converted));
    for (size_t i = 0; i < count; i++) ort->api->ReleaseValue(items[i]);
    free(items);
    return status;
}

ferrule_status *fr_ort_value_from(const ferrule_device *device, const ferrule_value *value, const ferrule_type *type,
                                  OrtValue **converted) {
    *converted = NULL;
    const ferrule_type *item_type = type ? type->item : NULL;
    size_t count = ferrule_value_item_count(value);
    if (ferrule_value_kind(value) == FERRULE_TENSOR) return tensor_from(fr_ort_of(device), value, converted);
    if (ferrule_value_kind(value) == FERRULE_OPTIONAL) {
        return count ? fr_ort_value_from(device, ferrule_value_item(value, 0), item_type, converted) : NULL;
    }
    if (count) return container_from(device, value, item_type, converted);
    return fr_ort_empty_sequence(device, item_type && item_type->dtype ? item_type->dtype : FERRULE_FLOAT32, converted);
}

// ---- From ONNX Runtime ----

typedef struct tensor_layout {
    ferrule_dtype dtype;
    size_t rank;
    int64_t dims[FERRULE_MAX_RANK];
} tensor_layout;

static ferrule_status *read_layout(const fr_ort *ort, const OrtTensorTypeAndShapeInfo *info, tensor_layout *layout) {
    ONNXTensorElementDataType type;
    size_t rank;
    FERRULE_TRY(FR_ORT(ort, GetTensorElementType(info, &type)));
    FERRULE_TRY(FR_ORT(ort, GetDimensionsCount(info, &rank)));
    if (rank > FERRULE_MAX_RANK || !ferrule_dtype_size(our_type(type))) {
        return ferrule_status_format(FERRULE_LIMIT_EXCEEDED,
                                     "ONNX Runtime gave a tensor of element type %d and rank %zu", type, rank);
    }
    *layout = (tensor_layout){our_type(type), rank};
    return FR_ORT(ort, GetDimensions(info, layout->dims, rank));
}

static ferrule_status *read_strings(const fr_ort *ort, const OrtValue *source, ferrule_value *tensor) {
    size_t count = ferrule_tensor_count(tensor), length;
    FERRULE_TRY(FR_ORT(ort, GetStringTensorDataLength(source, &length)));
    // One block holds where each string starts, then where the last ends, then all their bytes.
    size_t *starts = malloc((count + 1) * sizeof *starts + length);
    NEED(starts);
    starts[count] = length;
    char *bytes = (char *)&starts[count + 1];
    ferrule_status *status = FR_ORT(ort, GetStringTensorContent(source, bytes, length, starts, count));
    for (size_t i = 0; !status && i < count; i++)
        status = ferrule_tensor_set_string(tensor, i, bytes + starts[i], starts[i + 1] - starts[i]);
    free(starts);
    return status;
}

static void unpack(const uint8_t *packed, ferrule_value *tensor) {
    uint8_t *elements = ferrule_tensor_data(tensor);
    size_t bits = (size_t)ferrule_dtype_bits(ferrule_tensor_dtype(tensor));
    for (size_t i = 0, count = ferrule_tensor_count(tensor); i < count; i++) {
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
    free(held);
}

static ferrule_status *adopt(const fr_ort *ort, OrtValue **source, const tensor_layout *layout, void *data,
                             ferrule_value **value) {
    size_t bytes = ferrule_dtype_size(layout->dtype);
    for (size_t axis = 0; axis < layout->rank; axis++) bytes *= (size_t)layout->dims[axis];
    held_value *held = calloc(1, sizeof *held);
    NEED(held);
    *held = (held_value){ort->api, *source};
    ferrule_status *status =
        ferrule_tensor_adopt(layout->dtype, layout->dims, layout->rank, data, bytes, release_held, held, value);
    if (status) {
        free(held);
        return status;
    }
    *source = NULL;
    return NULL;
}

static ferrule_status *tensor_to(const fr_ort *ort, OrtValue **source, ferrule_value **value) {
    OrtTensorTypeAndShapeInfo *info;
    FERRULE_TRY(FR_ORT(ort, GetTensorTypeAndShape(*source, &info)));
    tensor_layout layout = {0};
    ferrule_status *status = read_layout(ort, info, &layout);
    ort->api->ReleaseTensorTypeAndShapeInfo(info);
    FERRULE_TRY(status);
    if (layout.dtype == FERRULE_STRING) {
        FERRULE_TRY(ferrule_tensor_create(layout.dtype, layout.dims, layout.rank, value));
        return read_strings(ort, *source, *value);
    }
    void *data;
    FERRULE_TRY(FR_ORT(ort, GetTensorMutableData(*source, &data)));
    if (!is_packed(layout.dtype)) return adopt(ort, source, &layout, data, value);
    FERRULE_TRY(ferrule_tensor_create(layout.dtype, layout.dims, layout.rank, value));
    unpack(data, *value);
    return NULL;
}

static ferrule_status *container_to(const fr_ort *ort, const OrtValue *source, ONNXType kind, ferrule_value **value) {
    size_t count;
    FERRULE_TRY(FR_ORT(ort, GetValueCount(source, &count)));
    ferrule_value **items = calloc(count, sizeof *items);
    NEED(items || !count);
    ferrule_status *status = NULL;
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
    free(items);
    return status;
}

static ferrule_status *convert(const fr_ort *ort, OrtValue **source, ferrule_value **value) {
    ONNXType kind;
    FERRULE_TRY(FR_ORT(ort, GetValueType(*source, &kind)));
    if (kind == ONNX_TYPE_TENSOR) return tensor_to(ort, source, value);
    if (kind == ONNX_TYPE_SEQUENCE || kind == ONNX_TYPE_MAP) return container_to(ort, *source, kind, value);
    return ferrule_status_format(FERRULE_UNSUPPORTED,
                                 "ONNX Runtime gave a value that is no dense tensor, sequence or map");
}

ferrule_status *fr_ort_value_to(const fr_ort *ort, OrtValue *source, ferrule_value **value) {
    *value = NULL;
    ferrule_status *status = convert(ort, &source, value);
    ort->api->ReleaseValue(source);
    if (status) {
        ferrule_value_release(*value);
        *value = NULL;
    }
    return status;
}
