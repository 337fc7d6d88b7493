// The encoder's side of an encoder-decoder model: running it once, and feeding what it made to each pass.
#include <inttypes.h>

#include "base/numbers.h"
#include "generate/generator.h"
#include "graph/element.h"
#include "graph/pointer_buffer.h"
#include "graph/space.h"
#include "onnx/ports.h"
#include "session/call.h"

fr_source_text *fr_source_text_retain(fr_source_text *source) {
    if (source) atomic_fetch_add_explicit(&source->references, 1, memory_order_relaxed);
    return source;
}

static void free_cache(fr_kv_cache *cache) {
    if (cache) fr_kv_cache_clear(cache);
    fr_free(cache);
}

void fr_source_text_release(fr_source_text *source) {
    if (!source || atomic_fetch_sub_explicit(&source->references, 1, memory_order_acq_rel) != 1) return;
    free_cache(source->cross);
    fr_kv_cache_clear(&source->states);
    ferrule_value_release(source->mask);
    fr_free(source);
}

// The states are joined into a batch as the tensors of a dense cache are.
static fr_cache_form form_of_states(fr_cache_tensor *tensor) {
    return (fr_cache_form){.tensors = {tensor, 1, 1}};
}

static int cross_output(const fr_cache_tensor *tensor) {
    return tensor->first_output == FR_ABSENT ? tensor->output : tensor->first_output;
}

fr_status fr_source_text_keep_cross(const ferrule_generator *generator, fr_source_text *source,
                                    ferrule_value *const *outputs) {
    const fr_cache_form *form = &generator->cross;
    if (source->cross) return NULL;
    fr_kv_cache *cross = fr_alloc(1, sizeof *cross), *none = NULL;
    ferrule_value **values = fr_alloc(form->tensors.count, sizeof *values);
    for (size_t i = 0; values && i < form->tensors.count; i++)
        values[i] = outputs[cross_output(&form->tensors.items[i])];
    fr_cache_batch batch = {form, &cross, 1, source->length};
    fr_status status = cross && values ? fr_cache_store(&batch, values, &source->length) : fr_out_of_memory();
    if (status || !atomic_compare_exchange_strong(&source->cross, &none, cross)) free_cache(cross);
    fr_free(values);
    return status;
}

// ---- Encoding ----

static fr_status create_ones(ferrule_dtype dtype, int64_t length, ferrule_value **ones) {
    FR_TRY(fr_value_create(dtype, &(fr_shape){2, {1, length}}, ones));
    for (int64_t i = 0; i < length; i++) fr_set_real(&(*ones)->tensor, i, 1);
    return NULL;
}

// A negative index would count from the end of the embedding table, and give a wrong answer in silence.
static fr_status check_source_tokens(const ferrule_value *tokens) {
    for (int64_t i = 0; tokens->tensor.data && i < fr_shape_count(&tokens->tensor.shape); i++) {
        int64_t token = fr_get_int(&tokens->tensor, i);
        if (token < 0) return fr_error(FERRULE_INVALID_ARGUMENT, "the encoder's token %" PRId64 " is negative", token);
    }
    return NULL;
}

static fr_status bind_input(const fr_model *model, size_t index, ferrule_value *value, ferrule_value **feeds) {
    const ferrule_port *port = fr_input_port(model, index);
    if (!value || feeds[index])
        return fr_error(FERRULE_INVALID_ARGUMENT, "input '%s' is %s", port->name, value ? "fed twice" : "NULL");
    FR_TRY(fr_check_input(model, index, value));
    const fr_shape *shape = &value->tensor.shape;
    if (value->kind == FERRULE_TENSOR && shape->rank >= 2 && (shape->dims[0] != 1 || !fr_shape_count(shape))) {
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "input '%s' is %s, but a sequence takes a batch of one that is not empty", port->name,
                        fr_shape_text(shape).chars);
    }
    if (strcmp(port->name, "input_ids") == 0 && fr_dtype_is_integer(ferrule_tensor_dtype(value)))
        FR_TRY(check_source_tokens(value));
    feeds[index] = ferrule_value_retain(value);
    return NULL;
}

// Keeps a copy of the encoder's mask, if it has one. One that the user left out is as long as the tokens.
static fr_status settle_mask(const fr_model *model, ferrule_value **feeds, fr_source_text *source) {
    ferrule_value **mask = NULL;
    const ferrule_value *tokens = NULL;
    for (size_t i = 0; i < model->inputs.count; i++) {
        if (strcmp(model->inputs.items[i].name, "attention_mask") == 0) mask = &feeds[i];
        if (!tokens && ferrule_tensor_rank(feeds[i]) >= 2) tokens = feeds[i];
    }
    if (mask && !*mask && tokens)
        FR_TRY(create_ones(model->inputs.items[mask - feeds].dtype, tokens->tensor.shape.dims[1], mask));
    if (!mask || ferrule_tensor_rank(*mask) != 2 || ferrule_tensor_dtype(*mask) == FERRULE_STRING) return NULL;
    return fr_value_copy_to(NULL, *mask, &source->mask);
}

