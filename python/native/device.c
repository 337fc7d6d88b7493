// Tensors in device memory, and DLPack, by which other libraries lend and borrow them.
#include "native.h"

#include <stdlib.h>
#include <string.h>

// ---- The layout that DLPack 1.0 fixes. Debian's header is older than its versioned form. ----

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *dims, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_unversioned {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_unversioned *self);
} dl_unversioned;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

#define UNVERSIONED_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"

enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6, DL_E4M3FN = 10 };

// An element's bits are those of the ferrule_dtype, and the 8-bit floats have consecutive codes.
static const uint8_t codes[] = {
    [FERRULE_FLOAT32] = DL_FLOAT,
    [FERRULE_UINT8] = DL_UINT,
    [FERRULE_INT8] = DL_INT,
    [FERRULE_UINT16] = DL_UINT,
    [FERRULE_INT16] = DL_INT,
    [FERRULE_INT32] = DL_INT,
    [FERRULE_INT64] = DL_INT,
    [FERRULE_BOOL] = DL_BOOL,
    [FERRULE_FLOAT16] = DL_FLOAT,
    [FERRULE_FLOAT64] = DL_FLOAT,
    [FERRULE_UINT32] = DL_UINT,
    [FERRULE_UINT64] = DL_UINT,
    [FERRULE_COMPLEX64] = DL_COMPLEX,
    [FERRULE_COMPLEX128] = DL_COMPLEX,
    [FERRULE_BFLOAT16] = DL_BFLOAT,
    [FERRULE_FLOAT8_E4M3FN] = DL_E4M3FN,
    [FERRULE_FLOAT8_E4M3FNUZ] = DL_E4M3FN + 1,
    [FERRULE_FLOAT8_E5M2] = DL_E4M3FN + 2,
    [FERRULE_FLOAT8_E5M2FNUZ] = DL_E4M3FN + 3,
};

static PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_BufferError, message);
    return NULL;
}

// ---- Borrowing ----

static const dl_tensor *tensor_in(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, UNVERSIONED_NAME))
        return &((dl_unversioned *)PyCapsule_GetPointer(capsule, UNVERSIONED_NAME))->tensor;
    if (!PyCapsule_IsValid(capsule, VERSIONED_NAME)) return NULL;
    const dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED_NAME);
    return managed->major == 1 ? &managed->tensor : NULL;
}

static ferrule_dtype dtype_of(const dl_tensor *tensor) {
    for (ferrule_dtype dtype = FERRULE_FLOAT32; dtype < sizeof codes && tensor->lanes == 1; dtype++) {
        if (dtype != FERRULE_STRING && codes[dtype] == tensor->code && 8 * ferrule_dtype_size(dtype) == tensor->bits)
            return dtype;
    }
    return FERRULE_UNDEFINED;
}

static bool is_dense(const dl_tensor *tensor) {
    bool dense = true;
    uint64_t stride = 1;
    for (int axis = tensor->rank - 1; tensor->strides && axis >= 0; axis--) {
        dense &= tensor->dims[axis] == 1 || (uint64_t)tensor->strides[axis] == stride;
        stride *= (uint64_t)tensor->dims[axis];
    }
    return dense || !stride;
}

// The Value keeps the capsule, whose own destructor then gives the memory back.
static PyObject *from_dlpack(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *owner, *capsule;
    const char *device;
    if (!PyArg_ParseTuple(args, "O!sO", native_session_type, &owner, &device, &capsule)) return NULL;
    ferrule_session *session = native_session_of(owner);
    if (!session) return NULL;
    const dl_tensor *lent = tensor_in(capsule);
    if (!lent || lent->rank < 0) return refuse("it gave no tensor of DLPack 0 or 1");
    ferrule_dtype dtype = dtype_of(lent);
    if (!dtype) return refuse("ONNX has no tensors of its element type");
    if (!is_dense(lent)) return refuse("it is not contiguous in row-major order");
    void *memory = lent->data ? (char *)lent->data + lent->byte_offset : NULL;
    ferrule_value *tensor = NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_device_tensor_wrap(session, device, dtype, lent->dims, (size_t)lent->rank, memory,
                                                    SIZE_MAX, NULL, NULL, &tensor));
    native_value *self = native_check(status) ? native_value_create(tensor) : NULL;
    if (self) self->items = Py_NewRef(capsule);
    return (PyObject *)self;
}

// ---- Lending. A deleter may run on any thread, without the GIL. ----

typedef struct loan {
    union {
        dl_unversioned unversioned;
        dl_versioned versioned;
    };
    ferrule_value *tensor;
    int64_t strides[];
} loan;

static void end_loan(loan *lent) {
    ferrule_value_release(lent->tensor);
    free(lent);
}

static void delete_unversioned(dl_unversioned *self) {
    end_loan(self->context);
}

static void delete_versioned(dl_versioned *self) {
    end_loan(self->context);
}

