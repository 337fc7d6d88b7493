// Encoders of numbers. Their plain evaluations probe a hash table that was built at load, which no kernel would beat.
// They are here so that they do not end a segment.
#include "cpu/converters/converters.h"
#include "ops/op.h"

static fr_status convert(void *builder, const fr_node *node) {
    return fr_cpu_generic_step(builder, node);
}

CPU_CONVERTER(encoders, FR_OPS(ML_LabelEncoder, ML_OneHotEncoder), CPU_NOT_STRINGS, convert, .domain = "ai.onnx.ml");
CPU_CONVERTER(hashes, FR_OPS(MS_MurmurHash3), CPU_NOT_STRINGS, convert, .domain = FR_MICROSOFT);
