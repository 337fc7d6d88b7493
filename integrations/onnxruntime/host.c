#include "host.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MESSAGE_SIZE 4096

_Thread_local const OrtApi *ep_ort;

// A message may hold names from the model. Ferrule escapes the message of a status, so that none can forge a line.
static void format_escaped(char *message, size_t size, const char *format, va_list arguments) {
    vsnprintf(message, size, format, arguments);
    ferrule_status *escaped = ferrule_status_create(FERRULE_BACKEND_ERROR, message);
    snprintf(message, size, "%s", ferrule_status_message(escaped));
    ferrule_status_free(escaped);
}

OrtStatus *ep_error(OrtErrorCode code, const char *format, ...) {
    char message[MESSAGE_SIZE] = "Ferrule: ";
    size_t start = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    format_escaped(message + start, sizeof message - start, format, arguments);
    va_end(arguments);
    return ep_ort->CreateStatus(code, message);
}

static OrtErrorCode host_code(ferrule_code code) {
    switch (code) {
    case FERRULE_INVALID_ARGUMENT: return ORT_INVALID_ARGUMENT;
    case FERRULE_INVALID_MODEL: return ORT_INVALID_GRAPH;
    case FERRULE_UNSUPPORTED:
    case FERRULE_LIMIT_EXCEEDED: return ORT_NOT_IMPLEMENTED;
    default: return ORT_FAIL;
    }
}

OrtStatus *ep_status(ferrule_status *status) {
    if (!status) return NULL;
    OrtStatus *error = ep_error(host_code(ferrule_status_code(status)), "%s", ferrule_status_message(status));
    ferrule_status_free(status);
    return error;
}

void ep_log(const OrtLogger *logger, const char *format, ...) {
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    format_escaped(message, sizeof message, format, arguments);
    va_end(arguments);
    ep_ort->ReleaseStatus(ep_ort->Logger_LogMessage(logger, ORT_LOGGING_LEVEL_INFO, message, "ferrule", 0, EP_NAME));
}

// ---- Arenas ----

union ep_block {
    union ep_block *older;
    max_align_t alignment;
};

void *ep_alloc(ep_arena *arena, size_t count, size_t size) {
    union ep_block *block = count <= SIZE_MAX / 2 / size ? calloc(1, sizeof *block + count * size) : NULL;
    if (!block) return NULL;
    block->older = arena->newest;
    arena->newest = block;
    return block + 1;
}

void ep_arena_free(ep_arena *arena) {
    while (arena->newest) {
        union ep_block *block = arena->newest;
        arena->newest = block->older;
        free(block);
    }
}

// ---- Tensors ----

// The host has ONNX's numbers up to float4, and then numbers types in the order in which it gained them.
static ferrule_dtype dtype_of(ONNXTensorElementDataType type) {
    static const ferrule_dtype later[] = {FERRULE_UINT2, FERRULE_INT2, FERRULE_FLOAT8_E8M0};
    if ((unsigned)type <= FERRULE_FLOAT4_E2M1) return (ferrule_dtype)type;
    size_t place = (unsigned)type - FERRULE_FLOAT4_E2M1 - 1;
    return place < sizeof later / sizeof *later ? later[place] : FERRULE_UNDEFINED;
}

OrtStatus *ep_shape_read(const OrtTensorTypeAndShapeInfo *info, ferrule_dtype *dtype, ep_shape *shape) {
    ONNXTensorElementDataType type;
    EP_TRY(ep_ort->GetTensorElementType(info, &type));
    *dtype = dtype_of(type);
    EP_TRY(ep_ort->GetDimensionsCount(info, &shape->rank));
    if (shape->rank > FERRULE_MAX_RANK) {
        return ep_error(ORT_NOT_IMPLEMENTED, "a tensor's rank of %zu is past the limit of %d", shape->rank,
                        FERRULE_MAX_RANK);
    }
    return ep_ort->GetDimensions(info, shape->dims, shape->rank);
}

OrtStatus *ep_tensor_read(const OrtValue *value, ep_tensor *tensor) {
    OrtTensorTypeAndShapeInfo *info;
    EP_TRY(ep_ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = ep_shape_read(info, &tensor->dtype, &tensor->shape);
    ep_ort->ReleaseTensorTypeAndShapeInfo(info);
    EP_TRY(status);
    if (tensor->dtype == FERRULE_STRING) return ep_error(ORT_NOT_IMPLEMENTED, "a tensor holds strings");
    if (!tensor->dtype) return ep_error(ORT_NOT_IMPLEMENTED, "a tensor has an element type that is not known");
    EP_TRY(ep_ort->GetTensorSizeInBytes(value, &tensor->bytes));
    return ep_ort->GetTensorData(value, &tensor->data);
}
