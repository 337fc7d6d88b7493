// Writing attention's cache: appending new keys and values, and copying a past into a present.
#include "cpu/kernels/attention_parts.h"
#include "cpu/vector/stream.h"

void stream_bytes(char *target, const char *source, int64_t bytes, const char *prefetch) {
    int64_t done = fr_min(bytes, (int64_t)(-(uintptr_t)target % LINE_BYTES));
    if (done) memcpy(target, source, (size_t)done);
    for (; done + LINE_BYTES <= bytes; done += LINE_BYTES) {
        vec_prefetch((uintptr_t)prefetch + done);
        VEC_UNROLL
        for (int i = 0; i < LINE_BYTES; i += (int)sizeof(vec)) {
            vec x;
            memcpy(&x, source + done + i, sizeof x);
            vec_stream((float *)(target + done + i), x);
        }
    }
    if (done < bytes) memcpy(target + done, source + done, (size_t)(bytes - done));
}

VEC_INLINE void store_vector(char *data, int64_t index, bool is_f16, vec x, int64_t left) {
    if (is_f16)
        vec_store_f16_upto((uint16_t *)data + index, x, left);
    else
        vec_store_upto((float *)data + index, x, left);
}

// Stores `count` rows, which are `stride` floats apart. A strip that runs along its positions takes them transposed.
static void store_rows(strip target, const float *rows, int64_t stride, int64_t count, int64_t size) {
    for (int64_t i = 0; i < size; i += VEC_LANES) {
        if (target.element_stride == 1) {
            for (int64_t row = 0; row < count; row++)
                store_vector(target.data, row * target.position_stride + i, target.is_f16,
                             vec_load_upto(rows + row * stride + i, size - i), size - i);
        } else if (count == VEC_LANES && i + VEC_LANES <= size) {
            vec x[VEC_LANES];
            VEC_UNROLL
            for (int row = 0; row < VEC_LANES; row++) x[row] = vec_load(rows + row * stride + i);
            vec_transpose(x);
            VEC_UNROLL
            for (int lane = 0; lane < VEC_LANES; lane++)
                store_vector(target.data, (i + lane) * target.element_stride, target.is_f16, x[lane], VEC_LANES);
        } else {
            for (int64_t row = 0; row < count; row++) {
                uint16_t halves[VEC_LANES];
                if (target.is_f16) vec_store_f16(halves, vec_load_upto(rows + row * stride + i, size - i));
                for (int64_t lane = 0; lane < fr_min(VEC_LANES, size - i); lane++) {
                    int64_t at = (i + lane) * target.element_stride + row;
                    if (target.is_f16)
                        ((uint16_t *)target.data)[at] = halves[lane];
                    else
                        ((float *)target.data)[at] = rows[row * stride + i + lane];
                }
            }
        }
    }
}

static void append(const cpu_attention_head *head, const cpu_head_cache *cache, const cpu_head_transform *transform,
                   cpu_key_range positions, float *scratch) {
    const int64_t end = fr_min(positions.end, head->row.write_at + head->row.added);
    for (int64_t position = fr_max(positions.first, head->row.write_at), count; position < end; position += count) {
        count = fr_min(VEC_LANES, end - position);
        strip target = strip_at(&cache->recent, position, &count);
        int64_t index = position - head->row.write_at, stride = cache->source_stride;
        const float *rows = cache->source + index * stride;
        prefetch_runs(&(runs){(const char *)rows, end - position, cache->size, stride * (int64_t)sizeof *rows}, count,
                      count + VEC_LANES);
        if (transform && !changes_nothing(transform)) {
            int64_t padded = cpu_padded_size(cache->size);
            for (int64_t i = 0; i < count; i++)
                transform_row(transform, index + i, rows + i * stride, cache->size, 1, scratch + i * padded);
            rows = scratch;
            stride = padded;
        }
        store_rows(target, rows, stride, count, cache->size);
    }
}

static void copy_positions(const cpu_head_cache *cache, int64_t first, int64_t end, bool zeroes) {
    enum { PREFETCH_BYTES = 4096 };
    const int64_t row_bytes = cache->size * element_bytes(cache->recent.is_f16);
    if (first >= end) return;
    if (zeroes) {
        memset(cache->copy + first * row_bytes, 0, (size_t)((end - first) * row_bytes));
        return;
    }
    const char *source = cache->past.data + first * row_bytes;
    stream_bytes(cache->copy + first * row_bytes, source, (end - first) * row_bytes,
                 (const char *)((uintptr_t)source + PREFETCH_BYTES));
    vec_stream_fence();
}

void update_cache(const cpu_attention_head *head, cpu_key_range positions, float *workspace) {
    const cpu_head_cache *caches[] = {&head->keys, &head->values};
    for (int i = 0; i < 2; i++) {
        const cpu_head_cache *cache = caches[i];
        if (cache->source)
            append(head, cache, i ? NULL : &head->key_transform, positions, workspace_spare(head, workspace));
        if (!cache->copy) continue;
        copy_positions(cache, positions.first, fr_min(positions.end, head->row.write_at), false);
        copy_positions(cache, fr_max(positions.first, head->row.write_at + head->row.added),
                       fr_min(positions.end, head->present), head->zeroes_the_rest);
    }
}
