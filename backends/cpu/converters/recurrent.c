// RNN, GRU and LSTM. One GEMM computes the input's share of the gates for all time steps. Then each direction, and each
// block of the batch, goes through the time steps on a thread of its own.
#include "ops/nn/recurrent.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/recurrent_weights.h"
#include "cpu/kernels/recurrent.h"
#include "cpu/layout.h"
#include "cpu/matrix_winograd.h"
#include "cpu/scaled_dense.h"

enum { IN_X, IN_W, IN_R, IN_BIAS, IN_LENGTHS, IN_H, IN_C, IN_PEEPHOLES };

// Where the rows of a tensor start, in elements.
typedef struct row_layout {
    cpu_ref ref;
    int64_t step, direction, row;
} row_layout;

typedef struct direction {
    cpu_cell cell;
    cpu_recurrent_weights weights;     // R; for GRU, of the update and reset gates
    cpu_recurrent_weights new_weights; // GRU's, of the new gate
    const float *new_bias;             // GRU's, if the reset gate scales it
} direction;

typedef struct recurrent_step {
    const cpu_recurrent_kernels *kernels;
    const fr_node *node;
    fr_recurrence r;
    cpu_matrix input_weights;
    cpu_winograd_gemm input_winograd;
    cpu_scaled_matrix scaled_input_weights; // takes the place of those two if it has panels
    const float *bias;
    direction directions[2];
    cpu_ref x, lengths, workspace;
    int64_t x_stride, thread_bytes; // the latter of the workspace, during the time steps
    row_layout gates, y, h, c, extra;
    int64_t block_rows, blocks;
    bool shares_gemms; // the weights exceed one core's L2, so all threads share each time step's GEMM
} recurrent_step;

// The work of one thread: some rows of the batch, in one direction, through all time steps.
typedef struct walk {
    const recurrent_step *step;
    const cpu_context *context;
    int direction;
    int64_t first, rows;
    char *workspace;
} walk;

static float *row_at(const walk *w, const row_layout *layout, int64_t t, int64_t row) {
    float *base = cpu_at(w->context, layout->ref);
    return base ? base + t * layout->step + w->direction * layout->direction + (w->first + row) * layout->row : NULL;
}

static void add_gemm(const walk *w, const row_layout *left, const cpu_recurrent_weights *weights, float *sums,
                     int64_t stride, bool backwards) {
    const float *rows = row_at(w, left, 0, 0);
    cpu_gemm gemm = {.M = w->rows, .a = rows, .a_stride = left->row, .c = sums, .c_stride = stride, .accumulate = true};
    if (w->step->shares_gemms)
        fr_cpu_share_recurrent_product(w->context, &gemm, weights, w->workspace);
    else
        fr_cpu_add_recurrent_product(&gemm, weights, backwards, w->workspace);
}

// Runs the cell at time `t`. Past a row's sequence length, its output is 0 and its state is left as it is.
static void run_cells(const walk *w, cpu_cell_fn function, int64_t t) {
    const recurrent_step *step = w->step;
    const int32_t *lengths = cpu_at(w->context, step->lengths);
    for (int64_t i = 0; i < w->rows; i++) {
        cpu_cell_row row = {row_at(w, &step->gates, t, i), row_at(w, &step->h, 0, i), row_at(w, &step->c, 0, i),
                            row_at(w, &step->extra, 0, i), row_at(w, &step->y, t, i)};
        if (!lengths || t < lengths[w->first + i]) {
            function(&step->directions[w->direction].cell, &row);
            continue;
        }
        size_t bytes = (size_t)step->r.hidden * sizeof(float);
        memset(row.y, 0, bytes);
        if (row.extra) memset(row.extra, 0, bytes);
        if (lengths[w->first + i] > 0) continue;
        memset(row.h, 0, bytes);
        if (row.c) memset(row.c, 0, bytes);
    }
}

