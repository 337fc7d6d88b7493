// A host's graph. Its nodes and values extend those of an fr_graph, the skeleton, so that the sort and the grouping
// that serve sessions serve it too. What a node computes is kept beside it, as encoded ONNX.
//
// describe.c builds it, groups.c groups its nodes, model.c makes a model of some of them, and divide.c finds out
// from those models which nodes must stay with the host.
#ifndef FR_HOST_HOST_H
#define FR_HOST_HOST_H

#include "base/map.h"
#include "base/text.h"
#include "ferrule/host.h"
#include "onnx/model.h"

#define FR_HOST_REQUIRE(condition, ...)                                           \
    do {                                                                          \
        if (!(condition)) return fr_error(FERRULE_INVALID_ARGUMENT, __VA_ARGS__); \
    } while (0)

typedef struct fr_host_value {
    fr_edge edge; // first, so that a pointer to it is one to the whole
    ferrule_host_tensor tensor;
    bool is_weight, is_output;
    size_t stamp; // of the last selection that reads it
} fr_host_value;

typedef struct fr_host_node {
    fr_node node; // first, as above
    size_t number;
    size_t first_operator, operator_count; // its translation, in the graph's `operator_starts`
    bool is_repeatable;
    const char *kept_reason; // the host's own

    struct fr_host_findings {
        const char *reason;        // why it is left to the host
        bool is_needed;            // an output or a kept node depends on it
        bool is_constant;          // Ferrule computes it from weights alone
        bool is_heavy, is_unknown; // one of its operators is
    } found;                       // by the last partitioning

    size_t stamp;             // of the last selection that has it
    bool is_repeated_outside; // something outside that selection repeats it too
} fr_host_node;

typedef struct fr_host_group {
    ferrule_host_group public;
    fr_node_list nodes;
} fr_host_group;

struct ferrule_host_graph {
    fr_graph *skeleton; // whose arena holds the description, but for the texts and the map
    fr_map values;      // by name
    fr_node_list nodes; // by number
    int opset;          // of ONNX's own domain
    fr_text opsets;     // as fields of a ModelProto
    fr_text operators;  // NodeProtos, one after another
    FR_LIST(size_t) operator_starts;
    size_t stamp; // each walk over some of the nodes marks them with a new one

    FR_LIST(fr_host_group) groups; // empty unless the graph is as it was when it was partitioned
    fr_arena group_arena, reason_arena;
};

// Some of the nodes, in order, which make up a model.
typedef struct fr_host_selection {
    fr_node_list nodes;
    bool is_group; // then a repeatable node gives no output, since whoever needs its result repeats it
    fr_edge_list weights;
    fr_name_list inputs, outputs;
} fr_host_selection;

// Groups the sorted skeleton. The nodes that have a reason go to the host's groups.
fr_status fr_host_make_groups(ferrule_host_graph *graph);
// Lists the values that cross the boundary of the selection's nodes.
fr_status fr_host_find_ports(ferrule_host_graph *graph, fr_host_selection *selection, fr_arena *arena);

// A model that can be partitioned but not run, since its large weights are zeros that take no room.
fr_status fr_host_load_outline(ferrule_host_graph *graph, fr_host_selection selection, fr_model **model);
// The host's node that a node of an outline came from, or NULL.
fr_host_node *fr_host_source_of(const ferrule_host_graph *graph, const fr_node *node);

static inline fr_host_node *fr_host_node_of(const fr_node *node) {
    return (fr_host_node *)node;
}

static inline fr_host_value *fr_host_value_of(const fr_edge *edge) {
    return (fr_host_value *)edge;
}

static inline bool fr_host_carries_data(const fr_edge *edge) {
    return fr_host_value_of(edge)->tensor.dtype != FERRULE_UNDEFINED;
}

static inline bool fr_host_repeats(const fr_node *node) {
    return node && fr_host_node_of(node)->is_repeatable && !fr_host_node_of(node)->found.reason;
}

#endif
