// Writing a graph as an ONNX model, for backends that take ONNX.
#ifndef FR_ONNX_WRITER_H
#define FR_ONNX_WRITER_H

#include "graph/graph.h"

typedef struct fr_write_options {
    // NULL, or the shape to declare for each input, with FR_UNKNOWN for a dynamic size or an unknown rank. With
    // NULL, no input has a shape. Outputs and inner values never have one.
    const fr_shape *input_shapes;
    // If not NULL, the top graph's large weights are not written, but declared to lie in a file of this name, and
    // listed. Weights of bodies, strings and types narrower than a byte are always written.
    const char *external_location;
} fr_write_options;

// Its bytes in the file are its elements as fr_weight_read gives them.
typedef struct fr_external_weight {
    const char *name; // of the initializer
    const fr_weight *weight;
    int64_t offset; // a multiple of FR_ALIGNMENT; offsets rise through the list
} fr_external_weight;

typedef struct fr_written_model {
    uint8_t *bytes; // a ModelProto
    size_t size;
    FR_LIST(fr_external_weight) externals;
    int64_t external_size; // of the file that the externals make up
    fr_arena arena;
} fr_written_model;

// Writes a tidy graph, bodies included. Inputs are named i0, i1... and outputs o0, o1...; nodes keep their
// names. Each domain is imported at the highest version that any of its nodes has. An older node whose meaning or
// form that would change is refused with FERRULE_UNSUPPORTED. `options` may be NULL.
fr_status fr_onnx_write(const fr_graph *graph, const fr_write_options *options, fr_written_model *written);
void fr_written_model_free(fr_written_model *written);

// The oldest IR version that has the opset, so that older runtimes take the model too.
int fr_ir_version_for(int opset);

#endif
