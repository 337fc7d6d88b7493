// Packing the weights of MatMulNBits into panels; see kernels/lowbit.h. Values, scales and zero points are each read a
// piece at a time, so that no unpacked copy is ever resident.
#include <stdatomic.h>
#include <string.h>

#include "cpu/converters/lowbit.h"
#include "cpu/weight_pieces.h"
#include "graph/element.h"
#include "graph/half.h"

static uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static void store_scale(cpu_scale_type type, char *row, int64_t index, float x) {
    if (type == CPU_SCALES_F32)
        ((float *)row)[index] = x;
    else
        ((uint16_t *)row)[index] = type == CPU_SCALES_F16 ? fr_float_to_float16(x) : (uint16_t)(bits_of(x) >> 16);
}

static float load_scale(cpu_scale_type type, const char *row, int64_t index) {
    if (type == CPU_SCALES_F32) return ((const float *)row)[index];
    uint16_t half = ((const uint16_t *)row)[index];
    if (type == CPU_SCALES_F16) return fr_float16_to_float(half);
    float x;
    memcpy(&x, &(uint32_t){(uint32_t)half << 16}, sizeof x);
    return x;
}

// ---- Choosing the scales' type ----

// Scales that come from a 16-bit model often fit in 16 bits, even when they are stored as float32. That takes a tenth
// off the bytes that a GEMV reads, for blocks of 32 4-bit weights.
typedef struct survey {
    const ferrule_device *device;
    const fr_weight *scales;
    atomic_bool *beyond_f16, *beyond_bf16;
} survey;

static void survey_piece(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)piece;
    const survey *job = context;
    const float *scales = elements;
    uint32_t all_bits = 0;
    for (int64_t i = 0; i < count; i++) all_bits |= bits_of(scales[i]);
    if (all_bits & 0xffff) *job->beyond_bf16 = true;
    for (int64_t i = 0; i < count && !*job->beyond_f16; i++)
        if (fr_float16_to_float(fr_float_to_float16(scales[i])) != scales[i]) *job->beyond_f16 = true;
}

static fr_status fill_scale_type(const void *context, void *bytes) {
    atomic_bool beyond_f16 = false, beyond_bf16 = false;
    survey job = *(const survey *)context;
    job.beyond_f16 = &beyond_f16;
    job.beyond_bf16 = &beyond_bf16;
    enum { PIECE = 16384 };
    FR_TRY(fr_cpu_visit_weight(job.device, &(cpu_weight_pieces){.weight = job.scales,
                                                                .count = fr_shape_count(&job.scales->tensor.shape),
                                                                .piece = PIECE,
                                                                .widen = true,
                                                                .visit = survey_piece,
                                                                .context = &job}));
    *(uint8_t *)bytes = !beyond_bf16 ? CPU_SCALES_BF16 : !beyond_f16 ? CPU_SCALES_F16 : CPU_SCALES_F32;
    return NULL;
}

// The offsets that follow from packed zero points are whole numbers up to 128, which every type holds.
static fr_status choose_scale_type(cpu_lowering *lowering, const fr_node *node, cpu_scale_type *type) {
    const fr_edge *zeros = fr_node_input(node, FR_NBITS_ZERO_POINTS);
    *type = CPU_SCALES_F32;
    if (zeros && zeros->type.dtype != FERRULE_UINT8) return NULL;
    survey job = {lowering->device, node->inputs[FR_NBITS_SCALES]->weight};
    const void *found;
    FR_TRY(fr_cpu_prepare(lowering, job.scales, fr_cpu_recipe("scale type", 0, NULL, 0), 1, fill_scale_type, &job,
                          &found));
    *type = *(const uint8_t *)found;
    return NULL;
}

// ---- Packing ----

typedef struct packing packing;
// Packs the elements that one of the node's inputs has for a column. `block` is the first block of the column's panel,
// and `n` is the column's place in that panel.
typedef void column_fn(const packing *job, const void *elements, char *block, int64_t n);

struct packing {
    const ferrule_device *device;
    const fr_node *node;
    const cpu_lowbit_matrix *matrix;
    char *panels;
    // Of the input that is being read.
    column_fn *pack_column;
    ferrule_dtype dtype;
    int64_t column_elements, piece_columns;
};

// From eight nibbles in order to the order of cpu_lowbit_field: swaps the middle bytes, then each half's middle
// nibbles.
static uint32_t interleave_nibbles(uint32_t word) {
    uint32_t moved = (word ^ word >> 8) & 0x0000ff00;
    word ^= moved | moved << 8;
    moved = (word ^ word >> 4) & 0x00f000f0;
    return word ^ (moved | moved << 4);
}

static void pack_values(const packing *job, const void *elements, char *block, int64_t n) {
    const cpu_lowbit_form form = job->matrix->form;
    const int64_t blocks = job->matrix->sizes.blocks, words = form.block_k * form.bits / 32;
    const char *from = elements;
    for (int64_t i = 0; i < blocks; i++, block += cpu_lowbit_block_bytes(&form)) {
        uint32_t *to = (uint32_t *)(block + cpu_lowbit_header_bytes(&form)) + n, word;
        for (int64_t w = 0; w < words; w++, from += sizeof word) {
            memcpy(&word, from, sizeof word);
            to[w * form.width] = form.bits == 4 ? interleave_nibbles(word) : word;
        }
    }
}

static void pack_scales(const packing *job, const void *elements, char *block, int64_t n) {
    const cpu_lowbit_form form = job->matrix->form;
    for (int64_t i = 0; i < job->matrix->sizes.blocks; i++, block += cpu_lowbit_block_bytes(&form))
        store_scale(form.scale_type, block, n, ((const float *)elements)[i]);
}

