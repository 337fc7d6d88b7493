// How MatMulNBits rounds its input to 8 bits when `accuracy_level` is 4. Each block of a row that meets one block of
// the weights has a range, which is its largest magnitude. An element then stands for
//
//   round(x * (127 / range)) * (range / 127)
//
// with ties to even, and with the inner product and both quotients in float32. A block with a NaN or an infinity makes
// its row of the result NaN.
#ifndef FR_OPS_NN_NBITS_ROUNDING_H
#define FR_OPS_NN_NBITS_ROUNDING_H

// With longer blocks the input stays as it is.
#define FR_NBITS_LARGEST_ROUNDED_BLOCK 256
// A smaller range is raised to this, which keeps both quotients normal numbers.
#define FR_NBITS_LEAST_RANGE 0x1p-119f

#endif
