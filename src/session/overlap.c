#include "session/overlap.h"

#include "session/cache_ports.h"
#include "session/pointer_buffer.h"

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

static bool overlaps(const ferrule_value *tensor, const ferrule_value *other) {
    for (size_t i = 0; i < other->item_count; i++) {
        if (overlaps(tensor, other->items[i])) return true;
    }
    return other->kind == FERRULE_TENSOR && fr_value_is_in(other, tensor->place.space) &&
           intersect(extent_of(tensor), extent_of(other));
}

static bool is_same_tensor(const ferrule_value *a, const ferrule_value *b) {
    return a->kind == FERRULE_TENSOR && b->kind == FERRULE_TENSOR && !a->place.space && !b->place.space &&
           a->tensor.data == b->tensor.data && a->tensor.dtype == b->tensor.dtype &&
           fr_shape_equal(&a->tensor.shape, &b->tensor.shape);
}

// `extents` has those of the inputs, as a quick first test, because a decoder has thousands of pairs.
static fr_status find_overlap(ferrule_session *session, const fr_plan_call *call, const extent *extents,
                              bool may_append, bool *found) {
    size_t feed_count = fr_feed_count(session);
    for (size_t out = 0; out < session->model->outputs.count && !*found; out++) {
        const ferrule_value *destination = call->destinations[out];
        if (!destination) continue;
        extent own = extent_of(destination);
        for (size_t in = 0; in < feed_count && !*found; in++) {
            if (!intersect(own, extents[in]) || !overlaps(destination, call->inputs[in])) continue;
            *found = !may_append || !is_same_tensor(destination, call->inputs[in]);
            if (*found) break;
            const fr_cache_port *ports;
            FR_TRY(fr_session_kept_cache_ports(session, &ports));
            *found = !ports[in].in_place || ports[in].present != (int)out;
        }
    }
    return NULL;
}

fr_status fr_writes_over_inputs(ferrule_session *session, const fr_plan_call *call, bool may_append,
                                bool *over_inputs) {
    _Static_assert(sizeof(extent) == 2 * sizeof(ferrule_value *), "two slots hold an extent");
    size_t count = fr_feed_count(session);
    fr_buffer buffer;
    extent *extents = (extent *)fr_buffer_open(&buffer, 2 * count);
    FR_NEED(extents);
    for (size_t i = 0; i < count; i++) {
        const ferrule_value *input = call->inputs[i];
        if (input && !input->paged) extents[i] = input->item_count ? (extent){0, UINTPTR_MAX} : extent_of(input);
    }
    *over_inputs = false;
    fr_status status = find_overlap(session, call, extents, may_append, over_inputs);
    fr_buffer_close(&buffer);
    return status;
}
