// The attributes, inputs and outputs that each version of an operator may have.
//
// A node that has anything else means something that Ferrule does not know, so it must not run as if that were absent.
#ifndef FR_OPS_SCHEMA_H
#define FR_OPS_SCHEMA_H

#include "ops/op.h"

typedef struct fr_schema {
    const char *name; // "Conv", or with its domain "com.microsoft.Gelu"
    int since;        // it holds from this opset until the operator's next row
    // Pairs of a type and a name, such as "int axis, floats scales". The types are ONNX's, in lower case.
    const char *attributes;
    int max_inputs, max_outputs; // 0 where the descriptor's limit holds
} fr_schema;

// Sorted by name, as strcmp orders them, and then by `since`. An operator with no row has no attributes.
extern const fr_schema fr_schemas[];
extern const size_t fr_schema_count;

typedef struct fr_schema_attribute {
    fr_string kind, name;
} fr_schema_attribute;

// The operator's rows, oldest first.
const fr_schema *fr_schema_versions(const char *domain, const char *name, size_t *count);
// Steps through a row's `attributes`. False at the end.
bool fr_schema_next_attribute(const char **cursor, fr_schema_attribute *attribute);
// Whether this version of the operator is known to have such an attribute.
bool fr_schema_has(const char *domain, const char *name, int opset, const char *attribute, fr_attribute_kind kind);

// FERRULE_UNSUPPORTED, naming the first attribute, input or output of the node that its operator is not known to have.
// `node->op` is not NULL.
fr_status fr_schema_check(const fr_node *node);

#endif
