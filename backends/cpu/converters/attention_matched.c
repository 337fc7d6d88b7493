// The step for attention that passes/attention_pattern.h describes. Each matrix of the batch is a head of its own.
#include "cpu/converters/attention_matched.h"
#include "cpu/converters/attention_tasks.h"
#include "cpu/matrix_batch.h"
#include "passes/attention_pattern.h"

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

static fr_status add_adjustments(cpu_lowering *lowering, const fr_scoring *scoring, const fr_view *masks,
                                 matched_step *step) {
    cpu_attention_head *head = &step->head;
    cpu_start_scoring(head, scoring);
    FR_NEED(step->masks = fr_arena_alloc(lowering->arena, head->adjustment_count + scoring->adjustment_count,
                                         sizeof *step->masks));
    for (int i = 0; i < scoring->adjustment_count; i++, head->adjustment_count++) {
        cpu_adjustment *adjustment = &head->adjustments[head->adjustment_count];
        const fr_adjustment *source = &scoring->adjustments[i];
        *adjustment = (cpu_adjustment){source->kind, source->value, .fills[FR_BY_FLAG] = source->fills[FR_BY_FLAG]};
        if (!source->masks[0]) continue;
        step->masks[head->adjustment_count] = cpu_use_batch(lowering, &masks[i]);
        adjustment->masks[0] = (cpu_score_mask){.dtype = masks[i].dtype,
                                                .query_stride = cpu_row_stride(&masks[i]),
                                                .key_stride = cpu_column_stride(&masks[i]),
                                                .keys = head->row.length};
    }
    return NULL;
}

static fr_status lower_attention(cpu_lowering *lowering, const fr_node *last, const void *group) {
    const fr_attention_pattern *attention = group;
    const fr_scoring *scoring = &attention->scoring;
    const fr_shape *scores = &attention->scores->shape, *out = &last->outputs[0]->shape;
    fr_view queries, keys, values, result, masks[FR_MAX_ADJUSTMENTS];
    FR_TRY(fr_cpu_batch_view(lowering, attention->queries, scores, true, &queries));
    FR_TRY(fr_cpu_batch_view(lowering, attention->keys, scores, false, &keys));
    if (cpu_row_stride(&keys) != 1) FR_TRY(fr_cpu_batch_view(lowering, attention->keys, scores, true, &keys));
    FR_TRY(fr_cpu_batch_view(lowering, attention->values, out, true, &values));
    for (int i = 0; i < scoring->adjustment_count; i++)
        if (scoring->adjustments[i].masks[0])
            FR_TRY(mask_view(lowering, scoring->adjustments[i].masks[0], &attention->masked[i]->shape, &masks[i]));
    FR_TRY(fr_cpu_batch_output(lowering, last->outputs[0], &result));

    int64_t key_count = scores->dims[scores->rank - 1], size = queries.shape.dims[queries.shape.rank - 1];
    int64_t width = out->dims[out->rank - 1], rows = out->dims[out->rank - 2],
            heads = fr_shape_span(out, 0, out->rank - 2);
    double per_token = (double)heads * (double)(size + width);
    const fr_layer_choice layer = fr_stricter_choice(last->choice, attention->scores->producer->choice);
    const cpu_attention_choice choice = fr_cpu_choose_attention(lowering, layer, rows, size, scoring);
    matched_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){last, "attention", run, sizeof *step,
                                                                    2 * per_token * (double)rows * (double)key_count,
                                                                    4 * per_token * (double)(rows + key_count),
                                                                    .is_float_gemm = true, choice.precision});
    FR_NEED(step);
    *step = (matched_step){
        .plan = {heads, rows, size, width, .choice = choice},
        .head = {.group = 1,
                 .query_stride = cpu_row_stride(&queries),
                 .result_stride = cpu_row_stride(&result),
                 .keys = {size, {.position_stride = cpu_column_stride(&keys), .element_stride = cpu_row_stride(&keys)}},
                 .values = {width, {.position_stride = cpu_row_stride(&values), .element_stride = 1}},
                 .row = {.length = key_count, .added = key_count},
                 .masked_rows = scoring->masked_rows},
        .queries = cpu_use_batch(lowering, &queries),
        .keys = cpu_use_batch(lowering, &keys),
        .values = cpu_use_batch(lowering, &values),
        .result = cpu_use_batch(lowering, &result),
    };
    FR_TRY(add_adjustments(lowering, scoring, masks, step));
    step->plan.keeps_keys_whole = cpu_is_altered(&step->head);
    return fr_cpu_plan_attention(lowering, &step->plan);
}

fr_status fr_cpu_find_attention(cpu_lowering *lowering) {
    const fr_node_list *nodes = &lowering->graph->nodes;
    bool *taken = fr_arena_alloc(&lowering->work, nodes->count, sizeof *taken);
    FR_NEED(taken);
    for (size_t i = 0; i < nodes->count; i++) {
        fr_attention_pattern found;
        if (!fr_match_attention(nodes->items[i], taken, &found)) continue;
        const fr_attention_pattern *attention = fr_arena_copy(&lowering->work, &found, 1, sizeof found);
        FR_NEED(attention);
        for (int j = 0; j < found.node_count; j++) fr_cpu_absorb(lowering, found.nodes[j]);
        fr_cpu_defer(lowering, found.last, lower_attention, attention);
    }
    return NULL;
}
