// A loaded model.
#ifndef FR_RUNTIME_SESSION_H
#define FR_RUNTIME_SESSION_H

#include "runtime/options.h"
#include "runtime/plan.h"
#include "runtime/runtime.h"

typedef struct fr_variant fr_variant;
typedef struct fr_batching fr_batching;

struct ferrule_session {
    atomic_int references;
    ferrule_runtime *runtime;
    fr_settings settings;
    fr_model *model; // its graph stays as the file has it
    fr_prepared *prepared;
    fr_device_set devices;
    fr_cache *cache;
    fr_program *program; // for runs that feed none of the inputs with a default

    pthread_mutex_t lock;           // guards `devices` once the session is open, and additions to `variants`
    _Atomic(fr_variant *) variants; // programs for runs that do feed some, made on demand
    fr_batching *batching;          // NULL unless batches are to be split
};

// Takes `model` over, whether or not it succeeds. `stored` is NULL, or the `portable` settings that a bundle kept.
// Nothing is compiled, and no weight is prepared.
fr_status fr_session_create(ferrule_runtime *runtime, fr_model *model, const ferrule_options *options,
                            const fr_setting_list *stored, ferrule_session **session);

#endif
