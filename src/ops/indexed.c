// Gathers and scatters. Every index is checked before it is used.
#include <inttypes.h>

#include "ops/arithmetic.h"
#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

static fr_status read_index(const fr_tensor *indices, int64_t at, int64_t size, int64_t *index) {
    *index =
        indices->dtype == FERRULE_INT64 ? ((const int64_t *)indices->data)[at] : ((const int32_t *)indices->data)[at];
    return fr_index_resolve(index, size);
}

// ---- Gather ----

static fr_status gather_shapes(fr_call *call) {
    const fr_shape *data = &call->in[0]->shape, *indices = &call->in[1]->shape;
    fr_shape *output = &call->out[0].shape;
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 0, data->rank, &axis));
    FR_TRY(fr_shape_append_span(output, data, 0, axis));
    FR_TRY(fr_shape_append_span(output, indices, 0, indices->rank));
    return fr_shape_append_span(output, data, axis + 1, data->rank);
}

static fr_status gather_evaluate(fr_call *call) {
    const fr_tensor *data = call->in[0], *indices = call->in[1];
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 0, data->shape.rank, &axis));
    fr_around around = fr_around_axis(&data->shape, axis);
    int64_t count = fr_shape_count(&indices->shape), bytes = around.inner * (int64_t)ferrule_dtype_size(data->dtype);
    char *to = call->out[0].data;
    for (int64_t outer = 0; outer < around.outer; outer++) {
        for (int64_t i = 0, index = 0; i < count; i++, to += bytes) {
            FR_TRY(read_index(indices, i, around.size, &index));
            fr_copy_element(to, (const char *)data->data + (outer * around.size + index) * bytes, (size_t)bytes);
        }
    }
    return NULL;
}

// ---- Moving a run between `data`, where indices place it, and a dense tensor ----

typedef enum transfer_kind { ASSIGN, ADD, MULTIPLY, MAXIMUM, MINIMUM, MEAN, GATHER } transfer_kind;

// The sum and the count of the updates that one element has received, for the reduction "mean". The sums are wide
// enough not to overflow.
typedef struct tally {
    int64_t updates;
    union {
        long double real;
        __extension__ __int128 whole;
    };
} tally;

typedef struct transfer {
    transfer_kind kind;
    const fr_tensor *data, *dense;
    size_t element_size;
    tally *tallies; // for MEAN, one for each element of `data`
} transfer;

static fr_status reduction_of(const fr_node *node, transfer_kind *kind) {
    int choice = 0;
    FR_TRY(FR_CHOICE(node, "reduction", &choice, "none", "add", "mul", "max", "min", "mean"));
    *kind = (transfer_kind)choice;
    return NULL;
}

// Elements move between a dense tensor, which is visited in order, and an indexed one. A gather's output is the dense
// one. A scatter's output is the indexed one, and starts as a copy of its input.
static fr_status start_transfer(fr_call *call, transfer *move) {
    *move = (transfer){GATHER, call->in[0], &call->out[0], ferrule_dtype_size(call->in[0]->dtype)};
    if (!fr_call_input(call, 2)) return NULL;
    move->data = &call->out[0];
    move->dense = call->in[2];
    FR_TRY(reduction_of(call->node, &move->kind));
    if (move->kind == MEAN)
        FR_NEED(move->tallies =
                    fr_arena_alloc(call->scratch, (size_t)fr_shape_count(&move->data->shape), sizeof(tally)));
    return fr_evaluate_copy(call);
}

static void add_to_tally(tally *total, const fr_tensor *from, int64_t index) {
    if (fr_dtype_is_float(from->dtype))
        total->real += fr_get_real(from, index);
    else if (from->dtype == FERRULE_UINT64)
        total->whole += (uint64_t)fr_get_int(from, index);
    else
        total->whole += fr_get_int(from, index);
}

