// A MatMul or Gemm whose precision is w8 or w4 becomes MatMulNBits, whose weights are rounded when they are read.
//
// Each block of a column has a scale and no zero point. The scale takes the sign that puts the block's largest weight
// at the longer, negative end of the range, and it fits in bfloat16, so that a backend can hold it in 16 bits.
#include <math.h>
#include <string.h>

#include "base/float_mode.h"
#include "base/numbers.h"
#include "passes/passes.h"
#include "rewrites/patterns.h"

#define LONGEST_BLOCK 64
// Columns are rounded side by side, so that the compiler makes vectors of them.
#define LANES 16

typedef struct method {
    int bits, block;
    // At level 4 the input is rounded to 8 bits by block. That adds next to nothing to the error of 4-bit weights, and
    // without it their product would not keep up with memory.
    int accuracy_level;
    // The largest weight is tried at this many places, each `spacing` further out. Clipping it can pay at 4 bits.
    int tries;
    float first_place, spacing;
} method;

static const method eight_bits = {8, 64, 0, 1, 127.5f};
static const method four_bits = {4, 32, 4, 8, 6.8f, 0.35f};

typedef struct recipe {
    const method *method;
    const fr_weight *source;
    bool by_columns; // the source is [n, k]
    int64_t k, n, blocks;
    const fr_calibration *input; // or NULL
} recipe;

// One block of LANES columns, padded with zeros.
typedef struct tile {
    float weights[LONGEST_BLOCK][LANES];
    float importance[LONGEST_BLOCK]; // of each row's error
} tile;

// ---- Scales ----

static inline float round_within(float x, float limit) {
    x = x > -limit ? x : -limit;
    x = x < limit - 1 ? x : limit - 1;
    return (x + 0x1.8p23f) - 0x1.8p23f;
}

static float inverse_of(float scale) {
    return fabsf(scale) >= 0x1p-126f ? 1 / scale : 0;
}

static float nearest_bfloat16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits = isnan(x) ? 0x7fc00000 : (bits + 0x8000) & 0xffff0000;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// For each place, rounds the block and fits the scale by least squares. Keeps the scale that leaves the least error.
static void fit_scales(const method *how, const tile *block, const float *peaks, float *scales) {
    const float limit = (float)(1 << (how->bits - 1));
    float best[LANES] = {0}, unit[LANES];
    for (int lane = 0; lane < LANES; lane++) unit[lane] = -inverse_of(peaks[lane]);
    for (int attempt = 0; attempt < how->tries; attempt++) {
        const float place = how->first_place + how->spacing * (float)attempt;
        float products[LANES] = {0}, squares[LANES] = {0};
        for (int k = 0; k < how->block; k++) {
            for (int lane = 0; lane < LANES; lane++) {
                float weight = block->weights[k][lane] * unit[lane], value = round_within(weight * place, limit);
                products[lane] += block->importance[k] * value * weight;
                squares[lane] += block->importance[k] * value * value;
            }
        }
        for (int lane = 0; lane < LANES; lane++) {
            if (!(products[lane] * products[lane] > best[lane] * squares[lane])) continue;
            best[lane] = products[lane] * products[lane] / squares[lane];
            scales[lane] = -peaks[lane] * (products[lane] / squares[lane]);
        }
    }
}

// A block with a weight that is not finite gets NaN.
static void find_scales(const method *how, const tile *block, float *scales) {
    float peaks[LANES] = {0}, flaws[LANES] = {0};
    for (int k = 0; k < how->block; k++) {
        for (int lane = 0; lane < LANES; lane++) {
            float weight = block->weights[k][lane];
            peaks[lane] = fabsf(weight) > fabsf(peaks[lane]) ? weight : peaks[lane];
            flaws[lane] += weight * 0;
        }
    }
    for (int lane = 0; lane < LANES; lane++) scales[lane] = -peaks[lane] / how->first_place;
    if (how->tries > 1) fit_scales(how, block, peaks, scales);
    for (int lane = 0; lane < LANES; lane++) scales[lane] = nearest_bfloat16(scales[lane] + flaws[lane]);
}

// ---- Going through a matrix ----

