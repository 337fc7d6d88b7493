// Value: a reference to one of the library's values. It is an input on its way in, or the base of an output array.
#include "native.h"

PyTypeObject *native_value_type;

native_value *native_value_create(ferrule_value *value) {
    native_value *self = PyObject_New(native_value, native_value_type);
    if (!self) {
        ferrule_value_release(value);
        return NULL;
    }
    self->value = value;
    self->view.obj = NULL;
    self->items = NULL;
    return self;
}

static void value_dealloc(PyObject *object) {
    native_value *self = (native_value *)object;
    ferrule_value_release(self->value);
    PyBuffer_Release(&self->view);
    Py_XDECREF(self->items);
    native_free_object(object);
}

// NumPy asks for this before it lets an array that was made read-only be writable again.
static int value_get_buffer(PyObject *object, Py_buffer *view, int flags) {
    native_value *self = (native_value *)object;
    void *data = ferrule_tensor_data(self->value);
    size_t bytes = data ? ferrule_tensor_count(self->value) * ferrule_dtype_size(ferrule_tensor_dtype(self->value)) : 0;
    return PyBuffer_FillInfo(view, object, data, (Py_ssize_t)bytes, self->view.obj != NULL, flags);
}

ferrule_value *native_value_of(PyObject *object) {
    if (Py_TYPE(object) == native_value_type) return ((native_value *)object)->value;
    PyErr_SetString(PyExc_TypeError, "expected a Value");
    return NULL;
}

// ---- From the library to Python ----

static PyObject *numbers_to_python(ferrule_value *tensor) {
    PyObject *owner = (PyObject *)native_value_create(tensor);
    PyObject *array = owner ? native_array_create(tensor, owner) : NULL;
    Py_XDECREF(owner);
    return array;
}

// Stores `item` in a new list. If there is no item, it drops the list.
static void put_item(PyObject **list, size_t index, PyObject *item) {
    if (!item || PyList_SetItem(*list, (Py_ssize_t)index, item) < 0) Py_CLEAR(*list);
}

PyObject *native_tensor_shape(const ferrule_value *tensor) {
    size_t rank = ferrule_tensor_rank(tensor);
    PyObject *shape = PyList_New((Py_ssize_t)rank);
    for (size_t axis = 0; shape && axis < rank; axis++)
        put_item(&shape, axis, PyLong_FromLongLong(ferrule_tensor_dims(tensor)[axis]));
    return shape;
}

static PyObject *container_to_python(const ferrule_value *container, native_map_keys *last_keys) {
    ferrule_kind kind = ferrule_value_kind(container);
    if (kind == FERRULE_MAP) return native_map_to_python(container, last_keys);
    size_t count = ferrule_value_item_count(container);
    PyObject *items = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; items && i < count; i++) {
        ferrule_value *item = ferrule_value_item(container, i);
        bool is_tensor = ferrule_value_kind(item) == FERRULE_TENSOR;
        put_item(&items, i,
                 is_tensor ? native_value_to_python(ferrule_value_retain(item)) : container_to_python(item, last_keys));
    }
    if (!items || kind == FERRULE_SEQUENCE) return items;
    PyObject *item = Py_NewRef(count ? PyList_GetItem(items, 0) : Py_None);
    Py_DECREF(items);
    return item;
}

PyObject *native_value_to_python(ferrule_value *value) {
    if (ferrule_tensor_device(value)) return native_call("_device", "DeviceTensor", "(N)", native_value_create(value));
    bool is_tensor = ferrule_value_kind(value) == FERRULE_TENSOR;
    if (is_tensor && ferrule_tensor_dtype(value) != FERRULE_STRING) return numbers_to_python(value);
    native_map_keys last_keys = {0};
    PyObject *result = is_tensor ? native_strings_to_python(value) : container_to_python(value, &last_keys);
    native_map_keys_clear(&last_keys);
    ferrule_value_release(value);
    return result;
}

// ---- From Python to the library ----

static PyObject *make_tensor(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    int dtype;
    if (!PyArg_ParseTuple(args, "Oi", &array, &dtype)) return NULL;
    native_value *self = native_value_create(NULL);
    if (!self) return NULL;
    int wrapped = native_array_wrap(array, (ferrule_dtype)dtype, &self->view, &self->value);
    if (wrapped > 0) return (PyObject *)self;
    Py_DECREF(self);
    return wrapped < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *make_strings(PyObject *Py_UNUSED(module), PyObject *array) {
    if (native_array_dtype(array) != FERRULE_STRING)
        return PyErr_Format(PyExc_TypeError, "expected an array of objects");
    ferrule_value *tensor;
    int copied = native_strings_copy(array, &tensor);
    if (copied > 0) return (PyObject *)native_value_create(tensor);
    return copied < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *make_container(PyObject *Py_UNUSED(module), PyObject *args) {
    int kind;
    PyObject *items;
    if (!PyArg_ParseTuple(args, "iO!", &kind, &PyTuple_Type, &items)) return NULL;
    size_t count = (size_t)PyTuple_Size(items);
    // The spare entries stay NULL, which is how an empty optional is asked for.
    ferrule_value **values = PyMem_Calloc(count + 2, sizeof *values), *container = NULL;
    if (!values) return PyErr_NoMemory();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        values[i] = native_value_of(PyTuple_GetItem(items, (Py_ssize_t)i));
        ok = values[i] != NULL;
    }
    if (ok && kind == FERRULE_SEQUENCE)
        ok = native_check(ferrule_sequence_create(values, count, &container));
    else if (ok && kind == FERRULE_MAP)
        ok = native_check(ferrule_map_create(values[0], values[1], &container));
    else if (ok)
        ok = native_check(ferrule_optional_create(values[0], &container));
    PyMem_Free(values);
    native_value *self = ok ? native_value_create(container) : NULL;
    if (self) self->items = Py_NewRef(items);
    return (PyObject *)self;
}

PyMethodDef native_value_functions[] = {
    {"make_tensor", make_tensor, METH_VARARGS, NULL},
    {"make_strings", make_strings, METH_O, NULL},
    {"make_container", make_container, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, value_dealloc}, {Py_bf_getbuffer, value_get_buffer}, {0}};

PyType_Spec native_value_spec = {"ferrule._native.Value", sizeof(native_value), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
