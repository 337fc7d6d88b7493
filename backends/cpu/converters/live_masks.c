#include "cpu/converters/live_masks.h"

#include <string.h>

static int64_t element_bytes(const cpu_score_mask *mask) {
    return (int64_t)ferrule_dtype_size(mask->dtype);
}

static int64_t query_position(const cpu_live_masks *live, int64_t query) {
    return live->has_dense_queries ? query : live->positions[query];
}

// ---- Dropping masks ----

// Whether the mask adds 0, or rules nothing out, for these queries and every live key. It may say no where only the
// holes differ. A mask that differs between heads is a position bias, and is not looked at.
static bool changes_nothing(const cpu_adjustment *adjustment, const cpu_score_mask *mask, const cpu_live_masks *live,
                            int64_t queries) {
    if (mask->head_stride) return false;
    const int64_t first = live->positions[0], span = (live->positions[live->length - 1] - first) * mask->key_stride + 1;
    const void *row = cpu_mask_at(mask, query_position(live, 0) * mask->query_stride + first * mask->key_stride);
    for (int64_t k = 0; k < live->length; k++) {
        const int64_t at = (live->positions[k] - first) * mask->key_stride;
        if (mask->dtype == FERRULE_BOOL ? (((const uint8_t *)row)[at] != 0) == (adjustment->value != 0)
                                        : ((const float *)row)[at] != 0)
            return false;
    }
    for (int64_t query = 1; mask->query_stride && query < queries; query++) {
        const int64_t offset = query_position(live, query) * mask->query_stride + first * mask->key_stride;
        if (memcmp(cpu_mask_at(mask, offset), row, (size_t)(span * element_bytes(mask))) != 0) return false;
    }
    return true;
}

void fr_cpu_narrow_masks(const cpu_scoring *scoring, const int64_t *positions, int64_t length, cpu_attention_head *head,
                         cpu_live_masks *live) {
    live->positions = positions;
    live->length = head->row.length = head->row.added = length;
    live->has_holes = cpu_has_holes(positions, length);
    live->has_dense_queries = scoring->dense_queries;
    if (scoring->dense_queries) head->row.first_query -= positions[0];

    int kept = 0;
    for (int i = 0; i < head->adjustment_count; i++) {
        cpu_adjustment adjustment = head->adjustments[i];
        bool acts = adjustment.kind == FR_RULE_OUT ? head->causal || head->window : adjustment.kind != FR_ADD_MASK;
        for (int j = 0; j < 2; j++) {
            cpu_score_mask *mask = &adjustment.masks[j];
            if (mask->data &&
                changes_nothing(&adjustment, mask, live, scoring->dense_queries ? scoring->dense_queries : length))
                mask->data = NULL;
            mask->keys = length;
            live->masks[2 * kept + j] = *mask;
            acts |= mask->data != NULL;
        }
        if (acts) head->adjustments[kept++] = adjustment;
    }
    head->adjustment_count = kept;
}

// ---- Gathering ----

int64_t fr_cpu_gathered_mask_bytes(const cpu_scoring *scoring, int64_t group) {
    int64_t bytes = 0;
    for (int i = 0; i < CPU_MAX_MASKS; i++) {
        const cpu_score_mask *mask = &scoring->head.adjustments[i / 2].masks[i % 2];
        const int64_t rows = mask->query_stride ? CPU_MAX_GATHERED_ROWS + 2 * group : group;
        if (scoring->masks[i].buffer) bytes += fr_round_up(rows * mask->keys * element_bytes(mask), FR_ALIGNMENT);
    }
    return bytes;
}

static void gather_row(const cpu_score_mask *mask, const cpu_live_masks *live, const void *source, void *target) {
    const int64_t *positions = live->positions, stride = mask->key_stride;
    if (mask->dtype == FERRULE_BOOL) {
        for (int64_t k = 0; k < live->length; k++)
            ((uint8_t *)target)[k] = ((const uint8_t *)source)[positions[k] * stride];
    } else {
        for (int64_t k = 0; k < live->length; k++)
            ((float *)target)[k] = ((const float *)source)[positions[k] * stride];
    }
}

// Makes `gathered` a mask of [group, queries, keys] at `room`, and returns its size in bytes.
static int64_t gather(const cpu_score_mask *mask, const cpu_live_masks *live, cpu_query_block block, int64_t group,
                      char *room, cpu_score_mask *gathered) {
    const int64_t members = mask->head_stride ? group : 1, queries = mask->query_stride ? block.queries : 1;
    const int64_t row_bytes = live->length * element_bytes(mask);
    for (int64_t row = 0; row < members * queries; row++) {
        const int64_t offset = (block.first_head + row / queries) * mask->head_stride +
                               query_position(live, block.first_query + row % queries) * mask->query_stride;
        gather_row(mask, live, cpu_mask_at(mask, offset), room + row * row_bytes);
    }
    *gathered = (cpu_score_mask){.data = room,
                                 .dtype = mask->dtype,
                                 .head_stride = members > 1 ? queries * live->length : 0,
                                 .query_stride = queries > 1 ? live->length : 0,
                                 .key_stride = 1,
                                 .keys = live->length};
    return fr_round_up(members * queries * row_bytes, FR_ALIGNMENT);
}

void fr_cpu_point_masks(const cpu_live_masks *live, cpu_query_block block, char *room, cpu_attention_head *head) {
    for (int i = 0; i < 2 * head->adjustment_count; i++) {
        const cpu_score_mask *mask = &live->masks[i];
        if (!mask->data) continue;
        if (live->has_holes) {
            room += gather(mask, live, block, head->group, room, cpu_mask_of(head, i));
            continue;
        }
        cpu_mask_of(head, i)->data = cpu_mask_at(
            mask, block.first_head * mask->head_stride + query_position(live, block.first_query) * mask->query_stride +
                      live->positions[0] * mask->key_stride);
    }
}
