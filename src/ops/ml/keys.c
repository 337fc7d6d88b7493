#include "ops/ml/keys.h"

#include <math.h>

#include "base/numbers.h"

// Gives words that are equal where the numbers are. `room` may hold the result.
static const int64_t *load_words(const fr_tensor *tensor, int64_t first, int64_t count, int64_t room[FR_RUN]) {
    if (tensor->dtype == FERRULE_INT64) return (const int64_t *)tensor->data + first;
    if (!fr_dtype_is_float(tensor->dtype)) {
        fr_load_ints(tensor, first, 1, count, room);
        return room;
    }
    double reals[FR_RUN];
    fr_load_reals(tensor, first, 1, count, reals);
    for (int64_t i = 0; i < count; i++) reals[i] = isnan(reals[i]) ? NAN : reals[i] + 0.0;
    return memcpy(room, reals, (size_t)count * sizeof *room);
}

static fr_string string_at(const fr_tensor *tensor, int64_t index) {
    fr_string string = ((const fr_string *)tensor->data)[index];
    return string.bytes ? string : (fr_string){"", 0};
}

fr_status fr_keys_index(const fr_tensor *keys, bool last_repeat_wins, fr_arena *arena, fr_dictionary *index) {
    int64_t count = fr_shape_count(&keys->shape), room[FR_RUN];
    FR_TRY(fr_dictionary_create(arena, count, keys->dtype == FERRULE_STRING, index));
    for (int64_t i = 0; i < count; i++) {
        int64_t at = last_repeat_wins ? count - 1 - i : i;
        if (keys->dtype == FERRULE_STRING)
            fr_dictionary_add_string(index, string_at(keys, at), (int32_t)at);
        else
            fr_dictionary_add_int(index, *load_words(keys, at, 1, room), (int32_t)at);
    }
    return NULL;
}

void fr_keys_find(const fr_dictionary *index, const fr_tensor *tensor, int64_t first, int64_t count, int32_t *places) {
    if (tensor->dtype == FERRULE_STRING) {
        for (int64_t i = 0; i < count; i++) places[i] = fr_dictionary_find_string(index, string_at(tensor, first + i));
        return;
    }
    int64_t room[FR_RUN];
    const int64_t *words = load_words(tensor, first, count, room);
    const fr_dictionary local = *index; // so that writing a place cannot change it
    for (int64_t i = 0; i < count; i++) places[i] = fr_dictionary_find_int(&local, words[i]);
}
