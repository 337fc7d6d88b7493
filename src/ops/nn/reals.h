// Arithmetic in double on tensors of any real type. Allocations are in the call's scratch; NULL is out of memory.
#ifndef FR_OPS_NN_REALS_H
#define FR_OPS_NN_REALS_H

#include "ops/loops.h"
#include "ops/op.h"

double *fr_zeros(const fr_call *call, int64_t count);
// A copy of all the elements.
double *fr_reals(const fr_call *call, const fr_tensor *tensor);
// A copy of an input, or `count` zeros if it is left out.
double *fr_reals_or_zeros(const fr_call *call, int input, int64_t count);
// The tensor broadcast to `shape`, or `otherwise` throughout if it is NULL.
double *fr_broadcast_reals(const fr_call *call, const fr_tensor *tensor, const fr_shape *shape, double otherwise);
// Fills an output, unless it is left out.
void fr_output_reals(const fr_call *call, int output, const double *values);

// The offset, by `strides`, of the element whose row-major index in `shape` is `index`.
int64_t fr_strided_offset(const fr_shape *shape, const int64_t *strides, int64_t index);

// Part of a tensor, seen as a matrix.
typedef struct fr_matrix {
    const fr_tensor *tensor;
    int64_t first, rows, columns, row_step, column_step;
} fr_matrix;

// c += a b, where `a` and `c` are dense with `rows` rows.
void fr_multiply_add(const double *a, int64_t rows, const fr_matrix *b, double *c);

#endif
