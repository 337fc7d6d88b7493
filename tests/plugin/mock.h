// A plug-in that uses all of backend.h, and nothing else of Ferrule's. It has two backends:
//
// "mock" compiles Neg, Add, Sub and two custom operators for a device with its own memory. Nothing on a stream runs
// until it is waited for, so a missing wait gives a wrong answer every time. New memory is full of NaNs.
//
// "inspector" takes any node, logs all that it can read of each segment, and copies its first input to its output.
#ifndef MOCK_H
#define MOCK_H

#include <stdatomic.h>

#include <ferrule/backend.h>

typedef struct mock_counters {
    atomic_int host_waits;   // calls that blocked the host while work was unfinished
    atomic_int stream_waits; // of one stream for another's event
    atomic_int uploads, downloads, kernels;
    atomic_int most_ahead; // the most kernels that were ever queued and not yet run
    atomic_int fills;      // of prepared weights
    atomic_int typed_buffers, allocations;
    atomic_int live;            // buffers, streams, events and drivers
    atomic_int failing_kernels; // set by tests: this many of the next kernels fail when they run
} mock_counters;

FERRULE_API extern mock_counters mock_state;

// Work on a stream. Operands are float32 unless the kernel says otherwise.
typedef struct mock_task {
    void (*run)(const struct mock_task *task);
    void *result;
    const void *a, *b;
    size_t count, a_count; // of the result's elements and a's
} mock_task;

extern const ferrule_driver mock_driver;
extern const ferrule_backend mock_inspector;

ferrule_status *mock_launch(ferrule_stream *stream, mock_task task);

static inline void *mock_pointer(ferrule_address address) {
    return address.memory ? (char *)address.memory + address.offset : NULL;
}

#endif
