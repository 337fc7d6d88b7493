#include "cpu/kernels/pool.h"

#include "cpu/vector/formats.h"
#include "cpu/vector/more_functions.h"
#include "cpu/vector/narrow.h"
#include "cpu/vector/words.h"

// The number of independent accumulators.
#define WAYS 4

VEC_INLINE vec neutral(bool is_max) {
    return vec_splat(is_max ? -INFINITY : 0);
}

// The positions of outer * inner runs of floats, which are to be reduced element by element into one run.
typedef struct run_grid {
    int64_t outer, outer_stride, inner, inner_stride;
} run_grid;

VEC_INLINE void reduce_vectors(bool is_max, const float *source, run_grid grid, float divisor, float *target,
                               int vectors, int64_t left) {
    vec totals[WAYS];
    VEC_UNROLL
    for (int k = 0; k < vectors; k++) totals[k] = neutral(is_max);
    for (int64_t i = 0; i < grid.outer; i++) {
        for (int64_t j = 0; j < grid.inner; j++) {
            VEC_UNROLL
            for (int k = 0; k < vectors; k++) {
                vec term = vec_load_upto(source + i * grid.outer_stride + j * grid.inner_stride + k * VEC_LANES, left);
                totals[k] = is_max ? vec_max_or_nan(term, totals[k]) : totals[k] + term;
            }
        }
    }
    VEC_UNROLL
    for (int k = 0; k < vectors; k++)
        vec_store_upto(target + k * VEC_LANES, divisor == 1 ? totals[k] : totals[k] / divisor, left);
}

// `target` may be `source`.
VEC_INLINE void reduce_runs(bool is_max, const float *source, run_grid grid, int64_t length, float divisor,
                            float *target) {
    int64_t i = 0;
    for (; i + WAYS * VEC_LANES <= length; i += WAYS * VEC_LANES)
        reduce_vectors(is_max, source + i, grid, divisor, target + i, WAYS, VEC_LANES);
    for (; i < length; i += VEC_LANES) reduce_vectors(is_max, source + i, grid, divisor, target + i, 1, length - i);
}

VEC_INLINE void pad(bool is_max, float *target, int64_t length) {
    for (int64_t i = 0; i < length; i += VEC_LANES) vec_store(target + i, neutral(is_max));
}

// Keeps every `stride`th element.
#define DEFINE_THIN(name, T)                                                                    \
    VEC_INLINE void pick_##name(const T *source, int64_t stride, int64_t count, void *target) { \
        VEC_LOOP                                                                                \
        for (int64_t i = 0; i < count; i++) ((T *)target)[i] = source[i * stride];              \
    }                                                                                           \
    static void thin_##name(const T *source, int64_t stride, int64_t count, void *target) {     \
        if (stride == 2)                                                                        \
            pick_##name(source, 2, count, target);                                              \
        else                                                                                    \
            pick_##name(source, stride, count, target);                                         \
    }
DEFINE_THIN(floats, float)
DEFINE_THIN(bytes, uint8_t)

// With one channel, vectors run along the row. It is then faster to pool at every position of all the lines, and keep
// those that the stride lands on.
VEC_INLINE void pool_lines_as(bool is_max, const cpu_pool_row *p) {
    const run_grid rows = {p->planes, p->plane_stride, p->rows, p->row_stride}, taps = {1, 0, p->kernel, p->dilation};
    const int64_t kept_pitch = p->pitch / p->stride, kept = (p->lines - 1) * kept_pitch + p->outputs;
    float *buffer = p->buffer, *pooled = buffer;
    for (int64_t line = 0; line < p->lines; line++) {
        float *inside = buffer + line * p->pitch + p->before;
        pad(is_max, inside - p->before, p->before);
        reduce_runs(is_max, (const float *)p->source + line * p->source_line, rows, p->pixels, 1, inside);
        pad(is_max, inside + p->pixels, p->pitch - p->before - p->pixels);
    }
    reduce_runs(is_max, buffer, taps, (kept - 1) * p->stride + 1, 1, buffer);
    if (p->stride > 1) thin_floats(buffer, p->stride, kept, pooled = buffer + p->lines * p->pitch);
    for (int64_t line = 0; line < p->lines; line++) {
        for (int64_t i = 0; i < p->outputs; i += VEC_LANES) {
            vec y = vec_load(pooled + line * kept_pitch + i);
            if (!is_max) y /= vec_load(p->divisors + i) * p->divisor;
            vec_store_upto((float *)p->target + line * p->target_line + i, y, p->outputs - i);
        }
    }
}

