#include "cpu/kernels/attention.h"

#include <math.h>

#include "cpu/vector/functions.h"

static void add_mask(float *row, int64_t keys, float scale, const float *mask, int64_t key_stride) {
    vec repeated = vec_splat(mask[0]);
    for (int64_t k = 0; k < keys; k += VEC_LANES) {
        vec term = key_stride ? vec_load_upto(mask + k, keys - k) : repeated;
        vec_store(row + k, vec_fma(vec_load(row + k), vec_splat(scale), term));
    }
}

static void scale_row(float *row, int64_t keys, float scale) {
    for (int64_t k = 0; k < keys; k += VEC_LANES) vec_store(row + k, vec_load(row + k) * scale);
}

static void fill_where(float *row, int64_t keys, const uint8_t *mask, int64_t key_stride, bool picked, float value) {
    int64_t k = 0;
    for (; key_stride && k + VEC_LANES <= keys; k += VEC_LANES) {
        uint8_t flags __attribute__((vector_size(VEC_LANES)));
        memcpy(&flags, mask + k, sizeof flags);
        vec_mask unset = vec_equal(__builtin_convertvector(__builtin_convertvector(flags, ivec), vec), vec_zero());
        vec x = vec_load(row + k), fill = vec_splat(value);
        vec_store(row + k, picked ? vec_select(unset, x, fill) : vec_select(unset, fill, x));
    }
    for (; k < keys; k++)
        if ((mask[k * key_stride] != 0) == picked) row[k] = value;
}

// Applies the masks to a row. Returns a positive scale that the caller must still apply, which is 1 if there was a
// mask.
static float adjust_row(const cpu_score_block *block, int64_t index, float *row) {
    float scale = block->scale;
    for (int i = 0; i < block->adjustment_count; i++) {
        const cpu_adjustment *step = &block->adjustments[i];
        if (step->kind == CPU_ADD_MASK) {
            add_mask(row, block->keys, scale, (const float *)step->mask + index * step->row_stride, step->key_stride);
        } else if (step->kind == CPU_SCALE_SCORES) {
            scale_row(row, block->keys, scale * step->value);
        } else {
            if (scale != 1) scale_row(row, block->keys, scale);
            fill_where(row, block->keys, (const uint8_t *)step->mask + index * step->row_stride, step->key_stride,
                       step->kind == CPU_FILL_WHERE_TRUE, step->value);
        }
        scale = 1;
    }
    return scale;
}

// The maximum may ignore a NaN, which reaches the row's sum anyway. Also sets the lanes past the last key to -infinity.
static float row_maximum(float *row, int64_t keys) {
    int64_t last = (keys - 1) / VEC_LANES * VEC_LANES, k = 0;
    vec even = vec_select(vec_first_lanes(keys - last), vec_load(row + last), vec_splat(-INFINITY)), odd = even;
    vec_store(row + last, even);
    for (; k + VEC_LANES < last; k += 2 * VEC_LANES) {
        even = vec_max(even, vec_load(row + k));
        odd = vec_max(odd, vec_load(row + k + VEC_LANES));
    }
    if (k < last) even = vec_max(even, vec_load(row + k));
    return vec_reduce_max(vec_max(even, odd));
}

VEC_INLINE vec exponentiate(float *scores, int vectors, float maximum, float scale) {
    vec weights[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) weights[v] = (vec_load(scores + v * VEC_LANES) - maximum) * (scale * VEC_LOG2E);
    vec_exp2_lifted_each(weights, vectors);
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) vec_store(scores + v * VEC_LANES, weights[v]);
    VEC_UNROLL
    for (int v = 1; v < vectors; v++) weights[0] += weights[v];
    return weights[0];
}

static float exponentiate_row(float *row, int64_t keys, float maximum, float scale) {
    enum { BATCH = 4 };
    vec sum = vec_zero();
    int64_t k = 0;
    for (; k + (BATCH - 1) * VEC_LANES < keys; k += BATCH * VEC_LANES)
        sum += exponentiate(row + k, BATCH, maximum, scale);
    for (; k < keys; k += VEC_LANES) sum += exponentiate(row + k, 1, maximum, scale);
    return vec_reduce_add(sum);
}

// Each pass takes a small group of rows, so that their reductions overlap while they all stay in L1.
static void softmax(const cpu_score_block *block) {
    const int64_t group = block->group_rows;
    for (int64_t first = 0; first < block->rows; first += group) {
        int64_t end = first + group < block->rows ? first + group : block->rows;
        float scale = 1;
        for (int64_t i = first; i < end; i++) scale = adjust_row(block, i, block->scores + i * block->stride);
        for (int64_t i = first; i < end; i++)
            block->factors[i] = row_maximum(block->scores + i * block->stride, block->keys);
        for (int64_t i = first; i < end; i++) {
            float *row = block->scores + i * block->stride;
            block->factors[i] = 1 / exponentiate_row(row, block->keys, block->factors[i], scale);
            if (block->zero_nan_rows && isnan(block->factors[i])) {
                memset(row, 0, block->keys * sizeof *row);
                block->factors[i] = 1;
            }
        }
    }
}

static bool scale_rows(float *rows, int64_t stride, int64_t count, int64_t length, const float *factors) {
    vec zeros = vec_zero(); // x * 0 is NaN if x is not finite, so this sum detects that
    for (int64_t i = 0; i < count; i++, rows += stride) {
        vec row_zeros = vec_zero();
        for (int64_t n = 0; n < length; n += VEC_LANES) {
            vec x = vec_load_upto(rows + n, length - n);
            row_zeros = vec_fma(x, vec_zero(), row_zeros);
            vec_store_upto(rows + n, x * factors[i], length - n);
        }
        if (!isnan(factors[i])) zeros += row_zeros;
    }
    return vec_reduce_add(zeros) == 0;
}

const cpu_attention_kernels CPU_KERNELS(attention) = {softmax, scale_rows};
