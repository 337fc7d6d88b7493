// Packing B for the block-scaled GEMM.
#include "cpu/scaled_packing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// A matrix with more outliers than this does not suit: they would take much of the time that it saves.
#define WEIGHTS_PER_OUTLIER 512
#define SPARE_OUTLIERS 16
// A matrix does not suit if a smaller share of a block's rows is other than 0. Each result then depends on too few
// elements of A for a check of the whole block to tell whether they are drowned.
#define MIN_DENSITY (1 / 3.0f)
// Nor does it if all the rows of a block are smaller than this, where the scales would have to be subnormal.
#define MIN_ROW_SIZE 1e-32f
// No factor is smaller than this, so that balancing rarely makes an element of A subnormal.
#define MIN_FACTOR 0x1p-40f
// With a calibration, each term of a block counts as this share of the mean term larger than it was.
#define LEAST_TERM 0.3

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

static int64_t outlier_room(const cpu_scaled_matrix *layout) {
    return layout->runs * layout->run_length * layout->words.N / WEIGHTS_PER_OUTLIER + SPARE_OUTLIERS;
}

static int64_t panels_at(const cpu_scaled_matrix *layout) {
    int64_t blocks = cpu_scaled_run_blocks(layout);
    return FR_ALIGNMENT + fr_round_up(layout->run_length * (int64_t)(sizeof(float) + 1) + blocks, FR_ALIGNMENT);
}

static int64_t faintest_bytes(const cpu_scaled_matrix *layout) {
    return fr_round_up(layout->words.N, CPU_MAX_LANES) * cpu_faintest_in_column(layout);
}

int64_t fr_cpu_scaled_form_bytes(const cpu_scaled_matrix *layout) {
    return panels_at(layout) + fr_cpu_matrix_bytes(&layout->words) + faintest_bytes(layout) +
           outlier_room(layout) * (int64_t)sizeof(cpu_scaled_outlier);
}

static cpu_form_parts parts_of(const cpu_scaled_matrix *layout, char *form) {
    float *factors = (float *)(form + FR_ALIGNMENT);
    uint8_t *zeros = (uint8_t *)(factors + layout->run_length);
    char *panels = form + panels_at(layout), *faintest = panels + fr_cpu_matrix_bytes(&layout->words);
    return (cpu_form_parts){
        .header = (cpu_form_header *)form,
        .factors = factors,
        .element_meets_zeros = zeros,
        .meets_zeros = (atomic_uchar *)(zeros + layout->run_length),
        .panels = (uint32_t *)panels,
        .faintest = (uint8_t *)faintest,
        .outliers = (cpu_scaled_outlier *)(faintest + faintest_bytes(layout)),
    };
}

bool fr_cpu_open_scaled_form(cpu_scaled_matrix *matrix, const void *form) {
    const cpu_form_parts parts = parts_of(matrix, (char *)form);
    if (parts.header->is_unsuited) return false;
    matrix->words.panels = parts.panels;
    matrix->factors = parts.factors;
    matrix->meets_zeros = (const uint8_t *)parts.meets_zeros;
    matrix->element_meets_zeros = parts.element_meets_zeros;
    matrix->faintest = parts.faintest;
    matrix->outliers = parts.outliers;
    matrix->outlier_count = parts.header->outlier_count;
    return true;
}

// ---- Balancing ----

static int64_t samples_in_row(const cpu_scaled_packing *job) {
    const int64_t N = job->layout->words.N, period = cpu_sample_period(job);
    return job->layout->runs * (N / period * CPU_SAMPLE_COLUMNS + fr_min(N % period, CPU_SAMPLE_COLUMNS));
}

