// Writing protobuf's wire format. As with fr_text, a failure is remembered and reported at the end.
#ifndef FR_ONNX_ENCODER_H
#define FR_ONNX_ENCODER_H

#include "base/text.h"
#include "graph/graph.h"

void fr_encode_int(fr_text *out, int number, int64_t value);
void fr_encode_float(fr_text *out, int number, float value);
void fr_encode_bytes(fr_text *out, int number, const void *bytes, size_t size);
void fr_encode_text(fr_text *out, int number, const char *text);
// What is written between these two is one field. Its size must be below 32 GiB.
size_t fr_encode_open(fr_text *out, int number);
void fr_encode_close(fr_text *out, size_t opened);

// These write a whole field of ONNX's. `rank` and each of `dims` may be FR_UNKNOWN, and an unknown type is left out.
void fr_encode_opset(fr_text *out, const char *domain, int64_t version);
void fr_encode_type(fr_text *out, int number, const fr_type *type, int rank, const int64_t *dims);
void fr_encode_value(fr_text *out, int number, const char *name, const fr_type *type, int rank, const int64_t *dims);

// Writes an AttributeProto's name and kind, and gives the number of the field that holds its values.
int fr_encode_attribute_head(fr_text *out, const char *name, ferrule_attribute_kind kind);
// Writes a TensorProto's element type and sizes.
void fr_encode_tensor_type(fr_text *out, ferrule_dtype dtype, int rank, const int64_t *dims);
// Writes a TensorProto's elements.
void fr_encode_elements(fr_text *out, const fr_tensor *tensor);
// Writes the fields of a TensorProto that say where in an external file its elements are.
void fr_encode_external_data(fr_text *out, const char *location, size_t offset, size_t length);

// The oldest IR version that has the opset, so that older runtimes take the model too.
int fr_ir_version_for(int opset);

#endif
