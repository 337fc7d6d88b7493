#include "cpu/typed_product_step.h"

#include "base/numbers.h"
#include "cpu/weight_pieces.h"

static cpu_typed_matrix matrix_at(const product_step *step, const cpu_context *context, const cpu_tile *tile,
                                  int operand) {
    char *first = cpu_at(context, step->refs[operand]);
    const cpu_tiling *tiling = &step->tiling;
    return (cpu_typed_matrix){first ? first + cpu_tile_offset(tile, tiling, operand) * step->size : NULL,
                              tiling->rows.strides[operand] * step->size,
                              tiling->columns.strides[operand] * step->size};
}

static cpu_typed_matrix moved(cpu_typed_matrix matrix, int64_t rows, int64_t columns) {
    if (matrix.first) matrix.first += rows * matrix.row_bytes + columns * matrix.column_bytes;
    return matrix;
}

static int64_t panel_row_bytes(const product_step *step, int64_t columns) {
    return ((columns + step->lanes - 1) & -step->lanes) * step->size;
}

static void multiply_tile(const product_step *step, const cpu_context *context, const cpu_tile *tile, char *scratch) {
    cpu_typed_matrix a = matrix_at(step, context, tile, LEFT), b = matrix_at(step, context, tile, RIGHT);
    const cpu_typed_matrix c = matrix_at(step, context, tile, RESULT), addend = matrix_at(step, context, tile, ADDEND);
    a.column_bytes = step->left_k * step->size;
    b.row_bytes = step->right_k * step->size;
    cpu_typed_gemm gemm = step->gemm;
    gemm.M = tile->rows;
    const int64_t end = step->gemm.K - (gemm.words == CPU_QUADS ? CPU_ZERO_TERMS : 0);
    for (int64_t k = 0; k < step->gemm.K; k += gemm.K, gemm.beta = 1) {
        gemm.K = fr_min(step->block_k, (k < end ? end : step->gemm.K) - k);
        if (k == end) gemm.words = CPU_PLAIN_WORDS;
        gemm.a = moved(a, 0, k);
        if (step->left_row_bytes) {
            char *block = scratch + step->block_k * step->panel_width * step->size;
            step->kernels->pack(step->size, gemm.a, gemm.M, gemm.K, block, step->left_row_bytes);
            gemm.a = (cpu_typed_matrix){block, step->left_row_bytes, step->size};
        }
        for (int64_t n = 0; n < tile->columns; n += step->panel_width) {
            gemm.N = fr_min(step->panel_width, tile->columns - n);
            gemm.b = moved(b, k, n);
            gemm.c = moved(c, 0, n);
            gemm.addend = k ? gemm.c : moved(addend, 0, n);
            const int64_t row_bytes = panel_row_bytes(step, gemm.N);
            if (step->panels) {
                const int64_t at = (tile->column + n) * step->gemm.K * step->size + k * row_bytes;
                gemm.b = (cpu_typed_matrix){(char *)step->panels + at, row_bytes};
            } else if (!step->reads_in_place || row_bytes != gemm.N * step->size) {
                step->kernels->pack(step->size, gemm.b, gemm.K, gemm.N, scratch, row_bytes);
                gemm.b = (cpu_typed_matrix){scratch, row_bytes};
            }
            step->kernels->panel(&gemm);
        }
    }
}

static void dot_tile(const product_step *step, const cpu_context *context, const cpu_tile *tile) {
    cpu_typed_gemm gemm = step->gemm;
    cpu_typed_matrix *const operands[OPERANDS] = {&gemm.a, &gemm.b, &gemm.c, &gemm.addend};
    gemm.M = tile->columns;
    for (int64_t row = 0; row < tile->rows; row++) {
        for (int i = 0; i < OPERANDS; i++) {
            const cpu_typed_matrix matrix = moved(matrix_at(step, context, tile, i), row, 0);
            *operands[i] = (cpu_typed_matrix){matrix.first, matrix.column_bytes};
        }
        step->kernels->dots(&gemm);
    }
}

