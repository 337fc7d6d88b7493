// Packing weights into panels, a cache-sized piece at a time, so that no unpacked copy is ever resident.
#include "base/numbers.h"
#include "cpu/matrix.h"
#include "cpu/weight_pieces.h"
#include "graph/half.h"
#include "passes/passes.h"

static bool swaps_axes(const fr_node *node) {
    size_t count;
    const int64_t *axes = fr_node_is(node, OP_Transpose) ? ferrule_node_ints(node, "perm", &count) : NULL;
    return axes ? count == 2 && axes[0] == 1 : fr_node_is(node, OP_Transpose) && node->inputs[0]->shape.rank == 2;
}

cpu_matrix_source fr_cpu_matrix_source(const fr_edge *edge, int64_t K, int64_t N, bool transposed) {
    for (const fr_node *node; (node = fr_folded_from(edge));) {
        ferrule_dtype from = node->input_count ? node->inputs[0]->type.dtype : FERRULE_UNDEFINED;
        if (swaps_axes(node))
            transposed = !transposed;
        else if (!fr_node_is(node, OP_Cast) || !fr_dtype_is_half(from) || edge->type.dtype != FERRULE_FLOAT32)
            break;
        edge = node->inputs[0];
    }
    return (cpu_matrix_source){edge->weight, 0, K, N, transposed};
}

typedef struct packing {
    const ferrule_device *device;
    const cpu_matrix_source *source;
    cpu_matrix matrix;
    int64_t piece_rows; // of the stored matrix
    void *panels;
} packing;

// Where one stored block goes: element (k, n) is at `from` + k * k_stride + n * n_stride.
typedef struct block {
    const void *elements;
    int64_t from, k_stride, n_stride;
    int64_t first_k, K;
} block;

static void pack_block(const packing *job, int64_t index, block b) {
    cpu_panel panel = fr_cpu_panel(&job->matrix, index);
    int64_t to = panel.offset + b.first_k * panel.width;
    if (job->matrix.kernel->types == CPU_F32_F32) {
        const float *scale = job->source->scale ? job->source->scale + panel.first : NULL;
        job->matrix.target->isa.gemm->pack((const float *)b.elements + b.from, b.k_stride, b.n_stride, b.K, panel.N,
                                           scale, (float *)job->panels + to, panel.width);
        return;
    }
    const uint16_t *source = (const uint16_t *)b.elements + b.from;
    uint16_t *target = (uint16_t *)job->panels + to;
    for (int64_t k = 0; k < b.K; k++)
        for (int64_t n = 0; n < panel.N; n++) target[k * panel.width + n] = source[k * b.k_stride + n * b.n_stride];
}

// For a weight stored as [K, N], a piece is a range of K across every panel.
static void pack_rows(const void *context, int64_t piece, const void *elements, int64_t count) {
    const packing *job = context;
    const int64_t N = job->matrix.N, rows = count / N, taps = fr_max(job->source->taps, 1);
    const int64_t channels = job->matrix.K / taps, width = job->matrix.panel_width;
    for (int64_t row = 0; row < fr_min(rows, taps); row++) {
        const int64_t k = piece * job->piece_rows + row, packed_k = k % taps * channels + k / taps;
        for (int64_t i = 0; i < fr_cpu_panel_count(&job->matrix); i++)
            pack_block(job, i,
                       (block){elements, row * N + i * width, taps * N, 1, packed_k, fr_ceil_div(rows - row, taps)});
    }
}

// For a weight stored as [N, K], a piece is whole panels.
static void pack_columns(const void *context, int64_t piece, const void *elements, int64_t count) {
    const packing *job = context;
    int64_t K = job->matrix.K, width = job->matrix.panel_width;
    int64_t taps = fr_max(job->source->taps, 1), channels = K / taps;
    for (int64_t n = 0; n * K < count; n += width)
        for (int64_t tap = 0; tap < taps; tap++)
            pack_block(job, (piece * job->piece_rows + n) / width,
                       (block){elements, n * K + tap, taps, K, tap * channels, channels});
}

static fr_status fill_panels(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    const cpu_matrix_source *source = job.source;
    int64_t row = source->transposed ? source->K : source->N;
    job.panels = bytes;
    job.piece_rows = fr_max(1, job.matrix.target->blocking->weight_piece_elements / row);
    if (source->transposed) job.piece_rows = fr_round_up(job.piece_rows, job.matrix.panel_width);
    cpu_weight_pieces pieces = {
        .weight = source->weight,
        .first = source->first,
        .count = source->K * source->N,
        .piece = job.piece_rows * row,
        .widen = job.matrix.kernel->types == CPU_F32_F32,
        .visit = source->transposed ? pack_columns : pack_rows,
        .context = &job,
    };
    return fr_cpu_visit_weight(job.device, &pieces);
}

fr_key fr_cpu_matrix_recipe(const char *kind, int64_t variant, const cpu_matrix_source *source) {
    int64_t place[] = {source->first, source->K, source->N, source->transposed, source->taps};
    return fr_key_bytes(fr_cpu_recipe(kind, variant, source->scale, source->N), place, sizeof place);
}

fr_status fr_cpu_pack_weight(cpu_lowering *lowering, const cpu_matrix_source *source, cpu_matrix *matrix) {
    ferrule_dtype dtype = source->weight->tensor.dtype;
    unsigned as_stored = dtype == FERRULE_FLOAT16 ? CPU_F32_F16 : CPU_F32_BF16;
    bool stays_half = fr_dtype_is_half(dtype) && !source->scale &&
                      fr_cpu_find_microkernel(lowering->target->processor.features, as_stored);
    *matrix = fr_cpu_typed_layout(lowering->target, stays_half ? as_stored : CPU_F32_F32, source->K, source->N);
    fr_key key = fr_cpu_matrix_recipe("panels", matrix->kernel->types, source);
    packing job = {lowering->device, source, *matrix};
    return fr_cpu_prepare(lowering, source->weight, key, fr_cpu_matrix_bytes(matrix), fill_panels, &job,
                          &matrix->panels);
}
