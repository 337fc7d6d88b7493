#include "cpu/converters/scoring.h"

#include "cpu/converters/attention_tasks.h"

// Beyond any position, and far from overflowing.
#define UNLIMITED (INT64_MAX / 4)

// The mask is contiguous along the keys, or the same for all of them.
static fr_status plan_mask(cpu_lowering *lowering, const fr_edge *edge, int index, cpu_scoring *planned) {
    fr_view view;
    FR_TRY(fr_cpu_view(lowering, edge, &view));
    if (view.shape.dims[3] > 1 && view.strides[3] != 0 && view.strides[3] != 1)
        FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, &view));
    for (int axis = 0; axis < view.shape.rank; axis++)
        if (view.shape.dims[axis] == 1) view.strides[axis] = 0;
    planned->masks[index] = (cpu_ref){view.buffer, view.offset * (int64_t)ferrule_dtype_size(view.dtype)};
    planned->batch_strides[index] = view.strides[0];
    *cpu_mask_of(&planned->head, index) = (cpu_score_mask){.dtype = view.dtype,
                                                           .head_stride = view.strides[1],
                                                           .query_stride = view.strides[2],
                                                           .key_stride = view.strides[3],
                                                           .keys = planned->head.row.length};
    if (view.strides[1]) planned->heads = view.shape.dims[1];
    planned->masks_by_query |= view.strides[2] != 0;
    return NULL;
}

fr_status fr_cpu_plan_scoring(cpu_lowering *lowering, const fr_scoring *scoring, int64_t length, cpu_scoring *planned) {
    *planned = (cpu_scoring){
        .head = {.group = 1,
                 .row = {.length = length,
                         .added = length,
                         .first_query = scoring->dense_queries ? scoring->first_query : 0,
                         .last_query = UNLIMITED},
                 .causal = scoring->causal,
                 .lookahead = scoring->lookahead,
                 .window = scoring->window,
                 .causal_queries = UNLIMITED,
                 .may_skip = scoring->may_skip,
                 .masked_rows = scoring->masked_rows},
        .heads = 1,
        .dense_queries = scoring->dense_queries,
    };
    cpu_attention_head *head = &planned->head;
    cpu_start_scoring(head, scoring);
    for (int i = 0; i < scoring->adjustment_count; i++) {
        const fr_adjustment *given = &scoring->adjustments[i];
        if (given->kind == FR_ADD_MASK && !given->masks[0]) continue;
        cpu_adjustment *added = &head->adjustments[head->adjustment_count];
        *added = (cpu_adjustment){given->kind, given->value};
        for (int j = 0; j < FR_FILL_CASES; j++) added->fills[j] = given->fills[j];
        for (int j = 0; j < 2; j++)
            if (given->masks[j]) FR_TRY(plan_mask(lowering, given->masks[j], 2 * head->adjustment_count + j, planned));
        head->adjustment_count++;
    }
    return NULL;
}

void fr_cpu_use_scoring(cpu_lowering *lowering, const cpu_scoring *planned) {
    for (int i = 0; i < CPU_MAX_MASKS; i++)
        if (planned->masks[i].buffer) fr_cpu_use(lowering, &(fr_view){.buffer = planned->masks[i].buffer});
}

void fr_cpu_describe_scoring(const cpu_context *context, const cpu_scoring *planned, int64_t sequence,
                             cpu_attention_head *head) {
    *head = planned->head;
    for (int i = 0; i < 2 * head->adjustment_count; i++) {
        cpu_score_mask *mask = cpu_mask_of(head, i);
        if ((mask->data = cpu_at(context, planned->masks[i])))
            mask->data = cpu_mask_at(mask, sequence * planned->batch_strides[i]);
    }
}
