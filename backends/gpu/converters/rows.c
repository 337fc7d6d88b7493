#include "gpu/converters/rows.h"

#include "graph/element.h"

#define WARP 32
#define LEAST_TERMS_PER_LANE 4
#define MOST_TERMS_PER_LANE 64
#define MOST_TERMS_IN_TURN 256 // for one lane, since a longer serial sum loses accuracy
#define LEAST_NEIGHBOURS 16    // interleaved rows that a group reads at once, so that loads coalesce

static int lane_bits_for(const gpu_lowering *lowering, gpu_rows rows) {
    int64_t most = lowering->traits.group_size;
    if (!rows.are_contiguous) most /= fr_min(rows.count, LEAST_NEIGHBOURS);
    int bits = 0;
    for (int64_t lanes = 2; lanes <= most; lanes *= 2, bits++) {
        bool coalesces = rows.are_contiguous && lanes <= WARP && lanes <= rows.length;
        bool fills = rows.count * lanes <= lowering->traits.threads && lanes * LEAST_TERMS_PER_LANE <= rows.length;
        if (!coalesces && !fills && rows.length < lanes * MOST_TERMS_PER_LANE) break;
    }
    return bits;
}

gpu_expression *fr_gpu_rows_anchor(gpu_lowering *lowering, const char *label, ferrule_dtype dtype, int64_t count,
                                   gpu_rows rows, const char *code) {
    int lane_bits = lane_bits_for(lowering, rows), per_group = lowering->traits.group_size >> lane_bits;
    gpu_expression *anchor = fr_gpu_anchor(lowering, label, dtype, count, fr_ceil_div(rows.count, per_group), code);
    fr_gpu_int(anchor, "rows", rows.count);
    fr_gpu_int(anchor, "row_length", rows.length);
    fr_gpu_int(anchor, "lanes", 1 << lane_bits);
    fr_gpu_int(anchor, "per_group", per_group);
    fr_gpu_int(anchor, "lane_shift", rows.are_contiguous ? 0 : __builtin_ctz((unsigned)per_group));
    fr_gpu_int(anchor, "row_shift", rows.are_contiguous ? lane_bits : 0);
    anchor->flops = (double)rows.count * (double)rows.length;
    return anchor;
}

// How many pieces to cut each row into.
static int64_t pieces_for(const gpu_lowering *lowering, gpu_rows rows) {
    int64_t lanes = INT64_C(1) << lane_bits_for(lowering, rows);
    int64_t to_fill = fr_max(lowering->traits.threads / (rows.count * lanes), 1);
    int64_t for_accuracy = rows.length / (lanes * MOST_TERMS_IN_TURN);
    return fr_max(fr_min(to_fill, rows.length / (lanes * MOST_TERMS_PER_LANE)), for_accuracy);
}

bool fr_gpu_rows_are_too_long(const gpu_lowering *lowering, gpu_rows rows) {
    return pieces_for(lowering, rows) > 1;
}

static gpu_expression *neutral_of(gpu_lowering *lowering, fr_operation operation, ferrule_dtype dtype) {
    if (operation == FR_ADD || operation == FR_MUL || dtype == FERRULE_BOOL)
        return fr_gpu_fill(lowering, dtype, operation == FR_MUL || operation == FR_MIN, 1);
    if (fr_dtype_is_float(dtype)) return fr_gpu_fill(lowering, dtype, operation == FR_MIN ? INFINITY : -INFINITY, 1);
    bool is_signed = fr_dtype_is_signed(dtype);
    int64_t highest = (int64_t)(UINT64_MAX >> (64 - fr_dtype_bits(dtype) + is_signed));
    fr_tensor extreme = {.dtype = dtype, .data = &(int64_t){0}};
    fr_set_int(&extreme, 0, operation == FR_MIN ? highest : is_signed ? -highest - 1 : 0);
    return fr_gpu_scalar(lowering, &extreme, 1);
}

static gpu_expression *join_whole_rows(const char *label, fr_operation operation, gpu_expression *terms,
                                       gpu_rows rows) {
    static const char code[] = GPU_START_ROWS GPU_CODE(
        own = neutral(0);
        UNROLL_SOME for (int j = lane; j < end; j += lanes) {
            const T next = term(row, j);
            own = join(own, next);
        }
    ) GPU_JOIN_LANES(own, join) GPU_CODE(
        if (lane == 0 && row < rows) store(row););
    gpu_lowering *lowering = terms->lowering;
    gpu_expression *totals = fr_gpu_rows_anchor(lowering, label, terms->dtype, rows.count, rows, code);
    fr_gpu_define(totals, "join(a, b)",
                  fr_gpu_format(lowering, "((T)(%s))", fr_gpu_operation_code(operation, terms->dtype)));
    fr_gpu_operand(totals, "neutral", neutral_of(lowering, operation, terms->dtype));
    fr_gpu_operand(totals, "term", terms);
    return totals;
}

gpu_expression *fr_gpu_join_rows(const char *label, fr_operation operation, gpu_expression *terms, gpu_rows rows) {
    static const char code[] = GPU_CODE(
        const int whole_row = take(&row, rows), at = row * span + j;
        return at < row_length ? term(whole_row, at) : neutral(0););
    gpu_lowering *lowering = terms->lowering;
    int64_t pieces = pieces_for(lowering, rows);
    if (pieces < 2) return join_whole_rows(label, operation, terms, rows);
    gpu_rows cut = {pieces * rows.count, fr_ceil_div(rows.length, pieces), rows.are_contiguous};
    gpu_expression *cut_terms = fr_gpu_helper(lowering, terms->dtype, "row, j", code);
    fr_gpu_divisor(cut_terms, "rows", rows.count);
    fr_gpu_int(cut_terms, "span", cut.length);
    fr_gpu_int(cut_terms, "row_length", rows.length);
    fr_gpu_operand(cut_terms, "neutral", neutral_of(lowering, operation, terms->dtype));
    fr_gpu_operand(cut_terms, "term", terms);
    return fr_gpu_reduce(operation, join_whole_rows(label, operation, cut_terms, cut),
                         (fr_around){1, pieces, rows.count});
}

gpu_expression *fr_gpu_reduce(fr_operation operation, gpu_expression *x, fr_around around) {
    static const char code[] =
        GPU_CODE(
        const int within = take(&row, inner);
        return x((row * size + j) * inner.size + within););
    gpu_expression *terms = fr_gpu_helper(x->lowering, x->dtype, "row, j", code);
    fr_gpu_divisor(terms, "inner", around.inner);
    fr_gpu_int(terms, "size", around.size);
    fr_gpu_operand(terms, "x", fr_gpu_read_once(x));
    return fr_gpu_join_rows("reduction", operation, terms,
                            (gpu_rows){around.outer * around.inner, around.size, around.inner == 1});
}
