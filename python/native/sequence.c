// Sequence: the handle inside ferrule.TokenSequence, and the calls that run the model on one or several of them.
// _generator.py has checked the arguments. Tokens come as a buffer of int64.
#include "native.h"

#include <string.h>

#include "ferrule/backend.h"

typedef struct native_sequence {
    PyObject ob_base;
    ferrule_token_sequence *sequence;
    native_generator *owner;
    PyObject *inputs; // the encoder's Values, whose memory the library may read for as long as the sequence lives
    size_t length;    // as of the last call, so that any thread may ask for it
    bool in_use;      // by a call that has released the GIL
    bool cancelled;   // by `cancel`, as opposed to Ctrl-C, and no call has reported that yet
} native_sequence;

PyTypeObject *native_sequence_type;

PyObject *native_sequence_create(PyObject *generator, ferrule_token_sequence *sequence, PyObject *inputs) {
    native_sequence *self = (native_sequence *)PyType_GenericAlloc(native_sequence_type, 0);
    if (!self) {
        ferrule_token_sequence_free(sequence);
        return NULL;
    }
    self->sequence = sequence;
    self->owner = (native_generator *)Py_NewRef(generator);
    self->inputs = Py_NewRef(inputs);
    self->length = ferrule_token_sequence_length(sequence);
    return (PyObject *)self;
}

static void sequence_dealloc(PyObject *object) {
    native_sequence *self = (native_sequence *)object;
    WITHOUT_GIL(ferrule_token_sequence_free(self->sequence));
    Py_DECREF(self->inputs);
    Py_DECREF((PyObject *)self->owner);
    native_free_object(object);
}

PyObject *native_token_list(const int64_t *tokens, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *token = PyLong_FromLongLong(tokens[i]);
        if (!token || PyList_SetItem(list, (Py_ssize_t)i, token) < 0) Py_CLEAR(list);
    }
    return list;
}

static bool check_idle(const native_sequence *self) {
    return !self->in_use ||
           native_check(ferrule_status_create(FERRULE_INVALID_ARGUMENT, "another thread is using the sequence"));
}

// ---- Running the model ----

// The token count of a call that may be slow however quick the others have been.
#define ANY_TIME SIZE_MAX

// One call into the library. `run` does not need the GIL.
typedef struct model_call {
    ferrule_status *(*run)(void *call);
    native_sequence **rows; // at least one, all of one generator
    size_t row_count;
    size_t token_count; // how many the model reads, in all rows together
    // What the several `run` functions take and give.
    ferrule_token_sequence **sequences;
    const ferrule_sampling **samplings;
    void *data;
} model_call;

static void cancel_call(void *call) {
    ferrule_token_sequence_cancel(((model_call *)call)->rows[0]->sequence);
}

// Hearing Ctrl-C costs a few system calls, which a call is spared while calls of as many tokens prove quick.
// That holds only if it has no other call to wait behind.
static ferrule_status *run_once(model_call *call, bool *interrupted) {
    native_generator *owner = call->rows[0]->owner;
    bool is_quick = call->token_count < owner->quick_count;
    for (size_t i = 0; i < call->row_count; i++) call->rows[i]->in_use = true;
    double start = native_seconds_now();
    ferrule_status *status;
    bool is_spared = ++owner->calls == 1 && is_quick;
    WITHOUT_GIL(status = is_spared ? call->run(call) : native_hear_ctrl_c(call->run, cancel_call, call, interrupted));
    owner->calls--;
    bool was_quick = native_seconds_now() - start < NATIVE_QUICK_SECONDS;
    if (!status && was_quick != is_quick && call->token_count != ANY_TIME)
        owner->quick_count = call->token_count + was_quick;
    for (size_t i = 0; i < call->row_count; i++) {
        call->rows[i]->in_use = false;
        call->rows[i]->length = ferrule_token_sequence_length(call->rows[i]->sequence);
    }
    return status;
}

