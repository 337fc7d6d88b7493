// A run's part in live rows, and the decision whether it skips any.
#include "cpu/skipping.h"

#include <string.h>

#include "base/numbers.h"
#include "cpu/device.h"
#include "cpu/guard_pages.h"
#include "cpu/magnitudes.h"

// After f runs in a row whose proof failed, the next 2^(f - 1) - 1 skip nothing. f stops growing here.
#define MAX_FAILURES 9

// ---- Starting ----

enum { PARAMS, SETS, MEASURED, PROOF, PARTS };

static size_t lay_out(const cpu_plan *plan, size_t offsets[PARTS]) {
    const size_t sizes[PARTS] = {[PARAMS] = (size_t)plan->scaled_params_size,
                                 [SETS] = plan->token_sets.count * sizeof(cpu_live_tokens),
                                 [MEASURED] = plan->graph->nodes.count * sizeof(fr_measured),
                                 [PROOF] = fr_bounds_scratch_bytes(plan->graph)};
    size_t bytes = 0;
    for (int i = 0; i < PARTS; i++) {
        offsets[i] = bytes;
        bytes += (size_t)fr_round_up((int64_t)sizes[i], FR_ALIGNMENT);
    }
    return bytes;
}

size_t fr_cpu_skipping_bytes(const cpu_plan *plan) {
    return lay_out(plan, (size_t[PARTS]){0});
}

// The record is only a hint, so runs may race for it.
static bool takes_a_rest(cpu_skip_record *record) {
    int left = atomic_load_explicit(&record->resting_runs, memory_order_relaxed);
    if (left) atomic_store_explicit(&record->resting_runs, left - 1, memory_order_relaxed);
    return left;
}

void fr_cpu_skipping_start(cpu_skipping *skipping, const cpu_plan *plan, char **addresses, char *arena, char *memory) {
    size_t offsets[PARTS];
    lay_out(plan, offsets);
    *skipping = (cpu_skipping){.plan = plan,
                               .addresses = addresses,
                               .arena = arena,
                               .is_allowed = !takes_a_rest(plan->skip_record),
                               .sets = (cpu_live_tokens *)(memory + offsets[SETS]),
                               .measured = (fr_measured *)(memory + offsets[MEASURED]),
                               .params = memory + offsets[PARAMS],
                               .proof_scratch = memory + offsets[PROOF]};
}

// ---- What steps call ----

bool fr_cpu_may_skip(const cpu_context *context) {
    return context->skipping->is_allowed;
}

static bool proof_holds(const cpu_skipping *skipping) {
    const cpu_plan *plan = skipping->plan;
    return fr_cpu_skipping_is_exact(plan->device, plan->graph, skipping->measured, skipping->proof_scratch);
}

// Compact buffers are laid out for n rows, so a run touches only the first n / T of their part of the arena.
static void locate_compact_buffers(cpu_skipping *skipping, int set) {
    const cpu_plan *plan = skipping->plan;
    const cpu_live_tokens *live = &skipping->sets[set];
    for (size_t i = 1; i < plan->buffers.count; i++) {
        const cpu_buffer *buffer = &plan->buffers.items[i];
        if (!cpu_is_compact_in(buffer, set) || !buffer->steps_through) continue;
#ifdef FR_ADDRESS_SANITIZER
        fr_cpu_guarded_limit(skipping->addresses[i], buffer->bytes / live->all * live->count, buffer->bytes);
#else
        skipping->addresses[i] = skipping->arena + plan->token_sets.items[set].place + buffer->place * live->count;
#endif
    }
}

void fr_cpu_set_live_tokens(const cpu_context *context, int set, int64_t count, float gap, bool *accepted) {
    cpu_skipping *skipping = context->skipping;
    const cpu_plan *plan = skipping->plan;
    const int64_t all = plan->token_sets.items[set].tokens;
    *accepted = true;
    if (count < all && !skipping->has_skipped) {
        memset(skipping->measured, 0, plan->graph->nodes.count * sizeof *skipping->measured);
        // What cannot be proved of inputs that are all zeros cannot be proved of any, so no run is wasted on it.
        const bool can_hold =
            atomic_load_explicit(&plan->skip_record->has_held, memory_order_relaxed) || proof_holds(skipping);
        *accepted = skipping->has_skipped = skipping->is_allowed = can_hold;
    }
    skipping->sets[set] = (cpu_live_tokens){count, all, gap};
    locate_compact_buffers(skipping, set);
}

const cpu_live_tokens *fr_cpu_live_tokens(const cpu_context *context, int set) {
    return &context->skipping->sets[set];
}

fr_measured *fr_cpu_measured(const cpu_context *context, int set, const fr_node *node) {
    const cpu_live_tokens *live = fr_cpu_live_tokens(context, set);
    return live->count < live->all ? &context->skipping->measured[node->id] : NULL;
}

void fr_cpu_report_share(const cpu_context *context, double share) {
    context->skipping->share = share;
}

// ---- Round each step ----

static void fill_dead_rows(const cpu_skipping *skipping, int index) {
    const cpu_buffer *buffer = &skipping->plan->buffers.items[index];
    const cpu_live_tokens *live = &skipping->sets[buffer->token_set];
    const int64_t row_bytes = buffer->bytes / live->all;
    char *rows = skipping->addresses[index];
    for (int64_t row = live->count; row < live->all; row++) memcpy(rows + row * row_bytes, rows, (size_t)row_bytes);
}

const void *fr_cpu_skipping_enter(cpu_skipping *skipping, size_t index) {
    const cpu_plan *plan = skipping->plan;
    const cpu_step *step = &plan->steps.items[index];
    for (; skipping->next_use < plan->packed_uses.count; skipping->next_use++) {
        const cpu_packed_use *use = &plan->packed_uses.items[skipping->next_use];
        if (use->step != index) break;
        fill_dead_rows(skipping, use->buffer);
    }
    skipping->share = -1;
    const cpu_live_tokens *live = &skipping->sets[step->token_set];
    if (!step->count_count || live->count == live->all) return step->params;

    char *params = memcpy(skipping->params, step->params, step->params_size);
    for (int i = 0; i < step->count_count; i++) {
        int64_t *count = (int64_t *)(params + step->counts[i]);
        *count = *count / live->all * live->count;
    }
    if (step->divide) step->divide(params, plan->target);
    return params;
}

bool fr_cpu_skipping_failed(cpu_skipping *skipping) {
    if (!skipping->has_skipped) return false;
    cpu_skip_record *record = skipping->plan->skip_record;
    int failures = atomic_load_explicit(&record->failures, memory_order_relaxed);
    if (proof_holds(skipping)) {
        atomic_store_explicit(&record->failures, 0, memory_order_relaxed);
        atomic_store_explicit(&record->has_held, true, memory_order_relaxed);
        return false;
    }
    failures += failures < MAX_FAILURES;
    atomic_store_explicit(&record->failures, failures, memory_order_relaxed);
    atomic_store_explicit(&record->resting_runs, (1 << (failures - 1)) - 1, memory_order_relaxed);
    skipping->is_allowed = skipping->has_skipped = false;
    skipping->next_use = 0;
    return true;
}
