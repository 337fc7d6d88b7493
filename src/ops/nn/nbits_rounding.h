// How MatMulNBits rounds its input to 8 bits when `accuracy_level` is 4. Each block of a row that meets one block of
// the weights has its own scale, and an element stands for round(x * inverse) * scale, with ties to even. A block with
// a NaN or an infinity makes its row of the result NaN.
#ifndef FR_OPS_NN_NBITS_ROUNDING_H
#define FR_OPS_NN_NBITS_ROUNDING_H

// With longer blocks the input stays as it is.
#define FR_NBITS_LARGEST_ROUNDED_BLOCK 256

typedef struct fr_byte_scale {
    float scale, inverse;
} fr_byte_scale;

// For a block whose largest magnitude is `largest`.
static inline fr_byte_scale fr_byte_scale_for(float largest) {
    const float least = 0x1p-119f; // keeps the inverse finite
    if (largest > 0 && largest < least) largest = least;
    return (fr_byte_scale){largest / 127, largest > 0 ? 127 / largest : 0};
}

#endif
