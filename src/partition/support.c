#include "partition/support.h"

#include <stdio.h>
#include <string.h>

#include "backend/converter.h"
#include "backend/sizing.h"
#include "ops/op.h"
#include "partition/subgraph.h"

bool fr_node_is_control(const fr_node *node) {
    return node->op && (node->op->flags & FR_OP_CONTROL);
}

bool fr_node_has_op_name(const fr_node *node, const char *name) {
    size_t length = strlen(node->domain);
    bool has_domain = length && !strncmp(name, node->domain, length) && name[length] == '.';
    // "Attention" does not name the inner operator that a GroupQueryAttention became.
    if (!has_domain && fr_opcode_is_inner(node->opcode)) return false;
    return !strcmp(has_domain ? name + length + 1 : name, node->op_type);
}

static bool refuse(char *reason, const char *text) {
    if (reason) snprintf(reason, FR_REASON_SIZE, "%s", text);
    return false;
}

// Why a backend that compiles for exact shapes cannot have the node.
static const char *why_not_static(const fr_node *node) {
    if (!node->op) return FR_REASON_NO_SHAPE_RULE;
    if (!fr_input_types_are_known(node)) return "the type of an input is not known until the model runs";
    if (fr_node_is_composite(node)) return "it was kept whole for another backend";
    return "its shapes depend on data, and the backend compiles for exact shapes";
}

bool fr_device_supports(const ferrule_device *device, const fr_node *node, bool is_derived,
                        char reason[FR_REASON_SIZE]) {
    if (fr_node_is_control(node)) {
        return fr_device_keeps(device, node) == FR_KEEP ||
               refuse(reason, "the runtime runs it, and partitions its bodies");
    }
    bool is_static = fr_node_is_static(node);
    bool needs_no_converter = is_derived && is_static && fr_device_has(device, FERRULE_BACKEND_QUICK_PLANS);
    if (!needs_no_converter && !fr_device_converter(device, node, reason)) return false;
    const fr_edge *unusual = fr_device_has(device, FERRULE_BACKEND_ALL_VALUES) ? NULL : fr_node_unusual_edge(node);
    if (unusual) {
        if (reason) {
            snprintf(reason, FR_REASON_SIZE, "'%.40s' is %s, and the backend takes only tensors of numbers",
                     unusual->name, fr_type_text(&unusual->type).chars);
        }
        return false;
    }
    return is_static || fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE) || fr_device_sizes_outputs(device, node) ||
           refuse(reason, why_not_static(node));
}