static bool run_model(model_call *call) {
    native_sequence *first = call->rows[0];
    for (;;) {
        for (size_t i = 0; i < call->row_count; i++)
            if (!check_idle(call->rows[i])) return false;
        bool interrupted = false;
        ferrule_status *status = run_once(call, &interrupted);
        bool stopped = ferrule_status_code(status) == FERRULE_CANCELLED, asked = false;
        if (interrupted && !first->cancelled) ferrule_token_sequence_clear_cancel(first->sequence);
        for (size_t i = 0; stopped && i < call->row_count; i++) {
            asked |= call->rows[i]->cancelled;
            call->rows[i]->cancelled = false;
            ferrule_token_sequence_clear_cancel(call->rows[i]->sequence);
        }
        if (!interrupted || !stopped || asked) return native_check(status);
        ferrule_status_free(status);
        // A handler that raises nothing wants the program to go on, so the call starts again.
        if (PyErr_CheckSignals() < 0) return false;
    }
}

// `settings` is None, or (repetition_penalty, temperature, top_k, top_p, seed, has_seed).
static bool parse_sampling(PyObject *settings, ferrule_sampling *sampling) {
    *sampling = (ferrule_sampling){.size = sizeof *sampling};
    if (settings == Py_None) return true;
    long long top_k;
    unsigned long long seed;
    int has_seed;
    if (!PyArg_ParseTuple(settings, "ddLdKp", &sampling->repetition_penalty, &sampling->temperature, &top_k,
                          &sampling->top_p, &seed, &has_seed))
        return false;
    sampling->top_k = top_k;
    sampling->seed = seed;
    sampling->has_seed = has_seed;
    return true;
}

// ---- One sequence ----

typedef struct encoder_inputs {
    const char **names;
    ferrule_value **values;
    size_t count;
} encoder_inputs;

static ferrule_status *run_encode(void *context) {
    const model_call *call = context;
    const encoder_inputs *inputs = call->data;
    return ferrule_token_sequence_encode(call->rows[0]->sequence, inputs->names, inputs->values, inputs->count);
}

// The two tuples keep the names and the Values alive while the GIL is released.
static PyObject *sequence_encode(PyObject *object, PyObject *args) {
    native_sequence *self = (native_sequence *)object;
    PyObject *names, *values;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &names, &PyTuple_Type, &values)) return NULL;
    size_t count = (size_t)PyTuple_Size(names);
    encoder_inputs inputs = {PyMem_Calloc(count + 1, sizeof(char *)), PyMem_Calloc(count + 1, sizeof(ferrule_value *)),
                             count};
    bool ok = inputs.names && inputs.values;
    if (!ok) PyErr_NoMemory();
    for (size_t i = 0; ok && i < count; i++) {
        PyObject *value = PyTuple_GetItem(values, (Py_ssize_t)i);
        inputs.names[i] = value ? native_name(PyTuple_GetItem(names, (Py_ssize_t)i)) : NULL;
        inputs.values[i] = inputs.names[i] ? native_value_of(value) : NULL;
        ok = inputs.values[i] != NULL;
    }
    ok = ok && run_model(&(model_call){run_encode, &self, 1, ANY_TIME, .data = &inputs});
    PyMem_Free(inputs.names);
    PyMem_Free(inputs.values);
    if (!ok) return NULL;
    Py_DECREF(self->inputs); // which was None
    self->inputs = Py_NewRef(values);
    Py_RETURN_NONE;
}

static ferrule_status *run_append(void *context) {
    const model_call *call = context;
    return ferrule_token_sequence_append(call->rows[0]->sequence, call->data, call->token_count);
}

