#include "backend/prepared.h"

#include <string.h>

#include "base/map.h"
#include "base/monitor.h"
#include "base/numbers.h"

// Smaller forms share blocks, which grow from the first size to the last, so that a small model stays small.
#define LARGE_FORM_BYTES ((size_t)32 << 20)
#define FIRST_BLOCK_BYTES ((size_t)256 << 10)
#define LAST_BLOCK_BYTES ((size_t)128 << 20)

typedef struct block {
    char *pages;
    size_t bytes;
} block;

typedef struct entry {
    fr_form form; // `bytes` is NULL until it is finished
    fr_claim filling;
    fr_claim filling_in_background;
    void *spare; // zeroed room that a failed fill left
    struct entry *next_finished;
} entry;

struct fr_prepared {
    fr_monitor monitor;
    fr_prepared_backing backing;
    fr_prepared *lender; // may be NULL
    fr_arena arena;      // holds the entries
    fr_map entries;
    entry *first_finished, **last_finished;
    fr_prepared_totals totals;
    FR_LIST(block) blocks;
    block shared; // the block that small forms are now cut from
    size_t shared_used;
};

fr_status fr_prepared_create(fr_prepared **store) {
    FR_NEED(*store = fr_alloc(1, sizeof **store));
    fr_monitor_init(&(*store)->monitor);
    (*store)->last_finished = &(*store)->first_finished;
    return NULL;
}

void fr_prepared_free(fr_prepared *store) {
    if (!store) return;
    for (size_t i = 0; i < store->blocks.count; i++) {
        fr_pages_free(store->blocks.items[i].pages, store->blocks.items[i].bytes);
    }
    fr_free(store->blocks.items);
    fr_map_free(&store->entries);
    fr_arena_free(&store->arena);
    fr_monitor_destroy(&store->monitor);
    fr_free(store);
}

static char *add_block(fr_prepared *store, size_t bytes) {
    block added = {fr_pages_alloc(bytes), bytes};
    if (!added.pages || FR_PUSH(NULL, store->blocks, added)) return added.pages;
    fr_pages_free(added.pages, bytes);
    return NULL;
}

static void *take_room(fr_prepared *store, entry *wanted) {
    void *spare = wanted->spare;
    wanted->spare = NULL;
    if (spare) return spare;

    size_t size = wanted->form.size;
    if (size >= LARGE_FORM_BYTES) return add_block(store, size);
    size_t start = fr_round_up(store->shared_used, FR_ALIGNMENT);
    if (!store->shared.pages || start + size > store->shared.bytes) {
        size_t bytes = fr_clamp(4 * store->shared.bytes, FIRST_BLOCK_BYTES, LAST_BLOCK_BYTES);
        while (bytes < size) bytes *= 2;
        char *pages = add_block(store, bytes);
        if (!pages) return NULL;
        store->shared = (block){pages, bytes};
        start = 0;
    }
    store->shared_used = start + size;
    return store->shared.pages + start;
}

static void return_room(fr_prepared *store, entry *wanted, void *room) {
    if (wanted->form.size < LARGE_FORM_BYTES) {
        wanted->spare = memset(room, 0, wanted->form.size);
        return;
    }
    size_t index = 0;
    while (store->blocks.items[index].pages != room) index++;
    store->blocks.items[index] = store->blocks.items[--store->blocks.count];
    fr_pages_free(room, wanted->form.size);
}

static void finish(fr_prepared *store, entry *done, const void *bytes) {
    done->form.bytes = bytes;
    *store->last_finished = done;
    store->last_finished = &done->next_finished;
    store->totals.count++;
    store->totals.bytes += done->form.size;
}

// The caller holds the monitor, which this releases while it works.
static fr_status make_form(fr_prepared *store, entry *wanted, fr_fill_fn fill, const void *context) {
    const fr_prepared_backing *backing = &store->backing;
    fr_key key = wanted->form.key;
    size_t size = wanted->form.size;

    fr_monitor_leave(&store->monitor);
    const void *mapped = backing->map ? backing->map(backing->context, key, size) : NULL;
    fr_monitor_enter(&store->monitor);
    if (wanted->form.bytes) return NULL;
    if (mapped) {
        wanted->form.mapped = true;
        finish(store, wanted, mapped);
        return NULL;
    }

    void *room = take_room(store, wanted);
    FR_NEED(room);
    fr_monitor_leave(&store->monitor);
    bool was_read = backing->read && backing->read(backing->context, key, size, room);
    fr_status status = was_read ? NULL : fill(context, room);
    fr_monitor_enter(&store->monitor);
    if (status || wanted->form.bytes) {
        return_room(store, wanted, room);
        return status;
    }
    store->totals.fills += !was_read;
    finish(store, wanted, room);
    return NULL;
}

