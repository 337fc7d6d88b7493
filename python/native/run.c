// Session.run. With a dict of ordinary arrays it calls no Python code, and allocates only its tensors and results.
#include "native.h"

#include <string.h>

#define INLINE_COUNT 16

// What keeps an input alive while the GIL is released and other threads may change the feed.
typedef struct input_owner {
    PyObject *name;
    PyObject *converted; // a Value, or NULL if the tensor lies over `view` or is a copy of strings
    Py_buffer view;
} input_owner;

typedef struct run_inputs {
    size_t count;
    const char **names;
    ferrule_value **values;
    input_owner *owners;
    const char *inline_names[INLINE_COUNT];
    ferrule_value *inline_values[INLINE_COUNT];
    input_owner inline_owners[INLINE_COUNT];
} run_inputs;

typedef struct run_outputs {
    size_t count;
    PyObject *name_tuple; // NULL for all outputs
    PyObject *places;     // NULL, or a tuple with the Value that each output is written into, or None
    const char **names;
    ferrule_value **values;
    const char *inline_names[INLINE_COUNT];
    ferrule_value *inline_values[INLINE_COUNT];
} run_outputs;

static void *reserve(void *inline_items, size_t count, size_t item_size) {
    if (count <= INLINE_COUNT) return inline_items;
    void *items = PyMem_Calloc(count, item_size);
    return items ? items : PyErr_NoMemory();
}

static void unreserve(void *items, const void *inline_items) {
    if (items != inline_items) PyMem_Free(items);
}

static bool take_value(PyObject *self, PyObject *object, input_owner *owner, ferrule_value **value) {
    ferrule_dtype dtype = ((native_session *)self)->only_tensor_inputs ? native_array_dtype(object) : FERRULE_UNDEFINED;
    int wrapped = 0;
    if (dtype == FERRULE_STRING)
        wrapped = native_strings_copy(object, value);
    else if (dtype)
        wrapped = native_array_wrap(object, dtype, &owner->view, value);
    if (wrapped) return wrapped > 0;
    owner->converted = PyObject_CallMethod(self, "_convert_input", "OO", owner->name, object);
    if (owner->converted == Py_None) return true; // it is left out
    *value = owner->converted ? native_value_of(owner->converted) : NULL;
    return *value != NULL;
}

static bool take_inputs_from_dict(PyObject *self, PyObject *feed, run_inputs *inputs) {
    size_t capacity = (size_t)PyDict_Size(feed);
    inputs->names = reserve(inputs->inline_names, capacity, sizeof *inputs->names);
    inputs->values = reserve(inputs->inline_values, capacity, sizeof *inputs->values);
    inputs->owners = reserve(inputs->inline_owners, capacity, sizeof *inputs->owners);
    bool ok = inputs->names && inputs->values && inputs->owners;
    PyObject *name, *object;
    Py_ssize_t position = 0;
    while (ok && inputs->count < capacity && PyDict_Next(feed, &position, &name, &object)) {
        size_t index = inputs->count++;
        input_owner *owner = &inputs->owners[index];
        owner->name = Py_NewRef(name);
        owner->converted = owner->view.obj = NULL;
        inputs->values[index] = NULL;
        Py_INCREF(object);
        inputs->names[index] = native_name(name);
        ok = inputs->names[index] && take_value(self, object, owner, &inputs->values[index]);
        Py_DECREF(object);
        if (owner->converted != Py_None) continue;
        Py_DECREF(owner->converted);
        Py_DECREF(owner->name);
        inputs->count--;
    }
    return ok;
}

// The caller frees `inputs` whether or not this succeeds.
static bool take_inputs(PyObject *self, PyObject *feed, run_inputs *inputs) {
    inputs->count = 0;
    inputs->names = NULL;
    inputs->values = NULL;
    inputs->owners = NULL;
    PyObject *dict = PyDict_CheckExact(feed) ? Py_NewRef(feed) : native_call("_values", "feed_dict", "(O)", feed);
    bool ok = dict && take_inputs_from_dict(self, dict, inputs);
    Py_XDECREF(dict);
    return ok;
}