static PyObject *sequence_append(PyObject *object, PyObject *tokens) {
    native_sequence *self = (native_sequence *)object;
    Py_buffer view;
    if (PyObject_GetBuffer(tokens, &view, PyBUF_SIMPLE) < 0) return NULL;
    bool ok = run_model(&(model_call){run_append, &self, 1, (size_t)view.len / sizeof(int64_t), .data = view.buf});
    PyBuffer_Release(&view);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static ferrule_status *run_logits(void *context) {
    const model_call *call = context;
    const native_sequence *self = call->rows[0];
    return ferrule_token_sequence_logits(self->sequence, ferrule_tensor_data(call->data),
                                         ferrule_tensor_count(call->data));
}

static PyObject *sequence_logits(PyObject *object, PyObject *Py_UNUSED(args)) {
    native_sequence *self = (native_sequence *)object;
    int64_t count = (int64_t)ferrule_generator_vocabulary_size(self->owner->generator);
    ferrule_value *logits = NULL;
    if (!native_check(ferrule_tensor_create(FERRULE_FLOAT32, &count, 1, &logits))) return NULL;
    if (run_model(&(model_call){run_logits, &self, 1, 1, .data = logits})) return native_value_to_python(logits);
    ferrule_value_release(logits);
    return NULL;
}

static ferrule_status *run_next(void *context) {
    const model_call *call = context;
    return ferrule_token_sequence_next(call->rows[0]->sequence, call->samplings[0], call->data);
}

static PyObject *sequence_next(PyObject *object, PyObject *settings) {
    native_sequence *self = (native_sequence *)object;
    ferrule_sampling sampling;
    int64_t token = 0;
    model_call call = {run_next, &self, 1, 1, .samplings = (const ferrule_sampling *[]){&sampling}, .data = &token};
    return parse_sampling(settings, &sampling) && run_model(&call) ? PyLong_FromLongLong(token) : NULL;
}

static PyObject *sequence_rewind(PyObject *object, PyObject *args) {
    native_sequence *self = (native_sequence *)object;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "n", &length) || !check_idle(self)) return NULL;
    ferrule_status *status;
    self->in_use = true;
    WITHOUT_GIL(status = ferrule_token_sequence_rewind(self->sequence, (size_t)length));
    self->in_use = false;
    self->length = ferrule_token_sequence_length(self->sequence);
    return native_none(status);
}

// It keeps the GIL, so that several threads may fork one prompt at once.
static PyObject *sequence_fork(PyObject *object, PyObject *Py_UNUSED(args)) {
    native_sequence *self = (native_sequence *)object;
    ferrule_token_sequence *twin = NULL;
    if (!check_idle(self) || !native_check(ferrule_token_sequence_fork(self->sequence, &twin))) return NULL;
    return native_sequence_create((PyObject *)self->owner, twin, self->inputs);
}

// Bytes, because making a list may start the garbage collector, and so let another thread change the sequence.
static PyObject *sequence_tokens(PyObject *object, PyObject *Py_UNUSED(args)) {
    native_sequence *self = (native_sequence *)object;
    if (!check_idle(self)) return NULL;
    return PyBytes_FromStringAndSize((const char *)ferrule_token_sequence_tokens(self->sequence),
                                     (Py_ssize_t)(self->length * sizeof(int64_t)));
}

static PyObject *sequence_cancel(PyObject *object, PyObject *Py_UNUSED(args)) {
    native_sequence *self = (native_sequence *)object;
    self->cancelled = true;
    ferrule_token_sequence_cancel(self->sequence);
    Py_RETURN_NONE;
}

static PyObject *sequence_clear_cancel(PyObject *object, PyObject *Py_UNUSED(args)) {
    native_sequence *self = (native_sequence *)object;
    if (!check_idle(self)) return NULL;
    self->cancelled = false;
    ferrule_token_sequence_clear_cancel(self->sequence);
    Py_RETURN_NONE;
}

static Py_ssize_t sequence_length(PyObject *self) {
    return (Py_ssize_t)((native_sequence *)self)->length;
}

static PyMethodDef methods[] = {
    {"append", sequence_append, METH_O, NULL},       {"logits", sequence_logits, METH_NOARGS, NULL},
    {"next", sequence_next, METH_O, NULL},           {"rewind", sequence_rewind, METH_VARARGS, NULL},
    {"fork", sequence_fork, METH_NOARGS, NULL},      {"tokens", sequence_tokens, METH_NOARGS, NULL},
    {"cancel", sequence_cancel, METH_NOARGS, NULL},  {"clear_cancel", sequence_clear_cancel, METH_NOARGS, NULL},
    {"encode", sequence_encode, METH_VARARGS, NULL}, {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, sequence_dealloc}, {Py_tp_methods, methods}, {Py_sq_length, sequence_length}, {0}};

