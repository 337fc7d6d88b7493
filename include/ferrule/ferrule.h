// Ferrule: an ONNX inference compiler and runtime.
//
// A function that can fail returns a status: NULL on success, else an error that the caller frees.
// What a function hands back through a pointer argument belongs to the caller. What it returns
// directly is borrowed, and lives as long as the handle it came from. Every *_free and *_release
// accepts NULL. The library never prints, exits or aborts.
#ifndef FERRULE_FERRULE_H
#define FERRULE_FERRULE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_API __attribute__((visibility("default")))
#define FERRULE_VERSION "0.1.0"

typedef struct ferrule_status ferrule_status;
typedef struct ferrule_value ferrule_value;
typedef struct ferrule_options ferrule_options;
typedef struct ferrule_runtime ferrule_runtime;
typedef struct ferrule_session ferrule_session;
typedef struct ferrule_request ferrule_request;

FERRULE_API const char *ferrule_version(void);
// Frees a string that the library handed back.
FERRULE_API void ferrule_string_free(char *text);

// ---- Errors and logging ----

typedef enum ferrule_code {
    FERRULE_OK = 0,
    FERRULE_INVALID_ARGUMENT = 1, // a wrong option, input or call
    FERRULE_INVALID_MODEL = 2,    // the file is not a well-formed model or bundle
    FERRULE_UNSUPPORTED = 3,      // well-formed, but nothing here can run it
    FERRULE_IO_ERROR = 4,
    FERRULE_OUT_OF_MEMORY = 5,
    FERRULE_LIMIT_EXCEEDED = 6,
    FERRULE_UNAVAILABLE = 7,   // a backend's library or a device is missing
    FERRULE_BACKEND_ERROR = 8, // a backend failed to build or run
    FERRULE_CANCELLED = 9,
    FERRULE_TIMED_OUT = 10,
    FERRULE_INTERNAL_ERROR = 11,
} ferrule_code;

FERRULE_API ferrule_code ferrule_status_code(const ferrule_status *status);
FERRULE_API const char *ferrule_status_message(const ferrule_status *status);
FERRULE_API void ferrule_status_free(ferrule_status *status);

typedef enum ferrule_log_level {
    FERRULE_LOG_DEBUG = 0,
    FERRULE_LOG_INFO = 1,
    FERRULE_LOG_WARNING = 2,
} ferrule_log_level;

typedef void (*ferrule_log_fn)(void *context, ferrule_log_level level, const char *message);
// Sends the process's log lines of `level` and above to `sink`, which any thread may call. NULL drops them.
FERRULE_API void ferrule_set_logger(ferrule_log_fn sink, void *context, ferrule_log_level level);

// ---- Values ----

// The numbers are ONNX's. A type narrower than a byte takes a whole byte for each element, in its low
// bits, with the high bits zero.
typedef enum ferrule_dtype {
    FERRULE_UNDEFINED = 0,
    FERRULE_FLOAT32 = 1,
    FERRULE_UINT8 = 2,
    FERRULE_INT8 = 3,
    FERRULE_UINT16 = 4,
    FERRULE_INT16 = 5,
    FERRULE_INT32 = 6,
    FERRULE_INT64 = 7,
    FERRULE_STRING = 8,
    FERRULE_BOOL = 9,
    FERRULE_FLOAT16 = 10,
    FERRULE_FLOAT64 = 11,
    FERRULE_UINT32 = 12,
    FERRULE_UINT64 = 13,
    FERRULE_COMPLEX64 = 14,
    FERRULE_COMPLEX128 = 15,
    FERRULE_BFLOAT16 = 16,
    FERRULE_FLOAT8_E4M3FN = 17,
    FERRULE_FLOAT8_E4M3FNUZ = 18,
    FERRULE_FLOAT8_E5M2 = 19,
    FERRULE_FLOAT8_E5M2FNUZ = 20,
    FERRULE_UINT4 = 21,
    FERRULE_INT4 = 22,
    FERRULE_FLOAT4_E2M1 = 23,
    FERRULE_FLOAT8_E8M0 = 24,
    FERRULE_UINT2 = 25,
    FERRULE_INT2 = 26,
    FERRULE_FLOAT6_E2M3 = 27,
    FERRULE_FLOAT6_E3M2 = 28,
} ferrule_dtype;

typedef enum ferrule_kind {
    FERRULE_TENSOR = 0,
    FERRULE_SEQUENCE = 1,
    FERRULE_MAP = 2,
    FERRULE_OPTIONAL = 3,
} ferrule_kind;

