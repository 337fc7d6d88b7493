// Attention for a few rows, as in decoding. It is memory-bound: each key and value is read once for all the rows, and
// the loops that read one block prefetch a later one.
#include "cpu/kernels/attention_parts.h"
#include "cpu/vector/across.h"
#include "cpu/vector/stream.h"

#define WIDE_VECTORS 4

// c [rows, columns] = c * factors + a [rows, depth] x b [depth, columns], where b is in the cache.
typedef struct row_product {
    const float *a;
    const char *b;
    float *c;             // has room for whole vectors
    const float *factors; // one for each row; if NULL, `c` is overwritten
    int64_t a_stride, b_stride, c_stride, depth, columns;
    // The block to prefetch. If it has gaps, each prefetch mirrors a load from `b`. If not, `prefetch` advances through
    // it evenly over all the `passes` that tiles of rows make over `b`.
    uintptr_t prefetch;
    bool has_gaps;
    int64_t passes;
} row_product;

VEC_INLINE void multiply_tile(row_product *p, int64_t column, int rows, int vectors, bool is_f16, int64_t left) {
    vec sums[ATTENTION_TILE_ROWS][WIDE_VECTORS];
    VEC_UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = vec_zero();
    const int64_t bytes = element_bytes(is_f16), b_step = p->b_stride * bytes, a_stride = p->a_stride;
    const int64_t tile_bytes = vectors * VEC_LANES * bytes;
    const int64_t prefetch_step = p->has_gaps     ? b_step
                                  : p->passes > 1 ? fr_ceil_div(tile_bytes, p->passes)
                                                  : tile_bytes;
    uintptr_t prefetch = p->prefetch + (p->has_gaps ? column * bytes : 0);
    if (!p->has_gaps) p->prefetch += p->depth * prefetch_step;
    const char *b = p->b + column * bytes;
    for (const float *a = p->a, *end = a + p->depth; a < end; a++, b += b_step, prefetch += prefetch_step) {
        vec x[ATTENTION_TILE_ROWS];
        VEC_UNROLL
        for (int r = 0; r < rows; r++) x[r] = vec_splat(a[r * a_stride]);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) {
            if (v * VEC_LANES * bytes % LINE_BYTES == 0) vec_prefetch(prefetch + v * VEC_LANES * bytes);
            vec y = load_stored(b, v * VEC_LANES, is_f16, left);
            VEC_UNROLL
            for (int r = 0; r < rows; r++) sums[r][v] = vec_fma_in_place(sums[r][v], x[r], y);
        }
    }
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        float *c = p->c + r * p->c_stride + column;
        VEC_UNROLL
        for (int v = 0; v < vectors; v++, c += VEC_LANES)
            vec_store(c, p->factors ? vec_fma(vec_load(c), vec_splat(p->factors[r]), sums[r][v]) : sums[r][v]);
    }
}

VEC_INLINE void multiply_columns(row_product *p, int rows, bool is_f16) {
    int64_t column = 0;
    for (; column + WIDE_VECTORS * VEC_LANES <= p->columns; column += WIDE_VECTORS * VEC_LANES)
        multiply_tile(p, column, rows, WIDE_VECTORS, is_f16, VEC_LANES);
    for (; column + 2 * VEC_LANES <= p->columns; column += 2 * VEC_LANES)
        multiply_tile(p, column, rows, 2, is_f16, VEC_LANES);
    for (; column + VEC_LANES <= p->columns; column += VEC_LANES) multiply_tile(p, column, rows, 1, is_f16, VEC_LANES);
    if (column < p->columns) multiply_tile(p, column, rows, 1, is_f16, p->columns - column);
}

VEC_INLINE void multiply_rows_as(row_product *p, int64_t rows, bool is_f16) {
    VEC_UNROLL
    for (int count = 1; count <= ATTENTION_TILE_ROWS; count++)
        if (rows == count) multiply_columns(p, count, is_f16);
}

static void multiply(row_product p, int64_t rows, bool is_f16) {
    p.passes = fr_ceil_div(rows, ATTENTION_TILE_ROWS);
    for (int64_t tiles = p.passes; tiles; tiles--) {
        int64_t count = tiles > 1 ? fr_ceil_div(rows, tiles) : rows;
        if (is_f16)
            multiply_rows_as(&p, count, true);
        else
            multiply_rows_as(&p, count, false);
        rows -= count;
        p.a += count * p.a_stride;
        p.c += count * p.c_stride;
        if (p.factors) p.factors += count;
    }
}

// ---- Keys that lie one after another ----

// Adds the products of one vector of the query with the same part of VEC_LANES keys.
VEC_INLINE void add_products(vec *sums, vec query, const char *key, int64_t step, bool is_f16, int64_t left) {
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++, key += step) {
        __asm__("" : "+r"(key)); // or the compiler keeps an address for each key, and spills them
        sums[i] = vec_fma_in_place(sums[i], query, load_stored(key, 0, is_f16, left));
    }
}

