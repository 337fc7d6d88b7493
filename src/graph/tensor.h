// Element types, shapes, and tensors as plain views of memory.
#ifndef FR_GRAPH_TENSOR_H
#define FR_GRAPH_TENSOR_H

#include "base/status.h"
#include "ferrule/backend.h"

#define FR_MAX_RANK FERRULE_MAX_RANK
#define FR_UNKNOWN (-1) // a rank or a size, in hints only
// The product of a tensor's non-zero sizes is at most this, so that arithmetic on them cannot overflow.
#define FR_MAX_ELEMENTS (INT64_C(1) << 40)
#define FR_DTYPE_COUNT 29

typedef ferrule_shape fr_shape;

// An element of a string tensor. NULL bytes are the empty string.
typedef ferrule_string fr_string;

typedef ferrule_view fr_tensor;

bool fr_dtype_is_float(ferrule_dtype dtype);   // of any width
bool fr_dtype_is_integer(ferrule_dtype dtype); // not bool
bool fr_dtype_is_signed(ferrule_dtype dtype);
int fr_dtype_bits(ferrule_dtype dtype);
// Returns the name that NumPy or ml_dtypes uses, such as "float32" or "float64".
const char *fr_dtype_numpy_name(ferrule_dtype dtype);
// Returns the name that ONNX uses, such as "float" or "double".
const char *fr_dtype_onnx_name(ferrule_dtype dtype);

// The product of dims[from] to dims[to - 1].
static inline int64_t fr_shape_span(const fr_shape *shape, int from, int to) {
    int64_t count = 1;
    for (int axis = from; axis < to; axis++) count *= shape->dims[axis];
    return count;
}

static inline int64_t fr_shape_count(const fr_shape *shape) {
    return fr_shape_span(shape, 0, shape->rank);
}

static inline size_t fr_tensor_bytes(const fr_tensor *tensor) {
    return (size_t)fr_shape_count(&tensor->shape) * ferrule_dtype_size(tensor->dtype);
}

bool fr_shape_equal(const fr_shape *a, const fr_shape *b);
// Whether the rank and every size are known.
bool fr_shape_is_known(const fr_shape *shape);
// Refuses negative sizes and shapes past the limits.
fr_status fr_shape_check(const fr_shape *shape);
// Makes a shape from the sizes, and checks it with fr_shape_check.
fr_status fr_shape_make(const int64_t *dims, size_t rank, fr_shape *shape);
// Row-major strides, in elements.
void fr_shape_strides(const fr_shape *shape, int64_t strides[FR_MAX_RANK]);
// Broadcasts two shapes by NumPy's rule. `result` may be one of the operands.
fr_status fr_shape_broadcast(const fr_shape *a, const fr_shape *b, fr_shape *result);
// The strides that read `shape` as if broadcast to `target`: one for each axis of `target`, 0 where it repeats.
void fr_broadcast_strides(const fr_shape *shape, const fr_shape *target, int64_t strides[FR_MAX_RANK]);

// For messages: fr_shape_text(&shape).chars is "[1, ?, 224]", and lasts to the end of the full expression.
typedef struct fr_shape_chars {
    char chars[FR_MAX_RANK * 22 + 4];
} fr_shape_chars;
fr_shape_chars fr_shape_text(const fr_shape *shape);

#endif
