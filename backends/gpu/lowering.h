// Lowering a specialised graph into a plan: what converters call, beside the builders of expressions.
//
// A converter is called only if one of its outputs has elements. An empty input is a scalar 0.
#ifndef GPU_LOWERING_H
#define GPU_LOWERING_H

#include "gpu/expression.h"

struct gpu_lowering {
    ferrule_job *job;
    gpu_plan *plan;
    gpu_traits traits;
    fr_status status;        // the first failure
    fr_arena work;           // lives until lowering ends
    const fr_node *node;     // that is being converted
    gpu_expression **values; // by edge id
    unsigned visits;
    gpu_expression spare; // stands for any expression after a failure
};

// ---- Small things that note their own failures ----

// Keeps the status, if it is the first failure. Returns whether all is well.
bool fr_gpu_try(gpu_lowering *lowering, fr_status status);
// Refuses a count that 32-bit indices cannot reach.
void fr_gpu_check_size(gpu_lowering *lowering, int64_t count);
// The same for a shape, whose sizes need not have been checked.
fr_status fr_gpu_check_shape(const fr_shape *shape);
// A copy in the work arena, or NULL.
void *fr_gpu_keep(gpu_lowering *lowering, const void *bytes, size_t size);
// Gives "" for NULL, which it notes as a lack of memory.
const char *fr_gpu_check_text(gpu_lowering *lowering, const char *text);
#define fr_gpu_format(lowering, ...) fr_gpu_check_text(lowering, fr_arena_format(&(lowering)->work, __VA_ARGS__))
int fr_gpu_add_buffer(gpu_lowering *lowering, gpu_buffer buffer);
int fr_gpu_arena_buffer(gpu_lowering *lowering, int64_t bytes);
// Copies the step's references and words, and keeps its buffers alive.
void fr_gpu_add_step(gpu_lowering *lowering, gpu_step step);

// ---- Edges ----

// NULL for NULL.
gpu_expression *fr_gpu_value(gpu_lowering *lowering, const fr_edge *edge);
// The same, broadcast to a shape.
gpu_expression *fr_gpu_value_as(gpu_lowering *lowering, const fr_edge *edge, const fr_shape *shape);
// Does nothing for NULL.
void fr_gpu_bind(gpu_lowering *lowering, const fr_edge *edge, gpu_expression *value);
// A constant, or its transposition if it is a float32 matrix that has a key.
gpu_expression *fr_gpu_constant(gpu_lowering *lowering, const fr_weight *weight, bool transposed);
// Elements that follow from the signature, and last until lowering ends.
gpu_expression *fr_gpu_table(gpu_lowering *lowering, ferrule_dtype dtype, const void *elements, int64_t count);

// ---- Putting expressions in memory (fusion.c) ----
//
// An expression that is put in memory is changed into a read of that memory, for all that refer to it. Those that
// return an expression return their argument.

// The anchor that would be computed in the same kernel, or NULL.
gpu_expression *fr_gpu_anchor_of(gpu_expression *expression);
// Puts operands in memory until the expression is small enough for one kernel.
void fr_gpu_fit(gpu_expression *expression);
gpu_expression *fr_gpu_in_memory(gpu_expression *expression);
// The same, with the axes of `shape` stored in this order.
void fr_gpu_in_memory_as(gpu_expression *expression, const fr_shape *shape, const int *axes);
// For an operand whose elements are read in any order: about once each, a few times, or very many times.
gpu_expression *fr_gpu_read_once(gpu_expression *expression);
gpu_expression *fr_gpu_read_often(gpu_expression *expression);
gpu_expression *fr_gpu_settle(gpu_expression *expression);
// Puts it in memory with any strides, and gives the memory. The view is of that, with its `buffer` set.
gpu_expression *fr_gpu_strided(gpu_expression *expression, const fr_shape *shape, gpu_view *view);

// A new buffer, to be filled by the two below.
gpu_expression *fr_gpu_new_memory(gpu_lowering *lowering, ferrule_dtype dtype, int64_t count);
// Writes the value's elements to where the view puts them.
void fr_gpu_store(gpu_expression *value, const gpu_expression *memory, const gpu_view *view);
// Writes element i of the value at places(i), which has no anchor.
void fr_gpu_scatter(gpu_expression *value, const gpu_expression *memory, gpu_expression *places);

#endif
