// Comparing the elements of string tensors.
#ifndef FR_OPS_STRING_ORDER_H
#define FR_OPS_STRING_ORDER_H

#include <string.h>

#include "graph/tensor.h"

// Orders by bytes, as strcmp does.
static inline int fr_string_compare(fr_string a, fr_string b) {
    size_t shared = a.length < b.length ? a.length : b.length;
    int order = shared ? memcmp(a.bytes, b.bytes, shared) : 0;
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

#endif
