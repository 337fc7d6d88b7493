// Compiling and running a segment on a device: the calls into a backend, with their defaults.
#ifndef FR_BACKEND_ENGINE_H
#define FR_BACKEND_ENGINE_H

#include "backend/device.h"
#include "backend/plain_time.h"
#include "backend/shape_check.h"
#include "base/budget.h"
#include "base/stop.h"
#include "graph/stream.h"
#include "pipeline/pipeline.h"

typedef struct fr_range {
    fr_shape min, opt, max;
} fr_range;

struct ferrule_job {
    const ferrule_device *device;
    const fr_graph *graph;
    // NULL, or the segment that `graph` was prepared from. Inputs that break what a rewrite assumed then get an engine
    // that is made without that rewrite.
    const fr_graph *segment;
    const fr_tensor *inputs; // of the signature that asked for it, or NULL; set by fr_engine_compile
    bool quick;
    bool gives_final_outputs; // see fr_segment
    // NULL, or how the graph uses each input as a cache. The engine refers to it.
    const fr_cache_input *caches;
    bool any_length;        // the engine is to serve whatever varies there, with the signature's inputs as a sample
    const fr_range *ranges; // one for each input, or NULL
    const bool *wanted;     // NULL, or which outputs the engine is to give
    const void *blob;
    size_t blob_size;
    struct fr_layer_log *layer_log; // NULL, or where a backend notes its steps' precisions
    size_t engine_bytes;            // set by the backend
    fr_arena *arena;                // lives as long as the engine; NULL unless the graph is specialised
};

typedef struct fr_trace_step {
    const char *segment, *backend, *name, *kind;
    int64_t start_ns, duration_ns;
    double flops, bytes;
    int64_t tokens, live_tokens; // of a step that leaves out padding; else 0
    const char *layer;           // of the model, if the step does the work of one; else NULL
    fr_precision precision;      // that it multiplied in, if that is less than float32
} fr_trace_step;

typedef struct fr_trace {
    fr_arena arena;
    const char *segment, *backend; // that are running now
    int64_t step_start_ns;
    FR_LIST(fr_trace_step) steps;
} fr_trace;

// Notes a step that began at `start_ns` and ends now. Copies the names.
fr_status fr_trace_add(fr_trace *trace, const char *name, const char *kind, int64_t start_ns, double flops,
                       double bytes);

// Gives the last step its layer, which is copied and may be NULL, and its precision.
fr_status fr_trace_attribute(fr_trace *trace, const char *layer, fr_precision precision);

// A block that grows to the largest size asked of it. A zeroed struct is empty.
typedef struct fr_scratch {
    void *data;
    size_t bytes;
    size_t asked; // by the last run
} fr_scratch;

void fr_scratch_free(fr_scratch *scratch);

// What a run has while it is in a backend that has a driver.
typedef struct fr_device_run {
    fr_space *space;
    fr_stream *stream;
    bool must_wait;          // for the stream, before it returns
    bool follows_user;       // it has waited for the user's default stream, or has no need to
    ferrule_event *uploaded; // after the last input from the host; may be NULL
} fr_device_run;

struct ferrule_run {
    ferrule_value *const *inputs;
    // NULL at first, then references that the caller releases, whether or not the run succeeds.
    ferrule_value **outputs;
    // NULL, or for each output NULL or a tensor that ferrule_run_output uses if its type and shape fit.
    ferrule_value *const *destinations;
    // NULL, or for each output whether it is better left in the device's memory.
    const bool *stays;
    size_t input_count, output_count;
    const bool *wanted; // NULL, or for each output whether the caller needs it. An engine may give the others too
    fr_scratch *scratch;
    fr_charge scratch_charge; // refunded by fr_engine_run
    fr_stop stop;
    fr_trace *trace;           // NULL unless tracing; a backend that adds no step gets one for the whole run
    fr_timeline *timeline;     // NULL if the run must be over on the device when it returns
    fr_plain_time *plain_time; // may be NULL
    fr_device_run *on_device;
    bool is_declined; // set by an engine whose prelude found that it cannot serve these inputs, and that wrote nothing
};

// These go round the backend's `run`. The second gives the stream back, and returns `status` or its own failure.
fr_status fr_device_run_begin(ferrule_run *run);
fr_status fr_device_run_end(ferrule_run *run, fr_status status);

// As ferrule_run_output, for a tensor in `space`, which is then run->outputs[index].
fr_status fr_run_output_in(fr_space *space, ferrule_run *run, size_t index, ferrule_dtype dtype, const int64_t *dims,
                           size_t rank);

typedef struct fr_engine {
    const ferrule_device *device;
    fr_graph *specialised;         // NULL if it serves any shape
    fr_graph *unassuming;          // NULL, or what it was specialised from in place of the job's graph
    void *handle;                  // the backend's
    fr_shape_checker *shape_check; // NULL without FERRULE_BACKEND_CHECK_SHAPES
    const fr_cache_input *caches;  // the job's, unless it is `unassuming`
    fr_prelude prelude;            // has a graph only if the job was for any length
    bool *gives;                   // NULL, or which of the segment's outputs it computes
    double work;                   // roughly the arithmetic and the elements of one run, if it is specialised
    size_t bytes;
} fr_engine;

// A copy of the segment after the backend's rewrites and `prepare`. It must outlive the engines compiled from it.
// Unless `last_stage` is NULL, it stops after that stage of the pipeline.
fr_status fr_engine_prepare(const ferrule_device *device, const fr_graph *segment, const char *last_stage,
                            fr_graph **prepared);
// What fr_run_signature_stages needs to make the graph that the device's `compile` gets.
fr_pipeline fr_signature_pipeline(const ferrule_device *device);
// The job has its device, its prepared graph and any options set. Unless the backend serves any shape, the
// graph is specialised for `inputs` first (see fr_specialise).
fr_status fr_engine_compile(ferrule_job *job, const fr_tensor *inputs, fr_engine *engine);
// Inputs in another device's memory are copied to the host for it. Also checks that the backend gave every output,
// unless the run is declined or the engine was compiled without that output.
fr_status fr_engine_run(const fr_engine *engine, ferrule_run *run);
void fr_engine_release(fr_engine *engine);

#endif
