// Attention's adjustments: applying them to a block of scores, and bounding their result without computing it.
#include "cpu/kernels/attention_parts.h"

// ---- Reading masks ----

static int64_t mask_offset(const cpu_score_mask *mask, const row_list *rows, int64_t row) {
    return rows->at[row].query * mask->query_stride + rows->at[row].member * mask->head_stride;
}

VEC_INLINE vec load_elements(const cpu_score_mask *mask, int64_t index, int64_t left) {
    if (mask->dtype != FERRULE_BOOL) return load_stored(mask->data, index, mask->dtype == FERRULE_FLOAT16, left);
    return vec_min(vec_load_bytes_upto((const uint8_t *)mask->data + index, false, left), vec_splat(1));
}

VEC_INLINE vec load_uneven(const cpu_score_mask *mask, int64_t offset, int64_t key, int64_t end, float filler) {
    if (!mask->key_stride) return vec_splat(load_elements(mask, offset, 1)[0]);
    int64_t left = fr_min(end, mask->keys) - key;
    vec rest = vec_splat(end > mask->keys ? mask->beyond : filler);
    return left > 0 ? vec_select(vec_first_lanes(left), load_elements(mask, offset + key, left), rest) : rest;
}

// The elements of one row from `key` on, with bools as 0 and 1. The lanes from `end` on hold `filler`, or repeat an
// element that comes before `end`.
VEC_INLINE vec load_mask(const cpu_score_mask *mask, int64_t offset, int64_t key, int64_t end, float filler) {
    if (mask->key_stride && key + VEC_LANES <= fr_min(end, mask->keys))
        return load_elements(mask, offset + key, VEC_LANES);
    return load_uneven(mask, offset, key, end, filler);
}

static bool is_same_for_all_rows(const cpu_score_mask *mask, const cpu_attention_head *head) {
    return !mask->query_stride && (!mask->head_stride || head->group == 1);
}

// The first row that has to be looked at, to know the mask for all rows.
static int64_t first_distinct_row(const cpu_score_mask *mask, const row_list *rows) {
    return is_same_for_all_rows(mask, rows->head) ? rows->count - 1 : 0;
}

// How many of the block's first keys are whole vectors that lie side by side in the mask.
static int64_t even_keys(const cpu_score_mask *mask, const score_block *block) {
    return mask->key_stride ? fr_clamp(mask->keys - block->first_key, 0, block->keys) / VEC_LANES * VEC_LANES : 0;
}

// Rows are tested in batches that grow, so that a mask that differs everywhere is found out at once.
VEC_INLINE bool typed_mask_is(const cpu_score_mask *mask, const score_block *block, float value, ferrule_dtype dtype) {
    const cpu_score_mask typed = {mask->data, dtype};
    const int64_t first = block->first_key, end = first + block->keys, even = first + even_keys(mask, block);
    ivec differences = {0};
    for (int64_t row = first_distinct_row(mask, block->rows), count = block->rows->count, test_at = 0; row < count;
         row++) {
        const int64_t offset = mask_offset(mask, block->rows, row);
        int64_t key = first;
        for (; key < even; key += VEC_LANES)
            differences |= (ivec)(load_elements(&typed, offset + key, VEC_LANES) - value);
        for (; key < end; key += VEC_LANES) differences |= (ivec)(load_uneven(mask, offset, key, end, value) - value);
        if (row < test_at && row + 1 < count) continue;
        if (vec_any_nonzero((vec)differences)) return false;
        test_at = 2 * row + 4;
    }
    return true;
}

// Whether the mask is `value` throughout the block.
static bool mask_is(const cpu_score_mask *mask, const score_block *block, float value) {
    return mask->dtype == FERRULE_FLOAT32 ? typed_mask_is(mask, block, value, FERRULE_FLOAT32)
                                          : typed_mask_is(mask, block, value, mask->dtype);
}

