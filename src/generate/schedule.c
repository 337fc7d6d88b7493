// Turning the tokens that sequences have yet to read into passes. A sequence with several reads them alone, in chunks.
// Those with one each share passes, as far as the model allows.
#include "generate/generator.h"

// A chunk of this many tokens keeps the products compute-bound, and its activations small.
#define LARGEST_CHUNK 256
#define MOST_ROWS 64
// A pass over one token costs about as much as this many tokens add to a pass over a prompt.
#define TOKENS_PER_STEP 8

void fr_forget_after(fr_sequence *sequence, int64_t length) {
    if (length >= sequence->cache.length) return;
    const ferrule_generator *generator = sequence->generator;
    if (fr_is_past_switch(generator, length) != fr_is_past_switch(generator, sequence->cache.length)) length = 0;
    fr_kv_cache_truncate(&generator->self, &sequence->cache, length);
    ferrule_value_release(sequence->logits.holder);
    sequence->logits = (fr_logits){0};
}

static int64_t unread(const fr_sequence *sequence) {
    return (int64_t)sequence->tokens.count - sequence->cache.length;
}

// Each size of chunk is a signature, and each further pass reads the weights again. These sizes are 22 in all, and what
// is left of a prompt after its largest chunks takes at most three passes.
static int64_t chunk_size(int64_t count) {
    if (count >= LARGEST_CHUNK) return LARGEST_CHUNK;
    return count >= 64 ? count / 64 * 64 : count > 16 ? count / 16 * 16 : count;
}

// A decoder that has a starter takes one token at a time. So many new tokens are read sooner by starting over, unless
// that would make the encoder's keys again.
static bool should_start_over(const fr_sequence *sequence) {
    const fr_decoder *starter = &sequence->generator->starter;
    if (!starter->session || !sequence->cache.length) return starter->session;
    int64_t passes = 1 + (int64_t)sequence->tokens.count / TOKENS_PER_STEP;
    return !sequence->source && !starter->one_token && unread(sequence) > passes;
}

typedef struct call {
    fr_sequence *const *sequences;
    size_t count;
} call;

static fr_status run_pass(const call *whole, fr_pass *pass) {
    for (size_t i = 0; i < whole->count; i++) FR_TRY(fr_stop_check((fr_stop){&whole->sequences[i]->is_cancelled}));
    pass->stop = (fr_stop){&whole->sequences[0]->is_cancelled};
    return fr_pass_run(pass);
}

// Reads until at most one token is left, and that one can share a pass.
static fr_status read_alone(const call *whole, fr_sequence *sequence) {
    const ferrule_generator *generator = sequence->generator;
    // After a rewind, the last token is read again for its logits.
    if (!unread(sequence) && !sequence->logits.holder) fr_forget_after(sequence, sequence->cache.length - 1);
    // The model tells a long text by the length of its mask, so the first chunk of one must itself be long.
    if (fr_is_past_switch(generator, (int64_t)sequence->tokens.count) &&
        !fr_is_past_switch(generator, sequence->cache.length)) {
        fr_forget_after(sequence, 0);
        FR_TRY(run_pass(whole, &(fr_pass){&sequence, 1, generator->switch_length + 1}));
    }
    for (bool starts_over; (starts_over = should_start_over(sequence)) || unread(sequence) > 1;) {
        int64_t count = starts_over ? (int64_t)sequence->tokens.count : chunk_size(unread(sequence));
        bool one_token = starts_over ? generator->starter.one_token : generator->decoder.one_token;
        FR_TRY(run_pass(whole, &(fr_pass){&sequence, 1, one_token ? 1 : count, starts_over}));
    }
    return NULL;
}

static bool can_join(const fr_sequence *first, const fr_sequence *other) {
    const ferrule_generator *generator = first->generator;
    if (fr_is_past_switch(generator, (int64_t)first->tokens.count) !=
        fr_is_past_switch(generator, (int64_t)other->tokens.count))
        return false;
    return !generator->decoder.one_row && (generator->is_ragged || first->cache.length == other->cache.length) &&
           fr_source_texts_can_join(generator, first->source, other->source);
}

fr_status fr_catch_up(fr_sequence *const *sequences, size_t count) {
    call whole = {sequences, count};
    for (size_t i = 0; i < count; i++) FR_TRY(read_alone(&whole, sequences[i]));
    for (size_t first = 0; first < count; first++) {
        if (!unread(sequences[first])) continue;
        fr_sequence *rows[MOST_ROWS] = {sequences[first]};
        int64_t row_count = 1;
        for (size_t i = first + 1; i < count && row_count < MOST_ROWS; i++) {
            if (unread(sequences[i]) && can_join(rows[0], sequences[i])) rows[row_count++] = sequences[i];
        }
        FR_TRY(run_pass(&whole, &(fr_pass){rows, row_count, 1}));
    }
    return NULL;
}
