#include "cpu/kernels/sample.h"

#include "base/numbers.h"
#include "cpu/kernels/element_types.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/reals.h"

enum { POINTS = CPU_SAMPLE_POINTS, MAX_WIDTH = 4, MAX_HELD_TAPS = 8, WAYS = 4 };

// ---- From coordinates to taps ----

// A coordinate up to this, plus a base, fits in 32 bits.
#define NEAR 0x1p28

static int32_t reflection_period(const fr_sampling *how, int32_t size) {
    return how->padding != FR_PAD_WITH_REFLECTION || size == 1 ? 0 : 2 * size - 2 * how->align_corners;
}

// Replaces each coordinate that is far outside the image by a nearer one that reads the same pixels. A NaN counts as
// -2^50, as in the plain evaluation.
static void bring_near(double *x, int count, int32_t period) {
    for (int i = 0; i < count; i++) {
        if (fabs(x[i]) <= NEAR) continue;
        const double limit = period ? 0x1p50 : NEAR;
        x[i] = fmin(fmax(x[i], -limit), limit);
        if (period) x[i] = fmod(x[i], period);
    }
}

VEC_INLINE void read_values(const cpu_sample_axis *axis, int64_t stride, bool are_double, int64_t points, double *x) {
    const void *values = axis->values;
    VEC_LOOP
    for (int64_t i = 0; i < points; i++)
        x[i] = are_double ? ((const double *)values)[i * stride] : ((const float *)values)[i * stride];
}

// Gives `count` coordinates, of which those after `points` are spare.
static void read_coordinates(const cpu_sample_points *p, const cpu_sample_axis *axis, int64_t points, int count,
                             double *x) {
    if (p->are_double)
        read_values(axis, axis->value_stride, true, points, x);
    else if (axis->value_stride == 1)
        read_values(axis, 1, false, points, x);
    else
        read_values(axis, axis->value_stride, false, points, x);
    for (int64_t i = points; i < count; i++) x[i] = 0;
    const double scale = axis->scale, shift = axis->shift;
    int64_t is_far = 0;
    _Pragma("omp simd reduction(|:is_far)") for (int i = 0; i < count; i++) {
        x[i] = x[i] * scale + shift;
        is_far |= fabs(x[i]) <= NEAR ? 0 : 1;
    }
    if (is_far) bring_near(x, count, reflection_period(&p->how, axis->size));
}

// Finds each point's first tap, and the weights of all its taps along one axis.
static void weigh(int mode, const double *x, int count, int32_t *first, double weights[][POINTS]) {
    if (mode == FR_SAMPLE_NEAREST) {
        VEC_LOOP
        for (int i = 0; i < count; i++) {
            first[i] = (int32_t)((x[i] + 0x1.8p52) - 0x1.8p52); // rounds, with ties to even
            weights[0][i] = 1;
        }
        return;
    }
    VEC_LOOP
    for (int i = 0; i < count; i++) {
        const double nearest = (x[i] + 0x1.8p52) - 0x1.8p52,
                     low = nearest + copysign(0.5, (x[i] - nearest) + 0.0) - 0.5;
        first[i] = (int32_t)low - (mode == FR_SAMPLE_CUBIC);
        weights[0][i] = 1 - (x[i] - low);
        weights[1][i] = x[i] - low;
    }
    if (mode == FR_SAMPLE_LINEAR) return;
    VEC_LOOP
    for (int i = 0; i < count; i++) { // Keys' kernel with a = -0.75
        const double t = weights[1][i], u = weights[0][i];
        weights[0][i] = -0.75 * t * u * u;
        weights[1][i] = (1.25 * t - 2.25) * t * t + 1;
        weights[2][i] = (1.25 * u - 2.25) * u * u + 1;
        weights[3][i] = -0.75 * u * t * t;
    }
}

