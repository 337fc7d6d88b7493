// com.microsoft's MatMulNBits and GatherBlockQuantized.
#include "ops/nn/nbits.h"

#include <math.h>
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/matmul.h"
#include "ops/nn/nbits_rounding.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

// Columns of the output whose weights are unpacked at one time.
enum { STRIP = 64 };

static fr_status read_bits(const fr_node *node, int *bits) {
    int64_t value = ferrule_node_int(node, "bits", 4);
    FR_CHECK_SUPPORT(value == 2 || value == 4 || value == 8, "'bits' is %" PRId64 ", not 2, 4 or 8", value);
    *bits = (int)value;
    return NULL;
}

fr_status fr_nbits_of(const fr_node *node, fr_nbits *layout) {
    int64_t n = ferrule_node_int(node, "N", 0), k = ferrule_node_int(node, "K", 0);
    int64_t block = ferrule_node_int(node, "block_size", 0);
    FR_CHECK_MODEL(n >= 1 && k >= 1 && n <= INT32_MAX && k <= INT32_MAX, "'N' or 'K' is missing or out of range");
    FR_CHECK_MODEL(block >= 16 && block <= 1 << 30 && (block & (block - 1)) == 0,
                   "'block_size' must be a power of 2, and at least 16");
    FR_CHECK_SUPPORT(!ferrule_node_int(node, "weight_prepacked", 0), "'weight_prepacked' is not supported");
    int64_t accuracy = ferrule_node_int(node, "accuracy_level", 0);
    FR_CHECK_SUPPORT(accuracy >= 0 && accuracy <= 4, "'accuracy_level' is %" PRId64 ", not from 0 to 4", accuracy);
    *layout = (fr_nbits){.n = n, .k = k, .block = block, .blocks = fr_ceil_div(k, block)};
    FR_TRY(read_bits(node, &layout->bits));
    layout->zero_point_bytes = fr_ceil_div(layout->blocks * layout->bits, 8);
    // The level is a lower bound on the accuracy. With 'g_idx' or float zero points ONNX Runtime does not round either.
    const fr_edge *zero_points = fr_node_input(node, FR_NBITS_ZERO_POINTS);
    layout->rounds_input = accuracy == 4 && layout->bits >= 4 && block <= FR_NBITS_LARGEST_ROUNDED_BLOCK &&
                           !fr_node_input(node, FR_NBITS_GROUPS) &&
                           (!zero_points || zero_points->type.dtype == FERRULE_UINT8);
    return NULL;
}

static fr_status matmul_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_nbits layout;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_nbits_of(node, &layout));
    const fr_edge *quantised = node->inputs[FR_NBITS_B];
    FR_CHECK_SUPPORT(!quantised->weight || fr_shape_count(&quantised->shape) > 0,
                     "a constant, empty 'B' is not supported");
    FR_TRY(
        fr_inputs_alike(node, FR_INPUT(FR_NBITS_A) | FR_INPUT(FR_NBITS_SCALES) | FR_INPUT(FR_NBITS_BIAS), FR_FLOATS));
    FR_TRY(fr_expect_dtype(node, FR_NBITS_B, FERRULE_BIT(FERRULE_UINT8)));
    FR_TRY(fr_expect_dtype(node, FR_NBITS_ZERO_POINTS, FERRULE_BIT(FERRULE_UINT8) | FR_FLOATS));
    return fr_expect_dtype(node, FR_NBITS_GROUPS, FERRULE_BIT(FERRULE_INT32));
}

// Quantisers write these inputs flat or with axes.
static fr_status input_has_rows(const fr_call *call, int input, int64_t rows, int64_t width) {
    const fr_tensor *tensor = fr_call_input(call, input);
    if (!tensor || fr_shape_count(&tensor->shape) == rows * width) return NULL;
    return fr_input_has_shape(call, input, FR_SHAPE(rows, width));
}

static bool zero_points_are_packed(const fr_call *call) {
    return fr_input_dtype(call->node, FR_NBITS_ZERO_POINTS) == FERRULE_UINT8;
}

// An empty B stands for a projection that is left out, such as an adapter that is not in use.
static bool is_omitted(const fr_call *call) {
    return call->in[FR_NBITS_B]->shape.rank == 3 && fr_shape_count(&call->in[FR_NBITS_B]->shape) == 0;
}

