// The loop that every element-wise kernel shares, and the tables that the files of kernels give to elementwise.c.
#ifndef CPU_KERNELS_ELEMENTWISE_LOOPS_H
#define CPU_KERNELS_ELEMENTWISE_LOOPS_H

#include "cpu/kernels/element_types.h"
#include "cpu/kernels/elementwise.h"
#include "cpu/vector/formats.h"

typedef cpu_instruction_fn kernel_row[CPU_OPERATION_COUNT];
extern const kernel_row CPU_KERNELS(float32_instructions), CPU_KERNELS(float64_instructions);
cpu_instruction_fn CPU_KERNELS(integer_instruction)(cpu_operation operation, ferrule_dtype type);
cpu_instruction_fn CPU_KERNELS(cast_instruction)(ferrule_dtype from, ferrule_dtype to);

// The elements in a vector of the narrower of two types.
#define LANES_OF(A, R) ((int)(sizeof(vec) / (sizeof(A) < sizeof(R) ? sizeof(A) : sizeof(R))))

// Whether a 64-bit integer is far from 0, as a number that is 0 if it is not. Then int32 holds it, and its negation.
#define IS_LARGE(T, x) (((uint64_t)(x) + (CPU_IS_SIGNED(T) ? 1U << 30 : 0)) >> 31)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and statements

// Runs the statements for each run of `lanes` elements, with `as`, `bs`, `cs` and `results` pointing to the run. The
// first operand has type A, the others B, and the result R. The loop is unrolled to about `vectors` of the wider of A
// and R. There is no loop for a remainder: the last runs overlap those before them, and so compute some results twice.
#define FOR_EACH_RUN(A, B, R, lanes, vectors, ...)                                                      \
    do {                                                                                                \
        enum {                                                                                          \
            WANTED = (vectors) * sizeof(vec) / (sizeof(A) < sizeof(R) ? sizeof(R) : sizeof(A)),         \
            STEP = WANTED < (lanes)         ? (lanes)                                                   \
                   : WANTED < CPU_MIN_BLOCK ? WANTED                                                    \
                                            : CPU_MIN_BLOCK                                             \
        };                                                                                              \
        const A *a_block = slots[instruction->operands[0]];                                             \
        const B *b_block = slots[instruction->operands[1]], *c_block = slots[instruction->operands[2]]; \
        R *block = slots[instruction->result];                                                          \
        const int64_t a_mask = instruction->is_uniform[0] - 1, b_mask = instruction->is_uniform[1] - 1; \
        const int64_t c_mask = instruction->is_uniform[2] - 1, last = count > STEP ? count - STEP : 0;  \
        for (int64_t next = 0; next < count; next += STEP) {                                            \
            const int64_t at = next < last ? next : last;                                               \
            VEC_UNROLL                                                                                  \
            for (int64_t run = 0; run < STEP; run += (lanes)) {                                         \
                const A *as = a_block + (at & a_mask) + run;                                            \
                const B *bs = b_block + (at & b_mask) + run, *cs = c_block + (at & c_mask) + run;       \
                R *results = block + at + run;                                                          \
                (void)bs, (void)cs;                                                                     \
                __VA_ARGS__                                                                             \
            }                                                                                           \
        }                                                                                               \
    } while (0)

#define KERNEL(name) static void name(const cpu_instruction *instruction, void *const *slots, int64_t count)

// The statements of a loop over one run, which the compiler vectorises. They see the elements `a`, `b` and `c`.
#define FOR_EACH_LANE(A, B, lanes, statements)   \
    VEC_LOOP                                     \
    for (int lane = 0; lane < (lanes); lane++) { \
        const A a = as[lane];                    \
        const B b = bs[lane], c = cs[lane];      \
        (void)b, (void)c;                        \
        statements                               \
    }

// Defines a kernel from a formula for single elements.
#define SCALAR_KERNEL(name, A, B, R, formula)                                                                         \
    KERNEL(name) {                                                                                                    \
        FOR_EACH_RUN(A, B, R, LANES_OF(A, R), 4, FOR_EACH_LANE(A, B, LANES_OF(A, R), results[lane] = (R)(formula);)); \
    }

// Computes a formula of `a` and `b` with no vectors.
#define ONE_BY_ONE(A, R, formula) \
    FOR_EACH_RUN(A, A, R, 1, 0, const A a = *as; const A b = *bs; (void)b; *results = (R)(formula);)

// Defines a kernel from two formulas. `quick` must be defined for all operands, but need be right only where `is_hard`,
// which is an unsigned integer of type FLAG, is 0. If it is not 0 everywhere, the block is done again with `exact`.
#define GUARDED_KERNEL(name, A, R, FLAG, is_hard, quick, exact)                                                   \
    KERNEL(name) {                                                                                                \
        FLAG flags[LANES_OF(A, R)] = {0}, any = 0;                                                                \
        FOR_EACH_RUN(A, A, R, LANES_OF(A, R), 2,                                                                  \
                     FOR_EACH_LANE(A, A, LANES_OF(A, R), flags[lane] |= (is_hard); results[lane] = (R)(quick);)); \
        for (int lane = 0; lane < LANES_OF(A, R); lane++) any |= flags[lane];                                     \
        if (any) ONE_BY_ONE(A, R, exact);                                                                         \
    }

// Defines a kernel from a formula for the vectors `a`, `b`, `c`, `alpha` and `beta`, whose functions begin with
// `family`: vec or dvec. They hold T, except in the memory of the first operand, which `load` reads from `as`.
#define VECTOR_KERNEL(name, family, A, T, vectors, load, formula)                                          \
    KERNEL(name) {                                                                                         \
        const family alpha = family##_splat(instruction->alpha), beta = family##_splat(instruction->beta); \
        const family zero = family##_zero(), one = family##_splat(1);                                      \
        (void)alpha, (void)beta, (void)zero, (void)one;                                                    \
        FOR_EACH_RUN(A, T, T, LANES_OF(T, T), vectors, {                                                   \
            const family a = (load), b = family##_load(bs), c = family##_load(cs);                         \
            (void)b, (void)c;                                                                              \
            family##_store(results, formula);                                                              \
        });                                                                                                \
    }

// NOLINTEND(bugprone-macro-parentheses)

#endif
