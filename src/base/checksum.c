#include "base/checksum.h"

#include "base/memory.h"
#include "base/monitor.h"
#include "base/numbers.h"

// A task fills a whole huge page, so that threads do not wait on each other's page faults.
#define TASK_BYTES FR_HUGE_PAGE

static void add_sum(fr_key *sum, fr_key part) {
    sum->low += part.low;
    sum->high += part.high;
}

static fr_key sum_of_chunk(size_t position, const void *bytes, size_t size) {
    return fr_key_bytes((fr_key){.low = position / FR_CHECKSUM_CHUNK}, bytes, size);
}

fr_key fr_checksum_total(const fr_key *chunk_sums, size_t count) {
    fr_key sum = {0};
    for (size_t i = 0; i < count; i++) add_sum(&sum, chunk_sums[i]);
    return sum;
}

void fr_checksum_add(fr_key *sum, size_t position, const void *bytes, size_t size) {
    for (size_t done = 0; done < size; done += FR_CHECKSUM_CHUNK) {
        add_sum(sum, sum_of_chunk(position + done, (const char *)bytes + done, fr_min(FR_CHECKSUM_CHUNK, size - done)));
    }
}

fr_status fr_check_cancelled(const fr_executor *executor) {
    return executor->stopping && *executor->stopping ? fr_error(FERRULE_CANCELLED, "the session is closing") : NULL;
}

typedef struct thread_state {
    fr_key sum;
    fr_status status;
    void *buffer;
} thread_state;

typedef struct reading {
    fr_read_fn read;
    const void *context;
    int64_t offset;
    size_t size;
    char *into;
    const fr_executor *executor;
    fr_key *chunk_sums; // may be NULL
    thread_state *per_thread;
} reading;

static fr_status read_chunk(const reading *job, thread_state *own, size_t position) {
    size_t size = fr_min(FR_CHECKSUM_CHUNK, job->size - position);
    FR_TRY(fr_check_cancelled(job->executor));
    if (!job->into && !own->buffer) FR_NEED(own->buffer = fr_alloc_aligned(fr_min(FR_CHECKSUM_CHUNK, job->size)));
    void *bytes = job->into ? job->into + position : own->buffer;
    FR_TRY(job->read(job->context, job->offset + position, size, bytes));
    fr_key sum = sum_of_chunk(position, bytes, size);
    add_sum(&own->sum, sum);
    if (job->chunk_sums) job->chunk_sums[position / FR_CHECKSUM_CHUNK] = sum;
    return NULL;
}

static void read_task(const void *context, int64_t task, int thread) {
    const reading *job = context;
    thread_state *own = &job->per_thread[thread];
    size_t end = fr_min((task + 1) * TASK_BYTES, job->size);
    for (size_t position = task * TASK_BYTES; position < end && !own->status; position += FR_CHECKSUM_CHUNK) {
        own->status = read_chunk(job, own, position);
    }
}

static fr_status run_job(reading job, fr_key *sum) {
    const fr_executor *executor = job.executor;
    int64_t tasks = fr_ceil_div(job.size, TASK_BYTES);
    int threads = executor->pool && !fr_thread_is_background() ? fr_clamp(tasks, 1, executor->threads) : 1;
    FR_NEED(job.per_thread = fr_alloc(threads, sizeof(thread_state)));
    if (threads > 1) {
        fr_pool_for(executor->pool, threads, tasks, read_task, &job);
    } else {
        for (int64_t task = 0; task < tasks; task++) read_task(&job, task, 0);
    }

    fr_status status = NULL;
    *sum = (fr_key){0};
    for (int thread = 0; thread < threads; thread++) {
        add_sum(sum, job.per_thread[thread].sum);
        if (job.per_thread[thread].status) {
            ferrule_status_free(status);
            status = job.per_thread[thread].status;
        }
        fr_free(job.per_thread[thread].buffer);
    }
    fr_free(job.per_thread);
    return status;
}

fr_status fr_checksum_read(fr_read_fn read, const void *context, int64_t offset, size_t size, void *into,
                           const fr_executor *executor, fr_key *sum) {
    return run_job((reading){read, context, offset, size, into, executor}, sum);
}

fr_status fr_checksum_chunks(fr_read_fn read, const void *context, size_t size, const fr_executor *executor,
                             fr_key *chunk_sums) {
    fr_key sum;
    return run_job((reading){read, context, 0, size, NULL, executor, chunk_sums}, &sum);
}
