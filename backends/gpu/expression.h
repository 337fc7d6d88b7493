// Expressions: values that have not been computed yet.
//
// An expression is the code of a function from an element's row-major index `i` to that element. It has no shape, so
// a reshape is nothing at all. Converters only build expressions on those of their inputs, and a kernel is launched
// when one has to be in memory; all that it still depends on is fused into that kernel.
//
// The code is fixed text. Sizes and constants reach it as names, whose values are the kernel's arguments, so no text
// from a model enters a kernel, and one kernel serves many shapes. `T` is the type of the result.
//
// The first failure is kept in the lowering, and later calls do nothing harmful, so none needs a check.
#ifndef GPU_EXPRESSION_H
#define GPU_EXPRESSION_H

#include "gpu/plan.h"
#include "graph/view.h"

// Kernel code, as a string. See prelude.c for what it may use.
#define GPU_CODE(...) #__VA_ARGS__

// Indices are 32-bit, with room for the last group's spare threads.
#define GPU_MAX_ELEMENTS (INT32_MAX - (1 << 20))

typedef struct gpu_lowering gpu_lowering;
typedef struct gpu_expression gpu_expression;
// Where the elements of one expression lie among those of another, or in a buffer.
typedef fr_view gpu_view;

typedef enum gpu_kind {
    GPU_MEMORY,  // the elements of a buffer
    GPU_SCALAR,  // the same for every element
    GPU_VIEW,    // its one operand, read with strides
    GPU_FORMULA, // reads its operands at `i` alone
    GPU_LOOKUP,  // reads its operands anywhere
    // Threads must work together to compute it, so its code is the body of a kernel, which sets `own` to each element
    // and then calls store(i). A kernel has one anchor at most, and only formulas come after it.
    GPU_ANCHOR,
} gpu_kind;

// What patterns need to know of an expression.
typedef enum gpu_role {
    GPU_ROLE_NONE,
    GPU_ROLE_SUM,       // of two float32 operands
    GPU_ROLE_SCALED,    // its first operand times `number`, which is positive and moderate
    GPU_ROLE_SOFTMAX,   // of runs of `number` elements of its `pending` operand
    GPU_ROLE_IS_NAN,    // of its operand
    GPU_ROLE_NAN_GUARD, // its third operand, with 0 for NaN
} gpu_role;

typedef enum gpu_name_kind {
    GPU_NAME_INTS,
    GPU_NAME_DIVISORS,
    GPU_NAME_MAP,
    GPU_NAME_TEXT,
    GPU_NAME_OPERAND,
    GPU_NAME_BUFFER,
} gpu_name_kind;

typedef struct gpu_name {
    gpu_name_kind kind;
    const char *name;
    const int32_t *words;
    int word_count;
    bool is_array;
    bool is_fixed; // its words are written into the source
    const char *text;
    gpu_expression *operand;
    int buffer;
    ferrule_dtype dtype; // of the buffer
    bool is_written;
} gpu_name;

struct gpu_expression {
    gpu_lowering *lowering;
    gpu_kind kind;
    gpu_role role;
    ferrule_dtype dtype;
    int64_t count;
    const char *indices; // NULL for "i". With others, such as "r, c", it is a helper function, and is never stored
    const char *code;
    FR_LIST(gpu_name) names;
    int64_t repeats; // about how often it reads its operands for each element, if that is more than once
    const fr_node *node;
    double flops;

    int buffer;           // GPU_MEMORY
    double number;        // GPU_SCALAR, and some roles
    const gpu_view *view; // GPU_VIEW

    // GPU_ANCHOR
    const char *label;
    int64_t groups;
    gpu_expression *pending;                // an operand that may have an anchor, until this is launched
    const struct gpu_matrices *matrices;    // if it is a GEMM
    const struct gpu_library_call *library; // if a library might compute it instead

    // Marks left by the last walk that reached it.
    unsigned visit;
    int64_t work, inlined;
    int function;
};

gpu_expression *fr_gpu_expression(gpu_lowering *lowering, gpu_kind kind, ferrule_dtype dtype, int64_t count,
                                  const char *code);
// A function of several ints, whose names are separated by commas.
gpu_expression *fr_gpu_helper(gpu_lowering *lowering, ferrule_dtype dtype, const char *indices, const char *code);
gpu_expression *fr_gpu_anchor(gpu_lowering *lowering, const char *label, ferrule_dtype dtype, int64_t count,
                              int64_t groups, const char *code);

// ---- Names that the code can use ----

void fr_gpu_int(gpu_expression *expression, const char *name, int64_t value);
void fr_gpu_ints(gpu_expression *expression, const char *name, const int64_t *values, int count);
// A `divisor`: its `size`, with what it takes to divide by that quickly. A size of 0 counts as 1.
void fr_gpu_divisor(gpu_expression *expression, const char *name, int64_t size);
void fr_gpu_divisors(gpu_expression *expression, const char *name, const int64_t *sizes, int count);
// Writes the last name's values into the source. That is faster, and makes a kernel for each value.
void fr_gpu_fix_last(gpu_expression *expression);
// name(i) is the offset of the view's element i.
void fr_gpu_map(gpu_expression *expression, const char *name, const gpu_view *view);
// A macro, whose name may have parameters.
void fr_gpu_define(gpu_expression *expression, const char *name, const char *text);
void fr_gpu_define_int(gpu_expression *expression, const char *name, int64_t value);
// name(i) is the operand's element i. Unless `expression` is a formula, the operand must have no anchor.
void fr_gpu_operand(gpu_expression *expression, const char *name, gpu_expression *operand);
// A pointer to the buffer's elements as they are stored.
void fr_gpu_pointer(gpu_expression *expression, const char *name, int buffer, ferrule_dtype dtype, bool is_written);

// NULL past the last.
gpu_expression *fr_gpu_operand_at(const gpu_expression *expression, int index);
// Whether two views give the same offset for every index.
bool fr_gpu_maps_agree(const gpu_view *a, const gpu_view *b);

// ---- Common expressions ----

gpu_expression *fr_gpu_memory(gpu_lowering *lowering, int buffer, ferrule_dtype dtype, int64_t count);
// `count` copies of the tensor's first element.
gpu_expression *fr_gpu_scalar(gpu_lowering *lowering, const fr_tensor *tensor, int64_t count);
gpu_expression *fr_gpu_fill(gpu_lowering *lowering, ferrule_dtype dtype, double value, int64_t count);
// As many float32 copies of `value` as `like` has elements.
gpu_expression *fr_gpu_number(const gpu_expression *like, double value);
// `text` is a C expression in `a`, `b` and `c`, which have as many elements as the result; the last two may be NULL.
gpu_expression *fr_gpu_formula(ferrule_dtype dtype, const char *text, gpu_expression *a, gpu_expression *b,
                               gpu_expression *c);

// ---- Views ----

// Finds what `expression`, under this shape, is a view of; which may be itself.
gpu_expression *fr_gpu_view_of(gpu_expression *expression, const fr_shape *shape, gpu_view *view);
gpu_expression *fr_gpu_viewed(gpu_expression *base, const gpu_view *view);
gpu_expression *fr_gpu_broadcast(gpu_expression *expression, const fr_shape *from, const fr_shape *to);
// Axis i of the result is axis axes[i] of `shape`.
gpu_expression *fr_gpu_permute(gpu_expression *expression, const fr_shape *shape, const int *axes);
// Repeats `count` values along the middle axis of [outer, count, inner], to make `total` elements.
gpu_expression *fr_gpu_spread(gpu_expression *values, int64_t inner, int64_t total);
gpu_view fr_gpu_dense_view(const fr_shape *shape);

#endif
