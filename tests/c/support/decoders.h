// Tiny language models, written into a folder. Their answers are checked against ONNX Runtime's in the Python tests, so
// these only need to have the inputs and outputs of real ones.
#ifndef TESTS_DECODERS_H
#define TESTS_DECODERS_H

#include <stdbool.h>

#define DECODER_VOCABULARY 150
#define DECODER_CONTEXT 100
#define DECODER_STOP_TOKEN 2

// As onnxruntime-genai builds one, with GroupQueryAttention.
void write_decoder(const char *folder);
// An encoder, whose input is input_ids, and a decoder. With `has_starter`, a second decoder makes the keys for
// cross-attention, as in optimum's exports. Otherwise the encoder does, as in onnxruntime-genai's.
void write_encoder_decoder(const char *folder, bool has_starter);

#endif