PyType_Spec native_sequence_spec = {"ferrule._native.Sequence", sizeof(native_sequence), 0,
                                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

// ---- Several sequences in one pass ----

// Fills in the rows from a tuple of Sequences. The caller calls free_batch whether or not this succeeds.
static bool take_batch(PyObject *generator, PyObject *rows, model_call *call) {
    size_t count = call->row_count = call->token_count = (size_t)PyTuple_Size(rows);
    call->rows = PyMem_Calloc(count + 1, sizeof(native_sequence *));
    call->sequences = PyMem_Calloc(count + 1, sizeof(ferrule_token_sequence *));
    call->samplings = PyMem_Calloc(count + 1, sizeof(ferrule_sampling *));
    call->data = PyMem_Calloc(count + 1, sizeof(int64_t));
    if (!call->rows || !call->sequences || !call->samplings || !call->data) return PyErr_NoMemory() != NULL;
    bool ok = count > 0;
    for (size_t i = 0; ok && i < count; i++) {
        PyObject *row = PyTuple_GetItem(rows, (Py_ssize_t)i);
        call->rows[i] = (native_sequence *)row;
        ok = Py_TYPE(row) == native_sequence_type && (PyObject *)call->rows[i]->owner == generator;
        if (ok) call->sequences[i] = call->rows[i]->sequence;
    }
    if (!ok) PyErr_SetString(PyExc_TypeError, "expected Sequences of this Generator");
    return ok;
}

static void free_batch(model_call *call) {
    PyMem_Free(call->rows);
    PyMem_Free(call->sequences);
    PyMem_Free(call->samplings);
    PyMem_Free(call->data);
}

static ferrule_status *run_batch_next(void *context) {
    const model_call *call = context;
    return ferrule_generator_next(call->rows[0]->owner->generator, call->sequences, call->row_count, call->samplings,
                                  call->data);
}

PyObject *native_batch_next(PyObject *generator, PyObject *args) {
    PyObject *rows, *settings;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &rows, &PyTuple_Type, &settings)) return NULL;
    ferrule_sampling *samplings = PyMem_Calloc((size_t)PyTuple_Size(rows) + 1, sizeof *samplings);
    if (!samplings) return PyErr_NoMemory();
    model_call call = {.run = run_batch_next};
    bool ok = take_batch(generator, rows, &call);
    for (size_t i = 0; ok && i < call.row_count; i++) {
        PyObject *own = PyTuple_GetItem(settings, (Py_ssize_t)i);
        call.samplings[i] = &samplings[i];
        ok = own && parse_sampling(own, &samplings[i]);
    }
    PyObject *tokens = ok && run_model(&call) ? native_token_list(call.data, call.row_count) : NULL;
    free_batch(&call);
    PyMem_Free(samplings);
    return tokens;
}

static ferrule_status *run_batch_append(void *context) {
    const model_call *call = context;
    return ferrule_generator_append(call->rows[0]->owner->generator, call->sequences, call->row_count, call->data);
}

PyObject *native_batch_append(PyObject *generator, PyObject *args) {
    PyObject *rows;
    Py_buffer tokens;
    if (!PyArg_ParseTuple(args, "O!y*", &PyTuple_Type, &rows, &tokens)) return NULL;
    model_call call = {.run = run_batch_append};
    bool ok = take_batch(generator, rows, &call);
    if (ok && (size_t)tokens.len != call.row_count * sizeof(int64_t))
        ok = PyErr_Format(PyExc_ValueError, "expected a token for each sequence") != NULL;
    if (ok) memcpy(call.data, tokens.buf, (size_t)tokens.len);
    PyBuffer_Release(&tokens);
    ok = ok && run_model(&call);
    free_batch(&call);
    return ok ? Py_NewRef(Py_None) : NULL;
}
