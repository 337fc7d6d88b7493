// A plain export computes logits for every position, though generation reads only the last. Its head is a product with
// a matrix, which keeps rows apart, so a Slice can go before it:
//
//     hidden [B, S, H] -> MatMul -> (bias, scale, soft cap) -> logits [B, S, V]
//     hidden [B, S, H] -> Slice -> MatMul -> (bias, scale, soft cap) -> logits [B, 1, V]
//
// On `cpu`, skip_unread_rows takes that Slice on into the last layer. Other backends get only what is done here.
//
// The nodes here are as the file has them, and have not been checked against their operators.
#include "generate/generator.h"
#include "ops/op.h"
#include "passes/steps.h"

// Searches follow at most this many nodes, which is more than any head has.
#define MOST_DEPTH 8

// A graph, and the If that it is a branch of.
typedef struct scope {
    fr_graph *graph;
    const fr_node *branching;
    const struct scope *outer;
} scope;

static bool is_elementwise(const fr_node *node) {
    const fr_op *op = fr_op_version(node->opcode, node->opset);
    // Before opset 7, broadcasting could line axes up in other ways.
    bool is_plain = op && op->flags & FR_OP_ELEMENTWISE && !(op->flags & FR_OP_RANDOM) && node->opset >= 7;
    return (is_plain || fr_node_is(node, OP_Cast) || fr_node_is(node, OP_Identity)) && node->output_count == 1;
}

// The rank of a weight, or of a scale that DynamicQuantizeLinear gives, or of what is made of those alone. Of any other
// edge it is not known.
static int rank_of(const scope *within, const fr_edge *edge, int depth) {
    if (!edge || depth > MOST_DEPTH) return FR_UNKNOWN;
    if (edge->weight) return edge->weight->tensor.shape.rank;
    const fr_node *node = edge->producer;
    for (int i = 0; !node && within->branching && i < within->branching->capture_count; i++) {
        if (fr_inner_captures(within->branching, within->graph)[i] == edge)
            return rank_of(within->outer, fr_outer_captures(within->branching)[i], depth + 1);
    }
    if (fr_node_is(node, OP_DynamicQuantizeLinear)) return edge == node->outputs[0] ? FR_UNKNOWN : 0;
    if (fr_node_is(node, OP_Transpose) || fr_node_is(node, OP_DequantizeLinear))
        return rank_of(within, fr_node_input(node, 0), depth + 1);
    if (!node || !is_elementwise(node) || node->input_count > 2) return FR_UNKNOWN;
    int rank = 0;
    for (int i = 0; i < node->input_count && rank != FR_UNKNOWN; i++) {
        int other = rank_of(within, node->inputs[i], depth + 1);
        if (other == FR_UNKNOWN || other > rank) rank = other;
    }
    return rank;
}

// Whether every row meets the same numbers in this operand.
static bool is_same_for_all_rows(const scope *within, const fr_edge *edge) {
    int rank = rank_of(within, edge, 0);
    return !edge || rank == 0 || rank == 1;
}

static bool is_head(const scope *within, const fr_node *node) {
    if (!fr_node_input(node, 0)) return false;
    if (fr_node_is(node, OP_MS_MatMulNBits)) return true;
    if (!fr_node_is(node, OP_MatMul) && !fr_node_is(node, OP_MatMulInteger)) return false;
    // A zero point for each row would have to be cut too.
    const fr_edge *zero = fr_node_input(node, 2);
    return rank_of(within, fr_node_input(node, 1), 0) == 2 && (!zero || rank_of(within, zero, 0) == 0);
}

// The one operand of an element-wise node that differs from row to row, or NULL.
static fr_edge *operand_with_rows(const scope *within, const fr_node *node) {
    fr_edge *found = NULL;
    for (int i = 0; i < node->input_count; i++) {
        if (is_same_for_all_rows(within, node->inputs[i])) continue;
        if (found) return NULL;
        found = node->inputs[i];
    }
    return found;
}

static fr_edge *add_number(fr_graph *graph, const char *name, int64_t number) {
    const fr_weight *weight = fr_weight_create(&graph->arena, &(fr_tensor){FERRULE_INT64, {1, {1}}, &number});
    return fr_graph_add_constant(graph, name, weight);
}

static fr_status slice_before(fr_graph *graph, fr_node *head) {
    const char *name = fr_arena_format(&graph->arena, "%s/last_row", head->name);
    FR_NEED(name);
    int opset = graph->opset > FR_BASE_OPSET ? graph->opset : FR_BASE_OPSET;
    fr_node like = {
        .name = name, .domain = "", .op_type = "Slice", .opset = opset, .input_count = 4, .output_count = 1};
    like.choice.layer = head->name; // see fr_node_selects_layer_rows
    fr_node *slice = fr_graph_add_node(graph, &like);
    FR_NEED(slice);
    slice->inputs[0] = head->inputs[0];
    FR_NEED(slice->inputs[1] = add_number(graph, "last_row/start", -1));
    FR_NEED(slice->inputs[2] = add_number(graph, "last_row/end", INT64_MAX));
    FR_NEED(slice->inputs[3] = add_number(graph, "last_row/axis", -2));
    FR_NEED(head->inputs[0] = slice->outputs[0] = fr_graph_add_edge(graph, name));
    slice->outputs[0]->producer = slice;
    return fr_graph_sort(graph);
}

static int count_readers(const fr_graph *graph, const fr_edge *edge) {
    int count = edge->use_count;
    for (size_t i = 0; i < graph->outputs.count; i++) count += graph->outputs.items[i] == edge;
    return count;
}

static fr_status cut(const scope *within, fr_edge *edge, int depth, bool *is_cut);

// One branch may be cut and the other not. The last row is the same either way.
static fr_status cut_branches(const scope *within, const fr_edge *edge, int depth, bool *is_cut) {
    const fr_node *node = edge->producer;
    size_t output = 0;
    while (node->outputs[output] != edge) output++;
    for (int i = 0; i < node->attribute_count; i++) {
        scope branch = {fr_body_at(node, i), node, within};
        if (branch.graph && output < branch.graph->outputs.count)
            FR_TRY(cut(&branch, branch.graph->outputs.items[output], depth + 1, is_cut));
    }
    return NULL;
}

static fr_status cut(const scope *within, fr_edge *edge, int depth, bool *is_cut) {
    fr_node *node = edge ? edge->producer : NULL;
    if (!node || depth > MOST_DEPTH || count_readers(within->graph, edge) != 1) return NULL;
    bool has_cut = is_head(within, node);
    if (has_cut) {
        FR_TRY(slice_before(within->graph, node));
    } else if (fr_node_is(node, OP_If)) {
        FR_TRY(cut_branches(within, edge, depth, &has_cut));
    } else if (is_elementwise(node)) {
        FR_TRY(cut(within, operand_with_rows(within, node), depth + 1, &has_cut));
    }
    if (has_cut && edge->shape.rank >= 2) edge->shape.dims[edge->shape.rank - 2] = FR_UNKNOWN;
    *is_cut |= has_cut;
    return NULL;
}

fr_status fr_keep_last_row(fr_model *model, int output, bool *is_cut) {
    const ferrule_port *port = &model->outputs.items[output];
    *is_cut = port->rank == 3 && port->dims[1] == 1;
    if (*is_cut || port->rank != 3) return NULL;
    return cut(&(scope){model->graph}, model->graph->outputs.items[output], 0, is_cut);
}
