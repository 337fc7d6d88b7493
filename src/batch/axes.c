#include "batch/axes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "onnx/ports.h"
#include "pipeline/pipeline.h"

// A guess starts from one input, the lead, and looks for its batch axis in the others. So many leads are tried.
#define MOST_LEADS 3

static int stated_axis(const fr_settings *settings, const char *name, int otherwise) {
    for (size_t i = 0; i < settings->batch_axes.count; i++) {
        const fr_setting *stated = &settings->batch_axes.items[i];
        if (!strcmp(stated->name, name)) return (int)fr_min(strtoll(stated->value, NULL, 10), FR_MAX_RANK);
    }
    return otherwise;
}

static bool is_dynamic(const ferrule_port *port, int axis) {
    return port->kind == FERRULE_TENSOR && (port->rank < 0 || (axis < port->rank && port->dims[axis] < 0));
}

static const char *axis_name(const ferrule_port *port, int axis) {
    return port->dim_names && axis < port->rank && port->dim_names[axis] ? port->dim_names[axis] : "";
}

fr_status fr_batch_axes_check(const fr_batch_config *config) {
    const fr_model *model = config->model;
    bool names_an_input = !config->settings->batch_axes.count;
    for (size_t i = 0; i < config->settings->batch_axes.count; i++) {
        const char *name = config->settings->batch_axes.items[i].name;
        int axis = stated_axis(config->settings, name, 0);
        size_t index = 0;
        fr_status no_input = fr_find_input(model, name, 0, &index);
        if (no_input) {
            fr_status no_output = fr_find_output(model, name, 0, &index);
            ferrule_status_free(no_output ? no_output : no_input);
            if (no_output) return no_input;
            continue;
        }
        names_an_input = true;
        if (index < model->inputs.count && is_dynamic(&model->inputs.items[index], axis)) continue;
        return fr_error(FERRULE_INVALID_ARGUMENT, "input '%s' has no dynamic axis %d", name, axis);
    }
    return names_an_input ? NULL : fr_error(FERRULE_INVALID_ARGUMENT, "it names no input");
}

int fr_likely_batch_axis(const fr_batch_config *config, size_t input) {
    const ferrule_port *port = &config->model->inputs.items[input];
    if (config->settings->batch_axes.count) return stated_axis(config->settings, port->name, FR_NO_AXIS);
    for (int axis = 0; axis < port->rank; axis++) {
        if (is_dynamic(port, axis) && strcasestr(axis_name(port, axis), "batch")) return axis;
    }
    for (int axis = 0; axis < fr_max(port->rank, 1); axis++) {
        if (is_dynamic(port, axis)) return axis;
    }
    return FR_NO_AXIS;
}

static bool has_axis(const fr_tensor *tensor, int axis) {
    return tensor->dtype && axis != FR_NO_AXIS && axis < tensor->shape.rank;
}

static void set_parts(const fr_batch_config *config, fr_split *split, int64_t rows) {
    split->rows = rows;
    split->parts = rows > 1 ? fr_min(rows, config->settings->batch_split) : 0;
}

static void use_stated_axes(const fr_batch_config *config, const fr_tensor *inputs, fr_split *split) {
    const fr_model *model = config->model;
    int64_t rows = -1;
    for (size_t i = 0; i < model->inputs.count; i++) {
        int axis = split->input_axes[i] = fr_likely_batch_axis(config, i);
        if (axis == FR_NO_AXIS) continue;
        if (!has_axis(&inputs[i], axis) || (rows >= 0 && inputs[i].shape.dims[axis] != rows)) {
            snprintf(split->reason, FR_REASON_SIZE, "input '%.80s' does not have the batch's size on axis %d",
                     model->inputs.items[i].name, axis);
            return;
        }
        rows = inputs[i].shape.dims[axis];
    }
    for (size_t i = 0; i < model->outputs.count; i++) {
        split->output_axes[i] = stated_axis(config->settings, model->outputs.items[i].name, 0);
    }
    set_parts(config, split, rows);
}

