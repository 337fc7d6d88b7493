// MaxPool and AveragePool in one to three dimensions, on planes or with channels last. The other windowed pools
// go on to pool_taps.c.
#include "cpu/kernels/pool.h"
#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/pool_taps.h"
#include "cpu/converters/quantisers.h"
#include "cpu/kernels/window.h"
#include "cpu/layout.h"
#include "cpu/reduction.h"
#include "ops/window.h"

// The limit on a row buffer. A wider window is pooled a tap at a time.
#define MAX_BUFFER_FLOATS (1 << 24)

enum { DEPTH, HEIGHT, WIDTH, AXES };

typedef struct pool_axis {
    int64_t input, output, kernel, stride, dilation, pad_begin, pad_end;
    int64_t source_stride, target_stride;
} pool_axis;

static const pool_axis unit_axis = {.input = 1, .output = 1, .kernel = 1, .stride = 1, .dilation = 1};

typedef struct pool_step {
    void (*kernel)(const cpu_pool_row *row);
    int64_t element_size, result_size;
    cpu_byte_values from, to;
    cpu_ref source, target, buffer;
    bool is_max, counts_padding;
    int64_t batch, planes, channels;              // one of the last two is 1
    int64_t source_strides[2], target_strides[2]; // of the batch and the planes
    pool_axis axes[AXES];
    int64_t piece, pieces;  // a row of the result is made in pieces of so many pixels
    int64_t band, bands;    // an item has so many rows
    int64_t whole_rows_end; // the first row whose window reaches below the image
    int64_t pitch;          // not 0 if the kernel takes lines
    int64_t buffer_floats;
    const float *divisors;
} pool_step;

// The taps of one output's window along an axis.
typedef struct span {
    int64_t first, count; // the position of the first tap inside the image, and the number inside
    int64_t divisor;
} span;

static int64_t taps_before(const pool_axis *axis, int64_t start, int64_t limit) {
    return cpu_places_before(start, axis->dilation, axis->kernel, limit);
}

static span span_of(const pool_axis *axis, int64_t output, bool counts_padding) {
    int64_t start = output * axis->stride - axis->pad_begin, skipped = taps_before(axis, start, 0);
    int64_t count = taps_before(axis, start, axis->input) - skipped;
    return (span){count ? start + skipped * axis->dilation : 0, count,
                  counts_padding ? taps_before(axis, start, axis->input + axis->pad_end) : count};
}