static fr_status matmul_shapes(fr_call *call) {
    fr_nbits w;
    fr_matmul_sizes sizes;
    FR_TRY(fr_nbits_of(call->node, &w));
    FR_TRY(fr_matmul_sizes_of(&call->in[0]->shape, &FR_SHAPE(w.k, w.n), &sizes));
    call->out[0].shape = sizes.output;
    FR_TRY(fr_input_has_shape(call, FR_NBITS_BIAS, FR_SHAPE(w.n)));
    if (is_omitted(call)) return NULL;
    FR_TRY(input_has_rows(call, FR_NBITS_B, w.n, w.blocks * w.block * w.bits / 8));
    FR_TRY(input_has_rows(call, FR_NBITS_SCALES, w.n, w.blocks));
    FR_TRY(
        input_has_rows(call, FR_NBITS_ZERO_POINTS, w.n, zero_points_are_packed(call) ? w.zero_point_bytes : w.blocks));
    const fr_tensor *groups = fr_call_input(call, FR_NBITS_GROUPS);
    FR_CHECK_INPUT(!groups || fr_shape_count(&groups->shape) >= w.k, "'g_idx' has fewer than K elements");
    return NULL;
}

static float zero_point_at(const fr_call *call, const fr_nbits *w, int64_t column, int64_t block) {
    const fr_tensor *zero_points = fr_call_input(call, FR_NBITS_ZERO_POINTS);
    if (!zero_points) return (float)(1 << (w->bits - 1));
    if (!zero_points_are_packed(call)) return (float)fr_get_real(zero_points, column * w->blocks + block);
    return (float)fr_packed_value((const uint8_t *)zero_points->data + column * w->zero_point_bytes, w->bits, block);
}

static fr_status unpack_column(const fr_call *call, const fr_nbits *w, int64_t column, float *values) {
    const fr_tensor *groups = fr_call_input(call, FR_NBITS_GROUPS);
    int64_t run = groups ? 1 : w->block, start = column * w->blocks * w->block;
    for (int64_t first = 0; first < w->k; first += run) {
        int64_t block = groups ? fr_get_int(groups, first) : first / run;
        FR_CHECK_INPUT(block >= 0 && block < w->blocks, "'g_idx' has %" PRId64 ", which is not a block", block);
        float scale = (float)fr_get_real(call->in[FR_NBITS_SCALES], column * w->blocks + block);
        float zero_point = zero_point_at(call, w, column, block);
        for (int64_t k = first; k < fr_min(first + run, w->k); k++)
            values[k] = ((float)fr_packed_value(call->in[FR_NBITS_B]->data, w->bits, start + k) - zero_point) * scale;
    }
    return NULL;
}

static void round_row(double *row, const fr_nbits *w) {
    for (int64_t first = 0; first < w->k; first += w->block) {
        int64_t end = fr_min(first + w->block, w->k);
        float range = FR_NBITS_LEAST_RANGE;
        for (int64_t k = first; k < end; k++) range = fmaxf(range, fabsf((float)row[k]));
        float inverse = 127 / range, scale = range / 127;
        for (int64_t k = first; k < end; k++) row[k] = (double)nearbyintf((float)row[k] * inverse) * scale;
    }
}

static fr_status matmul_evaluate(fr_call *call) {
    fr_nbits w;
    FR_TRY(fr_nbits_of(call->node, &w));
    int64_t rows = fr_shape_count(&call->in[0]->shape) / w.k;
    double *bias = fr_reals_or_zeros(call, FR_NBITS_BIAS, w.n);
    FR_NEED(bias);
    if (is_omitted(call)) {
        for (int64_t i = 0; i < rows; i++) fr_store_reals(&call->out[0], i * w.n, w.n, bias);
        return NULL;
    }
    double *a = fr_reals(call, call->in[0]), *sums = fr_zeros(call, rows * STRIP);
    float *weights = fr_arena_alloc(call->scratch, STRIP * w.k, sizeof *weights);
    FR_NEED(a && sums && weights);
    for (int64_t i = 0; i < rows && w.rounds_input; i++) round_row(a + i * w.k, &w);
    fr_tensor strip = {.dtype = FERRULE_FLOAT32, .data = weights};
    for (int64_t first = 0; first < w.n; first += STRIP) {
        int64_t width = fr_min(STRIP, w.n - first);
        for (int64_t j = 0; j < width; j++) FR_TRY(unpack_column(call, &w, first + j, weights + j * w.k));
        for (int64_t i = 0; i < rows; i++) memcpy(sums + i * width, bias + first, width * sizeof *sums);
        fr_multiply_add(a, rows, &(fr_matrix){&strip, 0, w.k, width, 1, w.k}, sums);
        for (int64_t i = 0; i < rows; i++) fr_store_reals(&call->out[0], i * w.n + first, width, sums + i * width);
    }
    return NULL;
}

