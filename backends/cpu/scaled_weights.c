// Packing a weight for the block-scaled GEMM, a cache-sized piece at a time, as in packing.c.
#include "cpu/scaled_packing.h"
#include "cpu/weight_pieces.h"

typedef struct reading {
    cpu_scaled_packing job;
    const cpu_matrix_source *source;
    int64_t piece_rows; // of the stored matrix
} reading;

// For a weight stored as [K, N], a piece is whole blocks of K.
static void pack_rows(const void *context, int64_t piece, const void *elements, int64_t count) {
    const reading *r = context;
    const int64_t N = r->source->N;
    const cpu_matrix_part p = {{elements, 0, N, 1, r->source->scale}, piece * r->piece_rows, count / N, 0, N};
    fr_cpu_measure_part(&r->job, &p);
    fr_cpu_set_factors(&r->job, p.first_k, p.K);
    fr_cpu_pack_part(&r->job, &p);
}

// For a weight stored as [N, K], a piece is whole vectors of columns.
static cpu_matrix_part columns_part(const reading *r, int64_t first, const void *elements, int64_t count) {
    const cpu_matrix_source *source = r->source;
    const cpu_float_matrix values = {elements, 1, r->job.layout->runs, source->K,
                                     source->scale ? source->scale + first : NULL};
    return (cpu_matrix_part){values, 0, r->job.layout->run_length, first, count / source->K};
}

static void measure_columns(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)piece;
    const reading *r = context;
    const cpu_matrix_part p = columns_part(r, 0, elements, count);
    fr_cpu_measure_part(&r->job, &p);
}

static void pack_columns(const void *context, int64_t piece, const void *elements, int64_t count) {
    const reading *r = context;
    const cpu_matrix_part p = columns_part(r, piece * r->piece_rows, elements, count);
    fr_cpu_pack_part(&r->job, &p);
}

static fr_status read_weight(const ferrule_device *device, reading *r) {
    const cpu_matrix_source *source = r->source;
    const cpu_scaled_matrix *layout = r->job.layout;
    const int64_t row = source->transposed ? source->K : source->N;
    cpu_weight_pieces pieces = {source->weight, .widen = true, .visit = measure_columns, .context = r};
    if (source->transposed) {
        for (int64_t n = 0; n < source->N; n += cpu_sample_period(&r->job)) {
            pieces.first = source->first + n * row;
            pieces.count = pieces.piece = fr_min(CPU_SAMPLE_COLUMNS, source->N - n) * row;
            FR_TRY(fr_cpu_visit_weight(device, &pieces));
        }
        fr_cpu_set_factors(&r->job, 0, layout->run_length);
    }
    r->piece_rows = fr_round_up(fr_max(1, layout->words.target->blocking->weight_piece_elements / row),
                                source->transposed ? CPU_MAX_LANES : layout->format->block);
    pieces.first = source->first;
    pieces.count = source->K * source->N;
    pieces.piece = r->piece_rows * row;
    pieces.visit = source->transposed ? pack_columns : pack_rows;
    return fr_cpu_visit_weight(device, &pieces);
}

typedef struct weight_form {
    cpu_lowering *lowering;
    const cpu_scaled_matrix *layout;
    const cpu_matrix_source *source;
    fr_key key;
    bool *is_unsuited;
    const void **form;
} weight_form;

// It fails for a weight that does not suit, so that the form's memory is given back.
static fr_status fill_from_weight(const void *context, void *form) {
    const weight_form *wanted = context;
    void *scratch = fr_alloc(1, (size_t)fr_cpu_packing_scratch_bytes(wanted->layout));
    FR_NEED(scratch);
    reading r = {fr_cpu_start_packing(wanted->layout, form, scratch), wanted->source};
    fr_status status = read_weight(wanted->lowering->device, &r);
    fr_cpu_finish_packing(&r.job);
    fr_free(scratch);
    *wanted->is_unsuited = !status && r.job.form.header->is_unsuited;
    return *wanted->is_unsuited ? fr_error(FERRULE_UNSUPPORTED, "the weights do not suit block scaling") : status;
}

static fr_status get_form(const weight_form *wanted) {
    fr_status status = fr_cpu_prepare(wanted->lowering, wanted->source->weight, wanted->key,
                                      fr_cpu_scaled_form_bytes(wanted->layout), fill_from_weight, wanted, wanted->form);
    if (!*wanted->is_unsuited) return status;
    ferrule_status_free(status);
    return NULL;
}

// A form of one byte remembers whether the weight suits.
static fr_status fill_suits(const void *context, void *suits) {
    const weight_form *wanted = context;
    FR_TRY(get_form(wanted));
    *(char *)suits = !*wanted->is_unsuited;
    return NULL;
}

fr_status fr_cpu_pack_scaled_weight(cpu_lowering *lowering, const cpu_matrix_source *source,
                                    cpu_scaled_matrix *matrix) {
    if (source->K > INT32_MAX || source->N > INT32_MAX) return NULL; // an outlier's place has 32 bits
    fr_key key =
        fr_key_int(fr_cpu_matrix_recipe("scaled panels", matrix->format->depth, source), matrix->format->block);
    if (matrix->calibration) key = fr_key_join(key, matrix->calibration->key);
    const void *suits, *form = NULL;
    const weight_form wanted = {lowering, matrix, source, key, &(bool){0}, &form};
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_key_string(key, "suits"), 1, fill_suits, &wanted, &suits));
    if (!*(const char *)suits) return NULL;
    if (!form) FR_TRY(get_form(&wanted));
    if (!*wanted.is_unsuited) fr_cpu_open_scaled_form(matrix, form);
    return NULL;
}
