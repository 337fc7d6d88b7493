#include "cpu/magnitudes.h"

#include <math.h>

#include "base/numbers.h"
#include "cpu/kernels/reduce.h"
#include "cpu/matrix.h"
#include "cpu/weight_pieces.h"

typedef struct magnitudes_job {
    const cpu_lowering *lowering;
    const fr_weight *weight;
    cpu_magnitudes *pieces;
} magnitudes_job;

static void measure_piece(const void *context, int64_t piece, const void *elements, int64_t count) {
    const magnitudes_job *job = context;
    cpu_magnitudes *found = &job->pieces[piece];
    job->lowering->target->isa.reduce->magnitudes(elements, count, &found->smallest, &found->largest);
}

static fr_status measure_weight(const void *context, void *bytes) {
    magnitudes_job job = *(const magnitudes_job *)context;
    int64_t piece = job.lowering->target->blocking->weight_piece_elements;
    int64_t elements = fr_shape_count(&job.weight->tensor.shape), count = fr_ceil_div(elements, piece);
    FR_NEED(job.pieces = fr_alloc((size_t)count, sizeof *job.pieces));
    cpu_weight_pieces pieces = {.weight = job.weight,
                                .count = elements,
                                .piece = piece,
                                .widen = true,
                                .visit = measure_piece,
                                .context = &job};
    fr_status status = fr_cpu_visit_weight(job.lowering->device, &pieces);
    cpu_magnitudes whole = {INFINITY, 0};
    for (int64_t i = 0; i < count; i++)
        whole = (cpu_magnitudes){fminf(whole.smallest, job.pieces[i].smallest),
                                 fmaxf(whole.largest, job.pieces[i].largest)};
    *(cpu_magnitudes *)bytes = whole;
    fr_free(job.pieces);
    return status;
}

fr_status fr_cpu_weight_magnitudes(cpu_lowering *lowering, const fr_edge *edge, cpu_magnitudes *magnitudes) {
    magnitudes_job job = {lowering, fr_cpu_matrix_source(edge, 0, 0, false).weight}; // as it is stored
    const void *bytes;
    FR_TRY(fr_cpu_prepare(lowering, job.weight, fr_cpu_recipe("magnitudes", 0, NULL, 0), sizeof *magnitudes,
                          measure_weight, &job, &bytes));
    *magnitudes = *(const cpu_magnitudes *)bytes;
    return NULL;
}
