// Finding descriptors and inferring types, through the bodies of control flow too.
#include "base/log.h"
#include "ops/parameters.h"
#include "ops/rules.h"
#include "passes/steps.h"

static bool is_known_tensor(const fr_type *type) {
    return type->kind == FERRULE_TENSOR && fr_type_is_known(type);
}

// A declared container stays as declared, because a plain value may be passed where an optional is expected.
static void pass_type(const fr_type *from, fr_edge *to) {
    if (!to || !fr_type_is_known(from)) return;
    if (!fr_type_is_known(&to->type) || (is_known_tensor(from) && is_known_tensor(&to->type))) to->type = *from;
}

static fr_status check_alike(const fr_edge *a, const fr_edge *b) {
    FR_CHECK_MODEL(!is_known_tensor(&a->type) || !is_known_tensor(&b->type) || a->type.dtype == b->type.dtype,
                   "'%s' is %s and '%s' is %s, but they must have one type", a->name, ferrule_dtype_name(a->type.dtype),
                   b->name, ferrule_dtype_name(b->type.dtype));
    return NULL;
}

static fr_status infer_body(const fr_node *node, fr_graph *body) {
    for (int i = 0; i < node->capture_count; i++)
        fr_inner_captures(node, body)[i]->type = fr_outer_captures(node)[i]->type;
    return fr_context(fr_infer_types(body), "body '%s'", body->name);
}

// Finds a body that takes `inputs` besides its captures, and gives at least `outputs`.
static fr_status find_body(const fr_node *node, const char *name, int inputs, int outputs, fr_graph **body) {
    *body = fr_body_named(node, name);
    FR_CHECK_MODEL(*body, "it has no '%s'", name);
    int has = (int)(*body)->inputs.count - node->capture_count;
    FR_CHECK_MODEL(has == inputs, "its '%s' has %d inputs, but needs %d", name, has, inputs);
    has = (int)(*body)->outputs.count;
    FR_CHECK_MODEL(has >= outputs, "its '%s' has %d outputs, but needs %d", name, has, outputs);
    return NULL;
}

// A branch writes straight into the node's outputs, so it may not have more.
static fr_status find_branch(const fr_node *node, const char *name, fr_graph **body) {
    FR_TRY(find_body(node, name, 0, node->output_count, body));
    int has = (int)(*body)->outputs.count;
    FR_CHECK_MODEL(has == node->output_count, "its '%s' has %d outputs, but needs %d", name, has, node->output_count);
    return NULL;
}

static fr_status infer_if(fr_node *node) {
    fr_graph *then_body, *else_body;
    FR_TRY(find_branch(node, "then_branch", &then_body));
    FR_TRY(find_branch(node, "else_branch", &else_body));
    FR_TRY(infer_body(node, then_body));
    FR_TRY(infer_body(node, else_body));
    for (int i = 0; i < node->output_count; i++) {
        FR_TRY(check_alike(then_body->outputs.items[i], else_body->outputs.items[i]));
        pass_type(&then_body->outputs.items[i]->type, node->outputs[i]);
        pass_type(&else_body->outputs.items[i]->type, node->outputs[i]);
    }
    return NULL;
}

// Passes the node's inputs from `first` on to the body's from `first_inner` on.
static fr_status pass_inputs(const fr_node *node, int first, const fr_graph *body, int first_inner) {
    for (int i = first; i < node->input_count - node->capture_count; i++) {
        FR_CHECK_MODEL(node->inputs[i], "input %d is left out, but is not optional", i);
        pass_type(&node->inputs[i]->type, body->inputs.items[i - first + first_inner]);
    }
    return NULL;
}

