// PackedAttention: the attention kernel, run over each sequence's own live tokens.
//
// An *item* is one block of rows of one key head. Lengths differ widely, so each run groups every sequence's items into
// tasks of about equal work. Tasks stay in the order of the packed rows, so a thread mostly reads the rows that it
// wrote in the step before.
#include <math.h>

#include "cpu/converters/attention_tasks.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/live_masks.h"
#include "cpu/kernels/reduce.h"
#include "cpu/live_rows.h"
#include "cpu/matrix_batch.h"

// Covers the rounding of a sum of squares.
#define NORM_MARGIN 1.001f

// Where the rows of queries, keys, values or results lie. `sequence_stride` is 0 if they are packed.
typedef struct head_rows {
    cpu_ref first;
    int64_t sequence_stride, head_stride, position_stride;
    bool is_packed;
} head_rows;

typedef struct packed_step {
    const fr_node *node;
    fr_token_set set;
    cpu_scoring scoring;
    cpu_attention_choice choice;
    int64_t key_heads;
    head_rows queries, keys, values, result;
    cpu_ref table, shares;
    cpu_ref workspace; // for each thread: its notes, the kernel's workspace and room for gathered masks
    int64_t notes_bytes, kernel_bytes, thread_bytes;
} packed_step;

// How one sequence is divided.
typedef struct sequence_share {
    int64_t blocks; // of each key head's rows
    int64_t end;    // of its tasks
} sequence_share;

// What a thread keeps from one task to the next.
typedef struct thread_notes {
    int64_t sequence, first_head; // that the other members describe
    cpu_attention_head head, next_head;
    cpu_live_masks masks;
    int64_t first_query;
    cpu_key_survey survey;
    float query_squares, key_squares; // the largest sums of squares so far
} thread_notes;

typedef struct packed_call {
    const packed_step *step;
    const cpu_context *context;
    fr_token_table table;
    sequence_share *shares;
    bool measures;
} packed_call;

static thread_notes *notes_of(const packed_call *call, int thread) {
    return (thread_notes *)((char *)cpu_at(call->context, call->step->workspace) + thread * call->step->thread_bytes);
}

static float *row_of(const packed_call *call, const head_rows *rows, int64_t sequence, int64_t head, int64_t index) {
    if (rows->is_packed) index += call->table.offsets[sequence];
    return (float *)cpu_at(call->context, rows->first) + sequence * rows->sequence_stride + head * rows->head_stride +
           index * rows->position_stride;
}

static const int64_t *positions_in(const packed_call *call, int64_t sequence) {
    return call->table.positions + call->table.offsets[sequence];
}

static int64_t queries_in(const packed_call *call, int64_t sequence) {
    const int64_t dense = call->step->scoring.dense_queries;
    return dense ? dense : call->table.lengths[sequence];
}

// Of one key head.
static int64_t rows_in(const packed_call *call, int64_t sequence) {
    return queries_in(call, sequence) * call->step->scoring.head.group;
}

// ---- One task ----

// Raises `largest` to the greatest sum of squares among the rows. A NaN stays.
static void measure_rows(const packed_call *call, const float *first, int64_t count, int64_t size, int64_t stride,
                         float *largest) {
    enum { BATCH = 63 };
    const cpu_reduce_kernels *kernels = call->context->target->isa.reduce;
    float squares[1 + BATCH];
    for (int64_t row = 0; row < count; row += BATCH) {
        const cpu_reduced_slices rows = {
            CPU_SUM_OF_SQUARES, FERRULE_FLOAT32, first + row * stride, fr_min(BATCH, count - row), size, stride};
        squares[0] = *largest;
        kernels->reduce(&rows, false, squares + 1);
        *largest = kernels->largest(squares, 1 + rows.count);
    }
}

static void measure_block(const packed_call *call, thread_notes *notes, int64_t queries, bool with_keys) {
    const cpu_attention_head *head = &notes->head;
    for (int64_t member = 0; member < head->group; member++)
        measure_rows(call, head->queries + member * head->query_head_stride, queries, head->keys.size,
                     head->query_stride, &notes->query_squares);
    if (with_keys)
        measure_rows(call, (const float *)head->keys.recent.data, head->row.length, head->keys.size,
                     head->keys.recent.position_stride, &notes->key_squares);
}

