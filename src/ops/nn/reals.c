#include "ops/nn/reals.h"

#include "base/numbers.h"

// The matmul takes one block of its right operand at a time, so that the block stays in the L1 cache and a row's sums
// stay in registers.
enum { BLOCK_ROWS = 128, BLOCK_COLUMNS = 16 };

double *fr_zeros(const fr_call *call, int64_t count) {
    return fr_arena_alloc(call->scratch, count, sizeof(double));
}

double *fr_reals(const fr_call *call, const fr_tensor *tensor) {
    int64_t count = fr_shape_count(&tensor->shape);
    double *values = fr_zeros(call, count);
    if (values) fr_load_reals(tensor, 0, 1, count, values);
    return values;
}

double *fr_reals_or_zeros(const fr_call *call, int input, int64_t count) {
    return fr_call_input(call, input) ? fr_reals(call, call->in[input]) : fr_zeros(call, count);
}

double *fr_broadcast_reals(const fr_call *call, const fr_tensor *tensor, const fr_shape *shape, double otherwise) {
    int64_t count = fr_shape_count(shape), strides[FR_MAX_RANK];
    double *values = fr_zeros(call, count);
    if (!values) return NULL;
    if (!tensor) {
        for (int64_t i = 0; i < count; i++) values[i] = otherwise;
        return values;
    }
    fr_broadcast_strides(&tensor->shape, shape, strides);
    int64_t width = shape->rank ? shape->dims[shape->rank - 1] : 1, step = shape->rank ? strides[shape->rank - 1] : 0;
    for (int64_t i = 0; i < count; i += width)
        fr_load_reals(tensor, fr_strided_offset(shape, strides, i), step, width, values + i);
    return values;
}

void fr_output_reals(const fr_call *call, int output, const double *values) {
    if (!fr_node_output(call->node, output)) return;
    fr_store_reals(&call->out[output], 0, fr_shape_count(&call->out[output].shape), values);
}

int64_t fr_strided_offset(const fr_shape *shape, const int64_t *strides, int64_t index) {
    int64_t offset = 0;
    for (int axis = shape->rank - 1; axis >= 0 && index; axis--) {
        offset += index % shape->dims[axis] * strides[axis];
        index /= shape->dims[axis];
    }
    return offset;
}

static void add_row_product(const double *a, int64_t depth, const double *block, int64_t width, double *c) {
    double sums[BLOCK_COLUMNS] = {0};
    for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 16
        for (int j = 0; j < BLOCK_COLUMNS; j++) sums[j] += a[k] * block[k * BLOCK_COLUMNS + j];
    for (int64_t j = 0; j < width; j++) c[j] += sums[j];
}

void fr_multiply_add(const double *a, int64_t rows, const fr_matrix *b, double *c) {
    double block[BLOCK_ROWS * BLOCK_COLUMNS];
    for (int64_t top = 0; top < b->rows; top += BLOCK_ROWS) {
        for (int64_t left = 0; left < b->columns; left += BLOCK_COLUMNS) {
            int64_t depth = fr_min(BLOCK_ROWS, b->rows - top), width = fr_min(BLOCK_COLUMNS, b->columns - left);
            for (int64_t k = 0; k < depth; k++) {
                double *line = block + k * BLOCK_COLUMNS;
                int64_t first = b->first + (top + k) * b->row_step + left * b->column_step;
                fr_load_reals(b->tensor, first, b->column_step, width, line);
                for (int64_t j = width; j < BLOCK_COLUMNS; j++) line[j] = 0;
            }
            for (int64_t i = 0; i < rows; i++)
                add_row_product(a + i * b->rows + top, depth, block, width, c + i * b->columns + left);
        }
    }
}
