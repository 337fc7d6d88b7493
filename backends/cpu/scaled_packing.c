// Packing B for the block-scaled GEMM. A weight is read a cache-sized piece at a time, as in packing.c.
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/scaled_matrix.h"
#include "cpu/weight_pieces.h"

// A matrix with more outliers than this does not suit: they would take much of the time that it saves.
#define WEIGHTS_PER_OUTLIER 512
#define SPARE_OUTLIERS 16
// The size of a row of B is judged from at most this many groups of adjacent columns, which are evenly spread.
#define SAMPLE_GROUPS 8
#define SAMPLE_COLUMNS 32
// A matrix does not suit if a smaller share of a block's rows is other than 0. Each result then depends on too few
// elements of A for a check of the whole block to tell whether they are drowned.
#define MIN_DENSITY (1 / 3.0f)
// No factor is smaller than this, so that balancing rarely makes an element of A subnormal.
#define MIN_FACTOR 0x1p-40f

cpu_scaled_matrix fr_cpu_scaled_layout(const cpu_target *target, unsigned types, const cpu_scaled_format *format,
                                       int64_t runs, int64_t run_length, int64_t N) {
    cpu_matrix words = fr_cpu_typed_layout(target, types, runs * cpu_run_panel_rows(format, run_length), N);
    return (cpu_scaled_matrix){words, format, runs, run_length};
}

cpu_scaled_matrix fr_cpu_int16_layout(const cpu_target *target, int64_t runs, int64_t run_length, int64_t N) {
    bool has_idle_adders = target->may_use_winograd && target->tuning->has_separate_adders;
    return fr_cpu_scaled_layout(target, CPU_S16_S16 | (has_idle_adders ? CPU_S16_S16_WINOGRAD : 0),
                                &target->isa.scaled->int16, runs, run_length, N);
}

cpu_scaled_matrix fr_cpu_int8_layout(const cpu_target *target, int64_t runs, int64_t run_length, int64_t N) {
    return fr_cpu_scaled_layout(target, CPU_S8_S8, &target->isa.scaled->int8, runs, run_length, N);
}

// ---- The packed form ----

// It starts with this. The factors follow, then where there are zeros, the panels and the outliers.
typedef struct form_header {
    _Atomic int64_t outlier_count;
    atomic_bool is_unsuited;
} form_header;

typedef struct form_parts {
    form_header *header;
    float *factors;
    uint8_t *element_meets_zeros;
    atomic_uchar *meets_zeros;
    uint32_t *panels;
    cpu_scaled_outlier *outliers;
} form_parts;

static int64_t outlier_room(const cpu_scaled_matrix *layout) {
    return layout->runs * layout->run_length * layout->words.N / WEIGHTS_PER_OUTLIER + SPARE_OUTLIERS;
}

static int64_t panels_at(const cpu_scaled_matrix *layout) {
    int64_t blocks = fr_ceil_div(layout->run_length, layout->format->block);
    return FR_ALIGNMENT + fr_round_up(layout->run_length * (int64_t)(sizeof(float) + 1) + blocks, FR_ALIGNMENT);
}

int64_t fr_cpu_scaled_form_bytes(const cpu_scaled_matrix *layout) {
    return panels_at(layout) + fr_cpu_matrix_bytes(&layout->words) +
           outlier_room(layout) * (int64_t)sizeof(cpu_scaled_outlier);
}

static form_parts parts_of(const cpu_scaled_matrix *layout, char *form) {
    float *factors = (float *)(form + FR_ALIGNMENT);
    uint8_t *zeros = (uint8_t *)(factors + layout->run_length);
    char *panels = form + panels_at(layout), *outliers = panels + fr_cpu_matrix_bytes(&layout->words);
    return (form_parts){
        .header = (form_header *)form,
        .factors = factors,
        .element_meets_zeros = zeros,
        .meets_zeros = (atomic_uchar *)(zeros + layout->run_length),
        .panels = (uint32_t *)panels,
        .outliers = (cpu_scaled_outlier *)outliers,
    };
}

bool fr_cpu_open_scaled_form(cpu_scaled_matrix *matrix, const void *form) {
    const form_parts parts = parts_of(matrix, (char *)form);
    if (parts.header->is_unsuited) return false;
    matrix->words.panels = parts.panels;
    matrix->factors = parts.factors;
    matrix->meets_zeros = (const uint8_t *)parts.meets_zeros;
    matrix->element_meets_zeros = parts.element_meets_zeros;
    matrix->outliers = parts.outliers;
    matrix->outlier_count = parts.header->outlier_count;
    return true;
}