// NaN if the block holds one.
static float mask_greatest(const cpu_score_mask *mask, const score_block *block) {
    const int64_t end = block->first_key + block->keys, first_row = first_distinct_row(mask, block->rows);
    vec greatest = vec_splat(-INFINITY);
    ivec nans = {0};
    for (int64_t row = first_row, previous = 0; row < block->rows->count; row++) {
        int64_t offset = mask_offset(mask, block->rows, row);
        if (row > first_row && offset == previous) continue;
        previous = offset;
        for (int64_t key = block->first_key; key < end; key += VEC_LANES) {
            vec x = load_mask(mask, offset, key, end, -INFINITY);
            greatest = vec_max(x, greatest);
            nans |= (ivec)vec_abs(x) > (ivec)vec_splat(INFINITY);
        }
    }
    return vec_any(nans) ? NAN : vec_reduce_max(greatest);
}

static void add_mask(const cpu_score_mask *mask, const score_block *block) {
    const score_block b = *block;
    const int64_t first = b.first_key, end = first + b.keys, count = b.rows->count;
    if (is_same_for_all_rows(mask, b.rows->head)) {
        for (int64_t k = 0; k < b.keys; k += VEC_LANES) {
            const vec terms = load_mask(mask, 0, first + k, end, 0);
            for (int64_t row = 0, at = k; row < count; row++, at += b.stride)
                vec_store(b.scores + at, vec_load(b.scores + at) + terms);
        }
        return;
    }
    const int64_t even = mask->dtype == FERRULE_FLOAT32 ? even_keys(mask, block) : 0;
    const float *floats = mask->data;
    for (int64_t row = 0; row < count; row++) {
        const int64_t offset = mask_offset(mask, b.rows, row);
        float *x = b.scores + row * b.stride;
        int64_t k = 0;
        for (; k < even; k += VEC_LANES) vec_store(x + k, vec_load(x + k) + vec_load(floats + offset + first + k));
        for (; k < b.keys; k += VEC_LANES)
            vec_store(x + k, vec_load(x + k) + load_mask(mask, offset, first + k, end, 0));
    }
}

// ---- Ruling keys out ----

typedef enum share { NONE, SOME, ALL } share;

static share ruled_out_by_position(const score_block *block) {
    cpu_key_range early = block->rows->at[0].visible, late = block->rows->at[block->rows->count - 1].visible;
    int64_t first = block->first_key, end = first + block->keys;
    if (late.first <= first && early.end >= end) return NONE;
    return late.end <= first || early.first >= end ? ALL : SOME;
}

static share ruled_out_by_flags(const cpu_adjustment *step, const score_block *block) {
    share found = NONE;
    for (int i = 0; i < 2; i++) {
        if (!step->masks[i].data || mask_is(&step->masks[i], block, 1 - step->value)) continue;
        if (mask_is(&step->masks[i], block, step->value)) return ALL;
        found = SOME;
    }
    return found;
}

VEC_INLINE vec fill(vec x, fr_attention_fill with) {
    return with.replaces ? vec_splat(with.value) : x + with.value;
}

// Adjusts one vector of scores. `keys` and the visible range count from the block's first key. `flags` is NULL, or
// counts the masks that rule each key out.
VEC_INLINE void rule_out_vector(const fr_attention_fill *fills, float *scores, const vec *flags, vec keys, vec first,
                                vec end) {
    vec x = vec_load(scores), seen = x, hidden = fill(x, fills[FR_BY_POSITION]);
    if (flags) {
        vec_mask unflagged = vec_equal(*flags, vec_zero());
        seen = vec_select(unflagged, seen, fill(x, fills[FR_BY_FLAG]));
        hidden = vec_select(unflagged, hidden, fill(x, fills[FR_BY_BOTH]));
    }
    vec_store(scores, vec_select(vec_less(keys, first), hidden, vec_select(vec_less(keys, end), seen, hidden)));
}

static void rule_out(const cpu_adjustment *step, const score_block *block) {
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const row_list *rows = block->rows;
    const int64_t keys = block->keys, first_key = block->first_key;
    const float kept = 1 - step->value;
    const cpu_score_mask *masks[2];
    int mask_count = 0;
    for (int i = 0; i < 2; i++)
        if (step->masks[i].data && !mask_is(&step->masks[i], block, kept)) masks[mask_count++] = &step->masks[i];
    if (!mask_count && ruled_out_by_position(block) == NONE) return;
    const fr_attention_fill fills[] = {step->fills[0], step->fills[1], step->fills[2]};
    for (int64_t row = 0; row < rows->count; row++) {
        const int64_t first = rows->at[row].visible.first - first_key, end = rows->at[row].visible.end - first_key;
        const vec firsts = vec_splat((float)first), ends = vec_splat((float)end);
        float *scores = block->scores + row * block->stride;
        // Without flags, the keys that the row sees from the block's start on stay as they are.
        int64_t k = mask_count || first > 0 ? 0 : fr_max(end, 0) / VEC_LANES * VEC_LANES;
        for (; k < keys; k += VEC_LANES) {
            vec flags = vec_zero();
            for (int i = 0; i < mask_count; i++)
                flags += vec_abs(
                    load_mask(masks[i], mask_offset(masks[i], rows, row), first_key + k, first_key + keys, kept) -
                    kept);
            rule_out_vector(fills, scores + k, mask_count ? &flags : NULL, vec_load(lanes) + (float)k, firsts, ends);
        }
    }
}

