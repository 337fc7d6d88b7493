// The module itself, errors, options, and the calls that need no session.
#include "native.h"

#include <stdarg.h>
#include <string.h>

PyObject *native_call(const char *module, const char *function, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *name = args ? PyUnicode_FromFormat("ferrule.%s", module) : NULL;
    PyObject *imported = name ? PyImport_Import(name) : NULL;
    PyObject *callable = imported ? PyObject_GetAttrString(imported, function) : NULL;
    PyObject *result = callable ? PyObject_CallObject(callable, args) : NULL;
    Py_XDECREF(callable);
    Py_XDECREF(imported);
    Py_XDECREF(name);
    Py_XDECREF(args);
    return result;
}

PyObject *native_decode(const char *text) {
    if (!text) Py_RETURN_NONE;
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

bool native_check(ferrule_status *status) {
    native_log_flush();
    if (!status) return true;
    PyObject *error = native_call("_errors", "from_status", "(iN)", (int)ferrule_status_code(status),
                                  native_decode(ferrule_status_message(status)));
    ferrule_status_free(status);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return false;
}

PyObject *native_none(ferrule_status *status) {
    return native_text(status, NULL);
}

PyObject *native_text(ferrule_status *status, char *text) {
    if (!native_check(status)) return NULL;
    PyObject *result = native_decode(text);
    ferrule_string_free(text);
    return result;
}

PyObject *native_decode_name(const char *name) {
    return PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), "surrogateescape");
}

// A str has no room for these bytes, so they are kept for good. Only a damaged model has such a name.
static const char *encode_odd_name(PyObject *name, Py_ssize_t *length) {
    static PyObject *kept;
    PyErr_Clear();
    if (!kept && !(kept = PyDict_New())) return NULL;
    PyObject *bytes = PyDict_GetItem(kept, name);
    if (!bytes) {
        bytes = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape");
        bool stored = bytes && PyDict_SetItem(kept, name, bytes) == 0;
        Py_XDECREF(bytes);
        if (!stored) return NULL;
    }
    *length = PyBytes_Size(bytes);
    return PyBytes_AsString(bytes);
}

const char *native_name(PyObject *name) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    if (!text && PyUnicode_CheckExact(name)) text = encode_odd_name(name, &length);
    if (text && strlen(text) == (size_t)length) return text;
    PyErr_Clear();
    Py_XDECREF(native_call("_errors", "refuse_name", "(O)", name));
    return NULL;
}

ferrule_options *native_options(PyObject *pairs) {
    ferrule_options *options = NULL;
    Py_ssize_t count = PyList_Size(pairs);
    if (count < 0 || !native_check(ferrule_options_create(&options))) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        const char *name, *value;
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, i), "yy", &name, &value) ||
            !native_check(ferrule_options_set(options, name, value))) {
            ferrule_options_free(options);
            return NULL;
        }
    }
    return options;
}

void native_free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

typedef ferrule_status *(*runtime_query)(ferrule_runtime *runtime, const ferrule_options *options, char **json);

static PyObject *query_runtime(runtime_query query, PyObject *pairs) {
    ferrule_options *options = native_options(pairs);
    if (!options) return NULL;
    ferrule_status *status;
    char *json = NULL;
    WITHOUT_GIL(status = query(NULL, options, &json));
    ferrule_options_free(options);
    return native_text(status, json);
}

static PyObject *devices(PyObject *Py_UNUSED(module), PyObject *pairs) {
    return query_runtime(ferrule_runtime_devices, pairs);
}

static PyObject *operators(PyObject *Py_UNUSED(module), PyObject *pairs) {
    return query_runtime(ferrule_runtime_operators, pairs);
}

static PyObject *option_at(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "n", &index)) return NULL;
    const ferrule_option_info *option = ferrule_option_at((size_t)index);
    return option ? Py_BuildValue("ssss", option->name, option->syntax, option->default_text, option->help)
                  : Py_NewRef(Py_None);
}

static PyObject *check_options(PyObject *Py_UNUSED(module), PyObject *pairs) {
    ferrule_options *options = native_options(pairs);
    if (!options) return NULL;
    ferrule_options_free(options);
    Py_RETURN_NONE;
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return native_decode(ferrule_version());
}

static PyObject *dtype_name(PyObject *Py_UNUSED(module), PyObject *args) {
    int dtype;
    if (!PyArg_ParseTuple(args, "i", &dtype)) return NULL;
    return native_decode(ferrule_dtype_size((ferrule_dtype)dtype) ? ferrule_dtype_name((ferrule_dtype)dtype) : NULL);
}

static PyObject *register_dtype(PyObject *Py_UNUSED(module), PyObject *args) {
    int dtype;
    PyObject *numpy_dtype;
    if (!PyArg_ParseTuple(args, "iO", &dtype, &numpy_dtype)) return NULL;
    if (!native_array_register((ferrule_dtype)dtype, numpy_dtype)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *set_log_level(PyObject *Py_UNUSED(module), PyObject *args) {
    int level;
    if (!PyArg_ParseTuple(args, "i", &level)) return NULL;
    native_log_start((ferrule_log_level)level);
    Py_RETURN_NONE;
}

static PyObject *flush_log(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return native_none(NULL);
}

static PyMethodDef functions[] = {
    {"version", version, METH_NOARGS, NULL},
    {"devices", devices, METH_O, NULL},
    {"operators", operators, METH_O, NULL},
    {"option_at", option_at, METH_VARARGS, NULL},
    {"check_options", check_options, METH_O, NULL},
    {"dtype_name", dtype_name, METH_VARARGS, NULL},
    {"register_dtype", register_dtype, METH_VARARGS, NULL},
    {"set_log_level", set_log_level, METH_VARARGS, NULL},
    {"flush_log", flush_log, METH_NOARGS, NULL},
    {"digest", native_digest, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ferrule._native", .m_size = -1,
                                 .m_methods = functions};

// The type lives as long as the process.
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    if (!native_array_init()) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    native_value_type = add_type(module, &native_value_spec);
    native_session_type = native_value_type ? add_type(module, &native_session_spec) : NULL;
    native_sequence_type = native_session_type ? add_type(module, &native_sequence_spec) : NULL;
    native_request_type = native_sequence_type ? add_type(module, &native_request_spec) : NULL;
    if (!native_request_type || !add_type(module, &native_generator_spec) ||
        PyModule_AddFunctions(module, native_value_functions) < 0 ||
        PyModule_AddFunctions(module, native_host_functions) < 0 ||
        PyModule_AddFunctions(module, native_device_functions) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
