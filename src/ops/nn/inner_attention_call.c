// The sizes of one call of ferrule.Attention, and the lengths of its rows. Every kernel relies on these checks.
#include <math.h>

#include "graph/element.h"
#include "ops/nn/checks.h"
#include "ops/nn/inner_attention.h"

// A user sees these in errors about any of the source operators.
static const char *const roles[FR_ATTENTION_INPUTS] = {
    [FR_ATTENTION_Q] = "query",
    [FR_ATTENTION_K] = "key",
    [FR_ATTENTION_V] = "value",
    [FR_ATTENTION_PAST_K] = "past key",
    [FR_ATTENTION_PAST_V] = "past value",
    [FR_ATTENTION_MASK] = "mask",
    [FR_ATTENTION_BIAS] = "attention bias",
    [FR_ATTENTION_PADDING] = "padding mask",
    [FR_ATTENTION_LENGTHS] = "list of key lengths",
    [FR_ATTENTION_TOTAL] = "total sequence length",
    [FR_ATTENTION_STARTS] = "list of write indices",
    [FR_ATTENTION_QUERY_COUNTS] = "list of query lengths",
    [FR_ATTENTION_POSITIONS] = "list of position ids",
    [FR_ATTENTION_COS] = "table of cosines",
    [FR_ATTENTION_SIN] = "table of sines",
    [FR_ATTENTION_SINKS] = "list of sinks",
    [FR_ATTENTION_Q_NORM] = "query norm's weight",
    [FR_ATTENTION_K_NORM] = "key norm's weight",
};

#define CHECK_SHAPE(condition, in, input, format, ...)                          \
    FR_CHECK_INPUT(condition, "the %s has shape %s, but " format, roles[input], \
                   fr_shape_text(&(in)[input]->shape).chars, __VA_ARGS__)

void fr_attention_inputs_of(const fr_call *call, const fr_tensor *in[FR_ATTENTION_INPUTS]) {
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) in[i] = fr_call_input(call, i);
}

static int64_t all_queries(const fr_attention_sizes *z) {
    return z->skipped + z->queries;
}

// ---- Shapes ----

typedef struct head_sizes {
    int64_t batch, heads, length, size;
} head_sizes;

// Reads [batch, heads, length, size] or [batch, length, heads * size]. `heads` is 0 if only the first may come.
static fr_status read_heads(const fr_tensor *const *in, int input, int64_t heads, head_sizes *x) {
    const fr_shape *shape = &in[input]->shape;
    const int64_t *dims = shape->dims;
    if (shape->rank == 3 && heads) {
        CHECK_SHAPE(dims[2] % heads == 0, in, input, "its last axis must hold %" PRId64 " heads", heads);
        *x = (head_sizes){dims[0], heads, dims[1], dims[2] / heads};
        return NULL;
    }
    CHECK_SHAPE(shape->rank == 4, in, input, "needs %s axes", heads ? "3 or 4" : "4");
    CHECK_SHAPE(!heads || dims[1] == heads, in, input, "needs %" PRId64 " heads", heads);
    *x = (head_sizes){dims[0], dims[1], dims[2], dims[3]};
    return NULL;
}

static fr_status expect_heads(const fr_tensor *const *in, int input, const head_sizes *x, head_sizes wanted) {
    CHECK_SHAPE(x->batch == wanted.batch && x->heads == wanted.heads && x->length == wanted.length &&
                    x->size == wanted.size,
                in, input,
                "needs a batch of %" PRId64 ", %" PRId64 " heads, a length of %" PRId64 " and a head size of %" PRId64,
                wanted.batch, wanted.heads, wanted.length, wanted.size);
    return NULL;
}