// The offsets along one axis of the taps that are `tap` places after the first.
static void place_taps(const fr_sampling *how, const cpu_sample_axis *axis, const int32_t *first, int tap, int count,
                       int32_t *offsets) {
    const int32_t size = axis->size, stride = axis->stride, period = reflection_period(how, size);
    if (period) {
        const int32_t repeated = !how->align_corners; // the pixel at the edge
        const double inverse = 1.0 / period;
        VEC_LOOP
        for (int i = 0; i < count; i++) {
            int32_t place = first[i] + tap;
            place = place < 0 ? -place - repeated : place;
            place -= period * (int32_t)((place + 0.5) * inverse);
            offsets[i] = (place < size ? place : period - place - repeated) * stride;
        }
        return;
    }
    const int32_t outside = how->padding == FR_PAD_WITH_ZEROS ? -1 : 0;
    VEC_LOOP
    for (int i = 0; i < count; i++) {
        const int32_t place = first[i] + tap, low = place < 0 ? 0 : place, inside = low < size ? low : size - 1;
        offsets[i] = inside * stride | (inside == place ? 0 : outside);
    }
}

// Makes tap `to` from tap `from` of the axes so far and one tap of the next axis.
#define DEFINE_COMBINE(name, T, ...)                                                                          \
    static void combine_##name(const cpu_sample_taps *taps, int64_t from, int64_t to, const int32_t *offsets, \
                               const double *weights, int count) {                                            \
        const int32_t *before = taps->offsets + from * POINTS;                                                \
        int32_t *after = taps->offsets + to * POINTS;                                                         \
        const T *weights_before = (const T *)taps->weights + from * POINTS;                                   \
        void *weights_after = (T *)taps->weights + to * POINTS;                                               \
        VEC_LOOP                                                                                              \
        for (int i = 0; i < count; i++) {                                                                     \
            after[i] = (before[i] + offsets[i]) | ((before[i] | offsets[i]) < 0 ? -1 : 0);                    \
            ((T *)weights_after)[i] = weights_before[i] * (T)weights[i];                                      \
        }                                                                                                     \
    }
CPU_FLOAT_TYPES(DEFINE_COMBINE)

static void locate(const cpu_sample_points *p, const cpu_sample_taps *taps) {
    const int count = (int)fr_round_up(taps->points, VEC_LANES), width = cpu_sample_width(p->how.mode);
    float *ones = taps->weights;
    memset(taps->offsets, 0, POINTS * sizeof *taps->offsets);
    for (int i = 0; i < count << taps->is_double; i += VEC_LANES) vec_store(ones + i, real_splat(1, taps->is_double));
    for (int64_t i = 0; p->factors && i < taps->points; i++) ones[i] = p->factors[i * p->factor_stride];
    int64_t made = 1;
    for (const cpu_sample_axis *axis = p->axes + p->rank; axis-- > p->axes; made *= width) {
        _Alignas(vec) double x[POINTS], weights[MAX_WIDTH][POINTS];
        _Alignas(vec) int32_t first[POINTS], offsets[POINTS];
        read_coordinates(p, axis, taps->points, count, x);
        weigh(p->how.mode, x, count, first, weights);
        if (axis->bases) {
            VEC_LOOP
            for (int i = 0; i < count; i++) first[i] += axis->bases[i];
        }
        for (int tap = width - 1; tap >= 0; tap--) {
            place_taps(&p->how, axis, first, tap, count, offsets);
            for (int64_t i = 0; i < made; i++)
                (taps->is_double ? combine_f64 : combine_f32)(taps, i, tap * made + i, offsets, weights[tap], count);
        }
    }
}

// ---- Vectors along the channels. Lengths count 32-bit words ----

#define CHUNK_WORDS 512
// The last tap of the point this far ahead is prefetched, since it is the one that its neighbours do not share.
#define AHEAD 8
static const _Alignas(vec) float padding[CHUNK_WORDS];

VEC_INLINE const float *pixel_at(const float *image, int32_t offset, bool is_double) {
    const uintptr_t pixel = (uintptr_t)image + (uintptr_t)offset * (sizeof(float) << is_double);
    const uintptr_t is_outside = (uintptr_t)(intptr_t)(offset >> 31);
    return (const float *)(pixel ^ ((pixel ^ (uintptr_t)padding) & is_outside));
}

