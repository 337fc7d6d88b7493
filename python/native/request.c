// Request: one run that can be started, cancelled and traced. The caller keeps it, and the Values that it was given,
// until that run is over.
#include "native.h"

#include <errno.h>
#include <unistd.h>

typedef struct native_request {
    PyObject ob_base;
    ferrule_request *request;
    native_session *owner;
    native_brake brake;
    int done_pipe;
} native_request;

PyTypeObject *native_request_type;

ferrule_request *native_request_of(PyObject *self) {
    return ((native_request *)self)->request;
}

native_brake *native_brake_of(PyObject *self) {
    return &((native_request *)self)->brake;
}

static PyObject *request_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "O!", native_session_type, &owner)) return NULL;
    ferrule_session *session = native_session_of(owner);
    PyObject *self = session ? PyType_GenericAlloc(type, 0) : NULL;
    if (self && !native_check(ferrule_request_create(session, &((native_request *)self)->request))) Py_CLEAR(self);
    if (!self) return NULL;
    ((native_request *)self)->owner = (native_session *)Py_NewRef(owner);
    ((native_session *)owner)->runs++;
    return self;
}

static void request_dealloc(PyObject *self) {
    WITHOUT_GIL(ferrule_request_release(native_request_of(self)));
    native_session *owner = ((native_request *)self)->owner;
    if (owner) owner->runs--;
    Py_XDECREF((PyObject *)owner);
    native_free_object(self);
}

static PyObject *set_value(PyObject *self, PyObject *args,
                           ferrule_status *(*set)(ferrule_request *, const char *, ferrule_value *)) {
    PyObject *name_object, *value_object;
    if (!PyArg_ParseTuple(args, "OO", &name_object, &value_object)) return NULL;
    const char *name = native_name(name_object);
    ferrule_value *value = name ? native_value_of(value_object) : NULL;
    return value ? native_none(set(native_request_of(self), name, value)) : NULL;
}

static PyObject *request_set_input(PyObject *self, PyObject *args) {
    return set_value(self, args, ferrule_request_set_input);
}

static PyObject *request_set_output(PyObject *self, PyObject *args) {
    return set_value(self, args, ferrule_request_set_output);
}

static PyObject *request_set_output_device(PyObject *self, PyObject *args) {
    const char *name, *device;
    if (!PyArg_ParseTuple(args, "ss", &name, &device)) return NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_request_set_output_device(native_request_of(self), name, device));
    return native_none(status);
}

static PyObject *request_select_outputs(PyObject *self, PyObject *args) {
    PyObject *tuple;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &tuple)) return NULL;
    Py_ssize_t count = PyTuple_Size(tuple);
    const char **names = PyMem_Calloc((size_t)count, sizeof *names);
    if (!names) return PyErr_NoMemory();
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++) ok = (names[i] = native_name(PyTuple_GetItem(tuple, i))) != NULL;
    PyObject *result =
        ok ? native_none(ferrule_request_select_outputs(native_request_of(self), names, (size_t)count)) : NULL;
    PyMem_Free(names);
    return result;
}

static PyObject *request_run(PyObject *self, PyObject *Py_UNUSED(args)) {
    return native_run_request(native_request_of(self), native_brake_of(self), true) ? Py_NewRef(Py_None) : NULL;
}

// Runs on one of the library's threads, which never enter Python. A write this small is atomic.
static void announce_done(void *context, ferrule_request *Py_UNUSED(request), const ferrule_status *Py_UNUSED(status)) {
    uint64_t id = (uintptr_t)context;
    int pipe = ((native_request *)context)->done_pipe;
    while (write(pipe, &id, sizeof id) < 0 && errno == EINTR) continue;
}

static PyObject *request_start(PyObject *self, PyObject *args) {
    if (!PyArg_ParseTuple(args, "i", &((native_request *)self)->done_pipe)) return NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_request_start(native_request_of(self), announce_done, self));
    return native_none(status);
}

static PyObject *request_wait(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_request_wait(native_request_of(self), -1));
    return native_none(status);
}

static PyObject *request_cancel(PyObject *self, PyObject *Py_UNUSED(args)) {
    native_pull_brake(native_request_of(self), native_brake_of(self));
    Py_RETURN_NONE;
}

static PyObject *request_output(PyObject *self, PyObject *name_object) {
    const char *name = native_name(name_object);
    ferrule_value *value = NULL;
    if (!name || !native_check(ferrule_request_output(native_request_of(self), name, &value))) return NULL;
    return native_value_to_python(value);
}

static PyObject *request_start_tracing(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_request_set_tracing(native_request_of(self), true);
    Py_RETURN_NONE;
}

static PyObject *request_trace(PyObject *self, PyObject *Py_UNUSED(args)) {
    char *json = NULL;
    ferrule_status *status = ferrule_request_trace(native_request_of(self), &json);
    return native_text(status, json);
}

static PyMethodDef methods[] = {
    {"set_input", request_set_input, METH_VARARGS, NULL},
    {"set_output", request_set_output, METH_VARARGS, NULL},
    {"set_output_device", request_set_output_device, METH_VARARGS, NULL},
    {"select_outputs", request_select_outputs, METH_VARARGS, NULL},
    {"run", request_run, METH_NOARGS, NULL},
    {"start", request_start, METH_VARARGS, NULL},
    {"wait", request_wait, METH_NOARGS, NULL},
    {"cancel", request_cancel, METH_NOARGS, NULL},
    {"output", request_output, METH_O, NULL},
    {"start_tracing", request_start_tracing, METH_NOARGS, NULL},
    {"trace", request_trace, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, request_new}, {Py_tp_dealloc, request_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec native_request_spec = {"ferrule._native.Request", sizeof(native_request), 0, Py_TPFLAGS_DEFAULT, slots};
