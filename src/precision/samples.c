#include "precision/samples.h"

#include "graph/pointer_buffer.h"
#include "graph/space.h"
#include "graph/weight.h"

#define MOST_SAMPLES 1024
#define MOST_BYTES ((size_t)512 << 20)
// This many are kept however large they are.
#define FEWEST_KEPT 8

size_t fr_value_bytes(const ferrule_value *value) {
    if (!value) return 0;
    size_t bytes = value->kind == FERRULE_TENSOR ? fr_tensor_bytes(&value->tensor) + value->strings.bytes : 0;
    for (size_t i = 0; i < value->item_count; i++) bytes += fr_value_bytes(value->items[i]);
    return bytes;
}

static fr_key add_to_key(fr_key key, const ferrule_value *value) {
    if (!value) return fr_key_int(key, -1);
    if (value->kind == FERRULE_TENSOR) return fr_key_join(key, fr_tensor_key(&value->tensor));
    key = fr_key_int(key, (int64_t)value->item_count);
    for (size_t i = 0; i < value->item_count; i++) key = add_to_key(key, value->items[i]);
    return key;
}

static bool repeats_one_value(const ferrule_value *value) {
    if (!value) return true;
    if (value->kind != FERRULE_TENSOR || value->tensor.dtype == FERRULE_STRING) return false;
    size_t size = ferrule_dtype_size(value->tensor.dtype), bytes = fr_tensor_bytes(&value->tensor);
    const char *data = value->tensor.data;
    return bytes <= size || !memcmp(data, data + size, bytes - size);
}

static fr_status copy_inputs(fr_sample_inputs *sample, ferrule_value *const *inputs, size_t count) {
    FR_NEED(sample->inputs = fr_alloc(count, sizeof *sample->inputs));
    sample->input_count = count;
    bool all_repeat = true, has_several = false;
    for (size_t i = 0; i < count; i++) {
        ferrule_value **copy = &sample->inputs[i];
        if (inputs[i])
            FR_TRY(inputs[i]->place.space ? fr_value_copy_to(NULL, inputs[i], copy) : fr_value_copy(inputs[i], copy));
        sample->key = add_to_key(sample->key, *copy);
        sample->bytes += fr_value_bytes(*copy);
        all_repeat &= repeats_one_value(*copy);
        has_several |= *copy && ferrule_tensor_count(*copy) > 1;
    }
    sample->is_blank = all_repeat && has_several;
    return NULL;
}

static bool comes_before(fr_key a, fr_key b) {
    return a.high != b.high ? a.high < b.high : a.low < b.low;
}

// Takes ownership of `sample` unless it fails.
static fr_status insert(fr_samples *samples, fr_sample_inputs *sample) {
    fr_sample_list *kept = &samples->kept;
    size_t place = 0;
    while (place < kept->count && comes_before(kept->items[place]->key, sample->key)) place++;
    if (place < kept->count && fr_key_equal(kept->items[place]->key, sample->key)) {
        fr_sample_free(sample);
    } else {
        FR_NEED(FR_PUSH(NULL, *kept, sample));
        memmove(kept->items + place + 1, kept->items + place, (kept->count - 1 - place) * sizeof *kept->items);
        kept->items[place] = sample;
        samples->bytes += sample->bytes;
    }
    kept->items[place]->repeats++;
    samples->given++;
    return NULL;
}

fr_status fr_samples_add(fr_samples *samples, ferrule_value *const *inputs, size_t count) {
    fr_sample_inputs *sample = fr_alloc(1, sizeof *sample);
    FR_NEED(sample);
    sample->number = samples->given + 1;
    fr_status status = copy_inputs(sample, inputs, count);
    if (!status) status = insert(samples, sample);
    if (status) fr_sample_free(sample);
    return status;
}

fr_sample_inputs *fr_samples_take_surplus(fr_samples *samples) {
    size_t count = samples->kept.count;
    if (count <= FEWEST_KEPT || (count <= MOST_SAMPLES && samples->bytes <= MOST_BYTES)) return NULL;
    fr_sample_inputs *last = samples->kept.items[--samples->kept.count];
    samples->bytes -= last->bytes;
    return last;
}

void fr_sample_forget_outputs(fr_sample_inputs *sample) {
    fr_values_clear(sample->expected, sample->expected_count);
    fr_free(sample->expected);
    sample->expected = NULL;
    sample->expected_count = 0;
}

void fr_sample_free(fr_sample_inputs *sample) {
    fr_sample_forget_outputs(sample);
    fr_values_clear(sample->inputs, sample->input_count);
    fr_free(sample->inputs);
    fr_free(sample);
}

void fr_samples_free(fr_samples *samples) {
    for (size_t i = 0; i < samples->kept.count; i++) fr_sample_free(samples->kept.items[i]);
    fr_free(samples->kept.items);
    *samples = (fr_samples){0};
}

int fr_compare_sample_sizes(const void *a, const void *b) {
    const fr_sample_inputs *x = *(fr_sample_inputs *const *)a, *y = *(fr_sample_inputs *const *)b;
    if (x->bytes != y->bytes) return x->bytes < y->bytes ? -1 : 1;
    return comes_before(y->key, x->key) - comes_before(x->key, y->key);
}
