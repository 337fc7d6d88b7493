#include "graph/paged_cache.h"

fr_status fr_paged_value_create(ferrule_dtype dtype, const fr_shape *shape, const fr_paged *paged,
                                ferrule_value **value) {
    *value = NULL;
    FR_TRY(fr_shape_check(shape));
    FR_NEED(*value = fr_alloc(1, sizeof **value));
    **value = (ferrule_value){.references = 1, .tensor = {dtype, *shape, NULL}, .paged = paged, .borrowed = true};
    return NULL;
}