// Where the results go. One of the two is NULL.
typedef struct results {
    uint8_t *values;
    float *scales;
} results;

// Rows of the source as it is stored, from `first` on.
typedef struct band {
    const float *elements;
    int64_t first;
} band;

// A row counts as much as the square of the input that it meets, but no row is left with no weight at all.
static void weigh_rows(const recipe *how, int64_t first, int64_t rows, tile *block) {
    double average = 0;
    for (int64_t k = 0; how->input && k < rows; k++) average += pow(how->input->rms[first + k], 2) / (double)rows;
    for (int64_t k = 0; k < rows; k++)
        block->importance[k] = average > 0 ? (float)(pow(how->input->rms[first + k], 2) / average) + 0.1f : 1;
}

static void round_tile(const recipe *how, band source, int64_t index, int64_t first_column, results to) {
    const int bits = how->method->bits;
    const int64_t size = how->method->block, first = index * size;
    const int64_t rows = fr_min(size, how->k - first), columns = fr_min(LANES, how->n - first_column);
    const int64_t row_stride = how->by_columns ? 1 : how->n, column_stride = how->by_columns ? how->k : 1;
    const float *from = source.elements + (first * row_stride + first_column * column_stride - source.first);
    tile block = {0};
    for (int64_t k = 0; k < rows; k++)
        for (int64_t n = 0; n < columns; n++) block.weights[k][n] = from[k * row_stride + n * column_stride];
    if (how->method->tries > 1) weigh_rows(how, first, rows, &block);
    float scales[LANES], inverses[LANES];
    find_scales(how->method, &block, scales);
    for (int64_t n = 0; to.scales && n < columns; n++) to.scales[(first_column + n) * how->blocks + index] = scales[n];
    if (!to.values) return;

    const float limit = (float)(1 << (bits - 1));
    int32_t values[LONGEST_BLOCK][LANES];
    for (int n = 0; n < LANES; n++) inverses[n] = inverse_of(scales[n]);
    for (int64_t k = 0; k < size; k++)
        for (int n = 0; n < LANES; n++)
            values[k][n] = (int32_t)(round_within(block.weights[k][n] * inverses[n], limit) + limit);
    for (int64_t n = 0; n < columns; n++) {
        uint8_t *bytes = to.values + ((first_column + n) * how->blocks + index) * size * bits / 8;
        for (int64_t i = 0; i < size * bits / 8; i++)
            bytes[i] = (uint8_t)(bits == 8 ? values[i][n] : values[2 * i][n] | values[2 * i + 1][n] << 4);
    }
}

// Reads the source a band at a time if it can, so that a large matrix is never in memory as floats.
static fr_status round_bands(const recipe *how, float *buffer, int64_t band_length, results to) {
    const int64_t total = how->k * how->n, tiles = fr_ceil_div(how->n, LANES);
    const int64_t outer = how->by_columns ? tiles : how->blocks, inner = how->by_columns ? how->blocks : tiles;
    const int64_t step = how->by_columns ? LANES * how->k : how->method->block * how->n;
    band source = {buffer, -band_length};
    for (int64_t i = 0; i < outer; i++) {
        if (i * step >= source.first + band_length) {
            source.first = i * step;
            FR_TRY(ferrule_weight_read(how->source, source.first, fr_min(band_length, total - source.first), buffer));
        }
        for (int64_t j = 0; j < inner; j++)
            round_tile(how, source, how->by_columns ? j : i, (how->by_columns ? i : j) * LANES, to);
    }
    return NULL;
}

static fr_status compute(const fr_weight *weight, void *elements) {
    const recipe *how = weight->origin;
    int64_t band_length = how->k * how->n;
    if (fr_weight_reads_in_parts(how->source))
        band_length = fr_min(band_length, how->by_columns ? LANES * how->k : how->method->block * how->n);
    float *buffer = fr_alloc_aligned((size_t)band_length * sizeof *buffer);
    FR_NEED(buffer);
    fr_float_mode callers = fr_float_mode_enter(); // any thread may be the first to read the weight
    fr_status status =
        round_bands(how, buffer, band_length,
                    weight->tensor.dtype == FERRULE_UINT8 ? (results){elements} : (results){NULL, elements});
    fr_float_mode_set(callers);
    fr_free(buffer);
    return status;
}

