// The types of edges.
#include <stdio.h>

#include "graph/graph.h"

bool fr_type_is_known(const fr_type *type) {
    while (type && type->kind != FERRULE_TENSOR) type = type->item;
    return type && type->dtype != FERRULE_UNDEFINED;
}

static bool has_dtype(const fr_type *type) {
    return type->kind == FERRULE_TENSOR || type->kind == FERRULE_MAP;
}

bool fr_type_equal(const fr_type *a, const fr_type *b) {
    if (!a || !b) return a == b;
    if (a->kind != b->kind || (has_dtype(a) && a->dtype != b->dtype)) return false;
    return a->kind == FERRULE_TENSOR || fr_type_equal(a->item, b->item);
}

fr_type_chars fr_type_text(const fr_type *type) {
    fr_type_chars text = {"undefined"};
    if (!type) return text;
    const char *dtype = fr_dtype_onnx_name(type->dtype);
    if (type->kind == FERRULE_TENSOR) {
        snprintf(text.chars, sizeof text.chars, "tensor(%s)", dtype);
    } else if (type->kind == FERRULE_MAP) {
        snprintf(text.chars, sizeof text.chars, "map(%.20s,%.130s)", dtype, fr_type_text(type->item).chars);
    } else {
        snprintf(text.chars, sizeof text.chars, "%s(%.130s)", type->kind == FERRULE_SEQUENCE ? "seq" : "optional",
                 fr_type_text(type->item).chars);
    }
    return text;
}
