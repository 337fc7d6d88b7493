// The instructions of element-wise programs (see program.h). Each has a kernel for each element type that it applies
// to, which is a vector loop over a whole block of elements, so that calling it costs little.
#ifndef CPU_KERNELS_ELEMENTWISE_H
#define CPU_KERNELS_ELEMENTWISE_H

#include "cpu/converters/elementwise_table.h"
#include "ops/activation.h"

#define CPU_DECLARE_OPERATION(name, ...) CPU_OP_##name,

// The operands are called a, b and c. They and the result have one type, except where a comment says otherwise.
// Integers wrap round, and a quotient or remainder by zero is zero.
typedef enum cpu_operation {
    // On any type.
    CPU_OP_MOVE,
    CPU_OP_CAST,   // to the result's type, as ONNX's Cast does; a 16-bit float only to and from float32
    CPU_OP_SELECT, // a ? b : c, for a boolean `a`

    // These give booleans.
    CPU_OP_EQUAL,
    CPU_OP_UNEQUAL,
    CPU_OP_LESS,
    CPU_OP_LESS_OR_EQUAL,
    CPU_OP_IS_NAN,        // on floats, 16-bit ones included
    CPU_OP_EQUALS_EITHER, // a == b || a == c on the same, where b and c are neither 0 nor NaN

    // On numbers, and the first three on 16-bit floats too.
    CPU_OP_NEGATE,
    CPU_OP_ABS,
    CPU_OP_SIGN,
    CPU_OP_ADD,
    CPU_OP_SUBTRACT,
    CPU_OP_MULTIPLY,
    CPU_OP_MAXIMUM, // NaN if either is
    CPU_OP_MINIMUM,
    CPU_OP_CLIP,  // to the range from b to c
    CPU_OP_PRELU, // a < 0 ? a * b : a
    CPU_OP_DIVIDE,

    // On integers, and the first two on booleans too.
    CPU_OP_AND,
    CPU_OP_OR,
    CPU_OP_XOR,
    CPU_OP_SHIFT_LEFT,
    CPU_OP_SHIFT_RIGHT,

    // On floats.
    CPU_OP_MULTIPLY_ADD,
    CPU_OP_THRESHOLD,        // a > alpha ? a : 0
    CPU_OP_SHRINK,           // with lambda in alpha and the bias in beta
    CPU_OP_ROUND_TO_ODD,     // float64 to float32, such that rounding that to 16 bits is as good as rounding once
    CPU_OP_QUANTISE,         // round(a / b) + c in float32, clamped to the range from alpha to beta
    CPU_OP_QUANTISE_TO_BYTE, // the same as int8 or uint8
    CPU_OP_DEQUANTISE,       // (a - c) * b in float32, for an `a` of float32, int32, int8 or uint8
    CPU_OP_ACTIVATE,         // the first of one for each fr_activation_kind, which take alpha and beta
    CPU_OP_LAST_ACTIVATION = CPU_OP_ACTIVATE + FR_ACT_GELU_TANH,

    // The rest take several times as long as a pass over memory.
    CPU_OP_FIRST_COSTLY,
    CPU_OP_REMAINDER = CPU_OP_FIRST_COSTLY, // of numbers, with the sign of a
    CPU_OP_MODULO,                          // with the sign of b
    CPU_OP_POWER,                           // on floats and 64-bit integers
    CPU_OP_POWER_ONE_HALF,                  // on floats, as are those that follow
    CPU_OP_ELU,                             // a < 0 ? alpha * expm1(beta * a) : a
    CPU_FORMULA_OPS(CPU_DECLARE_OPERATION) CPU_OPERATION_COUNT
} cpu_operation;

// A kernel may read and write this many elements even if it is asked for fewer.
#define CPU_MIN_BLOCK 64

typedef struct cpu_instruction cpu_instruction;
// `slots` has the memory of each register and operand. The result does not overlap the operands.
typedef void (*cpu_instruction_fn)(const cpu_instruction *instruction, void *const *slots, int64_t count);

// The operands and the result are indices of slots. Operands that an operation lacks repeat the first.
struct cpu_instruction {
    cpu_operation operation;
    int result, operands[3];
    // A uniform operand is the same throughout the block, and its slot holds only CPU_MIN_BLOCK copies of it.
    bool is_uniform[3], has_uniform_result;
    double alpha, beta;
    cpu_instruction_fn kernel;
};

typedef struct cpu_elementwise_kernels {
    // `type` is that of `a`, but for CPU_OP_SELECT that of `b`. Returns NULL if there is no such kernel.
    cpu_instruction_fn (*find)(cpu_operation operation, ferrule_dtype type, ferrule_dtype result);
    // Fills each of the target's dense rows with copies of one element of the source. `stride` is in elements of `size`
    // bytes. It may write one vector past the last row.
    void (*spread)(const void *source, int64_t stride, int64_t rows, int64_t columns, int64_t size, void *target);
} cpu_elementwise_kernels;

#endif
