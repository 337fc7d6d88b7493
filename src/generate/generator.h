// A language model that is ready to generate, and its sequences.
//
//     files.c, config.c        find the graphs, and read the configuration
//     last_row.c               cuts a graph's head down to the last position
//     ports.c, graph_facts.c   learn what each input and output is for, and which batches the model can take
//     sequence.c               the calls on sequences, and their sampling
//     schedule.c               turns the tokens that sequences have yet to read into passes
//     pass.c                   feeds and runs one pass
//     cache.c, encoder.c       what passes read and leave behind
#ifndef FR_GENERATE_GENERATOR_H
#define FR_GENERATE_GENERATOR_H

#include "ferrule/generate.h"
#include "generate/cache.h"
#include "generate/files.h"
#include "session/session.h"

// What a decoder's input is for, if it is no part of a cache. A pass adds S tokens to each of B rows.
typedef enum fr_role {
    FR_TOKENS,         // [B, S]
    FR_MASK,           // [B, total]: 1 where a row has a token
    FR_POSITIONS,      // [B, S]: the place of each token in its own text
    FR_CACHE_PLACES,   // [S]: the place of each token along the cache's length axis
    FR_PAST_LENGTHS,   // [B]: each row's length before the pass
    FR_LENGTHS,        // [B]: and after it
    FR_LAST_PLACES,    // [B]: the place of each row's last token
    FR_TOTAL,          // the length of the cache's axis after the pass
    FR_USES_PAST,      // which branch of a merged decoder runs
    FR_LOGITS_TO_KEEP, // how many positions get logits
    FR_ENCODER_STATES,
    FR_ENCODER_MASK,
    FR_ROLE_COUNT,
} fr_role;

typedef struct fr_decoder {
    ferrule_session *session;
    int inputs[FR_ROLE_COUNT]; // FR_ABSENT for a role that it has no input for
    int logits;                // the output
    bool one_token, one_row;   // the most that a pass may have
} fr_decoder;

struct ferrule_generator {
    atomic_int references;
    fr_arena arena;
    fr_model_files files;
    fr_model_config config;

    fr_decoder decoder; // takes a past
    // Reads a text from its start, and takes no past: the other decoder of a pair, or the other branch of a merged one.
    // Its session is NULL if `decoder` does that too, from an empty past.
    fr_decoder starter;
    ferrule_session *encoder;
    int encoder_states; // the encoder's output

    fr_cache_form self; // grows with the text
    // Keys and values of the encoder's states. They come from the starter's `first_output` if they have one, and else
    // from the encoder's `output`.
    fr_cache_form cross;
    int64_t fixed_room;      // the length of a cache that is declared with a fixed size, or 0
    bool has_room;           // a dense cache is fed with room past its length
    bool is_ragged;          // rows of different lengths can share a pass
    bool can_pad_source;     // so can rows whose encoder's inputs differ in length
    bool has_last_row_only;  // the decoder computes the logits of one position
    int64_t vocabulary_size; // at least 1
    int64_t context_length;  // 0 for no limit
    // 0, or the longest text that has the short rotation of a long-context model such as Phi-3. A longer text has
    // another rotation at every position, so none of a cache serves on the other side of this length.
    int64_t switch_length;
};

// What the encoder made of one input. A sequence and its forks share it.
typedef struct fr_source_text {
    atomic_int references;
    int64_t length;      // of the states
    ferrule_value *mask; // [1, any], on the host
    fr_cache_tensor states_tensor;
    fr_kv_cache states;
    _Atomic(fr_kv_cache *) cross; // NULL until the first pass has made it, and then constant
} fr_source_text;

// The sources of a batch's rows, joined into dense inputs. They are kept, since the next pass likely has the same rows.
typedef struct fr_joined_sources {
    FR_LIST(fr_source_text *) rows;
    ferrule_value **inputs; // by the decoder's input
    size_t input_count;
} fr_joined_sources;

// The logits of one position, in a value that other sequences may share.
typedef struct fr_logits {
    ferrule_value *holder;
    const float *numbers;
} fr_logits;

