// The compile policy: what a request does next about an engine that the cache did not have. It changes nothing itself.
// lookup.c carries each decision out and asks again, until the request has something to run.
#include "cache/internal.h"

// A segment is megamorphic while it has had more compiles than this, with fewer than RUNS_TO_REPAY runs for each.
// Then a signature earns an engine only by being asked for that many times itself.
#define MEGAMORPHIC_COMPILES 10
#define RUNS_TO_REPAY 50

bool fr_slot_is_megamorphic(const fr_slot *slot) {
    return slot->serving_compiles > MEGAMORPHIC_COMPILES &&
           slot->counts.hits + slot->counts.misses < RUNS_TO_REPAY * slot->serving_compiles;
}

// Whether the engine can be had for the price of a plan, from weights or kernels that an earlier compile left.
static bool can_replan(const fr_entry *entry, fr_query *query, const fr_profile *profile) {
    const fr_target *target = entry->target;
    if (target->has_quick_plans && profile && profile->built) return true;
    if (target->has_quick_plans && fr_query_prunes(target, query))
        return fr_target_has_engine(target, fr_whole_coverage_key(target, query));
    return target->replans && target->succeeded && !entry->replan_failed;
}

// A slow compile is not repeated for some outputs if an engine with all of them exists, or is likely to be needed.
static bool prefers_all_outputs(const fr_target *target, const fr_query *query) {
    if (target->has_quick_plans || !fr_query_prunes(target, query)) return false;
    return target->serves_all_outputs || target->serves_hints || target->slot->shapes.profiles.count ||
           target->slot->cache->settings->compile_mode == FR_COMPILE_FROZEN;
}

// How many requests earn a compile. One is enough if the compile will serve other signatures too: a profile's range, or
// new kernels, which a decoder's next step will need again.
static int64_t requests_needed(const fr_entry *entry, const fr_profile *profile) {
    return profile || entry->replan_failed ? 1 : entry->target->slot->cache->settings->compile_threshold;
}

fr_decision fr_decide(const fr_entry *entry, fr_query *query, bool has_stand_in) {
    const fr_target *target = entry->target;
    const fr_slot *slot = target->slot;
    const fr_profile *profile = fr_profile_for(target, query);
    fr_compile_mode mode = slot->cache->settings->compile_mode;

    bool falls_back = entry->failure && entry->falls_back && target->index + 1 < slot->segment->candidate_count;
    bool can_interpret = slot->segment->is_reference_work && target->index == 0;
    bool outdated = fr_target_is_abandoned(target) || !fr_key_equal(fr_coverage_key(target, query), entry->coverage);
    bool building = fr_claim_holds(entry->building), queued = fr_claim_holds(entry->queued);
    bool ahead = query->profile_to_build, stored = entry->in_tier == FR_TIER_HAS;
    bool needs_values = fr_coverage_needs_values(target, &query->inputs);
    bool frozen = mode == FR_COMPILE_FROZEN;
    // Even when frozen, samples must run to be recorded, and a profile that could not be built ahead must be served.
    // So must inputs that lack an engine only because a hint was wrong, which the user cannot foresee.
    bool must_run = slot->cache->recording || (profile ? needs_values : target->serves_hints);
    bool replans = can_replan(entry, query, profile), takes_all = prefers_all_outputs(target, query);
    // A narrow engine in the tier is worth loading only while there is room for it beside a wider one.
    bool widens = target->kind == FR_RANGE_ENGINES && !profile && !ahead && query->widened != target && !takes_all &&
                  (entry->in_tier == FR_TIER_LACKS || slot->counts.evictions > 0);
    bool cold = target->tried && entry->requests < requests_needed(entry, profile);
    bool churning = !profile && fr_slot_is_megamorphic(slot) && entry->requests < RUNS_TO_REPAY;

    const char *in_progress = "an engine is being compiled",
               *is_frozen = "compile_mode is frozen, and there is no engine";
    const char *no_engine = target->tried ? "there is no engine" : "it is the segment's first run";
    // clang-format off
    const struct { bool applies; fr_decision decision; } rules[] = { // the first that applies wins
        // What has happened to the entry, perhaps while this request waited.
        {entry->engine.device != NULL,                     {FR_USE_ENGINE}},
        {falls_back,                                       {FR_TRY_NEXT_CANDIDATE}},
        {entry->failure != NULL,                           {FR_FAIL, "a compile failed"}},
        {outdated,                                         {FR_LOOK_AGAIN}},
        {building && entry->in_background && has_stand_in, {FR_STAND_IN, in_progress}},
        {building && replans,                              {FR_WAIT}}, // only for another request's plan
        {building,                                         {FR_WAIT, in_progress}},
        // Ways to an engine that are no compile, and so are open in every mode.
        {!ahead && replans,                                {FR_REPLAN}},
        {ahead && needs_values,                            {FR_SKIP}},
        {widens,                                           {FR_WIDEN}},
        {entry->in_tier == FR_TIER_UNASKED,                {FR_ASK_TIER}},
        {stored && query->unless_stored,                   {FR_SKIP}},
        {stored,                                           {FR_LOAD}},
        {takes_all,                                        {FR_TAKE_ALL_OUTPUTS}},
        // Whether to compile, and who waits. Under `strict` there is no stand-in.
        {ahead,                                            {FR_COMPILE}},
        {frozen && has_stand_in,                           {FR_STAND_IN, is_frozen}},
        {frozen && !must_run && can_interpret,             {FR_TRY_NEXT_CANDIDATE, is_frozen}},
        {frozen && !must_run,                              {FR_REFUSE, is_frozen}},
        {!has_stand_in,                                    {FR_COMPILE, no_engine}},
        {queued,                                           {FR_STAND_IN, in_progress}},
        {cold,                                             {FR_STAND_IN, "compile_threshold has not been reached"}},
        {churning,                                         {FR_STAND_IN, "the segment is megamorphic, and has no engine"}},
        {mode == FR_COMPILE_LAZY,                          {FR_COMPILE, no_engine}},
    };
    // clang-format on
    for (size_t i = 0; i < FR_COUNT_OF(rules); i++) {
        if (rules[i].applies) return rules[i].decision;
    }
    return (fr_decision){FR_STAND_IN_AND_QUEUE, no_engine};
}
