// Backends to partition over, which take any operator that they are not told to refuse, and small models as text.
//
// "loose" serves any shape and has the devices "loose:0" and "loose:1". "rigid" compiles for exact shapes.
#ifndef TESTS_OFFLOAD_H
#define TESTS_OFFLOAD_H

#include <cJSON.h>
#include <stdatomic.h>

#include "ferrule/backend.h"
#include "support/check.h"

typedef struct offload_state {
    ferrule_runtime *runtime;
    bool (*refuses)(const char *backend, const ferrule_node *node); // NULL takes everything
    const char *fails_to_build;                                     // an operator that "loose" accepts in vain
    bool gives_zeros;                                               // "loose" does
    int64_t failing_allocation; // counted from 1, from the start of the next opening; 0 for none
    atomic_bool holds_runs;     // they wait in "loose", but can be cancelled
    atomic_int held;            // how many are waiting so
    atomic_int calls[2];        // of any kind, on each device of "loose"
    atomic_int compiles, runs, open_devices;
} offload_state;

extern offload_state offload;

int offload_set_up(void **state);
int offload_tear_down(void **state);
#define OFFLOAD_TEST(name) cmocka_unit_test_setup_teardown(name, offload_set_up, offload_tear_down)

// `script` is like "x y: a = Add x y; b = Relu a: b a": float32 inputs, nodes named as their outputs, and outputs.
// The model calls them i0, i1... and o0, o1... `options` is "name=value name=value".
ferrule_status *offload_try_open(const char *script, const char *options, ferrule_session **session);
ferrule_session *offload_open(const char *script, const char *options);

// The elements are -1.5, -0.5, 0.5 and so on.
ferrule_value *offload_vector(int64_t length);
// Feeds offload_vector to each input, and gives the first output.
ferrule_value *offload_run(ferrule_session *session, int64_t length);
// The same, as text such as "0 0 0.5". Lasts until the next call.
const char *offload_answer(ferrule_session *session, int64_t length);

cJSON *offload_report(ferrule_session *session);
// The segments, as in "loose:0(a b) cpu(c)". Lasts until the next call.
const char *offload_layout(ferrule_session *session);
void assert_summary_has(ferrule_session *session, const char *words);

#endif
