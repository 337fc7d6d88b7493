// Softmax and the normalisations. Each reads its row a few times, from the cache, rather than keep it.
#include "gpu/converters/rows.h"
#include "ops/parameters.h"

// ---- Softmax ----

// For the logarithm, the greatest terms, which are each exactly 1, are counted apart from the rest. Otherwise a tiny
// log-probability would be lost in rounding 1 plus the rest.
static gpu_expression *softmax(gpu_expression *x, fr_around around, bool takes_log) {
    static const char code[] = GPU_START_ROWS GPU_CODE(
        int outer = row < rows ? row : 0;
        const int within = take(&outer, inner), first = outer * row_length * inner.size + within;
        float greatest = -ENDLESS;
        float sum = 0;
        float ones = 0;
        UNROLL_SOME for (int j = lane; j < end; j += lanes) greatest = fmax(greatest, x(first + j * inner.size));
    ) GPU_JOIN_LANES(greatest, fmax) GPU_CODE(
        UNROLL_SOME for (int j = lane; j < end; j += lanes) {
            const float below = x(first + j * inner.size) - greatest;
            const int is_one = TAKES_LOG && below == 0;
            ones += is_one;
            sum += is_one ? 0.0f : exp(below);
        }
    ) GPU_JOIN_LANES(sum, plus) GPU_CODE(
        if (TAKES_LOG) {
    ) GPU_JOIN_LANES(ones, plus) GPU_CODE(
        }
        const float last_step = TAKES_LOG ? log1p(ones - 1.0f + sum) : 1.0f / sum;
        for (int j = lane; j < end; j += lanes) {
            const int at = first + j * inner.size;
            own = TAKES_LOG ? x(at) - greatest - last_step : exp(x(at) - greatest) * last_step;
            store(at);
        });
    gpu_rows rows = {around.outer * around.inner, around.size, around.inner == 1};
    gpu_expression *y = fr_gpu_rows_anchor(x->lowering, "softmax", FERRULE_FLOAT32, x->count, rows, code);
    fr_gpu_divisor(y, "inner", around.inner);
    fr_gpu_define_int(y, "TAKES_LOG", takes_log);
    fr_gpu_define(y, "plus(a, b)", "(a + b)");
    // A GEMM before it is not launched yet, since the two may turn out to be the start of an attention.
    const gpu_expression *before = fr_gpu_anchor_of(x);
    y->pending = before && before->matrices ? x : fr_gpu_read_often(x);
    fr_gpu_operand(y, "x", x);
    y->role = takes_log || around.inner > 1 ? GPU_ROLE_NONE : GPU_ROLE_SOFTMAX;
    y->number = (double)around.size;
    return y;
}

static fr_status convert_softmax(void *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    int first = 0, end = 0;
    FR_TRY(fr_softmax_axes_of(node, shape->rank, &first, &end));
    fr_around around = {fr_shape_span(shape, 0, first), fr_shape_span(shape, first, end),
                        fr_shape_span(shape, end, shape->rank)};
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]);
    fr_gpu_bind(lowering, node->outputs[0], softmax(x, around, fr_node_is(node, OP_LogSoftmax)));
    return NULL;
}

const ferrule_converter fr_gpu_softmax = {GPU_CONVERTER(GPU_FLOATS, convert_softmax),
                                          .ops = FR_OPS(Softmax, LogSoftmax)};

// ---- Layer, RMS, instance and group normalisation ----

typedef struct normalising {
    gpu_rows rows;
    bool is_centred;
    float epsilon;
    gpu_expression *means, *factors; // of each row, if they were asked for
} normalising;

// The mean is taken about the first element, which makes it exact for a constant row.
static gpu_expression *normalise_in_one_kernel(gpu_expression *x, const normalising *n) {
    static const char code[] = GPU_START_ROWS GPU_CODE(
        const int first = row < rows ? row * row_length : 0;
        const float origin = IS_CENTRED ? x(first) : 0.0f;
        float sum = 0;
        float squares = 0;
        if (IS_CENTRED) {
            UNROLL_SOME for (int j = lane; j < end; j += lanes) sum += x(first + j) - origin;
    ) GPU_JOIN_LANES(sum, plus) GPU_CODE(
        }
        const float mean = origin + sum / row_length;
        UNROLL_SOME for (int j = lane; j < end; j += lanes) {
            const float deviation = x(first + j) - mean;
            squares += deviation * deviation;
        }
    ) GPU_JOIN_LANES(squares, plus) GPU_CODE(
        const float factor = 1.0f / sqrt(squares / row_length + epsilon(0));
        UNROLL_SOME for (int j = lane; j < end; j += lanes) {
            own = (x(first + j) - mean) * factor;
            store(first + j);
        });
    gpu_expression *y = fr_gpu_rows_anchor(x->lowering, "normalisation", FERRULE_FLOAT32, x->count, n->rows, code);
    fr_gpu_define_int(y, "IS_CENTRED", n->is_centred);
    fr_gpu_define(y, "plus(a, b)", "(a + b)");
    fr_gpu_operand(y, "epsilon", fr_gpu_number(x, n->epsilon));
    fr_gpu_operand(y, "x", x);
    return y;
}

