// Tensors of strings, to and from NumPy's arrays of objects.
#include "native.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

// Labels and tokens repeat, so a string that has been seen lately shares the earlier one's object.
#define RECENT_STRINGS 256
#define LONGEST_SHARED 32

typedef struct recent_string {
    uint64_t hash;
    const char *bytes;
    size_t length;
    PyObject *object; // borrowed, or NULL
} recent_string;

// The UTF-8 of a str, or the contents of a bytes. NULL, with no exception set, for anything else.
static const char *bytes_of(PyObject *item, Py_ssize_t *length) {
    if (!item) return NULL;
    char *bytes = NULL;
    if (PyUnicode_CheckExact(item) || PyUnicode_Check(item))
        bytes = (char *)PyUnicode_AsUTF8AndSize(item, length);
    else if (PyBytes_Check(item))
        PyBytes_AsStringAndSize(item, &bytes, length);
    if (!bytes) PyErr_Clear();
    return bytes;
}

static int copy_strings(const Py_buffer *view, ferrule_value **tensor) {
    if (view->ndim > NATIVE_MAX_RANK || (uintptr_t)view->buf % sizeof(PyObject *) || !PyBuffer_IsContiguous(view, 'C'))
        return 0;
    int64_t dims[NATIVE_MAX_RANK];
    for (int axis = 0; axis < view->ndim; axis++) dims[axis] = view->shape[axis];
    ferrule_status *status = ferrule_tensor_create(FERRULE_STRING, dims, (size_t)view->ndim, tensor);
    PyObject *const *items = view->buf;
    for (size_t i = 0, count = ferrule_tensor_count(*tensor); !status && i < count; i++) {
        Py_ssize_t length;
        const char *bytes = bytes_of(items[i], &length);
        if (!bytes) return 0;
        status = ferrule_tensor_set_string(*tensor, i, bytes, (size_t)length);
    }
    return !status || native_check(status) ? 1 : -1;
}

int native_strings_copy(PyObject *array, ferrule_value **tensor) {
    *tensor = NULL;
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) < 0) return -1;
    int copied = copy_strings(&view, tensor);
    PyBuffer_Release(&view);
    if (copied > 0) return copied;
    ferrule_value_release(*tensor);
    *tensor = NULL;
    return copied;
}

static PyObject *decode(const char *bytes, size_t length, recent_string *recent) {
    if (length > LONGEST_SHARED) return PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)length, "surrogateescape");
    uint64_t hash = XXH3_64bits(bytes, length);
    recent_string *slot = &recent[hash % RECENT_STRINGS];
    if (slot->hash == hash && slot->object && slot->length == length && !memcmp(slot->bytes, bytes, length))
        return Py_NewRef(slot->object);
    *slot = (recent_string){hash, bytes, length, PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)length, "surrogateescape")};
    return slot->object;
}

PyObject *native_strings_to_python(ferrule_value *tensor) {
    PyObject *array = native_array_create(tensor, NULL);
    Py_buffer view;
    if (!array) return NULL;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) {
        Py_DECREF(array);
        return NULL;
    }
    PyObject **items = view.buf; // all NULL in a new array
    recent_string recent[RECENT_STRINGS] = {0};
    size_t count = ferrule_tensor_count(tensor), done = 0;
    for (; done < count; done++) {
        size_t length = 0;
        const char *bytes = ferrule_tensor_string(tensor, done, &length);
        items[done] = decode(bytes, length, recent);
        if (!items[done]) break;
    }
    PyBuffer_Release(&view);
    if (done < count) Py_CLEAR(array);
    return array;
}
