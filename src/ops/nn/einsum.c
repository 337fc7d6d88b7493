#include "ops/nn/einsum.h"

#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"

enum { LETTERS = 52 };

#define BIT(label) (UINT64_C(1) << (label))

// A term as it is written.
typedef struct spelling {
    int count, ellipsis; // the letters, and how many come before the ellipsis (-1 if there is none)
    uint8_t letters[FR_MAX_RANK];
} spelling;

// Reads up to a comma, an arrow or the end.
static fr_status read_term(const char **cursor, spelling *term) {
    *term = (spelling){.ellipsis = -1};
    const char *c = *cursor;
    for (; *c && *c != ',' && *c != '-'; c++) {
        if (*c == ' ') continue;
        if (term->ellipsis < 0 && strncmp(c, "...", 3) == 0) {
            term->ellipsis = term->count;
            c += 2;
            continue;
        }
        bool upper = *c >= 'A' && *c <= 'Z', lower = *c >= 'a' && *c <= 'z';
        FR_CHECK_MODEL(upper || lower, "a term may hold only letters and one ellipsis");
        FR_CHECK_MODEL(term->count < FR_MAX_RANK, "a term has more than %d axes", FR_MAX_RANK);
        term->letters[term->count++] = upper ? *c - 'A' : *c - 'a' + LETTERS / 2;
    }
    *cursor = c;
    return NULL;
}

static fr_status label_axes(const spelling *written, int dots, fr_einsum_term *term) {
    FR_CHECK_INPUT(written->count + dots <= FR_MAX_RANK, "the output has more than %d axes", FR_MAX_RANK);
    for (int i = 0; i <= written->count; i++) {
        for (int dot = dots - 1; i == written->ellipsis && dot >= 0; dot--) term->labels[term->rank++] = LETTERS + dot;
        if (i < written->count) term->labels[term->rank++] = written->letters[i];
    }
    return NULL;
}

static void set_strides(fr_einsum_term *term, const fr_shape *shape) {
    int64_t strides[FR_MAX_RANK];
    fr_shape_strides(shape, strides);
    for (int axis = 0; axis < term->rank; axis++) {
        if (shape->dims[axis] == 1) continue;
        term->varying |= BIT(term->labels[axis]);
        term->strides[term->labels[axis]] += strides[axis];
    }
}

static fr_status bind_operand(const spelling *written, const fr_shape *shape, fr_einsum_term *term, int64_t *sizes) {
    int dots = shape->rank - written->count;
    FR_CHECK_INPUT(dots == 0 || (dots > 0 && written->ellipsis >= 0), "a term of %d letters does not fit shape %s",
                   written->count, fr_shape_text(shape).chars);
    FR_TRY(label_axes(written, dots, term));
    for (int axis = 0; axis < term->rank; axis++) {
        int64_t *size = &sizes[term->labels[axis]], given = shape->dims[axis];
        FR_CHECK_INPUT(*size == 1 || given == 1 || given == *size, "axis %d of shape %s should have size %" PRId64,
                       axis, fr_shape_text(shape).chars, *size);
        if (given != 1) *size = given;
    }
    set_strides(term, shape);
    return NULL;
}

static fr_shape output_shape(const fr_einsum *e) {
    fr_shape shape = {e->output.rank};
    for (int axis = 0; axis < shape.rank; axis++) shape.dims[axis] = e->sizes[e->output.labels[axis]];
    return shape;
}

// `uses` counts each letter among the operands. Without an arrow, the output has those that are used once.
static fr_status read_output(const char *cursor, const int *uses, spelling *written) {
    *written = (spelling){0};
    for (int letter = 0; !*cursor && letter < LETTERS; letter++) {
        if (uses[letter] != 1) continue;
        FR_CHECK_MODEL(written->count < FR_MAX_RANK, "the output has more than %d axes", FR_MAX_RANK);
        written->letters[written->count++] = letter;
    }
    if (!*cursor) return NULL;
    FR_CHECK_MODEL(strncmp(cursor, "->", 2) == 0, "it needs one term for each input");
    cursor += 2;
    FR_TRY(read_term(&cursor, written));
    FR_CHECK_MODEL(!*cursor, "it has more than one output");
    uint64_t seen = 0;
    for (int i = 0; i < written->count; i++) {
        int letter = written->letters[i];
        FR_CHECK_MODEL(uses[letter] && !(seen & BIT(letter)), "the output repeats a letter, or has a new one");
        seen |= BIT(letter);
    }
    return NULL;
}

