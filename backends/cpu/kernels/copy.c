// Each loop is written once, over an element size that becomes a constant when it is inlined.
#include "cpu/kernels/copy.h"

#include "base/numbers.h"
#include "cpu/kernels/element_types.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/formats.h"

#define VEC_BYTES (VEC_LANES * 4)

// ---- Rows that are contiguous in the target ----

// Writes rows of at least `piece` bytes, of which the last piece may overlap the one before. Each row is a copy of the
// source's, or with `fills` repeats its first element.
VEC_INLINE void write_pieces(const cpu_plane *plane, int64_t piece, bool fills) {
    typedef uint64_t words __attribute__((vector_size(VEC_BYTES), aligned(1), may_alias));
    const cpu_plane p = *plane;
    const int64_t size = p.element_size, last = p.columns * size - piece;
    for (int64_t row = 0; row < p.rows; row++) {
        const char *from = p.source + row * p.source_row * size;
        char *to = p.target + row * p.target_row * size;
#define REPEATED(bytes, T) size == (bytes) ? *(const T *)from *(UINT64_MAX / (T)(-1)):
        const uint64_t word = fills ? (CPU_ELEMENT_SIZES(REPEATED) 0) : 0;
        const words pattern = (words){0} + word;
        if (piece < VEC_BYTES) {
            const char *filling = piece <= (int64_t)sizeof word ? (const char *)&word : (const char *)&pattern;
            memcpy(to, fills ? filling : from, (size_t)piece);
            memcpy(to + last, fills ? filling : from + last, (size_t)piece);
            continue;
        }
        for (int64_t at = 0; at < last; at += piece)
            *(words *)(to + at) = fills ? pattern : *(const words *)(from + at);
        *(words *)(to + last) = fills ? pattern : *(const words *)(from + last);
    }
}

VEC_INLINE void write_rows(const cpu_plane *p, bool fills) {
    int64_t bytes = p->columns * p->element_size;
    VEC_UNROLL
    for (int halvings = 0; halvings <= __builtin_ctz(VEC_BYTES); halvings++) {
        if (bytes < VEC_BYTES >> halvings) continue;
        write_pieces(p, VEC_BYTES >> halvings, fills);
        return;
    }
}

static void copy_rows(const cpu_plane *p) {
    int64_t size = p->element_size, bytes = p->columns * size;
    if (bytes <= MAX_VECTOR_COPY_FLOATS * (int64_t)sizeof(float)) {
        write_rows(p, false);
        return;
    }
    for (int64_t row = 0; row < p->rows; row++)
        memcpy(p->target + row * p->target_row * size, p->source + row * p->source_row * size, (size_t)bytes);
}

static void fill_rows(const cpu_plane *p) {
    write_rows(p, true);
}

// ---- Transposing: the source is column-major and the target row-major ----

