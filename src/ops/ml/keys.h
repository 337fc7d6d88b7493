// Finding where the elements of a tensor stand in a list of keys, by hashing.
#ifndef FR_OPS_ML_KEYS_H
#define FR_OPS_ML_KEYS_H

#include "ops/dictionary.h"
#include "ops/loops.h"

// Indexes a vector of strings or numbers. Both zeros are one key, and so are all NaNs.
fr_status fr_keys_index(const fr_tensor *keys, bool last_repeat_wins, fr_arena *arena, fr_dictionary *index);
// Finds `count` elements, at most FR_RUN, from `first` on. A place is FR_NO_ENTRY where the keys lack the element.
// Strings, floats and integers each match only keys of their own kind.
void fr_keys_find(const fr_dictionary *index, const fr_tensor *tensor, int64_t first, int64_t count, int32_t *places);

#endif
