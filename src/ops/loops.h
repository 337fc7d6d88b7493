// Helpers for plain evaluation: walking tensors, and moving runs of elements of any type.
#ifndef FR_OPS_LOOPS_H
#define FR_OPS_LOOPS_H

#include <string.h>

#include "graph/element.h"

// A good length for runs that are buffered on the stack.
#define FR_RUN 256
#define FR_WALK_OPERANDS 3

// Steps an index in row-major order. After the last one it returns false, with the index back at zero.
static inline bool fr_index_next(int64_t *index, const int64_t *dims, int rank) {
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (++index[axis] < dims[axis]) return true;
        index[axis] = 0;
    }
    return false;
}

static inline int64_t fr_index_offset(const int64_t *index, const int64_t *strides, int rank) {
    int64_t offset = 0;
    for (int axis = 0; axis < rank; axis++) offset += index[axis] * strides[axis];
    return offset;
}

static inline void *fr_element_at(const fr_tensor *tensor, int64_t index) {
    return (char *)tensor->data + index * (int64_t)ferrule_dtype_size(tensor->dtype);
}

// A shape seen as [outer, size, inner] round one axis.
typedef struct fr_around {
    int64_t outer, size, inner;
} fr_around;

static inline fr_around fr_around_axis(const fr_shape *shape, int axis) {
    return (fr_around){fr_shape_span(shape, 0, axis), shape->dims[axis], fr_shape_span(shape, axis + 1, shape->rank)};
}

// Visits a shape in row-major order, a run at a time, following some operands that each have their own strides:
//
//     for (fr_walk_start(&walk, &shape, strides, 2, FR_RUN); walk.length > 0; fr_walk_next(&walk)) ...
typedef struct fr_walk {
    int64_t position, length;                                 // of the run, in a dense tensor of the shape
    int64_t offset[FR_WALK_OPERANDS], step[FR_WALK_OPERANDS]; // of the run, in each operand

    int rank, operands;
    int64_t longest_run;
    int64_t dims[FR_MAX_RANK], index[FR_MAX_RANK], strides[FR_WALK_OPERANDS][FR_MAX_RANK];
} fr_walk;

void fr_walk_start(fr_walk *walk, const fr_shape *shape, int64_t strides[][FR_MAX_RANK], int operands,
                   int64_t longest_run);
void fr_walk_next(fr_walk *walk);

// These convert as fr_get_real and its kin do. Element i of a loaded run is at first + i * step.
void fr_load_reals(const fr_tensor *tensor, int64_t first, int64_t step, int64_t count, double *values);
void fr_load_ints(const fr_tensor *tensor, int64_t first, int64_t step, int64_t count, int64_t *values);
void fr_store_reals(const fr_tensor *tensor, int64_t first, int64_t count, const double *values);
void fr_store_ints(const fr_tensor *tensor, int64_t first, int64_t count, const int64_t *values);

// Loads keys that sort as the elements do, whatever their type. The zeros are equal, and NaN comes last.
#define FR_NAN_KEY UINT64_MAX
void fr_load_order_keys(const fr_tensor *tensor, int64_t first, int64_t step, int64_t count, uint64_t *keys);

static inline void fr_copy_element(void *to, const void *from, size_t size) {
    if (size == 4)
        memcpy(to, from, 4);
    else if (size == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, size);
}

// Copies `count` elements of `size` bytes. Steps are in elements, and a `from_step` of 0 repeats one.
void fr_copy_run(void *to, int64_t to_step, const void *from, int64_t from_step, int64_t count, size_t size);
// Copies `rows` runs of `bytes` each. The pitches, in bytes, lead from one row to the next.
void fr_copy_rows(void *to, int64_t to_pitch, const void *from, int64_t from_pitch, int64_t rows, int64_t bytes);
// Fills `to`, as a dense tensor of `shape`, from elements that lie at these strides from `from`.
void fr_copy_strided(void *to, const fr_shape *shape, const void *from, const int64_t *strides, size_t size);

// Sets every element of the tensor to the one given.
static inline void fr_fill(const fr_tensor *tensor, const void *element) {
    fr_copy_run(tensor->data, 1, element, 0, fr_shape_count(&tensor->shape), ferrule_dtype_size(tensor->dtype));
}

#endif
