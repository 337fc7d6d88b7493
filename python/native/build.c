// The long calls behind Session.build, which report their progress to Python.
#include "native.h"

// A callback has no way to fail, so its exception is kept until the library's call is over.
typedef struct progress_callback {
    PyObject *function;             // may be None
    ferrule_calibrator *calibrator; // NULL, or what an exception cancels
    PyObject *error_type, *error, *traceback;
} progress_callback;

static void report_progress(void *context, size_t done, size_t total, const char *what) {
    progress_callback *callback = context;
    if (callback->function == Py_None || callback->error_type) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallFunction(callback->function, "nnN", (Py_ssize_t)done, (Py_ssize_t)total, native_decode(what));
    if (!result) {
        PyErr_Fetch(&callback->error_type, &callback->error, &callback->traceback);
        ferrule_calibrator_cancel(callback->calibrator);
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

// As native_check, but the callback's exception comes first.
static bool check_call(progress_callback *callback, ferrule_status *status) {
    if (!callback->error_type) return native_check(status);
    ferrule_status_free(status);
    PyErr_Restore(callback->error_type, callback->error, callback->traceback);
    return false;
}

PyObject *native_session_build(PyObject *self, PyObject *args) {
    const char *strategy;
    progress_callback callback = {0};
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "sO", &strategy, &callback.function)) return NULL;
    ferrule_status *status;
    WITHOUT_GIL(status = ferrule_session_build(session, strategy, report_progress, &callback));
    if (!check_call(&callback, status)) return NULL;
    Py_RETURN_NONE;
}

// ---- Calibration ----

PyObject *native_session_takes_calibration(PyObject *self, PyObject *Py_UNUSED(args)) {
    ferrule_session *session = native_session_of(self);
    if (!session) return NULL;
    bool takes;
    WITHOUT_GIL(takes = ferrule_session_takes_calibration(session));
    return PyBool_FromLong(takes);
}

static bool set_budget(ferrule_calibrator *calibrator, PyObject *max_error) {
    if (max_error == Py_None) return true;
    double value = PyFloat_AsDouble(max_error);
    return !PyErr_Occurred() && native_check(ferrule_calibrator_set_max_error(calibrator, value));
}

static bool add_samples(PyObject *self, PyObject *feeds, ferrule_calibrator *calibrator) {
    PyObject *iterator = PyObject_GetIter(feeds);
    bool ok = iterator;
    for (PyObject *feed; ok && (feed = PyIter_Next(iterator));) {
        ok = native_session_add_sample(self, feed, calibrator) && PyErr_CheckSignals() == 0;
        Py_DECREF(feed);
    }
    Py_XDECREF(iterator);
    return !PyErr_Occurred();
}

static ferrule_status *run_calibrator(void *callback) {
    return ferrule_calibrator_run(((progress_callback *)callback)->calibrator, report_progress, callback);
}

static void cancel_calibrator(void *callback) {
    ferrule_calibrator_cancel(((progress_callback *)callback)->calibrator);
}

static bool run_interruptibly(progress_callback *callback) {
    for (;;) {
        bool interrupted = false;
        ferrule_status *status;
        WITHOUT_GIL(status = native_hear_ctrl_c(run_calibrator, cancel_calibrator, callback, &interrupted));
        if (!interrupted || callback->error_type || ferrule_status_code(status) != FERRULE_CANCELLED)
            return check_call(callback, status);
        ferrule_status_free(status);
        // A handler that raises nothing wants the program to go on, so the run starts again.
        if (PyErr_CheckSignals() < 0) return false;
    }
}

static PyObject *describe(const ferrule_calibrator *calibrator) {
    char *json = NULL, *text = NULL;
    ferrule_status *status = ferrule_calibrator_report(calibrator, &json);
    PyObject *report = native_text(status, json);
    if (!report) return NULL;
    status = ferrule_calibrator_summary(calibrator, &text);
    return Py_BuildValue("NN", report, native_text(status, text));
}

// Returns the report and the summary.
PyObject *native_session_calibrate(PyObject *self, PyObject *args) {
    PyObject *feeds, *max_error;
    progress_callback callback = {0};
    ferrule_session *session = native_session_of(self);
    if (!session || !PyArg_ParseTuple(args, "OOO", &feeds, &max_error, &callback.function)) return NULL;
    if (!native_check(ferrule_calibrator_create(session, &callback.calibrator))) return NULL;
    bool ok = set_budget(callback.calibrator, max_error) && add_samples(self, feeds, callback.calibrator) &&
              run_interruptibly(&callback);
    PyObject *result = ok ? describe(callback.calibrator) : NULL;
    WITHOUT_GIL(ferrule_calibrator_free(callback.calibrator));
    return result;
}
