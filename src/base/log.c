#include "base/log.h"

#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/admission.h"
#include "base/escape.h"

// The sink and its context change together under a sequence lock, which is odd during a change. No lock is held
// while the sink runs, so it may call the library, and the process may fork.
static atomic_uint sequence;
static _Atomic(ferrule_log_fn) current_sink;
static _Atomic(void *) current_context;
static atomic_int lowest_level = INT_MAX;
static _Thread_local bool is_muted;

void ferrule_set_logger(ferrule_log_fn sink, void *context, ferrule_log_level level) {
    unsigned even;
    do {
        even = sequence & ~1U;
    } while (!atomic_compare_exchange_weak(&sequence, &even, even + 1));
    current_sink = sink;
    current_context = context;
    lowest_level = sink ? (int)level : INT_MAX;
    sequence++;
}

bool fr_log_enabled(ferrule_log_level level) {
    return (int)level >= atomic_load_explicit(&lowest_level, memory_order_relaxed) && !is_muted;
}

bool fr_log_mute(bool mute) {
    bool was_muted = is_muted;
    is_muted = mute;
    return was_muted;
}

void ferrule_log(ferrule_log_level level, const char *format, ...) {
    if (!fr_log_enabled(level)) return;
    char raw[2048], message[sizeof raw];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    fr_escape(message, sizeof message, raw);

    ferrule_log_fn sink;
    void *context;
    unsigned even;
    do {
        even = sequence & ~1U;
        sink = current_sink;
        context = current_context;
    } while (sequence != even);
    fr_turn_pause(); // the sink may block
    if (sink) sink(context, level, message);
}
