// Pack and Unpack: moving the rows of live tokens together, and back to their places.
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/kernels/reduce.h"
#include "cpu/live_rows.h"
#include "graph/element.h"
#include "ops/nn/packed_tokens.h"
#include "ops/rules.h"

typedef struct pack_step {
    const fr_node *node;
    fr_token_set set;
    fr_position_range positions; // of an Unpack
    cpu_ref table, dense, packed;
    ferrule_dtype dtype;
    int64_t row_length, row_bytes;
    int64_t sequence_step, position_step, packed_step; // in bytes; the first two are 0 along a broadcast
} pack_step;

static char *dense_row(const pack_step *step, const cpu_context *context, int64_t sequence, int64_t position) {
    return (char *)cpu_at(context, step->dense) + sequence * step->sequence_step + position * step->position_step;
}

static char *packed_row(const pack_step *step, const cpu_context *context, int64_t row) {
    return (char *)cpu_at(context, step->packed) + row * step->packed_step;
}

// ---- Measuring ----

typedef struct measuring {
    const pack_step *step;
    int64_t positions;
    _Atomic uint32_t *largest; // the bits of a magnitude, which order as integers do, with NaN last
} measuring;

static uint32_t largest_in_row(const pack_step *step, const cpu_context *context, char *row) {
    float largest = 0;
    if (step->dtype == FERRULE_FLOAT32) {
        largest = context->target->isa.reduce->largest((const float *)row, step->row_length);
    } else {
        for (int64_t i = 0; i < step->row_length && !isnan(largest); i++) {
            float size = (float)fabs(fr_get_real(&(fr_tensor){step->dtype, .data = row}, i));
            if (!(size <= largest)) largest = size;
        }
    }
    uint32_t bits;
    memcpy(&bits, &largest, sizeof bits);
    return bits & INT32_MAX;
}

static void measure_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const measuring *job = params;
    uint32_t largest = 0;
    for (int64_t i = begin; i < end; i++) {
        char *row = dense_row(job->step, context, i / job->positions, i % job->positions);
        largest = (uint32_t)fr_max(largest, largest_in_row(job->step, context, row));
    }
    for (uint32_t seen = 0; seen < largest && !atomic_compare_exchange_weak(job->largest, &seen, largest);) continue;
}

// The largest magnitude in the rows of all tokens, or NaN. A type of one byte is taken to use its whole range.
static float measure(const pack_step *step, const cpu_context *context) {
    if (step->dtype == FERRULE_BOOL) return 1;
    if (fr_dtype_in(step->dtype, CPU_BYTES)) return UINT8_MAX;
    _Atomic uint32_t largest = 0;
    const measuring job = {step, step->position_step ? step->set.length : 1, &largest};
    fr_cpu_parallel(context, (step->sequence_step ? step->set.batch : 1) * job.positions,
                    step->row_length + CPU_MIN_RUN_COST, measure_rows, &job);
    float result;
    memcpy(&result, &(uint32_t){largest}, sizeof result);
    return result;
}

// ---- Moving ----

static void pack_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const pack_step *step = params;
    const fr_token_table table = fr_token_table_at(cpu_at(context, step->table), step->set.batch);
    for (int64_t row = begin, sequence = 0; row < end; row++) {
        while (row >= table.offsets[sequence] + table.lengths[sequence]) sequence++;
        memcpy(packed_row(step, context, row), dense_row(step, context, sequence, table.positions[row]),
               (size_t)step->row_bytes);
    }
}

static fr_status run_pack(const void *params, const cpu_context *context) {
    const pack_step *step = params;
    fr_measured *measured = fr_cpu_measured(context, step->set.number, step->node);
    if (measured) measured->largest = measure(step, context);
    fr_cpu_parallel(context, fr_cpu_live_tokens(context, step->set.number)->count,
                    2 * step->row_length + CPU_MIN_RUN_COST, pack_rows, step);
    return NULL;
}

static void unpack_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const pack_step *step = params;
    const fr_token_table table = fr_token_table_at(cpu_at(context, step->table), step->set.batch);
    const int64_t length = step->positions.count, skipped = step->positions.first;
    for (int64_t sequence = begin / length; sequence * length < end; sequence++) {
        const int64_t first = fr_max(0, begin - sequence * length), stop = fr_min(length, end - sequence * length);
        const int64_t rows_end = table.offsets[sequence] + table.lengths[sequence];
        int64_t row = table.offsets[sequence];
        while (row < rows_end && table.positions[row] < skipped + first) row++;
        for (int64_t position = first; position < stop; position++) {
            char *target = dense_row(step, context, sequence, position);
            if (row < rows_end && table.positions[row] == skipped + position)
                memcpy(target, packed_row(step, context, row++), (size_t)step->row_bytes);
            else
                memset(target, 0, (size_t)step->row_bytes);
        }
    }
}

static fr_status run_unpack(const void *params, const cpu_context *context) {
    const pack_step *step = params;
    fr_cpu_parallel(context, step->set.batch * step->positions.count, 2 * step->row_length + CPU_MIN_RUN_COST,
                    unpack_rows, step);
    return NULL;
}

// ---- Lowering ----

// Views the edge so that its axes from `from` on are one contiguous row.
static fr_status view_rows(cpu_lowering *lowering, const fr_edge *edge, int from, fr_view *view) {
    int64_t stride;
    FR_TRY(fr_cpu_view(lowering, edge, view));
    if (fr_view_merge(view, from, view->shape.rank, &stride) &&
        (stride == 1 || fr_shape_span(&view->shape, from, view->shape.rank) == 1))
        return NULL;
    return fr_cpu_dense_view(lowering, edge, NULL, view);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const bool packs = fr_node_is(node, OP_INNER_Pack);
    fr_view table, dense, packed;
    FR_TRY(fr_cpu_view(lowering, node->inputs[FR_PACKED_TABLE], &table));
    FR_TRY(view_rows(lowering, node->inputs[FR_PACKED_DATA], packs ? 2 : 1, packs ? &dense : &packed));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, packs ? &packed : &dense));
    const int64_t size = (int64_t)ferrule_dtype_size(packed.dtype);
    const int64_t row_length = fr_shape_span(&packed.shape, 1, packed.shape.rank);
    pack_step *step = fr_cpu_add_step(
        lowering, &(cpu_step_info){node, packs ? "pack" : "unpack", packs ? run_pack : run_unpack, sizeof *step,
                                   .bytes = 2.0 * (double)(fr_shape_count(&node->outputs[0]->shape) * size)});
    FR_NEED(step);
    *step = (pack_step){.node = node,
                        .set = fr_token_set_of(node),
                        .positions = packs ? (fr_position_range){0} : fr_unpacked_positions(node),
                        .table = fr_cpu_use(lowering, &table),
                        .dense = fr_cpu_use(lowering, &dense),
                        .packed = fr_cpu_use(lowering, &packed),
                        .dtype = packed.dtype,
                        .row_length = row_length,
                        .row_bytes = row_length * size,
                        .sequence_step = dense.shape.dims[0] > 1 ? dense.strides[0] * size : 0,
                        .position_step = dense.shape.dims[1] > 1 ? dense.strides[1] * size : 0,
                        .packed_step = packed.strides[0] * size};
    fr_cpu_knows_tokens(lowering, step->set.number);
    return NULL;
}

CPU_CONVERTER(pack, FR_OPS(INNER_Pack, INNER_Unpack), CPU_NOT_STRINGS, convert, .domain = FR_INNER);