// Checks the keys at `input` and the values that follow them. The first pair sets G and E.
static fr_status measure_pair(const fr_tensor *const *in, int input, int64_t heads, fr_attention_sizes *z,
                              int64_t *length) {
    head_sizes k, v;
    FR_TRY(read_heads(in, input, heads, &k));
    FR_TRY(read_heads(in, input + 1, heads, &v));
    if (!z->key_heads) z->key_heads = k.heads, z->value_size = v.size;
    *length = k.length;
    int64_t batch = z->shares_past ? 1 : z->batch;
    FR_TRY(expect_heads(in, input, &k, (head_sizes){batch, z->key_heads, k.length, z->size}));
    return expect_heads(in, input + 1, &v, (head_sizes){batch, z->key_heads, k.length, z->value_size});
}

static fr_status measure_operands(const fr_attention_parameters *p, const fr_tensor *const *in, fr_attention_sizes *z) {
    head_sizes q;
    CHECK_SHAPE(!p->packed || in[FR_ATTENTION_Q]->shape.rank == 3, in, FR_ATTENTION_Q, "needs %d axes", 3);
    FR_TRY(read_heads(in, FR_ATTENTION_Q, p->packed ? p->heads + 2 * p->key_heads : p->heads, &q));
    *z = (fr_attention_sizes){q.batch, p->packed ? p->heads : q.heads, .queries = q.length, .size = q.size,
                              .skipped = p->skipped_queries};
    if (p->packed) z->key_heads = p->key_heads, z->value_size = q.size, z->added = q.length;
    if (in[FR_ATTENTION_K]) FR_TRY(measure_pair(in, FR_ATTENTION_K, p->key_heads, z, &z->added));
    const fr_tensor *past = in[FR_ATTENTION_PAST_K];
    z->shares_past = past && !p->packed && !in[FR_ATTENTION_K] && !in[FR_ATTENTION_LENGTHS] && z->batch != 1 &&
                     past->shape.rank == 4 && past->shape.dims[0] == 1;
    if (past) FR_TRY(measure_pair(in, FR_ATTENTION_PAST_K, 0, z, &z->past));
    FR_CHECK_INPUT(z->key_heads > 0 && z->heads % z->key_heads == 0,
                   "its %" PRId64 " query heads are not a multiple of its %" PRId64 " key heads", z->heads,
                   z->key_heads);
    return NULL;
}

static fr_status measure_present(const fr_attention_parameters *p, const fr_tensor *const *in, fr_attention_sizes *z) {
    const fr_tensor *given = in[FR_ATTENTION_TOTAL];
    z->present = p->cache == FR_CACHE_CONCAT ? z->past + z->added : z->past;
    if (given || in[FR_ATTENTION_COS]) {
        FR_CHECK_INPUT(z->added == all_queries(z) || (!z->added && in[FR_ATTENTION_PAST_K]),
                       "it needs a new key for each query, or none and a past");
    }
    if (!given) {
        FR_CHECK_INPUT(z->added <= z->present, "it needs room for %" PRId64 " new keys in a cache of %" PRId64,
                       z->added, z->present);
        return NULL;
    }
    CHECK_SHAPE(fr_shape_count(&given->shape) == 1, in, FR_ATTENTION_TOTAL, "needs %s", "one element");
    int64_t total = given->data ? fr_get_int(given, 0) : z->past + z->added;
    FR_CHECK_INPUT(total >= 0 && total <= FR_MAX_ELEMENTS, "the total sequence length is %" PRId64, total);
    FR_CHECK_INPUT(!p->evicts || z->added == all_queries(z), "it needs a new key for each query, as its cache evicts");
    CHECK_SHAPE(!p->evicts || z->past >= p->window, in, FR_ATTENTION_PAST_K, "needs room for a window of %" PRId64,
                p->window);
    z->present = p->evicts ? z->past : fr_max(z->past, total);
    z->is_prompt = total == all_queries(z) && !in[FR_ATTENTION_QUERY_COUNTS];
    return NULL;
}