static void add_new_gate(const walk *w, int64_t t, bool backwards) {
    const recurrent_step *step = w->step;
    const direction *d = &step->directions[w->direction];
    int64_t hidden = step->r.hidden;
    if (!step->r.linear_before_reset) {
        run_cells(w, step->kernels->gru_reset, t);
        add_gemm(w, &step->extra, &d->new_weights, row_at(w, &step->gates, t, 0) + 2 * hidden, step->gates.row,
                 backwards);
        return;
    }
    for (int64_t i = 0; i < w->rows; i++)
        memcpy(row_at(w, &step->extra, 0, i), d->new_bias, (size_t)hidden * sizeof(float));
    add_gemm(w, &step->h, &d->new_weights, row_at(w, &step->extra, 0, 0), step->extra.row, backwards);
}

static void run_walks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const recurrent_step *step = params;
    const fr_recurrence *r = &step->r;
    cpu_cell_fn cell = r->cell == FR_CELL_LSTM  ? step->kernels->lstm
                       : r->cell == FR_CELL_GRU ? step->kernels->gru
                                                : step->kernels->rnn;
    for (int64_t item = begin; item < end; item++) {
        int64_t first = item % step->blocks * step->block_rows;
        walk w = {step, context, (int)(item / step->blocks), first, fr_min(step->block_rows, r->batch - first)};
        if (step->thread_bytes) w.workspace = (char *)cpu_at(context, step->workspace) + thread * step->thread_bytes;
        for (int64_t i = 0; i < r->steps; i++) {
            int64_t t = r->reverse || w.direction == 1 ? r->steps - 1 - i : i;
            add_gemm(&w, &step->h, &step->directions[w.direction].weights, row_at(&w, &step->gates, t, 0),
                     step->gates.row, i % 2);
            if (r->cell == FR_CELL_GRU) add_new_gate(&w, t, i % 2);
            run_cells(&w, cell, t);
        }
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const recurrent_step *step = params;
    const fr_recurrence *r = &step->r;
    const int32_t *lengths = cpu_at(context, step->lengths);
    for (int64_t i = 0; lengths && i < r->batch; i++) {
        if (lengths[i] >= 0 && lengths[i] <= r->steps) continue;
        return fr_node_context(fr_error(FERRULE_INVALID_ARGUMENT,
                                        "a sequence length of %" PRId32 " is outside 0 to %" PRId64, lengths[i],
                                        r->steps),
                               step->node);
    }
    cpu_gemm input_gemm = {.M = r->steps * r->batch,
                           .a = cpu_at(context, step->x),
                           .a_stride = step->x_stride,
                           .c = cpu_at(context, step->gates.ref),
                           .c_stride = step->input_weights.N,
                           .bias = step->bias};
    if (step->scaled_input_weights.words.panels)
        fr_cpu_scaled_gemm(context, &input_gemm, &step->scaled_input_weights, NULL, cpu_at(context, step->workspace));
    else
        fr_cpu_winograd_gemm(context, &input_gemm, &step->input_weights, NULL, &step->input_winograd);
    int64_t walks = r->directions * step->blocks;
    enum { WEIGHT_COST = 3, GATE_COST = 4 }; // see fr_cpu_parallel
    if (step->shares_gemms)
        run_walks(step, context, 0, walks, 0);
    else
        fr_cpu_parallel(context, walks,
                        r->steps * r->gates * r->hidden *
                            (r->hidden * (step->block_rows + WEIGHT_COST) / CPU_MULTIPLIES_PER_COST + GATE_COST),
                        run_walks, step);
    return NULL;
}

// ---- Lowering ----

static bool function_of(const fr_gate_activation *gate, fr_activation *function) {
    switch (gate->function) {
    case FR_GATE_SIGMOID: *function = (fr_activation){FR_ACT_SIGMOID}; return true;
    case FR_GATE_TANH: *function = (fr_activation){FR_ACT_TANH}; return true;
    case FR_GATE_RELU: *function = (fr_activation){FR_ACT_CLAMP, 0, INFINITY}; return true;
    case FR_GATE_LEAKY_RELU: *function = (fr_activation){FR_ACT_LEAKY_RELU, gate->alpha}; return true;
    case FR_GATE_HARD_SIGMOID: *function = (fr_activation){FR_ACT_HARD_SIGMOID, gate->alpha, gate->beta}; return true;
    default: return false;
    }
}

