// Packing 8-bit weights into the panels that kernels/integer.h draws. The prepared form of each group is:
//
//   [ panels ][ int32 sum of each column ][ cpu_outlier_counts for each panel ][ room for each panel's outliers ]
//
// The last two are there only for CPU_U8_S8_SAFE_PAIRS.
#include "base/numbers.h"
#include "cpu/converters/integer.h"
#include "cpu/weight_pieces.h"

typedef struct cpu_outlier_counts {
    // 2 if quads are safe, and 1 if pairs are. 0 if there were too many outliers, which were then left in the panel.
    int32_t safe_words;
    int32_t counts[CPU_MAX_PANEL_VECTORS];
} cpu_outlier_counts;

typedef struct packing {
    const ferrule_device *device;
    const cpu_matrix_source *source;
    cpu_matrix layout;
    int64_t run_length, groups, group_bytes;
    bool takes_outliers;
    int64_t outlier_room, counts_offset, outliers_offset;
    const uint8_t *elements;
    int8_t *panels;
} packing;

int64_t fr_cpu_integer_panel_width(const cpu_target *target) {
    return (int64_t)fr_cpu_find_microkernel(target->processor.features, CPU_U8_S8)->tile_vectors * target->isa.lanes;
}

bool fr_cpu_has_byte_dot(const cpu_target *target) {
    const cpu_microkernel *kernel = fr_cpu_find_microkernel(target->processor.features, CPU_U8_S8);
    return kernel->needs & (CPU_HAS_AVX512_VNNI | CPU_HAS_AVX_VNNI | CPU_HAS_NEON_DOT);
}

// An outlier costs as much as a whole vector of words, so with more than this it is quicker to widen the panel.
static int64_t room_for_outliers(const cpu_matrix *layout, int64_t width) {
    return layout->K * (width / layout->target->isa.lanes) / layout->target->blocking->integer.vectors_per_outlier;
}

// Lists the weights that make a pair or a quad unsafe, which spans this many words. Returns false if there are more
// than `room`.
static bool find_outliers(const packing *job, const int8_t *words, int64_t width, int span, int64_t room,
                          cpu_outlier *outliers, int32_t *counts) {
    int64_t lanes = job->layout.target->isa.lanes, run_words = fr_ceil_div(job->run_length, CPU_WORD_BYTES);
    for (int64_t v = 0; v < width / lanes; v++) {
        counts[v] = 0;
        for (int64_t first = 0; first < job->layout.K; first += span) {
            for (int pair = 0; pair < lanes * CPU_WORD_BYTES; pair += 2) {
                int positive = 0, negative = 0;
                for (int i = 0; i < 2 * span; i++) {
                    const int64_t word = first + i / 2;
                    const int8_t weight = words[(word * width + v * lanes) * CPU_WORD_BYTES + pair + i % 2];
                    const int up = weight > 0 ? weight : 0, down = up - weight;
                    if (positive + up <= CPU_SAFE_PAIR_SUM && negative + down <= CPU_SAFE_PAIR_SUM) {
                        positive += up;
                        negative += down;
                        continue;
                    }
                    if (room-- == 0) return false;
                    *outliers++ = (cpu_outlier){word / run_words, word % run_words, pair + i % 2, weight};
                    counts[v]++;
                }
            }
        }
    }
    return true;
}

static void take_outliers(const packing *job, int64_t index, const cpu_panel *panel) {
    int8_t *words = job->panels + panel->offset * CPU_WORD_BYTES;
    cpu_outlier_counts *found = (cpu_outlier_counts *)(job->panels + job->counts_offset) + index;
    cpu_outlier *outlier = (cpu_outlier *)(job->panels + job->outliers_offset) + index * job->outlier_room;
    int64_t lanes = job->layout.target->isa.lanes, run_words = fr_ceil_div(job->run_length, CPU_WORD_BYTES);
    const int64_t room = room_for_outliers(&job->layout, panel->width);
    const int64_t quad_room = room / job->layout.target->blocking->integer.quad_outlier_parts;
    if (run_words % 2 == 0 && find_outliers(job, words, panel->width, 2, quad_room, outlier, found->counts))
        found->safe_words = 2;
    else
        found->safe_words = find_outliers(job, words, panel->width, 1, room, outlier, found->counts);
    for (int64_t v = 0; v < CPU_MAX_PANEL_VECTORS && found->safe_words; v++) {
        for (int32_t i = 0; i < found->counts[v]; i++, outlier++) {
            int64_t word = outlier->run * run_words + outlier->word;
            words[(word * panel->width + v * lanes) * CPU_WORD_BYTES + outlier->byte] = 0;
        }
    }
}

static void pack_panel(const packing *job, int64_t index) {
    const cpu_matrix_source *source = job->source;
    cpu_panel panel = fr_cpu_panel(&job->layout, index);
    int32_t *sums = (int32_t *)(job->panels + fr_cpu_matrix_bytes(&job->layout)) + panel.first;
    uint8_t flip = source->weight->tensor.dtype == FERRULE_UINT8 ? CPU_SIGN_BIT : 0;
    int64_t taps = fr_max(source->taps, 1), channels = source->K / taps;
    int64_t k_stride = source->transposed ? 1 : source->N, n_stride = source->transposed ? source->K : 1;
    for (int64_t k = 0; k < source->K; k++) {
        int64_t padded = k / job->run_length * fr_round_up(job->run_length, CPU_WORD_BYTES) + k % job->run_length;
        const uint8_t *from = job->elements + (k % channels * taps + k / channels) * k_stride + panel.first * n_stride;
        int8_t *to = job->panels + (panel.offset + padded / CPU_WORD_BYTES * panel.width) * CPU_WORD_BYTES +
                     padded % CPU_WORD_BYTES;
        for (int64_t n = 0; n < panel.N; n++) {
            int8_t weight = (int8_t)(from[n * n_stride] ^ flip);
            to[n * CPU_WORD_BYTES] = weight;
            sums[n] = (int32_t)((uint32_t)sums[n] + (uint32_t)weight);
        }
    }
    if (job->takes_outliers) take_outliers(job, index, &panel);
}

