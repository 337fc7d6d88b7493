#include "cpu/kernels/integer_winograd.h"

#include "cpu/kernels/integer_parts.h"
#include "cpu/vector/narrow.h"
#include "cpu/vector/words.h"

#define MAX_SIZE 4
#define MAX_SIDE (MAX_SIZE + 2)
#define SHORT_LANES (2 * VEC_LANES)
#define INVERSE_OF_9 0x38e38e39u
// The results of neighbouring tiles are stored together, up to this many pixels in a row.
#define STRIP_PIXELS 16

typedef struct place {
    int64_t image, y, x; // of a tile's first result
} place;

static place place_of(const cpu_byte_tiles *p, int64_t tile) {
    const int64_t row = tile / p->across;
    return (place){row / p->down, row % p->down * p->size, tile % p->across * p->size};
}

// ---- The input transform ----

VEC_INLINE void transform_line(u16_vec *d, int size) {
    if (size == 2) {
        const u16_vec t[] = {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
        VEC_FOR (i, 4, 4) d[i] = t[i];
        return;
    }
    const u16_vec a = d[4] - (d[2] << 2), b = d[3] - (d[1] << 2), c = d[4] - d[2], e = (d[3] - d[1]) << 1;
    const u16_vec t[] = {((d[0] - d[2]) << 2) + c, a + b, a - b, c + e, c - e, d[5] - d[3] - (e + e)};
    VEC_FOR (i, MAX_SIDE, MAX_SIDE) d[i] = t[i];
}

VEC_INLINE void transform_tile(const cpu_byte_tiles *p, const uint8_t *const *pixels, int16_t *target, int size) {
    const int side = size + 2;
    const int64_t channels = p->channels;
    // A tile that is the zero point throughout transforms to 0, except at position (1, 1).
    const uint16_t offset = (uint16_t)(p->zero_pixel[0] * (size == 4 ? 36 : 4));
    for (int64_t next = 0; next < channels; next += SHORT_LANES) {
        const int64_t c = fr_min(next, channels - SHORT_LANES); // the last vector overlaps the one before
        u16_vec columns[MAX_SIDE][MAX_SIDE];
        VEC_FOR (x, MAX_SIDE, side) {
            VEC_FOR (y, MAX_SIDE, side) columns[x][y] = u16_vec_load_bytes(pixels[y * side + x] + c);
            transform_line(columns[x], size);
        }
        VEC_FOR (y, MAX_SIDE, side) {
            u16_vec row[MAX_SIDE];
            VEC_FOR (x, MAX_SIDE, side) row[x] = columns[x][y];
            transform_line(row, size);
            if (y == 1) row[1] -= offset;
            VEC_FOR (x, MAX_SIDE, side) uvec_store(target + (y * side + x) * channels + c, (uvec)row[x]);
        }
    }
}

VEC_INLINE void transform_tiles(const cpu_byte_tiles *shared, int size) {
    const cpu_byte_tiles p = *shared;
    const int side = size + 2;
    for (int64_t tile = 0; tile < p.count; tile++) {
        const place at = place_of(&p, p.first + tile);
        const uint8_t *pixels[MAX_SIDE * MAX_SIDE];
        for (int i = 0; i < side; i++) {
            const int64_t y = at.y + i - p.pad[0], row = (at.image * p.height + y) * p.width;
            const uint64_t width = y >= 0 && y < p.height ? p.width : 0;
            VEC_FOR (j, MAX_SIDE, side) {
                const int64_t x = at.x + j - p.pad[1];
                pixels[i * side + j] = (uint64_t)x < width ? p.input + (row + x) * p.pixel_stride : p.zero_pixel;
            }
        }
        transform_tile(&p, pixels, p.transformed + tile * side * side * p.channels, size);
    }
}

static void transform(const cpu_byte_tiles *tiles) {
    if (tiles->size == 2)
        transform_tiles(tiles, 2);
    else
        transform_tiles(tiles, 4);
}

// ---- The GEMMs ----

// One position's GEMM for some tiles.
typedef struct product {
    const int16_t *a, *b;
    row_sums *c;
    int64_t channels, positions;
    uintptr_t prefetch, prefetch_step;
} product;

// Computes `used` rows in a tile of `rows`. The spare rows repeat the last one.
VEC_INLINE void multiply_tile(product *p, int used, int rows, int vectors, bool has_dot) {
    row_sums sums[INTEGER_TILE_ROWS];
    const int16_t *a[INTEGER_TILE_ROWS], *b = p->b;
    VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
        a[r] = p->a + fr_min(r, used - 1) * p->positions * p->channels;
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) sums[r][v] = (uvec){0};
    }
    int64_t k = 0;
    do {
        prefetch_weights(p->prefetch += p->prefetch_step);
        if (vectors * sizeof(uvec) > LINE_BYTES) prefetch_weights(p->prefetch += p->prefetch_step);
        row_sums weights;
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) weights[v] = uvec_load(b + v * SHORT_LANES);
        VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
            const uvec word = uvec_splat(a[r] + k);
            VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
                sums[r][v] = has_dot && VEC_IS_X86 ? add_dot_words_vnni(sums[r][v], word, weights[v])
                                                   : add_dot_halves(sums[r][v], word, weights[v]);
            }
        }
        b += vectors * SHORT_LANES;
    } while ((k += 2) < p->channels);
    VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) p->c[fr_min(r, used - 1) * p->positions][v] = sums[r][v];
    }
}