// A row's size is the square of the mean square root of its magnitudes. Unlike a norm, that hardly notices an outlier,
// or how large each column is.
void fr_cpu_measure_part(const cpu_scaled_packing *job, const cpu_matrix_part *p) {
    const cpu_scaled_kernels *kernels = job->layout->words.target->isa.scaled;
    const cpu_float_matrix *source = &p->source;
    float *roots = job->roots + p->first_k, *counts = job->counts + p->first_k;
    for (int64_t run = 0; run < job->layout->runs; run++) {
        for (int64_t first = 0; first < p->N; first += cpu_sample_period(job)) {
            const float *values = source->values + run * source->run_stride + first * source->n_stride;
            const int64_t columns = fr_min(CPU_SAMPLE_COLUMNS, p->N - first);
            for (int64_t n = 0; n < columns && source->k_stride == 1; n++)
                kernels->add_roots(values + n * source->n_stride, p->K, roots, counts);
            for (int64_t k = 0; k < p->K && source->k_stride != 1; k++) {
                float row[CPU_SAMPLE_COLUMNS], nonzero;
                const float *stored = values + k * source->k_stride;
                for (int64_t n = 0; n < columns && source->n_stride != 1; n++) row[n] = stored[n * source->n_stride];
                roots[k] += kernels->sum_roots(source->n_stride == 1 ? stored : row, columns, &nonzero);
                counts[k] += nonzero;
            }
        }
    }
}

// The error of a rotated block follows the norms of both operands. It is least if each element of A and its row of B
// are of equal size, so where A's sizes are known, `sizes` is divided by the root of each term's typical size. Terms
// that were small in the samples count as larger, which bounds the harm when other inputs differ.
static void share_with_inputs(float *sizes, const float *rms, int64_t length) {
    double mean = 0;
    for (int64_t k = 0; k < length; k++) mean += (double)sizes[k] * rms[k] / (double)length;
    if (!(mean > 0) || isinf(mean)) return;
    for (int64_t k = 0; k < length; k++) sizes[k] /= (float)sqrt(fabs((double)sizes[k] * rms[k] / mean) + LEAST_TERM);
}

// Arbitrary signs for a rotated block. Without them, one with a large mean would become a single large element.
static float sign_of_element(int64_t k) {
    static const uint16_t bits[] = {0x0dbe, 0xcc40, 0xbed0, 0xb942, 0x2c2d, 0x218c, 0x1645, 0x19e0};
    return bits[k / 16 % FR_COUNT_OF(bits)] >> k % 16 & 1 ? -1 : 1;
}

// The factors are powers of the square root of 2, or of its fourth root where the block is rotated. They go up to 1 in
// each block, so that balancing cannot make A overflow. A row that seems to be all zeros gets its block's mean size.
static void set_block_factors(const cpu_scaled_packing *job, int64_t first, int64_t length) {
    const cpu_scaled_matrix *layout = job->layout;
    float *roots = job->roots + first, *counts = job->counts + first, largest = 0, total = 0, found = 0, nonzero = 0;
    for (int64_t k = 0; k < length; k++) {
        if (counts[k] == 0) continue;
        roots[k] /= counts[k];
        largest = fmaxf(largest, roots[k]);
        total += roots[k];
        nonzero += counts[k];
        found++;
    }
    if (nonzero < MIN_DENSITY * found * (float)samples_in_row(job)) job->form.header->is_unsuited = true;
    if (found > 0 && largest * largest < MIN_ROW_SIZE) job->form.header->is_unsuited = true;
    float sizes[CPU_MAX_SCALED_BLOCK], most = 0;
    for (int64_t k = 0; k < length; k++) {
        float share = (counts[k] > 0 ? roots[k] : total / found) / largest;
        sizes[k] = share > 0 ? fmaxf(share * share, MIN_FACTOR) : 1;
    }
    if (layout->calibration) share_with_inputs(sizes, layout->calibration->rms + first, length);
    for (int64_t k = 0; k < length; k++) most = fmaxf(most, sizes[k]);
    const float steps = layout->format->is_rotated ? 4 : 2;
    for (int64_t k = 0; k < length; k++) {
        float factor = exp2f(roundf(steps * log2f(sizes[k] / most)) / steps);
        if (layout->format->is_rotated) factor *= sign_of_element(k);
        job->form.factors[first + k] = factor;
        job->inverses[first + k] = 1 / factor;
    }
}