// "float32", "int64", "string" and so on, as NumPy and ml_dtypes spell them.
FERRULE_API const char *ferrule_dtype_name(ferrule_dtype dtype);
// Bytes for one element; 0 for an unknown type.
FERRULE_API size_t ferrule_dtype_size(ferrule_dtype dtype);

// A dense row-major tensor that owns its memory. Numbers start undefined and strings start empty.
FERRULE_API ferrule_status *ferrule_tensor_create(ferrule_dtype dtype, const int64_t *dims, size_t rank,
                                                  ferrule_value **tensor);
// A tensor of numbers over the caller's memory, without a copy. `release`, if not NULL, is called with
// `context` once nothing uses the memory; it is not called when this function fails.
FERRULE_API ferrule_status *ferrule_tensor_wrap(ferrule_dtype dtype, const int64_t *dims, size_t rank, void *data,
                                                size_t bytes, void (*release)(void *context), void *context,
                                                ferrule_value **tensor);
// Gives memory for a tensor of this type and shape, or NULL if there is none. An empty tensor needs none.
typedef void *(*ferrule_allocate_fn)(void *context, ferrule_dtype dtype, const int64_t *dims, size_t rank);
// A tensor to give for an output of numbers whose shape is not known beforehand. The run calls `allocate` once, on its
// own thread, when it knows the shape. From then on the tensor is like one that wraps that memory.
FERRULE_API ferrule_status *ferrule_tensor_defer(ferrule_allocate_fn allocate, void *context, ferrule_value **tensor);
// Reads a serialised ONNX TensorProto (a .pb file). `name` may be NULL.
FERRULE_API ferrule_status *ferrule_tensor_from_onnx(const void *bytes, size_t size, ferrule_value **tensor,
                                                     char **name);
FERRULE_API ferrule_dtype ferrule_tensor_dtype(const ferrule_value *tensor);
FERRULE_API size_t ferrule_tensor_rank(const ferrule_value *tensor);
FERRULE_API const int64_t *ferrule_tensor_dims(const ferrule_value *tensor);
FERRULE_API size_t ferrule_tensor_count(const ferrule_value *tensor);
// The elements of a tensor of numbers in host memory; NULL for any other value.
FERRULE_API void *ferrule_tensor_data(const ferrule_value *tensor);
FERRULE_API ferrule_status *ferrule_tensor_set_string(ferrule_value *tensor, size_t index, const char *bytes,
                                                      size_t length);
// The string ends with a NUL, which `length` leaves out. NULL if there is no such string.
FERRULE_API const char *ferrule_tensor_string(const ferrule_value *tensor, size_t index, size_t *length);

// Containers hold a reference to each item. A map's items are its keys and its values, as two tensors of
// rank 1. The maps that ZipMap makes share one tensor of keys. An optional has one item, or none if `item` is NULL.
FERRULE_API ferrule_status *ferrule_sequence_create(ferrule_value *const *items, size_t count,
                                                    ferrule_value **sequence);
FERRULE_API ferrule_status *ferrule_map_create(ferrule_value *keys, ferrule_value *values, ferrule_value **map);
FERRULE_API ferrule_status *ferrule_optional_create(ferrule_value *item, ferrule_value **optional);
FERRULE_API ferrule_kind ferrule_value_kind(const ferrule_value *value);
FERRULE_API size_t ferrule_value_item_count(const ferrule_value *value);
FERRULE_API ferrule_value *ferrule_value_item(const ferrule_value *value, size_t index);
// Takes another reference, and returns `value`.
FERRULE_API ferrule_value *ferrule_value_retain(ferrule_value *value);
FERRULE_API void ferrule_value_release(ferrule_value *value);

// ---- Options ----

typedef struct ferrule_option_info {
    size_t size;
    const char *name;
    const char *syntax; // "N", "BYTES", "BOOL", "NAME,...", "strict|lazy|..." and so on
    const char *default_text;
    const char *help;
} ferrule_option_info;

// The table of options, one row at a time; NULL past the end.
FERRULE_API const ferrule_option_info *ferrule_option_at(size_t index);
FERRULE_API ferrule_status *ferrule_options_create(ferrule_options **options);
// An option set here beats the environment (FERRULE_NAME), which beats what a bundle stored.
FERRULE_API ferrule_status *ferrule_options_set(ferrule_options *options, const char *name, const char *value);
FERRULE_API void ferrule_options_free(ferrule_options *options);

// ---- Runtime ----

