// A sequence's cache: the tensors that one pass gives and the next takes, kept in pages or as dense tensors.
#ifndef FR_GENERATE_CACHE_H
#define FR_GENERATE_CACHE_H

#include "generate/page_pool.h"
#include "graph/paged_cache.h"

// In place of the index of an axis, an input or an output.
#define FR_ABSENT (-1)

typedef struct fr_cache_tensor {
    const char *name; // of the input that takes it
    ferrule_dtype dtype;
    fr_shape shape; // the sizes of the two axes below mean nothing
    int batch_axis;
    int length_axis;       // FR_ABSENT for a recurrent state, which sums up all positions
    int input;             // of the decoder that takes a past
    int output;            // of the graph that gives it in each pass, or once for a source
    int first_output;      // of the graph for the first pass, if that is another
    bool appends_in_place; // a run can add to it where it has room, and leaves its earlier positions alone
    bool is_keys;          // these two are for pages
    size_t offset;
} fr_cache_tensor;

// What the caches of all of a generator's sequences have in common.
typedef struct fr_cache_form {
    FR_LIST(fr_cache_tensor) tensors;
    bool pads_right;    // a row shorter than the batch's longest has its positions first, and not last
    bool is_recurrent;  // some tensor has no length axis
    fr_page_pool *pool; // NULL for dense tensors
    ferrule_dtype page_dtype;
    fr_space *space; // where dense tensors are kept; NULL for the host
} fr_cache_form;

// The tensors of a form as one run gave them, for all rows of its batch. They never change while they are shared.
typedef struct fr_dense_set {
    atomic_int references;
    int64_t rows, extent; // the sizes of the batch axis and the length axis
    size_t count;
    ferrule_value *values[];
} fr_dense_set;

// A zeroed struct is empty.
typedef struct fr_kv_cache {
    int64_t length;

    FR_LIST(fr_page *) pages;
    bool has_stale_tail; // the last page may have other things than zeros past the length

    fr_dense_set *set;
    int64_t row, start; // its positions are those of this row, from `start` on
    int64_t filled;     // its length when the set was made, or -1 if a run may have written past that
} fr_kv_cache;

// One run's view of the caches of several sequences.
typedef struct fr_cache_batch {
    const fr_cache_form *form;
    fr_kv_cache **rows;
    int64_t count;
    int64_t extent; // of the length axis, which is at least each row's length
} fr_cache_batch;

// ---- cache.c ----

// Has the caches of this form kept in pages. Its tensors must be [batch, heads, length, size].
fr_status fr_cache_form_use_pages(fr_cache_form *form, ferrule_dtype page_dtype);
// The shape of one of its tensors.
fr_shape fr_cache_tensor_shape(const fr_cache_tensor *tensor, int64_t rows, int64_t extent);

void fr_kv_cache_clear(fr_kv_cache *cache);
// Makes an empty cache share all that another holds.
fr_status fr_kv_cache_share(const fr_kv_cache *cache, fr_kv_cache *twin);
// Keeps at most `length` positions. A recurrent state cannot go back, so it keeps all of them or none.
void fr_kv_cache_truncate(const fr_cache_form *form, fr_kv_cache *cache, int64_t length);
// Sets `inputs[tensor->input]` to a new reference for each of the form's tensors. Pages get room for `added` more
// positions, and their values last as long as the arena.
fr_status fr_cache_feed(const fr_cache_batch *batch, int64_t added, fr_arena *arena, ferrule_value **inputs);
// Replaces each row's contents with dense tensors that a run gave, one for each of the form's. The rows have
// `lengths`, and are padded to the batch's extent. A failure changes nothing.
fr_status fr_cache_store(const fr_cache_batch *batch, ferrule_value *const *values, const int64_t *lengths);

// ---- pages.c ----

fr_status fr_pages_feed(const fr_cache_batch *batch, int64_t added, fr_arena *arena, ferrule_value **inputs);
// Fills an empty cache from `length` positions of one row of dense tensors.
fr_status fr_pages_import(const fr_cache_form *form, ferrule_value *const *values, int64_t row, int64_t start,
                          int64_t length, fr_kv_cache *cache);

// ---- dense.c ----

// A set with one reference, which retains the values.
fr_status fr_dense_set_create(const fr_cache_batch *batch, ferrule_value *const *values, fr_dense_set **set);
void fr_dense_set_release(fr_dense_set *set);
// Whether nothing but the batch's rows can see the tensors that fr_dense_feed gives, so that a run may write into them.
bool fr_dense_is_private(const fr_cache_batch *batch);
fr_status fr_dense_feed(const fr_cache_batch *batch, ferrule_value **inputs);

#endif
