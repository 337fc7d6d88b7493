// The step that runs an integer GEMM.
#include "base/numbers.h"
#include "cpu/converters/integer.h"
#include "cpu/live_rows.h"

// Threads that divide the rows each read all the weights, but keep their activations from layer to layer. That pays
// with this many rows for each.
#define MIN_OWN_ROWS 96

typedef struct integer_step {
    const cpu_microkernel *kernel; // for the panels that are not packed as safe pairs
    const cpu_integer_matrix *groups;
    int64_t group_count, group_inputs, panels, block_rows;
    int threads;
    fr_view rows;
    int64_t run_length;
    cpu_integer_gemm gemm;
    cpu_planned_requantise output;
    cpu_ref input, zero;
    // An int8 input is copied to `staged` with its sign bit flipped, which makes it uint8. An input whose runs are not
    // whole words is copied too, because the kernel would read past its end.
    uint8_t flip;
    int64_t input_bytes;
    cpu_ref staged, row_sums;
    cpu_ref planes;                  // the widened input, for CPU_U16_S8
    const cpu_thread_scratch *lists; // each thread's cpu_word_lists, or NULL
    cpu_next_weights next_weights;
} integer_step;

static const uint8_t *input_of(const integer_step *step, const cpu_context *context, int64_t group) {
    return (const uint8_t *)cpu_at(context, step->staged.buffer ? step->staged : step->input) +
           group * step->group_inputs;
}

static int32_t zero_of(const integer_step *step, const cpu_context *context) {
    const uint8_t *zero = cpu_at(context, step->zero);
    return (zero ? *zero : 0) ^ step->flip;
}

static void stage_input(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const integer_step *step = params;
    context->target->isa.integer->xor_bytes((const uint8_t *)cpu_at(context, step->input) + begin,
                                            (uint8_t *)cpu_at(context, step->staged) + begin, end - begin, step->flip);
}

static void widen_input(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const integer_step *step = params;
    uint16_t *even = cpu_at(context, step->planes), *odd = even + step->gemm.odd_plane / 2;
    context->target->isa.integer->widen_bytes(input_of(step, context, 0) + 2 * begin, even + begin, odd + begin,
                                              end - begin);
}

// Sums each row of A, less its zero point, for each group. The sums correct for the weights' zero points.
static void sum_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const integer_step *step = params;
    const cpu_integer_gemm *gemm = &step->gemm;
    for (int64_t i = begin; i < end; i++) {
        const uint8_t *row =
            input_of(step, context, i / gemm->M) + fr_view_locate(&step->rows, step->rows.shape.rank, i % gemm->M);
        uint32_t sum = (uint32_t)(-gemm->runs * step->run_length * zero_of(step, context));
        for (int64_t run = 0; run < gemm->runs; run++)
            sum += (uint32_t)context->target->isa.integer->sum_bytes(row + gemm->run_offsets[run], step->run_length);
        ((int32_t *)cpu_at(context, step->row_sums))[i] = (int32_t)sum;
    }
}

static const int8_t *panel_bytes(const cpu_matrix *layout, int64_t index) {
    return (const int8_t *)layout->panels + fr_cpu_panel(layout, index).offset * CPU_WORD_BYTES;
}

// Sets the members of `gemm` that follow from the panel, and returns its kernel.
static const cpu_microkernel *choose_panel(const integer_step *step, const cpu_context *context, int64_t group,
                                           int64_t index, cpu_integer_gemm *gemm) {
    const cpu_matrix *layout = &step->groups[group].layout;
    cpu_panel panel = fr_cpu_panel(layout, index);
    gemm->column = group * layout->N + panel.first;
    gemm->N = panel.N;
    bool safe = fr_cpu_panel_has_safe_pairs(&step->groups[group], index, gemm);
    gemm->a = step->planes.buffer && !safe ? cpu_at(context, step->planes) : input_of(step, context, group);
    gemm->b = (const int8_t *)layout->panels + panel.offset * CPU_WORD_BYTES;
    gemm->column_sums = step->groups[group].column_sums + panel.first;
    if (gemm->int_bias) gemm->int_bias = step->gemm.int_bias + gemm->column;
    if (gemm->b_zeros) {
        gemm->b_zeros = step->gemm.b_zeros + gemm->column;
        gemm->row_sums = (const int32_t *)cpu_at(context, step->row_sums) + group * step->gemm.M + gemm->row;
    }
    return safe ? layout->kernel : step->kernel;
}

static int64_t most_prefetched(const cpu_target *target) {
    return target->processor.l2_bytes / 4;
}

