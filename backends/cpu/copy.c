// The step that copies between two views.
#include "cpu/kernels/copy.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "cpu/live_rows.h"
#include "cpu/loop_nest.h"
#include "cpu/lowering.h"

enum { TARGET, SOURCE };

typedef struct copy_step {
    cpu_ref source, target;
    int64_t element_size;
    cpu_tiling tiling;
} copy_step;

static void copy_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const copy_step *step = params;
    const cpu_tiling *tiling = &step->tiling;
    cpu_plane plane = {.element_size = step->element_size,
                       .source_row = tiling->rows.strides[SOURCE],
                       .source_column = tiling->columns.strides[SOURCE],
                       .target_row = tiling->rows.strides[TARGET],
                       .target_column = tiling->columns.strides[TARGET]};
    const char *source = cpu_at(context, step->source);
    char *target = cpu_at(context, step->target);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        plane.rows = tile.rows;
        plane.columns = tile.columns;
        plane.source = source + cpu_tile_offset(&tile, tiling, SOURCE) * step->element_size;
        plane.target = target + cpu_tile_offset(&tile, tiling, TARGET) * step->element_size;
        context->target->isa.copy->plane(&plane);
    }
}

static fr_status run_copy(const void *params, const cpu_context *context) {
    const copy_step *step = params;
    const cpu_tiling *tiling = &step->tiling;
    int64_t bytes = tiling->tile_rows * tiling->tile_columns * step->element_size;
    fr_cpu_parallel(context, fr_cpu_tile_count(tiling), fr_max(2 * bytes / (int64_t)sizeof(float), 1), copy_tiles,
                    step);
    return NULL;
}

// A tile's columns follow the target's innermost axis. If the source is contiguous along another axis, the rows follow
// that one, and the kernel transposes.
static void plan_tiles(cpu_tiling *tiling, const cpu_blocking *blocking, const fr_view *source, const fr_view *target) {
    // The tuning counts floats. Narrower elements get tiles of as many bytes.
    const int64_t per_float = fr_max((int64_t)(sizeof(float) / ferrule_dtype_size(target->dtype)), 1);
    const int64_t tile_elements = blocking->copy.tile_elements * per_float;
    fr_order order = fr_view_order(target);
    fr_cpu_nest_make(&tiling->outer, (fr_view[]){[TARGET] = *target, [SOURCE] = *source}, 2, &order, 0);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    int64_t along = tiling->columns.strides[SOURCE], widest = tile_elements;
    int across = along == 0 || along == 1 ? -1 : fr_cpu_nest_find_contiguous(&tiling->outer, SOURCE);
    const cpu_loop *loops = tiling->outer.loops;
    // Taking every other element of several rows is faster than pulling each short row apart.
    if (across >= 0 && along == 2 && loops[across].size * tiling->columns.size < blocking->copy.min_plane) across = -1;
    int chosen = across < 0 ? tiling->outer.rank - 1 : across;
    // A tiny plane takes longer to set up than to copy, so a much longer loop becomes its rows if there is one.
    enum { MUCH_LONGER = 4 };
    int64_t least = across < 0 ? blocking->copy.min_plane * per_float : blocking->copy.min_transposed_plane;
    for (int level = tiling->outer.rank - 1; level >= 0 && loops[chosen].size * tiling->columns.size < least; level--)
        if (loops[level].size > MUCH_LONGER * loops[chosen].size) chosen = level;
    tiling->rows = fr_cpu_nest_take(&tiling->outer, chosen);
    if (across >= 0) widest /= fr_round_up(fr_min(tiling->rows.size, blocking->copy.transposed_rows), CPU_MAX_LANES);
    tiling->tile_columns = fr_min(tiling->columns.size, widest / CPU_MAX_LANES * CPU_MAX_LANES);
    // A tile of strided rows and columns is read once for each column, so all that it spans should stay in the cache.
    int64_t span = across >= 0 && chosen != across ? fr_min(llabs(tiling->rows.strides[SOURCE]), least) : 0;
    int64_t rows = tile_elements / fr_max(tiling->tile_columns, span);
    tiling->tile_rows = fr_min(tiling->rows.size, rows > CPU_MAX_LANES ? rows / CPU_MAX_LANES * CPU_MAX_LANES : rows);
}

fr_status fr_cpu_copy(cpu_lowering *lowering, const fr_node *node, const fr_view *source, const fr_view *target) {
    int64_t count = fr_shape_count(&target->shape), size = (int64_t)ferrule_dtype_size(target->dtype);
    if (count == 0) return NULL;
    copy_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){.node = node,
                                                                 .kind = "copy",
                                                                 .run = run_copy,
                                                                 .params_size = sizeof *step,
                                                                 .bytes = 2.0 * (double)(count * size)});
    FR_NEED(step);
    step->source = fr_cpu_use(lowering, source);
    step->target = fr_cpu_use(lowering, target);
    step->element_size = size;
    plan_tiles(&step->tiling, lowering->target->blocking, source, target);
    fr_cpu_follow_tiles(lowering, &step->tiling, (const fr_view *[]){[TARGET] = target, [SOURCE] = NULL});
    return NULL;
}