typedef struct packing {
    const cpu_scaled_matrix *layout;
    form_parts form; // only the panels, for a B that was computed during the run
    // For each element of a run: the inverse of its factor, and the sums that the factor is made from.
    float *inverses, *roots, *counts;
    atomic_bool *is_seen; // a row that had only zeros in the sample has another value

    const ferrule_device *device;
    const cpu_matrix_source *weight;
    int64_t piece_rows; // of the stored matrix
} packing;

// Some columns of some elements of every run. `source` starts at the first of each.
typedef struct part {
    cpu_float_matrix source;
    int64_t first_k, K, first_n, N;
} part;

// ---- Balancing ----

static int64_t sample_period(const packing *job) {
    return fr_max(SAMPLE_COLUMNS, job->layout->words.N / SAMPLE_GROUPS);
}

static int64_t samples_in_row(const packing *job) {
    const int64_t N = job->layout->words.N, period = sample_period(job);
    return job->layout->runs * (N / period * SAMPLE_COLUMNS + fr_min(N % period, SAMPLE_COLUMNS));
}

// A row's size is the square of the mean square root of its magnitudes. Unlike a norm, that hardly notices an outlier,
// or how large each column is.
static void measure_part(const packing *job, const part *p) {
    const cpu_scaled_kernels *kernels = job->layout->words.target->isa.scaled;
    const cpu_float_matrix *source = &p->source;
    float *roots = job->roots + p->first_k, *counts = job->counts + p->first_k;
    for (int64_t run = 0; run < job->layout->runs; run++) {
        for (int64_t first = 0; first < p->N; first += sample_period(job)) {
            const float *values = source->values + run * source->run_stride + first * source->n_stride;
            const int64_t columns = fr_min(SAMPLE_COLUMNS, p->N - first);
            for (int64_t n = 0; n < columns && source->k_stride == 1; n++)
                kernels->add_roots(values + n * source->n_stride, p->K, roots, counts);
            for (int64_t k = 0; k < p->K && source->k_stride != 1; k++) {
                float row[SAMPLE_COLUMNS], nonzero;
                for (int64_t n = 0; n < columns; n++) row[n] = values[k * source->k_stride + n * source->n_stride];
                roots[k] += kernels->sum_roots(row, columns, &nonzero);
                counts[k] += nonzero;
            }
        }
    }
}

// The factors are powers of the square root of 2, up to 1 in each block, so that balancing cannot make A overflow. A
// row that seems to be all zeros gets the mean size of its block.
static void set_factors(const packing *job, int64_t first, int64_t count) {
    for (int64_t end = first + count; first < end; first += job->layout->format->block) {
        const int64_t length = fr_min(job->layout->format->block, end - first);
        float *roots = job->roots + first, *counts = job->counts + first, largest = 0, total = 0, found = 0,
              nonzero = 0;
        for (int64_t k = 0; k < length; k++) {
            if (counts[k] == 0) continue;
            roots[k] /= counts[k];
            largest = fmaxf(largest, roots[k]);
            total += roots[k];
            nonzero += counts[k];
            found++;
        }
        if (nonzero < MIN_DENSITY * found * (float)samples_in_row(job)) job->form.header->is_unsuited = true;
        for (int64_t k = 0; k < length; k++) {
            float share = (counts[k] > 0 ? roots[k] : total / found) / largest;
            float factor = share > 0 ? fmaxf(exp2f(roundf(4 * log2f(share)) / 2), MIN_FACTOR) : 1;
            job->form.factors[first + k] = factor;
            job->inverses[first + k] = 1 / factor;
        }
    }
}

// `values` has a vector for each of `length` rows from `first` on.
static void note_unsampled_values(const packing *job, const float *values, int64_t first, int64_t length) {
    const int lanes = job->layout->words.target->isa.lanes;
    for (int64_t k = 0; k < length; k++)
        for (int n = 0; job->counts[first + k] == 0 && n < lanes && !job->is_seen[first + k]; n++)
            if (values[k * lanes + n] != 0) job->is_seen[first + k] = true;
}

// No result depends on an element of A whose row is all zeros, unless it is not finite. A factor of 0 does just that.
static void drop_zero_rows(const packing *job) {
    for (int64_t k = 0; k < job->layout->run_length; k++)
        if (job->counts[k] == 0 && !job->is_seen[k]) job->form.factors[k] = 0;
}

// ---- Rounding ----

typedef struct block_place {
    const packing *job;
    int64_t k, n;
} block_place;

