// Which axes of a run's inputs and outputs are the batch: the user's word, or a guess that the analysis confirms.
#ifndef FR_BATCH_AXES_H
#define FR_BATCH_AXES_H

#include "batch/row_analysis.h"
#include "session/session.h"

typedef struct fr_split {
    int64_t rows, parts;           // no parts if the run is not split
    char reason[FR_REASON_SIZE];   // why not; empty if there is just one row
    int *input_axes, *output_axes; // for the program's inputs and outputs, in the caller's memory
} fr_split;

// Checks `batch_axes` against the model.
fr_status fr_batch_axes_check(const ferrule_session *session);
// The axis of an input that is likeliest to be the batch; FR_NO_AXIS if none is dynamic.
int fr_likely_batch_axis(const ferrule_session *session, size_t input);
// `inputs` has the type and shape of each of the program's inputs, and no type for those that are not tensors.
fr_status fr_split_decide(const ferrule_session *session, const fr_program *program, const fr_tensor *inputs,
                          fr_split *split);

#endif