// A mean counts the element's own value too. That of integers is rounded down.
static void finish_transfer(const transfer *move) {
    for (int64_t i = 0, count = move->tallies ? fr_shape_count(&move->data->shape) : 0; i < count; i++) {
        tally *total = &move->tallies[i];
        if (total->updates == 0) continue;
        add_to_tally(total, move->data, i);
        int64_t terms = total->updates + 1;
        if (fr_dtype_is_float(move->data->dtype))
            fr_set_real(move->data, i, (double)(total->real / terms));
        else
            fr_set_int(move->data, i, (int64_t)(total->whole / terms - (total->whole % terms < 0)));
    }
}

static void transfer_run(const transfer *move, int64_t place, int64_t position, int64_t count) {
    static const fr_operation operations[] = {
        [ADD] = FR_ADD, [MULTIPLY] = FR_MUL, [MAXIMUM] = FR_MAX, [MINIMUM] = FR_MIN};
    const fr_tensor *data = move->data, *dense = move->dense;
    if (count == 0) return;
    size_t size = move->element_size;
    char *placed = (char *)data->data + place * size, *listed = (char *)dense->data + position * size;
    if (move->kind == GATHER) {
        fr_copy_element(listed, placed, count * size);
    } else if (move->kind == ASSIGN) {
        fr_copy_element(placed, listed, count * size);
    } else if (move->tallies) {
        for (int64_t i = 0; i < count; i++) {
            add_to_tally(&move->tallies[place + i], dense, position + i);
            move->tallies[place + i].updates++;
        }
    } else if (fr_dtype_is_float(data->dtype)) {
        for (int64_t i = 0; i < count; i++) {
            double old = fr_get_real(data, place + i), update = fr_get_real(dense, position + i);
            fr_set_real(data, place + i, fr_combine_reals(operations[move->kind], old, update));
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            int64_t old = fr_get_int(data, place + i), update = fr_get_int(dense, position + i);
            fr_set_int(data, place + i,
                       fr_combine_ints(operations[move->kind], old, update, data->dtype == FERRULE_UINT64));
        }
    }
}

static fr_status scatter_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    transfer_kind kind;
    FR_TRY(reduction_of(node, &kind));
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    FR_TRY(fr_expect_dtype(node, 0, kind == ASSIGN ? FR_ANY_DTYPE : kind == MEAN ? FR_NUMBERS : FR_REALS));
    FR_TRY(fr_expect_dtype(node, 1, FR_INDICES));
    return fr_expect_dtype_of(node, 2, 0);
}

// Sets the output's shape from that of the dense side, which a scatter's updates must have.
static fr_status transfer_shapes(fr_call *call, const fr_shape *dense) {
    const fr_tensor *updates = fr_call_input(call, 2);
    FR_CHECK_INPUT(!updates || fr_shape_equal(&updates->shape, dense), "the updates must have shape %s, not %s",
                   fr_shape_text(dense).chars, fr_shape_text(&updates->shape).chars);
    call->out[0].shape = updates ? call->in[0]->shape : *dense;
    return NULL;
}

// ---- GatherElements and ScatterElements ----

static fr_status elements_shapes(fr_call *call) {
    const fr_shape *data = &call->in[0]->shape, *indices = &call->in[1]->shape;
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 0, data->rank, &axis));
    bool fits = indices->rank == data->rank;
    for (int i = 0; i < data->rank && fits; i++) fits = i == axis || indices->dims[i] <= data->dims[i];
    FR_CHECK_INPUT(fits, "indices of shape %s do not fit data of shape %s", fr_shape_text(indices).chars,
                   fr_shape_text(data).chars);
    return transfer_shapes(call, indices);
}

static fr_status elements_evaluate(fr_call *call) {
    const fr_shape *data = &call->in[0]->shape;
    const fr_tensor *indices = call->in[1];
    transfer move;
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 0, data->rank, &axis));
    FR_TRY(start_transfer(call, &move));
    int64_t strides[1][FR_MAX_RANK];
    fr_shape_strides(data, strides[0]);
    int64_t axis_stride = strides[0][axis];
    strides[0][axis] = 0;
    fr_walk walk;
    for (fr_walk_start(&walk, &indices->shape, strides, 1, INT64_MAX); walk.length > 0; fr_walk_next(&walk)) {
        for (int64_t i = 0, index = 0; i < walk.length; i++) {
            FR_TRY(read_index(indices, walk.position + i, data->dims[axis], &index));
            transfer_run(&move, walk.offset[0] + i * walk.step[0] + index * axis_stride, walk.position + i, 1);
        }
    }
    finish_transfer(&move);
    return NULL;
}