VEC_INLINE void dot_keys_as(const row_product *p, int64_t rows, bool is_f16) {
    const int64_t bytes = element_bytes(is_f16), step = p->b_stride * bytes, size = p->depth;
    const int64_t share = fr_ceil_div(VEC_LANES, rows); // of the keys to prefetch, for each row
    int64_t k = 0;
    for (; k + VEC_LANES <= p->columns; k += VEC_LANES) {
        const char *keys = p->b + k * step;
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t i = row * share; i < fr_min((row + 1) * share, VEC_LANES); i++)
                for (int64_t at = 0; at < size * bytes; at += LINE_BYTES)
                    vec_prefetch(p->prefetch + (k + i) * step + at);
            const float *query = p->a + row * p->a_stride;
            vec sums[VEC_LANES];
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++) sums[i] = vec_zero();
            int64_t d = 0;
            for (; d + VEC_LANES <= size; d += VEC_LANES)
                add_products(sums, vec_load(query + d), keys + d * bytes, step, is_f16, VEC_LANES);
            if (d < size) add_products(sums, vec_load(query + d), keys + d * bytes, step, is_f16, size - d);
            vec_store(p->c + row * p->c_stride + k, vec_sum_each(sums));
        }
    }
    for (int64_t row = 0; row < rows && k < p->columns; row++) {
        vec_store(p->c + row * p->c_stride + k, vec_zero());
        for (int64_t i = k; i < p->columns; i++) {
            vec sum = vec_zero();
            for (int64_t d = 0; d < size; d += VEC_LANES)
                sum = vec_fma(vec_load(p->a + row * p->a_stride + d), load_stored(p->b + i * step, d, is_f16, size - d),
                              sum);
            p->c[row * p->c_stride + i] = vec_reduce_add(sum);
        }
    }
}

// As `multiply` without factors, but `b` is [columns, depth].
static void dot_keys(const row_product *p, int64_t rows, bool is_f16) {
    if (is_f16)
        dot_keys_as(p, rows, true);
    else
        dot_keys_as(p, rows, false);
}

// ---- The running softmax ----

// Turns one row's scores into weights, and returns the factor for its earlier sums. `totals` is a vector of partial
// sums of its weights.
static float weigh(float *scores, int64_t count, float *greatest, float *totals) {
    enum { BATCH = 4 };
    const int64_t length = fr_round_up(count, BATCH * VEC_LANES);
    for (int64_t k = count / VEC_LANES * VEC_LANES; k < length; k += VEC_LANES)
        vec_store(scores + k, vec_select(vec_first_lanes(count - k), vec_load(scores + k), vec_splat(-INFINITY)));
    vec before = vec_splat(*greatest), after = before; // it ignores a NaN, which reaches the total anyway
    for (int64_t k = 0; k < length; k += VEC_LANES) after = vec_max(vec_load(scores + k), after);
    after = vec_splat(*greatest = vec_reduce_max(after));
    vec factor = rescaling(before, after), total = vec_load(totals) * factor;
    for (int64_t k = 0; k < length; k += BATCH * VEC_LANES) {
        vec x[BATCH];
        VEC_UNROLL
        for (int v = 0; v < BATCH; v++) x[v] = (vec_load(scores + k + v * VEC_LANES) - after) * VEC_LOG2E;
        vec_exp2_lifted_each(x, BATCH);
        VEC_UNROLL
        for (int v = 0; v < BATCH; v++) vec_store(scores + k + v * VEC_LANES, x[v]);
        total += (x[0] + x[1]) + (x[2] + x[3]);
    }
    vec_store(totals, total);
    return factor[0];
}

static void copy_strip(const cpu_head_cache *cache, const key_block *block, strip source, const char *next) {
    int64_t row_bytes = cache->size * element_bytes(source.is_f16);
    if (cache->copy) stream_bytes(cache->copy + block->first * row_bytes, source.data, block->count * row_bytes, next);
}

// What to prefetch while a block's keys are read, and while its values are.
typedef struct upcoming {
    const char *after_keys, *after_values;
    bool has_gaps;
} upcoming;

// Blocks of keys and values that are alike, and have no gaps, each fetch the one that is read next. Otherwise each
// fetches its own kind from the next block.
static upcoming upcoming_of(const cpu_attention_head *head, const key_block *block, const key_block *next) {
    const strip *keys = &block->keys, *values = &block->values;
    const int64_t size = head->values.size;
    const bool has_gaps = !is_gapless(keys, head->keys.size) || !is_gapless(values, size);
    if (size == head->keys.size && !has_gaps)
        return (upcoming){values->data, next->count ? next->keys.data : values->data};
    if (!next->count) next = block;
    return (upcoming){next->keys.data, next->values.data, has_gaps};
}

static void score_rows(const cpu_attention_head *head, const key_block *block, const float *queries, int64_t rows,
                       const upcoming *ahead, float *scores) {
    const strip *keys = &block->keys;
    const bool are_rows = keys->element_stride == 1;
    const row_product p = {.a = queries,
                           .b = keys->data,
                           .c = scores,
                           .a_stride = cpu_padded_size(head->keys.size),
                           .b_stride = are_rows ? keys->position_stride : keys->element_stride,
                           .c_stride = CPU_KEY_BLOCK,
                           .depth = head->keys.size,
                           .columns = block->count,
                           .prefetch = (uintptr_t)ahead->after_keys,
                           .has_gaps = ahead->has_gaps};
    if (are_rows)
        dot_keys(&p, rows, keys->is_f16);
    else
        multiply(p, rows, keys->is_f16);
}

