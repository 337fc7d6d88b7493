// Resize and Upsample: a filter along each axis that changes, or a copy where it only repeats elements.
#include "ops/nn/resize.h"

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/kernels/element_types.h"
#include "cpu/kernels/resample.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "ops/parameters.h"

enum { TARGET, SOURCE };
enum { LONG_RUN = 64 };

// The tiling's columns are the positions along the resized axis.
typedef struct filter_step {
    cpu_ref source, target;
    cpu_tiling tiling;
    cpu_resample resample; // without weights, it only copies
} filter_step;

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const filter_step *step = params;
    cpu_resample resample = step->resample;
    const int64_t size = resample.element_size, source_size = (int64_t)ferrule_dtype_size(resample.source_dtype);
    const char *source = cpu_at(context, step->source), *weights = resample.weights;
    char *target = cpu_at(context, step->target);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling)) {
        resample.positions = tile.columns;
        resample.rows = tile.rows;
        resample.offsets = step->resample.offsets + tile.column * resample.taps;
        resample.source = source + cpu_tile_offset(&tile, &step->tiling, SOURCE) * source_size;
        resample.target = target + cpu_tile_offset(&tile, &step->tiling, TARGET) * size;
        if (weights) resample.weights = weights + tile.column * resample.taps * size;
        (weights ? context->target->isa.resample->resample : context->target->isa.resample->pick)(&resample);
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const filter_step *step = params;
    int64_t elements =
        step->tiling.tile_rows * step->tiling.tile_columns * fr_max(step->resample.length, CPU_MIN_RUN_COST);
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), elements * (step->resample.taps + 1), run_tiles, step);
    return NULL;
}

static void plan_tiles(filter_step *step, int64_t tile_elements, const fr_view *source, const fr_view *target,
                       int axis) {
    cpu_tiling *tiling = &step->tiling;
    cpu_loop_nest *nest = &tiling->outer;
    fr_order order = fr_view_order(target);
    fr_cpu_nest_make(nest, (fr_view[]){[TARGET] = *target, [SOURCE] = *source}, 2, &order, 1U << axis);
    const int64_t *innermost = nest->rank ? nest->loops[nest->rank - 1].strides : NULL;
    int64_t length =
        innermost && innermost[TARGET] == 1 && innermost[SOURCE] == 1 ? cpu_nest_take_innermost(nest).size : 1;
    tiling->columns = (cpu_loop){target->shape.dims[axis], {[TARGET] = target->strides[axis]}};
    tiling->rows = cpu_nest_take_innermost(nest);
    int64_t runs = fr_ceil_div(tile_elements, length);
    if (tiling->rows.strides[TARGET] < target->strides[axis]) { // the rows lie within a position
        tiling->tile_rows = tiling->rows.size;
        tiling->tile_columns = fr_min(tiling->columns.size, fr_ceil_div(runs, tiling->rows.size));
    } else {
        tiling->tile_columns = fr_min(tiling->columns.size, runs);
        tiling->tile_rows =
            fr_min(tiling->rows.size, length > 1 ? 1 : fr_round_up(runs / tiling->tile_columns, CPU_RESAMPLE_ROWS));
    }
    step->resample.length = length;
    step->resample.source_row = tiling->rows.strides[SOURCE];
    step->resample.target_row = tiling->rows.strides[TARGET];
    step->resample.target_step = target->strides[axis];
}

