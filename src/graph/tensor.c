#include "graph/tensor.h"

#include <inttypes.h>
#include <stdio.h>

typedef enum family { OTHER, FLOATING, SIGNED, UNSIGNED } family;

typedef struct dtype_info {
    const char *name, *onnx_name;
    int bits;
    family family;
} dtype_info;

static const dtype_info dtypes[FR_DTYPE_COUNT] = {
    [FERRULE_UNDEFINED] = {"undefined", "undefined", 0, OTHER},
    [FERRULE_FLOAT32] = {"float32", "float", 32, FLOATING},
    [FERRULE_UINT8] = {"uint8", "uint8", 8, UNSIGNED},
    [FERRULE_INT8] = {"int8", "int8", 8, SIGNED},
    [FERRULE_UINT16] = {"uint16", "uint16", 16, UNSIGNED},
    [FERRULE_INT16] = {"int16", "int16", 16, SIGNED},
    [FERRULE_INT32] = {"int32", "int32", 32, SIGNED},
    [FERRULE_INT64] = {"int64", "int64", 64, SIGNED},
    [FERRULE_STRING] = {"string", "string", 8 * sizeof(fr_string), OTHER},
    [FERRULE_BOOL] = {"bool", "bool", 8, OTHER},
    [FERRULE_FLOAT16] = {"float16", "float16", 16, FLOATING},
    [FERRULE_FLOAT64] = {"float64", "double", 64, FLOATING},
    [FERRULE_UINT32] = {"uint32", "uint32", 32, UNSIGNED},
    [FERRULE_UINT64] = {"uint64", "uint64", 64, UNSIGNED},
    [FERRULE_COMPLEX64] = {"complex64", "complex64", 64, OTHER},
    [FERRULE_COMPLEX128] = {"complex128", "complex128", 128, OTHER},
    [FERRULE_BFLOAT16] = {"bfloat16", "bfloat16", 16, FLOATING},
    [FERRULE_FLOAT8_E4M3FN] = {"float8_e4m3fn", "float8e4m3fn", 8, FLOATING},
    [FERRULE_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", "float8e4m3fnuz", 8, FLOATING},
    [FERRULE_FLOAT8_E5M2] = {"float8_e5m2", "float8e5m2", 8, FLOATING},
    [FERRULE_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", "float8e5m2fnuz", 8, FLOATING},
    [FERRULE_UINT4] = {"uint4", "uint4", 4, UNSIGNED},
    [FERRULE_INT4] = {"int4", "int4", 4, SIGNED},
    [FERRULE_FLOAT4_E2M1] = {"float4_e2m1fn", "float4e2m1", 4, FLOATING},
    [FERRULE_FLOAT8_E8M0] = {"float8_e8m0fnu", "float8e8m0", 8, FLOATING},
    [FERRULE_UINT2] = {"uint2", "uint2", 2, UNSIGNED},
    [FERRULE_INT2] = {"int2", "int2", 2, SIGNED},
    [FERRULE_FLOAT6_E2M3] = {"float6_e2m3fn", "float6e2m3", 6, FLOATING},
    [FERRULE_FLOAT6_E3M2] = {"float6_e3m2fn", "float6e3m2", 6, FLOATING},
};

static const dtype_info *info_of(ferrule_dtype dtype) {
    return &dtypes[(unsigned)dtype < FR_DTYPE_COUNT ? dtype : FERRULE_UNDEFINED];
}

const char *ferrule_dtype_name(ferrule_dtype dtype) {
    return info_of(dtype)->name;
}

const char *fr_dtype_onnx_name(ferrule_dtype dtype) {
    return info_of(dtype)->onnx_name;
}

size_t ferrule_dtype_size(ferrule_dtype dtype) {
    return ((size_t)info_of(dtype)->bits + 7) / 8;
}

int ferrule_dtype_bits(ferrule_dtype dtype) {
    return info_of(dtype)->bits;
}

bool fr_dtype_is_float(ferrule_dtype dtype) {
    return info_of(dtype)->family == FLOATING;
}

bool fr_dtype_is_integer(ferrule_dtype dtype) {
    return info_of(dtype)->family == SIGNED || info_of(dtype)->family == UNSIGNED;
}

bool fr_dtype_is_signed(ferrule_dtype dtype) {
    return info_of(dtype)->family == SIGNED || (fr_dtype_is_float(dtype) && dtype != FERRULE_FLOAT8_E8M0);
}

bool fr_shape_equal(const fr_shape *a, const fr_shape *b) {
    if (a->rank != b->rank) return false;
    for (int axis = 0; axis < a->rank; axis++) {
        if (a->dims[axis] != b->dims[axis]) return false;
    }
    return true;
}

bool fr_shape_is_known(const fr_shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->dims[axis] < 0) return false;
    }
    return shape->rank >= 0;
}

