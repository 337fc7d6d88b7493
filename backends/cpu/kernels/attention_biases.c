// What attention's masks alone say of each key, from which a run finds its live tokens.
#include "cpu/kernels/attention_parts.h"

// Rounding a score plus a large bias can close a gap of about this share of the bias.
#define ROUNDING_SHARE 0x1p-20f

// Stores each row's adjusted scores for products of 0, and -infinity after the last key up to a whole vector.
static void compute_biases(const cpu_attention_task *task, float *biases, int64_t stride) {
    const int64_t keys = task->head->row.length;
    row_list rows;
    list_rows(task, &rows);
    for (int64_t first = 0; first < keys; first += CPU_KEY_BLOCK) {
        const score_block block = {&rows, first, fr_min(CPU_KEY_BLOCK, keys - first), task->workspace, CPU_KEY_BLOCK};
        memset(block.scores, 0, (size_t)rows.count * CPU_KEY_BLOCK * sizeof *block.scores);
        adjust_scores(&block);
        for (int64_t k = 0; k < block.keys; k += VEC_LANES) {
            const vec_mask is_key = vec_first_lanes(block.keys - k);
            for (int64_t row = 0; row < rows.count; row++)
                vec_store(biases + row * stride + first + k,
                          vec_select(is_key, vec_load(block.scores + row * CPU_KEY_BLOCK + k), vec_splat(-INFINITY)));
        }
    }
}

// NaN if any bias is NaN or +infinity.
static float greatest_bias(const float *biases, int64_t keys) {
    vec greatest = vec_splat(-INFINITY);
    for (int64_t k = 0; k < keys; k += VEC_LANES) {
        vec x = vec_load(biases + k);
        greatest = vec_max(vec_select(vec_equal(x, x), x, vec_splat(INFINITY)), greatest);
    }
    const float result = vec_reduce_max(greatest);
    return result == INFINITY ? NAN : result;
}

float rank_keys(const cpu_attention_task *task, bool is_relative, float *ranks, float *room) {
    const int64_t keys = task->head->row.length, stride = cpu_padded_size(keys);
    compute_biases(task, room, stride);
    float least = INFINITY;
    for (const float *biases = room; biases < room + task->rows * stride; biases += stride) {
        const float best = greatest_bias(biases, keys);
        if (isnan(best)) return NAN;
        least = best < least ? best : least;
        if (!ranks || best == -INFINITY) continue;
        const vec origin =
            vec_max(vec_splat(is_relative ? best - fabsf(best) * ROUNDING_SHARE : 0), vec_splat(-FLT_MAX));
        for (int64_t k = 0; k < keys; k += VEC_LANES)
            vec_store(ranks + k, vec_max(vec_load(biases + k) - origin, vec_load(ranks + k)));
    }
    return least;
}
