// Row convolution; see kernels/narrow_conv.h.
#include <string.h>

#include "cpu/converters/conv_narrow.h"

// A wider window than fits in this is left to the other methods.
#define MAX_COPY_FLOATS (1 << 22)
// Groups of volumes have no other vector kernel, so even rows this short gain.
#define MIN_VOLUME_WIDTH 6

// A task is a patch of one group's results, at one depth. Its copy of the input is
// [channel][tap along z][copy_rows][phase][phase_floats].
typedef struct rows_step {
    conv_axis z, y, x;
    cpu_conv_row row; // without its addresses and pixels
    cpu_epilogue epilogue;
    int64_t batch, groups, members, input_strides[2];
    int64_t band_rows, bands, piece_pixels, pieces, copy_rows;
    int64_t phase_length, phase_floats; // without and with a spare vector
    cpu_ref input, weights, bias, output;
    const cpu_thread_scratch *scratch;
} rows_step;

static void copy_patch(const rows_step *step, const cpu_context *context, const float *planes, int64_t front,
                       int64_t top, int64_t left, float *copy) {
    const conv_axis *x = &step->x, *y = &step->y, *z = &step->z;
    const int64_t above = cpu_places_before(top, 1, step->copy_rows, 0), pitch = x->stride * step->phase_floats;
    cpu_phase_copy rows = {.rows = cpu_places_before(top, 1, step->copy_rows, y->input) - above,
                           .source_row = y->input_stride,
                           .target_row = pitch,
                           .stride = x->stride * x->input_stride,
                           .length = step->phase_length};
    const int64_t below = step->copy_rows - above - rows.rows;
    for (int64_t i = 0; i < step->members * z->kernel; i++, copy += step->copy_rows * pitch) {
        const int64_t channel = i / z->kernel, depth = front + i % z->kernel * z->dilation;
        if (depth < 0 || depth >= z->input) {
            memset(copy, 0, (size_t)(step->copy_rows * pitch) * sizeof *copy);
            continue;
        }
        if (above) memset(copy, 0, (size_t)(above * pitch) * sizeof *copy);
        if (below) memset(copy + (above + rows.rows) * pitch, 0, (size_t)(below * pitch) * sizeof *copy);
        for (int64_t phase = 0; phase < x->stride && rows.rows; phase++) {
            rows.before = cpu_places_before(left + phase, x->stride, rows.length, 0);
            rows.count = cpu_places_before(left + phase, x->stride, rows.length, x->input) - rows.before;
            rows.source =
                planes + channel * step->input_strides[1] + depth * z->input_stride + (top + above) * y->input_stride;
            if (rows.count) rows.source += (left + phase + rows.before * x->stride) * x->input_stride;
            rows.target = copy + above * pitch + phase * step->phase_floats;
            context->target->isa.narrow_conv->copy_phase(&rows);
        }
    }
}

static void convolve_patches(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const rows_step *step = params;
    const conv_axis *x = &step->x, *y = &step->y;
    const float *weights = cpu_at(context, step->weights), *bias = cpu_at(context, step->bias);
    float *copy = cpu_scratch_at(context, step->scratch, thread);
    for (int64_t i = begin; i < end; i++) {
        const int64_t left = i % step->pieces * step->piece_pixels,
                      top = i / step->pieces % step->bands * step->band_rows;
        const int64_t depth = i / step->pieces / step->bands % step->z.output;
        const int64_t plane = i / step->pieces / step->bands / step->z.output, group = plane % step->groups;
        const float *planes = (const float *)cpu_at(context, step->input) +
                              plane / step->groups * step->input_strides[0] +
                              group * step->members * step->input_strides[1];
        copy_patch(step, context, planes, depth * step->z.stride - step->z.pad, top * y->stride - y->pad,
                   left * x->stride - x->pad, copy);
        cpu_conv_row row = step->row;
        row.pixels = fr_min(step->piece_pixels, x->output - left);
        row.weights = weights + group * row.results * row.K;
        row.bias = bias ? bias + group * row.results : NULL;
        row.input = copy;
        row.output = (float *)cpu_at(context, step->output) + plane * row.results * row.plane_stride +
                     (depth * y->output + top) * x->output + left;
        row.rows = fr_min(step->band_rows, y->output - top);
        context->target->isa.narrow_conv->row(&row);
        for (int64_t r = 0; r < row.results && step->epilogue.activation.kind != FR_ACT_IDENTITY; r++)
            context->target->isa.gemm->epilogue(&step->epilogue, row.output + r * row.plane_stride, x->output, row.rows,
                                                row.pixels);
    }
}

static fr_status run_rows(const void *params, const cpu_context *context) {
    const rows_step *step = params;
    const int64_t pixel_cost = step->row.results * (step->row.K / (CPU_MULTIPLIES_PER_COST / 2) + 1) + step->members;
    fr_cpu_parallel(context, step->batch * step->groups * step->z.output * step->bands * step->pieces,
                    step->band_rows * step->piece_pixels * pixel_cost, convolve_patches, step);
    return NULL;
}

