#include "cache/profile.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "graph/demand.h"
#include "graph/element.h"

#define MAX_SAMPLES 1024
#define MAX_SAMPLE_BYTES ((size_t)16 << 20)

struct fr_sample {
    fr_signature *signature;
    int64_t count;
};

// The number of elements of an input that belong to the signature.
static int64_t keyed_count(const fr_tensor *tensor) {
    return tensor->data ? fr_shape_count(&tensor->shape) : 0;
}

static bool element_below(const fr_tensor *a, const fr_tensor *b, int64_t index) {
    if (fr_dtype_is_float(a->dtype)) return fr_get_real(a, index) < fr_get_real(b, index);
    return fr_get_int(a, index) < fr_get_int(b, index);
}

static void copy_element(fr_tensor *to, const fr_tensor *from, int64_t index) {
    size_t size = ferrule_dtype_size(to->dtype);
    memcpy((char *)to->data + index * size, (const char *)from->data + index * size, size);
}

static bool tensors_alike(const fr_tensor *known, const fr_tensor *other) {
    if (known->dtype != other->dtype || known->shape.rank != other->shape.rank) return false;
    return !known->data || (fr_shape_equal(&known->shape, &other->shape) && (other->data || !keyed_count(known)));
}

bool fr_signatures_alike(const fr_signature *signature, const fr_inputs *other) {
    for (size_t i = 0; i < other->count; i++) {
        if (!tensors_alike(&signature->tensors[i], fr_inputs_at(other, i))) return false;
    }
    return true;
}

static bool holds(const fr_profile *profile, const fr_inputs *inputs) {
    for (size_t i = 0; i < inputs->count; i++) {
        const fr_tensor *min = &profile->min->tensors[i], *max = &profile->max->tensors[i];
        const fr_tensor *tensor = fr_inputs_at(inputs, i);
        if (fr_tensor_is_absent(tensor)) continue;
        if (!tensors_alike(min, tensor)) return false;
        for (int axis = 0; axis < min->shape.rank; axis++) {
            int64_t size = tensor->shape.dims[axis];
            if (size < min->shape.dims[axis] || size > max->shape.dims[axis]) return false;
        }
        for (int64_t element = keyed_count(min) - 1; element >= 0; element--) {
            if (element_below(tensor, min, element) || element_below(max, tensor, element)) return false;
        }
    }
    return true;
}

static void widen(fr_profile *profile, const fr_inputs *inputs) {
    for (size_t i = 0; i < inputs->count; i++) {
        fr_tensor *min = &profile->min->tensors[i], *max = &profile->max->tensors[i];
        const fr_tensor *tensor = fr_inputs_at(inputs, i);
        for (int axis = 0; axis < min->shape.rank; axis++) {
            min->shape.dims[axis] = fr_min(min->shape.dims[axis], tensor->shape.dims[axis]);
            max->shape.dims[axis] = fr_max(max->shape.dims[axis], tensor->shape.dims[axis]);
        }
        for (int64_t element = keyed_count(min) - 1; element >= 0; element--) {
            if (element_below(tensor, min, element)) copy_element(min, tensor, element);
            if (element_below(max, tensor, element)) copy_element(max, tensor, element);
        }
    }
}

// Sets the key and the breadth.
static void measure(fr_profile *profile) {
    profile->key = fr_key_join(fr_signature_key(&profile->min->inputs), fr_signature_key(&profile->max->inputs));
    profile->key = fr_key_join(profile->key, fr_signature_key(&profile->opt->inputs));
    profile->breadth = 0;
    for (size_t i = 0; i < profile->min->inputs.count; i++) {
        const fr_tensor *min = &profile->min->tensors[i], *max = &profile->max->tensors[i];
        for (int axis = 0; axis < min->shape.rank; axis++) {
            profile->breadth += log1p((double)(max->shape.dims[axis] - min->shape.dims[axis]));
        }
        for (int64_t element = keyed_count(min) - 1; element >= 0; element--) {
            if (!element_below(min, max, element)) continue;
            profile->breadth += log1p(fr_get_real(max, element) - fr_get_real(min, element));
        }
    }
}

static fr_status copy_signatures(const fr_inputs *min, const fr_inputs *opt, const fr_inputs *max,
                                 fr_profile *profile) {
    *profile = (fr_profile){fr_signature_create(min), fr_signature_create(opt), fr_signature_create(max)};
    if (profile->min && profile->opt && profile->max) return NULL;
    fr_profile_free(profile);
    return fr_out_of_memory();
}

fr_status fr_profile_create(const fr_inputs *min, const fr_inputs *opt, const fr_inputs *max, fr_profile *profile) {
    FR_TRY(copy_signatures(min, opt, max, profile));
    if (!fr_signatures_alike(profile->min, max) || !holds(profile, opt)) {
        fr_profile_free(profile);
        return fr_error(FERRULE_INVALID_ARGUMENT, "min, opt and max must have one rank, and be in that order");
    }
    measure(profile);
    return NULL;
}

fr_status fr_profile_span(const fr_inputs *a, const fr_inputs *opt, const fr_inputs *b, fr_profile *profile) {
    FR_TRY(copy_signatures(opt, opt, opt, profile));
    widen(profile, a);
    widen(profile, b);
    measure(profile);
    return NULL;
}

fr_status fr_profile_copy(const fr_profile *profile, fr_profile *copy) {
    FR_TRY(copy_signatures(&profile->min->inputs, &profile->opt->inputs, &profile->max->inputs, copy));
    copy->key = profile->key;
    copy->breadth = profile->breadth;
    copy->built = profile->built;
    return NULL;
}

