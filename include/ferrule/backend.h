// The interface that every backend implements, built in or loaded as a plug-in.
//
// A plug-in is a shared library that exports `ferrule_plugin_init`. Structs start with their size, and
// members left zero take their defaults, so a plug-in keeps working as the structs grow.
#ifndef FERRULE_BACKEND_H
#define FERRULE_BACKEND_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_BACKEND_ABI 1
#define FERRULE_MAX_RANK 12

typedef struct ferrule_graph ferrule_graph;
typedef struct ferrule_node ferrule_node;
typedef struct ferrule_edge ferrule_edge;
typedef struct ferrule_weight ferrule_weight;           // a constant, whose elements may still be in the model's file
typedef struct ferrule_device ferrule_device;           // a backend opened on one device for one session
typedef struct ferrule_device_list ferrule_device_list; // what `list_devices` fills
typedef struct ferrule_job ferrule_job;                 // one compilation
typedef struct ferrule_run ferrule_run;                 // one execution of an engine

// ---- Errors and logging: control characters are escaped, so a model's names may be put in as they are ----

#define FERRULE_PRINTF __attribute__((format(printf, 2, 3)))

// Returns the call's error, if any, from the enclosing function.
#define FERRULE_TRY(call)                            \
    do {                                             \
        ferrule_status *ferrule_failure = (call);    \
        if (ferrule_failure) return ferrule_failure; \
    } while (0)

FERRULE_API ferrule_status *ferrule_status_create(ferrule_code code, const char *message);
FERRULE_API ferrule_status *ferrule_status_format(ferrule_code code, const char *format, ...) FERRULE_PRINTF
    __attribute__((returns_nonnull));
// Puts "context: " before the message. Takes `status` over, and passes NULL through.
FERRULE_API ferrule_status *ferrule_status_context(ferrule_status *status, const char *format, ...) FERRULE_PRINTF;
// Sends one line to the user's logger.
FERRULE_API void ferrule_log(ferrule_log_level level, const char *format, ...) FERRULE_PRINTF;
// A number that changes in the child of a fork, where a library's threads are gone and must not be joined.
FERRULE_API unsigned ferrule_fork_generation(void);

// ---- Reading a graph: nodes come in an order in which they can run ----

typedef struct ferrule_type {
    ferrule_kind kind;
    ferrule_dtype dtype;             // of a tensor, or of a map's keys; FERRULE_UNDEFINED if it is not known
    const struct ferrule_type *item; // of a sequence or an optional, or of a map's values
} ferrule_type;

typedef struct ferrule_string {
    const char *bytes;
    size_t length;
} ferrule_string;

typedef enum ferrule_attribute_kind {
    FERRULE_ATTRIBUTE_FLOAT = 0,
    FERRULE_ATTRIBUTE_INT = 1,
    FERRULE_ATTRIBUTE_STRING = 2,
    FERRULE_ATTRIBUTE_TENSOR = 3,
    FERRULE_ATTRIBUTE_GRAPH = 4,
    FERRULE_ATTRIBUTE_TYPE = 5,
    FERRULE_ATTRIBUTE_FLOATS = 6,
    FERRULE_ATTRIBUTE_INTS = 7,
    FERRULE_ATTRIBUTE_STRINGS = 8,
} ferrule_attribute_kind;

typedef struct ferrule_attribute {
    const char *name;
    ferrule_attribute_kind kind;
    size_t count; // 1 unless it is a list
    union {
        const float *floats;
        const int64_t *ints;
        const ferrule_string *strings; // each ends with a NUL
        const ferrule_weight *tensor;
        ferrule_graph *graph; // a body: the values that it captures are the last inputs of both it and its node
        const ferrule_type *type;
    };
} ferrule_attribute;

// The width of an element in an ONNX file: 4 for int4, and 0 for an unknown type. Not for strings.
FERRULE_API int ferrule_dtype_bits(ferrule_dtype dtype);