// A runtime owns worker threads and plug-ins. Wherever one is taken, NULL means the process's default.
// Sessions keep their runtime alive. Wherever options are taken, NULL means the defaults.
FERRULE_API ferrule_status *ferrule_runtime_create(ferrule_runtime **runtime);
FERRULE_API void ferrule_runtime_release(ferrule_runtime *runtime);
FERRULE_API ferrule_status *ferrule_runtime_load_plugin(ferrule_runtime *runtime, const char *path);
// [{"name", "backend", "available", "description" or "reason"}]
FERRULE_API ferrule_status *ferrule_runtime_devices(ferrule_runtime *runtime, const ferrule_options *options,
                                                    char **json);
// [{"backend", "domain", "op", "min_opset", "max_opset", "dtypes", ...}], a row for each converter's operator.
FERRULE_API ferrule_status *ferrule_runtime_operators(ferrule_runtime *runtime, const ferrule_options *options,
                                                      char **json);
// {"directory", "bytes", "limit", "entries": [{"name", "kind", "bytes", "used"}]}
FERRULE_API ferrule_status *ferrule_disk_cache_list(const ferrule_options *options, char **json);
FERRULE_API ferrule_status *ferrule_disk_cache_clear(const ferrule_options *options);

// ---- Sessions: any number of threads may use one at once ----

// A model's input or output, as declared.
typedef struct ferrule_port {
    size_t size;
    const char *name;
    const char *type; // in ONNX's notation: "tensor(float)", "seq(map(int64,tensor(float)))"
    ferrule_kind kind;
    ferrule_dtype dtype;          // of the tensor, or of the innermost tensors
    int rank;                     // -1 if unknown
    const int64_t *dims;          // -1 where dynamic
    const char *const *dim_names; // NULL where unnamed
} ferrule_port;

// Opens an ONNX model or a bundle. Nothing is compiled yet.
FERRULE_API ferrule_status *ferrule_session_open(ferrule_runtime *runtime, const char *path,
                                                 const ferrule_options *options, ferrule_session **session);
// The same from memory. The bytes are copied, and reach the disk tier only if the option cache_dir is set.
FERRULE_API ferrule_status *ferrule_session_open_memory(ferrule_runtime *runtime, const void *bytes, size_t size,
                                                        const ferrule_options *options, ferrule_session **session);
// The same for an ONNX model with external data: what it has at `locations[i]` is in the file `paths[i]`.
FERRULE_API ferrule_status *ferrule_session_open_with_data(ferrule_runtime *runtime, const void *bytes, size_t size,
                                                           const char *const *locations, const char *const *paths,
                                                           size_t count, const ferrule_options *options,
                                                           ferrule_session **session);
// A session of one operator, with no model file. `description` is JSON:
// {"op": "Softmax", "domain": "", "opset": 13, "inputs": ["float32"], "outputs": 1, "attributes": {"axis": -1}}
FERRULE_API ferrule_status *ferrule_session_open_operator(ferrule_runtime *runtime, const char *description,
                                                          const ferrule_options *options, ferrule_session **session);
// Requests keep their session alive, so this is safe while they run, and from their callbacks.
FERRULE_API void ferrule_session_release(ferrule_session *session);

// Inputs that must be fed. Those that have a default in the model are listed apart, and may be fed.
FERRULE_API size_t ferrule_session_input_count(const ferrule_session *session);
FERRULE_API const ferrule_port *ferrule_session_input(const ferrule_session *session, size_t index);
FERRULE_API size_t ferrule_session_default_input_count(const ferrule_session *session);
FERRULE_API const ferrule_port *ferrule_session_default_input(const ferrule_session *session, size_t index);
FERRULE_API size_t ferrule_session_output_count(const ferrule_session *session);
FERRULE_API const ferrule_port *ferrule_session_output(const ferrule_session *session, size_t index);

// Runs the model on the calling thread. NULL names mean every input, or every output, in the model's order.
// Where outputs[i] is NULL it receives a new value, which shares memory with nothing else. Otherwise it is
// the caller's tensor, of the result's type and shape, and is filled. A failure hands back no new value.
// Work that the named outputs do not need is skipped. If other runs have every core, it waits its turn.
FERRULE_API ferrule_status *ferrule_session_run(ferrule_session *session, const char *const *input_names,
                                                ferrule_value *const *inputs, size_t input_count,
                                                const char *const *output_names, ferrule_value **outputs,
                                                size_t output_count);

