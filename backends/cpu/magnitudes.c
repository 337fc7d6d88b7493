#include "cpu/magnitudes.h"

#include <math.h>

#include "base/log.h"
#include "base/numbers.h"
#include "cpu/device.h"
#include "cpu/kernels/reduce.h"
#include "cpu/matrix.h"
#include "cpu/weight_pieces.h"
#include "graph/half.h"
#include "ops/loops.h"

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

// ---- Summaries ----

// Elements are converted to float32 this many at a time.
#define RUN 2048
// A piece has at least this many rows, so that its sums for each column take little room beside it.
#define LEAST_PIECE_ROWS 64

// The stored weight is `rows` rows of `length` elements. Each piece has `sums_per_piece` sums of squares: one for each
// of its rows if `by_rows`, and otherwise one for each place in a row.
typedef struct summary_job {
    const ferrule_device *device;
    const cpu_reduce_kernels *kernels;
    const fr_weight *weight;
    int64_t rows, length, piece_rows, sums_per_piece;
    bool by_rows;
    float *sums;
} summary_job;

// The elements as float32, less fr_summary_centre.
static const float *centred_floats(const summary_job *job, const void *elements, int64_t first, int64_t count,
                                   float buffer[RUN]) {
    fr_tensor tensor = {.dtype = job->weight->tensor.dtype, .data = (void *)elements};
    if (tensor.dtype == FERRULE_FLOAT32) return (const float *)elements + first;
    if (fr_dtype_is_half(tensor.dtype) || tensor.dtype == FERRULE_INT8 || tensor.dtype == FERRULE_UINT8)
        job->kernels->widen(fr_element_at(&tensor, first), tensor.dtype, count, (float)fr_summary_centre(tensor.dtype),
                            buffer);
    else
        for (int64_t i = 0; i < count; i++) buffer[i] = (float)fr_get_real(&tensor, first + i);
    return buffer;
}

static void sum_piece(const void *context, int64_t piece, const void *elements, int64_t count) {
    const summary_job *job = context;
    float buffer[RUN], *sums = job->sums + piece * job->sums_per_piece;
    for (int64_t row = 0; row * job->length < count; row++) {
        for (int64_t first = 0; first < job->length; first += RUN) {
            int64_t run = fr_min(RUN, job->length - first);
            const float *x = centred_floats(job, elements, row * job->length + first, run, buffer);
            cpu_reduced_slices whole = {CPU_SUM_OF_SQUARES, FERRULE_FLOAT32, x, .count = 1, .length = run};
            cpu_reduced_slices each = {CPU_SUM_OF_SQUARES, FERRULE_FLOAT32, x,
                                       .count = run,       .length = 1,     .interleaved = true};
            job->kernels->reduce(job->by_rows ? &whole : &each, true, sums + (job->by_rows ? row : first));
        }
    }
}

static fr_status summarise_matrix(const void *context, void *bytes) {
    summary_job job = *(const summary_job *)context;
    int64_t pieces = fr_ceil_div(job.rows, job.piece_rows), columns = job.by_rows ? job.rows : job.length;
    job.sums_per_piece = job.by_rows ? job.piece_rows : job.length;
    FR_NEED(job.sums = fr_alloc((size_t)(pieces * job.sums_per_piece), sizeof *job.sums));
    cpu_weight_pieces visit = {.weight = job.weight,
                               .count = job.rows * job.length,
                               .piece = job.piece_rows * job.length,
                               .visit = sum_piece,
                               .context = &job};
    fr_status status = fr_cpu_visit_weight(job.device, &visit);
    double largest = 0, total = 0, lost = FR_LEAST_SQUARED * sqrt((double)visit.count);
    for (int64_t column = 0; column < columns; column++) {
        double sum = 0;
        for (int64_t i = 0; i < (job.by_rows ? 1 : pieces); i++) sum += job.sums[i * columns + column];
        largest = fmax(largest, sum);
        total += sum;
    }
    *(fr_weight_summary *)bytes = (fr_weight_summary){.column_norm = sqrt(largest) + lost, .norm = sqrt(total) + lost};
    fr_free(job.sums);
    return status;
}

static fr_status summarise_elements(const void *context, void *bytes) {
    const fr_weight *weight = ((const summary_job *)context)->weight;
    return fr_summarise_elements(weight, fr_shape_count(&weight->tensor.shape), bytes);
}

static fr_status summarise(const void *context, const fr_edge *constant, int64_t columns, bool is_transposed,
                           fr_weight_summary *summary) {
    const ferrule_device *device = context;
    const cpu_target *target = &((const cpu_device *)device->state)->target;
    cpu_matrix_source source = fr_cpu_matrix_source(constant, 0, 0, is_transposed); // as it is stored
    int64_t count = fr_shape_count(&constant->shape);
    summary_job job = {device, target->isa.reduce, source.weight, .by_rows = columns && source.transposed};
    job.length = !columns ? count : job.by_rows ? count / columns : columns;
    job.rows = count / job.length;
    job.piece_rows = fr_min(job.rows, fr_max(LEAST_PIECE_ROWS, target->blocking->weight_piece_elements / job.length));
    fr_fill_fn fill = columns ? summarise_matrix : summarise_elements;
    if (fr_key_equal(job.weight->key, (fr_key){0})) return fill(&job, summary);
    const void *bytes;
    fr_key key = fr_key_join(job.weight->key, fr_cpu_recipe("summary", job.by_rows ? -columns : columns, NULL, 0));
    FR_TRY(fr_prepared_get(device->prepared, key, sizeof *summary, fill, &job, &bytes));
    *summary = *(const fr_weight_summary *)bytes;
    return NULL;
}

bool fr_cpu_skipping_is_exact(const ferrule_device *device, const fr_graph *packed, const fr_measured *measured,
                              void *scratch) {
    fr_bounds_fault fault;
    fr_status status = fr_bounds_check(packed, measured, &(fr_summariser){summarise, device}, scratch, &fault);
    bool is_exact = !status && !fault.node;
    if (status)
        fr_log(FERRULE_LOG_INFO, "padding is computed in this run: %s", ferrule_status_message(status));
    else if (fault.node)
        fr_log(FERRULE_LOG_INFO, "padding is computed in this run: '%s' %s", fault.node->name, fault.cause);
    ferrule_status_free(status);
    return is_exact;
}
