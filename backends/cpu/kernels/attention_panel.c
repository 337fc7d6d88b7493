// Attention for many rows, as in a prompt or an encoder. Each chunk of keys is packed, and then meets each band of
// rows.
#include "cpu/kernels/attention_method.h"

_Static_assert(ATTENTION_BAND_ROWS <= CPU_MAX_ATTENTION_ROWS && ATTENTION_BAND_ROWS % VEC_LANES == 0 &&
                   CPU_MAX_PANEL_ROWS % ATTENTION_BAND_ROWS == 0,
               "bands are whole vectors of rows, and fit the workspace");

_Static_assert(ATTENTION_CHUNK_KEYS <= CPU_MAX_CHUNK_KEYS, "a chunk fits the workspace");

typedef struct panel {
    const cpu_attention_task *task;
    skip_trial *trial; // NULL if no key is left out for its mask
    bool treats_rows_alike;
    bool adjusts;                     // this chunk's scores
    cpu_key_range next;               // the next chunk, which is empty after the last
    int64_t first_failed, end_failed; // the rows for which the trial has failed lie between these
    float *sums;
    arithmetic arithmetic;
    float greatest[CPU_MAX_PANEL_ROWS], totals[CPU_MAX_PANEL_ROWS];
} panel;

VEC_INLINE bool is_empty(cpu_key_range keys) {
    return keys.first >= keys.end;
}

// ---- Choosing keys ----

static void list_first_row(const cpu_attention_task *task, row_list *rows) {
    list_rows(&(cpu_attention_task){task->head, task->first_row, 1}, rows);
}

// Where one mask serves all rows, masked keys are not even packed.
static cpu_key_range chunk_from(const panel *p, int64_t first) {
    const int64_t end = p->task->keys.end;
    if (!p->trial || !p->treats_rows_alike)
        return (cpu_key_range){first, fr_min(first + p->arithmetic.chunk_keys, end)};
    row_list row;
    list_first_row(p->task, &row);
    for (; first < end; first += p->arithmetic.chunk_keys) {
        cpu_key_range run =
            first_needed_run(p->trial, &(score_block){&row, first, fr_min(p->arithmetic.chunk_keys, end - first)});
        if (!is_empty(run)) return run;
    }
    return (cpu_key_range){end, end};
}

static bool chunk_needs_adjusting(const panel *p, cpu_key_range keys) {
    if (!p->task->head->adjustment_count) return false;
    if (!p->treats_rows_alike) return true;
    row_list row;
    list_first_row(p->task, &row);
    return !adjusts_nothing(&(score_block){&row, keys.first, keys.end - keys.first});
}

// Sets the band's keys, and returns whether their scores need adjusting.
static bool choose_keys(const panel *p, band *b) {
    const cpu_key_range all = b->keys = b->chunk->range;
    if (!p->adjusts || p->treats_rows_alike) return p->adjusts;
    if (p->task->head->may_skip)
        b->keys = (cpu_key_range){fr_max(all.first, b->rows.at[0].visible.first),
                                  fr_min(all.end, b->rows.at[b->rows.count - 1].visible.end)};
    if (is_empty(b->keys)) return false;
    const score_block block = scores_of_band(b);
    if (block.first_key == all.first && adjusts_nothing(&block)) return false;
    if (p->trial) b->keys = trim_keys(p->trial, &block);
    if (is_empty(b->keys)) return false;
    b->keys.first -= (b->keys.first - all.first) % VEC_LANES;
    const score_block trimmed = scores_of_band(b);
    return trimmed.keys == block.keys || !adjusts_nothing(&trimmed);
}

// ---- Prefetching ----
// Rows that lie far apart are beyond the hardware's prefetcher, and the step before may have left them on another core.

// The queries or the results of a band. Where the heads of a group are apart, it is those of the first.
VEC_INLINE runs band_runs(const cpu_attention_task *task, int64_t row, bool is_result) {
    const cpu_attention_head *head = task->head;
    const int64_t size = is_result ? head->values.size : head->keys.size;
    const int64_t stride = is_result ? head->result_stride : head->query_stride;
    int64_t first = task->first_row + row, count = fr_min(ATTENTION_BAND_ROWS, task->rows - row), length = size;
    if (head->group > 1) {
        count = (first + count - 1) / head->group + 1 - first / head->group;
        first /= head->group;
        if ((is_result ? head->result_head_stride : head->query_head_stride) == size) length *= head->group;
    }
    return (runs){(const char *)((is_result ? head->result : head->queries) + first * stride), count, length,
                  stride * (int64_t)sizeof(float)};
}

