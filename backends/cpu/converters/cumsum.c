// CumSum and CumProd.
#include "cpu/converters/converters.h"
#include "cpu/kernels/scan.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "graph/element.h"
#include "ops/rules.h"

// Threads share interleaved slices only in runs of this many bytes. In shorter ones, they would prefetch each other's.
#define SHARED_RUN_BYTES 1024

typedef struct scan_step {
    cpu_ref source, target;
    cpu_tiling tiling; // each column is one slice
    cpu_scan scan;
    int64_t size; // of an element
} scan_step;

static void scan_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const scan_step *step = params;
    cpu_scan scan = step->scan;
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling)) {
        scan.source =
            (const char *)cpu_at(context, step->source) + cpu_tile_offset(&tile, &step->tiling, 0) * step->size;
        scan.target = (char *)cpu_at(context, step->target) + cpu_tile_offset(&tile, &step->tiling, 1) * step->size;
        scan.count = tile.columns;
        context->target->isa.scan->scan(&scan);
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const scan_step *step = params;
    enum { ELEMENT_COST = 4 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling),
                    ELEMENT_COST * step->scan.length * step->tiling.tile_columns, scan_tiles, step);
    return NULL;
}

static void plan_tiles(const cpu_lowering *lowering, const fr_view views[2], int axis, scan_step *step) {
    cpu_tiling *tiling = &step->tiling;
    fr_order order = fr_view_order(&views[0]);
    fr_cpu_nest_make(&tiling->outer, views, 2, &order, 1U << axis);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows.size = tiling->tile_rows = 1;
    int64_t most = fr_round_up(fr_ceil_div(lowering->target->blocking->slice_tile_elements, step->scan.length), 4);
    if (tiling->columns.strides[0] == 1)
        most = fr_max(most, lowering->threads > 1 ? SHARED_RUN_BYTES / step->size : CPU_SCAN_SLICES);
    tiling->tile_columns = fr_min(tiling->columns.size, fr_min(most, CPU_SCAN_SLICES));
    for (int i = 0; i < 2; i++) step->scan.across[i] = tiling->columns.strides[i];
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_tensor *given = fr_edge_tensor(node->inputs[1]);
    if (!given || fr_shape_count(&given->shape) != 1) return fr_cpu_generic_step(lowering, node);
    int axis = 0;
    fr_view views[2];
    FR_TRY(fr_node_context(fr_axis_resolve(fr_get_int(given, 0), node->inputs[0]->shape.rank, &axis), node));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &views[0]));
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &views[0], &views[1]));
    const bool multiplies = fr_node_is(node, OP_CumProd), reverse = ferrule_node_int(node, "reverse", 0);
    scan_step *step =
        fr_cpu_add_node_step(lowering, node, multiplies ? "running_product" : "running_sum", run, sizeof *step);
    FR_NEED(step);
    step->scan = (cpu_scan){.dtype = views[0].dtype,
                            .length = views[0].shape.dims[axis],
                            .multiplies = multiplies,
                            .exclusive = ferrule_node_int(node, "exclusive", 0)};
    step->size = (int64_t)ferrule_dtype_size(views[0].dtype);
    for (int i = 0; i < 2; i++) {
        if (reverse) views[i].offset += (step->scan.length - 1) * views[i].strides[axis];
        step->scan.along[i] = reverse ? -views[i].strides[axis] : views[i].strides[axis];
    }
    step->source = fr_cpu_use(lowering, &views[0]);
    step->target = fr_cpu_use(lowering, &views[1]);
    plan_tiles(lowering, views, axis, step);
    return NULL;
}

CPU_CONVERTER(cumsum, FR_OPS(CumSum, CumProd), FR_NUMBERS, convert);
