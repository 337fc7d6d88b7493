// Shows that a graph treats the rows of a batch independently, by following the batch axis through it.
//
// The proof is for one set of input shapes and one way of cutting them. The graph's shapes are worked out for the
// whole batch and for each size of part, and every node that sees rows must have a rule that keeps them apart.
#ifndef FR_BATCH_ROW_ANALYSIS_H
#define FR_BATCH_ROW_ANALYSIS_H

#include "backend/device.h"

#define FR_NO_AXIS (-1)

typedef struct fr_rows_question {
    const fr_graph *graph;   // normalised, with no composite operator
    const fr_tensor *inputs; // of the whole batch; only types and shapes are read
    const int *input_axes;   // FR_NO_AXIS for an input that goes whole to every part
    int64_t rows, parts;     // the parts' sizes differ by at most one
} fr_rows_question;

// If the parts' outputs, joined along `output_axes`, are the whole batch's, it leaves `reason` empty. An output with
// FR_NO_AXIS is the same in every part. Otherwise `reason` says what stands in the way.
fr_status fr_rows_analyse(const fr_rows_question *question, int *output_axes, char reason[FR_REASON_SIZE]);

#endif