static void add_outlier(void *context, cpu_scaled_outlier outlier) {
    const block_place *place = context;
    const form_parts *form = &place->job->form;
    int64_t index = form->header->outlier_count++;
    if (index < outlier_room(place->job->layout))
        form->outliers[index] =
            (cpu_scaled_outlier){outlier.n + (int32_t)place->n, outlier.k + (int32_t)place->k, outlier.value};
    else
        form->header->is_unsuited = true;
}

// Packs the block that starts at element k of a run, for the vector of columns from n on. Both count within the part.
static unsigned pack_block(const packing *job, const part *p, int64_t run, int64_t k, int64_t n) {
    const cpu_scaled_matrix *layout = job->layout;
    const cpu_isa *isa = &layout->words.target->isa;
    const cpu_float_matrix *source = &p->source;
    const int64_t length = fr_min(layout->format->block, p->K - k), first_k = p->first_k + k, column = p->first_n + n;
    _Alignas(FR_ALIGNMENT) float values[CPU_MAX_SCALED_BLOCK * CPU_MAX_LANES];
    isa->gemm->pack(source->values + run * source->run_stride + k * source->k_stride + n * source->n_stride,
                    source->k_stride, source->n_stride, length, fr_min(isa->lanes, p->N - n),
                    source->scale ? source->scale + n : NULL, values, isa->lanes);
    if (job->inverses) {
        note_unsampled_values(job, values, first_k, length);
        isa->scaled->multiply_vectors(values, job->inverses + first_k, length);
    }

    const cpu_panel panel = fr_cpu_panel(&layout->words, column / layout->words.panel_width);
    int64_t row =
        run * cpu_run_panel_rows(layout->format, layout->run_length) + cpu_run_panel_rows(layout->format, first_k);
    return layout->format->round_columns(&(cpu_column_block){
        .values = values,
        .length = length,
        .target = job->form.panels + panel.offset + row * panel.width + column - panel.first,
        .width = panel.width,
        .add_outlier = job->form.header ? add_outlier : NULL,
        .context = &(block_place){job, run * layout->run_length + first_k, column},
        .row_has_zeros = job->form.header ? job->form.element_meets_zeros + first_k : NULL,
    });
}

// The part starts at a whole block and a whole vector.
static unsigned pack_part(const packing *job, const part *p) {
    const cpu_scaled_matrix *layout = job->layout;
    form_header *header = job->form.header;
    unsigned all = 0;
    for (int64_t n = 0; n < p->N && !(header && header->is_unsuited); n += layout->words.target->isa.lanes) {
        for (int64_t run = 0; run < layout->runs; run++) {
            for (int64_t k = 0; k < p->K; k += layout->format->block) {
                unsigned found = pack_block(job, p, run, k, n);
                all |= found;
                if (header && found & CPU_UNSUITED) header->is_unsuited = true;
                if (header && found & CPU_HAS_ZEROS)
                    job->form.meets_zeros[(p->first_k + k) / layout->format->block] = 1;
            }
        }
    }
    return all;
}

unsigned fr_cpu_pack_scaled_panel(const cpu_scaled_matrix *layout, int64_t index, const cpu_float_matrix *source,
                                  void *panels) {
    const cpu_panel panel = fr_cpu_panel(&layout->words, index);
    part p = {*source, 0, layout->run_length, panel.first, panel.N};
    p.source.values += panel.first * source->n_stride;
    if (source->scale) p.source.scale += panel.first;
    return pack_part(&(packing){layout, {.panels = panels}}, &p);
}

static fr_status start_packing(packing *job, void *form) {
    job->form = parts_of(job->layout, form);
    FR_NEED(job->inverses = fr_alloc((size_t)job->layout->run_length, 3 * sizeof(float) + sizeof(atomic_bool)));
    job->roots = job->inverses + job->layout->run_length;
    job->counts = job->roots + job->layout->run_length;
    job->is_seen = (atomic_bool *)(job->counts + job->layout->run_length);
    return NULL;
}

static int compare_outliers(const void *first, const void *second) {
    const cpu_scaled_outlier *a = first, *b = second;
    if (a->n != b->n) return a->n < b->n ? -1 : 1;
    if (a->k != b->k) return a->k < b->k ? -1 : 1;
    return (a->value > b->value) - (a->value < b->value);
}

static void finish_packing(const packing *job) {
    drop_zero_rows(job);
    fr_free(job->inverses);
    if (!job->form.header->is_unsuited)
        qsort(job->form.outliers, (size_t)job->form.header->outlier_count, sizeof(cpu_scaled_outlier),
              compare_outliers);
}

