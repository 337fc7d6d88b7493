// The integer kernels that pass over rows of bytes.
#include "cpu/kernels/integer.h"
#include "cpu/kernels/integer_parts.h"
#include "cpu/vector/narrow.h"

VEC_INLINE void widen_rows(const cpu_byte_rows *p, const uint8_t *bytes, int64_t rows, int64_t columns, row_sums *strip,
                           bool is_signed, int64_t summed) {
    const int64_t stride = p->stride;
    const uvec initial = (uvec){0} - (uint32_t)(p->zero * summed);
    for (int64_t r = 0; r < rows; r++) {
        row_sums sums;
        VEC_FOR (v, INTEGER_PANEL_VECTORS, INTEGER_PANEL_VECTORS) sums[v] = initial;
        for (int64_t i = 0; i < summed; i++, bytes += stride) {
            VEC_FOR (v, INTEGER_PANEL_VECTORS, fr_ceil_div(columns, VEC_LANES)) {
                sums[v] += (uvec)ivec_load_bytes(bytes + v * VEC_LANES, is_signed, columns - v * VEC_LANES);
            }
        }
        VEC_FOR (v, INTEGER_PANEL_VECTORS, fr_ceil_div(columns, VEC_LANES)) strip[r][v] = sums[v];
    }
}

static void rescale(const cpu_byte_rows *p, const cpu_requantise *output) {
    row_sums strip[STRIP_VECTORS];
    for (int64_t row = p->first; row < p->first + p->count; row += STRIP_VECTORS) {
        const int64_t rows = fr_min(STRIP_VECTORS, p->first + p->count - row);
        for (int64_t n = 0; n < p->columns; n += PANEL_WIDTH) {
            const uint8_t *bytes = p->bytes + row * p->summed * p->stride + n;
            const int64_t columns = fr_min(PANEL_WIDTH, p->columns - n);
            if (p->is_signed)
                widen_rows(p, bytes, rows, columns, strip, true, p->summed);
            else if (columns < PANEL_WIDTH)
                widen_rows(p, bytes, rows, columns, strip, false, p->summed);
            else if (p->summed > 1)
                widen_rows(p, bytes, rows, PANEL_WIDTH, strip, false, p->summed);
            else
                widen_rows(p, bytes, rows, PANEL_WIDTH, strip, false, 1);
            store_sums(output, strip, row, rows, n, columns);
        }
    }
}

static void widen_bytes(const uint8_t *restrict source, uint16_t *restrict even, uint16_t *restrict odd,
                        int64_t pairs) {
    VEC_LOOP
    for (int64_t i = 0; i < pairs; i++) {
        even[i] = source[2 * i];
        odd[i] = source[2 * i + 1];
    }
}

static int32_t sum_bytes(const uint8_t *bytes, int64_t count) {
    const uvec ones = (uvec){0} + 0x01010101u;
    uvec sums = {0};
    int64_t i = 0;
    for (; i + (int64_t)sizeof(uvec) <= count; i += sizeof(uvec)) {
        wide_bytes wide = widen_unsigned(uvec_load(bytes + i));
        sums += dot_i16_pairs(wide.even + wide.odd, widen_unsigned(ones).even);
    }
    for (; i + VEC_LANES <= count; i += VEC_LANES) sums += (uvec)ivec_load_bytes(bytes + i, false, VEC_LANES);
    uint32_t sum = 0;
    for (int lane = 0; lane < VEC_LANES; lane++) sum += sums[lane];
    for (; i < count; i++) sum += bytes[i];
    return (int32_t)sum;
}

static void xor_bytes(const uint8_t *source, uint8_t *target, int64_t count, uint8_t mask) {
    VEC_LOOP
    for (int64_t i = 0; i < count; i++) target[i] = source[i] ^ mask;
}

#if VEC_HAS_COMPRESS
// Listing goes on while at least one word in this many has been left out.
#define LISTING_PAYS 32

static uint32_t list_tile(const cpu_integer_gemm *p, int64_t row, int used, uint32_t *listed) {
    const uint32_t next = CPU_WORD_BYTES << 16 | 1;
    const uint8_t *a[INTEGER_TILE_ROWS];
    VEC_FOR (r, INTEGER_TILE_ROWS, INTEGER_TILE_ROWS) a[r] = p->a + p->row_offsets[row + fr_min(r, used - 1)];
    uint32_t count = 0;
    for (int64_t run = 0; run < p->runs; run++) {
        const int64_t first = p->run_offsets[run], end = first + p->words * CPU_WORD_BYTES;
        uvec entries = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * next +
                       (uint32_t)(first << 16 | run * p->words);
        for (int64_t k = first; k < end; k += sizeof(uvec), entries += VEC_LANES * next) {
            uvec any = {0};
            VEC_FOR (r, INTEGER_TILE_ROWS, INTEGER_TILE_ROWS) any |= uvec_load(a[r] + k);
            count += uvec_store_where(listed + count, entries, any);
        }
    }
    return count;
}

bool list_words(const cpu_integer_gemm *p) {
    cpu_word_lists *lists = p->lists;
    if (lists->row == p->row) return lists->count >= 0;
    *lists = (cpu_word_lists){p->row};
    const int64_t words = p->runs * p->words;
    int64_t balance = 2 * words; // what listing has gained; it starts with credit for two tiles
    uint32_t *list = lists->values;
    for (int64_t row = 0, used; row < p->M && balance >= 0; row += used, list += *list + 1) {
        used = next_tile_rows(p->M - row, INTEGER_TILE_ROWS);
        lists->count += *list = list_tile(p, row, (int)used, list + 1);
        balance += (words - *list) * LISTING_PAYS - words;
    }
    if (balance < 2 * words) lists->count = -1;
    return lists->count >= 0;
}
#endif

const cpu_integer_kernels CPU_KERNELS(integer) = {rescale, widen_bytes, sum_bytes, xor_bytes};