static fr_status check_mask(const fr_tensor *const *in, int input, bool is_ragged, const fr_attention_sizes *z) {
    if (!in[input]) return NULL;
    const fr_shape *shape = &in[input]->shape;
    bool has_all_rows = shape->rank >= 2 && shape->dims[shape->rank - 2] == all_queries(z);
    const fr_shape scores = FR_SHAPE(z->batch, z->heads, has_all_rows ? all_queries(z) : z->queries, z->present);
    bool fits = shape->rank <= 4 && (!is_ragged || (shape->rank > 0 && shape->dims[shape->rank - 1] <= z->present));
    for (int axis = 0; fits && axis < shape->rank - is_ragged; axis++)
        fits = shape->dims[axis] == 1 || shape->dims[axis] == scores.dims[4 - shape->rank + axis];
    CHECK_SHAPE(fits, in, input, "must broadcast to %s", fr_shape_text(&scores).chars);
    return NULL;
}

// The input, if present, is [batch or 1, at least `width`].
static fr_status check_table(const fr_tensor *const *in, int input, int64_t batch, int64_t width) {
    if (!in[input]) return NULL;
    const fr_shape *shape = &in[input]->shape;
    CHECK_SHAPE(shape->rank == 2 && (shape->dims[0] == batch || shape->dims[0] == 1) && shape->dims[1] >= width, in,
                input, "needs %" PRId64 " rows of at least %" PRId64, batch, width);
    return NULL;
}

static fr_status check_count(const fr_tensor *const *in, int input, int64_t count) {
    CHECK_SHAPE(!in[input] || fr_shape_count(&in[input]->shape) == count, in, input, "needs %" PRId64 " elements",
                count);
    return NULL;
}

static fr_status measure_rotation(const fr_tensor *const *in, fr_attention_sizes *z) {
    if (!in[FR_ATTENTION_COS]) return NULL;
    const fr_shape *shape = &in[FR_ATTENTION_COS]->shape;
    CHECK_SHAPE(shape->rank == 2 && shape->dims[1] <= z->size / 2, in, FR_ATTENTION_COS,
                "needs rows of at most %" PRId64, z->size / 2);
    CHECK_SHAPE(fr_shape_equal(&in[FR_ATTENTION_SIN]->shape, shape), in, FR_ATTENTION_SIN, "needs %s",
                fr_shape_text(shape).chars);
    z->rotated = 2 * shape->dims[1];
    if (z->is_prompt && in[FR_ATTENTION_POSITIONS] && fr_shape_count(&in[FR_ATTENTION_POSITIONS]->shape)) return NULL;
    return check_table(in, FR_ATTENTION_POSITIONS, z->batch, all_queries(z));
}

static fr_status check_assumptions(const fr_tensor *assumed, const fr_attention_sizes *z) {
    static const char *const names[FR_EXTENTS] = {"rows", "query heads", "queries", "keys, past and new", "past keys"};
    const int64_t extents[FR_EXTENTS] = {z->batch, z->heads, all_queries(z), z->present, z->past};
    for (int64_t at = 0; assumed && assumed->data && at < fr_shape_count(&assumed->shape); at += 3) {
        int64_t size = fr_get_int(assumed, at), relation = fr_get_int(assumed, at + 1);
        int64_t extent = fr_get_int(assumed, at + 2), actual = extents[extent];
        FR_CHECK_INPUT(size == actual || relation == (size > actual ? FR_AT_LEAST : FR_AT_MOST),
                       "attention has %" PRId64 " %s, but its mask or another input's shape is for %" PRId64, actual,
                       names[extent], size);
    }
    return NULL;
}

