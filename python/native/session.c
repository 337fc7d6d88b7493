// Session: the base class of ferrule.InferenceSession, with a method for each of the library's calls.
#include "native.h"

#include <string.h>

PyTypeObject *native_session_type;

ferrule_session *native_session_of(PyObject *self) {
    ferrule_session *session = ((native_session *)self)->session;
    if (!session) PyErr_SetString(PyExc_RuntimeError, "the session was never opened");
    return session;
}

static void session_dealloc(PyObject *object) {
    native_session *self = (native_session *)object;
    if (!self->lender) WITHOUT_GIL(ferrule_session_release(self->session));
    Py_XDECREF(self->lender);
    native_free_object(object);
}

// ---- Opening and describing ----

enum source_kind { SOURCE_PATH, SOURCE_BYTES, SOURCE_OPERATOR, SOURCE_HOST };
enum port_list { PORTS_INPUT, PORTS_DEFAULT_INPUT, PORTS_OUTPUT };

static const struct {
    size_t (*count)(const ferrule_session *session);
    const ferrule_port *(*at)(const ferrule_session *session, size_t index);
} port_lists[] = {
    [PORTS_INPUT] = {ferrule_session_input_count, ferrule_session_input},
    [PORTS_DEFAULT_INPUT] = {ferrule_session_default_input_count, ferrule_session_default_input},
    [PORTS_OUTPUT] = {ferrule_session_output_count, ferrule_session_output},
};

static bool has_only_tensor_inputs(const ferrule_session *session) {
    for (size_t i = 0; i < ferrule_session_input_count(session); i++)
        if (ferrule_session_input(session, i)->kind != FERRULE_TENSOR) return false;
    return true;
}

static bool has_loop(ferrule_session *session) {
    char *metadata = NULL;
    ferrule_status *status = ferrule_session_metadata(session, &metadata);
    bool found = status || strstr(metadata, "\"Loop\"");
    ferrule_status_free(status);
    ferrule_string_free(metadata);
    return found;
}

static void hold(native_session *self, ferrule_session *session) {
    self->session = session;
    self->only_tensor_inputs = has_only_tensor_inputs(session);
    self->has_loop = has_loop(session);
    memset(self->quick, 0, sizeof self->quick);
}

bool native_session_adopt(PyObject *object, ferrule_session *session, PyObject *lender) {
    native_session *self = (native_session *)object;
    if (self->session) {
        if (!lender) ferrule_session_release(session);
        PyErr_SetString(PyExc_RuntimeError, "the session is already open");
        return false;
    }
    self->lender = Py_XNewRef(lender);
    hold(self, session);
    return true;
}

// Calls that are under way go on with the session that they began with, so the caller keeps both objects alive.
static PyObject *session_swap(PyObject *object, PyObject *args) {
    native_session *self = (native_session *)object, *other;
    if (!PyArg_ParseTuple(args, "O!", native_session_type, &other)) return NULL;
    ferrule_session *mine = native_session_of(object), *theirs = native_session_of((PyObject *)other);
    if (!mine || !theirs) return NULL;
    PyObject *lender = self->lender;
    self->lender = other->lender;
    other->lender = lender;
    hold(self, theirs);
    hold(other, mine);
    Py_RETURN_NONE;
}

typedef struct model_source {
    int kind;
    Py_buffer bytes; // a path or a description comes as a bytes object, which always ends with a NUL
    ferrule_override *overrides;
    size_t override_count;
    ferrule_host_graph *graph;
    Py_ssize_t group; // -1 for all nodes
} model_source;

static ferrule_status *open_source(const model_source *source, const ferrule_options *options,
                                   ferrule_session **session) {
    const char *bytes = source->bytes.buf;
    size_t group = source->group < 0 ? FERRULE_HOST_ALL_NODES : (size_t)source->group;
    if (source->kind == SOURCE_HOST) return ferrule_host_open(source->graph, group, NULL, options, session);
    if (source->kind == SOURCE_OPERATOR) return ferrule_session_open_operator(NULL, bytes, options, session);
    return ferrule_session_open_overridden(NULL, source->kind == SOURCE_PATH ? bytes : NULL, bytes,
                                           (size_t)source->bytes.len, source->overrides, source->override_count,
                                           options, session);
}