static void free_inputs(run_inputs *inputs) {
    for (size_t i = 0; i < inputs->count; i++) {
        input_owner *owner = &inputs->owners[i];
        if (!owner->converted) ferrule_value_release(inputs->values[i]);
        PyBuffer_Release(&owner->view);
        Py_XDECREF(owner->converted);
        Py_DECREF(owner->name);
    }
    unreserve(inputs->names, inputs->inline_names);
    unreserve(inputs->values, inputs->inline_values);
    unreserve(inputs->owners, inputs->inline_owners);
}

// None, like an empty list, asks for every output. The caller frees `outputs` whether or not this succeeds.
static bool choose_outputs(const ferrule_session *session, PyObject *names, run_outputs *outputs) {
    outputs->name_tuple = outputs->places = NULL;
    outputs->names = NULL;
    outputs->values = NULL;
    if (names != Py_None) {
        outputs->name_tuple =
            PyList_Check(names) ? PyList_AsTuple(names) : native_call("_values", "output_names", "(O)", names);
        if (!outputs->name_tuple) return false;
        if (PyTuple_Size(outputs->name_tuple) == 0) Py_CLEAR(outputs->name_tuple);
    }
    PyObject *tuple = outputs->name_tuple;
    outputs->count = tuple ? (size_t)PyTuple_Size(tuple) : ferrule_session_output_count(session);
    outputs->values = reserve(outputs->inline_values, outputs->count, sizeof *outputs->values);
    if (!outputs->values) return false;
    memset(outputs->values, 0, outputs->count * sizeof *outputs->values);
    if (!tuple) return true;
    outputs->names = reserve(outputs->inline_names, outputs->count, sizeof *outputs->names);
    if (!outputs->names) return false;
    for (size_t i = 0; i < outputs->count; i++) {
        outputs->names[i] = native_name(PyTuple_GetItem(tuple, (Py_ssize_t)i));
        if (!outputs->names[i]) return false;
    }
    return true;
}

static void free_outputs(run_outputs *outputs) {
    Py_XDECREF(outputs->name_tuple);
    unreserve(outputs->names, outputs->inline_names);
    unreserve(outputs->values, outputs->inline_values);
}

static bool has_place(const run_outputs *outputs, size_t index) {
    return outputs->places && PyTuple_GetItem(outputs->places, (Py_ssize_t)index) != Py_None;
}

static bool set_places(PyObject *places, run_outputs *outputs) {
    if (!places) return true;
    if (!PyTuple_Check(places) || !outputs->names || (size_t)PyTuple_Size(places) != outputs->count) {
        PyErr_SetString(PyExc_TypeError, "expected a tuple with a place for each named output");
        return false;
    }
    outputs->places = places;
    for (size_t i = 0; i < outputs->count; i++) {
        if (!has_place(outputs, i)) continue;
        outputs->values[i] = native_value_of(PyTuple_GetItem(places, (Py_ssize_t)i));
        if (!outputs->values[i]) return false;
    }
    return true;
}

// Takes over the new values. An output that was written into its place is None.
static PyObject *outputs_to_python(const run_outputs *outputs) {
    PyObject *list = PyList_New((Py_ssize_t)outputs->count);
    for (size_t i = 0; i < outputs->count; i++) {
        if (!list) {
            if (!has_place(outputs, i)) ferrule_value_release(outputs->values[i]);
            continue;
        }
        PyObject *item = has_place(outputs, i) ? Py_NewRef(Py_None) : native_value_to_python(outputs->values[i]);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) Py_CLEAR(list);
    }
    return list;
}

static bool run_plainly(ferrule_session *session, const run_inputs *inputs, run_outputs *outputs) {
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_session_run(session, inputs->names, inputs->values, inputs->count, outputs->names,
                                             outputs->values, outputs->count));
    return native_check(status);
}

