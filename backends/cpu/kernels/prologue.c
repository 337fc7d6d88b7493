#include "cpu/kernels/prologue.h"

#include "cpu/vector/functions.h"

#define ROWS 4 // that share the loads of a channel's terms

typedef struct row_pair {
    const float *source;
    float *target;
    int64_t source_stride, target_stride;
} row_pair;

VEC_INLINE void apply_to_vector(const cpu_prologue *p, row_pair at, int64_t channel, int64_t lanes, int rows,
                                bool is_gate, fr_activation_kind kind) {
    vec x[ROWS], factor = vec_load_upto(p->factor + channel, lanes);
    vec mean = is_gate ? vec_zero() : vec_load_upto(p->mean + channel, lanes);
    vec offset = is_gate ? vec_zero() : vec_load_upto(p->offset + channel, lanes);
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        x[r] = vec_load_upto(at.source + r * at.source_stride + channel, lanes);
        x[r] = is_gate ? x[r] * factor : vec_fma(x[r] - mean, factor, offset);
    }
    vec_activate_each(x, rows, kind, vec_splat(p->activation.alpha), vec_splat(p->activation.beta));
    VEC_UNROLL
    for (int r = 0; r < rows; r++) vec_store(at.target + r * at.target_stride + channel, x[r]);
}

VEC_INLINE void apply_to_rows(const cpu_prologue *p, row_pair *at, int rows, bool is_gate, fr_activation_kind kind) {
    int64_t channel = 0;
    for (; channel + VEC_LANES <= p->channels; channel += VEC_LANES)
        apply_to_vector(p, *at, channel, VEC_LANES, rows, is_gate, kind);
    if (channel < p->channels) apply_to_vector(p, *at, channel, p->channels - channel, rows, is_gate, kind);
    at->source += rows * at->source_stride;
    at->target += rows * at->target_stride;
}

// Works on a copy of the arguments, which the stores cannot alias.
VEC_INLINE void apply_as(const cpu_prologue p, row_pair at, int64_t rows, bool is_gate, fr_activation_kind kind) {
    for (; rows >= ROWS; rows -= ROWS) apply_to_rows(&p, &at, ROWS, is_gate, kind);
    for (; rows > 0; rows--) apply_to_rows(&p, &at, 1, is_gate, kind);
}

VEC_INLINE void apply_with(const cpu_prologue *p, row_pair at, int64_t rows, bool is_gate) {
    if (p->activation.kind == FR_ACT_CLAMP)
        apply_as(*p, at, rows, is_gate, FR_ACT_CLAMP);
    else if (p->activation.kind == FR_ACT_SWISH)
        apply_as(*p, at, rows, is_gate, FR_ACT_SWISH);
    else
        apply_as(*p, at, rows, is_gate, FR_ACT_IDENTITY);
}

static void apply(const cpu_prologue *prologue, const float *source, int64_t source_stride, float *target,
                  int64_t target_stride, int64_t rows) {
    row_pair at = {source, target, source_stride, target_stride};
    if (prologue->mean)
        apply_with(prologue, at, rows, false);
    else
        apply_with(prologue, at, rows, true);
}

const cpu_prologue_kernels CPU_KERNELS(prologue) = {apply};
