#include "ops/schema.h"

#include <stdio.h>
#include <string.h>

#include "ops/rules.h"

// Until this opset many operators had `consumed_inputs`, a hint about memory that changes no result.
#define FIRST_OPSET_WITHOUT_HINTS 6

const fr_schema *fr_schema_versions(const char *domain, const char *name, size_t *count) {
    char wanted[96];
    snprintf(wanted, sizeof wanted, "%s%s%s", domain, *domain ? "." : "", name);
    size_t low = 0, high = fr_schema_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(fr_schemas[middle].name, wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *count = 0;
    while (low + *count < fr_schema_count && !strcmp(fr_schemas[low + *count].name, wanted)) ++*count;
    return &fr_schemas[low];
}

static const fr_schema *find_schema(const char *domain, const char *name, int opset) {
    static const fr_schema no_attributes = {.attributes = ""};
    size_t count;
    const fr_schema *versions = fr_schema_versions(domain, name, &count);
    while (count > 1 && versions[count - 1].since > opset) count--;
    return count ? &versions[count - 1] : &no_attributes;
}

static fr_string next_word(const char **cursor) {
    const char *start = *cursor + strspn(*cursor, ", ");
    size_t length = strcspn(start, ", ");
    *cursor = start + length;
    return (fr_string){start, length};
}

bool fr_schema_next_attribute(const char **cursor, fr_schema_attribute *attribute) {
    attribute->kind = next_word(cursor);
    attribute->name = next_word(cursor);
    return attribute->name.length > 0;
}

static const char *kind_name(fr_attribute_kind kind) {
    static const char *const names[] = {
        [FR_ATTRIBUTE_FLOAT] = "float",   [FR_ATTRIBUTE_INT] = "int",     [FR_ATTRIBUTE_STRING] = "string",
        [FR_ATTRIBUTE_TENSOR] = "tensor", [FR_ATTRIBUTE_GRAPH] = "graph", [FR_ATTRIBUTE_TYPE] = "type_proto",
        [FR_ATTRIBUTE_FLOATS] = "floats", [FR_ATTRIBUTE_INTS] = "ints",   [FR_ATTRIBUTE_STRINGS] = "strings",
    };
    return names[kind];
}

static bool spells(fr_string word, const char *text) {
    return !strncmp(text, word.bytes, word.length) && !text[word.length];
}

static bool find_attribute(const fr_schema *schema, const char *name, fr_schema_attribute *found) {
    for (const char *cursor = schema->attributes; fr_schema_next_attribute(&cursor, found);) {
        if (spells(found->name, name)) return true;
    }
    return false;
}

bool fr_schema_has(const char *domain, const char *name, int opset, const char *attribute, fr_attribute_kind kind) {
    fr_schema_attribute found;
    return find_attribute(find_schema(domain, name, opset), attribute, &found) && spells(found.kind, kind_name(kind));
}

// ONNX's checker leaves names that start with two underscores to tools, for notes of their own.
static bool has_no_meaning(const fr_node *node, const char *attribute) {
    if (!strncmp(attribute, "__", 2)) return true;
    return !node->domain[0] && node->opset < FIRST_OPSET_WITHOUT_HINTS && !strcmp(attribute, "consumed_inputs");
}

static fr_status check_attribute(const fr_schema *schema, const fr_node *node, const fr_attribute *attribute) {
    if (has_no_meaning(node, attribute->name)) return NULL;
    fr_schema_attribute known;
    if (!find_attribute(schema, attribute->name, &known)) {
        return fr_error(FERRULE_UNSUPPORTED, "Ferrule does not know its attribute '%s' in opset %d", attribute->name,
                        node->opset);
    }
    const char *kind = kind_name(attribute->kind);
    if (!spells(known.kind, kind)) {
        return fr_error(FERRULE_UNSUPPORTED, "its attribute '%s' has the type %s, but Ferrule knows it only as %.*s",
                        attribute->name, kind, (int)known.kind.length, known.kind.bytes);
    }
    if (fr_node_attribute(node, attribute->name, attribute->kind) == attribute) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "it has the attribute '%s' twice", attribute->name);
}

static fr_status check_count(const fr_node *node, const char *role, fr_edge *const *edges, int count, int most) {
    for (int i = most; most != FR_ANY_COUNT && i < count; i++) {
        if (!edges[i]) continue;
        return fr_error(FERRULE_UNSUPPORTED, "Ferrule does not know its %s %d ('%s'): in opset %d it knows at most %d",
                        role, i, edges[i]->name, node->opset, most);
    }
    return NULL;
}

fr_status fr_schema_check(const fr_node *node) {
    const fr_op *op = node->op;
    const fr_schema *schema = find_schema(node->domain, node->op_type, node->opset);
    for (int i = 0; i < node->attribute_count; i++) FR_TRY(check_attribute(schema, node, &node->attributes[i]));
    FR_TRY(fr_check_switches(node));

    int inputs = node->input_count - node->capture_count;
    if (schema->max_inputs) FR_TRY(check_count(node, "input", node->inputs, inputs, schema->max_inputs));
    if (schema->max_outputs)
        FR_TRY(check_count(node, "output", node->outputs, node->output_count, schema->max_outputs));
    FR_TRY(check_count(node, "input", node->inputs, inputs, op->max_inputs));
    return check_count(node, "output", node->outputs, node->output_count, op->max_outputs ? op->max_outputs : 1);
}
