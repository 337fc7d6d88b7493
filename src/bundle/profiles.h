// A session's profiles as JSON, and segments' profiles that follow from ranges of the model's inputs.
#ifndef FR_BUNDLE_PROFILES_H
#define FR_BUNDLE_PROFILES_H

#include "base/json.h"
#include "session/session.h"

void fr_edition_write_profiles(fr_edition *edition, fr_json *json, const char *name);
// Replaces the edition's profiles, or changes nothing.
fr_status fr_edition_read_profiles(fr_edition *edition, const cJSON *object);
// Gives the edition the profiles that `source`, which may be itself, has for the model's inputs, and derives those of
// its segments from them.
fr_status fr_edition_derive_profiles(fr_edition *edition, fr_edition *source);

// A range, as tensors for each of a graph's inputs. Elements are there where they are known.
enum { FR_MIN, FR_OPT, FR_MAX, FR_BOUND_COUNT };
typedef struct fr_bounds {
    fr_tensor *tensors[FR_BOUND_COUNT];
} fr_bounds;

// Follows a range of the model's inputs through the program, without running it. `profiles` has a list for each
// of the program's segments; those whose inputs' shapes depend on data, or on unknown operators, get nothing.
//
// A `recorded` range has the least and the greatest of each size apart, so its ends need not be inputs that the model
// takes: a decoder's fewest tokens come with its longest pasts. Such an end is followed as far as it goes.
fr_status fr_derive_profiles(const fr_program *program, const fr_bounds *inputs, bool recorded,
                             fr_profile_list *profiles);

#endif
