// Which axes of a run's inputs and outputs are the batch: those that `batch_axes` states, or a guess that the analysis
// confirms.
#ifndef FR_BATCH_AXES_H
#define FR_BATCH_AXES_H

#include "base/settings.h"
#include "batch/row_analysis.h"
#include "onnx/model.h"

typedef struct fr_batch_config {
    const fr_model *model;
    const fr_settings *settings;
} fr_batch_config;

typedef struct fr_split {
    int64_t rows, parts;           // no parts if the run is not split
    char reason[FR_REASON_SIZE];   // why not; empty if there is just one row
    int *input_axes, *output_axes; // for the graph's inputs and outputs, in the caller's memory
} fr_split;

// Checks `batch_axes` against the model.
fr_status fr_batch_axes_check(const fr_batch_config *config);
// The axis of an input that is likeliest to be the batch; FR_NO_AXIS if none is dynamic.
int fr_likely_batch_axis(const fr_batch_config *config, size_t input);
// `inputs` has the type and shape of each of the graph's inputs, and no type for those that are not tensors.
fr_status fr_split_decide(const fr_batch_config *config, const fr_graph *graph, const fr_tensor *inputs,
                          fr_split *split);

#endif
