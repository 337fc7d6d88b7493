// Reading the lists in which the operators of ai.onnx.ml keep their parameters.
#ifndef FR_OPS_ML_ATTRIBUTES_H
#define FR_OPS_ML_ATTRIBUTES_H

#include "ops/rules.h"

// The element types that most operators of the domain take.
#define FR_ML_NUMBERS (FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64) | FR_INDICES)

// Views an attribute of floats, ints or strings as a vector. It has no type and no elements if it is absent.
fr_tensor fr_list_attribute(const fr_node *node, const char *name);
// Gives as a vector whichever of the attributes in `names`, which NULL ends, has elements. If none has, it is any that
// is present, or else has no type. A tensor that is still in the model's file is read into `arena`, which may be NULL
// if all the names are those of lists.
fr_status fr_one_list_of(const fr_node *node, const char *const *names, fr_arena *arena, fr_tensor *list);
#define FR_ONE_LIST_OF(node, arena, list, ...) \
    fr_one_list_of(node, (const char *const[]){__VA_ARGS__, NULL}, arena, list)

static inline int64_t fr_list_length(fr_tensor list) {
    return list.shape.dims[0];
}

// An error unless the list, which is the attribute `name`, has this length.
fr_status fr_expect_length(fr_tensor list, const char *name, int64_t length);
// A classifier's labels, of which it must have some: 'classlabels_strings', or the attribute `ints_name`.
fr_status fr_class_labels(const fr_node *node, const char *ints_name, fr_tensor *labels);

#endif
