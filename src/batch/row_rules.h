// What each operator does with the rows of a batch: the rules that rows.c applies.
#ifndef FR_BATCH_ROW_RULES_H
#define FR_BATCH_ROW_RULES_H

#include "ops/op.h"

// The whole batch, the smaller part and the larger part.
#define FR_SIZES 3

typedef enum fr_row_kind {
    FR_ROWS_SAME,  // equal in the whole and in every part
    FR_ROWS_SPLIT, // a part has the whole's value, cut along `axis`
    FR_ROWS_SIZED, // follows from shapes and constants, and may change in any way with the size of the batch
} fr_row_kind;

// Along the axis, the position is (a * rows + row) * inner + b, with a < outer and b < inner.
typedef struct fr_rows {
    fr_row_kind kind;
    int axis;
    int64_t outer, inner;
} fr_rows;

// A node, as it is at each size of batch.
typedef struct fr_row_case {
    const fr_node *node;
    int64_t sizes[FR_SIZES];
    fr_call calls[FR_SIZES]; // inputs that decide shapes, or are FR_ROWS_SIZED and read as data, have elements
    const fr_rows *in;       // FR_ROWS_SAME where left out
    fr_rows *out;
} fr_row_case;

// Sets the outputs' rows, for a node with an input that is not FR_ROWS_SAME. Returns NULL, or why it cannot. The
// caller holds the result against the outputs' shapes.
const char *fr_rows_apply_rule(fr_row_case *at);

// Whether the tensors, one for each size, are cut as `rows` says, to judge by their shapes.
bool fr_rows_fit_shapes(fr_rows rows, const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES]);
// The one axis that grows with the batch; FR_ROWS_SIZED if there is no such axis.
fr_rows fr_rows_from_shapes(const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES]);

#endif
