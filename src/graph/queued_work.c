// The list of work that a device may still be doing, and the ways of waiting for it.
#include "base/log.h"
#include "graph/stream.h"

#include "base/admission.h"

// How many runs a stream may be ahead of the device. Each keeps its tensors alive, which a long Loop must not pile up.
#define MOST_WORK_PER_STREAM 8

struct fr_work {
    ferrule_event *event;
    fr_stream *stream; // NULL for the user's own work
    uint64_t number;   // rises along the list

    // The space's monitor guards these.
    fr_work *next;
    int references; // the list's, and one for each thread that is waiting for it
    bool is_listed;
    fr_timeline *owner; // NULL once its call has returned

    size_t read_count, count;
    ferrule_value *values[]; // those that it reads, then those that it writes
};

// Picks work from the list. A member left zero does not restrict.
typedef struct filter {
    const fr_timeline *owner;
    const fr_stream *on, *not_on;
    const ferrule_value *value; // work that writes its memory,
    bool to_write;              // or that reads it too
    bool oldest_only;
    const fr_work *before;
} filter;

// Slices of one tensor are different values with the same `memory`.
static bool conflicts(const fr_work *work, const ferrule_value *value, bool to_write) {
    for (size_t i = to_write ? 0 : work->read_count; i < work->count; i++) {
        if (work->values[i]->place.memory == value->place.memory) return true;
    }
    return false;
}

static bool passes(const fr_work *work, const filter *wanted) {
    return (!wanted->owner || work->owner == wanted->owner) && (!wanted->on || work->stream == wanted->on) &&
           (!wanted->not_on || work->stream != wanted->not_on) &&
           (!wanted->before || work->number < wanted->before->number) &&
           (!wanted->value || conflicts(work, wanted->value, wanted->to_write));
}

// With the monitor held. A failure goes to the work's call if that is still in progress, and otherwise comes back.
static fr_status retire(fr_space *space, fr_work *work, fr_status failure) {
    if (!work->is_listed) return failure;
    fr_work **link = &space->queued;
    while (*link != work) link = &(*link)->next;
    *link = work->next;
    work->is_listed = false;
    work->references--;
    if (work->stream) work->stream->work_count--;
    if (!failure) return NULL;
    for (size_t i = work->read_count; i < work->count; i++) work->values[i]->is_spoiled = true;
    fr_status none = NULL;
    return work->owner && atomic_compare_exchange_strong(&work->owner->failure, &none, failure) ? NULL : failure;
}

static void settle_all(fr_space *space, filter wanted, ferrule_stream *waiter, bool only_polls);

static fr_status check_unspoiled(const ferrule_value *value) {
    if (!value->is_spoiled) return NULL;
    return fr_error(FERRULE_BACKEND_ERROR, "the work that was to write a tensor on %s failed",
                    value->place.space->name);
}

// Blocks until the work is over. It has also failed if the work that wrote one of its inputs has.
static fr_status outcome_of(fr_space *space, const fr_work *work) {
    FR_TRY(space->driver.synchronize_event(space->context, work->event));
    if (work->read_count) settle_all(space, (filter){.before = work}, NULL, true);
    for (size_t i = 0; i < work->read_count; i++) FR_TRY(check_unspoiled(work->values[i]));
    return NULL;
}

// Deals with one piece of work that the caller has a reference to, and drops that reference. If it can, it has `waiter`
// wait for the work. Otherwise the thread waits, or with `only_polls` leaves unfinished work alone.
static void settle(fr_space *space, fr_work *work, ferrule_stream *waiter, bool only_polls, bool disowns) {
    const ferrule_driver *driver = &space->driver;
    fr_status refused = waiter ? driver->wait_for_event(waiter, work->event) : NULL;
    bool ends = waiter ? refused != NULL : !only_polls || driver->query_event(space->context, work->event);
    ferrule_status_free(refused);
    fr_status failure = ends ? outcome_of(space, work) : NULL;

    fr_monitor_enter(&space->monitor);
    if (ends) failure = retire(space, work, failure);
    if (disowns) work->owner = NULL;
    bool is_last = --work->references == 0;
    fr_monitor_leave(&space->monitor);

    if (failure) fr_log(FERRULE_LOG_WARNING, "work on %s failed: %s", space->name, ferrule_status_message(failure));
    ferrule_status_free(failure);
    if (!is_last) return;
    driver->free_event(space->context, work->event);
    for (size_t i = 0; i < work->count; i++) ferrule_value_release(work->values[i]);
    fr_free(work);
}

