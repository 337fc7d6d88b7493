// Maps as dicts.
#include "native.h"

// A vector's elements as a list of Python's own numbers or strings.
static PyObject *list_of(ferrule_value *vector) {
    PyObject *array = native_value_to_python(ferrule_value_retain(vector));
    PyObject *list = array ? PyObject_CallMethod(array, "tolist", NULL) : NULL;
    Py_XDECREF(array);
    return list;
}

void native_map_keys_clear(native_map_keys *last) {
    Py_CLEAR(last->list);
    Py_CLEAR(last->blank);
    last->tensor = NULL;
}

static bool remember_keys(native_map_keys *last, ferrule_value *keys) {
    if (last->tensor == keys) return true;
    native_map_keys_clear(last);
    last->list = list_of(keys);
    last->blank = last->list ? PyObject_CallMethod((PyObject *)&PyDict_Type, "fromkeys", "(O)", last->list) : NULL;
    if (last->blank) last->tensor = keys;
    return last->blank != NULL;
}

// Copying a dict that has the keys is quicker than growing an empty one.
PyObject *native_map_to_python(const ferrule_value *map, native_map_keys *last) {
    if (!remember_keys(last, ferrule_value_item(map, 0))) return NULL;
    ferrule_value *values = ferrule_value_item(map, 1);
    const float *floats = ferrule_tensor_dtype(values) == FERRULE_FLOAT32 ? ferrule_tensor_data(values) : NULL;
    PyObject *others = floats ? NULL : list_of(values);
    PyObject *dict = floats || others ? PyDict_Copy(last->blank) : NULL;
    for (Py_ssize_t i = 0, count = PyList_Size(last->list); dict && i < count; i++) {
        PyObject *value = floats ? PyFloat_FromDouble(floats[i]) : Py_NewRef(PyList_GetItem(others, i));
        if (!value || PyDict_SetItem(dict, PyList_GetItem(last->list, i), value) < 0) Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    Py_XDECREF(others);
    return dict;
}
