#include "session/overlap.h"

#include "session/cache_ports.h"

// The addresses that a tensor takes in its space.
typedef struct extent {
    uintptr_t start, end;
} extent;

static extent extent_of(const ferrule_value *tensor) {
    uintptr_t start =
        tensor->place.space ? (uintptr_t)tensor->place.memory + tensor->place.offset : (uintptr_t)tensor->tensor.data;
    return (extent){start, start + fr_tensor_bytes(&tensor->tensor)};
}

static bool intersect(extent a, extent b) {
    return a.start < b.end && b.start < a.end;
}

static bool shares_memory(const ferrule_value *tensor, const ferrule_value *other) {
    for (size_t i = 0; i < other->item_count; i++) {
        if (shares_memory(tensor, other->items[i])) return true;
    }
    return other->kind == FERRULE_TENSOR && fr_value_is_in(other, tensor->place.space) &&
           intersect(extent_of(tensor), extent_of(other));
}

static bool is_same_tensor(const ferrule_value *a, const ferrule_value *b) {
    return a->kind == FERRULE_TENSOR && b->kind == FERRULE_TENSOR && !a->place.space && !b->place.space &&
           a->tensor.data == b->tensor.data && a->tensor.dtype == b->tensor.dtype &&
           fr_shape_equal(&a->tensor.shape, &b->tensor.shape);
}

// Sets `found` if the model must not write to `destination`, which is for output `out`, while it runs.
static fr_status find_overlap(const fr_overlaps *overlaps, size_t out, const ferrule_value *destination, bool *found) {
    const extent *extents = (const extent *)overlaps->extents.slots;
    ferrule_value *const *inputs = overlaps->call->inputs;
    extent own = extent_of(destination);
    for (size_t in = 0, count = fr_feed_count(overlaps->edition->session); in < count && !*found; in++) {
        if (!intersect(own, extents[in]) || !shares_memory(destination, inputs[in])) continue;
        *found = !overlaps->may_append || !is_same_tensor(destination, inputs[in]);
        if (*found) break;
        const fr_cache_port *ports;
        FR_TRY(fr_edition_cache_ports(overlaps->edition, &ports));
        *found = !ports[in].in_place || ports[in].present != (int)out;
    }
    return NULL;
}

// ---- Deferred destinations ----

// Stands in for the caller's allocator during one call.
typedef struct fr_detour {
    const fr_overlaps *overlaps;
    ferrule_allocate_fn allocate; // the caller's; NULL if this output has no detour
    void *context;
    void *memory;             // what it gave
    ferrule_value *temporary; // NULL unless that memory overlaps an input
} fr_detour;

static void *allocate_apart(void *context, ferrule_dtype dtype, const int64_t *dims, size_t rank) {
    fr_detour *detour = context;
    detour->memory = detour->allocate(detour->context, dtype, dims, rank);
    if (!detour->memory) return NULL;
    ferrule_value placed = {.tensor = {.dtype = dtype, .data = detour->memory}};
    bool found = false;
    fr_status status = fr_shape_make(dims, rank, &placed.tensor.shape);
    if (!status) status = find_overlap(detour->overlaps, (size_t)(detour - detour->overlaps->detours), &placed, &found);
    if (!status && !found) return detour->memory;
    if (!status) status = fr_value_create(dtype, &placed.tensor.shape, &detour->temporary);
    ferrule_status_free(status); // only memory can be lacking, which is what NULL reports
    return detour->temporary ? detour->temporary->tensor.data : NULL;
}

static fr_status begin_detour(fr_overlaps *overlaps, size_t out, ferrule_value *deferred) {
    if (!overlaps->detours)
        FR_NEED(overlaps->detours = fr_alloc(overlaps->edition->session->model->outputs.count, sizeof(fr_detour)));
    if (deferred->allocate == allocate_apart) return NULL; // it is given for an earlier output too
    overlaps->detours[out] = (fr_detour){overlaps, deferred->allocate, deferred->release_context};
    deferred->allocate = allocate_apart;
    deferred->release_context = &overlaps->detours[out];
    return NULL;
}

static void end_detour(const fr_detour *detour, ferrule_value *deferred, bool succeeded) {
    if (deferred->allocate) deferred->allocate = detour->allocate;
    deferred->release_context = detour->context;
    if (!detour->temporary) return;
    if (succeeded) memcpy(detour->memory, deferred->tensor.data, fr_tensor_bytes(&deferred->tensor));
    deferred->tensor.data = detour->memory;
    ferrule_value_release(detour->temporary);
}

// ---- One call ----

fr_status fr_overlaps_begin(fr_overlaps *overlaps, fr_edition *edition, const fr_plan_call *call, bool may_append) {
    _Static_assert(sizeof(extent) == 2 * sizeof(ferrule_value *), "two slots hold an extent");
    // The buffer is large, so the struct is not zeroed as a whole.
    overlaps->edition = edition;
    const ferrule_session *session = edition->session;
    overlaps->call = call;
    overlaps->may_append = may_append;
    overlaps->over_inputs = false;
    overlaps->detours = NULL;
    size_t count = call->destinations ? fr_feed_count(session) : 0;
    extent *extents = (extent *)fr_buffer_open(&overlaps->extents, 2 * count);
    FR_NEED(extents);
    for (size_t i = 0; i < count; i++) {
        const ferrule_value *input = call->inputs[i];
        if (input && !input->paged) extents[i] = input->item_count ? (extent){0, UINTPTR_MAX} : extent_of(input);
    }
    for (size_t out = 0; call->destinations && out < session->model->outputs.count; out++) {
        ferrule_value *destination = call->destinations[out];
        if (!destination) continue;
        FR_TRY(destination->allocate ? begin_detour(overlaps, out, destination)
                                     : find_overlap(overlaps, out, destination, &overlaps->over_inputs));
    }
    return NULL;
}

void fr_overlaps_end(fr_overlaps *overlaps, bool succeeded) {
    for (size_t out = 0; overlaps->detours && out < overlaps->edition->session->model->outputs.count; out++) {
        const fr_detour *detour = &overlaps->detours[out];
        if (detour->allocate) end_detour(detour, overlaps->call->destinations[out], succeeded);
    }
    fr_free(overlaps->detours);
    fr_buffer_close(&overlaps->extents);
}