FERRULE_API const char *ferrule_graph_name(const ferrule_graph *graph);
FERRULE_API size_t ferrule_graph_node_count(const ferrule_graph *graph);
FERRULE_API const ferrule_node *ferrule_graph_node(const ferrule_graph *graph, size_t index);
FERRULE_API size_t ferrule_graph_input_count(const ferrule_graph *graph);
FERRULE_API const ferrule_edge *ferrule_graph_input(const ferrule_graph *graph, size_t index);
FERRULE_API size_t ferrule_graph_output_count(const ferrule_graph *graph);
FERRULE_API const ferrule_edge *ferrule_graph_output(const ferrule_graph *graph, size_t index);
// Every edge's id is below this.
FERRULE_API size_t ferrule_graph_edge_count(const ferrule_graph *graph);
FERRULE_API const ferrule_edge *ferrule_graph_edge(const ferrule_graph *graph, size_t id);

typedef enum ferrule_meaning {
    FERRULE_MEANING_SAME = 0,
    FERRULE_MEANING_UNKNOWN = 1, // that opset lacks the operator or this form of it, or Ferrule does not know it
    FERRULE_MEANING_CHANGED = 2, // the operator was redefined in between, so a runtime might silently differ
} ferrule_meaning;

FERRULE_API const char *ferrule_node_name(const ferrule_node *node);
FERRULE_API const char *ferrule_node_op(const ferrule_node *node);
FERRULE_API const char *ferrule_node_domain(const ferrule_node *node);
FERRULE_API int ferrule_node_opset(const ferrule_node *node);
// What the node would mean if it were written unchanged at another opset of its domain.
FERRULE_API ferrule_meaning ferrule_node_meaning_at(const ferrule_node *node, int opset);
FERRULE_API size_t ferrule_node_input_count(const ferrule_node *node);
FERRULE_API size_t ferrule_node_output_count(const ferrule_node *node);
// NULL for an input or output that is left out.
FERRULE_API const ferrule_edge *ferrule_node_input(const ferrule_node *node, size_t index);
FERRULE_API const ferrule_edge *ferrule_node_output(const ferrule_node *node, size_t index);
// The node's attributes, one at a time; NULL past the end.
FERRULE_API const ferrule_attribute *ferrule_node_attribute(const ferrule_node *node, size_t index);
// NULL if it is absent or of another kind.
FERRULE_API const ferrule_attribute *ferrule_node_find_attribute(const ferrule_node *node, const char *name,
                                                                 ferrule_attribute_kind kind);
FERRULE_API int64_t ferrule_node_int(const ferrule_node *node, const char *attribute, int64_t otherwise);
FERRULE_API float ferrule_node_float(const ferrule_node *node, const char *attribute, float otherwise);
FERRULE_API const char *ferrule_node_string(const ferrule_node *node, const char *attribute, const char *otherwise);
// NULL, with a count of 0, if the attribute is absent.
FERRULE_API const int64_t *ferrule_node_ints(const ferrule_node *node, const char *attribute, size_t *count);
FERRULE_API const float *ferrule_node_floats(const ferrule_node *node, const char *attribute, size_t *count);

