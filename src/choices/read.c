// Reading choices from JSON, and checking them against the model.
#include <math.h>
#include <string.h>

#include "base/suggest.h"
#include "choices/json.h"
#include "passes/steps.h"

#define FORM "{\"layers\": {NAME: PRECISION}, \"calibration\": [...]}"

typedef struct reader {
    fr_choices *choices;
    const fr_statistics *apart; // may be NULL
    size_t taken;               // of those
    fr_arena arena;
    fr_node_list nodes; // of every graph
    fr_map by_name;     // the same
    fr_map inputs;      // of the model, by name
    fr_map values;      // those and the nodes' outputs, by name; `repeated` if there are several
} reader;

static fr_edge repeated;

static fr_status index_value(reader *in, fr_edge *value) {
    if (!value) return NULL;
    fr_key key = fr_name_key(value->name);
    FR_NEED(fr_map_put(&in->values, key, fr_map_get(&in->values, key) ? &repeated : value));
    return NULL;
}

static fr_status index_nodes(reader *in, const fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        if (fr_node_selects_layer_rows(node)) continue;
        FR_NEED(FR_PUSH(&in->arena, in->nodes, node) && fr_map_put(&in->by_name, fr_name_key(node->name), node));
        for (int i = 0; i < node->output_count; i++) FR_TRY(index_value(in, node->outputs[i]));
        for (int i = 0; i < node->attribute_count; i++)
            if (fr_body_at(node, i)) FR_TRY(index_nodes(in, fr_body_at(node, i)));
    }
    return NULL;
}

static fr_status index_model(reader *in, const fr_graph *model) {
    for (size_t i = 0; i < model->inputs.count; i++) {
        FR_NEED(fr_map_put(&in->inputs, fr_name_key(model->inputs.items[i]->name), model->inputs.items[i]));
        FR_TRY(index_value(in, model->inputs.items[i]));
    }
    return index_nodes(in, model);
}

// `known` ends with NULL. A bundle may come from a later release, so its other members are skipped.
static fr_status check_members(const reader *in, const cJSON *object, const char *const *known) {
    for (const cJSON *member = cJSON_IsObject(object) && !in->apart ? object->child : NULL; member;
         member = member->next) {
        fr_suggestion suggestion = {.wanted = member->string};
        bool is_known = false;
        for (const char *const *name = known; *name; name++) {
            fr_suggest(&suggestion, *name);
            is_known |= !strcmp(*name, member->string);
        }
        if (is_known) continue;
        fr_text text = {0};
        fr_text_add(&text, "unknown member '%s'", member->string);
        fr_text_add_suggestion(&text, &suggestion);
        return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
    }
    return NULL;
}

static fr_status no_such_layer(const reader *in, const char *name) {
    fr_suggestion suggestion = {.wanted = name};
    for (size_t i = 0; i < in->nodes.count; i++)
        if (fr_node_can_be_layer(in->nodes.items[i])) fr_suggest(&suggestion, in->nodes.items[i]->name);
    fr_text text = {0};
    fr_text_add(&text, "the model has no layer '%s'", name);
    fr_text_add_suggestion(&text, &suggestion);
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

static fr_status read_layer(reader *in, const cJSON *entry) {
    const char *name = entry->string;
    const fr_node *node = fr_map_get(&in->by_name, fr_name_key(name));
    if (!node) return no_such_layer(in, name);
    if (!fr_node_can_be_layer(node))
        return fr_error(FERRULE_INVALID_ARGUMENT, "node '%s' (%s) is not a layer, so it has no precision", name,
                        node->op_type);
    if (cJSON_IsNull(entry)) return NULL;
    FR_TRY(
        fr_context(check_members(in, entry, (const char *const[]){"precision", "forced", NULL}), "layer '%s'", name));
    const cJSON *forced = fr_json_member(entry, "forced");
    if (forced && !cJSON_IsBool(forced))
        return fr_error(FERRULE_INVALID_ARGUMENT, "layer '%s': \"forced\" must be true or false", name);
    const char *text = cJSON_GetStringValue(cJSON_IsObject(entry) ? fr_json_member(entry, "precision") : entry);
    fr_layer_choice choice = {fr_precision_named(text ? text : ""), cJSON_IsTrue(forced)};
    if (choice.precision) return fr_choices_set_layer(in->choices, name, choice);
    return fr_error(FERRULE_INVALID_ARGUMENT, "layer '%s': its precision must be f32, f16, tf32, bf16, int8, w8 or w4",
                    name);
}

static fr_status find_value(const reader *in, const char *name, const cJSON *producer, const fr_edge **value) {
    const fr_node *node =
        cJSON_IsString(producer) ? fr_map_get(&in->by_name, fr_name_key(producer->valuestring)) : NULL;
    *value = !producer                ? fr_map_get(&in->values, fr_name_key(name))
             : cJSON_IsNull(producer) ? fr_map_get(&in->inputs, fr_name_key(name))
                                      : NULL;
    for (int i = 0; node && i < node->output_count; i++)
        if (node->outputs[i] && !strcmp(node->outputs[i]->name, name)) *value = node->outputs[i];
    if (*value == &repeated)
        return fr_error(FERRULE_INVALID_ARGUMENT, "several values have that name, so \"node\" must name its producer");
    if (*value) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "the model has no such %s",
                    producer ? "value with that \"node\"" : "input, and no node has such an output");
}