// ---- GatherND and ScatterND ----

static int64_t batch_axes(const fr_call *call) {
    return fr_call_input(call, 2) ? 0 : ferrule_node_int(call->node, "batch_dims", 0);
}

static fr_status slices_shapes(fr_call *call) {
    const fr_shape *data = &call->in[0]->shape, *indices = &call->in[1]->shape;
    int64_t batch = batch_axes(call);
    bool fits = batch >= 0 && batch < indices->rank && batch + indices->dims[indices->rank - 1] <= data->rank;
    for (int i = 0; fits && i < batch; i++) fits = indices->dims[i] == data->dims[i];
    FR_CHECK_INPUT(fits, "indices of shape %s do not fit data of shape %s with %" PRId64 " batch axes",
                   fr_shape_text(indices).chars, fr_shape_text(data).chars, batch);
    fr_shape dense = *indices;
    int64_t depth = dense.dims[--dense.rank];
    FR_TRY(fr_shape_append_span(&dense, data, (int)(batch + depth), data->rank));
    return transfer_shapes(call, &dense);
}

static fr_status slices_evaluate(fr_call *call) {
    const fr_shape *data = &call->in[0]->shape;
    const fr_tensor *indices = call->in[1];
    transfer move;
    FR_TRY(start_transfer(call, &move));
    int batch = (int)batch_axes(call), last = indices->shape.rank - 1, depth = (int)indices->shape.dims[last];
    int64_t batches = fr_shape_span(data, 0, batch), tuples = fr_shape_span(&indices->shape, batch, last);
    int64_t length = fr_shape_span(data, batch + depth, data->rank);
    for (int64_t n = 0; n < batches; n++) {
        for (int64_t tuple = n * tuples; tuple < (n + 1) * tuples; tuple++) {
            int64_t slice = n, index = 0;
            for (int k = 0; k < depth; k++) {
                FR_TRY(read_index(indices, tuple * depth + k, data->dims[batch + k], &index));
                slice = slice * data->dims[batch + k] + index;
            }
            transfer_run(&move, slice * length, tuple * length, length);
        }
    }
    finish_transfer(&move);
    return NULL;
}

// ---- TensorScatter ----

static fr_status is_circular(const fr_node *node, int *circular) {
    return fr_choice_attribute(node, "mode", (const char *[]){"linear", "circular", NULL}, circular);
}

static fr_status tensor_scatter_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    int circular = 0;
    FR_TRY(is_circular(node, &circular));
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    FR_TRY(fr_expect_dtype_of(node, 1, 0));
    return fr_expect_dtype(node, 2, FR_INDICES);
}

static fr_status tensor_scatter_shapes(fr_call *call) {
    const fr_shape *cache = &call->in[0]->shape, *update = &call->in[1]->shape;
    const fr_tensor *starts = fr_call_input(call, 2);
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, -2, cache->rank, &axis));
    FR_CHECK_INPUT(axis > 0, "the axis cannot be the batch axis");
    bool fits = update->rank == cache->rank;
    for (int i = 0; i < cache->rank && fits; i++) {
        fits = i == axis ? update->dims[i] <= cache->dims[i] : update->dims[i] == cache->dims[i];
    }
    FR_CHECK_INPUT(fits, "an update of shape %s does not fit a cache of shape %s", fr_shape_text(update).chars,
                   fr_shape_text(cache).chars);
    FR_CHECK_INPUT(!starts || fr_shape_count(&starts->shape) == cache->dims[0],
                   "there must be one write index for each of %" PRId64 " batch entries", cache->dims[0]);
    return fr_shapes_like_input(call);
}

