// The calls on token sequences.
//
// A sequence's tokens are its whole visible state. The cache and the logits only save work: they may lag behind the
// tokens, and catch up when logits are needed. So a call that fails has only the tokens to put back.
#include <inttypes.h>

#include "generate/generator.h"
#include "generate/sampling.h"

// ---- What every call does ----

// Reports a cancellation once: the call that fails with it withdraws it.
static fr_status leave(fr_sequence *const *sequences, size_t count, fr_status status) {
    for (size_t i = 0; i < count; i++) {
        if (ferrule_status_code(status) == FERRULE_CANCELLED) ferrule_token_sequence_clear_cancel(sequences[i]);
        atomic_store_explicit(&sequences[i]->is_busy, false, memory_order_release);
    }
    return status;
}

static fr_status claim(const ferrule_generator *generator, fr_sequence *sequence) {
    if (!sequence) return fr_error(FERRULE_INVALID_ARGUMENT, "a sequence is NULL");
    if (sequence->generator != generator)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a sequence belongs to another generator");
    if (!atomic_exchange_explicit(&sequence->is_busy, true, memory_order_acquire)) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "a sequence is given twice, or another thread is using it");
}

static fr_status enter(const ferrule_generator *generator, fr_sequence *const *sequences, size_t count) {
    if (count && !sequences) return fr_error(FERRULE_INVALID_ARGUMENT, "the array of sequences is NULL");
    for (size_t i = 0; i < count; i++) {
        fr_status status = claim(generator, sequences[i]);
        if (status) return leave(sequences, i, status);
    }
    return NULL;
}

static ferrule_generator *generator_of(const fr_sequence *sequence) {
    return sequence ? sequence->generator : NULL;
}

// The last check for a cancellation comes after the last pass, so one that arrives during that pass is not put off.
static fr_status compute_logits(fr_sequence *const *sequences, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (sequences[i]->generator->encoder && !sequences[i]->source) {
            return fr_error(
                FERRULE_INVALID_ARGUMENT,
                "this is an encoder-decoder model, so a sequence needs the encoder's inputs before any token");
        }
        if (sequences[i]->tokens.count) continue;
        return fr_error(FERRULE_INVALID_ARGUMENT, "the sequence is empty, so it has no logits; append %s first",
                        sequences[i]->source ? "the decoder's start token" : "a token");
    }
    FR_TRY(fr_catch_up(sequences, count));
    for (size_t i = 0; i < count; i++) FR_TRY(fr_stop_check((fr_stop){&sequences[i]->is_cancelled}));
    return NULL;
}

// Checks that the context can hold `added` more tokens, and allocates room for them.
static fr_status make_room(fr_sequence *sequence, size_t added) {
    size_t length = sequence->tokens.count, limit = (size_t)sequence->generator->context_length;
    if (limit && added > limit) {
        return fr_error(FERRULE_LIMIT_EXCEEDED,
                        "the text is too long: it has %zu tokens, and the model's context holds %zu", added, limit);
    }
    if (limit && added > limit - length) {
        return fr_error(FERRULE_LIMIT_EXCEEDED,
                        "the context is full: the sequence has %zu tokens, %zu more were to be added, and the model "
                        "takes %zu; rewind it or start another",
                        length, added, limit);
    }
    while (added > sequence->tokens.capacity - length)
        FR_NEED(fr_list_grow(NULL, &sequence->tokens.items, &sequence->tokens.capacity, sizeof(int64_t)));
    return NULL;
}

// ---- Starting, forking and freeing ----

static fr_status create(ferrule_generator *generator, fr_sequence **sequence) {
    FR_NEED(*sequence = fr_alloc(1, sizeof **sequence));
    atomic_fetch_add(&generator->references, 1);
    (*sequence)->generator = generator;
    return NULL;
}

ferrule_status *ferrule_generator_start(ferrule_generator *generator, fr_sequence **sequence) {
    if (!generator || !sequence)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a generator and a place for the sequence are needed");
    return create(generator, sequence);
}

static fr_status encode(fr_sequence *sequence, const char *const *names, ferrule_value *const *inputs, size_t count) {
    if (!sequence->generator->encoder)
        return fr_error(FERRULE_INVALID_ARGUMENT, "the model has no encoder, so a sequence starts with no inputs");
    if (sequence->source)
        return fr_error(FERRULE_INVALID_ARGUMENT, "the encoder has run for this sequence already; start another");
    fr_stop stop = {&sequence->is_cancelled};
    fr_source_text *source = NULL;
    fr_status status = fr_source_text_encode(sequence->generator, names, inputs, count, stop, &source);
    if (!status) status = fr_stop_check(stop);
    if (!status) sequence->source = fr_source_text_retain(source);
    fr_source_text_release(source);
    return status;
}

ferrule_status *ferrule_token_sequence_encode(fr_sequence *sequence, const char *const *input_names,
                                              ferrule_value *const *inputs, size_t input_count) {
    FR_TRY(enter(generator_of(sequence), &sequence, 1));
    return leave(&sequence, 1, encode(sequence, input_names, inputs, input_count));
}

