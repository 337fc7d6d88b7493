// Generating tokens with a language model. The conventions of ferrule.h apply.
//
// A generator is a loaded model, and any number of threads may use one at once. A token sequence is one text with its
// cache of keys and values, and one thread at a time may use it. It has nothing to do with ferrule_sequence_create,
// which makes ONNX's container of tensors. A call that fails or is cancelled leaves its sequences as they were.
#ifndef FERRULE_GENERATE_H
#define FERRULE_GENERATE_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ferrule_generator ferrule_generator;
typedef struct ferrule_token_sequence ferrule_token_sequence;

// How a token is chosen. Start from {sizeof(ferrule_sampling)}: a zero turns each step off, so that is greedy, as is
// NULL wherever one is taken. The steps apply in the order of the members.
typedef struct ferrule_sampling {
    size_t size;
    double repetition_penalty; // divides the positive logits of the sequence's tokens, and multiplies the negative ones
    double temperature;        // 0 takes the largest logit, and the members below then have no effect
    int64_t top_k;             // keeps this many of the likeliest tokens
    double top_p;              // keeps the fewest of the likeliest tokens whose probabilities add up to this
    // The random number follows from the seed and the sequence's length, so one seed serves a whole text and gives the
    // same text again. Without `has_seed` each draw is new.
    uint64_t seed;
    bool has_seed;
} ferrule_sampling;

// ---- Generators ----

// `path` is a folder of onnxruntime-genai or optimum, or a model or bundle that takes and gives past keys and values.
// Configuration files beside it are read. The options are those of a session.
FERRULE_API ferrule_status *ferrule_generator_open(ferrule_runtime *runtime, const char *path,
                                                   const ferrule_options *options, ferrule_generator **generator);
// Sequences keep their generator alive.
FERRULE_API void ferrule_generator_release(ferrule_generator *generator);

// The folder that has the configuration files, and so the tokenizer's.
FERRULE_API const char *ferrule_generator_folder(const ferrule_generator *generator);
// The number of logits for a position. Tokens are below it.
FERRULE_API size_t ferrule_generator_vocabulary_size(const ferrule_generator *generator);
// The most tokens that a sequence can hold, or 0 if no limit is known.
FERRULE_API size_t ferrule_generator_context_length(const ferrule_generator *generator);
// The tokens that end a text, as the configuration files have them.
FERRULE_API const int64_t *ferrule_generator_stop_tokens(const ferrule_generator *generator, size_t *count);
// The token that the decoder of an encoder-decoder model starts from, or -1.
FERRULE_API int64_t ferrule_generator_start_token(const ferrule_generator *generator);
// The session that decodes, for its reports and statistics.
FERRULE_API ferrule_session *ferrule_generator_decoder(const ferrule_generator *generator);
// The session of the encoder, or NULL if the model has none.
FERRULE_API ferrule_session *ferrule_generator_encoder(const ferrule_generator *generator);
// {"cache": "paged" or "dense", "cache_dtype", "cache_bytes" (of the pages in use), "last_row_only", "ragged_batches"}
FERRULE_API ferrule_status *ferrule_generator_describe(ferrule_generator *generator, char **json);

// Starts an empty sequence.
FERRULE_API ferrule_status *ferrule_generator_start(ferrule_generator *generator, ferrule_token_sequence **sequence);
// As ferrule_token_sequence_next for each of several sequences, which may differ in length, in one pass over the
// weights where the model allows it. `samplings` is NULL, or has an entry for each sequence.
FERRULE_API ferrule_status *ferrule_generator_next(ferrule_generator *generator,
                                                   ferrule_token_sequence *const *sequences, size_t count,
                                                   const ferrule_sampling *const *samplings, int64_t *tokens);
// Appends tokens[i] to sequences[i], likewise in one pass. This serves a search that chooses its own tokens.
FERRULE_API ferrule_status *ferrule_generator_append(ferrule_generator *generator,
                                                     ferrule_token_sequence *const *sequences, size_t count,
                                                     const int64_t *tokens);

// ---- Token sequences ----

FERRULE_API void ferrule_token_sequence_free(ferrule_token_sequence *sequence);
FERRULE_API size_t ferrule_token_sequence_length(const ferrule_token_sequence *sequence);
// They last until the sequence is next changed.
FERRULE_API const int64_t *ferrule_token_sequence_tokens(const ferrule_token_sequence *sequence);

// Runs the encoder of an encoder-decoder model, which each sequence needs once, before its first token. The inputs are
// for a batch of one, and an attention mask that is left out is all ones. Later forks share the result.
FERRULE_API ferrule_status *ferrule_token_sequence_encode(ferrule_token_sequence *sequence,
                                                          const char *const *input_names, ferrule_value *const *inputs,
                                                          size_t input_count);
// Has the model read these tokens. A token outside the vocabulary is FERRULE_INVALID_ARGUMENT, and more tokens than the
// context holds are FERRULE_LIMIT_EXCEEDED.
FERRULE_API ferrule_status *ferrule_token_sequence_append(ferrule_token_sequence *sequence, const int64_t *tokens,
                                                          size_t count);
// Copies out the logits of the last position. `count` must be the size of the vocabulary.
FERRULE_API ferrule_status *ferrule_token_sequence_logits(ferrule_token_sequence *sequence, float *logits,
                                                          size_t count);
// Chooses a token and appends it. The model reads that token in the next call that needs its logits, so the first token
// after a prompt comes at once, each later one costs one pass, and no pass is spent on the last.
FERRULE_API ferrule_status *ferrule_token_sequence_next(ferrule_token_sequence *sequence,
                                                        const ferrule_sampling *sampling, int64_t *token);
// Keeps the first `length` tokens.
FERRULE_API ferrule_status *ferrule_token_sequence_rewind(ferrule_token_sequence *sequence, size_t length);
// A sequence with the same tokens, which shares the cache until either changes it. Another thread may use the twin.
FERRULE_API ferrule_status *ferrule_token_sequence_fork(ferrule_token_sequence *sequence,
                                                        ferrule_token_sequence **twin);

// Gets each token as it is chosen, and returns whether to go on.
typedef bool (*ferrule_token_fn)(void *context, int64_t token);
// Appends up to `max_new_tokens` tokens. It ends early, with success, after a stop token (which is appended, but not
// given to `on_token`), when `on_token` returns false, or when its tokens have filled the context. NULL `stop_tokens`
// are the generator's, and `on_token` may be NULL. The tokens that were chosen before a failure stay.
FERRULE_API ferrule_status *ferrule_token_sequence_generate(ferrule_token_sequence *sequence,
                                                            const ferrule_sampling *sampling, size_t max_new_tokens,
                                                            const int64_t *stop_tokens, size_t stop_count,
                                                            ferrule_token_fn on_token, void *context);

// Makes one call that encodes, appends tokens or computes logits fail with FERRULE_CANCELLED: the one in flight, or
// else the next. Any thread or signal handler may call it. In a call on several sequences, cancelling the first acts
// soonest.
FERRULE_API void ferrule_token_sequence_cancel(ferrule_token_sequence *sequence);
// Withdraws a cancellation that no call has met yet.
FERRULE_API void ferrule_token_sequence_clear_cancel(ferrule_token_sequence *sequence);

#ifdef __cplusplus
}
#endif
#endif