// Returns the floats in a patch's copy. A band is taller than the rows that it shares with the next.
static double plan_patches(const cpu_blocking *blocking, rows_step *plan) {
    const conv_axis *x = &plan->x, *y = &plan->y;
    enum { TILE_PIXELS = 128, LEAST_ROWS = 3 }; // the widest tile, and a band's input in windows
    const double column_floats =
        (double)(plan->members * plan->z.kernel) * (double)x->stride * LEAST_ROWS * (double)pixels_under(y, 1);
    const int64_t columns = (int64_t)((double)blocking->narrow.max_band_floats / column_floats);
    plan->piece_pixels =
        fr_min(x->output, fr_clamp(columns / TILE_PIXELS * TILE_PIXELS, TILE_PIXELS, blocking->narrow.band_pixels));
    plan->pieces = fr_ceil_div(x->output, plan->piece_pixels);
    plan->phase_length = fr_ceil_div(pixels_under(x, plan->piece_pixels), x->stride);
    plan->phase_floats = cpu_odd_stride(plan->phase_length + CPU_MAX_LANES);
    const double row_floats = (double)(plan->members * plan->z.kernel) * (double)x->stride * (double)plan->phase_floats;
    const int64_t fitting = (int64_t)((double)blocking->narrow.band_floats / row_floats) / y->stride;
    plan->band_rows = fr_min(fr_max(fitting, (LEAST_ROWS - 1) * pixels_under(y, 1) / y->stride), y->output);
    plan->bands = fr_ceil_div(y->output, plan->band_rows = fr_max(plan->band_rows, 1));
    plan->band_rows = fr_ceil_div(y->output, plan->bands);
    plan->copy_rows = pixels_under(y, plan->band_rows);
    return row_floats * (double)plan->copy_rows;
}

static fr_status locate_taps(cpu_lowering *lowering, rows_step *plan) {
    const conv_axis *x = &plan->x, *y = &plan->y;
    int64_t *offsets = fr_arena_alloc(lowering->arena, (size_t)plan->row.K, sizeof *offsets);
    FR_NEED(plan->row.offsets = offsets);
    for (int64_t plane = 0; plane < plan->members * plan->z.kernel; plane++) {
        for (int64_t row = 0; row < y->kernel * y->dilation; row += y->dilation) {
            const int64_t first_phase = (plane * plan->copy_rows + row) * x->stride;
            for (int64_t at = 0; at < x->kernel * x->dilation; at += x->dilation)
                *offsets++ = (first_phase + at % x->stride) * plan->phase_floats + at / x->stride;
        }
    }
    return NULL;
}

// Many groups are faster channels-last, unless that would take a transposition on both sides. But the depthwise
// kernel has no third axis, so groups of volumes are transposed.
fr_status fr_cpu_try_row_conv(cpu_lowering *lowering, const cpu_conv *conv, bool *done) {
    const cpu_blocking *blocking = lowering->target->blocking;
    const fr_node *node = conv->node;
    const int64_t results = conv->out_channels / conv->groups, members = conv->in_channels / conv->groups;
    *done = false;
    const bool has_many = conv->in_channels > blocking->narrow.max_row_channels;
    const bool transposes = has_many && conv->groups > 1 && conv->window.rank == 3;
    const bool competes = has_many && conv->groups > 1 && !transposes;
    const int64_t min_width = transposes ? MIN_VOLUME_WIDTH
                              : competes ? blocking->narrow.min_grouped_width
                                         : blocking->narrow.min_width;
    if (!may_be_narrow(lowering, conv, min_width) || results > blocking->narrow.max_row_results ||
        (competes && !node->outputs[0]->is_output))
        return NULL;
    fr_view input, weights, bias, output;
    FR_TRY(transposes ? fr_cpu_dense_view(lowering, node->inputs[0], NULL, &input)
                      : fr_cpu_view(lowering, node->inputs[0], &input));
    if (has_many && input.strides[input.shape.rank - 1] != 1) return NULL;
    rows_step plan = {axis_of(&conv->window, &input, 0),
                      axis_of(&conv->window, &input, 1),
                      axis_of(&conv->window, &input, 2),
                      .row = {.K = members * conv->taps, .results = results},
                      .batch = conv->batch,
                      .groups = conv->groups,
                      .members = members,
                      .input_strides = {input.strides[0], input.strides[1]}};
    const double copy_floats = plan_patches(blocking, &plan);
    if (copy_floats > MAX_COPY_FLOATS) return NULL;
    *done = true;

    const fr_edge *result = node->outputs[0];
    const fr_node *reader = fr_cpu_sole_reader(lowering, result);
    if (reader && reader->outputs[0] && fr_activation_of(reader, &plan.epilogue.activation)) {
        fr_cpu_absorb(lowering, reader);
        result = reader->outputs[0];
    }
    plan.row.input_row = plan.y.stride * plan.x.stride * plan.phase_floats;
    plan.row.output_row = plan.x.output;
    plan.row.plane_stride = plan.z.output * plan.y.output * plan.x.output;
    FR_TRY(locate_taps(lowering, &plan));
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &weights));
    if (fr_node_input(node, 2)) FR_TRY(fr_cpu_dense_view(lowering, node->inputs[2], NULL, &bias));
    FR_TRY(fr_cpu_output(lowering, result, NULL, &output));
    const cpu_step_info info = fr_cpu_conv_info(conv, "row conv", run_rows, sizeof plan);
    rows_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = plan;
    step->input = fr_cpu_use(lowering, &input);
    step->weights = fr_cpu_use(lowering, &weights);
    if (fr_node_input(node, 2)) step->bias = fr_cpu_use(lowering, &bias);
    step->output = fr_cpu_use(lowering, &output);
    return fr_cpu_thread_scratch(lowering, (int64_t)copy_floats * (int64_t)sizeof(float), &step->scratch);
}
