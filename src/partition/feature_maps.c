#include "partition/feature_maps.h"

#include "backend/prelude.h"
#include "base/numbers.h"
#include "ops/builder.h"

typedef struct edge_facts {
    int64_t cuts;      // the most nodes without a shape rule on any path to it
    fr_edge *restored; // its copy through the two transposes, once there is one
} edge_facts;

typedef struct carrying {
    const ferrule_device *device;
    edge_facts *facts; // by edge id
} carrying;

static bool pools_regions(const fr_node *node) {
    return fr_node_is(node, OP_RoiAlign) || fr_node_is(node, OP_MaxRoiPool);
}

bool fr_restores_feature_map(const fr_node *node) {
    const fr_edge *result = fr_node_is(node, OP_Transpose) ? fr_node_output(node, 0) : NULL;
    return result && result->use_count && pools_regions(result->uses[0]) &&
           fr_node_is(node->inputs[0]->producer, OP_Transpose);
}

static fr_edge *transpose(fr_builder *builder, fr_edge *image, const int64_t axes[4]) {
    fr_with_ints(builder, "perm", axes, 4);
    fr_edge *result = FR_EMIT(builder, OP_Transpose, image);
    if (!result || image->shape.rank != 4) return result;
    result->shape.rank = 4;
    for (int i = 0; i < 4; i++) result->shape.dims[i] = image->shape.dims[axes[i]];
    return result;
}

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    const carrying *work = context;
    int64_t cuts = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) cuts = fr_max(cuts, work->facts[node->inputs[i]->id].cuts);
    }
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) work->facts[node->outputs[i]->id].cuts = cuts + !fr_node_is_static(node);
    }
    if (!pools_regions(node) || !fr_node_is_static(node) || !fr_device_converter(work->device, node, NULL)) return NULL;
    fr_edge *map = node->inputs[0];
    edge_facts *facts = &work->facts[map->id];
    if (!map->producer || facts->cuts == cuts) return NULL;
    if (!facts->restored) {
        fr_edge *carried = transpose(builder, map, (int64_t[]){0, 2, 3, 1});
        facts->restored = transpose(builder, carried, (int64_t[]){0, 3, 1, 2});
    }
    if (facts->restored) node->inputs[0] = facts->restored;
    return NULL;
}

fr_status fr_carry_feature_maps(fr_graph *graph, const ferrule_device *device) {
    bool any = false;
    for (size_t i = 0; i < graph->nodes.count; i++) any |= pools_regions(graph->nodes.items[i]);
    if (!any || !fr_device_takes_caches(device)) return NULL;
    carrying work = {device, fr_alloc(graph->edges.count, sizeof *work.facts)};
    FR_NEED(work.facts);
    fr_status status = fr_graph_rewrite(graph, visit, &work);
    fr_free(work.facts);
    return status;
}
