// GatherBlockQuantized, and Gather from a matmul's packed weights or from a table that is held in bfloat16.
#include "cpu/converters/lookup.h"

#include <string.h>

#include "backend/prepared.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/lowbit.h"
#include "cpu/device.h"
#include "cpu/scaled_dense.h"
#include "graph/element.h"
#include "graph/half.h"
#include "ops/rules.h"
#include "passes/passes.h"

// A quantised table in the form in which the model stores it.
typedef struct stored_table {
    const uint8_t *values, *zero_points; // the latter may be NULL
    const float *scales;
    int bits;       // of a value in memory, where the 4-bit types take a byte
    bool is_signed; // it is int4
    int default_zero_point;
    int64_t block, blocks;
    cpu_table *lazy; // fills `values` on demand, or is NULL
    const fr_weight *weight;
} stored_table;

typedef struct lookup_step lookup_step;
typedef void row_fn(const lookup_step *step, int64_t row, void *elements);

struct lookup_step {
    const fr_node *node;
    cpu_ref indices, output;
    ferrule_dtype index_type, dtype;
    int64_t count, rows, row_length;
    row_fn *read_row;
    stored_table stored; // `read_row` uses one of these five
    cpu_lowbit_matrix lowbit;
    cpu_matrix floats;
    cpu_scaled_matrix scaled;
    const uint16_t *halves;
};

// ---- Reading a row ----

static int stored_value(const stored_table *table, const uint8_t *row, int64_t index) {
    return table->is_signed ? ((row[index] & 15) ^ 8) - 8 : fr_packed_value(row, table->bits, index);
}

static void read_stored_row(const lookup_step *step, int64_t row, void *elements) {
    const stored_table *table = &step->stored;
    const uint8_t *values = table->values + row * step->row_length * table->bits / 8;
    for (int64_t block = 0, i = 0; block < table->blocks; block++) {
        int zero = table->default_zero_point;
        if (table->zero_points)
            zero = stored_value(table, table->zero_points + row * fr_ceil_div(table->blocks * table->bits, 8), block);
        float scale = table->scales[row * table->blocks + block];
        for (int64_t end = fr_min(i + table->block, step->row_length); i < end; i++)
            ((float *)elements)[i] = (float)(stored_value(table, values, i) - zero) * scale;
    }
}

static void read_lowbit_column(const lookup_step *step, int64_t row, void *elements) {
    fr_cpu_lowbit_column(&step->lowbit, row, elements);
}

static void read_float_column(const lookup_step *step, int64_t row, void *elements) {
    const cpu_matrix *matrix = &step->floats;
    ferrule_dtype stored = cpu_matrix_dtype(matrix);
    cpu_panel panel = fr_cpu_panel(matrix, row / matrix->panel_width);
    for (int64_t k = 0, at = panel.offset + row - panel.first; k < matrix->K; k++, at += panel.width) {
        float x = stored == FERRULE_FLOAT32 ? ((const float *)matrix->panels)[at]
                                            : fr_half_to_float(stored, ((const uint16_t *)matrix->panels)[at]);
        if (step->dtype == FERRULE_FLOAT32)
            ((float *)elements)[k] = x;
        else
            fr_set_real(&(fr_tensor){.dtype = step->dtype, .data = elements}, k, x);
    }
}

static void read_int16_column(const lookup_step *step, int64_t row, void *elements) {
    fr_cpu_int16_column(&step->scaled, row, &(fr_tensor){.dtype = step->dtype, .data = elements});
}

static void read_halved_row(const lookup_step *step, int64_t row, void *elements) {
    const uint16_t *halves = step->halves + row * step->row_length;
    for (int64_t i = 0; i < step->row_length; i++)
        ((float *)elements)[i] = fr_half_to_float(FERRULE_BFLOAT16, halves[i]);
}

// ---- The step ----

static int64_t index_at(const lookup_step *step, const cpu_context *context, int64_t i) {
    const void *indices = cpu_at(context, step->indices);
    return step->index_type == FERRULE_INT64 ? ((const int64_t *)indices)[i] : ((const int32_t *)indices)[i];
}

// The row that an index names, or -1 if it is out of range.
static int64_t row_at(const lookup_step *step, const cpu_context *context, int64_t i) {
    int64_t index = index_at(step, context, i);
    return index < -step->rows || index >= step->rows ? -1 : index < 0 ? index + step->rows : index;
}

