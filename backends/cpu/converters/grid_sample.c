// GridSample and AffineGrid; see kernels/sample.h.
#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/sample.h"
#include "cpu/kernels/copy.h"
#include "cpu/layout.h"
#include "cpu/scalars.h"

// Up to this many channels would leave most of a vector idle.
#define MAX_PICKED_CHANNELS 4

typedef struct sample_step {
    cpu_sample_points points; // without the axes' values
    fr_view input, grid, output;
    int64_t taps, count, blocks; // in one image
    int64_t point_stride;        // of a channels-last result
    bool picks;                  // takes an element at a time, and makes planes
    bool transposes;             // blends a block into scratch memory, and copies that into planes
    cpu_ref input_ref, grid_ref, output_ref;
    const cpu_thread_scratch *scratch;
} sample_step;

static void sample_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const sample_step *step = params;
    const cpu_sample_kernels *kernels = context->target->isa.sample;
    const int64_t size = (int64_t)ferrule_dtype_size(step->input.dtype), *grid_strides = step->grid.strides;
    const int64_t grid_size = (int64_t)ferrule_dtype_size(step->grid.dtype), *to = step->output.strides;
    char *scratch = cpu_scratch_at(context, step->scratch, thread);
    cpu_sample_taps taps = cpu_sample_taps_in(scratch, step->taps, step->input.dtype == FERRULE_FLOAT64);
    cpu_sample_points points = step->points;
    for (int64_t i = begin; i < end; i++) {
        const int64_t image = i / step->blocks, first = i % step->blocks * CPU_SAMPLE_POINTS;
        taps.points = fr_min(CPU_SAMPLE_POINTS, step->count - first);
        for (int axis = 0; axis < points.rank; axis++) { // the grid lists x first
            const int64_t at =
                image * grid_strides[0] + first * grid_strides[1] + (points.rank - 1 - axis) * grid_strides[2];
            points.axes[axis].values = (const char *)cpu_at(context, step->grid_ref) + at * grid_size;
        }
        kernels->locate(&points, &taps);

        char *target = (char *)cpu_at(context, step->output_ref) + (image * to[0] + first * step->point_stride) * size;
        const int64_t count = step->input.shape.dims[1];
        const cpu_sample_channels channels = {
            .image = (const char *)cpu_at(context, step->input_ref) + image * step->input.strides[0] * size,
            .target = step->transposes ? scratch + cpu_sample_taps_bytes(step->taps) : target,
            .count = count,
            .target_point = step->transposes ? count : step->point_stride,
            .image_stride = step->input.strides[1],
            .target_stride = to[1]};
        (step->picks ? kernels->pick : kernels->blend)(&taps, &channels);
        if (step->transposes)
            context->target->isa.copy->plane(
                &(cpu_plane){count, taps.points, size, channels.target, 1, count, target, to[1], 1});
    }
}

static fr_status run_sample(const void *params, const cpu_context *context) {
    const sample_step *step = params;
    enum { LOCATING_COST = 8 }; // of one tap, as a number of channels
    fr_cpu_parallel(context, step->input.shape.dims[0] * step->blocks,
                    fr_min(step->count, CPU_SAMPLE_POINTS) * step->taps * (step->input.shape.dims[1] + LOCATING_COST),
                    sample_blocks, step);
    return NULL;
}

bool fr_cpu_sample_axes(const fr_view *image, cpu_sample_points *points) {
    int64_t reach = 0;
    points->rank = image->shape.rank - 2;
    for (int axis = 0; axis < points->rank; axis++) {
        const int64_t size = image->shape.dims[2 + axis], stride = size > 1 ? image->strides[2 + axis] : 0;
        if (size > CPU_SAMPLE_MAX_SIZE || stride < 0 || (reach += (size - 1) * stride) > INT32_MAX) return false;
        points->axes[axis].size = (int32_t)size;
        points->axes[axis].stride = (int32_t)stride;
    }
    return true;
}

// An image in planes is transposed first, unless it has few channels or only a small part of it is read.
static fr_status view_input(cpu_lowering *lowering, const fr_edge *edge, sample_step *plan, bool *fits) {
    const int64_t pixels = fr_shape_span(&edge->shape, 2, edge->shape.rank);
    FR_TRY(fr_cpu_view(lowering, edge, &plan->input));
    const bool is_contiguous = plan->input.strides[1] == 1;
    plan->picks =
        edge->shape.dims[1] <= MAX_PICKED_CHANNELS || (!is_contiguous && plan->count < pixels / plan->taps + 1);
    *fits = (plan->picks || is_contiguous) && fr_cpu_sample_axes(&plan->input, &plan->points);
    if (*fits) return NULL;
    const fr_order order = fr_order_channels_last(edge->shape.rank);
    FR_TRY(fr_cpu_dense_view(lowering, edge, &order, &plan->input));
    *fits = fr_cpu_sample_axes(&plan->input, &plan->points);
    return NULL;
}

