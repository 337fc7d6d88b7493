// The text form of a graph. Every string from the model is escaped, so each node stays on a line of its own:
//
//     graph(%0: float32[?, 64]) {  # features
//       %2: float32[?, 48] = MatMul(%0, float32[64, 48])  # the node's name
//       return %2
//     }
#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"
#include "graph/element.h"
#include "graph/graph.h"

#define SHOWN_ITEMS 8
#define SHOWN_STRING_BYTES 40

static void print_graph(fr_text *text, const fr_graph *graph, int indent);

static void print_weight(fr_text *text, const fr_weight *weight) {
    const fr_tensor *tensor = &weight->tensor;
    int64_t count = fr_shape_count(&tensor->shape);
    fr_text_add(text, "%s%s", ferrule_dtype_name(tensor->dtype), fr_shape_text(&tensor->shape).chars);
    bool is_real = fr_dtype_is_float(tensor->dtype) || fr_dtype_is_integer(tensor->dtype);
    if (!tensor->data || count > SHOWN_ITEMS || !(is_real || tensor->dtype == FERRULE_BOOL)) return;
    fr_text_add(text, "{");
    for (int64_t i = 0; i < count; i++) {
        if (i) fr_text_add(text, ", ");
        if (fr_dtype_is_float(tensor->dtype)) {
            fr_text_add(text, "%g", fr_get_real(tensor, i));
        } else if (tensor->dtype == FERRULE_UINT64) {
            fr_text_add(text, "%" PRIu64, (uint64_t)fr_get_int(tensor, i));
        } else {
            fr_text_add(text, "%" PRId64, fr_get_int(tensor, i));
        }
    }
    fr_text_add(text, "}");
}

static void print_edges(fr_text *text, fr_edge *const *edges, size_t count, bool with_types) {
    for (size_t i = 0; i < count; i++) {
        const fr_edge *edge = edges[i];
        if (i) fr_text_add(text, ", ");
        if (!edge) {
            fr_text_add(text, "_");
        } else if (edge->weight) {
            print_weight(text, edge->weight);
        } else if (!with_types) {
            fr_text_add(text, "%%%zu", edge->id);
        } else if (edge->type.kind != FERRULE_TENSOR) {
            fr_text_add(text, "%%%zu: %s", edge->id, fr_type_text(&edge->type).chars);
        } else {
            fr_text_add(text, "%%%zu: %s%s", edge->id, ferrule_dtype_name(edge->type.dtype),
                        fr_shape_text(&edge->shape).chars);
        }
    }
}

static void print_string(fr_text *text, const fr_string *string) {
    char shown[SHOWN_STRING_BYTES + 1];
    snprintf(shown, sizeof shown, "%.*s", SHOWN_STRING_BYTES, string->bytes);
    fr_text_add(text, "\"");
    fr_text_add_escaped(text, shown);
    fr_text_add(text, "%s\"", string->length > SHOWN_STRING_BYTES ? "..." : "");
}

static void print_item(fr_text *text, const fr_attribute *attribute, size_t index, int indent) {
    switch (attribute->kind) {
    case FERRULE_ATTRIBUTE_FLOAT:
    case FERRULE_ATTRIBUTE_FLOATS: fr_text_add(text, "%g", attribute->floats[index]); break;
    case FERRULE_ATTRIBUTE_INT:
    case FERRULE_ATTRIBUTE_INTS: fr_text_add(text, "%" PRId64, attribute->ints[index]); break;
    case FERRULE_ATTRIBUTE_STRING:
    case FERRULE_ATTRIBUTE_STRINGS: print_string(text, &attribute->strings[index]); break;
    case FERRULE_ATTRIBUTE_TENSOR: print_weight(text, attribute->tensor); break;
    case FERRULE_ATTRIBUTE_TYPE: fr_text_add(text, "%s", fr_type_text(attribute->type).chars); break;
    case FERRULE_ATTRIBUTE_GRAPH: print_graph(text, attribute->graph, indent); break;
    }
}

static void print_attribute(fr_text *text, const fr_attribute *attribute, int indent) {
    bool is_list = attribute->kind >= FERRULE_ATTRIBUTE_FLOATS;
    fr_text_add(text, " ");
    fr_text_add_escaped(text, attribute->name);
    fr_text_add(text, "=%s", is_list ? "[" : "");
    for (size_t i = 0; i < attribute->count && i < SHOWN_ITEMS; i++) {
        if (i) fr_text_add(text, ", ");
        print_item(text, attribute, i, indent);
    }
    if (is_list) fr_text_add(text, "%s]", attribute->count > SHOWN_ITEMS ? ", ..." : "");
}

static void print_node(fr_text *text, const fr_node *node, int indent) {
    fr_text_add(text, "%*s", indent, "");
    print_edges(text, node->outputs, (size_t)node->output_count, true);
    fr_text_add(text, " = ");
    fr_text_add_escaped(text, node->domain);
    if (*node->domain) fr_text_add(text, ".");
    fr_text_add_escaped(text, node->op_type);
    fr_text_add(text, "(");
    print_edges(text, node->inputs, (size_t)node->input_count, false);
    fr_text_add(text, ")");
    for (int i = 0; i < node->attribute_count; i++) print_attribute(text, &node->attributes[i], indent);
    fr_text_add(text, "  # ");
    fr_text_add_escaped(text, node->name);
    if (node->choice.precision > FR_PRECISION_F32)
        fr_text_add(text, " [%s]", fr_precision_name(node->choice.precision));
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && input->calibration && !input->weight)
            fr_text_add(text, " [%%%zu is calibrated along axis %d]", input->id, input->calibration->axis);
    }
    fr_text_add(text, "\n");
}

static void print_graph(fr_text *text, const fr_graph *graph, int indent) {
    int inner = indent + 2;
    fr_text_add(text, "graph(");
    print_edges(text, graph->inputs.items, graph->inputs.count, true);
    fr_text_add(text, ") {");
    for (size_t i = 0; i < graph->inputs.count; i++) {
        fr_text_add(text, i ? ", " : "  # ");
        fr_text_add_escaped(text, graph->inputs.items[i]->name);
    }
    fr_text_add(text, "\n");
    for (size_t i = 0; i < graph->nodes.count; i++) print_node(text, graph->nodes.items[i], inner);
    fr_text_add(text, "%*sreturn ", inner, "");
    print_edges(text, graph->outputs.items, graph->outputs.count, false);
    fr_text_add(text, "\n%*s}", indent, "");
}

fr_status fr_graph_print(const fr_graph *graph, char **text) {
    fr_text printed = {0};
    print_graph(&printed, graph, 0);
    fr_text_add(&printed, "\n");
    return fr_text_finish(&printed, text);
}
