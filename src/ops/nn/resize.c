#include "ops/nn/resize.h"

#include <math.h>
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

// A position this close to halfway between two elements is a tie, as in ONNX Runtime.
#define NEAR_TIE 1e-6

enum { SCALES_ONLY, WITH_SIZES };
enum { HALF_PIXEL, SYMMETRIC_HALF_PIXEL, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, HALF_PIXEL_FOR_NEAREST, CROP };
enum { PREFER_FLOOR, PREFER_CEILING, FLOOR, CEILING, BY_DIRECTION };
enum { STRETCH, NOT_LARGER, NOT_SMALLER };
enum { IN_ROI = 1, IN_SCALES, IN_SIZES };

static fr_status read_modes(const fr_node *node, fr_resize *r) {
    int mode;
    FR_TRY(FR_CHOICE(node, "mode", &mode, "nearest", "linear", "cubic", "bilinear"));
    r->mode = mode > FR_RESIZE_CUBIC ? FR_RESIZE_LINEAR : mode;
    r->transform = ASYMMETRIC;
    r->rounding = BY_DIRECTION;
    r->cubic_a = ferrule_node_float(node, "cubic_coeff_a", -0.75f);
    if (node->op->variant == SCALES_ONLY) return NULL;
    r->antialias = ferrule_node_int(node, "antialias", 0);
    r->exclude_outside = ferrule_node_int(node, "exclude_outside", 0);
    r->extrapolation = ferrule_node_float(node, "extrapolation_value", 0);
    FR_TRY(FR_CHOICE(node, "coordinate_transformation_mode", &r->transform, "half_pixel", "half_pixel_symmetric",
                     "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
                     "tf_crop_and_resize"));
    return FR_CHOICE(node, "nearest_mode", &r->rounding, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil");
}

// An empty input counts as left out.
static fr_status read_input(const fr_call *call, int input, int64_t count, const fr_tensor **list) {
    const fr_tensor *tensor = fr_call_input(call, input);
    *list = tensor && fr_shape_count(&tensor->shape) > 0 ? tensor : NULL;
    if (!*list) return NULL;
    FR_CHECK_SUPPORT(tensor->data, "input '%s' is not constant", call->node->inputs[input]->name);
    return fr_input_has_shape(call, input, FR_SHAPE(count));
}

static fr_status apply_scale(fr_resize *r, int axis, float scale) {
    float size = (float)r->input.dims[axis] * scale;
    FR_CHECK_INPUT(scale > 0 && size <= (float)FR_MAX_ELEMENTS, "a scale of %g is out of range", scale);
    r->scale[axis] = scale;
    if (scale != 1) r->output.dims[axis] = (int64_t)size;
    return NULL;
}

static fr_status apply_scale_attributes(const fr_node *node, fr_resize *r) {
    size_t count = 0;
    const float *scales = ferrule_node_floats(node, "scales", &count);
    float image[] = {1, 1, ferrule_node_float(node, "height_scale", 0), ferrule_node_float(node, "width_scale", 0)};
    if (node->opset < 7) {
        scales = image;
        count = FR_COUNT_OF(image);
    }
    FR_CHECK_INPUT(count == (size_t)r->input.rank, "there are %zu scales for an input of shape %s", count,
                   fr_shape_text(&r->input).chars);
    for (int axis = 0; axis < r->input.rank; axis++) FR_TRY(apply_scale(r, axis, scales[axis]));
    return NULL;
}

static fr_status policy_of(const fr_node *node, int *policy) {
    return FR_CHOICE(node, "keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller");
}

static fr_status apply_sizes(const fr_node *node, const fr_int_list *axes, const fr_tensor *sizes, fr_resize *r) {
    int policy;
    FR_TRY(policy_of(node, &policy));
    float common = 1;
    for (int i = 0; i < axes->count; i++) {
        int64_t axis = axes->items[i], size = fr_get_int(sizes, i), from = r->input.dims[axis];
        FR_CHECK_INPUT(size >= 0 && size <= FR_MAX_ELEMENTS && (from > 0 || size == 0),
                       "cannot resize an axis from %" PRId64 " to %" PRId64, from, size);
        r->output.dims[axis] = size;
        float scale = r->scale[axis] = from ? (float)size / (float)from : 1;
        if (i == 0 || (policy == NOT_LARGER ? scale < common : scale > common)) common = scale;
    }
    for (int i = 0; policy != STRETCH && i < axes->count; i++) {
        int axis = (int)axes->items[i];
        FR_TRY(apply_scale(r, axis, common));
        r->output.dims[axis] = (int64_t)roundf((float)r->input.dims[axis] * common);
    }
    return NULL;
}

fr_status fr_resize_of(const fr_call *call, fr_resize *r) {
    const fr_node *node = call->node;
    *r = (fr_resize){.input = call->in[0]->shape, .output = call->in[0]->shape};
    FR_TRY(read_modes(node, r));
    for (int axis = 0; axis < r->input.rank; axis++) r->scale[axis] = r->crop_end[axis] = 1;
    if (node->op->max_inputs == 1) return apply_scale_attributes(node, r);

    fr_int_list axes;
    FR_TRY(fr_call_ints(call, "axes", -1, &axes));
    if (axes.count == 0)
        for (; axes.count < r->input.rank; axes.count++) axes.items[axes.count] = axes.count;
    FR_TRY(fr_axes_resolve(&axes, r->input.rank, NULL));
    const fr_tensor *roi = NULL, *scales = NULL, *sizes = NULL;
    FR_TRY(read_input(call, node->op->variant == SCALES_ONLY ? 1 : IN_SCALES, axes.count, &scales));
    FR_TRY(read_input(call, IN_SIZES, axes.count, &sizes));
    if (r->transform == CROP) FR_TRY(read_input(call, IN_ROI, 2 * axes.count, &roi));
    FR_CHECK_INPUT(!scales != !sizes, "it needs either scales or sizes");
    for (int i = 0; roi && i < axes.count; i++) {
        r->crop_start[axes.items[i]] = (float)fr_get_real(roi, i);
        r->crop_end[axes.items[i]] = (float)fr_get_real(roi, axes.count + i);
    }
    if (sizes) return apply_sizes(node, &axes, sizes, r);
    for (int i = 0; i < axes.count; i++) FR_TRY(apply_scale(r, (int)axes.items[i], (float)fr_get_real(scales, i)));
    return NULL;
}

// Coordinates are computed in float32, as in the frameworks that export models, so that "nearest" breaks ties their
// way.
static float source_position(const fr_resize *r, int axis, int64_t position) {
    float x = (float)position, scale = r->scale[axis];
    float from = (float)r->input.dims[axis], to = (float)r->output.dims[axis];
    float start = r->crop_start[axis], end = r->crop_end[axis];
    switch (r->transform) {
    case SYMMETRIC_HALF_PIXEL: return from / 2 * (1 - to / (scale * from)) + (x + 0.5f) / scale - 0.5f;
    case PYTORCH_HALF_PIXEL: return to > 1 ? (x + 0.5f) / scale - 0.5f : 0;
    case ALIGN_CORNERS: return to > 1 ? x * (from - 1) / (to - 1) : 0;
    case ASYMMETRIC: return x / scale;
    case HALF_PIXEL_FOR_NEAREST: return (x + 0.5f) / scale;
    case CROP:
        if (to == 1) return 0.5f * (start + end) * (from - 1);
        return start * (from - 1) + x * (end - start) * (from - 1) / (to - 1);
    default: return (x + 0.5f) / scale - 0.5f;
    }
}

static double nearest_position(const fr_resize *r, int axis, double x) {
    switch (r->rounding) {
    case PREFER_FLOOR: return ceil(x - 0.5 - NEAR_TIE);
    case PREFER_CEILING: return floor(x + 0.5 + NEAR_TIE);
    case FLOOR: return floor(x);
    case CEILING: return ceil(x);
    default: return r->scale[axis] < 1 ? ceil(x) : floor(x);
    }
}

double fr_cubic_weight(double distance, double a) {
    double d = fabs(distance);
    if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
    return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

// Antialiasing widens the kernel, by dividing distances by up to the factor that the axis shrinks by.
static double squeeze_of(const fr_resize *r, int axis) {
    return r->antialias && r->scale[axis] < 1 ? r->scale[axis] : 1;
}

static void fill_taps(const fr_resize *r, int axis, double x, int64_t taps, int64_t *sources, double *weights) {
    int64_t last = r->input.dims[axis] - 1, first = (int64_t)floor(x) + 1 - taps / 2;
    if (r->mode == FR_RESIZE_NEAREST) {
        *sources = fr_clamp((int64_t)nearest_position(r, axis, x), 0, last);
        *weights = 1;
        return;
    }
    double sum = 0;
    for (int64_t t = 0; t < taps; t++) {
        double distance = ((double)(first + t) - x) * squeeze_of(r, axis);
        sources[t] = fr_clamp(first + t, 0, last);
        weights[t] = r->mode == FR_RESIZE_LINEAR ? fmax(1 - fabs(distance), 0) : fr_cubic_weight(distance, r->cubic_a);
        if (r->exclude_outside && sources[t] != first + t) weights[t] = 0;
        sum += weights[t];
    }
    for (int64_t t = 0; t < taps; t++) weights[t] /= sum;
}

fr_status fr_resize_filter_of(const fr_resize *r, int axis, fr_arena *arena, fr_resize_filter *filter) {
    int64_t size = r->output.dims[axis], taps = 1;
    bool crops = r->crop_start[axis] != 0 || r->crop_end[axis] != 1;
    bool identity = r->scale[axis] == 1 && !crops;
    if (!identity && r->mode != FR_RESIZE_NEAREST)
        taps = 2 * (int64_t)ceil((r->mode == FR_RESIZE_CUBIC ? 2 : 1) / squeeze_of(r, axis));
    *filter = (fr_resize_filter){taps, fr_arena_alloc(arena, size * taps, sizeof *filter->sources),
                                 fr_arena_alloc(arena, size * taps, sizeof *filter->weights), .identity = identity};
    FR_NEED(filter->sources && filter->weights);
    for (int64_t i = 0; i < size; i++) {
        if (identity) {
            filter->sources[i] = i;
            filter->weights[i] = 1;
            continue;
        }
        double x = source_position(r, axis, i);
        if (crops && !(x >= 0 && x <= (double)(r->input.dims[axis] - 1))) {
            if (!filter->outside) FR_NEED(filter->outside = fr_arena_alloc(arena, size, sizeof *filter->outside));
            filter->outside[i] = true;
            x = 0;
        }
        fill_taps(r, axis, x, taps, filter->sources + i * taps, filter->weights + i * taps);
    }
    return NULL;
}

static fr_status resize_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_resize r = {0};
    fr_type_outputs_as_input(node);
    FR_TRY(read_modes(node, &r));
    FR_TRY(policy_of(node, &(int){0}));
    FR_TRY(fr_expect_dtype(node, 0, r.transform == CROP ? FR_REALS : FR_ANY_DTYPE));
    if (r.mode != FR_RESIZE_NEAREST) FR_TRY(fr_expect_dtype(node, 0, FR_NUMBERS));
    FR_TRY(fr_inputs_among(node, FR_INPUT(IN_ROI) | FR_INPUT(IN_SCALES), FR_FLOATS));
    return fr_expect_dtype(node, IN_SIZES, FERRULE_BIT(FERRULE_INT64));
}

static fr_status resize_shapes(fr_call *call) {
    fr_resize r;
    FR_TRY(fr_resize_of(call, &r));
    call->out[0].shape = r.output;
    return NULL;
}

static void copy_nearest(const fr_call *call, const fr_resize *r, const fr_resize_filter *filters) {
    int64_t strides[FR_MAX_RANK], index[FR_MAX_RANK] = {0}, position = 0;
    size_t size = ferrule_dtype_size(call->in[0]->dtype);
    fr_shape_strides(&r->input, strides);
    do {
        int64_t source = 0;
        for (int axis = 0; axis < r->input.rank; axis++) source += filters[axis].sources[index[axis]] * strides[axis];
        memcpy((char *)call->out[0].data + position++ * size, (char *)call->in[0]->data + source * size, size);
    } while (fr_index_next(index, r->output.dims, r->output.rank));
}

// Replaces `x`, of `shape`, with its resizing along one axis.
static fr_status filter_axis(const fr_call *call, const fr_resize_filter *filter, int axis, fr_shape *shape,
                             double **x) {
    int64_t outer = fr_shape_span(shape, 0, axis), inner = fr_shape_span(shape, axis + 1, shape->rank);
    int64_t from = shape->dims[axis], to = shape->dims[axis] = call->out[0].shape.dims[axis];
    double *y = fr_zeros(call, outer * to * inner);
    FR_NEED(y);
    for (int64_t row = 0; row < outer * to; row++) {
        for (int64_t tap = row % to * filter->taps, end = tap + filter->taps; tap < end; tap++) {
            const double *source = *x + (row / to * from + filter->sources[tap]) * inner;
            for (int64_t i = 0; i < inner; i++) y[row * inner + i] += filter->weights[tap] * source[i];
        }
    }
    *x = y;
    return NULL;
}

static fr_status interpolate(const fr_call *call, const fr_resize *r, const fr_resize_filter *filters) {
    fr_shape shape = r->input;
    double *x = fr_reals(call, call->in[0]);
    FR_NEED(x);
    // Axes that shrink go first, so that no step is larger than both the input and the output.
    for (int growing = 0; growing < 2; growing++)
        for (int axis = 0; axis < shape.rank; axis++)
            if (!filters[axis].identity && (r->output.dims[axis] > r->input.dims[axis]) == growing)
                FR_TRY(filter_axis(call, &filters[axis], axis, &shape, &x));
    ferrule_dtype dtype = call->in[0]->dtype;
    if (fr_dtype_is_integer(dtype)) {
        double range = ldexp(1, fr_dtype_bits(dtype)), lowest = fr_dtype_is_signed(dtype) ? -range / 2 : 0;
        for (int64_t i = 0; i < fr_shape_count(&shape); i++) x[i] = fmin(fmax(rint(x[i]), lowest), lowest + range - 1);
    }
    fr_output_reals(call, 0, x);
    return NULL;
}

static fr_status resize_evaluate(fr_call *call) {
    fr_resize r;
    fr_resize_filter filters[FR_MAX_RANK];
    FR_TRY(fr_resize_of(call, &r));
    for (int axis = 0; axis < r.input.rank; axis++)
        FR_TRY(fr_resize_filter_of(&r, axis, call->scratch, &filters[axis]));
    if (r.mode == FR_RESIZE_NEAREST)
        copy_nearest(call, &r, filters);
    else
        FR_TRY(interpolate(call, &r, filters));
    for (int axis = 0; axis < r.input.rank; axis++) {
        int64_t inner = fr_shape_span(&r.output, axis + 1, r.output.rank), count = fr_shape_count(&r.output);
        for (int64_t i = 0; filters[axis].outside && i < count; i++)
            if (filters[axis].outside[i / inner % r.output.dims[axis]]) fr_set_real(&call->out[0], i, r.extrapolation);
    }
    return NULL;
}

#define RESIZE(form)                                                                                \
    .variant = (form), .types = resize_types, .shapes = resize_shapes, .evaluate = resize_evaluate, \
    .guess_shape = fr_guess_same_rank
#define BY_SCALES FR_INPUTS(2, 2), .shape_inputs = FR_INPUT(1), RESIZE(SCALES_ONLY)

FR_OPERATOR(Upsample, 1, BY_SCALES,
            FR_ATTRIBUTES({"height_scale", ATTR_FLOAT, .until = 7}, {"mode", ATTR_STRING},
                          {"width_scale", ATTR_FLOAT, .until = 7}, {"scales", ATTR_FLOATS, .since = 7, .until = 9}),
            FR_HISTORY({7, FR_REDEFINED}, {9, FR_REDEFINED, .old = &(fr_op){FR_INPUTS(1, 1), RESIZE(SCALES_ONLY)}},
                       {10, FR_REDEFINED}));
FR_OPERATOR(Resize, 10, FR_INPUTS(1, 4), .shape_inputs = FR_INPUT(IN_ROI) | FR_INPUT(IN_SCALES) | FR_INPUT(IN_SIZES),
            RESIZE(WITH_SIZES), .rows = fr_rows_resize,
            FR_ATTRIBUTES({"mode", ATTR_STRING}, {"coordinate_transformation_mode", ATTR_STRING, .since = 11},
                          {"cubic_coeff_a", ATTR_FLOAT, .since = 11}, {"exclude_outside", ATTR_SWITCH, .since = 11},
                          {"extrapolation_value", ATTR_FLOAT, .since = 11}, {"nearest_mode", ATTR_STRING, .since = 11},
                          {"antialias", ATTR_SWITCH, .since = 18}, {"axes", ATTR_INTS, .since = 18},
                          {"keep_aspect_ratio_policy", ATTR_STRING, .since = 18}),
            FR_HISTORY({11, FR_REDEFINED, .old = &(fr_op){BY_SCALES}}, {19, FR_EXTENDED}));
