// Has float16 or bfloat16 operators compute in float32. The values between them stay in float32, which is faster and
// more accurate than rounding each one. A weight is widened by a folded Cast, which is evaluated as the backend packs
// the weight, so no float32 copy is kept.
#include <string.h>

#include "base/map.h"
#include "graph/calibrated.h"
#include "ops/nn/inner_attention.h"
#include "passes/passes.h"
#include "rewrites/patterns.h"

typedef struct widening {
    ferrule_dtype narrow; // float16 or bfloat16
    // From a narrow edge to the float32 edge that it was narrowed from, or that was widened from it.
    fr_map computed, converted;
} widening;

static bool is_narrow(const widening *state, const fr_edge *edge) {
    return edge && edge->type.kind == FERRULE_TENSOR && edge->type.dtype == state->narrow;
}

// Attention reads a float16 past as it is, and writes such a present: a Cast on either would copy the whole cache in
// each run.
static bool is_to_widen(const widening *state, const fr_node *node, int input) {
    bool is_past = input == FR_ATTENTION_PAST_K || input == FR_ATTENTION_PAST_V;
    return is_narrow(state, node->inputs[input]) &&
           !(is_past && state->narrow == FERRULE_FLOAT16 && fr_node_is(node, OP_INNER_Attention));
}

static fr_key key_of(const fr_edge *edge) {
    return fr_key_int((fr_key){0}, (int64_t)edge->id);
}

static void remember(fr_builder *builder, fr_map *map, const fr_edge *narrow, fr_edge *wide) {
    if (!builder->status && !fr_map_put(map, key_of(narrow), wide)) builder->status = fr_out_of_memory();
}

static fr_edge *widened(fr_builder *builder, widening *state, fr_edge *narrow) {
    fr_edge *wide = fr_map_get(&state->computed, key_of(narrow));
    if (!wide) wide = fr_map_get(&state->converted, key_of(narrow));
    if (!wide) remember(builder, &state->converted, narrow, wide = fr_emit_cast(builder, narrow, FERRULE_FLOAT32));
    if (!builder->status) fr_edge_inherit_calibration(wide, narrow->calibration);
    return wide;
}

static bool only_overwrites(const fr_node *node) {
    bool scatters = fr_node_is(node, OP_ScatterND) || fr_node_is(node, OP_ScatterElements) ||
                    fr_node_is(node, OP_Scatter) || fr_node_is(node, OP_TensorScatter);
    return scatters && !strcmp(ferrule_node_string(node, "reduction", "none"), "none");
}

// A node that computes nothing is widened only if its input is in float32 already.
static bool needs_widening(const widening *state, const fr_node *node) {
    if (!fr_node_is_static(node) || node->op->flags & (FR_OP_NEVER_FOLDED | FR_OP_EXACT_TYPES)) return false;
    if (only_overwrites(node)) return fr_map_get(&state->computed, key_of(node->inputs[0]));
    bool moves = node->op->flags & (FR_OP_RESHAPE | FR_OP_SHAPE_ONLY | FR_OP_MOVES_DATA) || fr_node_is(node, OP_Cast);
    for (int i = 0; i < node->input_count; i++)
        if (is_to_widen(state, node, i) && (!moves || fr_map_get(&state->computed, key_of(node->inputs[i]))))
            return true;
    return false;
}

static bool adds_constant(const fr_node *node) {
    return node->op && (fr_node_is(node, OP_Add) || fr_node_is(node, OP_Sub)) &&
           (node->inputs[0]->weight || node->inputs[1]->weight);
}

// (x + 1024) - 1024 in float16 is a way to round x to an integer, so the value between the two is narrowed.
static bool is_rounded_on_purpose(const fr_edge *narrow) {
    for (int i = 0; i < narrow->use_count && adds_constant(narrow->producer); i++)
        if (adds_constant(narrow->uses[i])) return true;
    return false;
}

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    widening *state = context;
    if (!needs_widening(state, node)) return NULL;

    if (fr_node_is(node, OP_Cast) && node->outputs[0]->type.dtype == FERRULE_FLOAT32) {
        fr_emit_result(builder, node, 0, widened(builder, state, node->inputs[0]));
        return NULL;
    }
    for (int i = 0; i < node->input_count; i++)
        if (is_to_widen(state, node, i)) widened(builder, state, node->inputs[i]);
    if (builder->status) return NULL;

    fr_node *copy = fr_graph_add_node(builder->graph, node);
    FR_NEED(copy);
    for (int i = 0; i < node->input_count; i++)
        copy->inputs[i] = is_to_widen(state, node, i) ? widened(builder, state, node->inputs[i]) : node->inputs[i];
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        FR_NEED(copy->outputs[i] = fr_graph_add_edge(builder->graph, node->outputs[i]->name));
        copy->outputs[i]->producer = copy;
    }
    FR_TRY(fr_node_infer_types(copy, &builder->graph->arena));
    for (int i = 0; i < node->output_count; i++) {
        fr_edge *result = copy->outputs[i];
        if (is_narrow(state, node->outputs[i]) && !is_narrow(state, result)) {
            result = fr_emit_cast(builder, result, state->narrow);
            if (!is_rounded_on_purpose(node->outputs[i])) remember(builder, &state->computed, result, copy->outputs[i]);
        }
        fr_emit_result(builder, node, i, result);
    }
    return NULL;
}

static fr_status widen(fr_graph *graph, ferrule_dtype narrow) {
    widening state = {narrow};
    bool any = false;
    for (size_t i = 0; i < graph->edges.count; i++) any |= is_narrow(&state, graph->edges.items[i]);
    if (!any) return NULL;
    fr_status status = fr_graph_rewrite(graph, visit, &state);
    fr_map_free(&state.computed);
    fr_map_free(&state.converted);
    return status ? status : fr_fold_constants(graph);
}

fr_status fr_widen_float16(fr_graph *graph) {
    return widen(graph, FERRULE_FLOAT16);
}

fr_status fr_widen_bfloat16(fr_graph *graph) {
    return widen(graph, FERRULE_BFLOAT16);
}
