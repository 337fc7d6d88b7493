// The types and shapes of a model's outputs, as far as they follow from those of its inputs.
//
// The shape rules need real sizes, so they are tried with several. A size that is the same in every trial is fixed, and
// one that always equals a named dimension of the inputs has that name. Where a rule fails in a trial, that trial goes
// on from the estimate that was made on opening.
#include <string.h>

#include "base/json.h"
#include "ferrule/model.h"
#include "passes/nominal.h"
#include "session/session.h"

// In each trial, free dimension k of the inputs has the size first + k * step, and one that depends on data is
// `assumed`. Small sizes show where a slice is cut short by its input, multiples of 64 suit strided networks, and odd
// sizes show where a division rounds.
static const struct {
    int64_t first, step, assumed;
} trials[] = {{1, 0, 0}, {2, 1, 1}, {37, 6, 5}, {192, 64, 96}, {1216, 128, 4096}};

#define TRIAL_COUNT FR_COUNT_OF(trials)

// The size that a trial gives a named dimension.
typedef struct named_size {
    const char *name;
    int64_t number; // k above
} named_size;

typedef struct inference {
    const fr_model *model;
    FR_LIST(named_size) names;
    fr_shape *found; // for each output, its shape in each trial
} inference;

static int64_t trial_size(size_t trial, int64_t number) {
    return trials[trial].first + number * trials[trial].step;
}

// Dimensions of one name share a number. Those without one all have the same size, as they most often must agree.
static fr_status number_dimension(inference *state, const char *name, int64_t *number) {
    *number = 0;
    for (size_t i = 0; name && i < state->names.count; i++) {
        if (!strcmp(state->names.items[i].name, name)) *number = state->names.items[i].number;
    }
    if (!name || *number) return NULL;
    *number = 1 + (int64_t)state->names.count;
    FR_NEED(FR_PUSH(NULL, state->names, ((named_size){name, *number})));
    return NULL;
}

static fr_status try_sizes(inference *state, size_t trial, fr_graph *graph) {
    for (size_t i = 0; i < state->model->inputs.count; i++) {
        const ferrule_port *port = &state->model->inputs.items[i];
        fr_shape shape = graph->inputs.items[i]->shape;
        for (int axis = 0; axis < shape.rank && shape.rank == port->rank; axis++) {
            int64_t number;
            if (shape.dims[axis] != FR_UNKNOWN) continue;
            FR_TRY(number_dimension(state, port->dim_names[axis], &number));
            shape.dims[axis] = trial_size(trial, number);
        }
        fr_status too_large = shape.rank == FR_UNKNOWN ? NULL : fr_shape_check(&shape);
        if (!too_large) graph->inputs.items[i]->shape = shape;
        ferrule_status_free(too_large);
    }
    FR_TRY(fr_estimate_shapes_assuming(graph, trials[trial].assumed));
    for (size_t i = 0; i < graph->outputs.count; i++)
        state->found[i * TRIAL_COUNT + trial] = graph->outputs.items[i]->shape;
    return NULL;
}

static fr_status run_trials(inference *state, const fr_graph *graph) {
    FR_NEED(state->found = fr_alloc(graph->outputs.count * TRIAL_COUNT, sizeof *state->found));
    for (size_t trial = 0; trial < TRIAL_COUNT; trial++) {
        fr_graph *copy;
        FR_TRY(fr_graph_clone(graph, &copy));
        fr_status status = try_sizes(state, trial, copy);
        fr_graph_free(copy);
        FR_TRY(status);
    }
    return NULL;
}

// Whether the estimate that was made on opening says anything that the declaration does not. Most often it does not.
static bool may_add_to(const ferrule_port *port, const fr_edge *edge) {
    if (edge->type.kind != FERRULE_TENSOR || edge->shape.rank == FR_UNKNOWN) return false;
    if (edge->shape.rank != port->rank) return true;
    for (int axis = 0; axis < port->rank; axis++) {
        int64_t estimate = edge->shape.dims[axis];
        if (estimate != FR_UNKNOWN ? estimate != port->dims[axis] : port->dims[axis] < 0 && !port->dim_names[axis])
            return true;
    }
    return false;
}

