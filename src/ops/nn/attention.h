// The parts that every attention operator is expanded into.
#ifndef FR_OPS_NN_ATTENTION_H
#define FR_OPS_NN_ATTENTION_H

#include "ops/nn/emit.h"

// Reads a count of heads. Unless it is `required`, it is 0 when absent.
fr_status fr_heads_attribute(const fr_node *node, const char *name, bool required, int64_t *heads);

// [batch, length, heads * size] to [batch, heads, length, size]. An input of the second form stays as it is.
fr_edge *fr_emit_split_heads(fr_builder *b, fr_edge *x, int64_t heads);
// [batch, heads, length, size] to [batch, length, heads * size].
fr_edge *fr_emit_join_heads(fr_builder *b, fr_edge *x);
// Whether key j may be seen from query i, as [queries, keys]: j <= i + offset. All three are sizes.
fr_edge *fr_emit_causal_mask(fr_builder *b, fr_edge *queries, fr_edge *keys, fr_edge *offset);

// softmax(cap(q k' * scale) + bias) v. All are [batch, heads, length, size] or broadcast to the scores.
typedef struct fr_attention {
    fr_edge *q, *k, *v;
    bool grouped;       // k and v may have fewer heads than q
    float scale;        // 0 for 1 / sqrt(size)
    float softcap;      // 0 for none
    fr_edge *bias;      // may be NULL
    bool caps_bias;     // the bias is added before the cap
    fr_edge *allowed;   // where false, the score is -infinity; may be NULL
    bool zeroes_masked; // a row with every key masked gives 0, not NaN
    fr_edge *sinks;     // for each head, a score that takes part in the softmax but has no value; may be NULL

    // Set by fr_emit_attention, in the working type.
    fr_edge *scaled, *capped, *masked, *weights;
} fr_attention;

// Gives [batch, heads, length, v's size] in `dtype`.
fr_edge *fr_emit_attention(fr_builder *b, fr_attention *a, ferrule_dtype dtype);

typedef struct fr_rotation {
    fr_edge *cos, *sin; // [batch or 1, length, turned / 2]
    bool interleaved;   // pairs are neighbours, and not half the turned part apart
    bool partial;       // a head may be longer than the turned part
} fr_rotation;

// Turns x, which is [batch, ..., length, heads * size] with `heads` a size, and keeps its shape.
fr_edge *fr_emit_rotation(fr_builder *b, fr_edge *x, fr_edge *heads, const fr_rotation *rotation);

#endif
