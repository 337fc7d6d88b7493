// Recording signatures, keeping profiles, and building their engines ahead of requests.
#include "cache/internal.h"

static fr_shapes *shapes_of(fr_cache *cache, fr_slot *slot) {
    return slot ? &slot->shapes : &cache->model_shapes;
}

void fr_cache_record(fr_cache *cache, bool on) {
    cache->recording = on;
}

bool fr_cache_is_recording(const fr_cache *cache) {
    return atomic_load_explicit(&cache->recording, memory_order_relaxed);
}

fr_status fr_cache_record_inputs(fr_cache *cache, ferrule_value *const *inputs) {
    if (!fr_cache_is_recording(cache)) return NULL;
    fr_monitor_enter(&cache->monitor);
    fr_status status = fr_recording_add(&cache->model_shapes.recording,
                                        &(fr_inputs){.values = inputs, .count = cache->model->inputs.count});
    fr_monitor_leave(&cache->monitor);
    return status;
}

fr_status fr_slot_record(fr_slot *slot, ferrule_value *const *inputs) {
    fr_inputs signature = fr_slot_inputs(slot, inputs, NULL);
    fr_monitor_enter(&slot->cache->monitor);
    fr_status status = fr_recording_add(&slot->shapes.recording, &signature);
    fr_monitor_leave(&slot->cache->monitor);
    return status;
}

static fr_status adopt_recording(fr_shapes *shapes, unsigned strategies) {
    FR_TRY(fr_recording_to_profiles(&shapes->recording, strategies, &shapes->profiles));
    fr_recording_free(&shapes->recording);
    return NULL;
}

fr_status fr_cache_adopt_recordings(fr_cache *cache, unsigned strategies) {
    fr_monitor_enter(&cache->monitor);
    fr_status status = adopt_recording(&cache->model_shapes, strategies);
    for (size_t i = 0; i < cache->slots.count && !status; i++) {
        status = adopt_recording(&cache->slots.items[i]->shapes, strategies);
    }
    fr_monitor_leave(&cache->monitor);
    return status;
}

fr_status fr_cache_copy_profiles(fr_cache *cache, fr_slot *slot, fr_profile_list *copies) {
    fr_monitor_enter(&cache->monitor);
    fr_status status = fr_profiles_copy(&shapes_of(cache, slot)->profiles, copies);
    fr_monitor_leave(&cache->monitor);
    return status;
}

void fr_cache_set_profiles(fr_cache *cache, fr_slot *slot, fr_profile_list *profiles) {
    fr_monitor_enter(&cache->monitor);
    fr_profile_list *kept = &shapes_of(cache, slot)->profiles;
    for (size_t i = 0; i < kept->count; i++) {
        if (kept->items[i].built) fr_profiles_mark_built(profiles, kept->items[i].key);
    }
    fr_profiles_free(kept);
    *kept = *profiles;
    fr_monitor_leave(&cache->monitor);
    *profiles = (fr_profile_list){0};
}

fr_status fr_cache_inherit_profiles(fr_cache *cache, fr_slot *slot, fr_cache *old, fr_slot *old_slot) {
    fr_profile_list profiles = {0};
    fr_status status = fr_cache_copy_profiles(old, old_slot, &profiles);
    for (size_t i = 0; i < profiles.count; i++) profiles.items[i].built = false;
    if (!status) fr_cache_set_profiles(cache, slot, &profiles);
    fr_profiles_free(&profiles);
    return status;
}

bool fr_cache_inherit_history(fr_cache *cache, fr_slot *slot, fr_cache *old, fr_slot *old_slot) {
    fr_monitor_enter(&old->monitor);
    fr_recording recording = shapes_of(old, old_slot)->recording;
    shapes_of(old, old_slot)->recording = (fr_recording){0};
    fr_counts counts = old_slot ? old_slot->counts : (fr_counts){0};
    fr_monitor_leave(&old->monitor);

    fr_monitor_enter(&cache->monitor);
    shapes_of(cache, slot)->recording = recording;
    if (slot) fr_counts_add(&slot->counts, &counts);
    fr_monitor_leave(&cache->monitor);
    return recording.extents.count;
}

typedef struct wanted {
    fr_slot *slot;
    fr_profile profile;
} wanted;

typedef FR_LIST(wanted) wanted_list;

// The broadest come first, so that the engines of exact profiles are the last that the budget would evict.
static fr_status list_profiles(fr_cache *cache, wanted_list *list) {
    for (size_t i = 0; i < cache->slots.count; i++) {
        fr_slot *slot = cache->slots.items[i];
        for (size_t j = slot->shapes.profiles.count; j-- > 0;) {
            FR_NEED(FR_PUSH(NULL, *list, (wanted){slot}));
            FR_TRY(fr_profile_copy(&slot->shapes.profiles.items[j], &list->items[list->count - 1].profile));
        }
    }
    return NULL;
}

static fr_status build_one(const wanted_list *list, size_t index, bool unless_stored, ferrule_progress_fn progress,
                           void *context) {
    const wanted *next = &list->items[index];
    const fr_segment *segment = next->slot->segment;
    fr_text text = {0};
    fr_text_add(&text, "%s for ", segment->name);
    fr_signature_print(&next->profile.opt->inputs, segment->graph, &text);
    char *what;
    FR_TRY(fr_text_finish(&text, &what));
    if (progress) progress(context, index, list->count, what);
    fr_status status =
        fr_context(fr_slot_build_profile(next->slot, &next->profile, unless_stored), "building %s", what);
    if (progress && !status && index + 1 == list->count) progress(context, list->count, list->count, what);
    fr_free(what);
    return status;
}

fr_status fr_cache_build(fr_cache *cache, bool unless_stored, ferrule_progress_fn progress, void *context) {
    wanted_list list = {0};
    fr_monitor_enter(&cache->monitor);
    fr_status status = list_profiles(cache, &list);
    fr_monitor_leave(&cache->monitor);
    for (size_t i = 0; i < list.count; i++) {
        if (!status) status = build_one(&list, i, unless_stored, progress, context);
        fr_profile_free(&list.items[i].profile);
    }
    fr_free(list.items);
    return status;
}
