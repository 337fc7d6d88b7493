// MatMul, Gemm and Det.
#include "ops/nn/matmul.h"

#include <math.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

static fr_shape without_last(const fr_shape *shape, int axes) {
    fr_shape rest = *shape;
    rest.rank = shape->rank > axes ? shape->rank - axes : 0;
    return rest;
}

fr_status fr_matmul_sizes_of(const fr_shape *a, const fr_shape *b, fr_matmul_sizes *sizes) {
    FR_CHECK_INPUT(a->rank >= 1 && b->rank >= 1 && a->dims[a->rank - 1] == b->dims[b->rank > 1 ? b->rank - 2 : 0],
                   "cannot multiply shapes %s and %s", fr_shape_text(a).chars, fr_shape_text(b).chars);
    sizes->m = a->rank > 1 ? a->dims[a->rank - 2] : 1;
    sizes->n = b->rank > 1 ? b->dims[b->rank - 1] : 1;
    sizes->k = a->dims[a->rank - 1];
    fr_shape a_batch = without_last(a, 2), b_batch = without_last(b, 2);
    FR_TRY(fr_shape_broadcast(&a_batch, &b_batch, &sizes->batch));
    fr_broadcast_strides(&a_batch, &sizes->batch, sizes->a_strides);
    fr_broadcast_strides(&b_batch, &sizes->batch, sizes->b_strides);
    fr_shape *output = &sizes->output;
    *output = sizes->batch;
    if (a->rank > 1) output->dims[output->rank++] = sizes->m;
    if (b->rank > 1) output->dims[output->rank++] = sizes->n;
    return NULL;
}

// Points `a` and `b`, whose tensors are set, at the operands of one matmul of the batch.
static void operands_at(const fr_matmul_sizes *p, int64_t index, fr_matrix *a, fr_matrix *b) {
    *a = (fr_matrix){a->tensor, fr_strided_offset(&p->batch, p->a_strides, index) * p->m * p->k, p->m, p->k, p->k, 1};
    *b = (fr_matrix){b->tensor, fr_strided_offset(&p->batch, p->b_strides, index) * p->k * p->n, p->k, p->n, p->n, 1};
}

fr_status fr_matmul_sums(const fr_call *call, const fr_tensor *a, const fr_tensor *b, double **sums) {
    fr_matmul_sizes p;
    FR_TRY(fr_matmul_sizes_of(&a->shape, &b->shape, &p));
    double *values = fr_reals(call, a), *c = *sums = fr_zeros(call, fr_shape_count(&p.output));
    FR_NEED(values && c);
    fr_matrix left = {a}, right = {b};
    for (int64_t i = 0; i < fr_shape_count(&p.batch); i++) {
        operands_at(&p, i, &left, &right);
        fr_multiply_add(values + left.first, p.m, &right, c + i * p.m * p.n);
    }
    return NULL;
}

double fr_matmul_flops(const fr_call *call) {
    const fr_shape *a = &call->in[0]->shape;
    return 2.0 * (double)fr_shape_count(&call->out[0].shape) * (double)a->dims[a->rank - 1];
}

// The dot product in integers, which wraps on overflow.
static int64_t integer_dot(const fr_matrix *a, int64_t row, const fr_matrix *b, int64_t column) {
    uint64_t sum = 0;
    for (int64_t k = 0; k < a->columns; k++)
        sum += (uint64_t)fr_get_int(a->tensor, a->first + row * a->row_step + k * a->column_step) *
               (uint64_t)fr_get_int(b->tensor, b->first + k * b->row_step + column * b->column_step);
    return (int64_t)sum;
}

static fr_status matmul_shapes(fr_call *call) {
    fr_matmul_sizes sizes;
    FR_TRY(fr_matmul_sizes_of(&call->in[0]->shape, &call->in[1]->shape, &sizes));
    call->out[0].shape = sizes.output;
    return NULL;
}

static fr_status matmul_integers(fr_call *call) {
    fr_matmul_sizes p;
    FR_TRY(fr_matmul_sizes_of(&call->in[0]->shape, &call->in[1]->shape, &p));
    fr_matrix a = {call->in[0]}, b = {call->in[1]};
    for (int64_t i = 0; i < fr_shape_count(&p.batch); i++) {
        operands_at(&p, i, &a, &b);
        for (int64_t j = 0; j < p.m * p.n; j++)
            fr_set_int(&call->out[0], i * p.m * p.n + j, integer_dot(&a, j / p.n, &b, j % p.n));
    }
    return NULL;
}

static fr_status matmul_evaluate(fr_call *call) {
    if (fr_dtype_is_integer(call->in[0]->dtype)) return matmul_integers(call);
    double *sums = NULL;
    FR_TRY(fr_matmul_sums(call, call->in[0], call->in[1], &sums));
    fr_output_reals(call, 0, sums);
    return NULL;
}

static fr_matrix gemm_operand(const fr_call *call, int input) {
    const fr_tensor *tensor = call->in[input];
    int64_t rows = tensor->shape.dims[0], columns = tensor->shape.dims[1];
    if (ferrule_node_int(call->node, input == 0 ? "transA" : "transB", 0))
        return (fr_matrix){tensor, 0, columns, rows, 1, columns};
    return (fr_matrix){tensor, 0, rows, columns, columns, 1};
}