static bool describe_cell(const fr_node *node, const fr_recurrence *r, int index, cpu_cell *cell) {
    *cell = (cpu_cell){.hidden = r->hidden,
                       .is_default = isinf(r->clip) && !r->input_forget && !fr_node_input(node, IN_PEEPHOLES),
                       .clip = r->clip,
                       .input_forget = r->input_forget,
                       .linear_before_reset = r->linear_before_reset};
    int functions = r->cell == FR_CELL_LSTM ? 3 : r->cell == FR_CELL_GRU ? 2 : 1;
    for (int i = 0; i < functions; i++) {
        if (!function_of(&r->activations[index][i], &cell->functions[i])) return false;
        cell->is_default &= cell->functions[i].kind == (i == 0 && functions > 1 ? FR_ACT_SIGMOID : FR_ACT_TANH);
    }
    return true;
}

static bool has_constant_weights(const fr_node *node) {
    static const int inputs[] = {IN_W, IN_R, IN_BIAS, IN_PEEPHOLES};
    for (size_t i = 0; i < FR_COUNT_OF(inputs); i++)
        if (fr_node_input(node, inputs[i]) && !node->inputs[inputs[i]]->weight) return false;
    return true;
}

// `count` rows of a weight that is stored as [rows, K], from row `first` on.
static cpu_matrix_source rows_of(const fr_edge *edge, int64_t first, int64_t count) {
    int64_t K = edge->shape.dims[2];
    return (cpu_matrix_source){edge->weight, first * K, K, count, .transposed = true};
}

static fr_status pack_rows(cpu_lowering *lowering, const recurrent_step *step, int64_t first, int64_t count,
                           cpu_recurrent_weights *weights) {
    const cpu_matrix_source source = rows_of(step->node->inputs[IN_R], first, count);
    return fr_cpu_pack_recurrent_weights(lowering, step->node, &source, step->r.batch, weights);
}

static fr_status prepare_biases(cpu_lowering *lowering, recurrent_step *step) {
    const fr_recurrence *r = &step->r;
    int64_t width = r->gates * r->hidden;
    int64_t summed = r->cell == FR_CELL_GRU && r->linear_before_reset ? 2 * r->hidden : width;
    float *bias = fr_arena_alloc(lowering->arena, (size_t)(r->directions * width) + FR_ALIGNMENT, sizeof *bias);
    FR_NEED(step->bias = bias);
    const float *given = NULL;
    if (fr_node_input(step->node, IN_BIAS)) FR_TRY(fr_cpu_read_floats(lowering, step->node->inputs[IN_BIAS], &given));
    for (int d = 0; d < r->directions; d++, bias += width) {
        step->directions[d].new_bias = given ? given + (2 * d + 1) * width + summed : bias;
        for (int64_t i = 0; given && i < width; i++)
            bias[i] = given[2 * d * width + i] + (i < summed ? given[(2 * d + 1) * width + i] : 0);
    }
    return NULL;
}

static fr_status prepare_weights(cpu_lowering *lowering, recurrent_step *step) {
    const fr_recurrence *r = &step->r;
    const fr_node *node = step->node;
    int64_t width = r->gates * r->hidden, main = r->cell == FR_CELL_GRU ? 2 * r->hidden : width;
    const float *peepholes = NULL;
    if (fr_node_input(node, IN_PEEPHOLES)) FR_TRY(fr_cpu_read_floats(lowering, node->inputs[IN_PEEPHOLES], &peepholes));
    const cpu_matrix_source source = rows_of(node->inputs[IN_W], 0, r->directions * width);
    FR_TRY(fr_cpu_pack_scaled_layer(lowering, node, &source, r->steps * r->batch, &step->scaled_input_weights));
    step->input_weights = step->scaled_input_weights.words;
    if (!step->input_weights.panels) FR_TRY(fr_cpu_pack_weight(lowering, &source, &step->input_weights));
    for (int i = 0; i < r->directions; i++) {
        direction *d = &step->directions[i];
        if (peepholes) d->cell.peepholes = peepholes + 3 * r->hidden * i;
        FR_TRY(pack_rows(lowering, step, i * width, main, &d->weights));
        if (main < width) FR_TRY(pack_rows(lowering, step, i * width + main, r->hidden, &d->new_weights));
    }
    return prepare_biases(lowering, step);
}

