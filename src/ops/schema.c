#include "ops/schema.h"

#include <inttypes.h>
#include <string.h>

#include "ops/rules.h"

// Until this opset many operators had `consumed_inputs`, a hint about memory that changes no result.
#define FIRST_OPSET_WITHOUT_HINTS 6
// Descriptors do not record every change before this opset.
#define FIRST_OPSET_WITH_HISTORY 7

const fr_known_attribute *fr_schema_next(fr_opcode opcode, int opset, const fr_known_attribute *previous) {
    const fr_known_attribute *known = previous ? previous + 1 : fr_op_of(opcode)->attributes;
    for (; known && known->name; known++) {
        if (known->since <= opset && (!known->until || opset < known->until)) return known;
    }
    return NULL;
}

const fr_known_attribute *fr_schema_find(fr_opcode opcode, int opset, const char *name) {
    const fr_known_attribute *known = fr_schema_next(opcode, opset, NULL);
    while (known && strcmp(known->name, name) != 0) known = fr_schema_next(opcode, opset, known);
    return known;
}

static ferrule_attribute_kind kind_of(fr_attribute_type type) {
    return (ferrule_attribute_kind)(type == ATTR_SWITCH ? ATTR_INT : type == ATTR_SWITCHES ? ATTR_INTS : type);
}

const char *fr_attribute_type_name(fr_attribute_type type) {
    static const char *const names[] = {
        [FERRULE_ATTRIBUTE_FLOAT] = "float",     [FERRULE_ATTRIBUTE_INT] = "int",
        [FERRULE_ATTRIBUTE_STRING] = "string",   [FERRULE_ATTRIBUTE_TENSOR] = "tensor",
        [FERRULE_ATTRIBUTE_GRAPH] = "graph",     [FERRULE_ATTRIBUTE_TYPE] = "type_proto",
        [FERRULE_ATTRIBUTE_FLOATS] = "floats",   [FERRULE_ATTRIBUTE_INTS] = "ints",
        [FERRULE_ATTRIBUTE_STRINGS] = "strings",
    };
    return names[kind_of(type)];
}

float fr_node_number(const fr_node *node, const char *name) {
    const fr_known_attribute *known = fr_schema_find(node->opcode, node->opset, name);
    if (known->type == ATTR_FLOAT) return ferrule_node_float(node, name, known->otherwise);
    return (float)ferrule_node_int(node, name, (int64_t)known->otherwise);
}

// ---- Checking a node ----

// ONNX's checker leaves names that start with two underscores to tools, for notes of their own.
static bool has_no_meaning(const fr_node *node, const char *attribute) {
    if (!strncmp(attribute, "__", 2)) return true;
    return !node->domain[0] && node->opset < FIRST_OPSET_WITHOUT_HINTS && !strcmp(attribute, "consumed_inputs");
}

static fr_status check_attribute(const fr_node *node, const fr_attribute *attribute) {
    const char *name = attribute->name;
    if (has_no_meaning(node, name)) return NULL;
    const fr_known_attribute *known = fr_schema_find(node->opcode, node->opset, name);
    FR_CHECK_SUPPORT(known, "Ferrule does not know its attribute '%s' in opset %d", name, node->opset);
    FR_CHECK_SUPPORT(attribute->kind == kind_of(known->type),
                     "its attribute '%s' has the type %s, but Ferrule knows it only as %s", name,
                     fr_attribute_type_name((fr_attribute_type)attribute->kind), fr_attribute_type_name(known->type));
    FR_CHECK_MODEL(ferrule_node_find_attribute(node, name, attribute->kind) == attribute,
                   "it has the attribute '%s' twice", name);
    for (size_t i = 0; (known->type == ATTR_SWITCH || known->type == ATTR_SWITCHES) && i < attribute->count; i++) {
        int64_t value = attribute->ints[i];
        FR_CHECK_SUPPORT(value == 0 || value == 1, "attribute '%s' is %" PRId64 ", but only 0 and 1 are supported",
                         name, value);
    }
    return NULL;
}

typedef struct limits {
    int inputs, outputs; // or FR_ANY_COUNT
} limits;

static limits limits_at(fr_opcode opcode, int opset) {
    limits most = {0};
    for (const fr_change *change = fr_op_of(opcode)->history; change && change->opset; change++) {
        if (opset < change->opset && !most.inputs) most.inputs = change->old_max_inputs;
        if (opset < change->opset && !most.outputs) most.outputs = change->old_max_outputs;
    }
    const fr_op *op = fr_op_version(opcode, opset);
    if (!most.inputs) most.inputs = op->max_inputs;
    if (!most.outputs) most.outputs = op->max_outputs ? op->max_outputs : 1;
    return most;
}

// The index of the first edge past the limit that is not left out, or -1.
static int first_extra(fr_edge *const *edges, int count, int most) {
    for (int i = most; most != FR_ANY_COUNT && i < count; i++) {
        if (edges[i]) return i;
    }
    return -1;
}

static fr_status check_count(const fr_node *node, const char *role, fr_edge *const *edges, int count, int most) {
    int i = first_extra(edges, count, most);
    FR_CHECK_SUPPORT(i < 0, "Ferrule does not know its %s %d ('%s'): in opset %d it knows at most %d", role, i,
                     edges[i]->name, node->opset, most);
    return NULL;
}

fr_status fr_schema_check(const fr_node *node) {
    for (int i = 0; i < node->attribute_count; i++) FR_TRY(check_attribute(node, &node->attributes[i]));
    limits most = limits_at(node->opcode, node->opset);
    FR_TRY(check_count(node, "input", node->inputs, node->input_count - node->capture_count, most.inputs));
    return check_count(node, "output", node->outputs, node->output_count, most.outputs);
}

// ---- Moving a node to another opset ----

static bool blocks_move(const fr_change *change, const fr_node *node, int opset) {
    bool goes_back = opset < change->opset && change->opset <= node->opset;
    bool goes_forward = node->opset < change->opset && change->opset <= opset;
    if (!(goes_back && change->kind & FR_EXTENDED) && !(goes_forward && change->kind & FR_RESTRICTED)) return false;
    if (change->only_if && !change->only_if(node)) return false;
    bool is_affected = !change->only_with;
    for (int i = 0; !is_affected && i < node->attribute_count; i++)
        is_affected = !strcmp(node->attributes[i].name, change->only_with);
    return is_affected;
}

ferrule_meaning ferrule_node_meaning_at(const fr_node *node, int opset) {
    if (opset == node->opset) return FERRULE_MEANING_SAME;
    if (!fr_op_version(node->opcode, opset)) return FERRULE_MEANING_UNKNOWN;
    for (const fr_change *change = fr_op_of(node->opcode)->history; change && change->opset; change++) {
        if (blocks_move(change, node, opset)) return FERRULE_MEANING_CHANGED;
    }
    limits most = limits_at(node->opcode, opset);
    bool fits = (node->domain[0] || fr_min(opset, node->opset) >= FIRST_OPSET_WITH_HISTORY) &&
                first_extra(node->inputs, node->input_count - node->capture_count, most.inputs) < 0 &&
                first_extra(node->outputs, node->output_count, most.outputs) < 0;
    for (int i = 0; fits && i < node->attribute_count; i++)
        fits = fr_schema_find(node->opcode, opset, node->attributes[i].name);
    return fits ? FERRULE_MEANING_SAME : FERRULE_MEANING_UNKNOWN;
}
