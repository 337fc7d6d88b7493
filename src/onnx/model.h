// Reading ONNX models.
#ifndef FR_ONNX_MODEL_H
#define FR_ONNX_MODEL_H

#include <stdatomic.h>

#include "base/settings.h"
#include "graph/graph.h"

// A run of bytes that holds a model or its external data: part of an open file, which is read with pread and
// never mapped, or memory.
typedef struct fr_source {
    const char *location; // as the model names it; "" for the model itself
    const char *path;     // for messages
    int descriptor;       // -1 for memory
    const void *memory;
    int64_t offset, size;
    int64_t file_size, modified_ns, changed_ns; // the file's, when it was opened
    uint64_t file_device, file_inode;
    fr_key file_access; // names its owner, permissions and number of links
    // For part of a bundle, or else NULL: each chunk's checksum, and whether a read has found that it matches.
    const fr_key *chunk_sums;
    atomic_bool *chunk_is_sound;
} fr_source;

// Fails, rather than mix old and new bytes, if the file has been written to since it was opened, and if a
// chunk that it reads from does not match its checksum.
fr_status fr_source_read(const fr_source *source, int64_t offset, size_t size, void *bytes);

typedef FR_LIST(ferrule_port) fr_port_list;

typedef struct fr_model {
    fr_arena arena;
    // As the file has it, but sorted and tidy, with functions inlined, Constant nodes turned to weights and captures
    // made explicit, those of constants too. No node has its `op` yet, and inner types and shapes are as declared.
    fr_graph *graph;
    fr_port_list inputs, outputs; // match the graph's
    fr_port_list default_inputs;  // weights that are also listed as inputs,
    fr_edge_list default_edges;   // and their edges, which are in the graph if anything reads them
    FR_LIST(fr_source *) sources; // the model's own first

    int64_t ir_version, version;
    const char *producer_name, *producer_version, *domain, *description, *graph_description; // never NULL
    fr_setting_list custom;
    FR_LIST(struct fr_opset_import {
        const char *domain;
        int version;
    })
    opsets;
} fr_model;

fr_status fr_model_open(const char *path, fr_model **model);
// Copies the bytes. Such a model cannot have external data.
fr_status fr_model_open_memory(const void *bytes, size_t size, fr_model **model);
// The same with external data: what the model has at `locations[i]` is in the file `paths[i]`.
fr_status fr_model_open_with_data(const void *bytes, size_t size, const char *const *locations,
                                  const char *const *paths, size_t count, fr_model **model);
// From sources that are already open, as in a bundle: the model first, then its external data by location.
// Descriptors are duplicated and memory is copied.
fr_status fr_model_open_sources(const fr_source *sources, size_t count, fr_model **model);
void fr_model_free(fr_model *model);

#endif
