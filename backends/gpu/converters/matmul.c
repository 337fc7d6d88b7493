// MatMul and Gemm. Their operands are read where they lie, with any strides.
#include "ops/nn/matmul.h"
#include "gpu/converters/gemm.h"
#include "gpu/library.h"
#include "passes/passes.h"

static const int swapped[] = {1, 0};

typedef struct operand {
    gpu_expression *elements; // a buffer, or a buffer times a constant
    gpu_view view;            // the batch's axes, then the rows and the columns
    bool is_scaled;
} operand;

// A value that is only scaled, as attention's queries are, is scaled as it is loaded. Scaling the result instead would
// let a sum overflow or underflow where the graph's does not.
static operand read_operand(gpu_lowering *lowering, const fr_edge *edge, const fr_shape *shape) {
    gpu_expression *value = fr_gpu_value(lowering, edge);
    gpu_expression *inner = value->role == GPU_ROLE_SCALED && !lowering->status ? fr_gpu_operand_at(value, 0) : NULL;
    operand result = {.is_scaled = inner && (inner->kind == GPU_MEMORY || inner->kind == GPU_VIEW)};
    double scale = value->number;
    result.elements = fr_gpu_strided(result.is_scaled ? inner : value, shape, &result.view);
    if (result.is_scaled)
        result.elements = fr_gpu_combine(FR_MUL, result.elements, fr_gpu_number(result.elements, scale));
    return result;
}

// A matrix of weights on the right is kept with each column contiguous, which suits one row as well as many. If it was
// folded from a transposition it is so already, and the device may have it for another use.
static operand read_right(gpu_lowering *lowering, const fr_edge *edge, const fr_shape *shape) {
    if (!edge->weight || edge->shape.rank != 2 || fr_shape_count(shape) <= FR_SMALL_ELEMENTS ||
        fr_key_equal(edge->weight->key, (fr_key){0}))
        return read_operand(lowering, edge, shape);
    const fr_node *fold = fr_folded_from(edge);
    int axes[FR_MAX_RANK] = {0};
    if (fr_node_is(fold, OP_Transpose)) fr_gpu_try(lowering, fr_permutation_of(fold, 2, axes));
    gpu_expression *columns = axes[0] == 1 ? fr_gpu_constant(lowering, fold->inputs[0]->weight, false)
                                           : fr_gpu_constant(lowering, edge->weight, true);
    return (operand){columns, {.shape = *shape, .strides = {1, shape->dims[0]}, .buffer = columns->buffer}};
}

static bool describe(const gpu_view *view, gpu_matrix *matrix, gpu_reference *reference) {
    int last = view->shape.rank - 1;
    *reference = (gpu_reference){view->buffer, (size_t)view->offset * sizeof(float)};
    size_t bits = reference->offset | GPU_ALIGNMENT;
    matrix->alignment = (int)(bits & -bits);
    matrix->transposed = view->shape.dims[last] > 1 && view->strides[last] != 1;
    int inner = last - matrix->transposed, outer = last - !matrix->transposed;
    int64_t length = view->shape.dims[inner];
    matrix->leading = view->shape.dims[outer] > 1 ? view->strides[outer] : length;
    return (length == 1 || view->strides[inner] == 1) && matrix->leading >= length &&
           fr_view_merge(view, 0, last - 1, &matrix->batch_stride) && matrix->batch_stride >= 0;
}

static gpu_expression *multiply(gpu_lowering *lowering, gpu_matrices m, operand left, operand right) {
    int rank = left.view.shape.rank;
    int64_t stride;
    gpu_view tall;
    if (m.batch > 1 && fr_view_merge(&right.view, 0, rank - 2, &stride) && !stride &&
        fr_view_reshape(&left.view, &FR_SHAPE(m.batch * m.rows, m.depth), &tall)) {
        left.view = tall;
        right.view = (gpu_view){.shape = FR_SHAPE(m.depth, m.columns),
                                .strides = {right.view.strides[rank - 2], right.view.strides[rank - 1]},
                                .buffer = right.view.buffer,
                                .offset = right.view.offset};
        m.rows *= m.batch;
        m.batch = 1;
    }
    m.left = fr_gpu_stack(left.elements, &left.view);
    m.right = fr_gpu_stack(right.elements, &right.view);
    gpu_expression *y = fr_gpu_multiply(lowering, &m);
    gpu_library_call call = {.gemm = {m.batch, m.rows, m.columns, m.depth, .alpha = m.alpha},
                             .bias = {.shape = FR_SHAPE(m.batch * m.rows, m.columns), .strides = {0, 1}}};
    if (y->matrices && !left.is_scaled && !right.is_scaled && describe(&left.view, &call.gemm.a, &call.a) &&
        describe(&right.view, &call.gemm.b, &call.b))
        y->library = fr_gpu_keep(lowering, &call, sizeof call);
    return y;
}

