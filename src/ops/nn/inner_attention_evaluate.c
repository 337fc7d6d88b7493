// ferrule.Attention in plain loops, one query at a time, so that its memory is linear in the length.
#include <math.h>
#include <string.h>

#include "graph/element.h"
#include "ops/nn/checks.h"
#include "ops/nn/inner_attention_rules.h"
#include "ops/nn/reals.h"

typedef struct evaluation {
    const fr_call *call;
    fr_attention_parameters p;
    fr_attention_sizes z;
    const fr_tensor *in[FR_ATTENTION_INPUTS];
    int64_t batch; // the row in hand
    fr_attention_row row;
    int64_t room;             // the positions of `cache`: T, or more if some are to be dropped
    double *cache[2];         // the keys [T, D] and values [T, E] of one head
    double *query, *scores;   // [D], [T]
    double *result, *rounded; // [E], and room for a key or a value in any type
} evaluation;

// Sums with a mask must overflow, and swallow small terms, as they do in the type that the graph computes in.
static double as_computed(const evaluation *e, double x) {
    return e->in[FR_ATTENTION_Q]->dtype == FERRULE_FLOAT64 ? x : (double)(float)x;
}

// ---- Queries and new keys ----

static void normalise(double *x, int64_t size, const fr_tensor *weight, double epsilon) {
    double squares = 0;
    for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
    double factor = 1 / sqrt(squares / (double)size + epsilon);
    for (int64_t i = 0; i < size; i++) x[i] *= factor * fr_get_real(weight, i);
}

static void rotate(const evaluation *e, double *x, int64_t index) {
    int64_t half = e->z.rotated / 2, first = fr_attention_angle(&e->z, e->in, &e->row, e->batch, index) * half;
    for (int64_t i = 0; i < half; i++) {
        double cosine = fr_get_real(e->in[FR_ATTENTION_COS], first + i);
        double sine = fr_get_real(e->in[FR_ATTENTION_SIN], first + i);
        double *re = &x[e->p.interleaved ? 2 * i : i], *im = re + (e->p.interleaved ? 1 : half), old = *re;
        *re = old * cosine - *im * sine;
        *im = old * sine + *im * cosine;
    }
}

// Where a head's vector starts in a tensor that has three or four axes.
static int64_t offset_in(const fr_shape *shape, int64_t batch, int64_t head, int64_t index, int64_t size) {
    if (shape->rank == 3) return (batch * shape->dims[1] + index) * shape->dims[2] + head * size;
    return ((batch * shape->dims[1] + head) * shape->dims[2] + index) * size;
}

static void load_vector(const evaluation *e, int which, int64_t head, int64_t index, double *x) {
    fr_attention_operand from = fr_attention_operand_of(&e->p, &e->z, which);
    const fr_tensor *tensor = e->in[from.input];
    fr_load_reals(tensor, offset_in(&tensor->shape, e->batch, from.first_head + head, index, from.size), 1, from.size,
                  x);
    if (which == FR_ATTENTION_V) return;
    bool is_query = which == FR_ATTENTION_Q;
    const fr_tensor *weight = e->in[is_query ? FR_ATTENTION_Q_NORM : FR_ATTENTION_K_NORM];
    if (weight) normalise(x, from.size, weight, is_query ? e->p.q_epsilon : e->p.k_epsilon);
    if (e->z.rotated) rotate(e, x, is_query ? e->z.skipped + index : index);
}

// Makes one head's present, of keys (0) or values (1), and stores it if it is asked for.
static void update_cache(const evaluation *e, int part, int64_t head) {
    fr_attention_operand added = fr_attention_operand_of(&e->p, &e->z, FR_ATTENTION_K + part);
    const fr_tensor *past = e->in[FR_ATTENTION_PAST_K + part];
    int64_t size = added.size, index = e->batch * e->z.key_heads + head;
    int64_t kept = e->in[FR_ATTENTION_TOTAL] ? e->row.write_at : e->z.past;
    double *cache = e->cache[part];
    if (past) fr_load_reals(past, (e->z.shares_past ? head : index) * e->z.past * size, 1, kept * size, cache);
    memset(cache + kept * size, 0, (size_t)((e->room - kept) * size) * sizeof *cache);
    fr_tensor rounded = {(past ? past : e->in[added.input])->dtype, FR_SHAPE(size), e->rounded};
    for (int64_t i = 0; i < e->row.added; i++) {
        double *x = cache + (e->row.write_at + i) * size;
        load_vector(e, FR_ATTENTION_K + part, head, i, x);
        fr_store_reals(&rounded, 0, size, x);
        fr_load_reals(&rounded, 0, 1, size, x);
    }
    const fr_tensor *present = fr_call_output(e->call, FR_ATTENTION_PRESENT_K + part);
    if (present)
        fr_store_reals(present, index * e->z.present * size, e->z.present * size, cache + e->row.dropped * size);
}

// ---- Scores ----

// An element of MASK or BIAS, or `beyond` past the end of a ragged one.
static double mask_at(const evaluation *e, const fr_tensor *mask, const int64_t place[4], double beyond) {
    const fr_shape *shape = &mask->shape;
    if (e->p.ragged_masks && place[3] >= shape->dims[shape->rank - 1]) return beyond;
    int64_t offset = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis], skipped = axis == shape->rank - 2 ? size - e->z.queries : 0;
        offset = offset * size + (size == 1 ? 0 : skipped + place[4 - shape->rank + axis]);
    }
    return fr_get_real(mask, offset);
}