static fr_status get_locked(fr_prepared *store, fr_key key, size_t size, fr_fill_fn fill, const void *context,
                            const void **bytes) {
    entry *wanted = fr_map_get(&store->entries, key);
    if (!wanted) {
        FR_NEED(wanted = fr_arena_alloc(&store->arena, 1, sizeof *wanted));
        wanted->form = (fr_form){.key = key, .size = size};
        FR_NEED(fr_map_put(&store->entries, key, wanted));
    }
    if (wanted->form.size != size) {
        return fr_error(FERRULE_INTERNAL_ERROR, "one key names prepared weights of %zu and of %zu bytes",
                        wanted->form.size, size);
    }
    // A background thread may be starved of time, so a request repeats its work rather than wait for it.
    bool background = fr_thread_is_background();
    fr_claim *claim = background ? &wanted->filling_in_background : &wanted->filling;
    while (!wanted->form.bytes && (fr_claim_holds(wanted->filling) || fr_claim_holds(*claim))) {
        fr_monitor_wait(&store->monitor);
    }
    if (!wanted->form.bytes) {
        *claim = fr_claim_now();
        fr_status status = make_form(store, wanted, fill, context);
        *claim = 0;
        fr_monitor_notify(&store->monitor);
        FR_TRY(status);
    }
    *bytes = wanted->form.bytes;
    return NULL;
}

static const void *find_finished(fr_prepared *store, fr_key key, size_t size) {
    fr_monitor_enter(&store->monitor);
    const entry *found = fr_map_get(&store->entries, key);
    const void *bytes = found && found->form.size == size ? found->form.bytes : NULL;
    fr_monitor_leave(&store->monitor);
    return bytes;
}

bool fr_prepared_has(fr_prepared *store, fr_key key) {
    fr_monitor_enter(&store->monitor);
    const entry *found = fr_map_get(&store->entries, key);
    const bool has = found && found->form.bytes;
    fr_monitor_leave(&store->monitor);
    return has;
}

void fr_prepared_borrow_from(fr_prepared *store, fr_prepared *lender) {
    store->lender = lender;
}

fr_status fr_prepared_get(fr_prepared *store, fr_key key, size_t size, fr_fill_fn fill, const void *context,
                          const void **bytes) {
    if (store->lender && (*bytes = find_finished(store->lender, key, size))) return NULL;
    fr_monitor_enter(&store->monitor);
    fr_status status = get_locked(store, key, size, fill, context, bytes);
    fr_monitor_leave(&store->monitor);
    return status;
}

static fr_status fill_elements(const void *context, void *bytes) {
    const fr_weight *weight = context;
    if (weight->compute) return weight->compute(weight, bytes);
    return ferrule_weight_read(weight, 0, fr_shape_count(&weight->tensor.shape), bytes);
}

fr_status fr_prepared_elements(fr_prepared *store, const fr_weight *weight, const void **elements) {
    if (weight->tensor.data) {
        *elements = weight->tensor.data;
        return NULL;
    }
    fr_key key = fr_key_string(weight->key, "elements");
    return fr_prepared_get(store, key, fr_tensor_bytes(&weight->tensor), fill_elements, weight, elements);
}

void fr_prepared_set_backing(fr_prepared *store, fr_prepared_backing backing) {
    store->backing = backing;
}

fr_status fr_prepared_list(fr_prepared *store, size_t skip, fr_form_list *forms) {
    bool listed = true;
    size_t index = 0;
    fr_monitor_enter(&store->monitor);
    for (const entry *each = store->first_finished; each && listed; each = each->next_finished) {
        if (index++ >= skip) listed = FR_PUSH(NULL, *forms, each->form);
    }
    fr_monitor_leave(&store->monitor);
    FR_NEED(listed);
    return NULL;
}

fr_prepared_totals fr_prepared_count(fr_prepared *store) {
    fr_monitor_enter(&store->monitor);
    fr_prepared_totals totals = store->totals;
    fr_monitor_leave(&store->monitor);
    return totals;
}
