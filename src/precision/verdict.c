#include "precision/verdict.h"

#include <math.h>

#include "base/escape.h"
#include "base/json.h"
#include "base/text.h"
#include "precision/groups.h"

#define WIDEST_NAME 64

static bool is_discrete(const fr_output_verdict *output) {
    return output->port->kind == FERRULE_TENSOR && !fr_dtype_is_float(output->port->dtype);
}

static double changed_share(const fr_output_verdict *output) {
    return output->difference.changed ? (double)output->difference.changed / (double)output->difference.discrete : 0;
}

// ---- JSON ----

// NAN stands for null. JSON has no infinity.
static void add_measure(fr_json *json, const char *name, double value) {
    if (isnan(value)) {
        fr_json_null(json, name);
    } else {
        fr_json_number(json, name, fmin(value, 1e30));
    }
}

static void add_counts(fr_json *json, const fr_verdict *verdict) {
    fr_json_begin_object(json, "samples");
    fr_json_number(json, "given", (double)verdict->given);
    fr_json_number(json, "distinct", (double)verdict->distinct);
    fr_json_number(json, "compared", (double)verdict->compared);
    fr_json_number(json, "unmeasured", (double)verdict->unmeasured);
    fr_json_number(json, "held_back", (double)verdict->held_back);
    fr_json_number(json, "calibration", (double)verdict->calibration_samples);
    fr_json_end(json);
    fr_json_begin_array(json, "calibrated");
    if (verdict->calibrated & FR_CALIBRATE_IMAGES) fr_json_string(json, NULL, "convolutions");
    if (verdict->calibrated & FR_CALIBRATE_ROWS) fr_json_string(json, NULL, "dense");
    fr_json_end(json);
}

static void add_lists(fr_json *json, const fr_verdict *verdict) {
    fr_json_begin_array(json, "outputs");
    for (const fr_output_verdict *output = verdict->outputs; output < verdict->outputs + verdict->output_count;
         output++) {
        fr_json_begin_object(json, NULL);
        fr_json_string(json, "name", output->port->name);
        add_measure(json, "error", is_discrete(output) ? NAN : output->difference.error);
        add_measure(json, "changed", is_discrete(output) ? changed_share(output) : NAN);
        fr_json_end(json);
    }
    fr_json_end(json);
    fr_json_begin_array(json, "layers");
    for (const fr_layer_verdict *layer = verdict->layers; layer < verdict->layers + verdict->layer_count; layer++) {
        fr_json_begin_object(json, NULL);
        fr_json_string(json, "name", layer->name);
        fr_json_string(json, "op", layer->op_type);
        fr_json_string(json, "precision", fr_precision_name(layer->precision));
        add_measure(json, "error", layer->error);
        fr_json_number(json, "float32_seconds", layer->float32_seconds);
        fr_json_number(json, "seconds", layer->seconds);
        fr_json_end(json);
    }
    fr_json_end(json);
}

fr_status fr_verdict_json(const fr_verdict *verdict, char **json) {
    bool searched = verdict->max_error > 0;
    fr_json out = {0};
    fr_json_begin_object(&out, NULL);
    add_measure(&out, "max_error", searched ? verdict->max_error : NAN);
    add_measure(&out, "error", verdict->error);
    add_measure(&out, "held_back_error", verdict->held_back_error);
    add_measure(&out, "gain", searched ? verdict->float32_seconds / verdict->seconds : NAN);
    add_measure(&out, "float32_seconds", searched ? verdict->float32_seconds : NAN);
    add_measure(&out, "seconds", searched ? verdict->seconds : NAN);
    add_counts(&out, verdict);
    add_lists(&out, verdict);
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}

// ---- Text ----

static const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

static void add_layer(fr_text *text, const fr_layer_verdict *layer, size_t width) {
    size_t length = fr_escape(NULL, 0, layer->name);
    fr_text_add_escaped(text, layer->name);
    fr_text_add(text, "%*s  %-13s  %-9s", (int)(length < width ? width - length : 0), "", layer->op_type,
                fr_precision_name(layer->precision));
    if (layer->precision == FR_PRECISION_F32 || layer->seconds <= 0) {
        fr_text_add(text, "  %7s  %9.3f  %6s\n", "-", 1e3 * layer->seconds, "-");
    } else {
        fr_text_add(text, "  %7.1e  %9.3f  %5.2fx\n", layer->error, 1e3 * layer->seconds,
                    layer->float32_seconds / layer->seconds);
    }
}

