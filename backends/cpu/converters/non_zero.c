// NonZero and Compress. One pass makes a bit for each element and counts them by chunk, which tells each chunk of the
// second pass where its results go.
#include "cpu/converters/converters.h"
#include "cpu/kernels/select.h"
#include "cpu/sizing_step.h"
#include "ops/filter.h"
#include "ops/rules.h"

#define CHUNK 4096

typedef struct search {
    const fr_tensor *input;
    int64_t count, chunks;
    uint64_t *words;
    int64_t *starts;      // by chunk, how many hits come before it; then their total
    int64_t *coordinates; // a row of hits for each axis
} search;

static void mark_chunks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const search *job = params;
    const int64_t size = (int64_t)ferrule_dtype_size(job->input->dtype);
    const uint64_t mask = fr_dtype_in(job->input->dtype, FR_FLOATS) ? ~(UINT64_C(1) << (8 * size - 1)) : UINT64_MAX;
    for (int64_t first = begin * CHUNK; first < end * CHUNK; first += CHUNK) {
        job->starts[first / CHUNK + 1] =
            context->target->isa.select->mark((const char *)job->input->data + first * size,
                                              fr_min(CHUNK, job->count - first), size, mask, job->words + first / 64);
    }
}

static fr_status count_hits(cpu_sizing *call, const fr_tensor *input, search *job) {
    const int64_t count = fr_shape_count(&input->shape);
    *job = (search){input, count, fr_ceil_div(count, CHUNK)};
    FR_NEED(job->words = fr_cpu_sized_temporary(call, fr_ceil_div(count, 64) + job->chunks + 1, sizeof *job->words));
    job->starts = (int64_t *)job->words + fr_ceil_div(count, 64);
    fr_cpu_parallel(call->context, job->chunks, CHUNK / 2, mark_chunks, job);
    job->starts[0] = 0;
    for (int64_t chunk = 0; chunk < job->chunks; chunk++) job->starts[chunk + 1] += job->starts[chunk];
    return NULL;
}

// The last row of coordinates has positions in the flattened input, for hits `first` to `end` - 1. This splits them
// among the axes, once for all the hits in a row of the input.
static void split_positions(const search *job, int64_t first, int64_t end) {
    const fr_shape *shape = &job->input->shape;
    const int64_t hits = job->starts[job->chunks], width = shape->dims[shape->rank - 1];
    int64_t *columns = job->coordinates + (shape->rank - 1) * hits;
    for (int64_t next = first; first < end; first = next) {
        int64_t row = columns[first] / width;
        for (const int64_t start = row * width; next < end && columns[next] < start + width; next++)
            columns[next] -= start;
        for (int axis = shape->rank - 2; axis >= 0; axis--) {
            const int64_t coordinate = axis ? row % shape->dims[axis] : row;
            for (int64_t i = first; i < next; i++) job->coordinates[axis * hits + i] = coordinate;
            if (axis) row /= shape->dims[axis];
        }
    }
}

static void locate_chunks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)context;
    (void)thread;
    const search *job = params;
    const int rank = job->input->shape.rank;
    for (int64_t chunk = begin; chunk < end; chunk++) {
        int64_t *next = job->coordinates + (rank - 1) * job->starts[job->chunks] + job->starts[chunk];
        for (int64_t at = chunk * CHUNK, last = fr_min(at + CHUNK, job->count); at < last; at += 64) {
            for (uint64_t word = job->words[at / 64]; word; word &= word - 1) *next++ = at + __builtin_ctzll(word);
        }
        if (rank > 1) split_positions(job, job->starts[chunk], job->starts[chunk + 1]);
    }
}

static void locate_hits(const cpu_sizing *call, const search *job) {
    const int64_t coordinates = job->starts[job->chunks] * job->input->shape.rank;
    if (coordinates && job->coordinates)
        fr_cpu_parallel(call->context, job->chunks, CHUNK / 16 + 4 * coordinates / job->chunks, locate_chunks, job);
}

static fr_status run_non_zero(cpu_sizing *call) {
    search job;
    void *result;
    FR_TRY(count_hits(call, call->in[0], &job));
    FR_TRY(fr_cpu_sized_output(call, 0, (fr_shape){2, {call->in[0]->shape.rank, job.starts[job.chunks]}}, &result));
    job.coordinates = result;
    locate_hits(call, &job);
    return NULL;
}

static fr_status run_compress(cpu_sizing *call) {
    fr_tensor input = *call->in[0], condition = *call->in[1];
    int axis = 0;
    FR_TRY(fr_axis_or_flatten(call->node, &input.shape, &axis));
    condition.shape = (fr_shape){1, {fr_min(fr_shape_count(&condition.shape), input.shape.dims[axis])}};
    search job;
    FR_TRY(count_hits(call, &condition, &job));
    FR_NEED(job.coordinates = fr_cpu_sized_temporary(call, job.starts[job.chunks], sizeof *job.coordinates));
    locate_hits(call, &job);
    return fr_cpu_output_slices(call, &input, axis, job.coordinates, job.starts[job.chunks]);
}

static fr_status convert_non_zero(void *builder, const fr_node *node) {
    return fr_cpu_sizing_step(builder, node, "non-zero", run_non_zero);
}

static fr_status convert_compress(void *builder, const fr_node *node) {
    return fr_cpu_sizing_step(builder, node, "compress", run_compress);
}

CPU_CONVERTER(non_zero, FR_OPS(NonZero), FR_NUMBERS | FR_BOOLS, convert_non_zero);
CPU_CONVERTER(compress, FR_OPS(Compress), CPU_NOT_STRINGS, convert_compress);