static void small_tile(const product_step *step, const cpu_context *context, const cpu_tile *tile) {
    cpu_typed_gemm gemm = step->gemm;
    cpu_typed_matrix *const operands[OPERANDS] = {&gemm.a, &gemm.b, &gemm.c, &gemm.addend};
    for (int i = 0; i < OPERANDS; i++) {
        *operands[i] = matrix_at(step, context, tile, i);
        operands[i]->matrix_bytes = operands[i]->column_bytes;
    }
    gemm.M = tile->rows;
    gemm.a.column_bytes = step->left_k * step->size;
    gemm.b.row_bytes = step->right_k * step->size;
    if (step->method == SMALL) {
        step->kernels->small(&gemm, tile->columns);
        return;
    }
    const int64_t whole = tile->columns / step->lanes;
    gemm.N = step->lanes;
    gemm.b.matrix_bytes = gemm.c.matrix_bytes = step->lanes * step->size;
    step->kernels->small(&gemm, whole);
    gemm.N = tile->columns - whole * step->lanes;
    gemm.b.first += whole * gemm.b.matrix_bytes;
    gemm.c.first += whole * gemm.c.matrix_bytes;
    if (gemm.N) step->kernels->small(&gemm, 1);
}

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const product_step *step = params;
    char *scratch = step->scratch ? cpu_scratch_at(context, step->scratch, thread) : NULL;
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling)) {
        switch (step->method) {
        case PANELS: multiply_tile(step, context, &tile, scratch); break;
        case DOTS: dot_tile(step, context, &tile); break;
        case SMALL:
        case FEW_ROWS: small_tile(step, context, &tile); break;
        }
    }
}

fr_status fr_cpu_run_typed_product(const void *params, const cpu_context *context) {
    enum { TILE_COST = 200 }; // see fr_cpu_parallel
    const product_step *step = params;
    const int64_t M = step->tiling.tile_rows, N = step->tiling.tile_columns, K = step->gemm.K;
    const int64_t elements = step->method == PANELS ? M * N * K / CPU_MULTIPLIES_PER_COST + (M + N) * K + M * N
                                                    : M * N * (K + CPU_MIN_RUN_COST);
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), TILE_COST + elements * step->size / 4, run_tiles, step);
    return NULL;
}

// ---- Packing a constant ----

typedef struct packing {
    const ferrule_device *device;
    const product_step *step;
    const cpu_matrix_source *source;
    int64_t piece_rows; // of the stored matrix
    char *panels;
} packing;

// A piece is a range of K across every panel, or whole panels if the weight is stored as [N, K].
static void pack_piece(const void *context, int64_t piece, const void *elements, int64_t count) {
    const packing *job = context;
    const product_step *step = job->step;
    const int64_t K = job->source->K, N = job->source->N, size = step->size, first = piece * job->piece_rows;
    const bool transposed = job->source->transposed;
    const cpu_typed_matrix stored = {(char *)elements, transposed ? size : N * size, transposed ? K * size : size};
    const int64_t rows = transposed ? K : count / N, columns = transposed ? count / K : N;
    for (int64_t n = 0; n < columns; n += step->panel_width) {
        const int64_t width = fr_min(step->panel_width, columns - n), row_bytes = panel_row_bytes(step, width);
        char *target = job->panels + n * K * size + first * (transposed ? K * size : row_bytes);
        step->kernels->pack(size, moved(stored, 0, n), rows, width, target, row_bytes);
    }
}

static fr_status fill_panels(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    const cpu_matrix_source *source = job.source;
    const int64_t row = source->transposed ? source->K : source->N;
    job.panels = bytes;
    const cpu_weight_pieces pieces = {.weight = source->weight,
                                      .first = source->first,
                                      .count = source->K * source->N,
                                      .piece = job.piece_rows * row,
                                      .visit = pack_piece,
                                      .context = &job};
    return fr_cpu_visit_weight(job.device, &pieces);
}

fr_status fr_cpu_pack_typed_constant(cpu_lowering *lowering, const cpu_matrix_source *source, product_step *step) {
    const int64_t row = source->transposed ? source->K : source->N;
    packing job = {lowering->device, step, source, fr_max(1, lowering->target->blocking->weight_piece_elements / row)};
    if (source->transposed) job.piece_rows = fr_round_up(job.piece_rows, step->panel_width);
    const void *panels;
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_cpu_matrix_recipe("typed panels", step->panel_width, source),
                          source->K * panel_row_bytes(step, source->N), fill_panels, &job, &panels));
    step->panels = panels;
    return NULL;
}
