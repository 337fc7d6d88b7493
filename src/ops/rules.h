// Helpers for writing type rules and shape rules.
#ifndef FR_OPS_RULES_H
#define FR_OPS_RULES_H

#include "base/numbers.h"
#include "ops/op.h"

// Unless the condition holds, these return an error with a formatted message from the enclosing function. The
// first is for faults of the model (attributes, types), the second for those of the shapes or data that arrived.
#define FR_CHECK_MODEL(condition, ...)                                         \
    do {                                                                       \
        if (!(condition)) return fr_error(FERRULE_INVALID_MODEL, __VA_ARGS__); \
    } while (0)
#define FR_CHECK_INPUT(condition, ...)                                            \
    do {                                                                          \
        if (!(condition)) return fr_error(FERRULE_INVALID_ARGUMENT, __VA_ARGS__); \
    } while (0)

// For what is not implemented, or not known. From a type rule, this leaves the node to the fallback.
#define FR_CHECK_SUPPORT(condition, ...)                                     \
    do {                                                                     \
        if (!(condition)) return fr_error(FERRULE_UNSUPPORTED, __VA_ARGS__); \
    } while (0)

// ---- Types ----

// Sets of element types.
#define FR_FLOATS                                                                                 \
    (FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64) | FERRULE_BIT(FERRULE_FLOAT16) | \
     FERRULE_BIT(FERRULE_BFLOAT16))
#define FR_FLOAT8S                                                                                                  \
    (FERRULE_BIT(FERRULE_FLOAT8_E4M3FN) | FERRULE_BIT(FERRULE_FLOAT8_E4M3FNUZ) | FERRULE_BIT(FERRULE_FLOAT8_E5M2) | \
     FERRULE_BIT(FERRULE_FLOAT8_E5M2FNUZ))
#define FR_INDICES (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))
#define FR_INTEGERS                                                                                     \
    (FR_INDICES | FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_INT16) | FERRULE_BIT(FERRULE_UINT8) | \
     FERRULE_BIT(FERRULE_UINT16) | FERRULE_BIT(FERRULE_UINT32) | FERRULE_BIT(FERRULE_UINT64))
#define FR_NUMBERS (FR_FLOATS | FR_INTEGERS)
#define FR_BOOLS FERRULE_BIT(FERRULE_BOOL)
#define FR_STRINGS FERRULE_BIT(FERRULE_STRING)
#define FR_ANY_DTYPE (FERRULE_BIT(FR_DTYPE_COUNT) - 2)
// Whatever fr_get_real can read: bool and the narrow types too.
#define FR_REALS (FR_ANY_DTYPE & ~(FR_STRINGS | FERRULE_BIT(FERRULE_COMPLEX64) | FERRULE_BIT(FERRULE_COMPLEX128)))

static inline bool fr_dtype_in(int64_t dtype, uint64_t set) {
    return dtype >= 0 && dtype < FR_DTYPE_COUNT && (set & FERRULE_BIT(dtype));
}

// FERRULE_UNDEFINED if the input is left out.
ferrule_dtype fr_input_dtype(const fr_node *node, int input);
// Makes an output a tensor of `dtype`, unless it is left out.
void fr_set_output_dtype(fr_node *node, int output, ferrule_dtype dtype);
// Makes it a sequence or an optional of `item`, which is copied.
fr_status fr_set_output_container(fr_node *node, int output, ferrule_kind kind, const fr_type *item, fr_arena *arena);
// The input, if present, is a tensor of one of these types.
fr_status fr_expect_dtype(const fr_node *node, int input, uint64_t set);
// The input, if present, is a tensor of the same type as input `like`.
fr_status fr_expect_dtype_of(const fr_node *node, int input, int like);
// All inputs that are present have one type, from `set`, and every output gets it.
fr_status fr_types_alike(fr_node *node, uint64_t set);
// Ready-made type rules.
fr_status fr_types_all_floats(fr_node *node, fr_arena *arena);
fr_status fr_types_all_numbers(fr_node *node, fr_arena *arena);
// Every output gets the first input's type, and the other inputs are int32 or int64.
fr_status fr_types_data_and_indices(fr_node *node, fr_arena *arena);

// These give FERRULE_UNSUPPORTED for a value that they do not know, so a type rule must call them.
// An attribute that names an element type from `set`. If `otherwise` is FERRULE_UNDEFINED it is required.
fr_status fr_dtype_attribute(const fr_node *node, const char *name, ferrule_dtype otherwise, uint64_t set,
                             ferrule_dtype *dtype);
// The position of a string attribute's value in `choices`, which ends with NULL and begins with the default.
fr_status fr_choice_attribute(const fr_node *node, const char *name, const char *const *choices, int *choice);
#define FR_CHOICE(node, name, choice, ...) \
    fr_choice_attribute(node, name, (const char *const[]){__VA_ARGS__, NULL}, choice)

// ---- Shapes ----

// Every output gets the first input's shape.
fr_status fr_shapes_like_input(fr_call *call);
// The output gets the shape that all the inputs broadcast to.
fr_status fr_shapes_broadcast(fr_call *call);
// The evaluation of any FR_OP_RESHAPE operator.
fr_status fr_evaluate_copy(fr_call *call);

// For rank rules. A shape of this rank whose sizes are not known; of unknown rank if no tensor can have that rank.
fr_shape fr_any_sizes(int64_t rank);
// The same, with one axis for each element of an input that lists sizes, such as Reshape's second.
fr_shape fr_sizes_listed_by(const fr_node *node, int input);
// A ready-made rank rule: the outputs have the first input's rank.
fr_shape fr_guess_same_rank(const fr_node *node);

// NULL if the output is left out.
static inline fr_tensor *fr_call_output(const fr_call *call, int index) {
    return fr_node_output(call->node, index) ? &call->out[index] : NULL;
}

typedef struct fr_int_list {
    bool given;
    int count;
    int64_t items[2 * FR_MAX_RANK];
} fr_int_list;

// Reads a short list that moved from an attribute to an input in some opset: from the input if it is present,
// else from the attribute. Pass NULL or -1 for the form that never existed.
fr_status fr_call_ints(const fr_call *call, const char *attribute, int input, fr_int_list *list);
// The same, for a list that must be given.
fr_status fr_call_required_ints(const fr_call *call, const char *attribute, int input, fr_int_list *list);
// The only element of an input. `value` is left as it is if the input is left out.
fr_status fr_call_int(const fr_call *call, int input, int64_t *value);
fr_status fr_call_real(const fr_call *call, int input, double *value);
// The attribute "axis", brought into [0, rank).
fr_status fr_node_axis(const fr_node *node, int64_t otherwise, int rank, int *axis);
// Brings each axis of the list into [0, rank) and refuses repeats. `mask`, unless NULL, gets a bit for each.
fr_status fr_axes_resolve(fr_int_list *axes, int rank, uint32_t *mask);

// Brings an index from data into [0, size), counting from the end if it is negative.
static inline fr_status fr_index_resolve(int64_t *index, int64_t size) {
    FR_CHECK_INPUT(*index >= -size && *index < size, "index %lld is out of range for size %lld", (long long)*index,
                   (long long)size);
    if (*index < 0) *index += size;
    return NULL;
}

// Adds an axis at the end, unless that would pass the limit on rank.
fr_status fr_shape_append(fr_shape *shape, int64_t size);
// Adds axes `from` to `to - 1` of `source`.
fr_status fr_shape_append_span(fr_shape *shape, const fr_shape *source, int from, int to);

#endif
