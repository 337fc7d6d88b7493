#include "cpu/kernels/copy.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/formats.h"

static void copy_rows(const cpu_plane *p) {
    int64_t size = p->element_size, columns = p->columns;
    for (int64_t row = 0; row < p->rows; row++)
        memcpy(p->target + row * p->target_row * size, p->source + row * p->source_row * size,
               (size_t)(columns * size));
}

// Copies short rows of 32-bit elements, or with `fills` repeats each row's first element along it.
VEC_INLINE void word_rows(const cpu_plane *p, bool fills) {
    const float *source = (const float *)p->source;
    float *target = (float *)p->target;
    int64_t rows = p->rows, columns = p->columns, source_row = p->source_row, target_row = p->target_row;
    for (int64_t row = 0; row < rows; row++) {
        const float *from = source + row * source_row;
        float *to = target + row * target_row;
        vec first = vec_splat(*from);
        if (columns < VEC_LANES) {
            vec_store_part(to, fills ? first : vec_load_part(from, (int)columns), (int)columns);
            continue;
        }
        int64_t last = columns - VEC_LANES; // overlaps the vector before it
        for (int64_t i = 0; i < last; i += VEC_LANES) vec_store(to + i, fills ? first : vec_load(from + i));
        vec_store(to + last, fills ? first : vec_load(from + last));
    }
}

VEC_INLINE void transpose_block(const float *source, int64_t source_column, float *target, int64_t target_row,
                                int64_t rows, int64_t columns) {
    vec block[VEC_LANES];
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        block[i] = i < columns ? vec_load_upto(source + i * source_column, rows) : vec_zero();
    vec_transpose(block);
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        if (i < rows) vec_store_upto(target + i * target_row, block[i], columns);
}

// The source is column-major and the target row-major.
static void transpose(const cpu_plane *plane) {
    const cpu_plane p = *plane;
    for (int64_t row = 0; row < p.rows; row += VEC_LANES) {
        for (int64_t column = 0; column < p.columns; column += VEC_LANES) {
            const float *source = (const float *)p.source + row + column * p.source_column;
            float *target = (float *)p.target + row * p.target_row + column;
            if (row + VEC_LANES <= p.rows && column + VEC_LANES <= p.columns)
                transpose_block(source, p.source_column, target, p.target_row, VEC_LANES, VEC_LANES);
            else
                transpose_block(source, p.source_column, target, p.target_row, p.rows - row, p.columns - column);
        }
    }
}

// Interleaves a few planes into pixels of `channels` elements (CHW to HWC), or does the reverse.
VEC_INLINE void shuffle_channels(const float *source, float *target, int64_t pixels, int64_t plane_stride, int channels,
                                 bool to_pixels) {
    VEC_LOOP
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        VEC_UNROLL
        for (int channel = 0; channel < channels; channel++) {
            int64_t packed = pixel * channels + channel, planar = channel * plane_stride + pixel;
            target[to_pixels ? packed : planar] = source[to_pixels ? planar : packed];
        }
    }
}

VEC_INLINE void shuffle_few_channels(const cpu_plane *p, bool to_pixels) {
    const float *source = (const float *)p->source;
    float *target = (float *)p->target;
    int64_t pixels = to_pixels ? p->rows : p->columns, stride = to_pixels ? p->source_column : p->target_row;
    switch (to_pixels ? p->columns : p->rows) {
    case 2: shuffle_channels(source, target, pixels, stride, 2, to_pixels); break;
    case 3: shuffle_channels(source, target, pixels, stride, 3, to_pixels); break;
    default: shuffle_channels(source, target, pixels, stride, 4, to_pixels); break;
    }
}

// Copies 32-bit elements with vector instructions. Returns false, having done nothing, if the layout does not allow it.
static bool copy_words(const cpu_plane *p) {
    if (p->target_column != 1) return false;
    if (p->source_column == 0)
        word_rows(p, true);
    else if (p->source_column == 1 && p->columns > MAX_VECTOR_COPY_FLOATS)
        copy_rows(p);
    else if (p->source_column == 1)
        word_rows(p, false);
    else if (p->source_row != 1 || p->rows == 1 || p->columns == 1)
        return false;
    else if (p->columns <= 4 && p->target_row == p->columns)
        shuffle_few_channels(p, true);
    else if (p->rows <= 4 && p->source_column == p->rows)
        shuffle_few_channels(p, false);
    else
        transpose(p);
    return true;
}

// Interleaves a few planes of bytes into pixels, as the first layer of a quantised network needs.
VEC_INLINE void interleave_bytes(const cpu_plane *p, int channels) {
    const char *source = p->source;
    char *target = p->target;
    const int64_t pixels = p->rows, plane_stride = p->source_column;
    VEC_LOOP
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        VEC_UNROLL
        for (int channel = 0; channel < channels; channel++)
            target[pixel * channels + channel] = source[channel * plane_stride + pixel];
    }
}

// As copy_words, for bytes.
static bool copy_bytes(const cpu_plane *p) {
    if (p->target_column != 1 || p->source_row != 1 || p->target_row != p->columns) return false;
    switch (p->columns) {
    case 2: interleave_bytes(p, 2); return true;
    case 3: interleave_bytes(p, 3); return true;
    case 4: interleave_bytes(p, 4); return true;
    default: return false;
    }
}

VEC_INLINE void copy_elements(const cpu_plane *plane, size_t size) {
    const cpu_plane p = *plane;
    int64_t step = (int64_t)size;
    for (int64_t row = 0; row < p.rows; row++) {
        const char *from = p.source + row * p.source_row * step;
        char *to = p.target + row * p.target_row * step;
        if (size == 1 && p.source_column == 0 && p.target_column == 1) {
            memset(to, *from, (size_t)p.columns);
            continue;
        }
        for (int64_t i = 0; i < p.columns; i++)
            memcpy(to + i * p.target_column * step, from + i * p.source_column * step, size);
    }
}

static cpu_plane flipped(const cpu_plane *p) {
    return (cpu_plane){p->columns,    p->rows,   p->element_size,  p->source,    p->source_column,
                       p->source_row, p->target, p->target_column, p->target_row};
}

static void copy_plane(const cpu_plane *plane) {
    enum { MIN_ROW = 8 }; // a shorter row is not worth a call of memcpy, or an inner loop
    cpu_plane p = *plane;
    if (p.columns == 1 || (p.target_column != 1 && p.target_row == 1 && p.rows > 1)) p = flipped(plane);
    if (p.target_column == 1 && p.target_row == p.columns && p.source_row == p.source_column * p.columns) {
        p.columns *= p.rows;
        p.rows = 1;
    }
    if (p.element_size == sizeof(float) && copy_words(&p)) return;
    if (p.element_size == 1 && copy_bytes(&p)) return;
    if (p.source_column == 1 && p.target_column == 1 && p.columns >= MIN_ROW) {
        copy_rows(&p);
        return;
    }
    if (p.columns < MIN_ROW && p.rows > p.columns) p = flipped(&p);
    switch (p.element_size) {
    case 1: copy_elements(&p, 1); break;
    case 2: copy_elements(&p, 2); break;
    case 4: copy_elements(&p, 4); break;
    case 8: copy_elements(&p, 8); break;
    default: copy_elements(&p, 16); break;
    }
}

const cpu_copy_kernels CPU_KERNELS(copy) = {copy_plane};
