// Writing choices as JSON.
#include "choices/json.h"
#include "passes/steps.h"

static void write_layer(fr_json *json, const char *name, fr_layer_choice choice) {
    const char *precision = choice.precision ? fr_precision_name(choice.precision) : NULL;
    if (!choice.is_forced) {
        fr_json_string(json, name, precision);
        return;
    }
    fr_json_begin_object(json, name);
    fr_json_string(json, "precision", precision);
    fr_json_bool(json, "forced", true);
    fr_json_end(json);
}

static void write_calibration(fr_json *json, const fr_calibrated_value *value, fr_statistics *apart) {
    const fr_calibration *calibration = &value->calibration;
    const float *statistics[] = {calibration->lowest, calibration->highest, calibration->mean, calibration->rms};
    fr_json_begin_object(json, NULL);
    fr_json_string(json, "value", value->name);
    fr_json_string(json, "node", value->producer[0] ? value->producer : NULL);
    fr_json_number(json, "axis", calibration->axis);
    if (apart) fr_json_number(json, "channels", (double)calibration->channels);
    if (calibration->count > 0) fr_json_number(json, "count", calibration->count);
    for (int i = 0; i < STATISTIC_COUNT; i++) {
        for (int64_t j = 0; apart && j < calibration->channels; j++)
            json->failed |= !FR_PUSH(NULL, *apart, statistics[i][j]);
        if (apart) continue;
        fr_json_elements(json, statistic_names[i],
                         &(fr_tensor){FERRULE_FLOAT32, {1, {calibration->channels}}, (void *)statistics[i]});
    }
    fr_json_end(json);
}

static void write_value(const fr_choices *choices, const fr_edge *value, fr_json *json) {
    const fr_calibration *calibration = value ? fr_choices_calibration(choices, value) : NULL;
    if (!calibration) return;
    const char *producer = value->producer ? value->producer->name : "";
    write_calibration(json, &(fr_calibrated_value){value->name, producer, *calibration}, NULL);
}

static void write_values(const fr_choices *choices, const fr_graph *graph, fr_json *json) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++)
            if (fr_body_at(node, i)) write_values(choices, fr_body_at(node, i), json);
        for (int i = 0; i < node->output_count; i++) write_value(choices, node->outputs[i], json);
    }
}

void fr_outcome_write(const fr_outcome *outcome, fr_json *json, const char *name) {
    if (!outcome->samples) {
        fr_json_null(json, name);
        return;
    }
    fr_json_begin_object(json, name);
    fr_json_number(json, "max_error", outcome->max_error);
    fr_json_number(json, "error", outcome->error);
    fr_json_number(json, "gain", outcome->gain);
    fr_json_number(json, "samples", (double)outcome->samples);
    fr_json_end(json);
}

void fr_choices_write(const fr_choices *choices, const fr_layers *layers, fr_json *json, const char *name) {
    fr_json_begin_object(json, name);
    fr_json_number(json, "version", CHOICES_VERSION);
    fr_json_begin_object(json, "layers");
    for (size_t i = 0; i < layers->nodes.count; i++)
        write_layer(json, layers->nodes.items[i]->name, fr_choices_layer(choices, layers->nodes.items[i]->name));
    fr_json_end(json);
    fr_json_begin_array(json, "calibration");
    for (size_t i = 0; i < layers->graph->inputs.count; i++) write_value(choices, layers->graph->inputs.items[i], json);
    write_values(choices, layers->graph, json);
    fr_json_end(json);
    fr_outcome_write(&choices->outcome, json, "outcome");
    fr_json_end(json);
}

void fr_choices_store(const fr_choices *choices, fr_statistics *apart, fr_json *json, const char *name) {
    fr_json_begin_object(json, name);
    fr_json_number(json, "version", CHOICES_VERSION);
    fr_json_begin_object(json, "layers");
    for (size_t i = 0; i < choices->layers.count; i++)
        write_layer(json, choices->layers.items[i]->name, choices->layers.items[i]->choice);
    fr_json_end(json);
    fr_json_begin_array(json, "calibration");
    for (size_t i = 0; i < choices->values.count; i++) write_calibration(json, choices->values.items[i], apart);
    fr_json_end(json);
    fr_outcome_write(&choices->outcome, json, "outcome");
    fr_json_end(json);
}