static fr_status keep_states(const ferrule_generator *generator, ferrule_value *states, fr_source_text *source) {
    const fr_tensor *tensor = &states->tensor;
    if (ferrule_tensor_rank(states) != 3 || tensor->shape.dims[0] != 1 || !fr_dtype_is_float(tensor->dtype)) {
        return fr_error(FERRULE_UNSUPPORTED, "the encoder's states are %s %s, and not [1, length, width]",
                        ferrule_dtype_name(tensor->dtype), fr_shape_text(&tensor->shape).chars);
    }
    source->length = tensor->shape.dims[1];
    source->states_tensor = (fr_cache_tensor){"encoder_hidden_states", tensor->dtype, tensor->shape, .length_axis = 1,
                                              .input = generator->decoder.inputs[FR_ENCODER_STATES]};
    fr_cache_form form = form_of_states(&source->states_tensor);
    FR_TRY(fr_cache_store(&(fr_cache_batch){&form, (fr_kv_cache *[]){&source->states}, 1, source->length}, &states,
                          &source->length));
    return source->mask ? NULL : create_ones(FERRULE_INT64, source->length, &source->mask);
}

static fr_status call_encoder(const ferrule_generator *generator, ferrule_value **feeds, ferrule_value **outputs,
                              fr_stop stop) {
    size_t count = generator->encoder->model->outputs.count;
    bool *wanted = fr_alloc(count, sizeof *wanted);
    FR_NEED(wanted);
    wanted[generator->encoder_states] = true;
    for (size_t i = 0; !generator->starter.session && i < generator->cross.tensors.count; i++)
        wanted[cross_output(&generator->cross.tensors.items[i])] = true;
    fr_plan_call call = {feeds, outputs, .wanted = memchr(wanted, false, count) ? wanted : NULL};
    fr_status status = fr_session_call(generator->encoder, &(fr_execution){.stop = stop}, &call);
    fr_free(wanted);
    return status;
}

static fr_status run_encoder(const ferrule_generator *generator, ferrule_value **feeds, ferrule_value **outputs,
                             fr_stop stop, fr_source_text *source) {
    FR_TRY(settle_mask(generator->encoder->model, feeds, source));
    FR_TRY(call_encoder(generator, feeds, outputs, stop));
    for (size_t i = 0; generator->cross.space && i < generator->encoder->model->outputs.count; i++) {
        if (outputs[i] && outputs[i]->kind == FERRULE_TENSOR)
            FR_TRY(fr_value_move_to(generator->cross.space, &outputs[i]));
    }
    FR_TRY(keep_states(generator, outputs[generator->encoder_states], source));
    return generator->starter.session ? NULL : fr_source_text_keep_cross(generator, source, outputs);
}

fr_status fr_source_text_encode(ferrule_generator *generator, const char *const *names, ferrule_value *const *inputs,
                                size_t count, fr_stop stop, fr_source_text **source) {
    const fr_model *model = generator->encoder->model;
    size_t feed_count = fr_feed_count(generator->encoder), value_count = feed_count + model->outputs.count;
    if (count && (!inputs || (!names && count > model->inputs.count)))
        return fr_error(FERRULE_INVALID_ARGUMENT, "the encoder's inputs are NULL, or more than it has");
    FR_NEED(*source = fr_alloc(1, sizeof **source));
    atomic_init(&(*source)->references, 1);
    ferrule_value **feeds = fr_alloc(value_count, sizeof *feeds);
    FR_NEED(feeds);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < count; i++) {
        size_t index = i;
        if (names) status = fr_find_input(model, names[i], i, &index);
        if (!status) status = bind_input(model, index, inputs[i], feeds);
    }
    if (!status) status = run_encoder(generator, feeds, feeds + feed_count, stop, *source);
    fr_values_clear(feeds, value_count);
    fr_free(feeds);
    return fr_context(status, "the encoder");
}

// ---- Feeding a pass ----

static int64_t mask_length(const fr_source_text *source) {
    return source->mask->tensor.shape.dims[1];
}

bool fr_source_texts_can_join(const ferrule_generator *generator, const fr_source_text *a, const fr_source_text *b) {
    if (a == b) return true;
    if (a->states_tensor.shape.dims[2] != b->states_tensor.shape.dims[2]) return false;
    if (a->length == b->length && mask_length(a) == mask_length(b)) return true;
    // A speech encoder may give fewer states than its mask has places, and then padding would not line up.
    return generator->can_pad_source && mask_length(a) == a->length && mask_length(b) == b->length;
}

