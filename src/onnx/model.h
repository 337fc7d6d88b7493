// Reading ONNX models.
#ifndef FR_ONNX_MODEL_H
#define FR_ONNX_MODEL_H

#include <stdatomic.h>

#include "base/input_file.h"
#include "base/lease.h"
#include "base/settings.h"
#include "graph/graph.h"

typedef struct fr_learned_sums fr_learned_sums;

// A run of bytes that holds a model or its external data: part of a file, or memory.
typedef struct fr_source {
    const char *location; // as the model names it; "" for the model itself
    const char *path;     // for messages
    fr_input_file *file;  // NULL for memory
    const void *memory;
    int64_t offset, size;
    bool reader_checks; // the caller verifies what it reads, so a change to the file is no error here
    // Only for a part of a bundle: the checksum that the bundle states for each chunk, and whether each has been
    // verified yet. `chunk_is_sound` is NULL if all were verified on opening.
    const fr_key *stated_sums;
    atomic_bool *chunk_is_sound;
    _Atomic(fr_learned_sums *) learned_sums; // for any other source: its chunks' checksums, once computed
    fr_lease lease;                          // holds writers back until they are computed
    atomic_bool lease_vouches;               // the file had not changed when the lease was taken
    bool has_writer; // someone had it open for writing, and may change it through a mapping unnoticed
} fr_source;

// Gives the bytes that the source had when it was opened, or fails. It never mixes old bytes with new ones.
fr_status fr_source_read(const fr_source *source, int64_t offset, size_t size, void *bytes);

typedef FR_LIST(ferrule_port) fr_port_list;

typedef struct fr_model {
    fr_arena arena;
    // The file's graph, sorted and tidied. Functions are inlined, Constant nodes have become weights, and everything
    // that a body captures, constants included, is an explicit input. No node has its `op` yet, and the types and
    // shapes of inner edges are only those that the file declares.
    fr_graph *graph;
    fr_port_list inputs, outputs; // match the graph's
    fr_port_list default_inputs;  // weights that are also listed as inputs,
    fr_edge_list default_edges;   // and their edges, which are in the graph if anything reads them
    FR_LIST(fr_source *) sources; // the model's own first
    int open_data_files;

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
// Opens no external data, so the model can be described but must not be run.
fr_status fr_model_open_without_data(const char *path, fr_model **model);
// Copies the bytes. Such a model cannot have external data.
fr_status fr_model_open_memory(const void *bytes, size_t size, fr_model **model);
// Like fr_model_open_memory, but the external data that the model places at `locations[i]` is in the file `paths[i]`.
fr_status fr_model_open_with_data(const void *bytes, size_t size, const char *const *locations,
                                  const char *const *paths, size_t count, fr_model **model);
// Opens a model from sources that are already open, as in a bundle. The model comes first, and then its external data.
// Files are shared with the caller, and memory is copied.
fr_status fr_model_open_sources(const fr_source *sources, size_t count, fr_model **model);
void fr_model_free(fr_model *model);

#endif
