// MatMuls of one value by several weights, such as a layer's queries, keys and values, become one:
//
//     x @ Wq + bq, x @ Wk + bk    ->    Split(x @ [Wq Wk] + [bq bk])
#include "passes/passes.h"
#include "rewrites/patterns.h"

#define MOST_SIBLINGS 4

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
static fr_status find_and_merge(fr_graph *graph, fr_arena *arena) {
    family **families = fr_arena_alloc(arena, graph->nodes.count, sizeof *families);
    FR_NEED(families);
    bool any = false;
    for (size_t i = 0; i < graph->edges.count; i++) {
        family found = family_of(graph->edges.items[i]);
        if (found.count < 2) continue;
        FR_NEED(families[found.matmuls[0]->id] = fr_arena_copy(arena, &found, 1, sizeof found));
        any = true;
    }
    if (!any) return NULL;
    FR_TRY(fr_graph_rewrite(graph, merge, families));
    return fr_fold_constants(graph);
}

fr_status fr_merge_sibling_matmuls(fr_graph *graph) {
    fr_arena arena = {0};
    fr_status status = find_and_merge(graph, &arena);
    fr_arena_free(&arena);
    return status;
}
