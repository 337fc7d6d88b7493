// ferrule.Attention: the one operator that Attention, GroupQueryAttention, MultiHeadAttention and spelled-out attention
// become. Only expansions and rewrites make it; a model that names it has an unknown operator.
//
// B is the batch, H the query heads, G the key heads (a divisor of H), S the queries, N the new keys, P the positions
// of the past, T those of the present, D the size of a query or key, and E that of a value. Head h reads key head
// h / (H / G). For each row of the batch:
//
//   1. Queries and new keys are normalised, x / sqrt(mean(x^2) + epsilon) * weight, and then rotated.
//   2. New keys and values are rounded to the cache's type and stored as fr_cache_mode says, whether or not the
//      presents are asked for. The first `length` positions (fr_attention_row) are live. The others are absent: neither
//      their keys nor their values are read, so they may hold anything.
//   3. For each query and live key:
//          score = q . k * scale
//          score = tanh(score / softcap) * softcap
//          score += BIAS
//          score = fill.replaces ? fill.value : score + fill.value     if the key is ruled out; see fr_attention_fill
//          score += MASK                                               if MASK holds floats
//   4. Y = softmax(scores, sink) V, in IEEE arithmetic: a weight of 0 times a NaN is a NaN, and a row that is
//      -FLT_MAX throughout averages all live values, the future ones too. Without live keys Y is 0.
//
// Arithmetic is in float32, or in float64 if Q is. Each float input may have any float type, except that a past and its
// present have one type. Y has Q's type. Without a past, the presents have the types of K and V.
#ifndef FR_OPS_NN_INNER_ATTENTION_H
#define FR_OPS_NN_INNER_ATTENTION_H

#include "base/numbers.h"
#include "ops/builder.h"

// All but Q are optional. A node may have fewer inputs, so read them with fr_node_input or fr_call_input.
enum fr_attention_input {
    // Each of these three is [B, heads, length, size], or [B, length, heads * size] if the count of heads is a
    // parameter. Without K and V, either Q is `packed` or there are no new keys.
    FR_ATTENTION_Q,
    FR_ATTENTION_K,
    FR_ATTENTION_V,
    FR_ATTENTION_PAST_K, // [B, G, P, D]. Without new keys and LENGTHS, all rows may share a past of one row
    FR_ATTENTION_PAST_V, // [B, G, P, E]
    // These two broadcast to [B, H, S, T], but see `ragged_masks`.
    FR_ATTENTION_MASK,    // floats, or bools that are false where a key is ruled out
    FR_ATTENTION_BIAS,    // floats
    FR_ATTENTION_PADDING, // bool [B or 1, at least T]: false where a key is ruled out for all of a row's queries
    // The next five are int32 or int64, and fr_attention_row_at and fr_attention_angle read them.
    FR_ATTENTION_LENGTHS,      // [B]: each row's live keys, new ones included. With TOTAL it is one less (seqlens_k)
    FR_ATTENTION_TOTAL,        // one number: GroupQueryAttention's total_sequence_length. It brings that one's rules
    FR_ATTENTION_STARTS,       // [B]: where new keys go under FR_CACHE_AT_LENGTH without TOTAL; 0 if left out
    FR_ATTENTION_QUERY_COUNTS, // [B], with TOTAL: how many of a row's queries and new keys are not padding
    FR_ATTENTION_POSITIONS,    // [B or 1, at least S]: rows of COS and SIN, in place of the queries' positions
    FR_ATTENTION_COS,          // [any, R / 2]: the first R elements of each query and new key are rotated. N is S or 0
    FR_ATTENTION_SIN,
    FR_ATTENTION_SINKS,  // [H], or one for all heads: a score that takes part in the softmax but has no value
    FR_ATTENTION_Q_NORM, // [D]
    FR_ATTENTION_K_NORM, // [D]
    // int64 triples {size, fr_attention_relation, fr_attention_extent}: what a rewrite took for granted when it dropped
    // the nodes that made a mask. fr_attention_measure checks them if it has the elements, and nothing else reads them.
    FR_ATTENTION_ASSUMED,
    FR_ATTENTION_INPUTS,
};

typedef enum fr_attention_relation { FR_EQUALS, FR_AT_LEAST, FR_AT_MOST } fr_attention_relation;
// B, H, S, T and P.
typedef enum fr_attention_extent {
    FR_EXTENT_BATCH,
    FR_EXTENT_HEADS,
    FR_EXTENT_QUERIES,
    FR_EXTENT_KEYS,
    FR_EXTENT_PAST,
    FR_EXTENTS,
} fr_attention_extent;

