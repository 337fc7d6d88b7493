#include "cpu/converters/attention_tasks.h"

// The start of a thread's workspace.
typedef struct thread_notes {
    int64_t head; // that `survey` is about
    cpu_key_survey survey;
} thread_notes;

// ---- Choosing a method ----

static cpu_attention_method int16_method(const cpu_target *target, bool is_forced) {
    const cpu_features features = target->processor.features;
    const bool is_wide = features & CPU_HAS_AVX512;
    if (features & (is_wide ? CPU_HAS_AVX512_VNNI : CPU_HAS_AVX_VNNI))
        return is_wide && target->may_use_winograd && target->tuning->has_separate_adders ? CPU_ATTEND_INT16_WINOGRAD
                                                                                          : CPU_ATTEND_INT16_VNNI;
    // Without VNNI a product takes two instructions, which pays only if there are more vector units than multipliers.
    // NEON multiplies no more int16 than float32 in an instruction.
    const bool is_faster = features & CPU_HAS_AVX2 && (!is_wide || target->tuning->has_separate_adders);
    return is_faster || is_forced ? CPU_ATTEND_INT16 : CPU_ATTEND_FLOAT32;
}

// The instruction has been timed only on AMD, where it is about as fast as VNNI's.
static cpu_attention_method bf16_method(const cpu_processor *processor, bool is_forced) {
    if (processor->features & CPU_HAS_AVX512_BF16 && (processor->amd_family || is_forced)) return CPU_ATTEND_BF16;
    return is_forced ? CPU_ATTEND_AS_BF16 : CPU_ATTEND_FLOAT32;
}

cpu_attention_choice fr_cpu_choose_attention(const cpu_lowering *lowering, fr_layer_choice layer, int64_t rows,
                                             int64_t key_size, const fr_scoring *scoring) {
    const cpu_target *target = lowering->target;
    const fr_precision precision = fr_layer_precision(layer, ferrule_device_precision(lowering->device));
    cpu_attention_choice choice = {0};
    cpu_attention_head head = {0};
    if (scoring) cpu_start_scoring(&head, scoring);
    if (precision <= FR_PRECISION_F32 || key_size > CPU_MAX_WORD_KEY_SIZE || cpu_is_altered(&head)) return choice;
    choice.is_forced = layer.is_forced;
    if (layer.is_forced || rows > target->blocking->attention.int16_overhead)
        choice.int16 = int16_method(target, layer.is_forced);
    if ((precision == FR_PRECISION_BF16 || precision == FR_PRECISION_INT8) &&
        (layer.is_forced || rows >= target->blocking->attention.min_bf16_rows))
        choice.bf16 = bf16_method(&target->processor, layer.is_forced);
    choice.precision = choice.bf16 ? FR_PRECISION_BF16 : choice.int16 ? FR_PRECISION_F16 : FR_PRECISION_UNSET;
    return choice;
}

// Rounding the keys and values is shared among the rows, and rounding the queries among the keys.
cpu_attention_method fr_cpu_task_method(const cpu_target *target, cpu_attention_choice choice,
                                        const cpu_attention_task *task) {
    if (choice.is_forced) return choice.bf16 ? choice.bf16 : choice.int16;
    const int64_t keys = task->keys.end - task->keys.first, area = task->rows * keys, sides = task->rows + keys;
    const cpu_blocking *blocking = target->blocking;
    if (choice.bf16 && area <= blocking->attention.int16_overhead_beside_bf16 * sides)
        return task->rows >= blocking->attention.min_bf16_rows ? choice.bf16 : CPU_ATTEND_FLOAT32;
    return area > blocking->attention.int16_overhead * sides ? choice.int16 : CPU_ATTEND_FLOAT32;
}

// ---- Planning ----

// Each block of rows packs the keys again, so there are only as many as it takes to share the work evenly.
static int64_t count_row_blocks(const cpu_attention_plan *plan, const cpu_blocking *blocking, int64_t threads) {
    int64_t count = fr_ceil_div(plan->rows, CPU_MAX_PANEL_ROWS);
    for (; threads > 1 && plan->rows / (count + 1) >= blocking->attention.min_panel_rows; count++) {
        const int64_t tasks = plan->heads * count;
        if (tasks >= threads * (tasks % threads ? blocking->attention.tasks_per_thread : 3)) break;
    }
    return count;
}

