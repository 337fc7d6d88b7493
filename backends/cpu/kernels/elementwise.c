// The kernels that only move elements, and the choice among all the kernels of element-wise instructions.
#include "cpu/kernels/elementwise_loops.h"

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define DEFINE_MOVES(size, T)                                                                                 \
    SCALAR_KERNEL(move_##size, T, T, T, a)                                                                    \
    SCALAR_KERNEL(select_##size, uint8_t, T, T, a ? b : c)                                                    \
    static void spread_##size(const T *source, int64_t stride, int64_t rows, int64_t columns, T *target) {    \
        typedef T lanes __attribute__((vector_size(sizeof(vec))));                                            \
        for (int64_t row = 0; row < rows; row++, target += columns) {                                         \
            const lanes copies = (lanes){0} + source[row * stride];                                           \
            for (int64_t i = 0; i < columns; i += LANES_OF(T, T)) memcpy(target + i, &copies, sizeof copies); \
        }                                                                                                     \
    }
// NOLINTEND(bugprone-macro-parentheses)
CPU_ELEMENT_SIZES(DEFINE_MOVES)

#define SPREAD_CASE(size, T) \
    case size: spread_##size(source, stride, rows, columns, target); break;

static void spread(const void *source, int64_t stride, int64_t rows, int64_t columns, int64_t size, void *target) {
    switch (size) {
        CPU_ELEMENT_SIZES(SPREAD_CASE)
    default: break;
    }
}

#define MOVE_ENTRY(size, T) [size] = move_##size,
#define SELECT_ENTRY(size, T) [size] = select_##size,

static cpu_instruction_fn find(cpu_operation operation, ferrule_dtype type, ferrule_dtype result) {
    static const cpu_instruction_fn moves[] = {CPU_ELEMENT_SIZES(MOVE_ENTRY)};
    static const cpu_instruction_fn selects[] = {CPU_ELEMENT_SIZES(SELECT_ENTRY)};
    size_t size = ferrule_dtype_size(type);
    if (size > sizeof(uint64_t)) return NULL;
    if (operation == CPU_OP_MOVE) return moves[size];
    if (operation == CPU_OP_SELECT) return selects[size];
    if (operation == CPU_OP_CAST) return CPU_KERNELS(cast_instruction)(type, result);
    if (type == FERRULE_FLOAT32) return CPU_KERNELS(float32_instructions)[operation];
    if (type == FERRULE_FLOAT64) return CPU_KERNELS(float64_instructions)[operation];
    return CPU_KERNELS(integer_instruction)(operation, type);
}

const cpu_elementwise_kernels CPU_KERNELS(elementwise) = {find, spread};
