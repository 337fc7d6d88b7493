#include "cpu/loop_nest.h"

#include "base/numbers.h"

static bool continues(const cpu_loop *outer, const fr_view *views, int count, int axis) {
    for (int i = 0; i < count; i++)
        if (outer->strides[i] != views[i].strides[axis] * views[0].shape.dims[axis]) return false;
    return true;
}

void fr_cpu_nest_make(cpu_loop_nest *nest, const fr_view *views, int count, const fr_order *order, uint32_t skipped) {
    nest->rank = 0;
    nest->operands = count;
    for (int position = 0; position < views[0].shape.rank; position++) {
        int axis = order ? order->axes[position] : position;
        int64_t size = views[0].shape.dims[axis];
        if (size == 1 || (skipped >> axis & 1)) continue;
        if (nest->rank == 0 || !continues(&nest->loops[nest->rank - 1], views, count, axis))
            nest->loops[nest->rank++] = (cpu_loop){.size = 1};
        cpu_loop *loop = &nest->loops[nest->rank - 1];
        loop->size *= size;
        for (int i = 0; i < count; i++) loop->strides[i] = views[i].strides[axis];
    }
}

cpu_loop fr_cpu_nest_take(cpu_loop_nest *nest, int index) {
    if (index < 0) return (cpu_loop){.size = 1};
    cpu_loop taken = nest->loops[index];
    nest->rank--;
    for (int level = index; level < nest->rank; level++) nest->loops[level] = nest->loops[level + 1];
    return taken;
}

int fr_cpu_nest_find_contiguous(const cpu_loop_nest *nest, int operand) {
    int level = nest->rank - 1;
    while (level >= 0 && nest->loops[level].strides[operand] != 1) level--;
    return level;
}

int64_t fr_cpu_nest_count(const cpu_loop_nest *nest) {
    int64_t count = 1;
    for (int level = 0; level < nest->rank; level++) count *= nest->loops[level].size;
    return count;
}

void fr_cpu_cursor_seek(cpu_cursor *cursor, const cpu_loop_nest *nest, int64_t position) {
    for (int i = 0; i < nest->operands; i++) cursor->offsets[i] = 0;
    for (int level = nest->rank - 1; level >= 0; level--) {
        const cpu_loop *loop = &nest->loops[level];
        int64_t index = position % loop->size;
        position /= loop->size;
        cursor->index[level] = index;
        for (int i = 0; i < nest->operands; i++) cursor->offsets[i] += index * loop->strides[i];
    }
}

int64_t fr_cpu_tile_count(const cpu_tiling *tiling) {
    return fr_cpu_nest_count(&tiling->outer) * fr_ceil_div(tiling->rows.size, tiling->tile_rows) *
           fr_ceil_div(tiling->columns.size, tiling->tile_columns);
}

static void measure(cpu_tile *tile, const cpu_tiling *tiling) {
    tile->rows = fr_min(tiling->tile_rows, tiling->rows.size - tile->row);
    tile->columns = fr_min(tiling->tile_columns, tiling->columns.size - tile->column);
}

void fr_cpu_tile_seek(cpu_tile *tile, const cpu_tiling *tiling, int64_t position) {
    int64_t across = fr_ceil_div(tiling->columns.size, tiling->tile_columns);
    int64_t down = fr_ceil_div(tiling->rows.size, tiling->tile_rows);
    tile->column = position % across * tiling->tile_columns;
    tile->row = position / across % down * tiling->tile_rows;
    fr_cpu_cursor_seek(&tile->cursor, &tiling->outer, position / across / down);
    measure(tile, tiling);
}

void fr_cpu_tile_next(cpu_tile *tile, const cpu_tiling *tiling) {
    if ((tile->column += tile->columns) == tiling->columns.size) {
        tile->column = 0;
        if ((tile->row += tile->rows) == tiling->rows.size) {
            tile->row = 0;
            cpu_cursor_next(&tile->cursor, &tiling->outer);
        }
    }
    measure(tile, tiling);
}
