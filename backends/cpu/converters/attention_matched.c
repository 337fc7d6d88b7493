// The step for attention that attention_pattern.c has found. Each matrix of the batch is a head of its own.
#include "cpu/converters/attention_pattern.h"
#include "cpu/converters/attention_tasks.h"
#include "cpu/matrix_batch.h"

typedef struct matched_step {
    cpu_attention_plan plan;
    cpu_attention_head head; // without its addresses
    cpu_matrix_batch queries, keys, values, result;
    cpu_matrix_batch *masks; // one for each of the head's adjustments
} matched_step;

typedef struct matched_call {
    const matched_step *step;
    const cpu_context *context;
} matched_call;

static void describe(const void *state, int64_t index, cpu_attention_head *head) {
    const matched_step *step = ((const matched_call *)state)->step;
    const cpu_context *context = ((const matched_call *)state)->context;
    *head = step->head;
    head->queries = cpu_batch_row(context, &step->queries, index, 0);
    head->result = cpu_batch_row(context, &step->result, index, 0);
    head->keys.recent.data = cpu_batch_row(context, &step->keys, index, 0);
    head->values.recent.data = cpu_batch_row(context, &step->values, index, 0);
    for (int i = 0; i < head->adjustment_count; i++)
        if (step->masks[i].first.buffer)
            head->adjustments[i].masks[0].data = cpu_batch_row(context, &step->masks[i], index, 0);
}

static fr_status run(const void *params, const cpu_context *context) {
    const matched_step *step = params;
    fr_cpu_attend(&step->plan, context,
                  &(cpu_attention_job){describe, &(matched_call){step, context}, step->head.row.length});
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

static fr_status add_adjustments(cpu_lowering *lowering, const cpu_attention *attention, const fr_view *masks,
                                 matched_step *step) {
    cpu_attention_head *head = &step->head;
    cpu_set_scale(head, attention->scale);
    FR_NEED(step->masks = fr_arena_alloc(lowering->arena, head->adjustment_count + attention->adjustment_count,
                                         sizeof *step->masks));
    for (int i = 0; i < attention->adjustment_count; i++, head->adjustment_count++) {
        cpu_adjustment *adjustment = &head->adjustments[head->adjustment_count];
        *adjustment = attention->adjustments[i];
        if (!attention->masks[i]) continue;
        step->masks[head->adjustment_count] = cpu_use_batch(lowering, &masks[i]);
        adjustment->masks[0] = (cpu_score_mask){.dtype = masks[i].dtype,
                                                .query_stride = cpu_row_stride(&masks[i]),
                                                .key_stride = cpu_column_stride(&masks[i]),
                                                .keys = head->row.length};
    }
    return NULL;
}

fr_status fr_cpu_lower_attention(cpu_lowering *lowering, const fr_node *last, const void *group) {
    const cpu_attention *attention = group;
    const fr_shape *scores = &attention->scores->shape, *out = &last->outputs[0]->shape;
    fr_view queries, keys, values, result, masks[CPU_MAX_MATCHED_ADJUSTMENTS];
    FR_TRY(fr_cpu_batch_view(lowering, attention->queries, scores, true, &queries));
    FR_TRY(fr_cpu_batch_view(lowering, attention->keys, scores, false, &keys));
    if (cpu_row_stride(&keys) != 1) FR_TRY(fr_cpu_batch_view(lowering, attention->keys, scores, true, &keys));
    FR_TRY(fr_cpu_batch_view(lowering, attention->values, out, true, &values));
    for (int i = 0; i < attention->adjustment_count; i++)
        if (attention->masks[i])
            FR_TRY(mask_view(lowering, attention->masks[i], &attention->masked[i]->shape, &masks[i]));
    FR_TRY(fr_cpu_batch_output(lowering, last->outputs[0], &result));

    int64_t key_count = scores->dims[scores->rank - 1], size = queries.shape.dims[queries.shape.rank - 1];
    int64_t width = out->dims[out->rank - 1], rows = out->dims[out->rank - 2],
            heads = fr_shape_span(out, 0, out->rank - 2);
    double per_token = (double)heads * (double)(size + width);
    matched_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){last, "attention", run, sizeof *step,
                                                   2 * per_token * (double)rows * (double)key_count,
                                                   4 * per_token * (double)(rows + key_count), .is_float_gemm = true});
    FR_NEED(step);
    *step = (matched_step){
        .plan = {heads, rows, size, width},
        .head = {.group = 1,
                 .query_stride = cpu_row_stride(&queries),
                 .result_stride = cpu_row_stride(&result),
                 .keys = {size, {.position_stride = cpu_column_stride(&keys), .element_stride = cpu_row_stride(&keys)}},
                 .values = {width, {.position_stride = cpu_row_stride(&values), .element_stride = 1}},
                 .row = {.length = key_count, .added = key_count},
                 .masked_rows = attention->zero_nan_rows ? FR_NAN_WEIGHTS_ZERO : FR_MASKED_ROWS_PLAIN},
        .queries = cpu_use_batch(lowering, &queries),
        .keys = cpu_use_batch(lowering, &keys),
        .values = cpu_use_batch(lowering, &values),
        .result = cpu_use_batch(lowering, &result),
    };
    FR_TRY(add_adjustments(lowering, attention, masks, step));
    return fr_cpu_plan_attention(lowering, &step->plan);
}
