// Generator: the handle inside ferrule.Generator. Its sequences are in sequence.c.
#include "native.h"

static ferrule_generator *generator_of(PyObject *self) {
    return ((native_generator *)self)->generator;
}

static PyObject *generator_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const char *path;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "yO", &path, &pairs)) return NULL;
    ferrule_options *options = native_options(pairs);
    PyObject *self = options ? PyType_GenericAlloc(type, 0) : NULL;
    if (self) {
        ferrule_status *status;
        WITHOUT_GIL(status = ferrule_generator_open(NULL, path, options, &((native_generator *)self)->generator));
        if (!native_check(status)) Py_CLEAR(self);
    }
    ferrule_options_free(options);
    return self;
}

static void generator_dealloc(PyObject *self) {
    WITHOUT_GIL(ferrule_generator_release(generator_of(self)));
    native_free_object(self);
}

static PyObject *generator_facts(PyObject *self, PyObject *Py_UNUSED(args)) {
    const ferrule_generator *generator = generator_of(self);
    size_t stop_count = 0;
    const int64_t *stop_tokens = ferrule_generator_stop_tokens(generator, &stop_count);
    return Py_BuildValue(
        "ynnNLN", ferrule_generator_folder(generator), (Py_ssize_t)ferrule_generator_vocabulary_size(generator),
        (Py_ssize_t)ferrule_generator_context_length(generator), native_token_list(stop_tokens, stop_count),
        (long long)ferrule_generator_start_token(generator),
        PyBool_FromLong(ferrule_generator_encoder(generator) != NULL));
}

static PyObject *generator_describe(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_status *status;
    char *json = NULL;
    WITHOUT_GIL(status = ferrule_generator_describe(generator_of(self), &json));
    return native_text(status, json);
}

static PyObject *generator_lend(PyObject *self, PyObject *args) {
    PyObject *borrower;
    int is_encoder;
    if (!PyArg_ParseTuple(args, "O!p", native_session_type, &borrower, &is_encoder)) return NULL;
    ferrule_session *session = (is_encoder ? ferrule_generator_encoder : ferrule_generator_decoder)(generator_of(self));
    if (!session) return PyErr_Format(PyExc_ValueError, "the model has no encoder");
    return native_session_adopt(borrower, session, self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *generator_start(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_token_sequence *sequence = NULL;
    if (!native_check(ferrule_generator_start(generator_of(self), &sequence))) return NULL;
    return native_sequence_create(self, sequence, Py_None);
}

static PyMethodDef methods[] = {
    {"facts", generator_facts, METH_NOARGS, NULL},
    {"describe", generator_describe, METH_NOARGS, NULL},
    {"lend", generator_lend, METH_VARARGS, NULL},
    {"start", generator_start, METH_NOARGS, NULL},
    {"next", native_batch_next, METH_VARARGS, NULL},
    {"append", native_batch_append, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, generator_new}, {Py_tp_dealloc, generator_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec native_generator_spec = {"ferrule._native.Generator", sizeof(native_generator), 0, Py_TPFLAGS_DEFAULT,
                                     slots};
