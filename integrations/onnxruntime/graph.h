// Reading the host's graph, and describing it to Ferrule. Both forms point into the host's, so they last only for one
// of the host's calls.
#ifndef EP_GRAPH_H
#define EP_GRAPH_H

#include "settings.h"

typedef struct ep_value {
    const OrtValueInfo *info; // NULL where an optional one is left out
    ferrule_dtype dtype;      // undefined unless it is a tensor of a known type, and within the limit on ranks
    ep_shape shape;           // a hint, with -1 for unknown sizes; rank 0 is also what an unknown rank looks like
    bool is_constant;
} ep_value;

typedef struct ep_values {
    ep_value *items;
    const char **names;
    size_t count;
} ep_values;

typedef struct ep_node {
    const OrtNode *host;
    const char *name, *domain, *op;
    ep_values inputs; // then the values that its bodies read
    ep_values outputs;
    bool is_taken; // by an execution provider, which may be this one
    bool has_bodies;
    int since; // the opset that gave the operator its meaning
} ep_node;

typedef struct ep_graph {
    ep_arena arena;
    ep_node *nodes;
    size_t node_count;
    const char *model_path; // beside which the host's data files are; "" if they are not to be used
    ferrule_host_graph *described;
} ep_graph;

// Sets `reason` if the node must stay with the host.
typedef OrtStatus *(*ep_screen_fn)(void *context, const ep_node *node, const char **reason);

// `screen` is NULL if every node is Ferrule's. Gives a graph to free even when it fails.
OrtStatus *ep_graph_read(const OrtGraph *host, const ep_settings *settings, ep_screen_fn screen, void *context,
                         ep_graph *graph);
void ep_graph_free(ep_graph *graph);

#endif