void fr_profile_free(fr_profile *profile) {
    fr_free(profile->min);
    fr_free(profile->opt);
    fr_free(profile->max);
    *profile = (fr_profile){0};
}

fr_status fr_profiles_add(fr_profile_list *profiles, fr_profile *profile) {
    bool known = false;
    for (size_t i = 0; i < profiles->count; i++) known |= fr_key_equal(profiles->items[i].key, profile->key);
    if (known || !FR_PUSH(NULL, *profiles, *profile)) {
        fr_profile_free(profile);
        return known ? NULL : fr_out_of_memory();
    }
    size_t place = profiles->count - 1;
    for (; place > 0 && profiles->items[place - 1].breadth > profile->breadth; place--) {
        profiles->items[place] = profiles->items[place - 1];
    }
    profiles->items[place] = *profile;
    *profile = (fr_profile){0};
    return NULL;
}

fr_profile *fr_profiles_find(const fr_profile_list *profiles, const fr_inputs *inputs) {
    for (size_t i = 0; i < profiles->count; i++) {
        if (holds(&profiles->items[i], inputs)) return &profiles->items[i];
    }
    return NULL;
}

void fr_profiles_mark_built(fr_profile_list *profiles, fr_key key) {
    for (size_t i = 0; i < profiles->count; i++) profiles->items[i].built |= fr_key_equal(profiles->items[i].key, key);
}

fr_status fr_profiles_copy(const fr_profile_list *profiles, fr_profile_list *copies) {
    for (size_t i = 0; i < profiles->count; i++) {
        fr_profile copy;
        FR_TRY(fr_profile_copy(&profiles->items[i], &copy));
        FR_TRY(fr_profiles_add(copies, &copy));
    }
    return NULL;
}

void fr_profiles_free(fr_profile_list *profiles) {
    for (size_t i = 0; i < profiles->count; i++) fr_profile_free(&profiles->items[i]);
    fr_free(profiles->items);
    *profiles = (fr_profile_list){0};
}

static fr_status extend(fr_recording *recording, const fr_inputs *inputs) {
    for (size_t i = 0; i < recording->extents.count; i++) {
        if (!fr_signatures_alike(recording->extents.items[i].opt, inputs)) continue;
        widen(&recording->extents.items[i], inputs);
        return NULL;
    }
    if (recording->extents.count == MAX_SAMPLES) return NULL;
    fr_profile extent;
    FR_TRY(copy_signatures(inputs, inputs, inputs, &extent));
    if (FR_PUSH(NULL, recording->extents, extent)) return NULL;
    fr_profile_free(&extent);
    return fr_out_of_memory();
}

fr_status fr_recording_add(fr_recording *recording, const fr_inputs *inputs) {
    fr_key key = fr_signature_key(inputs);
    fr_sample *sample = fr_map_get(&recording->by_key, key);
    if (sample) {
        sample->count++;
        return NULL;
    }
    FR_TRY(extend(recording, inputs));
    if (recording->samples.count >= MAX_SAMPLES || recording->sample_bytes >= MAX_SAMPLE_BYTES) return NULL;

    FR_NEED(sample = fr_alloc(1, sizeof *sample));
    *sample = (fr_sample){fr_signature_create(inputs), 1};
    if (!sample->signature || !FR_PUSH(NULL, recording->samples, sample)) {
        fr_free(sample->signature);
        fr_free(sample);
        return fr_out_of_memory();
    }
    recording->sample_bytes += sample->signature->bytes;
    FR_NEED(fr_map_put(&recording->by_key, key, sample));
    return NULL;
}

static const fr_signature *commonest_in(const fr_recording *recording, const fr_profile *extent) {
    fr_sample commonest = {extent->opt, 0};
    for (size_t i = 0; i < recording->samples.count; i++) {
        const fr_sample *sample = recording->samples.items[i];
        if (sample->count > commonest.count && holds(extent, &sample->signature->inputs)) commonest = *sample;
    }
    return commonest.signature;
}

fr_status fr_recording_to_profiles(const fr_recording *recording, unsigned strategies, fr_profile_list *profiles) {
    fr_profile profile;
    for (size_t i = 0; (strategies & FR_STRATEGY_RANGE) && i < recording->extents.count; i++) {
        const fr_profile *extent = &recording->extents.items[i];
        const fr_signature *opt = commonest_in(recording, extent);
        FR_TRY(fr_profile_span(&extent->min->inputs, &opt->inputs, &extent->max->inputs, &profile));
        FR_TRY(fr_profiles_add(profiles, &profile));
    }
    for (size_t i = 0; (strategies & FR_STRATEGY_OPTIMAL) && i < recording->samples.count; i++) {
        const fr_inputs *inputs = &recording->samples.items[i]->signature->inputs;
        FR_TRY(fr_profile_span(inputs, inputs, inputs, &profile));
        FR_TRY(fr_profiles_add(profiles, &profile));
    }
    return NULL;
}

void fr_recording_free(fr_recording *recording) {
    for (size_t i = 0; i < recording->samples.count; i++) {
        fr_free(recording->samples.items[i]->signature);
        fr_free(recording->samples.items[i]);
    }
    for (size_t i = 0; i < recording->extents.count; i++) fr_profile_free(&recording->extents.items[i]);
    fr_free(recording->samples.items);
    fr_free(recording->extents.items);
    fr_map_free(&recording->by_key);
    *recording = (fr_recording){0};
}
