// Writing protobuf's wire format. As with fr_text, a failure is remembered and reported at the end.
#ifndef FR_ONNX_ENCODER_H
#define FR_ONNX_ENCODER_H

#include "base/text.h"

void fr_encode_int(fr_text *out, int number, int64_t value);
void fr_encode_float(fr_text *out, int number, float value);
void fr_encode_bytes(fr_text *out, int number, const void *bytes, size_t size);
void fr_encode_text(fr_text *out, int number, const char *text);
// What is written between these two is one field. Its size must be below 32 GiB.
size_t fr_encode_open(fr_text *out, int number);
void fr_encode_close(fr_text *out, size_t opened);

// Writes the fields of a TensorProto that say where in an external file its elements are.
void fr_encode_external_data(fr_text *out, const char *location, size_t offset, size_t length);

// The oldest IR version that has the opset, so that older runtimes take the model too.
int fr_ir_version_for(int opset);

#endif
