// A loaded model.
#ifndef FR_SESSION_SESSION_H
#define FR_SESSION_SESSION_H

#include "base/admission.h"
#include "base/histogram.h"
#include "session/edition.h"
#include "session/options.h"
#include "session/runtime.h"

struct ferrule_session {
    atomic_int references;
    ferrule_runtime *runtime;
    fr_settings settings;
    fr_model *model;       // its graph stays as the file has it
    bool is_trial;         // so its model is a view of another session's; see trial.h
    fr_prepared *prepared; // of its devices, when they are used outside any edition
    fr_device_set devices;
    _Atomic(fr_edition *) edition; // read it with fr_session_hold, unless the session never adopts choices
    fr_edition *editions;          // every one that it has had, the newest first

    fr_monitor monitor;
    fr_claim changing; // see fr_session_lock
    fr_claim steady;   // see fr_session_hold_steady

    fr_lane lane;
    fr_histogram latencies; // of whole runs, from their arrival
    fr_histogram waits;     // of those that had to queue
    fr_plain_time plain_time;
};

// Takes ownership of `model`, even on failure. `stored` is NULL, or the `portable` settings that a bundle kept.
// `choices` is copied, and may be NULL. Nothing is compiled, and no weight is prepared.
fr_status fr_session_create(ferrule_runtime *runtime, fr_model *model, const ferrule_options *options,
                            const fr_setting_list *stored, const fr_choices *choices, ferrule_session **session);

// Held while adding a device or a program to an open session. Runs go on meanwhile.
void fr_session_lock(ferrule_session *session);
void fr_session_unlock(ferrule_session *session);

#endif
