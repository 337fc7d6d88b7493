// The graph, in SSA form: nodes in topological order, joined by edges that each have one producer.
//
// Names, attributes and weights are immutable, and copies of a graph share them, so a copy must not outlive its
// original. A body (of If, Loop or Scan) refers to nothing outside itself. The outer values that it captures are
// appended to the inputs of its node, and to those of each of that node's bodies. A captured constant is a constant of
// the body.
#ifndef FR_GRAPH_GRAPH_H
#define FR_GRAPH_GRAPH_H

#include "ferrule/backend.h"
#include "graph/opcode.h"
#include "graph/precision.h"
#include "graph/weight.h"

#define FR_NEWEST_OPSET 29
// The opset of the nodes that Ferrule makes itself, unless their graph is newer. It lags behind the newest,
// so that other runtimes can take those nodes.
#define FR_BASE_OPSET 26

typedef struct ferrule_graph fr_graph;
typedef struct ferrule_node fr_node;
typedef struct ferrule_edge fr_edge;
typedef ferrule_type fr_type;
typedef ferrule_attribute fr_attribute;
typedef struct fr_op fr_op;
typedef struct fr_random_stream fr_random_stream;

struct ferrule_edge {
    size_t id; // its index in the graph's `edges`
    const char *name;
    fr_type type;
    fr_shape shape;          // exact for constants and in a specialised graph; else a hint
    bool shape_is_checked;   // it is a model's input, whose rank and fixed sizes every run is held to
    int token_set;           // not 0 if only its first rows hold values; see ops/nn/packed_tokens.h
    const fr_weight *weight; // of a constant
    fr_node *producer;       // NULL for constants and inputs
    fr_edge *replacement;    // see fr_edge_replace

    const fr_calibration *calibration; // or NULL; it outlives the graph

    // Set by fr_graph_tidy.
    fr_node **uses; // in the graph's order, and once for each input that it feeds
    int use_count;
    bool is_output;
};

struct ferrule_node {
    size_t id;          // its index in the graph's `nodes`, after fr_graph_tidy
    const char *name;   // never empty
    const char *domain; // "" for ONNX's own
    const char *op_type;
    fr_opcode opcode;            // follows from the two above; fr_graph_add_node sets it if it is left zero
    int opset;                   // the version of `domain` that gives the node its meaning
    const fr_op *op;             // NULL if Ferrule does not know the operator
    fr_edge **inputs, **outputs; // NULL where one is left out
    int input_count, output_count;
    int capture_count; // how many of the last inputs its bodies capture
    const fr_attribute *attributes;
    int attribute_count;
    double flops;             // at the nominal shapes, or the real ones in a specialised graph
    const char *unsupported;  // why `op` is NULL, if Ferrule knows the operator but not this form of it
    fr_random_stream *stream; // of a random operator, in a session
    const void *table;        // what the descriptor's `tabulate` made of the attributes; copies share it
    fr_layer_choice choice;   // the nodes that a rewrite makes from this one inherit it
};

// A pass over one element takes about as long as this many operations of a matrix product.
#define FR_FLOPS_PER_ELEMENT 16

typedef FR_LIST(fr_edge *) fr_edge_list;
typedef FR_LIST(fr_node *) fr_node_list;

struct ferrule_graph {
    fr_arena arena;
    const char *name;
    int opset; // of ONNX's own domain, as the model imports it
    fr_node_list nodes;
    fr_edge_list edges;
    fr_edge_list inputs;
    fr_edge_list outputs;       // an output may be an input, a constant, or another output
    FR_LIST(fr_graph *) bodies; // those that this graph owns
};

