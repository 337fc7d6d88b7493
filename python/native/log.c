// The library logs from its own threads, perhaps under its own locks, and perhaps while the interpreter shuts down.
// So the sink never touches Python: it queues the line, and the next call that returns to Python delivers it.
#include "native.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define MAX_QUEUED_LINES 100000

typedef struct log_line {
    struct log_line *next;
    ferrule_log_level level;
    char message[];
} log_line;

// Newest first. It takes no lock, which a forked child might inherit held.
static _Atomic(log_line *) queue;
static atomic_int queued_count;

static void enqueue(void *Py_UNUSED(context), ferrule_log_level level, const char *message) {
    if (atomic_load(&queued_count) >= MAX_QUEUED_LINES) return;
    size_t size = strlen(message) + 1;
    log_line *line = malloc(sizeof *line + size);
    if (!line) return;
    line->level = level;
    memcpy(line->message, message, size);
    atomic_fetch_add(&queued_count, 1);
    line->next = atomic_load(&queue);
    while (!atomic_compare_exchange_weak(&queue, &line->next, line)) continue;
}

void native_log_start(ferrule_log_level level) {
    ferrule_set_logger(enqueue, NULL, level);
}

static log_line *take_oldest_first(void) {
    log_line *oldest = NULL;
    for (log_line *line = atomic_exchange(&queue, NULL), *next; line; line = next) {
        next = line->next;
        line->next = oldest;
        oldest = line;
    }
    return oldest;
}

void native_log_flush(void) {
    if (!atomic_load_explicit(&queue, memory_order_relaxed)) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    bool interrupted = false;
    for (log_line *line = take_oldest_first(), *next; line; line = next) {
        next = line->next;
        PyObject *result = native_call("_log", "emit", "(iN)", (int)line->level, native_decode(line->message));
        if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
            interrupted = true;
            PyErr_Clear();
        } else if (!result) {
            PyErr_WriteUnraisable(NULL);
        }
        Py_XDECREF(result);
        free(line);
        atomic_fetch_sub(&queued_count, 1);
    }
    if (interrupted) PyErr_SetInterrupt();
    PyErr_Restore(type, value, traceback);
}
