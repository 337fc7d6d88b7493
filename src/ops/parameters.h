// Operators' parameters, resolved from whichever attributes or inputs their opset keeps them in, and checked.
// Backends read them here, so that each version of an operator is understood in one place.
#ifndef FR_OPS_PARAMETERS_H
#define FR_OPS_PARAMETERS_H

#include "ops/op.h"

#define FR_EDGE_CALL_INPUTS 8

typedef struct fr_edge_call {
    fr_call call;
    fr_tensor tensors[FR_EDGE_CALL_INPUTS];
    const fr_tensor *in[FR_EDGE_CALL_INPUTS];
} fr_edge_call;

// A call for the functions below, from a node's first few edges: their shapes, and the elements of those that are
// small constants. A function that needs elements which are missing gives FERRULE_UNSUPPORTED.
const fr_call *fr_call_from_edges(fr_edge_call *storage, const fr_node *node);

// Along each axis, output element i is input element start + i * step. The step is 1 where the size is below 2.
typedef struct fr_slice {
    fr_shape shape;
    int64_t start[FR_MAX_RANK], step[FR_MAX_RANK];
} fr_slice;

fr_status fr_slice_of(const fr_call *call, fr_slice *slice);

// Of a Transpose: output axis i is input axis permutation[i].
fr_status fr_permutation_of(const fr_node *node, int rank, int permutation[FR_MAX_RANK]);

// DepthToSpace and SpaceToDepth are a reshape to `split`, a transposition, and a reshape to `output`.
typedef struct fr_block_move {
    fr_shape split;
    int permutation[6];
    fr_shape output;
} fr_block_move;

fr_status fr_block_move_of(const fr_call *call, fr_block_move *move);

// Of a Reduce operator, ArgMax or ArgMin: a bit for each axis that is reduced. With none, the operator's step on
// each element still applies (ReduceSumSquare squares).
fr_status fr_reduced_axes_of(const fr_call *call, uint32_t *axes);

typedef enum fr_pad_mode { FR_PAD_CONSTANT, FR_PAD_REFLECT, FR_PAD_EDGE, FR_PAD_WRAP } fr_pad_mode;

// Negative amounts crop, and that comes first.
typedef struct fr_padding {
    fr_pad_mode mode;
    int64_t before[FR_MAX_RANK], after[FR_MAX_RANK];
} fr_padding;

// Of Pad, CenterCropPad, or Tile (which wraps round).
fr_status fr_padding_of(const fr_call *call, fr_padding *padding);

// Softmax, LogSoftmax, Hardmax and LpNormalization work along axes `first` to `end - 1`, taken as one. That is a single
// axis, except that the first three once took all the axes from `axis` on.
fr_status fr_softmax_axes_of(const fr_node *node, int rank, int *first, int *end);
// Whether that is the last axis alone.
bool fr_softmax_is_of_last_axis(const fr_node *node, int rank);

// Whether a BatchNormalization takes its statistics from the batch.
bool fr_batch_norm_is_training(const fr_node *node);

// Whether a Scan has the old form, in which the first input holds lengths and every other has a batch axis first.
bool fr_scan_is_batched(const fr_node *node);

// Clip gives min(max(x, low), high), and keeps NaN. A bound that is not given is infinite.
fr_status fr_clip_bounds_of(const fr_call *call, double *low, double *high);

// Whether the node is of a version that aligns its second operand by an axis, and not by NumPy's rule.
// Those versions lack FR_OP_ELEMENTWISE.
bool fr_broadcasts_by_axis(const fr_node *node);

// The shape under which an input of an element-wise operator broadcasts by NumPy's rule. That is its own, except
// for the second operand before opset 7, which `axis` (or for PRelu, the channel axis) aligns with the first.
fr_status fr_operand_shape_of(const fr_call *call, int input, fr_shape *shape);

#endif
