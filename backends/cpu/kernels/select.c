#include "cpu/kernels/select.h"

#include "cpu/kernels/element_types.h"
#include "cpu/vector/vector.h"

// Makes bit i from byte i, which is 0 or 1. The product gathers the low bits of eight bytes in its top byte.
VEC_INLINE uint64_t pack_flags(const uint8_t flags[64]) {
    uint64_t word = 0;
    VEC_UNROLL for (int i = 0; i < 8; i++) {
        uint64_t eight;
        memcpy(&eight, flags + 8 * i, sizeof eight);
        word |= (eight * UINT64_C(0x0102040810204080)) >> 56 << 8 * i;
    }
    return word;
}

#define DEFINE_MARK(size, T)                                                                                      \
    static int64_t mark_##size(const T *elements, int64_t count, T mask, uint64_t *words) {                       \
        int64_t hits = 0;                                                                                         \
        for (int64_t first = 0; first < count; first += 64) {                                                     \
            uint8_t flags[64] = {0};                                                                              \
            if (count - first >= 64) {                                                                            \
                _Pragma("omp simd") for (int i = 0; i < 64; i++) flags[i] = (T)(elements[first + i] & mask) != 0; \
            } else {                                                                                              \
                for (int i = 0; i < count - first; i++) flags[i] = (elements[first + i] & mask) != 0;             \
            }                                                                                                     \
            hits += __builtin_popcountll(words[first / 64] = pack_flags(flags));                                  \
        }                                                                                                         \
        return hits;                                                                                              \
    }
CPU_ELEMENT_SIZES(DEFINE_MARK)

static int64_t mark(const void *elements, int64_t count, int64_t size, uint64_t mask, uint64_t *words) {
#define MARK_CASE(bytes, T) \
    if (size == (bytes)) return mark_##bytes(elements, count, (T)mask, words);
    CPU_ELEMENT_SIZES(MARK_CASE)
    return 0;
}

static int64_t find_scores(const float *scores, int64_t count, int32_t low, int32_t high, uint64_t *keys) {
    int64_t found = 0, at = 0;
    for (; at + VEC_LANES <= count; at += VEC_LANES) {
        const ivec bits = (ivec)vec_load(scores + at), sign = bits >> 31, ranks = ((bits & INT32_MAX) ^ sign) - sign;
        for (unsigned hits = vec_nonzero_bits((vec)((ranks >= low) & (ranks <= high))); hits; hits &= hits - 1) {
            const int64_t index = at + __builtin_ctz(hits);
            keys[found++] = cpu_score_key(cpu_score_rank(scores[index]), index);
        }
    }
    for (; at < count; at++) {
        const int32_t rank = cpu_score_rank(scores[at]);
        if (rank >= low && rank <= high) keys[found++] = cpu_score_key(rank, at);
    }
    return found;
}

// Each operation rounds as in the operator's definition, since an overlap may be exactly the limit. The intersection is
// also a dividend, which keeps the compiler from fusing its product into the subtraction.
static bool overlaps(const cpu_box_block *blocks, int64_t first, const cpu_box *box, float limit) {
    const vec low[] = {vec_splat(box->low[0]), vec_splat(box->low[1])}, area = vec_splat(box->area);
    const vec high[] = {vec_splat(box->high[0]), vec_splat(box->high[1])};
    for (int64_t at = first; at >= 0; at = blocks[at].next) {
        const cpu_box_block *block = &blocks[at];
        ivec above = {0};
        VEC_UNROLL for (int i = 0; i < CPU_BLOCK_BOXES; i += VEC_LANES) {
            vec sides[2];
            VEC_UNROLL for (int axis = 0; axis < 2; axis++) {
                const vec side = vec_min(high[axis], vec_load(block->high[axis] + i)) -
                                 vec_max(low[axis], vec_load(block->low[axis] + i));
                sides[axis] = vec_max(side, vec_zero());
            }
            const vec shared = sides[0] * sides[1];
            const vec either = area + vec_load(block->area + i) - shared;
            above |= shared / either > vec_splat(limit);
        }
        if (vec_any(above)) return true;
    }
    return false;
}

const cpu_select_kernels CPU_KERNELS(select) = {mark, find_scores, overlaps};