static void read_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const lookup_step *step = params;
    const int64_t row_bytes = step->row_length * (int64_t)ferrule_dtype_size(step->dtype);
    for (int64_t i = begin; i < end; i++) {
        char *elements = (char *)cpu_at(context, step->output) + i * row_bytes;
        int64_t row = row_at(step, context, i);
        if (row < 0)
            memset(elements, 0, row_bytes);
        else
            step->read_row(step, row, elements);
    }
}

// An index that is out of range is an error for Gather. GatherBlockQuantized defines zeros for it.
static fr_status run(const void *params, const cpu_context *context) {
    const lookup_step *step = params;
    const stored_table *table = &step->stored;
    for (int64_t i = 0; i < step->count; i++) {
        int64_t row = row_at(step, context, i);
        if (row < 0 && fr_node_is(step->node, OP_Gather))
            return fr_node_context(fr_index_resolve(&(int64_t){index_at(step, context, i)}, step->rows), step->node);
        if (row >= 0 && table->lazy)
            FR_TRY(fr_cpu_table_fetch(table->lazy, table->weight, &(int64_t){row * step->row_length * table->bits / 8},
                                      1));
    }
    enum { ELEMENT_COST = 8 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, step->count, ELEMENT_COST * step->row_length, read_rows, step);
    return NULL;
}

// `planned` has its table and its `read_row`.
static fr_status add_step(cpu_lowering *lowering, const fr_node *node, const char *kind, lookup_step planned) {
    fr_view indices, output;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &indices));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &output));
    double bytes = 2.0 * (double)fr_shape_count(&output.shape) * (double)ferrule_dtype_size(output.dtype);
    lookup_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, kind, run, sizeof *step, .bytes = bytes});
    FR_NEED(step);
    *step = planned;
    step->node = node;
    step->indices = fr_cpu_use(lowering, &indices);
    step->output = fr_cpu_use(lowering, &output);
    step->index_type = indices.dtype;
    step->dtype = output.dtype;
    step->count = fr_shape_count(&indices.shape);
    step->rows = node->inputs[0]->shape.dims[0];
    step->row_length = output.shape.dims[output.shape.rank - 1];
    return NULL;
}

// A weight that was folded from a signature's values has no key.
static bool is_same_weight(const fr_weight *a, const fr_weight *b) {
    return a == b || (fr_key_equal(a->key, b->key) && !fr_key_equal(a->key, (fr_key){0}));
}

// ---- Gather ----

// Whether the node multiplies by this matrix, which is a table's transpose.
static bool multiplies_by(const fr_node *node, const cpu_matrix_source *wanted) {
    if (!fr_node_is(node, OP_MatMul) && !fr_node_is(node, OP_Gemm)) return false;
    const fr_edge *b = node->inputs[1];
    bool transposed = fr_node_is(node, OP_Gemm) && ferrule_node_int(node, "transB", 0);
    if (!b->weight || b->shape.rank != 2 || b->shape.dims[transposed] != wanted->K) return false;
    cpu_matrix_source source = fr_cpu_matrix_source(b, wanted->K, b->shape.dims[!transposed], transposed);
    return source.N == wanted->N && source.transposed == wanted->transposed &&
           is_same_weight(source.weight, wanted->weight);
}

static fr_status lower_tied_gather(cpu_lowering *lowering, const fr_node *gather, bool *lowered) {
    const fr_edge *table = gather->inputs[0];
    cpu_matrix_source source = fr_cpu_matrix_source(table, table->shape.dims[1], table->shape.dims[0], true);
    // Reading rows from the file takes next to no memory either, and does so even if the matmul packs a scaled copy.
    if (table->weight->tensor.data || (source.transposed && fr_cpu_is_table(source.weight))) return NULL;
    const fr_node *layer = NULL;
    for (size_t i = lowering->graph->nodes.count; i-- > 0 && !layer;)
        if (multiplies_by(lowering->graph->nodes.items[i], &source)) layer = lowering->graph->nodes.items[i];
    if (!(*lowered = layer)) return NULL;
    lookup_step planned = {0};
    FR_TRY(fr_cpu_pack_int16_layer(lowering, layer, &source, fr_shape_count(&layer->inputs[0]->shape) / source.K,
                                   &planned.scaled));
    planned.read_row = planned.scaled.words.panels ? read_int16_column : read_float_column;
    if (!planned.scaled.words.panels) FR_TRY(fr_cpu_pack_weight(lowering, &source, &planned.floats));
    return add_step(lowering, gather, "tied gather", planned);
}

