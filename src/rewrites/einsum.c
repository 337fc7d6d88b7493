// An Einsum of several operands becomes MatMuls, a pair of operands at a time. The transposing and summing round
// them is done by Einsums of one operand, which need not know the rank.
#include <ctype.h>
#include <string.h>

#include "graph/calibrated.h"
#include "rewrites/patterns.h"

#define MOST_OPERANDS 8
// The labels of an operand's axes: letters, with one '.' for an ellipsis.
#define TERM_SIZE (4 * FR_MAX_RANK + 2)

typedef struct term {
    char labels[TERM_SIZE];
} term;

typedef struct operand {
    term axes;
    fr_edge *edge;
    bool rank_is_unchecked;
} operand;

static bool has(const term *t, char label) {
    return strchr(t->labels, label) != NULL;
}

static int length(const term *t) {
    return (int)strlen(t->labels);
}

static void append(term *t, char label) {
    t->labels[length(t)] = label;
}

static term joined(bool ellipsis, const term *first, const term *second, const term *third) {
    term whole = {{ellipsis ? '.' : 0}};
    const term *parts[] = {first, second, third};
    for (int i = 0; i < 3; i++)
        for (const char *c = parts[i]->labels; *c; c++) append(&whole, *c);
    return whole;
}

// ---- The equation ----

static bool read_term(const char **cursor, term *t) {
    *t = (term){0};
    for (const char *c = *cursor; *c && *c != ',' && *c != '-'; *cursor = ++c) {
        if (*c == ' ') continue;
        bool is_ellipsis = strncmp(c, "...", 3) == 0 && !has(t, '.');
        if (length(t) == FR_MAX_RANK || !(is_ellipsis || (isascii(*c) && isalpha(*c)))) return false;
        append(t, *c);
        if (is_ellipsis) c += 2;
    }
    return true;
}

static int count_uses(const operand *operands, int count, char label) {
    int uses = 0;
    for (int i = 0; i < count; i++)
        for (const char *c = operands[i].axes.labels; *c; c++) uses += *c == label;
    return uses;
}

// False for a faulty equation, which is left for the operator to report, and for one that sums over an ellipsis.
static bool read_equation(const fr_node *node, operand *operands, term *output) {
    const char *cursor = ferrule_node_string(node, "equation", "");
    int count = node->input_count;
    for (int i = 0; i < count; i++) {
        operands[i].edge = node->inputs[i];
        if ((i > 0 && *cursor++ != ',') || !node->inputs[i] || !read_term(&cursor, &operands[i].axes)) return false;
        const fr_edge *edge = node->inputs[i];
        const term *axes = &operands[i].axes;
        operands[i].rank_is_unchecked = !has(axes, '.') && (!edge->weight || edge->shape.rank != length(axes));
    }
    bool ellipsis = count_uses(operands, count, '.') > 0;
    if (!*cursor) {
        *output = (term){{ellipsis ? '.' : 0}};
        for (int label = 'A'; label <= 'z' && length(output) <= FR_MAX_RANK; label++)
            if (count_uses(operands, count, label) == 1) append(output, label);
        return length(output) <= FR_MAX_RANK;
    }
    if (strncmp(cursor, "->", 2) != 0) return false;
    cursor += 2;
    if (!read_term(&cursor, output) || *cursor || has(output, '.') != ellipsis) return false;
    for (const char *c = output->labels; *c; c++)
        if (strchr(c + 1, *c) || count_uses(operands, count, *c) == 0) return false;
    return true;
}

// ---- Emitting ----

static char *spell(char *text, const term *t) {
    for (const char *c = t->labels; *c; c++)
        for (int i = 0; i < (*c == '.' ? 3 : 1); i++) *text++ = *c;
    return text;
}

// An operand of the wrong rank is an error when it runs.
static fr_edge *move_axes(fr_builder *builder, const operand *from, const term *to) {
    if (!has(to, '.') && length(to) == length(&from->axes)) {
        int64_t permutation[TERM_SIZE];
        for (int i = 0; i < length(to); i++)
            permutation[i] = strchr(from->axes.labels, to->labels[i]) - from->axes.labels;
        return fr_emit_transpose(builder, from->edge, permutation, (size_t)length(to));
    }
    char equation[2 * TERM_SIZE + 8] = {0}, *arrow = spell(equation, &from->axes);
    arrow[0] = '-';
    arrow[1] = '>';
    spell(arrow + 2, to);
    fr_with_string(builder, "equation", equation);
    return FR_EMIT(builder, OP_Einsum, from->edge);
}

static fr_edge *rearrange(fr_builder *builder, const operand *from, const term *to) {
    bool is_in_place = !from->rank_is_unchecked && strcmp(from->axes.labels, to->labels) == 0;
    return is_in_place ? from->edge : move_axes(builder, from, to);
}

// The sizes of `count` axes that have `after` more behind them.
static fr_edge *sizes_of(fr_builder *builder, fr_edge *edge, int count, int after) {
    return count ? fr_emit_dims(builder, edge, -(count + after), after ? -after : FR_TO_END)
                 : fr_emit_dims(builder, edge, 0, 0);
}