static fr_status parse(const fr_call *call, const char *cursor, fr_einsum *e) {
    int uses[LETTERS] = {0}, dots = 0;
    spelling written;
    for (int i = 0; i < e->operand_count; i++) {
        if (i > 0) FR_CHECK_MODEL(*cursor++ == ',', "it needs one term for each input");
        FR_TRY(read_term(&cursor, &written));
        FR_TRY(bind_operand(&written, &call->in[i]->shape, &e->operands[i], e->sizes));
        for (int j = 0; j < written.count; j++) uses[written.letters[j]]++;
        dots = (int)fr_max(dots, e->operands[i].rank - written.count);
    }
    FR_TRY(read_output(cursor, uses, &written));
    FR_TRY(label_axes(&written, written.ellipsis < 0 ? 0 : dots, &e->output));
    fr_shape shape = output_shape(e);
    FR_TRY(fr_shape_check(&shape));
    set_strides(&e->output, &shape);
    return NULL;
}

fr_status fr_einsum_of(const fr_call *call, fr_einsum *einsum) {
    const char *equation = ferrule_node_string(call->node, "equation", "");
    *einsum = (fr_einsum){.operand_count = call->node->input_count};
    FR_CHECK_SUPPORT(einsum->operand_count <= FR_EINSUM_OPERANDS, "it has more than %d inputs", FR_EINSUM_OPERANDS);
    for (int label = 0; label < FR_EINSUM_LABELS; label++) einsum->sizes[label] = 1;
    return fr_context(parse(call, equation, einsum), "equation \"%s\"", equation);
}

static fr_status einsum_shapes(fr_call *call) {
    fr_einsum e;
    FR_TRY(fr_einsum_of(call, &e));
    call->out[0].shape = output_shape(&e);
    return NULL;
}

static double volume_of(const fr_einsum *e, uint64_t labels) {
    double volume = 1;
    for (int label = 0; label < FR_EINSUM_LABELS; label++) volume *= labels & BIT(label) ? (double)e->sizes[label] : 1;
    return volume;
}

// The labels that operands from `first` on, or the output, vary along.
static uint64_t labels_from(const fr_einsum *e, int first) {
    uint64_t labels = e->output.varying;
    for (int i = first; i < e->operand_count; i++) labels |= e->operands[i].varying;
    return labels;
}

// Steps through every value of `labels`, moving each term's offset along. False after the last.
static bool next_values(const fr_einsum *e, uint64_t labels, int64_t *index, const fr_einsum_term *terms, int count,
                        int64_t *offsets) {
    for (; labels; labels &= labels - 1) {
        int label = __builtin_ctzll(labels);
        int64_t step = index[label] + 1 < e->sizes[label] ? 1 : -index[label];
        index[label] += step;
        for (int i = 0; i < count; i++) offsets[i] += step * terms[i].strides[label];
        if (step > 0) return true;
    }
    return false;
}

// The integer form, which is exact and wraps on overflow.
static void sum_integers(const fr_call *call, const fr_einsum *e) {
    int count = e->operand_count;
    fr_einsum_term terms[FR_EINSUM_OPERANDS + 1];
    memcpy(terms, e->operands, sizeof e->operands);
    terms[count] = e->output;
    int64_t index[FR_EINSUM_LABELS] = {0}, offsets[FR_EINSUM_OPERANDS + 1] = {0};
    uint64_t labels = labels_from(e, 0);
    do {
        uint64_t product = 1, sum = (uint64_t)fr_get_int(&call->out[0], offsets[count]);
        for (int i = 0; i < count; i++) product *= (uint64_t)fr_get_int(call->in[i], offsets[i]);
        fr_set_int(&call->out[0], offsets[count], (int64_t)(sum + product));
    } while (next_values(e, labels, index, terms, count + 1, offsets));
}

