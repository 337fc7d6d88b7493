// Arrays come in through the buffer protocol. They go out through three entries of NumPy's table of C functions,
// whose places are fixed in NumPy 1 and 2, so the build needs no NumPy.
#include "native.h"

#define DTYPE_LIMIT 64

enum { SLOT_ABI_VERSION = 0, SLOT_ARRAY_TYPE = 2, SLOT_NEW_FROM_DESCR = 94, SLOT_SET_BASE_OBJECT = 282 };
enum { NEWEST_NUMPY_ABI = 2, NUMPY_WRITEABLE = 0x400 };

static PyTypeObject *array_type;
// Each takes over the reference to its second argument.
static PyObject *(*new_from_descr)(PyTypeObject *type, PyObject *dtype, int rank, const Py_ssize_t *dims,
                                   const Py_ssize_t *strides, void *data, int flags, PyObject *prototype);
static int (*set_base_object)(PyObject *array, PyObject *base);

static PyObject *dtype_attribute;
static PyObject *numpy_dtypes[DTYPE_LIMIT];

bool native_array_init(void) {
    PyObject *core = PyImport_ImportModule("numpy._core._multiarray_umath");
    if (!core && PyErr_ExceptionMatches(PyExc_ModuleNotFoundError)) {
        PyErr_Clear();
        core = PyImport_ImportModule("numpy.core._multiarray_umath");
    }
    PyObject *capsule = core ? PyObject_GetAttrString(core, "_ARRAY_API") : NULL;
    void **table = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(core);
    if (!table) return false;
    if (((unsigned (*)(void))table[SLOT_ABI_VERSION])() >> 24 > NEWEST_NUMPY_ABI) {
        PyErr_SetString(PyExc_ImportError, "this release of ferrule needs NumPy 1 or 2");
        return false;
    }
    array_type = table[SLOT_ARRAY_TYPE];
    new_from_descr = table[SLOT_NEW_FROM_DESCR];
    set_base_object = table[SLOT_SET_BASE_OBJECT];
    dtype_attribute = PyUnicode_InternFromString("dtype");
    return dtype_attribute != NULL;
}

bool native_array_register(ferrule_dtype dtype, PyObject *numpy_dtype) {
    if (dtype <= FERRULE_UNDEFINED || dtype >= DTYPE_LIMIT) {
        PyErr_SetString(PyExc_ValueError, "not an element type");
        return false;
    }
    if (!numpy_dtypes[dtype]) numpy_dtypes[dtype] = Py_NewRef(numpy_dtype);
    return true;
}

ferrule_dtype native_array_dtype(PyObject *object) {
    if (Py_TYPE(object) != array_type) return FERRULE_UNDEFINED;
    PyObject *numpy_dtype = PyObject_GetAttr(object, dtype_attribute);
    if (!numpy_dtype) {
        PyErr_Clear();
        return FERRULE_UNDEFINED;
    }
    Py_DECREF(numpy_dtype); // the array still holds it
    // Types narrower than a byte are left out, since their unused bits have to be checked.
    for (ferrule_dtype dtype = FERRULE_FLOAT32; dtype < FERRULE_UINT4; dtype++)
        if (numpy_dtypes[dtype] == numpy_dtype) return dtype;
    return FERRULE_UNDEFINED;
}

int native_array_wrap(PyObject *object, ferrule_dtype dtype, Py_buffer *view, ferrule_value **tensor) {
    if (PyObject_GetBuffer(object, view, PyBUF_STRIDES) < 0) return -1;
    size_t alignment = ferrule_dtype_size(dtype);
    if (view->ndim > NATIVE_MAX_RANK || ((uintptr_t)view->buf & (alignment - 1)) || !PyBuffer_IsContiguous(view, 'C')) {
        PyBuffer_Release(view);
        return 0;
    }
    int64_t dims[NATIVE_MAX_RANK];
    for (int axis = 0; axis < view->ndim; axis++) dims[axis] = view->shape[axis];
    ferrule_status *status =
        ferrule_tensor_wrap(dtype, dims, (size_t)view->ndim, view->buf, (size_t)view->len, NULL, NULL, tensor);
    if (!status) return 1;
    PyBuffer_Release(view);
    native_check(status);
    return -1;
}

PyObject *native_array_create(ferrule_value *tensor, PyObject *owner) {
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    if (!numpy_dtypes[dtype]) {
        // The types of ml_dtypes are registered when first needed.
        PyObject *numpy_dtype = native_call("_values", "numpy_dtype", "(i)", (int)dtype);
        bool registered = numpy_dtype && native_array_register(dtype, numpy_dtype);
        Py_XDECREF(numpy_dtype);
        if (!registered) return NULL;
    }
    Py_ssize_t dims[NATIVE_MAX_RANK];
    int rank = (int)ferrule_tensor_rank(tensor);
    const int64_t *tensor_dims = ferrule_tensor_dims(tensor);
    for (int axis = 0; axis < rank; axis++) dims[axis] = (Py_ssize_t)tensor_dims[axis];
    // With no data, NumPy allocates the array itself, and reads the flags as a request for Fortran order.
    void *data = ferrule_tensor_data(tensor);
    PyObject *array = new_from_descr(array_type, Py_NewRef(numpy_dtypes[dtype]), rank, dims, NULL, data,
                                     data ? NUMPY_WRITEABLE : 0, NULL);
    if (array && data && set_base_object(array, Py_NewRef(owner)) < 0) Py_CLEAR(array);
    return array;
}
