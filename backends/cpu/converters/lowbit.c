// MatMulNBits. With a few rows, a GEMV reads the quantised weights directly. With more, a block of weights is
// dequantised into the cache, and the float GEMM multiplies by that.
#include "cpu/kernels/lowbit.h"

#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/epilogue.h"
#include "cpu/matrix.h"
#include "cpu/weight_pieces.h"
#include "graph/element.h"
#include "ops/nn/nbits.h"

typedef struct lowbit_matrix {
    cpu_matrix layout; // its K counts the 32-bit words of one column
    cpu_lowbit_panel form;
    fr_nbits sizes;
} lowbit_matrix;

typedef struct lowbit_step {
    const cpu_microkernel *gemv;
    lowbit_matrix weights;
    cpu_gemm gemm;
    int64_t block_rows, panels, expanded_blocks;
    cpu_ref input, output, workspace;
    cpu_planned_epilogue epilogue;
} lowbit_step;

static void multiply_block(const lowbit_step *step, const cpu_context *context, int64_t row, cpu_panel panel,
                           float *expanded) {
    const fr_nbits *sizes = &step->weights.sizes;
    cpu_lowbit_panel form = step->weights.form;
    form.blocks = (const uint32_t *)step->weights.layout.panels + panel.offset;
    form.width = panel.width;
    cpu_gemm gemm = step->gemm;
    gemm.M = fr_min(step->block_rows, gemm.M - row);
    gemm.N = panel.N;
    gemm.b = expanded;
    gemm.b_stride = panel.width;
    gemm.c = (float *)cpu_at(context, step->output) + row * gemm.c_stride + panel.first;
    if (gemm.bias) gemm.bias += panel.first;
    const float *input = (const float *)cpu_at(context, step->input) + row * gemm.a_stride;

    // The GEMV takes whole blocks only. A partial last block is dequantised, as all blocks are for more rows.
    int64_t block = gemm.M <= context->target->blocking->lowbit.gemv_rows ? sizes->k / sizes->block : 0;
    for (int64_t r = 0; block && r < gemm.M; r++) {
        float sums[CPU_MAX_PANEL_WIDTH] = {0};
        if (gemm.bias) memcpy(sums, gemm.bias, panel.width * sizeof *sums);
        step->gemv->lowbit_gemv(&form, block, input + r * gemm.a_stride, sums);
        memcpy(gemm.c + r * gemm.c_stride, sums, panel.N * sizeof *sums);
    }
    for (form.blocks += block * cpu_lowbit_block_words(&form); block < sizes->blocks; block += step->expanded_blocks) {
        int64_t count = fr_min(step->expanded_blocks, sizes->blocks - block);
        context->target->isa.lowbit->expand(&form, count, expanded);
        gemm.a = input + block * sizes->block;
        gemm.K = fr_min(count * sizes->block, sizes->k - block * sizes->block);
        gemm.accumulate = block > 0;
        gemm.prefetch = form.blocks += count * cpu_lowbit_block_words(&form);
        gemm.prefetch_bytes = count * cpu_lowbit_block_words(&form) * (int64_t)sizeof(uint32_t);
        cpu_run_microkernel(&step->weights.layout, &gemm);
    }
    cpu_epilogue epilogue = cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), row, panel.first);
    context->target->isa.gemm->epilogue(&epilogue, gemm.c, gemm.c_stride, gemm.M, panel.N);
}

static int64_t workspace_floats(const lowbit_step *step) {
    return step->expanded_blocks * step->weights.sizes.block * step->weights.layout.panel_width;
}

static void multiply_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const lowbit_step *step = params;
    float *expanded = (float *)cpu_at(context, step->workspace) + thread * workspace_floats(step);
    for (int64_t i = begin; i < end; i++)
        multiply_block(step, context, i / step->panels * step->block_rows,
                       fr_cpu_panel(&step->weights.layout, i % step->panels), expanded);
}

static fr_status run_lowbit(const void *params, const cpu_context *context) {
    const lowbit_step *step = params;
    enum { WEIGHT_COST = 2 }; // see fr_cpu_parallel
    int64_t cost = (fr_min(step->gemm.M, step->block_rows) + WEIGHT_COST) * step->weights.sizes.k *
                   step->weights.layout.panel_width / CPU_MULTIPLIES_PER_COST;
    fr_cpu_parallel(context, fr_ceil_div(step->gemm.M, step->block_rows) * step->panels, cost, multiply_blocks, step);
    return NULL;
}

typedef struct packing {
    const ferrule_device *device;
    const fr_node *node;
    const lowbit_matrix *matrix;
    ferrule_value *scales, *zeros;
    uint32_t *panels;
} packing;

static float zero_of(const packing *job, int64_t column, int64_t block) {
    const fr_nbits *sizes = &job->matrix->sizes;
    const fr_tensor *zeros = &job->zeros->tensor;
    if (zeros->dtype != FERRULE_UINT8) return (float)fr_get_real(zeros, column * sizes->blocks + block);
    return (float)fr_packed_value((const uint8_t *)zeros->data + column * sizes->zero_point_bytes, sizes->bits, block);
}

// A piece is the columns of one panel.
static void pack_panel(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)count;
    const packing *job = context;
    const fr_nbits *sizes = &job->matrix->sizes;
    cpu_panel panel = fr_cpu_panel(&job->matrix->layout, piece);
    cpu_lowbit_panel form = job->matrix->form;
    form.width = panel.width;
    const char *from = elements;
    for (int64_t n = 0; n < panel.N; n++)
        for (int64_t block = 0; block < sizes->blocks; block++) {
            uint32_t *to = job->panels + panel.offset + block * cpu_lowbit_block_words(&form) + n;
            float scale = (float)fr_get_real(&job->scales->tensor, (panel.first + n) * sizes->blocks + block);
            memcpy(to, &scale, sizeof scale);
            if (job->zeros) {
                float offset = (float)(1 << (sizes->bits - 1)) - zero_of(job, panel.first + n, block);
                memcpy(to += panel.width, &offset, sizeof offset);
            }
            for (int64_t word = 0; word < sizes->block * sizes->bits / 32; word++, from += sizeof *to)
                memcpy(to += panel.width, from, sizeof *to);
        }
}

