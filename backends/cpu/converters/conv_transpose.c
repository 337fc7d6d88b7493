// ConvTranspose in one to three dimensions, as GEMM and col2im. A band of input pixels is multiplied by the filter,
// which gives each pixel a run of output channels for each tap. Then each row of the result sums the runs that land on
// it.
#include "base/numbers.h"
#include "cpu/converters/conv_scaled.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/transposed_filters.h"
#include "cpu/epilogue.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/resample.h"
#include "ops/window.h"

// Of summing one element of the result; see fr_cpu_parallel.
#define ELEMENT_COST 4

enum { DEPTH, HEIGHT, WIDTH, AXES };

typedef struct spatial_axis {
    int64_t input, output, kernel, stride, dilation, pad;
} spatial_axis;

static const spatial_axis unit_axis = {.input = 1, .output = 1, .kernel = 1, .stride = 1, .dilation = 1};

typedef struct transposed_step {
    const cpu_resample_kernels *kernels;
    const cpu_copy_kernels *copier;
    spatial_axis axes[AXES];
    int64_t batch, groups, group_inputs, group_outputs, taps;
    cpu_transposed_filters filters;
    const float *bias;
    cpu_planned_epilogue epilogue;
    cpu_ref input, output, products, workspace;
    int64_t input_stride, output_stride;
    int band_axis; // the outermost spatial axis that is longer than 1
    int64_t band_length, band_images;
} transposed_step;

typedef struct range {
    int64_t begin, end;
} range;

// The inputs of one GEMM, which are several whole images or a part of one, and the outputs that they reach.
typedef struct band {
    const transposed_step *step;
    range images, inputs[AXES], outputs[AXES];
    // Along the band's axis: the outputs that no earlier band reaches, which start from the bias, and those that no
    // later band reaches, which get the epilogue.
    range fresh, complete;
    const float *runs; // of the band's first pixel
    int64_t pixel_stride;
    int64_t piece, pieces;
} band;

static int64_t length_of(range r) {
    return r.end - r.begin;
}

static range overlap(range a, range b) {
    return (range){fr_max(a.begin, b.begin), fr_min(a.end, b.end)};
}

// The band's inputs from which this tap lands among `outputs`.
static range sources_of(const band *b, int axis, int64_t tap, range outputs) {
    const spatial_axis *a = &b->step->axes[axis];
    int64_t shift = a->pad - tap * a->dilation;
    range sources = {fr_ceil_div(fr_max(outputs.begin + shift, 0), a->stride),
                     fr_ceil_div(fr_max(outputs.end + shift, 0), a->stride)};
    return overlap(sources, b->inputs[axis]);
}

// Adds a row of input pixels, under a row of taps, to the pixels `xs` of a row of the result.
static void scatter_row(const band *b, int64_t input_row, int64_t tap_row, range xs, float *row) {
    const transposed_step *step = b->step;
    const spatial_axis *width = &step->axes[WIDTH];
    for (int64_t t = 0; t < width->kernel; t++) {
        range from = sources_of(b, WIDTH, t, xs);
        if (length_of(from) <= 0) continue;
        int64_t tap = tap_row * width->kernel + t,
                pixel = input_row * length_of(b->inputs[WIDTH]) + from.begin - b->inputs[WIDTH].begin;
        const float *source = b->runs + pixel * b->pixel_stride;
        float *target = row + (from.begin * width->stride + t * width->dilation - width->pad) * step->output_stride;
        cpu_scatter_add runs = {
            length_of(from), step->groups, source, NULL, target, b->pixel_stride, width->stride * step->output_stride};
        if (step->filters.depthwise) {
            runs.weights = step->filters.depthwise + tap * step->groups;
            step->kernels->scatter_add(&runs);
            continue;
        }
        runs.length = step->group_outputs;
        for (int64_t group = 0; group < step->groups; group++) {
            runs.source = source + (group * step->taps + tap) * runs.length;
            runs.target = target + group * runs.length;
            step->kernels->scatter_add(&runs);
        }
    }
}

// The pixels of a piece that lie within `wanted` along the band's axis.
static range pixels_within(const band *b, const range piece[AXES], range wanted) {
    range common = overlap(piece[b->step->band_axis], wanted);
    return b->step->band_axis == WIDTH || length_of(common) <= 0 ? common : piece[WIDTH];
}

