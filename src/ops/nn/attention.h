// The parts that every attention operator is expanded into.
#ifndef FR_OPS_NN_ATTENTION_H
#define FR_OPS_NN_ATTENTION_H

#include "ops/nn/emit.h"

// Reads a count of heads. Unless it is `required`, it is 0 when absent.
fr_status fr_heads_attribute(const fr_node *node, const char *name, bool required, int64_t *heads);
// These give FERRULE_UNSUPPORTED if the attribute is not 0, or if the input is given.
fr_status fr_refuse_flag(const fr_node *node, const char *name);
fr_status fr_refuse_input(const fr_node *node, int input, const char *name);

// Emits a run-time assertion. It gives `size` back if `condition`, one bool, holds; otherwise the run fails at a node
// that is named after `need`. The condition must follow from shapes alone, so that it is folded when the segment is
// compiled. One that depended on data would cut the segment in two.
fr_edge *fr_emit_requirement(fr_builder *b, fr_edge *size, fr_edge *condition, const char *need);
// The same for an int64 tensor of data, with a condition on each element. It is checked in every run.
fr_edge *fr_emit_checked(fr_builder *b, fr_edge *x, fr_edge *condition, const char *need);

// How many heads the last axis holds, as a size: all of them in [batch, length, heads * size], and 1 in
// [batch, heads, length, size].
fr_edge *fr_emit_inner_heads(fr_builder *b, fr_edge *x, int64_t heads);
// Reshapes either of those forms to [batch, outer heads, length, inner heads, size], where one count of heads is 1.
fr_edge *fr_emit_expose_heads(fr_builder *b, fr_edge *x, fr_edge *inner_heads);
// [batch, length, heads * size] to [batch, heads, length, size]. An input of the second form stays as it is.
fr_edge *fr_emit_split_heads(fr_builder *b, fr_edge *x, int64_t heads);
// [batch, heads, length, size] to [batch, length, heads * size].
fr_edge *fr_emit_join_heads(fr_builder *b, fr_edge *x);
// Repeats each head of [batch, heads, length, size] in place, until there are as many as the size `heads`.
fr_edge *fr_emit_repeat_heads(fr_builder *b, fr_edge *x, fr_edge *heads);
// Cuts the last axis into queries up to `first`, keys up to `second`, and values. Both are sizes.
void fr_emit_split_projection(fr_builder *b, fr_edge *x, fr_edge *first, fr_edge *second, fr_edge *parts[3]);
// The position of each query among the keys, as [..., queries, 1]: its index plus `offset`.
fr_edge *fr_emit_query_places(fr_builder *b, fr_edge *queries, fr_edge *offset);

// softmax(cap(q k' * scale) + bias) v. All are [batch, heads, length, size] or broadcast to the scores.
typedef struct fr_attention {
    fr_edge *q, *k, *v;
    bool grouped;   // k and v may have fewer heads than q
    bool has_scale; // if not, the scale is 1 / sqrt(size)
    float scale;
    float softcap;       // 0 for none
    fr_edge *bias;       // may be NULL
    fr_edge *allowed;    // where false, the bias is -infinity; may be NULL
    bool hides_keys;     // `allowed` replaces the scores, so that a key which it rules out may hold anything
    bool zeroes_masked;  // a row whose bias is -infinity throughout gives 0, not NaN
    bool double_softmax; // the softmax is in float64, whatever the working type
    fr_edge *sinks;      // for each head, a score that takes part in the softmax but has no value; may be NULL

    // Set by fr_emit_attention, in the working type.
    fr_edge *scaled, *capped, *masked, *weights;
} fr_attention;

// Takes the attribute 'scale' as com.microsoft's operators do, for which 0 is the default.
void fr_attention_take_scale(fr_attention *a, const fr_node *node);
// q k' * scale, in `work`.
fr_edge *fr_emit_scores(fr_builder *b, const fr_attention *a, ferrule_dtype work);
// Gives [batch, heads, length, v's size] in `dtype`.
fr_edge *fr_emit_attention(fr_builder *b, fr_attention *a, ferrule_dtype dtype);

#endif