static fr_status copy_state(const fr_sequence *sequence, fr_sequence **twin) {
    FR_TRY(create(sequence->generator, twin));
    fr_sequence *made = *twin;
    made->source = fr_source_text_retain(sequence->source);
    made->logits = (fr_logits){ferrule_value_retain(sequence->logits.holder), sequence->logits.numbers};
    FR_TRY(make_room(made, sequence->tokens.count));
    for (size_t i = 0; i < sequence->tokens.count; i++)
        made->tokens.items[made->tokens.count++] = sequence->tokens.items[i];
    return fr_kv_cache_share(&sequence->cache, &made->cache);
}

ferrule_status *ferrule_token_sequence_fork(fr_sequence *sequence, fr_sequence **twin) {
    if (!twin) return fr_error(FERRULE_INVALID_ARGUMENT, "'twin' is NULL");
    *twin = NULL;
    FR_TRY(enter(generator_of(sequence), &sequence, 1));
    fr_status status = copy_state(sequence, twin);
    if (status) {
        ferrule_token_sequence_free(*twin);
        *twin = NULL;
    }
    return leave(&sequence, 1, status);
}

void ferrule_token_sequence_free(fr_sequence *sequence) {
    if (!sequence) return;
    fr_kv_cache_clear(&sequence->cache);
    fr_joined_sources_clear(&sequence->joined);
    fr_source_text_release(sequence->source);
    ferrule_value_release(sequence->logits.holder);
    ferrule_generator_release(sequence->generator);
    fr_free(sequence->tokens.items);
    fr_free(sequence);
}

// ---- Tokens ----

size_t ferrule_token_sequence_length(const fr_sequence *sequence) {
    return sequence ? sequence->tokens.count : 0;
}

const int64_t *ferrule_token_sequence_tokens(const fr_sequence *sequence) {
    return sequence ? sequence->tokens.items : NULL;
}

static fr_status check_tokens(const ferrule_generator *generator, const int64_t *tokens, size_t count) {
    if (!tokens) return fr_error(FERRULE_INVALID_ARGUMENT, "the array of tokens is NULL");
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] >= 0 && tokens[i] < generator->vocabulary_size) continue;
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "the token %" PRId64 " (at index %zu) is out of range: the vocabulary has 0 to %" PRId64,
                        tokens[i], i, generator->vocabulary_size - 1);
    }
    return NULL;
}

// What an append that fails goes back to. Computing the logits again would give them only to within rounding.
typedef struct checkpoint {
    int64_t read;
    fr_logits logits;
} checkpoint;

static void restore(fr_sequence *sequence, const checkpoint *before, size_t added) {
    sequence->tokens.count -= added;
    fr_forget_after(sequence, before->read);
    if (sequence->cache.length != before->read || sequence->logits.holder) return;
    sequence->logits = (fr_logits){ferrule_value_retain(before->logits.holder), before->logits.numbers};
}

// Each sequence gets `added` of the tokens, and has room for them.
static fr_status add_and_read(fr_sequence *const *sequences, size_t count, const int64_t *tokens, size_t added,
                              checkpoint *before) {
    for (size_t i = 0; i < count; i++) {
        fr_sequence *sequence = sequences[i];
        before[i] = (checkpoint){sequence->cache.length, sequence->logits};
        ferrule_value_retain(sequence->logits.holder);
        memcpy(sequence->tokens.items + sequence->tokens.count, tokens + i * added, added * sizeof *tokens);
        sequence->tokens.count += added;
    }
    fr_status status = compute_logits(sequences, count);
    for (size_t i = 0; i < count; i++) {
        if (status) restore(sequences[i], &before[i], added);
        ferrule_value_release(before[i].logits.holder);
    }
    return status;
}

static fr_status append(fr_sequence *const *sequences, size_t count, const int64_t *tokens, size_t added) {
    if (!count || !added) return NULL;
    FR_TRY(check_tokens(sequences[0]->generator, tokens, count * added));
    // The tokens are copied first because they may be a sequence's own, which move when it grows.
    checkpoint *before = fr_alloc(count, sizeof *before + added * sizeof *tokens);
    FR_NEED(before);
    tokens = memcpy(before + count, tokens, count * added * sizeof *tokens);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < count; i++) status = make_room(sequences[i], added);
    if (!status) status = add_and_read(sequences, count, tokens, added, before);
    fr_free(before);
    return status;
}

ferrule_status *ferrule_token_sequence_append(fr_sequence *sequence, const int64_t *tokens, size_t count) {
    FR_TRY(enter(generator_of(sequence), &sequence, 1));
    return leave(&sequence, 1, append(&sequence, 1, tokens, count));
}

ferrule_status *ferrule_generator_append(ferrule_generator *generator, fr_sequence *const *sequences, size_t count,
                                         const int64_t *tokens) {
    FR_TRY(enter(generator, sequences, count));
    return leave(sequences, count, append(sequences, count, tokens, 1));
}

