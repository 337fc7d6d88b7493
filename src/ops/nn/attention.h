// The parts that every attention operator is expanded into.
#ifndef FR_OPS_NN_ATTENTION_H
#define FR_OPS_NN_ATTENTION_H

#include "ops/nn/emit.h"
#include "ops/nn/inner_attention.h"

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
// Undoes fr_emit_split_heads(like), whatever its rank.
fr_edge *fr_emit_join_heads_like(fr_builder *b, fr_edge *x, fr_edge *like, int64_t heads);
// Repeats each head of [batch, heads, length, size] in place, until there are as many as the size `heads`.
fr_edge *fr_emit_repeat_heads(fr_builder *b, fr_edge *x, fr_edge *heads);
// Cuts the last axis into queries up to `first`, keys up to `second`, and values. Both are sizes.
void fr_emit_split_projection(fr_builder *b, fr_edge *x, fr_edge *first, fr_edge *second, fr_edge *parts[3]);
// The position of each query among the keys, as [..., queries, 1]: its index plus `offset`.
fr_edge *fr_emit_query_places(fr_builder *b, fr_edge *queries, fr_edge *offset);

// q k' * scale, for [batch, heads, length, size] of one type. With `scale` NULL it is 1 / sqrt(size).
fr_edge *fr_emit_scores(fr_builder *b, fr_edge *q, fr_edge *k, const float *scale);

// Takes the attribute 'scale' as com.microsoft's operators do, for which 0 is the default.
void fr_attention_take_scale(fr_attention_parameters *parameters, const fr_node *node);
// Emits the inner operator, and gives its outputs. They are NULL if the builder has failed, and the presents are left
// out unless `with_presents`.
void fr_emit_attention(fr_builder *b, const fr_attention_parameters *parameters, fr_edge *const in[FR_ATTENTION_INPUTS],
                       bool with_presents, fr_edge *outputs[FR_ATTENTION_OUTPUTS]);
// For a node whose first three outputs are the inner operator's: whether a present is read, and replacing them.
bool fr_presents_are_used(const fr_node *node);
void fr_emit_attention_results(fr_builder *b, fr_node *node, fr_edge *const outputs[FR_ATTENTION_OUTPUTS]);

#endif
