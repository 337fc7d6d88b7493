// NEON on 64-bit Arm. See vector.h.
#ifndef CPU_VECTOR_NEON_H
#define CPU_VECTOR_NEON_H

#include <arm_neon.h>

#define CPU_ISA neon
#define VEC_LANES 4

typedef float vec __attribute__((vector_size(16)));
typedef uint32x4_t vec_mask;

VEC_INLINE vec vec_splat(float x) {
    return vdupq_n_f32(x);
}

VEC_INLINE vec vec_load(const float *source) {
    return vld1q_f32(source);
}

VEC_INLINE void vec_store(float *target, vec v) {
    vst1q_f32(target, v);
}

VEC_INLINE vec vec_load_part(const float *source, int count) {
    if (count >= VEC_LANES) return vld1q_f32(source);
    float32x2_t zero = vdup_n_f32(0), odd = count & 1 ? vld1_lane_f32(source + count - 1, zero, 0) : zero;
    return count >= 2 ? vcombine_f32(vld1_f32(source), odd) : vcombine_f32(odd, zero);
}

VEC_INLINE void vec_store_part(float *target, vec v, int count) {
    if (count >= VEC_LANES) vst1_f32(target + 2, vget_high_f32(v));
    if (count >= 2) vst1_f32(target, vget_low_f32(v));
    if (count == 1) vst1q_lane_f32(target, v, 0);
    if (count == 3) vst1q_lane_f32(target + 2, v, 2);
}

VEC_INLINE vec vec_load_f16(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

VEC_INLINE vec_mask vec_less(vec a, vec b) {
    return vcltq_f32(a, b);
}

VEC_INLINE vec_mask vec_equal(vec a, vec b) {
    return vceqq_f32(a, b);
}

VEC_INLINE vec vec_select(vec_mask mask, vec a, vec b) {
    return vbslq_f32(mask, a, b);
}

// Neither of NEON's maximum instructions gives the second operand for NaN.
VEC_INLINE vec vec_max(vec a, vec b) {
    return vec_select(vec_less(b, a), a, b);
}

VEC_INLINE vec vec_min(vec a, vec b) {
    return vec_select(vec_less(a, b), a, b);
}

VEC_INLINE vec vec_sqrt(vec v) {
    return vsqrtq_f32(v);
}

VEC_INLINE vec vec_round(vec v) {
    return vrndnq_f32(v);
}

VEC_INLINE vec vec_scale2(vec v, vec n) {
    int32x4_t biased = vaddq_s32(vcvtq_s32_f32(n), vdupq_n_s32(127));
    return vmulq_f32(v, vreinterpretq_f32_s32(vshlq_n_s32(biased, 23)));
}

VEC_INLINE float vec_reduce_add(vec v) {
    return vaddvq_f32(v);
}

VEC_INLINE float vec_reduce_max(vec v) {
    return vmaxvq_f32(v);
}

VEC_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    vec a = vzip1q_f32(rows[0], rows[2]), b = vzip1q_f32(rows[1], rows[3]);
    vec c = vzip2q_f32(rows[0], rows[2]), d = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(a, b);
    rows[1] = vzip2q_f32(a, b);
    rows[2] = vzip1q_f32(c, d);
    rows[3] = vzip2q_f32(c, d);
}

#endif
