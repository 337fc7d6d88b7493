// The operands of NonMaxSuppression.
#ifndef FR_OPS_NN_SUPPRESSION_H
#define FR_OPS_NN_SUPPRESSION_H

#include "ops/op.h"

// `boxes` is [batch, count, 4] and `scores` is [batch, classes, count].
typedef struct fr_suppression {
    const float *boxes, *scores;
    int64_t batch, classes, count, most_boxes;
    double most_overlap, least_score;
    bool centred, has_least_score;
} fr_suppression;

// Checks the node's inputs, which are NULL where left out.
fr_status fr_suppression_of(const fr_node *node, const fr_tensor *const *in, fr_suppression *s);

#endif
