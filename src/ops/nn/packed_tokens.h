// The inner operators that skip padding. Only src/padding makes them, in a graph whose shapes are exact, and only `cpu`
// runs them, so they have types and shapes but no plain evaluation.
//
// A batch has B sequences of S tokens, and T = B * S. A *packed* tensor is [T, other axes...]. Its first n rows hold
// the n live tokens, in the order of their places in the batch, and the other rows may hold anything. Its edge has a
// `token_set`, which is the number of the LiveTokens node that finds n. Every output of an ordinary node that reads a
// packed edge is packed too. The node's other inputs are packed alike, or are the same for every token.
//
//   TABLE = LiveTokens(WANTED, masks...)         WANTED: bool [B, S]. TABLE: int64, see fr_token_table
//   P = Pack(TABLE, X)                           X: [B or 1, S or 1, rest...], of any type. P: [T, rest...]
//   X = Unpack(TABLE, P)                         X: [B, positions, rest...], with zero bytes in the rows of dead tokens
//   Y = PackedAttention(TABLE, Q, K, V, masks...)
//
// PackedAttention is float32. K is [T, G, D] and V is [T, G, E], both packed. Q is packed [T, H, D] and Y packed
// [T, H, E]; or, with L dense queries, Q is [B, H, L, D] and Y is [B, H, L, E]. Head h reads key head h / (H / G).
// A query attends to the live tokens of its own sequence. Each mask has four axes and broadcasts to [B, H, S or L, S].
// It is float32 for FR_ADD_MASK and bool for FR_RULE_OUT. Masks, `causal` and `window` all go by the tokens' original
// positions. A mask is never packed, but an added one may be a view of an Unpack. LiveTokens leaves those out.
//
// LiveTokens has one scoring for each distinct way in which the region's attention masks its keys. Its masks are as
// above, so each scoring has a number of heads of its own. These tokens are live:
//
//   - those that are WANTED;
//   - with `wants_unmasked`, those that the masks of some scoring leave to any query, whatever its position;
//   - each key that some scoring does not rule out for a live query in some head, and so on to a fixed point;
//   - all of a sequence in which a live query has no key left, or in which a dead query's result would be NaN.
#ifndef FR_OPS_NN_PACKED_TOKENS_H
#define FR_OPS_NN_PACKED_TOKENS_H

#include "ops/nn/scoring.h"

enum { FR_LIVE_WANTED, FR_LIVE_MASKS };
enum { FR_PACKED_TABLE, FR_PACKED_DATA }; // the inputs of Pack and Unpack
enum { FR_PACKED_Q = FR_PACKED_DATA, FR_PACKED_K, FR_PACKED_V, FR_PACKED_MASKS };

#define FR_MAX_SCORINGS 48 // of one LiveTokens

// TABLE is one row of numbers: n, then `offsets`, `lengths` and `positions`.
typedef struct fr_token_table {
    int64_t *count;     // n
    int64_t *offsets;   // [B]: the packed row of each sequence's first live token
    int64_t *lengths;   // [B]: how many live tokens it has
    int64_t *positions; // [T]: the first n hold each packed row's position in its own sequence, which is below S
} fr_token_table;

static inline int64_t fr_token_table_size(int64_t batch, int64_t length) {
    return 1 + 2 * batch + batch * length;
}

static inline fr_token_table fr_token_table_at(void *elements, int64_t batch) {
    int64_t *first = elements;
    return (fr_token_table){first, first + 1, first + 1 + batch, first + 1 + 2 * batch};
}

typedef struct fr_token_set {
    int number;            // counts from 1 within a graph
    int64_t batch, length; // B and S
    bool wants_unmasked;
} fr_token_set;

// Of any of the four operators.
fr_token_set fr_token_set_of(const fr_node *node);
// Fills in the scorings of a LiveTokens, or the one of a PackedAttention, and returns how many there are.
int fr_scorings_of(const fr_node *node, fr_scoring *scorings);

// The positions that an Unpack gives of each sequence. They are all S, or else a range whose tokens are all live.
typedef struct fr_position_range {
    int64_t first, count;
} fr_position_range;

fr_position_range fr_unpacked_positions(const fr_node *node);

// These emit a node, and return its output. They set its `token_set`, but not its shape.
fr_edge *fr_emit_live_tokens(fr_builder *b, const fr_token_set *set, fr_edge *wanted, const fr_scoring *scorings,
                             int count);
fr_edge *fr_emit_pack(fr_builder *b, fr_edge *table, fr_edge *dense);
fr_edge *fr_emit_unpack(fr_builder *b, fr_edge *table, fr_edge *packed, fr_position_range positions);
fr_edge *fr_emit_packed_attention(fr_builder *b, fr_edge *table, fr_edge *const operands[3], const fr_scoring *scoring);

#endif
