// Finding the distinct ways in which a region's attention masks its keys.
//
// Layers nearly always mask alike, but a graph may make the mask anew for each, from that layer's own shapes. Once
// shapes are exact, such copies are equal nodes.
#include "base/map.h"
#include "ops/nn/packed_tokens.h"
#include "padding/regions.h"

#define MAX_COMPARED_INPUTS 8

static fr_status compare_node(fr_regions *regions, const fr_node *node, fr_map *seen) {
    if (node->op->flags & FR_OP_NEVER_FOLDED || node->input_count > MAX_COMPARED_INPUTS) return NULL;
    fr_edge *inputs[MAX_COMPARED_INPUTS];
    for (int i = 0; i < node->input_count; i++) inputs[i] = fr_first_equal_edge(regions, node->inputs[i]);
    fr_node like = *node;
    like.inputs = inputs;
    fr_key key = fr_node_key(&like);
    const fr_node *first = fr_map_get(seen, key);
    if (!first) FR_NEED(fr_map_put(seen, key, (void *)node));
    for (int i = 0; first && i < node->output_count; i++)
        if (node->outputs[i]) regions->edges[node->outputs[i]->id].first_equal = first->outputs[i];
    return NULL;
}

fr_status fr_find_equal_masks(const fr_graph *graph, fr_regions *regions) {
    fr_map seen = {0};
    fr_status status = NULL;
    for (size_t index = 0; !status && index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        const fr_edge *output = fr_node_output(node, 0);
        if (output && regions->edges[output->id].decides_liveness) status = compare_node(regions, node, &seen);
    }
    fr_map_free(&seen);
    return status;
}

static bool same_mask(const fr_regions *regions, fr_edge *x, fr_edge *y) {
    if (x && y && x->weight && y->weight && !fr_key_equal(x->weight->key, (fr_key){0}))
        return fr_key_equal(x->weight->key, y->weight->key) && fr_shape_equal(&x->shape, &y->shape);
    return fr_first_equal_edge(regions, x) == fr_first_equal_edge(regions, y);
}

static bool adjusts_alike(const fr_regions *regions, const fr_attention_pattern *p, const fr_attention_pattern *q,
                          int index) {
    const fr_adjustment *x = &p->scoring.adjustments[index], *y = &q->scoring.adjustments[index];
    if (x->kind != y->kind || x->value != y->value) return false;
    for (int i = 0; i < 2; i++)
        if (!same_mask(regions, x->masks[i], y->masks[i])) return false;
    for (int i = 0; i < FR_FILL_CASES; i++)
        if (x->fills[i].value != y->fills[i].value || x->fills[i].replaces != y->fills[i].replaces) return false;
    return !p->scores || !x->masks[0] || fr_shape_equal(&p->masked[index]->shape, &q->masked[index]->shape);
}

bool fr_masks_alike(const fr_regions *regions, const fr_masked_attention *a, const fr_masked_attention *b) {
    const fr_scoring *x = &a->pattern.scoring, *y = &b->pattern.scoring;
    bool alike = !a->pattern.scores == !b->pattern.scores && x->adjustment_count == y->adjustment_count &&
                 x->masked_rows == y->masked_rows && x->causal == y->causal && x->may_skip == y->may_skip &&
                 x->lookahead == y->lookahead && x->window == y->window && x->dense_queries == y->dense_queries &&
                 x->first_query == y->first_query;
    for (int i = 0; alike && i < x->adjustment_count; i++) alike = adjusts_alike(regions, &a->pattern, &b->pattern, i);
    return alike;
}