FERRULE_API size_t ferrule_edge_id(const ferrule_edge *edge);
FERRULE_API const char *ferrule_edge_name(const ferrule_edge *edge);
// NULL for an input of the graph or a constant.
FERRULE_API const ferrule_node *ferrule_edge_producer(const ferrule_edge *edge);
// The nodes that read the edge, in the graph's order and once for each input that it feeds; NULL past the end.
FERRULE_API const ferrule_node *ferrule_edge_reader(const ferrule_edge *edge, size_t index);
FERRULE_API bool ferrule_edge_is_output(const ferrule_edge *edge);
FERRULE_API const ferrule_type *ferrule_edge_type(const ferrule_edge *edge);
FERRULE_API ferrule_kind ferrule_edge_kind(const ferrule_edge *edge);
FERRULE_API ferrule_dtype ferrule_edge_dtype(const ferrule_edge *edge);
// Exact in a graph specialised for a signature. Elsewhere these are hints, with -1 for unknown.
FERRULE_API int ferrule_edge_rank(const ferrule_edge *edge);
FERRULE_API const int64_t *ferrule_edge_dims(const ferrule_edge *edge);
FERRULE_API bool ferrule_edge_is_constant(const ferrule_edge *edge);
// A constant's value, which the caller releases and must not change.
FERRULE_API ferrule_status *ferrule_edge_constant(const ferrule_edge *edge, ferrule_value **value);
// NULL unless the edge, which may be NULL, is a constant.
FERRULE_API const ferrule_weight *ferrule_edge_weight(const ferrule_edge *edge);

FERRULE_API ferrule_dtype ferrule_weight_dtype(const ferrule_weight *weight);
FERRULE_API size_t ferrule_weight_count(const ferrule_weight *weight);
// Copies `count` numbers out, starting at element `first`, without making the whole weight resident.
FERRULE_API ferrule_status *ferrule_weight_read(const ferrule_weight *weight, int64_t first, int64_t count,
                                                void *elements);
// The whole tensor, which the caller must not change, and releases while the weight's graph still lives.
FERRULE_API ferrule_status *ferrule_weight_load(const ferrule_weight *weight, ferrule_value **value);

// ---- Converters ----

#define FERRULE_BIT(n) (UINT64_C(1) << (n))

// Declares the cases of some operators that a backend handles. A member left zero means no restriction.
// Two converters of one backend and priority may not both match a node, unless one of them has a `check`.
typedef struct ferrule_converter {
    size_t size;
    const char *ops;    // separated by spaces; "*" is every operator of the domain. Naming a composite keeps it whole
    const char *domain; // NULL is ONNX's own, and "*" is any
    int min_opset, max_opset;
    const char *min_version, *max_version; // of the backend's library, such as "2025.1"; both inclusive
    uint64_t dtypes;                       // FERRULE_BIT of each type that the first input may have
    uint64_t ranks;                        // FERRULE_BIT of each rank that it may have
    uint64_t dynamic_dims;                 // FERRULE_BIT of each number of dynamic dimensions that it may have
    uint64_t constant_inputs;              // FERRULE_BIT of each input that, if present, must be constant
    int priority;                          // the highest that matches wins; built-in converters have 0
    // NULL to accept, or a reason that outlives the session. Called with hints for shapes when the model is
    // partitioned, and again just before conversion.
    const char *(*check)(const ferrule_device *device, const ferrule_node *node);
    // Adds the node to what `compile` is building. See ferrule_job_convert.
    ferrule_status *(*convert)(void *builder, const ferrule_node *node);
} ferrule_converter;

// ---- Custom operators ----

typedef struct ferrule_shape {
    int rank;
    int64_t dims[FERRULE_MAX_RANK];
} ferrule_shape;

// A dense row-major tensor that does not own its elements.
typedef struct ferrule_view {
    ferrule_dtype dtype;
    ferrule_shape shape;
    void *data;
} ferrule_view;

// The rules of an operator on tensors that Ferrule does not know. With them a backend that compiles for exact shapes
// can take it, and types and shapes flow past it. Ferrule never folds it, or merges two that look alike. It has at most
// 32 inputs and 32 outputs, and no body. Rules for an operator that Ferrule knows are ignored.
typedef struct ferrule_operator {
    size_t size;
    const char *domain, *name; // a NULL domain is ONNX's own
    int inputs;                // this many must be present
    int optional_inputs;       // that may follow
    int outputs;               // the most that it has; 0 means 1
    uint32_t shape_inputs;     // FERRULE_BIT of each input whose elements decide the outputs' shapes
    // Checks the node's attributes and its inputs' types, and sets its outputs' types, which start as the first
    // input's. May be NULL.
    ferrule_status *(*types)(const ferrule_node *node, ferrule_dtype *outputs);
    // Checks the inputs' shapes, which are exact, and sets those of the outputs. An input that is left out is NULL, and
    // only `shape_inputs` are sure to have data.
    ferrule_status *(*shapes)(const ferrule_node *node, const ferrule_view *const *inputs, ferrule_view *outputs);
} ferrule_operator;