static int64_t pixels_under(const pool_axis *axis, int64_t outputs) {
    return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

// An item is one piece of each row in a band of the result.
static void run_pieces(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const pool_step *step = params;
    const pool_axis *depth = &step->axes[DEPTH], *height = &step->axes[HEIGHT], *width = &step->axes[WIDTH];
    cpu_pool_row row = {.is_max = step->is_max,
                        .channels = step->channels,
                        .source_stride = width->source_stride,
                        .plane_stride = depth->source_stride * depth->dilation,
                        .row_stride = height->source_stride * height->dilation,
                        .kernel = width->kernel,
                        .stride = width->stride,
                        .dilation = width->dilation,
                        .target_stride = width->target_stride,
                        .source_line = height->source_stride * height->stride,
                        .target_line = height->target_stride,
                        .pitch = step->pitch,
                        .from = step->from,
                        .to = step->to,
                        .buffer = (float *)cpu_at(context, step->buffer) + thread * step->buffer_floats};
    for (int64_t item = begin; item < end; item++) {
        int64_t x = item % step->pieces * step->piece, rest = item / step->pieces,
                top = rest % step->bands * step->band;
        int64_t z = (rest /= step->bands) % depth->output, plane = (rest /= depth->output) % step->planes;
        int64_t image = rest / step->planes, bottom = fr_min(top + step->band, height->output);
        span deep = span_of(depth, z, step->counts_padding);
        row.outputs = fr_min(step->piece, width->output - x);
        int64_t start = x * width->stride - width->pad_begin, covered = pixels_under(width, row.outputs);
        int64_t first = fr_clamp(start, 0, width->input);
        row.pixels = fr_clamp(start + covered, 0, width->input) - first;
        row.before = fr_clamp(-start, 0, covered);
        row.after = covered - row.before - row.pixels;
        row.planes = deep.count;
        row.divisors = step->is_max ? NULL : step->divisors + x;
        int64_t from = image * step->source_strides[0] + plane * step->source_strides[1] +
                       deep.first * depth->source_stride + first * width->source_stride;
        int64_t to = image * step->target_strides[0] + plane * step->target_strides[1] + z * depth->target_stride +
                     x * width->target_stride;
        for (int64_t y = top, lines; y < bottom; y += lines) {
            span down = span_of(height, y, step->counts_padding);
            lines = down.count == height->kernel ? fr_min(bottom, step->whole_rows_end) - y : 1;
            row.lines = step->pitch ? lines : 0;
            row.rows = down.count;
            row.source = (const char *)cpu_at(context, step->source) +
                         (from + down.first * height->source_stride) * step->element_size;
            row.target = (char *)cpu_at(context, step->target) + (to + y * height->target_stride) * step->result_size;
            row.divisor = (float)deep.divisor * (float)down.divisor;
            step->kernel(&row);
        }
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const pool_step *step = params;
    const pool_axis *axes = step->axes;
    int64_t rows = step->batch * step->planes * axes[DEPTH].output * step->bands;
    int64_t window_rows =
        fr_min(axes[DEPTH].kernel, axes[DEPTH].input) * fr_min(axes[HEIGHT].kernel, axes[HEIGHT].input);
    // The buffer is written and read once more. The cap keeps the cost of a huge window from overflowing.
    enum { BUFFER_PASSES = 2, MAX_PASSES = 64 };
    fr_cpu_parallel(context, rows * step->pieces, step->buffer_floats * fr_min(window_rows + BUFFER_PASSES, MAX_PASSES),
                    run_pieces, step);
    return NULL;
}

// Fills all three axes, with axes of size 1 in front. Trailing axes of one pixel are dropped first, since they would
// make every row one pixel long.
static void read_axes(pool_step *step, const fr_window *window, const fr_view *source, const fr_view *target) {
    int rank = window->rank;
    while (rank > 1 && window->input[rank - 1] == 1 && window->kernel[rank - 1] == 1 && window->output[rank - 1] == 1 &&
           window->pad_begin[rank - 1] == 0)
        rank--;
    for (int i = 0; i < AXES; i++) {
        int from = i - (AXES - rank);
        step->axes[i] = from < 0
                            ? unit_axis
                            : (pool_axis){window->input[from],   window->output[from],      window->kernel[from],
                                          window->stride[from],  window->dilation[from],    window->pad_begin[from],
                                          window->pad_end[from], source->strides[from + 2], target->strides[from + 2]};
    }
    for (int i = 0; i < 2; i++) {
        step->source_strides[i] = source->strides[i];
        step->target_strides[i] = target->strides[i];
    }
    if (rank == 1) { // the planes are then the lines
        step->axes[HEIGHT] =
            (pool_axis){step->planes, step->planes, 1, 1, 1, 0, 0, source->strides[1], target->strides[1]};
        step->planes = 1;
    }
}

static fr_status plan_rows(cpu_lowering *lowering, pool_step *step) {
    const pool_axis *width = &step->axes[WIDTH];
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t extent = pixels_under(width, 1);
    int64_t wanted = fr_max(blocking->pool.row_floats / step->channels, blocking->pool.row_windows * extent);
    step->pieces = fr_ceil_div(width->output, (wanted - extent) / width->stride + 1);
    step->piece = fr_ceil_div(width->output, step->pieces);
    step->pieces = fr_ceil_div(width->output, step->piece);
    const pool_axis *height = &step->axes[HEIGHT];
    int64_t floats = pixels_under(width, step->piece) * step->channels;
    step->band = 1;
    if (step->channels == 1 && !step->from.scale && width->source_stride == 1 && width->target_stride == 1 &&
        width->stride <= floats) {
        step->pitch = fr_round_up(floats, width->stride);
        step->band = fr_clamp(blocking->pool.row_floats / 2 / step->pitch, 1, height->output);
        floats = 2 * step->band * step->pitch;
    }
    step->bands = fr_ceil_div(height->output, step->band);
    step->whole_rows_end = (height->pad_begin + height->input - pixels_under(height, 1)) / height->stride + 1;
    step->buffer_floats = fr_round_up(floats, CPU_MAX_LANES) + CPU_MAX_LANES;
    if (!step->is_max) {
        float *divisors = fr_arena_alloc(lowering->arena, (size_t)width->output + CPU_MAX_LANES, sizeof *divisors);
        FR_NEED(step->divisors = divisors);
        for (int64_t x = 0; x < width->output; x++)
            divisors[x] = (float)span_of(width, x, step->counts_padding).divisor;
    }
    return fr_cpu_temporary(lowering, lowering->threads * step->buffer_floats * (int64_t)sizeof(float), &step->buffer);
}

static bool is_within_limits(const cpu_blocking *blocking, const fr_window *window, int64_t channels) {
    for (int i = 0; i < window->rank; i++) {
        double extent = (double)window->kernel[i] * (double)window->dilation[i];
        if ((double)blocking->pool.row_windows * extent * (double)channels > MAX_BUFFER_FLOATS) return false;
    }
    return window->rank >= 1 && window->rank <= AXES;
}

// `input` and `result` are the node's own, or the bytes on either side of them. `planned` has their values then.
static fr_status lower(cpu_lowering *lowering, const fr_node *node, fr_window window, const fr_edge *input,
                       const fr_edge *result, pool_step planned) {
    const fr_shape *shape = &input->shape;
    fr_view source, target;
    const int64_t width = shape->dims[shape->rank - 1];
    const bool has_short_rows =
        width <= CPU_MAX_LANES && shape->dims[1] >= CPU_MAX_LANES && width > 1 && input->type.dtype == FERRULE_FLOAT32;
    if (planned.from.scale || has_short_rows)
        FR_TRY(fr_cpu_rows_view(lowering, input, 1, &source, &(int64_t){0}));
    else
        FR_TRY(fr_cpu_image_view(lowering, input, &source));
    bool channels_last = planned.from.scale || fr_cpu_is_channels_last(&source);
    fr_order order = fr_order_channels_last(shape->rank);
    FR_TRY(fr_cpu_ordered_output(lowering, result, channels_last ? &order : NULL, &target));

    pool_step *step = fr_cpu_add_node_step(lowering, node, "pool", run, sizeof *step);
    FR_NEED(step);
    const cpu_pool_kernels *kernels = lowering->target->isa.pool;
    *step = planned;
    step->kernel = planned.from.scale              ? kernels->average_bytes
                   : source.dtype == FERRULE_INT8  ? kernels->signed_bytes
                   : source.dtype == FERRULE_UINT8 ? kernels->unsigned_bytes
                                                   : kernels->floats;
    step->element_size = (int64_t)ferrule_dtype_size(source.dtype);
    step->result_size = (int64_t)ferrule_dtype_size(target.dtype);
    step->source = fr_cpu_use(lowering, &source);
    step->target = fr_cpu_use(lowering, &target);
    step->is_max = fr_node_is(node, OP_MaxPool);
    step->counts_padding = ferrule_node_int(node, "count_include_pad", 0);
    step->batch = shape->dims[0];
    step->channels = channels_last ? shape->dims[1] : 1;
    step->planes = shape->dims[1] / step->channels;
    read_axes(step, &window, &source, &target);
    return plan_rows(lowering, step);
}

static bool covers_image(const fr_window *window) {
    for (int i = 0; i < window->rank; i++)
        if (window->kernel[i] != window->input[i] || window->dilation[i] != 1 || window->pad_begin[i] ||
            window->pad_end[i] || window->output[i] != 1)
            return false;
    return true;
}

static fr_status lower_as_reduction(cpu_lowering *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    const uint32_t axes = (1U << shape->rank) - (1U << 2); // all but the batch and the channels
    const bool is_max = fr_node_is(node, OP_MaxPool);
    const cpu_reduction_settings settings = {is_max ? CPU_MAX : CPU_SUM,
                                             is_max ? 0 : fr_shape_span(shape, 2, shape->rank)};
    fr_view source, result;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &source));
    FR_TRY(fr_cpu_make_reducible(lowering, node, axes, &source));
    FR_TRY(fr_cpu_add_reduction(lowering, node, &source, axes, &settings, &result));
    fr_cpu_bind(lowering, node->outputs[0], &result);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_shape *shape = &node->inputs[0]->shape;
    fr_window window;
    FR_TRY(fr_window_of(node, shape, NULL, &window));
    if (!fr_cpu_needs_first_output_only(node) ||
        !is_within_limits(lowering->target->blocking, &window, shape->dims[1]) ||
        node->inputs[0]->type.dtype == FERRULE_FLOAT64 || fr_node_is(node, OP_LpPool))
        return fr_cpu_lower_tap_pool(lowering, node, &window);
    if (covers_image(&window) && node->inputs[0]->type.dtype == FERRULE_FLOAT32)
        return lower_as_reduction(lowering, node);
    return lower(lowering, node, window, node->inputs[0], node->outputs[0], (pool_step){0});
}