fr_status fr_cpu_plan_attention(cpu_lowering *lowering, cpu_attention_plan *plan) {
    const cpu_target *target = lowering->target;
    const int64_t threads = lowering->threads;
    plan->by_panels = plan->rows > target->blocking->attention.few_rows || plan->choice.is_forced;
    plan->row_blocks = plan->by_panels ? count_row_blocks(plan, target->blocking, threads) : 1;
    int64_t blocks = plan->heads * plan->row_blocks;
    const bool shares_keys = threads > 1 && !plan->keeps_keys_whole;
    plan->max_parts = shares_keys ? fr_ceil_div(threads * target->blocking->attention.tasks_per_thread, blocks) : 1;
    int64_t block_rows = fr_round_up(fr_ceil_div(plan->rows, plan->row_blocks), target->isa.lanes);
    plan->partial_floats = fr_min(block_rows, plan->rows) * cpu_partial_floats(plan->value_size);
    const bool may_pack =
        plan->by_panels || plan->rows > target->blocking->attention.few_packed_rows || plan->keeps_keys_whole;
    plan->thread_bytes = FR_ALIGNMENT + cpu_attention_floats(plan->key_size, plan->value_size,
                                                             may_pack ? block_rows : 0, plan->choice.precision) *
                                            (int64_t)sizeof(float);
    FR_TRY(fr_cpu_temporary(lowering, threads * plan->thread_bytes, &plan->workspace));
    if (plan->max_parts == 1) return NULL;
    return fr_cpu_temporary(lowering, blocks * plan->max_parts * plan->partial_floats * (int64_t)sizeof(float),
                            &plan->partials);
}

// ---- Running ----

typedef struct schedule {
    const cpu_attention_plan *plan;
    const cpu_context *context;
    const cpu_attention_job *job;
    int64_t parts; // of each row block's keys
    bool by_panels;
    bool looks_ahead; // each task prefetches for the next
    bool updates;     // each task writes the positions of the cache that it will read
    int64_t pieces;   // or else each head's cache is written beforehand, in this many pieces
} schedule;

static thread_notes *notes_of(const schedule *s, int thread) {
    return (thread_notes *)((char *)cpu_at(s->context, s->plan->workspace) + thread * s->plan->thread_bytes);
}

static float *workspace_of(const schedule *s, int thread) {
    return (float *)((char *)notes_of(s, thread) + FR_ALIGNMENT);
}

// Where part `index` of the range starts. Inner cuts fall between pages.
static int64_t cut(const cpu_attention_head *head, cpu_key_range range, int64_t index, int64_t parts) {
    if (index == 0 || index == parts) return index ? range.end : range.first;
    int64_t even = range.first + (range.end - range.first) * index / parts - head->first_key;
    return fr_clamp(head->first_key + (even + CPU_KEY_BLOCK / 2) / CPU_KEY_BLOCK * CPU_KEY_BLOCK, range.first,
                    range.end);
}

// Row blocks have nearly equal numbers of whole vectors. A head's last rows come first: under a causal mask they have
// the most keys, so the tasks that are left for idle threads to steal are the shortest.
static cpu_attention_task task_of(const schedule *s, int64_t block, int thread, cpu_attention_head *head) {
    const cpu_attention_plan *plan = s->plan;
    s->job->describe(s->job->call, block / plan->row_blocks, head);
    cpu_attention_task task = {head, 0, plan->rows, .workspace = workspace_of(s, thread)};
    if (plan->row_blocks > 1) {
        int64_t lanes = s->context->target->isa.lanes, vectors = fr_ceil_div(plan->rows, lanes);
        int64_t index = plan->row_blocks - 1 - block % plan->row_blocks;
        task.first_row = vectors * index / plan->row_blocks * lanes;
        task.rows = fr_min(vectors * (index + 1) / plan->row_blocks * lanes, plan->rows) - task.first_row;
    }
    if (s->parts > 1)
        task.partial = (float *)cpu_at(s->context, plan->partials) + block * s->parts * plan->partial_floats;
    return task;
}

