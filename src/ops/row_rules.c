#include "ops/row_rules.h"

#include <string.h>

#include "graph/element.h"
#include "ops/parameters.h"

static const char mixes_rows[] = "works along the batch axis, and so mixes rows";
static const char uses_size[] = "uses a value that changes with the size of the batch";
static const char other_axes[] = "gets the batch along axes that do not match";
static const char rows_as_weights[] = "gets rows in an input that all rows share";

// ---- Shapes ----

bool fr_rows_fit_shapes(fr_rows rows, const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES]) {
    bool is_split = rows.kind == FR_ROWS_SPLIT;
    if (is_split && (rows.axis < 0 || rows.axis >= tensors[0]->shape.rank)) return false;
    for (int size = 0; size < FR_SIZES; size++) {
        fr_shape expected = tensors[0]->shape;
        if (is_split) expected.dims[rows.axis] = rows.outer * sizes[size] * rows.inner;
        if (!fr_shape_equal(&tensors[size]->shape, &expected)) return false;
    }
    return true;
}

fr_rows fr_rows_from_shapes(const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES]) {
    for (int axis = 0; axis < tensors[0]->shape.rank; axis++) {
        fr_rows rows = {FR_ROWS_SPLIT, axis, 1, tensors[0]->shape.dims[axis] / sizes[0]};
        if (rows.inner && fr_rows_fit_shapes(rows, tensors, sizes)) return rows;
    }
    return (fr_rows){FR_ROWS_SIZED};
}

static const fr_shape *input_shape(const fr_row_case *at, int input) {
    return &at->calls[0].in[input]->shape;
}

static int output_rank(const fr_row_case *at) {
    return at->calls[0].out[0].shape.rank;
}

static bool is_split(const fr_row_case *at, int input) {
    return input < at->node->input_count && at->in[input].kind == FR_ROWS_SPLIT;
}

static fr_rows moved(fr_rows rows, int axis) {
    rows.axis = axis;
    return rows;
}

static const char *give_all(fr_row_case *at, fr_rows rows) {
    for (int i = 0; i < at->node->output_count; i++) at->out[i] = rows;
    return NULL;
}

// The inputs from `first` on must be the same for every part.
static const char *shared_from(const fr_row_case *at, int first) {
    for (int i = first; i < at->node->input_count; i++) {
        if (at->in[i].kind != FR_ROWS_SAME) return is_split(at, i) ? rows_as_weights : uses_size;
    }
    return NULL;
}

static bool succeeded(fr_status status) {
    ferrule_status_free(status);
    return !status;
}

// Notes that an input's rows reach this axis of the output.
static const char *meet(fr_rows *result, fr_rows rows, int axis) {
    if (result->kind == FR_ROWS_SPLIT && !fr_rows_equal(*result, moved(rows, axis))) return other_axes;
    *result = moved(rows, axis);
    return NULL;
}

// ---- Broadcasting. A shared input fits every size of batch, so its size on the batch axis is 1. ----

static const char *elementwise(fr_row_case *at) {
    fr_rows result = {0};
    for (int i = 0; i < at->node->input_count; i++) {
        if (at->in[i].kind == FR_ROWS_SIZED) return uses_size;
        if (!is_split(at, i)) continue;
        const char *fault = meet(&result, at->in[i], at->in[i].axis + output_rank(at) - input_shape(at, i)->rank);
        if (fault) return fault;
    }
    return give_all(at, result);
}

// For Expand, Tile and ConstantOfShape. Repeating a shared value to the size of the batch gives rows that are all
// equal, and these can be split like any others.
const char *fr_rows_repeat(fr_row_case *at) {
    int added = output_rank(at) - input_shape(at, 0)->rank;
    bool fills = fr_node_is(at->node, OP_ConstantOfShape);
    if (!fills && at->in[0].kind == FR_ROWS_SIZED) return uses_size;
    const fr_tensor *outputs[FR_SIZES] = {at->calls[0].out, at->calls[1].out, at->calls[2].out};
    if (is_split(at, 0)) return give_all(at, moved(at->in[0], at->in[0].axis + added));
    if (fr_rows_fit_shapes((fr_rows){FR_ROWS_SAME}, outputs, at->sizes)) return give_all(at, (fr_rows){FR_ROWS_SAME});
    fr_rows rows = fr_rows_from_shapes(outputs, at->sizes);
    if (rows.kind != FR_ROWS_SPLIT) return uses_size;
    int64_t period = fills || rows.axis < added ? 1 : input_shape(at, 0)->dims[rows.axis - added];
    return period && rows.inner % period == 0 ? give_all(at, rows) : uses_size;
}

