// Following an axis through a node: the rules that descriptors name in `rows` and `mixed_axes`.
//
// A rule sees the node at several sizes of the axis, and says where the axis is in each output, provided that each
// position along it (a row) is computed apart from the others. Messages call the axis the batch, but it can be any.
#ifndef FR_OPS_ROW_RULES_H
#define FR_OPS_ROW_RULES_H

#include "ops/op.h"

// A batch is traced at three sizes: the whole, and the smaller and the larger of the parts that it would be split into.
#define FR_SIZES 3

typedef enum fr_row_kind {
    FR_ROWS_SAME,  // equal in the whole and in every part
    FR_ROWS_SPLIT, // a part has the whole's value, cut along `axis`
    FR_ROWS_SIZED, // follows from shapes and constants, and may change in any way with the size of the batch
} fr_row_kind;

// A reshape may merge the rows' axis with its neighbours. Then `axis` is [outer, rows, inner] flattened: for
// [batch, heads, ...] reshaped to [batch * heads, ...], `outer` is 1 and `inner` is the number of heads.
typedef struct fr_rows {
    fr_row_kind kind;
    int axis;
    int64_t outer, inner;
} fr_rows;

static inline bool fr_rows_equal(fr_rows a, fr_rows b) {
    return a.kind == b.kind && a.axis == b.axis && a.outer == b.outer && a.inner == b.inner;
}

// A node, as it is at each size of batch.
struct fr_row_case {
    const fr_node *node;
    int64_t sizes[FR_SIZES];
    fr_call calls[FR_SIZES]; // inputs that decide shapes, or are FR_ROWS_SIZED and read as data, have elements
    const fr_rows *in;       // FR_ROWS_SAME where left out
    fr_rows *out;
};

// Sets the outputs' rows, for a node with an input that is not FR_ROWS_SAME. Returns NULL, or why it cannot. The
// caller holds the result against the outputs' shapes.
const char *fr_rows_apply_rule(fr_row_case *at);

// Whether the tensors, one for each size, are cut as `rows` says, to judge by their shapes.
bool fr_rows_fit_shapes(fr_rows rows, const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES]);
// The one axis that grows with the batch; FR_ROWS_SIZED if there is no such axis.
fr_rows fr_rows_from_shapes(const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES]);

// ---- For `mixed_axes`. An axis that is out of range counts as all axes. ----

static inline uint32_t fr_axes_from(int64_t axis) {
    return axis < 0 || axis >= FR_MAX_RANK ? UINT32_MAX : UINT32_MAX << axis;
}

static inline uint32_t fr_only_axis(int64_t axis) {
    return axis < 0 || axis >= FR_MAX_RANK ? UINT32_MAX : UINT32_C(1) << axis;
}

// The attribute "axis", counted from the start of the first input's axes. The shape rule has checked it.
int fr_call_axis(const fr_call *call, int64_t otherwise);
// All axes of [batch, channels, spatial...] but the first.
uint32_t fr_mixes_image_axes(const fr_call *call);
// The one that the attribute "axis" names, which is by default the first or the last.
uint32_t fr_mixes_axis_or_first(const fr_call *call);
uint32_t fr_mixes_axis_or_last(const fr_call *call);

// ---- For `rows` ----

const char *fr_rows_concat(fr_row_case *at);
const char *fr_rows_gather(fr_row_case *at);
const char *fr_rows_gather_elements(fr_row_case *at);
const char *fr_rows_gather_nd(fr_row_case *at);
const char *fr_rows_gemm(fr_row_case *at);
const char *fr_rows_grouped_matmul(fr_row_case *at);
const char *fr_rows_matmul(fr_row_case *at);
const char *fr_rows_reduce(fr_row_case *at);
const char *fr_rows_repeat(fr_row_case *at);
const char *fr_rows_resize(fr_row_case *at);
const char *fr_rows_slice(fr_row_case *at);
const char *fr_rows_transpose(fr_row_case *at);

// Where an operator that has a batch axis by definition, such as LSTM, keeps it in an input or an output.
typedef enum fr_batch_role {
    FR_SHARED, // nowhere: all rows use the same value, as with weights
    FR_BATCH_FIRST,
    FR_BATCH_SECOND,
    FR_BATCH_THIRD,
    FR_BATCH_FIRST_IF_4D, // a mask, which may also be shared
    FR_BATCH_FIRST_OR_SHARED,
} fr_batch_role;

typedef struct fr_batch_roles {
    fr_batch_role inputs[16], outputs[4];
} fr_batch_roles;

const char *fr_rows_by_roles(fr_row_case *at, const fr_batch_roles *roles);

#endif
