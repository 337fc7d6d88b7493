// ferrule.Forest. Many samples are divided into blocks, each of which goes through one tree after another while that is
// in the cache. A few samples go through many trees at once instead, and threads divide the trees.
#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/forest/layout.h"

// With fewer samples than this, a tree has too few walkers to hide the latency of their loads.
#define MIN_BLOCK_ROWS 24

typedef struct forest_step {
    cpu_forest forest;
    int64_t rows, row_stride, feature_stride, element_bytes;
    int64_t block_rows; // 0 for a few samples
    int64_t walk_cost;  // of one sample in one tree
    cpu_ref samples, scores, best;
    const cpu_thread_scratch *scratch; // a block's keys and then its sums
    cpu_ref keys, leaves, sums;        // of a few samples
} forest_step;

static cpu_forest_rows rows_from(const forest_step *step, const cpu_context *context, int64_t first, int64_t count) {
    char *samples = cpu_at(context, step->samples), *scores = cpu_at(context, step->scores);
    int64_t *best = cpu_at(context, step->best);
    return (cpu_forest_rows){count,
                             samples + first * step->row_stride * step->element_bytes,
                             step->row_stride,
                             step->feature_stride,
                             scores ? scores + first * step->forest.counts.targets * step->element_bytes : NULL,
                             best ? best + first : NULL};
}

static int64_t block_key_count(const cpu_forest *forest) {
    return forest->counts.columns * CPU_FOREST_STRIDE;
}

static void score_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const forest_step *step = params;
    uint32_t *keys = cpu_scratch_at(context, step->scratch, thread);
    for (int64_t first = begin * step->block_rows; first < end * step->block_rows; first += step->block_rows) {
        cpu_forest_rows rows = rows_from(step, context, first, fr_min(step->block_rows, step->rows - first));
        context->target->isa.forest->score_block(&step->forest, &rows, keys, keys + block_key_count(&step->forest));
    }
}

static fr_status run_blocks(const void *params, const cpu_context *context) {
    const forest_step *step = params;
    int64_t row_cost = step->forest.counts.trees * step->walk_cost + step->forest.counts.columns;
    fr_cpu_parallel(context, fr_ceil_div(step->rows, step->block_rows), step->block_rows * row_cost, score_blocks,
                    step);
    return NULL;
}

// An item is one sample in one block of trees.
static void walk_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const forest_step *step = params;
    const cpu_forest_counts *counts = &step->forest.counts;
    uint32_t *keys = cpu_at(context, step->keys), *leaves = cpu_at(context, step->leaves);
    for (int64_t item = begin; item < end; item++) {
        int64_t row = item % step->rows;
        context->target->isa.forest->walk_trees(&step->forest, item / step->rows,
                                                keys + cpu_small_block_offset(&step->forest, row),
                                                leaves + row * counts->trees);
    }
}

static fr_status run_few(const void *params, const cpu_context *context) {
    const forest_step *step = params;
    const cpu_forest_kernels *kernels = context->target->isa.forest;
    cpu_forest_rows rows = rows_from(step, context, 0, step->rows);
    int64_t trees = step->forest.counts.trees;
    kernels->key_rows(&step->forest, &rows, cpu_at(context, step->keys));
    fr_cpu_parallel(context, fr_ceil_div(trees, CPU_FOREST_BLOCK) * step->rows,
                    fr_min(trees, CPU_FOREST_BLOCK) * step->walk_cost, walk_blocks, step);
    kernels->score_leaves(&step->forest, &rows, cpu_at(context, step->leaves), cpu_at(context, step->sums));
    return NULL;
}

// An output that nothing reads keeps a zeroed view.
static fr_status make_output(cpu_lowering *lowering, const fr_edge *edge, fr_view *view) {
    *view = (fr_view){0};
    if (!edge || !fr_edge_is_read(edge)) return NULL;
    return fr_cpu_output(lowering, edge, NULL, view);
}

static fr_status add_scratch(cpu_lowering *lowering, forest_step *step) {
    const cpu_forest_counts *counts = &step->forest.counts;
    const int64_t word = sizeof(uint32_t), sum_bytes = counts->width * step->element_bytes;
    if (step->block_rows)
        return fr_cpu_thread_scratch(lowering, block_key_count(&step->forest) * word + step->block_rows * sum_bytes,
                                     &step->scratch);
    FR_TRY(fr_cpu_temporary(lowering, fr_round_up(step->rows, CPU_FOREST_SMALL_BLOCK) * counts->columns * word,
                            &step->keys));
    FR_TRY(fr_cpu_temporary(lowering, step->rows * counts->trees * word, &step->leaves));
    return fr_cpu_temporary(lowering, sum_bytes, &step->sums);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view samples, scores, best;
    cpu_forest forest;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &samples));
    FR_TRY(fr_cpu_prepare_forest(lowering, node->table, samples.dtype, &forest));
    FR_TRY(make_output(lowering, node->outputs[0], &scores));
    FR_TRY(make_output(lowering, fr_node_output(node, 1), &best));

    int64_t rows = samples.shape.dims[0], size = (int64_t)ferrule_dtype_size(samples.dtype);
    int64_t share = fr_round_up(fr_ceil_div(rows, lowering->threads), CPU_FOREST_SWEEP);
    int64_t block_rows = rows < MIN_BLOCK_ROWS ? 0 : fr_min(share, CPU_FOREST_BLOCK);
    double bytes = (double)size * (double)(fr_shape_count(&samples.shape) + rows * forest.counts.targets);
    forest_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "forest", block_rows ? run_blocks : run_few,
                                                                   sizeof *step, node->flops, bytes});
    FR_NEED(step);
    *step = (forest_step){forest, rows, samples.strides[0], samples.strides[1], size, block_rows};
    step->walk_cost = 4 * (int64_t)(forest.block_walks[0].steps + 2); // a step takes as long as moving 4 floats
    step->samples = fr_cpu_use(lowering, &samples);
    if (scores.dtype) step->scores = fr_cpu_use(lowering, &scores);
    if (best.dtype) step->best = fr_cpu_use(lowering, &best);
    return add_scratch(lowering, step);
}

CPU_CONVERTER(forest, FR_OPS(INNER_Forest), FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64), convert,
              .domain = FR_INNER);