static void sum_piece(const band *b, const cpu_context *context, int64_t image, const range piece[AXES]) {
    const transposed_step *step = b->step;
    const spatial_axis *axes = step->axes;
    int64_t channels = step->groups * step->group_outputs, stride = step->output_stride;
    int64_t first = ((image * axes[DEPTH].output + piece[DEPTH].begin) * axes[HEIGHT].output + piece[HEIGHT].begin) *
                    axes[WIDTH].output;
    float *row = (float *)cpu_at(context, step->output) + first * stride;
    range fresh = pixels_within(b, piece, b->fresh), complete = pixels_within(b, piece, b->complete);
    if (length_of(fresh) > 0)
        step->copier->plane(&(cpu_plane){length_of(fresh), channels, sizeof(float), (const char *)step->bias, 0, 1,
                                         (char *)(row + fresh.begin * stride), stride, 1});
    for (int64_t d = 0; d < axes[DEPTH].kernel; d++) {
        range z = sources_of(b, DEPTH, d, piece[DEPTH]);
        for (int64_t h = 0; length_of(z) > 0 && h < axes[HEIGHT].kernel; h++) {
            range y = sources_of(b, HEIGHT, h, piece[HEIGHT]);
            int64_t plane = (image - b->images.begin) * length_of(b->inputs[DEPTH]) + z.begin - b->inputs[DEPTH].begin;
            if (length_of(y) > 0)
                scatter_row(b, plane * length_of(b->inputs[HEIGHT]) + y.begin - b->inputs[HEIGHT].begin,
                            d * axes[HEIGHT].kernel + h, piece[WIDTH], row);
        }
    }
    if (length_of(complete) <= 0) return;
    cpu_epilogue epilogue = cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), first + complete.begin, 0);
    int64_t pixels = length_of(complete);
    bool is_one_run = stride == channels && (!epilogue.residual || epilogue.residual_stride == channels);
    context->target->isa.gemm->epilogue(&epilogue, row + complete.begin * stride, stride, is_one_run ? 1 : pixels,
                                        is_one_run ? pixels * channels : channels);
}

static void sum_pieces(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const band *b = params;
    int64_t height = length_of(b->outputs[HEIGHT]), depth = length_of(b->outputs[DEPTH]);
    for (int64_t item = begin; item < end; item++) {
        int64_t row = item / b->pieces, x = b->outputs[WIDTH].begin + item % b->pieces * b->piece;
        int64_t y = b->outputs[HEIGHT].begin + row % height, z = b->outputs[DEPTH].begin + row / height % depth;
        range piece[AXES] = {{z, z + 1}, {y, y + 1}, {x, fr_min(x + b->piece, b->outputs[WIDTH].end)}};
        sum_piece(b, context, b->images.begin + row / height / depth, piece);
    }
}

static int64_t inner_pixels(const transposed_step *step, int axis) {
    int64_t pixels = 1;
    while (++axis < AXES) pixels *= step->axes[axis].input;
    return pixels;
}

static void multiply_band(band *b, const cpu_context *context) {
    const transposed_step *step = b->step;
    range along = b->inputs[step->band_axis];
    int64_t inner = inner_pixels(step, step->band_axis);
    int64_t first = (b->images.begin * step->axes[step->band_axis].input + along.begin) * inner;
    const float *input = (const float *)cpu_at(context, step->input) + first * step->input_stride;
    float *products = cpu_at(context, step->products);
    cpu_matrix filter = step->filters.matrix;
    b->runs = step->filters.depthwise ? input : products;
    b->pixel_stride = step->filters.depthwise ? step->input_stride : step->groups * filter.N;
    for (int64_t group = 0; !step->filters.depthwise && group < step->groups; group++) {
        cpu_gemm gemm = {.M = length_of(b->images) * length_of(along) * inner,
                         .a = input + group * step->group_inputs,
                         .a_stride = step->input_stride,
                         .c = products + group * filter.N,
                         .c_stride = b->pixel_stride};
        if (step->filters.scaled) {
            fr_cpu_scaled_gemm(context, &gemm, &step->filters.scaled[group], NULL, cpu_at(context, step->workspace));
            continue;
        }
        filter.panels = (const char *)step->filters.matrix.panels + group * fr_cpu_matrix_bytes(&filter);
        fr_cpu_gemm_parallel(context, &gemm, &filter);
    }
}

// Moves on to the inputs from `start` along the band's axis.
static void place_band(band *b, int64_t start) {
    int axis = b->step->band_axis;
    const spatial_axis *a = &b->step->axes[axis];
    int64_t end = fr_min(start + b->step->band_length, a->input);
    int64_t next = end == a->input ? a->output : fr_clamp(end * a->stride - a->pad, 0, a->output);
    int64_t touched = fr_clamp((end - 1) * a->stride + (a->kernel - 1) * a->dilation + 1 - a->pad, next, a->output);
    b->fresh = (range){start ? b->fresh.end : 0, touched};
    b->complete = (range){start ? b->complete.end : 0, next};
    b->inputs[axis] = (range){start, end};
    b->outputs[axis] = (range){b->complete.begin, touched};
    b->pieces = fr_ceil_div(length_of(b->outputs[WIDTH]), b->piece);
}

