// Element-wise operators that choose among their inputs: Where and Clip.
#include "ops/arithmetic.h"
#include "ops/loops.h"
#include "ops/parameters.h"
#include "ops/rules.h"

static fr_status where_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 1));
    FR_TRY(fr_expect_dtype(node, 0, FR_BOOLS));
    return fr_expect_dtype_of(node, 2, 1);
}

static fr_status where_evaluate(fr_call *call) {
    const fr_tensor *result = &call->out[0];
    int64_t size = (int64_t)ferrule_dtype_size(result->dtype), strides[3][FR_MAX_RANK];
    for (int k = 0; k < 3; k++) fr_broadcast_strides(&call->in[k]->shape, &result->shape, strides[k]);
    const uint8_t *condition = call->in[0]->data;
    fr_walk walk;
    for (fr_walk_start(&walk, &result->shape, strides, 3, INT64_MAX); walk.length > 0; fr_walk_next(&walk)) {
        char *to = (char *)result->data + walk.position * size;
        for (int64_t i = 0; i < walk.length; i++) {
            int k = condition[walk.offset[0] + i * walk.step[0]] ? 1 : 2;
            const char *from = call->in[k]->data;
            fr_copy_element(to + i * size, from + (walk.offset[k] + i * walk.step[k]) * size, (size_t)size);
        }
    }
    return NULL;
}

fr_status fr_clip_bounds_of(const fr_call *call, double *low, double *high) {
    *low = ferrule_node_float(call->node, "min", -INFINITY);
    *high = ferrule_node_float(call->node, "max", INFINITY);
    FR_TRY(fr_call_real(call, 1, low));
    return fr_call_real(call, 2, high);
}

static fr_status clip_shapes(fr_call *call) {
    for (int i = 1; i < call->node->input_count; i++) {
        FR_CHECK_INPUT(!call->in[i] || fr_shape_count(&call->in[i]->shape) == 1,
                       "a bound must be a scalar, not of shape %s", fr_shape_text(&call->in[i]->shape).chars);
    }
    return fr_shapes_like_input(call);
}

static fr_status clip_integers(fr_call *call) {
    const fr_tensor *x = call->in[0];
    bool is_unsigned = x->dtype == FERRULE_UINT64;
    int64_t low = is_unsigned ? 0 : INT64_MIN, high = is_unsigned ? -1 : INT64_MAX, count = fr_shape_count(&x->shape);
    FR_TRY(fr_call_int(call, 1, &low));
    FR_TRY(fr_call_int(call, 2, &high));
    for (int64_t first = 0; first < count; first += FR_RUN) {
        int64_t values[FR_RUN], length = fr_min(FR_RUN, count - first);
        fr_load_ints(x, first, 1, length, values);
        for (int64_t i = 0; i < length; i++) {
            values[i] =
                fr_combine_ints(FR_MIN, fr_combine_ints(FR_MAX, values[i], low, is_unsigned), high, is_unsigned);
        }
        fr_store_ints(&call->out[0], first, length, values);
    }
    return NULL;
}

static fr_status clip_evaluate(fr_call *call) {
    const fr_tensor *x = call->in[0];
    if (fr_dtype_is_integer(x->dtype) && call->node->opset >= 11) return clip_integers(call);
    double low, high;
    FR_TRY(fr_clip_bounds_of(call, &low, &high));
    int64_t count = fr_shape_count(&x->shape);
    for (int64_t first = 0; first < count; first += FR_RUN) {
        double values[FR_RUN];
        int64_t length = fr_min(FR_RUN, count - first);
        fr_load_reals(x, first, 1, length, values);
        for (int64_t i = 0; i < length; i++) {
            double raised = values[i] < low ? low : values[i];
            values[i] = raised > high ? high : raised;
        }
        fr_store_reals(&call->out[0], first, length, values);
    }
    return NULL;
}

FR_OPERATOR(Where, 9, FR_INPUTS(3, 3), .flags = FR_OP_ELEMENTWISE, .types = where_types, .shapes = fr_shapes_broadcast,
            .evaluate = where_evaluate);
FR_OPERATOR(Clip, 1, FR_INPUTS(1, 3), .flags = FR_OP_ELEMENTWISE, .types = fr_types_all_numbers, .shapes = clip_shapes,
            .evaluate = clip_evaluate,
            FR_ATTRIBUTES({"max", ATTR_FLOAT, .until = 11}, {"min", ATTR_FLOAT, .until = 11}),
            FR_HISTORY({11, FR_REDEFINED, .old_max_inputs = 1}));