// Has `gemm` prefetch the weights that the thread which multiplies this item will probably need next.
static void choose_prefetch(const integer_step *step, const cpu_context *context, int64_t item,
                            cpu_integer_gemm *gemm) {
    const int64_t across = step->group_count * step->panels;
    const int64_t count = fr_ceil_div(step->gemm.M, step->block_rows) * across;
    const cpu_next_task next = fr_cpu_next_task(item, count, (int)fr_min(context->threads, count));
    const int64_t part = next.task % across;
    const cpu_matrix *layout = &step->groups[part / step->panels].layout;
    gemm->prefetch = panel_bytes(layout, part % step->panels);
    gemm->prefetch_bytes = layout->K * layout->panel_width * CPU_WORD_BYTES;
    if (!next.in_next_loop || !step->next_weights.weights) return;
    // The thread will start on its share of the next step's weights, unless they are few enough to fetch them all.
    const int64_t bytes = step->next_weights.bytes, most = most_prefetched(context->target);
    const int64_t skipped = bytes > most ? bytes * next.task / count : 0;
    gemm->prefetch = (const char *)step->next_weights.weights + skipped;
    gemm->prefetch_bytes = fr_min(bytes - skipped, most);
}

static cpu_word_lists *lists_of(const integer_step *step, const cpu_context *context, int thread) {
    return step->lists ? cpu_scratch_at(context, step->lists, thread) : NULL;
}

// An item is one panel for one block of rows.
static void multiply_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const integer_step *step = params;
    const cpu_requantise output = fr_cpu_requantise_at(&step->output, context);
    int64_t offsets[CPU_MAX_BLOCK_ROWS], across = step->group_count * step->panels;
    cpu_integer_gemm gemm = step->gemm;
    gemm.row_offsets = offsets;
    gemm.a_zero = zero_of(step, context);
    gemm.output = &output;
    gemm.lists = lists_of(step, context, thread);
    for (int64_t i = begin; i < end; i++) {
        if (i == begin || i % across == 0) {
            gemm.row = i / across * step->block_rows;
            gemm.M = fr_min(step->block_rows, step->gemm.M - gemm.row);
            fr_cpu_locate_rows(&step->rows, gemm.row, gemm.M, offsets);
        }
        choose_prefetch(step, context, i, &gemm);
        choose_panel(step, context, i % across / step->panels, i % step->panels, &gemm)->integer_gemm(&gemm);
    }
}

static fr_status run_integer(const void *params, const cpu_context *context) {
    const integer_step *step = params;
    const cpu_matrix *layout = &step->groups[0].layout;
    int64_t row_words = layout->K + context->target->blocking->integer.overhead_words;
    fr_cpu_apply_factor(&step->output, context);
    if (step->staged.buffer) {
        fr_cpu_parallel(context, step->input_bytes, 1, stage_input, step);
        // The last word meets weights of zero there. Memory checkers do not see that the product is zero too.
        memset((char *)cpu_at(context, step->staged) + step->input_bytes, 0, CPU_WORD_BYTES);
    }
    if (step->planes.buffer) fr_cpu_parallel(context, step->input_bytes / 2, 1, widen_input, step);
    if (step->row_sums.buffer) fr_cpu_parallel(context, step->group_count * step->gemm.M, row_words, sum_rows, step);
    for (int thread = 0; step->lists && thread < context->threads; thread++) lists_of(step, context, thread)->row = -1;
    int64_t blocks = fr_ceil_div(step->gemm.M, step->block_rows) * step->group_count * step->panels;
    fr_cpu_parallel(context, blocks,
                    (step->block_rows + context->target->blocking->gemm.weight_cost) * row_words * layout->panel_width /
                        CPU_MULTIPLIES_PER_COST,
                    multiply_blocks, step);
    return NULL;
}

static int64_t columns_to_widen(const cpu_integer_matrix *matrix) {
    int64_t columns = 0;
    cpu_integer_gemm unused = {0};
    for (int64_t i = 0; i < fr_cpu_panel_count(&matrix->layout); i++)
        if (!fr_cpu_panel_has_safe_pairs(matrix, i, &unused)) columns += fr_cpu_panel(&matrix->layout, i).N;
    return columns;
}

static bool should_widen(const integer_step *step, const cpu_blocking *blocking) {
    const cpu_integer_gemm *gemm = &step->gemm;
    int64_t offset_bits = step->input_bytes | fr_view_locate(&step->rows, step->rows.shape.rank, 0);
    for (int axis = 0; axis < step->rows.shape.rank; axis++) offset_bits |= step->rows.strides[axis];
    for (int64_t run = 0; run < gemm->runs; run++) offset_bits |= gemm->run_offsets[run];
    return step->group_count == 1 && gemm->M >= blocking->integer.widen_from_rows &&
           columns_to_widen(&step->groups[0]) >= blocking->integer.widen_from_columns && offset_bits % 2 == 0;
}

