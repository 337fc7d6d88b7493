#include "gpu/converters/gemm.h"

#include <stdlib.h>

#include "gpu/converters/rows.h"

// With no more rows or columns than this, a matmul is memory-bound. It is then a GEMV: one reduction for each element.
#define MOST_GEMV_VECTORS 2

gpu_stack fr_gpu_stack(gpu_expression *memory, const gpu_view *view) {
    gpu_view batch = *view;
    batch.shape.rank -= 2;
    const int64_t *strides = &view->strides[batch.shape.rank], *sizes = &view->shape.dims[batch.shape.rank];
    gpu_expression *elements = fr_gpu_helper(memory->lowering, FERRULE_FLOAT32, "b, r, c",
                                             "return x(start(b) + r * strides[0] + c * strides[1]);");
    fr_gpu_map(elements, "start", &batch);
    fr_gpu_ints(elements, "strides", strides, 2);
    fr_gpu_operand(elements, "x", memory);
    return (gpu_stack){elements, sizes[0] == 1 || (sizes[1] > 1 && llabs(strides[1]) <= llabs(strides[0]))};
}

gpu_grid fr_gpu_grid(const gpu_lowering *lowering) {
    int size = lowering->traits.group_size, across = size >= 128 ? 16 : size >= 32 ? 8 : 4;
    return (gpu_grid){across, size / across};
}

void fr_gpu_define_grid(gpu_expression *anchor) {
    gpu_grid grid = fr_gpu_grid(anchor->lowering);
    fr_gpu_define_int(anchor, "ACROSS", grid.across);
    fr_gpu_define_int(anchor, "DOWN", grid.down);
}

bool fr_gpu_groups_fill(const gpu_lowering *lowering, int64_t groups) {
    return groups * lowering->traits.group_size >= lowering->traits.threads / 8;
}

static gpu_expression *gemv(gpu_lowering *lowering, const gpu_matrices *m) {
    static const char code[] =
        GPU_CODE(
        const int c = take(&row, columns), r = take(&row, rows);
        return left(row, r, j) * right(row, j, c););
    gpu_expression *terms = fr_gpu_helper(lowering, FERRULE_FLOAT32, "row, j", code);
    fr_gpu_divisor(terms, "columns", m->columns);
    fr_gpu_divisor(terms, "rows", m->rows);
    fr_gpu_operand(terms, "left", m->left.elements);
    fr_gpu_operand(terms, "right", m->right.elements);
    bool is_contiguous = m->rows > m->columns ? m->left.rows_are_contiguous : !m->right.rows_are_contiguous;
    gpu_expression *sums = fr_gpu_join_rows("thin product", FR_ADD, terms,
                                            (gpu_rows){m->batch * m->rows * m->columns, m->depth, is_contiguous});
    sums->flops *= 2;
    return m->alpha == 1 ? sums : fr_gpu_combine(FR_MUL, sums, fr_gpu_number(sums, m->alpha));
}

