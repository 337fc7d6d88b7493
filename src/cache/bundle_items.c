#include "cache/bundle_items.h"

#include "onnx/source.h"

fr_status fr_bundled_read(const fr_bundled *bundled, const fr_bundled_item *item, const fr_executor *executor,
                          void *bytes) {
    fr_key sum;
    FR_TRY(fr_checksum_read(fr_read_source, &bundled->part, item->offset, item->size, bytes, executor, &sum));
    if (fr_key_equal(sum, item->checksum)) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "a checksum is wrong");
}

void fr_bundled_free(fr_bundled *bundled) {
    if (!bundled) return;
    fr_source_close(&bundled->part);
    fr_free((void *)bundled->part.path);
    fr_free(bundled->items);
    fr_map_free(&bundled->by_key);
    fr_free(bundled);
}
