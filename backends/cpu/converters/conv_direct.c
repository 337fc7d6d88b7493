// Convolution as a GEMM whose rows are read straight from the image.
#include "base/numbers.h"
#include "cpu/converters/conv.h"
#include "cpu/matrix_winograd.h"
#include "cpu/sparse_gemm.h"

typedef struct direct_step {
    cpu_conv_filters filters;
    fr_view rows;
    bool rows_are_even; // the rows are `gemm.a_stride` apart, so they need no table of offsets
    bool skips_zeros;
    cpu_winograd_gemm winograd;
    cpu_gemm gemm;
    int64_t groups, group_inputs;
    cpu_ref input, output;
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
} direct_step;

static cpu_gemm group_gemm(const direct_step *step, const cpu_context *context, int64_t group, cpu_matrix *filters) {
    *filters = cpu_group_filters(context, &step->filters, group);
    cpu_gemm gemm = step->gemm;
    gemm.a = (const float *)cpu_at(context, step->input) + group * step->group_inputs;
    gemm.c = cpu_at(context, step->output);
    gemm.epilogue = cpu_epilogue_at(context, &step->epilogue);
    cpu_gemm_skip_columns(&gemm, group * filters->N);
    return gemm;
}

static void convolve_groups(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const direct_step *step = params;
    int64_t offsets[CPU_MAX_BLOCK_ROWS], block_rows = context->target->blocking->conv.group_rows;
    for (int64_t i = begin; i < end; i++) {
        int64_t row = i / step->groups * block_rows, group = i % step->groups;
        cpu_matrix filters;
        cpu_gemm gemm = group_gemm(step, context, group, &filters);
        gemm.M = fr_min(block_rows, gemm.M - row);
        if (i == begin || group == 0) fr_cpu_locate_rows(&step->rows, row, gemm.M, offsets);
        gemm.row_offsets = offsets;
        gemm.c += row * gemm.c_stride;
        gemm.epilogue = cpu_epilogue_from(gemm.epilogue, row, 0);
        fr_cpu_gemm_panels(&gemm, &filters, 0, fr_cpu_panel_count(&filters));
    }
}

static fr_status run_direct(const void *params, const cpu_context *context) {
    const direct_step *step = params;
    if (step->groups > 1) {
        int64_t block_rows = context->target->blocking->conv.group_rows;
        int64_t cost = cpu_gemm_cost(block_rows, fr_cpu_matrix_bytes(&step->filters.layout));
        fr_cpu_parallel(context, fr_ceil_div(step->gemm.M, block_rows) * step->groups, cost, convolve_groups, step);
        return NULL;
    }
    cpu_matrix filters;
    cpu_gemm gemm = group_gemm(step, context, 0, &filters);
    gemm.prefetch = step->next_weights.weights;
    gemm.prefetch_bytes = step->next_weights.bytes;
    const fr_view *rows = step->rows_are_even ? NULL : &step->rows;
    if (!step->skips_zeros || !fr_cpu_gemm_sparse(context, &gemm, &filters, rows, step->winograd.columns))
        fr_cpu_winograd_gemm(context, &gemm, &filters, rows, &step->winograd);
    return NULL;
}

typedef struct pack_step {
    cpu_matrix layout;
    int64_t groups;
    cpu_ref filters, packed;
} pack_step;

static void pack_panels(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const pack_step *step = params;
    const cpu_matrix *layout = &step->layout;
    for (int64_t i = begin, panels = fr_cpu_panel_count(layout); i < end; i++) {
        int64_t group = i / panels, column = group * layout->N;
        fr_cpu_pack_panel(layout, i % panels, (const float *)cpu_at(context, step->filters) + column * layout->K, 1,
                          layout->K, NULL, (char *)cpu_at(context, step->packed) + group * fr_cpu_matrix_bytes(layout));
    }
}

static fr_status run_pack(const void *params, const cpu_context *context) {
    const pack_step *step = params;
    fr_cpu_parallel(context, step->groups * fr_cpu_panel_count(&step->layout),
                    2 * step->layout.K * step->layout.panel_width, pack_panels, step);
    return NULL;
}

static fr_status pack_computed_filters(cpu_lowering *lowering, const cpu_conv *conv, const cpu_matrix *layout,
                                       fr_view *packed) {
    fr_view filters;
    fr_order order = fr_order_channels_last(conv->window.rank + 2);
    FR_TRY(fr_cpu_dense_view(lowering, conv->node->inputs[1], &order, &filters));
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_UINT8, &(fr_shape){2, {conv->groups, fr_cpu_matrix_bytes(layout)}}, NULL,
                           packed));
    pack_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){conv->node, "pack", run_pack, sizeof *step});
    FR_NEED(step);
    *step = (pack_step){*layout, conv->groups, fr_cpu_use(lowering, &filters), fr_cpu_use(lowering, packed)};
    return NULL;
}