void fr_joined_sources_clear(fr_joined_sources *joined) {
    for (size_t i = 0; i < joined->rows.count; i++) fr_source_text_release(joined->rows.items[i]);
    fr_values_clear(joined->inputs, joined->input_count);
    fr_free(joined->rows.items);
    fr_free(joined->inputs);
    *joined = (fr_joined_sources){0};
}

static bool is_joined(const fr_joined_sources *joined, fr_sequence *const *rows, int64_t count) {
    for (int64_t row = 0; (int64_t)joined->rows.count == count && row < count; row++) {
        if (joined->rows.items[row] != rows[row]->source) return false;
    }
    return (int64_t)joined->rows.count == count;
}

// Shorter rows are padded on the left.
static fr_status feed_mask(const fr_decoder *decoder, fr_sequence *const *rows, int64_t count, ferrule_value **inputs) {
    int input = decoder->inputs[FR_ENCODER_MASK];
    if (input == FR_ABSENT) return NULL;
    int64_t width = 0;
    for (int64_t row = 0; row < count; row++) width = fr_max(width, mask_length(rows[row]->source));
    FR_TRY(fr_value_create(decoder->session->model->inputs.items[input].dtype, &(fr_shape){2, {count, width}},
                           &inputs[input]));
    for (int64_t row = 0; row < count; row++) {
        const fr_tensor *own = &rows[row]->source->mask->tensor;
        for (int64_t at = 0, padding = width - own->shape.dims[1]; at < width; at++)
            fr_set_real(&inputs[input]->tensor, row * width + at, at < padding ? 0 : fr_get_real(own, at - padding));
    }
    return NULL;
}

static fr_status batch_of(const fr_cache_form *form, fr_sequence *const *rows, int64_t count, fr_arena *arena,
                          fr_cache_batch *batch) {
    bool is_cross = form == &rows[0]->generator->cross;
    *batch = (fr_cache_batch){form, fr_arena_alloc(arena, (size_t)count, sizeof *batch->rows), count};
    FR_NEED(batch->rows);
    for (int64_t row = 0; row < count; row++) {
        batch->rows[row] = is_cross ? rows[row]->source->cross : &rows[row]->source->states;
        batch->extent = fr_max(batch->extent, rows[row]->source->length);
    }
    return NULL;
}

static fr_status feed_form(const fr_cache_form *form, fr_sequence *const *rows, int64_t count, fr_arena *arena,
                           ferrule_value **inputs) {
    fr_cache_batch batch;
    FR_TRY(batch_of(form, rows, count, arena, &batch));
    return fr_cache_feed(&batch, 0, arena, inputs);
}

static fr_status join(fr_sequence *const *rows, int64_t count, fr_arena *arena, fr_joined_sources *joined) {
    const ferrule_generator *generator = rows[0]->generator;
    size_t input_count = generator->decoder.session->model->inputs.count;
    FR_NEED(joined->inputs = fr_alloc(input_count, sizeof *joined->inputs));
    joined->input_count = input_count;
    fr_cache_form states = form_of_states(&rows[0]->source->states_tensor);
    if (states.tensors.items->input != FR_ABSENT) FR_TRY(feed_form(&states, rows, count, arena, joined->inputs));
    if (!generator->cross.pool) FR_TRY(feed_form(&generator->cross, rows, count, arena, joined->inputs));
    for (size_t i = 0; generator->cross.space && i < input_count; i++) {
        if (joined->inputs[i]) FR_TRY(fr_value_move_to(generator->cross.space, &joined->inputs[i]));
    }
    FR_TRY(feed_mask(&generator->decoder, rows, count, joined->inputs));
    for (int64_t row = 0; row < count; row++) {
        FR_NEED(FR_PUSH(NULL, joined->rows, rows[row]->source));
        fr_source_text_retain(rows[row]->source);
    }
    return NULL;
}

fr_status fr_source_texts_feed(const fr_decoder *decoder, fr_sequence *const *rows, int64_t count, fr_arena *arena,
                               ferrule_value **inputs) {
    const ferrule_generator *generator = rows[0]->generator;
    if (decoder == &generator->starter) {
        int states = decoder->inputs[FR_ENCODER_STATES];
        if (states != FR_ABSENT) inputs[states] = ferrule_value_retain(rows[0]->source->states.set->values[0]);
        return feed_mask(decoder, rows, count, inputs);
    }
    fr_joined_sources *joined = &rows[0]->joined;
    if (!is_joined(joined, rows, count)) {
        fr_joined_sources_clear(joined);
        fr_status status = join(rows, count, arena, joined);
        if (status) fr_joined_sources_clear(joined);
        FR_TRY(status);
    }
    for (size_t i = 0; i < joined->input_count; i++) {
        if (joined->inputs[i]) inputs[i] = ferrule_value_retain(joined->inputs[i]);
    }
    return generator->cross.pool ? feed_form(&generator->cross, rows, count, arena, inputs) : NULL;
}