// Points the head at one item of a sequence, and returns the task for it. Blocks have nearly equal numbers of whole
// vectors. Under a causal mask a head's last rows have the most keys, so they come first.
static cpu_attention_task locate(const packed_call *call, int64_t sequence, int64_t item, cpu_attention_head *head,
                                 cpu_query_block *block) {
    const packed_step *step = call->step;
    const int64_t group = head->group, rows = rows_in(call, sequence), blocks = call->shares[sequence].blocks;
    int64_t key_head = item, first = 0, end = rows;
    if (blocks > 1) {
        const int64_t lanes = call->context->target->isa.lanes, vectors = fr_ceil_div(rows, lanes);
        const int64_t index = blocks - 1 - item % blocks;
        key_head = item / blocks;
        first = vectors * index / blocks * lanes;
        end = fr_min(vectors * (index + 1) / blocks * lanes, rows);
    }
    *block = (cpu_query_block){key_head * group, first / group, fr_ceil_div(end, group) - first / group};
    head->keys.recent.data = (char *)row_of(call, &step->keys, sequence, key_head, 0);
    head->values.recent.data = (char *)row_of(call, &step->values, sequence, key_head, 0);
    head->queries = row_of(call, &step->queries, sequence, block->first_head, block->first_query);
    head->result = row_of(call, &step->result, sequence, block->first_head, block->first_query);
    head->row.length = head->row.added = call->table.lengths[sequence];
    return (cpu_attention_task){head, first % group, end - first, {0, head->row.length}, .takes_sinks = true};
}

// Describes the item after this one for prefetching. Returns false if there is none.
static bool locate_next(const packed_call *call, thread_notes *notes, int64_t item, cpu_attention_task *next) {
    int64_t sequence = notes->sequence;
    if (++item == call->step->key_heads * call->shares[sequence].blocks) {
        item = 0;
        if (++sequence == call->step->set.batch || !call->table.lengths[sequence]) return false;
    }
    *next = locate(call, sequence, item, &notes->next_head, &(cpu_query_block){0});
    return true;
}

static void attend_item(const packed_call *call, thread_notes *notes, int64_t item) {
    const cpu_target *target = call->context->target;
    cpu_attention_head *head = &notes->head;
    cpu_query_block block;
    cpu_attention_task task = locate(call, notes->sequence, item, head, &block), next;
    if (notes->first_head != block.first_head) notes->survey = (cpu_key_survey){0};
    notes->first_head = block.first_head;
    head->row.first_query = notes->first_query + block.first_query;
    char *workspace = (char *)notes + call->step->notes_bytes;
    fr_cpu_point_masks(&notes->masks, block, workspace + call->step->kernel_bytes, head);
    task.keys = cpu_needed_keys(head, task.first_row, task.rows);
    task.survey = &notes->survey;
    task.workspace = (float *)workspace;
    if (task.rows > target->blocking->attention.few_packed_rows || call->step->choice.is_forced) {
        task.method = fr_cpu_task_method(target, call->step->choice, &task);
        if (locate_next(call, notes, item, &next)) task.next = &next;
        target->isa.attention->attend_panel(&task);
    } else {
        target->isa.attention->attend_rows(&task);
    }
    if (call->measures) measure_block(call, notes, block.queries, !block.first_query);
}

static void attend(const void *context, int64_t task, int thread) {
    const packed_call *call = context;
    const packed_step *step = call->step;
    int64_t sequence = 0;
    for (int64_t left = step->set.batch; left > 1; left -= left / 2)
        if (call->shares[sequence + left / 2 - 1].end <= task) sequence += left / 2;
    thread_notes *notes = notes_of(call, thread);
    if (notes->sequence < 0) notes->next_head = step->scoring.head;
    if (notes->sequence != sequence) {
        fr_cpu_describe_scoring(call->context, &step->scoring, sequence, &notes->head);
        fr_cpu_narrow_masks(&step->scoring, positions_in(call, sequence), call->table.lengths[sequence], &notes->head,
                            &notes->masks);
        notes->first_query = notes->head.row.first_query;
        notes->sequence = sequence;
        notes->first_head = -1;
    }
    const sequence_share *share = &call->shares[sequence];
    const int64_t first = sequence ? share[-1].end : 0, tasks = share->end - first;
    const int64_t items = step->key_heads * share->blocks, end = items * (task - first + 1) / tasks;
    for (int64_t item = items * (task - first) / tasks; item < end; item++) attend_item(call, notes, item);
}

