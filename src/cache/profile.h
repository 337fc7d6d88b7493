// Profiles, which are ranges of signatures, and the recordings that they are made from. Not thread-safe.
#ifndef FR_CACHE_PROFILE_H
#define FR_CACHE_PROFILE_H

#include "base/map.h"
#include "cache/signature.h"

// Each size lies between those of `min` and `max`, and so does each element of a keyed input, which is one whose values
// decide shapes. Types, ranks and the shapes of keyed inputs are the same in all three signatures.
typedef struct fr_profile {
    fr_signature *min, *opt, *max;
    fr_key key;
    double breadth; // the logarithm of the number of signatures in it
    bool built;     // its engine has been compiled or loaded
} fr_profile;

typedef FR_LIST(fr_profile) fr_profile_list; // on the heap, with the tightest first

// Copies the three, and checks that they make a range.
fr_status fr_profile_create(const fr_inputs *min, const fr_inputs *opt, const fr_inputs *max, fr_profile *profile);
// The narrowest profile, tuned for `opt`, that holds all three. They must be alike.
fr_status fr_profile_span(const fr_inputs *a, const fr_inputs *opt, const fr_inputs *b, fr_profile *profile);
fr_status fr_profile_copy(const fr_profile *profile, fr_profile *copy);
void fr_profile_free(fr_profile *profile);
// Whether one profile can hold both signatures.
bool fr_signatures_alike(const fr_signature *signature, const fr_inputs *other);

// Takes ownership of the profile, even on failure. A duplicate is dropped.
fr_status fr_profiles_add(fr_profile_list *profiles, fr_profile *profile);
// The tightest profile that holds the inputs, or NULL.
fr_profile *fr_profiles_find(const fr_profile_list *profiles, const fr_inputs *inputs);
void fr_profiles_mark_built(fr_profile_list *profiles, fr_key key);
// Appends copies of `profiles`.
fr_status fr_profiles_copy(const fr_profile_list *profiles, fr_profile_list *copies);
void fr_profiles_free(fr_profile_list *profiles);

typedef enum fr_strategy { FR_STRATEGY_RANGE = 1, FR_STRATEGY_OPTIMAL = 2 } fr_strategy; // or both

typedef struct fr_sample fr_sample;

// A zeroed struct is empty.
typedef struct fr_recording {
    fr_map by_key;
    FR_LIST(fr_sample *) samples;
    size_t sample_bytes;
    FR_LIST(fr_profile) extents; // one for each set of signatures that are alike; `opt` is the first seen
} fr_recording;

// Once the recording is full, a new signature still widens the ranges, but is not itself kept.
fr_status fr_recording_add(fr_recording *recording, const fr_inputs *inputs);
fr_status fr_recording_to_profiles(const fr_recording *recording, unsigned strategies, fr_profile_list *profiles);
void fr_recording_free(fr_recording *recording);

#endif
