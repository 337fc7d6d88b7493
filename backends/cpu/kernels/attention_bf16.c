#include "cpu/kernels/attention_bf16.h"

#if VEC_HAS_BF16

// ---- Packing ----

VEC_INLINE vec load_or_zero(const char *data, int64_t index, bool is_f16, int64_t left) {
    return left > 0 ? load_stored(data, index, is_f16, left) : vec_zero();
}

// Rounds and transposes up to VEC_LANES keys, of which `left` elements remain. The last key stands in for any that are
// missing.
VEC_INLINE void transpose_keys(const char *source, int64_t step, int64_t count, bool is_f16, int64_t left,
                               uint32_t *target) {
    vec x[VEC_LANES];
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++) {
        x[i] = (vec)narrow_to_bf16(load_stored(source, 0, is_f16, left),
                                   load_or_zero(source, VEC_LANES, is_f16, left - VEC_LANES));
        source += i + 1 < count ? step : 0;
    }
    vec_transpose(x);
    VEC_FOR (i, VEC_LANES, fr_ceil_div(left, 2)) uvec_store(target + i * WORD_KEY_STRIDE, (uvec)x[i]);
}

static void pack_keys(strip from, int64_t count, int64_t size, uint32_t *target) {
    const int64_t bytes = element_bytes(from.is_f16), step = from.position_stride * bytes;
    for (int64_t k = 0; k < count; k += VEC_LANES) {
        for (int64_t d = 0; from.element_stride != 1 && d < size; d += 2) {
            const int64_t at = d * from.element_stride + k;
            const vec second =
                load_or_zero(from.data, at + from.element_stride, from.is_f16, d + 1 < size ? count - k : 0);
            uvec_store(target + d / 2 * WORD_KEY_STRIDE + k,
                       join_as_bf16(load_stored(from.data, at, from.is_f16, count - k), second));
        }
        for (int64_t d = 0; from.element_stride == 1 && d < size; d += 2 * VEC_LANES) {
            const char *source = from.data + k * step + d * bytes;
            uint32_t *words = target + d / 2 * WORD_KEY_STRIDE + k;
            if (!from.is_f16 && d + 2 * VEC_LANES <= size)
                transpose_keys(source, step, count - k, false, 2 * VEC_LANES, words);
            else
                transpose_keys(source, step, count - k, from.is_f16, size - d, words);
        }
    }
}

// Packs `pairs` pairs of values. Those of the first pair are `first` and `second`, which is NULL if there is no second.
VEC_INLINE void pack_values(strip first, const strip *second, int64_t pairs, int64_t size, uint32_t *target) {
    const int64_t step = 2 * first.position_stride;
    for (int64_t column = 0; column < size; column += VEC_LANES) {
        uint32_t *words = target + value_words_at(column);
        if (second && !first.is_f16 && !second->is_f16 && column + VEC_LANES <= size) {
            for (int64_t i = 0, at = column; i < pairs; i++, at += step, words += WORD_PANEL_WIDTH)
                uvec_store(words, join_as_bf16(vec_load((const float *)first.data + at),
                                               vec_load((const float *)second->data + at)));
            continue;
        }
        for (int64_t i = 0, at = column; i < pairs; i++, at += step, words += WORD_PANEL_WIDTH)
            uvec_store(words, join_as_bf16(load_stored(first.data, at, first.is_f16, size - column),
                                           second ? load_stored(second->data, at, second->is_f16, size - column)
                                                  : vec_zero()));
    }
}

VEC_INLINE strip strip_from(strip all, int64_t position) {
    all.data += position * all.position_stride * element_bytes(all.is_f16);
    return all;
}

void pack_bf16_chunk(const cpu_attention_head *head, cpu_key_range range, const word_chunk *into) {
    const int64_t size = head->values.size;
    int64_t done = 0, written = 0;
    strip last = {0}; // the last value so far, which still lacks its partner if `done` is odd
    for (key_block block; (block = block_at(head, range.first + done, range.end)).count; done += block.count) {
        pack_keys(block.keys, block.count, head->keys.size, into->keys + done);
        written = done + fr_round_up(block.count, VEC_LANES);
        const int64_t odd = done % 2;
        if (odd) pack_values(last, &block.values, 1, size, into->values + done / 2 * WORD_PANEL_WIDTH);
        const strip second = strip_from(block.values, fr_min(odd + 1, block.count - 1));
        if (block.count - odd > 1)
            pack_values(strip_from(block.values, odd), &second, (block.count - odd) / 2, size,
                        into->values + (done + odd) / 2 * WORD_PANEL_WIDTH);
        last = strip_from(block.values, block.count - 1);
    }
    if (done % 2) pack_values(last, NULL, 1, size, into->values + done / 2 * WORD_PANEL_WIDTH);
    for (int64_t d = 0; written < fr_round_up(done, VEC_LANES) && d < head->keys.size; d += 2)
        uvec_store(into->keys + d / 2 * WORD_KEY_STRIDE + done, (uvec){0});
}

// Rounds rows of `size` floats into words, which may take the place of their first half.
VEC_INLINE void narrow_rows(const float *rows, int64_t stride, int64_t count, int64_t size, float scale,
                            uint32_t *words) {
    for (int64_t i = 0; i < size; i += 2 * VEC_LANES) {
        const bool is_whole = i + VEC_LANES < size;
        const float *source = rows + i;
        uint32_t *target = words + i / 2;
        for (int64_t row = 0; row < count; row++, source += stride, target += CHUNK_STRIDE)
            uvec_store(target, narrow_to_bf16(vec_load(source) * scale,
                                              is_whole ? vec_load(source + VEC_LANES) * scale : vec_zero()));
    }
}

void narrow_queries(const band *b, const float *queries, int64_t stride, float scale, uint32_t *words) {
    narrow_rows(queries, stride, b->rows.count, b->rows.head->keys.size, scale, words);
}

// ---- Bands ----

void score_bf16_band(const band *b, const uint32_t *queries, const word_chunk *words) {
    const word_product product = key_product(b, queries, words);
    multiply_words(&product);
}

void sum_bf16_band(const band *b, const word_chunk *words, bool is_first) {
    narrow_rows(b->scores, CHUNK_STRIDE, b->rows.count, b->keys.end - b->keys.first, 1, (uint32_t *)b->scores);
    const word_product product = value_product(b, words, is_first);
    multiply_words(&product);
}

bool raise_bf16_band(band *b, const uint32_t *queries, const word_chunk *words, bool is_first) {
    vec lanes[ATTENTION_BAND_ROWS], added[ATTENTION_BAND_ROWS / VEC_LANES];
    VEC_UNROLL
    for (int row = 0; row < ATTENTION_BAND_ROWS; row++) lanes[row] = vec_zero();
    word_product product = key_product(b, queries, words);
    product.totals = lanes;
    multiply_words(&product);
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES)
        added[row / VEC_LANES] = reduce_rows(lanes + row, false);
    if (!keep_raised(b, added)) return false;
    product = value_product(b, words, is_first);
    multiply_words(&product);
    return true;
}

#endif
