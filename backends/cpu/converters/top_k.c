// TopK.
#include "cpu/kernels/top_k.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "ops/rules.h"

enum { SOURCE, VALUES, INDICES };

typedef struct top_step {
    cpu_ref refs[3];
    cpu_tiling tiling; // each column is one slice
    cpu_top_k slices;
    const cpu_thread_scratch *scratch;
} top_step;

static void select_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const top_step *step = params;
    const int64_t size = (int64_t)ferrule_dtype_size(step->slices.dtype);
    cpu_top_k slices = step->slices;
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling)) {
        const int64_t from = cpu_tile_offset(&tile, &step->tiling, SOURCE),
                      to = cpu_tile_offset(&tile, &step->tiling, VALUES);
        slices.source = (const char *)cpu_at(context, step->refs[SOURCE]) + from * size;
        slices.values = (char *)cpu_at(context, step->refs[VALUES]) + to * size;
        slices.indices = (int64_t *)cpu_at(context, step->refs[INDICES]) + to;
        slices.count = tile.columns;
        context->target->isa.top_k->select(&slices, cpu_scratch_at(context, step->scratch, thread));
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const top_step *step = params;
    enum { ELEMENT_COST = 2, RESULT_COST = 100 }; // see fr_cpu_parallel
    const int64_t slice_cost = ELEMENT_COST * step->slices.length + RESULT_COST * step->slices.k;
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), step->tiling.tile_columns * slice_cost, select_tiles,
                    step);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *x = node->inputs[0], *values = node->outputs[0], *indices = fr_node_output(node, 1);
    const fr_shape *shape = values ? &values->shape : &indices->shape;
    int axis = 0;
    FR_TRY(fr_node_axis(node, -1, x->shape.rank, &axis));
    const int64_t length = x->shape.dims[axis], k = shape->dims[axis];
    if (length > UINT32_MAX) return fr_cpu_generic_step(lowering, node);
    const fr_order order = fr_order_axis_last(shape->rank, axis);
    fr_view views[3];
    FR_TRY(fr_cpu_view(lowering, x, &views[SOURCE]));
    if (length > 1 && views[SOURCE].strides[axis] != 1) FR_TRY(fr_cpu_dense_view(lowering, x, &order, &views[SOURCE]));
    FR_TRY(fr_cpu_new_view(lowering, x->type.dtype, shape, &order, &views[VALUES]));
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_INT64, shape, &order, &views[INDICES]));
    if (values) fr_cpu_bind(lowering, values, &views[VALUES]);
    if (indices) fr_cpu_bind(lowering, indices, &views[INDICES]);

    top_step *step = fr_cpu_add_node_step(lowering, node, "top_k", run, sizeof *step);
    FR_NEED(step);
    for (int i = 0; i < 3; i++) step->refs[i] = fr_cpu_use(lowering, &views[i]);
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, 2, NULL, 1U << axis);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows.size = tiling->tile_rows = 1;
    tiling->tile_columns =
        fr_min(tiling->columns.size, fr_ceil_div(lowering->target->blocking->slice_tile_elements, length));
    step->slices = (cpu_top_k){.dtype = x->type.dtype,
                               .length = length,
                               .k = k,
                               .source_stride = tiling->columns.strides[SOURCE],
                               .result_stride = tiling->columns.strides[VALUES],
                               .largest = ferrule_node_int(node, "largest", 1)};
    return fr_cpu_thread_scratch(lowering, lowering->target->isa.top_k->scratch_bytes(length, k), &step->scratch);
}

CPU_CONVERTER(top_k, FR_OPS(TopK), FR_NUMBERS, convert);
