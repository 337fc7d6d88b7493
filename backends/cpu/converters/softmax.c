// Softmax, LogSoftmax, Hardmax and LpNormalization.
#include "cpu/kernels/softmax.h"

#include <math.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/kernels/reduce.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/slices.h"
#include "ops/parameters.h"
#include "ops/rules.h"

// The slices whose maxima Hardmax finds in one call.
#define HARDMAX_SLICES 256

typedef struct softmax_step {
    cpu_ref source, target;
    cpu_slices slices;
    cpu_softmax_kind kind;
    ferrule_dtype dtype;
    bool is_hard;
} softmax_step;

static double element_of(const cpu_softmax_slices *slices, int64_t at) {
    return slices->dtype == FERRULE_FLOAT32 ? ((const float *)slices->source)[at]
                                            : ((const double *)slices->source)[at];
}

// ArgMax prefers a NaN, but Hardmax passes over any that is not the slice's first element.
static int64_t greatest_number(const cpu_softmax_slices *slices, int64_t slice, int64_t found) {
    const int64_t step = slices->interleaved ? slices->source_stride : 1;
    const int64_t start = slices->interleaved ? slice : slice * slices->source_stride;
    if (!isnan(element_of(slices, start + found * step))) return found;
    found = 0;
    for (int64_t i = 1; i < slices->length; i++)
        if (element_of(slices, start + i * step) > element_of(slices, start + found * step)) found = i;
    return found;
}

static void hardmax(const cpu_reduce_kernels *kernels, const cpu_softmax_slices *slices) {
    const int64_t size = (int64_t)ferrule_dtype_size(slices->dtype), stride = slices->target_stride;
    const bool interleaved = slices->interleaved;
    int64_t runs = interleaved ? slices->length : slices->count, run = interleaved ? slices->count : slices->length;
    if (stride == run) {
        run *= runs;
        runs = 1;
    }
    for (int64_t i = 0; i < runs; i++) memset((char *)slices->target + i * stride * size, 0, (size_t)(run * size));
    for (int64_t first = 0; first < slices->count; first += HARDMAX_SLICES) {
        const char *source = (const char *)slices->source + first * (interleaved ? 1 : slices->source_stride) * size;
        const cpu_reduced_slices some = {
            CPU_MAX,        slices->dtype,         source,     fr_min(HARDMAX_SLICES, slices->count - first),
            slices->length, slices->source_stride, interleaved};
        int64_t found[HARDMAX_SLICES];
        kernels->arg_extreme(&some, false, found);
        for (int64_t slice = first; slice < first + some.count; slice++) {
            const int64_t index = greatest_number(slices, slice, found[slice - first]);
            const int64_t at = interleaved ? index * stride + slice : slice * stride + index;
            if (slices->dtype == FERRULE_FLOAT32)
                ((float *)slices->target)[at] = 1;
            else
                ((double *)slices->target)[at] = 1;
        }
    }
}

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const softmax_step *step = params;
    const cpu_tiling *tiling = &step->slices.tiling;
    const int64_t *strides = step->slices.interleaved ? step->slices.along.strides : tiling->columns.strides;
    const int64_t size = (int64_t)ferrule_dtype_size(step->dtype);
    cpu_softmax_slices slices = {step->kind,
                                 step->dtype,
                                 .length = step->slices.along.size,
                                 .source_stride = strides[0],
                                 .target_stride = strides[1],
                                 .interleaved = step->slices.interleaved};
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        slices.source = (const char *)cpu_at(context, step->source) + cpu_tile_offset(&tile, tiling, 0) * size;
        slices.target = (char *)cpu_at(context, step->target) + cpu_tile_offset(&tile, tiling, 1) * size;
        slices.count = tile.columns;
        if (step->is_hard)
            hardmax(context->target->isa.reduce, &slices);
        else
            context->target->isa.softmax->slices(&slices);
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    enum { ELEMENT_COST = 6 }; // see fr_cpu_parallel
    const softmax_step *step = params;
    fr_cpu_slices_run(&step->slices, context, step->dtype == FERRULE_FLOAT32 ? ELEMENT_COST : 3 * ELEMENT_COST,
                      run_tiles, params);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    int first = 0, end = 0;
    FR_TRY(fr_softmax_axes_of(node, node->inputs[0]->shape.rank, &first, &end));
    fr_view views[2];
    cpu_slices slices;
    FR_TRY(fr_cpu_slices_views(lowering, node->inputs[0], node->outputs[0], first, end, true, views, &slices));

    const bool is_hard = fr_node_is(node, OP_Hardmax), is_norm = fr_node_is(node, OP_LpNormalization);
    softmax_step *step = fr_cpu_add_node_step(lowering, node,
                                              is_hard   ? "hardmax"
                                              : is_norm ? "lp_norm"
                                                        : "softmax",
                                              run, sizeof *step);
    FR_NEED(step);
    *step = (softmax_step){fr_cpu_use(lowering, &views[0]),
                           fr_cpu_use(lowering, &views[1]),
                           slices,
                           fr_node_is(node, OP_LogSoftmax) ? CPU_LOG_SOFTMAX : CPU_SOFTMAX,
                           views[0].dtype,
                           is_hard};
    if (is_norm) step->kind = ferrule_node_int(node, "p", 2) == 2 ? CPU_UNIT_L2 : CPU_UNIT_L1;
    fr_cpu_follow_tiles(lowering, &step->slices.tiling, (const fr_view *[]){NULL, &views[1]});
    return NULL;
}

CPU_CONVERTER(softmax, FR_OPS(Softmax, LogSoftmax, Hardmax, LpNormalization), FR_FLOATS, convert);
