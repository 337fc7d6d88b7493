// Three backends that run Neg on float32, and whose compiles can be counted, held up and made to fail. "exact" has an
// engine for each signature. "wide" has one for any shape, and can save it. "ranked" is like it, with a
// range engine for each rank.
#ifndef TESTS_CACHE_MOCK_H
#define TESTS_CACHE_MOCK_H

#include <stdatomic.h>

#include "support/check.h"

typedef struct mock_state {
    atomic_int compiles, loads, live_engines, runs;
    atomic_int failure;         // the code that compiles fail with
    atomic_long failing_length; // if not 0, only compiles for this length fail
    atomic_bool rejects_blobs;
    atomic_size_t engine_bytes;
    atomic_size_t scratch_per_element;
    atomic_long range[3];          // min, opt and max of the last compile; 0 if it had none
    atomic_long range_of_last_run; // the max of the engine that ran
    const char *version;
    int rank; // of mock_run's input, whose sizes after the first are 1
} mock_state;

extern mock_state mock;

// cmocka fixtures, which make the runtime and reset `mock`.
int mock_set_up(void **state);
int mock_tear_down(void **state);
#define MOCK_TEST(name) cmocka_unit_test_setup_teardown(name, mock_set_up, mock_tear_down)

// Compiles for `length`, or all if that is 0, stop at a gate until it is opened.
void mock_close_gate(int64_t length);
void mock_await_arrival(void);
void mock_open_gate(void);
// For the child of a fork, where the threads at the gate are gone.
void mock_forget_gate(void);

// `text` has options, as "name=value name=value".
ferrule_session *mock_session(const char *text);
ferrule_session *mock_open_bundle(const char *path, const char *text);
// Runs a vector of `length`. A wrong answer is an error too. Any thread may call it.
ferrule_status *mock_run(ferrule_session *session, int64_t length);
int64_t mock_stat(ferrule_session *session, const char *name);
// Whether the text of the session's statistics, or of its report, has `words`.
bool mock_stats_say(ferrule_session *session, const char *words);
bool mock_report_says(ferrule_session *session, const char *words);

// A new empty folder, which mock_tear_down removes.
const char *mock_folder(void);

#endif
