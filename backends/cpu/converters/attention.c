// Attention, one block of queries at a time, so that its scores never leave the cache and memory is linear in length.
#include "cpu/converters/attention.h"

#include "base/numbers.h"
#include "cpu/matrix.h"
#include "cpu/matrix_batch.h"

typedef struct attention_step {
    cpu_matrix_batch queries, keys, values, result;
    cpu_matrix_batch *masks; // one for each adjustment
    cpu_adjustment adjustments[CPU_MAX_ADJUSTMENTS];
    cpu_score_block block;
    cpu_matrix key_matrix, value_matrix;
    bool values_in_place; // there are too few queries to make packing the values worthwhile
    int64_t heads, rows, block_rows, blocks;
    cpu_ref workspace; // for each thread: a packed_head, the keys, the values and a block of scores
    int64_t values_at, scores_at, workspace_bytes;
} attention_step;

// The keys and values that a thread has packed last. Heads that share them, as in grouped-query attention, pack them
// once.
typedef struct packed_head {
    const float *keys, *values;
} packed_head;

static void pack_once(cpu_matrix *matrix, const fr_view *view, const float *source, const float **packed,
                      void *panels) {
    matrix->panels = panels;
    if (*packed == source) return;
    *packed = source;
    for (int64_t i = 0; i < fr_cpu_panel_count(matrix); i++)
        fr_cpu_pack_panel(matrix, i, source, cpu_row_stride(view), cpu_column_stride(view), NULL, panels);
}

static void multiply_values(const attention_step *step, const cpu_gemm *gemm, const float *values, char *workspace) {
    cpu_matrix matrix = step->value_matrix;
    int64_t panels = fr_cpu_panel_count(&matrix);
    if (!step->values_in_place) {
        pack_once(&matrix, &step->values.view, values, &((packed_head *)workspace)->values,
                  workspace + step->values_at);
        fr_cpu_gemm_panels(gemm, &matrix, 0, panels);
        return;
    }
    matrix.panels = values;
    for (int64_t i = 0; i < panels; i++) {
        cpu_gemm part = fr_cpu_panel_gemm(gemm, &matrix, i);
        part.b = values + i * matrix.panel_width;
        part.b_stride = cpu_row_stride(&step->values.view);
        cpu_run_microkernel(&matrix, &part);
    }
}

static void attend_block(const attention_step *step, const cpu_context *context, int64_t head, int64_t row,
                         char *workspace) {
    float factors[CPU_MAX_BLOCK_ROWS];
    cpu_adjustment adjustments[CPU_MAX_ADJUSTMENTS];
    cpu_score_block block = step->block;
    block.scores = (float *)(workspace + step->scores_at);
    block.rows = fr_min(step->block_rows, step->rows - row);
    block.factors = factors;
    block.adjustments = adjustments;
    for (int i = 0; i < block.adjustment_count; i++) {
        adjustments[i] = step->adjustments[i];
        if (adjustments[i].kind != CPU_SCALE_SCORES)
            adjustments[i].mask = cpu_batch_row(context, &step->masks[i], head, row);
    }

    cpu_matrix keys = step->key_matrix;
    pack_once(&keys, &step->keys.view, cpu_batch_row(context, &step->keys, head, 0), &((packed_head *)workspace)->keys,
              workspace + FR_ALIGNMENT);
    keys.N = fr_round_up(block.keys, keys.target->isa.lanes); // the padding too, so that whole vectors are stored
    cpu_gemm by_keys = {
        .M = block.rows,
        .a = cpu_batch_row(context, &step->queries, head, row),
        .a_stride = cpu_row_stride(&step->queries.view),
        .c = block.scores,
        .c_stride = block.stride,
    };
    fr_cpu_gemm_panels(&by_keys, &keys, 0, fr_cpu_panel_count(&keys));
    context->target->isa.attention->softmax(&block);
    cpu_gemm by_values = {
        .M = block.rows,
        .a = block.scores,
        .a_stride = block.stride,
        .c = cpu_batch_row(context, &step->result, head, row),
        .c_stride = cpu_row_stride(&step->result.view),
    };
    const float *values = cpu_batch_row(context, &step->values, head, 0);
    multiply_values(step, &by_values, values, workspace);
    if (context->target->isa.attention->scale_rows(by_values.c, by_values.c_stride, block.rows, step->value_matrix.N,
                                                   factors))
        return;
    // Huge values may have overflowed only because the weights were not normalised. So normalise them, and multiply
    // again.
    context->target->isa.attention->scale_rows(block.scores, block.stride, block.rows, block.keys, factors);
    multiply_values(step, &by_values, values, workspace);
}

static void attend_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const attention_step *step = params;
    char *workspace = (char *)cpu_at(context, step->workspace) + thread * step->workspace_bytes;
    for (int64_t i = begin; i < end; i++)
        attend_block(step, context, i / step->blocks, i % step->blocks * step->block_rows, workspace);
}

