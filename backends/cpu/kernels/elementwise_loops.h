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

// Clears the `dropped` lowest bits, and sets the next one if any of them was set. A later rounding to fewer bits then
// gives what it would have given for the original.
VEC_INLINE uint64_t with_sticky_bit(uint64_t bits, int dropped) {
    const uint64_t low = (UINT64_C(1) << dropped) - 1;
    return (bits | ((bits & low) + low)) & ~low;
}

// The elements in a vector of the narrower of two types.
#define LANES_OF(A, R) ((int)(sizeof(vec) / (sizeof(A) < sizeof(R) ? sizeof(A) : sizeof(R))))

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and statements

// Runs `body` for each run of `lanes` elements, with `as`, `bs`, `cs` and `results` pointing to the run. The first
// operand has type A, the others B, and the result R. There is no loop for a remainder: the last runs overlap those
// before them, and so compute some results twice.
#define FOR_EACH_RUN(A, B, R, lanes, body)                                                                     \
    do {                                                                                                       \
        enum { RUNS = sizeof(R) == sizeof(A) && 2 * (lanes) <= CPU_MIN_BLOCK ? 2 : 1, STEP = RUNS * (lanes) }; \
        const A *a_block = slots[instruction->operands[0]];                                                    \
        const B *b_block = slots[instruction->operands[1]], *c_block = slots[instruction->operands[2]];        \
        R *block = slots[instruction->result];                                                                 \
        const int64_t a_mask = instruction->is_uniform[0] - 1, b_mask = instruction->is_uniform[1] - 1;        \
        const int64_t c_mask = instruction->is_uniform[2] - 1, last = count > STEP ? count - STEP : 0;         \
        for (int64_t next = 0; next < count; next += STEP) {                                                   \
            const int64_t at = next < last ? next : last;                                                      \
            VEC_UNROLL                                                                                         \
            for (int64_t run = 0; run < STEP; run += (lanes)) {                                                \
                const A *as = a_block + (at & a_mask) + run;                                                   \
                const B *bs = b_block + (at & b_mask) + run, *cs = c_block + (at & c_mask) + run;              \
                R *results = block + at + run;                                                                 \
                (void)bs, (void)cs;                                                                            \
                body                                                                                           \
            }                                                                                                  \
        }                                                                                                      \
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
#define SCALAR_KERNEL(name, A, B, R, formula)                                                                      \
    KERNEL(name) {                                                                                                 \
        FOR_EACH_RUN(A, B, R, LANES_OF(A, R), FOR_EACH_LANE(A, B, LANES_OF(A, R), results[lane] = (R)(formula);)); \
    }

// The same from two formulas. `quick` must be defined for all operands, but need be right only where `is_hard`, which
// is an unsigned integer of type FLAG, is 0. If it is not 0 everywhere, the block is done again with `exact`.
#define GUARDED_KERNEL(name, A, R, FLAG, is_hard, quick, exact)                                                   \
    KERNEL(name) {                                                                                                \
        FLAG flags[LANES_OF(A, R)] = {0}, any = 0;                                                                \
        FOR_EACH_RUN(A, A, R, LANES_OF(A, R),                                                                     \
                     FOR_EACH_LANE(A, A, LANES_OF(A, R), flags[lane] |= (is_hard); results[lane] = (R)(quick);)); \
        for (int lane = 0; lane < LANES_OF(A, R); lane++) any |= flags[lane];                                     \
        if (any) FOR_EACH_RUN(A, A, R, 1, const A a = *as; const A b = *bs; (void)b; *results = (R)(exact););     \
    }

// Defines a kernel from a formula for the vectors `a`, `b`, `c`, `alpha` and `beta`, whose functions begin with
// `family`: vec or dvec. `load` reads `a` from `as`, and `store` writes `result` to `results`.
#define VECTOR_KERNEL(name, family, A, B, R, load, formula, store)                                             \
    KERNEL(name) {                                                                                             \
        const family alpha = family##_splat(instruction->alpha), beta = family##_splat(instruction->beta);     \
        const family zero = family##_zero(), one = family##_splat(1);                                          \
        (void)alpha, (void)beta, (void)zero, (void)one;                                                        \
        FOR_EACH_RUN(A, B, R, (int)(sizeof(family) / sizeof(B)), const family a = (load);                      \
                     const family b = family##_load(bs); const family c = family##_load(cs); (void)b; (void)c; \
                     const family result = (formula); store;);                                                 \
    }

// NOLINTEND(bugprone-macro-parentheses)

#endif