VEC_INLINE void transpose_word_block(const float *source, int64_t source_column, float *target, int64_t target_row,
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

// Elements of 32 bits have whole vectors to do it in.
static void transpose_words(const cpu_plane *plane) {
    const cpu_plane p = *plane;
    for (int64_t row = 0; row < p.rows; row += VEC_LANES) {
        for (int64_t column = 0; column < p.columns; column += VEC_LANES) {
            const float *source = (const float *)p.source + row + column * p.source_column;
            float *target = (float *)p.target + row * p.target_row + column;
            if (row + VEC_LANES <= p.rows && column + VEC_LANES <= p.columns)
                transpose_word_block(source, p.source_column, target, p.target_row, VEC_LANES, VEC_LANES);
            else
                transpose_word_block(source, p.source_column, target, p.target_row, p.rows - row, p.columns - column);
        }
    }
}

// The other sizes take square blocks with sides of 16 bytes, which every instruction set can interleave.
#define SIDE_BYTES 16
typedef uint8_t side __attribute__((vector_size(SIDE_BYTES)));

// Interleaves the elements of one half of `a` with those of the same half of `b`.
#define ZIPPED(size, half, i) ((half)*8 + (i) / (2 * (size)) * (size) + (i) % (size) + (i) / (size) % 2 * SIDE_BYTES)
#define ZIPPED_4(size, half, i) \
    ZIPPED(size, half, i), ZIPPED(size, half, (i) + 1), ZIPPED(size, half, (i) + 2), ZIPPED(size, half, (i) + 3)
#define ZIP(size, half)                                                                                      \
    __builtin_shufflevector(a, b, ZIPPED_4(size, half, 0), ZIPPED_4(size, half, 4), ZIPPED_4(size, half, 8), \
                            ZIPPED_4(size, half, 12))
#define ZIP_IF_SIZE(bytes, T) size == (bytes) ? (upper ? ZIP(bytes, 1) : ZIP(bytes, 0)):

VEC_INLINE side zip(side a, side b, int size, bool upper) {
    return CPU_ELEMENT_SIZES(ZIP_IF_SIZE) a;
}

// A perfect shuffle of n rows, done log2(n) times, transposes them. Only `loads` rows are read and `stores` written.
VEC_INLINE void transpose_block(const char *source, int64_t source_pitch, int64_t loads, char *target,
                                int64_t target_pitch, int64_t stores, int size) {
    const int n = SIDE_BYTES / size;
    side rows[SIDE_BYTES], zipped[SIDE_BYTES];
    VEC_FOR (i, SIDE_BYTES, n) memcpy(&rows[i], source + fr_min(i, loads - 1) * source_pitch, SIDE_BYTES);
    VEC_FOR (round, 4, __builtin_ctz((unsigned)n)) {
        VEC_FOR (i, SIDE_BYTES, n) zipped[i] = zip(rows[i / 2], rows[i / 2 + n / 2], size, i % 2);
        VEC_FOR (i, SIDE_BYTES, n) rows[i] = zipped[i];
    }
    VEC_FOR (i, SIDE_BYTES, fr_min(n, stores)) memcpy(target + i * target_pitch, &rows[i], SIDE_BYTES);
}

// The plane has at least one block. Those at its edges overlap the ones before. It goes a line of the cache at a time
// along both axes, since with a long stride a line is evicted before a later band could come back to it.
VEC_INLINE void transpose(const cpu_plane *plane, int size) {
    const cpu_plane p = *plane;
    const int64_t n = SIDE_BYTES / size, line = LINE_BYTES / size;
    for (int64_t top = 0; top < p.rows; top += line) {
        for (int64_t left = 0; left < p.columns; left += line) {
            for (int64_t i = top; i < fr_min(top + line, p.rows); i += n) {
                for (int64_t j = left; j < fr_min(left + line, p.columns); j += n) {
                    int64_t row = fr_min(i, p.rows - n), column = fr_min(j, p.columns - n);
                    transpose_block(p.source + (row + column * p.source_column) * size, p.source_column * size, n,
                                    p.target + (row * p.target_row + column) * size, p.target_row * size, n, size);
                }
            }
        }
    }
}

// Interleaves planes into packed pixels that are narrower than a block, or does the reverse. A pixel's access then runs
// on into the next ones, which are written after it. So the last few pixels are left, as the plane that is returned.
VEC_INLINE cpu_plane transpose_narrow(cpu_plane p, int size) {
    const int64_t n = SIDE_BYTES / size;
    const bool to_pixels = p.columns < n;
    int64_t *pixels = to_pixels ? &p.rows : &p.columns;
    for (; *pixels >= 2 * n; *pixels -= n) {
        transpose_block(p.source, p.source_column * size, to_pixels ? p.columns : n, p.target, p.target_row * size,
                        to_pixels ? n : p.rows, size);
        p.source += n * size * (to_pixels ? 1 : p.source_column);
        p.target += n * size * (to_pixels ? p.target_row : 1);
    }
    return p;
}

static bool has_packed_pixels(const cpu_plane *p) {
    return p->columns < p->rows ? p->target_row == p->columns : p->source_column == p->rows;
}

// ---- Loops that the compiler vectorises ----

// shuffle_channels interleaves a few planes into pixels of `channels` elements (CHW to HWC), or does the reverse.
// step_rows copies rows whose elements lie `step` apart in the source.
#define DEFINE_LOOPS(size, T)                                                                         \
    typedef T element_##size;                                                                         \
    VEC_INLINE void shuffle_channels_##size(const cpu_plane *p, int channels, bool to_pixels) {       \
        const element_##size *source = (const void *)p->source;                                       \
        element_##size *target = (void *)p->target;                                                   \
        const int64_t pixels = to_pixels ? p->rows : p->columns;                                      \
        const int64_t plane_stride = to_pixels ? p->source_column : p->target_row;                    \
        VEC_LOOP                                                                                      \
        for (int64_t pixel = 0; pixel < pixels; pixel++) {                                            \
            VEC_UNROLL                                                                                \
            for (int channel = 0; channel < channels; channel++) {                                    \
                int64_t packed = pixel * channels + channel, planar = channel * plane_stride + pixel; \
                target[to_pixels ? packed : planar] = source[to_pixels ? planar : packed];            \
            }                                                                                         \
        }                                                                                             \
    }                                                                                                 \
    VEC_INLINE void step_rows_##size(const cpu_plane *plane, int step) {                              \
        const cpu_plane p = *plane;                                                                   \
        for (int64_t row = 0; row < p.rows; row++) {                                                  \
            const element_##size *source = (const element_##size *)p.source + row * p.source_row;     \
            element_##size *target = (element_##size *)p.target + row * p.target_row;                 \
            VEC_LOOP                                                                                  \
            for (int64_t i = 0; i < p.columns; i++) target[i] = source[i * step];                     \
        }                                                                                             \
    }                                                                                                 \
    VEC_INLINE void shuffle_few_channels_##size(const cpu_plane *p, bool to_pixels) {                 \
        switch (to_pixels ? p->columns : p->rows) {                                                   \
        case 2: shuffle_channels_##size(p, 2, to_pixels); break;                                      \
        case 3: shuffle_channels_##size(p, 3, to_pixels); break;                                      \
        default: shuffle_channels_##size(p, 4, to_pixels); break;                                     \
        }                                                                                             \
    }                                                                                                 \
    static bool rearrange_##size(cpu_plane *p) {                                                      \
        bool transposes = p->source_row == 1 && p->rows > 1;                                          \
        if (transposes && p->columns <= 4 && p->target_row == p->columns)                             \
            shuffle_few_channels_##size(p, true);                                                     \
        else if (transposes && p->rows <= 4 && p->source_column == p->rows)                           \
            shuffle_few_channels_##size(p, false);                                                    \
        else if (transposes && (size) == sizeof(float))                                               \
            transpose_words(p);                                                                       \
        else if (transposes && fr_min(p->rows, p->columns) >= SIDE_BYTES / (size))                    \
            transpose(p, size);                                                                       \
        else if (transposes && (size) < 4 && has_packed_pixels(p)) {                                  \
            *p = transpose_narrow(*p, size);                                                          \
            return false;                                                                             \
        } else if (p->source_column == 2 && p->columns >= MIN_ROW)                                    \
            step_rows_##size(p, 2);                                                                   \
        else if (p->source_column == -1 && p->columns >= MIN_ROW)                                     \
            step_rows_##size(p, -1);                                                                  \
        else                                                                                          \
            return false;                                                                             \
        return true;                                                                                  \
    }