static fr_status rank_error(int64_t rank) {
    return fr_error(FERRULE_LIMIT_EXCEEDED, "rank %" PRId64 " is outside the limit of 0 to %d", rank, FR_MAX_RANK);
}

fr_status fr_shape_check(const fr_shape *shape) {
    if (shape->rank < 0 || shape->rank > FR_MAX_RANK) return rank_error(shape->rank);
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis];
        if (size < 0) return fr_error(FERRULE_INVALID_ARGUMENT, "axis %d has the negative size %" PRId64, axis, size);
        if (size && (__builtin_mul_overflow(count, size, &count) || count > FR_MAX_ELEMENTS)) {
            return fr_error(FERRULE_LIMIT_EXCEEDED, "shape %s is past the limit of 2^40 elements",
                            fr_shape_text(shape).chars);
        }
    }
    return NULL;
}

fr_status fr_shape_make(const int64_t *dims, size_t rank, fr_shape *shape) {
    if (rank > FR_MAX_RANK) return rank_error((int64_t)rank);
    if (rank && !dims) return fr_error(FERRULE_INVALID_ARGUMENT, "a shape of rank %zu has no sizes", rank);
    fr_shape made = {.rank = (int)rank};
    for (size_t axis = 0; axis < rank; axis++) made.dims[axis] = dims[axis];
    *shape = made;
    return fr_shape_check(shape);
}

void fr_shape_strides(const fr_shape *shape, int64_t strides[FR_MAX_RANK]) {
    int64_t stride = 1;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride *= shape->dims[axis];
    }
}

// The size that meets `axis` of a broadcast result of `rank`.
static int64_t aligned_size(const fr_shape *shape, int rank, int axis) {
    int own_axis = axis - (rank - shape->rank);
    return own_axis >= 0 ? shape->dims[own_axis] : 1;
}

fr_status fr_shape_broadcast(const fr_shape *a, const fr_shape *b, fr_shape *result) {
    int rank = a->rank > b->rank ? a->rank : b->rank;
    int64_t dims[FR_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        int64_t of_a = aligned_size(a, rank, axis), of_b = aligned_size(b, rank, axis);
        if (of_a != of_b && of_a != 1 && of_b != 1) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "shapes %s and %s do not broadcast", fr_shape_text(a).chars,
                            fr_shape_text(b).chars);
        }
        dims[axis] = of_a == 1 ? of_b : of_a;
    }
    result->rank = rank;
    for (int axis = 0; axis < rank; axis++) result->dims[axis] = dims[axis];
    return NULL;
}

void fr_broadcast_strides(const fr_shape *shape, const fr_shape *target, int64_t strides[FR_MAX_RANK]) {
    int64_t stride = 1;
    for (int axis = target->rank - 1; axis >= 0; axis--) {
        int64_t size = aligned_size(shape, target->rank, axis);
        strides[axis] = size == 1 ? 0 : stride;
        stride *= size;
    }
}

fr_shape_chars fr_shape_text(const fr_shape *shape) {
    if (shape->rank < 0 || shape->rank > FR_MAX_RANK) return (fr_shape_chars){"[...]"};
    fr_shape_chars text = {"["};
    size_t length = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        char size[24] = "?";
        if (shape->dims[axis] != FR_UNKNOWN) snprintf(size, sizeof size, "%" PRId64, shape->dims[axis]);
        length += (size_t)snprintf(text.chars + length, sizeof text.chars - length, "%s%s", axis ? ", " : "", size);
    }
    text.chars[length] = ']';
    return text;
}