// Gives NULL if the entry has no such list.
static fr_status read_statistic(reader *in, const cJSON *list, int64_t channels, const float **read) {
    *read = NULL;
    if (channels <= 0) return NULL;
    if (in->apart) {
        if ((size_t)channels > in->apart->count - in->taken) return NULL;
        *read = in->apart->items + in->taken;
        in->taken += (size_t)channels;
        return NULL;
    }
    float *numbers = fr_arena_alloc(&in->arena, (size_t)channels, sizeof *numbers);
    FR_NEED(numbers);
    if (fr_json_read_elements(list, &(fr_tensor){FERRULE_FLOAT32, {1, {channels}}, numbers})) *read = numbers;
    return NULL;
}

static fr_status check_statistic(const float *numbers, int64_t channels, const char *name) {
    bool is_sound = numbers;
    for (int64_t i = 0; is_sound && i < channels; i++) is_sound = isfinite(numbers[i]);
    if (is_sound) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "\"%s\" must be a list with a finite number for each channel", name);
}

static fr_status read_value(reader *in, const cJSON *entry, const char *name) {
    static const char *const members[] = {"value", "node", "axis", "count", "lowest", "highest", "mean", "rms", NULL};
    FR_TRY(check_members(in, entry, members));
    const fr_edge *value;
    FR_TRY(find_value(in, name, fr_json_member(entry, "node"), &value));
    int64_t axis;
    if (!fr_json_read_int(fr_json_member(entry, "axis"), &axis) || (axis != 1 && axis != -1))
        return fr_error(FERRULE_INVALID_ARGUMENT, "\"axis\" must be 1 or -1");
    fr_calibration read = {(int)axis, cJSON_GetArraySize(fr_json_member(entry, statistic_names[0]))};
    const cJSON *count = fr_json_member(entry, "count");
    read.count = count ? cJSON_GetNumberValue(count) : 0;
    if (!(isfinite(read.count) && read.count >= 0))
        return fr_error(FERRULE_INVALID_ARGUMENT, "\"count\" must be a number that is not negative");
    const float **statistics[] = {&read.lowest, &read.highest, &read.mean, &read.rms};
    if (in->apart && !fr_json_read_int(fr_json_member(entry, "channels"), &read.channels)) read.channels = 0;
    for (int i = 0; i < STATISTIC_COUNT; i++) {
        FR_TRY(read_statistic(in, fr_json_member(entry, statistic_names[i]), read.channels, statistics[i]));
        FR_TRY(check_statistic(*statistics[i], read.channels, statistic_names[i]));
    }
    for (int64_t i = 0; i < read.channels; i++) {
        if (read.lowest[i] <= read.highest[i] && read.rms[i] >= 0) continue;
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "channel %lld has \"lowest\" above \"highest\", or a negative \"rms\"", (long long)i);
    }
    return fr_choices_set_calibration(in->choices, value, &read);
}

static fr_status read_outcome(const cJSON *object, fr_outcome *outcome) {
    if (!object || cJSON_IsNull(object)) return NULL;
    outcome->max_error = cJSON_GetNumberValue(fr_json_member(object, "max_error"));
    outcome->error = cJSON_GetNumberValue(fr_json_member(object, "error"));
    outcome->gain = cJSON_GetNumberValue(fr_json_member(object, "gain"));
    if (outcome->max_error >= 0 && outcome->error >= 0 && outcome->gain >= 0 &&
        fr_json_read_int(fr_json_member(object, "samples"), &outcome->samples) && outcome->samples > 0)
        return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT,
                    "\"outcome\" must have the numbers \"max_error\", \"error\", \"gain\" and \"samples\"");
}

static fr_status read_all(reader *in, const cJSON *object, const fr_graph *model) {
    const cJSON *version = fr_json_member(object, "version"), *layers = fr_json_member(object, "layers"),
                *values = fr_json_member(object, "calibration"), *entry;
    if (version && cJSON_GetNumberValue(version) != CHOICES_VERSION)
        return fr_error(FERRULE_UNSUPPORTED, "this release reads version %d only", CHOICES_VERSION);
    fr_status stranger =
        check_members(in, object, (const char *const[]){"version", "layers", "calibration", "outcome", NULL});
    FR_TRY(fr_context(stranger, "expected " FORM));
    if (!cJSON_IsObject(object) || (layers && !cJSON_IsObject(layers)) || (values && !cJSON_IsArray(values)))
        return fr_error(FERRULE_INVALID_ARGUMENT, "expected " FORM);
    FR_TRY(index_model(in, model));
    cJSON_ArrayForEach(entry, layers) FR_TRY(read_layer(in, entry));
    cJSON_ArrayForEach(entry, values) {
        const char *name = cJSON_GetStringValue(fr_json_member(entry, "value"));
        if (!name) return fr_error(FERRULE_INVALID_ARGUMENT, "each calibration needs the name of its \"value\"");
        FR_TRY(fr_context(read_value(in, entry, name), "calibration of '%s'", name));
    }
    if (in->apart && in->taken != in->apart->count)
        return fr_error(FERRULE_INVALID_ARGUMENT, "there are statistics that no calibration takes");
    return read_outcome(fr_json_member(object, "outcome"), &in->choices->outcome);
}

fr_status fr_choices_read(const cJSON *object, const fr_statistics *apart, const fr_graph *model, fr_choices *choices) {
    reader in = {choices, apart};
    fr_status status = read_all(&in, object, model);
    fr_map_free(&in.by_name);
    fr_map_free(&in.inputs);
    fr_map_free(&in.values);
    fr_arena_free(&in.arena);
    return status;
}
