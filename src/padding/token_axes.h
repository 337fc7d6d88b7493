// Where a tensor keeps the tokens of a batch, and how that carries through a node that keeps tokens apart.
#ifndef FR_PADDING_TOKEN_AXES_H
#define FR_PADDING_TOKEN_AXES_H

#include "graph/graph.h"

enum { FR_BATCH, FR_SEQUENCE, FR_TOKEN_FACTORS };
#define FR_NO_AXIS (-1)

// The batch or the sequence, as a factor of one axis. That axis is [outer, size, inner] flattened: in
// [batch * heads, sequence, size], the batch is a factor of axis 0 whose `inner` is the number of heads.
typedef struct fr_token_factor {
    int64_t size;
    int axis; // FR_NO_AXIS if the tensor is broadcast along this factor, or if the size is 1
    int64_t inner;
} fr_token_factor;

// A zeroed struct means that nothing is known.
typedef struct fr_token_axes {
    fr_token_factor of[FR_TOKEN_FACTORS];
} fr_token_axes;

// Whether the tensor has elements of its own for every token.
bool fr_has_all_tokens(const fr_token_axes *tokens);
bool fr_token_axes_equal(const fr_token_axes *a, const fr_token_axes *b);
// A bit for each axis that has a factor.
uint32_t fr_token_axis_bits(const fr_token_axes *tokens);
// The size of an axis once the factors have been divided out.
int64_t fr_size_per_token(const fr_shape *shape, const fr_token_axes *tokens, int axis);
// How many elements apart two neighbours along the factor are, in row-major order. The factor has an axis.
int64_t fr_factor_stride(const fr_shape *shape, const fr_token_factor *factor);
// The reverse of that, for a factor whose size is set. Returns false if it would not lie within one axis.
bool fr_place_factor(const fr_shape *shape, int64_t stride, fr_token_factor *factor);
// The tokens of an operand that is broadcast to a result of rank `rank`.
fr_token_axes fr_broadcast_tokens(const fr_token_axes *result, int rank, const fr_shape *operand);

// How a node treats tokens, and so how it is rewritten.
typedef enum fr_token_rule {
    FR_NO_TOKEN_RULE,
    FR_TOKENS_BROADCAST, // element-wise, or Expand
    FR_TOKENS_RESHAPED,
    FR_TOKENS_TRANSPOSED,
    FR_TOKENS_MULTIPLIED, // by constant weights, along the last axis
    FR_TOKENS_BESIDE,     // it works along other axes of its first input, or of all those of Concat or GatherElements
} fr_token_rule;

fr_token_rule fr_token_rule_of(const fr_node *node);
// For FR_TOKENS_MULTIPLIED and FR_TOKENS_BESIDE: a bit for each axis of the first input that the node works along.
uint32_t fr_working_axes(const fr_node *node);
// Whether an input holds values, as opposed to parameters, which are constants that the rewrite passes on as they are.
bool fr_is_token_input(const fr_node *node, int input);

// These are for a node with a rule, and an input for which fr_is_token_input holds. They return false if the node does
// not keep these tokens apart. All the outputs of a node have the same token axes.
bool fr_tokens_before(const fr_node *node, int input, const fr_token_axes *output, fr_token_axes *tokens);
bool fr_tokens_after(const fr_node *node, int input, const fr_token_axes *tokens, fr_token_axes *output);

// Whether a region may begin with the node, which is so for products and norms. Other nodes are too cheap to be worth
// a copy of their inputs.
bool fr_may_begin_region(const fr_node *node);
// Why a node that reads all tokens has to, as words that follow its name.
const char *fr_why_tokens_mix(const fr_node *node);

#endif
