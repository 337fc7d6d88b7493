// The other operators, in float32 and in other element types.
#include "examples.h"

static fr_edge *functions(fr_builder *b, fr_edge *x) {
    static const fr_opcode ops[] = {OP_Exp,      OP_Log,  OP_Sin, OP_Cos,   OP_Erf,   OP_Tanh, OP_Sigmoid,
                                    OP_Softplus, OP_Mish, OP_Elu, OP_Floor, OP_Round, OP_Sqrt};
    fr_edge *wide = FR_EMIT(b, OP_Mul, x, number(b, 5)), *size = FR_EMIT(b, OP_Abs, wide), *all[FR_COUNT_OF(ops)];
    for (size_t i = 0; i < FR_COUNT_OF(ops); i++)
        all[i] = FR_EMIT(b, ops[i], ops[i] == OP_Log || ops[i] == OP_Sqrt ? size : wide);
    all[0] = FR_EMIT(b, OP_Mul, all[0], number(b, 0.01));
    fr_with_int(b, "axis", 0);
    return fr_emit_edge(b, OP_Concat, all, FR_COUNT_OF(all));
}

static fr_edge *double_functions(fr_builder *b, fr_edge *x) {
    fr_edge *wide = cast(b, x, FERRULE_FLOAT64), *angle = FR_EMIT(b, OP_Asin, FR_EMIT(b, OP_Sin, wide));
    fr_edge *power = FR_EMIT(b, OP_Pow, FR_EMIT(b, OP_Cosh, angle), FR_EMIT(b, OP_Erf, wide));
    return FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Log, power), FR_EMIT(b, OP_Round, wide));
}

static fr_edge *narrow_integers(fr_builder *b, fr_edge *x) {
    fr_edge *words = cast(b, FR_EMIT(b, OP_Mul, x, number(b, 1e6)), FERRULE_INT16),
            *bytes = cast(b, words, FERRULE_INT8);
    fr_edge *rest = FR_EMIT(b, OP_Mod, words, cast(b, bytes, FERRULE_INT16));
    return FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Less, rest, words), rest, FR_EMIT(b, OP_Mul, words, words));
}

// The logarithm of a negative number is NaN, which both operators keep.
static fr_edge *not_numbers(fr_builder *b, fr_edge *x) {
    fr_edge *logarithm = FR_EMIT(b, OP_Log, x);
    return FR_EMIT(b, OP_IsNaN, FR_EMIT(b, OP_Relu, FR_EMIT(b, OP_Max, logarithm, x)));
}

static fr_edge *casts(fr_builder *b, fr_edge *x) {
    fr_edge *halves = cast(b, FR_EMIT(b, OP_Mul, x, number(b, 3000)), FERRULE_FLOAT16);
    fr_edge *whole = cast(b, halves, FERRULE_INT64);
    return cast(b, FR_EMIT(b, OP_Mul, whole, whole), FERRULE_INT8);
}

static fr_edge *max_pool(fr_builder *b, fr_edge *x) {
    WITH_INTS(b, "kernel_shape", 3, 3);
    WITH_INTS(b, "strides", 2, 2);
    return FR_EMIT(b, OP_MaxPool, x);
}

static fr_edge *byte_pool(fr_builder *b, fr_edge *x) {
    fr_edge *scale = number(b, 0.01), *zero = fr_emit_scalar(b, FERRULE_INT8, 3);
    return FR_EMIT(b, OP_DequantizeLinear, max_pool(b, FR_EMIT(b, OP_QuantizeLinear, x, scale, zero)), scale, zero);
}

static fr_edge *pools(fr_builder *b, fr_edge *x) {
    fr_edge *image = pointwise(b, max_pool(b, x));
    WITH_INTS(b, "kernel_shape", 2, 3);
    return FR_EMIT(b, OP_AveragePool, image);
}

static fr_edge *softmax(fr_builder *b, fr_edge *x) {
    fr_edge *rows = FR_EMIT(b, OP_LogSoftmax, x);
    fr_with_int(b, "axis", 1);
    return FR_EMIT(b, OP_Softmax, rows);
}