static fr_status read_values(cpu_lowering *lowering, const cpu_quantiser *q, cpu_byte_values *values) {
    const int64_t channels = q->node->outputs[0]->shape.dims[1];
    *values = (cpu_byte_values){fr_cpu_channel_scales(lowering, q, channels), (float)q->zero, q->is_signed};
    FR_NEED(values->scale);
    return NULL;
}

fr_status fr_cpu_fuse_byte_average(cpu_lowering *lowering, const fr_node *pool, const cpu_quantiser *from) {
    const fr_shape *shape = &pool->inputs[0]->shape;
    fr_window window;
    FR_TRY(fr_window_of(pool, shape, NULL, &window));
    if (!is_within_limits(lowering->target->blocking, &window, shape->dims[1])) return NULL;
    cpu_quantiser to;
    pool_step planned = {0};
    FR_TRY(fr_cpu_match_quantiser(lowering, fr_cpu_sole_reader(lowering, pool->outputs[0]), OP_QuantizeLinear, 1, &to));
    FR_TRY(read_values(lowering, from, &planned.from));
    fr_cpu_absorb(lowering, pool);
    if (to.node) {
        FR_TRY(read_values(lowering, &to, &planned.to));
        fr_cpu_absorb(lowering, to.node);
    }
    return lower(lowering, pool, window, from->node->inputs[0], (to.node ? to.node : pool)->outputs[0], planned);
}

CPU_CONVERTER(pool, FR_OPS(MaxPool, AveragePool, LpPool), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64) | CPU_BYTES,
              convert);
