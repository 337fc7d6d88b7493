// A loaded model.
#ifndef FR_SESSION_SESSION_H
#define FR_SESSION_SESSION_H

#include "base/admission.h"
#include "base/histogram.h"
#include "batch/split.h"
#include "session/options.h"
#include "session/plan.h"
#include "session/runtime.h"

struct ferrule_session {
    atomic_int references;
    ferrule_runtime *runtime;
    fr_settings settings;
    fr_model *model; // its graph stays as the file has it
    fr_prepared *prepared;
    fr_device_set devices;
    fr_cache *cache;
    // A list that only grows. The first program serves ordinary runs. Those after it serve the other devices of
    // `batch_split`, and runs that feed inputs with a default.
    fr_program *program;
    fr_splitter *splitter;             // NULL unless `batch_split` is on
    const fr_program **batch_programs; // for each device that `batch_split` names, or NULL

    fr_monitor monitor;
    fr_claim changing;                // see fr_session_lock
    FR_LIST(fr_program *) unfinished; // kept because the cache refers to them

    fr_lane lane;
    fr_histogram latencies; // of whole runs, from their arrival
    fr_histogram waits;     // of those that had to queue
};

// Takes ownership of `model`, even on failure. `stored` is NULL, or the `portable` settings that a bundle kept. Nothing
// is compiled, and no weight is prepared.
fr_status fr_session_create(ferrule_runtime *runtime, fr_model *model, const ferrule_options *options,
                            const fr_setting_list *stored, ferrule_session **session);

// Held while adding a device or a program to an open session. Runs go on meanwhile.
void fr_session_lock(ferrule_session *session);
void fr_session_unlock(ferrule_session *session);

// Adds a program to the chain, under the lock. `fed` is copied; it and `first` may be NULL.
fr_status fr_session_add_program(ferrule_session *session, const bool *fed, const ferrule_device *first,
                                 const char *prefix, fr_program **program);
// A program that takes at least the inputs with a default that `fed` marks.
fr_status fr_session_program_for(ferrule_session *session, const bool *fed, const fr_program **program);

#endif
