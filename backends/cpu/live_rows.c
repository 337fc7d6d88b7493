// Lowering's part in live rows: which buffers are packed, which steps stop at the last live row, and where packed
// buffers lie.
#include "cpu/live_rows.h"

#include "backend/planner.h"
#include "base/numbers.h"
#include "cpu/device.h"
#include "cpu/lowering_state.h"

static cpu_step *last_step(cpu_lowering *lowering) {
    return &lowering->plan->steps.items[lowering->plan->steps.count - 1];
}

static cpu_buffer *buffer_of(cpu_lowering *lowering, const fr_view *view) {
    return &lowering->plan->buffers.items[view->buffer];
}

// The record is the device's and not the plan's, since each new length of a batch brings a new plan. The names of its
// outputs tell a segment from the others, whatever its shapes.
static cpu_skip_record *find_record(const cpu_lowering *lowering) {
    const fr_edge_list *outputs = &lowering->graph->outputs;
    fr_key key = {0};
    for (size_t i = 0; i < outputs->count; i++) key = fr_key_string(key, outputs->items[i]->name);
    return &((cpu_device *)lowering->device->state)->skips[key.low % CPU_SKIP_RECORDS];
}

fr_status fr_cpu_add_token_set(cpu_lowering *lowering, int set, int64_t tokens) {
    cpu_plan *plan = lowering->plan;
    plan->skip_record = find_record(lowering);
    while (plan->token_sets.count <= (size_t)set) FR_NEED(FR_PUSH(&plan->arena, plan->token_sets, (cpu_token_set){0}));
    plan->token_sets.items[set].tokens = tokens;
    return NULL;
}

// ---- Buffers ----

// Whether a loop over the view goes through its whole buffer, with a whole number of iterations for each token.
static bool spans_tokens(cpu_lowering *lowering, int set, const fr_view *view, int64_t size, int64_t stride) {
    return size % lowering->plan->token_sets.items[set].tokens == 0 &&
           size * stride * (int64_t)ferrule_dtype_size(view->dtype) == buffer_of(lowering, view)->bytes;
}

// Whether each token's elements of the view lie within that token's equal share of the buffer.
static bool is_token_major(cpu_lowering *lowering, int set, const fr_view *view) {
    for (int axis = 0; axis < view->shape.rank; axis++)
        if (view->shape.dims[axis] != 1)
            return spans_tokens(lowering, set, view, view->shape.dims[axis], view->strides[axis]);
    return false;
}

void fr_cpu_mark_packed(cpu_lowering *lowering, int set, const fr_view *view) {
    cpu_buffer *buffer = buffer_of(lowering, view);
    if (!set || buffer->token_set || buffer->kind != CPU_IN_ARENA || !buffer->bytes) return;
    if (!is_token_major(lowering, set, view)) return;
    buffer->token_set = set;
    buffer->is_compact = !buffer->steps_through;
}

void fr_cpu_pack_like(cpu_lowering *lowering, const fr_view *like, const fr_view *view) {
    fr_cpu_mark_packed(lowering, buffer_of(lowering, like)->token_set, view);
}

// ---- Steps ----

void fr_cpu_knows_tokens(cpu_lowering *lowering, int set) {
    last_step(lowering)->token_set = set;
}

static bool add_count(cpu_lowering *lowering, int set, const int64_t *count) {
    cpu_step *step = last_step(lowering);
    step->token_set = set;
    step->counts[step->count_count++] = (uint32_t)((const char *)count - (const char *)step->params);
    return true;
}

bool fr_cpu_follow_rows(cpu_lowering *lowering, const fr_view *result, int64_t *count) {
    const int set = buffer_of(lowering, result)->token_set;
    return set && is_token_major(lowering, set, result) && *count % lowering->plan->token_sets.items[set].tokens == 0 &&
           add_count(lowering, set, count);
}

// The token set along which the loop runs in every result, or 0.
static int set_along(cpu_lowering *lowering, const cpu_loop *loop, const fr_view *const *results, int operands) {
    int set = 0;
    for (int i = 0; i < operands; i++) {
        if (!results[i]) continue;
        const int own = buffer_of(lowering, results[i])->token_set;
        if (!own || (set && own != set) || !spans_tokens(lowering, own, results[i], loop->size, loop->strides[i]))
            return 0;
        set = own;
    }
    return set;
}

bool fr_cpu_follow_tiles(cpu_lowering *lowering, cpu_tiling *tiling, const fr_view *const *results) {
    cpu_loop *outermost[] = {&tiling->columns, &tiling->rows, tiling->outer.loops};
    for (int i = 0; i < 2 + (tiling->outer.rank > 0); i++) {
        const int set = set_along(lowering, outermost[i], results, tiling->outer.operands);
        if (set) return add_count(lowering, set, &outermost[i]->size);
    }
    return false;
}

void fr_cpu_redivide(cpu_lowering *lowering, cpu_divide_fn divide) {
    last_step(lowering)->divide = divide;
}

// ---- The arena ----

// Keeps only the uses by steps that compute all rows. Their buffers need room for all.
static void keep_uses_of_dead_rows(cpu_plan *plan) {
    size_t kept = 0;
    for (size_t i = 0; i < plan->packed_uses.count; i++) {
        const cpu_packed_use use = plan->packed_uses.items[i];
        cpu_buffer *buffer = &plan->buffers.items[use.buffer];
        if (plan->steps.items[use.step].token_set == buffer->token_set) continue;
        buffer->is_compact = false;
        if (buffer->steps_before < use.step) plan->packed_uses.items[kept++] = use;
    }
    plan->packed_uses.count = kept;
}

fr_status fr_cpu_lay_out_rows(cpu_lowering *lowering, fr_lifetime *lifetimes) {
    cpu_plan *plan = lowering->plan;
    keep_uses_of_dead_rows(plan);
    for (size_t set = 1; set < plan->token_sets.count; set++) {
        cpu_token_set *tokens = &plan->token_sets.items[set];
        for (size_t i = 0; i < plan->buffers.count; i++) {
            const cpu_buffer *buffer = &plan->buffers.items[i];
            lifetimes[i] = (fr_lifetime){0};
            if (cpu_is_compact_in(buffer, (int)set) && buffer->steps_through)
                lifetimes[i] =
                    (fr_lifetime){buffer->bytes / tokens->tokens, buffer->steps_before, buffer->steps_through - 1};
        }
        int64_t row_bytes, bytes;
        FR_TRY(fr_plan_memory(lifetimes, plan->buffers.count, plan->steps.count, &row_bytes));
        for (size_t i = 0; i < plan->buffers.count; i++)
            if (cpu_is_compact_in(&plan->buffers.items[i], (int)set))
                plan->buffers.items[i].place = lifetimes[i].offset;
        FR_NEED(!__builtin_mul_overflow(row_bytes, tokens->tokens, &bytes) &&
                bytes < INT64_MAX / 2 - plan->arena_bytes);
        tokens->place = plan->arena_bytes;
        plan->arena_bytes += bytes;
    }
    for (const cpu_step *step = plan->steps.items; step < plan->steps.items + plan->steps.count; step++)
        if (step->count_count) plan->scaled_params_size = fr_max(plan->scaled_params_size, step->params_size);
    return NULL;
}
