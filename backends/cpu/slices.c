#include "cpu/slices.h"

#include "base/numbers.h"
#include "cpu/layout.h"

bool fr_cpu_slices_plan(const cpu_lowering *lowering, cpu_slices *slices, const fr_view *views, int count, int from,
                        int to) {
    slices->along = (cpu_loop){.size = fr_shape_span(&views[0].shape, from, to)};
    for (int i = 0; i < count; i++)
        if (!fr_view_merge(&views[i], from, to, &slices->along.strides[i])) return false;
    slices->interleaved = slices->along.size > 1 && slices->along.strides[0] != 1;

    cpu_tiling *tiling = &slices->tiling;
    fr_order order = fr_view_order(&views[0]);
    fr_cpu_nest_make(&tiling->outer, views, count, &order, (1U << to) - (1U << from));
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows = (cpu_loop){.size = 1};
    tiling->tile_rows = 1;
    int64_t most = fr_ceil_div(lowering->target->blocking->slice_tile_elements, slices->along.size);
    tiling->tile_columns = fr_min(tiling->columns.size, slices->interleaved ? fr_round_up(most, CPU_MAX_LANES) : most);

    const cpu_loop *inner = slices->interleaved ? &tiling->columns : &slices->along;
    for (int i = 0; i < count; i++)
        if (inner->strides[i] != 1 && (inner->size > 1 || slices->interleaved)) return false;
    return true;
}

// Whether so few long slices are interleaved that most lanes would idle, and transposing them is quicker.
static bool wastes_lanes(const cpu_slices *slices) {
    enum { MOST_SLICES = 4, LEAST_LENGTH = 48 };
    return slices->interleaved && slices->tiling.columns.size <= MOST_SLICES && slices->along.size >= LEAST_LENGTH;
}

fr_status fr_cpu_slices_views(cpu_lowering *lowering, const fr_edge *input, const fr_edge *output, int from, int to,
                              bool allow_interleaved, fr_view views[2], cpu_slices *slices) {
    FR_TRY(fr_cpu_view(lowering, input, &views[0]));
    fr_order order = fr_view_order(&views[0]);
    views[1] = views[0];
    fr_view_lay_out(&views[1], &order);
    bool suits =
        fr_cpu_slices_plan(lowering, slices, views, 2, from, to) && (allow_interleaved || !slices->interleaved);
    if (!suits) {
        FR_TRY(fr_cpu_dense_view(lowering, input, NULL, &views[0]));
    } else if (to - from == 1 && wastes_lanes(slices)) {
        order = fr_order_axis_last(views[0].shape.rank, from);
        FR_TRY(fr_cpu_dense_view(lowering, input, &order, &views[0]));
    }
    // An output inside a Concat's result has gaps, which could break up a slice that spans several axes.
    if (suits && to - from == 1 && !slices->interleaved)
        FR_TRY(fr_cpu_ordered_output(lowering, output, &order, &views[1]));
    else
        FR_TRY(fr_cpu_output(lowering, output, suits ? &order : NULL, &views[1]));
    if (fr_cpu_slices_plan(lowering, slices, views, 2, from, to)) return NULL;
    return fr_error(FERRULE_INTERNAL_ERROR, "the result's layout does not follow the input's");
}

void fr_cpu_slices_run(const cpu_slices *slices, const cpu_context *context, int64_t element_cost, cpu_range_fn range,
                       const void *params) {
    int64_t cost = element_cost * fr_max(slices->along.size, slices->interleaved ? 1 : CPU_MAX_LANES) *
                   slices->tiling.tile_columns;
    fr_cpu_parallel(context, fr_cpu_tile_count(&slices->tiling), cost, range, params);
}
