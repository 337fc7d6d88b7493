// CumSum.
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "graph/element.h"
#include "ops/rules.h"

// The slices that are summed together: where they are interleaved, and where they are not.
#define TILE_SLICES 16
#define STRIDED_TILE_SLICES 4

typedef struct cumsum_step {
    cpu_ref source, target;
    cpu_tiling tiling; // each column is one slice
    cpu_loop along;
    ferrule_dtype dtype;
    bool exclusive;
} cumsum_step;

// Floats are summed as doubles. Models use CumSum for phases and positions, which must not drift along a long axis.
static inline __attribute__((always_inline)) void sum_tile(const cumsum_step *step, const cpu_context *context,
                                                           const cpu_tile *tile, ferrule_dtype dtype) {
    const void *source = cpu_at(context, step->source);
    void *target = cpu_at(context, step->target);
    const cpu_loop along = step->along, across = step->tiling.columns;
    int64_t from = cpu_tile_offset(tile, &step->tiling, 0), to = cpu_tile_offset(tile, &step->tiling, 1);
    double floats[TILE_SLICES] = {0};
    uint64_t integers[TILE_SLICES] = {0};
    for (int64_t i = 0; i < along.size; i++, from += along.strides[0], to += along.strides[1]) {
        for (int64_t slice = 0; slice < tile->columns; slice++) {
            int64_t in = from + slice * across.strides[0], out = to + slice * across.strides[1];
            if (dtype == FERRULE_FLOAT32) {
                double before = floats[slice];
                floats[slice] += ((const float *)source)[in];
                ((float *)target)[out] = (float)(step->exclusive ? before : floats[slice]);
                continue;
            }
            uint64_t term = dtype == FERRULE_INT64 ? ((const uint64_t *)source)[in] : ((const uint32_t *)source)[in];
            uint64_t total = step->exclusive ? integers[slice] : integers[slice] + term;
            integers[slice] += term;
            if (dtype == FERRULE_INT64)
                ((uint64_t *)target)[out] = total;
            else
                ((uint32_t *)target)[out] = (uint32_t)total;
        }
    }
}

static void sum_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const cumsum_step *step = params;
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling)) {
        switch (step->dtype) {
        case FERRULE_FLOAT32: sum_tile(step, context, &tile, FERRULE_FLOAT32); break;
        case FERRULE_INT64: sum_tile(step, context, &tile, FERRULE_INT64); break;
        default: sum_tile(step, context, &tile, FERRULE_INT32); break;
        }
    }
}

static fr_status run_cumsum(const void *params, const cpu_context *context) {
    const cumsum_step *step = params;
    enum { ELEMENT_COST = 8 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling),
                    ELEMENT_COST * step->along.size * step->tiling.tile_columns, sum_tiles, step);
    return NULL;
}

static fr_status convert_cumsum(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_tensor *given = fr_edge_tensor(node->inputs[1]);
    if (!given || fr_shape_count(&given->shape) != 1) return fr_cpu_generic_step(lowering, node);
    int axis = 0;
    fr_view views[2];
    FR_TRY(fr_node_context(fr_axis_resolve(fr_get_int(given, 0), node->inputs[0]->shape.rank, &axis), node));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &views[0]));
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &views[0], &views[1]));
    cumsum_step *step = fr_cpu_add_node_step(lowering, node, "running_sum", run_cumsum, sizeof *step);
    FR_NEED(step);
    step->along.size = views[0].shape.dims[axis];
    bool reverse = ferrule_node_int(node, "reverse", 0);
    for (int i = 0; i < 2; i++) {
        if (reverse) views[i].offset += (step->along.size - 1) * views[i].strides[axis];
        step->along.strides[i] = reverse ? -views[i].strides[axis] : views[i].strides[axis];
    }
    step->source = fr_cpu_use(lowering, &views[0]);
    step->target = fr_cpu_use(lowering, &views[1]);
    step->dtype = views[0].dtype;
    step->exclusive = ferrule_node_int(node, "exclusive", 0);
    cpu_tiling *tiling = &step->tiling;
    fr_order order = fr_view_order(&views[0]);
    fr_cpu_nest_make(&tiling->outer, views, 2, &order, 1U << axis);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows.size = tiling->tile_rows = 1;
    tiling->tile_columns =
        fr_min(tiling->columns.size, tiling->columns.strides[0] == 1 ? TILE_SLICES : STRIDED_TILE_SLICES);
    return NULL;
}

CPU_CONVERTER(cumsum, FR_OPS(CumSum), CPU_FLOATS | FR_INDICES, convert_cumsum);
