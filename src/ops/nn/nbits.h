// Weights of a few bits, packed into bytes from the low bits up, with a scale for each block.
#ifndef FR_OPS_NN_NBITS_H
#define FR_OPS_NN_NBITS_H

#include "ops/op.h"

enum fr_nbits_input { FR_NBITS_A, FR_NBITS_B, FR_NBITS_SCALES, FR_NBITS_ZERO_POINTS, FR_NBITS_GROUPS, FR_NBITS_BIAS };

// Of com.microsoft's MatMulNBits: Y = A B' + bias. B is [n, blocks, block * bits / 8] bytes, and the scales are
// [n, blocks]. Zero points are [n, zero_point_bytes] packed bytes, or [n, blocks] floats, or 2^(bits - 1) if left out.
// FR_NBITS_GROUPS, if present, names the block whose scale goes with each of the k positions.
typedef struct fr_nbits {
    int bits; // 2, 4 or 8
    int64_t n, k, block, blocks, zero_point_bytes;
    bool rounds_input; // to 8 bits, as nbits_rounding.h describes
} fr_nbits;

fr_status fr_nbits_of(const fr_node *node, fr_nbits *layout);

// The inputs of com.microsoft's GatherBlockQuantized.
enum fr_table_input { FR_TABLE_VALUES, FR_TABLE_INDICES, FR_TABLE_SCALES, FR_TABLE_ZERO_POINTS };

static inline int fr_packed_value(const uint8_t *bytes, int bits, int64_t index) {
    return bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

#endif