void fr_cpu_set_factors(const cpu_scaled_packing *job, int64_t first, int64_t count) {
    const int64_t block = job->layout->format->block;
    for (int64_t end = first + count; first < end; first += block)
        set_block_factors(job, first, fr_min(block, end - first));
}

// `values` has a vector for each of `length` rows from `first` on.
static void note_unsampled_values(const cpu_scaled_packing *job, const float *values, int64_t first, int64_t length) {
    const int lanes = job->layout->words.target->isa.lanes;
    for (int64_t k = 0; k < length; k++)
        for (int n = 0; job->counts[first + k] == 0 && n < lanes && !job->is_seen[first + k]; n++)
            if (values[k * lanes + n] != 0) job->is_seen[first + k] = true;
}

// No result depends on an element of A whose row is all zeros, unless it is not finite. A factor of 0 does just that.
static void drop_zero_rows(const cpu_scaled_packing *job) {
    for (int64_t k = 0; k < job->layout->run_length; k++)
        if (job->counts[k] == 0 && !job->is_seen[k]) job->form.factors[k] = 0;
}

// ---- Rounding ----

typedef struct block_place {
    const cpu_scaled_packing *job;
    int64_t k, n;
} block_place;

static void add_outlier(void *context, cpu_scaled_outlier outlier) {
    const block_place *place = context;
    const cpu_form_parts *form = &place->job->form;
    int64_t index = form->header->outlier_count++;
    if (index < outlier_room(place->job->layout))
        form->outliers[index] =
            (cpu_scaled_outlier){outlier.n + (int32_t)place->n, outlier.k + (int32_t)place->k, outlier.value};
    else
        form->header->is_unsuited = true;
}

// Packs the block that starts at element k of a run, for the vector of columns from n on. Both count within the part.
static unsigned pack_block(const cpu_scaled_packing *job, const cpu_matrix_part *p, int64_t run, int64_t k, int64_t n) {
    const cpu_scaled_matrix *layout = job->layout;
    const cpu_isa *isa = &layout->words.target->isa;
    const cpu_float_matrix *source = &p->source;
    const int64_t length = fr_min(layout->format->block, p->K - k), first_k = p->first_k + k, column = p->first_n + n;
    _Alignas(FR_ALIGNMENT) float values[CPU_MAX_SCALED_BLOCK * CPU_MAX_LANES];
    isa->gemm->pack(source->values + run * source->run_stride + k * source->k_stride + n * source->n_stride,
                    source->k_stride, source->n_stride, length, fr_min(isa->lanes, p->N - n),
                    source->scale ? source->scale + n : NULL, values, isa->lanes);
    note_unsampled_values(job, values, first_k, length);
    isa->scaled->multiply_vectors(values, job->inverses + first_k, length);

    const cpu_panel panel = fr_cpu_panel(&layout->words, column / layout->words.panel_width);
    int64_t row =
        run * cpu_run_panel_rows(layout->format, layout->run_length) + cpu_run_panel_rows(layout->format, first_k);
    const int64_t block = run * cpu_scaled_run_blocks(layout) + first_k / layout->format->block;
    const int64_t entries = panel.first * cpu_faintest_in_column(layout) + block * CPU_FAINTEST_ROWS * panel.width;
    return layout->format->round_columns(&(cpu_column_block){
        .values = values,
        .length = length,
        .target = job->form.panels + panel.offset + row * panel.width + column - panel.first,
        .faintest = layout->format->is_rotated ? NULL : job->form.faintest + entries + column - panel.first,
        .width = panel.width,
        .add_outlier = add_outlier,
        .context = &(block_place){job, run * layout->run_length + first_k, column},
        .row_has_zeros = job->form.element_meets_zeros + first_k,
    });
}

