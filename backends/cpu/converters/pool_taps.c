// The batch and the channels count as axes whose window has one tap. The result is then made a run at a time along its
// innermost axis, which is the channels or the row.
#include "cpu/converters/pool_taps.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/kernels/window.h"
#include "cpu/layout.h"
#include "ops/loops.h"

#define MAX_RUN 512
// A shorter run is mostly overhead, so the other axis is taken if it is longer.
#define SHORT_RUN 8

typedef struct tap_axis {
    int64_t input, output, kernel, stride, dilation, pad_begin, pad_end;
    int64_t source_stride, index_stride;
} tap_axis;

typedef struct taps_step {
    int rank;
    tap_axis axes[FR_MAX_RANK]; // in the order of the result in memory
    ferrule_dtype dtype;
    cpu_tap_fn *kernel;
    bool is_max, counts_padding;
    double power;
    int64_t pieces, cost;
    cpu_ref source, target, indices;
} taps_step;

static int64_t divisor_of(const taps_step *step, const tap_axis *axis, int64_t output) {
    const int64_t start = output * axis->stride - axis->pad_begin;
    if (step->counts_padding)
        return cpu_places_before(start, axis->dilation, axis->kernel, axis->input + axis->pad_end);
    return cpu_places_before(start, axis->dilation, axis->kernel, axis->input) -
           cpu_places_before(start, axis->dilation, axis->kernel, 0);
}

// Applies the taps of the axes from `axis` on, in row-major order. `at` is the run's first result, and `run` has its
// results and what the earlier axes add to its source and index.
static void apply_taps(const taps_step *step, const int64_t *at, int axis, const cpu_tap_run *run) {
    const tap_axis *a = &step->axes[axis];
    const int64_t size = (int64_t)ferrule_dtype_size(step->dtype), start = at[axis] * a->stride - a->pad_begin;
    const int64_t end = cpu_places_before(start, a->dilation, a->kernel, a->input);
    for (int64_t tap = 0, place = start; tap < end; tap++, place += a->dilation) {
        const bool is_innermost = axis + 1 == step->rank;
        const int64_t skipped = cpu_places_before(place, a->stride, is_innermost ? run->count : 1, 0);
        cpu_tap_run part = *run;
        if (is_innermost) part.count = cpu_places_before(place, a->stride, run->count, a->input) - skipped;
        if (is_innermost ? !part.count : skipped) continue;
        part.source = (const char *)part.source + (place + skipped * a->stride) * a->source_stride * size;
        part.index += (place + skipped * a->stride) * a->index_stride;
        part.results = (char *)part.results + skipped * (step->is_max ? size : (int64_t)sizeof(double));
        if (part.indices) part.indices += skipped;
        if (is_innermost)
            step->kernel(&part);
        else
            apply_taps(step, at, axis + 1, &part);
    }
}

static void start_maxima(ferrule_dtype dtype, const cpu_tap_run *run) {
    if (run->indices) memset(run->indices, -1, (size_t)run->count * sizeof *run->indices);
    if (dtype == FERRULE_FLOAT32)
        for (int64_t i = 0; i < run->count; i++) ((float *)run->results)[i] = -INFINITY;
    else if (dtype == FERRULE_FLOAT64)
        for (int64_t i = 0; i < run->count; i++) ((double *)run->results)[i] = -INFINITY;
    else
        memset(run->results, dtype == FERRULE_INT8 ? INT8_MIN : 0, (size_t)run->count);
}

static void finish_sums(const taps_step *step, const int64_t *at, const double *sums, int64_t count, void *target) {
    const int last = step->rank - 1;
    double divisor = 1;
    for (int axis = 0; axis < last && !step->power; axis++)
        divisor *= (double)divisor_of(step, &step->axes[axis], at[axis]);
    for (int64_t i = 0; i < count; i++) {
        const double y = step->power == 2   ? sqrt(sums[i])
                         : step->power == 1 ? sums[i]
                         : step->power
                             ? pow(sums[i], 1 / step->power)
                             : sums[i] / (divisor * (double)divisor_of(step, &step->axes[last], at[last] + i));
        if (step->dtype == FERRULE_FLOAT32)
            ((float *)target)[i] = (float)y;
        else
            ((double *)target)[i] = y;
    }
}

