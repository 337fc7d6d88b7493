// Which of a model's inputs are caches of keys or values that its engines use where they lie.
#ifndef FR_SESSION_CACHE_PORTS_H
#define FR_SESSION_CACHE_PORTS_H

#include "session/session.h"

typedef enum fr_cache_use {
    FR_NO_PAGES,        // the input must be a dense tensor
    FR_PAGES_CONCAT,    // new positions follow the past's
    FR_PAGES_AT_LENGTH, // new positions go at each row's own length
    FR_PAGES_READ_ONLY, // it has no new positions and no present, as in cross-attention
} fr_cache_use;

typedef struct fr_cache_port {
    fr_cache_use use;
    bool holds_keys; // and not values
    int present;     // the output that it becomes, or -1
} fr_cache_port;

// Fills one for each of the model's required inputs. An input that takes pages may be fed a paged value. Its present is
// then that same value, or a dense tensor if an If took a branch that does not read the past.
fr_status fr_session_cache_ports(ferrule_session *session, fr_cache_port *ports);

#endif
