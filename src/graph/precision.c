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