// Adds as many of the lines as there is room for.
VEC_INLINE void list_lines(prefetch_list *list, runs parts) {
    enum { BATCH = sizeof(vec) / sizeof(uintptr_t) };
    typedef uintptr_t addresses __attribute__((vector_size(sizeof(vec))));
    static const uintptr_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    const int64_t bytes = parts.length * element_bytes(parts.is_f16);
    addresses starts;
    memcpy(&starts, numbers, sizeof starts);
    starts = starts * (uintptr_t)parts.step + (uintptr_t)parts.data;
    int64_t count = list->count;
    for (int64_t left = parts.count; left > 0; left -= BATCH, starts += (uintptr_t)(BATCH * parts.step)) {
        for (int64_t at = 0; at < bytes && count + BATCH <= MAX_PREFETCHES; at += LINE_BYTES) {
            const addresses lines = starts + (uintptr_t)at;
            memcpy(list->lines + count, &lines, sizeof lines);
            count += fr_min(left, BATCH);
        }
    }
    list->count = count;
}

// A band prefetches its own results, the next band's queries, and its share of the next chunk.
static void plan_prefetches(const panel *p, int64_t row, prefetch_list *list) {
    const cpu_attention_task *task = p->task, *later = is_empty(p->next) ? task->next : task;
    list->count = list->done = 0;
    if (is_empty(p->next) && !task->partial) list_lines(list, band_runs(task, row, true));
    const bool is_last_band = row + ATTENTION_BAND_ROWS >= task->rows;
    const bool rereads = !cpu_is_int16(task->method); // the queries, for each chunk
    const bool reads_queries = is_last_band ? later && (later != task || rereads) : p->arithmetic.is_first || rereads;
    if (reads_queries)
        list_lines(list, band_runs(is_last_band ? later : task, is_last_band ? 0 : row + ATTENTION_BAND_ROWS, false));
    if (!later) return;
    const cpu_key_range keys = later == task ? p->next : later->keys;
    const int64_t end = fr_min(keys.end, keys.first + p->arithmetic.chunk_keys);
    const int64_t share = fr_ceil_div(end - keys.first, fr_ceil_div(task->rows, ATTENTION_BAND_ROWS));
    const int64_t first = keys.first + row / ATTENTION_BAND_ROWS * share;
    const key_block block = block_at(later->head, first, fr_min(first + share, end));
    list_lines(list, runs_of(block.keys, block.count, later->head->keys.size));
    list_lines(list, runs_of(block.values, block.count, later->head->values.size));
}

// ---- One band ----

static void start_band(const cpu_attention_task *task, const band *b) {
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES) {
        vec_store(b->greatest + row, vec_splat(-FLT_MAX));
        vec_store(b->totals + row, vec_zero());
    }
    for (int64_t row = 0; task->head->sinks && row < b->rows.count; row++)
        start_softmax(task, b->rows.at[row].member, &b->greatest[row], &b->totals[row]);
}

static void store_partials(const band *b, float *partial) {
    const int64_t size = b->rows.head->values.size, padded = cpu_padded_size(size);
    for (int64_t row = 0; row < b->rows.count; row++, partial += cpu_partial_floats(size)) {
        for (int64_t i = 0; i < padded; i += VEC_LANES)
            vec_store(partial + i, i < size ? vec_load(b->sums + row * padded + i) : vec_zero());
        partial[padded] = b->greatest[row];
        partial[padded + 1] = b->totals[row];
    }
}

// Returns zeros if the row's result is finite, since x * 0 is NaN if x is not.
VEC_INLINE vec store_row(const float *sums, float factor, float *result, int64_t size) {
    vec zeros = vec_zero();
    for (int64_t i = 0; i < size; i += VEC_LANES) {
        vec x = vec_load(sums + i) * factor;
        zeros += x * 0;
        vec_store_upto(result + i, x, size - i);
    }
    return zeros;
}

// As store_row for all rows, which lie evenly spaced and are whole vectors. Returns a sum of the results, which is
// finite only if they all are.
VEC_INLINE vec store_even_rows(const band *b) {
    const cpu_attention_head *head = b->rows.head;
    const int64_t size = head->values.size, padded = cpu_padded_size(size), stride = head->result_stride;
    float *first = result_of(head, b->rows.at[0].query, 0);
    vec total = vec_zero();
    for (int64_t i = 0, count = b->rows.count; i < size; i += VEC_LANES) {
        const float *sums = b->sums + i;
        vec own = vec_zero();
        for (int64_t row = 0, at = i; row < count; row++, at += stride, sums += padded) {
            vec x = vec_load(sums) * b->factors[row];
            vec_store(first + at, x);
            own += x;
        }
        total += own;
    }
    return total;
}