// Reads a float32 weight until an element has a low half that is not zero. `halves` gets the high halves, or is NULL.
static fr_status split_elements(const fr_weight *weight, uint16_t *halves, bool *is_exact) {
    enum { PART = 64 << 10 };
    uint32_t *part = fr_alloc(PART, sizeof *part), bits = 0;
    FR_NEED(part);
    fr_status status = NULL;
    for (int64_t first = 0, all = fr_shape_count(&weight->tensor.shape); first < all && !(uint16_t)bits;
         first += PART) {
        int64_t count = fr_min(PART, all - first);
        if ((status = ferrule_weight_read(weight, first, count, part))) break;
        for (int64_t i = 0; i < count; i++) bits |= part[i];
        for (int64_t i = 0; halves && i < count; i++) halves[first + i] = (uint16_t)(part[i] >> 16);
    }
    fr_free(part);
    *is_exact = !(uint16_t)bits;
    return status;
}

static fr_status fill_is_exact(const void *weight, void *bytes) {
    return split_elements(weight, NULL, bytes);
}

static fr_status fill_halves(const void *weight, void *bytes) {
    return split_elements(weight, bytes, &(bool){0});
}

// Language models are trained in bfloat16 and often exported in float32, so the low half of each element is zero.
// A table that must be in memory is then held as its high halves.
static fr_status lower_halved_gather(cpu_lowering *lowering, const fr_node *gather, bool *lowered) {
    const fr_edge *table = gather->inputs[0];
    const fr_weight *weight = table->weight;
    size_t bytes = fr_tensor_bytes(&weight->tensor);
    if (table->type.dtype != FERRULE_FLOAT32 || weight->tensor.data || !weight->read || table->use_count != 1 ||
        bytes < CPU_MIN_TABLE_BYTES || fr_cpu_is_table(weight))
        return NULL;
    fr_prepared *store = lowering->device->prepared;
    const void *is_exact, *halves;
    FR_TRY(fr_prepared_get(store, fr_key_string(weight->key, "is bfloat16"), sizeof(bool), fill_is_exact, weight,
                           &is_exact));
    if (!(*lowered = *(const char *)is_exact)) return NULL;
    FR_TRY(fr_prepared_get(store, fr_key_string(weight->key, "bfloat16"), bytes / 2, fill_halves, weight, &halves));
    return add_step(lowering, gather, "bfloat16 gather", (lookup_step){.read_row = read_halved_row, .halves = halves});
}

fr_status fr_cpu_lower_lookup(cpu_lowering *lowering, const fr_node *gather, bool *lowered) {
    const fr_edge *table = gather->inputs[0];
    *lowered = false;
    if (!table->weight || table->shape.rank != 2 || !fr_dtype_in(table->type.dtype, CPU_FLOATS)) return NULL;
    FR_TRY(lower_tied_gather(lowering, gather, lowered));
    return *lowered ? NULL : lower_halved_gather(lowering, gather, lowered);
}

// ---- GatherBlockQuantized ----

// Looks through folded nodes that keep the elements' values and order.
static const fr_weight *origin_of(const fr_edge *edge) {
    for (const fr_node *node; (node = fr_folded_from(edge)); edge = node->inputs[0]) {
        bool widens = fr_node_is(node, OP_Cast) && fr_dtype_is_half(node->inputs[0]->type.dtype) &&
                      edge->type.dtype == FERRULE_FLOAT32;
        if (!widens && !(node->op->flags & FR_OP_RESHAPE)) break;
    }
    return edge->weight;
}

static bool have_same_elements(const fr_edge *a, const fr_edge *b) {
    return a && b ? is_same_weight(origin_of(a), origin_of(b)) : a == b;
}