VEC_INLINE void blend_vector(const float *const *pixels, const vec *weights, int taps, bool is_double, int64_t at,
                             int64_t left, float *target) {
    vec sum = vec_zero();
    VEC_FOR (t, MAX_HELD_TAPS, taps) sum = real_fma(vec_load_upto(pixels[t] + at, left), weights[t], sum, is_double);
    vec_store_upto(target + at, sum, left);
}

// For so few taps that their addresses and weights stay in registers. The last vector overlaps the one before it.
VEC_INLINE void blend_few(const cpu_sample_taps *p, int taps, bool is_double, const float *image, int64_t length,
                          float *target, int64_t target_point) {
    for (int64_t i = 0; i < p->points; i++, target += target_point) {
        const float *pixels[MAX_HELD_TAPS];
        vec weights[MAX_HELD_TAPS];
        VEC_FOR (t, MAX_HELD_TAPS, taps) {
            pixels[t] = pixel_at(image, p->offsets[t * POINTS + i], is_double);
            weights[t] = real_splat_at(p->weights, t * POINTS + i, is_double);
        }
        const uintptr_t ahead =
            (uintptr_t)pixel_at(image, p->offsets[(taps - 1) * POINTS + fr_min(i + AHEAD, p->points - 1)], is_double);
        for (int64_t at = 0; at < length; at += LINE_FLOATS) {
            vec_prefetch_l1(ahead + at * sizeof(float));
            vec_prefetch_l1((uintptr_t)target + (AHEAD * target_point + at) * sizeof(float));
        }
        if (length < VEC_LANES) {
            blend_vector(pixels, weights, taps, is_double, 0, length, target);
            continue;
        }
        for (int64_t at = 0; at < length - VEC_LANES; at += VEC_LANES)
            blend_vector(pixels, weights, taps, is_double, at, VEC_LANES, target);
        blend_vector(pixels, weights, taps, is_double, length - VEC_LANES, VEC_LANES, target);
    }
}

VEC_INLINE void blend_many_vectors(const cpu_sample_taps *p, int64_t i, bool is_double, const float *image, int vectors,
                                   int64_t left, float *target) {
    vec sums[WAYS];
    VEC_FOR (v, WAYS, vectors) sums[v] = vec_zero();
    for (int64_t t = i; t < p->count * POINTS; t += POINTS) {
        const float *pixel = pixel_at(image, p->offsets[t], is_double);
        const vec weight = real_splat_at(p->weights, t, is_double);
        VEC_FOR (v, WAYS, vectors)
            sums[v] = real_fma(vec_load_upto(pixel + v * VEC_LANES, left), weight, sums[v], is_double);
    }
    VEC_FOR (v, WAYS, vectors) vec_store_upto(target + v * VEC_LANES, sums[v], left);
}

VEC_INLINE void blend_many(const cpu_sample_taps *p, bool is_double, const float *image, int64_t length, float *target,
                           int64_t target_point) {
    for (int64_t i = 0; i < p->points; i++, target += target_point) {
        int64_t at = 0;
        for (; at + WAYS * VEC_LANES <= length; at += WAYS * VEC_LANES)
            blend_many_vectors(p, i, is_double, image + at, WAYS, VEC_LANES, target + at);
        for (; at + 2 * VEC_LANES <= length; at += 2 * VEC_LANES)
            blend_many_vectors(p, i, is_double, image + at, 2, VEC_LANES, target + at);
        for (; at < length; at += VEC_LANES)
            blend_many_vectors(p, i, is_double, image + at, 1, length - at, target + at);
    }
}