// Makes the last axes a matrix, from `rows` of them and then `columns`.
static fr_edge *as_matrices(fr_builder *b, fr_edge *edge, int rows, int columns) {
    if (rows == 1 && columns == 1) return edge;
    fr_edge *height = rows ? FR_EMIT(b, OP_ReduceProd, sizes_of(b, edge, rows, columns)) : FR_INTS(b, 1);
    fr_edge *width = columns ? FR_EMIT(b, OP_ReduceProd, sizes_of(b, edge, columns, 0)) : FR_INTS(b, 1);
    return FR_RESHAPE(b, edge, fr_emit_dims(b, edge, 0, rows + columns ? -(rows + columns) : FR_TO_END), height, width);
}

static bool is_constant_with_no_unit_axis(const fr_edge *edge) {
    for (int axis = 0; edge->weight && axis < edge->shape.rank; axis++)
        if (edge->shape.dims[axis] == 1) return false;
    return edge->weight != NULL;
}

// Multiplies [batch, M, K] by [batch, K, N], where each of these is a run of labels. `needed` has the labels that
// are used after this pair.
static operand contract(fr_builder *b, const operand *left, const operand *right, const term *needed) {
    term batch = {0}, rows = {0}, summed = {0}, columns = {0}, seen = {"."};
    for (int side = 0; side < 2; side++) {
        for (const char *c = (side ? right : left)->axes.labels; *c; c++) {
            if (has(&seen, *c)) continue;
            append(&seen, *c);
            if (side == 0 && has(&right->axes, *c))
                append(has(needed, *c) ? &batch : &summed, *c);
            else if (has(needed, *c))
                append(side ? &columns : &rows, *c);
        }
    }
    term left_axes = joined(has(&left->axes, '.'), &batch, &rows, &summed);
    term right_axes = joined(has(&right->axes, '.'), &batch, &summed, &columns);
    fr_edge *x = rearrange(b, left, &left_axes), *y = rearrange(b, right, &right_axes);
    int m = length(&rows), k = length(&summed), n = length(&columns);
    if (k > 0) { // an axis that is summed over may be broadcast, which MatMul would not do
        x = FR_EMIT(b, OP_Expand, x, sizes_of(b, y, k, n));
        int64_t ones[TERM_SIZE];
        for (int i = 0; i < n; i++) ones[i] = 1;
        fr_edge *sizes = FR_CONCAT(b, 0, sizes_of(b, x, k, 0), fr_emit_ints(b, ones, (size_t)n));
        if (!is_constant_with_no_unit_axis(right->edge)) y = FR_EMIT(b, OP_Expand, y, sizes);
    }
    fr_edge *matrices = as_matrices(b, x, m, k);
    const fr_calibration *calibration = left->edge ? left->edge->calibration : NULL;
    if (calibration && calibration->axis == -1 && k == 1 &&
        left->axes.labels[length(&left->axes) - 1] == summed.labels[0])
        fr_edge_inherit_calibration(matrices, calibration);
    // With nothing to sum, and one row or one column, each matrix would be too thin to be worth a MatMul.
    fr_edge *product = FR_EMIT(b, k == 0 && (m == 0 || n == 0) ? OP_Mul : OP_MatMul, matrices, as_matrices(b, y, k, n));
    if (m != 1 || n != 1) {
        fr_edge *leading = fr_emit_dims(b, product, 0, -2), *heights = sizes_of(b, x, m, k);
        product = FR_RESHAPE(b, product, leading, heights, sizes_of(b, y, n, 0));
    }
    return (operand){joined(has(&left->axes, '.') || has(&right->axes, '.'), &batch, &rows, &columns), product};
}

static bool rewrite(fr_builder *builder, fr_node *node) {
    int count = node->input_count;
    operand operands[MOST_OPERANDS];
    term output, all = {0};
    if (count < 2 || count > MOST_OPERANDS || !read_equation(node, operands, &output)) return false;
    for (int label = 'A'; label <= 'z'; label++) {
        if (length(&all) == FR_MAX_RANK - 2) return false; // leaves room for the axes that a MatMul adds
        if (count_uses(operands, count, label)) append(&all, label);
    }
    operand result = operands[0];
    for (int i = 1; i < count && !builder->status; i++) {
        term needed = {0};
        for (const char *c = all.labels; *c; c++)
            if (has(&output, *c) || count_uses(operands + i + 1, count - i - 1, *c)) append(&needed, *c);
        // Weights are packed when they are on the right.
        result = result.edge->weight ? contract(builder, &operands[i], &result, &needed)
                                     : contract(builder, &result, &operands[i], &needed);
    }
    fr_emit_result(builder, node, 0, rearrange(builder, &result, &output));
    return true;
}

bool fr_rewrite_einsum(fr_builder *builder, fr_node *node) {
    return fr_node_is(node, OP_Einsum) && node->outputs[0]->type.dtype == FERRULE_FLOAT32 && rewrite(builder, node);
}

bool fr_rewrite_typed_einsum(fr_builder *builder, fr_node *node) {
    if (!fr_node_is(node, OP_Einsum)) return false;
    ferrule_dtype dtype = node->outputs[0]->type.dtype;
    return (dtype == FERRULE_FLOAT64 || fr_dtype_is_integer(dtype)) && rewrite(builder, node);
}