static fr_status plan_lists(cpu_lowering *lowering, integer_step *step) {
    const cpu_integer_gemm *gemm = &step->gemm;
    const cpu_target *target = lowering->target;
    const int64_t words = gemm->runs * gemm->words;
    if (!(step->kernel->needs & CPU_HAS_AVX512_VNNI) || step->group_count > 1 || gemm->words % target->isa.lanes ||
        words < CPU_MIN_LISTED_WORDS || words > CPU_MAX_LISTED_WORDS ||
        gemm->run_offsets[gemm->runs - 1] + gemm->words * CPU_WORD_BYTES > UINT16_MAX)
        return NULL;
    const int64_t tiles = fr_ceil_div(fr_min(gemm->M, target->blocking->integer.rows), step->kernel->tile_rows);
    const int64_t bytes = (int64_t)sizeof(cpu_word_lists) + tiles * (words + 1) * (int64_t)sizeof(uint32_t);
    return fr_cpu_thread_scratch(lowering, bytes, &step->lists);
}

static void divide_rows(void *params, const cpu_target *target) {
    integer_step *step = params;
    const int64_t M = step->gemm.M, blocks = fr_ceil_div(M, target->blocking->integer.rows);
    const int64_t shared = fr_round_up(blocks, step->threads);
    step->block_rows = fr_ceil_div(M, M >= shared * MIN_OWN_ROWS ? shared : blocks);
}

void fr_cpu_link_integer_prefetch(cpu_lowering *lowering, const void *weights, int64_t bytes, bool divides_rows,
                                  cpu_next_weights *next_weights) {
    fr_cpu_link_prefetch(lowering, weights, divides_rows ? fr_min(bytes, most_prefetched(lowering->target)) : bytes,
                         next_weights);
}

fr_status fr_cpu_add_integer_step(cpu_lowering *lowering, const fr_node *node, const cpu_im2col *im2col,
                                  const cpu_integer_matrix *groups, int64_t group_count,
                                  const cpu_integer_fusion *fused) {
    static const int64_t one_run[] = {0};
    cpu_integer_gemm gemm = {.int_bias = fused->int_bias};
    const fr_view *output = &fused->output;
    FR_TRY(fr_cpu_weight_zero_points(lowering, node, fused->fusion.channels, &gemm.b_zeros));
    gemm.M = fr_shape_count(&im2col->rows.shape);
    gemm.run_offsets = im2col->run_offsets ? im2col->run_offsets : one_run;
    gemm.runs = im2col->runs;
    gemm.words = fr_ceil_div(im2col->run_length, CPU_WORD_BYTES);

    const cpu_target *target = lowering->target;
    int64_t weight_bytes = fr_cpu_matrix_bytes(&groups[0].layout), input_bytes = fr_shape_count(&im2col->input.shape);
    cpu_step_info info = fr_cpu_integer_info(node, fused, "int8", run_integer, sizeof(integer_step));
    integer_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (integer_step){
        .groups = groups,
        .group_count = group_count,
        .group_inputs = group_count > 1 ? im2col->input.shape.dims[1] / group_count : 0,
        .panels = fr_cpu_panel_count(&groups[0].layout),
        .threads = lowering->threads,
        .rows = im2col->rows,
        .run_length = im2col->run_length,
        .gemm = gemm,
        .input = fr_cpu_use(lowering, &im2col->input),
        .zero = fused->zero.buffer ? fr_cpu_use(lowering, &fused->zero) : (cpu_ref){0},
        .flip = im2col->input.dtype == FERRULE_INT8 ? CPU_SIGN_BIT : 0,
        .input_bytes = input_bytes,
    };
    FR_TRY(fr_cpu_plan_requantise(lowering, fused, &step->output));
    divide_rows(step, target);
    if (fr_node_is(node, OP_MatMulInteger) && fr_cpu_follow_rows(lowering, output, &step->gemm.M)) {
        fr_cpu_follow_rows(lowering, output, &step->input_bytes);
        fr_cpu_redivide(lowering, divide_rows);
    }
    fr_cpu_link_integer_prefetch(lowering, groups[0].layout.panels, weight_bytes, step->block_rows < gemm.M,
                                 &step->next_weights);
    if (step->flip || im2col->run_length % CPU_WORD_BYTES)
        FR_TRY(fr_cpu_temporary(lowering, input_bytes + CPU_WORD_BYTES, &step->staged));
    step->kernel = fr_cpu_find_microkernel(target->processor.features,
                                           CPU_U8_S8 | (should_widen(step, target->blocking) ? CPU_U16_S8 : 0));
    if (step->kernel->types == CPU_U16_S8) {
        step->gemm.odd_plane = input_bytes;
        FR_TRY(fr_cpu_temporary(lowering, 2 * input_bytes + CPU_WORD_BYTES, &step->planes));
    }
    if (gemm.b_zeros)
        FR_TRY(fr_cpu_temporary(lowering, group_count * gemm.M * (int64_t)sizeof(int32_t), &step->row_sums));
    return plan_lists(lowering, step);
}