// A borrower renames the capsule when it takes the loan over.
static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name && (!strcmp(name, UNVERSIONED_NAME) || !strcmp(name, VERSIONED_NAME)))
        end_loan(PyCapsule_GetPointer(capsule, name));
}

static PyObject *to_dlpack(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    int device_type, device_id, versioned;
    if (!PyArg_ParseTuple(args, "O(ii)p", &object, &device_type, &device_id, &versioned)) return NULL;
    ferrule_value *tensor = native_value_of(object);
    if (!tensor) return NULL;
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    if (dtype >= sizeof codes) return refuse("DLPack 1.0 has no tensors of this element type");
    int rank = (int)ferrule_tensor_rank(tensor);
    loan *lent = malloc(sizeof *lent + (size_t)rank * sizeof *lent->strides);
    if (!lent) return PyErr_NoMemory();
    lent->tensor = ferrule_value_retain(tensor);
    dl_tensor view = {.data = ferrule_tensor_device_memory(tensor),
                      .device_type = device_type,
                      .device_id = device_id,
                      .rank = rank,
                      .code = codes[dtype],
                      .bits = (uint8_t)(8 * ferrule_dtype_size(dtype)),
                      .lanes = 1,
                      .dims = ferrule_tensor_dims(tensor),
                      .strides = lent->strides};
    for (int axis = rank - 1; axis >= 0; axis--)
        lent->strides[axis] = axis == rank - 1 ? 1 : lent->strides[axis + 1] * view.dims[axis + 1];
    if (versioned) {
        lent->versioned = (dl_versioned){.major = 1, .context = lent, .deleter = delete_versioned, .tensor = view};
    } else {
        lent->unversioned = (dl_unversioned){view, lent, delete_unversioned};
    }
    PyObject *capsule = PyCapsule_New(lent, versioned ? VERSIONED_NAME : UNVERSIONED_NAME, destroy_capsule);
    if (!capsule) end_loan(lent);
    return capsule;
}

// Sets the element type of the tensor in a capsule to another of its size, and returns the type that it had. With it,
// NumPy can lend and borrow tensors of the types that it lacks. No type leaves the capsule as it is.
static PyObject *retype_dlpack(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    int dtype = FERRULE_UNDEFINED;
    if (!PyArg_ParseTuple(args, "O|i", &capsule, &dtype)) return NULL;
    dl_tensor *tensor = (dl_tensor *)tensor_in(capsule);
    if (!tensor) return refuse("it is not an unused capsule of DLPack 0 or 1");
    ferrule_dtype old = dtype_of(tensor);
    if (!old) return refuse("ONNX has no tensors of its element type");
    if (dtype && ((unsigned)dtype >= sizeof codes || ferrule_dtype_size(dtype) != ferrule_dtype_size(old)))
        return refuse("DLPack 1.0 has no tensors of this element type");
    if (dtype) tensor->code = codes[dtype];
    return PyLong_FromLong(old);
}

// ---- Copies ----

// With no session and device, the copy is on the host.
static PyObject *copy_tensor(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *owner = NULL;
    const char *device = NULL;
    if (!PyArg_ParseTuple(args, "O|O!s", &object, native_session_type, &owner, &device)) return NULL;
    ferrule_value *source = native_value_of(object), *copy = NULL;
    ferrule_session *session = source && owner ? native_session_of(owner) : NULL;
    if (!source || (owner && !session)) return NULL;
    ferrule_dtype dtype = ferrule_tensor_dtype(source);
    const int64_t *dims = ferrule_tensor_dims(source);
    size_t rank = ferrule_tensor_rank(source);
    ferrule_status *status;
    WITHOUT_GIL(status = session ? ferrule_device_tensor_create(session, device, dtype, dims, rank, &copy)
                                 : ferrule_tensor_create(dtype, dims, rank, &copy));
    if (!status) WITHOUT_GIL(status = ferrule_tensor_copy(copy, source));
    if (native_check(status)) return native_value_to_python(copy);
    ferrule_value_release(copy);
    return NULL;
}

// (device, dtype, shape)
static PyObject *describe_tensor(PyObject *Py_UNUSED(module), PyObject *object) {
    const ferrule_value *tensor = native_value_of(object);
    if (!tensor) return NULL;
    return Py_BuildValue("(siN)", ferrule_tensor_device(tensor), (int)ferrule_tensor_dtype(tensor),
                         native_tensor_shape(tensor));
}

PyMethodDef native_device_functions[] = {
    {"from_dlpack", from_dlpack, METH_VARARGS, NULL},     {"to_dlpack", to_dlpack, METH_VARARGS, NULL},
    {"retype_dlpack", retype_dlpack, METH_VARARGS, NULL}, {"copy_tensor", copy_tensor, METH_VARARGS, NULL},
    {"describe_tensor", describe_tensor, METH_O, NULL},   {0},
};