typedef struct quantised_table {
    int bits; // of an element in the tensor's bytes: 8 unless it is packed along the last axis
    int gather_axis, quantise_axis;
    int64_t block;
    fr_shape shape, scales, zero_points; // the first as if unpacked
} quantised_table;

#define INTEGER_TABLES (FERRULE_BIT(FERRULE_UINT8) | FERRULE_BIT(FERRULE_UINT4) | FERRULE_BIT(FERRULE_INT4))
#define FLOAT_TABLES (FR_FLOAT8S | FERRULE_BIT(FERRULE_FLOAT4_E2M1))

static bool has_float_table(const fr_node *node) {
    return fr_dtype_in(fr_input_dtype(node, FR_TABLE_VALUES), FLOAT_TABLES);
}

static fr_status gather_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    int bits;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, FR_TABLE_SCALES));
    FR_TRY(fr_inputs_alike(node, FR_INPUT(FR_TABLE_VALUES) | FR_INPUT(FR_TABLE_ZERO_POINTS),
                           INTEGER_TABLES | FLOAT_TABLES));
    FR_CHECK_MODEL(!has_float_table(node) || !fr_node_input(node, FR_TABLE_ZERO_POINTS),
                   "a table of floats takes no zero points");
    if (!has_float_table(node)) {
        FR_TRY(read_bits(node, &bits));
        FR_CHECK_SUPPORT(bits == 4 || fr_input_dtype(node, FR_TABLE_VALUES) == FERRULE_UINT8,
                         "'bits' is %d for a 4-bit table", bits);
    }
    FR_TRY(fr_expect_dtype(node, FR_TABLE_INDICES, FR_INDICES));
    return fr_expect_dtype(node, FR_TABLE_SCALES, FR_FLOATS);
}

static fr_status table_of(const fr_call *call, quantised_table *t) {
    const fr_node *node = call->node;
    *t = (quantised_table){8, .block = ferrule_node_int(node, "block_size", 128),
                           .shape = call->in[FR_TABLE_VALUES]->shape};
    if (t->block == 0 && has_float_table(node)) t->block = FR_MAX_ELEMENTS; // one block for the whole axis
    FR_CHECK_MODEL(t->block >= 1 && t->block <= FR_MAX_ELEMENTS, "'block_size' is out of range");
    if (call->in[FR_TABLE_VALUES]->dtype == FERRULE_UINT8) FR_TRY(read_bits(node, &t->bits));
    FR_TRY(fr_axis_resolve(ferrule_node_int(node, "gather_axis", 0), t->shape.rank, &t->gather_axis));
    FR_TRY(fr_axis_resolve(ferrule_node_int(node, "quantize_axis", 1), t->shape.rank, &t->quantise_axis));
    int last = t->shape.rank - 1;
    FR_CHECK_SUPPORT(t->bits == 8 || t->quantise_axis == last, "'quantize_axis' of packed bytes must be the last");
    t->shape.dims[last] *= 8 / t->bits;
    t->scales = t->shape;
    t->scales.dims[t->quantise_axis] = fr_ceil_div(t->shape.dims[t->quantise_axis], t->block);
    const fr_shape *given = &call->in[FR_TABLE_SCALES]->shape;
    for (int axis = 0; has_float_table(node) && given->rank == t->shape.rank && axis <= last; axis++)
        if (axis != t->quantise_axis && given->dims[axis] == 1) t->scales.dims[axis] = 1;
    t->zero_points = t->scales;
    t->zero_points.dims[last] = fr_ceil_div(t->scales.dims[last] * t->bits, 8);
    return NULL;
}

static fr_status gather_shapes(fr_call *call) {
    quantised_table t;
    FR_TRY(table_of(call, &t));
    FR_TRY(fr_input_has_shape(call, FR_TABLE_SCALES, t.scales));
    FR_TRY(fr_input_has_shape(call, FR_TABLE_ZERO_POINTS, t.zero_points));
    const fr_shape *indices = &call->in[FR_TABLE_INDICES]->shape;
    fr_shape *output = &call->out[0].shape;
    FR_TRY(fr_shape_append_span(output, &t.shape, 0, t.gather_axis));
    FR_TRY(fr_shape_append_span(output, indices, 0, indices->rank));
    return fr_shape_append_span(output, &t.shape, t.gather_axis + 1, t.shape.rank);
}