// Which other inputs are taken to have the lead's batch.
typedef enum guess { BY_NAME, BY_SIZE, ALONE, GUESS_COUNT } guess;

static int guess_axis(const fr_batch_config *config, const fr_tensor *inputs, size_t lead, size_t input, guess how) {
    const ferrule_port *ports = config->model->inputs.items;
    int lead_axis = fr_likely_batch_axis(config, lead);
    if (input == lead) return lead_axis;
    const char *name = axis_name(&ports[lead], lead_axis);
    for (int axis = 0; how != ALONE && has_axis(&inputs[input], axis); axis++) {
        if (!is_dynamic(&ports[input], axis) || inputs[input].shape.dims[axis] != inputs[lead].shape.dims[lead_axis])
            continue;
        if (how == BY_NAME && *name ? !strcmp(axis_name(&ports[input], axis), name)
                                    : axis == fr_likely_batch_axis(config, input)) {
            return axis;
        }
    }
    return FR_NO_AXIS;
}

// Returns whether the guess differs from the one before.
static bool make_guess(const fr_batch_config *config, const fr_tensor *inputs, size_t lead, guess how,
                       fr_split *split) {
    bool is_new = false;
    for (size_t i = 0; i < config->model->inputs.count; i++) {
        int axis = guess_axis(config, inputs, lead, i, how);
        is_new |= axis != split->input_axes[i];
        split->input_axes[i] = axis;
    }
    return is_new;
}

// The analysis proves each guess, so the first that passes will do. If none does, the reason is the first guess's.
static fr_status try_guesses(const fr_batch_config *config, const fr_graph *graph, const fr_tensor *inputs,
                             fr_split *split) {
    size_t leads = 0;
    for (size_t lead = 0; lead < config->model->inputs.count && leads < MOST_LEADS; lead++) {
        int axis = fr_likely_batch_axis(config, lead);
        if (!has_axis(&inputs[lead], axis)) continue;
        leads++;
        set_parts(config, split, inputs[lead].shape.dims[axis]);
        for (guess how = BY_NAME; split->parts && how < GUESS_COUNT; how++) {
            if (!make_guess(config, inputs, lead, how, split)) continue;
            char reason[FR_REASON_SIZE];
            fr_rows_question question = {graph, inputs, split->input_axes, split->rows, split->parts};
            FR_TRY(fr_rows_analyse(&question, split->output_axes, reason));
            if (!*reason) {
                *split->reason = '\0';
                return NULL;
            }
            if (*split->reason) continue;
            snprintf(split->reason, FR_REASON_SIZE, "with axis %d of '%.30s' as the batch, %.180s", axis,
                     config->model->inputs.items[lead].name, reason);
        }
    }
    split->parts = 0;
    if (!leads) snprintf(split->reason, FR_REASON_SIZE, "no input has a dynamic axis");
    return NULL;
}

fr_status fr_split_decide(const fr_batch_config *config, const fr_graph *graph, const fr_tensor *inputs,
                          fr_split *split) {
    *split = (fr_split){.input_axes = split->input_axes, .output_axes = split->output_axes};
    for (size_t i = 0; i < graph->inputs.count; i++) split->input_axes[i] = FR_NO_AXIS;
    bool feeds_defaults = graph->inputs.count > config->model->inputs.count;
    if (feeds_defaults && config->settings->batch_devices.count) {
        snprintf(split->reason, FR_REASON_SIZE, "a run that feeds an input with a default is not spread over devices");
        return NULL;
    }
    if (config->settings->batch_axes.count) {
        use_stated_axes(config, inputs, split);
        return NULL;
    }
    if (!fr_graph_has_composites(graph)) return try_guesses(config, graph, inputs, split);
    fr_graph *expanded;
    FR_TRY(fr_graph_clone(graph, &expanded));
    fr_status status = fr_expand_all(expanded);
    if (!status) status = try_guesses(config, expanded, inputs, split);
    fr_graph_free(expanded);
    return status;
}
