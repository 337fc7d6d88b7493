// MatMuls of one value by several weights, such as a layer's queries, keys and values, become one:
//
//     x @ Wq + bq, x @ Wk + bk    ->    Split(x @ [Wq Wk] + [bq bk])
#include "passes/passes.h"
#include "rewrites/patterns.h"

#define MOST_SIBLINGS 4
// Beside a larger layer's products, rounding its input three times costs next to nothing.
#define MOST_PROJECTION_WEIGHTS (1 << 18)

typedef struct family {
    int count;
    fr_node *matmuls[MOST_SIBLINGS];
    fr_node *sums[MOST_SIBLINGS]; // that add their biases; NULL for one that has none
} family;

// A weight that something else reads would be in memory twice.
static bool is_private_matrix(const fr_edge *edge) {
    return edge->weight && edge->use_count == 1 && edge->type.dtype == FERRULE_FLOAT32 && edge->shape.rank == 2 &&
           fr_shape_count(&edge->shape) > FR_SMALL_ELEMENTS;
}

static fr_edge *bias_of(const fr_node *sum) {
    return sum->inputs[sum->inputs[1]->weight != NULL];
}

static fr_node *sum_after(const fr_node *matmul) {
    const fr_edge *result = matmul->outputs[0];
    fr_node *sum = result->use_count == 1 && !result->is_output ? result->uses[0] : NULL;
    if (!fr_is_plain(sum, OP_Add)) return NULL;
    const fr_edge *bias = bias_of(sum);
    return bias->weight && bias->shape.rank == 1 && bias->shape.dims[0] == matmul->inputs[1]->shape.dims[1] ? sum
                                                                                                            : NULL;
}

static family family_of(const fr_edge *edge) {
    family found = {0};
    for (int use = 0; use < edge->use_count && found.count < MOST_SIBLINGS; use++) {
        fr_node *reader = edge->uses[use];
        if (!fr_is_plain(reader, OP_MatMul) || reader->inputs[0] != edge || !is_private_matrix(reader->inputs[1]))
            continue;
        if (found.count && reader->inputs[1]->shape.dims[0] != found.matmuls[0]->inputs[1]->shape.dims[0]) continue;
        found.matmuls[found.count] = reader;
        found.sums[found.count++] = sum_after(reader);
    }
    return found;
}

static fr_edge *emit_zeros(fr_builder *builder, int64_t count) {
    fr_tensor zeros = {FERRULE_FLOAT32, {1, {count}}, fr_alloc((size_t)count, sizeof(float))};
    fr_builder_need(builder, zeros.data);
    fr_edge *edge = fr_emit_constant(builder, &zeros);
    fr_free(zeros.data);
    return edge;
}

static fr_status merge(fr_builder *builder, fr_node *node, void *context) {
    family *const *families = context;
    const family *siblings = families[node->id];
    if (!siblings) return NULL;
    fr_edge *weights[MOST_SIBLINGS] = {0}, *biases[MOST_SIBLINGS] = {0};
    int64_t widths[MOST_SIBLINGS];
    bool any_bias = false;
    for (int i = 0; i < siblings->count; i++) {
        weights[i] = siblings->matmuls[i]->inputs[1];
        builder->choice = fr_stricter_choice(builder->choice, siblings->matmuls[i]->choice);
        widths[i] = weights[i]->shape.dims[1];
        biases[i] = siblings->sums[i] ? bias_of(siblings->sums[i]) : emit_zeros(builder, widths[i]);
        any_bias |= siblings->sums[i] != NULL;
    }
    fr_edge *whole =
        FR_EMIT(builder, OP_MatMul, node->inputs[0], fr_emit_concat(builder, -1, weights, siblings->count));
    if (any_bias) whole = FR_EMIT(builder, OP_Add, whole, fr_emit_concat(builder, -1, biases, siblings->count));
    fr_edge *inputs[] = {whole, fr_emit_ints(builder, widths, (size_t)siblings->count)};
    fr_with_int(builder, "axis", -1);
    const fr_node *split = fr_emit_node(builder, OP_Split, inputs, 2, siblings->count);
    for (int i = 0; split && i < siblings->count; i++)
        fr_emit_result(builder, siblings->sums[i] ? siblings->sums[i] : siblings->matmuls[i], 0, split->outputs[i]);
    return NULL;
}

// `families` are by the id of their first matmul.
static fr_status find_and_merge(fr_graph *graph, bool (*is_wanted)(const family *), fr_arena *arena) {
    family **families = fr_arena_alloc(arena, graph->nodes.count, sizeof *families);
    FR_NEED(families);
    bool any = false;
    for (size_t i = 0; i < graph->edges.count; i++) {
        family found = family_of(graph->edges.items[i]);
        if (!is_wanted(&found)) continue;
        FR_NEED(families[found.matmuls[0]->id] = fr_arena_copy(arena, &found, 1, sizeof found));
        any = true;
    }
    if (!any) return NULL;
    FR_TRY(fr_graph_rewrite(graph, merge, families));
    return fr_fold_constants(graph);
}

static fr_status merge_families(fr_graph *graph, bool (*is_wanted)(const family *)) {
    fr_arena arena = {0};
    fr_status status = find_and_merge(graph, is_wanted, &arena);
    fr_arena_free(&arena);
    return status;
}

static bool has_several(const family *siblings) {
    return siblings->count > 1;
}

fr_status fr_merge_sibling_matmuls(fr_graph *graph) {
    return merge_families(graph, has_several);
}

// ---- Queries, keys and values in int8 ----

// Such a result has no activation or residual that its own layer could have applied.
static bool is_cut_into_heads(const fr_edge *result) {
    for (int i = 0; i < result->use_count; i++)
        if (!fr_node_is(result->uses[i], OP_Reshape) && !fr_node_is(result->uses[i], OP_Shape)) return false;
    return !result->is_output;
}

static bool are_int8_projections(const family *siblings) {
    if (siblings->count != 3) return false;
    for (int i = 0; i < siblings->count; i++) {
        const fr_node *matmul = siblings->matmuls[i];
        if (matmul->choice.precision != FR_PRECISION_INT8 ||
            fr_shape_count(&matmul->inputs[1]->shape) > MOST_PROJECTION_WEIGHTS ||
            !is_cut_into_heads((siblings->sums[i] ? siblings->sums[i] : matmul)->outputs[0]))
            return false;
    }
    return true;
}

static bool are_equal_int8_projections(const family *siblings) {
    for (int i = 1; i < siblings->count; i++)
        if (!fr_shape_equal(&siblings->matmuls[i]->inputs[1]->shape, &siblings->matmuls[0]->inputs[1]->shape))
            return false;
    return are_int8_projections(siblings);
}

// A search chooses projections of one shape together, but must time the others apart. So those are merged only under
// the option, which just its last trial has.
fr_status fr_merge_int8_projections(fr_graph *graph, const fr_rewrite_context *context) {
    if (context->option == FR_PRECISION_INT8) return merge_families(graph, are_int8_projections);
    for (size_t i = 0; i < graph->nodes.count; i++)
        if (graph->nodes.items[i]->choice.precision == FR_PRECISION_INT8)
            return merge_families(graph, are_equal_int8_projections);
    return NULL;
}