static void pool_runs(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const taps_step *step = params;
    const int last = step->rank - 1;
    const tap_axis *inner = &step->axes[last];
    int64_t *indices = cpu_at(context, step->indices), at[FR_MAX_RANK], dims[FR_MAX_RANK], line = begin / step->pieces;
    for (int64_t axis = last - 1, rest = line; axis >= 0; rest /= dims[axis--])
        at[axis] = rest % (dims[axis] = step->axes[axis].output);
    at[last] = begin % step->pieces * MAX_RUN;
    for (int64_t i = begin; i < end; i++) {
        double sums[MAX_RUN];
        const int64_t first = line * inner->output + at[last];
        void *target = (char *)cpu_at(context, step->target) + first * (int64_t)ferrule_dtype_size(step->dtype);
        const cpu_tap_run run = {.source = cpu_at(context, step->source),
                                 .count = fr_min(MAX_RUN, inner->output - at[last]),
                                 .stride = inner->stride * inner->source_stride,
                                 .results = step->is_max ? target : sums,
                                 .indices = indices ? indices + first : NULL,
                                 .index_step = inner->stride * inner->index_stride,
                                 .power = step->power};
        if (step->is_max)
            start_maxima(step->dtype, &run);
        else
            memset(sums, 0, (size_t)run.count * sizeof *sums);
        apply_taps(step, at, 0, &run);
        if (!step->is_max) finish_sums(step, at, sums, run.count, target);
        if ((at[last] += MAX_RUN) < inner->output) continue;
        at[last] = 0;
        line++;
        fr_index_next(at, dims, last);
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const taps_step *step = params;
    int64_t runs = step->pieces;
    for (int axis = 0; axis + 1 < step->rank; axis++) runs *= step->axes[axis].output;
    fr_cpu_parallel(context, runs, step->cost, pool_runs, step);
    return NULL;
}

static void read_axes(taps_step *step, const fr_node *node, const fr_window *window, const fr_view *source,
                      const fr_order *order) {
    const fr_shape *shape = &source->shape;
    const bool by_columns = ferrule_node_int(node, "storage_order", 0);
    step->rank = shape->rank;
    step->cost = 1;
    for (int place = 0; place < shape->rank; place++) {
        const int axis = order->axes[place], i = axis - 2;
        tap_axis *a = &step->axes[place];
        *a = i < 0 ? (tap_axis){shape->dims[axis], shape->dims[axis], 1, 1, 1}
                   : (tap_axis){window->input[i],    window->output[i],    window->kernel[i], window->stride[i],
                                window->dilation[i], window->pad_begin[i], window->pad_end[i]};
        a->source_stride = source->strides[axis];
        a->index_stride =
            by_columns && i >= 0 ? fr_shape_span(shape, 2, axis) : fr_shape_span(shape, axis + 1, shape->rank);
        step->cost *= fr_min(a->kernel, a->input);
    }
    step->pieces = fr_ceil_div(step->axes[shape->rank - 1].output, MAX_RUN);
    step->cost *= 4 * fr_clamp(step->axes[shape->rank - 1].output, SHORT_RUN, MAX_RUN);
}

fr_status fr_cpu_lower_tap_pool(cpu_lowering *lowering, const fr_node *node, const fr_window *window) {
    // Taps in the padding are stepped over one by one, which the plain evaluation avoids.
    for (int i = 0; i < window->rank; i++)
        if (window->kernel[i] > window->input[i] + MAX_RUN || window->stride[i] > window->input[i] + MAX_RUN)
            return fr_cpu_generic_step(lowering, node);
    fr_view source, target, indices;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &source));
    const int rank = source.shape.rank;
    const int64_t channels = source.shape.dims[1], width = window->output[window->rank - 1];
    const bool along_channels =
        fr_min(channels, width) < SHORT_RUN ? channels > width : fr_cpu_is_channels_last(&source);
    const fr_order order = fr_order_axis_last(rank, along_channels ? 1 : rank - 1);
    const fr_edge *second = fr_cpu_needs_first_output_only(node) ? NULL : node->outputs[1];
    FR_TRY(node->outputs[0] ? fr_cpu_output(lowering, node->outputs[0], &order, &target)
                            : fr_cpu_new_view(lowering, source.dtype, &second->shape, &order, &target));
    if (second) FR_TRY(fr_cpu_output(lowering, second, &order, &indices));

    taps_step *step = fr_cpu_add_node_step(lowering, node, "tap pool", run, sizeof *step);
    FR_NEED(step);
    const cpu_window_kernels *kernels = lowering->target->isa.window;
    *step = (taps_step){.dtype = source.dtype,
                        .is_max = fr_node_is(node, OP_MaxPool),
                        .counts_padding = ferrule_node_int(node, "count_include_pad", 0),
                        .source = fr_cpu_use(lowering, &source),
                        .target = fr_cpu_use(lowering, &target),
                        .indices = second ? fr_cpu_use(lowering, &indices) : (cpu_ref){0}};
    step->kernel = (step->is_max ? kernels->keep_greatest : kernels->add_powers)[source.dtype];
    if (fr_node_is(node, OP_LpPool)) step->power = ferrule_node_float(node, "p", (float)ferrule_node_int(node, "p", 2));
    read_axes(step, node, window, &source, &order);
    return NULL;
}
