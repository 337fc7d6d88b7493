// Normalisation by layer, batch, instance, group and neighbouring channels.
#include "ops/nn/normalise.h"

#include <math.h>

#include "base/numbers.h"
#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/parameters.h"
#include "ops/row_rules.h"

enum { CENTRED, UNCENTRED };
enum { BY_INSTANCE, BY_GROUP, BY_GROUP_WITH_CHANNEL_SCALES };

typedef struct moments {
    double mean, variance;
} moments;

static moments moments_of(const double *values, int64_t count, bool centred) {
    double sum = 0, squares = 0;
    for (int64_t i = 0; centred && i < count; i++) sum += values[i];
    double mean = sum / (double)count;
    for (int64_t i = 0; i < count; i++) squares += (values[i] - mean) * (values[i] - mean);
    return (moments){mean, squares / (double)count};
}

static double inverse_deviation(const fr_node *node, double variance) {
    return 1 / sqrt(variance + ferrule_node_float(node, "epsilon", 1e-5f));
}

static fr_status layer_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype stash;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, node->op->variant == CENTRED ? 0 : 1));
    FR_TRY(fr_float_dtype_attribute(node, "stash_type", FERRULE_FLOAT32, &stash));
    fr_set_output_dtype(node, 1, stash);
    fr_set_output_dtype(node, 2, stash);
    return fr_inputs_among(node, FR_ALL_INPUTS, FR_FLOATS);
}

static fr_status layer_axis(const fr_call *call, int *axis) {
    return fr_axis_resolve(ferrule_node_int(call->node, "axis", -1), call->in[0]->shape.rank, axis);
}

static fr_status layer_shapes(fr_call *call) {
    fr_shape shape = call->out[0].shape = call->in[0]->shape;
    int axis;
    FR_TRY(layer_axis(call, &axis));
    FR_TRY(fr_input_broadcasts_to(call, 1, &shape));
    FR_TRY(fr_input_broadcasts_to(call, 2, &shape));
    for (; axis < shape.rank; axis++) shape.dims[axis] = 1;
    fr_shape_output(call, 1, shape);
    fr_shape_output(call, 2, shape);
    return NULL;
}

static fr_status layer_evaluate(fr_call *call) {
    const fr_shape *shape = &call->in[0]->shape;
    int axis;
    FR_TRY(layer_axis(call, &axis));
    int64_t rows = fr_shape_span(shape, 0, axis), width = fr_shape_span(shape, axis, shape->rank);
    double *x = fr_reals(call, call->in[0]), *means = fr_zeros(call, rows), *factors = fr_zeros(call, rows);
    double *scale = fr_broadcast_reals(call, fr_call_input(call, 1), shape, 1),
           *bias = fr_broadcast_reals(call, fr_call_input(call, 2), shape, 0);
    FR_NEED(x && means && factors && scale && bias);
    bool centred = call->node->op->variant == CENTRED;
    for (int64_t row = 0; row < rows; row++) {
        moments m = moments_of(x + row * width, width, centred);
        means[row] = m.mean;
        factors[row] = inverse_deviation(call->node, m.variance);
        for (int64_t i = row * width; i < (row + 1) * width; i++)
            x[i] = (x[i] - m.mean) * factors[row] * scale[i] + bias[i];
    }
    fr_output_reals(call, 0, x);
    fr_output_reals(call, 1, means);
    fr_output_reals(call, 2, factors);
    return NULL;
}

fr_edge *fr_emit_inverse_rms(fr_builder *b, fr_edge *x, float epsilon) {
    fr_edge *square = FR_EMIT(b, OP_ReduceMean, FR_EMIT(b, OP_Mul, x, x), FR_INTS(b, -1));
    fr_edge *floor = fr_emit_scalar(b, x ? x->type.dtype : FERRULE_FLOAT32, epsilon);
    return FR_EMIT(b, OP_Reciprocal, FR_EMIT(b, OP_Sqrt, FR_EMIT(b, OP_Add, square, floor)));
}

