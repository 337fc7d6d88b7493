#include "graph/finite.h"

#include <string.h>

// A float is finite unless every bit of its exponent is set. The loop has no exit, so that it is vectorised.
#define RETURN_WHETHER_FINITE(bits_type, exponent)                                    \
    do {                                                                              \
        bits_type any = 0, bits;                                                      \
        for (int64_t i = 0; i < count; i++) {                                         \
            memcpy(&bits, (const char *)tensor->data + i * sizeof bits, sizeof bits); \
            any |= (bits & (exponent)) == (exponent);                                 \
        }                                                                             \
        return !any;                                                                  \
    } while (0)

bool fr_tensor_is_finite(const fr_tensor *tensor) {
    const int64_t count = fr_shape_count(&tensor->shape);
    switch (tensor->dtype) {
    case FERRULE_FLOAT16: RETURN_WHETHER_FINITE(uint16_t, 0x7c00);
    case FERRULE_BFLOAT16: RETURN_WHETHER_FINITE(uint16_t, 0x7f80);
    case FERRULE_FLOAT32: RETURN_WHETHER_FINITE(uint32_t, 0x7f800000);
    case FERRULE_FLOAT64: RETURN_WHETHER_FINITE(uint64_t, 0x7ff0000000000000);
    default: return true;
    }
}
