// Attention for a panel of rows, as in a prompt or an encoder. Each lane of a vector belongs to one row.
#include "cpu/kernels/attention_parts.h"

#define MAX_TILE_ROWS 8

// ---- Products ----

// c [lines, width] = c * factors + a [lines, depth] x b [depth, width], where `a` is in the cache.
typedef struct panel_product {
    const float *a, *b;
    float *c;
    const float *factors; // one for each column; if NULL, `c` is overwritten
    int64_t line_stride, depth_stride, lines, depth;
    runs prefetch; // what the next product will read
} panel_product;

// One step along the depth, which advances `at` and `b`.
VEC_INLINE void add_products(vec sums[][PANEL_VECTORS], const float *const *a, int64_t *at, int64_t step,
                             const float **b, int lines, int vectors) {
    __asm__("" : "+r"(*at)); // or the compiler advances an address for each line
    vec y[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) y[v] = vec_load(*b + v * VEC_LANES);
    VEC_UNROLL
    for (int r = 0; r < lines; r++) {
        vec x = vec_splat(a[r][*at]);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = vec_fma_in_place(sums[r][v], x, y[v]);
    }
    *at += step;
    *b += vectors * VEC_LANES;
}

VEC_INLINE void multiply_tile(const panel_product *p, int64_t line, int lines, int vectors, uintptr_t prefetch,
                              int64_t prefetch_step) {
    vec sums[MAX_TILE_ROWS][PANEL_VECTORS];
    const float *a[MAX_TILE_ROWS], *b = p->b, *end = b + p->depth * vectors * VEC_LANES;
    VEC_UNROLL
    for (int r = 0; r < lines; r++) {
        a[r] = p->a + (line + r) * p->line_stride;
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = vec_zero();
    }
    const int64_t step = p->depth_stride;
    int64_t at = 0;
    if (p->depth % 2) add_products(sums, a, &at, step, &b, lines, vectors);
    for (; b < end; prefetch += prefetch_step) {
        vec_prefetch(prefetch);
        add_products(sums, a, &at, step, &b, lines, vectors);
        add_products(sums, a, &at, step, &b, lines, vectors);
    }
    float *c = p->c + line * vectors * VEC_LANES;
    if (p->factors) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) {
            vec factor = vec_load(p->factors + v * VEC_LANES);
            VEC_UNROLL
            for (int r = 0; r < lines; r++)
                sums[r][v] = vec_fma(vec_load(c + (r * vectors + v) * VEC_LANES), factor, sums[r][v]);
        }
    }
    VEC_UNROLL
    for (int i = 0; i < lines * vectors; i++) vec_store(c + i * VEC_LANES, sums[i / vectors][i % vectors]);
}

VEC_INLINE void multiply_as(const panel_product *p, int vectors) {
    const int most = TILE_ROWS * PANEL_VECTORS / vectors, tall = most < MAX_TILE_ROWS ? most : MAX_TILE_ROWS;
    // Memory without gaps is prefetched evenly from the inner loop, and other memory a few runs before each tile.
    const runs *next = &p->prefetch;
    const int64_t tiles = fr_max(1, p->lines / tall), rounds = fr_max(1, p->depth / 2);
    const bool has_gaps = next->step != next->length * element_bytes(next->is_f16);
    const int64_t share = has_gaps ? fr_ceil_div(next->count, tiles) : 0;
    const int64_t step = has_gaps ? 0 : fr_min(fr_ceil_div(next->count * next->step, tiles * rounds), LINE_BYTES);
    uintptr_t prefetch = (uintptr_t)(step ? next->data : (const char *)p->b);
    int64_t line = 0;
    for (int64_t run = 0; line + tall <= p->lines; line += tall, run += share, prefetch += rounds * step) {
        prefetch_runs(next, run, run + share);
        multiply_tile(p, line, tall, vectors, prefetch, step);
    }
    VEC_UNROLL
    for (int shift = 2; shift >= 0; shift--) {
        if (1 << shift >= tall || line + (1 << shift) > p->lines) continue;
        multiply_tile(p, line, 1 << shift, vectors, (uintptr_t)p->b, 0);
        line += 1 << shift;
    }
}

static void multiply(const panel_product *p, int64_t width) {
    VEC_UNROLL
    for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++)
        if (width == vectors * VEC_LANES) multiply_as(p, vectors);
}

// Products broadcast float32 elements, so a strip of float16 is widened into `room` first.
static strip widened(strip from, int64_t positions, int64_t size, float *room) {
    if (!from.is_f16) return from;
    const runs parts = runs_of(from, positions, size);
    const int64_t stride = cpu_padded_size(parts.length);
    for (int64_t run = 0; run < parts.count; run++)
        for (int64_t i = 0; i < parts.length; i += VEC_LANES)
            vec_store(room + run * stride + i, load_stored(parts.data + run * parts.step, i, true, parts.length - i));
    return from.element_stride == 1 ? (strip){(char *)room, stride, 1} : (strip){(char *)room, 1, stride};
}