// A short task would otherwise wait for each of these in turn. The step before may have left them on another core.
static void prefetch_start(const cpu_attention_task *task, const row_list *rows) {
    enum { FIRST_RUNS = 8 };
    const cpu_attention_head *head = task->head;
    for (int64_t row = 0; row < rows->count; row++) prefetch_floats(query_of(rows, row), head->keys.size);
    if (head->keys.source) prefetch_floats(head->keys.source, head->keys.size);
    if (head->values.source) prefetch_floats(head->values.source, head->values.size);
    const key_block block = block_at(head, task->keys.first, task->keys.end);
    const runs keys = runs_of(block.keys, block.count, head->keys.size);
    prefetch_runs(&keys, 0, FIRST_RUNS);
}

void sum_rows(const cpu_attention_task *task, float *partials, const float *factor) {
    const cpu_attention_head *head = task->head;
    const int64_t count = task->rows, query_stride = cpu_padded_size(head->keys.size);
    const int64_t padded = cpu_padded_size(head->values.size), stride = cpu_partial_floats(head->values.size);
    float *scores = task->workspace, *totals = scores + CPU_MAX_ATTENTION_ROWS * CPU_KEY_BLOCK,
          *queries = workspace_queries(task->workspace);
    float greatest[CPU_MAX_ATTENTION_ROWS], factors[CPU_MAX_ATTENTION_ROWS];
    row_list rows;
    list_rows(task, &rows);
    prefetch_start(task, &rows);
    for (int64_t row = 0; row < count; row++) {
        transform_row(&head->query_transform, rows.at[row].query, query_of(&rows, row), head->keys.size, head->scale,
                      queries + row * query_stride);
        vec_store(totals + row * VEC_LANES, vec_zero());
        start_softmax(task, rows.at[row].member, &greatest[row], &totals[row * VEC_LANES]);
        if (factor) greatest[row] = partials[row * stride + padded];
        for (int64_t i = 0; i < padded; i += VEC_LANES) vec_store(partials + row * stride + i, vec_zero());
    }
    // The task copies the past as it reads it, and stores the new keys only when their page has been prefetched.
    cpu_key_range pending = task->updates;
    const bool may_copy = pending.first < pending.end && (head->keys.copy || head->values.copy);
    if (may_copy && pending.first < task->keys.first)
        update_cache(head, (cpu_key_range){pending.first, task->keys.first}, task->workspace);
    if (may_copy) pending.first = fr_max(task->keys.first, fr_min(task->keys.end, head->row.write_at));
    for (key_block block = block_at(head, task->keys.first, task->keys.end), next; block.count; block = next) {
        next = block_at(head, block.first + block.count, task->keys.end);
        if (pending.first < pending.end && block.first + block.count > head->row.write_at) {
            update_cache(head, pending, task->workspace);
            pending.first = pending.end;
        }
        const bool copies = may_copy && block.first < head->row.write_at;
        const strip keys = block.keys, values = block.values;
        const upcoming ahead = upcoming_of(head, &block, &next);
        if (copies) copy_strip(&head->keys, &block, keys, ahead.after_keys);
        score_rows(head, &block, queries, count, &ahead, scores);
        adjust_scores(&(score_block){&rows, block.first, block.count, scores, CPU_KEY_BLOCK});
        for (int64_t row = 0; row < count; row++) {
            float *weights = scores + row * CPU_KEY_BLOCK;
            factors[row] = weigh(weights, block.count, &greatest[row], totals + row * VEC_LANES);
            if (!factor) continue;
            factors[row] = 1;
            for (int64_t k = 0; k < block.count; k++) weights[k] = *factor == 0 ? 0 : weights[k] * *factor;
        }
        if (copies) copy_strip(&head->values, &block, values, ahead.after_values);
        multiply((row_product){scores, values.data, partials, factors, CPU_KEY_BLOCK, values.position_stride, stride,
                               block.count, head->values.size, (uintptr_t)ahead.after_values, ahead.has_gaps},
                 count, values.is_f16);
    }
    if (pending.first < pending.end) update_cache(head, pending, task->workspace);
    if (may_copy) vec_stream_fence();
    for (int64_t row = 0; row < count; row++) {
        partials[row * stride + padded] = greatest[row];
        partials[row * stride + padded + 1] = vec_reduce_add(vec_load(totals + row * VEC_LANES));
    }
}

void attend_rows(const cpu_attention_task *task) {
    if (cpu_is_altered(task->head)) {
        attend_altered(task);
        return;
    }
    cpu_attention_task own = *task;
    if (!task->partial) own.partial = workspace_partials(task->head, task->workspace, 1);
    sum_rows(task, own.partial, NULL);
    if (!task->partial) merge_partials(&own, 1, 0);
}