// A group computes a HEIGHT by WIDTH tile of the result, and each thread SIDE by SIDE of its elements. A thread's rows
// are adjacent, and its columns are ACROSS apart, so that neighbouring threads store neighbouring elements. While the
// group multiplies one slab of STEP terms from shared memory, its loads of the next slab are under way.
//
//     lefts[STEP][HEIGHT]     rights[STEP][WIDTH]     the thread of each element, for SIDE 2 and ACROSS 4
//     k0: r0 r1 r2 r3 ...     k0: c0 c1 c2 c3 ...     r0: 0 1 2 3 0 1 2 3
//     k1: r0 r1 r2 r3 ...     k1: c0 c1 c2 c3 ...     r1: 0 1 2 3 0 1 2 3
//                                                     r2: 4 5 6 7 4 5 6 7
//
// The rows of both arrays are padded against bank conflicts.
static const char tile_code[] = GPU_CODE(
    SHARED float lefts[STEP][HEIGHT + 4];
    SHARED float rights[STEP][WIDTH + 1];
    int b = GROUP_INDEX;
    const int first_row = take(&b, tiles_down) * HEIGHT, first_column = take(&b, tiles_across) * WIDTH;
    const int across = THREAD % ACROSS, down = THREAD / ACROSS;
    float sums[SIDE * SIDE];
    float next_lefts[STEP * HEIGHT / GROUP];
    float next_rights[STEP * WIDTH / GROUP];
    UNROLL for (int s = 0; s < SIDE * SIDE; s++) sums[s] = 0;
    for (int slab = 0; slab < depth + STEP; slab += STEP) {
        UNROLL for (int n = 0; n < STEP * HEIGHT / GROUP; n++) {
            const int at = n * GROUP + THREAD, r = first_row + LEFT_ROW(at), k = slab + LEFT_TERM(at);
            next_lefts[n] = r < rows && k < depth ? left(b, r, k) : 0.0f;
        }
        UNROLL for (int n = 0; n < STEP * WIDTH / GROUP; n++) {
            const int at = n * GROUP + THREAD, c = first_column + RIGHT_COLUMN(at), k = slab + RIGHT_TERM(at);
            next_rights[n] = c < columns && k < depth ? right(b, k, c) : 0.0f;
        }
        if (slab > 0) {
            UNROLL_SOME for (int k = 0; k < STEP; k++) {
                UNROLL for (int s = 0; s < SIDE * SIDE; s++)
                    sums[s] = multiply_add(lefts[k][down * SIDE + s / SIDE],
                                           rights[k][s % SIDE * ACROSS + across], sums[s]);
            }
        }
        BARRIER;
        UNROLL for (int n = 0; n < STEP * HEIGHT / GROUP; n++)
            lefts[LEFT_TERM(n * GROUP + THREAD)][LEFT_ROW(n * GROUP + THREAD)] = next_lefts[n];
        UNROLL for (int n = 0; n < STEP * WIDTH / GROUP; n++)
            rights[RIGHT_TERM(n * GROUP + THREAD)][RIGHT_COLUMN(n * GROUP + THREAD)] = next_rights[n];
        BARRIER;
    }
    UNROLL_ON_CUDA for (int s = 0; s < SIDE * SIDE; s++) {
        const int r = first_row + down * SIDE + s / SIDE, c = first_column + s % SIDE * ACROSS + across;
        own = alpha(0) * sums[s];
        if (r < rows && c < columns) store((b * rows + r) * columns + c);
    });

static int64_t count_tiles(const gpu_matrices *m, gpu_grid grid, int side) {
    return m->batch * fr_ceil_div(m->rows, grid.down * side) * fr_ceil_div(m->columns, grid.across * side);
}

static gpu_expression *tiled_gemm(gpu_lowering *lowering, const gpu_matrices *m) {
    gpu_grid grid = fr_gpu_grid(lowering);
    int side = fr_gpu_groups_fill(lowering, count_tiles(m, grid, 4)) ? 4 : 2;
    gpu_expression *y = fr_gpu_anchor(lowering, "product", FERRULE_FLOAT32, m->batch * m->rows * m->columns,
                                      count_tiles(m, grid, side), tile_code);
    y->flops = 2 * (double)y->count * (double)m->depth;
    y->matrices = fr_gpu_keep(lowering, m, sizeof *m);
    fr_gpu_define_grid(y);
    fr_gpu_define_int(y, "SIDE", side);
    fr_gpu_define_int(y, "STEP", 16);
    fr_gpu_define(y, "HEIGHT", "(DOWN * SIDE)");
    fr_gpu_define(y, "WIDTH", "(ACROSS * SIDE)");
    fr_gpu_define(y, "LEFT_ROW(at)", m->left.rows_are_contiguous ? "((at) / STEP)" : "((at) % HEIGHT)");
    fr_gpu_define(y, "LEFT_TERM(at)", m->left.rows_are_contiguous ? "((at) % STEP)" : "((at) / HEIGHT)");
    fr_gpu_define(y, "RIGHT_COLUMN(at)", m->right.rows_are_contiguous ? "((at) % WIDTH)" : "((at) / STEP)");
    fr_gpu_define(y, "RIGHT_TERM(at)", m->right.rows_are_contiguous ? "((at) / WIDTH)" : "((at) % STEP)");
    fr_gpu_divisor(y, "tiles_down", fr_ceil_div(m->rows, grid.down * side));
    fr_gpu_divisor(y, "tiles_across", fr_ceil_div(m->columns, grid.across * side));
    fr_gpu_int(y, "rows", m->rows);
    fr_gpu_int(y, "columns", m->columns);
    fr_gpu_int(y, "depth", m->depth);
    fr_gpu_operand(y, "alpha", fr_gpu_number(y, m->alpha));
    fr_gpu_operand(y, "left", m->left.elements);
    fr_gpu_operand(y, "right", m->right.elements);
    return y;
}

gpu_expression *fr_gpu_multiply(gpu_lowering *lowering, const gpu_matrices *matrices) {
    bool is_gemv = fr_min(matrices->rows, matrices->columns) <= MOST_GEMV_VECTORS;
    return is_gemv ? gemv(lowering, matrices) : tiled_gemm(lowering, matrices);
}
