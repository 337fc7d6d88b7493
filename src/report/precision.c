// Each layer's precision, in the report and in the summary.
#include <string.h>

#include "graph/json_numbers.h"
#include "report/report.h"

#define LINE_WIDTH 100

// ---- The report ----

static void add_layer(fr_json *out, const fr_edition *edition, const fr_node *layer) {
    fr_layer_choice choice = fr_choices_layer(&edition->choices, layer->name);
    fr_precision least = fr_layer_precision(choice, edition->session->settings.precision);
    unsigned used = least == FR_PRECISION_F32 ? 1U << least : fr_cache_layer_precisions(edition->cache, layer->name);
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "name", layer->name);
    fr_json_string(out, "op", layer->op_type);
    fr_json_string(out, "precision", fr_precision_name(least));
    fr_json_bool(out, "chosen", choice.precision);
    fr_json_begin_array(out, "used");
    for (int each = FR_PRECISION_F32; each < FR_PRECISION_COUNT; each++)
        if (used & 1U << each) fr_json_string(out, NULL, fr_precision_name(each));
    fr_json_end(out);
    fr_json_end(out);
}

fr_status fr_report_add_precision(fr_json *out, const fr_edition *edition) {
    const char *option = edition->session->settings.precision;
    if (fr_choices_are_empty(&edition->choices) && fr_precision_named(option) == FR_PRECISION_F32) {
        fr_json_null(out, "precision");
        return NULL;
    }
    fr_layers layers;
    fr_status status = fr_layers_find(edition->session->model->graph, &layers);
    fr_json_begin_object(out, "precision");
    fr_json_string(out, "option", option);
    fr_outcome_write(&edition->choices.outcome, out, "outcome");
    fr_json_number(out, "calibrated_values", (double)edition->choices.values.count);
    fr_json_begin_array(out, "layers");
    for (size_t i = 0; i < layers.nodes.count; i++) add_layer(out, edition, layers.nodes.items[i]);
    fr_json_end(out);
    fr_json_end(out);
    fr_layers_free(&layers);
    return status;
}

// ---- The summary ----

static const char *precision_of(const cJSON *layer) {
    return fr_json_member(layer, "precision")->valuestring;
}

static bool are_alike(const cJSON *a, const cJSON *b) {
    return !strcmp(precision_of(a), precision_of(b)) &&
           cJSON_Compare(fr_json_member(a, "used"), fr_json_member(b, "used"), true);
}

// Lists `first` and the later layers that are like it.
static void add_group(fr_text *text, const cJSON *first) {
    const cJSON *used = fr_json_member(first, "used"), *each;
    int count = 0;
    for (each = first; each; each = each->next) count += are_alike(first, each);
    fr_text_add(text, "  %-5s %d layer%s, ", precision_of(first), count, count == 1 ? "" : "s");
    if (!used->child) fr_text_add(text, "not yet compiled on cpu, or fused into another layer's step");
    cJSON_ArrayForEach(each, used)
        fr_text_add(text, each == used->child ? "computed in %s" : " or %s", each->valuestring);
    size_t line_start = 0;
    for (each = first; each; each = each->next) {
        if (!are_alike(first, each)) continue;
        const char *name = fr_json_member(each, "name")->valuestring;
        bool wraps = each == first || text->length - line_start + strlen(name) > LINE_WIDTH;
        if (each != first) fr_text_add(text, ",");
        if (wraps) line_start = text->length;
        fr_text_add(text, wraps ? "\n        '" : " '");
        fr_text_add_escaped(text, name);
        fr_text_add(text, "'");
    }
    fr_text_add(text, "\n");
}

static double number_of(const cJSON *object, const char *name) {
    return cJSON_GetNumberValue(fr_json_member(object, name));
}

static void add_heading(fr_text *text, const cJSON *precision) {
    const cJSON *outcome = fr_json_member(precision, "outcome");
    if (cJSON_IsObject(outcome)) {
        fr_text_add(text,
                    "\nPrecision: chosen for an error of at most %g. On %.0f samples it was %.2g, at %.2f times the "
                    "speed of float32.",
                    number_of(outcome, "max_error"), number_of(outcome, "samples"), number_of(outcome, "error"),
                    number_of(outcome, "gain"));
    } else {
        fr_text_add(text, "\nPrecision: %s, unless a layer has its own.",
                    fr_json_member(precision, "option")->valuestring);
    }
    double calibrated = number_of(precision, "calibrated_values");
    if (calibrated > 0)
        fr_text_add(text, " %.0f %s calibrated.", calibrated, calibrated == 1 ? "value is" : "values are");
    fr_text_add(text, "\n");
}

void fr_summary_add_precision(fr_text *text, const cJSON *precision) {
    if (!cJSON_IsObject(precision)) return;
    add_heading(text, precision);
    const cJSON *layers = fr_json_member(precision, "layers"), *layer;
    cJSON_ArrayForEach(layer, layers) {
        const cJSON *first = layers->child;
        while (!are_alike(first, layer)) first = first->next;
        if (first == layer) add_group(text, layer);
    }
}