// ---- The step ----

// As fr_cpu_parallel counts it.
static double work_in(const packed_call *call, int64_t sequence) {
    const cpu_attention_head *head = &call->step->scoring.head;
    const int64_t width = call->step->key_heads * (head->keys.size + head->values.size);
    return (double)(rows_in(call, sequence) + call->context->target->blocking->attention.read_cost) *
           (double)(call->table.lengths[sequence] * width) / CPU_MULTIPLIES_PER_COST;
}

// Each block packs the keys again, so a head is cut up only to fit the kernel or to give each thread enough.
static int64_t count_blocks(const packed_call *call, int64_t sequence, int64_t wanted_items) {
    const int64_t rows = rows_in(call, sequence), length = call->table.lengths[sequence];
    if (!length) return 0;
    const bool gathers = call->step->scoring.masks_by_query && cpu_has_holes(positions_in(call, sequence), length);
    const int64_t wanted = fr_min(fr_ceil_div(wanted_items, call->step->key_heads),
                                  rows / call->context->target->blocking->attention.min_panel_rows);
    return fr_max(wanted, fr_ceil_div(rows, gathers ? CPU_MAX_GATHERED_ROWS : CPU_MAX_PANEL_ROWS));
}

// Sets each sequence's share, and returns the number of threads.
static int divide(const packed_call *call) {
    const cpu_blocking *blocking = call->context->target->blocking;
    const int64_t batch = call->step->set.batch;
    double work = 0;
    for (int64_t sequence = 0; sequence < batch; sequence++) work += work_in(call, sequence);
    const int threads = (int)fmax(1, fmin(work / (double)blocking->threads.min_work, call->context->threads));
    // Threads are best balanced by short tasks, as long as those are worth handing out and need no more blocks.
    enum { FINER = 4 };
    const double task_work =
        fmax(work / (double)(threads * blocking->attention.tasks_per_thread), (double)blocking->threads.min_work) /
        FINER;
    for (int64_t sequence = 0, end = 0; sequence < batch; sequence++) {
        const int64_t tasks = (int64_t)ceil(work_in(call, sequence) / task_work);
        const int64_t blocks = count_blocks(call, sequence, threads > 1 ? tasks / FINER : 1);
        end += fr_min(tasks, call->step->key_heads * blocks);
        call->shares[sequence] = (sequence_share){blocks, end};
    }
    return threads;
}

static void report_share(const packed_call *call) {
    const packed_step *step = call->step;
    const int64_t queries = step->scoring.dense_queries ? step->scoring.dense_queries : step->set.length;
    double scores = 0;
    for (int64_t sequence = 0; sequence < step->set.batch; sequence++)
        scores += (double)queries_in(call, sequence) * (double)call->table.lengths[sequence];
    fr_cpu_report_share(call->context, scores / ((double)(step->set.batch * step->set.length) * (double)queries));
}

static void raise_norm(float *largest, float squares) {
    const float norm = sqrtf(squares) * NORM_MARGIN;
    if (isnan(norm) || norm > *largest) *largest = norm;
}

static fr_status run(const void *params, const cpu_context *context) {
    const packed_step *step = params;
    fr_measured *measured = fr_cpu_measured(context, step->set.number, step->node);
    const float gap = fr_cpu_live_tokens(context, step->set.number)->gap;
    const packed_call call = {step, context, fr_token_table_at(cpu_at(context, step->table), step->set.batch),
                              cpu_at(context, step->shares),
                              measured && (step->scoring.dense_queries || gap < FR_AMPLE_MASKING_GAP)};
    const int threads = divide(&call);
    for (int thread = 0; thread < threads; thread++) {
        thread_notes *notes = notes_of(&call, thread);
        notes->sequence = -1;
        notes->query_squares = notes->key_squares = 0;
    }
    fr_pool_for(context->pool, threads, call.shares[step->set.batch - 1].end, attend, &call);
    report_share(&call);
    for (int thread = 0; call.measures && thread < threads; thread++) {
        raise_norm(&measured->query_norm, notes_of(&call, thread)->query_squares);
        raise_norm(&measured->key_norm, notes_of(&call, thread)->key_squares);
    }
    return NULL;
}

