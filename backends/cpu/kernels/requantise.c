#include "cpu/kernels/gemm_parts.h"
#include "cpu/kernels/integer_parts.h"
#include "cpu/vector/narrow.h"
#include "cpu/vector/words.h"

_Static_assert(INTEGER_PANEL_VECTORS == VEC_NARROWED, "a row of a panel is stored at once");

// Far outside the range of a byte, whatever its zero point.
#define BEYOND_BYTES 1024.0f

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
    bool is_rare;    // then small code matters more than speed, and cpu_rounded_sum may have an offset
    bool multiplies; // from the sums on, with this activation and an inverted divisor
    fr_activation_kind activation;
} pass;

// What the rows of a block share, read into locals, which stores of bytes cannot alias.
typedef struct terms {
    vec scale[INTEGER_PANEL_VECTORS], bias[INTEGER_PANEL_VECTORS], other_scale[INTEGER_PANEL_VECTORS];
    const float *inverse;
    vec alpha, beta;
    byte_limits limits;
    cpu_rounded_sum sum;
    bool is_inverted;
    int32_t other_zero;
    const uint8_t *others;
    uint8_t *target;
    int64_t other_stride, stride; // in bytes
} terms;

// Returns a * b in a form that the compiler cannot contract with a following addition.
VEC_INLINE vec rounded_product(vec a, vec b) {
    return vec_fma(a, b, vec_zero());
}

VEC_INLINE vec divided(const terms *t, vec x, int v) {
    return t->is_inverted ? x * t->scale[v] : x / t->scale[v];
}

// Each result is a long chain of dependent instructions, and the processor looks only a few such chains ahead. So each
// stage is done for a group of rows before the next.
// clang-format off
#define EACH(i) VEC_FOR(i, REQUANTISED_VECTORS, rows * vectors)
#define LEFT(i) ((i) % vectors + 1 < vectors ? VEC_LANES : b.columns - (vectors - 1) * VEC_LANES)
VEC_INLINE void store_group(const terms *t, block b, pass how, int64_t first, int rows, int vectors) {
    const bool rounds_twice = how.adds == CPU_ADDEND_AFTER_ROUNDING;
    vec x[REQUANTISED_VECTORS];
    EACH(i) x[i] = (vec)b.sums[first + i / vectors][i % vectors];
    if (!how.from_floats) {
        EACH(i) x[i] = in_order(vec_from_int((ivec)x[i]));
        EACH(i) x[i] = in_order(vec_fma(x[i], t->scale[i % vectors], t->bias[i % vectors]));
    }
    if (rounds_twice) {
        EACH(i) x[i] = how.from_floats ? divided(t, x[i], i % vectors) : x[i];
        EACH(i) x[i] = in_order(vec_min(vec_max(x[i], vec_splat(t->sum.lowest)), vec_splat(t->sum.highest)));
        EACH(i) x[i] = in_order(vec_round(x[i]));
        EACH(i) x[i] = in_order(rounded_product(how.is_rare ? x[i] + t->sum.offset : x[i], vec_splat(t->sum.scale)));
    }
    if (how.adds) {
        EACH(i) {
            const uint8_t *at = t->others + (first + i / vectors) * t->other_stride + i % vectors * VEC_LANES;
            // The next block's lines arrive while it is multiplied.
            if (i % vectors == 0) vec_prefetch_l1((uintptr_t)at + b.rows * t->other_stride);
            const vec other = vec_from_int(ivec_load_bytes(at, how.addend_is_signed, LEFT(i)) - t->other_zero);
            x[i] = in_order(rounds_twice ? x[i] + rounded_product(other, t->other_scale[0])
                                         : vec_fma(other, t->other_scale[i % vectors], x[i]));
        }
    }
    if (rounds_twice) {
        EACH(i) x[i] = in_order(x[i] / t->sum.divisor);
    } else if (how.from_floats) {
        EACH(i) x[i] = divided(t, x[i], i % vectors);
    } else if (how.multiplies) {
        EACH(i) x[i] = vec_activate(x[i], how.activation, t->alpha, t->beta);
        EACH(i) x[i] = in_order(x[i] * vec_load(t->inverse + i % vectors * VEC_LANES));
    }
    if (!rounds_twice && (how.from_floats || how.multiplies)) {
        // NaN gives the lowest. x86 converts it, and anything too negative, to the least integer.
        EACH(i) x[i] = VEC_IS_X86 ? x[i] : vec_max(x[i], vec_splat(-BEYOND_BYTES));
        EACH(i) x[i] = in_order(vec_min(vec_splat(BEYOND_BYTES), x[i]));
    }
    uint8_t *target = t->target + first * t->stride;
    if (how.to_floats) {
        EACH(i) vec_store_upto((float *)(target + i / vectors * t->stride) + i % vectors * VEC_LANES, x[i], LEFT(i));
        return;
    }
    ivec whole[REQUANTISED_VECTORS];
    EACH(i) whole[i] = (ivec)in_order((vec)vec_to_int(x[i]));
    VEC_FOR(r, REQUANTISED_VECTORS, rows) {
        vec_prefetch_l1((uintptr_t)target + (r + b.rows) * t->stride);
        store_byte_row(target + r * t->stride, narrow_to_bytes(whole + r * vectors, vectors, &t->limits), b.columns);
    }
}
// clang-format on