// The result may be the cache itself, which is then left as it was if an index is wrong.
static fr_status tensor_scatter_evaluate(fr_call *call) {
    const fr_tensor *cache = &call->out[0], *update = call->in[1], *starts = fr_call_input(call, 2);
    int axis = 0, circular = 0;
    FR_TRY(fr_node_axis(call->node, -2, cache->shape.rank, &axis));
    FR_TRY(is_circular(call->node, &circular));
    transfer move = {ASSIGN, cache, update, ferrule_dtype_size(cache->dtype)};
    fr_around around = fr_around_axis(&cache->shape, axis);
    int64_t length = update->shape.dims[axis], rows_per_entry = around.outer / cache->shape.dims[0];
    for (int64_t entry = 0; starts && entry < cache->shape.dims[0]; entry++) {
        int64_t start = fr_get_int(starts, entry);
        FR_CHECK_INPUT(start >= 0 && (circular || start <= around.size - length),
                       "writing %" PRId64 " entries at index %" PRId64 " overruns a cache of %" PRId64, length, start,
                       around.size);
    }
    if (cache->data != call->in[0]->data) FR_TRY(fr_evaluate_copy(call));
    for (int64_t row = 0; row < around.outer; row++) {
        int64_t start = starts ? fr_get_int(starts, row / rows_per_entry) % around.size : 0;
        int64_t unwrapped = fr_min(length, around.size - start), place = row * around.size, position = row * length;
        transfer_run(&move, (place + start) * around.inner, position * around.inner, unwrapped * around.inner);
        transfer_run(&move, place * around.inner, (position + unwrapped) * around.inner,
                     (length - unwrapped) * around.inner);
    }
    return NULL;
}

#define GATHER_OP(shape_rule, evaluation)                                                                       \
    FR_INPUTS(2, 2), .checked_inputs = FR_INPUT(1), .types = fr_types_data_and_indices, .shapes = (shape_rule), \
                     .evaluate = (evaluation)
#define SCATTER_OP(shape_rule, evaluation) \
    FR_INPUTS(3, 3), .types = scatter_types, .shapes = (shape_rule), .evaluate = (evaluation)

FR_OPERATOR(Gather, 1, GATHER_OP(gather_shapes, gather_evaluate), .flags = FR_OP_MOVES_DATA, .rows = fr_rows_gather,
            FR_ATTRIBUTES({"axis", ATTR_INT}), FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(GatherElements, 11, GATHER_OP(elements_shapes, elements_evaluate), .flags = FR_OP_MOVES_DATA,
            .rows = fr_rows_gather_elements, FR_ATTRIBUTES({"axis", ATTR_INT}));
FR_OPERATOR(GatherND, 11, GATHER_OP(slices_shapes, slices_evaluate), .flags = FR_OP_MOVES_DATA,
            .rows = fr_rows_gather_nd, FR_ATTRIBUTES({"batch_dims", ATTR_INT, .since = 12}));
FR_OPERATOR(Scatter, 9, SCATTER_OP(elements_shapes, elements_evaluate), FR_ATTRIBUTES({"axis", ATTR_INT}),
            FR_HISTORY({11, FR_REDEFINED}));
FR_OPERATOR(ScatterElements, 11, SCATTER_OP(elements_shapes, elements_evaluate),
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"reduction", ATTR_STRING, .since = 16}),
            FR_HISTORY({18, FR_EXTENDED, .only_with = "reduction"}, {29, FR_EXTENDED}));
FR_OPERATOR(ScatterND, 11, SCATTER_OP(slices_shapes, slices_evaluate),
            FR_ATTRIBUTES({"reduction", ATTR_STRING, .since = 16}),
            FR_HISTORY({18, FR_EXTENDED, .only_with = "reduction"}, {29, FR_EXTENDED}));
FR_OPERATOR(TensorScatter, 24, FR_INPUTS(2, 3), .types = tensor_scatter_types, .shapes = tensor_scatter_shapes,
            .evaluate = tensor_scatter_evaluate, FR_ATTRIBUTES({"axis", ATTR_INT}, {"mode", ATTR_STRING}));
