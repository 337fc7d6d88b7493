#include "ops/builder.h"

#include <string.h>

#include "base/numbers.h"
#include "graph/calibrated.h"
#include "graph/element.h"

bool fr_builder_try(fr_builder *builder, fr_status status) {
    return fr_keep_first_failure(&builder->status, status);
}

void *fr_builder_need(fr_builder *builder, void *allocated) {
    if (!allocated && !builder->status) builder->status = fr_out_of_memory();
    return allocated;
}

static void *copy_of(fr_builder *builder, const void *items, size_t count, size_t size) {
    return builder->status ? NULL : fr_builder_need(builder, fr_arena_copy(&builder->graph->arena, items, count, size));
}

// Unique, because each call comes just before an edge is added.
static const char *new_name(fr_builder *builder, const char *role) {
    fr_graph *graph = builder->graph;
    return fr_builder_need(builder, fr_arena_format(&graph->arena, "%s/%s_%zu", builder->name ? builder->name : "",
                                                    role, graph->edges.count));
}

void fr_with_attribute(fr_builder *builder, const fr_attribute *attribute) {
    if (builder->status || !attribute) return;
    if (builder->pending_count == FR_COUNT_OF(builder->pending)) {
        builder->status = fr_error(FERRULE_INTERNAL_ERROR, "too many attributes for one emitted node");
        return;
    }
    builder->pending[builder->pending_count++] = *attribute;
}

void fr_with_int(fr_builder *builder, const char *name, int64_t value) {
    const int64_t *copy = copy_of(builder, &value, 1, sizeof value);
    fr_with_attribute(builder, &(fr_attribute){name, FERRULE_ATTRIBUTE_INT, 1, .ints = copy});
}

void fr_with_float(fr_builder *builder, const char *name, float value) {
    const float *copy = copy_of(builder, &value, 1, sizeof value);
    fr_with_attribute(builder, &(fr_attribute){name, FERRULE_ATTRIBUTE_FLOAT, 1, .floats = copy});
}

void fr_with_ints(fr_builder *builder, const char *name, const int64_t *values, size_t count) {
    const int64_t *copy = copy_of(builder, values, count, sizeof *values);
    fr_with_attribute(builder, &(fr_attribute){name, FERRULE_ATTRIBUTE_INTS, count, .ints = copy});
}

void fr_with_floats(fr_builder *builder, const char *name, const float *values, size_t count) {
    const float *copy = copy_of(builder, values, count, sizeof *values);
    fr_with_attribute(builder, &(fr_attribute){name, FERRULE_ATTRIBUTE_FLOATS, count, .floats = copy});
}

void fr_with_string(fr_builder *builder, const char *name, const char *value) {
    fr_string string = {copy_of(builder, value, strlen(value) + 1, 1), strlen(value)};
    const fr_string *copy = copy_of(builder, &string, 1, sizeof string);
    fr_with_attribute(builder, &(fr_attribute){name, FERRULE_ATTRIBUTE_STRING, 1, .strings = copy});
}

static fr_status identify(fr_graph *graph, fr_opcode op, fr_node *node) {
    node->opcode = op;
    node->domain = fr_opcode_domain(op);
    node->op_type = fr_opcode_name(op);
    node->opset = *node->domain ? 1 : (int)fr_max(graph->opset, FR_BASE_OPSET);
    node->op = fr_op_version(op, node->opset);
    if (!node->op)
        return fr_error(FERRULE_INTERNAL_ERROR, "a rewrite needs %s at opset %d", node->op_type, node->opset);
    return NULL;
}

static fr_status append_node(fr_graph *graph, const fr_node *like, fr_edge *const *inputs, fr_node **appended) {
    fr_node *node = *appended = fr_graph_add_node(graph, like);
    FR_NEED(node);
    for (int i = 0; i < node->input_count; i++) node->inputs[i] = fr_edge_resolve(inputs[i]);
    for (int i = 0; i < node->output_count; i++) {
        const char *name = i ? fr_arena_format(&graph->arena, "%s:%d", node->name, i) : node->name;
        FR_NEED(name && (node->outputs[i] = fr_graph_add_edge(graph, name)));
        node->outputs[i]->producer = node;
    }
    return fr_node_infer_types(node, &graph->arena);
}

