// Loop nests: one walk over several views of one shape, with as few axes as their strides allow.
#ifndef CPU_LOOP_NEST_H
#define CPU_LOOP_NEST_H

#include "graph/view.h"

#define CPU_MAX_OPERANDS 10

typedef struct cpu_loop {
    int64_t size;
    int64_t strides[CPU_MAX_OPERANDS];
} cpu_loop;

// The outermost loop comes first.
typedef struct cpu_loop_nest {
    int rank, operands;
    cpu_loop loops[FR_MAX_RANK];
} cpu_loop_nest;

// Loops over the first view's axes in `order`, leaving out those with a bit in `skipped`. Axes of size 1 are
// dropped, and neighbours that every view can walk as one are merged.
void fr_cpu_nest_make(cpu_loop_nest *nest, const fr_view *views, int count, const fr_order *order, uint32_t skipped);
// Removes a loop from the nest and returns it. An index below 0 gives a loop of one iteration.
cpu_loop fr_cpu_nest_take(cpu_loop_nest *nest, int index);
// The innermost loop along which an operand is contiguous, or -1.
int fr_cpu_nest_find_contiguous(const cpu_loop_nest *nest, int operand);
// The total number of iterations.
int64_t fr_cpu_nest_count(const cpu_loop_nest *nest);

static inline cpu_loop cpu_nest_take_innermost(cpu_loop_nest *nest) {
    return fr_cpu_nest_take(nest, nest->rank - 1);
}

// A position in a nest, with each operand's offset there.
typedef struct cpu_cursor {
    int64_t index[FR_MAX_RANK];
    int64_t offsets[CPU_MAX_OPERANDS];
} cpu_cursor;

void fr_cpu_cursor_seek(cpu_cursor *cursor, const cpu_loop_nest *nest, int64_t position);

static inline void cpu_cursor_next(cpu_cursor *cursor, const cpu_loop_nest *nest) {
    for (int level = nest->rank - 1; level >= 0; level--) {
        const cpu_loop *loop = &nest->loops[level];
        bool wraps = ++cursor->index[level] == loop->size;
        int64_t move = wraps ? 1 - loop->size : 1;
        for (int i = 0; i < nest->operands; i++) cursor->offsets[i] += move * loop->strides[i];
        if (!wraps) return;
        cursor->index[level] = 0;
    }
}

// A nest whose two innermost loops, rows and columns, are cut into tiles.
typedef struct cpu_tiling {
    cpu_loop_nest outer;
    cpu_loop rows, columns;
    int64_t tile_rows, tile_columns;
} cpu_tiling;

typedef struct cpu_tile {
    int64_t row, column, rows, columns;
    cpu_cursor cursor;
} cpu_tile;

int64_t fr_cpu_tile_count(const cpu_tiling *tiling);
void fr_cpu_tile_seek(cpu_tile *tile, const cpu_tiling *tiling, int64_t position);
void fr_cpu_tile_next(cpu_tile *tile, const cpu_tiling *tiling);

static inline int64_t cpu_tile_offset(const cpu_tile *tile, const cpu_tiling *tiling, int operand) {
    return tile->cursor.offsets[operand] + tile->row * tiling->rows.strides[operand] +
           tile->column * tiling->columns.strides[operand];
}

#endif
