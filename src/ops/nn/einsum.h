// Einsum's equation, parsed and bound to shapes.
#ifndef FR_OPS_NN_EINSUM_H
#define FR_OPS_NN_EINSUM_H

#include "ops/op.h"

#define FR_EINSUM_OPERANDS 8
// A to Z, a to z, then the axes that an ellipsis stands for, counted from its end.
#define FR_EINSUM_LABELS 64

typedef struct fr_einsum_term {
    int rank;
    uint8_t labels[FR_MAX_RANK]; // of its axes; an operand may repeat one (a diagonal)
    // The labels along which it varies, as bits: axes of size 1, which may be broadcast, are left out.
    uint64_t varying;
    int64_t strides[FR_EINSUM_LABELS]; // by label, in elements; 0 for those not in `varying`
} fr_einsum_term;

typedef struct fr_einsum {
    int operand_count;
    fr_einsum_term operands[FR_EINSUM_OPERANDS], output;
    int64_t sizes[FR_EINSUM_LABELS]; // 1 for labels that are not used
} fr_einsum;

// Needs only the inputs' shapes.
fr_status fr_einsum_of(const fr_call *call, fr_einsum *einsum);

#endif
