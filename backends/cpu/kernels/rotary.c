#include "cpu/kernels/rotary.h"

#include "base/numbers.h"
#include "cpu/vector/formats.h"

#if VEC_LANES == 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif VEC_LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#define EVEN(i) (2 * (i))
#define ODD(i) (2 * (i) + 1)
#define LOWER_ZIP(i) ((i) / 2 + (i) % 2 * VEC_LANES)
#define UPPER_ZIP(i) (LOWER_ZIP(i) + VEC_LANES / 2)

VEC_INLINE vec load(const char *row, int64_t at, int64_t left, bool is_float16) {
    if (left <= 0) return vec_zero();
    return is_float16 ? vec_load_f16_upto((const uint16_t *)row + at, left)
                      : vec_load_upto((const float *)row + at, left);
}

VEC_INLINE void store(char *row, int64_t at, vec v, int64_t left, bool is_float16) {
    if (left <= 0) return;
    if (is_float16)
        vec_store_f16_upto((uint16_t *)row + at, v, left);
    else
        vec_store_upto((float *)row + at, v, left);
}

// Rotates up to a vector of pairs, from pair `first` on, in the first row.
VEC_INLINE void rotate_pairs(const cpu_rotated_rows *p, int64_t first, int64_t count, bool is_interleaved,
                             bool is_float16) {
    const int64_t low = is_interleaved ? 2 * first : first, high = low + (is_interleaved ? VEC_LANES : p->pairs);
    const int64_t low_count = is_interleaved ? 2 * count : count;
    const int64_t high_count = is_interleaved ? 2 * count - VEC_LANES : count;
    const vec u = load(p->x, low, low_count, is_float16), v = load(p->x, high, high_count, is_float16);
    const vec a = is_interleaved ? __builtin_shufflevector(u, v, EACH_LANE(EVEN)) : u;
    const vec b = is_interleaved ? __builtin_shufflevector(u, v, EACH_LANE(ODD)) : v;
    const vec cosine = vec_load_upto(p->cos + first, count), sine = vec_load_upto(p->sin + first, count);
    const vec re = a * cosine - b * sine, im = a * sine + b * cosine;
    store(p->y, low, is_interleaved ? __builtin_shufflevector(re, im, EACH_LANE(LOWER_ZIP)) : re, low_count,
          is_float16);
    store(p->y, high, is_interleaved ? __builtin_shufflevector(re, im, EACH_LANE(UPPER_ZIP)) : im, high_count,
          is_float16);
}

VEC_INLINE void rotate_rows(cpu_rotated_rows p, bool is_interleaved, bool is_float16) {
    const int64_t size = is_float16 ? sizeof(uint16_t) : sizeof(float), turned = 2 * p.pairs * size;
    for (int64_t row = 0; row < p.rows; row++) {
        if (p.pairs < VEC_LANES) rotate_pairs(&p, 0, p.pairs, is_interleaved, is_float16);
        for (int64_t i = 0; p.pairs >= VEC_LANES && i < p.pairs; i += VEC_LANES) // the last may overlap the one before
            rotate_pairs(&p, fr_min(i, p.pairs - VEC_LANES), VEC_LANES, is_interleaved, is_float16);
        if (p.length > 2 * p.pairs) memcpy(p.y + turned, p.x + turned, (size_t)(p.length * size - turned));
        if (row + 1 == p.rows) break;
        p.x += p.x_stride * size;
        p.y += p.y_stride * size;
        p.cos += p.cos_stride;
        p.sin += p.sin_stride;
    }
}

static void rotate(const cpu_rotated_rows *p) {
    if (p->is_interleaved && p->is_float16)
        rotate_rows(*p, true, true);
    else if (p->is_interleaved)
        rotate_rows(*p, true, false);
    else if (p->is_float16)
        rotate_rows(*p, false, true);
    else
        rotate_rows(*p, false, false);
}

const cpu_rotary_kernels CPU_KERNELS(rotary) = {rotate};
