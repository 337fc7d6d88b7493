#include "cpu/lines.h"

#include "base/numbers.h"
#include "cpu/layout.h"

#define TILE_ELEMENTS 2048

bool fr_cpu_lines_plan(cpu_lines *lines, const fr_view *views, int count, int from, int to) {
    lines->along = (cpu_loop){.size = fr_shape_span(&views[0].shape, from, to)};
    for (int i = 0; i < count; i++)
        if (!fr_view_merge(&views[i], from, to, &lines->along.strides[i])) return false;
    lines->side_by_side = lines->along.size > 1 && lines->along.strides[0] != 1;

    cpu_tiling *tiling = &lines->tiling;
    fr_order order = fr_view_order(&views[0]);
    fr_cpu_nest_make(&tiling->outer, views, count, &order, (1U << to) - (1U << from));
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows = (cpu_loop){.size = 1};
    tiling->tile_rows = 1;
    int64_t most = fr_ceil_div(TILE_ELEMENTS, lines->along.size);
    tiling->tile_columns = fr_min(tiling->columns.size, lines->side_by_side ? fr_round_up(most, 16) : most);

    const cpu_loop *inner = lines->side_by_side ? &tiling->columns : &lines->along;
    for (int i = 0; i < count; i++)
        if (inner->strides[i] != 1 && (inner->size > 1 || lines->side_by_side)) return false;
    return true;
}

fr_status fr_cpu_lines_through(cpu_lowering *lowering, const fr_edge *input, const fr_edge *output, int from, int to,
                               bool allow_side_by_side, fr_view views[2], cpu_lines *lines) {
    FR_TRY(fr_cpu_view(lowering, input, &views[0]));
    fr_order order = fr_view_order(&views[0]);
    views[1] = views[0];
    fr_view_lay_out(&views[1], &order);
    bool suits = fr_cpu_lines_plan(lines, views, 2, from, to) && (allow_side_by_side || !lines->side_by_side);
    if (!suits) FR_TRY(fr_cpu_dense_view(lowering, input, NULL, &views[0]));
    // Gaps, which a place in a Concat's result has, could split lines that span several axes.
    if (suits && to - from == 1 && !lines->side_by_side)
        FR_TRY(fr_cpu_ordered_output(lowering, output, &order, &views[1]));
    else
        FR_TRY(fr_cpu_output(lowering, output, suits ? &order : NULL, &views[1]));
    if (fr_cpu_lines_plan(lines, views, 2, from, to)) return NULL;
    return fr_error(FERRULE_INTERNAL_ERROR, "the result's layout does not follow the input's");
}

void fr_cpu_lines_run(const cpu_lines *lines, const cpu_context *context, int64_t element_cost, cpu_range_fn range,
                      const void *params) {
    int64_t cost = element_cost * fr_max(lines->along.size, lines->side_by_side ? 1 : 16) * lines->tiling.tile_columns;
    fr_cpu_parallel(context, fr_cpu_tile_count(&lines->tiling), cost, range, params);
}