// {"producer_name", "producer_version", "graph_name", "graph_description", "domain", "description", "version",
//  "ir_version", "opsets": {}, "custom": {}, "nodes", "operators": {}, "weight_count", "weight_bytes",
//  "inputs": [{"name", "type", "shape"}], "default_inputs": [...], "outputs": [...]}
FERRULE_API ferrule_status *ferrule_session_metadata(ferrule_session *session, char **json);
// The same for an ONNX file, which need not be able to run. Its external data is not opened.
FERRULE_API ferrule_status *ferrule_model_metadata(const char *path, char **json);
// What runs where and why: {"segments": [{"name", "backend", "device", "nodes", ...}], "refusals": [...], ...}
FERRULE_API ferrule_status *ferrule_session_report(ferrule_session *session, char **json);
// The graph as it was partitioned, then its bodies: {"graphs": [{"values", "nodes", "parts", "refusals", ...}]}
FERRULE_API ferrule_status *ferrule_session_graph(ferrule_session *session, char **json);
// The graph as text for people, after a stage of the compiler such as "fold_constants" or "prepare". From "partition"
// on it has each segment's graph. Nothing is compiled. The error for an unknown stage lists the stages.
FERRULE_API ferrule_status *ferrule_session_dump(ferrule_session *session, const char *stage, char **text);
// The report, laid out for reading.
FERRULE_API ferrule_status *ferrule_session_summary(ferrule_session *session, char **text);
// Does `backend` support the node? Sets `reason` to NULL if so, and to why not otherwise.
FERRULE_API ferrule_status *ferrule_session_supports(ferrule_session *session, const char *backend, const char *node,
                                                     char **reason);
// Tries each segment's conversion at nominal shapes and keeps no engine. Failures appear in the report.
FERRULE_API ferrule_status *ferrule_session_dry_run(ferrule_session *session);
// Runs each segment beside `reference`: {"segments": [{"name", "backend", "error", "agrees"}], "first_difference"}
FERRULE_API ferrule_status *ferrule_session_verify(ferrule_session *session, const char *const *input_names,
                                                   ferrule_value *const *inputs, size_t input_count, double tolerance,
                                                   char **json);

// ---- Engines, profiles and bundles ----

// {"runs", "hits", "misses", "compiles", "stand_in_runs", "disk_hits", "evictions", ..., "segments": [...],
//  "latency_seconds" and "wait_seconds": {"count", "total", "p50", "p90", "p99", "max"}, "waiting"}
FERRULE_API ferrule_status *ferrule_session_stats(ferrule_session *session, char **json);
// Returns when background compiles and cache writes are done.
FERRULE_API void ferrule_session_wait(ferrule_session *session);
// Frees idle scratch memory, then idle engines, until at most `keep_bytes` remain.
FERRULE_API void ferrule_session_trim(ferrule_session *session, size_t keep_bytes);
// While recording is on, each segment notes the signatures that it sees.
FERRULE_API void ferrule_session_record(ferrule_session *session, bool on);

typedef void (*ferrule_progress_fn)(void *context, size_t done, size_t total, const char *what);
// Turns what was recorded into profiles by `strategy` ("range", "optimal" or "range+optimal"), and compiles
// an engine for each profile that lacks one. `progress` may be NULL.
FERRULE_API ferrule_status *ferrule_session_build(ferrule_session *session, const char *strategy,
                                                  ferrule_progress_fn progress, void *context);
FERRULE_API ferrule_status *ferrule_session_profiles(ferrule_session *session, char **json);
// Takes what ferrule_session_profiles gave, or ranges for the model's inputs:
// {"inputs": {"x": {"min": [1, 4], "opt": [1, 64], "max": [8, 256]}}}
FERRULE_API ferrule_status *ferrule_session_set_profiles(ferrule_session *session, const char *json);
// Writes the model, its profiles and its engines as one bundle, atomically.
FERRULE_API ferrule_status *ferrule_session_save(ferrule_session *session, const char *path);

// ---- Requests: one run at a time each, and reusable ----

// `status` is borrowed. The callback may restart or release the request, and release the session.
typedef void (*ferrule_done_fn)(void *context, ferrule_request *request, const ferrule_status *status);

FERRULE_API ferrule_status *ferrule_request_create(ferrule_session *session, ferrule_request **request);
// A run in flight still completes, and its callback still fires.
FERRULE_API void ferrule_request_release(ferrule_request *request);
// The request keeps a reference to `value` until the input is set again.
FERRULE_API ferrule_status *ferrule_request_set_input(ferrule_request *request, const char *name, ferrule_value *value);
// Has an output written into the caller's tensor. NULL goes back to a new value for each run.
FERRULE_API ferrule_status *ferrule_request_set_output(ferrule_request *request, const char *name,
                                                       ferrule_value *tensor);
