// Attention for a panel of rows, as in a prompt or an encoder. Each lane of a vector belongs to one row.
#include "cpu/kernels/attention_parts.h"

#define MAX_TILE_ROWS 8
// A block whose scores are all below this is probably masked, and is left out on trial.
#define MASKED_SCORE (-5000.0f)
// A score this far below the row's greatest has a weight of exactly 0.
#define VANISHING_GAP 110.0f
// The end of a block is tried for leaving out in steps of this many keys.
#define TRIM_KEYS 16

// ---- Products ----

// The contiguous runs of a strip.
typedef struct runs {
    const char *data;
    int64_t count, length, step; // `length` is in elements, and `step` in bytes
    bool is_f16;
} runs;

static runs runs_of(strip from, int64_t positions, int64_t size) {
    int64_t bytes = element_bytes(from.is_f16);
    if (from.element_stride == 1) return (runs){from.data, positions, size, from.position_stride * bytes, from.is_f16};
    return (runs){from.data, positions ? size : 0, positions, from.element_stride * bytes, from.is_f16};
}

VEC_INLINE void prefetch_runs(const runs *parts, int64_t first, int64_t end) {
    const int64_t bytes = parts->length * element_bytes(parts->is_f16);
    for (int64_t run = first; run < fr_min(end, parts->count); run++)
        for (int64_t at = 0; at < bytes; at += LINE_BYTES)
            vec_prefetch((uintptr_t)parts->data + run * parts->step + at);
}

// c [lines, width] = c * factors + a [lines, depth] x b [depth, width], where `a` is in the cache.
typedef struct panel_product {
    const float *a, *b;
    float *c;
    const float *factors; // one for each column; if NULL, `c` is overwritten
    int64_t line_stride, depth_stride, lines, depth;
    runs prefetch; // what the next product will read
} panel_product;