static fr_status run(const void *params, const cpu_context *context) {
    const transposed_step *step = params;
    int64_t channels = step->groups * step->group_outputs;
    const cpu_blocking *blocking = context->target->blocking;
    band b = {step, .piece = fr_min(step->axes[WIDTH].output,
                                    fr_max(blocking->transposed.piece_floats / channels,
                                           blocking->transposed.piece_strides * step->axes[WIDTH].stride))};
    for (int axis = 0; axis < AXES; axis++) {
        b.inputs[axis] = (range){0, step->axes[axis].input};
        b.outputs[axis] = (range){0, step->axes[axis].output};
    }
    for (int64_t image = 0; image < step->batch; image += step->band_images) {
        b.images = (range){image, fr_min(image + step->band_images, step->batch)};
        for (int64_t start = 0; start < step->axes[step->band_axis].input; start += step->band_length) {
            place_band(&b, start);
            multiply_band(&b, context);
            int64_t rows = length_of(b.images) * length_of(b.outputs[DEPTH]) * length_of(b.outputs[HEIGHT]);
            fr_cpu_parallel(context, rows * b.pieces, ELEMENT_COST * b.piece * fr_max(channels, CPU_MIN_RUN_COST),
                            sum_pieces, &b);
        }
    }
    return NULL;
}

// ---- Lowering ----

// A band's GEMM results should stay in the threads' L2 caches.
static fr_status plan_bands(cpu_lowering *lowering, transposed_step *step) {
    int64_t length = step->axes[step->band_axis].input, inner = inner_pixels(step, step->band_axis);
    int64_t pixel_bytes = step->groups * step->filters.matrix.N * (int64_t)sizeof(float);
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t room = lowering->target->processor.l2_bytes / blocking->transposed.band_l2_parts;
    int64_t pixels = fr_max(blocking->transposed.band_pixels, room * lowering->threads / pixel_bytes);
    if (step->filters.depthwise) pixels = step->batch * length * inner;
    step->band_length = fr_ceil_div(length, fr_ceil_div(length, fr_ceil_div(pixels, inner)));
    step->band_images = fr_clamp(pixels / (length * inner), 1, step->batch);
    if (step->filters.depthwise) return NULL;
    fr_shape products = {2, {step->band_images * step->band_length * inner, pixel_bytes}};
    FR_TRY(fr_shape_check(&products));
    if (step->filters.scaled) {
        int64_t bytes = fr_cpu_scaled_workspace_bytes(step->filters.scaled, products.dims[0], lowering->threads);
        FR_TRY(fr_cpu_temporary(lowering, bytes, &step->workspace));
    }
    return fr_cpu_temporary(lowering, fr_shape_count(&products), &step->products);
}

static transposed_step describe(const fr_node *node, const fr_window *window) {
    const fr_shape *x = &node->inputs[0]->shape, *w = &node->inputs[1]->shape;
    transposed_step step = {.batch = x->dims[0],
                            .groups = ferrule_node_int(node, "group", 1),
                            .group_outputs = w->dims[1],
                            .taps = fr_shape_span(w, 2, w->rank),
                            .band_axis = AXES - window->rank};
    step.group_inputs = x->dims[1] / step.groups;
    for (int axis = 0; axis < AXES; axis++) {
        int i = axis - step.band_axis;
        step.axes[axis] =
            i < 0 ? unit_axis : (spatial_axis){window->input[i],  window->output[i],   window->kernel[i],
                                               window->stride[i], window->dilation[i], window->pad_begin[i]};
    }
    while (step.band_axis < WIDTH && step.axes[step.band_axis].input == 1) step.band_axis++;
    return step;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *x = node->inputs[0], *w = node->inputs[1], *bias = fr_node_input(node, 2);
    fr_window window;
    FR_TRY(fr_transposed_window_of(node, &x->shape, &w->shape, &window));
    if (window.rank < 1 || window.rank > AXES || !w->weight || (bias && !bias->weight))
        return fr_cpu_generic_step(lowering, node);
    transposed_step planned = describe(node, &window);
    cpu_fusion fusion = fr_cpu_fusion_start(node->outputs[0], 1);
    fr_view input, output;
    FR_TRY(fr_cpu_rows_view(lowering, x, 1, &input, &planned.input_stride));
    if (bias) FR_TRY(fr_cpu_fuse_bias(lowering, &fusion, bias, 1));
    FR_TRY(fr_cpu_fuse_readers(lowering, &fusion, true));
    FR_TRY(fr_cpu_prepare_transposed_filters(lowering, node, fusion.scale, &planned.filters));
    FR_TRY(fr_cpu_rows_output(lowering, fusion.result, fusion.axis, &output, &planned.output_stride));
    FR_NEED(planned.bias =
                fusion.bias ? fusion.bias : fr_arena_alloc(lowering->arena, (size_t)fusion.channels, sizeof(float)));

    double bytes =
        4.0 * (double)(fr_shape_count(&x->shape) + fr_shape_count(&w->shape) + fr_shape_count(&output.shape));
    cpu_step_info info = {node, "conv_transpose", run, sizeof planned, node->flops, bytes, .is_float_gemm = true};
    if (planned.filters.scaled) info.precision = cpu_scaled_precision(planned.filters.scaled);
    transposed_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = planned;
    step->kernels = lowering->target->isa.resample;
    step->copier = lowering->target->isa.copy;
    step->input = fr_cpu_use(lowering, &input);
    step->output = fr_cpu_use(lowering, &output);
    step->epilogue = fr_cpu_plan_epilogue(lowering, &fusion);
    return plan_bands(lowering, step);
}

CPU_CONVERTER(conv_transpose, FR_OPS(ConvTranspose), CPU_FLOATS, convert);