static fr_status add_filter(cpu_lowering *lowering, const fr_node *node, const fr_resize_filter *filter, bool copies,
                            int axis, const fr_view *source, const fr_view *target) {
    size_t count = (size_t)(target->shape.dims[axis] * filter->taps), size = ferrule_dtype_size(target->dtype);
    int64_t *offsets = fr_arena_alloc(lowering->arena, count, sizeof *offsets);
    void *weights = copies ? NULL : fr_arena_alloc(lowering->arena, count, size);
    double written = (double)fr_shape_count(&target->shape), read = (double)fr_shape_count(&source->shape);
    filter_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "resize", run, sizeof *step,
                                                                   2 * written * (double)filter->taps,
                                                                   (double)size * (read + written)});
    FR_NEED(offsets && (copies || weights) && step);
    for (size_t i = 0; i < count; i++) {
        offsets[i] = filter->sources[i] * source->strides[axis];
        if (weights && size == sizeof(float)) ((float *)weights)[i] = (float)filter->weights[i];
        if (weights && size == sizeof(double)) ((double *)weights)[i] = filter->weights[i];
    }
    step->source = fr_cpu_use(lowering, source);
    step->target = fr_cpu_use(lowering, target);
    step->resample = (cpu_resample){.taps = filter->taps,
                                    .element_size = (int64_t)size,
                                    .source_dtype = source->dtype,
                                    .offsets = offsets,
                                    .weights = weights};
    plan_tiles(step, lowering->target->blocking->resize_tile_elements, source, target, axis);
    return NULL;
}

typedef struct conversion_step {
    cpu_convert_fn *convert;
    int64_t count, source_size, target_size;
    cpu_ref source, target;
} conversion_step;

enum { CONVERSION_BLOCK = 1024 };

static void convert_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const conversion_step *step = params;
    const int64_t first = begin * CONVERSION_BLOCK;
    step->convert((const char *)cpu_at(context, step->source) + first * step->source_size,
                  fr_min(end * CONVERSION_BLOCK, step->count) - first,
                  (char *)cpu_at(context, step->target) + first * step->target_size);
}

static fr_status run_conversion(const void *params, const cpu_context *context) {
    const conversion_step *step = params;
    fr_cpu_parallel(context, fr_ceil_div(step->count, CONVERSION_BLOCK), CONVERSION_BLOCK, convert_blocks, step);
    return NULL;
}

// Converts between integers and the floats that they are filtered in. The views are dense, in one order.
static fr_status add_conversion(cpu_lowering *lowering, const fr_node *node, const fr_view *source,
                                const fr_view *target) {
    const cpu_resample_kernels *kernels = lowering->target->isa.resample;
    conversion_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "resize", run_conversion, sizeof *step});
    FR_NEED(step);
    *step = (conversion_step){kernels->to_reals[source->dtype] ? kernels->to_reals[source->dtype]
                                                               : kernels->from_reals[target->dtype],
                              fr_shape_count(&source->shape),
                              (int64_t)ferrule_dtype_size(source->dtype),
                              (int64_t)ferrule_dtype_size(target->dtype),
                              fr_cpu_use(lowering, source),
                              fr_cpu_use(lowering, target)};
    return NULL;
}

static bool only_repeats(const fr_resize_filter *filter, int64_t from, int64_t to) {
    if (filter->taps != 1 || to % from != 0) return false;
    for (int64_t i = 0; i < from; i++)
        for (int64_t k = 0, repeats = to / from; k < repeats; k++)
            if (filter->sources[i * repeats + k] != i) return false;
    return true;
}