fr_status fr_attention_measure(const fr_attention_parameters *parameters, const fr_tensor *const *in,
                               fr_attention_sizes *sizes) {
    FR_TRY(measure_operands(parameters, in, sizes));
    FR_TRY(measure_present(parameters, in, sizes));
    sizes->scale = parameters->has_scale ? parameters->scale : 1 / sqrt((double)sizes->size);
    bool frees_last = parameters->alignment == FR_ALIGN_LAST_SEES_ALL;
    sizes->causal = parameters->causal && (!frees_last || sizes->queries > 1);
    sizes->last_sees_all = sizes->causal && frees_last && sizes->added > all_queries(sizes);
    FR_TRY(check_assumptions(in[FR_ATTENTION_ASSUMED], sizes));
    FR_TRY(check_mask(in, FR_ATTENTION_MASK, parameters->ragged_masks, sizes));
    FR_TRY(check_mask(in, FR_ATTENTION_BIAS, parameters->ragged_masks, sizes));
    FR_TRY(check_table(in, FR_ATTENTION_PADDING, sizes->batch, sizes->present));
    FR_TRY(check_count(in, FR_ATTENTION_LENGTHS, sizes->batch));
    FR_TRY(check_count(in, FR_ATTENTION_STARTS, sizes->batch));
    FR_TRY(check_count(in, FR_ATTENTION_QUERY_COUNTS, sizes->batch));
    FR_TRY(check_count(in, FR_ATTENTION_Q_NORM, sizes->size));
    FR_TRY(check_count(in, FR_ATTENTION_K_NORM, sizes->size));
    const fr_tensor *sinks = in[FR_ATTENTION_SINKS];
    if (sinks && fr_shape_count(&sinks->shape) != 1) FR_TRY(check_count(in, FR_ATTENTION_SINKS, sizes->heads));
    return measure_rotation(in, sizes);
}

fr_shape fr_attention_output_shape(const fr_attention_sizes *sizes, const fr_tensor *const *in, int output) {
    const fr_attention_sizes *z = sizes;
    if (output != FR_ATTENTION_Y)
        return FR_SHAPE(z->batch, z->key_heads, z->present, output == FR_ATTENTION_PRESENT_K ? z->size : z->value_size);
    if (in[FR_ATTENTION_Q]->shape.rank == 4) return FR_SHAPE(z->batch, z->heads, z->queries, z->value_size);
    int64_t width; // an empty V may have any sizes, and the caller refuses a shape that is too large
    if (__builtin_mul_overflow(z->heads, z->value_size, &width)) width = INT64_MAX;
    return FR_SHAPE(z->batch, z->queries, width);
}

fr_attention_operand fr_attention_operand_of(const fr_attention_parameters *parameters, const fr_attention_sizes *sizes,
                                             int which) {
    if (which == FR_ATTENTION_Q) return (fr_attention_operand){which, 0, sizes->heads, sizes->queries, sizes->size};
    bool is_value = which == FR_ATTENTION_V;
    fr_attention_operand x = {which, 0, sizes->key_heads, sizes->added, is_value ? sizes->value_size : sizes->size};
    if (parameters->packed) x.input = FR_ATTENTION_Q, x.first_head = sizes->heads + is_value * sizes->key_heads;
    return x;
}

// ---- Rows ----

// Data is brought into a range in which sums of a few positions cannot overflow.
static int64_t bounded(const fr_tensor *tensor, int64_t index) {
    return fr_max(-2 * FR_MAX_ELEMENTS, fr_min(fr_get_int(tensor, index), 2 * FR_MAX_ELEMENTS));
}

// How many positions a cache that evicts has lost when it has seen `length`.
static int64_t evicted(const fr_attention_parameters *p, const fr_attention_sizes *z, int64_t length) {
    return fr_round_up(fr_max(0, length - z->past), z->past - p->window + 1);
}

