// What the expansions of classifiers and regressors share. Scores are a matrix with a row for each sample.
//
// The standard says little about a model with a single score. Converters write what works in ONNX Runtime, so these
// functions do as it does.
#ifndef FR_OPS_ML_SCORES_H
#define FR_OPS_ML_SCORES_H

#include "ops/ml/attributes.h"
#include "ops/nn/emit.h"

// The values of 'post_transform', numbered as in TreeEnsemble.
typedef enum fr_transform {
    FR_TRANSFORM_NONE,
    FR_TRANSFORM_SOFTMAX,
    FR_TRANSFORM_LOGISTIC,
    FR_TRANSFORM_SOFTMAX_ZERO,
    FR_TRANSFORM_PROBIT,
} fr_transform;

// Reads the attribute where it is a string.
fr_status fr_transform_of(const fr_node *node, fr_transform *transform);
// The type rules of a model that takes numbers and has such an attribute.
fr_status fr_types_regressor(fr_node *node, fr_arena *arena);
fr_status fr_types_classifier(fr_node *node, const char *int_labels_name);

// The input as a matrix of `dtype`. A vector is one sample.
fr_edge *fr_emit_samples(fr_builder *b, fr_edge *x, ferrule_dtype dtype);
// A list of floats as a constant matrix.
fr_edge *fr_emit_matrix(fr_builder *b, fr_tensor list, int64_t rows);
// x weights^T + bias. The bias may be NULL.
fr_edge *fr_emit_linear(fr_builder *b, fr_edge *x, fr_edge *weights, fr_edge *bias);

// Transforms scores that have this many columns. A lone column gets PROBIT, but no other transform.
fr_edge *fr_emit_transform(fr_builder *b, fr_edge *scores, int64_t columns, fr_transform transform);
// Makes the scores of two classes from one column s. Under LOGISTIC they are the logistic function of -s and s.
// Otherwise they are 1 - s and s if that is a probability, or else -s and s; and only PROBIT transforms them.
fr_edge *fr_emit_two_scores(fr_builder *b, fr_edge *score, bool is_probability, fr_transform transform);

// These two give a class number for each sample: that of its highest score, or 1 where its only score is over a bar.
fr_edge *fr_emit_best(fr_builder *b, fr_edge *scores);
fr_edge *fr_emit_exceeds(fr_builder *b, fr_edge *score, double bar);
// The labels of these class numbers.
fr_edge *fr_emit_labels(fr_builder *b, fr_edge *classes, fr_tensor labels);

#endif