VEC_INLINE void pool_row_as(bool is_max, const cpu_pool_row *p) {
    int64_t channels = p->channels;
    const float *source = p->source;
    float *buffer = p->buffer, *target = p->target;
    run_grid rows = {p->planes, p->plane_stride, p->rows, p->row_stride},
             taps = {1, 0, p->kernel, p->dilation * channels};
    float *inside = buffer + p->before * channels;
    pad(is_max, buffer, p->before * channels);
    bool has_gaps = p->source_stride != channels;
    for (int64_t i = 0; i < (has_gaps ? p->pixels : 1); i++)
        reduce_runs(is_max, source + i * p->source_stride, rows, has_gaps ? channels : p->pixels * channels, 1,
                    inside + i * channels);
    pad(is_max, inside + p->pixels * channels, p->after * channels);
    for (int64_t i = 0; i < p->outputs; i++)
        reduce_runs(is_max, buffer + i * p->stride * channels, taps, channels, is_max ? 1 : p->divisor * p->divisors[i],
                    target + i * p->target_stride);
}

static void pool_row(const cpu_pool_row *row) {
    const cpu_pool_row p = *row;
    if (p.lines && p.is_max)
        pool_lines_as(true, &p);
    else if (p.lines)
        pool_lines_as(false, &p);
    else if (p.is_max)
        pool_row_as(true, &p);
    else
        pool_row_as(false, &p);
}

VEC_INLINE void max_bytes(uint8_t *greatest, const uint8_t *x, int64_t length, bool is_signed) {
    VEC_LOOP
    for (int64_t i = 0; i < length; i++) {
        bool is_greater = is_signed ? (int8_t)x[i] > (int8_t)greatest[i] : x[i] > greatest[i];
        greatest[i] = is_greater ? x[i] : greatest[i];
    }
}

VEC_INLINE void pool_byte_lines(const cpu_pool_row *p, bool is_signed) {
    const int64_t size = p->lines * p->pitch, kept_pitch = p->pitch / p->stride;
    const int64_t kept = (p->lines - 1) * kept_pitch + p->outputs;
    uint8_t *buffer = memset(p->buffer, is_signed ? INT8_MIN : 0, (size_t)(2 * size)), *pooled = buffer + size;
    for (int64_t line = 0; line < p->lines; line++)
        for (int64_t i = 0; i < p->planes; i++)
            for (int64_t j = 0; j < p->rows; j++)
                max_bytes(buffer + line * p->pitch + p->before,
                          (const uint8_t *)p->source + line * p->source_line + i * p->plane_stride + j * p->row_stride,
                          p->pixels, is_signed);
    for (int64_t tap = 0; tap < p->kernel; tap++)
        max_bytes(pooled, buffer + tap * p->dilation, (kept - 1) * p->stride + 1, is_signed);
    if (p->stride > 1) thin_bytes(buffer + size, p->stride, kept, pooled = buffer);
    for (int64_t line = 0; line < p->lines; line++)
        memcpy((uint8_t *)p->target + line * p->target_line, pooled + line * kept_pitch, (size_t)p->outputs);
}

