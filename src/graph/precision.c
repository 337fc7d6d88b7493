#include "graph/precision.h"

#include <string.h>

static const char *const names[FR_PRECISION_COUNT] = {"", "f32", "f16", "bf16", "int8", "w8", "w4"};

const char *fr_precision_name(fr_precision precision) {
    return names[precision];
}

fr_precision fr_precision_named(const char *name) {
    if (strcmp(name, "tf32") == 0) return FR_PRECISION_F16;
    for (int i = 0; i < FR_PRECISION_COUNT; i++)
        if (strcmp(name, names[i]) == 0) return (fr_precision)i;
    return FR_PRECISION_UNSET;
}

bool fr_precision_meets(fr_precision precision, fr_precision least) {
    // Rounding the weights alone to 8 bits is within both int8 and w4, and neither of those is within the other.
    static const int roughness[FR_PRECISION_COUNT] = {
        [FR_PRECISION_F32] = 0,          [FR_PRECISION_F16] = 1,  [FR_PRECISION_BF16] = 2,
        [FR_PRECISION_WEIGHTS_INT8] = 3, [FR_PRECISION_INT8] = 4, [FR_PRECISION_WEIGHTS_INT4] = 4};
    return precision == least || roughness[precision] < roughness[least];
}

fr_layer_choice fr_stricter_choice(fr_layer_choice a, fr_layer_choice b) {
    fr_layer_choice both = {FR_PRECISION_WEIGHTS_INT8};
    if (!b.precision || (a.precision && fr_precision_meets(a.precision, b.precision))) {
        both = a;
        both.is_forced |= b.is_forced && b.precision == a.precision;
    } else if (!a.precision || fr_precision_meets(b.precision, a.precision)) {
        both = b;
    }
    both.layer = a.layer ? a.layer : b.layer;
    return both;
}