static fr_edge *norms(fr_builder *b, fr_edge *x) {
    fr_edge *rows = FR_EMIT(b, OP_LayerNormalization, x, WEIGHT(b, SIDE), WEIGHT(b, SIDE));
    return FR_EMIT(b, OP_InstanceNormalization, pointwise(b, rows), WEIGHT(b, CHANNELS), WEIGHT(b, CHANNELS));
}

static fr_edge *reductions(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_ReduceL2, FR_EMIT(b, OP_ReduceMax, x, FR_INTS(b, 3)), FR_INTS(b, 1));
}

static fr_edge *arg_extremes(fr_builder *b, fr_edge *x) {
    fr_edge *down = FR_EMIT(b, OP_ArgMin, x);
    fr_with_int(b, "axis", 3);
    fr_edge *across = FR_EMIT(b, OP_ArgMax, x);
    return FR_EMIT(b, OP_Add, down, across);
}

static fr_edge *resize(fr_builder *b, fr_edge *x) {
    fr_with_string(b, "mode", "linear");
    return FR_EMIT(b, OP_Resize, x, NULL, NULL, FR_INTS(b, 2, CHANNELS, 30, 11));
}

static fr_edge *byte_resize(fr_builder *b, fr_edge *x) {
    // With these sizes every weight is a power of 2 or the sum of two, so both backends round the same number.
    fr_edge *bytes = cast(b, FR_EMIT(b, OP_Mul, x, number(b, 127)), FERRULE_INT8);
    fr_with_string(b, "mode", "linear");
    return FR_EMIT(b, OP_Resize, bytes, NULL, NULL, FR_INTS(b, 2, CHANNELS, 2 * SIDE, 2 * SIDE));
}

static fr_edge *norm_pool(fr_builder *b, fr_edge *x) {
    WITH_INTS(b, "kernel_shape", 3, 2);
    WITH_INTS(b, "pads", 1, 0, 1, 1);
    return FR_EMIT(b, OP_LpPool, x);
}

static fr_edge *grid_samples(fr_builder *b, fr_edge *x) {
    fr_edge *grid = FR_EMIT(b, OP_AffineGrid, WEIGHT(b, 2, 2, 3), FR_INTS(b, 2, CHANNELS, 13, 17));
    fr_edge *blended = FR_EMIT(b, OP_GridSample, x, grid);
    fr_edge *planes = FR_EMIT(b, OP_Slice, blended, FR_INTS(b, 0), FR_INTS(b, 3), FR_INTS(b, 1));
    fr_with_string(b, "mode", "cubic");
    fr_with_string(b, "padding_mode", "reflection");
    return FR_EMIT(b, OP_GridSample, planes, grid);
}

static fr_edge *deformable(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_DeformConv, x, WEIGHT(b, 21, CHANNELS, 2, 2), WEIGHT(b, 2, 8, SIDE - 1, SIDE - 1));
}

static fr_edge *regions(fr_builder *b, fr_edge *x) {
    fr_edge *boxes = FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_Abs, WEIGHT(b, 5, 4)), number(b, SIDE));
    fr_edge *images = FR_INTS(b, 0, 1, 1, 0, 1);
    fr_with_int(b, "output_height", 3);
    fr_with_int(b, "output_width", 4);
    fr_with_int(b, "sampling_ratio", 2);
    return FR_EMIT(b, OP_RoiAlign, x, boxes, images);
}

static fr_edge *folded(fr_builder *b, fr_edge *x) {
    fr_edge *columns = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, 2, CHANNELS, -1));
    return FR_EMIT(b, OP_Col2Im, columns, FR_INTS(b, SIDE, SIDE + 4), FR_INTS(b, 1, 5));
}

static fr_edge *integers(fr_builder *b, fr_edge *x, ferrule_dtype dtype) {
    return cast(b, FR_EMIT(b, OP_Mul, x, number(b, 127)), dtype);
}

static fr_edge *typed_reductions(fr_builder *b, fr_edge *x) {
    fr_edge *greatest = FR_EMIT(b, OP_ReduceMax, integers(b, x, FERRULE_INT8), FR_INTS(b, 3));
    fr_edge *sums = FR_EMIT(b, OP_ReduceSum, integers(b, x, FERRULE_INT64), FR_INTS(b, 2));
    return FR_EMIT(b, OP_Add, cast(b, greatest, FERRULE_INT64), sums);
}

