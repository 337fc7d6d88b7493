#include "graph/alias.h"

static void release_base(void *base) {
    ferrule_value_release(base);
}

fr_status fr_value_alias(ferrule_value *base, const fr_shape *shape, ferrule_value **alias) {
    if (fr_alias_base(base)) base = base->release_context; // or a loop would build an ever longer chain
    FR_TRY(ferrule_tensor_adopt(base->tensor.dtype, shape->dims, (size_t)shape->rank, base->tensor.data,
                                fr_tensor_bytes(&base->tensor), release_base, base, alias));
    ferrule_value_retain(base);
    return NULL;
}

const ferrule_value *fr_alias_base(const ferrule_value *value) {
    return value->release == release_base ? value->release_context : NULL;
}