// The MatMulNBits node whose columns are the table's rows, or NULL.
static const fr_node *tied_matmul(const cpu_lowering *lowering, const fr_node *gather, const stored_table *table) {
    const fr_edge *values = gather->inputs[FR_TABLE_VALUES];
    for (size_t i = lowering->graph->nodes.count; i-- > 0;) {
        const fr_node *node = lowering->graph->nodes.items[i];
        if (fr_node_is(node, OP_MS_MatMulNBits) && ferrule_node_int(node, "bits", 4) == table->bits &&
            ferrule_node_int(node, "block_size", 0) == table->block &&
            ferrule_node_int(node, "N", 0) == values->shape.dims[0] &&
            ferrule_node_int(node, "K", 0) == values->shape.dims[1] * 8 / table->bits &&
            have_same_elements(node->inputs[FR_NBITS_B], values) &&
            have_same_elements(node->inputs[FR_NBITS_SCALES], gather->inputs[FR_TABLE_SCALES]) &&
            have_same_elements(fr_node_input(node, FR_NBITS_ZERO_POINTS), fr_node_input(gather, FR_TABLE_ZERO_POINTS)))
            return node;
    }
    return NULL;
}

static fr_status read_stored_table(cpu_lowering *lowering, const fr_node *node, stored_table *table) {
    const fr_edge *values = node->inputs[FR_TABLE_VALUES], *zero_points = fr_node_input(node, FR_TABLE_ZERO_POINTS);
    cpu_constant constant;
    table->weight = origin_of(values);
    if (fr_cpu_is_table(table->weight) && table->weight->tensor.shape.dims[0] == values->shape.dims[0]) {
        const cpu_device *cpu = lowering->device->state;
        void *elements;
        FR_TRY(fr_cpu_table_of(cpu->tables, table->weight, &table->lazy, &elements));
        table->values = elements;
    } else {
        FR_TRY(fr_cpu_read_constant(lowering, values, &constant));
        table->values = constant.elements;
    }
    if (zero_points) {
        FR_TRY(fr_cpu_read_constant(lowering, zero_points, &constant));
        table->zero_points = constant.elements;
    }
    FR_TRY(fr_cpu_read_constant(lowering, node->inputs[FR_TABLE_SCALES], &constant));
    table->scales = constant.elements;
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const ferrule_dtype dtype = node->inputs[FR_TABLE_VALUES]->type.dtype;
    const int bits = dtype == FERRULE_UINT8 ? (int)ferrule_node_int(node, "bits", 4) : 8;
    stored_table table = {.bits = bits,
                          .is_signed = dtype == FERRULE_INT4,
                          .default_zero_point = dtype == FERRULE_UINT8 ? 1 << (bits - 1) : 0,
                          .block = ferrule_node_int(node, "block_size", 128),
                          .blocks = node->inputs[FR_TABLE_SCALES]->shape.dims[1]};
    const fr_node *matmul = tied_matmul(lowering, node, &table);
    if (!matmul) {
        FR_TRY(read_stored_table(lowering, node, &table));
        return add_step(lowering, node, "low-bit gather", (lookup_step){.read_row = read_stored_row, .stored = table});
    }
    lookup_step planned = {.read_row = read_lowbit_column};
    FR_TRY(fr_cpu_pack_lowbit(lowering, matmul, &planned.lowbit));
    return add_step(lowering, node, "tied low-bit gather", planned);
}

static const char *check(const ferrule_device *device, const fr_node *node) {
    (void)device;
    int64_t gathered = ferrule_node_int(node, "gather_axis", 0), quantised = ferrule_node_int(node, "quantize_axis", 1);
    const fr_edge *values = node->inputs[FR_TABLE_VALUES];
    if (!fr_dtype_in(node->inputs[FR_TABLE_SCALES]->type.dtype, CPU_FLOATS))
        return "its scales are not float32, float16 or bfloat16";
    bool by_rows = values->shape.rank == 2 && (gathered == 0 || gathered == -2) && (quantised == 1 || quantised == -1);
    return by_rows ? NULL : "it does not gather the rows of a matrix that is quantised along them";
}

CPU_CONVERTER(quantised_gather, FR_OPS(MS_GatherBlockQuantized),
              FERRULE_BIT(FERRULE_UINT8) | FERRULE_BIT(FERRULE_UINT4) | FERRULE_BIT(FERRULE_INT4), convert,
              .domain = FR_MICROSOFT,
              .constant_inputs = FERRULE_BIT(FR_TABLE_VALUES) | FERRULE_BIT(FR_TABLE_SCALES) |
                                 FERRULE_BIT(FR_TABLE_ZERO_POINTS),
              .check = check);
