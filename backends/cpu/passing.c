#include "cpu/passing.h"

#include <string.h>

#include "base/numbers.h"
#include "graph/alias.h"

#define CHUNK_BYTES 4096

typedef struct copy_job {
    char *target;
    const char *source;
    int64_t bytes;
} copy_job;

static void copy_chunks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)context;
    (void)thread;
    const copy_job *job = params;
    int64_t first = begin * CHUNK_BYTES;
    memcpy(job->target + first, job->source + first, (size_t)(fr_min(end * CHUNK_BYTES, job->bytes) - first));
}

void fr_cpu_copy_bytes(const cpu_context *context, void *target, const void *source, size_t bytes) {
    const copy_job job = {target, source, (int64_t)bytes};
    fr_cpu_parallel(context, fr_ceil_div(job.bytes, CHUNK_BYTES), CHUNK_BYTES / sizeof(float), copy_chunks, &job);
}

typedef struct pass_step {
    size_t input, output;
    fr_shape shape;
} pass_step;

static fr_status run_pass(const void *params, const cpu_context *context) {
    const pass_step *step = params;
    ferrule_run *run = context->run;
    ferrule_value *input = run->inputs[step->input], *alias;
    if (input->borrowed || (run->destinations && run->destinations[step->output])) {
        void *data;
        FR_TRY(ferrule_run_output(run, step->output, input->tensor.dtype, step->shape.dims, step->shape.rank, &data));
        fr_cpu_copy_bytes(context, data, input->tensor.data, fr_tensor_bytes(&input->tensor));
        return NULL;
    }
    FR_TRY(fr_value_alias(input, &step->shape, &alias));
    ferrule_run_set_output(run, step->output, alias);
    return NULL;
}

fr_status fr_cpu_pass_input(cpu_lowering *lowering, size_t input, size_t output) {
    const fr_edge *edge = lowering->graph->outputs.items[output];
    pass_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){edge->producer, "pass", run_pass, sizeof *step});
    FR_NEED(step);
    *step = (pass_step){input, output, edge->shape};
    return NULL;
}
