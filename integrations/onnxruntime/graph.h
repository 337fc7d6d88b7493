// The host's graph as plain structs. It points into the host's, so it too lasts only for one of the host's calls.
#ifndef EP_GRAPH_H
#define EP_GRAPH_H

#include "host.h"

typedef struct ep_node ep_node;

typedef struct ep_value {
    const char *name;
    const OrtValueInfo *info;
    ferrule_dtype dtype; // undefined unless it is a tensor of a known type, and within the limit on ranks
    ep_shape shape;      // a hint, with -1 for unknown sizes; rank 0 is also what an unknown rank looks like
    bool is_constant, is_output;
    bool is_supplied;               // by the application, in place of the weight that the graph shows
    ep_node *producer;              // NULL unless it is in this graph
    struct ep_value *next;          // in order of first mention
    bool read_inside, read_outside; // of the nodes that are being written as a model
} ep_value;

typedef struct ep_values {
    ep_value **items; // NULL where an optional one is left out
    size_t count;
} ep_values;

struct ep_node {
    const OrtNode *host;
    const char *name, *domain, *op;
    ep_values inputs; // then the values that its bodies read
    ep_values outputs;
    int since;                 // the opset that gave the operator its meaning
    bool has_bodies, is_taken; // by an execution provider
    bool is_left;              // to the host
};

typedef struct ep_graph {
    ep_pool pool;
    const OrtGraph *host;
    ep_node *nodes; // each after those that it reads
    size_t node_count;
    ep_value *values;
    const char **domains;
    int64_t *opsets;
    size_t domain_count;
} ep_graph;

// Gives a graph to free even when it fails.
OrtStatus *ep_graph_read(const OrtGraph *host, ep_graph *graph);
void ep_graph_free(ep_graph *graph);

#endif