// The first axes of `batch`, and then two more.
static fr_shape stacked(fr_shape batch, int rank, int64_t rows, int64_t columns) {
    batch.rank = rank + 2;
    batch.dims[rank] = rows;
    batch.dims[rank + 1] = columns;
    return batch;
}

static fr_status convert_matmul(void *lowering, const fr_node *node) {
    const fr_edge *a = node->inputs[0], *b = node->inputs[1], *output = node->outputs[0];
    fr_matmul_sizes p;
    FR_TRY(fr_matmul_sizes_of(&a->shape, &b->shape, &p));
    if (!p.k) {
        fr_gpu_bind(lowering, output, fr_gpu_fill(lowering, FERRULE_FLOAT32, 0, fr_shape_count(&output->shape)));
        return NULL;
    }
    gpu_matrices m = {fr_shape_count(&p.batch), p.m, p.n, p.k, .alpha = 1};
    fr_shape own = stacked(b->shape, (int)fr_max(b->shape.rank - 2, 0), p.k, p.n);
    fr_shape whole = stacked(p.batch, p.batch.rank, p.k, p.n);
    operand right = read_right(lowering, b, &own);
    right.view = fr_view_broadcast(&right.view, &whole);
    m.right = fr_gpu_stack(right.elements, &right.view);
    gpu_expression *y = fr_gpu_attention(fr_gpu_value(lowering, a), &m);
    if (!y) {
        own = stacked(a->shape, (int)fr_max(a->shape.rank - 2, 0), p.m, p.k);
        whole = stacked(p.batch, p.batch.rank, p.m, p.k);
        operand left = read_operand(lowering, a, &own);
        left.view = fr_view_broadcast(&left.view, &whole);
        y = multiply(lowering, m, left, right);
    }
    fr_gpu_bind(lowering, output, y);
    return NULL;
}

const ferrule_converter fr_gpu_matmul = {GPU_CONVERTER(GPU_FLOATS, convert_matmul), .ops = FR_OPS(MatMul)};

static fr_status convert_gemm(void *lowering, const fr_node *node) {
    const fr_edge *a = node->inputs[0], *b = node->inputs[1];
    const fr_shape *shape = &node->outputs[0]->shape;
    bool turns_a = ferrule_node_int(node, "transA", 0), turns_b = ferrule_node_int(node, "transB", 0);
    gpu_matrices m = {1, shape->dims[0], shape->dims[1], a->shape.dims[!turns_a],
                      .alpha = ferrule_node_float(node, "alpha", 1)};
    gpu_expression *y = fr_gpu_fill(lowering, FERRULE_FLOAT32, 0, m.rows * m.columns);
    if (m.depth) {
        operand left = read_operand(lowering, a, &a->shape);
        operand right = (turns_b ? read_operand : read_right)(lowering, b, &b->shape);
        if (turns_a) left.view = fr_view_permute(&left.view, swapped);
        if (turns_b) right.view = fr_view_permute(&right.view, swapped);
        y = multiply(lowering, m, left, right);
    }
    float beta = ferrule_node_float(node, "beta", 1);
    gpu_expression *addend = beta == 0 ? NULL : fr_gpu_value_as(lowering, fr_node_input(node, 2), shape);
    if (addend && beta != 1) addend = fr_gpu_combine(FR_MUL, addend, fr_gpu_number(addend, beta));
    fr_gpu_bind(lowering, node->outputs[0], addend ? fr_gpu_combine(FR_ADD, y, addend) : y);
    return NULL;
}

const ferrule_converter fr_gpu_gemm = {GPU_CONVERTER(GPU_FLOATS, convert_gemm), .ops = FR_OPS(Gemm)};
