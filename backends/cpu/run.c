// Running a plan.
#include "base/float_mode.h"
#include "base/numbers.h"
#include "cpu/guard_pages.h"
#include "cpu/plan.h"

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

// The table of addresses goes in the scratch memory, after the arena.
static fr_status locate_buffers(const cpu_plan *plan, ferrule_run *run, char ***addresses) {
    void *scratch;
    FR_TRY(ferrule_run_scratch(run, plan->arena_bytes + plan->buffers.count * sizeof(char *), &scratch));
    char **table = *addresses = (char **)((char *)scratch + plan->arena_bytes);
    for (size_t i = 1; i < plan->buffers.count; i++) {
        const cpu_buffer *buffer = &plan->buffers.items[i];
        switch (buffer->kind) {
        case CPU_IN_ARENA: table[i] = (char *)scratch + buffer->place; break;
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

// fr_engine_run has set the standard floating-point mode, and puts the caller's back.
static fr_status run_steps(const cpu_plan *plan, ferrule_run *run, const cpu_context *context) {
    for (size_t i = 0; i < plan->steps.count; i++) {
        const cpu_step *step = &plan->steps.items[i];
        if (step->flush_subnormals != (i > 0 && step[-1].flush_subnormals))
            fr_float_mode_set(step->flush_subnormals ? FR_FLOAT_FLUSH : FR_FLOAT_STANDARD);
        FR_TRY(ferrule_run_check(run));
        bool tracing = ferrule_run_begin_step(run);
        FR_TRY(step->run(step->params, context));
        if (!tracing) continue;
        const char *name = step->node ? step->node->name : "output";
        FR_TRY(ferrule_run_end_step(run, name, step->kind, step->flops, step->bytes));
    }
    return NULL;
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
    fr_status status = complete ? run_steps(plan, run, context) : fr_out_of_memory();
    for (size_t i = 1; i < plan->buffers.count; i++)
        if (is_in_arena(&buffers[i])) fr_cpu_guarded_free(addresses[i], buffers[i].bytes);
    return status;
}
#endif

fr_status fr_cpu_plan_run(const cpu_plan *plan, ferrule_run *run) {
    char **addresses;
    FR_TRY(locate_buffers(plan, run, &addresses));
    cpu_context context = {addresses, plan->device->pool, plan->device->settings->threads, plan->target, run};
#ifdef FR_ADDRESS_SANITIZER
    return run_guarded(plan, run, &context, addresses);
#else
    return run_steps(plan, run, &context);
#endif
}
