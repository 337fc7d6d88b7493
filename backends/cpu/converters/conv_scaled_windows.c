// Block-scaled convolution of an image with few channels, such as a network's first layer. A thread gathers the windows
// of some output pixels from the image's planes, in the filters' own order, and then scales and multiplies those rows.
#include <string.h>

#include "cpu/converters/conv_scaled.h"

typedef struct windows_step {
    cpu_scaled_matrix filters;
    cpu_im2col im2col;
    cpu_gemm gemm;
    int64_t block_rows, thread_bytes;
    cpu_ref input, output, workspace;
    cpu_planned_epilogue epilogue;
} windows_step;

// Copies runs of at least `piece` floats. Runs are short, so each is moved in pieces of a constant size, the last of
// which overlaps the one before.
static inline void gather_in_pieces(const cpu_im2col *im2col, const float *window, float *row, int64_t piece) {
    const int64_t length = im2col->run_length, last = length - piece, runs = im2col->runs;
    const int64_t *offsets = im2col->run_offsets;
    const size_t bytes = (size_t)piece * sizeof(float);
    for (int64_t i = 0; i < runs; i++, row += length) {
        const float *run = window + offsets[i];
        memcpy(row, run, bytes);
        for (int64_t k = piece; k < last; k += piece) memcpy(row + k, run + k, bytes);
        memcpy(row + last, run + last, bytes);
    }
}

static void gather_window(const cpu_im2col *im2col, const float *window, float *row) {
    if (!im2col->run_offsets)
        memcpy(row, window, (size_t)im2col->run_length * sizeof(float));
    else if (im2col->run_length >= 4)
        gather_in_pieces(im2col, window, row, 4);
    else if (im2col->run_length >= 2)
        gather_in_pieces(im2col, window, row, 2);
    else
        gather_in_pieces(im2col, window, row, 1);
}

// A thread's workspace has the gathered rows, and then the GEMM's own.
static void convolve_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const windows_step *step = params;
    const cpu_context alone = {.threads = 1, .target = context->target};
    const float *input = cpu_at(context, step->input);
    float *rows = (float *)((char *)cpu_at(context, step->workspace) + thread * step->thread_bytes);
    cpu_gemm whole = step->gemm;
    whole.c = cpu_at(context, step->output);
    whole.epilogue = cpu_epilogue_at(context, &step->epilogue);
    for (int64_t first = begin * step->block_rows; begin < end; begin++, first += step->block_rows) {
        int64_t offsets[CPU_MAX_BLOCK_ROWS];
        cpu_gemm gemm =
            fr_cpu_gemm_rows(&whole, &step->im2col.rows, first, fr_min(step->block_rows, whole.M - first), offsets);
        for (int64_t i = 0; i < gemm.M; i++) gather_window(&step->im2col, input + offsets[i], rows + i * gemm.a_stride);
        gemm.a = rows;
        gemm.row_offsets = NULL;
        fr_cpu_scaled_gemm(&alone, &gemm, &step->filters, NULL, rows + step->block_rows * gemm.a_stride);
    }
}

static fr_status run_windows(const void *params, const cpu_context *context) {
    const windows_step *step = params;
    int64_t cost = step->block_rows * step->gemm.a_stride +
                   cpu_gemm_cost(step->block_rows, fr_cpu_matrix_bytes(&step->filters.words));
    fr_cpu_parallel(context, fr_ceil_div(step->gemm.M, step->block_rows), cost, convolve_blocks, step);
    return NULL;
}

// The rows stay in L1 while the filters are small. Larger filters are shared by more rows.
static int64_t count_block_rows(const cpu_lowering *lowering, const cpu_scaled_matrix *filters, int64_t pixels) {
    const cpu_blocking *blocking = lowering->target->blocking;
    bool is_resident =
        fr_cpu_matrix_bytes(&filters->words) <= lowering->target->processor.l2_bytes / blocking->gemm.resident_l2_parts;
    int64_t rows = is_resident ? blocking->scaled_conv.window_rows : blocking->prologue.tall_rows;
    int64_t blocks = fr_round_up(fr_ceil_div(pixels, rows), lowering->threads);
    return fr_round_up(fr_ceil_div(pixels, blocks), filters->words.kernel->tile_rows);
}

fr_status fr_cpu_lower_scaled_windows(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered) {
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    source.taps = 1;
    cpu_scaled_matrix filters = fr_cpu_layer_layout(lowering, conv->node, 1, source.K, source.N);
    FR_TRY(fr_cpu_pack_scaled_weight(lowering, &source, &filters));
    if (!filters.words.panels) return NULL;
    *lowered = true;
    cpu_im2col im2col;
    fr_view output;
    int64_t output_stride;
    FR_TRY(fr_cpu_planar_im2col(lowering, conv, &im2col));
    FR_TRY(fr_cpu_rows_output(lowering, conv->fusion.result, 1, &output, &output_stride));

    cpu_step_info info = fr_cpu_conv_info(conv, "scaled windows", run_windows, sizeof(windows_step));
    fr_cpu_describe_scaled_step(&info, conv, &filters, 1);
    windows_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (windows_step){
        .filters = filters,
        .im2col = im2col,
        .gemm = {.M = cpu_conv_pixels(conv),
                 .a_stride = cpu_odd_stride(source.K),
                 .c_stride = output_stride,
                 .bias = conv->fusion.bias},
        .block_rows = count_block_rows(lowering, &filters, cpu_conv_pixels(conv)),
        .input = fr_cpu_use(lowering, &im2col.input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    step->thread_bytes = step->block_rows * step->gemm.a_stride * (int64_t)sizeof(float) +
                         fr_cpu_scaled_workspace_bytes(&filters, step->block_rows, 1);
    return fr_cpu_temporary(lowering, lowering->threads * step->thread_bytes, &step->workspace);
}