// ---- Backends ----

enum ferrule_backend_flags {
    // One engine serves every shape. `compile` gets the segment as it is, not specialised for a signature.
    FERRULE_BACKEND_ANY_SHAPE = 1 << 0,
    // Sequences, maps, optionals and strings may be inputs, outputs and inner values of its segments.
    FERRULE_BACKEND_ALL_VALUES = 1 << 1,
    // It has a quick form of compilation (see ferrule_job_is_quick), and so can be a stand-in. It must then be
    // able to run any of Ferrule's operators on tensors of numbers, with or without a converter.
    FERRULE_BACKEND_QUICK_PLANS = 1 << 2,
    // With ANY_SHAPE, for a compiler that gains from knowing its inputs. What the job's graph says of its inputs is
    // then a promise and not a hint: their types are known, and a rank or size that is not -1 holds in every run.
    // Inputs that break the promise get another engine.
    FERRULE_BACKEND_RANGES = 1 << 3,
    // With RANGES: the rank of every input tensor is promised too, so inputs of another rank get another engine.
    FERRULE_BACKEND_FIXED_RANKS = 1 << 4,
    // Its library does not notice sizes that do not fit together, so Ferrule checks them before each run.
    FERRULE_BACKEND_CHECK_SHAPES = 1 << 5,
    // Under the option flush_subnormals, `run` is entered with the processor flushing subnormal numbers to zero.
    FERRULE_BACKEND_FLUSHES_SUBNORMALS = 1 << 6,
    // Its engines are plans over kernels that they share. Once a segment has one engine, a new signature is planned on
    // arrival by a quick job, which must fail rather than compile a kernel.
    FERRULE_BACKEND_REPLANS = 1 << 7,
};

// Only `name`, `converters`, `compile` and `run` are needed. Every entry may be called from any thread, and
// `run` from many at once on one engine. `prepare`, `compile` and `run` are entered in the standard floating-point
// mode, and the caller's mode is put back afterwards.
typedef struct ferrule_backend {
    size_t size;
    int abi; // FERRULE_BACKEND_ABI
    const char *name;
    unsigned flags;
    const ferrule_converter *const *converters; // ends with NULL

    // Loads the backend's library and names its devices, or says why it is unavailable. Only the settings of
    // `device` may be read. The default is one device, named as the backend is.
    ferrule_status *(*list_devices)(const ferrule_device *device, ferrule_device_list *list);
    // Sets up what a session needs on a device; ferrule_device_state gives it back.
    ferrule_status *(*open)(const ferrule_device *device, void **state);
    void (*close)(void *state);
    // Called for each segment, after `rewrites` and before any `compile`, to read it. An error sends the segment to the
    // next backend. It may be called again, as when a segment is verified or dumped.
    ferrule_status *(*prepare)(const ferrule_device *device, ferrule_graph *segment);
    // The job's graph lives as long as the engine does.
    ferrule_status *(*compile)(const ferrule_device *device, ferrule_job *job, void **engine);
    ferrule_status *(*run)(void *engine, ferrule_run *run);
    void (*release)(void *engine);
    // Gives the engine as a uint8 tensor, which a later job may offer as ferrule_job_blob.
    ferrule_status *(*save)(void *engine, ferrule_value **blob);

    // The shared rewrites that it wants, by name and separated by spaces. Ferrule applies them to each segment in an
    // order of its own. The backend must convert the operators that they emit.
    const char *rewrites;
    const ferrule_operator *const *operators; // custom operators; NULL, or ends with NULL
} ferrule_backend;

