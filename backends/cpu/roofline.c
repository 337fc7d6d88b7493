// Measures this machine's peak arithmetic rate and memory bandwidth, with the kernels that a session would use.
#include "backend/roofline.h"

#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "cpu/matrix.h"

#define REPEATS 5
#define PEAK_ROUNDS 400000
#define STREAM_K 1024
#define STREAM_BYTES (256 << 20) // more than the caches hold

typedef struct benchmark {
    cpu_matrix matrix; // for its kernel
    const char *memory;
    int64_t share; // of it, in bytes, for each thread
    double *done;  // by each thread
} benchmark;

static void multiply_in_registers(const void *context, int64_t task, int thread) {
    (void)thread;
    const benchmark *work = context;
    float sink = 0.5f;
    work->done[task] = work->matrix.target->isa.gemm->peak(PEAK_ROUNDS, &sink);
}

// Reads memory the way that a GEMV reads its weights.
static void stream_weights(const void *context, int64_t task, int thread) {
    (void)thread;
    static const float row[STREAM_K];
    const benchmark *work = context;
    float result[CPU_MAX_PANEL_WIDTH];
    int64_t width = work->matrix.kernel->tile_vectors * work->matrix.target->isa.lanes,
            bytes = STREAM_K * width * (int64_t)sizeof(float);
    cpu_gemm gemm = {.M = 1, .N = width, .a = row, .K = STREAM_K, .b_stride = width, .c = result};
    for (int64_t i = 0; i < work->share / bytes; i++) {
        gemm.b = work->memory + task * work->share + i * bytes;
        cpu_run_microkernel(&work->matrix, &gemm);
    }
    work->done[task] = (double)(work->share - work->share % bytes);
}

// In billions a second.
static double best_rate(fr_pool *pool, int threads, fr_task_fn task, const benchmark *work) {
    double best = 0;
    for (int i = 0; i < REPEATS; i++) {
        int64_t start = fr_now_ns();
        fr_pool_for(pool, threads, threads, task, work);
        double rate = work->done[0] * threads / (double)(fr_now_ns() - start);
        if (rate > best) best = rate;
    }
    return best;
}

fr_status fr_measure_roofline(fr_pool *pool, const fr_settings *settings, fr_roofline *limits) {
    cpu_target target = fr_cpu_target(settings);
    int threads = (int)fr_min(settings->threads, FR_MAX_THREADS);
    char *memory = fr_pages_alloc(STREAM_BYTES);
    FR_NEED(memory);
    memset(memory, 0x3c, STREAM_BYTES); // untouched pages would all map to the shared zero page
    double done[FR_MAX_THREADS];
    benchmark work = {fr_cpu_matrix_layout(&target, STREAM_K, CPU_MAX_PANEL_WIDTH), memory,
                      STREAM_BYTES / threads / FR_ALIGNMENT * FR_ALIGNMENT, done};
    limits->isa = target.isa.name;
    limits->gflops = best_rate(pool, threads, multiply_in_registers, &work);
    limits->gbytes = best_rate(pool, threads, stream_weights, &work);
    fr_pages_free(memory, STREAM_BYTES);
    return NULL;
}