const char *fr_rows_matmul(fr_row_case *at) {
    int second = fr_node_is(at->node, OP_QLinearMatMul) ? 3 : 1;
    int a_rank = input_shape(at, 0)->rank, b_rank = input_shape(at, second)->rank;
    if (a_rank < 2 || b_rank < 2) return "multiplies a vector";
    fr_rows result = {0};
    for (int i = 0; i < at->node->input_count; i++) {
        if (at->in[i].kind == FR_ROWS_SIZED) return uses_size;
        if (!is_split(at, i)) continue;
        if (i != 0 && i != second) return rows_as_weights;
        if (at->in[i].axis == (i ? b_rank - 2 : a_rank - 1)) return mixes_rows;
        const char *fault = meet(&result, at->in[i], at->in[i].axis + output_rank(at) - (i ? b_rank : a_rank));
        if (fault) return fault;
    }
    return give_all(at, result);
}

// The tokens (input 0) and their chosen groups (input 2) must be split in the same way.
const char *fr_rows_grouped_matmul(fr_row_case *at) {
    if (at->in[1].kind != FR_ROWS_SAME || !is_split(at, 0)) return rows_as_weights;
    if (at->in[0].axis != 0 || !fr_rows_equal(at->in[0], at->in[2])) return mixes_rows;
    const char *fault = shared_from(at, 3);
    return fault ? fault : give_all(at, at->in[0]);
}

const char *fr_rows_gemm(fr_row_case *at) {
    if (at->in[1].kind != FR_ROWS_SAME || !is_split(at, 0)) return rows_as_weights;
    if (at->in[0].axis != (ferrule_node_int(at->node, "transA", 0) ? 1 : 0)) return mixes_rows;
    fr_rows rows = moved(at->in[0], 0);
    bool adds_rows = is_split(at, 2) && input_shape(at, 2)->rank == 2 && fr_rows_equal(at->in[2], rows);
    const char *fault = shared_from(at, adds_rows ? 3 : 2);
    return fault ? fault : give_all(at, rows);
}

// ---- Moving elements ----

// A reshape moves no element, so the distance in memory between two rows stays the same. The batch is on the output
// axis that steps by that distance.
static const char *reshape(fr_row_case *at) {
    if (at->in[0].kind == FR_ROWS_SIZED) return uses_size;
    if (!is_split(at, 0)) return give_all(at, (fr_rows){FR_ROWS_SAME});
    const fr_shape *from = input_shape(at, 0), *to = &at->calls[0].out[0].shape;
    int64_t stride = at->in[0].inner * fr_shape_span(from, at->in[0].axis + 1, from->rank);
    for (int axis = 0; stride && axis < to->rank; axis++) {
        int64_t below = fr_shape_span(to, axis + 1, to->rank);
        if (!below || stride % below != 0 || to->dims[axis] % (stride / below * at->sizes[0]) != 0) continue;
        int64_t inner = stride / below;
        return give_all(at, (fr_rows){FR_ROWS_SPLIT, axis, to->dims[axis] / (inner * at->sizes[0]), inner});
    }
    return "spreads the batch over several axes";
}

const char *fr_rows_transpose(fr_row_case *at) {
    int permutation[FR_MAX_RANK], axis = 0;
    if (!is_split(at, 0) || !succeeded(fr_permutation_of(at->node, output_rank(at), permutation))) return uses_size;
    while (permutation[axis] != at->in[0].axis) axis++;
    return give_all(at, moved(at->in[0], axis));
}

const char *fr_rows_concat(fr_row_case *at) {
    for (int i = 0; i < at->node->input_count; i++) {
        if (!is_split(at, i)) return at->in[i].kind == FR_ROWS_SIZED ? uses_size : mixes_rows;
        if (!fr_rows_equal(at->in[i], at->in[0])) return other_axes;
    }
    return at->in[0].axis == fr_call_axis(at->calls, 1) ? mixes_rows : give_all(at, at->in[0]);
}