// RMSNormalization under ONNX Runtime's older name, which can also give the inverse deviation.
static fr_status simplified_expand(fr_builder *b, fr_node *node) {
    fr_edge *x = node->inputs[0];
    FR_WITH_ATTRIBUTES_OF(b, node, "axis", "epsilon", "stash_type");
    fr_emit_result(b, node, 0, FR_EMIT(b, OP_RMSNormalization, x, node->inputs[1]));
    if (!fr_output_is_used(node, 1)) return NULL;
    int64_t axis = ferrule_node_int(node, "axis", -1);
    fr_edge *outer = fr_emit_dims(b, x, 0, axis),
            *inner_rank = FR_EMIT(b, OP_Shape, fr_emit_dims(b, x, axis, FR_TO_END));
    fr_edge *rows =
        FR_RESHAPE(b, fr_emit_cast(b, x, fr_working_dtype(x->type.dtype)), outer, fr_emit_span(b, x, axis, FR_TO_END));
    fr_edge *factors = fr_emit_inverse_rms(b, rows, ferrule_node_float(node, "epsilon", 1e-5f));
    factors = FR_RESHAPE(b, factors, outer, FR_EMIT(b, OP_Expand, FR_INTS(b, 1), inner_rank));
    fr_emit_result(b, node, 1, fr_emit_cast(b, factors, node->outputs[1]->type.dtype));
    return NULL;
}

enum { TRAINS_BY_ATTRIBUTE, TRAINS_BY_OUTPUTS };

bool fr_batch_norm_is_training(const fr_node *node) {
    if (node->op->variant == TRAINS_BY_OUTPUTS) return fr_node_output(node, 1) != NULL;
    return ferrule_node_int(node, "training_mode", 0);
}

static fr_status batch_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(fr_inputs_among(node, FR_ALL_INPUTS, FR_FLOATS));
    FR_CHECK_SUPPORT(ferrule_node_int(node, "is_test", 1) || fr_batch_norm_is_training(node),
                     "'is_test' is 0, which is for training, but the outputs of training are missing");
    fr_type_outputs_as_input(node);
    for (int i = 1; i < node->output_count; i++) {
        FR_CHECK_MODEL(!node->outputs[i] || fr_batch_norm_is_training(node),
                       "only training gives more than one output");
        fr_set_output_dtype(node, i, fr_input_dtype(node, 3));
    }
    return NULL;
}

// The axis after those that the statistics are kept for.
static int batch_features_end(const fr_call *call) {
    int rank = call->in[0]->shape.rank;
    return !ferrule_node_int(call->node, "spatial", 1) ? rank : (int)fr_min(rank, 2);
}

static fr_status batch_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape;
    FR_TRY(fr_input_has_rank(call, 0, 1, FR_MAX_RANK));
    fr_shape features = {(int)fr_max(batch_features_end(call) - 1, 1), {1}};
    for (int axis = 1; axis < batch_features_end(call); axis++) features.dims[axis - 1] = x->dims[axis];
    call->out[0].shape = *x;
    for (int i = 1; i < 5; i++) {
        FR_TRY(fr_input_has_shape(call, i, features));
        fr_shape_output(call, i, features);
    }
    return NULL;
}

static void write_statistic(const fr_call *call, int output, int64_t feature, double value) {
    if (fr_call_output(call, output)) fr_set_real(&call->out[output], feature, value);
}

static fr_status batch_evaluate(fr_call *call) {
    const fr_shape *shape = &call->in[0]->shape;
    int end = batch_features_end(call);
    int64_t batch = shape->dims[0], features = fr_shape_span(shape, 1, end);
    int64_t plane = fr_shape_span(shape, end, shape->rank);
    double *values = fr_zeros(call, batch * plane), momentum = ferrule_node_float(call->node, "momentum", 0.9f);
    FR_NEED(values);
    for (int64_t f = 0; f < features; f++) {
        for (int64_t n = 0; n < batch; n++)
            fr_load_reals(call->in[0], (n * features + f) * plane, 1, plane, values + n * plane);
        moments given = {fr_get_real(call->in[3], f), fr_get_real(call->in[4], f)}, m = given;
        if (fr_batch_norm_is_training(call->node)) {
            m = moments_of(values, batch * plane, true);
            write_statistic(call, 1, f, given.mean * momentum + m.mean * (1 - momentum));
            write_statistic(call, 2, f, given.variance * momentum + m.variance * (1 - momentum));
            write_statistic(call, 3, f, m.mean);
            write_statistic(call, 4, f, m.variance);
        }
        double factor = inverse_deviation(call->node, m.variance) * fr_get_real(call->in[1], f);
        double bias = fr_get_real(call->in[2], f);
        for (int64_t i = 0; i < batch * plane; i++) values[i] = (values[i] - m.mean) * factor + bias;
        for (int64_t n = 0; n < batch && fr_call_output(call, 0); n++)
            fr_store_reals(&call->out[0], (n * features + f) * plane, plane, values + n * plane);
    }
    return NULL;
}