// GroupQueryAttention's rules. The queries are the last of a row's keys, unless they are a prompt, which starts at 0
// and may be padded at its end.
static fr_status grouped_row(const fr_attention_parameters *p, const fr_attention_sizes *z, const fr_tensor *const *in,
                             int64_t batch, fr_attention_row *row) {
    const fr_tensor *counts = in[FR_ATTENTION_QUERY_COUNTS];
    int64_t length = bounded(in[FR_ATTENTION_LENGTHS], batch) + 1;
    int64_t queries = counts ? bounded(counts, batch) : all_queries(z);
    FR_CHECK_INPUT(queries >= 0 && queries <= all_queries(z),
                   "query_seqlens is %" PRId64 " for row %" PRId64 ", which has %" PRId64 " queries", queries, batch,
                   all_queries(z));
    if (p->evicts && !counts) queries = fr_min(queries, length);
    int64_t first = z->is_prompt ? 0 : length - queries, added = fr_min(z->added, queries);
    int64_t base = p->evicts ? evicted(p, z, first) : 0, dropped = p->evicts ? evicted(p, z, length) - base : 0;
    *row = (fr_attention_row){
        length - base, (z->added ? first : length) - base, added, first - base + z->skipped, length - base - 1, base,
        dropped};
    FR_CHECK_INPUT(length >= (z->queries > 0) && first >= 0 && row->write_at <= z->past &&
                       row->length <= row->write_at + added && row->write_at + added - dropped <= z->present,
                   "it needs seqlens_k within the past and new keys, but row %" PRId64 " has %" PRId64 ", with %" PRId64
                   " queries, a past of %" PRId64 " and a present of %" PRId64,
                   batch, length - 1, queries, z->past, z->present);
    return NULL;
}

static fr_status plain_row(const fr_attention_parameters *p, const fr_attention_sizes *z, const fr_tensor *const *in,
                           int64_t batch, fr_attention_row *row) {
    int64_t length = in[FR_ATTENTION_LENGTHS] ? bounded(in[FR_ATTENTION_LENGTHS], batch) : z->present;
    int64_t start = p->cache == FR_CACHE_CONCAT ? z->past : 0;
    if (in[FR_ATTENTION_STARTS]) start = bounded(in[FR_ATTENTION_STARTS], batch);
    FR_CHECK_INPUT(start >= 0 && start + z->added <= z->present,
                   "it needs room for %" PRId64 " new keys at index %" PRId64 " in a cache of %" PRId64, z->added,
                   start, z->present);
    *row = (fr_attention_row){fr_max(0, fr_min(length, z->present)), start, z->added,
                              p->alignment == FR_ALIGN_END ? length - z->queries : start + z->skipped, INT64_MAX};
    return NULL;
}

int64_t fr_attention_angle(const fr_attention_sizes *sizes, const fr_tensor *const *in, const fr_attention_row *row,
                           int64_t batch, int64_t query) {
    const fr_tensor *given = in[FR_ATTENTION_POSITIONS];
    // Padding that is not stored may stand beyond the tables.
    bool is_stored = query < row->added || !sizes->added;
    if (!given)
        return row->base + fr_min(row->first_query - sizes->skipped + query, is_stored ? INT64_MAX : row->last_query);
    // In a prompt, only the first position id is read, and every row counts up from it.
    if (sizes->is_prompt) return bounded(given, 0) + query;
    return bounded(given, (given->shape.dims[0] == 1 ? 0 : batch) * given->shape.dims[1] + query);
}

fr_status fr_attention_row_at(const fr_attention_parameters *parameters, const fr_attention_sizes *sizes,
                              const fr_tensor *const *in, int64_t batch, fr_attention_row *row) {
    FR_TRY(in[FR_ATTENTION_TOTAL] ? grouped_row(parameters, sizes, in, batch, row)
                                  : plain_row(parameters, sizes, in, batch, row));
    for (int64_t query = 0; in[FR_ATTENTION_COS] && query < all_queries(sizes); query++) {
        int64_t angle = fr_attention_angle(sizes, in, row, batch, query), rows = in[FR_ATTENTION_COS]->shape.dims[0];
        FR_CHECK_INPUT(angle >= 0 && angle < rows,
                       "position %" PRId64 " is out of range for rotary tables of %" PRId64 " rows", angle, rows);
    }
    return NULL;
}
