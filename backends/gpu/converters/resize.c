// Resize and Upsample, as a filter along each axis. The filters' tables are made on the host.
#include "ops/nn/resize.h"

#include <string.h>

#include "gpu/converters/converters.h"

#define FILTER_CODE(rest) \
    GPU_CODE(const int within = take(&i, inner), position = take(&i, positions);   \
             const int first = i * size * inner.size + within;                     \
             rest)

static const char nearest_code[] = FILTER_CODE(return x(first + source(position) * inner.size););
static const char weighted_code[] =
    FILTER_CODE(float sum = 0; UNROLL_SOME for (int t = position * taps; t < (position + 1) * taps; t++) sum +=
                               weight(t) * x(first + source(t) * inner.size);
                return sum;);

// Changes the shape to the result's.
static fr_status filter_axis(gpu_expression **value, fr_shape *shape, int axis, const fr_resize *resize,
                             const fr_resize_filter *filter) {
    gpu_expression *x = *value;
    gpu_lowering *lowering = x->lowering;
    int64_t size = shape->dims[axis], positions = shape->dims[axis] = resize->output.dims[axis];
    int64_t entries = positions * filter->taps;
    int32_t *sources = fr_arena_alloc(&lowering->work, (size_t)entries, sizeof *sources);
    float *weights = fr_arena_alloc(&lowering->work, (size_t)entries, sizeof *weights);
    FR_NEED(sources && weights);
    for (int64_t i = 0; i < entries; i++) {
        sources[i] = (int32_t)filter->sources[i];
        weights[i] = (float)filter->weights[i];
    }
    bool is_nearest = resize->mode == FR_RESIZE_NEAREST;
    gpu_expression *y = *value = fr_gpu_expression(lowering, GPU_LOOKUP, x->dtype, fr_shape_count(shape),
                                                   is_nearest ? nearest_code : weighted_code);
    y->repeats = filter->taps;
    fr_gpu_divisor(y, "inner", fr_shape_span(shape, axis + 1, shape->rank));
    fr_gpu_divisor(y, "positions", positions);
    fr_gpu_int(y, "size", size);
    fr_gpu_operand(y, "x", fr_gpu_read_often(x));
    fr_gpu_operand(y, "source", fr_gpu_table(lowering, FERRULE_INT32, sources, entries));
    if (is_nearest) return NULL;
    fr_gpu_int(y, "taps", filter->taps);
    fr_gpu_operand(y, "weight", fr_gpu_table(lowering, FERRULE_FLOAT32, weights, entries));
    return NULL;
}

static fr_status convert_resize(void *builder, const fr_node *node) {
    gpu_lowering *lowering = builder;
    fr_edge_call call;
    fr_resize resize;
    fr_resize_filter filters[FR_MAX_RANK];
    FR_TRY(fr_resize_of(fr_call_from_edges(&call, node), &resize));
    FR_TRY(fr_gpu_check_shape(&resize.output));
    gpu_expression *y = fr_gpu_value(lowering, node->inputs[0]);
    fr_shape shape = resize.input;
    for (int axis = 0; axis < shape.rank; axis++) {
        FR_TRY(fr_resize_filter_of(&resize, axis, &lowering->work, &filters[axis]));
        if (!filters[axis].identity) FR_TRY(filter_axis(&y, &shape, axis, &resize, &filters[axis]));
    }
    for (int axis = 0; axis < shape.rank; axis++) {
        if (!filters[axis].outside) continue;
        gpu_expression *outside = fr_gpu_table(lowering, FERRULE_BOOL, filters[axis].outside, shape.dims[axis]);
        outside = fr_gpu_spread(outside, fr_shape_span(&shape, axis + 1, shape.rank), y->count);
        y = fr_gpu_formula(y->dtype, "a ? b : c", outside,
                           fr_gpu_fill(lowering, y->dtype, resize.extrapolation, y->count), y);
    }
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

static const char *check_resize(const ferrule_device *device, const fr_node *node) {
    bool is_nearest = !strcmp(ferrule_node_string(node, "mode", "nearest"), "nearest");
    if (!is_nearest && !fr_dtype_is_float(node->inputs[0]->type.dtype)) return "it interpolates integers";
    return fr_gpu_check_types(device, node);
}

const ferrule_converter fr_gpu_resize = {.size = sizeof(ferrule_converter),
                                         .ops = FR_OPS(Resize, Upsample),
                                         .dtypes = GPU_DTYPES,
                                         .check = check_resize,
                                         .convert = convert_resize};
