// The stages that a graph goes through, from the model's file to a backend's `compile`. pipeline.c has the list.
//
// If FERRULE_VERIFY_PASSES is 1 when the process first opens a model, as it is in the tests, the graph is verified
// after each stage. A stage that breaks an invariant then gives a FERRULE_INTERNAL_ERROR that names it.
#ifndef FR_PIPELINE_PIPELINE_H
#define FR_PIPELINE_PIPELINE_H

#include "passes/passes.h"
#include "passes/planning.h"
#include "passes/prelude.h"
#include "rewrites/rewrites.h"

typedef enum fr_phase {
    FR_PHASE_MODEL,     // once, when the model is opened
    FR_PHASE_SEGMENT,   // once for each segment and device, before its first engine is compiled
    FR_PHASE_SIGNATURE, // for each engine of a backend that compiles for exact shapes
} fr_phase;

// A zeroed struct expands every composite operator, and runs every stage.
typedef struct fr_pipeline {
    fr_keep_fn keep; // which composite operators stay whole
    void *context;   // for `keep`
    // The segment's device, and its backend. FR_PHASE_MODEL does not read them.
    const ferrule_device *device;
    const ferrule_backend *backend;
    const char *last;             // the stage or shared rewrite to stop after
    bool assumes_nothing;         // leave out the rewrites that assume something of shapes
    fr_rewrite_context rewriting; // for FR_PHASE_SEGMENT
    fr_planning planning;         // for FR_PHASE_SIGNATURE
} fr_pipeline;

// Readies a loaded graph and its bodies for partitioning. Unknown operators stay, with their declared types.
// `pipeline` may be NULL.
fr_status fr_run_model_stages(fr_graph *graph, const fr_pipeline *pipeline);
// Readies a copy of a segment for a device.
fr_status fr_run_segment_stages(fr_graph *segment, const fr_pipeline *pipeline);
// Makes a copy of a prepared segment in which every shape is exact. See fr_specialise. Unless `caches` is NULL,
// the copy is the body that goes with `prelude`; see fr_split_prelude. It then goes through those later stages that the
// backend lists among its rewrites. `pipeline` may be NULL.
fr_status fr_run_signature_stages(const fr_graph *segment, const fr_pipeline *pipeline, const fr_tensor *inputs,
                                  const fr_cache_input *caches, fr_prelude *prelude, fr_graph **specialised);

// Expands the composite operators that were kept whole in a graph that has been through the model's stages, and
// simplifies what they become. Inner operators stay, since they have every rule that an analysis needs.
fr_status fr_expand_all(fr_graph *graph);

// Finds the phase of a stage or of a shared rewrite. The error for any other name lists them all.
fr_status fr_phase_of(const char *name, fr_phase *phase);
// Refuses a backend's list of rewrites, which may be NULL, if it has a name that no rewrite or optional stage has.
fr_status fr_rewrites_check(const char *list);

#endif
