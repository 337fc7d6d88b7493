// What the rewrite emits beyond passes/exact_shapes.h, whose rules these functions follow.
#ifndef FR_PADDING_EMIT_H
#define FR_PADDING_EMIT_H

#include "ops/nn/checks.h"
#include "padding/token_axes.h"
#include "passes/exact_shapes.h"

#define FR_EMIT_EXACT(b, op, ...) fr_exact(b, FR_EMIT(b, op, __VA_ARGS__))
// Emits a copy of a node, under the same name, that reads other inputs. Unless `axis` is FR_NO_AXIS, it replaces the
// attribute of that name.
fr_node *fr_emit_like(fr_builder *b, const fr_node *node, fr_edge *const *inputs, int axis);

// As fr_exact_reshape, but a constant of any size stays a constant.
fr_edge *fr_reshape_to(fr_builder *b, fr_edge *x, const fr_shape *shape);
fr_edge *fr_cast_to(fr_builder *b, fr_edge *x, ferrule_dtype dtype);
fr_edge *fr_permute(fr_builder *b, fr_edge *x, const int64_t *axes);

// Rearranges a tensor as [batch or 1, length or 1, rest...]. Each token's elements keep their order.
fr_edge *fr_emit_tokens_first(fr_builder *b, fr_edge *x, const fr_token_axes *tokens);
// Unpacks a tensor, and gives it back the shape that has these token axes. Its positions begin at `first`.
fr_edge *fr_emit_unpacked(fr_builder *b, fr_edge *table, fr_edge *packed, const fr_shape *shape,
                          const fr_token_axes *tokens, int64_t first);

#endif
