// Packing a chunk of keys and values for attend_panel.
#include "cpu/kernels/attention_panel.h"

// Transposes up to VEC_LANES keys, of which `left` elements remain. The last key stands in for any that are missing.
VEC_INLINE void transpose_keys(const char *source, int64_t step, int64_t count, bool is_f16, int64_t left,
                               float *target) {
    vec x[VEC_LANES];
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++) {
        x[i] = load_stored(source, 0, is_f16, left);
        source += i + 1 < count ? step : 0;
    }
    vec_transpose(x);
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++) vec_store(target + i * CHUNK_STRIDE, x[i]);
}

VEC_INLINE void pack_keys(strip from, int64_t count, int64_t size, bool is_f16, float *target) {
    const int64_t bytes = element_bytes(is_f16), step = from.position_stride * bytes;
    if (from.element_stride != 1) {
        for (int64_t d = 0; d < size; d++)
            for (int64_t k = 0; k < count; k += VEC_LANES)
                vec_store(target + d * CHUNK_STRIDE + k,
                          load_stored(from.data, d * from.element_stride + k, is_f16, count - k));
        return;
    }
    for (int64_t k = 0; k < count; k += VEC_LANES) {
        const char *keys = from.data + k * step;
        int64_t d = 0;
        for (; d + VEC_LANES <= size; d += VEC_LANES)
            transpose_keys(keys + d * bytes, step, count - k, is_f16, VEC_LANES, target + d * CHUNK_STRIDE + k);
        if (d < size)
            transpose_keys(keys + d * bytes, step, count - k, is_f16, size - d, target + d * CHUNK_STRIDE + k);
    }
}

// The values become those from `first` on in each panel.
VEC_INLINE void pack_values(strip from, int64_t first, int64_t count, int64_t size, bool is_f16, float *panels) {
    const int64_t step = from.position_stride * element_bytes(is_f16);
    for (int64_t column = 0; column < size; column += PANEL_WIDTH) {
        const int64_t width = panel_width_at(column, size);
        const char *source = from.data;
        float *target = panels + column * ATTENTION_CHUNK_KEYS + first * width;
        for (int64_t k = 0; k < count; k++, source += step, target += width) {
            VEC_UNROLL
            for (int i = 0; i < PANEL_WIDTH; i += VEC_LANES)
                if (i < width) vec_store(target + i, load_stored(source, column + i, is_f16, size - column - i));
        }
    }
}

void pack_chunk(const cpu_attention_head *head, const chunk *into) {
    const int64_t key_size = head->keys.size, value_size = head->values.size;
    int64_t done = 0, written = 0;
    for (key_block block; (block = block_at(head, into->range.first + done, into->range.end)).count;
         done += block.count) {
        if (block.keys.is_f16)
            pack_keys(block.keys, block.count, key_size, true, into->keys + done);
        else
            pack_keys(block.keys, block.count, key_size, false, into->keys + done);
        if (block.values.is_f16)
            pack_values(block.values, done, block.count, value_size, true, into->values);
        else
            pack_values(block.values, done, block.count, value_size, false, into->values);
        written = done + fr_round_up(block.count, VEC_LANES);
    }
    if (written >= fr_round_up(done, VEC_LANES)) return;
    for (int64_t d = 0; d < key_size; d++) vec_store(into->keys + d * CHUNK_STRIDE + done, vec_zero());
}