// Element `index` of a tensor whose rows have `width` elements, each padded to whole bytes if packed.
static int64_t value_at(const fr_tensor *tensor, int bits, int64_t width, int64_t index) {
    if (bits == 8) return fr_get_int(tensor, index);
    const uint8_t *row = (const uint8_t *)tensor->data + index / width * fr_ceil_div(width * bits, 8);
    return fr_packed_value(row, bits, index % width);
}

// The index of the scale of an element. A float table's scales may be shared along any axis.
static int64_t scale_index(const quantised_table *t, int64_t index) {
    int64_t scale = 0, stride = 1;
    for (int axis = t->shape.rank - 1; axis >= 0; axis--) {
        int64_t place = index % t->shape.dims[axis];
        index /= t->shape.dims[axis];
        if (t->scales.dims[axis] > 1) scale += stride * (axis == t->quantise_axis ? place / t->block : place);
        stride *= t->scales.dims[axis];
    }
    return scale;
}

static float table_element(const fr_call *call, const quantised_table *t, int64_t index) {
    int last = t->shape.rank - 1;
    int64_t scale = scale_index(t, index);
    if (has_float_table(call->node))
        return (float)fr_get_real(call->in[FR_TABLE_VALUES], index) *
               (float)fr_get_real(call->in[FR_TABLE_SCALES], scale);
    int64_t zero_point = call->in[FR_TABLE_VALUES]->dtype == FERRULE_UINT8 ? 1 << (t->bits - 1) : 0;
    if (fr_call_input(call, FR_TABLE_ZERO_POINTS))
        zero_point = value_at(call->in[FR_TABLE_ZERO_POINTS], t->bits, t->scales.dims[last], scale);
    int64_t quantised = value_at(call->in[FR_TABLE_VALUES], t->bits, t->shape.dims[last], index);
    return (float)(quantised - zero_point) * (float)fr_get_real(call->in[FR_TABLE_SCALES], scale);
}

static fr_status gather_evaluate(fr_call *call) {
    quantised_table t;
    FR_TRY(table_of(call, &t));
    int64_t count = fr_shape_count(&call->in[FR_TABLE_INDICES]->shape), size = t.shape.dims[t.gather_axis];
    int64_t outer = fr_shape_span(&t.shape, 0, t.gather_axis);
    int64_t inner = fr_shape_span(&t.shape, t.gather_axis + 1, t.shape.rank);
    for (int64_t row = 0; row < outer * count; row++) {
        int64_t index = fr_get_int(call->in[FR_TABLE_INDICES], row % count);
        if (index < -size || index >= size) { // unlike Gather, this operator defines zeros for it
            for (int64_t i = 0; i < inner; i++) fr_set_real(&call->out[0], row * inner + i, 0);
            continue;
        }
        int64_t first = (row / count * size + (index < 0 ? index + size : index)) * inner;
        for (int64_t i = 0; i < inner; i++)
            fr_set_real(&call->out[0], row * inner + i, table_element(call, &t, first + i));
    }
    return NULL;
}

static uint32_t summed_axis(const fr_call *call) {
    return fr_only_axis(call->in[0]->shape.rank - 1);
}

FR_OPERATOR(MS_MatMulNBits, 1, FR_INPUTS(3, 6), .types = matmul_types, .shapes = matmul_shapes,
            .evaluate = matmul_evaluate, .flops = fr_matmul_flops, .flags = FR_OP_HEAVY, .mixed_axes = summed_axis,
            FR_ATTRIBUTES({"K", ATTR_INT}, {"N", ATTR_INT}, {"accuracy_level", ATTR_INT}, {"bits", ATTR_INT},
                          {"block_size", ATTR_INT}, {"weight_prepacked", ATTR_INT}));
FR_OPERATOR(MS_GatherBlockQuantized, 1, FR_INPUTS(3, 4), .types = gather_types, .shapes = gather_shapes,
            .evaluate = gather_evaluate,
            FR_ATTRIBUTES({"bits", ATTR_INT}, {"block_size", ATTR_INT}, {"gather_axis", ATTR_INT},
                          {"quantize_axis", ATTR_INT}));