VEC_INLINE void multiply_tile(const panel_product *p, int64_t line, int lines, int vectors) {
    vec sums[MAX_TILE_ROWS][PANEL_VECTORS];
    const float *a[MAX_TILE_ROWS], *b = p->b, *end = b + p->depth * vectors * VEC_LANES;
    VEC_UNROLL
    for (int r = 0; r < lines; r++) {
        a[r] = p->a + (line + r) * p->line_stride;
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = vec_zero();
    }
#pragma GCC unroll 2
    for (int64_t at = 0, step = p->depth_stride; b < end; b += vectors * VEC_LANES, at += step) {
        __asm__("" : "+r"(at)); // or the compiler advances an address for each line
        vec y[PANEL_VECTORS];
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) y[v] = vec_load(b + v * VEC_LANES);
        VEC_UNROLL
        for (int r = 0; r < lines; r++) {
            vec x = vec_splat(a[r][at]);
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) sums[r][v] = vec_fma_in_place(sums[r][v], x, y[v]);
        }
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
    const int64_t share = p->lines < tall ? 0 : fr_ceil_div(p->prefetch.count, p->lines / tall);
    int64_t line = 0;
    for (int64_t run = 0; line + tall <= p->lines; line += tall, run += share) {
        prefetch_runs(&p->prefetch, run, run + share);
        multiply_tile(p, line, tall, vectors);
    }
    VEC_UNROLL
    for (int shift = 2; shift >= 0; shift--) {
        if (1 << shift >= tall || line + (1 << shift) > p->lines) continue;
        multiply_tile(p, line, 1 << shift, vectors);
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
    float query_bound;     // on the sum of the magnitudes of a query's elements; negative until it is needed
    float left_out;        // a bound on the scores of the blocks that were not computed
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

// ---- Leaving masked blocks out ----
//
// A mask does not make a key harmless: a NaN in the key or an infinity in the value still reaches the result, and a row
// that is masked throughout averages all its values. So a block is left out only if its keys and values are finite, and
// a bound on its scores proves in the end that all its weights are 0. Otherwise the panel is computed again in full.

// The greatest magnitude, or NaN if an element is not finite.
static float magnitude_of(runs parts) {
    vec greatest = vec_zero(), zeros = vec_zero();
    for (int64_t run = 0; run < parts.count; run++) {
        vec own = vec_zero(), own_zeros = vec_zero();
        for (int64_t i = 0; i < parts.length; i += VEC_LANES) {
            vec x = load_stored(parts.data + run * parts.step, i, parts.is_f16, parts.length - i);
            own = vec_max(vec_abs(x), own);
            own_zeros = vec_fma(x, vec_zero(), own_zeros);
        }
        greatest = vec_max(own, greatest);
        zeros += own_zeros;
    }
    return vec_reduce_max(greatest) + vec_reduce_add(zeros);
}

static void survey_keys(const cpu_attention_head *head, int64_t first, int64_t end, cpu_key_survey *survey) {
    for (key_block block; (block = block_at(head, first, end)).count; first += block.count) {
        float bound = magnitude_of(runs_of(block.keys, block.count, head->keys.size)) +
                      0 * magnitude_of(runs_of(block.values, block.count, head->values.size));
        if (isnan(bound) || bound > survey->bound) survey->bound = bound;
    }
}

// A bound on the magnitude of the scores of these keys before their adjustments, or NaN if there is none.
static float score_magnitude(panel *p, int64_t first, int64_t end) {
    const cpu_attention_head *head = p->task->head;
    cpu_key_survey *survey = p->task->survey;
    if (survey->range.first == survey->range.end) survey->range = (cpu_key_range){first, first};
    survey_keys(head, first, survey->range.first, survey);
    survey_keys(head, survey->range.end, end, survey);
    survey->range = (cpu_key_range){fr_min(first, survey->range.first), fr_max(end, survey->range.end)};
    if (p->query_bound < 0) {
        runs queries = {(const char *)p->queries, 1, head->keys.size * p->width};
        p->query_bound = magnitude_of(queries) * (float)head->keys.size;
    }
    float magnitude = p->query_bound * survey->bound;
    return magnitude < FLT_MAX / 2 ? magnitude * 1.01f : NAN; // the margin covers the rounding of the sums
}

static bool leaves_out(panel *p, int64_t first, int64_t end) {
    const score_block block = {&p->rows, first, end - first};
    if (!(bound_scores(&block, 0, true) < MASKED_SCORE)) return false;
    float magnitude = score_magnitude(p, first, end);
    float bound = isnan(magnitude) ? NAN : bound_scores(&block, magnitude, false);
    if (!(bound < MASKED_SCORE)) return false;
    p->left_out = fmaxf(p->left_out, bound);
    return true;
}

// How many of the block's first keys have to be computed.
static int64_t keys_to_compute(panel *p, const key_block *block) {
    int64_t count = block->count;
    if (leaves_out(p, block->first, block->first + count)) return 0;
    for (int64_t kept; count > TRIM_KEYS; count = kept) {
        kept = (count - 1) / TRIM_KEYS * TRIM_KEYS;
        if (!leaves_out(p, block->first + kept, block->first + count)) break;
    }
    return count;
}

static bool left_out_nothing_that_counts(const panel *p) {
    for (int64_t row = 0; row < p->rows.count; row++)
        if (!(p->left_out < p->greatest[row] - VANISHING_GAP)) return false;
    return true;
}

// ---- One panel ----

// Transposes the queries into the panel. Those that need a norm or a rotation get it in the scratch memory after it.
static void load_queries(panel *p) {
    const cpu_attention_head *head = p->task->head;
    const int64_t size = head->keys.size, padded = cpu_padded_size(size), width = p->width;
    const float scale = head->scale;
    float *room = p->queries + CPU_MAX_ATTENTION_ROWS * padded;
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
    for (int64_t row = 0; row < p->rows.count; row++)
        prefetch_runs(&(runs){(const char *)query_of(&p->rows, row), 1, task->head->keys.size}, 0, 1);
    const key_block block = block_at(task->head, task->keys.first, task->keys.end);
    const runs keys = runs_of(block.keys, block.count, task->head->keys.size);
    prefetch_runs(&keys, 0, keys.count);
}

static void sum_panel(panel *p, bool may_leave_out) {
    const cpu_attention_task *task = p->task;
    const cpu_attention_head *head = task->head;
    const int64_t key_size = head->keys.size, value_size = head->values.size;
    float *scores = task->workspace, *key_room = p->queries + CPU_MAX_ATTENTION_ROWS * cpu_padded_size(key_size);
    float *value_room = workspace_partials(head, task->workspace, 1);
    for (int64_t row = 0; row < p->width; row += VEC_LANES) {
        vec_store(p->greatest + row, vec_splat(-FLT_MAX));
        vec_store(p->totals + row, vec_zero());
    }
    for (int64_t row = 0; head->sinks && row < p->rows.count; row++)
        start_softmax(task, p->rows.at[row].member, &p->greatest[row], &p->totals[row]);
    p->left_out = -INFINITY;
    int64_t written = 0; // lines of the sums
    for (key_block block = block_at(head, task->keys.first, task->keys.end), next; block.count; block = next) {
        next = block_at(head, block.first + block.count, task->keys.end);
        const int64_t count = may_leave_out ? keys_to_compute(p, &block) : block.count;
        if (!count) continue;
        strip keys = widened(block.keys, count, key_size, key_room);
        multiply(&(panel_product){(const float *)keys.data, p->queries, scores, NULL, keys.position_stride,
                                  keys.element_stride, count, key_size, runs_of(block.values, count, value_size)},
                 p->width);
        adjust_scores(&(score_block){&p->rows, block.first, count, scores, p->width});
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
    p.query_bound = -1;
    list_rows(task, &p.rows);
    prefetch_start(&p);
    load_queries(&p);
    sum_panel(&p, has_masks(task->head));
    if (p.left_out != -INFINITY && !left_out_nothing_that_counts(&p)) sum_panel(&p, false);
    if (task->partial)
        store_partials(&p);
    else
        store_results(&p);
}