// A Slice's bounds may change with the size of the batch, as long as it keeps the whole batch axis and the same part of
// every other axis.
const char *fr_rows_slice(fr_row_case *at) {
    if (at->in[0].kind == FR_ROWS_SIZED) return uses_size;
    fr_slice cuts[FR_SIZES];
    for (int size = 0; size < FR_SIZES; size++) {
        if (!succeeded(fr_slice_of(&at->calls[size], &cuts[size]))) return uses_size;
        for (int axis = 0; axis < output_rank(at); axis++) {
            int64_t start = cuts[size].start[axis], step = cuts[size].step[axis];
            if (is_split(at, 0) && axis == at->in[0].axis && (start != 0 || step != 1)) return mixes_rows;
            if (start != cuts[0].start[axis] || step != cuts[0].step[axis]) return uses_size;
        }
    }
    return give_all(at, at->in[0]);
}

// ---- Gathering ----

// Whether every index, in every size of batch, picks the same place within its own row. The indices' first axis
// is the batch, and each `width`th of them, from the first, indexes an axis with `inner` positions for each row.
static bool indices_stay_in_row(const fr_row_case *at, int64_t width, int64_t inner) {
    const fr_tensor *indices[FR_SIZES] = {at->calls[0].in[1], at->calls[1].in[1], at->calls[2].in[1]};
    if (!fr_rows_fit_shapes((fr_rows){FR_ROWS_SPLIT, 0, 1, 1}, indices, at->sizes) || !indices[0]->data) return false;
    int64_t per_row = fr_shape_span(&indices[0]->shape, 1, indices[0]->shape.rank);
    for (int size = 0; size < FR_SIZES; size++) {
        for (int64_t i = 0; i < at->sizes[size] * per_row; i++) {
            int64_t first = fr_get_int(indices[0], i % per_row);
            bool picks_row = i % width == 0;
            if (picks_row && (first < 0 || first >= inner)) return false;
            if (fr_get_int(indices[size], i) != first + (picks_row ? i / per_row * inner : 0)) return false;
        }
    }
    return true;
}

const char *fr_rows_gather(fr_row_case *at) {
    int axis = fr_call_axis(at->calls, 0);
    fr_rows data = at->in[0], indices = at->in[1];
    if (data.kind == FR_ROWS_SIZED) return uses_size;
    if (data.kind == FR_ROWS_SAME)
        return is_split(at, 1) ? give_all(at, moved(indices, axis + indices.axis)) : uses_size;
    if (data.axis == axis) {
        bool own_row = indices.kind == FR_ROWS_SIZED && data.outer == 1 && indices_stay_in_row(at, 1, data.inner);
        return own_row ? give_all(at, (fr_rows){FR_ROWS_SPLIT, axis, 1, 1}) : mixes_rows;
    }
    if (indices.kind != FR_ROWS_SAME) return other_axes;
    return give_all(at, data.axis < axis ? data : moved(data, data.axis + input_shape(at, 1)->rank - 1));
}

const char *fr_rows_gather_nd(fr_row_case *at) {
    const fr_shape *shape = input_shape(at, 1);
    fr_rows data = at->in[0], indices = at->in[1];
    int64_t batch_dims = ferrule_node_int(at->node, "batch_dims", 0);
    if (is_split(at, 0) && fr_rows_equal(data, indices) && data.axis < batch_dims) return give_all(at, data);
    if (batch_dims || shape->rank < 2) return mixes_rows;
    if (data.kind == FR_ROWS_SAME && is_split(at, 1) && indices.axis < shape->rank - 1) return give_all(at, indices);
    bool own_row = is_split(at, 0) && data.axis == 0 && data.outer == 1 && indices.kind == FR_ROWS_SIZED &&
                   indices_stay_in_row(at, shape->dims[shape->rank - 1], data.inner);
    return own_row ? give_all(at, (fr_rows){FR_ROWS_SPLIT, 0, 1, 1}) : mixes_rows;
}

const char *fr_rows_gather_elements(fr_row_case *at) {
    if (!is_split(at, 0) || !fr_rows_equal(at->in[0], at->in[1])) return other_axes;
    return at->in[0].axis == fr_call_axis(at->calls, 0) ? mixes_rows : give_all(at, at->in[0]);
}

// ---- Operators that work along some axes of their first input, and share the other inputs ----

int fr_call_axis(const fr_call *call, int64_t otherwise) {
    int64_t axis = ferrule_node_int(call->node, "axis", otherwise);
    return (int)(axis < 0 ? axis + call->in[0]->shape.rank : axis);
}

