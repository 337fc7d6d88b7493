// The calls of ferrule/host.h, over a capsule that holds the graph. ferrule.host.Graph lets one thread in at a time.
#include "native.h"

static void free_graph(PyObject *capsule) {
    ferrule_host_graph_free(PyCapsule_GetPointer(capsule, "graph"));
}

int native_host_graph(PyObject *capsule, ferrule_host_graph **graph) {
    return (*graph = PyCapsule_GetPointer(capsule, "graph")) != NULL;
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    ferrule_host_graph *graph;
    if (!native_check(ferrule_host_graph_create(&graph))) return NULL;
    PyObject *capsule = PyCapsule_New(graph, "graph", free_graph);
    if (!capsule) ferrule_host_graph_free(graph);
    return capsule;
}

static PyObject *add_opset(PyObject *Py_UNUSED(module), PyObject *args) {
    ferrule_host_graph *graph;
    const char *domain;
    long long version;
    if (!PyArg_ParseTuple(args, "O&sL", native_host_graph, &graph, &domain, &version)) return NULL;
    return native_none(ferrule_host_add_opset(graph, domain, version));
}

// `dims` is a buffer of int64s, or None for an unknown rank.
static ferrule_host_tensor tensor_type(int dtype, const Py_buffer *dims) {
    return (ferrule_host_tensor){(ferrule_dtype)dtype, dims->obj ? (int)(dims->len / sizeof(int64_t)) : -1, dims->buf};
}

static PyObject *add_value(PyObject *Py_UNUSED(module), PyObject *args) {
    ferrule_host_graph *graph;
    const char *name;
    int dtype, is_exact;
    Py_buffer dims;
    if (!PyArg_ParseTuple(args, "O&siz*p", native_host_graph, &graph, &name, &dtype, &dims, &is_exact)) return NULL;
    ferrule_host_tensor type = tensor_type(dtype, &dims);
    type.is_exact = is_exact;
    ferrule_status *status = ferrule_host_add_value(graph, name, &type);
    PyBuffer_Release(&dims);
    return native_none(status);
}

// The caller keeps the memory at `address` alive.
static PyObject *add_weight(PyObject *Py_UNUSED(module), PyObject *args) {
    ferrule_host_graph *graph;
    const char *name;
    int dtype;
    Py_buffer dims;
    Py_ssize_t address, bytes;
    if (!PyArg_ParseTuple(args, "O&siy*nn", native_host_graph, &graph, &name, &dtype, &dims, &address, &bytes))
        return NULL;
    ferrule_host_tensor weight = tensor_type(dtype, &dims);
    weight.data = (const void *)address;
    weight.bytes = (size_t)bytes;
    ferrule_status *status = ferrule_host_add_weight(graph, name, &weight);
    PyBuffer_Release(&dims);
    return native_none(status);
}

static PyObject *add_output(PyObject *Py_UNUSED(module), PyObject *args) {
    ferrule_host_graph *graph;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&s", native_host_graph, &graph, &name)) return NULL;
    return native_none(ferrule_host_add_output(graph, name));
}

// `values` is a tuple of the inputs' names and then the outputs', and `onnx` one of serialised nodes.
static PyObject *add_node(PyObject *Py_UNUSED(module), PyObject *args) {
    ferrule_host_graph *graph;
    const char *name, *reason;
    int repeatable;
    PyObject *values, *onnx;
    Py_ssize_t inputs;
    if (!PyArg_ParseTuple(args, "O&spO!nO!z", native_host_graph, &graph, &name, &repeatable, &PyTuple_Type, &values,
                          &inputs, &PyTuple_Type, &onnx, &reason)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_Size(values), size;
    const char **names = PyMem_Calloc((size_t)count, sizeof *names);
    if (!names) return PyErr_NoMemory();
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++) ok = (names[i] = native_name(PyTuple_GetItem(values, i)));
    ok = ok &&
         native_check(ferrule_host_add_node(graph, name, repeatable, names, inputs, names + inputs, count - inputs));
    PyMem_Free(names);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(onnx); i++) {
        char *bytes;
        ok = !PyBytes_AsStringAndSize(PyTuple_GetItem(onnx, i), &bytes, &size) &&
             native_check(ferrule_host_add_onnx(graph, bytes, (size_t)size));
    }
    return ok ? native_none(reason ? ferrule_host_keep_node(graph, reason) : NULL) : NULL;
}

// Takes the item over. A failure leaves no list.
static void append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
    Py_XDECREF(item);
}

// Whether it is supported, then its nodes, their reasons, its inputs and its outputs.
static PyObject *describe_group(const ferrule_host_graph *graph, const ferrule_host_group *group) {
    PyObject *nodes = PyList_New(0), *reasons = PyList_New(0), *inputs = PyList_New(0), *outputs = PyList_New(0);
    for (size_t i = 0; i < group->node_count; i++) {
        append(&nodes, PyLong_FromSize_t(group->nodes[i]));
        append(&reasons, native_decode(ferrule_host_reason(graph, group->nodes[i])));
    }
    for (size_t i = 0; i < group->input_count; i++) append(&inputs, native_decode_name(group->inputs[i]));
    for (size_t i = 0; i < group->output_count; i++) append(&outputs, native_decode_name(group->outputs[i]));
    return Py_BuildValue("NNNNN", PyBool_FromLong(group->is_supported), nodes, reasons, inputs, outputs);
}

static PyObject *partition(PyObject *Py_UNUSED(module), PyObject *args) {
    ferrule_host_graph *graph;
    PyObject *pairs;
    Py_ssize_t min_group_size;
    if (!PyArg_ParseTuple(args, "O&On", native_host_graph, &graph, &pairs, &min_group_size)) return NULL;
    ferrule_options *options = native_options(pairs);
    if (!options) return NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_host_partition(graph, NULL, options, (size_t)min_group_size));
    ferrule_options_free(options);
    PyObject *rows = native_check(status) ? PyList_New(0) : NULL;
    const ferrule_host_group *group;
    for (size_t i = 0; rows && (group = ferrule_host_group_at(graph, i)); i++)
        append(&rows, describe_group(graph, group));
    return rows;
}

PyMethodDef native_host_functions[] = {
    {"host_create", create, METH_NOARGS, NULL},          {"host_add_opset", add_opset, METH_VARARGS, NULL},
    {"host_add_value", add_value, METH_VARARGS, NULL},   {"host_add_weight", add_weight, METH_VARARGS, NULL},
    {"host_add_output", add_output, METH_VARARGS, NULL}, {"host_add_node", add_node, METH_VARARGS, NULL},
    {"host_partition", partition, METH_VARARGS, NULL},   {0},
};