// For SOURCE_HOST, a graph and the index of one of its groups follow the overrides.
static PyObject *session_open(PyObject *self, PyObject *args) {
    model_source source = {0};
    PyObject *pairs, *overrides;
    if (!PyArg_ParseTuple(args, "iy*OO!|O&n", &source.kind, &source.bytes, &pairs, &PyTuple_Type, &overrides,
                          native_host_graph, &source.graph, &source.group))
        return NULL;
    source.overrides = native_overrides(overrides, &source.override_count);
    ferrule_options *options = source.overrides ? native_options(pairs) : NULL;
    ferrule_status *status = NULL;
    ferrule_session *session = NULL;
    if (options) WITHOUT_GIL(status = open_source(&source, options, &session));
    PyBuffer_Release(&source.bytes);
    PyMem_Free(source.overrides);
    ferrule_options_free(options);
    if (!options || !native_check(status) || !native_session_adopt(self, session, NULL)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *port_shape(const ferrule_port *port) {
    if (port->rank < 0) Py_RETURN_NONE;
    PyObject *shape = PyList_New(port->rank);
    for (int axis = 0; shape && axis < port->rank; axis++) {
        PyObject *size = port->dims[axis] >= 0 ? PyLong_FromLongLong(port->dims[axis])
                                               : native_decode(port->dim_names ? port->dim_names[axis] : NULL);
        if (!size || PyList_SetItem(shape, axis, size) < 0) Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *session_ports(PyObject *self, PyObject *args) {
    unsigned char which;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "b", &which)) return NULL;
    if (which > PORTS_OUTPUT) return PyErr_Format(PyExc_ValueError, "no such list of ports");
    size_t count = port_lists[which].count(session);
    PyObject *ports = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; ports && i < count; i++) {
        const ferrule_port *port = port_lists[which].at(session, i);
        PyObject *row = Py_BuildValue("NNNi", native_decode_name(port->name), native_decode(port->type),
                                      port_shape(port), (int)port->dtype);
        if (!row || PyList_SetItem(ports, (Py_ssize_t)i, row) < 0) Py_CLEAR(ports);
    }
    return ports;
}

static PyObject *get_text(PyObject *self, ferrule_status *(*get)(ferrule_session *session, char **text)) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    ferrule_status *status;
    char *text = NULL;
    WITHOUT_GIL(status = get(session, &text));
    return native_text(status, text);
}

static PyObject *session_metadata(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_metadata);
}

static PyObject *session_infer_outputs(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_infer_outputs);
}

static PyObject *session_report(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_report);
}

static PyObject *session_graph(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_graph);
}

static PyObject *session_summary(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_summary);
}

static PyObject *session_stats(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_stats);
}

static PyObject *session_profiles(PyObject *self, PyObject *Py_UNUSED(args)) {
    return get_text(self, ferrule_session_profiles);
}

static PyObject *session_choices(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    ferrule_status *status;
    char *text = NULL;
    WITHOUT_GIL(status = ferrule_session_choices(session, &text));
    PyObject *result = native_check(status) ? native_decode_name(text) : NULL; // so that every name can be given back
    ferrule_string_free(text);
    return result;
}

static PyObject *session_tolerance(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    double tolerance;
    WITHOUT_GIL(tolerance = ferrule_session_tolerance(session));
    return PyFloat_FromDouble(tolerance);
}

static PyObject *session_supports(PyObject *self, PyObject *args) {
    const char *backend, *node;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "ss", &backend, &node)) return NULL;
    ferrule_status *status;
    char *reason = NULL;
    WITHOUT_GIL(status = ferrule_session_supports(session, backend, node, &reason));
    return native_text(status, reason);
}

static PyObject *session_dry_run(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_session_dry_run(session));
    return native_none(status);
}

// ---- Engines, profiles and bundles ----