static fr_edge *double_softmax(fr_builder *b, fr_edge *x) {
    return softmax(b, cast(b, x, FERRULE_FLOAT64));
}

static fr_edge *running_sums(fr_builder *b, fr_edge *x) {
    fr_edge *across = FR_EMIT(b, OP_CumSum, integers(b, x, FERRULE_INT32), fr_emit_scalar(b, FERRULE_INT64, 3));
    return FR_EMIT(b, OP_CumSum, across, fr_emit_scalar(b, FERRULE_INT64, 1));
}

static fr_edge *top_places(fr_builder *b, fr_edge *x) {
    fr_edge *inputs[] = {FR_EMIT(b, OP_Reshape, x, FR_INTS(b, 2 * CHANNELS, -1)), FR_INTS(b, 7)};
    fr_node *node = fr_emit_node(b, OP_TopK, inputs, 2, 2);
    require(b->status);
    return node->outputs[1];
}

static fr_edge *double_product(fr_builder *b, fr_edge *x) {
    return batched(b, cast(b, x, FERRULE_FLOAT64));
}

static fr_edge *integer_products(fr_builder *b, fr_edge *x) {
    return batched(b, cast(b, batched(b, integers(b, x, FERRULE_INT32)), FERRULE_INT64));
}

static fr_edge *determinants(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Det, cast(b, x, FERRULE_FLOAT64));
}

// Whole trees, in which node i leads to 2 * i + 1 and 2 * i + 2.
static fr_edge *trees(fr_builder *b, fr_edge *x) {
    enum { TREES = 11, BRANCHES = 15, NODES = 2 * BRANCHES + 1, ALL = TREES * NODES, VOTES = TREES * (BRANCHES + 1) };
    static const fr_string names[] = {{"BRANCH_LEQ", 10}, {"BRANCH_GT", 9}, {"LEAF", 4}};
    static fr_string modes[ALL];
    int64_t tree[ALL], id[ALL], feature[ALL], next[2][ALL], vote_tree[VOTES], vote_id[VOTES], target[VOTES];
    for (int i = 0, vote = 0; i < ALL; i++) {
        tree[i] = i / NODES;
        id[i] = i % NODES;
        feature[i] = i % SIDE;
        const bool is_leaf = id[i] >= BRANCHES;
        modes[i] = names[is_leaf ? 2 : i % 2];
        for (int side = 0; side < 2; side++) next[side][i] = is_leaf ? 0 : 2 * id[i] + 1 + side;
        if (!is_leaf) continue;
        vote_tree[vote] = tree[i];
        vote_id[vote] = id[i];
        target[vote++] = i % 3;
    }
    fr_edge *rows = FR_EMIT(b, OP_Reshape, with_special_values(b, x), FR_INTS(b, -1, SIDE));
    ferrule_value *values = random_value(FERRULE_FLOAT32, SHAPE(ALL));
    fr_with_int(b, "n_targets", 3);
    fr_with_ints(b, "nodes_treeids", tree, ALL);
    fr_with_ints(b, "nodes_nodeids", id, ALL);
    fr_with_ints(b, "nodes_featureids", feature, ALL);
    fr_with_attribute(b, &(fr_attribute){"nodes_modes", FERRULE_ATTRIBUTE_STRINGS, ALL, .strings = modes});
    fr_with_floats(b, "nodes_values", values->tensor.data, ALL);
    fr_with_ints(b, "nodes_truenodeids", next[0], ALL);
    fr_with_ints(b, "nodes_falsenodeids", next[1], ALL);
    fr_with_ints(b, "target_treeids", vote_tree, VOTES);
    fr_with_ints(b, "target_nodeids", vote_id, VOTES);
    fr_with_ints(b, "target_ids", target, VOTES);
    fr_with_floats(b, "target_weights", values->tensor.data, VOTES);
    ferrule_value_release(values);
    return FR_EMIT(b, OP_ML_TreeEnsembleRegressor, rows);
}