// Views the grid as [images, points, coordinates].
static fr_status view_grid(cpu_lowering *lowering, const fr_edge *edge, sample_step *plan) {
    const fr_shape shape = {3, {edge->shape.dims[0], plan->count, plan->points.rank}};
    fr_view whole;
    FR_TRY(fr_cpu_view(lowering, edge, &whole));
    if (!fr_view_reshape(&whole, &shape, &plan->grid)) {
        FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, &whole));
        fr_view_reshape(&whole, &shape, &plan->grid);
    }
    plan->points.are_double = plan->grid.dtype == FERRULE_FLOAT64;
    for (cpu_sample_axis *axis = plan->points.axes; axis < plan->points.axes + plan->points.rank; axis++) {
        axis->value_stride = plan->grid.strides[1];
        axis->scale = (axis->size - plan->points.how.align_corners) / 2.0;
        axis->shift = (axis->size - 1) / 2.0;
    }
    return NULL;
}

static fr_status convert_sample(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *result = node->outputs[0];
    sample_step plan = {.taps = 1, .count = fr_shape_span(&result->shape, 2, result->shape.rank), .point_stride = 1};
    FR_TRY(fr_sampling_of(node, &plan.points.how));
    for (int axis = 2; axis < result->shape.rank; axis++) plan.taps *= cpu_sample_width(plan.points.how.mode);
    bool fits;
    FR_TRY(view_input(lowering, node->inputs[0], &plan, &fits));
    if (!fits) return fr_cpu_generic_step(lowering, node);
    FR_TRY(view_grid(lowering, node->inputs[1], &plan));
    plan.blocks = fr_ceil_div(plan.count, CPU_SAMPLE_POINTS);
    plan.transposes = !plan.picks && result->is_output;
    FR_TRY(plan.picks || plan.transposes ? fr_cpu_output(lowering, result, NULL, &plan.output)
                                         : fr_cpu_rows_output(lowering, result, 1, &plan.output, &plan.point_stride));

    sample_step *step = fr_cpu_add_node_step(lowering, node, "grid_sample", run_sample, sizeof *step);
    FR_NEED(step);
    *step = plan;
    step->input_ref = fr_cpu_use(lowering, &plan.input);
    step->grid_ref = fr_cpu_use(lowering, &plan.grid);
    step->output_ref = fr_cpu_use(lowering, &plan.output);
    const int64_t block_bytes =
        CPU_SAMPLE_POINTS * result->shape.dims[1] * (int64_t)ferrule_dtype_size(plan.input.dtype);
    return fr_cpu_thread_scratch(lowering, cpu_sample_taps_bytes(plan.taps) + (plan.transposes ? block_bytes : 0),
                                 &step->scratch);
}

typedef struct affine_step {
    fr_shape shape;
    bool is_double;
    const double *places[3]; // from -1 to 1, along x, y and z
    cpu_ref matrices, output;
} affine_step;

static void affine_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const affine_step *step = params;
    const int rank = step->shape.rank - 2;
    const int64_t width = step->shape.dims[rank], height = step->shape.dims[rank - 1];
    const int64_t rows = fr_shape_span(&step->shape, 1, rank);
    const void *matrices = cpu_at(context, step->matrices);
    cpu_affine_row row = {rank, step->is_double, .places = step->places[0], .points = width};
    for (int64_t i = begin; i < end; i++) {
        for (int d = 0; d < rank; d++) {
            double factors[4] = {0};
            for (int64_t k = 0, at = (i / rows * rank + d) * (rank + 1); k <= rank; k++, at++)
                factors[k] = cpu_get_real(matrices, at, step->is_double);
            row.slopes[d] = factors[0];
            row.starts[d] = factors[rank] + factors[1] * step->places[1][i % height];
            if (rank == 3) row.starts[d] += factors[2] * step->places[2][i % rows / height];
        }
        row.target = (float *)cpu_at(context, step->output) + (i * width * rank << step->is_double);
        context->target->isa.sample->affine_row(&row);
    }
}

static fr_status run_affine(const void *params, const cpu_context *context) {
    const fr_shape *shape = &((const affine_step *)params)->shape;
    fr_cpu_parallel(context, fr_shape_span(shape, 0, shape->rank - 2),
                    fr_shape_span(shape, shape->rank - 2, shape->rank), affine_rows, params);
    return NULL;
}

static fr_status convert_affine(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view matrices, output;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &matrices));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &output));
    affine_step *step = fr_cpu_add_node_step(lowering, node, "affine_grid", run_affine, sizeof *step);
    FR_NEED(step);
    *step = (affine_step){output.shape, output.dtype == FERRULE_FLOAT64, .matrices = fr_cpu_use(lowering, &matrices),
                          .output = fr_cpu_use(lowering, &output)};
    const bool align_corners = ferrule_node_int(node, "align_corners", 0);
    for (int axis = 0, rank = output.shape.rank - 2; axis < rank; axis++) {
        const int64_t size = output.shape.dims[rank - axis];
        double *places = fr_arena_alloc(lowering->arena, (size_t)size, sizeof *places);
        FR_NEED(step->places[axis] = places);
        for (int64_t i = 0; i < size; i++)
            places[i] =
                2 * (align_corners ? (double)i / (double)fr_max(size - 1, 1) : ((double)i + 0.5) / (double)size) - 1;
    }
    return NULL;
}

CPU_CONVERTER(grid_sample, FR_OPS(GridSample), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert_sample);
CPU_CONVERTER(affine_grid, FR_OPS(AffineGrid), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert_affine);
