#include "cpu/kernels/elementwise.h"

#include "base/numbers.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/more_functions.h"

static __attribute__((noinline)) vec sine_of_large(vec x, float quarters) {
    for (int i = 0; i < VEC_LANES; i++) x[i] = quarters == 0 ? sinf(x[i]) : cosf(x[i]);
    return x;
}

VEC_INLINE vec sine(vec x, float quarters) {
    bool is_small = vec_reduce_max(vec_max(vec_abs(x), vec_zero())) <= VEC_SINE_LIMIT; // NaN counts as small
    return is_small ? vec_sine(x, quarters) : sine_of_large(x, quarters);
}

static __attribute__((noinline)) vec power(vec base, vec exponent) {
    for (int i = 0; i < VEC_LANES; i++) base[i] = powf(base[i], exponent[i]);
    return base;
}

VEC_INLINE vec round_to_f16(vec x) {
    uint16_t narrow[VEC_LANES];
    vec_store_f16(narrow, x);
    return vec_load_f16(narrow);
}

#define RESULT_CASE(name, result) \
    case CPU_OP_##name: return (result);

VEC_INLINE vec float_result(cpu_operation operation, fr_activation_kind kind, vec a, vec b, vec c, vec alpha,
                            vec beta) {
    vec zero = vec_zero(), one = vec_splat(1.0f);
    switch (operation) {
        CPU_FLOAT_OPERATIONS(RESULT_CASE)
    case CPU_OP_ACTIVATE: return vec_activate(a, kind, alpha, beta);
    default: return a;
    }
}

VEC_INLINE vec load_first(cpu_operation operation, const void *data, int64_t i, int64_t left) {
    switch (operation) {
    case CPU_OP_FROM_F16: return vec_load_f16_upto((const uint16_t *)data + i, left);
    case CPU_OP_FROM_BF16: return vec_load_bf16_upto((const uint16_t *)data + i, left);
    case CPU_OP_FROM_BOOL:
    case CPU_OP_FROM_UINT8:
    case CPU_OP_DEQUANTISE_UINT8: return vec_load_bytes_upto((const uint8_t *)data + i, false, left);
    case CPU_OP_FROM_INT8:
    case CPU_OP_DEQUANTISE_INT8: return vec_load_bytes_upto((const uint8_t *)data + i, true, left);
    default: return vec_load_upto((const float *)data + i, left);
    }
}

VEC_INLINE void store_result(cpu_operation operation, void *data, int64_t i, vec value, int64_t left) {
    if (operation == CPU_OP_TO_F16)
        vec_store_f16_upto((uint16_t *)data + i, value, left);
    else if (operation == CPU_OP_TO_BF16)
        vec_store_bf16_upto((uint16_t *)data + i, value, left);
    else if (operation == CPU_OP_TO_BYTE || operation == CPU_OP_QUANTISE_TO_BYTE)
        vec_store_bytes_upto((uint8_t *)data + i, value, left);
    else
        vec_store_upto((float *)data + i, value, left);
}

// These instructions must not load their unused operands. Those repeat the first, whose elements are narrower than
// floats, so the loads would run past its end.
VEC_INLINE bool only_widens(cpu_operation operation) {
    return operation == CPU_OP_FROM_F16 || operation == CPU_OP_FROM_BF16 || operation == CPU_OP_FROM_BOOL ||
           operation == CPU_OP_FROM_UINT8 || operation == CPU_OP_FROM_INT8;
}

// An instruction's operands, and masks that keep a uniform one's index at 0.
typedef struct float_work {
    const void *a;
    const float *b, *c;
    void *result;
    int64_t a_mask, b_mask, c_mask;
    vec alpha, beta;
} float_work;

VEC_INLINE void run_vector(cpu_operation operation, fr_activation_kind kind, const float_work *w, int64_t i,
                           int64_t left) {
    vec a = load_first(operation, w->a, i & w->a_mask, left), b = a, c = a;
    if (!only_widens(operation)) {
        b = vec_load_upto(w->b + (i & w->b_mask), left);
        c = vec_load_upto(w->c + (i & w->c_mask), left);
    }
    store_result(operation, w->result, i, float_result(operation, kind, a, b, c, w->alpha, w->beta), left);
}

VEC_INLINE void run_float(cpu_operation operation, fr_activation_kind kind, const cpu_instruction *instruction,
                          const cpu_slot *slots, int64_t count) {
    cpu_slot a = slots[instruction->operands[0]], b = slots[instruction->operands[1]];
    cpu_slot c = slots[instruction->operands[2]];
    const float_work work = {a.data,
                             b.data,
                             c.data,
                             slots[instruction->result].data,
                             a.is_uniform - 1,
                             b.is_uniform - 1,
                             c.is_uniform - 1,
                             vec_splat(instruction->alpha),
                             vec_splat(instruction->beta)};
    int64_t i = 0;
    for (; i + VEC_LANES <= count; i += VEC_LANES) run_vector(operation, kind, &work, i, VEC_LANES);
    if (i < count) run_vector(operation, kind, &work, i, count % VEC_LANES);
}