static void blend(const cpu_sample_taps *taps, const cpu_sample_channels *channels) {
    const cpu_sample_taps p = *taps;
    const int64_t words = channels->count << p.is_double, target_point = channels->target_point << p.is_double;
    for (int64_t at = 0; at < words; at += CHUNK_WORDS) {
        const int64_t length = fr_min(words - at, CHUNK_WORDS);
        const float *image = (const float *)channels->image + at;
        float *target = (float *)channels->target + at;
        if (p.is_double)
            blend_many(&p, true, image, length, target, target_point);
        else if (p.count == 1)
            blend_few(&p, 1, false, image, length, target, target_point);
        else if (p.count == 4)
            blend_few(&p, 4, false, image, length, target, target_point);
        else if (p.count == 8)
            blend_few(&p, 8, false, image, length, target, target_point);
        else
            blend_many(&p, false, image, length, target, target_point);
    }
}

// ---- An element at a time ----

// Samples `ways` channels from `first` on. The number of taps is a multiple of `unrolled`.
#define DEFINE_PICK(name, T, ...)                                                                                     \
    VEC_INLINE void pick_ways_##name(const cpu_sample_taps *p, const cpu_sample_channels *c, int64_t first, int ways, \
                                     int unrolled) {                                                                  \
        const T *image = (const T *)c->image + first * c->image_stride, *weights = p->weights;                        \
        for (int64_t i = 0; i < p->points; i++) {                                                                     \
            T sums[WAYS] = {0};                                                                                       \
            for (int64_t t = i; t < p->count * POINTS; t += unrolled * POINTS) {                                      \
                VEC_FOR (u, 4, unrolled) {                                                                            \
                    const int32_t offset = p->offsets[t + u * POINTS];                                                \
                    if (offset < 0) continue;                                                                         \
                    VEC_FOR (k, WAYS, ways) sums[k] += weights[t + u * POINTS] * image[offset + k * c->image_stride]; \
                }                                                                                                     \
            }                                                                                                         \
            VEC_FOR (k, WAYS, ways) ((T *)c->target)[(first + k) * c->target_stride + i] = sums[k];                   \
        }                                                                                                             \
    }                                                                                                                 \
    VEC_INLINE void pick_##name(const cpu_sample_taps *p, const cpu_sample_channels *c, int unrolled) {               \
        int64_t first = 0;                                                                                            \
        for (; first + WAYS <= c->count; first += WAYS) pick_ways_##name(p, c, first, WAYS, unrolled);                \
        if (c->count - first == 3) pick_ways_##name(p, c, first, 3, unrolled);                                        \
        if (c->count - first == 2) pick_ways_##name(p, c, first, 2, unrolled);                                        \
        if (c->count - first == 1) pick_ways_##name(p, c, first, 1, unrolled);                                        \
    }
CPU_FLOAT_TYPES(DEFINE_PICK)

static void pick(const cpu_sample_taps *taps, const cpu_sample_channels *channels) {
    const cpu_sample_taps p = *taps;
    const cpu_sample_channels c = *channels;
    if (p.is_double)
        pick_f64(&p, &c, 1);
    else if (p.count % 4 == 0)
        pick_f32(&p, &c, 4);
    else
        pick_f32(&p, &c, 1);
}

// ---- AffineGrid ----

VEC_INLINE void affine_points(const cpu_affine_row *p, int rank, bool is_double) {
    VEC_LOOP
    for (int64_t i = 0; i < p->points; i++) {
        VEC_FOR (d, 3, rank) {
            const double x = p->starts[d] + p->slopes[d] * p->places[i];
            if (is_double)
                ((double *)p->target)[i * rank + d] = x;
            else
                ((float *)p->target)[i * rank + d] = (float)x;
        }
    }
}

static void affine_row(const cpu_affine_row *row) {
    const cpu_affine_row p = *row;
    if (p.is_double && p.rank == 2) affine_points(&p, 2, true);
    if (p.is_double && p.rank == 3) affine_points(&p, 3, true);
    if (!p.is_double && p.rank == 2) affine_points(&p, 2, false);
    if (!p.is_double && p.rank == 3) affine_points(&p, 3, false);
}

const cpu_sample_kernels CPU_KERNELS(sample) = {locate, blend, pick, affine_row};