static fr_status run_attention(const void *params, const cpu_context *context) {
    const attention_step *step = params;
    for (int thread = 0; thread < context->threads; thread++)
        *(packed_head *)((char *)cpu_at(context, step->workspace) + thread * step->workspace_bytes) = (packed_head){0};
    int64_t width = step->key_matrix.K + step->value_matrix.N;
    fr_cpu_parallel(context, step->heads * step->blocks,
                    (step->block_rows + context->target->blocking->batched.packing_cost) * step->block.keys * width /
                        CPU_MULTIPLIES_PER_COST,
                    attend_blocks, step);
    return NULL;
}

// A mask's elements are contiguous along the keys, or the same for all of them.
static fr_status mask_view(cpu_lowering *lowering, const fr_edge *mask, const fr_shape *shape, fr_view *view) {
    FR_TRY(fr_cpu_view(lowering, mask, view));
    int64_t stride = view->shape.rank ? cpu_column_stride(view) : 0;
    if (stride != 0 && stride != 1) FR_TRY(fr_cpu_dense_view(lowering, mask, NULL, view));
    *view = fr_view_broadcast(view, shape);
    return NULL;
}

static fr_status size_blocks(cpu_lowering *lowering, attention_step *step) {
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t tile_rows = step->key_matrix.kernel->tile_rows;
    step->blocks = fr_ceil_div(step->rows, blocking->attention.rows);
    step->block_rows = fr_min(step->rows, fr_round_up(fr_ceil_div(step->rows, step->blocks), tile_rows));
    step->blocks = fr_ceil_div(step->rows, step->block_rows);
    step->values_in_place = step->rows <= blocking->attention.in_place_tiles * tile_rows &&
                            cpu_column_stride(&step->values.view) == 1 &&
                            step->value_matrix.N % lowering->target->isa.lanes == 0;
    step->block.group_rows = step->block.keys > blocking->attention.softmax_keys ? 1 : blocking->attention.softmax_rows;
    step->block.stride = cpu_odd_stride(step->block.keys);
    step->values_at = FR_ALIGNMENT + fr_round_up(fr_cpu_matrix_bytes(&step->key_matrix), FR_ALIGNMENT);
    step->scores_at = step->values_at +
                      (step->values_in_place ? 0 : fr_round_up(fr_cpu_matrix_bytes(&step->value_matrix), FR_ALIGNMENT));
    step->workspace_bytes = step->scores_at + step->block_rows * step->block.stride * (int64_t)sizeof(float);
    return fr_cpu_temporary(lowering, step->workspace_bytes * lowering->threads, &step->workspace);
}

fr_status fr_cpu_lower_attention(cpu_lowering *lowering, const fr_node *last, const void *group) {
    const cpu_attention *attention = group;
    const fr_shape *scores = &attention->scores->shape, *out = &last->outputs[0]->shape;
    fr_view queries, keys, values, result, masks[CPU_MAX_ADJUSTMENTS];
    FR_TRY(fr_cpu_batch_view(lowering, attention->queries, scores, true, &queries));
    FR_TRY(fr_cpu_batch_view(lowering, attention->keys, scores, false, &keys));
    FR_TRY(fr_cpu_batch_view(lowering, attention->values, out, false, &values));
    for (int i = 0; i < attention->adjustment_count; i++)
        if (attention->masks[i])
            FR_TRY(mask_view(lowering, attention->masks[i], &attention->masked[i]->shape, &masks[i]));
    FR_TRY(fr_cpu_batch_output(lowering, last->outputs[0], &result));

    int64_t key_count = scores->dims[scores->rank - 1], K = queries.shape.dims[queries.shape.rank - 1];
    int64_t width = out->dims[out->rank - 1], rows = out->dims[out->rank - 2],
            heads = fr_shape_span(out, 0, out->rank - 2);
    double per_token = (double)heads * (double)(K + width);
    attention_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){last, "attention", run_attention, sizeof *step,
                                                   2 * per_token * (double)rows * (double)key_count,
                                                   4 * per_token * (double)(rows + key_count), .is_float_gemm = true});
    FR_NEED(step);
    *step = (attention_step){
        .queries = cpu_use_batch(lowering, &queries),
        .keys = cpu_use_batch(lowering, &keys),
        .values = cpu_use_batch(lowering, &values),
        .result = cpu_use_batch(lowering, &result),
        .masks = fr_arena_alloc(lowering->arena, attention->adjustment_count, sizeof(cpu_matrix_batch)),
        .block = {.keys = key_count,
                  .scale = attention->scale,
                  .adjustment_count = attention->adjustment_count,
                  .zero_nan_rows = attention->zero_nan_rows},
        .key_matrix = fr_cpu_matrix_layout(lowering->target, K, key_count),
        .value_matrix = fr_cpu_matrix_layout(lowering->target, key_count, width),
        .heads = heads,
        .rows = rows,
    };
    FR_NEED(step->masks);
    for (int i = 0; i < attention->adjustment_count; i++) {
        step->adjustments[i] = attention->adjustments[i];
        if (!attention->masks[i]) continue;
        step->masks[i] = cpu_use_batch(lowering, &masks[i]);
        step->adjustments[i].row_stride = cpu_row_stride(&masks[i]);
        step->adjustments[i].key_stride = cpu_column_stride(&masks[i]);
    }
    return size_blocks(lowering, step);
}
