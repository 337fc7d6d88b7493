// Specialising a segment for every length of its cache at once.
//
// The nodes that depend on the length (Shape of a past, positions, masks) are split off as a prelude, which is worked
// out in each run. The rest is the body, which is specialised as any segment is:
//
//     inputs --> prelude --> guards --> body --> outputs
//        '------------------------------^
//
// Where the cut goes is a guess, made by comparing the shapes at two lengths. The guards make it safe. Each holds one
// of the prelude's results against what the body was specialised for, and a run that fails one is left to an engine for
// its exact shapes. If there is no good cut, the guards hold every input that varies against the sample.
#ifndef FR_PASSES_PRELUDE_H
#define FR_PASSES_PRELUDE_H

#include "ops/nn/inner_attention.h"
#include "passes/cache_inputs.h"

// What the body relies on. Each level includes those before it.
typedef enum fr_reliance {
    FR_RELIES_ON_NOTHING,
    FR_RELIES_ON_RANK, // only Attention reads the value, and takes its sizes as they come
    FR_RELIES_ON_SHAPE,
    FR_RELIES_ON_ELEMENTS, // the value decides a shape, and is a constant of the body
} fr_reliance;

typedef struct fr_guard {
    fr_reliance reliance;
    fr_tensor sample; // has data only for FR_RELIES_ON_ELEMENTS
    int body_input;   // the input of the body that the value becomes, or -1
} fr_guard;

// Where an input of the prelude comes from.
typedef struct fr_prelude_source {
    int input;     // of the segment
    int64_t added; // the prelude reads only the shape of that past's present, which has this many more positions
    bool is_keyed; // its elements may decide shapes
} fr_prelude_source;

// Two pasts that must be equally long, because the prelude reads the shape of one in place of the other's.
typedef struct fr_equal_lengths {
    int input, other;
} fr_equal_lengths;

// An Attention of the body, whose sizes are checked before the body runs.
typedef struct fr_guarded_attention {
    const fr_node *node;
    fr_attention_parameters parameters;
    int body_inputs[FR_ATTENTION_INPUTS]; // which input of the body each of its own is, or -1
} fr_guarded_attention;

// All of it is in the graph's arena.
typedef struct fr_prelude {
    fr_graph *graph;            // its shapes are the sample's, and only hints
    fr_prelude_source *sources; // one for each of its inputs
    fr_guard *guards;           // one for each of its outputs
    FR_LIST(fr_equal_lengths) equal_lengths;
    FR_LIST(fr_guarded_attention) attentions;
    bool serves_one_length; // there was no good cut
} fr_prelude;

// As fr_specialise, for a sample of the inputs. The body has the segment's inputs, and then the prelude's results. Its
// shapes are the sample's. On success the caller frees both graphs.
fr_status fr_split_prelude(const fr_graph *graph, const fr_cache_input *caches, const fr_tensor *sample,
                           fr_prelude *prelude, fr_graph **body);
// Lists the body's Attention nodes in the prelude, once no pass will change the body again.
fr_status fr_guard_attention(fr_prelude *prelude, const fr_graph *body);

#endif