static void store_results(const cpu_attention_task *task, band *b, int64_t first_row) {
    const cpu_attention_head *head = b->rows.head;
    const int64_t size = head->values.size, padded = cpu_padded_size(size), count = b->rows.count;
    const float *sums = b->sums;
    for (int64_t row = 0; row < count; row += VEC_LANES)
        vec_store(b->factors + row, final_factor(head, vec_load(b->totals + row)));
    const bool is_even = head->group == 1 && size % VEC_LANES == 0;
    vec zeros = is_even ? store_even_rows(b) * 0 : vec_zero();
    for (int64_t row = 0; !is_even && row < count; row++)
        zeros += store_row(sums + row * padded, b->factors[row],
                           result_of(head, b->rows.at[row].query, b->rows.at[row].member), size);
    if (!vec_any_nonzero(zeros)) return;
    for (int64_t row = 0; row < count; row++) {
        float *result = result_of(head, b->rows.at[row].query, b->rows.at[row].member);
        if (vec_any_nonzero(store_row(sums + row * padded, b->factors[row], result, size)))
            repair_row(task, first_row + row, b->totals[row]);
    }
}

static void finish_band(panel *p, band *b, int64_t row) {
    const cpu_attention_task *task = p->task;
    if (p->trial && !trial_holds(p->trial, b->greatest, b->rows.count)) {
        p->first_failed = fr_min(p->first_failed, row);
        p->end_failed = row + b->rows.count;
    } else if (task->partial) {
        if (p->arithmetic.bands[row / ATTENTION_BAND_ROWS].is_raised) lower_band(b);
        store_partials(b, task->partial + row * cpu_partial_floats(task->head->values.size));
    } else {
        store_results(task, b, task->first_row + row);
    }
}

// Takes the band that starts at `row` of the task through the chunk.
static void attend_band(panel *p, int64_t row) {
    const cpu_attention_task *task = p->task;
    const int64_t padded = cpu_padded_size(task->head->values.size);
    band b;
    prefetch_list prefetch;
    list_rows(&(cpu_attention_task){task->head, task->first_row + row, fr_min(ATTENTION_BAND_ROWS, task->rows - row)},
              &b.rows);
    b.chunk = &p->arithmetic.chunk;
    b.prefetch = &prefetch;
    b.scores = task->workspace;
    b.queries = workspace_queries(task->workspace);
    b.sums = p->arithmetic.is_only ? p->sums : p->sums + row * padded;
    b.greatest = p->greatest + row;
    b.totals = p->totals + row;
    const int64_t index = row / ATTENTION_BAND_ROWS;
    if (p->arithmetic.is_first) {
        start_band(task, &b);
        start_band_notes(&p->arithmetic.bands[index]);
    }
    const bool adjusts = choose_keys(p, &b);
    if (!is_empty(b.keys)) {
        plan_prefetches(p, row, &prefetch);
        add_keys(&p->arithmetic, &b, index, adjusts);
        while (prefetch.done < prefetch.count) vec_prefetch(prefetch.lines[prefetch.done++]);
    } else if (p->arithmetic.is_first) {
        memset(b.sums, 0, (size_t)(b.rows.count * padded) * sizeof *b.sums);
    }
    if (is_empty(p->next)) finish_band(p, &b, row);
}

// ---- One task ----

// Without a `trial`, it leaves out no key for its mask.
static void attend_chunks(panel *p, const cpu_attention_task *task, skip_trial *trial) {
    p->task = task;
    p->trial = trial;
    p->first_failed = task->rows;
    p->end_failed = 0;
    p->next = chunk_from(p, task->keys.first);
    bool is_first = true;
    do {
        const cpu_key_range keys = p->next;
        p->next = chunk_from(p, keys.end);
        p->adjusts = chunk_needs_adjusting(p, keys);
        load_chunk(&p->arithmetic, keys, is_first, is_empty(p->next));
        for (int64_t row = 0; row < task->rows; row += ATTENTION_BAND_ROWS) attend_band(p, row);
        is_first = false;
    } while (!is_empty(p->next));
}

static bool has_masks(const cpu_attention_head *head) {
    for (int i = 0; i < head->adjustment_count; i++)
        if (head->adjustments[i].masks[0].data || head->adjustments[i].masks[1].data) return true;
    return !head->may_skip && (head->causal || head->window);
}

void attend_panel(const cpu_attention_task *task) {
    const cpu_attention_head *head = task->head;
    if (cpu_is_altered(head)) {
        attend_altered(task);
        return;
    }
    if (!is_empty(task->updates)) update_cache(head, task->updates, task->workspace);
    panel p; // not zeroed, because it is large
    p.treats_rows_alike = treats_rows_alike(head);
    p.sums = start_arithmetic(task, &p.arithmetic);
    skip_trial trial = {task, -1, -INFINITY};
    attend_chunks(&p, task, has_masks(head) ? &trial : NULL);
    if (p.first_failed >= p.end_failed) return;
    cpu_attention_task again = *task;
    again.first_row += p.first_failed;
    again.rows = p.end_failed - p.first_failed;
    if (again.partial) again.partial += p.first_failed * cpu_partial_floats(head->values.size);
    attend_chunks(&p, &again, NULL);
}
