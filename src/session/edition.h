// An edition is all of a session that follows from its choices of precision: programs, engines and prepared weights.
//
// A session has one edition at a time, and gets another when it adopts new choices. A run holds the edition that it
// began with, and the last holder of one that has been replaced frees it.
#ifndef FR_SESSION_EDITION_H
#define FR_SESSION_EDITION_H

#include "batch/split.h"
#include "choices/choices.h"
#include "session/plan.h"

struct fr_edition {
    atomic_int holders;
    ferrule_session *session;
    fr_edition *older; // see the session's `editions`
    fr_choices choices;
    fr_prepared *prepared;
    bool borrows_prepared;
    fr_cache *cache;
    bool lacks_recordings; // shapes of the model's inputs were recorded under other segments; read it while steady
    // A list that only grows. The first program serves ordinary runs. Those after it serve the other devices of
    // `batch_split`, and runs that feed inputs with a default.
    fr_program *program;
    FR_LIST(fr_program *) unfinished;  // kept because the cache refers to them
    fr_splitter *splitter;             // NULL unless `batch_split` is on
    const fr_program **batch_programs; // for each device that `batch_split` names, or NULL
};

// Call it under the session's lock, or while opening. `choices` is copied, and may be NULL. So may `prepared`, which is
// otherwise a store to use in place of a new one. The caller holds the result.
fr_status fr_edition_create(ferrule_session *session, const fr_choices *choices, fr_prepared *prepared,
                            fr_edition **edition);
// The session's current edition, which stays whole until it is released.
fr_edition *fr_session_hold(ferrule_session *session);
// It accepts NULL. It may block, so do not call it under the session's lock on an edition that has run.
void fr_edition_release(fr_edition *edition);
// As fr_session_hold, but no choices are adopted until the release, so a change to the edition is not lost.
fr_edition *fr_session_hold_steady(ferrule_session *session);
void fr_session_release_steady(fr_edition *edition);
void fr_session_free_editions(ferrule_session *session);

// Gives the layers of a copy of the model's graph their choices, or else the option `precision`.
void fr_edition_stamp(const fr_edition *edition, fr_graph *graph);
// Adds a program to the chain, under the lock. `fed` is copied; it and `first` may be NULL.
fr_status fr_edition_add_program(fr_edition *edition, const bool *fed, const ferrule_device *first, const char *prefix,
                                 fr_program **program);
// A program that takes at least the inputs with a default that `fed` marks.
fr_status fr_edition_program_for(fr_edition *edition, const bool *fed, const fr_program **program);

#endif
