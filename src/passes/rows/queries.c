// The query side of ferrule.Attention. Each query is answered apart from the others, though its position may matter.
#include "ops/nn/inner_attention.h"
#include "passes/exact_shapes.h"
#include "passes/rows/passage.h"

// A mask from a prelude changes its shape from run to run, so it cannot be cut.
static bool may_vary(const fr_node *node, int input, const fr_planning *planning) {
    const fr_edge *edge = fr_node_input(node, input);
    return input != FR_ATTENTION_Q && edge && planning->has_prelude && !edge->producer && !edge->weight;
}

// With a prelude, what was assumed is held against the number of queries in each run.
static bool positions_matter(const fr_node *node, const fr_attention_parameters *p, const fr_planning *planning) {
    return p->causal || p->window || p->skipped_queries || fr_node_input(node, FR_ATTENTION_COS) ||
           fr_node_input(node, FR_ATTENTION_TOTAL) || may_vary(node, FR_ATTENTION_MASK, planning) ||
           may_vary(node, FR_ATTENTION_BIAS, planning) ||
           (planning->has_prelude && fr_node_input(node, FR_ATTENTION_ASSUMED));
}

static bool is_the_last_rows(const fr_selection *selection) {
    const fr_positions *fixed = &selection->fixed;
    return !selection->lookup_count && !fixed->list && fixed->step == 1 &&
           fixed->start + fixed->count == selection->size;
}

// Queries are along the second last axis of Q, Y and the masks.
static bool has_queries(const fr_edge *edge, int64_t count) {
    return edge && edge->shape.rank >= 2 && edge->shape.dims[edge->shape.rank - 2] == count;
}

static int64_t width_of(const fr_edge *edge) {
    return edge->shape.dims[edge->shape.rank - 1];
}

bool fr_find_query_passage(const fr_node *node, const fr_selection *selection, int64_t stride,
                           const fr_planning *planning, int64_t *strides) {
    const fr_edge *y = node->outputs[FR_ATTENTION_Y];
    fr_attention_parameters p = fr_attention_parameters_of(node);
    if (!has_queries(y, selection->size) || stride != width_of(y)) return false;
    if (positions_matter(node, &p, planning) && !is_the_last_rows(selection)) return false;
    const int inputs[] = {FR_ATTENTION_Q, FR_ATTENTION_MASK, FR_ATTENTION_BIAS};
    for (size_t i = p.packed; i < FR_COUNT_OF(inputs); i++) {
        const fr_edge *edge = fr_node_input(node, inputs[i]);
        if (!has_queries(edge, selection->size) || may_vary(node, inputs[i], planning)) continue;
        if (!fr_shape_count(&edge->shape)) return false;
        strides[inputs[i]] = width_of(edge);
    }
    strides[node->input_count + FR_ATTENTION_Y] = stride;
    return true;
}

static void unpack(fr_builder *b, fr_attention_parameters *p, const fr_selection *selection, fr_edge **in) {
    fr_edge *packed = in[FR_ATTENTION_Q];
    int64_t size = width_of(packed) / (p->heads + 2 * p->key_heads), keys = p->key_heads * size;
    fr_edge *queries = fr_exact_slice(b, packed, 2, 0, 1, p->heads * size);
    in[FR_ATTENTION_Q] = fr_emit_selection(b, queries, (fr_span){1, 1, 1, 1}, NULL, selection);
    in[FR_ATTENTION_K] = fr_exact_slice(b, packed, 2, p->heads * size, 1, keys);
    in[FR_ATTENTION_V] = fr_exact_slice(b, packed, 2, p->heads * size + keys, 1, keys);
    p->packed = false;
}

fr_node *fr_emit_fewer_queries(fr_builder *b, const fr_node *node, const fr_selection *selection,
                               const fr_planning *planning) {
    fr_attention_parameters p = fr_attention_parameters_of(node);
    fr_edge *in[FR_ATTENTION_INPUTS];
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) in[i] = fr_node_input(node, i);
    if (positions_matter(node, &p, planning))
        p.skipped_queries += selection->fixed.start;
    else
        in[FR_ATTENTION_ASSUMED] = NULL; // it held when the graph was specialised
    if (p.packed) unpack(b, &p, selection, in);
    fr_node *fewer = fr_emit_inner_attention(b, &p, in);
    if (fewer) fewer->flops = node->flops * (double)selection->count / (double)selection->size;
    return fewer;
}