// ---- Lowering ----

static head_rows use_rows(cpu_lowering *lowering, const fr_view *view) {
    const int64_t *strides = view->strides;
    if (view->shape.rank == 3) return (head_rows){fr_cpu_use(lowering, view), 0, strides[1], strides[0], true};
    return (head_rows){fr_cpu_use(lowering, view), strides[0], strides[1], strides[2]};
}

static void describe_operands(packed_step *step, const fr_view *keys, const fr_view *values, int64_t heads) {
    cpu_attention_head *head = &step->scoring.head;
    head->group = heads / step->key_heads;
    head->query_stride = step->queries.position_stride;
    head->query_head_stride = step->queries.head_stride;
    head->result_stride = step->result.position_stride;
    head->result_head_stride = step->result.head_stride;
    head->keys = (cpu_head_cache){keys->shape.dims[2], {.position_stride = keys->strides[0], .element_stride = 1}};
    head->values =
        (cpu_head_cache){values->shape.dims[2], {.position_stride = values->strides[0], .element_stride = 1}};
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_token_set set = fr_token_set_of(node);
    fr_scoring given;
    cpu_scoring scoring;
    fr_view table, operands[3], result;
    fr_scorings_of(node, &given);
    FR_TRY(fr_cpu_plan_scoring(lowering, &given, set.length, &scoring));
    FR_TRY(fr_cpu_view(lowering, node->inputs[FR_PACKED_TABLE], &table));
    double bytes = 4.0 * (double)fr_shape_count(&node->outputs[0]->shape);
    for (int i = 0; i < 3; i++) {
        const fr_edge *edge = node->inputs[FR_PACKED_Q + i];
        FR_TRY(fr_cpu_view(lowering, edge, &operands[i]));
        if (cpu_column_stride(&operands[i]) != 1) FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, &operands[i]));
        bytes += 4.0 * (double)fr_shape_count(&edge->shape);
    }
    FR_TRY(given.dense_queries ? fr_cpu_batch_output(lowering, node->outputs[0], &result)
                               : fr_cpu_output(lowering, node->outputs[0], NULL, &result));

    const int64_t group = operands[0].shape.dims[1] / operands[1].shape.dims[1];
    const int64_t rows = group * (given.dense_queries ? given.dense_queries : set.length);
    const cpu_attention_choice choice =
        fr_cpu_choose_attention(lowering, node->choice, rows, operands[1].shape.dims[2], &given);
    packed_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "attention", run, sizeof *step, node->flops,
                                                                   bytes, .is_float_gemm = true, choice.precision});
    FR_NEED(step);
    fr_cpu_knows_tokens(lowering, set.number);
    fr_cpu_use_scoring(lowering, &scoring);
    *step = (packed_step){.node = node,
                          .set = set,
                          .scoring = scoring,
                          .choice = choice,
                          .key_heads = operands[1].shape.dims[1],
                          .queries = use_rows(lowering, &operands[0]),
                          .keys = use_rows(lowering, &operands[1]),
                          .values = use_rows(lowering, &operands[2]),
                          .result = use_rows(lowering, &result),
                          .table = fr_cpu_use(lowering, &table)};
    describe_operands(step, &operands[1], &operands[2], operands[0].shape.dims[1]);
    const cpu_attention_head *head = &step->scoring.head;
    step->notes_bytes = fr_round_up(sizeof(thread_notes), FR_ALIGNMENT);
    step->kernel_bytes =
        cpu_attention_floats(head->keys.size, head->values.size, CPU_MAX_PANEL_ROWS, choice.precision) *
        (int64_t)sizeof(float);
    step->thread_bytes = step->notes_bytes + step->kernel_bytes + fr_cpu_gathered_mask_bytes(&scoring, head->group);
    FR_TRY(fr_cpu_temporary(lowering, set.batch * (int64_t)sizeof(sequence_share), &step->shares));
    return fr_cpu_temporary(lowering, lowering->threads * step->thread_bytes, &step->workspace);
}

CPU_CONVERTER(packed_attention, FR_OPS(INNER_PackedAttention), CPU_NOT_STRINGS, convert, .domain = FR_INNER);
