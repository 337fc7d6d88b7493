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
    uint32_t sum = 0;
    for (int lane = 0; lane < VEC_LANES; lane++) sum += sums[lane];
    for (; i < count; i++) sum += bytes[i];
    return (int32_t)sum;
}

static void xor_bytes(const uint8_t *source, uint8_t *target, int64_t count, uint8_t mask) {
    VEC_LOOP
    for (int64_t i = 0; i < count; i++) target[i] = source[i] ^ mask;
}

const cpu_integer_kernels CPU_KERNELS(integer) = {rescale, widen_bytes, sum_bytes, xor_bytes};