VEC_INLINE void multiply_positions(const cpu_byte_tiles *tiles, const cpu_byte_filters *filters, int vectors,
                                   bool has_dot) {
    const int64_t count = tiles->count, positions = (tiles->size + 2) * (tiles->size + 2);
    const int64_t slice = tiles->channels * vectors * VEC_LANES;
    product p = {.channels = tiles->channels, .positions = positions};
    const int64_t row_bytes = vectors * (int64_t)sizeof(uvec);
    const int64_t prefetches = fr_ceil_div(count, INTEGER_TILE_ROWS) * (row_bytes > LINE_BYTES ? 2 : 1);
    p.prefetch_step = fr_min(LINE_BYTES, fr_ceil_div(row_bytes, prefetches));
    for (int64_t position = 0; position < positions; position++) {
        p.b = filters->panel + position * slice;
        p.prefetch = (uintptr_t)(position + 1 < positions ? p.b + slice : filters->next);
        for (int64_t row = 0, used; row < count; row += used) {
            p.a = tiles->transformed + (row * positions + position) * p.channels;
            p.c = (row_sums *)tiles->products + row * positions + position;
            used = next_tile_rows(count - row, INTEGER_TILE_ROWS);
            if (used == INTEGER_TILE_ROWS)
                multiply_tile(&p, INTEGER_TILE_ROWS, INTEGER_TILE_ROWS, vectors, has_dot);
            else if (used == INTEGER_TILE_ROWS - 1)
                multiply_tile(&p, INTEGER_TILE_ROWS - 1, INTEGER_TILE_ROWS - 1, vectors, has_dot);
            else
                multiply_tile(&p, (int)used, INTEGER_TILE_ROWS - 2, vectors, has_dot);
        }
    }
}

// ---- The output transform ----

// The last row of G is a quarter of what would match the others, to keep the filters within int16.
VEC_INLINE void reduce_line(uvec *m, int size) {
    const uvec sum = m[1] + m[2], difference = m[1] - m[2];
    if (size == 2) {
        m[0] += sum;
        m[1] = difference - m[3];
        return;
    }
    const uvec far_sum = m[3] + m[4], far_difference = (m[3] - m[4]) << 1;
    m[0] += sum + far_sum;
    m[1] = difference + far_difference;
    m[2] = sum + (far_sum << 2);
    m[3] = difference + ((far_difference + m[5]) << 2);
}

// Puts one vector of a tile's sums into the strip, from pixel `first` on.
VEC_INLINE void reduce_tile(row_sums *products, int v, uvec bias, row_sums strip[][STRIP_PIXELS], int64_t first,
                            int size) {
    const int side = size + 2;
    uvec rows[MAX_SIDE][MAX_SIDE];
    VEC_FOR (y, MAX_SIDE, side) {
        VEC_FOR (x, MAX_SIDE, side) rows[y][x] = products[y * side + x][v];
        reduce_line(rows[y], size);
    }
    VEC_FOR (x, MAX_SIZE, size) {
        uvec column[MAX_SIDE];
        VEC_FOR (y, MAX_SIDE, side) column[y] = rows[y][x];
        reduce_line(column, size);
        VEC_FOR (y, MAX_SIZE, size) {
            const ivec sum = size == 2 ? (ivec)column[y] >> 2 : (ivec)(column[y] * INVERSE_OF_9) >> 6;
            strip[y][first + x][v] = (uvec)sum + bias;
        }
    }
}

VEC_INLINE void store_tiles(const cpu_byte_tiles *p, const cpu_byte_filters *filters, int size) {
    const int vectors = (int)fr_ceil_div(filters->columns, VEC_LANES);
    row_sums strip[MAX_SIZE][STRIP_PIXELS], bias = {0};
    for (int v = 0; p->int_bias && v < vectors; v++) bias[v] = uvec_load(p->int_bias + filters->column + v * VEC_LANES);
    for (int64_t tile = 0, count; tile < p->count; tile += count) {
        const place at = place_of(p, p->first + tile);
        count = fr_min(fr_min(p->count - tile, p->across - at.x / size), STRIP_PIXELS / size);
        for (int64_t i = 0; i < count; i++) {
            row_sums *products = (row_sums *)p->products + (tile + i) * (size + 2) * (size + 2);
            for (int v = 0; v < vectors; v++) reduce_tile(products, v, bias[v], strip, i * size, size);
        }
        for (int y = 0; y < size && at.y + y < p->output_height; y++) {
            const int64_t pixel = (at.image * p->output_height + at.y + y) * p->output_width + at.x;
            store_sums(p->output, strip[y], pixel, fr_min(count * size, p->output_width - at.x), filters->column,
                       filters->columns);
        }
    }
}

VEC_INLINE void multiply_as(const cpu_byte_tiles *tiles, const cpu_byte_filters *filters, bool has_dot) {
    if (filters->is_half)
        multiply_positions(tiles, filters, INTEGER_PANEL_VECTORS / 2, has_dot);
    else
        multiply_positions(tiles, filters, INTEGER_PANEL_VECTORS, has_dot);
}

static void multiply(const cpu_byte_tiles *tiles, const cpu_byte_filters *filters) {
    prefetch_terms(tiles->output, filters->column);
    if (VEC_IS_X86 && tiles->has_dot)
        multiply_as(tiles, filters, true);
    else
        multiply_as(tiles, filters, false);
    if (tiles->size == 2)
        store_tiles(tiles, filters, 2);
    else
        store_tiles(tiles, filters, 4);
}

const cpu_integer_winograd_kernels CPU_KERNELS(integer_winograd) = {transform, multiply};
