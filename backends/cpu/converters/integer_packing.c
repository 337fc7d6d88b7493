// Packing 8-bit weights into panels of words. After those come each column's sum, and whether its weights are small.
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/integer.h"
#include "cpu/weight_pieces.h"

typedef struct packing {
    const ferrule_device *device;
    const cpu_matrix_source *source;
    cpu_matrix layout;
    int64_t run_depth;
    const uint8_t *elements;
    int8_t *panels;
} packing;

static int64_t small_flags_offset(const cpu_matrix *layout) {
    return fr_cpu_matrix_bytes(layout) + fr_round_up(layout->columns, 16) * (int64_t)sizeof(int32_t);
}

static void pack_panel(const void *context, int64_t index, int thread) {
    (void)thread;
    const packing *job = context;
    const cpu_matrix_source *source = job->source;
    cpu_panel panel = fr_cpu_panel(&job->layout, index);
    int32_t *sums = (int32_t *)(job->panels + fr_cpu_matrix_bytes(&job->layout)) + panel.first;
    int8_t *is_small = memset(job->panels + small_flags_offset(&job->layout) + panel.first, 1, panel.columns);
    uint8_t flip = source->weight->tensor.dtype == FERRULE_UINT8 ? 0x80 : 0;
    int64_t taps = fr_max(source->taps, 1), channels = source->depth / taps;
    int64_t k_stride = source->transposed ? 1 : source->columns, n_stride = source->transposed ? source->depth : 1;
    for (int64_t k = 0; k < source->depth; k++) {
        int64_t padded = k / job->run_depth * fr_round_up(job->run_depth, CPU_WORD_DEPTH) + k % job->run_depth;
        const uint8_t *from = job->elements + (k % channels * taps + k / channels) * k_stride + panel.first * n_stride;
        int8_t *to = job->panels + (panel.offset + padded / CPU_WORD_DEPTH * panel.width) * CPU_WORD_DEPTH +
                     padded % CPU_WORD_DEPTH;
        for (int64_t n = 0; n < panel.columns; n++) {
            int8_t level = (int8_t)(from[n * n_stride] ^ flip);
            to[n * CPU_WORD_DEPTH] = level;
            sums[n] = (int32_t)((uint32_t)sums[n] + (uint32_t)level);
            if (abs(level) > CPU_SMALL_WEIGHT) is_small[n] = 0;
        }
    }
}

static fr_status fill_panels(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    int64_t count = job.source->depth * job.source->columns;
    uint8_t *elements = fr_alloc_aligned(count);
    FR_NEED(job.elements = elements);
    job.panels = bytes;
    fr_status status = fr_weight_read(job.source->weight, job.source->first, count, elements);
    if (!status)
        fr_pool_for(job.device->pool, job.device->settings->threads, fr_cpu_panel_count(&job.layout), pack_panel, &job);
    fr_free(elements);
    return status;
}

fr_status fr_cpu_pack_integers(cpu_lowering *lowering, const cpu_matrix_source *source, int64_t run_depth,
                               cpu_integer_matrix *matrix) {
    int64_t words = source->depth / run_depth * fr_ceil_div(run_depth, CPU_WORD_DEPTH);
    matrix->layout =
        fr_cpu_narrow_layout(lowering->isa, words, source->columns, CPU_PICK(integer, lowering->isa)->panel_vectors);
    int64_t flags = small_flags_offset(&matrix->layout);
    packing job = {lowering->device, source, matrix->layout, run_depth};
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_cpu_matrix_recipe("bytes", run_depth, source),
                          flags + source->columns, fill_panels, &job, &matrix->layout.panels));
    const char *packed = (const char *)matrix->layout.panels;
    matrix->column_sums = (const int32_t *)(packed + fr_cpu_matrix_bytes(&matrix->layout));
    matrix->is_small = !memchr(packed + flags, 0, source->columns);
    return NULL;
}
