// The part of a descriptor that says what each version of an operator may have, and when its meaning changed.
//
// A node that has anything else means something that Ferrule does not know, so it must not run as if that were absent.
// Tests hold the descriptors against ONNX's schemas, and ONNX Runtime's.
#ifndef FR_OPS_SCHEMA_H
#define FR_OPS_SCHEMA_H

#include "graph/graph.h"

// ---- Attributes ----

typedef enum fr_attribute_type {
    ATTR_FLOAT = FERRULE_ATTRIBUTE_FLOAT,
    ATTR_INT = FERRULE_ATTRIBUTE_INT,
    ATTR_STRING = FERRULE_ATTRIBUTE_STRING,
    ATTR_TENSOR = FERRULE_ATTRIBUTE_TENSOR,
    ATTR_GRAPH = FERRULE_ATTRIBUTE_GRAPH,
    ATTR_TYPE = FERRULE_ATTRIBUTE_TYPE,
    ATTR_FLOATS = FERRULE_ATTRIBUTE_FLOATS,
    ATTR_INTS = FERRULE_ATTRIBUTE_INTS,
    ATTR_STRINGS = FERRULE_ATTRIBUTE_STRINGS,
    // An int, or ints, that must be 0 or 1, since runtimes disagree about 2. Where the standard says that any value
    // but 0 is on, as for transA, the attribute is a plain ATTR_INT.
    ATTR_SWITCH,
    ATTR_SWITCHES,
} fr_attribute_type;

// List an attribute only once the operator either obeys it or refuses it: a listed attribute no longer sends its node
// to the fallback.
typedef struct fr_known_attribute {
    const char *name;
    fr_attribute_type type;
    int since, until; // the opsets that added it and removed it; 0 if it was always there, or still is
    float otherwise;  // its default, for fr_node_number
} fr_known_attribute;

#define FR_ATTRIBUTES(...) .attributes = ((const fr_known_attribute[]){__VA_ARGS__, {0}})

// Steps through the attributes that an operator has at an opset. Start with `previous` NULL; it ends with NULL.
const fr_known_attribute *fr_schema_next(fr_opcode opcode, int opset, const fr_known_attribute *previous);
// NULL if the operator has no such attribute at that opset.
const fr_known_attribute *fr_schema_find(fr_opcode opcode, int opset, const char *name);
// ONNX's name for the type, in lower case.
const char *fr_attribute_type_name(fr_attribute_type type);
// A float or int attribute, or else its `otherwise` in the node's version. For the operators of unary.c, whose
// descriptors give the defaults.
float fr_node_number(const fr_node *node, const char *name);

// FERRULE_UNSUPPORTED, naming the first attribute, input or output of the node that its operator is not known to have.
// `node->op` is not NULL.
fr_status fr_schema_check(const fr_node *node);

// ---- History ----

// Which nodes cannot be moved across a change. Gaining an attribute needs no entry. Gaining element types needs one
// only if expansions rely on those types, since their nodes are moved to the model's opset.
typedef enum fr_change_kind {
    FR_GREW = 0,            // it only gained optional inputs or outputs, so any node that fits can be moved
    FR_EXTENDED = 1 << 0,   // it defines more cases, such as negative axes, so a new node may be wrong at an old opset
    FR_RESTRICTED = 1 << 1, // it demands more, so an old node may be wrong at a new opset
    FR_REDEFINED = FR_EXTENDED | FR_RESTRICTED,
} fr_change_kind;

typedef struct fr_change {
    int opset;
    fr_change_kind kind;
    const char *only_with;                // NULL, or an attribute without which a node is not affected
    int old_max_inputs, old_max_outputs;  // the limits before the change, if they were lower
    bool (*only_if)(const fr_node *node); // NULL, or another test that an affected node passes
    const fr_op *old;                     // the rules before the change, if they were other ones
} fr_change;

// Oldest first. ferrule_node_meaning_at answers from it.
#define FR_HISTORY(...) .history = ((const fr_change[]){__VA_ARGS__, {0}})

#endif
