// NonMaxSuppression.
#include "ops/nn/suppression.h"

#include <math.h>
#include <stdlib.h>

#include "ops/nn/checks.h"

enum { BOXES, SCORES, MOST_BOXES, MOST_OVERLAP, LEAST_SCORE };

typedef struct candidate {
    float score, low[2], high[2];
    int64_t index;
} candidate;

static fr_status suppression_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    FR_TRY(fr_inputs_among(node, ~FR_INPUT(MOST_BOXES), FERRULE_BIT(FERRULE_FLOAT32)));
    return fr_expect_dtype(node, MOST_BOXES, FERRULE_BIT(FERRULE_INT64));
}

fr_status fr_suppression_of(const fr_node *node, const fr_tensor *const *in, fr_suppression *s) {
    fr_call call = {node, in};
    FR_TRY(fr_input_has_rank(&call, SCORES, 3, 3));
    const int64_t *dims = in[SCORES]->shape.dims;
    FR_TRY(fr_input_has_shape(&call, BOXES, FR_SHAPE(dims[0], dims[2], 4)));
    *s = (fr_suppression){in[BOXES]->data,
                          in[SCORES]->data,
                          dims[0],
                          dims[1],
                          dims[2],
                          .centred = ferrule_node_int(node, "center_point_box", 0),
                          .has_least_score = fr_call_input(&call, LEAST_SCORE)};
    FR_TRY(fr_call_int(&call, MOST_BOXES, &s->most_boxes));
    FR_TRY(fr_call_real(&call, MOST_OVERLAP, &s->most_overlap));
    FR_CHECK_INPUT(s->most_overlap >= 0 && s->most_overlap <= 1, "'iou_threshold' must be from 0 to 1");
    return fr_call_real(&call, LEAST_SCORE, &s->least_score);
}

static candidate candidate_of(const float *box, bool centred, float score, int64_t index) {
    candidate c = {score, .index = index};
    for (int axis = 0; axis < 2; axis++) {
        c.low[axis] = centred ? box[axis] - box[axis + 2] / 2 : fminf(box[axis], box[axis + 2]);
        c.high[axis] = centred ? box[axis] + box[axis + 2] / 2 : fmaxf(box[axis], box[axis + 2]);
    }
    return c;
}

static int best_first(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

// Intersection over union.
static float overlap_of(const candidate *a, const candidate *b) {
    float shared = 1, area_a = 1, area_b = 1;
    for (int axis = 0; axis < 2; axis++) {
        float low = a->low[axis] > b->low[axis] ? a->low[axis] : b->low[axis];
        float high = a->high[axis] < b->high[axis] ? a->high[axis] : b->high[axis];
        if (!(high > low)) return 0;
        shared *= high - low;
        area_a *= a->high[axis] - a->low[axis];
        area_b *= b->high[axis] - b->low[axis];
    }
    return shared / (area_a + area_b - shared);
}

// Leaves the boxes that one class of one image keeps at the front of `candidates`, and returns how many.
static int64_t select_boxes(const fr_suppression *s, int64_t row, candidate *candidates) {
    int64_t count = 0, kept = 0;
    for (int64_t i = 0; i < s->count; i++) {
        float score = s->scores[row * s->count + i];
        if (s->has_least_score ? score > s->least_score : !isnan(score))
            candidates[count++] = candidate_of(s->boxes + (row / s->classes * s->count + i) * 4, s->centred, score, i);
    }
    qsort(candidates, count, sizeof *candidates, best_first);
    for (int64_t i = 0; i < count && kept < s->most_boxes; i++) {
        int64_t j = 0;
        while (j < kept && !(overlap_of(&candidates[i], &candidates[j]) > s->most_overlap)) j++;
        if (j == kept) candidates[kept++] = candidates[i];
    }
    return kept;
}

static fr_status suppress(const fr_suppression *s, fr_arena *arena, ferrule_value **output) {
    FR_LIST(int64_t) selected = {0};
    candidate *candidates = fr_arena_alloc(arena, s->count, sizeof *candidates);
    FR_NEED(candidates);
    for (int64_t row = 0; s->count > 0 && row < s->batch * s->classes; row++) {
        for (int64_t i = 0, kept = select_boxes(s, row, candidates); i < kept; i++)
            FR_NEED(FR_PUSH(arena, selected, row / s->classes) && FR_PUSH(arena, selected, row % s->classes) &&
                    FR_PUSH(arena, selected, candidates[i].index));
    }
    return fr_value_from_tensor(&(fr_tensor){FERRULE_INT64, {2, {(int64_t)selected.count / 3, 3}}, selected.items},
                                output);
}

static fr_status suppression_evaluate(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_tensor *in[LEAST_SCORE + 1] = {&inputs[BOXES]->tensor, &inputs[SCORES]->tensor};
    for (int i = MOST_BOXES; i <= LEAST_SCORE; i++) in[i] = fr_node_input(node, i) ? &inputs[i]->tensor : NULL;
    fr_suppression s;
    FR_TRY(fr_suppression_of(node, in, &s));
    fr_arena arena = {0};
    fr_status status = node->outputs[0] ? suppress(&s, &arena, &outputs[0]) : NULL;
    fr_arena_free(&arena);
    return status;
}

static fr_shape suppression_guess(const fr_node *node) {
    (void)node;
    return FR_SHAPE(FR_UNKNOWN, 3);
}

FR_OPERATOR(NonMaxSuppression, 10, FR_INPUTS(2, 5), .types = suppression_types, .evaluate_values = suppression_evaluate,
            .guess_shape = suppression_guess, FR_ATTRIBUTES({"center_point_box", ATTR_SWITCH}),
            FR_HISTORY({11, FR_EXTENDED}));
