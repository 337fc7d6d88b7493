// Operators that make a tensor from a few numbers: Range, ConstantOfShape, EyeLike and OneHot.
#include <inttypes.h>
#include <math.h>

#include "ops/guesses.h"
#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

// ---- Range ----

// Reals are computed in double, which serves either `stash_type`.
static fr_status range_types(fr_node *node, fr_arena *arena) {
    bool is_narrow = fr_dtype_is_float(fr_input_dtype(node, 0)) && fr_dtype_bits(fr_input_dtype(node, 0)) == 16;
    uint64_t stashes = is_narrow ? FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64) : FR_ANY_DTYPE;
    FR_TRY(fr_dtype_attribute(node, "stash_type", FERRULE_FLOAT32, stashes, &(ferrule_dtype){0}));
    return fr_types_all_numbers(node, arena);
}

static fr_status range_of_ints(const fr_call *call, int64_t *start, int64_t *delta, double *count) {
    int64_t limit = 0;
    FR_TRY(fr_call_int(call, 0, start));
    FR_TRY(fr_call_int(call, 1, &limit));
    FR_TRY(fr_call_int(call, 2, delta));
    FR_CHECK_INPUT(*delta != 0, "the step cannot be 0");
    *count = 0;
    if (*delta > 0 ? limit <= *start : limit >= *start) return NULL;
    uint64_t distance = (uint64_t)fr_max(*start, limit) - (uint64_t)fr_min(*start, limit);
    uint64_t steps = (distance - 1) / (*delta > 0 ? (uint64_t)*delta : 0 - (uint64_t)*delta);
    *count = (double)steps + 1;
    return NULL;
}

static fr_status range_of_reals(const fr_call *call, double *start, double *delta, double *count) {
    double limit = 0;
    FR_TRY(fr_call_real(call, 0, start));
    FR_TRY(fr_call_real(call, 1, &limit));
    FR_TRY(fr_call_real(call, 2, delta));
    FR_CHECK_INPUT(*delta != 0, "the step cannot be 0");
    *count = ceil((limit - *start) / *delta);
    FR_CHECK_INPUT(!isnan(*count), "a range from %g to %g by %g has no length", *start, limit, *delta);
    return NULL;
}

static fr_status range_shapes(fr_call *call) {
    double count = 0;
    if (fr_dtype_is_float(call->in[0]->dtype))
        FR_TRY(range_of_reals(call, &(double){0}, &(double){0}, &count));
    else
        FR_TRY(range_of_ints(call, &(int64_t){0}, &(int64_t){0}, &count));
    return fr_shape_append(&call->out[0].shape, (int64_t)fmin(fmax(count, 0), 0x1p62));
}

static fr_status range_evaluate(fr_call *call) {
    const fr_tensor *range = &call->out[0];
    if (fr_dtype_is_float(range->dtype)) {
        double start = fr_get_real(call->in[0], 0), delta = fr_get_real(call->in[2], 0);
        for (int64_t i = 0; i < range->shape.dims[0]; i++) fr_set_real(range, i, start + (double)i * delta);
        return NULL;
    }
    uint64_t next = (uint64_t)fr_get_int(call->in[0], 0), delta = (uint64_t)fr_get_int(call->in[2], 0);
    for (int64_t first = 0; first < range->shape.dims[0]; first += FR_RUN) {
        int64_t values[FR_RUN], length = fr_min(FR_RUN, range->shape.dims[0] - first);
        for (int64_t i = 0; i < length; i++, next += delta) values[i] = (int64_t)next;
        fr_store_ints(range, first, length, values);
    }
    return NULL;
}

// ---- ConstantOfShape ----

static const fr_tensor *fill_value(const fr_node *node) {
    static const float zero = 0;
    static const fr_tensor default_value = {.dtype = FERRULE_FLOAT32, .data = (void *)&zero};
    const fr_attribute *value = ferrule_node_find_attribute(node, "value", FERRULE_ATTRIBUTE_TENSOR);
    return value ? &value->tensor->tensor : &default_value;
}

static fr_status fill_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const fr_tensor *value = fill_value(node);
    FR_CHECK_MODEL(fr_shape_count(&value->shape) == 1 && value->data, "attribute 'value' must have one element");
    fr_set_output_dtype(node, 0, value->dtype);
    return fr_expect_dtype(node, 0, FR_INDICES);
}

static fr_status fill_shapes(fr_call *call) {
    fr_int_list dims;
    FR_TRY(fr_call_ints(call, NULL, 0, &dims));
    return fr_shape_make(dims.items, (size_t)dims.count, &call->out[0].shape);
}

static fr_status fill_evaluate(fr_call *call) {
    fr_fill(&call->out[0], fill_value(call->node)->data);
    return NULL;
}

// ---- EyeLike ----