// Any of them may be left out. TOTAL is the only input whose elements decide a shape, and only the presents'.
enum fr_attention_output {
    FR_ATTENTION_Y,         // [B, H, S, E], or [B, S, H * E] if Q has three axes
    FR_ATTENTION_PRESENT_K, // [B, G, T, D]
    FR_ATTENTION_PRESENT_V, // [B, G, T, E]
    FR_ATTENTION_OUTPUTS,
};

typedef enum fr_cache_mode {
    // The present is the past followed by the new keys: T = P + N.
    FR_CACHE_CONCAT,
    // The past is a buffer with room, and each row's new keys go at its own `write_at`. It needs LENGTHS.
    // Without TOTAL, T = P and the other positions keep what the past has. With it, T = max(P, total), and the
    // positions after the new keys are zeros; a backend may leave those alone where past and present are one buffer.
    FR_CACHE_AT_LENGTH,
} fr_cache_mode;

// The position of a row's first query among its keys. With TOTAL it follows GroupQueryAttention's rules instead.
typedef enum fr_alignment {
    FR_ALIGN_NEW_KEYS, // that of the first new key: P, or `write_at`
    FR_ALIGN_END,      // length - S, so that the last query stands at the last live key. It may be negative
    // As FR_ALIGN_NEW_KEYS, except that `causal` does not bind the last query. That differs only if N > S.
    FR_ALIGN_LAST_SEES_ALL,
} fr_alignment;

// A key is ruled out by its position (`causal`, `window`), by a flag (PADDING, a MASK of bools), or by both, and each
// case has its own fill. For example, with `min` the least float:
//
//                                                          by position     by flag       by both
//     scores + Where(causal & padding, 0, min)             add min         add min       add min
//     scores + causal_mask + padding_mask                  add min         add min       add -infinity
//     Where(causal, scores, min) + padding_mask            replace, min    add min       replace, -infinity
enum { FR_BY_POSITION, FR_BY_FLAG, FR_BY_BOTH, FR_FILL_CASES };
typedef struct fr_attention_fill {
    float value;
    bool replaces;
} fr_attention_fill;

typedef enum fr_masked_rows {
    FR_MASKED_ROWS_PLAIN, // whatever the softmax gives: NaN if every score is -infinity
    FR_MASKED_ROWS_ZERO,  // Y is 0 where BIAS + fill + MASK is -infinity for every live key, whatever Q, K and V hold
    FR_NAN_WEIGHTS_ZERO,  // the weights pass through Where(IsNaN(w), 0, w), and then multiply V
} fr_masked_rows;

// All zeros is plain attention over past and new keys.
typedef struct fr_attention_parameters {
    int64_t heads, key_heads; // H and G, for the inputs that have three axes; else they may be 0
    bool packed;              // Q is [B, S, (H + 2 G) * D], with the queries' heads, then the keys', then the values'
    fr_cache_mode cache;
    // With TOTAL and a window: the cache holds only a row's latest positions, and T = P >= window. When new keys would
    // not fit, the oldest go, P - window + 1 at a time. LENGTHS still counts every position. It takes no masks or bias.
    bool evicts;

    bool has_scale; // if not, the scale is 1 / sqrt(D)
    float scale;
    float softcap; // 0 for none

    // Nothing reads the answers to this many queries, which come before Q's. They have no rows in Q and Y, and need
    // none in MASK and BIAS, but count wherever S decides a position or a length. Only a specialised graph has them, so
    // they have no expansion.
    int64_t skipped_queries;
    fr_alignment alignment;
    bool causal;       // rules out the keys after a query's position plus `lookahead`
    int64_t lookahead; // not negative
    int64_t window;    // if not 0, rules out the keys at or before a query's position minus this
    fr_attention_fill fills[FR_FILL_CASES];
    fr_masked_rows masked_rows;
    // The source operator does not say what a NaN or an infinity does in a key or value that is ruled out by position.
    // A kernel may then skip such keys without a look at them. The fills by position replace with -infinity.
    bool may_skip;
    // The last axis of MASK and BIAS does not broadcast, and may be shorter than T. Beyond its end MASK is false or
    // -infinity, and BIAS is 0.
    bool ragged_masks;

    bool interleaved; // a rotated pair is two neighbours, and not elements i and i + R / 2
    float q_epsilon, k_epsilon;
} fr_attention_parameters;