// A dense term whose axes are three groups of labels, the first outermost.
static fr_einsum_term dense_term(const fr_einsum *e, uint64_t outer, uint64_t middle, uint64_t inner) {
    fr_einsum_term term = {.varying = outer | middle | inner};
    const uint64_t groups[] = {inner, middle, outer};
    int64_t stride = 1;
    for (size_t group = 0; group < FR_COUNT_OF(groups); group++) {
        for (int label = 0; label < FR_EINSUM_LABELS; label++) {
            if (!(groups[group] & BIT(label))) continue;
            term.strides[label] = stride;
            stride *= e->sizes[label];
        }
    }
    return term;
}

// Copies values into another layout, summing over the labels that it lacks. Passes NULL through.
static double *rearrange(const fr_call *call, const fr_einsum *e, const double *values, const fr_einsum_term *from,
                         fr_einsum_term to) {
    double *result = values ? fr_zeros(call, (int64_t)volume_of(e, to.varying)) : NULL;
    if (!result) return NULL;
    fr_einsum_term terms[] = {*from, to};
    int64_t index[FR_EINSUM_LABELS] = {0}, offsets[2] = {0};
    do result[offsets[1]] += values[offsets[0]];
    while (next_values(e, from->varying, index, terms, 2, offsets));
    return result;
}

// Contracts `term` and its values with one more operand, as a batched matmul, and replaces them with the result.
static fr_status contract(const fr_call *call, const fr_einsum *e, int operand, fr_einsum_term *term, double **values) {
    const fr_einsum_term *other = &e->operands[operand];
    uint64_t needed = labels_from(e, operand + 1), shared = term->varying & other->varying;
    uint64_t batch = shared & needed, summed = shared & ~needed;
    uint64_t rows = term->varying & ~shared & needed, columns = other->varying & ~shared & needed;
    if (volume_of(e, batch | rows | columns) > (double)FR_MAX_ELEMENTS)
        return fr_error(FERRULE_LIMIT_EXCEEDED, "a partial product is too large");
    int64_t count = (int64_t)volume_of(e, batch), m = (int64_t)volume_of(e, rows);
    int64_t k = (int64_t)volume_of(e, summed), n = (int64_t)volume_of(e, columns);
    double *a = rearrange(call, e, *values, term, dense_term(e, batch, rows, summed));
    double *b = rearrange(call, e, fr_reals(call, call->in[operand]), other, dense_term(e, batch, summed, columns));
    double *c = *values = fr_zeros(call, count * m * n);
    FR_NEED(a && b && c);
    fr_tensor right = {.dtype = FERRULE_FLOAT64, .data = b};
    for (int64_t i = 0; i < count; i++)
        fr_multiply_add(a + i * m * k, m, &(fr_matrix){&right, i * k * n, k, n, n, 1}, c + i * m * n);
    *term = dense_term(e, batch, rows, columns);
    return NULL;
}

static fr_status einsum_evaluate(fr_call *call) {
    fr_einsum e;
    FR_TRY(fr_einsum_of(call, &e));
    memset(call->out[0].data, 0, fr_tensor_bytes(&call->out[0]));
    for (int label = 0; label < FR_EINSUM_LABELS; label++)
        if (e.sizes[label] == 0) return NULL;
    if (fr_dtype_is_integer(call->in[0]->dtype)) {
        sum_integers(call, &e);
        return NULL;
    }
    fr_einsum_term term = e.operands[0];
    double *values = fr_reals(call, call->in[0]);
    for (int i = 1; i < e.operand_count; i++) FR_TRY(contract(call, &e, i, &term, &values));
    FR_NEED(values = rearrange(call, &e, values, &term, e.output));
    fr_output_reals(call, 0, values);
    return NULL;
}

static double einsum_flops(const fr_call *call) {
    fr_einsum e;
    fr_status status = fr_einsum_of(call, &e);
    ferrule_status_free(status);
    if (status) return 0;
    uint64_t labels = e.operands[0].varying;
    double flops = e.operand_count == 1 ? volume_of(&e, labels) : 0;
    for (int i = 1; i < e.operand_count; i++) {
        labels |= e.operands[i].varying;
        flops += 2 * volume_of(&e, labels);
        labels &= labels_from(&e, i + 1);
    }
    return flops;
}

FR_OPERATOR(Einsum, 12, FR_INPUTS(1, FR_ANY_COUNT), .types = fr_types_all_numbers, .shapes = einsum_shapes,
            .evaluate = einsum_evaluate, .flops = einsum_flops, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"equation", ATTR_STRING}));
