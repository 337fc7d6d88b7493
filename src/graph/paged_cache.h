// A cache of attention's keys and values, in pages of FR_PAGE_POSITIONS positions.
//
// One page holds those positions of every tensor of the cache, and each tensor has an offset in it:
//
//     page 0:  | layer 0 keys | layer 0 values | layer 1 keys | ...      positions 0 to 63
//     page 1:  | layer 0 keys | layer 0 values | layer 1 keys | ...      positions 64 to 127
//
// Keys lie as [head][size][64], so that a query meets 64 keys in whole vectors. Values lie as [head][64][size]. Each
// tensor's part is aligned to FR_ALIGNMENT. Positions past a row's length are zero, so a kernel may read whole pages.
#ifndef FR_GRAPH_PAGED_CACHE_H
#define FR_GRAPH_PAGED_CACHE_H

#include "graph/value.h"

#define FR_PAGE_POSITIONS 64

// The cache of one row of a batch. Position p is in pages[p / FR_PAGE_POSITIONS].
typedef struct fr_paged_row {
    char *const *pages;
    int64_t length;   // the positions that are filled before the run
    int64_t capacity; // the positions that `pages` has room for; those from `length` on belong to this row alone
} fr_paged_row;

// What a paged value has in place of dense data: `value->paged` points at this, and `value->tensor.data` is NULL. The
// value's type is the one that the model declares, and its shape is [rows, heads, P, size], where P is the longest
// row's length. Where the model concatenates, a shorter row counts as padded on the left; where it writes at each row's
// length, as padded on the right. Either way the pages hold only the row's own positions, from 0.
//
// The run gives the same value back as the present. A step writes the new positions after each row's length
// and changes nothing in these structs: their owner advances the lengths once the whole run has succeeded.
struct fr_paged {
    const fr_paged_row *rows;
    size_t offset;       // of this tensor in each page, in bytes
    ferrule_dtype dtype; // of the stored elements: FERRULE_FLOAT32 or FERRULE_FLOAT16
    bool is_keys;
};

// The index of an element in a tensor's part of a page. `position` counts from the start of that page.
static inline int64_t fr_page_index(bool is_keys, int64_t size, int64_t head, int64_t position, int64_t element) {
    return head * size * FR_PAGE_POSITIONS +
           (is_keys ? element * FR_PAGE_POSITIONS + position : position * size + element);
}

// The number of pages that `length` positions take.
static inline int64_t fr_page_count(int64_t length) {
    return (length + FR_PAGE_POSITIONS - 1) / FR_PAGE_POSITIONS;
}

// A paged value. It borrows `paged`, which must outlive it.
fr_status fr_paged_value_create(ferrule_dtype dtype, const fr_shape *shape, const fr_paged *paged,
                                ferrule_value **value);

#endif
