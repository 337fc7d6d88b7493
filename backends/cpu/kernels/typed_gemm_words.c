#include "cpu/kernels/typed_gemm_words.h"

// Flipping the sign bits of a signed byte and of its zero point keeps their difference.
VEC_INLINE uint16_t centred(uint8_t byte, uint8_t zero, uint8_t flip) {
    return (uint16_t)((byte ^ flip) - (zero ^ flip));
}

// Makes `count` pairs, each of which is `step` bytes after the one before. Its second byte is `apart` after its first.
VEC_INLINE void centre_run(const uint8_t *bytes, int64_t step, int64_t apart, const uint8_t *zeros, int64_t zero_step,
                           uint8_t flip, uint32_t keep, int64_t count, uint32_t *pairs) {
    const uint8_t only = zeros[0];
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const uint8_t zero = zero_step ? zeros[i * zero_step] : only;
        pairs[i] =
            (centred(bytes[i * step], zero, flip) | (uint32_t)centred(bytes[i * step + apart], zero, flip) << 16) &
            keep;
    }
}

static void make_pairs(const cpu_centred_bytes *bytes) {
    const cpu_centred_bytes p = *bytes;
    const uint8_t flip = p.is_signed ? 0x80 : 0;
    const int64_t along = p.source.column_bytes, across = p.source.row_bytes;
    for (int64_t row = 0; p.target.column_bytes == 4 && row < p.rows; row++) {
        const uint8_t *from = (const uint8_t *)p.source.first + row * across, *zero = p.zeros + row * p.zero_step;
        uint32_t *to = (uint32_t *)(p.target.first + row * p.target.row_bytes);
        if (along == 1)
            centre_run(from, 2, 1, zero, 0, flip, UINT32_MAX, p.K / 2, to);
        else
            centre_run(from, 2 * along, along, zero, 0, flip, UINT32_MAX, p.K / 2, to);
        if (p.K % 2) to[p.K / 2] = centred(from[(p.K - 1) * along], *zero, flip);
    }
    for (int64_t k = 0; p.target.column_bytes != 4 && k < p.K; k += 2) {
        const uint8_t *from = (const uint8_t *)p.source.first + k * along;
        uint32_t *to = (uint32_t *)(p.target.first + k / 2 * p.target.column_bytes);
        const int64_t apart = k + 1 < p.K ? along : 0;
        const uint32_t keep = k + 1 < p.K ? UINT32_MAX : UINT16_MAX;
        if (across == 1 && p.zero_step == 0)
            centre_run(from, 1, apart, p.zeros, 0, flip, keep, p.rows, to);
        else if (across == 1 && p.zero_step == 1)
            centre_run(from, 1, apart, p.zeros, 1, flip, keep, p.rows, to);
        else
            centre_run(from, across, apart, p.zeros, p.zero_step, flip, keep, p.rows, to);
    }
}

#define SIGN_BITS 0x80808080U

// `word` is made unsigned first, as the zero point is below. B's quads are 128 less than that.
VEC_INLINE uint32_t quad_of(uint32_t word, uint32_t to_unsigned, uint32_t to_stored, uint32_t *sum) {
    word ^= to_unsigned;
    const uint32_t halves = (word & 0x00ff00ff) + (word >> 8 & 0x00ff00ff);
    *sum += (halves & 0xffff) + (halves >> 16);
    return word ^ to_stored;
}

// The first term holds the row's sum on entry.
VEC_INLINE void finish_terms(const cpu_centred_bytes *p, int64_t row, uint32_t *first, uint32_t *second) {
    const uint32_t zero = p->zeros[row * p->zero_step] ^ (p->is_signed ? 0x80 : 0);
    *second = p->is_right ? (uint32_t)p->K * zero - *first : zero;
    if (p->is_right) *first = 128 - zero;
}

static void make_quads(const cpu_centred_bytes *bytes) {
    const cpu_centred_bytes p = *bytes;
    const uint32_t to_unsigned = p.is_signed ? SIGN_BITS : 0, to_stored = p.is_right ? SIGN_BITS : 0;
    const int64_t quads = p.K / 4, along = p.source.column_bytes;
    if (p.target.column_bytes == 4) {
        for (int64_t row = 0; row < p.rows; row++) {
            uint32_t *to = (uint32_t *)(p.target.first + row * p.target.row_bytes), sum = 0;
            memcpy(to, p.source.first + row * p.source.row_bytes, (size_t)p.K);
#pragma omp simd reduction(+ : sum)
            for (int64_t i = 0; i < quads; i++) {
                uint32_t part = 0;
                to[i] = quad_of(to[i], to_unsigned, to_stored, &part);
                sum += part;
            }
            to[quads] = sum;
            finish_terms(&p, row, to + quads, to + quads + 1);
        }
        return;
    }
    uint32_t *sums = (uint32_t *)(p.target.first + quads * p.target.column_bytes);
    memset(sums, 0, (size_t)p.rows * sizeof *sums);
    for (int64_t quad = 0; quad < quads; quad++) {
        const uint8_t *from = (const uint8_t *)p.source.first + 4 * quad * along;
        uint32_t *to = (uint32_t *)(p.target.first + quad * p.target.column_bytes);
#pragma omp simd
        for (int64_t i = 0; i < p.rows; i++) {
            const uint32_t word =
                from[i] | from[i + along] << 8 | from[i + 2 * along] << 16 | (uint32_t)from[i + 3 * along] << 24;
            to[i] = quad_of(word, to_unsigned, to_stored, &sums[i]);
        }
    }
    for (int64_t row = 0; row < p.rows; row++)
        finish_terms(&p, row, sums + row, sums + p.target.column_bytes / 4 + row);
}

void fr_cpu_centre(const cpu_centred_bytes *bytes) {
    (bytes->words == CPU_QUADS ? make_quads : make_pairs)(bytes);
}
