// PyTorch exports `nms(...)[:k]` as a NonMaxSuppression with no limit and a Slice, often with an If between the two.
// No class can then have more than k of the boxes that are read, so the node may stop there.
#include "ops/parameters.h"
#include "ops/rules.h"
#include "passes/steps.h"

#define ALL_ROWS INT64_MAX
#define MOST_BOXES_INPUT 2
// Readers are followed through at most this many nodes.
#define MOST_DEPTH 8

// The If whose branch is being looked at, and those around it.
typedef struct scope {
    const fr_graph *graph;
    const fr_node *owner; // NULL unless the graph is a branch
    const struct scope *outer;
} scope;

// Reads a constant list, from an input or an attribute. Returns false if it is there but not constant.
static bool constant_list(const fr_node *node, const char *attribute, int input, fr_int_list *list) {
    if (fr_node_input(node, input) && !fr_edge_tensor(node->inputs[input])) return false;
    fr_edge_call call;
    fr_status status = fr_call_ints(fr_call_from_edges(&call, node), attribute, input, list);
    ferrule_status_free(status);
    return !status;
}

static bool is_first_axis(int64_t axis, int rank) {
    return axis == 0 || axis == -rank;
}

static int64_t rows_read(const scope *where, const fr_edge *edge, int rank, int depth);

static int64_t rows_sliced(const scope *where, const fr_node *slice, int rank, int depth) {
    fr_int_list starts, ends, axes, steps;
    if (!constant_list(slice, "starts", 1, &starts) || !constant_list(slice, "ends", 2, &ends) ||
        !constant_list(slice, "axes", 3, &axes) || !constant_list(slice, NULL, 4, &steps))
        return ALL_ROWS;
    if (ends.count != starts.count || (axes.given && axes.count != starts.count) ||
        (steps.given && steps.count != starts.count))
        return ALL_ROWS;
    for (int i = 0; i < starts.count; i++) {
        if (!is_first_axis(axes.given ? axes.items[i] : i, rank)) continue;
        const bool is_forwards = starts.items[i] >= 0 && ends.items[i] >= 0 && (!steps.given || steps.items[i] > 0);
        return is_forwards ? ends.items[i] : ALL_ROWS;
    }
    return rows_read(where, slice->outputs[0], rank, depth);
}

// How many leading rows of `edge` decide what comes of this reader.
static int64_t rows_read_by(const scope *where, const fr_node *reader, const fr_edge *edge, int rank, int depth) {
    if (!reader->op || reader->inputs[0] != edge || !fr_node_output(reader, 0)) return ALL_ROWS;
    fr_int_list list;
    if (fr_node_is(reader, OP_Slice)) return rows_sliced(where, reader, rank, depth);
    if (fr_node_is(reader, OP_Cast)) return rows_read(where, reader->outputs[0], rank, depth);
    if (fr_node_is(reader, OP_Gather) && reader->inputs[1]->weight &&
        !is_first_axis(ferrule_node_int(reader, "axis", 0), rank))
        return rows_read(where, reader->outputs[0], rank - 1 + reader->inputs[1]->shape.rank, depth);
    if (fr_node_is(reader, OP_Squeeze) && constant_list(reader, "axes", 1, &list) && list.count == 1 &&
        !is_first_axis(list.items[0], rank))
        return rows_read(where, reader->outputs[0], rank - 1, depth);
    return ALL_ROWS;
}

static int64_t rows_read(const scope *where, const fr_edge *edge, int rank, int depth) {
    if (!edge) return 0;
    if (depth == MOST_DEPTH || (edge->is_output && !where->owner)) return ALL_ROWS;
    int64_t rows = 0;
    for (size_t i = 0; edge->is_output && i < where->graph->outputs.count; i++) {
        if (where->graph->outputs.items[i] == edge)
            rows = fr_max(rows, rows_read(where->outer, fr_node_output(where->owner, (int)i), rank, depth + 1));
    }
    for (int i = 0; i < edge->use_count && rows != ALL_ROWS; i++)
        rows = fr_max(rows, rows_read_by(where, edge->uses[i], edge, rank, depth + 1));
    return rows;
}

static fr_status limit_in(fr_graph *graph, const fr_node *owner, const scope *outer) {
    const scope where = {graph, owner, outer};
    bool changed = false;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->op && fr_body_at(node, i))
                FR_TRY(limit_in(fr_body_at(node, i), fr_node_is(node, OP_If) ? node : NULL, &where));
        }
        fr_int_list most;
        if (!node->op || !fr_node_is(node, OP_NonMaxSuppression) ||
            !constant_list(node, NULL, MOST_BOXES_INPUT, &most) || most.count != 1)
            continue;
        const int64_t rows = fr_max(rows_read(&where, node->outputs[0], 2, 0), 1);
        if (rows >= most.items[0]) continue;
        fr_builder builder = {graph, node->name};
        fr_edge *limit = FR_INTS(&builder, rows);
        FR_TRY(builder.status);
        node->inputs[MOST_BOXES_INPUT] = limit;
        changed = true;
    }
    return changed ? fr_graph_tidy(graph) : NULL;
}

fr_status fr_limit_suppression(fr_graph *graph) {
    return limit_in(graph, NULL, NULL);
}