// ---- What the trials agree on ----

static int agreed_rank(const fr_shape *found) {
    int rank = FR_UNKNOWN;
    for (size_t trial = 0; trial < TRIAL_COUNT; trial++) {
        if (found[trial].rank == FR_UNKNOWN) continue;
        if (rank != FR_UNKNOWN && rank != found[trial].rank) return FR_UNKNOWN;
        rank = found[trial].rank;
    }
    return rank;
}

static int64_t size_in(const fr_shape *shape, int axis) {
    return shape->rank == FR_UNKNOWN ? FR_UNKNOWN : shape->dims[axis];
}

static int64_t agreed_size(const fr_shape *found, int axis) {
    for (size_t trial = 1; trial < TRIAL_COUNT; trial++) {
        if (size_in(&found[trial], axis) != size_in(found, axis)) return FR_UNKNOWN;
    }
    return size_in(found, axis);
}

// Whether at least two trials know the axis's size, and in each of them it is that of the named dimension.
static bool follows(const fr_shape *found, int axis, const named_size *named) {
    int known = 0;
    for (size_t trial = 0; trial < TRIAL_COUNT; trial++) {
        int64_t size = size_in(&found[trial], axis);
        if (size != FR_UNKNOWN && size != trial_size(trial, named->number)) return false;
        known += size != FR_UNKNOWN;
    }
    return known >= 2;
}

static const char *agreed_name(const inference *state, const fr_shape *found, int axis) {
    for (size_t i = 0; i < state->names.count; i++) {
        if (follows(found, axis, &state->names.items[i])) return state->names.items[i].name;
    }
    return NULL;
}

// `found` is NULL if nothing was inferred.
static void add_shape(fr_json *out, const inference *state, const ferrule_port *port, const fr_shape *found) {
    int inferred_rank = found ? agreed_rank(found) : FR_UNKNOWN, rank = port->rank >= 0 ? port->rank : inferred_rank;
    if (inferred_rank == FR_UNKNOWN) found = NULL;
    if (rank == FR_UNKNOWN || (found && inferred_rank != rank)) {
        fr_json_null(out, "shape");
        return;
    }
    fr_json_begin_array(out, "shape");
    for (int axis = 0; axis < rank; axis++) {
        int64_t declared = port->rank >= 0 ? port->dims[axis] : FR_UNKNOWN;
        int64_t inferred = found ? agreed_size(found, axis) : FR_UNKNOWN;
        const char *name = port->rank >= 0 ? port->dim_names[axis] : NULL;
        if (declared >= 0 && inferred >= 0 && declared != inferred)
            fr_json_null(out, NULL);
        else if (declared >= 0 || inferred >= 0)
            fr_json_number(out, NULL, (double)(declared >= 0 ? declared : inferred));
        else
            fr_json_string(out, NULL, name || !found ? name : agreed_name(state, found, axis));
    }
    fr_json_end(out);
}

static fr_status describe_outputs(inference *state, const fr_graph *graph, char **json) {
    const fr_port_list *ports = &state->model->outputs;
    for (size_t i = 0; i < ports->count && !state->found; i++) {
        if (may_add_to(&ports->items[i], graph->outputs.items[i])) FR_TRY(run_trials(state, graph));
    }
    fr_json out = {0};
    fr_json_begin_array(&out, NULL);
    for (size_t i = 0; i < ports->count; i++) {
        const ferrule_port *port = &ports->items[i];
        const fr_edge *edge = graph->outputs.items[i];
        fr_json_begin_object(&out, NULL);
        fr_json_string(&out, "type", port->dtype ? port->type : fr_type_text(&edge->type).chars);
        add_shape(&out, state, port, may_add_to(port, edge) ? &state->found[i * TRIAL_COUNT] : NULL);
        fr_json_end(&out);
    }
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}

ferrule_status *ferrule_session_infer_outputs(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the JSON are needed");
    fr_edition *edition = fr_session_hold(session);
    inference state = {session->model};
    fr_status status = describe_outputs(&state, edition->program->graph, json);
    fr_free(state.names.items);
    fr_free(state.found);
    fr_edition_release(edition);
    return status;
}