// Later runs give only these outputs, and those that have a tensor from ferrule_request_set_output. Work that only the
// others need is skipped. NULL names go back to every output.
FERRULE_API ferrule_status *ferrule_request_select_outputs(ferrule_request *request, const char *const *names,
                                                           size_t count);
// Runs on the calling thread.
FERRULE_API ferrule_status *ferrule_request_run(ferrule_request *request);
// Returns at once. If it succeeds, `done` (which may be NULL) is called exactly once, on another thread.
FERRULE_API ferrule_status *ferrule_request_start(ferrule_request *request, ferrule_done_fn done, void *context);
// The run's status, or FERRULE_TIMED_OUT if it is still going after `seconds`. Negative seconds wait for ever.
FERRULE_API ferrule_status *ferrule_request_wait(ferrule_request *request, double seconds);
// Asks the run in flight to stop with FERRULE_CANCELLED. Any thread may call it.
FERRULE_API void ferrule_request_cancel(ferrule_request *request);
// A new reference to an output of the last run.
FERRULE_API ferrule_status *ferrule_request_output(ferrule_request *request, const char *name, ferrule_value **value);
// While tracing is on, a run times each of its steps.
FERRULE_API void ferrule_request_set_tracing(ferrule_request *request, bool on);
// The last run's steps: [{"segment", "backend", "name", "kind", "start_ns", "duration_ns", "flops", "bytes"}]
FERRULE_API ferrule_status *ferrule_request_trace(ferrule_request *request, char **json);

// ---- Device memory ----
//
// A tensor of numbers may lie in the memory of a device such as `cuda` or `opencl`. Any session takes it as an input,
// or as the tensor for an output, and copies it if need be. It may outlive the session that made it, and cannot be put
// in a container. Ferrule's work on it is over when the call or the run is, unless the run was lent a stream.

// As ferrule_tensor_create, on a device such as "cuda:1". A device with no memory of its own gives a host tensor.
FERRULE_API ferrule_status *ferrule_device_tensor_create(ferrule_session *session, const char *device,
                                                         ferrule_dtype dtype, const int64_t *dims, size_t rank,
                                                         ferrule_value **tensor);
// As ferrule_tensor_wrap. `memory` is a device pointer of CUDA's primary context, or a cl_mem of the context that
// Ferrule's own tensors have. Each use of it waits for CUDA's legacy default stream; other work must be over by then.
FERRULE_API ferrule_status *ferrule_device_tensor_wrap(ferrule_session *session, const char *device,
                                                       ferrule_dtype dtype, const int64_t *dims, size_t rank,
                                                       void *memory, size_t bytes, void (*release)(void *context),
                                                       void *context, ferrule_value **tensor);
// The name of the device whose memory it is in; NULL for the host.
FERRULE_API const char *ferrule_tensor_device(const ferrule_value *tensor);
// Its device pointer or cl_mem; NULL on the host, and perhaps if it is empty. Work on it that is not on CUDA's legacy
// default stream must be over before Ferrule uses the tensor again, and before it is released.
FERRULE_API void *ferrule_tensor_device_memory(ferrule_value *tensor);
// Copies between tensors of numbers of one type and shape, wherever they are. On a device they must not overlap.
FERRULE_API ferrule_status *ferrule_tensor_copy(ferrule_value *target, const ferrule_value *source);
// Has each run make this output on a device, unless it is given a tensor. NULL goes back to the host.
FERRULE_API ferrule_status *ferrule_request_set_output_device(ferrule_request *request, const char *name,
                                                              const char *device);
// Orders each run as if it were queued on `stream`: a CUstream (NULL is the legacy default one), or a cl_command_queue
// of the context that Ferrule's tensors have. The run uses its device tensors after the work that is on the stream when
// it begins, and work that is queued there after it ends waits for it. It may end before the device has finished, and a
// failure there is then reported by the next use of an output. A NULL `device` takes the stream back.
FERRULE_API ferrule_status *ferrule_request_set_stream(ferrule_request *request, const char *device, void *stream);

// What this machine can do under `options` (threads, cpu_isa), measured now: {"isa", "threads", "gflops", "gbytes"}
FERRULE_API ferrule_status *ferrule_runtime_measure_limits(ferrule_runtime *runtime, const ferrule_options *options,
                                                           char **json);

#ifdef __cplusplus
}
#endif
#endif
