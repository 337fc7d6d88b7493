#include "ops/ml/attributes.h"

#include <inttypes.h>

fr_tensor fr_list_attribute(const fr_node *node, const char *name) {
    for (int i = 0; i < node->attribute_count; i++) {
        const fr_attribute *given = &node->attributes[i];
        if (strcmp(given->name, name) != 0) continue;
        fr_shape shape = {1, {(int64_t)given->count}};
        if (given->kind == FERRULE_ATTRIBUTE_FLOATS) return (fr_tensor){FERRULE_FLOAT32, shape, (void *)given->floats};
        if (given->kind == FERRULE_ATTRIBUTE_INTS) return (fr_tensor){FERRULE_INT64, shape, (void *)given->ints};
        if (given->kind == FERRULE_ATTRIBUTE_STRINGS) return (fr_tensor){FERRULE_STRING, shape, (void *)given->strings};
    }
    return (fr_tensor){.shape.rank = 1};
}

static fr_status read_list(const fr_node *node, const char *name, fr_arena *arena, fr_tensor *list) {
    const fr_attribute *given = ferrule_node_find_attribute(node, name, FERRULE_ATTRIBUTE_TENSOR);
    if (!given) {
        *list = fr_list_attribute(node, name);
        return NULL;
    }
    const fr_tensor *tensor = &given->tensor->tensor;
    FR_CHECK_SUPPORT(fr_dtype_in(tensor->dtype, FR_NUMBERS | FR_STRINGS), "attribute '%s' cannot be %s", name,
                     ferrule_dtype_name(tensor->dtype));
    *list = (fr_tensor){tensor->dtype, {1, {fr_shape_count(&tensor->shape)}}, tensor->data};
    if (list->data) return NULL;
    FR_NEED(list->data = fr_arena_alloc(arena, 1, fr_tensor_bytes(list)));
    return ferrule_weight_read(given->tensor, 0, fr_list_length(*list), list->data);
}

fr_status fr_one_list_of(const fr_node *node, const char *const *names, fr_arena *arena, fr_tensor *list) {
    const char *taken = NULL;
    *list = (fr_tensor){.shape.rank = 1};
    for (; *names; names++) {
        fr_tensor each;
        FR_TRY(read_list(node, *names, arena, &each));
        FR_CHECK_MODEL(!taken || !fr_list_length(each), "it cannot have both '%s' and '%s'", taken, *names);
        if (!taken && each.dtype) *list = each;
        if (fr_list_length(each)) taken = *names;
    }
    return NULL;
}

fr_status fr_expect_length(fr_tensor list, const char *name, int64_t length) {
    FR_CHECK_MODEL(fr_list_length(list) == length, "attribute '%s' has %" PRId64 " elements, but needs %" PRId64, name,
                   fr_list_length(list), length);
    return NULL;
}

fr_status fr_class_labels(const fr_node *node, const char *ints_name, fr_tensor *labels) {
    FR_TRY(FR_ONE_LIST_OF(node, NULL, labels, "classlabels_strings", ints_name));
    FR_CHECK_MODEL(fr_list_length(*labels) > 0, "it needs labels, in 'classlabels_strings' or '%s'", ints_name);
    return NULL;
}