// `suffix` is what follows "backend:" in the device's name, or NULL for the backend's name alone. The first
// device is the default.
FERRULE_API ferrule_status *ferrule_device_list_add(ferrule_device_list *list, const char *suffix,
                                                    const char *description);
// The version of the backend's library, which converters' declarations and cache keys are held against.
FERRULE_API ferrule_status *ferrule_device_list_set_version(ferrule_device_list *list, const char *version);

FERRULE_API void *ferrule_device_state(const ferrule_device *device);
// "cuda:1", for messages.
FERRULE_API const char *ferrule_device_name(const ferrule_device *device);
// The version of ONNX's own domain that the session's model imports; 0 if there is no model.
FERRULE_API int ferrule_device_model_opset(const ferrule_device *device);
FERRULE_API const char *ferrule_device_suffix(const ferrule_device *device);
FERRULE_API int ferrule_device_threads(const ferrule_device *device);
// "f32", unless the user lowered it.
FERRULE_API const char *ferrule_device_precision(const ferrule_device *device);
// Whether the option flush_subnormals is on.
FERRULE_API bool ferrule_device_flushes_subnormals(const ferrule_device *device);
// False if the user turned the disk cache off, in which case weights must not be put in temporary files either.
FERRULE_API bool ferrule_device_may_use_disk(const ferrule_device *device);
// The options named "BACKEND.NAME", without the prefix, one at a time. Returns false past the end.
FERRULE_API bool ferrule_device_setting(const ferrule_device *device, size_t index, const char **name,
                                        const char **value);

FERRULE_API const ferrule_graph *ferrule_job_graph(const ferrule_job *job);
// True if a request is waiting and the engine may be used only once.
FERRULE_API bool ferrule_job_is_quick(const ferrule_job *job);
// Checks each node against its converter's declaration again, then calls the converter with `builder`.
FERRULE_API ferrule_status *ferrule_job_convert(const ferrule_job *job, void *builder);
// The range of shapes of an input that the engine must serve. Returns its rank, or -1 if there is no profile.
FERRULE_API int ferrule_job_range(const ferrule_job *job, size_t input, const int64_t **min, const int64_t **opt,
                                  const int64_t **max);
// What `save` gave for the same segment, options and versions; NULL if nothing. Valid during `compile`.
FERRULE_API const void *ferrule_job_blob(const ferrule_job *job, size_t *size);
// Reports the memory that the engine holds.
FERRULE_API void ferrule_job_set_bytes(ferrule_job *job, size_t bytes);

// Writes a prepared weight into `bytes`, which starts zeroed. What it writes must hold no pointers.
typedef ferrule_status *(*ferrule_fill_fn)(const void *context, void *bytes);

// Something that a backend derives from weights alone, such as a matrix packed for its GEMM kernel.
typedef struct ferrule_recipe {
    size_t size;
    const ferrule_weight *const *sources;
    size_t source_count;
    const void *parameters; // bytes that name everything else that the result depends on
    size_t parameter_bytes;
    size_t result_bytes;
    ferrule_fill_fn fill;
    const void *context;
} ferrule_recipe;

// Gives the result, aligned to 64 bytes, for as long as the engine lives. A session's engines share it, and the disk
// cache and bundles store it, so `fill` is called only if none of them has it.
FERRULE_API ferrule_status *ferrule_job_prepare_weight(ferrule_job *job, const ferrule_recipe *recipe,
                                                       const void **bytes);

// Inputs and outputs are numbered as the graph's are.
FERRULE_API ferrule_value *ferrule_run_input(const ferrule_run *run, size_t index);
// Reports an output's shape, and gives the memory to write it to.
FERRULE_API ferrule_status *ferrule_run_output(ferrule_run *run, size_t index, ferrule_dtype dtype, const int64_t *dims,
                                               size_t rank, void **data);
