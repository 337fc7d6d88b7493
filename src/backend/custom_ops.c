#include "backend/custom_ops.h"

#include <string.h>

#include "ops/op.h"

#define MOST_PORTS 32 // inputs, or outputs; `shape_inputs` has a bit for each input

typedef struct custom_op {
    fr_op descriptor;
    ferrule_operator rules;
} custom_op;

static const ferrule_operator *rules_of(const fr_node *node) {
    return &((const custom_op *)node->op)->rules;
}

// The rules get arrays as long as the operator allows, since a node may leave out its last inputs and outputs.
static fr_status apply_type_rule(fr_node *node, fr_arena *arena) {
    (void)arena;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && node->inputs[i]->type.kind != FERRULE_TENSOR)
            return fr_error(FERRULE_INVALID_MODEL, "input %d ('%s') must be a tensor", i, node->inputs[i]->name);
    }
    const fr_edge *first = fr_node_input(node, 0);
    ferrule_dtype dtypes[MOST_PORTS];
    for (int i = 0; i < MOST_PORTS; i++) dtypes[i] = first ? first->type.dtype : FERRULE_UNDEFINED;
    if (rules_of(node)->types) FR_TRY(rules_of(node)->types(node, dtypes));
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        if (!ferrule_dtype_size(dtypes[i]))
            return fr_error(FERRULE_BACKEND_ERROR, "its type rule gave output %d no element type", i);
        node->outputs[i]->type = (fr_type){FERRULE_TENSOR, dtypes[i]};
    }
    return NULL;
}

static fr_status apply_shape_rule(fr_call *call) {
    const fr_node *node = call->node;
    const fr_tensor *inputs[MOST_PORTS];
    fr_tensor outputs[MOST_PORTS];
    for (int i = 0; i < MOST_PORTS; i++) {
        inputs[i] = fr_call_input(call, i);
        outputs[i] = (fr_tensor){fr_node_output(node, i) ? call->out[i].dtype : FERRULE_UNDEFINED};
    }
    FR_TRY(rules_of(node)->shapes(node, inputs, outputs));
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) call->out[i].shape = outputs[i].shape;
    }
    return NULL;
}

fr_status fr_custom_ops_check(const ferrule_backend *backend) {
    for (size_t i = 0; backend->operators && backend->operators[i]; i++) {
        ferrule_operator rules;
        fr_copy_sized(&rules, sizeof rules, backend->operators[i]);
        if (!rules.name || !rules.shapes)
            return fr_error(FERRULE_INVALID_ARGUMENT, "a custom operator needs its size, name and shapes");
        if (rules.inputs < 0 || rules.optional_inputs < 0 || rules.optional_inputs > MOST_PORTS - rules.inputs ||
            rules.outputs < 0 || rules.outputs > MOST_PORTS) {
            return fr_error(FERRULE_INVALID_ARGUMENT,
                            "the custom operator %s must have from 0 to %d inputs, and outputs", rules.name,
                            MOST_PORTS);
        }
    }
    return NULL;
}

static const ferrule_operator *find_rules(const fr_device_set *devices, const fr_node *node) {
    for (size_t i = 0; i < devices->opened.count; i++) {
        for (const ferrule_operator *const *each = devices->opened.items[i]->backend.operators; each && *each; each++) {
            const char *domain = (*each)->domain ? (*each)->domain : "";
            if (!strcmp(domain, node->domain) && !strcmp((*each)->name, node->op_type)) return *each;
        }
    }
    return NULL;
}

static fr_status attach(fr_graph *graph, const fr_device_set *devices, fr_arena *arena) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        bool has_body = false;
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->attributes[i].kind != FERRULE_ATTRIBUTE_GRAPH) continue;
            has_body = true;
            FR_TRY(attach(node->attributes[i].graph, devices, arena));
        }
        const ferrule_operator *given = node->opcode == OP_UNKNOWN && !has_body ? find_rules(devices, node) : NULL;
        if (!given) continue;
        custom_op *op = fr_arena_alloc(arena, 1, sizeof *op);
        FR_NEED(op);
        fr_copy_sized(&op->rules, sizeof op->rules, given);
        op->descriptor = (fr_op){FR_INPUTS(op->rules.inputs, op->rules.inputs + op->rules.optional_inputs),
                                 .max_outputs = op->rules.outputs,
                                 .flags = FR_OP_CUSTOM,
                                 .shape_inputs = op->rules.shape_inputs,
                                 .types = apply_type_rule,
                                 .shapes = apply_shape_rule};
        node->op = &op->descriptor;
    }
    return NULL;
}

fr_status fr_custom_ops_attach(fr_graph *graph, const fr_device_set *devices) {
    return attach(graph, devices, &graph->arena);
}