VEC_INLINE void pool_bytes(const cpu_pool_row *row, bool is_signed) {
    const cpu_pool_row p = *row;
    if (p.lines) {
        pool_byte_lines(&p, is_signed);
        return;
    }
    uint8_t *buffer = p.buffer, *inside = buffer + p.before * p.channels;
    memset(buffer, is_signed ? INT8_MIN : 0, (size_t)((p.before + p.pixels + p.after) * p.channels));
    bool has_gaps = p.source_stride != p.channels;
    for (int64_t i = 0; i < p.planes * p.rows; i++) {
        const uint8_t *source = (const uint8_t *)p.source + i / p.rows * p.plane_stride + i % p.rows * p.row_stride;
        for (int64_t x = 0; x < (has_gaps ? p.pixels : 1); x++)
            max_bytes(inside + x * p.channels, source + x * p.source_stride,
                      has_gaps ? p.channels : p.pixels * p.channels, is_signed);
    }
    for (int64_t i = 0; i < p.outputs; i++) {
        const uint8_t *window = buffer + i * p.stride * p.channels;
        uint8_t *target = (uint8_t *)p.target + i * p.target_stride;
        VEC_LOOP
        for (int64_t c = 0; c < p.channels; c++) target[c] = window[c];
        for (int64_t tap = 1; tap < p.kernel; tap++)
            max_bytes(target, window + tap * p.dilation * p.channels, p.channels, is_signed);
    }
}

static void pool_signed_bytes(const cpu_pool_row *row) {
    pool_bytes(row, true);
}

static void pool_unsigned_bytes(const cpu_pool_row *row) {
    pool_bytes(row, false);
}

VEC_INLINE void sum_byte_columns(const cpu_pool_row *p, float *target, bool is_signed) {
    for (int64_t x = 0; x < p->pixels; x++) {
        const uint8_t *pixel = (const uint8_t *)p->source + x * p->source_stride;
        for (int64_t c = 0; c < p->channels; c += VEC_LANES) {
            const vec scale = vec_load(p->from.scale + c);
            vec total = vec_zero();
            for (int64_t i = 0; i < p->planes; i++) {
                for (int64_t j = 0; j < p->rows; j++) {
                    const uint8_t *at = pixel + i * p->plane_stride + j * p->row_stride + c;
                    total += (vec_from_int(ivec_load_bytes(at, is_signed, p->channels - c)) - p->from.zero) * scale;
                }
            }
            vec_store(target + x * p->channels + c, total); // any spare lanes are overwritten next
        }
    }
}

static void average_bytes(const cpu_pool_row *row) {
    const cpu_pool_row p = *row;
    float *buffer = p.buffer, *inside = buffer + p.before * p.channels;
    pad(false, buffer, p.before * p.channels);
    if (p.from.is_signed)
        sum_byte_columns(&p, inside, true);
    else
        sum_byte_columns(&p, inside, false);
    pad(false, inside + p.pixels * p.channels, p.after * p.channels);
    const run_grid taps = {1, 0, p.kernel, p.dilation * p.channels};
    const vec lowest = vec_splat(p.to.is_signed ? INT8_MIN : 0);
    for (int64_t i = 0; i < p.outputs; i++) {
        float *window = buffer + i * p.stride * p.channels; // no later window reads its first pixel
        reduce_runs(false, window, taps, p.channels, p.divisor * p.divisors[i],
                    p.to.scale ? window : (float *)p.target + i * p.target_stride);
        for (int64_t c = 0; p.to.scale && c < p.channels; c += VEC_LANES) {
            const vec x = vec_round(vec_load_upto(window + c, p.channels - c) / vec_load(p.to.scale + c)) + p.to.zero;
            vec_store_bytes_upto((uint8_t *)p.target + i * p.target_stride + c,
                                 vec_min(vec_max(x, lowest), lowest + UINT8_MAX), p.channels - c);
        }
    }
}

const cpu_pool_kernels CPU_KERNELS(pool) = {pool_row, pool_signed_bytes, pool_unsigned_bytes, average_bytes};
