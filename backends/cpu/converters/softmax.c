// Softmax and LogSoftmax.
#include "cpu/kernels/softmax.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/slices.h"
#include "ops/parameters.h"
#include "ops/rules.h"

typedef struct softmax_step {
    void (*kernel)(const cpu_softmax_slices *slices);
    cpu_ref source, target;
    cpu_slices slices;
    bool is_log;
} softmax_step;

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const softmax_step *step = params;
    const cpu_tiling *tiling = &step->slices.tiling;
    const int64_t *strides = step->slices.interleaved ? step->slices.along.strides : tiling->columns.strides;
    const float *source = cpu_at(context, step->source);
    float *target = cpu_at(context, step->target);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling))
        step->kernel(&(cpu_softmax_slices){source + cpu_tile_offset(&tile, tiling, 0),
                                           target + cpu_tile_offset(&tile, tiling, 1), tile.columns,
                                           step->slices.along.size, strides[0], strides[1], step->is_log});
}

static fr_status run(const void *params, const cpu_context *context) {
    enum { ELEMENT_COST = 6 }; // see fr_cpu_parallel
    fr_cpu_slices_run(&((const softmax_step *)params)->slices, context, ELEMENT_COST, run_tiles, params);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    int first = 0, end = 0;
    FR_TRY(fr_softmax_axes_of(node, node->inputs[0]->shape.rank, &first, &end));
    fr_view views[2];
    cpu_slices slices;
    FR_TRY(fr_cpu_slices_views(lowering, node->inputs[0], node->outputs[0], first, end, true, views, &slices));

    softmax_step *step = fr_cpu_add_node_step(lowering, node, "softmax", run, sizeof *step);
    FR_NEED(step);
    const cpu_softmax_kernels *kernels = lowering->target->isa.softmax;
    step->kernel = slices.interleaved ? kernels->interleaved : kernels->contiguous;
    step->source = fr_cpu_use(lowering, &views[0]);
    step->target = fr_cpu_use(lowering, &views[1]);
    step->slices = slices;
    fr_cpu_follow_tiles(lowering, &step->slices.tiling, (const fr_view *[]){NULL, &views[1]});
    step->is_log = fr_node_is(node, OP_LogSoftmax);
    return NULL;
}

CPU_CONVERTER(softmax, FR_OPS(Softmax, LogSoftmax), CPU_FLOATS, convert);