// Or hands over a finished value, with the caller's reference to it.
FERRULE_API void ferrule_run_set_output(ferrule_run *run, size_t index, ferrule_value *value);
// As ferrule_tensor_wrap, for a result whose memory nothing else refers to. It can reach the user without a copy.
FERRULE_API ferrule_status *ferrule_tensor_adopt(ferrule_dtype dtype, const int64_t *dims, size_t rank, void *data,
                                                 size_t bytes, void (*release)(void *context), void *context,
                                                 ferrule_value **tensor);
// Memory for this run alone, aligned to 64 bytes. A second call replaces the first one's.
FERRULE_API ferrule_status *ferrule_run_scratch(ferrule_run *run, size_t bytes, void **data);
// An error if the run should stop. Long runs ask now and then, and return what they get.
FERRULE_API ferrule_status *ferrule_run_check(const ferrule_run *run);
// Whether anything can stop this run: a request that may be cancelled, or a deadline.
FERRULE_API bool ferrule_run_can_stop(const ferrule_run *run);
// For a library call that blocks. Calls `work` on this thread. If the run should stop meanwhile, another thread calls
// `interrupt`, which must not block, every few milliseconds until `work` returns. A failure of `work` is then replaced
// by the reason to stop.
FERRULE_API ferrule_status *ferrule_run_interruptible(const ferrule_run *run, ferrule_status *(*work)(void *context),
                                                      void (*interrupt)(void *context), void *context);
// Starts timing a step, and returns true, if the request is traced. A run with no steps is traced as a single one.
FERRULE_API bool ferrule_run_begin_step(ferrule_run *run);
// Adds the step to the trace, if there is one. The strings are copied.
FERRULE_API ferrule_status *ferrule_run_end_step(ferrule_run *run, const char *name, const char *kind, double flops,
                                                 double bytes);

// ---- Device memory, streams and events ----
//
// A backend whose device has its own memory gives Ferrule a driver. Ferrule then keeps tensors on the device between
// segments, pools memory and streams, and orders the work of different streams. In the child of a fork it calls no
// entry of the driver, and neither `compile` nor `run`.

typedef struct ferrule_stream ferrule_stream; // the driver's: work that runs in the order in which it was queued
typedef struct ferrule_event ferrule_event;   // the driver's: a point in a stream

typedef struct ferrule_address {
    void *memory;  // as the driver's `allocate` gave it: a pointer or a handle
    size_t offset; // in bytes
} ferrule_address;

// Any thread may call any entry, but a stream is used by one thread at a time. Nothing is freed while queued work uses
// it. No size is 0.
typedef struct ferrule_driver {
    size_t size;
    // Called when the session and every tensor on the device are gone, which may be after the backend's `close`.
    void (*close)(void *context);
    // A lack of memory must be FERRULE_OUT_OF_MEMORY, so that Ferrule frees what it has pooled and tries again.
    ferrule_status *(*allocate)(void *context, size_t bytes, void **memory);
    void (*free)(void *context, void *memory);

    ferrule_status *(*create_stream)(void *context, ferrule_stream **stream);
    void (*destroy_stream)(ferrule_stream *stream);
    // These queue a copy. The host's memory is not pinned, and is left alone until the copy is known to be over.
    ferrule_status *(*upload)(ferrule_stream *stream, ferrule_address target, const void *source, size_t bytes);
    ferrule_status *(*download)(ferrule_stream *stream, void *target, ferrule_address source, size_t bytes);
    ferrule_status *(*copy)(ferrule_stream *stream, ferrule_address target, ferrule_address source, size_t bytes);
    // Waits for all that was queued. It is called after a failure too.
    ferrule_status *(*synchronize)(ferrule_stream *stream);

    // The rest may be NULL. Without these five, every run waits for the device.
    ferrule_status *(*record_event)(ferrule_stream *stream, ferrule_event **event);
    // Makes the stream's later work wait for the event, without blocking the host. The event may then be freed.
    ferrule_status *(*wait_for_event)(ferrule_stream *stream, ferrule_event *event);
    // Blocks until the work before the event is over. It fails if any work since the stream's previous event did.
    ferrule_status *(*synchronize_event)(void *context, ferrule_event *event);
    // Whether `synchronize_event` would return at once.
    bool (*query_event)(void *context, ferrule_event *event);
    void (*free_event)(void *context, ferrule_event *event);

    // Wraps what the user gave to ferrule_request_set_stream, for events alone. `destroy_stream` frees only the
    // wrapper.
    ferrule_status *(*wrap_stream)(void *context, void *native, ferrule_stream **stream);
    // Checks that memory which the user wraps is this device's.
    ferrule_status *(*check_memory)(void *context, void *memory, size_t bytes);
    // Waits for the device's default stream, on which the user may have queued work on a tensor that both sides hold.
    ferrule_status *(*synchronize_user)(void *context);
    // Tells a driver whose buffers are typed which tensor the memory is about to hold. Such memory is never pooled.
    ferrule_status *(*init_tensor)(void *context, void *memory, const ferrule_value *tensor);
} ferrule_driver;