// Functions that return a pointer return NULL if there is no memory.
fr_graph *fr_graph_create(const char *name, int opset);
void fr_graph_free(fr_graph *graph);
// Copies the graph and its bodies, and tidies the copy. If the original is tidy, nodes and edges keep their ids.
fr_status fr_graph_clone(const fr_graph *graph, fr_graph **clone);
// Adds an edge of unknown type and shape. `name` is not copied.
fr_edge *fr_graph_add_edge(fr_graph *graph, const char *name);
fr_edge *fr_graph_add_constant(fr_graph *graph, const char *name, const fr_weight *weight);
// Appends a node with the fields of `like`, and new arrays of inputs and outputs, all NULL.
fr_node *fr_graph_add_node(fr_graph *graph, const fr_node *like);
// Adds an edge with the name, type, shape and weight of one from any graph.
fr_edge *fr_graph_copy_edge(fr_graph *graph, const fr_edge *edge);
// Appends copies of another graph's nodes, which share their bodies. `copies` maps that graph's edge ids to edges of
// this one, and an edge that has no entry yet is copied.
fr_status fr_graph_copy_nodes(fr_graph *graph, const fr_node_list *nodes, fr_edge **copies);
// Gives a copy of a node its own edges, so that changes to either leave the other alone. These edges belong to no
// graph, and have no producer or list of uses. Returns false if there is no memory.
bool fr_node_detach(fr_node *node, fr_arena *arena);
// Makes every reader of `edge` read `replacement` instead. This takes effect at the next fr_graph_tidy, or the next
// step of a rewrite.
void fr_edge_replace(fr_edge *edge, fr_edge *replacement);
// Applies replacements, eliminates dead nodes and edges, renumbers the rest, and rebuilds each edge's list of uses. A
// graph is "tidy" from then until its next change.
fr_status fr_graph_tidy(fr_graph *graph);
// Sorts the nodes topologically, moving as few as it can, and then tidies the graph. A cycle is an error.
fr_status fr_graph_sort(fr_graph *graph);
// For qsort, on an array of pointers to nodes.
int fr_compare_node_ids(const void *a, const void *b);
// Checks the invariants above.
fr_status fr_graph_verify(const fr_graph *graph);
// One line for each node.
fr_status fr_graph_print(const fr_graph *graph, char **text);
// Hashes the graph's structure: operators, attributes, edges, types and the keys of weights, but not names.
fr_key fr_graph_key(const fr_graph *graph);
// Hashes what a node computes: its operator, attributes and inputs (constants by key, other edges by id).
fr_key fr_node_key(const fr_node *node);

static inline fr_edge *fr_node_input(const fr_node *node, int index) {
    return index < node->input_count ? node->inputs[index] : NULL;
}

static inline fr_edge *fr_node_output(const fr_node *node, int index) {
    return index < node->output_count ? node->outputs[index] : NULL;
}

// Whether `marks`, which is indexed by edge id, is true for any of the node's outputs.
static inline bool fr_any_output_is(const fr_node *node, const bool *marks) {
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && marks[node->outputs[i]->id]) return true;
    }
    return false;
}

// Follows the chain of replacements from `edge`, which may be NULL, to its end.
static inline fr_edge *fr_edge_resolve(fr_edge *edge) {
    while (edge && edge->replacement) edge = edge->replacement;
    return edge;
}

// Returns the elements of a constant that is in memory, as all small ones are. Returns NULL for any other edge, or for
// NULL.
static inline const fr_tensor *fr_edge_tensor(const fr_edge *edge) {
    return edge && edge->weight && edge->weight->tensor.data ? &edge->weight->tensor : NULL;
}

// Whether a node reads the edge or it is an output, in a tidy graph.
static inline bool fr_edge_is_read(const fr_edge *edge) {
    return edge->use_count || edge->is_output;
}

// Returns the graph that is the attribute of this name, or NULL if there is none.
static inline fr_graph *fr_body_named(const fr_node *node, const char *name) {
    const fr_attribute *attribute = ferrule_node_find_attribute(node, name, FERRULE_ATTRIBUTE_GRAPH);
    return attribute ? attribute->graph : NULL;
}

// Whether the type, and that of any items, is known.
bool fr_type_is_known(const fr_type *type);
bool fr_type_equal(const fr_type *a, const fr_type *b);
// For messages: fr_type_text(&type).chars is "seq(tensor(float))", and lasts to the end of the full expression.
typedef struct fr_type_chars {
    char chars[160];
} fr_type_chars;
fr_type_chars fr_type_text(const fr_type *type);

// `node` may be NULL.
static inline bool fr_node_is(const fr_node *node, fr_opcode opcode) {
    return node && node->opcode == opcode;
}

// Whether the edge, which may be NULL, is a constant with one element.
bool fr_edge_scalar(const fr_edge *edge, double *value);
// Puts "node 'name' (Op): " before the message. Passes NULL through.
fr_status fr_node_context(fr_status status, const fr_node *node);

#endif