static void run_activation(const cpu_instruction *instruction, const cpu_slot *slots, int64_t count) {
    const cpu_operation activate = CPU_OP_ACTIVATE;
    switch (instruction->activation) {
    case FR_ACT_CLAMP: run_float(activate, FR_ACT_CLAMP, instruction, slots, count); break;
    case FR_ACT_LEAKY_RELU: run_float(activate, FR_ACT_LEAKY_RELU, instruction, slots, count); break;
    case FR_ACT_HARD_SIGMOID: run_float(activate, FR_ACT_HARD_SIGMOID, instruction, slots, count); break;
    case FR_ACT_HARD_SWISH: run_float(activate, FR_ACT_HARD_SWISH, instruction, slots, count); break;
    case FR_ACT_SIGMOID: run_float(activate, FR_ACT_SIGMOID, instruction, slots, count); break;
    case FR_ACT_SWISH: run_float(activate, FR_ACT_SWISH, instruction, slots, count); break;
    case FR_ACT_TANH: run_float(activate, FR_ACT_TANH, instruction, slots, count); break;
    case FR_ACT_GELU: run_float(activate, FR_ACT_GELU, instruction, slots, count); break;
    case FR_ACT_GELU_TANH: run_float(activate, FR_ACT_GELU_TANH, instruction, slots, count); break;
    default: run_float(activate, instruction->activation, instruction, slots, count); break;
    }
}

// The result has the sign of the divisor.
VEC_INLINE int64_t floored_modulo(int64_t a, int64_t b) {
    int64_t remainder = b == 0 || b == -1 ? 0 : a % b;
    return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

VEC_INLINE int64_t integer_result(cpu_operation operation, int64_t a, int64_t b, int64_t low, uint64_t mask) {
    uint64_t x = (uint64_t)a, y = (uint64_t)b;
    switch (operation) {
        CPU_INTEGER_OPERATIONS(RESULT_CASE)
    default: return a;
    }
}

VEC_INLINE void run_integer(cpu_operation operation, const cpu_instruction *instruction, const cpu_slot *slots,
                            int64_t count) {
    const int64_t *a = slots[instruction->operands[0]].data, *b = slots[instruction->operands[1]].data;
    int64_t *result = slots[instruction->result].data, low = (int64_t)instruction->alpha;
    uint64_t mask = (uint64_t)instruction->beta - 1;
    VEC_LOOP
    for (int64_t i = 0; i < count; i++) result[i] = integer_result(operation, a[i], b[i], low, mask);
}

// Converts towards zero. Values out of range saturate, and NaN gives 0.
VEC_INLINE int64_t truncated(float x) {
    int64_t whole = (int64_t)(fabsf(x) < 0x1p63f ? x : 0);
    return x >= 0x1p63f ? INT64_MAX : x <= -0x1p63f ? INT64_MIN : whole;
}

VEC_INLINE void run_mixed(cpu_operation operation, const cpu_instruction *instruction, const cpu_slot *slots,
                          int64_t count) {
    const void *first = slots[instruction->operands[0]].data;
    const float *source = first;
    const int64_t *a = first, *b = slots[instruction->operands[1]].data, *c = slots[instruction->operands[2]].data;
    void *result = slots[instruction->result].data;
    float *floats = result;
    int64_t *integers = result;
    VEC_LOOP
    for (int64_t i = 0; i < count; i++) {
        switch (operation) {
        case CPU_OP_INT_LESS: floats[i] = (float)(a[i] < b[i]); break;
        case CPU_OP_INT_LESS_OR_EQUAL: floats[i] = (float)(a[i] <= b[i]); break;
        case CPU_OP_INT_EQUAL: floats[i] = (float)(a[i] == b[i]); break;
        case CPU_OP_INT_SELECT: integers[i] = c[i] ^ ((b[i] ^ c[i]) & -(int64_t)source[i]); break;
        case CPU_OP_INT_TO_FLOAT: floats[i] = (float)a[i]; break;
        case CPU_OP_FLOAT_TO_INT: integers[i] = truncated(source[i]); break;
        case CPU_OP_FROM_INT32: integers[i] = ((const int32_t *)first)[i]; break;
        default: ((int32_t *)result)[i] = (int32_t)a[i]; break;
        }
    }
}

#define FLOAT_CASE(name, result)                                              \
    case CPU_OP_##name:                                                       \
        run_float(CPU_OP_##name, FR_ACT_IDENTITY, instruction, slots, count); \
        break;
#define INTEGER_CASE(name, result)                             \
    case CPU_OP_##name:                                        \
        run_integer(CPU_OP_##name, instruction, slots, count); \
        break;
#define MIXED_CASE(name) \
    case CPU_OP_##name: run_mixed(CPU_OP_##name, instruction, slots, count); break;

static void run_program(const cpu_instruction *code, int length, const cpu_slot *slots, int64_t count) {
    for (const cpu_instruction *instruction = code; instruction < code + length; instruction++) {
        switch (instruction->operation) {
            CPU_FLOAT_OPERATIONS(FLOAT_CASE)
            CPU_INTEGER_OPERATIONS(INTEGER_CASE)
            CPU_MIXED_OPERATIONS(MIXED_CASE)
        case CPU_OP_ACTIVATE: run_activation(instruction, slots, count); break;
        }
    }
}

const cpu_elementwise_kernels CPU_KERNELS(elementwise) = {run_program};