// Settles each piece of work that passes the filter and is on the list now.
static void settle_all(fr_space *space, filter wanted, ferrule_stream *waiter, bool only_polls) {
    if (!fr_claim_holds(space->process)) return;
    fr_monitor_enter(&space->monitor);
    for (uint64_t next = 0, end = space->work_count; next < end;) {
        fr_work *work = space->queued;
        while (work && (work->number < next || !passes(work, &wanted))) work = work->next;
        if (!work || work->number >= end) break;
        next = wanted.oldest_only ? end : work->number + 1;
        work->references++;
        fr_monitor_leave(&space->monitor);
        settle(space, work, waiter, only_polls, wanted.owner != NULL);
        fr_monitor_enter(&space->monitor);
    }
    fr_monitor_leave(&space->monitor);
}

void fr_work_poll(fr_space *space) {
    settle_all(space, (filter){0}, NULL, true);
}

void fr_work_drain(fr_space *space) {
    settle_all(space, (filter){0}, NULL, false);
}

// ---- Adding work ----

static void hold(fr_work *work, const fr_space *space, fr_value_span values) {
    for (size_t i = 0; i < values.count; i++) {
        ferrule_value *value = values.items[i];
        if (value && value->place.space == space) work->values[work->count++] = ferrule_value_retain(value);
    }
}

static fr_status add(fr_space *space, ferrule_stream *handle, fr_stream *stream, fr_timeline *owner,
                     fr_value_span reads, fr_value_span writes) {
    fr_work *work = fr_alloc(1, sizeof *work + (reads.count + writes.count) * sizeof(ferrule_value *));
    FR_NEED(work);
    *work = (fr_work){.stream = stream, .references = 1, .is_listed = true, .owner = owner};
    fr_status status = space->driver.record_event(handle, &work->event);
    if (status) {
        fr_free(work);
        return status;
    }
    fr_monitor_enter(&space->monitor);
    hold(work, space, reads);
    work->read_count = work->count;
    hold(work, space, writes);
    work->number = space->work_count++;
    fr_work **link = &space->queued;
    while (*link) link = &(*link)->next;
    *link = work;
    bool is_far_ahead = stream && ++stream->work_count > MOST_WORK_PER_STREAM;
    fr_monitor_leave(&space->monitor);
    if (is_far_ahead) settle_all(space, (filter){.on = stream, .oldest_only = true}, NULL, false);
    return NULL;
}

fr_status fr_work_add(fr_space *space, fr_stream *stream, fr_timeline *owner, fr_value_span reads,
                      fr_value_span writes) {
    owner->has_work = true;
    return add(space, stream->handle, stream, owner, reads, writes);
}

// ---- Values ----

fr_status fr_value_await(const ferrule_value *value, bool to_write, const fr_stream *stream) {
    fr_space *space = value->place.space;
    if (!space || !value->place.memory) return NULL;
    fr_turn_pause();
    settle_all(space, (filter){.not_on = stream, .value = value, .to_write = to_write}, stream ? stream->handle : NULL,
               false);
    return to_write ? NULL : check_unspoiled(value);
}

int fr_value_holders(const ferrule_value *value) {
    fr_space *space = value->place.space;
    if (!space) return atomic_load_explicit(&value->references, memory_order_acquire);
    fr_monitor_enter(&space->monitor);
    int count = value->references;
    for (const fr_work *work = space->queued; work; work = work->next) {
        for (size_t i = 0; i < work->count; i++) count -= work->values[i] == value;
    }
    fr_monitor_leave(&space->monitor);
    return count;
}

// ---- Timelines ----

static bool any_is_elsewhere(fr_value_span values, const fr_space *space) {
    for (size_t i = 0; i < values.count; i++) {
        const fr_space *own = values.items[i] ? values.items[i]->place.space : NULL;
        if (own && own != space) return true;
    }
    return false;
}

// The user's stream counts as work that writes every tensor of the call, so that all else follows from the list.
fr_status fr_timeline_borrow(fr_timeline *timeline, fr_space *space, void *native, fr_value_span inputs,
                             fr_value_span outputs) {
    FR_TRY(fr_space_check_process(space));
    fr_work_poll(space); // nothing else does, if no segment runs on the device
    FR_TRY(space->driver.wrap_stream(space->context, native, &timeline->lent));
    timeline->lender = space;
    FR_TRY(add(space, timeline->lent, NULL, NULL, (fr_value_span){0}, inputs));
    if (outputs.count) FR_TRY(add(space, timeline->lent, NULL, NULL, (fr_value_span){0}, outputs));
    // Nobody looks on this list for the tensors of another space.
    if (any_is_elsewhere(inputs, space) || any_is_elsewhere(outputs, space)) fr_work_drain(space);
    return NULL;
}

void fr_timeline_join(fr_timeline *timeline, fr_space *space) {
    settle_all(space, (filter){.owner = timeline}, space == timeline->lender ? timeline->lent : NULL, false);
}

fr_status fr_timeline_end(fr_timeline *timeline, fr_status status) {
    if (timeline->lender) timeline->lender->driver.destroy_stream(timeline->lent);
    if (!timeline->failure) return status;
    ferrule_status_free(status);
    return timeline->failure;
}