static void add_layers(fr_text *text, const fr_verdict *verdict) {
    if (!verdict->layer_count) {
        fr_text_add(text, "The model has no float matrix product or convolution, so there is nothing to choose.\n");
        return;
    }
    size_t width = strlen("Layer"), counts[FR_PRECISION_COUNT] = {0};
    for (size_t i = 0; i < verdict->layer_count; i++) {
        size_t length = fr_escape(NULL, 0, verdict->layers[i].name);
        if (length > width) width = length < WIDEST_NAME ? length : WIDEST_NAME;
        counts[verdict->layers[i].precision]++;
    }
    fr_text_add(text, "%-*s  %-13s  %-9s  %7s  %9s  %6s\n", (int)width, "Layer", "Operator", "Precision", "Error",
                "Time (ms)", "Gain");
    for (size_t i = 0; i < verdict->layer_count; i++) add_layer(text, &verdict->layers[i], width);
    const char *lead = "\nLayers:  ";
    for (size_t method = 0; method < FR_METHOD_COUNT; method++) {
        if (!counts[fr_methods[method]]) continue;
        fr_text_add(text, "%s%zu in %s", lead, counts[fr_methods[method]], fr_precision_name(fr_methods[method]));
        lead = ", ";
    }
    fr_text_add(text, "\n");
}

static bool rounds_any_layer(const fr_verdict *verdict) {
    for (size_t i = 0; i < verdict->layer_count; i++)
        if (verdict->layers[i].precision != FR_PRECISION_F32) return true;
    return false;
}

static void add_search(fr_text *text, const fr_verdict *verdict) {
    add_layers(text, verdict);
    fr_text_add(text, "Error:   at most %.2e on %zu samples, and %.2e on the %zu held back; the budget is %g\n",
                verdict->error, verdict->compared, verdict->held_back_error, verdict->held_back, verdict->max_error);
    fr_text_add(text, "Gain:    %.2fx, from %.3f ms in float32 to %.3f ms\n",
                verdict->float32_seconds / verdict->seconds, 1e3 * verdict->float32_seconds, 1e3 * verdict->seconds);
    if (verdict->layer_count && !rounds_any_layer(verdict)) {
        fr_text_add(text, "Note:    every layer stays in float32, because %s\n",
                    verdict->is_too_tight ? "no faster method keeps the budget"
                                          : "nothing within the budget is faster here");
    }
    for (size_t i = 0; i < verdict->output_count; i++) {
        if (!verdict->outputs[i].difference.changed) continue;
        fr_text_add(text, "Note:    the budget covers only floats, and %.3g%% of the other elements of output '",
                    100 * changed_share(&verdict->outputs[i]));
        fr_text_add_escaped(text, verdict->outputs[i].port->name);
        fr_text_add(text, "' changed\n");
    }
    size_t left_out = verdict->incomparable;
    if (left_out) {
        fr_text_add(text, "Note:    left out %zu sample%s whose float32 outputs have a NaN or are all zeros\n",
                    left_out, plural(left_out));
    }
}

static void add_calibration(fr_text *text, const fr_verdict *verdict) {
    static const char *const kinds[] = {[FR_CALIBRATE_IMAGES] = "the convolutions",
                                        [FR_CALIBRATE_ROWS] = "the dense layers",
                                        [FR_CALIBRATE_IMAGES | FR_CALIBRATE_ROWS] =
                                            "the convolutions and dense layers"};
    if (verdict->calibrated) {
        fr_text_add(text, "Calibrated %s from %zu sample%s.\n", kinds[verdict->calibrated],
                    verdict->calibration_samples, plural(verdict->calibration_samples));
    } else {
        fr_text_add(text, "These samples give no calibration that helps, so int8 finds its scales at run time.\n");
    }
    if (isnan(verdict->error)) return;
    fr_text_add(text, "The error was at most %.2e on %zu held-back sample%s.\n", verdict->error, verdict->compared,
                plural(verdict->compared));
}

fr_status fr_verdict_text(const fr_verdict *verdict, char **text) {
    fr_text out = {0};
    if (verdict->max_error > 0) {
        add_search(&out, verdict);
    } else {
        add_calibration(&out, verdict);
    }
    if (verdict->unmeasured) {
        fr_text_add(&out, "Note:    to bound time and memory, %zu of the %zu samples were used only for their shapes\n",
                    verdict->unmeasured, verdict->given);
    }
    return fr_text_finish(&out, text);
}