VEC_INLINE void store_rows(const cpu_requantise *p, block b, pass how, uint8_t *target, int64_t stride, int vectors) {
    if (vectors > INTEGER_PANEL_VECTORS) return;
    terms t = {.inverse = how.multiplies ? p->divisor + b.column : NULL,
               .alpha = vec_splat(p->epilogue.activation.alpha),
               .beta = vec_splat(p->epilogue.activation.beta),
               .sum = p->rounded_sum,
               .is_inverted = p->is_inverted,
               .other_zero = p->addend.zero,
               .others = how.adds ? p->addend.bytes + b.row * p->addend.stride + b.column : NULL,
               .target = target,
               .other_stride = p->addend.stride,
               .stride = stride};
    VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
        const int64_t n = b.column + v * VEC_LANES;
        t.scale[v] = vec_load((how.from_floats ? p->divisor : p->scale) + n);
        t.bias[v] = vec_load(p->bias + n);
        if (how.adds == CPU_ADDEND_AFTER_ROUNDING)
            t.other_scale[v] = vec_splat(p->addend.scale[0]);
        else if (how.adds)
            t.other_scale[v] = vec_load(p->addend.scale + n);
    }
    if (!how.to_floats) t.limits = limits_at(&p->range, b.column);
    const int most = REQUANTISED_VECTORS / vectors, group = how.is_rare || how.to_floats ? 1 : most < 4 ? most : 4;
    int64_t row = 0;
    for (; group > 1 && row + group <= b.rows; row += group) store_group(&t, b, how, row, group, vectors);
    for (; row < b.rows; row++) store_group(&t, b, how, row, 1, vectors);
}

VEC_INLINE void store_pass(const cpu_requantise *p, block b, pass how, void *target, int64_t stride) {
    if (b.columns == PANEL_WIDTH) {
        b.columns = PANEL_WIDTH; // now a constant
        store_rows(p, b, how, target, stride, INTEGER_PANEL_VECTORS);
    } else if (b.columns <= VEC_LANES) {
        store_rows(p, b, how, target, stride, 1);
    } else if (b.columns <= 2 * VEC_LANES || INTEGER_PANEL_VECTORS == 2) {
        store_rows(p, b, how, target, stride, 2);
    } else if (b.columns <= 3 * VEC_LANES) {
        store_rows(p, b, how, target, stride, 3);
    } else {
        store_rows(p, b, how, target, stride, 4);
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

// In general, the sums first become floats where they lie.
static __attribute__((noinline)) void store_bytes_through_floats(const cpu_requantise *p, const block *b,
                                                                 uint8_t *target) {
    block whole_vectors = *b;
    if (!p->epilogue.residual && p->addend.place != CPU_ADDEND_BEFORE_ACTIVATION)
        whole_vectors.columns = fr_round_up(b->columns, VEC_LANES);
    store_floats(p, &whole_vectors, (float *)b->sums, PANEL_WIDTH);
    if (p->addend.place <= CPU_ADDEND_BEFORE_ACTIVATION)
        store_pass(p, *b, (pass){true}, target, p->c_stride);
    else
        store_pass(p, *b, (pass){true, false, p->addend.place, p->addend.is_signed, true}, target, p->c_stride);
}

// The activations of common mobile networks take one pass.
static __attribute__((noinline)) void store_bytes_with_divisor(const cpu_requantise *p, const block *b,
                                                               uint8_t *target) {
    const bool is_plain = p->is_inverted && !p->addend.place && !p->epilogue.residual;
    const fr_activation_kind kind = p->epilogue.activation.kind;
    if (is_plain && kind == FR_ACT_IDENTITY)
        store_pass(p, *b, (pass){.multiplies = true, .activation = FR_ACT_IDENTITY}, target, p->c_stride);
    else if (is_plain && kind == FR_ACT_HARD_SWISH)
        store_pass(p, *b, (pass){.multiplies = true, .activation = FR_ACT_HARD_SWISH}, target, p->c_stride);
    else if (is_plain && kind == FR_ACT_SWISH)
        store_pass(p, *b, (pass){.multiplies = true, .activation = FR_ACT_SWISH}, target, p->c_stride);
    else
        store_bytes_through_floats(p, b, target);
}

static __attribute__((noinline)) void store_integers(const cpu_requantise *p, const block *b, float *target) {
    for (int64_t r = 0; r < b->rows; r++)
        for (int64_t n = 0; n < b->columns; n += VEC_LANES)
            vec_store_upto(target + r * p->c_stride + n, (vec)b->sums[r][n / VEC_LANES], b->columns - n);
}

static __attribute__((noinline)) void store_with_rare_addend(const cpu_requantise *p, const block *b, uint8_t *target) {
    store_pass(p, *b, (pass){.adds = p->addend.place, .addend_is_signed = p->addend.is_signed, .is_rare = true}, target,
               p->c_stride);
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
        store_bytes_with_divisor(p, &b, bytes);
    else if (p->addend.place == CPU_NO_ADDEND)
        store_pass(p, b, (pass){0}, bytes, p->c_stride);
    else if (p->addend.is_signed || p->rounded_sum.offset != 0)
        store_with_rare_addend(p, &b, bytes);
    else if (p->addend.place == CPU_ADDEND_AFTER_ROUNDING)
        store_pass(p, b, (pass){.adds = CPU_ADDEND_AFTER_ROUNDING}, bytes, p->c_stride);
    else
        store_pass(p, b, (pass){.adds = CPU_ADDEND_BEFORE_ACTIVATION}, bytes, p->c_stride);
}