static bool fill_request(ferrule_request *request, const run_inputs *inputs, const run_outputs *outputs) {
    bool ok = true;
    for (size_t i = 0; ok && i < inputs->count; i++)
        ok = native_check(ferrule_request_set_input(request, inputs->names[i], inputs->values[i]));
    for (size_t i = 0; ok && i < outputs->count; i++) {
        if (has_place(outputs, i))
            ok = native_check(ferrule_request_set_output(request, outputs->names[i], outputs->values[i]));
    }
    return ok && native_check(ferrule_request_select_outputs(request, outputs->names, outputs->count));
}

static bool take_results(const ferrule_session *session, ferrule_request *request, run_outputs *outputs) {
    bool ok = true;
    for (size_t i = 0; ok && i < outputs->count; i++) {
        const char *name = outputs->names ? outputs->names[i] : ferrule_session_output(session, i)->name;
        ok = has_place(outputs, i) || native_check(ferrule_request_output(request, name, &outputs->values[i]));
    }
    for (size_t i = 0; !ok && i < outputs->count; i++) {
        if (!has_place(outputs, i)) ferrule_value_release(outputs->values[i]);
    }
    return ok;
}

static bool run_as_request(ferrule_session *session, const run_inputs *inputs, run_outputs *outputs) {
    ferrule_request *request = NULL;
    bool ok = native_check(ferrule_request_create(session, &request)) && fill_request(request, inputs, outputs) &&
              native_run_request(request, &(native_brake){0}, true) && take_results(session, request, outputs);
    ferrule_request_release(request);
    return ok;
}

// `key` keeps the interned name.
static PyObject *attribute_of(PyObject *object, const char *name, PyObject **key) {
    if (!*key) *key = PyUnicode_InternFromString(name);
    return *key ? PyObject_GetAttr(object, *key) : NULL;
}

// Whether they are RunOptions that do not refuse new runs.
static bool lets_run(PyObject *run_options) {
    static PyObject *key;
    PyObject *refuses = attribute_of(run_options, "_refuses_runs", &key);
    if (!refuses) PyErr_Clear();
    Py_XDECREF(refuses);
    return refuses == Py_False;
}

// Runs a Request while it is among those that setting `terminate` cancels. The GIL keeps that from coming between the
// caller's check of the options and this.
static bool run_until_terminated(PyObject *request, PyObject *run_options, bool hears_ctrl_c) {
    static PyObject *key;
    PyObject *watched = attribute_of(run_options, "_requests", &key);
    bool is_watched = watched && PySet_Add(watched, request) == 0;
    bool ok = is_watched && native_run_request(native_request_of(request), native_brake_of(request), hears_ctrl_c);
    if (is_watched) PySet_Discard(watched, request);
    Py_XDECREF(watched);
    return ok;
}

// A run that is profiled, or that its options refuse, is left to Python.
static bool complete(native_session *self, PyObject *request, PyObject *run_options, bool hears_ctrl_c) {
    if (!self->is_profiled && lets_run(run_options)) return run_until_terminated(request, run_options, hears_ctrl_c);
    PyObject *none = PyObject_CallMethod((PyObject *)self, "_complete", "OO", request, run_options);
    Py_XDECREF(none);
    return none != NULL;
}

static bool run_watched(native_session *self, const run_inputs *inputs, run_outputs *outputs, PyObject *run_options,
                        bool hears_ctrl_c) {
    PyObject *request = PyObject_CallFunctionObjArgs((PyObject *)native_request_type, self, NULL);
    bool ok = request && fill_request(native_request_of(request), inputs, outputs) &&
              complete(self, request, run_options, hears_ctrl_c) &&
              take_results(self->session, native_request_of(request), outputs);
    Py_XDECREF(request);
    return ok;
}

