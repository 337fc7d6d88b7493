#include "cpu/kernels/gemm_parts.h"
#include "cpu/kernels/integer_parts.h"
#include "cpu/vector/narrow.h"

_Static_assert(INTEGER_PANEL_VECTORS == VEC_NARROWED, "a row of a panel is stored at once");

// The part of the result that is being stored.
typedef struct block {
    row_sums *sums; // or the floats that have replaced them
    int64_t row, rows, column, columns;
} block;

// What one pass over a block does. The members are constants wherever speed matters.
typedef struct pass {
    bool from_floats, to_floats;
    cpu_addend_place adds;
    bool addend_is_signed;
} pass;

// Returns a * b in a form that the compiler cannot contract with a following addition.
VEC_INLINE vec rounded_product(vec a, vec b) {
    return vec_fma(a, b, vec_zero());
}

VEC_INLINE vec add_after_rounding(cpu_rounded_sum sum, vec x, vec other, vec other_scale) {
    vec own = vec_round(vec_min(vec_max(x, vec_splat(sum.lowest)), vec_splat(sum.highest))); // NaN gives the lowest
    return (rounded_product(own + sum.offset, vec_splat(sum.scale)) + rounded_product(other, other_scale)) /
           sum.divisor;
}

// `stride` is that of `target`, in bytes. Everything is first read into locals, which stores of bytes cannot alias.
VEC_INLINE void store_rows(const cpu_requantise *p, block b, pass how, uint8_t *target, int64_t stride, int vectors) {
    vec scale[INTEGER_PANEL_VECTORS], bias[INTEGER_PANEL_VECTORS], other_scale[INTEGER_PANEL_VECTORS];
    VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
        const int64_t n = b.column + v * VEC_LANES;
        scale[v] = vec_load((how.from_floats ? p->divisor : p->scale) + n);
        bias[v] = vec_load(p->bias + n);
        other_scale[v] = how.adds ? vec_load(p->addend.scale + n) : vec_zero();
    }
    byte_limits limits = {.zero = p->range.zero, .flip = p->range.flip};
    if (!how.to_floats) {
        memcpy(&limits.lowest, p->range.lowest + b.column, sizeof limits.lowest);
        memcpy(&limits.highest, p->range.highest + b.column, sizeof limits.highest);
    }
    const cpu_rounded_sum rounded_sum = p->rounded_sum;
    const bool is_inverted = p->is_inverted;
    const int32_t other_zero = p->addend.zero;
    const int64_t other_stride = p->addend.stride;
    const uint8_t *others = how.adds ? p->addend.bytes + b.row * other_stride + b.column : NULL;
    for (int64_t r = 0; r < b.rows; r++, target += stride) {
        // The next tile's lines arrive while it is multiplied.
        if (how.adds) vec_prefetch_l1((uintptr_t)others + (r + INTEGER_TILE_ROWS) * other_stride);
        vec_prefetch_l1((uintptr_t)target + INTEGER_TILE_ROWS * stride);
        vec x[INTEGER_PANEL_VECTORS];
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
            const int64_t left = v + 1 < vectors ? VEC_LANES : b.columns - v * VEC_LANES;
            vec other = vec_zero();
            if (how.adds) {
                ivec bytes = ivec_load_bytes(others + r * other_stride + v * VEC_LANES, how.addend_is_signed, left);
                other = __builtin_convertvector(bytes - other_zero, vec);
            }
            x[v] = how.from_floats ? (vec)b.sums[r][v]
                                   : vec_fma(__builtin_convertvector((ivec)b.sums[r][v], vec), scale[v], bias[v]);
            if (how.adds && how.adds != CPU_ADDEND_AFTER_ROUNDING) x[v] = vec_fma(other, other_scale[v], x[v]);
            if (how.from_floats) x[v] = is_inverted ? x[v] * scale[v] : x[v] / scale[v];
            if (how.adds == CPU_ADDEND_AFTER_ROUNDING)
                x[v] = add_after_rounding(rounded_sum, x[v], other, other_scale[v]);
            if (how.to_floats) vec_store_upto((float *)target + v * VEC_LANES, x[v], left);
        }
        if (!how.to_floats) vec_store_rounded(target, x, vectors, &limits, b.columns);
    }
}

