// What a segment's inputs have to do with a cache of keys and values. This follows from the graph's structure alone.
#ifndef FR_PASSES_CACHE_INPUTS_H
#define FR_PASSES_CACHE_INPUTS_H

#include "graph/graph.h"

// The axis of a past, or a present, that counts its positions.
#define FR_LENGTH_AXIS 2

// The part of an input that is expected to change from one decoding step to the next, and so is left out of the
// signature. A wrong guess costs only time: see passes/prelude.h.
typedef enum fr_run_time_part {
    FR_NOTHING_VARIES,
    FR_LENGTH_VARIES,    // FR_LENGTH_AXIS of a past
    FR_LAST_AXIS_VARIES, // of a mask, or of what a mask is made from
    FR_ELEMENTS_VARY,    // of an input that would decide shapes, such as a total length
} fr_run_time_part;

typedef enum fr_cache_use {
    FR_NO_PAGES,        // the input must be a dense tensor
    FR_PAGES_CONCAT,    // new positions follow the past's
    FR_PAGES_AT_LENGTH, // new positions go at each row's own length
    FR_PAGES_READ_ONLY, // it has no new positions and no present, as in cross-attention
} fr_cache_use;

// How a graph uses one input as a cache.
typedef struct fr_cache_port {
    fr_cache_use use;
    bool holds_keys;  // and not values
    int present;      // the output that it becomes, or -1
    bool in_place;    // that output may be written into the input's own memory
    bool only_shaped; // nothing reads its elements
} fr_cache_port;

typedef struct fr_cache_input {
    fr_run_time_part varies;
    fr_cache_port port;
    const fr_node *reader; // the Attention or TensorScatter that `port` describes, or NULL
} fr_cache_input;

// Fills one for each input of a tidy graph. `keyed` says which inputs' elements decide shapes. Nothing varies unless
// some input is a past that only Attention, Shape and Size read.
fr_status fr_find_cache_inputs(const fr_graph *graph, const bool *keyed, fr_cache_input *inputs);

// `inputs` may be NULL.
bool fr_anything_varies(const fr_cache_input *inputs, size_t count);

// The axis of a tensor of this rank that varies, or -1.
static inline int fr_varying_axis(fr_run_time_part varies, int rank) {
    if (varies == FR_LENGTH_VARIES) return rank > FR_LENGTH_AXIS ? FR_LENGTH_AXIS : -1;
    return varies == FR_LAST_AXIS_VARIES ? rank - 1 : -1;
}

static inline bool fr_reads_only_sizes(const fr_node *node) {
    return fr_node_is(node, OP_Shape) || fr_node_is(node, OP_Size);
}

#endif