// ---- All adjustments ----

static void scale_or_cap(const cpu_adjustment *step, const score_block *block) {
    const int64_t length = block->keys;
    const float value = step->value;
    for (int64_t row = 0; row < block->rows->count; row++) {
        float *x = block->scores + row * block->stride;
        if (step->kind == FR_SCALE_SCORES)
            for (int64_t i = 0; i < length; i += VEC_LANES) vec_store(x + i, vec_load(x + i) * value);
        else
            for (int64_t i = 0; i < length; i += VEC_LANES) vec_store(x + i, vec_tanh(vec_load(x + i) / value) * value);
    }
}

void adjust_scores(const score_block *block) {
    const cpu_attention_head *head = block->rows->head;
    for (const cpu_adjustment *step = head->adjustments; step < head->adjustments + head->adjustment_count; step++) {
        if (step->kind == FR_RULE_OUT)
            rule_out(step, block);
        else if (step->kind != FR_ADD_MASK)
            scale_or_cap(step, block);
        else if (!mask_is(&step->masks[0], block, 0))
            add_mask(&step->masks[0], block);
    }
}

bool adjusts_nothing(const score_block *block) {
    const cpu_attention_head *head = block->rows->head;
    for (const cpu_adjustment *step = head->adjustments; step < head->adjustments + head->adjustment_count; step++) {
        bool is_idle = step->kind == FR_RULE_OUT
                           ? ruled_out_by_position(block) == NONE && ruled_out_by_flags(step, block) == NONE
                           : step->kind == FR_ADD_MASK && mask_is(&step->masks[0], block, 0);
        if (!is_idle) return false;
    }
    return true;
}

bool treats_rows_alike(const cpu_attention_head *head) {
    for (int i = 0; i < 2 * head->adjustment_count; i++) {
        const cpu_score_mask *mask = &head->adjustments[i / 2].masks[i % 2];
        if (mask->data && !is_same_for_all_rows(mask, head)) return false;
    }
    return !head->causal && !head->window;
}

static float bound_ruled_out(const cpu_adjustment *step, const score_block *block, float bound) {
    share by_position = ruled_out_by_position(block), by_flag = ruled_out_by_flags(step, block);
    const bool occurs[FR_FILL_CASES] = {[FR_BY_POSITION] = by_position != NONE && by_flag != ALL,
                                        [FR_BY_FLAG] = by_position != ALL && by_flag != NONE,
                                        [FR_BY_BOTH] = by_position != NONE && by_flag != NONE};
    float result = by_position != ALL && by_flag != ALL ? bound : -INFINITY;
    for (int i = 0; i < FR_FILL_CASES; i++)
        if (occurs[i]) result = greater_or_nan(result, fill(vec_splat(bound), step->fills[i])[0]);
    return result;
}

// Rounding never turns the order of two numbers round, so a bound that goes through the same steps stays a bound.
float bound_scores(const score_block *block, float magnitude) {
    const cpu_attention_head *head = block->rows->head;
    float bound = magnitude;
    for (const cpu_adjustment *step = head->adjustments; step < head->adjustments + head->adjustment_count; step++) {
        switch (step->kind) {
        case FR_SCALE_SCORES: bound *= fabsf(step->value); break; // only a first scale can be negative
        case FR_CAP_SCORES: bound = isnan(bound) ? bound : step->value; break;
        case FR_ADD_MASK: bound += mask_greatest(&step->masks[0], block); break;
        case FR_RULE_OUT: bound = bound_ruled_out(step, block, bound); break;
        }
    }
    return bound;
}