ferrule_status *ferrule_token_sequence_rewind(fr_sequence *sequence, size_t length) {
    FR_TRY(enter(generator_of(sequence), &sequence, 1));
    if (length > sequence->tokens.count) {
        return leave(&sequence, 1,
                     fr_error(FERRULE_INVALID_ARGUMENT, "cannot rewind to %zu tokens: the sequence has only %zu",
                              length, sequence->tokens.count));
    }
    sequence->tokens.count = length;
    fr_forget_after(sequence, (int64_t)length);
    return leave(&sequence, 1, NULL);
}

// ---- Logits and choices ----

static fr_status copy_logits(fr_sequence *sequence, float *logits, size_t count) {
    size_t size = (size_t)sequence->generator->vocabulary_size;
    if (!logits || count != size) return fr_error(FERRULE_INVALID_ARGUMENT, "room for %zu logits is needed", size);
    FR_TRY(compute_logits(&sequence, 1));
    memcpy(logits, sequence->logits.numbers, size * sizeof *logits);
    return NULL;
}

ferrule_status *ferrule_token_sequence_logits(fr_sequence *sequence, float *logits, size_t count) {
    FR_TRY(enter(generator_of(sequence), &sequence, 1));
    return leave(&sequence, 1, copy_logits(sequence, logits, count));
}

// Adds the likely cause to the error for a NaN, if the pages have less range than the model's own cache.
static fr_status explain_nan(const ferrule_generator *generator, fr_status status) {
    const fr_cache_form *form = &generator->self;
    bool is_narrowed = form->pool && form->page_dtype != form->tensors.items[0].dtype;
    if (ferrule_status_code(status) != FERRULE_INVALID_MODEL || !is_narrowed || form->page_dtype != FERRULE_FLOAT16)
        return status;
    return fr_context(status, "the option 'precision' makes the cache float16, which holds nothing above 65504");
}

static fr_status choose(fr_sequence *const *sequences, size_t count, const ferrule_sampling *const *samplings,
                        int64_t *tokens) {
    if (count && !tokens) return fr_error(FERRULE_INVALID_ARGUMENT, "a place for the tokens is needed");
    for (size_t i = 0; i < count; i++) {
        FR_TRY(fr_sampling_check(samplings ? samplings[i] : NULL));
        FR_TRY(make_room(sequences[i], 1));
    }
    FR_TRY(compute_logits(sequences, count));
    for (size_t i = 0; i < count; i++) {
        const fr_sequence *each = sequences[i];
        fr_status status = fr_choose_token(samplings ? samplings[i] : NULL, each->logits.numbers,
                                           (size_t)each->generator->vocabulary_size, each->tokens.items,
                                           each->tokens.count, &tokens[i]);
        if (status) return explain_nan(each->generator, status);
    }
    for (size_t i = 0; i < count; i++) sequences[i]->tokens.items[sequences[i]->tokens.count++] = tokens[i];
    return NULL;
}

ferrule_status *ferrule_generator_next(ferrule_generator *generator, fr_sequence *const *sequences, size_t count,
                                       const ferrule_sampling *const *samplings, int64_t *tokens) {
    FR_TRY(enter(generator, sequences, count));
    return leave(sequences, count, choose(sequences, count, samplings, tokens));
}

ferrule_status *ferrule_token_sequence_next(fr_sequence *sequence, const ferrule_sampling *sampling, int64_t *token) {
    return ferrule_generator_next(generator_of(sequence), &sequence, 1, &sampling, token);
}

// The sequence is not claimed between tokens, so `on_token` may use it.
ferrule_status *ferrule_token_sequence_generate(fr_sequence *sequence, const ferrule_sampling *sampling,
                                                size_t max_new_tokens, const int64_t *stop_tokens, size_t stop_count,
                                                ferrule_token_fn on_token, void *context) {
    if (!sequence) return fr_error(FERRULE_INVALID_ARGUMENT, "a sequence is NULL");
    if (!stop_tokens) stop_tokens = ferrule_generator_stop_tokens(sequence->generator, &stop_count);
    for (size_t made = 0; made < max_new_tokens; made++) {
        int64_t token = 0;
        FR_TRY(ferrule_token_sequence_next(sequence, sampling, &token));
        for (size_t i = 0; i < stop_count; i++) {
            if (stop_tokens[i] == token) return NULL;
        }
        if (on_token && !on_token(context, token)) break;
        if ((int64_t)sequence->tokens.count == sequence->generator->context_length) break;
    }
    return NULL;
}

// ---- Cancelling: one store each, so that a signal handler may call them ----

void ferrule_token_sequence_cancel(fr_sequence *sequence) {
    if (sequence) atomic_store_explicit(&sequence->is_cancelled, true, memory_order_relaxed);
}

void ferrule_token_sequence_clear_cancel(fr_sequence *sequence) {
    if (sequence) atomic_store_explicit(&sequence->is_cancelled, false, memory_order_relaxed);
}
