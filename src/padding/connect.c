// Dividing the nodes that need only live tokens into regions, which are the groups that packed edges connect.
#include "ops/nn/packed_tokens.h"
#include "padding/regions.h"

static size_t leader_of(fr_regions *r, size_t id) {
    while (r->nodes[id].leader != id) id = r->nodes[id].leader = r->nodes[r->nodes[id].leader].leader;
    return id;
}

static bool is_packed(const fr_node_facts *nodes, const fr_edge *edge) {
    const fr_node_facts *producer = edge && edge->producer ? &nodes[edge->producer->id] : NULL;
    return producer && producer->is_inside &&
           !(producer->attention && producer->attention->pattern.scoring.dense_queries);
}

// Joins a node to the producer of an edge, which may be NULL, if that gives it packed. Returns whether it does.
static bool join_producer(fr_regions *r, const fr_node *node, const fr_edge *edge) {
    if (!is_packed(r->nodes, edge)) return false;
    r->nodes[leader_of(r, edge->producer->id)].leader = leader_of(r, node->id);
    return true;
}

// A node that reads nothing packed leaves, unless a region may begin with it.
static void connect_node(fr_regions *r, const fr_node *node) {
    fr_node_facts *own = &r->nodes[node->id];
    const fr_masked_attention *attention = fr_attention_at(r, node);
    own->leader = node->id;
    if (own->is_inside && attention) {
        for (int i = 0; i < FR_OPERANDS; i++) join_producer(r, node, attention->operands[i]);
        for (int i = 0; i < FR_MAX_ADJUSTMENTS; i++) join_producer(r, node, attention->biases[i].edge);
    }
    if (!own->is_inside || own->part_of) return;
    own->is_inside = fr_may_begin_region(node) && r->is_run_time[node->outputs[0]->id];
    for (int i = 0; i < node->input_count; i++) own->is_inside |= join_producer(r, node, node->inputs[i]);
}

static fr_status join_region(fr_regions *r, const fr_node *node) {
    fr_node_facts *own = &r->nodes[node->id];
    if (!own->is_inside) return NULL;
    fr_region **shared = &r->nodes[leader_of(r, own->part_of ? own->part_of->id : node->id)].region;
    if (!*shared) FR_NEED(*shared = fr_arena_alloc(&r->arena, 1, sizeof **shared));
    fr_region *region = own->region = *shared;
    region->flops += node->flops;
    region->has_product |= own->rule == FR_TOKENS_MULTIPLIED;
    for (int i = 0; i < node->output_count; i++)
        region->has_outputs |= is_packed(r->nodes, node->outputs[i]) && node->outputs[i]->is_output;
    const fr_masked_attention *attention = fr_attention_at(r, node);
    if (!attention) return NULL;
    for (size_t i = 0; i < region->attentions.count; i++)
        if (fr_masks_alike(r, region->attentions.items[i], attention)) return NULL;
    FR_NEED(FR_PUSH(&r->arena, region->attentions, attention));
    return NULL;
}

// Without attention there is no mask, and without a product the copies would cost about as much as they save.
static fr_status keep_if_worthwhile(fr_regions *r, const fr_node *node) {
    fr_node_facts *own = &r->nodes[node->id];
    fr_region *region = own->region;
    if (!region || region->number) return NULL;
    bool has_too_many = region->attentions.count > FR_MAX_SCORINGS;
    if (has_too_many)
        own->obstacle = (fr_obstacle){region->attentions.items[FR_MAX_SCORINGS]->pattern.last,
                                      "comes after too many layers that each have a mask of their own"};
    if (has_too_many || !region->attentions.count || !region->has_product) {
        own->region = NULL;
        own->is_inside = false;
        return NULL;
    }
    const fr_masked_attention *first = region->attentions.items[0];
    region->batch = first->batch, region->length = first->length;
    region->number = (int)r->list.count + 1;
    FR_NEED(FR_PUSH(&r->arena, r->list, region));
    return NULL;
}

fr_region *fr_region_packing(const fr_regions *regions, const fr_edge *edge) {
    return is_packed(regions->nodes, edge) ? regions->nodes[edge->producer->id].region : NULL;
}

fr_status fr_connect_regions(const fr_graph *graph, fr_regions *regions) {
    fr_node *const *nodes = graph->nodes.items;
    FR_TRY(fr_find_equal_masks(graph, regions));
    for (size_t i = 0; i < graph->nodes.count; i++) connect_node(regions, nodes[i]);
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(join_region(regions, nodes[i]));
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(keep_if_worthwhile(regions, nodes[i]));
    return NULL;
}
