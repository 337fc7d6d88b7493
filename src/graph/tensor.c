#include "graph/tensor.h"

#include <inttypes.h>
#include <stdio.h>

const char *ferrule_dtype_name(ferrule_dtype dtype) {
    return fr_dtype_numpy_name(dtype);
}

size_t ferrule_dtype_size(ferrule_dtype dtype) {
    return ((size_t)fr_dtype_bits(dtype) + 7) / 8;
}

int ferrule_dtype_bits(ferrule_dtype dtype) {
    return fr_dtype_bits(dtype);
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

// Returns the size of `shape` that lines up with `axis` of a broadcast result of rank `rank`, or 1 if none does.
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
