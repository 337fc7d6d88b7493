// Prepared weights: whatever a backend derives from weights alone, made once and shared by a session's engines.
#ifndef FR_BACKEND_PREPARED_H
#define FR_BACKEND_PREPARED_H

#include "backend/device.h"

// Writes the prepared form into `bytes`, which starts zeroed. It may use the thread pool, and the store.
typedef fr_status (*fr_fill_fn)(const void *context, void *bytes);

fr_status fr_prepared_create(fr_prepared **store);
void fr_prepared_free(fr_prepared *store);

// Gives the form named by `key`, which covers its sources' keys and the whole recipe, calling `fill` only if
// neither memory nor the disk tier has it. Callers with one key share one fill, and others are not held up.
// The bytes hold no pointers, are aligned to FR_ALIGNMENT, and stay valid and unchanged while the store lives.
fr_status fr_prepared_get(fr_prepared *store, fr_key key, size_t size, fr_fill_fn fill, const void *context,
                          const void **bytes);
// A weight's elements as they are, resident while the weight and the store live. Not for strings.
fr_status fr_prepared_elements(fr_prepared *store, const fr_weight *weight, const void **elements);

#endif