// For the backend's `open`. Takes `context` over, whether or not it succeeds. Devices that give the same `domain` can
// use each other's memory; it may be NULL. `max_bytes` is the most that one allocation can have.
FERRULE_API ferrule_status *ferrule_device_set_driver(const ferrule_device *device, const ferrule_driver *driver,
                                                      void *context, const void *domain, size_t max_bytes);
// Its memory is NULL for a tensor on the host, and for an empty one.
FERRULE_API ferrule_address ferrule_tensor_address(const ferrule_value *tensor);
// A new reference to the recipe's result in device memory, as a uint8 tensor; or, if it has no `fill`, to its one
// source as that is. It is uploaded once for all of a session's engines, unless it has no source or one that was folded
// from a signature.
FERRULE_API ferrule_status *ferrule_job_upload_weight(ferrule_job *job, const ferrule_recipe *recipe,
                                                      ferrule_value **tensor);

// The stream on which `run` queues its work. It already waits for whatever is still writing the inputs. `run` need not
// wait for it, unless it must read back something of its own, such as an error that a kernel reports.
FERRULE_API ferrule_stream *ferrule_run_stream(const ferrule_run *run);
// Device memory that belongs to the run's stream, and mostly keeps its address from one run to the next. It may be
// asked for once in a run.
FERRULE_API ferrule_status *ferrule_run_device_scratch(ferrule_run *run, size_t bytes, void **memory);
// Queues a copy of an input, which is on the host or on this device. One on the device may also be read where it is.
FERRULE_API ferrule_status *ferrule_run_read_input(ferrule_run *run, size_t index, ferrule_address target);
// Reports an output's shape, and queues a copy of its elements to where they are wanted, on the host or the device.
FERRULE_API ferrule_status *ferrule_run_write_output(ferrule_run *run, size_t index, ferrule_dtype dtype,
                                                     const int64_t *dims, size_t rank, ferrule_address source);
// Or reports its shape, and gives the device memory to write it to.
FERRULE_API ferrule_status *ferrule_run_device_output(ferrule_run *run, size_t index, ferrule_dtype dtype,
                                                      const int64_t *dims, size_t rank, ferrule_address *target);

// ---- Plug-ins ----

FERRULE_API ferrule_status *ferrule_runtime_add_backend(ferrule_runtime *runtime, const ferrule_backend *backend);
// Adds a converter to a backend that is already there. What is registered must outlive the runtime.
FERRULE_API ferrule_status *ferrule_runtime_add_converter(ferrule_runtime *runtime, const char *backend,
                                                          const ferrule_converter *converter);
// Defined by the plug-in, to register what it has.
FERRULE_API ferrule_status *ferrule_plugin_init(ferrule_runtime *runtime);

#ifdef __cplusplus
}
#endif
#endif
