// Running a plan.
#include "base/float_mode.h"
#include "base/numbers.h"
#include "cpu/guard_pages.h"
#include "cpu/skipping.h"

typedef struct range_job {
    const cpu_context *context;
    cpu_range_fn range;
    const void *params;
    int64_t count, tasks;
} range_job;

static void run_range(const void *context, int64_t task, int thread) {
    const range_job *job = context;
    job->range(job->params, job->context, job->count * task / job->tasks, job->count * (task + 1) / job->tasks, thread);
}

void fr_cpu_parallel(const cpu_context *context, int64_t count, int64_t item_cost, cpu_range_fn range,
                     const void *params) {
    double worth = (double)count * (double)item_cost / (double)context->target->blocking->threads.min_work;
    int threads = (int)fr_min(count, worth < context->threads ? (int)worth : context->threads);
    if (threads > 1) {
        range_job job = {context, range, params, count,
                         fr_min(count, threads * context->target->blocking->threads.tasks)};
        fr_pool_for(context->pool, threads, job.tasks, run_range, &job);
    } else if (count > 0) {
        range(params, context, 0, count, 0);
    }
}

// Compact buffers move once their live rows have been counted.
static fr_status locate_buffers(const cpu_plan *plan, ferrule_run *run, char *arena, char **table) {
    for (size_t i = 1; i < plan->buffers.count; i++) {
        const cpu_buffer *buffer = &plan->buffers.items[i];
        switch (buffer->kind) {
        case CPU_IN_ARENA: table[i] = arena + buffer->place; break;
        case CPU_CONSTANT: table[i] = (char *)buffer->constant; break;
        case CPU_INPUT: table[i] = run->inputs[buffer->place]->tensor.data; break;
        case CPU_OUTPUT: {
            const fr_edge *edge = plan->graph->outputs.items[buffer->place];
            void *data;
            FR_TRY(ferrule_run_output(run, buffer->place, edge->type.dtype, edge->shape.dims, edge->shape.rank, &data));
            table[i] = data;
        }
        }
    }
    return NULL;
}

static fr_status trace_step(const cpu_step *step, const cpu_context *context) {
    FR_TRY(ferrule_run_end_step(context->run, step->node ? step->node->name : "output", step->kind, step->flops,
                                step->bytes));
    fr_trace *trace = context->run->trace;
    FR_TRY(fr_trace_attribute(trace, step->node ? step->node->choice.layer : NULL, step->precision));
    if (!step->token_set) return NULL;
    const cpu_live_tokens *live = fr_cpu_live_tokens(context, step->token_set);
    const double rows = (double)live->count / (double)live->all, share = context->skipping->share;
    fr_trace_step *traced = &trace->steps.items[trace->steps.count - 1];
    traced->flops *= share < 0 ? rows : share;
    traced->bytes *= rows;
    traced->tokens = live->all;
    traced->live_tokens = live->count;
    return NULL;
}

// fr_engine_run has set the standard floating-point mode, and puts the caller's back.
static fr_status run_steps(const cpu_plan *plan, ferrule_run *run, const cpu_context *context) {
    for (size_t i = 0; i < plan->steps.count; i++) {
        const cpu_step *step = &plan->steps.items[i];
        if (step->flush_subnormals != (i > 0 && step[-1].flush_subnormals))
            fr_float_mode_set(step->flush_subnormals ? FR_FLOAT_FLUSH : FR_FLOAT_STANDARD);
        FR_TRY(ferrule_run_check(run));
        bool tracing = ferrule_run_begin_step(run);
        FR_TRY(step->run(context->skipping ? fr_cpu_skipping_enter(context->skipping, i) : step->params, context));
        if (tracing) FR_TRY(trace_step(step, context));
    }
    return NULL;
}

// Values that come of wrongly skipped tokens may have caused an error, such as a bad index, so that needs the proof
// too.
static fr_status run_until_exact(const cpu_plan *plan, ferrule_run *run, const cpu_context *context) {
    fr_status status = run_steps(plan, run, context);
    if (!context->skipping || (status && ferrule_status_code(status) != FERRULE_INVALID_ARGUMENT)) return status;
    fr_float_mode_set(FR_FLOAT_STANDARD);
    if (!fr_cpu_skipping_failed(context->skipping)) return status;
    ferrule_status_free(status);
    return run_steps(plan, run, context);
}

#ifdef FR_ADDRESS_SANITIZER
static bool is_in_arena(const cpu_buffer *buffer) {
    return buffer->kind == CPU_IN_ARENA && buffer->steps_through;
}

static fr_status run_guarded(const cpu_plan *plan, ferrule_run *run, const cpu_context *context, char **addresses) {
    const cpu_buffer *buffers = plan->buffers.items;
    bool complete = true;
    for (size_t i = 1; i < plan->buffers.count; i++)
        if (is_in_arena(&buffers[i])) complete &= (addresses[i] = fr_cpu_guarded_alloc(buffers[i].bytes)) != NULL;
    fr_status status = complete ? run_until_exact(plan, run, context) : fr_out_of_memory();
    for (size_t i = 1; i < plan->buffers.count; i++)
        if (is_in_arena(&buffers[i])) fr_cpu_guarded_free(addresses[i], buffers[i].bytes);
    return status;
}
#endif

// The scratch memory holds the arena, what skipping needs, and the table of addresses.
fr_status fr_cpu_plan_run(const cpu_plan *plan, ferrule_run *run) {
    const size_t skipping_bytes = plan->token_sets.count ? fr_cpu_skipping_bytes(plan) : 0;
    void *scratch;
    FR_TRY(
        ferrule_run_scratch(run, plan->arena_bytes + skipping_bytes + plan->buffers.count * sizeof(char *), &scratch));
    char *arena = scratch, **addresses = (char **)(arena + plan->arena_bytes + skipping_bytes);
    FR_TRY(locate_buffers(plan, run, arena, addresses));
    cpu_context context = {addresses, plan->device->pool, plan->device->settings->threads, plan->target, run};
    cpu_skipping skipping;
    if (plan->token_sets.count)
        fr_cpu_skipping_start(context.skipping = &skipping, plan, addresses, arena, arena + plan->arena_bytes);
#ifdef FR_ADDRESS_SANITIZER
    return run_guarded(plan, run, &context, addresses);
#else
    return run_until_exact(plan, run, &context);
#endif
}