static fr_status gemm_shapes(fr_call *call) {
    FR_TRY(fr_input_has_rank(call, 0, 2, 2));
    FR_TRY(fr_input_has_rank(call, 1, 2, 2));
    fr_matrix a = gemm_operand(call, 0), b = gemm_operand(call, 1);
    FR_CHECK_INPUT(a.columns == b.rows, "cannot multiply shapes %s and %s",
                   fr_shape_text(&FR_SHAPE(a.rows, a.columns)).chars,
                   fr_shape_text(&FR_SHAPE(b.rows, b.columns)).chars);
    call->out[0].shape = FR_SHAPE(a.rows, b.columns);
    return fr_input_broadcasts_to(call, 2, &call->out[0].shape);
}

// Gemm on integers. It is exact where alpha and beta are 1.
static void gemm_integers(fr_call *call, double alpha, double beta) {
    fr_matrix a = gemm_operand(call, 0), b = gemm_operand(call, 1);
    const fr_tensor *c = fr_call_input(call, 2), *y = &call->out[0];
    int64_t strides[FR_MAX_RANK];
    if (c) fr_broadcast_strides(&c->shape, &y->shape, strides);
    for (int64_t i = 0; i < a.rows * b.columns; i++) {
        int64_t dot = integer_dot(&a, i / b.columns, &b, i % b.columns);
        int64_t addend = c ? fr_get_int(c, fr_strided_offset(&y->shape, strides, i)) : 0;
        if (alpha == 1 && beta == 1)
            fr_set_int(y, i, (int64_t)((uint64_t)dot + (uint64_t)addend));
        else
            fr_set_real(y, i, alpha * (double)dot + beta * (double)addend);
    }
}

static fr_status gemm_evaluate(fr_call *call) {
    double alpha = ferrule_node_float(call->node, "alpha", 1), beta = ferrule_node_float(call->node, "beta", 1);
    if (fr_dtype_is_integer(call->in[0]->dtype)) {
        gemm_integers(call, alpha, beta);
        return NULL;
    }
    fr_matrix a = gemm_operand(call, 0), b = gemm_operand(call, 1);
    double *left = fr_zeros(call, a.rows * a.columns), *y = fr_zeros(call, a.rows * b.columns);
    double *c = fr_broadcast_reals(call, fr_call_input(call, 2), &call->out[0].shape, 0);
    FR_NEED(left && y && c);
    for (int64_t i = 0; i < a.rows; i++)
        fr_load_reals(a.tensor, i * a.row_step, a.column_step, a.columns, left + i * a.columns);
    fr_multiply_add(left, a.rows, &b, y);
    // As in BLAS, a beta of 0 leaves C unread.
    for (int64_t i = 0; i < a.rows * b.columns; i++) y[i] = alpha * y[i] + (beta == 0 ? 0 : beta * c[i]);
    fr_output_reals(call, 0, y);
    return NULL;
}

static double gemm_flops(const fr_call *call) {
    return 2.0 * (double)fr_shape_count(&call->in[0]->shape) * (double)call->out[0].shape.dims[1];
}

static fr_status det_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape;
    FR_CHECK_INPUT(x->rank >= 2 && x->dims[x->rank - 1] == x->dims[x->rank - 2], "the matrices of %s are not square",
                   fr_shape_text(x).chars);
    call->out[0].shape = without_last(x, 2);
    return NULL;
}

// By elimination with partial pivoting, in place.
static double determinant(double *a, int64_t n) {
    double product = 1;
    for (int64_t k = 0; k < n; k++) {
        int64_t pivot = k;
        for (int64_t i = k + 1; i < n; i++)
            if (fabs(a[i * n + k]) > fabs(a[pivot * n + k])) pivot = i;
        if (a[pivot * n + k] == 0) return 0;
        for (int64_t j = k; j < n; j++) {
            double value = a[pivot * n + j];
            a[pivot * n + j] = a[k * n + j];
            a[k * n + j] = value;
        }
        product *= pivot == k ? a[k * n + k] : -a[k * n + k];
        for (int64_t i = k + 1; i < n; i++) {
            double factor = a[i * n + k] / a[k * n + k];
            for (int64_t j = k + 1; j < n; j++) a[i * n + j] -= factor * a[k * n + j];
        }
    }
    return product;
}

static fr_status det_evaluate(fr_call *call) {
    int64_t n = call->in[0]->shape.dims[call->in[0]->shape.rank - 1];
    double *x = fr_reals(call, call->in[0]);
    FR_NEED(x);
    for (int64_t i = 0; i < fr_shape_count(&call->out[0].shape); i++)
        fr_set_real(&call->out[0], i, determinant(x + i * n * n, n));
    return NULL;
}

#define GEMM FR_INPUTS(2, 3), .flags = FR_OP_HEAVY, .types = fr_types_all_numbers, .rows = fr_rows_gemm

FR_OPERATOR(MatMul, 1, FR_INPUTS(2, 2), .types = fr_types_all_numbers, .shapes = matmul_shapes,
            .evaluate = matmul_evaluate, .flops = fr_matmul_flops, .flags = FR_OP_HEAVY, .rows = fr_rows_matmul);
FR_OPERATOR(Gemm, 1, GEMM, .expand = fr_gemm_expand,
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT}, {"beta", ATTR_FLOAT}, {"broadcast", ATTR_SWITCH, .until = 7},
                          {"transA", ATTR_INT}, {"transB", ATTR_INT}),
            FR_HISTORY({7, FR_REDEFINED}, {11, FR_EXTENDED},
                       {29, FR_EXTENDED,
                        .old = &(fr_op){GEMM, .shapes = gemm_shapes, .evaluate = gemm_evaluate, .flops = gemm_flops}}));
FR_OPERATOR(Det, 11, FR_INPUTS(1, 1), .types = fr_types_all_floats, .shapes = det_shapes, .evaluate = det_evaluate,
            .flops = fr_matmul_flops);
