// NegativeLogLikelihoodLoss, which SoftmaxCrossEntropyLoss also ends in.
#include <inttypes.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "cpu/scalars.h"
#include "ops/rules.h"

#define TILE_TARGETS 2048

enum { TARGETS, SCORES, LOSSES, WEIGHTS };

// What one tile has found. The tiles are the same on any number of threads, and so is their sum.
typedef struct tally {
    double loss, weight;
    bool has_bad_target;
    int64_t bad_target;
} tally;

typedef struct loss_step {
    const fr_node *node;
    cpu_ref refs[4], tallies;
    cpu_tiling tiling; // over the targets
    int64_t classes, class_stride, ignored;
    bool ignores, is_double, has_long_targets, reduces, averages;
} loss_step;

static tally tally_tile(const loss_step *given, const cpu_context *context, const cpu_tile *tile) {
    const loss_step step = *given;
    const void *targets = cpu_at(context, step.refs[TARGETS]), *scores = cpu_at(context, step.refs[SCORES]);
    const void *weights = cpu_at(context, step.refs[WEIGHTS]);
    void *losses = cpu_at(context, step.refs[LOSSES]);
    // The targets and the losses are dense.
    const int64_t first = cpu_tile_offset(tile, &step.tiling, TARGETS), end = first + tile->columns;
    int64_t at = cpu_tile_offset(tile, &step.tiling, SCORES);
    tally found = {0};
    for (int64_t i = first; i < end; i++, at += step.tiling.columns.strides[SCORES]) {
        const int64_t target = step.has_long_targets ? ((const int64_t *)targets)[i] : ((const int32_t *)targets)[i];
        double loss = 0;
        if (!step.ignores || target != step.ignored) {
            if (target < 0 || target >= step.classes) return (tally){.has_bad_target = true, .bad_target = target};
            const double weight = weights ? cpu_get_real(weights, target, step.is_double) : 1;
            loss = -weight * cpu_get_real(scores, at + target * step.class_stride, step.is_double);
            found.weight += weight;
        }
        found.loss += loss;
        if (!step.reduces) cpu_set_real(losses, i, loss, step.is_double);
    }
    return found;
}

static void tally_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const loss_step *step = params;
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling))
        ((tally *)cpu_at(context, step->tallies))[i] = tally_tile(step, context, &tile);
}

static fr_status finish(const loss_step *step, const cpu_context *context) {
    const tally *tallies = cpu_at(context, step->tallies);
    double loss = 0, weight = 0;
    for (int64_t i = 0, count = fr_cpu_tile_count(&step->tiling); i < count; i++) {
        FR_CHECK_INPUT(!tallies[i].has_bad_target, "target %" PRId64 " is not one of %" PRId64 " classes",
                       tallies[i].bad_target, step->classes);
        loss += tallies[i].loss;
        weight += tallies[i].weight;
    }
    if (step->reduces)
        cpu_set_real(cpu_at(context, step->refs[LOSSES]), 0, step->averages ? loss / weight : loss, step->is_double);
    return NULL;
}

static fr_status run(const void *params, const cpu_context *context) {
    enum { TARGET_COST = 16 }; // see fr_cpu_parallel
    const loss_step *step = params;
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), TARGET_COST * step->tiling.tile_columns, tally_tiles,
                    step);
    return fr_node_context(finish(step, context), step->node);
}

// The view of the first class's scores, in the shape of the targets.
static fr_view without_classes(fr_view scores) {
    scores.shape.rank--;
    for (int axis = 1; axis < scores.shape.rank; axis++) {
        scores.shape.dims[axis] = scores.shape.dims[axis + 1];
        scores.strides[axis] = scores.strides[axis + 1];
    }
    return scores;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *weights = fr_node_input(node, 2);
    fr_view views[4];
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &views[TARGETS]));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &views[SCORES]));
    if (weights) FR_TRY(fr_cpu_dense_view(lowering, weights, NULL, &views[WEIGHTS]));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &views[LOSSES]));
    loss_step *step = fr_cpu_add_node_step(lowering, node, "loss", run, sizeof *step);
    FR_NEED(step);
    const char *reduction = ferrule_node_string(node, "reduction", "mean");
    *step = (loss_step){.node = node,
                        .classes = views[SCORES].shape.dims[1],
                        .class_stride = views[SCORES].strides[1],
                        .ignored = ferrule_node_int(node, "ignore_index", 0),
                        .ignores = ferrule_node_find_attribute(node, "ignore_index", FERRULE_ATTRIBUTE_INT) != NULL,
                        .is_double = views[SCORES].dtype == FERRULE_FLOAT64,
                        .has_long_targets = views[TARGETS].dtype == FERRULE_INT64,
                        .reduces = strcmp(reduction, "none") != 0,
                        .averages = strcmp(reduction, "mean") == 0};
    for (int i = 0; i < (weights ? 4 : 3); i++) step->refs[i] = fr_cpu_use(lowering, &views[i]);
    views[SCORES] = without_classes(views[SCORES]);
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, 2, NULL, 0);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows.size = tiling->tile_rows = 1;
    tiling->tile_columns = fr_min(tiling->columns.size, TILE_TARGETS);
    return fr_cpu_temporary(lowering, fr_cpu_tile_count(tiling) * (int64_t)sizeof(tally), &step->tallies);
}

CPU_CONVERTER(loss, FR_OPS(NegativeLogLikelihoodLoss), FR_FLOATS, convert);