static fr_edge *distances(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_MS_CDist, FR_EMIT(b, OP_Reshape, x, FR_INTS(b, -1, SIDE)), WEIGHT(b, 21, SIDE));
}

// Real signals of an even length, then complex ones of a prime length.
static fr_edge *fourier(fr_builder *b, fr_edge *x) {
    fr_edge *signals = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, SIDE, SIDE, 2 * CHANNELS, 1));
    fr_edge *spectra = FR_EMIT(b, OP_DFT, signals, fr_emit_scalar(b, FERRULE_INT64, 64));
    return FR_EMIT(b, OP_DFT, spectra, NULL, fr_emit_scalar(b, FERRULE_INT64, 1));
}

// A node that sizes its own output has to be alone in its graph.
static fr_edge *suppression(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_NonMaxSuppression, WEIGHT(b, 2, SIDE * SIDE, 4), x, FR_INTS(b, 40), number(b, 0.3));
}

static fr_edge *compressed(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Compress, x, typed_weight(b, FERRULE_BOOL, SHAPE(CHANNELS * SIDE)));
}

static fr_edge *gathered(fr_builder *b, fr_edge *x) {
    fr_edge *places = cast(b, FR_EMIT(b, OP_Mul, x, number(b, SIDE - 1)), FERRULE_INT64);
    fr_with_int(b, "axis", 3);
    return FR_EMIT(b, OP_GatherElements, x, places);
}

// Elements of 1, 2, 4 and 8 bytes. Each Reshape makes the transposition before it move them.
static fr_edge *transposes(fr_builder *b, fr_edge *x) {
    static const ferrule_dtype dtypes[] = {FERRULE_INT8, FERRULE_INT16, FERRULE_INT32, FERRULE_INT64};
    for (size_t i = 0; i < FR_COUNT_OF(dtypes); i++) {
        fr_edge *typed = i ? cast(b, x, dtypes[i]) : integers(b, x, dtypes[i]);
        fr_edge *matrix = FR_EMIT(b, OP_Reshape, typed, FR_INTS(b, 2 * CHANNELS, -1));
        x = FR_EMIT(b, OP_Reshape, FR_EMIT(b, OP_Transpose, matrix), FR_INTS(b, 2 * CHANNELS, -1));
    }
    return x;
}

const example operator_examples[] = {
    EXAMPLE(functions, "elementwise"),
    EXAMPLE(not_numbers, "elementwise"),
    EXAMPLE(casts, "elementwise"),
    EXAMPLE(double_functions, "elementwise"),
    EXAMPLE(narrow_integers, "elementwise"),
    EXAMPLE(byte_pool, "pool"),
    EXAMPLE(pools, "pool"),
    EXAMPLE(softmax, "softmax"),
    EXAMPLE(norms, "group_statistics"),
    EXAMPLE(reductions, "reduce"),
    EXAMPLE(arg_extremes, "reduce"),
    EXAMPLE(resize, "resize"),
    EXAMPLE(byte_resize, "resize"),
    EXAMPLE(norm_pool, "tap pool"),
    EXAMPLE(grid_samples, "grid_sample"),
    EXAMPLE(deformable, "deform_conv"),
    EXAMPLE(regions, "roi_align"),
    EXAMPLE(folded, "col2im"),
    EXAMPLE(typed_reductions, "reduce"),
    EXAMPLE(double_softmax, "softmax"),
    EXAMPLE(running_sums, "running_sum"),
    EXAMPLE(top_places, "top_k"),
    EXAMPLE(double_product, "typed matmul"),
    EXAMPLE(integer_products, "typed matmul"),
    EXAMPLE(determinants, "determinant"),
    EXAMPLE(trees, "forest"),
    EXAMPLE(distances, "distances"),
    EXAMPLE(fourier, "fft"),
    {"suppression", suppression, "suppression", .shape = {3, {2, CHANNELS, SIDE *SIDE}}},
    EXAMPLE(compressed, "compress"),
    EXAMPLE(gathered, "gather"),
    EXAMPLE(transposes, "copy"),
    {0},
};
