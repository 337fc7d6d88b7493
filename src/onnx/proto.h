// A model's protobuf messages as the file has them, in which nodes still refer to values by name. Parsing makes these,
// and linking turns them into a graph.
#ifndef FR_ONNX_PROTO_H
#define FR_ONNX_PROTO_H

#include "onnx/overrides.h"
#include "onnx/source.h"
#include "onnx/wire.h"

// How deep bodies, function calls and types may nest.
#define FR_MAX_NESTING 32

typedef struct fr_graph_proto fr_graph_proto;
typedef struct fr_opset_import fr_opset_import;
typedef FR_LIST(fr_opset_import) fr_opset_list;

typedef struct fr_attribute_proto {
    fr_attribute value;         // complete, unless one of the next two is set
    const char *reference;      // the attribute of the enclosing function that gives the value
    const fr_graph_proto *body; // of a graph attribute
} fr_attribute_proto;

typedef FR_LIST(fr_attribute_proto) fr_attribute_proto_list;

typedef struct fr_node_proto {
    const char *name, *op_type, *domain, *overload;
    fr_name_list inputs, outputs;
    fr_attribute_proto_list attributes;
} fr_node_proto;

typedef struct fr_value_proto {
    const char *name;
    fr_type type;
    fr_shape shape;
    const char *dim_names[FR_MAX_RANK];
} fr_value_proto;

typedef struct fr_tensor_proto {
    const char *name;
    fr_weight *weight;
} fr_tensor_proto;

typedef FR_LIST(const fr_node_proto *) fr_node_proto_list;
typedef FR_LIST(const fr_value_proto *) fr_value_proto_list;

struct fr_graph_proto {
    const char *name, *description;
    fr_node_proto_list nodes;
    FR_LIST(fr_tensor_proto) initializers;
    fr_value_proto_list inputs, outputs, inner_values;
};

typedef struct fr_function_proto {
    const char *name, *domain, *overload;
    fr_name_list inputs, outputs;
    fr_node_proto_list nodes;
    fr_attribute_proto_list defaults;
    fr_opset_list opsets;
} fr_function_proto;

typedef struct fr_model_proto {
    const fr_graph_proto *graph;
    FR_LIST(fr_function_proto *) functions;
    fr_opset_list opsets;
} fr_model_proto;

// The functions below report failure through `wire`.
typedef struct fr_parser {
    fr_wire wire;
    fr_arena *lasting;        // for what the graph keeps: names, attributes, types and weights
    fr_arena scratch;         // for the messages above
    fr_source_finder *finder; // NULL where there can be no external data
    fr_overrides *overrides;  // may be NULL
    bool is_in_input;         // of the top graph, whose free dimensions may be overridden
    int depth;
} fr_parser;

// Also fills in the model's metadata.
fr_model_proto fr_parse_model(fr_parser *parser, fr_model *model);
// The weight is resident if it is small or holds strings, and NULL on failure.
fr_tensor_proto fr_parse_tensor(fr_parser *parser, fr_span message);
// The weight that overrides the one of this name. NULL if there is none, or on failure.
fr_weight *fr_parse_override(fr_parser *parser, const char *name);
// As fr_parse_tensor, unless the tensor is overridden. Its own elements are then not even looked for.
fr_tensor_proto fr_parse_initializer(fr_parser *parser, fr_span message);
fr_tensor_proto fr_parse_sparse_tensor(fr_parser *parser, fr_span message);
// Adds the sizes in a repeated field to a shape.
void fr_parse_dims(fr_parser *parser, const fr_field *field, fr_shape *shape);
fr_setting fr_parse_entry(fr_parser *parser, fr_span message, fr_arena *arena);
// Sets the value's type, and its shape if it is a tensor.
void fr_parse_type(fr_parser *parser, fr_span message, fr_value_proto *value);
// Goes one level deeper, unless that is too deep. The caller then decrements `depth`.
bool fr_parser_descend(fr_parser *parser);

// Makes the model's graph, and lists its default edges.
fr_status fr_link_model(const fr_model_proto *proto, fr_model *model);

#endif
