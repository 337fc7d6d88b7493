// Which of a model's inputs are caches of keys or values that its engines use where they lie.
#ifndef FR_SESSION_CACHE_PORTS_H
#define FR_SESSION_CACHE_PORTS_H

#include "session/session.h"

// Gives an array that the edition keeps, with one for each of the model's required inputs. An input that takes pages
// may be fed a paged value. Its present is then that same value, or a dense tensor if an If took a branch that does not
// read the past.
fr_status fr_edition_cache_ports(fr_edition *edition, const fr_cache_port **ports);

#endif