enum { MIN_ROW = 8 }; // a shorter row is not worth an inner loop
CPU_ELEMENT_SIZES(DEFINE_LOOPS)

// Copies into contiguous rows with vector instructions. Returns false if the source's layout leaves elements to copy,
// and then narrows the plane to those.
static bool copy_by_vectors(cpu_plane *p) {
    if (p->source_column == 1 || p->columns == 1)
        copy_rows(p);
    else if (p->source_column == 0 && p->element_size <= (int64_t)sizeof(uint64_t))
        fill_rows(p);
    else
#define REARRANGE_IF_SIZE(size, T) p->element_size == (size) ? rearrange_##size(p):
        return CPU_ELEMENT_SIZES(REARRANGE_IF_SIZE) false;
    return true;
}

// ---- Any plane ----

VEC_INLINE void copy_elements(const cpu_plane *plane, size_t size) {
    const cpu_plane p = *plane;
    int64_t step = (int64_t)size;
    for (int64_t row = 0; row < p.rows; row++) {
        const char *from = p.source + row * p.source_row * step;
        char *to = p.target + row * p.target_row * step;
        for (int64_t i = 0; i < p.columns; i++)
            memcpy(to + i * p.target_column * step, from + i * p.source_column * step, size);
    }
}

static cpu_plane flipped(const cpu_plane *p) {
    return (cpu_plane){p->columns,    p->rows,   p->element_size,  p->source,    p->source_column,
                       p->source_row, p->target, p->target_column, p->target_row};
}

static void copy_plane(const cpu_plane *plane) {
    cpu_plane p = *plane;
    if (p.rows == 0 || p.columns == 0) return;
    if (p.columns == 1 || (p.target_column != 1 && p.target_row == 1 && p.rows > 1)) p = flipped(plane);
    if (p.target_column == 1 && p.target_row == p.columns && p.source_row == p.source_column * p.columns) {
        p.columns *= p.rows;
        p.rows = 1;
    }
    if (p.target_column == 1 && copy_by_vectors(&p)) return;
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