static fr_status pack_constant_filters(cpu_lowering *lowering, const cpu_conv *conv, const void ***panels) {
    FR_NEED(*panels = fr_arena_alloc(lowering->arena, conv->groups, sizeof **panels));
    for (int64_t group = 0; group < conv->groups; group++) {
        cpu_matrix_source source = fr_cpu_filter_matrix(conv, group);
        cpu_matrix packed;
        FR_TRY(fr_cpu_pack_weight(lowering, &source, &packed));
        (*panels)[group] = packed.panels;
    }
    return NULL;
}

fr_status fr_cpu_pack_filters(cpu_lowering *lowering, const cpu_conv *conv, cpu_conv_filters *filters) {
    const int64_t K = conv->in_channels / conv->groups * conv->taps, N = conv->out_channels / conv->groups;
    *filters = (cpu_conv_filters){fr_cpu_matrix_layout(lowering->target, K, N)};
    return conv->node->inputs[1]->weight
               ? pack_constant_filters(lowering, conv, &filters->panels)
               : pack_computed_filters(lowering, conv, &filters->layout, &filters->packed_view);
}

bool fr_cpu_conv_expects_zeros(const cpu_lowering *lowering, const cpu_conv *conv) {
    cpu_matrix layout = fr_cpu_matrix_layout(lowering->target, conv->in_channels * conv->taps, conv->out_channels);
    return conv->groups == 1 && conv->node->inputs[1]->weight &&
           fr_cpu_expects_zeros(lowering, conv->node->inputs[0], cpu_conv_pixels(conv), &layout);
}

bool fr_cpu_conv_expects_inner_product(const cpu_lowering *lowering, const cpu_conv *conv) {
    cpu_matrix layout = fr_cpu_matrix_layout(lowering->target, conv->in_channels * conv->taps, conv->out_channels);
    return conv->groups == 1 && conv->node->inputs[1]->weight &&
           fr_cpu_winograd_gemm_may_gain(&layout, cpu_conv_pixels(conv));
}

double fr_cpu_direct_cost(const cpu_lowering *lowering, const cpu_conv *conv, bool with_inner_product) {
    const cpu_blocking *blocking = lowering->target->blocking;
    double cost = (double)(conv->taps * conv->in_channels) *
                  (double)fr_round_up(conv->out_channels / conv->groups, CPU_MAX_LANES) *
                  (double)fr_max(cpu_conv_pixels(conv), blocking->conv.weight_cost);
    if (fr_cpu_conv_expects_zeros(lowering, conv)) return cost * blocking->sparse.cost;
    bool gains = with_inner_product && fr_cpu_conv_expects_inner_product(lowering, conv);
    return gains ? cost * blocking->conv.inner_product_cost : cost;
}

static fr_status can_skip_zeros(cpu_lowering *lowering, const cpu_conv *conv, cpu_matrix filters, const void **panels,
                                bool *can) {
    *can = false;
    if (!panels || conv->groups > 1) return NULL;
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    filters.panels = panels[0];
    return fr_cpu_can_skip_zeros(lowering, conv->node->inputs[0], cpu_conv_pixels(conv), &source, &filters, can);
}

fr_status fr_cpu_lower_direct_conv(cpu_lowering *lowering, const cpu_conv *conv) {
    int64_t group_inputs = conv->in_channels / conv->groups, output_stride;
    cpu_conv_filters filters;
    fr_view output;
    cpu_im2col im2col;
    FR_TRY(fr_cpu_pack_filters(lowering, conv, &filters));
    cpu_matrix layout = filters.layout;
    const void **panels = filters.panels;
    FR_TRY(fr_cpu_implicit_im2col(lowering, conv, NULL, &im2col));
    FR_TRY(fr_cpu_rows_output(lowering, conv->fusion.result, 1, &output, &output_stride));

    bool skips_zeros;
    FR_TRY(can_skip_zeros(lowering, conv, layout, panels, &skips_zeros));

    static const char *const kinds[2][2] = {{"conv", "pointwise"}, {"sparse conv", "sparse pointwise"}};
    cpu_step_info info = fr_cpu_conv_info(conv, kinds[skips_zeros][conv->taps == 1], run_direct, sizeof(direct_step));
    direct_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (direct_step){
        .filters = filters,
        .rows = im2col.rows,
        .skips_zeros = skips_zeros,
        .gemm = {.M = fr_shape_count(&im2col.rows.shape),
                 .run_offsets = im2col.run_offsets,
                 .runs = im2col.runs,
                 .K = im2col.run_length,
                 .c_stride = output_stride,
                 .bias = conv->fusion.bias},
        .groups = conv->groups,
        .group_inputs = group_inputs,
        .input = fr_cpu_use(lowering, &im2col.input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    cpu_use_filters(lowering, &step->filters);
    step->rows_are_even = fr_view_merge(&im2col.rows, 0, im2col.rows.shape.rank, &step->gemm.a_stride);
    if (panels) fr_cpu_link_prefetch(lowering, panels[0], fr_cpu_matrix_bytes(&layout), &step->next_weights);
    if (!panels || conv->groups > 1) return NULL;
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    layout.panels = panels[0];
    return fr_cpu_plan_winograd_gemm(lowering, &source, &layout, step->gemm.M, &step->winograd);
}
