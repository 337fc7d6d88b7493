// The extension module ferrule._native. Every function here needs the GIL, and reports failure as Python's own do.
#ifndef FR_PYTHON_NATIVE_H
#define FR_PYTHON_NATIVE_H

#include <Python.h>

#include "ferrule/generate.h"
#include "ferrule/host.h"
#include "ferrule/model.h"
#include "ferrule/precision.h"

#define NATIVE_MAX_RANK 64 // NumPy's own limit
#define NATIVE_METHOD(function) ((PyCFunction)(void (*)(void))(function))

// Runs a call into the library with the GIL released.
#define WITHOUT_GIL(statement)                             \
    do {                                                   \
        PyThreadState *saved_thread = PyEval_SaveThread(); \
        statement;                                         \
        PyEval_RestoreThread(saved_thread);                \
    } while (0)

// ---- module.c ----

// Calls a function of the module ferrule.`module` with what Py_BuildValue makes of `format`, which is a tuple's.
PyObject *native_call(const char *module, const char *function, const char *format, ...);
// Ends a call into the library: passes its log lines on, and raises and frees `status` if it is an error.
bool native_check(ferrule_status *status);
PyObject *native_none(ferrule_status *status);
// Takes over `text`, which may be NULL.
PyObject *native_text(ferrule_status *status, char *text);
PyObject *native_decode(const char *text);
// An input's or an output's. Bytes that are not UTF-8 become lone surrogates, which native_name turns back.
PyObject *native_decode_name(const char *name);
// The UTF-8 of a str with no NUL in it, which lives as long as the str.
const char *native_name(PyObject *name);
// `pairs` is a list of (name, value), as bytes.
ferrule_options *native_options(PyObject *pairs);
// The tail of a tp_dealloc.
void native_free_object(PyObject *object);

// ---- log.c ----

void native_log_start(ferrule_log_level level);
// Hands queued lines to `logging`. It costs one load when there are none, and leaves a pending exception alone.
void native_log_flush(void);

// ---- interrupt.c ----

// Lets any thread stop a run on another, even one that is about to begin. A zeroed struct has not been pulled.
typedef struct native_brake {
    bool pulled;
    _Atomic pid_t running_in; // the process, from just before a run until it is over
} native_brake;

// A call that is expected to take less than this is left to finish, which saves the system calls of hearing Ctrl-C.
#define NATIVE_QUICK_SECONDS 0.1

double native_seconds_now(void);
// Only the main thread hears Ctrl-C.
bool native_can_interrupt(void);
// Calls `run`, with the GIL already released. If Ctrl-C comes meanwhile, its handler calls `cancel` and sets `heard`.
ferrule_status *native_hear_ctrl_c(ferrule_status *(*run)(void *context), void (*cancel)(void *context), void *context,
                                   bool *heard);
// Runs a request on this thread, unless `brake` has been pulled.
bool native_run_request(ferrule_request *request, native_brake *brake, bool hears_ctrl_c);
// Cancels the request's run, and refuses its later ones.
void native_pull_brake(ferrule_request *request, native_brake *brake);

// ---- array.c: NumPy arrays in and out ----

bool native_array_init(void);
// Has arrays of `numpy_dtype` go in, and tensors of `dtype` come out, with no conversion.
bool native_array_register(ferrule_dtype dtype, PyObject *numpy_dtype);
// The element type of an array that the library can read as it is, or FERRULE_STRING for an array of objects.
// FERRULE_UNDEFINED for anything else.
ferrule_dtype native_array_dtype(PyObject *object);
// A tensor over the object's memory, which `view` holds until the caller releases it. Returns 1 on success, -1 on
// failure, and 0 if the memory is not dense, row-major and aligned.
int native_array_wrap(PyObject *object, ferrule_dtype dtype, Py_buffer *view, ferrule_value **tensor);
// A writable array over a tensor of numbers, which `owner` keeps alive. For strings, an array of NULL objects.
PyObject *native_array_create(ferrule_value *tensor, PyObject *owner);

// ---- strings.c ----

// Copies an array of objects. Returns 1 on success, -1 on failure, and 0 if the array is not dense and row-major or
// holds anything but bytes and str that is valid Unicode.
int native_strings_copy(PyObject *array, ferrule_value **tensor);
PyObject *native_strings_to_python(ferrule_value *tensor);

// ---- value.c ----

// The library's values never own Python's memory, because they are released on threads that do not hold the GIL.
// So whoever hands `value` to the library keeps this object until the run is over.
typedef struct native_value {
    PyObject ob_base;
    ferrule_value *value;
    Py_buffer view;  // of a tensor over an array
    PyObject *items; // of a container; or the DLPack capsule of a borrowed tensor
} native_value;

