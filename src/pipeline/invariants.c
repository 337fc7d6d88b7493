#include "pipeline/invariants.h"

#include "graph/calibrated.h"
#include "passes/exact_shapes.h"
#include "passes/steps.h"

#define REQUIRE(condition, ...)                                                 \
    do {                                                                        \
        if (!(condition)) return fr_error(FERRULE_INTERNAL_ERROR, __VA_ARGS__); \
    } while (0)

// ---- Types ----

static fr_status check_type_rule(const fr_node *node, fr_arena *scratch) {
    fr_node copy = *node;
    FR_NEED(fr_node_detach(&copy, scratch));
    FR_TRY(fr_node_infer_types(&copy, scratch));
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (!output || !fr_type_is_known(&output->type)) continue;
        REQUIRE(fr_type_equal(&output->type, &copy.outputs[i]->type), "edge '%s' is %s, but its producer gives %s",
                output->name, fr_type_text(&output->type).chars, fr_type_text(&copy.outputs[i]->type).chars);
    }
    return NULL;
}

static fr_status check_types(const fr_graph *graph, fr_arena *scratch) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        REQUIRE(node->op || node->unsupported || !fr_op_version(node->opcode, node->opset),
                "node '%s' has no descriptor", node->name);
        for (int i = 0; i < node->attribute_count; i++) {
            if (fr_body_at(node, i)) FR_TRY(fr_node_context(check_types(fr_body_at(node, i), scratch), node));
        }
        fr_arena_reset(scratch);
        if (node->op && fr_input_types_are_known(node)) FR_TRY(check_type_rule(node, scratch));
    }
    return NULL;
}

static fr_key add_types(fr_key key, const fr_edge_list *edges) {
    for (size_t i = 0; i < edges->count; i++) key = fr_key_string(key, fr_type_text(&edges->items[i]->type).chars);
    return fr_key_int(key, (int64_t)edges->count);
}

fr_key fr_ports_key(const fr_graph *graph) {
    return add_types(add_types((fr_key){0}, &graph->inputs), &graph->outputs);
}

// ---- Shapes ----

static fr_status check_shape_rule(const fr_node *node, fr_arena *scratch) {
    fr_call call;
    FR_TRY(fr_call_of(node, scratch, &call));
    fr_status refusal = fr_call_shapes(&call);
    if (refusal && ferrule_status_code(refusal) != FERRULE_OUT_OF_MEMORY) {
        fr_status fault = fr_error(FERRULE_INTERNAL_ERROR, "%s", ferrule_status_message(refusal));
        ferrule_status_free(refusal);
        return fault;
    }
    FR_TRY(refusal);
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        REQUIRE(!output || fr_shape_equal(&output->shape, &call.out[i].shape),
                "edge '%s' has shape %s, but its producer gives %s", output->name, fr_shape_text(&output->shape).chars,
                fr_shape_text(&call.out[i].shape).chars);
    }
    return NULL;
}

static fr_status check_shapes(const fr_graph *graph, fr_arena *scratch) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        fr_arena_reset(scratch);
        if (fr_shapes_are_at_hand(graph->nodes.items[i])) FR_TRY(check_shape_rule(graph->nodes.items[i], scratch));
    }
    return NULL;
}

// ---- The rest ----

static bool is_plain_identity(const fr_node *node) {
    return node->op && fr_node_is(node, OP_Identity) && fr_type_equal(&node->inputs[0]->type, &node->outputs[0]->type);
}

static bool may_stay_whole(const fr_node *node, const fr_pipeline *pipeline) {
    if (!fr_input_types_are_known(node)) return true;
    fr_keeping keeping = pipeline->keep ? pipeline->keep(node, pipeline->context) : FR_EXPAND;
    return keeping == FR_KEEP || (keeping == FR_KEEP_IF_STATIC && fr_node_is_static(node));
}

static fr_status check_node(const fr_node *node, unsigned promises, const fr_pipeline *pipeline) {
    if (promises & FR_EXPANDED)
        REQUIRE(!fr_node_is_composite(node) || may_stay_whole(node, pipeline), "it was not expanded");
    if (promises & FR_NO_IDENTITIES) REQUIRE(!is_plain_identity(node), "it was not removed");
    if (promises & FR_EXACT_SHAPES) REQUIRE(fr_node_is_static(node), "its shapes do not follow from its inputs'");
    return NULL;
}

static fr_status check_edges(const fr_graph *graph, unsigned promises) {
    size_t outputs = 0;
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_edge *edge = graph->edges.items[id];
        outputs += edge->is_output;
        if (!(promises & FR_EXACT_SHAPES)) continue;
        REQUIRE(fr_shape_is_known(&edge->shape), "edge '%s' has no exact shape", edge->name);
        REQUIRE(!edge->calibration || fr_calibration_fits(edge->calibration, &edge->shape),
                "edge '%s' has a calibration for other channels", edge->name);
    }
    if (promises & FR_DISTINCT_OUTPUTS) REQUIRE(outputs == graph->outputs.count, "an output is listed twice");
    return NULL;
}

fr_status fr_check_invariants(const fr_graph *graph, unsigned promises, const fr_pipeline *pipeline, fr_key ports) {
    FR_TRY(fr_graph_verify(graph));
    if (promises & FR_SAME_PORTS)
        REQUIRE(fr_key_equal(ports, fr_ports_key(graph)), "the number or the types of the inputs and outputs changed");
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        FR_TRY(fr_node_context(check_node(node, promises, pipeline), node));
    }
    FR_TRY(check_edges(graph, promises));
    fr_arena scratch = {0};
    fr_status status = promises & FR_TYPED ? check_types(graph, &scratch) : NULL;
    if (!status && promises & FR_EXACT_SHAPES) status = check_shapes(graph, &scratch);
    fr_arena_free(&scratch);
    return status;
}
