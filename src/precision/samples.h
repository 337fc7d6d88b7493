// The sample inputs that a calibration and a search work from.
#ifndef FR_PRECISION_SAMPLES_H
#define FR_PRECISION_SAMPLES_H

#include "base/hash.h"
#include "graph/value.h"

typedef struct fr_sample_inputs {
    fr_key key;             // of the inputs' contents
    ferrule_value **inputs; // one for each input that may be fed, or NULL; the sample's own copies, on the host
    size_t input_count, bytes;
    size_t number;  // among those given, from 1
    size_t repeats; // how often it was given
    // Every input repeats one value, as in a feed that is only meant to show shapes. It tells nothing of ranges.
    bool is_blank;
    bool is_held_back;        // neither the calibration nor the layers' sensitivities come from it
    ferrule_value **expected; // float32's outputs, if there was room to keep them
    size_t expected_count;
} fr_sample_inputs;

typedef FR_LIST(fr_sample_inputs *) fr_sample_list;

// Distinct samples in the order of their keys. That is as good as a random order, and does not depend on the order in
// which they came. A zeroed struct is empty.
typedef struct fr_samples {
    fr_sample_list kept;
    size_t bytes;
    size_t given; // repeats and dropped samples included
} fr_samples;

// Copies the inputs, unless an equal sample is there already.
fr_status fr_samples_add(fr_samples *samples, ferrule_value *const *inputs, size_t count);
// If the samples are too many or too large, removes the last and hands it over. Otherwise it returns NULL.
fr_sample_inputs *fr_samples_take_surplus(fr_samples *samples);
void fr_samples_free(fr_samples *samples);

void fr_sample_forget_outputs(fr_sample_inputs *sample);
void fr_sample_free(fr_sample_inputs *sample);
// For qsort on a list: the smallest first.
int fr_compare_sample_sizes(const void *a, const void *b);

// The bytes of a value's elements. `value` may be NULL.
size_t fr_value_bytes(const ferrule_value *value);

#endif
