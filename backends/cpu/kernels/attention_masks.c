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

static vec load_uneven(const cpu_score_mask *mask, int64_t offset, int64_t key, int64_t end, float filler) {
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

static bool is_same_for_all_rows(const cpu_score_mask *mask, const row_list *rows) {
    return rows->count == 1 || (!mask->query_stride && (!mask->head_stride || rows->head->group == 1));
}

// Whether every row from `first_row` on is `value`. The block is whole vectors of a mask that has no gaps there. Rows
// are tested in batches that double, so that a mask that differs everywhere is found out at once.
VEC_INLINE bool vectors_are(const cpu_score_mask *mask, const score_block *block, int64_t first_row, float value,
                            ferrule_dtype dtype) {
    const cpu_score_mask typed = {mask->data, dtype};
    ivec differences = {0};
    for (int64_t row = first_row, count = block->rows->count, test_at = row; row < count; row++) {
        const int64_t offset = mask_offset(mask, block->rows, row) + block->first_key;
        for (int64_t key = 0; key < block->keys; key += VEC_LANES)
            differences |= (ivec)(load_elements(&typed, offset + key, VEC_LANES) - value);
        if (row < test_at && row + 1 < count) continue;
        if (vec_reduce_add(__builtin_convertvector(differences & INT32_MAX, vec)) != 0) return false;
        test_at = 2 * row - first_row + 4;
    }
    return true;
}

// Whether the mask is `value` throughout the block, from its row `first_row` on.
static bool mask_is(const cpu_score_mask *mask, const score_block *block, int64_t first_row, float value) {
    const int64_t end = block->first_key + block->keys;
    if (is_same_for_all_rows(mask, block->rows)) first_row = block->rows->count - 1;
    if (mask->key_stride && end <= mask->keys && block->keys % VEC_LANES == 0 && mask->dtype != FERRULE_FLOAT16) {
        return mask->dtype == FERRULE_BOOL ? vectors_are(mask, block, first_row, value, FERRULE_BOOL)
                                           : vectors_are(mask, block, first_row, value, FERRULE_FLOAT32);
    }
    for (int64_t row = first_row; row < block->rows->count; row++) {
        const int64_t offset = mask_offset(mask, block->rows, row);
        vec differences = vec_zero();
        for (int64_t key = block->first_key; key < end; key += VEC_LANES)
            differences += vec_abs(load_mask(mask, offset, key, end, value) - value);
        if (vec_reduce_add(differences) != 0) return false;
    }
    return true;
}

// NaN if the block holds one.
static float mask_greatest(const cpu_score_mask *mask, const score_block *block, int64_t first_row) {
    const int64_t end = block->first_key + block->keys;
    if (is_same_for_all_rows(mask, block->rows)) first_row = block->rows->count - 1;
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
    return vec_reduce_add(__builtin_convertvector(nans, vec)) != 0 ? NAN : vec_reduce_max(greatest);
}

// Adds the mask to a tile that is laid out as the scores are.
static void add_mask(const cpu_score_mask *mask, const score_block *block, float *tile) {
    const row_list *rows = block->rows;
    const int64_t first = block->first_key, end = first + block->keys, width = block->width;
    if (!width) {
        for (int64_t row = 0; row < rows->count; row++, tile += CPU_KEY_BLOCK) {
            int64_t offset = mask_offset(mask, rows, row);
            for (int64_t k = 0; k < block->keys; k += VEC_LANES)
                vec_store(tile + k, vec_load(tile + k) + load_mask(mask, offset, first + k, end, 0));
        }
    } else if (is_same_for_all_rows(mask, rows)) {
        float terms[CPU_KEY_BLOCK];
        for (int64_t k = 0; k < block->keys; k += VEC_LANES)
            vec_store(terms + k, load_mask(mask, mask_offset(mask, rows, 0), first + k, end, 0));
        for (int64_t k = 0; k < block->keys; k++, tile += width)
            for (int64_t i = 0; i < width; i += VEC_LANES) vec_store(tile + i, vec_load(tile + i) + terms[k]);
    } else {
        for (int64_t row = 0; row < width; row += VEC_LANES) {
            int64_t offsets[VEC_LANES];
            for (int i = 0; i < VEC_LANES; i++) offsets[i] = mask_offset(mask, rows, fr_min(row + i, rows->count - 1));
            for (int64_t k = 0; k < block->keys; k += VEC_LANES) {
                vec x[VEC_LANES];
                if (mask->dtype == FERRULE_FLOAT32 && mask->key_stride && first + k + VEC_LANES <= mask->keys) {
                    VEC_UNROLL
                    for (int i = 0; i < VEC_LANES; i++)
                        x[i] = vec_load((const float *)mask->data + offsets[i] + first + k);
                } else {
                    for (int i = 0; i < VEC_LANES; i++) x[i] = load_mask(mask, offsets[i], first + k, end, 0);
                }
                vec_transpose(x);
                VEC_UNROLL
                for (int i = 0; i < VEC_LANES; i++) {
                    float *at = tile + (k + i) * width + row;
                    vec_store(at, vec_load(at) + x[i]);
                }
            }
        }
    }
}

// ---- Ruling keys out ----

typedef enum share { NONE, SOME, ALL } share;

static share ruled_out_by_position(const score_block *block, int64_t first_row) {
    cpu_key_range early = block->rows->at[first_row].visible, late = block->rows->at[block->rows->count - 1].visible;
    int64_t first = block->first_key, end = first + block->keys;
    if (late.first <= first && early.end >= end) return NONE;
    return late.end <= first || early.first >= end ? ALL : SOME;
}

static share ruled_out_by_flags(const cpu_adjustment *step, const score_block *block, int64_t first_row) {
    share found = NONE;
    for (int i = 0; i < 2; i++) {
        if (!step->masks[i].data || mask_is(&step->masks[i], block, first_row, 1 - step->value)) continue;
        if (mask_is(&step->masks[i], block, first_row, step->value)) return ALL;
        found = SOME;
    }
    return found;
}

VEC_INLINE vec fill(vec x, fr_attention_fill with) {
    return with.replaces ? vec_splat(with.value) : x + with.value;
}

// Adjusts one vector of scores. `keys` and the visible range count from the block's first key. `flags` is NULL, or
// holds sums of masks that are `kept` where no flag rules the key out.
VEC_INLINE void rule_out_vector(const fr_attention_fill *fills, float *scores, const float *flags, vec kept, vec keys,
                                vec first, vec end) {
    vec x = vec_load(scores), seen = x, hidden = fill(x, fills[FR_BY_POSITION]);
    if (flags) {
        vec_mask unflagged = vec_equal(vec_load(flags), kept);
        seen = vec_select(unflagged, seen, fill(x, fills[FR_BY_FLAG]));
        hidden = vec_select(unflagged, hidden, fill(x, fills[FR_BY_BOTH]));
    }
    vec_store(scores, vec_select(vec_less(keys, first), hidden, vec_select(vec_less(keys, end), seen, hidden)));
}

static int64_t floats_of(const score_block *block) {
    return block->width ? fr_round_up(block->keys, VEC_LANES) * block->width : block->rows->count * CPU_KEY_BLOCK;
}

static void rule_out(const cpu_adjustment *step, const score_block *block) {
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const row_list *rows = block->rows;
    float *flags = NULL, kept = 0;
    for (int i = 0; i < 2; i++) {
        if (!step->masks[i].data || mask_is(&step->masks[i], block, 0, 1 - step->value)) continue;
        if (!flags) flags = memset(block->scores + TILE_FLOATS, 0, (size_t)floats_of(block) * sizeof *flags);
        add_mask(&step->masks[i], block, flags);
        kept += 1 - step->value;
    }
    if (!flags && ruled_out_by_position(block, 0) == NONE) return;
    float firsts[CPU_MAX_ATTENTION_ROWS], ends[CPU_MAX_ATTENTION_ROWS];
    for (int64_t row = 0; row < fr_max(block->width, rows->count); row++) {
        cpu_key_range visible = rows->at[fr_min(row, rows->count - 1)].visible;
        firsts[row] = (float)(visible.first - block->first_key);
        ends[row] = (float)(visible.end - block->first_key);
    }
    const fr_attention_fill fills[] = {step->fills[0], step->fills[1], step->fills[2]};
    for (int64_t row = 0; row < block->width; row += VEC_LANES) {
        vec first = vec_load(firsts + row), end = vec_load(ends + row), key = vec_zero();
        for (int64_t at = row; at < block->keys * block->width; at += block->width, key += 1)
            rule_out_vector(fills, block->scores + at, flags ? flags + at : NULL, vec_splat(kept), key, first, end);
    }
    for (int64_t row = 0; !block->width && row < rows->count; row++) {
        for (int64_t k = 0, at = row * CPU_KEY_BLOCK; k < block->keys; k += VEC_LANES, at += VEC_LANES)
            rule_out_vector(fills, block->scores + at, flags ? flags + at : NULL, vec_splat(kept),
                            vec_load(lanes) + (float)k, vec_splat(firsts[row]), vec_splat(ends[row]));
    }
}

// ---- All adjustments ----

static void scale_or_cap(const cpu_adjustment *step, const score_block *block) {
    const int64_t lines = block->width ? 1 : block->rows->count, length = block->keys * fr_max(block->width, 1);
    const float value = step->value;
    for (int64_t line = 0; line < lines; line++) {
        float *x = block->scores + line * CPU_KEY_BLOCK;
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
        else if (!mask_is(&step->masks[0], block, 0, 0))
            add_mask(&step->masks[0], block, block->scores);
    }
}

static float greater_or_nan(float a, float b) {
    return isnan(a) || a > b ? a : b;
}

static float bound_ruled_out(const cpu_adjustment *step, const score_block *block, int64_t first_row, float bound) {
    share by_position = ruled_out_by_position(block, first_row), by_flag = ruled_out_by_flags(step, block, first_row);
    const bool occurs[FR_FILL_CASES] = {[FR_BY_POSITION] = by_position != NONE && by_flag != ALL,
                                        [FR_BY_FLAG] = by_position != ALL && by_flag != NONE,
                                        [FR_BY_BOTH] = by_position != NONE && by_flag != NONE};
    float result = by_position != ALL && by_flag != ALL ? bound : -INFINITY;
    for (int i = 0; i < FR_FILL_CASES; i++)
        if (occurs[i]) result = greater_or_nan(result, fill(vec_splat(bound), step->fills[i])[0]);
    return result;
}

// Rounding never turns the order of two numbers round, so a bound that goes through the same steps stays a bound.
float bound_scores(const score_block *block, float magnitude, bool corner) {
    const cpu_attention_head *head = block->rows->head;
    const score_block part = {block->rows, block->first_key, corner ? 1 : block->keys};
    const int64_t first_row = corner ? block->rows->count - 1 : 0;
    float bound = magnitude;
    for (const cpu_adjustment *step = head->adjustments; step < head->adjustments + head->adjustment_count; step++) {
        switch (step->kind) {
        case FR_SCALE_SCORES: bound *= fabsf(step->value); break; // only a first scale can be negative
        case FR_CAP_SCORES: bound = isnan(bound) ? bound : step->value; break;
        case FR_ADD_MASK: bound += mask_greatest(&step->masks[0], &part, first_row); break;
        case FR_RULE_OUT: bound = bound_ruled_out(step, &part, first_row, bound); break;
        }
    }
    return bound;
}