static void pack_task(const void *context, int64_t task, int thread) {
    (void)thread;
    packing job = *(const packing *)context;
    const int64_t panels = fr_cpu_panel_count(&job.layout), group = task / panels;
    job.elements += group * job.source->K * job.source->N;
    job.panels += group * job.group_bytes;
    pack_panel(&job, task % panels);
}

static fr_status fill_panels(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    int64_t count = job.groups * job.source->K * job.source->N, tasks = job.groups * fr_cpu_panel_count(&job.layout);
    uint8_t *elements = fr_alloc_aligned(count);
    FR_NEED(job.elements = elements);
    job.panels = bytes;
    fr_status status = ferrule_weight_read(job.source->weight, job.source->first, count, elements);
    if (!status) fr_pool_for(job.device->pool, job.device->settings->threads, tasks, pack_task, &job);
    fr_free(elements);
    return status;
}

fr_status fr_cpu_pack_integer_groups(cpu_lowering *lowering, const cpu_matrix_source *first, int64_t run_length,
                                     int64_t count, cpu_integer_matrix *matrices) {
    int64_t runs = first->K / run_length, run_words = fr_ceil_div(run_length, CPU_WORD_BYTES);
    bool places_fit = fr_max(runs, run_words) <= UINT16_MAX; // in a cpu_outlier
    cpu_matrix layout = fr_cpu_typed_layout(lowering->target, CPU_U8_S8 | (places_fit ? CPU_U8_S8_SAFE_PAIRS : 0),
                                            runs * run_words, first->N);
    packing job = {lowering->device, first, layout, run_length, count};
    job.takes_outliers = layout.kernel->types == CPU_U8_S8_SAFE_PAIRS;
    int64_t panel_counts = job.takes_outliers ? fr_cpu_panel_count(&layout) : 0;
    job.outlier_room = room_for_outliers(&layout, layout.panel_width);
    job.counts_offset = fr_cpu_matrix_bytes(&layout) + fr_round_up(layout.N, CPU_MAX_LANES) * (int64_t)sizeof(int32_t);
    job.outliers_offset = job.counts_offset + panel_counts * (int64_t)sizeof(cpu_outlier_counts);
    int64_t outlier_bytes = panel_counts * job.outlier_room * (int64_t)sizeof(cpu_outlier);
    job.group_bytes = fr_round_up(job.outliers_offset + outlier_bytes, FR_ALIGNMENT);
    fr_key recipe = fr_cpu_matrix_recipe(job.takes_outliers ? "safe pairs" : "bytes", run_length, first);
    const void *all;
    FR_TRY(fr_cpu_prepare(lowering, first->weight, fr_key_int(recipe, count), count * job.group_bytes, fill_panels,
                          &job, &all));

    for (int64_t i = 0; i < count; i++) {
        const char *packed = layout.panels = (const char *)all + i * job.group_bytes;
        matrices[i] = (cpu_integer_matrix){
            .layout = layout,
            .column_sums = (const int32_t *)(packed + fr_cpu_matrix_bytes(&layout)),
            .panel_counts = job.takes_outliers ? (const cpu_outlier_counts *)(packed + job.counts_offset) : NULL,
            .outliers = (const cpu_outlier *)(packed + job.outliers_offset),
            .outlier_room = job.outlier_room,
        };
    }
    return NULL;
}

fr_status fr_cpu_pack_integers(cpu_lowering *lowering, const cpu_matrix_source *source, int64_t run_length,
                               cpu_integer_matrix *matrix) {
    return fr_cpu_pack_integer_groups(lowering, source, run_length, 1, matrix);
}

bool fr_cpu_panel_has_safe_pairs(const cpu_integer_matrix *matrix, int64_t index, cpu_integer_gemm *gemm) {
    if (!matrix->panel_counts || !matrix->panel_counts[index].safe_words) return false;
    gemm->has_safe_quads = matrix->panel_counts[index].safe_words == 2 && gemm->words % 2 == 0;
    gemm->outliers = matrix->outliers + index * matrix->outlier_room;
    int64_t room = matrix->outlier_room; // the counts are clamped, because they may have been read from a damaged file
    for (int v = 0; v < CPU_MAX_PANEL_VECTORS; v++)
        room -= gemm->outlier_counts[v] = (int32_t)fr_clamp(matrix->panel_counts[index].counts[v], 0, room);
    return true;
}

fr_status fr_cpu_weight_zero_points(cpu_lowering *lowering, const fr_node *node, int64_t columns,
                                    const int32_t **zeros) {
    const fr_edge *edge = fr_node_input(node, 3);
    cpu_constant given = {0};
    if (edge) FR_TRY(fr_cpu_read_constant(lowering, edge, &given));
    int32_t *values = fr_arena_alloc(lowering->arena, columns + CPU_MAX_LANES, sizeof *values);
    FR_NEED(values);
    const uint8_t *bytes = given.elements;
    bool is_unsigned = node->inputs[1]->type.dtype == FERRULE_UINT8;
    for (int64_t n = 0; n < columns; n++) {
        uint8_t byte = bytes ? bytes[n * given.step] : 0;
        values[n] = is_unsigned ? byte - CPU_SIGN_BIT : (int8_t)byte;
        if (values[n]) *zeros = values;
    }
    return NULL;
}