void fr_cpu_pack_part(const cpu_scaled_packing *job, const cpu_matrix_part *p) {
    const cpu_scaled_matrix *layout = job->layout;
    cpu_form_header *header = job->form.header;
    for (int64_t n = 0; n < p->N && !header->is_unsuited; n += layout->words.target->isa.lanes) {
        for (int64_t run = 0; run < layout->runs; run++) {
            for (int64_t k = 0; k < p->K; k += layout->format->block) {
                const unsigned found = pack_block(job, p, run, k, n);
                if (found & CPU_UNSUITED) header->is_unsuited = true;
                if (found & CPU_HAS_ZEROS) job->form.meets_zeros[(p->first_k + k) / layout->format->block] = 1;
            }
        }
    }
}

int64_t fr_cpu_packing_scratch_bytes(const cpu_scaled_matrix *layout) {
    return layout->run_length * (int64_t)(3 * sizeof(float) + sizeof(atomic_bool));
}

cpu_scaled_packing fr_cpu_start_packing(const cpu_scaled_matrix *layout, void *form, void *scratch) {
    const int64_t length = layout->run_length;
    float *floats = scratch;
    return (cpu_scaled_packing){layout,          parts_of(layout, form), floats,
                                floats + length, floats + 2 * length,    (atomic_bool *)(floats + 3 * length)};
}

static int compare_outliers(const void *first, const void *second) {
    const cpu_scaled_outlier *a = first, *b = second;
    if (a->n != b->n) return a->n < b->n ? -1 : 1;
    if (a->k != b->k) return a->k < b->k ? -1 : 1;
    return (a->value > b->value) - (a->value < b->value);
}

void fr_cpu_finish_packing(const cpu_scaled_packing *job) {
    drop_zero_rows(job);
    if (!job->form.header->is_unsuited)
        qsort(job->form.outliers, (size_t)job->form.header->outlier_count, sizeof(cpu_scaled_outlier),
              compare_outliers);
}

static void pack_whole(const cpu_scaled_matrix *layout, const cpu_float_matrix *source, void *form, void *scratch) {
    const cpu_scaled_packing job = fr_cpu_start_packing(layout, form, scratch);
    const cpu_matrix_part whole = {*source, 0, layout->run_length, 0, layout->words.N};
    fr_cpu_measure_part(&job, &whole);
    fr_cpu_set_factors(&job, 0, layout->run_length);
    fr_cpu_pack_part(&job, &whole);
    fr_cpu_finish_packing(&job);
}

fr_status fr_cpu_fill_scaled_form(const cpu_scaled_matrix *layout, const cpu_float_matrix *source, void *form) {
    void *scratch = fr_alloc(1, (size_t)fr_cpu_packing_scratch_bytes(layout));
    FR_NEED(scratch);
    pack_whole(layout, source, form, scratch);
    fr_free(scratch);
    return NULL;
}

// The scratch memory comes first, so that one stretch holds all that must start zeroed.
static int64_t form_in_room(const cpu_scaled_matrix *layout) {
    return fr_round_up(fr_cpu_packing_scratch_bytes(layout), FR_ALIGNMENT);
}

int64_t fr_cpu_scaled_room_bytes(const cpu_scaled_matrix *layout) {
    return form_in_room(layout) + fr_round_up(fr_cpu_scaled_form_bytes(layout), FR_ALIGNMENT);
}

bool fr_cpu_pack_scaled_in_room(cpu_scaled_matrix *matrix, const cpu_float_matrix *source, void *room) {
    void *form = (char *)room + form_in_room(matrix);
    memset(room, 0, (size_t)(form_in_room(matrix) + panels_at(matrix)));
    pack_whole(matrix, source, form, room);
    return fr_cpu_open_scaled_form(matrix, form);
}