static fr_status fill_panels(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    const fr_nbits *sizes = &job.matrix->sizes;
    int64_t column_bytes = sizes->blocks * sizes->block * sizes->bits / 8;
    cpu_weight_pieces pieces = {.weight = job.node->inputs[FR_NBITS_B]->weight,
                                .count = sizes->n * column_bytes,
                                .piece = job.matrix->layout.panel_width * column_bytes,
                                .visit = pack_panel,
                                .context = &job};
    job.panels = bytes;
    fr_status status = ferrule_weight_load(job.node->inputs[FR_NBITS_SCALES]->weight, &job.scales);
    if (!status && job.matrix->form.has_offsets)
        status = ferrule_weight_load(job.node->inputs[FR_NBITS_ZERO_POINTS]->weight, &job.zeros);
    if (!status) status = fr_cpu_visit_weight(job.device, &pieces);
    ferrule_value_release(job.scales);
    ferrule_value_release(job.zeros);
    return status;
}

static fr_status pack(cpu_lowering *lowering, const fr_node *node, lowbit_matrix *matrix) {
    const fr_nbits *sizes = &matrix->sizes;
    const fr_edge *zeros = fr_node_input(node, FR_NBITS_ZERO_POINTS);
    FR_TRY(fr_nbits_of(node, &matrix->sizes));
    matrix->form =
        (cpu_lowbit_panel){.bits = sizes->bits, .has_offsets = zeros != NULL, .block_k = sizes->block, .width = 1};
    matrix->layout =
        fr_cpu_matrix_layout(lowering->target, sizes->blocks * cpu_lowbit_block_words(&matrix->form), sizes->n);
    fr_key recipe = fr_key_int(fr_key_int(fr_cpu_recipe("low bits", sizes->bits, NULL, 0), sizes->block), sizes->n);
    recipe = fr_key_join(recipe, node->inputs[FR_NBITS_SCALES]->weight->key);
    if (zeros) recipe = fr_key_join(recipe, zeros->weight->key);
    packing job = {lowering->device, node, matrix};
    return fr_cpu_prepare(lowering, node->inputs[FR_NBITS_B]->weight, recipe, fr_cpu_matrix_bytes(&matrix->layout),
                          fill_panels, &job, &matrix->layout.panels);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *a = node->inputs[FR_NBITS_A], *out = node->outputs[0], *bias = fr_node_input(node, FR_NBITS_BIAS);
    lowbit_matrix weights;
    fr_view input, output;
    cpu_gemm gemm = {0};
    cpu_fusion fusion = fr_cpu_fusion_start(out, out->shape.rank - 1);
    FR_TRY(pack(lowering, node, &weights));
    FR_TRY(fr_cpu_rows_view(lowering, a, a->shape.rank - 1, &input, &gemm.a_stride));
    if (bias) FR_TRY(fr_cpu_fuse_bias(lowering, &fusion, bias, 1));
    FR_TRY(fr_cpu_fuse_readers(lowering, &fusion, false));
    FR_TRY(fr_cpu_rows_output(lowering, fusion.result, fusion.axis, &output, &gemm.c_stride));
    gemm.M = fr_shape_count(&a->shape) / weights.sizes.k;
    gemm.bias = fusion.bias;

    double bytes =
        (double)fr_cpu_matrix_bytes(&weights.layout) + 4.0 * (double)(gemm.M * (weights.sizes.k + weights.sizes.n));
    lowbit_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "low-bit dense", run_lowbit, sizeof *step,
                                                                   node->flops, bytes, .is_float_gemm = true});
    FR_NEED(step);
    *step = (lowbit_step){
        .gemv = fr_cpu_find_microkernel(lowering->target->processor.features, CPU_F32_LOWBIT),
        .block_rows = lowering->target->blocking->gemm.rows,
        .weights = weights,
        .gemm = gemm,
        .panels = fr_cpu_panel_count(&weights.layout),
        .expanded_blocks = fr_max(1, lowering->target->blocking->lowbit.expanded_k / weights.sizes.block),
        .input = fr_cpu_use(lowering, &input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &fusion),
    };
    return fr_cpu_temporary(lowering, lowering->threads * workspace_floats(step) * (int64_t)sizeof(float),
                            &step->workspace);
}

static const char *check(const ferrule_device *device, const fr_node *node) {
    (void)device;
    int64_t bits = ferrule_node_int(node, "bits", 4);
    if (fr_node_input(node, FR_NBITS_GROUPS)) return "its blocks are reordered";
    if (ferrule_node_int(node, "block_size", 0) % 8) return "its blocks are not a multiple of 8 long";
    return bits == 4 || bits == 8 ? NULL : "its weights have neither 4 nor 8 bits";
}

CPU_CONVERTER(lowbit, FR_OPS(MS_MatMulNBits), CPU_FLOATS, convert, .domain = FR_MICROSOFT,
              .constant_inputs = FERRULE_BIT(FR_NBITS_B) | FERRULE_BIT(FR_NBITS_SCALES) |
                                 FERRULE_BIT(FR_NBITS_ZERO_POINTS) | FERRULE_BIT(FR_NBITS_BIAS),
              .check = check);
