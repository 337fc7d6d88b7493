// The block formats of GGUF files, which DequantizePacked reads.
#ifndef FR_OPS_NN_GGUF_H
#define FR_OPS_NN_GGUF_H

#include <stdint.h>

#define FR_GGUF_LONGEST_BLOCK 256

typedef struct fr_gguf_format {
    const char *name;
    int elements, bytes;                               // of a block
    float (*element)(const uint8_t *block, int index); // in float32 arithmetic, in the order that ONNX lays down
} fr_gguf_format;

// Ends with a zeroed row.
extern const fr_gguf_format fr_gguf_formats[];

// The codebooks of the IQ formats. A row lists its elements' quantised values from the low bits up: eight of two bits,
// or for IQ3 four of four bits.
extern const uint16_t fr_iq1s_codebook[2048], fr_iq2xxs_codebook[256], fr_iq2xs_codebook[512], fr_iq2s_codebook[1024],
    fr_iq3xxs_codebook[256], fr_iq3s_codebook[512];

#endif