static fr_status group_types(fr_node *node, fr_arena *arena) {
    ferrule_dtype stash;
    FR_TRY(fr_types_all_floats(node, arena));
    return fr_float_dtype_attribute(node, "stash_type", FERRULE_FLOAT32, &stash);
}

static int64_t groups_of(const fr_call *call) {
    if (call->node->op->variant == BY_INSTANCE) return call->in[0]->shape.dims[1];
    return ferrule_node_int(call->node, "num_groups", 0);
}

static fr_status group_shapes(fr_call *call) {
    FR_TRY(fr_input_has_rank(call, 0, 2, FR_MAX_RANK));
    int64_t channels = call->in[0]->shape.dims[1], groups = groups_of(call);
    FR_CHECK_INPUT(groups == channels || (groups >= 1 && channels % groups == 0),
                   "%" PRId64 " channels do not split into %" PRId64 " groups", channels, groups);
    fr_shape scales = FR_SHAPE(call->node->op->variant == BY_GROUP ? groups : channels);
    call->out[0].shape = call->in[0]->shape;
    FR_TRY(fr_input_has_shape(call, 1, scales));
    return fr_input_has_shape(call, 2, scales);
}

static fr_status group_evaluate(fr_call *call) {
    const fr_shape *shape = &call->in[0]->shape;
    int64_t groups = groups_of(call), members = shape->dims[1] / groups, plane = fr_shape_span(shape, 2, shape->rank);
    double *x = fr_reals(call, call->in[0]);
    FR_NEED(x);
    for (int64_t part = 0; part < shape->dims[0] * groups; part++) {
        moments m = moments_of(x + part * members * plane, members * plane, true);
        for (int64_t row = part * members; row < (part + 1) * members; row++) {
            int64_t index = call->node->op->variant == BY_GROUP ? part % groups : row % shape->dims[1];
            double factor = inverse_deviation(call->node, m.variance) * fr_get_real(call->in[1], index);
            double bias = fr_get_real(call->in[2], index);
            for (int64_t i = row * plane; i < (row + 1) * plane; i++) x[i] = (x[i] - m.mean) * factor + bias;
        }
    }
    fr_output_reals(call, 0, x);
    return NULL;
}

static fr_status mean_variance_expand(fr_builder *b, fr_node *node) {
    size_t count = 0;
    const int64_t *listed = ferrule_node_ints(node, "axes", &count);
    ferrule_dtype dtype = fr_input_dtype(node, 0), work = fr_working_dtype(dtype);
    fr_edge *x = fr_emit_cast(b, node->inputs[0], work), *axes = NULL; // an empty list means every axis
    if (!ferrule_node_find_attribute(node, "axes", FERRULE_ATTRIBUTE_INTS)) axes = FR_INTS(b, 0, 2, 3);
    if (count) axes = fr_emit_ints(b, listed, count);
    fr_edge *centred = FR_EMIT(b, OP_Sub, x, FR_EMIT(b, OP_ReduceMean, x, axes));
    fr_edge *deviation = FR_EMIT(b, OP_Sqrt, FR_EMIT(b, OP_ReduceMean, FR_EMIT(b, OP_Mul, centred, centred), axes));
    fr_edge *divisor =
        FR_EMIT(b, OP_Add, deviation, fr_emit_scalar(b, work, ferrule_node_float(node, "epsilon", 1e-9f)));
    fr_emit_result(b, node, 0, fr_emit_cast(b, FR_EMIT(b, OP_Div, centred, divisor), dtype));
    return NULL;
}

static fr_status lrn_shapes(fr_call *call) {
    int64_t size = ferrule_node_int(call->node, "size", 0);
    FR_CHECK_MODEL(size >= 1 && size <= FR_MAX_ELEMENTS, "'size' is missing or out of range");
    call->out[0].shape = call->in[0]->shape;
    return fr_input_has_rank(call, 0, 2, FR_MAX_RANK);
}

static fr_status lrn_evaluate(fr_call *call) {
    const fr_node *node = call->node;
    const fr_shape *shape = &call->in[0]->shape;
    int64_t size = ferrule_node_int(node, "size", 0), channels = shape->dims[1];
    int64_t plane = fr_shape_span(shape, 2, shape->rank);
    double alpha = ferrule_node_float(node, "alpha", 1e-4f) / (double)size;
    double beta = ferrule_node_float(node, "beta", 0.75f), bias = ferrule_node_float(node, "bias", 1);
    double *x = fr_reals(call, call->in[0]), *y = fr_zeros(call, fr_shape_count(shape));
    FR_NEED(x && y);
    for (int64_t row = 0; row < shape->dims[0] * channels; row++) {
        int64_t below = fr_min(row % channels, (size - 1) / 2), above = fr_min(channels - 1 - row % channels, size / 2);
        double *sums = y + row * plane;
        for (int64_t other = row - below; other <= row + above; other++)
            for (int64_t i = 0; i < plane; i++) sums[i] += x[other * plane + i] * x[other * plane + i];
        for (int64_t i = 0; i < plane; i++) sums[i] = x[row * plane + i] / pow(bias + alpha * sums[i], beta);
    }
    fr_output_reals(call, 0, y);
    return NULL;
}

