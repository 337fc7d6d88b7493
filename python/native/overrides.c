// The overrides with which a model is opened.
#include "native.h"

static bool convert(PyObject *row, ferrule_override *override) {
    int kind;
    PyObject *tensor;
    long long size;
    if (!PyArg_ParseTuple(row, "iyOL", &kind, &override->name, &tensor, &size)) return false;
    override->kind = (ferrule_override_kind)kind;
    override->size = size;
    if (tensor == Py_None) return true;
    override->tensor = native_value_of(tensor);
    return override->tensor != NULL;
}

ferrule_override *native_overrides(PyObject *tuple, size_t *count) {
    *count = (size_t)PyTuple_Size(tuple);
    ferrule_override *overrides = PyMem_Calloc(*count, sizeof *overrides);
    if (!overrides) PyErr_NoMemory();
    for (size_t i = 0; overrides && i < *count; i++) {
        if (convert(PyTuple_GetItem(tuple, (Py_ssize_t)i), &overrides[i])) continue;
        PyMem_Free(overrides);
        return NULL;
    }
    return overrides;
}
