// One attention that is being raised to ferrule.Attention, and the steps that fill it in. The letters for sizes are
// those of ops/nn/inner_attention.h.
//
// What cannot be proved of sizes is *assumed*, and the operator checks it. Inputs that break an assumption get a slower
// engine, made without this rewrite. So one is made only where the graph itself would otherwise fail, or would
// broadcast an axis that has one size in any sensible feed.
#ifndef FR_REWRITES_ATTENTION_MATCH_H
#define FR_REWRITES_ATTENTION_MATCH_H

#include "ops/nn/inner_attention.h"
#include "rewrites/symbolic/elements.h"

#define FR_MAX_ASSUMPTIONS 48
#define FR_MAX_MASK_STEPS 6

typedef struct fr_assumption {
    const fr_size *size;
    fr_attention_relation relation;
    fr_attention_extent extent;
} fr_assumption;

// Queries, keys or values as [B, heads, length, size], before their heads were repeated or their matrices transposed.
typedef struct fr_operand {
    fr_edge *edge;
    bool is_transposed;     // the edge is [B, heads, size, length]
    const fr_size *repeats; // of each head; NULL if there are none
    float scale;
    const fr_size *dims[4];
} fr_operand;

// `edge` is added to the scores; or it holds bools, and the scores get `fill` where it is not `keeps`.
typedef struct fr_mask_step {
    fr_edge *edge;
    bool is_choice, keeps;
    fr_attention_fill fill;
    bool is_flat; // it is [B * H, S or 1, T or 1]
} fr_mask_step;

typedef struct fr_attention_match {
    fr_symbols *symbols;
    fr_node *last;              // the second MatMul, or an attention operator that is to take in what surrounds it
    const fr_node **carried_to; // by edge id, shared by all matches: the `last` of the latest whose cache it carries
    int rank;                   // of the operands of the MatMuls: 4, or 3 if the batch and the heads are one axis
    const fr_node *first;       // the MatMul that makes the scores, if `last` is a MatMul
    fr_operand operands[3];
    fr_mask_step steps[FR_MAX_MASK_STEPS];
    int step_count;
    fr_edge *sinks; // [1, H or 1, 1, 1], perhaps without leading axes

    fr_attention_parameters parameters;
    fr_edge *inputs[FR_ATTENTION_INPUTS];
    fr_edge *presents[2];  // the results of the Concats of past and new
    fr_edge_list carriers; // the edges that are made from the cache
    bool grows;            // the past is a cache that takes the new keys
    const fr_size *extents[FR_EXTENTS];
    fr_assumption assumptions[FR_MAX_ASSUMPTIONS];
    int assumption_count;

    // What fr_choose_masks leaves to be emitted.
    fr_edge *flags;
    bool only_1_passes;                         // else every flag but 0 does
    fr_mask_step addends[2][FR_MAX_MASK_STEPS]; // of the bias, and of the mask
    int addend_counts[2];
    bool adds_before_flags;     // the scores get the first addend before the fill of `flags`
    const fr_mask_step *choice; // that becomes a mask of bools
} fr_attention_match;

// The match functions change nothing but the match, and after a failure that is of no more use.

// Matches back from `last`, a MatMul, through the softmax and the scores, to the three operands.
bool fr_match_spelled_attention(fr_attention_match *m);
// `which` is FR_ATTENTION_Q, _K or _V. The edge is as a MatMul or the operator reads it.
bool fr_match_operand(fr_attention_match *m, int which, fr_edge *edge, bool is_transposed);
// If the edge is another one times or over a positive constant of moderate size, gives that one and the factor.
fr_edge *fr_unscaled(fr_symbols *symbols, const fr_edge *edge, float *factor);
// Whether a Reshape leaves the last two axes alone, given that they have these extents; FR_EXTENTS is a head's size.
bool fr_keeps_matrices(fr_attention_match *m, const fr_node *node, fr_attention_extent rows,
                       fr_attention_extent columns);

// Sets the operator's keys, values and past from the operands. In a decoder, keys that are inputs are those of an
// encoder's states, and become a past that does not grow.
void fr_find_cache(fr_attention_match *m, bool is_in_decoder);
bool fr_needs_own_presents(const fr_attention_match *m);
// Exporters read the cache's length from the repeated or transposed keys. This has them read the past and the new keys.
void fr_restate_shapes(fr_builder *b, const fr_attention_match *m);

// False if there is no room for it. It is judged later, when the extents are known.
bool fr_assume(fr_attention_match *m, const fr_size *size, fr_attention_relation relation, fr_attention_extent extent);
// Drops the assumptions that are proved, and returns false if one is disproved.
bool fr_settle_assumptions(fr_attention_match *m);
fr_edge *fr_emit_assumptions(fr_builder *b, const fr_attention_match *m);

// Says in the parameters what the mask steps prove to be a causal mask or a window, with the padding that goes with
// it. False, with the match as it was, if there is none. It needs the extents.
bool fr_find_causal_mask(fr_attention_match *m);
// Shares the steps that are left between the operator's two mask inputs.
bool fr_choose_masks(fr_attention_match *m);
void fr_emit_masks(fr_builder *b, fr_attention_match *m);

// The cosines and sines [B or 1, 1, S, at least `half`] by which queries and new keys are both rotated.
typedef struct fr_found_rotation {
    fr_edge *tables[2];
    int64_t half;
} fr_found_rotation;

// If it finds one, it moves the match's queries and new keys back to before it.
bool fr_find_rotation(fr_attention_match *m, fr_found_rotation *rotation);
void fr_emit_rotation_tables(fr_builder *b, fr_attention_match *m, const fr_found_rotation *rotation);

// Whether only so many nodes read the edge's elements, and it is no output.
bool fr_is_private(const fr_edge *edge, int readers);

#endif