// The innermost axis is the slowest to filter, so it comes when the image is smallest: axes that shrink go first,
// from the outside in, and then those that grow, from the inside out.
static fr_status add_filters(cpu_lowering *lowering, const fr_node *node, const fr_resize_filter *filters, bool copies,
                             fr_view source) {
    const fr_shape *output = &node->outputs[0]->shape;
    fr_order order = fr_view_order(&source);
    int rank = output->rank, axes[FR_MAX_RANK], count = 0;
    for (int i = 0; i < 2 * rank; i++) {
        int axis = order.axes[i < rank ? i : 2 * rank - 1 - i];
        if (filters[axis].taps && (output->dims[axis] > source.shape.dims[axis]) == (i >= rank)) axes[count++] = axis;
    }
    const bool widens = !copies && fr_dtype_is_integer(source.dtype);
    fr_view target;
    const bool is_bytes = ferrule_dtype_size(source.dtype) == 1;
    const ferrule_dtype computed = !widens ? source.dtype : is_bytes ? FERRULE_FLOAT32 : FERRULE_FLOAT64;
    if (widens) FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], &order, &source));
    // The first filter reads long runs of bytes itself, and so only the rows that it needs.
    if (widens && !(is_bytes && count && source.shape.dims[axes[0]] > 1 && source.strides[axes[0]] >= LONG_RUN)) {
        FR_TRY(fr_cpu_new_view(lowering, computed, &source.shape, &order, &target));
        FR_TRY(add_conversion(lowering, node, &source, &target));
        source = target;
    }
    for (int i = 0; i < count; i++) {
        fr_shape shape = source.shape;
        shape.dims[axes[i]] = output->dims[axes[i]];
        FR_TRY(i + 1 < count || widens ? fr_cpu_new_view(lowering, computed, &shape, &order, &target)
                                       : fr_cpu_ordered_output(lowering, node->outputs[0], &order, &target));
        FR_TRY(add_filter(lowering, node, &filters[axes[i]], copies, axes[i], &source, &target));
        source = target;
    }
    if (!widens) return NULL;
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], &order, &target));
    return add_conversion(lowering, node, &source, &target);
}

// Overwrites the parts of the result that a crop takes from outside the input.
static fr_status extrapolate(cpu_lowering *lowering, const fr_node *node, const fr_resize_filter *filters,
                             float value) {
    fr_view result, scalar;
    FR_TRY(fr_cpu_view(lowering, node->outputs[0], &result));
    FR_TRY(fr_cpu_scalar_view(lowering, result.dtype, value, &scalar));
    for (int axis = 0; axis < result.shape.rank; axis++) {
        const bool *outside = filters[axis].outside;
        for (int64_t start = 0, end = 0; outside && start < result.shape.dims[axis]; start = end) {
            while (end < result.shape.dims[axis] && outside[end] == outside[start]) end++;
            const fr_view part = fr_view_narrow(&result, axis, start, end - start);
            const fr_view fill = fr_view_broadcast(&scalar, &part.shape);
            if (outside[start]) FR_TRY(fr_cpu_copy(lowering, node, &fill, &part));
        }
    }
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_edge_call call;
    fr_resize resize;
    fr_resize_filter filters[FR_MAX_RANK] = {0}; // with no taps where the axis stays as it is
    FR_TRY(fr_resize_of(fr_call_from_edges(&call, node), &resize));
    bool repeats = true, changes = false, extrapolates = false;
    for (int axis = 0; axis < resize.input.rank; axis++) {
        FR_TRY(fr_resize_filter_of(&resize, axis, &lowering->work, &filters[axis]));
        extrapolates |= filters[axis].outside != NULL;
        repeats &=
            !filters[axis].outside && only_repeats(&filters[axis], resize.input.dims[axis], resize.output.dims[axis]);
        if (filters[axis].identity) filters[axis].taps = 0;
        changes |= !filters[axis].identity;
    }
    fr_view source;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &source));
    // A copy is slow where it would repeat single elements.
    int innermost = source.shape.rank ? fr_view_order(&source).axes[source.shape.rank - 1] : 0;
    const bool copies = resize.mode == FR_RESIZE_NEAREST;
    const bool has_kernel = copies ? ferrule_dtype_size(source.dtype) <= sizeof(uint64_t)
                                   : FERRULE_BIT(source.dtype) & CPU_DTYPES_OF(CPU_NUMBER_TYPES);
    if (repeats && (!has_kernel || !changes || !filters[innermost].taps)) {
        bool done;
        FR_TRY(fr_cpu_repeat(lowering, node, false, &done));
        if (done) return NULL;
    }
    if (!has_kernel) return fr_cpu_generic_step(lowering, node);
    FR_TRY(add_filters(lowering, node, filters, copies, source));
    return extrapolates ? extrapolate(lowering, node, filters, resize.extrapolation) : NULL;
}

CPU_CONVERTER(resize, FR_OPS(Resize, Upsample), CPU_NOT_STRINGS, convert);