VEC_INLINE void store_pass(const cpu_requantise *p, block b, pass how, void *target, int64_t stride) {
    if (b.columns == PANEL_WIDTH) {
        b.columns = PANEL_WIDTH; // now a constant
        store_rows(p, b, how, target, stride, INTEGER_PANEL_VECTORS);
    } else if (b.columns <= VEC_LANES) {
        store_rows(p, b, how, target, stride, 1);
    } else if (b.columns <= 2 * VEC_LANES || INTEGER_PANEL_VECTORS == 2) {
        store_rows(p, b, how, target, stride, 2);
    } else {
        store_rows(p, b, how, target, stride, b.columns <= 3 * VEC_LANES ? 3 : 4);
    }
}

// Stores the block as floats, up to and including the activation. `stride` is in floats.
static __attribute__((noinline)) void store_floats(const cpu_requantise *p, const block *b, float *target,
                                                   int64_t stride) {
    const int64_t bytes = stride * (int64_t)sizeof(float);
    if (p->addend.place == CPU_ADDEND_BEFORE_ACTIVATION)
        store_pass(p, *b, (pass){false, true, CPU_ADDEND_BEFORE_ACTIVATION, p->addend.is_signed}, target, bytes);
    else
        store_pass(p, *b, (pass){false, true}, target, bytes);
    cpu_epilogue epilogue = p->epilogue;
    if (epilogue.residual) epilogue.residual += b->row * epilogue.residual_stride + b->column;
    if (epilogue.residual || epilogue.activation.kind != FR_ACT_IDENTITY)
        apply_epilogue(&epilogue, target, stride, b->rows, b->columns);
}

// With an activation, the sums first become floats where they lie.
static __attribute__((noinline)) void store_bytes_through_floats(const cpu_requantise *p, const block *b,
                                                                 uint8_t *target) {
    block whole_vectors = *b;
    if (!p->epilogue.residual && p->addend.place != CPU_ADDEND_BEFORE_ACTIVATION)
        whole_vectors.columns = fr_round_up(b->columns, VEC_LANES);
    store_floats(p, &whole_vectors, (float *)b->sums, PANEL_WIDTH);
    if (p->addend.place <= CPU_ADDEND_BEFORE_ACTIVATION)
        store_pass(p, *b, (pass){true}, target, p->c_stride);
    else
        store_pass(p, *b, (pass){true, false, p->addend.place, p->addend.is_signed}, target, p->c_stride);
}

static __attribute__((noinline)) void store_integers(const cpu_requantise *p, const block *b, float *target) {
    for (int64_t r = 0; r < b->rows; r++)
        for (int64_t n = 0; n < b->columns; n += VEC_LANES)
            vec_store_upto(target + r * p->c_stride + n, (vec)b->sums[r][n / VEC_LANES], b->columns - n);
}

static __attribute__((noinline)) void store_with_signed_addend(const cpu_requantise *p, const block *b,
                                                               uint8_t *target) {
    store_pass(p, *b, (pass){.adds = p->addend.place, .addend_is_signed = true}, target, p->c_stride);
}

void store_sums(const cpu_requantise *p, row_sums *sums, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    const block b = {sums, row, rows, column, columns};
    const int64_t at = row * p->c_stride + column;
    uint8_t *bytes = (uint8_t *)p->c + at;
    if (p->result == CPU_OUT_INT32)
        store_integers(p, &b, (float *)p->c + at);
    else if (p->result == CPU_OUT_FLOAT)
        store_floats(p, &b, (float *)p->c + at, p->c_stride);
    else if (p->divisor)
        store_bytes_through_floats(p, &b, bytes);
    else if (p->addend.place == CPU_NO_ADDEND)
        store_pass(p, b, (pass){0}, bytes, p->c_stride);
    else if (p->addend.is_signed)
        store_with_signed_addend(p, &b, bytes);
    else if (p->addend.place == CPU_ADDEND_AFTER_ROUNDING)
        store_pass(p, b, (pass){.adds = CPU_ADDEND_AFTER_ROUNDING}, bytes, p->c_stride);
    else
        store_pass(p, b, (pass){.adds = CPU_ADDEND_BEFORE_ACTIVATION}, bytes, p->c_stride);
}