static void pack_offsets(const packing *job, const void *elements, char *block, int64_t n) {
    const cpu_lowbit_form form = job->matrix->form;
    const fr_tensor zeros = {.dtype = job->dtype, .data = (void *)elements};
    for (int64_t i = 0; i < job->matrix->sizes.blocks; i++, block += cpu_lowbit_block_bytes(&form)) {
        double zero = job->dtype == FERRULE_UINT8 ? fr_packed_value(elements, form.bits, i) : fr_get_real(&zeros, i);
        store_scale(form.scale_type, block, form.width + n, (float)(1 << (form.bits - 1)) - (float)zero);
    }
}

static void pack_piece(const void *context, int64_t piece, const void *elements, int64_t count) {
    const packing *job = context;
    const int64_t width = job->matrix->form.width, size = (int64_t)ferrule_dtype_size(job->dtype);
    for (int64_t i = 0, column = piece * job->piece_columns; i < count; i += job->column_elements, column++)
        job->pack_column(job, (const char *)elements + i * size,
                         job->panels + column / width * job->matrix->panel_bytes, column % width);
}

static fr_status pack_input(packing job, int input, column_fn *pack_column, int64_t piece_elements) {
    const fr_weight *weight = job.node->inputs[input]->weight;
    int64_t count = fr_shape_count(&weight->tensor.shape);
    job.pack_column = pack_column;
    job.dtype = fr_dtype_is_half(weight->tensor.dtype) ? FERRULE_FLOAT32 : weight->tensor.dtype;
    job.column_elements = count / job.matrix->sizes.n;
    job.piece_columns = fr_round_up(fr_ceil_div(piece_elements, job.column_elements), job.matrix->form.width);
    return fr_cpu_visit_weight(job.device, &(cpu_weight_pieces){.weight = weight,
                                                                .count = count,
                                                                .piece = job.piece_columns * job.column_elements,
                                                                .widen = true,
                                                                .visit = pack_piece,
                                                                .context = &job});
}

static fr_status fill_panels(const void *context, void *bytes) {
    enum { VALUES_PIECE = 65536, SCALES_PIECE = 4096 };
    packing job = *(const packing *)context;
    job.panels = bytes;
    FR_TRY(pack_input(job, FR_NBITS_B, pack_values, VALUES_PIECE));
    FR_TRY(pack_input(job, FR_NBITS_SCALES, pack_scales, SCALES_PIECE));
    return job.matrix->form.has_offsets ? pack_input(job, FR_NBITS_ZERO_POINTS, pack_offsets, SCALES_PIECE) : NULL;
}

fr_status fr_cpu_pack_lowbit(cpu_lowering *lowering, const fr_node *node, cpu_lowbit_matrix *matrix) {
    const fr_nbits *sizes = &matrix->sizes;
    const fr_edge *zeros = fr_node_input(node, FR_NBITS_ZERO_POINTS);
    cpu_lowbit_form *form = &matrix->form;
    FR_TRY(fr_nbits_of(node, &matrix->sizes));
    matrix->kernel = fr_cpu_find_microkernel(lowering->target->processor.features,
                                             sizes->rounds_input ? CPU_S8_LOWBIT : CPU_F32_LOWBIT);
    *form = (cpu_lowbit_form){.bits = sizes->bits,
                              .has_offsets = zeros != NULL,
                              .block_k = sizes->block,
                              .width = (int64_t)matrix->kernel->tile_vectors * lowering->target->isa.lanes};
    FR_TRY(choose_scale_type(lowering, node, &form->scale_type));
    matrix->panel_count = fr_ceil_div(sizes->n, form->width);
    matrix->panel_bytes = sizes->blocks * cpu_lowbit_block_bytes(form);

    int64_t layout[] = {sizes->block, sizes->n, form->width};
    fr_key recipe = fr_key_bytes(fr_cpu_recipe("low-bit panels", sizes->bits, NULL, 0), layout, sizeof layout);
    recipe = fr_key_join(recipe, node->inputs[FR_NBITS_SCALES]->weight->key);
    if (zeros) recipe = fr_key_join(recipe, zeros->weight->key);
    const void *panels;
    FR_TRY(fr_cpu_prepare(lowering, node->inputs[FR_NBITS_B]->weight, recipe, matrix->panel_count * matrix->panel_bytes,
                          fill_panels, &(packing){lowering->device, node, matrix}, &panels));
    matrix->panels = panels;
    return NULL;
}

// ---- Reading back ----

void fr_cpu_lowbit_column(const cpu_lowbit_matrix *matrix, int64_t column, float *weights) {
    const cpu_lowbit_form form = matrix->form;
    const int64_t n = column % form.width, K = matrix->sizes.k;
    const int fields = 32 / form.bits;
    const char *block = matrix->panels + column / form.width * matrix->panel_bytes;
    for (int64_t k = 0; k < K; block += cpu_lowbit_block_bytes(&form)) {
        float scale = load_scale(form.scale_type, block, n), zero = (float)(1 << (form.bits - 1));
        if (form.has_offsets) zero -= load_scale(form.scale_type, block, form.width + n);
        const uint32_t *word = (const uint32_t *)(block + cpu_lowbit_header_bytes(&form)) + n;
        for (int64_t end = fr_min(k + form.block_k, K); k < end; word += form.width)
            for (int i = 0; i < fields && k < end; i++) {
                uint32_t value = *word >> cpu_lowbit_field(form.bits, i) * form.bits & ((1U << form.bits) - 1);
                weights[k++] = ((float)value - zero) * scale;
            }
    }
}