// Makes the memory of a state, which is the node's output if it has that one, and fills it with its first value.
static fr_status start_state(cpu_lowering *lowering, const recurrent_step *step, int input, int output,
                             fr_view *state) {
    const fr_recurrence *r = &step->r;
    const fr_edge *first = fr_node_input(step->node, input), *last = fr_node_output(step->node, output);
    fr_shape shape = r->batch_first ? (fr_shape){3, {r->batch, r->directions, r->hidden}}
                                    : (fr_shape){3, {r->directions, r->batch, r->hidden}};
    fr_view source;
    FR_TRY(first ? fr_cpu_view(lowering, first, &source) : fr_cpu_scalar_view(lowering, FERRULE_FLOAT32, 0, &source));
    source = fr_view_broadcast(&source, &shape);
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_FLOAT32, &shape, NULL, state));
    if (last) fr_cpu_bind(lowering, last, state);
    return fr_cpu_copy(lowering, step->node, &source, state);
}

static row_layout state_layout(cpu_lowering *lowering, const fr_recurrence *r, const fr_view *state) {
    return (row_layout){fr_cpu_use(lowering, state), 0, state->strides[r->batch_first],
                        state->strides[!r->batch_first]};
}

// Directions go beside each other in a row, which is how the next layer reads them.
static fr_status place_sequence(cpu_lowering *lowering, const recurrent_step *step, fr_view *y) {
    static const fr_order directions_inside = {{0, 2, 1, 3}};
    const fr_edge *edge = fr_node_output(step->node, 0);
    return fr_cpu_output(lowering, edge, step->r.batch_first || edge->is_output ? NULL : &directions_inside, y);
}

static void share_work(recurrent_step *step, int threads) {
    const fr_recurrence *r = &step->r;
    int64_t blocks = fr_clamp(threads / r->directions, 1, fr_ceil_div(r->batch, step->input_weights.kernel->tile_rows));
    const cpu_scaled_matrix *scaled = &step->directions[0].weights.scaled;
    int64_t elements_in_word = scaled->words.panels ? scaled->format->depth : 1;
    int64_t bytes = r->gates * r->hidden * r->hidden * (int64_t)sizeof(float) / elements_in_word;
    step->shares_gemms = threads > blocks * r->directions && bytes > step->input_weights.target->processor.l2_bytes;
    step->block_rows = step->shares_gemms ? r->batch : fr_ceil_div(r->batch, blocks);
    step->blocks = fr_ceil_div(r->batch, step->block_rows);
}

// The least among its products'.
static fr_precision precision_of(const recurrent_step *step) {
    fr_precision least = cpu_scaled_precision(&step->scaled_input_weights);
    for (const direction *d = step->directions; d < step->directions + step->r.directions; d++)
        least = fr_max(least,
                       fr_max(cpu_scaled_precision(&d->weights.scaled), cpu_scaled_precision(&d->new_weights.scaled)));
    return least;
}

// Gives the products what they need besides their weights. The input's GEMM and the time steps share one workspace.
static fr_status plan_products(cpu_lowering *lowering, recurrent_step *step) {
    const int64_t rows = step->r.steps * step->r.batch;
    for (const direction *d = step->directions; d < step->directions + step->r.directions; d++)
        step->thread_bytes =
            fr_max(step->thread_bytes, fr_max(fr_cpu_recurrent_workspace_bytes(&d->weights, step->block_rows),
                                              fr_cpu_recurrent_workspace_bytes(&d->new_weights, step->block_rows)));
    int64_t bytes = lowering->threads * step->thread_bytes;
    const cpu_matrix_source source = rows_of(step->node->inputs[IN_W], 0, step->input_weights.N);
    if (step->scaled_input_weights.words.panels)
        bytes = fr_max(bytes, fr_cpu_scaled_workspace_bytes(&step->scaled_input_weights, rows, lowering->threads));
    else
        FR_TRY(fr_cpu_plan_winograd_gemm(lowering, &source, &step->input_weights, rows, &step->input_winograd));
    return bytes ? fr_cpu_temporary(lowering, bytes, &step->workspace) : NULL;
}