// Hearing Ctrl-C costs a few system calls, which a run is spared once inputs as large as its own have proved quick.
// That holds only if it has no other run of its session to wait behind.
static bool execute(native_session *self, const run_inputs *inputs, run_outputs *outputs, PyObject *run_options) {
    size_t size = 0;
    for (size_t i = 0; i < inputs->count; i++) size += ferrule_tensor_count(inputs->values[i]);
    Py_hash_t names = outputs->name_tuple ? PyObject_Hash(outputs->name_tuple) : 0;
    if (names == -1) return false;
    native_quick_runs *known = &self->quick[(size_t)names % NATIVE_QUICK_SETS];
    bool was_quick = known->outputs == names && size < known->size;
    bool hears_ctrl_c = !(was_quick && self->runs == 1) && native_can_interrupt();
    double start = was_quick ? 0 : native_seconds_now();
    bool ok = run_options != Py_None || self->is_profiled
                  ? run_watched(self, inputs, outputs, run_options, hears_ctrl_c)
                  : (hears_ctrl_c ? run_as_request : run_plainly)(self->session, inputs, outputs);
    bool size_bounds_time = self->only_tensor_inputs && !self->has_loop;
    if (ok && !was_quick && size_bounds_time && native_seconds_now() - start < NATIVE_QUICK_SECONDS)
        *known = (native_quick_runs){names, size + 1};
    return ok;
}

// `places` may be NULL.
static PyObject *run(PyObject *self, PyObject *output_names, PyObject *feed, PyObject *run_options, PyObject *places) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    run_inputs inputs;
    run_outputs outputs;
    PyObject *result = NULL;
    if (choose_outputs(session, output_names, &outputs) && set_places(places, &outputs)) {
        ((native_session *)self)->runs++;
        if (take_inputs(self, feed, &inputs) && execute((native_session *)self, &inputs, &outputs, run_options))
            result = outputs_to_python(&outputs);
        ((native_session *)self)->runs--;
        free_inputs(&inputs);
    }
    free_outputs(&outputs);
    return result;
}

PyObject *native_session_run_into(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count == 4) return run(self, args[0], args[1], args[2], args[3]);
    return PyErr_Format(PyExc_TypeError, "expected _run_into(output_names, input_feed, run_options, places)");
}

// Sorts the arguments into `named`, which starts as {NULL, NULL, None, None}.
static bool parse_run_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject *named[4]) {
    static const char *const names[] = {"output_names", "input_feed", "run_options", "output_device"};
    bool ok = count <= 3;
    for (Py_ssize_t i = 0; ok && i < count; i++) named[i] = args[i];
    for (Py_ssize_t k = 0; ok && keywords && k < PyTuple_Size(keywords); k++) {
        Py_ssize_t i = count;
        while (i < 4 && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, k), names[i]) != 0) i++;
        ok = i < 4;
        if (ok) named[i] = args[count + k];
    }
    if (ok && named[0] && named[1]) return true;
    PyErr_SetString(PyExc_TypeError, "expected run(output_names, input_feed, run_options=None, *, output_device=None), "
                                     "where output_names may be None");
    return false;
}

PyObject *native_session_run(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *named[4] = {NULL, NULL, Py_None, Py_None};
    if (!parse_run_arguments(args, count, keywords, named)) return NULL;
    if (named[3] == Py_None && (named[2] == Py_None || lets_run(named[2])))
        return run(self, named[0], named[1], named[2], NULL);
    return PyObject_CallMethod(self, "_run_with_options", "OOOO", named[0], named[1], named[2], named[3]);
}

PyObject *native_session_verify(PyObject *self, PyObject *args) {
    PyObject *feed, *result = NULL;
    double tolerance;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "Od", &feed, &tolerance)) return NULL;
    run_inputs inputs;
    if (take_inputs(self, feed, &inputs)) {
        ferrule_status *status;
        char *json = NULL;
        WITHOUT_GIL(status =
                        ferrule_session_verify(session, inputs.names, inputs.values, inputs.count, tolerance, &json));
        result = native_text(status, json);
    }
    free_inputs(&inputs);
    return result;
}

bool native_session_add_sample(PyObject *self, PyObject *feed, ferrule_calibrator *calibrator) {
    run_inputs inputs;
    bool ok = take_inputs(self, feed, &inputs);
    if (ok) {
        ferrule_status *status;
        WITHOUT_GIL(status = ferrule_calibrator_add(calibrator, inputs.names, inputs.values, inputs.count));
        ok = native_check(status);
    }
    free_inputs(&inputs);
    return ok;
}
