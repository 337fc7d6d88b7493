// The prepared weights and engines that a bundle holds. They are read with pread and checked, and never mapped,
// because the file is the user's, and may be cut short or overwritten at any time.
#ifndef FR_CACHE_BUNDLE_ITEMS_H
#define FR_CACHE_BUNDLE_ITEMS_H

#include "base/checksum.h"
#include "base/map.h"
#include "onnx/model.h"

// A row of the bundle's table, in the file's layout. An engine that is replanned on loading has no bytes.
typedef struct fr_bundled_item {
    fr_key key, checksum;
    int64_t offset, size; // within the part of the file that holds the items
} fr_bundled_item;

typedef struct fr_bundled {
    fr_source part; // owns its path, and its memory or a reference to its file
    fr_bundled_item *items;
    size_t item_count;
    fr_map by_key;
} fr_bundled;

// Fails if the bytes do not match the item's checksum.
fr_status fr_bundled_read(const fr_bundled *bundled, const fr_bundled_item *item, const fr_executor *executor,
                          void *bytes);
void fr_bundled_free(fr_bundled *bundled);

#endif
