// For a host, such as a framework, that runs a graph itself and wants Ferrule to run parts of it. The host describes
// the graph, gets back groups of nodes, and opens a session on each group that is Ferrule's. See docs/hosts.md.
//
// The conventions are those of ferrule.h. One thread at a time may use a graph. Arguments are copied, except for the
// elements of weights. A call that is refused changes nothing, but a graph that ran out of memory should be freed.
#ifndef FERRULE_HOST_H
#define FERRULE_HOST_H

#include "backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ferrule_host_graph ferrule_host_graph;

// A value's type and shape, and for a constant its elements too.
typedef struct ferrule_host_tensor {
    ferrule_dtype dtype;
    int rank;            // -1 if unknown
    const int64_t *dims; // -1 where unknown
    bool is_exact;       // a run whose input has another rank or size is refused; otherwise the shape is only a hint
    const void *data;    // laid out as ONNX's raw_data
    size_t bytes;
    const char *path; // NULL, or a file that has those bytes at `offset`, which saves a copy of a large weight
    int64_t offset;
} ferrule_host_tensor;

typedef struct ferrule_host_group {
    bool is_supported;                          // Ferrule runs it; otherwise the host does, and it lists no ports
    const size_t *nodes;                        // their numbers, each after the nodes that it reads
    const char *const *inputs, *const *outputs; // the ports of its session, in order
    size_t node_count, input_count, output_count;
} ferrule_host_group;

FERRULE_API ferrule_status *ferrule_host_graph_create(ferrule_host_graph **graph);
FERRULE_API void ferrule_host_graph_free(ferrule_host_graph *graph);

// ---- Describing the graph ----

// The version of a domain of ONNX operators, for all translations. ONNX's own domain is "".
FERRULE_API ferrule_status *ferrule_host_add_opset(ferrule_host_graph *graph, const char *domain, int64_t version);

// Declares a value. Declaring it again with the same element type does nothing. A value that no node writes is an input
// of the graph. One of FERRULE_UNDEFINED never reaches a session, and only puts its writer before its readers, which
// makes it a control edge.
FERRULE_API ferrule_status *ferrule_host_add_value(ferrule_host_graph *graph, const char *name,
                                                   const ferrule_host_tensor *type);
// Declares a constant, makes an input one, or replaces one. Its elements must last until the last ferrule_host_open
// has returned. With neither `data` nor `path`, partitioning takes it for zeros, and opening needs it replaced first.
FERRULE_API ferrule_status *ferrule_host_add_weight(ferrule_host_graph *graph, const char *name,
                                                    const ferrule_host_tensor *weight);
// Marks a declared value as one that the host needs at the end.
FERRULE_API ferrule_status *ferrule_host_add_output(ferrule_host_graph *graph, const char *name);

// Adds a node that reads and writes declared values; the name "" is skipped. Nodes may come in any order, and are
// numbered from 0. A repeatable node is one that costs nothing, such as a view. It joins every supported group that
// needs it and is in no other, so the host computes it wherever it needs the result itself.
FERRULE_API ferrule_status *ferrule_host_add_node(ferrule_host_graph *graph, const char *name, bool is_repeatable,
                                                  const char *const *inputs, size_t input_count,
                                                  const char *const *outputs, size_t output_count);
// Keeps the last node for the host, and so makes it not repeatable. A node with no translation is kept too.
FERRULE_API ferrule_status *ferrule_host_keep_node(ferrule_host_graph *graph, const char *reason);

// These two append an ONNX node to the translation of the last node. Values inside one translation need no declaration,
// but their names must be unique in the graph. The first takes a serialised NodeProto, which may have bodies.
FERRULE_API ferrule_status *ferrule_host_add_onnx(ferrule_host_graph *graph, const void *bytes, size_t size);
FERRULE_API ferrule_status *ferrule_host_add_operator(ferrule_host_graph *graph, const char *domain, const char *op,
                                                      const char *const *inputs, size_t input_count,
                                                      const char *const *outputs, size_t output_count);
// Gives the last ONNX node an attribute. `data` holds floats, int64_ts, one string, strings that each end with a NUL,
// or a ferrule_host_tensor with `data`, whose elements are copied.
FERRULE_API ferrule_status *ferrule_host_add_attribute(ferrule_host_graph *graph, const char *name,
                                                       ferrule_attribute_kind kind, const void *data, size_t bytes);

// ---- Groups ----

// Divides the nodes into groups, for sessions with these options. The host gets the nodes that such a session would
// refuse or leave to `reference`, and those that no output depends on. It also gets any group of fewer than
// `min_group_size` nodes that has no heavy operator and is not the whole graph. Unless that size is 0, the option
// min_segment_size overrides it.
//
// Groups and reasons last until the graph is partitioned again or changed, other than by replacing a weight.
FERRULE_API ferrule_status *ferrule_host_partition(ferrule_host_graph *graph, ferrule_runtime *runtime,
                                                   const ferrule_options *options, size_t min_group_size);
// The groups, in an order in which they can run; NULL past the end.
FERRULE_API const ferrule_host_group *ferrule_host_group_at(const ferrule_host_graph *graph, size_t index);
// Why the node is left to the host, or NULL if it is not.
FERRULE_API const char *ferrule_host_reason(const ferrule_host_graph *graph, size_t node);

// In place of a group's index: all the nodes, with no partitioning. Its ports are in the order of their first use.
#define FERRULE_HOST_ALL_NODES SIZE_MAX

// Opens a session on a supported group. The session keeps nothing of the graph, and no pointer to a weight.
FERRULE_API ferrule_status *ferrule_host_open(ferrule_host_graph *graph, size_t group, ferrule_runtime *runtime,
                                              const ferrule_options *options, ferrule_session **session);

// ---- Threads ----

// Calls `task(argument, index)` for each index below `count`, on any threads, and returns when all calls have. They may
// come one after another.
typedef void (*ferrule_parallel_fn)(void *context, void (*task)(void *argument, size_t index), void *argument,
                                    size_t count);
// Has the calling thread's runs compute through `parallel`, and not on Ferrule's threads, until it is called with NULL.
// Two pools that work in turn slow each other down, since each spins for a while when it is idle. The option `threads`
// bounds `count`.
FERRULE_API void ferrule_host_lend_threads(ferrule_parallel_fn parallel, void *context);

#ifdef __cplusplus
}
#endif
#endif