static fr_status add_step(cpu_lowering *lowering, const recurrent_step *prepared) {
    const fr_node *node = prepared->node;
    const fr_recurrence *r = &prepared->r;
    bool has_lengths = fr_node_input(node, IN_LENGTHS), has_y = fr_node_output(node, 0);
    fr_view x, lengths, h, c, y;
    int64_t x_stride = 0, width = r->directions * r->gates * r->hidden, size = sizeof(float);
    FR_TRY(fr_cpu_rows_view(lowering, node->inputs[IN_X], 2, &x, &x_stride));
    if (has_lengths) FR_TRY(fr_cpu_dense_view(lowering, node->inputs[IN_LENGTHS], NULL, &lengths));
    FR_TRY(start_state(lowering, prepared, IN_H, 1, &h));
    if (r->cell == FR_CELL_LSTM) FR_TRY(start_state(lowering, prepared, IN_C, 2, &c));
    if (has_y) FR_TRY(place_sequence(lowering, prepared, &y));

    double bytes = (double)size * (double)(width * (r->input + r->hidden) + fr_shape_count(&x.shape));
    recurrent_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, "recurrent", run, sizeof *step, node->flops, bytes,
                                                   .is_float_gemm = true, precision_of(prepared)});
    FR_NEED(step);
    *step = *prepared;
    step->x = fr_cpu_use(lowering, &x);
    step->x_stride = x_stride;
    if (has_lengths) step->lengths = fr_cpu_use(lowering, &lengths);
    step->h = state_layout(lowering, r, &h);
    if (r->cell == FR_CELL_LSTM) step->c = state_layout(lowering, r, &c);
    if (has_y)
        step->y = (row_layout){fr_cpu_use(lowering, &y), y.strides[r->batch_first], y.strides[1 + r->batch_first],
                               y.strides[r->batch_first ? 0 : 2]};
    row_layout spare = {.direction = r->batch * r->hidden, .row = r->hidden};
    int64_t spare_bytes = r->directions * spare.direction * size;
    if (!has_y) {
        step->y = spare;
        FR_TRY(fr_cpu_temporary(lowering, spare_bytes, &step->y.ref));
    }
    if (r->cell == FR_CELL_GRU) {
        step->extra = spare;
        FR_TRY(fr_cpu_temporary(lowering, spare_bytes, &step->extra.ref));
    }
    step->gates = (row_layout){.step = r->batch_first ? width : r->batch * width,
                               .direction = r->gates * r->hidden,
                               .row = r->batch_first ? r->steps * width : width};
    FR_TRY(fr_shape_check(&(fr_shape){2, {r->steps * r->batch, width}}));
    FR_TRY(plan_products(lowering, step));
    return fr_cpu_temporary(lowering, r->steps * r->batch * width * size, &step->gates.ref);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    recurrent_step step = {lowering->target->isa.recurrent, node};
    FR_TRY(fr_recurrence_of(node, &node->inputs[IN_X]->shape, &node->inputs[IN_R]->shape, &step.r));
    bool is_covered = has_constant_weights(node);
    for (int i = 0; i < step.r.directions; i++) is_covered &= describe_cell(node, &step.r, i, &step.directions[i].cell);
    if (!is_covered) return fr_cpu_generic_step(lowering, node);
    FR_TRY(prepare_weights(lowering, &step));
    share_work(&step, lowering->threads);
    return add_step(lowering, &step);
}

CPU_CONVERTER(recurrent, FR_OPS(RNN, GRU, LSTM), CPU_FLOATS, convert);