static fr_status eye_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype dtype;
    FR_TRY(fr_dtype_attribute(node, "dtype", fr_input_dtype(node, 0), FR_REALS, &dtype));
    fr_set_output_dtype(node, 0, dtype);
    return NULL;
}

static fr_status eye_shapes(fr_call *call) {
    FR_CHECK_INPUT(call->in[0]->shape.rank == 2, "the input must have rank 2, not shape %s",
                   fr_shape_text(&call->in[0]->shape).chars);
    return fr_shapes_like_input(call);
}

static fr_status eye_evaluate(fr_call *call) {
    const fr_tensor *eye = &call->out[0];
    int64_t rows = eye->shape.dims[0], columns = eye->shape.dims[1];
    int64_t shift = fr_clamp(ferrule_node_int(call->node, "k", 0), -rows, columns);
    memset(eye->data, 0, fr_tensor_bytes(eye));
    for (int64_t row = fr_max(0, -shift); row < fr_min(rows, columns - shift); row++) {
        fr_set_real(eye, row * columns + row + shift, 1);
    }
    return NULL;
}

// ---- OneHot ----

static fr_status one_hot_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 2));
    FR_TRY(fr_expect_dtype(node, 0, FR_NUMBERS));
    return fr_expect_dtype(node, 1, FR_NUMBERS);
}

static fr_status one_hot_shapes(fr_call *call) {
    const fr_shape *indices = &call->in[0]->shape;
    fr_shape *output = &call->out[0].shape;
    int axis = 0;
    int64_t depth = 0;
    FR_TRY(fr_node_axis(call->node, -1, indices->rank + 1, &axis));
    FR_TRY(fr_call_int(call, 1, &depth));
    FR_CHECK_INPUT(depth >= 0, "the depth cannot be %" PRId64, depth);
    FR_CHECK_INPUT(fr_shape_count(&call->in[2]->shape) == 2, "there must be two values, for off and on");
    FR_TRY(fr_shape_append_span(output, indices, 0, axis));
    FR_TRY(fr_shape_append(output, depth));
    return fr_shape_append_span(output, indices, axis, indices->rank);
}

static fr_status one_hot_evaluate(fr_call *call) {
    const fr_tensor *output = &call->out[0];
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, -1, output->shape.rank, &axis));
    fr_around around = fr_around_axis(&output->shape, axis);
    const void *on = fr_element_at(call->in[2], 1);
    fr_fill(output, call->in[2]->data);
    for (int64_t outer = 0; outer < around.outer; outer++) {
        for (int64_t inner = 0; inner < around.inner; inner++) {
            int64_t index = fr_get_int(call->in[0], outer * around.inner + inner);
            if (index < 0) index += around.size;
            if (index < 0 || index >= around.size) continue;
            memcpy(fr_element_at(output, (outer * around.size + index) * around.inner + inner), on,
                   ferrule_dtype_size(output->dtype));
        }
    }
    return NULL;
}

static fr_shape range_guess(const fr_node *node) {
    (void)node;
    return fr_any_sizes(1);
}

static fr_shape fill_guess(const fr_node *node) {
    return fr_sizes_listed_by(node, 0);
}

FR_OPERATOR(Range, 11, FR_INPUTS(3, 3), .flags = FR_OP_EXACT_TYPES,
            .shape_inputs = FR_INPUT(0) | FR_INPUT(1) | FR_INPUT(2), .types = range_types, .shapes = range_shapes,
            .evaluate = range_evaluate, .guess_shape = range_guess,
            FR_ATTRIBUTES({"stash_type", ATTR_INT, .since = 27}), FR_HISTORY({27, FR_EXTENDED}));
FR_OPERATOR(ConstantOfShape, 9, FR_INPUTS(1, 1), .shape_inputs = FR_INPUT(0), .types = fill_types,
            .shapes = fill_shapes, .evaluate = fill_evaluate, .rows = fr_rows_repeat, .guess_shape = fill_guess,
            FR_ATTRIBUTES({"value", ATTR_TENSOR}));
FR_OPERATOR(EyeLike, 9, FR_INPUTS(1, 1), .flags = FR_OP_SHAPE_ONLY | FR_OP_EXACT_TYPES, .types = eye_types,
            .shapes = eye_shapes, .evaluate = eye_evaluate, FR_ATTRIBUTES({"dtype", ATTR_INT}, {"k", ATTR_INT}));
FR_OPERATOR(OneHot, 9, FR_INPUTS(3, 3), .shape_inputs = FR_INPUT(1), .types = one_hot_types,
            .guess_shape = fr_guess_new_axis, .shapes = one_hot_shapes, .evaluate = one_hot_evaluate,
            FR_ATTRIBUTES({"axis", ATTR_INT}), FR_HISTORY({11, FR_EXTENDED}));