static bool is_flagged(const evaluation *e, const int64_t place[4]) {
    const fr_tensor *mask = e->in[FR_ATTENTION_MASK], *padding = e->in[FR_ATTENTION_PADDING];
    if (mask && mask->dtype == FERRULE_BOOL && mask_at(e, mask, place, 0) == 0) return true;
    return padding && !fr_get_int(padding, place[0] % padding->shape.dims[0] * padding->shape.dims[1] + place[3]);
}

// Applies BIAS, the fill and MASK to the score of [batch, head, query, key].
static double adjusted(const evaluation *e, double score, const int64_t place[4], bool is_misplaced) {
    const fr_tensor *bias = e->in[FR_ATTENTION_BIAS], *mask = e->in[FR_ATTENTION_MASK];
    if (bias) score = as_computed(e, score + mask_at(e, bias, place, 0));
    bool flagged = is_flagged(e, place);
    if (flagged || is_misplaced) {
        fr_attention_fill fill = e->p.fills[!flagged ? FR_BY_POSITION : is_misplaced ? FR_BY_BOTH : FR_BY_FLAG];
        score = fill.replaces ? fill.value : as_computed(e, score + fill.value);
    }
    if (!mask || mask->dtype == FERRULE_BOOL) return score;
    return as_computed(e, score + mask_at(e, mask, place, -INFINITY));
}

// Fills `scores`, and returns whether the masks alone make all of them -infinity.
static bool find_scores(const evaluation *e, int64_t head, int64_t query) {
    int64_t from, to;
    bool is_masked = true;
    fr_attention_visible(&e->p, &e->z, &e->row, query, &from, &to);
    for (int64_t key = 0; key < e->row.length; key++) {
        const int64_t place[] = {e->batch, head, query, key};
        bool is_misplaced = key < from || key >= to;
        double score = 0;
        for (int64_t i = 0; i < e->z.size; i++) score += e->query[i] * e->cache[0][key * e->z.size + i];
        score = as_computed(e, as_computed(e, score) * e->z.scale);
        if (e->p.softcap > 0) score = tanh(score / e->p.softcap) * e->p.softcap;
        e->scores[key] = adjusted(e, score, place, is_misplaced);
        is_masked = is_masked && adjusted(e, 0, place, is_misplaced) == -INFINITY;
    }
    return is_masked;
}

static void weigh_values(const evaluation *e, int64_t head) {
    const fr_tensor *sinks = e->in[FR_ATTENTION_SINKS];
    double sink = sinks ? fr_get_real(sinks, head % fr_shape_count(&sinks->shape)) : -INFINITY, most = sink;
    for (int64_t key = 0; key < e->row.length; key++) most = fmax(most, e->scores[key]);
    double sum = exp(sink - most);
    for (int64_t key = 0; key < e->row.length; key++) sum += e->scores[key] = exp(e->scores[key] - most);
    for (int64_t key = 0; key < e->row.length; key++) {
        double weight = as_computed(e, e->scores[key] / sum);
        if (isnan(weight) && e->p.masked_rows == FR_NAN_WEIGHTS_ZERO) weight = 0;
        for (int64_t i = 0; i < e->z.value_size; i++) e->result[i] += weight * e->cache[1][key * e->z.value_size + i];
    }
}

static void attend(const evaluation *e, const fr_tensor *y, int64_t head) {
    for (int64_t query = 0; query < e->z.queries; query++) {
        load_vector(e, FR_ATTENTION_Q, head, query, e->query);
        memset(e->result, 0, (size_t)e->z.value_size * sizeof *e->result);
        if (!find_scores(e, head, query) || e->p.masked_rows != FR_MASKED_ROWS_ZERO) weigh_values(e, head);
        fr_store_reals(y, offset_in(&y->shape, e->batch, head, query, e->z.value_size), e->z.value_size, e->result);
    }
}

fr_status fr_inner_attention_evaluate(fr_call *call) {
    evaluation e = {call, fr_attention_parameters_of(call->node)};
    const fr_attention_sizes *z = &e.z;
    fr_attention_inputs_of(call, e.in);
    FR_TRY(fr_attention_measure(&e.p, e.in, &e.z));
    int64_t widest = fr_max(z->size, z->value_size), group = z->heads / z->key_heads;
    e.room = e.p.evicts ? 2 * z->present + z->added : z->present;
    FR_TRY(fr_shape_check(&FR_SHAPE(e.room, widest)));
    FR_NEED((e.cache[0] = fr_zeros(call, e.room * z->size)) && (e.cache[1] = fr_zeros(call, e.room * z->value_size)) &&
            (e.query = fr_zeros(call, z->size)) && (e.scores = fr_zeros(call, e.room)) &&
            (e.result = fr_zeros(call, z->value_size)) && (e.rounded = fr_zeros(call, widest)));
    const fr_tensor *y = fr_call_output(call, FR_ATTENTION_Y);
    for (; e.batch < z->batch; e.batch++) {
        FR_TRY(fr_attention_row_at(&e.p, z, e.in, e.batch, &e.row));
        for (int64_t head = 0; head < z->key_heads; head++) {
            for (int part = 0; part < 2; part++) update_cache(&e, part, head);
            for (int64_t i = 0; y && i < group; i++) attend(&e, y, head * group + i);
        }
    }
    return NULL;
}
