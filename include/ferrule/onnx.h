// A segment as an ONNX model, for a backend that hands it to another runtime.
#ifndef FERRULE_ONNX_H
#define FERRULE_ONNX_H

#include "backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// Members left zero take their defaults.
typedef struct ferrule_onnx_options {
    size_t size;
    // A node of ONNX's own domain that is newer than this is written at this opset, unless the operator changed in
    // between (see ferrule_node_meaning_at). By default every node keeps its opset.
    int max_opset;
    // Declares each input's rank and sizes, as far as its edge has them. Nothing else ever has a shape.
    bool with_shapes;
    // Leaves large weights out, and declares them to be external data in a file of this name. Strings, types narrower
    // than a byte and the weights of bodies always stay in the model.
    const char *weights_file;
} ferrule_onnx_options;

// Where the elements of a constant belong in the weights file. Offsets are multiples of 64.
typedef struct ferrule_onnx_weight {
    const ferrule_weight *weight;
    size_t offset, bytes;
} ferrule_onnx_weight;

typedef struct ferrule_onnx {
    const void *model; // a serialised ModelProto
    size_t model_bytes;
    const ferrule_onnx_weight *weights; // by rising offset
    size_t weight_count;
    size_t weights_file_bytes;
} ferrule_onnx;

// Inputs are named i0, i1... and outputs o0, o1... A node whose name is taken gains "#" and a number. Each
// domain is imported at the newest opset among its nodes, and a node that would mean something else there is refused
// with FERRULE_UNSUPPORTED. `options` may be NULL.
FERRULE_API ferrule_status *ferrule_graph_to_onnx(const ferrule_graph *graph, const ferrule_onnx_options *options,
                                                  ferrule_onnx **onnx);
// A model of one node, with which a converter's `check` can ask a runtime whether it takes the node. Constants become
// inputs too, and an input of unknown type is float32. Nodes that differ only in names and constants give equal bytes.
FERRULE_API ferrule_status *ferrule_node_to_onnx(const ferrule_node *node, const ferrule_onnx_options *options,
                                                 ferrule_onnx **onnx);
FERRULE_API void ferrule_onnx_free(ferrule_onnx *onnx);

#ifdef __cplusplus
}
#endif
#endif
