// Prepared weights: whatever a backend derives from weights alone, made once and shared by a session's engines.
#ifndef FR_BACKEND_PREPARED_H
#define FR_BACKEND_PREPARED_H

#include "backend/device.h"

// Writes the prepared form into `bytes`, which starts zeroed. It may use the thread pool, and the store.
typedef fr_status (*fr_fill_fn)(const void *context, void *bytes);

fr_status fr_prepared_create(fr_prepared **store);
void fr_prepared_free(fr_prepared *store);
// Has `store` use the forms that `lender` has finished, rather than make its own. `lender` must outlive it. Call it
// before the store is used.
void fr_prepared_borrow_from(fr_prepared *store, fr_prepared *lender);

// Gives the form named by `key`, which covers its sources' keys and the whole recipe, calling `fill` only if
// neither memory nor the disk tier has it. Callers with one key share one fill, and others are not held up.
// The bytes hold no pointers, are aligned to FR_ALIGNMENT, and stay valid and unchanged while the store lives.
fr_status fr_prepared_get(fr_prepared *store, fr_key key, size_t size, fr_fill_fn fill, const void *context,
                          const void **bytes);
// Whether the form is in memory already, so that getting it costs nothing.
bool fr_prepared_has(fr_prepared *store, fr_key key);
// A weight's elements as they are, resident while the weight and the store live. Not for strings.
fr_status fr_prepared_elements(fr_prepared *store, const fr_weight *weight, const void **elements);

// ---- For the disk tier ----

// Forms that were made one after another mostly lie end to end, each at the next multiple of FR_ALIGNMENT.
typedef struct fr_form {
    fr_key key;
    size_t size;
    const void *bytes;
    bool mapped; // it came from the backing's `map`
} fr_form;

typedef FR_LIST(fr_form) fr_form_list;

// Where forms are looked for before they are filled.
typedef struct fr_prepared_backing {
    void *context;
    // The form's bytes, which last as long as the store is used; NULL if it has none.
    const void *(*map)(void *context, fr_key key, size_t size);
    // Copies the form into `bytes`, or returns false and leaves them zeroed.
    bool (*read)(void *context, fr_key key, size_t size, void *bytes);
} fr_prepared_backing;

// Only while no other thread uses the store.
void fr_prepared_set_backing(fr_prepared *store, fr_prepared_backing backing);
// Appends the finished forms, oldest first, leaving out the first `skip`. The list is on the heap.
fr_status fr_prepared_list(fr_prepared *store, size_t skip, fr_form_list *forms);

typedef struct fr_prepared_totals {
    size_t count, bytes;
    size_t fills; // how many were computed from weights
} fr_prepared_totals;

fr_prepared_totals fr_prepared_count(fr_prepared *store);

#endif