uint32_t fr_mixes_image_axes(const fr_call *call) {
    // A second output, such as MaxPool's indices, depends on how many rows come before.
    return fr_axes_from(fr_node_output(call->node, 1) ? 0 : 1);
}

uint32_t fr_mixes_axis_or_first(const fr_call *call) {
    return fr_only_axis(fr_call_axis(call, 0));
}

uint32_t fr_mixes_axis_or_last(const fr_call *call) {
    return fr_only_axis(fr_call_axis(call, -1));
}

static const char *along(fr_row_case *at, uint32_t axes) {
    const char *fault = shared_from(at, 1);
    if (fault || !is_split(at, 0)) return fault ? fault : uses_size;
    return axes >> at->in[0].axis & 1 ? mixes_rows : give_all(at, at->in[0]);
}

const char *fr_rows_reduce(fr_row_case *at) {
    uint32_t axes = 0;
    const char *fault = succeeded(fr_reduced_axes_of(&at->calls[0], &axes)) ? along(at, axes) : uses_size;
    if (fault || output_rank(at) == input_shape(at, 0)->rank) return fault;
    int axis = at->in[0].axis;
    return give_all(at, moved(at->in[0], axis - __builtin_popcount(axes & ~(UINT32_MAX << axis))));
}

// Resize's target sizes may include the size of the batch. The caller checks from the outputs' shapes that no other
// size changes with it.
const char *fr_rows_resize(fr_row_case *at) {
    const fr_node *node = at->node;
    if (!is_split(at, 0) || at->in[0].axis != 0) return "may resample the batch axis";
    const fr_tensor *scales = fr_call_input(&at->calls[0], 2);
    size_t axis_count;
    const int64_t *axes = ferrule_node_ints(node, "axes", &axis_count);
    bool names_batch = !axes;
    for (size_t i = 0; i < axis_count; i++) names_batch |= axes[i] == 0 || axes[i] == -output_rank(at);
    bool scales_batch =
        scales && fr_shape_count(&scales->shape) && names_batch && (axes || fr_get_real(scales, 0) != 1);
    const char *mode = ferrule_node_string(node, "coordinate_transformation_mode", "");
    if (scales_batch || !strncmp(mode, "tf_", 3) || !strcmp(ferrule_node_string(node, "mode", ""), "cubic") ||
        strcmp(ferrule_node_string(node, "keep_aspect_ratio_policy", "stretch"), "stretch") != 0) {
        return "may resample the batch axis";
    }
    return scales && at->in[2].kind != FR_ROWS_SAME ? uses_size : give_all(at, at->in[0]);
}

// ---- Operators with a batch axis of their own ----

const char *fr_rows_by_roles(fr_row_case *at, const fr_batch_roles *roles) {
    if (!is_split(at, 0)) return rows_as_weights;
    for (int i = 0; i < at->node->input_count; i++) {
        if (!at->node->inputs[i]) continue;
        fr_batch_role role = i < (int)FR_COUNT_OF(roles->inputs) ? roles->inputs[i] : FR_SHARED;
        if (role == FR_BATCH_FIRST_IF_4D)
            role = at->in[i].kind != FR_ROWS_SAME && input_shape(at, i)->rank == 4 ? FR_BATCH_FIRST : FR_SHARED;
        if (role == FR_BATCH_FIRST_OR_SHARED) role = at->in[i].kind == FR_ROWS_SAME ? FR_SHARED : FR_BATCH_FIRST;
        if (role == FR_SHARED && at->in[i].kind != FR_ROWS_SAME) return rows_as_weights;
        if (role != FR_SHARED && !fr_rows_equal(at->in[i], moved(at->in[0], (int)role - FR_BATCH_FIRST)))
            return mixes_rows;
    }
    for (int i = 0; i < at->node->output_count; i++) {
        if (i >= (int)FR_COUNT_OF(roles->outputs) || roles->outputs[i] == FR_SHARED) return mixes_rows;
        at->out[i] = moved(at->in[0], (int)roles->outputs[i] - FR_BATCH_FIRST);
    }
    return NULL;
}

// ---- Any operator ----

const char *fr_rows_apply_rule(fr_row_case *at) {
    const fr_op *op = at->node->op;
    if (op->rows) return op->rows(at);
    if (op->mixed_axes) return along(at, op->mixed_axes(&at->calls[0]));
    if (op->flags & FR_OP_RESHAPE) return reshape(at);
    return op->flags & FR_OP_ELEMENTWISE ? elementwise(at) : "is not known to keep rows apart";
}
