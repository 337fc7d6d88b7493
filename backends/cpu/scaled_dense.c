#include "cpu/scaled_dense.h"

#include "graph/element.h"

// On x86 the choice does not depend on the rows, so that every signature shares one packed copy. NEON multiplies int16
// no faster than float32, and gains only where the time goes into fetching the weights.
static bool is_faster(const cpu_target *target, const cpu_matrix_source *source, int64_t rows) {
    const cpu_blocking *blocking = target->blocking;
    if (source->K < blocking->scaled.min_k || source->N < blocking->scaled.min_columns ||
        source->K * source->N < blocking->scaled.min_weights)
        return false;
    if (target->processor.features & CPU_HAS_AVX2) return true;
    return target->processor.features & CPU_HAS_NEON && rows <= blocking->scaled.memory_bound_rows &&
           source->weight->tensor.dtype == FERRULE_FLOAT32;
}

fr_status fr_cpu_pack_int16_layer(cpu_lowering *lowering, const fr_node *layer, const cpu_matrix_source *source,
                                  int64_t rows, cpu_scaled_matrix *matrix) {
    *matrix = (cpu_scaled_matrix){0};
    if (cpu_precision_of(lowering, layer) <= FR_PRECISION_F32) return NULL;
    if (!layer->choice.is_forced && !is_faster(lowering->target, source, rows)) return NULL;
    *matrix = fr_cpu_int16_layout(lowering->target, 1, source->K, source->N);
    return fr_cpu_pack_scaled_weight(lowering, source, matrix);
}

// Portable C multiplies bytes more slowly than floats.
static bool is_int8_faster(const cpu_target *target, const cpu_matrix_source *source) {
    const cpu_blocking *blocking = target->blocking;
    return target->processor.features & (CPU_HAS_AVX2 | CPU_HAS_NEON) && source->K >= blocking->scaled.min_int8_k &&
           source->N >= blocking->scaled.min_int8_columns;
}

static const fr_calibration *row_calibration(const fr_node *layer, int64_t K) {
    const fr_calibration *calibration = layer->inputs[0]->calibration;
    const bool is_transposed = fr_node_is(layer, OP_Gemm) && ferrule_node_int(layer, "transA", 0);
    // A recurrent layer also multiplies its state, which the calibration of its input says nothing about.
    const bool is_recurrent = fr_node_is(layer, OP_RNN) || fr_node_is(layer, OP_GRU) || fr_node_is(layer, OP_LSTM);
    if (!calibration || calibration->channels != K || is_transposed || is_recurrent) return NULL;
    return calibration->axis == -1 || calibration->axis == layer->inputs[0]->shape.rank - 1 ? calibration : NULL;
}

fr_status fr_cpu_pack_scaled_layer(cpu_lowering *lowering, const fr_node *layer, const cpu_matrix_source *source,
                                   int64_t rows, cpu_scaled_matrix *matrix) {
    if (cpu_precision_of(lowering, layer) == FR_PRECISION_INT8 &&
        (layer->choice.is_forced || is_int8_faster(lowering->target, source))) {
        *matrix = fr_cpu_int8_layout(lowering->target, 1, source->K, source->N);
        matrix->calibration = row_calibration(layer, source->K);
        FR_TRY(fr_cpu_pack_scaled_weight(lowering, source, matrix));
        if (matrix->words.panels) return NULL;
    }
    return fr_cpu_pack_int16_layer(lowering, layer, source, rows, matrix);
}

void fr_cpu_int16_column(const cpu_scaled_matrix *matrix, int64_t n, fr_tensor *column) {
    const cpu_matrix *words = &matrix->words;
    const cpu_panel panel = fr_cpu_panel(words, n / words->panel_width);
    const cpu_panel_outliers outliers = fr_cpu_find_outliers(matrix, n, 1);
    for (int64_t first = 0, i = 0; first < matrix->run_length; first += matrix->format->block) {
        const int64_t length = fr_min(matrix->format->block, matrix->run_length - first);
        const int64_t at = panel.offset + cpu_run_panel_rows(matrix->format, first) * panel.width;
        float values[CPU_MAX_SCALED_BLOCK];
        words->target->isa.scaled->read_int16_column((const uint32_t *)words->panels + at, panel.width, n - panel.first,
                                                     length, values);
        for (; i < outliers.count && outliers.items[i].k < first + length; i++)
            values[outliers.items[i].k - first] += outliers.items[i].value;
        for (int64_t k = 0; k < length; k++) {
            float x = values[k] * matrix->factors[first + k];
            if (column->dtype == FERRULE_FLOAT32)
                ((float *)column->data)[first + k] = x;
            else
                fr_set_real(column, first + k, x);
        }
    }
}