static void balance_and_pack(const packing *job, const part *p) {
    measure_part(job, p);
    set_factors(job, p->first_k, p->K);
    pack_part(job, p);
}

fr_status fr_cpu_fill_scaled_form(const cpu_scaled_matrix *layout, const cpu_float_matrix *source, void *form) {
    packing job = {layout};
    FR_TRY(start_packing(&job, form));
    balance_and_pack(&job, &(part){*source, 0, layout->run_length, 0, layout->words.N});
    finish_packing(&job);
    return NULL;
}

// ---- Weights ----

// For a weight stored as [K, N], a piece is whole blocks of K.
static void pack_rows(const void *context, int64_t piece, const void *elements, int64_t count) {
    const packing *job = context;
    int64_t N = job->weight->N;
    balance_and_pack(job, &(part){{elements, 0, N, 1, job->weight->scale}, piece * job->piece_rows, count / N, 0, N});
}

// For a weight stored as [N, K], a piece is whole vectors of columns.
static part columns_part(const packing *job, int64_t first, const void *elements, int64_t count) {
    const cpu_matrix_source *weight = job->weight;
    cpu_float_matrix source = {elements, 1, job->layout->runs, weight->K, weight->scale ? weight->scale + first : NULL};
    return (part){source, 0, job->layout->run_length, first, count / weight->K};
}

static void measure_columns(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)piece;
    part p = columns_part(context, 0, elements, count);
    measure_part(context, &p);
}

static void pack_columns(const void *context, int64_t piece, const void *elements, int64_t count) {
    const packing *job = context;
    part p = columns_part(job, piece * job->piece_rows, elements, count);
    pack_part(job, &p);
}

static fr_status read_weight(packing *job) {
    const cpu_matrix_source *source = job->weight;
    const int64_t row = source->transposed ? source->K : source->N;
    cpu_weight_pieces pieces = {source->weight, .widen = true, .visit = measure_columns, .context = job};
    if (source->transposed) {
        for (int64_t n = 0; n < source->N; n += sample_period(job)) {
            pieces.first = source->first + n * row;
            pieces.count = pieces.piece = fr_min(SAMPLE_COLUMNS, source->N - n) * row;
            FR_TRY(fr_cpu_visit_weight(job->device, &pieces));
        }
        set_factors(job, 0, job->layout->run_length);
    }
    job->piece_rows = fr_round_up(fr_max(1, job->layout->words.target->blocking->weight_piece_elements / row),
                                  source->transposed ? CPU_MAX_LANES : job->layout->format->block);
    pieces.first = source->first;
    pieces.count = source->K * source->N;
    pieces.piece = job->piece_rows * row;
    pieces.visit = source->transposed ? pack_columns : pack_rows;
    return fr_cpu_visit_weight(job->device, &pieces);
}

typedef struct weight_form {
    cpu_lowering *lowering;
    packing job;
    fr_key key;
    bool *is_unsuited;
    const void **form;
} weight_form;

// It fails for a weight that does not suit, so that the form's memory is given back.
static fr_status fill_from_weight(const void *context, void *form) {
    const weight_form *wanted = context;
    packing job = wanted->job;
    FR_TRY(start_packing(&job, form));
    fr_status status = read_weight(&job);
    finish_packing(&job);
    *wanted->is_unsuited = !status && job.form.header->is_unsuited;
    return *wanted->is_unsuited ? fr_error(FERRULE_UNSUPPORTED, "the weights do not suit block scaling") : status;
}

static fr_status get_form(const weight_form *wanted) {
    fr_status status =
        fr_cpu_prepare(wanted->lowering, wanted->job.weight->weight, wanted->key,
                       fr_cpu_scaled_form_bytes(wanted->job.layout), fill_from_weight, wanted, wanted->form);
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
    const fr_key key =
        fr_key_int(fr_cpu_matrix_recipe("scaled panels", matrix->format->depth, source), matrix->format->block);
    const void *suits, *form = NULL;
    const weight_form wanted = {
        lowering, {matrix, .device = lowering->device, .weight = source}, key, &(bool){0}, &form};
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_key_string(key, "suits"), 1, fill_suits, &wanted, &suits));
    if (!*(const char *)suits) return NULL;
    if (!form) FR_TRY(get_form(&wanted));
    if (!*wanted.is_unsuited) fr_cpu_open_scaled_form(matrix, form);
    return NULL;
}