static fr_status infer_loop(fr_node *node) {
    int inputs = node->input_count - node->capture_count, carried = inputs - 2;
    FR_CHECK_MODEL(carried >= 0, "it has %d inputs, but needs at least 2", inputs);
    fr_graph *body;
    FR_TRY(find_body(node, "body", inputs, 1 + (carried > node->output_count ? carried : node->output_count), &body));
    body->inputs.items[0]->type = (fr_type){FERRULE_TENSOR, FERRULE_INT64};
    body->inputs.items[1]->type = (fr_type){FERRULE_TENSOR, FERRULE_BOOL};
    FR_TRY(pass_inputs(node, 2, body, 2));
    FR_TRY(infer_body(node, body));
    for (int i = 0; i < carried; i++) FR_TRY(check_alike(body->inputs.items[2 + i], body->outputs.items[1 + i]));
    for (int i = 0; i < node->output_count; i++) {
        const fr_type *type = &body->outputs.items[1 + i]->type;
        pass_type(i < carried && !fr_type_is_known(type) ? &body->inputs.items[2 + i]->type : type, node->outputs[i]);
    }
    return NULL;
}

static fr_status infer_scan(fr_node *node) {
    int first = fr_scan_is_batched(node); // that form starts with the sequences' lengths
    int inputs = node->input_count - node->capture_count - first;
    int64_t scanned = ferrule_node_int(node, "num_scan_inputs", 0);
    FR_CHECK_MODEL(scanned >= 1 && scanned <= inputs, "'num_scan_inputs' must be from 1 to %d", inputs);
    int states = inputs - (int)scanned;
    fr_graph *body;
    FR_TRY(find_body(node, "body", inputs, states > node->output_count ? states : node->output_count, &body));
    FR_TRY(pass_inputs(node, first, body, 0));
    FR_TRY(infer_body(node, body));
    for (int i = 0; i < states; i++) FR_TRY(check_alike(body->inputs.items[i], body->outputs.items[i]));
    for (int i = 0; i < node->output_count; i++) pass_type(&body->outputs.items[i]->type, node->outputs[i]);
    return NULL;
}

static fr_status infer_sequence_map(const fr_node *node) {
    int inputs = node->input_count - node->capture_count;
    fr_graph *body;
    FR_TRY(find_body(node, "body", inputs, node->output_count, &body));
    for (int i = 0; i < inputs; i++) {
        const fr_type *type = node->inputs[i] ? &node->inputs[i]->type : NULL;
        pass_type(type && type->kind == FERRULE_SEQUENCE ? type->item : type, body->inputs.items[i]);
    }
    return infer_body(node, body);
}

static fr_status infer_bodies(fr_node *node) {
    if (fr_node_is(node, OP_If)) return infer_if(node);
    if (fr_node_is(node, OP_Loop)) return infer_loop(node);
    if (fr_node_is(node, OP_Scan)) return infer_scan(node);
    if (fr_node_is(node, OP_SequenceMap)) return infer_sequence_map(node);
    for (int i = 0; i < node->attribute_count; i++) {
        if (fr_body_at(node, i)) FR_TRY(infer_body(node, fr_body_at(node, i)));
    }
    return NULL;
}

fr_status fr_leave_if_unsupported(fr_status status, fr_node *node, fr_arena *arena) {
    if (ferrule_status_code(status) != FERRULE_UNSUPPORTED) return status;
    fr_log(FERRULE_LOG_WARNING, "%s", ferrule_status_message(status));
    node->unsupported = fr_arena_format(arena, "%s", ferrule_status_message(status));
    ferrule_status_free(status);
    node->op = NULL;
    FR_NEED(node->unsupported);
    return NULL;
}

// Only nodes from the model are held against their schemas. Those that Ferrule emits already have a descriptor.
static fr_status find_descriptor(fr_node *node, fr_arena *arena) {
    if (node->op || node->unsupported) return NULL;
    node->op = fr_op_version(node->opcode, node->opset);
    return node->op ? fr_leave_if_unsupported(fr_node_context(fr_schema_check(node), node), node, arena) : NULL;
}

static fr_status infer_node(fr_node *node, fr_arena *arena) {
    FR_TRY(find_descriptor(node, arena));
    FR_TRY(fr_node_context(infer_bodies(node), node));
    return node->op ? fr_leave_if_unsupported(fr_node_infer_types(node, arena), node, arena) : NULL;
}

fr_status fr_infer_types(fr_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(infer_node(graph->nodes.items[i], &graph->arena));
    return NULL;
}