static uint32_t layer_axes(const fr_call *call) {
    return fr_axes_from(fr_call_axis(call, -1));
}

static uint32_t batch_axes(const fr_call *call) {
    return fr_axes_from(fr_batch_norm_is_training(call->node) ? 0 : 1);
}

#define BATCH_NORM \
    FR_INPUTS(5, 5), .types = batch_types, .shapes = batch_shapes, .evaluate = batch_evaluate, .mixed_axes = batch_axes
#define GROUPED(kind)                                                                                             \
    FR_INPUTS(3, 3), .variant = (kind), .types = group_types, .shapes = group_shapes, .evaluate = group_evaluate, \
                     .mixed_axes = fr_mixes_image_axes
#define SIMPLIFIED                                                                                              \
    FR_INPUTS(2, 2), .max_outputs = 2, .variant = UNCENTRED, .types = layer_types, .expand = simplified_expand, \
                     .mixed_axes = layer_axes,                                                                  \
                     FR_ATTRIBUTES({"axis", ATTR_INT}, {"epsilon", ATTR_FLOAT}, {"stash_type", ATTR_INT})

// ONNX Runtime's optimiser writes this one into models of earlier opsets than 17.
FR_OPERATOR(LayerNormalization, 1, FR_INPUTS(2, 3), .max_outputs = 3, .variant = CENTRED, .types = layer_types,
            .shapes = layer_shapes, .evaluate = layer_evaluate, .mixed_axes = layer_axes,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"epsilon", ATTR_FLOAT}, {"stash_type", ATTR_INT}),
            FR_HISTORY({17, FR_EXTENDED}));
FR_OPERATOR(RMSNormalization, 23, FR_INPUTS(2, 2), .variant = UNCENTRED, .types = layer_types, .shapes = layer_shapes,
            .evaluate = layer_evaluate, .mixed_axes = layer_axes,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"epsilon", ATTR_FLOAT}, {"stash_type", ATTR_INT}));
FR_OPERATOR(SimplifiedLayerNormalization, 1, SIMPLIFIED);
FR_OPERATOR(MS_SimplifiedLayerNormalization, 1, SIMPLIFIED);
FR_OPERATOR(BatchNormalization, 1, BATCH_NORM, .max_outputs = 3,
            FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}, {"is_test", ATTR_INT, .until = 7}, {"momentum", ATTR_FLOAT},
                          {"spatial", ATTR_SWITCH, .until = 9}, {"training_mode", ATTR_SWITCH, .since = 14}),
            FR_HISTORY({7, FR_REDEFINED}, {9, FR_REDEFINED},
                       {14, FR_REDEFINED,
                        .old = &(fr_op){BATCH_NORM, .max_outputs = 5, .variant = TRAINS_BY_OUTPUTS}}));
FR_OPERATOR(InstanceNormalization, 1, GROUPED(BY_INSTANCE), FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}));
FR_OPERATOR(GroupNormalization, 18, GROUPED(BY_GROUP_WITH_CHANNEL_SCALES),
            FR_ATTRIBUTES({"epsilon", ATTR_FLOAT}, {"num_groups", ATTR_INT}, {"stash_type", ATTR_INT, .since = 21}),
            FR_HISTORY({21, FR_REDEFINED, .old = &(fr_op){GROUPED(BY_GROUP)}}));
FR_OPERATOR(MeanVarianceNormalization, 9, FR_INPUTS(1, 1), .types = fr_types_all_floats, .expand = mean_variance_expand,
            FR_ATTRIBUTES({"axes", ATTR_INTS}, {"epsilon", ATTR_FLOAT, .since = 29}), FR_HISTORY({29, FR_EXTENDED}));
FR_OPERATOR(LRN, 1, FR_INPUTS(1, 1), .types = fr_types_all_floats, .shapes = lrn_shapes, .evaluate = lrn_evaluate,
            .mixed_axes = fr_mixes_image_axes,
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT}, {"beta", ATTR_FLOAT}, {"bias", ATTR_FLOAT}, {"size", ATTR_INT}));
