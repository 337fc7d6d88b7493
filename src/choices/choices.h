// A session's choices: a precision for some of the model's layers, and a calibration for some of its values.
//
// Both are named as the model names them, so every release reads them alike. A layer goes by its node's name, which
// loading makes unique in the whole model, bodies and inlined functions included. A value goes by its own name and its
// producer's, since names of values may repeat in bodies and functions.
#ifndef FR_CHOICES_CHOICES_H
#define FR_CHOICES_CHOICES_H

#include "base/json.h"
#include "base/map.h"
#include "graph/graph.h"

// ---- Layers ----

// Whether the node's operator multiplies matrices or convolves, whatever its types are.
bool fr_node_can_be_layer(const fr_node *node);

// Whether it is a node of the model's graph that the file lacks: an edit has put it before a layer, to pick the rows
// that the layer reads. Its output shares the calibration of its input, which is the only one that choices name.
static inline bool fr_node_selects_layer_rows(const fr_node *node) {
    return node->choice.layer && !fr_node_can_be_layer(node);
}

typedef struct fr_layers {
    // A copy of the model's with types, hints of shapes and flops, whose nodes and edges keep their ids.
    fr_graph *graph;
    fr_node_list nodes; // those of it and of its bodies that multiply floats of up to 32 bits, in the model's order
} fr_layers;

// `model` is the graph as it was loaded. Free the result even on failure.
fr_status fr_layers_find(const fr_graph *model, fr_layers *layers);
void fr_layers_free(fr_layers *layers);

// ---- Choices ----

typedef struct fr_chosen_layer {
    const char *name;
    fr_layer_choice choice;
} fr_chosen_layer;

typedef struct fr_calibrated_value {
    const char *name;
    const char *producer; // "" for an input of the model
    fr_calibration calibration;
} fr_calibrated_value;

// What the search that made the choices found. It is all zeros for choices that were made by hand.
typedef struct fr_outcome {
    double max_error; // the budget
    double error;     // the largest that was measured
    double gain;      // float32's time over that of the choices
    int64_t samples;
} fr_outcome;

// A zeroed struct chooses nothing.
typedef struct fr_choices {
    fr_arena arena;
    FR_LIST(fr_chosen_layer *) layers;
    FR_LIST(fr_calibrated_value *) values;
    fr_map by_name;
    fr_outcome outcome;
} fr_choices;

// These two copy what they are given, and replace an earlier entry.
fr_status fr_choices_set_layer(fr_choices *choices, const char *layer, fr_layer_choice choice);
// `value` is an input of the model, or the output of a node in any of its graphs. The calibration's `key` is worked out
// here.
fr_status fr_choices_set_calibration(fr_choices *choices, const fr_edge *value, const fr_calibration *calibration);

// The same by names. `producer` is "" for an input.
fr_status fr_choices_set_named_calibration(fr_choices *choices, const char *name, const char *producer,
                                           const fr_calibration *calibration);

// Gives a zeroed choice if there is none.
fr_layer_choice fr_choices_layer(const fr_choices *choices, const char *layer);
// Gives NULL if there is none.
const fr_calibration *fr_choices_calibration(const fr_choices *choices, const fr_edge *value);

static inline bool fr_choices_are_empty(const fr_choices *choices) {
    return !choices->layers.count && !choices->values.count && !choices->outcome.samples;
}

bool fr_choices_equal(const fr_choices *a, const fr_choices *b);
// `copy` starts zeroed. Free it even on failure.
fr_status fr_choices_copy(const fr_choices *choices, fr_choices *copy);
// Leaves only the calibration.
void fr_choices_drop_layers(fr_choices *choices);
void fr_choices_free(fr_choices *choices);

// Puts the choices on a copy of the model's graph and its bodies, which they must outlive. Every node that can be a
// layer gets its own name as `choice.layer`, and the precision `otherwise` if none was chosen for it. If the choices
// keep a budget, `otherwise` does not reach the products inside other nodes, such as QAttention, which nothing
// measured.
void fr_choices_stamp(const fr_choices *choices, fr_precision otherwise, fr_graph *graph);

// ---- As JSON; docs/bundle-format.md has the form ----

// The numbers of all calibrations, end to end. A bundle keeps them apart from the JSON, which is much slower to read.
typedef FR_LIST(float) fr_statistics;

void fr_outcome_write(const fr_outcome *outcome, fr_json *json, const char *name);
// Lists these layers, with null for one that has no choice, and leaves out values that their graph does not have.
void fr_choices_write(const fr_choices *choices, const fr_layers *layers, fr_json *json, const char *name);
// For a bundle, which has the whole model: writes every choice, even for a node that the option `outputs` has left out.
// The statistics are appended to `apart`, on the heap.
void fr_choices_store(const fr_choices *choices, fr_statistics *apart, fr_json *json, const char *name);
// `model` is the graph as it was loaded. `choices` starts zeroed; free it even on failure. A layer or value that the
// model lacks is an error. `apart` is a bundle's statistics, or NULL for text from a user, in which an unknown member
// is an error too.
fr_status fr_choices_read(const cJSON *object, const fr_statistics *apart, const fr_graph *model, fr_choices *choices);

#endif