fr_node *fr_emit_node(fr_builder *builder, fr_opcode op, fr_edge *const *inputs, int input_count, int output_count) {
    fr_node like = {
        .input_count = input_count, .output_count = output_count, .attribute_count = builder->pending_count};
    like.attributes = copy_of(builder, builder->pending, (size_t)builder->pending_count, sizeof(fr_attribute));
    like.choice = builder->choice;
    builder->pending_count = 0;
    if (!builder->status) builder->status = identify(builder->graph, op, &like);
    if (!builder->status) like.name = new_name(builder, like.op_type);
    fr_node *node = NULL;
    if (!builder->status) builder->status = append_node(builder->graph, &like, inputs, &node);
    return builder->status ? NULL : node;
}

fr_edge *fr_emit_edge(fr_builder *builder, fr_opcode op, fr_edge *const *inputs, int input_count) {
    fr_node *node = fr_emit_node(builder, op, inputs, input_count, 1);
    return node ? node->outputs[0] : NULL;
}

fr_edge *fr_emit_copy(fr_builder *builder, const fr_node *node, fr_edge *const *inputs) {
    if (builder->status) return NULL;
    fr_node *copy = fr_graph_add_node(builder->graph, node);
    fr_edge *output = copy ? fr_graph_add_edge(builder->graph, node->outputs[0]->name) : NULL;
    if (!fr_builder_need(builder, output)) return NULL;
    for (int i = 0; i < node->input_count; i++) copy->inputs[i] = fr_edge_resolve(inputs[i]);
    fr_inherit_input_calibration(copy, node);
    output->type = node->outputs[0]->type;
    output->token_set = node->outputs[0]->token_set;
    output->producer = copy;
    return copy->outputs[0] = output;
}

fr_edge *fr_emit_constant(fr_builder *builder, const fr_tensor *tensor) {
    if (builder->status) return NULL;
    const char *name = new_name(builder, "constant");
    if (!name) return NULL;
    fr_graph *graph = builder->graph;
    return fr_builder_need(builder, fr_graph_add_constant(graph, name, fr_weight_create(&graph->arena, tensor)));
}

fr_edge *fr_emit_scalar(fr_builder *builder, ferrule_dtype dtype, double value) {
    if (!builder->status && !ferrule_dtype_size(dtype)) {
        builder->status = fr_error(FERRULE_UNSUPPORTED, "the type of an input is not known");
    }
    max_align_t element[1];
    memset(element, 0, sizeof element);
    fr_tensor scalar = {.dtype = dtype, .data = element};
    fr_set_real(&scalar, 0, value);
    return fr_emit_constant(builder, &scalar);
}

fr_edge *fr_emit_ints(fr_builder *builder, const int64_t *values, size_t count) {
    return fr_emit_constant(builder, &(fr_tensor){FERRULE_INT64, {1, {(int64_t)count}}, (void *)values});
}

void fr_emit_result(fr_builder *builder, fr_node *node, int output, fr_edge *edge) {
    fr_edge *old = fr_node_output(node, output);
    if (builder->status || !old) return;
    if (!edge) {
        builder->status = fr_error(FERRULE_INTERNAL_ERROR, "a rewrite gave nothing for output %d", output);
        return;
    }
    if (edge->shape.rank == FR_UNKNOWN) edge->shape = old->shape;
    fr_edge_replace(old, edge);
}

fr_status fr_graph_rewrite(fr_graph *graph, fr_visit_fn visit, void *context) {
    fr_node_list nodes = graph->nodes;
    fr_node **items = fr_arena_alloc(&graph->arena, nodes.count, sizeof *items);
    FR_NEED(items);
    graph->nodes = (fr_node_list){items, 0, nodes.count};
    fr_builder builder = {.graph = graph};
    for (size_t index = 0; index < nodes.count; index++) {
        fr_node *node = nodes.items[index];
        for (int i = 0; i < node->input_count; i++) node->inputs[i] = fr_edge_resolve(node->inputs[i]);
        builder.name = node->name;
        builder.choice = node->choice;
        builder.pending_count = 0;
        fr_status status = visit(&builder, node, context);
        if (builder.status) { // the first failure, and so the cause of any other
            if (status != builder.status) ferrule_status_free(status);
            return builder.status;
        }
        FR_TRY(status);
        FR_NEED(FR_PUSH(&graph->arena, graph->nodes, node));
    }
    return fr_graph_tidy(graph);
}