struct ferrule_token_sequence {
    ferrule_generator *generator;
    atomic_bool is_busy, is_cancelled;
    FR_LIST(int64_t) tokens;
    fr_kv_cache cache; // of the tokens that the model has read, which are the first `cache.length`
    fr_logits logits;  // zeroed, or those of the last token that the model has read
    fr_source_text *source;
    fr_joined_sources joined;
};

typedef ferrule_token_sequence fr_sequence;

static inline bool fr_is_past_switch(const ferrule_generator *generator, int64_t length) {
    return generator->switch_length && length > generator->switch_length;
}

// ---- ports.c ----

// The output that has the logits, or FR_ABSENT.
int fr_find_logits(const fr_model *model, const fr_model_config *config);
// Whether the decoder has inputs that an encoder must provide.
bool fr_decoder_needs_encoder(const fr_model *model);
// Fills in the decoders and the caches' tensors, once the sessions are open. Sizes that are not declared stay unknown.
fr_status fr_generator_find_ports(ferrule_generator *generator);

// ---- graph_facts.c ----

// What the decoder's graph shows about itself.
typedef struct fr_graph_facts {
    int64_t table_length;   // the fewest rows of any table that positions index, or 0
    int64_t switch_length;  // the number that the mask's length is compared with, or 0
    bool appends_at_length; // attention writes each row's keys after that row's own length, and does not concatenate
    bool needs_room;        // and the cache must have room for them already
    // The logits depend on the mask or on the cache's shape, other than through GroupQueryAttention and that
    // comparison.
    bool sees_padded_length;
    bool reads_mask;         // the logits depend on the elements of the mask,
    bool reads_positions;    // of the positions,
    bool reads_encoder_mask; // and of the encoder's mask
    bool sees_other_lengths; // a row's logits depend on the largest position in the batch
    bool mixes_rows;         // or on the other rows' activations
} fr_graph_facts;

// This also fills in the sizes of cache tensors that are not declared, where the graph shows them.
fr_status fr_graph_facts_find(ferrule_generator *generator, fr_graph_facts *facts);

// ---- last_row.c ----

// Has the graph compute this output for the last position alone, where that is sure to leave its values as they were.
fr_status fr_keep_last_row(fr_model *model, int output, bool *is_cut);

// ---- whole_caches.c ----

// Has the layers that evict from a window-sized cache append to one that holds every position.
fr_status fr_keep_whole_caches(fr_graph *graph);

// ---- encoder.c ----

fr_status fr_source_text_encode(ferrule_generator *generator, const char *const *names, ferrule_value *const *inputs,
                                size_t count, fr_stop stop, fr_source_text **source);
fr_source_text *fr_source_text_retain(fr_source_text *source);
void fr_source_text_release(fr_source_text *source);
// Keeps the cross-attention keys and values among a run's outputs, unless a fork has kept its own already.
fr_status fr_source_text_keep_cross(const ferrule_generator *generator, fr_source_text *source,
                                    ferrule_value *const *outputs);
// Whether two sources, which may both be NULL, can be rows of one pass.
bool fr_source_texts_can_join(const ferrule_generator *generator, const fr_source_text *a, const fr_source_text *b);
// Sets the decoder's inputs that come from the rows' sources. Cross-attention's are left out for the starter.
fr_status fr_source_texts_feed(const fr_decoder *decoder, fr_sequence *const *rows, int64_t count, fr_arena *arena,
                               ferrule_value **inputs);
void fr_joined_sources_clear(fr_joined_sources *joined);

// ---- pass.c ----

typedef struct fr_pass {
    fr_sequence *const *rows;
    int64_t row_count;
    int64_t token_count; // that each row reads
    bool starts_over;    // the starter reads the first tokens of one row, whatever its cache has
    fr_stop stop;
} fr_pass;

// Has each row read its next tokens. A failure leaves each with the cache and the logits that it had.
fr_status fr_pass_run(const fr_pass *pass);

// ---- schedule.c ----

// Has the model read all the tokens of each sequence, none of which is empty, so that each has its logits. After a
// failure some may have been read.
fr_status fr_catch_up(fr_sequence *const *sequences, size_t count);
// Has the model forget all but the first `length` tokens, or perhaps more.
void fr_forget_after(fr_sequence *sequence, int64_t length);

#endif
