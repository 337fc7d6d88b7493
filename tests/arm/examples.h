// The graphs that compare.c runs. Each has one float32 input and one output.
#ifndef TESTS_ARM_EXAMPLES_H
#define TESTS_ARM_EXAMPLES_H

#include "ops/builder.h"

#define SHAPE(...) ((fr_shape){(int)FR_COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
#define WITH_INTS(b, name, ...) fr_with_ints(b, name, SHAPE(__VA_ARGS__).dims, (size_t)SHAPE(__VA_ARGS__).rank)

#define CHANNELS 35
#define SIDE 19
#define INPUT_SHAPE SHAPE(2, CHANNELS, SIDE, SIDE)

typedef struct example {
    const char *name;
    fr_edge *(*make)(fr_builder *b, fr_edge *x);
    const char *kind;       // begins the kind of a step that it must have
    fr_precision precision; // if set, it is forced on every node, and that step must have it
    fr_shape shape;         // of the input, if that is not INPUT_SHAPE
} example;

#define EXAMPLE(name, kind) \
    { #name, name, kind }

// Each list ends with an example that has no name.
extern const example layer_examples[], operator_examples[];

// Ends the process if there is an error.
void require(fr_status status);
// Floats from -1 to 1, truth values, or any bytes.
ferrule_value *random_value(ferrule_dtype dtype, fr_shape shape);
fr_edge *typed_weight(fr_builder *b, ferrule_dtype dtype, fr_shape shape);

#define WEIGHT(b, ...) typed_weight(b, FERRULE_FLOAT32, SHAPE(__VA_ARGS__))

static inline fr_edge *number(fr_builder *b, double value) {
    return fr_emit_scalar(b, FERRULE_FLOAT32, value);
}

static inline fr_edge *cast(fr_builder *b, fr_edge *x, ferrule_dtype dtype) {
    fr_with_int(b, "to", dtype);
    return FR_EMIT(b, OP_Cast, x);
}

// The same shape, with the channels last in memory.
fr_edge *pointwise(fr_builder *b, fr_edge *x);
// About one element in a thousand is replaced by a NaN or a huge number.
fr_edge *with_special_values(fr_builder *b, fr_edge *x);
// Each matrix times itself.
fr_edge *batched(fr_builder *b, fr_edge *x);

#endif