static void attend(const void *context, int64_t index, int thread) {
    const schedule *s = context;
    const cpu_attention_kernels *kernels = s->context->target->isa.attention;
    const int64_t block = index / s->parts, part = index % s->parts;
    cpu_attention_head head;
    cpu_attention_task task = task_of(s, block, thread, &head);
    const cpu_key_range needed = cpu_needed_keys(&head, task.first_row, task.rows);
    task.keys = (cpu_key_range){cut(&head, needed, part, s->parts), cut(&head, needed, part + 1, s->parts)};
    task.takes_sinks = part == 0;
    if (task.partial) task.partial += part * s->plan->partial_floats;
    if (s->updates)
        task.updates = (cpu_key_range){part ? task.keys.first : 0, part + 1 < s->parts ? task.keys.end : INT64_MAX};
    if (!s->by_panels) {
        kernels->attend_rows(&task);
        return;
    }
    // A survey grows over the keys between its blocks, which another part may still be writing.
    thread_notes *notes = notes_of(s, thread);
    if (notes->head != block / s->plan->row_blocks || s->parts > 1)
        *notes = (thread_notes){block / s->plan->row_blocks};
    task.survey = &notes->survey;
    task.method = fr_cpu_task_method(s->context->target, s->plan->choice, &task);
    cpu_attention_head next_head;
    cpu_attention_task next;
    if (s->looks_ahead && block + 1 < s->plan->heads * s->plan->row_blocks) {
        next = task_of(s, block + 1, thread, &next_head);
        next.keys = cpu_needed_keys(&next_head, next.first_row, next.rows);
        task.next = &next;
    }
    kernels->attend_panel(&task);
}

static void merge(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const schedule *s = params;
    for (int64_t block = begin; block < end; block++) {
        cpu_attention_head head;
        cpu_attention_task task = task_of(s, block, thread, &head);
        task.method = s->plan->choice.bf16; // for repairs
        context->target->isa.attention->merge(&task, s->parts, s->plan->partial_floats);
    }
}

static void update(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const schedule *s = params;
    for (int64_t i = begin; i < end; i++) {
        cpu_attention_head head;
        s->job->describe(s->job->call, i / s->pieces, &head);
        cpu_key_range all = {head.row.write_at, head.row.write_at + head.row.added};
        if (head.keys.copy || head.values.copy) all = (cpu_key_range){0, head.present};
        cpu_key_range piece = {cut(&head, all, i % s->pieces, s->pieces),
                               cut(&head, all, i % s->pieces + 1, s->pieces)};
        context->target->isa.attention->update(&head, piece, workspace_of(s, thread));
    }
}

// The fewest parts with which the threads finish at nearly the same time.
static int64_t count_parts(const cpu_attention_plan *plan, const cpu_attention_job *job, int64_t threads) {
    // Where most keys are the queries' own, the early row blocks have too few to share out.
    bool is_triangle = plan->row_blocks > 1 && job->keys < plan->rows;
    if (threads == 1 || is_triangle) return 1;
    const int64_t blocks = plan->heads * plan->row_blocks;
    const int64_t most = fr_clamp((job->keys + CPU_KEY_BLOCK / 2) / CPU_KEY_BLOCK, 1, plan->max_parts);
    int64_t parts = 1;
    while (parts < most && (job->is_ragged || 8 * blocks * parts < 7 * fr_round_up(blocks * parts, threads))) parts++;
    return parts;
}

void fr_cpu_attend(const cpu_attention_plan *plan, const cpu_context *context, const cpu_attention_job *job) {
    const cpu_blocking *blocking = context->target->blocking;
    const int64_t width = plan->key_size + plan->value_size, blocks = plan->heads * plan->row_blocks;
    // With keys as few as in a short text, fewer rows are enough to pay for packing them.
    const bool by_panels =
        plan->by_panels || (plan->rows > blocking->attention.few_packed_rows && job->keys <= 2 * plan->rows);
    double work = (double)plan->heads * (double)job->keys * (double)width *
                  (double)(plan->rows + blocking->attention.read_cost) / CPU_MULTIPLIES_PER_COST;
    if (by_panels) work += (double)(blocks * blocking->attention.panel_cost);
    double worth = work / (double)blocking->threads.min_work;
    const int threads = worth < context->threads ? (int)fr_max(1, (int64_t)worth) : context->threads;

    schedule s = {plan, context, job, count_parts(plan, job, threads), by_panels};
    // The operands of a small step on one thread are still in its L2.
    const int64_t bytes = plan->heads * (plan->rows + job->keys) * width * (int64_t)sizeof(float);
    s.looks_ahead = s.parts == 1 && (context->threads > 1 || 4 * bytes > context->target->processor.l2_bytes);
    s.updates = job->written && plan->row_blocks == 1 && job->unread < CPU_KEY_BLOCK;
    if (job->written && !s.updates) {
        s.pieces = fr_clamp(job->written / CPU_KEY_BLOCK, 1, context->threads);
        fr_cpu_parallel(context, plan->heads * s.pieces, 2 * job->written / s.pieces * width, update, &s);
    }
    for (int thread = 0; s.by_panels && thread < threads; thread++) notes_of(&s, thread)->head = -1;
    fr_pool_for(context->pool, threads, blocks * s.parts, attend, &s);
    if (s.parts > 1) fr_cpu_parallel(context, blocks, s.parts * plan->partial_floats, merge, &s);
}