extern PyType_Spec native_value_spec;
extern PyTypeObject *native_value_type;
extern PyMethodDef native_value_functions[];

// Takes over the reference to `value`, even when it fails.
native_value *native_value_create(ferrule_value *value);
// The value inside a Value object.
ferrule_value *native_value_of(PyObject *object);
// A list.
PyObject *native_tensor_shape(const ferrule_value *tensor);
// An array, DeviceTensor, list, dict or None. Takes over the reference to `value`.
PyObject *native_value_to_python(ferrule_value *value);

// The keys of the last map that became a dict. The next map uses them again if it has the same tensor of keys, as
// those of a ZipMap do. It starts zeroed.
typedef struct native_map_keys {
    const ferrule_value *tensor;
    PyObject *list, *blank; // the keys, and a dict from them to None
} native_map_keys;

PyObject *native_map_to_python(const ferrule_value *map, native_map_keys *last);
void native_map_keys_clear(native_map_keys *last);

// ---- digest.c and digest_avx2.c ----

PyObject *native_digest(PyObject *module, PyObject *args);
// This one does not need the GIL.
uint64_t native_hash_avx2(const void *bytes, size_t size, uint64_t seed);

// ---- device.c ----

extern PyMethodDef native_device_functions[];

// ---- host.c ----

extern PyMethodDef native_host_functions[];
// A converter for PyArg_ParseTuple.
int native_host_graph(PyObject *capsule, ferrule_host_graph **graph);

// ---- session.c, run.c and request.c ----

#define NATIVE_QUICK_SETS 16

// For one set of outputs, inputs of fewer than `size` elements have run too quickly to need interrupting.
typedef struct native_quick_runs {
    Py_hash_t outputs;
    size_t size;
} native_quick_runs;

typedef struct native_session {
    PyObject ob_base;
    ferrule_session *session;
    PyObject *lender; // the Generator that owns `session`, or NULL if this does
    bool only_tensor_inputs;
    bool has_loop;
    bool is_profiled;                           // so every run goes through Python's `_complete`
    native_quick_runs quick[NATIVE_QUICK_SETS]; // by the hash of the outputs' names
    size_t runs;                                // under way, counting each Request as one
} native_session;

extern PyType_Spec native_session_spec, native_request_spec;
extern PyTypeObject *native_session_type, *native_request_type;

// The open session of a Session object.
ferrule_session *native_session_of(PyObject *self);
// Puts `session` in a Session object that has none yet. Without a `lender`, it takes `session` over even if it fails.
bool native_session_adopt(PyObject *self, ferrule_session *session, PyObject *lender);
PyObject *native_session_run(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *native_session_run_into(PyObject *self, PyObject *const *args, Py_ssize_t count);
ferrule_request *native_request_of(PyObject *self);
native_brake *native_brake_of(PyObject *self);
PyObject *native_session_verify(PyObject *self, PyObject *args);
// Converts a feed as `run` does, and gives it to the calibrator.
bool native_session_add_sample(PyObject *self, PyObject *feed, ferrule_calibrator *calibrator);

// ---- overrides.c ----

// Converts a tuple of (kind, name as bytes, Value or None, size). The result borrows from it, and is for PyMem_Free.
ferrule_override *native_overrides(PyObject *tuple, size_t *count);

// ---- build.c: methods of Session ----

PyObject *native_session_build(PyObject *self, PyObject *args);
PyObject *native_session_takes_calibration(PyObject *self, PyObject *args);
PyObject *native_session_calibrate(PyObject *self, PyObject *args);

// ---- generator.c and sequence.c ----

typedef struct native_generator {
    PyObject ob_base;
    ferrule_generator *generator;
    size_t quick_count; // calls that read fewer tokens than this have been too quick to need interrupting
    size_t calls;       // under way
} native_generator;

extern PyType_Spec native_generator_spec, native_sequence_spec;
extern PyTypeObject *native_sequence_type;

// Takes over `sequence`, even when it fails. It and its forks keep `inputs` alive.
PyObject *native_sequence_create(PyObject *generator, ferrule_token_sequence *sequence, PyObject *inputs);
PyObject *native_token_list(const int64_t *tokens, size_t count);
// Methods of Generator.
PyObject *native_batch_next(PyObject *generator, PyObject *args);
PyObject *native_batch_append(PyObject *generator, PyObject *args);

#endif
