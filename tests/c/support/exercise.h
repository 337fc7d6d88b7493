// Running any model on made-up inputs.
#ifndef TESTS_EXERCISE_H
#define TESTS_EXERCISE_H

#include "ferrule/ferrule.h"

// A value that suits the port, as far as a tensor, or a sequence or optional of one, can. Dynamic axes get `size`.
// Integers are mostly small, and with `wild` some are far out of any range.
ferrule_status *made_up_value(const ferrule_port *port, int64_t size, uint64_t seed, bool wild, ferrule_value **value);

// Runs the session once on such values. `digest`, unless it is NULL, gets a weighted sum of the float32 outputs.
ferrule_status *exercise(ferrule_session *session, int64_t size, uint64_t seed, bool wild, double *digest);

#endif