// Gives all three cases one fill.
void fr_attention_fill_all(fr_attention_parameters *parameters, float value, bool replaces);
// Emits a node with all three outputs; the caller sets to NULL those that nothing reads, or they are computed. It
// returns NULL if the builder has failed.
fr_node *fr_emit_inner_attention(fr_builder *b, const fr_attention_parameters *parameters,
                                 fr_edge *const inputs[FR_ATTENTION_INPUTS]);
fr_attention_parameters fr_attention_parameters_of(const fr_node *node);

// ---- One call ----
//
// `in` has FR_ATTENTION_INPUTS entries, NULL where left out. None of these functions allocates unless it fails, so a
// step can keep the parameters and call them in each run.

typedef struct fr_attention_sizes {
    int64_t batch, heads, key_heads, queries, added, past, present; // B, H, G, S, N, P and T
    int64_t size, value_size, rotated;                              // D, E and R
    int64_t skipped;                                                // the parameter `skipped_queries`
    double scale;
    bool causal;        // the parameter, unless the alignment frees the only query
    bool last_sees_all; // the alignment frees the last of several queries, and there are keys after it
    bool is_prompt;     // TOTAL is S: queries and new keys start at 0, and rows may be padded at their end
    bool shares_past;   // there are several rows, and the past has one
} fr_attention_sizes;

void fr_attention_inputs_of(const fr_call *call, const fr_tensor *in[FR_ATTENTION_INPUTS]);
// Checks every input's shape. It reads no elements but ASSUMED's, and TOTAL's, which counts as P + N if it has no data.
fr_status fr_attention_measure(const fr_attention_parameters *parameters, const fr_tensor *const *in,
                               fr_attention_sizes *sizes);
fr_shape fr_attention_output_shape(const fr_attention_sizes *sizes, const fr_tensor *const *in, int output);

// Where queries, new keys or new values are. In an input with three axes, head h starts at element
// (first_head + h) * size of the last axis; `first_head` is 0 unless Q is packed.
typedef struct fr_attention_operand {
    int input;
    int64_t first_head, heads, length, size;
} fr_attention_operand;

// `which` is FR_ATTENTION_Q, FR_ATTENTION_K or FR_ATTENTION_V.
fr_attention_operand fr_attention_operand_of(const fr_attention_parameters *parameters, const fr_attention_sizes *sizes,
                                             int which);

typedef struct fr_attention_row {
    int64_t length;          // the live keys; at most T
    int64_t write_at, added; // the first `added` new keys go at [write_at, write_at + added), which is within T
    int64_t first_query;     // row i of Q stands at first_query + i,
    int64_t last_query;      // but for `causal` and `window` at most here: padding stands at the last live key
    // With `evicts`, the numbers above count from the past's first key, which is position `base`, and may pass T by up
    // to N. Once the queries have been answered, the first `dropped` keys go, and the rest move to the front.
    int64_t base, dropped;
} fr_attention_row;

// Reads and checks LENGTHS, STARTS and QUERY_COUNTS, which must be dense, for one row of the batch. It also checks that
// each fr_attention_angle of the row is within COS.
fr_status fr_attention_row_at(const fr_attention_parameters *parameters, const fr_attention_sizes *sizes,
                              const fr_tensor *const *in, int64_t batch, fr_attention_row *row);
// The row of COS and SIN for a query, and for the new key of the same index. `query` counts the skipped ones too.
// POSITIONS must be dense.
int64_t fr_attention_angle(const fr_attention_sizes *sizes, const fr_tensor *const *in, const fr_attention_row *row,
                           int64_t batch, int64_t query);

// The live keys that their position does not rule out for a query are [*from, *to), which may be empty.
static inline void fr_attention_visible(const fr_attention_parameters *parameters, const fr_attention_sizes *sizes,
                                        const fr_attention_row *row, int64_t query, int64_t *from, int64_t *to) {
    int64_t position = fr_min(row->first_query + query, row->last_query);
    bool is_bound = sizes->causal && !(sizes->last_sees_all && query == sizes->queries - 1);
    *to = is_bound ? fr_max(0, fr_min(row->length, position + parameters->lookahead + 1)) : row->length;
    *from = parameters->window ? fr_min(*to, fr_max(0, position - parameters->window + 1)) : 0;
}

#endif
