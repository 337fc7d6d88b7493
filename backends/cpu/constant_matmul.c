// A matmul of two constants, such as the projection of a table of relative positions, can be too large for the general
// constant folder. It becomes a weight that the fast GEMM computes when it is first read.
#include "cpu/constant_matmul.h"
#include "base/float_mode.h"
#include "base/numbers.h"
#include "cpu/matrix.h"

// Limits relative to the number of elements in the operands: on the result's elements, and on the multiply-adds.
#define GROWTH 4
#define WORK_PER_ELEMENT 2048

typedef struct constant_matmul {
    const fr_weight *left, *right;
    bool transposed; // the right operand is stored as [N, K]
    int64_t M;
    cpu_matrix layout;
} constant_matmul;

static fr_status multiply(const constant_matmul *how, const float *left, const float *right, float *result) {
    cpu_matrix matrix = how->layout;
    void *panels = fr_alloc_aligned(fr_cpu_matrix_bytes(&matrix));
    FR_NEED(matrix.panels = panels);
    int64_t count = fr_cpu_panel_count(&matrix);
    for (int64_t i = 0; i < count; i++)
        fr_cpu_pack_panel(&matrix, i, right, how->transposed ? 1 : matrix.N, how->transposed ? matrix.K : 1, NULL,
                          panels);
    cpu_gemm folded = {.M = how->M, .a = left, .a_stride = matrix.K, .c = result, .c_stride = matrix.N};
    fr_cpu_gemm_panels(&folded, &matrix, 0, count);
    fr_free(panels);
    return NULL;
}

static fr_status compute_matmul(const fr_weight *weight, void *elements) {
    const constant_matmul *how = weight->origin;
    ferrule_value *left = NULL, *right = NULL;
    fr_status status = ferrule_weight_load(how->left, &left);
    if (!status) status = ferrule_weight_load(how->right, &right);
    fr_float_mode callers = fr_float_mode_enter(); // any thread may be the first to read the weight
    if (!status) status = multiply(how, left->tensor.data, right->tensor.data, elements);
    fr_float_mode_set(callers);
    ferrule_value_release(left);
    ferrule_value_release(right);
    return status;
}

// A folded matmul is never an operand of another. Its result is not kept, so it would be computed many times.
static bool is_operand(const fr_edge *edge) {
    return edge->weight && edge->weight->compute != compute_matmul && edge->type.dtype == FERRULE_FLOAT32 &&
           edge->shape.rank >= 2 && fr_shape_count(&edge->shape) > 0;
}

static bool is_simple_gemm(const fr_node *node) {
    return fr_node_is(node, OP_Gemm) && node->inputs[0]->shape.rank == 2 && !ferrule_node_int(node, "transA", 0) &&
           ferrule_node_float(node, "alpha", 1) == 1 && ferrule_node_float(node, "beta", 1) == 1;
}

// Whether the node should be folded. If so, fills in `how` and the result's shape.
static bool plan_matmul(const fr_node *node, const cpu_target *target, constant_matmul *how, fr_shape *shape) {
    if (!fr_node_is(node, OP_MatMul) && !is_simple_gemm(node)) return false;
    const fr_edge *a = node->inputs[0], *b = node->inputs[1], *term = fr_node_input(node, 2);
    if (!is_operand(a) || !is_operand(b) || b->shape.rank != 2) return false;
    bool transposed = fr_node_is(node, OP_Gemm) && ferrule_node_int(node, "transB", 0);
    int64_t K = b->shape.dims[transposed], N = b->shape.dims[!transposed];
    if (a->shape.dims[a->shape.rank - 1] != K) return false;
    if (term && !(term->weight && term->shape.rank == 1 && term->shape.dims[0] == N)) return false;
    *how = (constant_matmul){a->weight, b->weight, transposed, fr_shape_count(&a->shape) / K,
                             fr_cpu_matrix_layout(target, K, N)};
    *shape = a->shape;
    shape->dims[shape->rank - 1] = N;
    double operands = (double)(fr_shape_count(&a->shape) + fr_shape_count(&b->shape));
    double results = (double)how->M * (double)N;
    return results > FR_SMALL_ELEMENTS && results <= GROWTH * operands &&
           results * (double)K <= WORK_PER_ELEMENT * operands;
}

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    const cpu_target *target = context;
    constant_matmul how;
    fr_weight folded = {.tensor.dtype = FERRULE_FLOAT32, .compute = compute_matmul};
    if (!node->op || !fr_node_output(node, 0) || !plan_matmul(node, target, &how, &folded.tensor.shape)) return NULL;
    fr_arena *arena = &builder->graph->arena;
    folded.key = fr_key_join(fr_key_string(fr_node_key(node), "matmul"), target->layout_key);
    FR_NEED(folded.origin = fr_arena_copy(arena, &how, 1, sizeof how));
    const fr_weight *weight = fr_arena_copy(arena, &folded, 1, sizeof folded);
    fr_edge *result = weight ? fr_graph_add_constant(builder->graph, node->outputs[0]->name, weight) : NULL;
    FR_NEED(result);
    fr_emit_result(builder, node, 0,
                   fr_node_input(node, 2) ? FR_EMIT(builder, OP_Add, result, node->inputs[2]) : result);
    return NULL;
}

// The readers of a folded matmul are not folded in turn, since each would compute all of it again.
fr_status fr_cpu_fold_constant_matmuls(fr_graph *segment, const cpu_target *target) {
    return fr_graph_rewrite(segment, visit, (void *)target);
}
