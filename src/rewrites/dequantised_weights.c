// Weights that are stored quantised while the activations are floats.
#include <string.h>

#include "graph/element.h"
#include "passes/folded_weight.h"
#include "rewrites/patterns.h"
#include "rewrites/quantised.h"

// Where a whole column has one scale, it is repeated for blocks of this many rows.
#define COLUMN_BLOCK 128
// The block sizes for which a MatMulNBits is made.
#define SMALLEST_BLOCK 16
#define LARGEST_BLOCK 1024

// One input of MatMulNBits, to be made from the matching input of a DequantizeLinear of a [k, n] matrix.
typedef struct repacking {
    const fr_weight *source; // NULL for zero points that were left out
    fr_quantisation layout;
    int64_t k, n, block, blocks;
    int bits, bias; // `bias` makes signed values unsigned
} repacking;

// From [k, n] with a byte for each value, to [n, blocks, block] with `bits` bits for each, the low bits first.
static fr_status compute_values(const fr_weight *weight, void *elements) {
    const repacking *how = weight->origin;
    ferrule_value *source;
    FR_TRY(ferrule_weight_load(how->source, &source));
    const uint8_t *values = source->tensor.data;
    uint8_t *packed = memset(elements, 0, fr_tensor_bytes(&weight->tensor));
    for (int64_t first = 0; first < how->k; first += how->block) // a block of rows stays in the cache
        for (int64_t n = 0; n < how->n; n++)
            for (int64_t k = first; k < fr_min(first + how->block, how->k); k++) {
                int64_t bit = (n * how->blocks * how->block + k) * how->bits;
                packed[bit / 8] |= (uint8_t)((values[k * how->n + n] ^ how->bias) << bit % 8);
            }
    ferrule_value_release(source);
    return NULL;
}

static fr_status compute_parameters(const fr_weight *weight, void *elements) {
    const repacking *how = weight->origin;
    ferrule_value *source = NULL;
    if (how->source) FR_TRY(ferrule_weight_load(how->source, &source));
    for (int64_t n = 0; n < how->n; n++)
        for (int64_t block = 0; block < how->blocks; block++) {
            int64_t index = how->layout.granularity == FR_PER_BLOCK  ? block * how->n + n
                            : how->layout.granularity == FR_PER_AXIS ? n
                                                                     : 0;
            ((float *)elements)[n * how->blocks + block] =
                (float)((source ? fr_get_real(&source->tensor, index) : 0) + how->bias);
        }
    ferrule_value_release(source);
    return NULL;
}

static fr_edge *emit_repacked(fr_builder *builder, const fr_node *dequantise, int input, repacking how) {
    const fr_edge *source = fr_node_input(dequantise, input);
    how.source = source ? source->weight : NULL;
    if (input == 1) how.bias = 0;
    fr_arena *arena = &builder->graph->arena;
    fr_weight repacked = {
        .tensor = {FERRULE_FLOAT32, {2, {how.n, how.blocks}}},
        .key = fr_key_int(fr_key_string(fr_node_key(dequantise), "repacked"), input),
        .compute = input == 0 ? compute_values : compute_parameters,
        .origin = fr_builder_need(builder, fr_arena_copy(arena, &how, 1, sizeof how)),
    };
    if (input == 0) repacked.tensor = (fr_tensor){FERRULE_UINT8, {3, {how.n, how.blocks, how.block * how.bits / 8}}};
    return fr_emit_computed(builder, dequantise->name, repacked);
}

static bool plan_repacking(const fr_node *dequantise, repacking *how) {
    const fr_edge *values = dequantise->inputs[0], *scale = dequantise->inputs[1], *zero = fr_node_input(dequantise, 2);
    if (!values->weight || values->shape.rank != 2 || fr_shape_count(&values->shape) <= FR_SMALL_ELEMENTS) return false;
    if (zero && fr_shape_count(&zero->shape) != fr_shape_count(&scale->shape)) return false;
    *how =
        (repacking){.k = values->shape.dims[0], .n = values->shape.dims[1], .bits = fr_dtype_bits(values->type.dtype)};
    if (!fr_dtype_is_integer(values->type.dtype) || (how->bits != 4 && how->bits != 8)) return false;
    fr_status status = fr_quantisation_of(dequantise, &values->shape, &scale->shape, &how->layout);
    bool valid = !status, blocked = how->layout.granularity == FR_PER_BLOCK;
    ferrule_status_free(status);
    if (!valid || (how->layout.granularity != FR_PER_TENSOR && how->layout.axis != !blocked)) return false;
    how->block = blocked ? how->layout.block : COLUMN_BLOCK;
    how->blocks = fr_ceil_div(how->k, how->block);
    how->bias = fr_dtype_is_signed(values->type.dtype) ? 1 << (how->bits - 1) : 0;
    bool is_power_of_two = !(how->block & (how->block - 1));
    return is_power_of_two && how->block >= SMALLEST_BLOCK && how->block <= LARGEST_BLOCK;
}

bool fr_rewrite_lowbit_matmul(fr_builder *builder, fr_node *node) {
    const fr_node *dequantise = fr_node_is(node, OP_MatMul) ? fr_dequantised_by(node->inputs[1]) : NULL;
    repacking how;
    if (!dequantise || !plan_repacking(dequantise, &how)) return false;
    fr_edge *values = emit_repacked(builder, dequantise, 0, how), *scales = emit_repacked(builder, dequantise, 1, how);
    fr_edge *zeros = fr_node_input(dequantise, 2) || !how.bias ? emit_repacked(builder, dequantise, 2, how) : NULL;
    fr_with_int(builder, "K", how.k);
    fr_with_int(builder, "N", how.n);
    fr_with_int(builder, "bits", how.bits);
    fr_with_int(builder, "block_size", how.block);
    fr_emit_result(builder, node, 0, FR_EMIT(builder, OP_MS_MatMulNBits, node->inputs[0], values, scales, zeros));
    return true;
}

bool fr_rewrite_dequantised_weight(fr_builder *builder, fr_node *node) {
    if (!fr_node_is(node, OP_DequantizeLinear)) return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->weight) return false;
    fr_arena *arena = &builder->graph->arena;
    fr_weight *weight = fr_folded_weight_create(arena, node, 0, &node->inputs[0]->shape);
    fr_edge *edge = weight ? fr_graph_add_constant(builder->graph, node->outputs[0]->name, weight) : NULL;
    if (!edge) builder->status = fr_out_of_memory();
    if (edge && fr_shape_count(&edge->shape) <= FR_SMALL_ELEMENTS)
        builder->status = fr_node_context(fr_weight_make_resident(arena, weight), node);
    fr_emit_result(builder, node, 0, edge);
    return true;
}