static gpu_expression *normalise_by_reductions(gpu_expression *x, normalising *n) {
    fr_around around = {n->rows.count, n->rows.length, 1};
    gpu_expression *length = fr_gpu_fill(x->lowering, FERRULE_FLOAT32, (double)around.size, around.outer);
    if (n->is_centred) {
        gpu_expression *origins = fr_gpu_viewed(x, &(gpu_view){.shape = {1, {around.outer}}, .strides = {around.size}});
        gpu_expression *offsets = fr_gpu_combine(FR_SUB, x, fr_gpu_spread(origins, around.size, x->count));
        n->means =
            fr_gpu_formula(FERRULE_FLOAT32, "a / b + c", fr_gpu_reduce(FR_ADD, offsets, around), length, origins);
        x = fr_gpu_combine(FR_SUB, x, fr_gpu_spread(fr_gpu_in_memory(n->means), around.size, x->count));
    }
    gpu_expression *squares = fr_gpu_reduce(FR_ADD, fr_gpu_combine(FR_MUL, x, x), around);
    n->factors =
        fr_gpu_formula(FERRULE_FLOAT32, "1.0f / sqrt(a / b + c)", squares, length, fr_gpu_number(length, n->epsilon));
    return fr_gpu_combine(FR_MUL, x, fr_gpu_spread(fr_gpu_in_memory(n->factors), around.size, x->count));
}

static gpu_expression *normalise(gpu_lowering *lowering, const fr_node *node, int64_t rows, normalising *n) {
    gpu_expression *x = fr_gpu_read_often(fr_gpu_value(lowering, node->inputs[0]));
    *n = (normalising){{rows, x->count / rows, true},
                       !fr_node_is(node, OP_RMSNormalization),
                       ferrule_node_float(node, "epsilon", 1e-5f)};
    bool gives_moments = fr_node_output(node, 1) || fr_node_output(node, 2);
    return gives_moments || fr_gpu_rows_are_too_long(lowering, n->rows) ? normalise_by_reductions(x, n)
                                                                        : normalise_in_one_kernel(x, n);
}

static gpu_expression *scale_and_shift(gpu_expression *x, gpu_expression *scale, gpu_expression *bias) {
    return bias ? fr_gpu_formula(FERRULE_FLOAT32, "a * b + c", x, scale, bias) : fr_gpu_combine(FR_MUL, x, scale);
}

static fr_status convert_layer_norm(void *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    int axis;
    FR_TRY(fr_node_axis(node, -1, shape->rank, &axis));
    normalising n;
    gpu_expression *y = normalise(lowering, node, fr_shape_span(shape, 0, axis), &n);
    gpu_expression *scale = fr_gpu_value_as(lowering, node->inputs[1], shape);
    fr_gpu_bind(lowering, node->outputs[0],
                scale_and_shift(y, scale, fr_gpu_value_as(lowering, fr_node_input(node, 2), shape)));
    for (int i = 1; i < node->output_count; i++) {
        const fr_edge *moment = node->outputs[i];
        if (moment) fr_gpu_bind(lowering, moment, fr_gpu_cast(i == 1 ? n.means : n.factors, moment->type.dtype));
    }
    return NULL;
}

const ferrule_converter fr_gpu_layer_norm = {GPU_CONVERTER(GPU_FLOATS, convert_layer_norm),
                                             .ops = FR_OPS(LayerNormalization, RMSNormalization)};

static fr_status convert_group_norm(void *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    int64_t groups =
        fr_node_is(node, OP_InstanceNormalization) ? shape->dims[1] : ferrule_node_int(node, "num_groups", 0);
    normalising n;
    gpu_expression *y = normalise(lowering, node, shape->dims[0] * groups, &n);
    int64_t count = fr_shape_count(shape), inner = count / shape->dims[0] / node->inputs[1]->shape.dims[0];
    gpu_expression *scale = fr_gpu_spread(fr_gpu_value(lowering, node->inputs[1]), inner, count);
    gpu_expression *bias = fr_gpu_spread(fr_gpu_value(lowering, node->inputs[2]), inner, count);
    fr_gpu_bind(lowering, node->outputs[0], scale_and_shift(y, scale, bias));
    return NULL;
}

const ferrule_converter fr_gpu_group_norm = {GPU_CONVERTER(GPU_FLOATS, convert_group_norm),
                                             .ops = FR_OPS(InstanceNormalization, GroupNormalization)};

// ---- LRN ----

static fr_status convert_lrn(void *lowering, const fr_node *node) {
    static const char code[] = GPU_CODE(
        int outer = i;
        take(&outer, plane);
        const int channel = take(&outer, channels);
        float sum = 0;
        for (int d = -min(channel, below); d <= min(channels.size - 1 - channel, above); d++) {
            const float neighbour = x(i + d * plane.size);
            sum += neighbour * neighbour;
        }
        return x(i) / pow(bias(0) + alpha(0) * sum, beta(0)););
    fr_around around = fr_around_axis(&node->inputs[0]->shape, 1);
    int64_t size = ferrule_node_int(node, "size", 0);
    gpu_expression *x = fr_gpu_settle(fr_gpu_value(lowering, node->inputs[0]));
    gpu_expression *y = fr_gpu_expression(lowering, GPU_LOOKUP, FERRULE_FLOAT32, x->count, code);
    y->repeats = size;
    fr_gpu_divisor(y, "plane", around.inner);
    fr_gpu_divisor(y, "channels", around.size);
    fr_gpu_int(y, "below", fr_min((size - 1) / 2, around.size));
    fr_gpu_int(y, "above", fr_min(size / 2, around.size));
    fr_gpu_operand(y, "alpha", fr_gpu_number(x, ferrule_node_float(node, "alpha", 1e-4f) / (double)size));
    fr_gpu_operand(y, "beta", fr_gpu_number(x, ferrule_node_float(node, "beta", 0.75f)));
    fr_gpu_operand(y, "bias", fr_gpu_number(x, ferrule_node_float(node, "bias", 1)));
    fr_gpu_operand(y, "x", x);
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_lrn = {GPU_CONVERTER(GPU_FLOATS, convert_lrn), .ops = FR_OPS(LRN)};