// ---- The running softmax ----

typedef struct panel {
    const cpu_attention_task *task;
    row_list rows;
    int64_t width;         // the rows, rounded up to whole vectors
    float *queries, *sums; // [size, width]
    float greatest[CPU_MAX_ATTENTION_ROWS], totals[CPU_MAX_ATTENTION_ROWS], factors[CPU_MAX_ATTENTION_ROWS];
} panel;

VEC_INLINE void weigh_as(panel *p, float *scores, int64_t keys, int vectors) {
    vec greatest[PANEL_VECTORS], totals[PANEL_VECTORS], x[PANEL_VECTORS];
    const float *end = scores + keys * vectors * VEC_LANES;
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        greatest[v] = vec_load(p->greatest + v * VEC_LANES);
        totals[v] = vec_zero();
    }
    for (const float *at = scores; at < end;
         at += vectors * VEC_LANES) { // ignores a NaN, which reaches the total anyway
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) greatest[v] = vec_max(vec_load(at + v * VEC_LANES), greatest[v]);
    }
    for (float *at = scores; at < end; at += vectors * VEC_LANES) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) x[v] = (vec_load(at + v * VEC_LANES) - greatest[v]) * VEC_LOG2E;
        vec_exp2_lifted_each(x, vectors);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) {
            vec_store(at + v * VEC_LANES, x[v]);
            totals[v] += x[v];
        }
    }
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        vec factor = rescaling(vec_load(p->greatest + v * VEC_LANES), greatest[v]);
        vec_store(p->factors + v * VEC_LANES, factor);
        vec_store(p->greatest + v * VEC_LANES, greatest[v]);
        vec_store(p->totals + v * VEC_LANES, vec_fma(vec_load(p->totals + v * VEC_LANES), factor, totals[v]));
    }
}

// Turns a block's scores into weights, and sets the factors for the earlier sums.
static void weigh(panel *p, float *scores, int64_t keys) {
    VEC_UNROLL
    for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++)
        if (p->width == vectors * VEC_LANES) weigh_as(p, scores, keys, vectors);
}

// ---- One panel ----

// Transposes the queries into the panel. Those that need a norm or a rotation get it in the scratch memory after it.
static void load_queries(panel *p) {
    const cpu_attention_head *head = p->task->head;
    const int64_t size = head->keys.size, padded = cpu_padded_size(size), width = p->width;
    const float scale = head->scale;
    float *room = workspace_spare(head, p->task->workspace);
    for (int64_t row = 0; row < width; row += VEC_LANES) {
        const float *sources[VEC_LANES];
        for (int i = 0; i < VEC_LANES; i++) {
            int64_t own = fr_min(row + i, p->rows.count - 1);
            sources[i] = query_of(&p->rows, own);
            if (changes_nothing(&head->query_transform)) continue;
            transform_row(&head->query_transform, p->rows.at[own].query, sources[i], size, 1, room + i * padded);
            sources[i] = room + i * padded;
        }
        float *target = p->queries + row;
        for (int64_t d = 0; d < size; d += VEC_LANES) {
            vec x[VEC_LANES];
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++) x[i] = vec_load_upto(sources[i] + d, size - d) * scale;
            vec_transpose(x);
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++, target += width) vec_store(target, x[i]);
        }
    }
}

// Rows that lie far apart are beyond the hardware's prefetcher, and the step before may have left them on another core.
static void prefetch_start(const panel *p) {
    const cpu_attention_task *task = p->task;
    for (int64_t row = 0; row < p->rows.count; row++) prefetch_floats(query_of(&p->rows, row), task->head->keys.size);
    const key_block block = block_at(task->head, task->keys.first, task->keys.end);
    const runs keys = runs_of(block.keys, block.count, task->head->keys.size);
    prefetch_runs(&keys, 0, keys.count);
}

static void prefetch_results(const panel *p) {
    const cpu_attention_head *head = p->task->head;
    for (int64_t row = 0; row < p->rows.count; row++)
        prefetch_floats(result_of(head, p->rows.at[row].query, p->rows.at[row].member), head->values.size);
}