// ---- The rewrite ----

static fr_edge *emit_rounded(fr_builder *builder, const fr_node *node, const recipe *how, fr_tensor tensor) {
    fr_key key = fr_key_string(how->source->key, "rounded weights");
    key = fr_key_bytes(key, (int64_t[]){how->method->bits, how->by_columns, tensor.dtype}, 3 * sizeof(int64_t));
    if (how->input) key = fr_key_join(key, how->input->key);
    const recipe *kept = fr_builder_need(builder, fr_arena_copy(&builder->graph->arena, how, 1, sizeof *how));
    return fr_emit_computed(builder, node->inputs[1]->name,
                            (fr_weight){tensor, key, .compute = compute, .origin = kept});
}

// Reads a table that was transposed into the weights, as tied embeddings are, where it lies.
static void look_through_transpose(const fr_edge *weights, recipe *how) {
    const fr_node *folded = fr_folded_from(weights);
    size_t count = 0;
    if (!fr_node_is(folded, OP_Transpose)) return;
    const int64_t *order = ferrule_node_ints(folded, "perm", &count);
    if (order && (count != 2 || order[0] != 1)) return;
    how->source = folded->inputs[0]->weight;
    how->by_columns = !how->by_columns;
}

bool fr_rewrite_rounded_weights(fr_builder *builder, fr_node *node) {
    fr_precision precision = node->choice.precision;
    if (precision != FR_PRECISION_WEIGHTS_INT8 && precision != FR_PRECISION_WEIGHTS_INT4) return false;
    bool is_gemm = fr_is_plain(node, OP_Gemm), transposed = is_gemm && ferrule_node_int(node, "transB", 0);
    if (!is_gemm && !fr_is_plain(node, OP_MatMul)) return false;
    fr_edge *input = node->inputs[0], *weights = node->inputs[1], *addend = fr_node_input(node, 2);
    if (input->weight || !weights->weight || weights->type.dtype != FERRULE_FLOAT32 || weights->shape.rank != 2 ||
        fr_shape_count(&weights->shape) <= FR_SMALL_ELEMENTS || ferrule_node_int(node, "transA", 0))
        return false;
    recipe how = {precision == FR_PRECISION_WEIGHTS_INT8 ? &eight_bits : &four_bits, weights->weight, transposed,
                  weights->shape.dims[transposed], weights->shape.dims[!transposed]};
    if (how.k > INT32_MAX || how.n > INT32_MAX) return false;
    const int64_t block = how.method->block;
    how.blocks = fr_ceil_div(how.k, block);
    const fr_calibration *seen = input->calibration;
    if (how.method->tries > 1 && seen && seen->axis == -1 && seen->channels == how.k) how.input = seen;
    look_through_transpose(weights, &how);

    fr_edge *values = emit_rounded(builder, node, &how,
                                   (fr_tensor){FERRULE_UINT8, {3, {how.n, how.blocks, block * how.method->bits / 8}}});
    fr_edge *scales = emit_rounded(builder, node, &how, (fr_tensor){FERRULE_FLOAT32, {2, {how.n, how.blocks}}});
    fr_with_int(builder, "K", how.k);
    fr_with_int(builder, "N", how.n);
    fr_with_int(builder, "bits", how.method->bits);
    fr_with_int(builder, "block_size", block);
    fr_with_int(builder, "accuracy_level", how.method->accuracy_level);
    fr_edge *result = FR_EMIT(builder, OP_MS_MatMulNBits, input, values, scales);
    float alpha = ferrule_node_float(node, "alpha", 1), beta = ferrule_node_float(node, "beta", 1);
    if (alpha != 1) result = FR_EMIT(builder, OP_Mul, result, fr_emit_scalar(builder, FERRULE_FLOAT32, alpha));
    if (beta == 0) addend = NULL; // even if it is not finite
    if (addend && beta != 1) addend = FR_EMIT(builder, OP_Mul, addend, fr_emit_scalar(builder, FERRULE_FLOAT32, beta));
    fr_emit_result(builder, node, 0, fr_emit_add_optional(builder, result, addend));
    return true;
}
