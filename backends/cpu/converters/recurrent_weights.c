#include "cpu/converters/recurrent_weights.h"

#include <string.h>

#include "cpu/kernels/recurrent.h"
#include "cpu/scaled_dense.h"

fr_status fr_cpu_pack_recurrent_weights(cpu_lowering *lowering, const fr_node *layer, const cpu_matrix_source *source,
                                        int64_t batch, cpu_recurrent_weights *weights) {
    *weights = (cpu_recurrent_weights){0};
    if (layer->choice.is_forced || source->K * source->N >= lowering->target->blocking->scaled.min_recurrent_weights)
        FR_TRY(fr_cpu_pack_scaled_layer(lowering, layer, source, batch, &weights->scaled));
    return weights->scaled.words.panels ? NULL : fr_cpu_pack_weight(lowering, source, &weights->floats);
}

// It holds the scaled rows and then room for their remainders, or is a thread's part of fr_cpu_scaled_gemm's.
int64_t fr_cpu_recurrent_workspace_bytes(const cpu_recurrent_weights *weights, int64_t rows) {
    const cpu_scaled_matrix *matrix = &weights->scaled;
    if (!matrix->words.panels) return 0;
    const int64_t own = rows * (cpu_scaled_run_words(matrix) + matrix->run_length) * (int64_t)sizeof(float);
    return fr_round_up(fr_max(own, fr_cpu_scaled_workspace_bytes(matrix, rows, 1)), FR_ALIGNMENT);
}

static void add_scaled_product(cpu_gemm gemm, const cpu_scaled_matrix *matrix, bool backwards, uint32_t *rows) {
    const cpu_matrix *words = &matrix->words;
    const int64_t stride = cpu_scaled_run_words(matrix);
    fr_cpu_scale_rows(matrix, (cpu_scaling){.count = gemm.M,
                                            .source = gemm.a,
                                            .source_stride = gemm.a_stride,
                                            .target = rows,
                                            .remainders = (float *)rows + gemm.M * stride});
    const bool has_bytes = cpu_scaled_precision(matrix) == FR_PRECISION_INT8;
    const bool lacks_gemv =
        has_bytes && (matrix->outlier_count || !(words->kernel->needs & (CPU_HAS_AVX2 | CPU_HAS_AVX512)));
    if (gemm.M > 1 || lacks_gemv || cpu_run_has_remainder(matrix, rows)) {
        gemm.a = (const float *)rows;
        gemm.a_stride = stride;
        fr_cpu_scaled_panels(&gemm, matrix, 0, fr_cpu_panel_count(words));
        return;
    }
    const bool has_vnni = cpu_scaled_has_vnni(matrix);
    const int64_t depth = fr_round_up(matrix->run_length, matrix->format->padding) / matrix->format->depth;
    words->target->isa.recurrent->scaled_gemv(
        &(cpu_gemv){rows, words->panels, depth, words->N, words->panel_width, gemm.c, backwards},
        has_bytes ? (has_vnni ? CPU_GEMV_INT8_VNNI : CPU_GEMV_INT8)
                  : (has_vnni ? CPU_GEMV_INT16_VNNI : CPU_GEMV_INT16));
    for (int64_t i = 0; i < matrix->outlier_count; i++) {
        const cpu_scaled_outlier *outlier = &matrix->outliers[i];
        gemm.c[outlier->n] += gemm.a[outlier->k] * matrix->factors[outlier->k] * outlier->value;
    }
}

void fr_cpu_add_recurrent_product(const cpu_gemm *gemm, const cpu_recurrent_weights *weights, bool backwards,
                                  void *workspace) {
    const cpu_matrix *matrix = &weights->floats;
    if (weights->scaled.words.panels)
        add_scaled_product(*gemm, &weights->scaled, backwards, workspace);
    else if (gemm->M > 1)
        fr_cpu_gemm_panels(gemm, matrix, 0, fr_cpu_panel_count(matrix));
    else
        matrix->target->isa.recurrent->gemv(
            &(cpu_gemv){gemm->a, matrix->panels, matrix->K, matrix->N, matrix->panel_width, gemm->c, backwards});
}

void fr_cpu_share_recurrent_product(const cpu_context *context, const cpu_gemm *gemm,
                                    const cpu_recurrent_weights *weights, void *workspaces) {
    if (weights->scaled.words.panels)
        fr_cpu_scaled_gemm(context, gemm, &weights->scaled, NULL, workspaces);
    else
        fr_cpu_gemm_parallel(context, gemm, &weights->floats);
}
