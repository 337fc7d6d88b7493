// SequenceMap, as a Loop that carries one growing sequence for each output.
#include "ops/builder.h"
#include "ops/rules.h"

static fr_status types(fr_node *node, fr_arena *arena) {
    const fr_graph *body = fr_body_named(node, "body");
    FR_CHECK_MODEL(body && body->inputs.count == (size_t)node->input_count &&
                       body->outputs.count >= (size_t)node->output_count,
                   "it needs a body with its own inputs and outputs");
    FR_CHECK_MODEL(node->inputs[0]->type.kind == FERRULE_SEQUENCE, "input 0 must be a sequence");
    for (int i = 0; i < node->output_count; i++) {
        const fr_type *item = &body->outputs.items[i]->type;
        if (fr_type_is_known(item)) FR_TRY(fr_set_output_container(node, i, FERRULE_SEQUENCE, item, arena));
    }
    return NULL;
}

static fr_status add_input(fr_graph *body, const char *name, fr_type type, fr_edge **edge) {
    FR_NEED(*edge = fr_graph_add_edge(body, name));
    (*edge)->type = type;
    FR_NEED(FR_PUSH(&body->arena, body->inputs, *edge));
    return NULL;
}

// Turns a copy of the node's body into the loop's. It takes the iteration, the condition and the sequences made
// so far, and captures all of the node's inputs.
static fr_status wrap_body(fr_builder *inner, const fr_node *node, fr_edge *const *starts) {
    fr_graph *body = inner->graph;
    fr_edge_list parameters = body->inputs, results = body->outputs;
    fr_node_list nodes = body->nodes;
    body->inputs = body->outputs = (fr_edge_list){0};
    body->nodes = (fr_node_list){0};

    fr_edge *iteration, *condition, *edge;
    FR_TRY(add_input(body, "sequence_map/iteration", (fr_type){.dtype = FERRULE_INT64}, &iteration));
    FR_TRY(add_input(body, "sequence_map/condition", (fr_type){.dtype = FERRULE_BOOL}, &condition));
    for (int i = 0; i < node->output_count; i++) FR_TRY(add_input(body, starts[i]->name, starts[i]->type, &edge));
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *outer = node->inputs[i];
        if (i >= node->input_count - node->capture_count || outer->type.kind != FERRULE_SEQUENCE) {
            FR_NEED(FR_PUSH(&body->arena, body->inputs, parameters.items[i]));
            continue;
        }
        FR_TRY(add_input(body, outer->name, outer->type, &edge));
        fr_edge *item = FR_EMIT(inner, OP_SequenceAt, edge, iteration);
        if (item) fr_edge_replace(parameters.items[i], item);
    }
    for (size_t i = 0; i < nodes.count; i++) FR_NEED(FR_PUSH(&body->arena, body->nodes, nodes.items[i]));

    FR_NEED(FR_PUSH(&body->arena, body->outputs, condition));
    for (int i = 0; i < node->output_count; i++) {
        fr_edge *grown = FR_EMIT(inner, OP_SequenceInsert, body->inputs.items[2 + i], results.items[i]);
        FR_NEED(FR_PUSH(&body->arena, body->outputs, grown));
    }
    return inner->status ? NULL : fr_graph_tidy(body);
}

static fr_status make_body(fr_graph *graph, const fr_node *node, fr_edge *const *starts, fr_graph **body) {
    FR_TRY(fr_graph_clone(fr_body_named(node, "body"), body));
    if (!FR_PUSH(&graph->arena, graph->bodies, *body)) {
        fr_graph_free(*body);
        return fr_out_of_memory();
    }
    fr_builder inner = {.graph = *body, .name = node->name};
    fr_status status = wrap_body(&inner, node, starts);
    if (!inner.status) return status;
    ferrule_status_free(status);
    return inner.status;
}

static fr_status expand(fr_builder *builder, fr_node *node) {
    int input_count = 2 + node->output_count + node->input_count;
    fr_edge **inputs = fr_arena_alloc(&builder->graph->arena, (size_t)input_count, sizeof *inputs);
    FR_NEED(inputs);
    inputs[0] = FR_EMIT(builder, OP_SequenceLength, node->inputs[0]);
    for (int i = 0; i < node->output_count; i++) {
        const fr_type *item = &fr_body_named(node, "body")->outputs.items[i]->type;
        if (!fr_type_is_known(item))
            return fr_error(FERRULE_UNSUPPORTED, "the type of its body's output %d is not known", i);
        fr_with_int(builder, "dtype", item->dtype);
        inputs[2 + i] = fr_emit_edge(builder, OP_SequenceEmpty, NULL, 0);
    }
    for (int i = 0; i < node->input_count; i++) inputs[2 + node->output_count + i] = node->inputs[i];
    if (builder->status) return NULL;

    fr_graph *body = NULL;
    FR_TRY(make_body(builder->graph, node, inputs + 2, &body));
    fr_with_attribute(builder, &(fr_attribute){"body", FERRULE_ATTRIBUTE_GRAPH, 1, .graph = body});
    fr_node *loop = fr_emit_node(builder, OP_Loop, inputs, input_count, node->output_count);
    if (!loop) return NULL;
    loop->capture_count = node->input_count;
    for (int i = 0; i < node->output_count; i++) {
        loop->outputs[i]->type = inputs[2 + i]->type;
        fr_emit_result(builder, node, i, loop->outputs[i]);
    }
    return NULL;
}

FR_OPERATOR(SequenceMap, 17, FR_INPUTS(1, FR_ANY_COUNT), .max_outputs = FR_ANY_COUNT, .types = types, .expand = expand,
            FR_ATTRIBUTES({"body", ATTR_GRAPH}));