static PyObject *put_text(PyObject *self, PyObject *args,
                          ferrule_status *(*put)(ferrule_session *session, const char *text)) {
    const char *text;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "y", &text)) return NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = put(session, text));
    return native_none(status);
}

static PyObject *session_set_profiles(PyObject *self, PyObject *args) {
    return put_text(self, args, ferrule_session_set_profiles);
}

static PyObject *session_set_choices(PyObject *self, PyObject *args) {
    return put_text(self, args, ferrule_session_set_choices);
}

static PyObject *session_save(PyObject *self, PyObject *args) {
    return put_text(self, args, ferrule_session_save);
}

static PyObject *session_wait(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    WITHOUT_GIL(ferrule_session_wait(session));
    return native_none(NULL);
}

static PyObject *session_trim(PyObject *self, PyObject *args) {
    Py_ssize_t keep_bytes;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "n", &keep_bytes)) return NULL;
    WITHOUT_GIL(ferrule_session_trim(session, (size_t)keep_bytes));
    return native_none(NULL);
}

static PyObject *session_record(PyObject *self, PyObject *args) {
    int on;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "p", &on)) return NULL;
    WITHOUT_GIL(ferrule_session_record(session, on));
    return native_none(NULL);
}

// ---- Runs ----

static PyObject *session_set_seed(PyObject *self, PyObject *args) {
    unsigned long long seed;
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "K", &seed)) return NULL;
    ferrule_session_set_seed(session, seed);
    Py_RETURN_NONE;
}

static PyObject *session_set_profiled(PyObject *self, PyObject *on) {
    ((native_session *)self)->is_profiled = on == Py_True;
    Py_RETURN_NONE;
}

PyDoc_STRVAR(run_doc, "run($self, output_names, input_feed, run_options=None)\n--\n\n"
                      "Runs the model, and returns the named outputs as a list; all of them if the names are None.");

static PyMethodDef methods[] = {
    {"run", NATIVE_METHOD(native_session_run), METH_FASTCALL | METH_KEYWORDS, run_doc},
    {"_open", session_open, METH_VARARGS, NULL},
    {"_swap", session_swap, METH_VARARGS, NULL},
    {"_run_into", NATIVE_METHOD(native_session_run_into), METH_FASTCALL, NULL},
    {"_set_seed", session_set_seed, METH_VARARGS, NULL},
    {"_set_profiled", session_set_profiled, METH_O, NULL},
    {"_infer_outputs", session_infer_outputs, METH_NOARGS, NULL},
    {"_ports", session_ports, METH_VARARGS, NULL},
    {"_metadata", session_metadata, METH_NOARGS, NULL},
    {"_report", session_report, METH_NOARGS, NULL},
    {"_graph", session_graph, METH_NOARGS, NULL},
    {"_summary", session_summary, METH_NOARGS, NULL},
    {"_stats", session_stats, METH_NOARGS, NULL},
    {"_profiles", session_profiles, METH_NOARGS, NULL},
    {"_supports", session_supports, METH_VARARGS, NULL},
    {"_dry_run", session_dry_run, METH_NOARGS, NULL},
    {"_verify", native_session_verify, METH_VARARGS, NULL},
    {"_tolerance", session_tolerance, METH_NOARGS, NULL},
    {"_choices", session_choices, METH_NOARGS, NULL},
    {"_set_choices", session_set_choices, METH_VARARGS, NULL},
    {"_set_profiles", session_set_profiles, METH_VARARGS, NULL},
    {"_save", session_save, METH_VARARGS, NULL},
    {"_wait", session_wait, METH_NOARGS, NULL},
    {"_trim", session_trim, METH_VARARGS, NULL},
    {"_record", session_record, METH_VARARGS, NULL},
    {"_build", native_session_build, METH_VARARGS, NULL},
    {"_takes_calibration", native_session_takes_calibration, METH_NOARGS, NULL},
    {"_calibrate", native_session_calibrate, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, session_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec native_session_spec = {"ferrule._native.Session", sizeof(native_session), 0,
                                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