// Without a `trial`, it computes every block.
static void sum_panel(panel *p, skip_trial *trial) {
    const cpu_attention_task *task = p->task;
    const cpu_attention_head *head = task->head;
    const int64_t key_size = head->keys.size, value_size = head->values.size;
    float *scores = task->workspace, *key_room = workspace_spare(head, task->workspace);
    float *value_room = workspace_partials(head, task->workspace, 1);
    for (int64_t row = 0; row < p->width; row += VEC_LANES) {
        vec_store(p->greatest + row, vec_splat(-FLT_MAX));
        vec_store(p->totals + row, vec_zero());
    }
    for (int64_t row = 0; head->sinks && row < p->rows.count; row++)
        start_softmax(task, p->rows.at[row].member, &p->greatest[row], &p->totals[row]);
    int64_t written = 0; // lines of the sums
    for (key_block block = block_at(head, task->keys.first, task->keys.end), next; block.count; block = next) {
        next = block_at(head, block.first + block.count, task->keys.end);
        const int64_t count = trial ? keys_to_compute(trial, &block) : block.count;
        if (!count) continue;
        strip keys = widened(block.keys, count, key_size, key_room);
        multiply(&(panel_product){(const float *)keys.data, p->queries, scores, NULL, keys.position_stride,
                                  keys.element_stride, count, key_size, runs_of(block.values, count, value_size)},
                 p->width);
        adjust_scores(&(score_block){&p->rows, block.first, count, scores, p->width});
        if (!written && !task->partial) prefetch_results(p);
        weigh(p, scores, count);
        strip values = widened(block.values, count, value_size, value_room);
        multiply(&(panel_product){(const float *)values.data, scores, p->sums, written ? p->factors : NULL, 1,
                                  values.position_stride, value_size, count, runs_of(next.keys, next.count, key_size)},
                 p->width);
        written = value_size;
    }
    memset(p->sums + written * p->width, 0,
           (size_t)((cpu_padded_size(value_size) - written) * p->width) * sizeof(float));
}

// Writes `size` sums of each row, times the row's factor, to its target. Then the factor becomes 0 if they were all
// finite, and else NaN. Returns whether all were.
static bool store_sums(panel *p, float *const *targets, int64_t size) {
    const int64_t width = p->width;
    vec all_zeros = vec_zero();
    for (int64_t row = 0; row < width; row += VEC_LANES) {
        const int64_t count = p->rows.count - row;
        const float *sums = p->sums + row;
        vec factor = vec_load(p->factors + row), zeros[2] = {0};
        for (int64_t d = 0; d < size; d += VEC_LANES) {
            vec x[VEC_LANES];
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++, sums += width) {
                x[i] = vec_load(sums) * factor;
                zeros[i % 2] += x[i] * 0;
            }
            vec_transpose(x);
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++)
                if (i < count) vec_store_upto(targets[row + i] + d, x[i], size - d);
        }
        vec_store(p->factors + row, zeros[0] + zeros[1]);
        all_zeros += zeros[0] + zeros[1];
    }
    return vec_reduce_add(all_zeros) == 0;
}

static void store_partials(panel *p) {
    const int64_t size = p->task->head->values.size, padded = cpu_padded_size(size);
    float *targets[CPU_MAX_ATTENTION_ROWS];
    for (int64_t row = 0; row < p->width; row++) p->factors[row] = 1;
    for (int64_t row = 0; row < p->rows.count; row++) {
        targets[row] = p->task->partial + row * cpu_partial_floats(size);
        targets[row][padded] = p->greatest[row];
        targets[row][padded + 1] = p->totals[row];
    }
    store_sums(p, targets, padded);
}

static void store_results(panel *p) {
    const cpu_attention_head *head = p->task->head;
    float *targets[CPU_MAX_ATTENTION_ROWS];
    for (int64_t row = 0; row < p->width; row += VEC_LANES)
        vec_store(p->factors + row, final_factor(head, vec_load(p->totals + row)));
    for (int64_t row = 0; row < p->rows.count; row++)
        targets[row] = result_of(head, p->rows.at[row].query, p->rows.at[row].member);
    if (store_sums(p, targets, head->values.size)) return;
    for (int64_t row = 0; row < p->rows.count; row++)
        if (p->factors[row] != 0) repair_row(head, p->task->first_row + row, p->totals[row], p->task->workspace);
}

static bool has_masks(const cpu_attention_head *head) {
    for (int i = 0; i < head->adjustment_count; i++)
        if (head->adjustments[i].masks[0].data || head->adjustments[i].masks[1].data) return true;
    return !head->may_skip && (head->causal || head->window);
}

void attend_panel(const cpu_attention_task *task) {
    panel p;
    p.task = task;
    p.width = fr_round_up(task->rows, VEC_LANES);
    p.queries = workspace_queries(task->workspace);
    p.sums = workspace_partials(task->head, task->workspace, 0);
    if (task->updates.first < task->updates.end) update_cache(task->head, task->updates, task->workspace);
    list_rows(task, &p.rows);
    prefetch_start(&p);
    load_queries(&p);
    skip_trial trial = {&p.rows, task->survey, p.queries, task->head->keys.size * p.width, -1, -INFINITY};
    sum_panel(&p, has_masks(task->head) ? &trial : NULL);
    if (!trial_holds(&trial, p.greatest)) sum_panel(&p, NULL);
    if (task->partial)
        store_partials(&p);
    else
        store_results(&p);
}
