#include "choices/choices.h"

#include <string.h>

#include "passes/steps.h"

static fr_key layer_key(const char *layer) {
    return fr_key_string((fr_key){1}, layer);
}

static fr_key value_key(const char *name, const char *producer) {
    return fr_key_string(fr_key_string((fr_key){2}, name), producer);
}

static const char *producer_name(const fr_edge *value) {
    return value->producer ? value->producer->name : "";
}

static const char *copy_name(fr_choices *choices, const char *name) {
    return fr_arena_string(&choices->arena, name, strlen(name));
}

fr_status fr_choices_set_layer(fr_choices *choices, const char *layer, fr_layer_choice choice) {
    fr_chosen_layer *entry = fr_map_get(&choices->by_name, layer_key(layer));
    if (!entry) {
        FR_NEED((entry = fr_arena_alloc(&choices->arena, 1, sizeof *entry)) &&
                (entry->name = copy_name(choices, layer)));
        FR_NEED(FR_PUSH(&choices->arena, choices->layers, entry) &&
                fr_map_put(&choices->by_name, layer_key(layer), entry));
    }
    entry->choice = (fr_layer_choice){choice.precision, choice.is_forced && choice.precision};
    return NULL;
}

fr_status fr_choices_set_named_calibration(fr_choices *choices, const char *name, const char *producer,
                                           const fr_calibration *calibration) {
    fr_calibration own = *calibration;
    own.key = fr_key_bytes((fr_key){(uint64_t)own.axis, (uint64_t)own.channels}, &own.count, sizeof own.count);
    const float **statistics[] = {&own.lowest, &own.highest, &own.mean, &own.rms};
    for (size_t i = 0; i < FR_COUNT_OF(statistics); i++) {
        FR_NEED(*statistics[i] = fr_arena_copy(&choices->arena, *statistics[i], (size_t)own.channels, sizeof(float)));
        own.key = fr_key_bytes(own.key, *statistics[i], (size_t)own.channels * sizeof(float));
    }
    fr_key key = value_key(name, producer);
    fr_calibrated_value *entry = fr_map_get(&choices->by_name, key);
    if (!entry) {
        FR_NEED(entry = fr_arena_alloc(&choices->arena, 1, sizeof *entry));
        *entry = (fr_calibrated_value){copy_name(choices, name), copy_name(choices, producer), own};
        FR_NEED(entry->name && entry->producer && FR_PUSH(&choices->arena, choices->values, entry) &&
                fr_map_put(&choices->by_name, key, entry));
    }
    entry->calibration = own;
    return NULL;
}

fr_status fr_choices_set_calibration(fr_choices *choices, const fr_edge *value, const fr_calibration *calibration) {
    if (value->producer && fr_node_selects_layer_rows(value->producer)) value = value->producer->inputs[0];
    return fr_choices_set_named_calibration(choices, value->name, producer_name(value), calibration);
}

fr_layer_choice fr_choices_layer(const fr_choices *choices, const char *layer) {
    const fr_chosen_layer *entry = choices->layers.count ? fr_map_get(&choices->by_name, layer_key(layer)) : NULL;
    return entry ? entry->choice : (fr_layer_choice){0};
}

const fr_calibration *fr_choices_calibration(const fr_choices *choices, const fr_edge *value) {
    const fr_calibrated_value *entry = fr_map_get(&choices->by_name, value_key(value->name, producer_name(value)));
    return entry ? &entry->calibration : NULL;
}

bool fr_choices_equal(const fr_choices *a, const fr_choices *b) {
    const fr_outcome *x = &a->outcome, *y = &b->outcome;
    bool equal = a->layers.count == b->layers.count && a->values.count == b->values.count &&
                 x->max_error == y->max_error && x->error == y->error && x->gain == y->gain && x->samples == y->samples;
    for (size_t i = 0; equal && i < a->layers.count; i++) {
        fr_layer_choice mine = a->layers.items[i]->choice, other = fr_choices_layer(b, a->layers.items[i]->name);
        equal = mine.precision == other.precision && mine.is_forced == other.is_forced;
    }
    for (size_t i = 0; equal && i < a->values.count; i++) {
        const fr_calibrated_value *mine = a->values.items[i],
                                  *other = fr_map_get(&b->by_name, value_key(mine->name, mine->producer));
        equal = other && fr_key_equal(mine->calibration.key, other->calibration.key);
    }
    return equal;
}

fr_status fr_choices_copy(const fr_choices *choices, fr_choices *copy) {
    copy->outcome = choices->outcome;
    for (size_t i = 0; i < choices->layers.count; i++)
        FR_TRY(fr_choices_set_layer(copy, choices->layers.items[i]->name, choices->layers.items[i]->choice));
    for (size_t i = 0; i < choices->values.count; i++) {
        const fr_calibrated_value *value = choices->values.items[i];
        FR_TRY(fr_choices_set_named_calibration(copy, value->name, value->producer, &value->calibration));
    }
    return NULL;
}

void fr_choices_drop_layers(fr_choices *choices) {
    for (size_t i = 0; i < choices->layers.count; i++)
        fr_map_remove(&choices->by_name, layer_key(choices->layers.items[i]->name));
    choices->layers.count = 0;
    choices->outcome = (fr_outcome){0};
}

void fr_choices_free(fr_choices *choices) {
    fr_map_free(&choices->by_name);
    fr_arena_free(&choices->arena);
    *choices = (fr_choices){0};
}

// A body's own inputs get no calibration, since they may share a name with any other input. Its captures get that of
// the value outside.
static void stamp(const fr_choices *choices, fr_precision otherwise, fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        if (fr_node_can_be_layer(node)) {
            node->choice = fr_choices_layer(choices, node->name);
            if (!node->choice.precision) node->choice.precision = otherwise;
            node->choice.layer = node->name;
        } else if (node->opcode != OP_UNKNOWN && choices->outcome.max_error > 0 && otherwise != FR_PRECISION_F32) {
            node->choice.precision = FR_PRECISION_F32;
        }
        for (int i = 0; choices->values.count && i < node->output_count; i++)
            if (node->outputs[i]) node->outputs[i]->calibration = fr_choices_calibration(choices, node->outputs[i]);
        if (fr_node_selects_layer_rows(node) && node->inputs[0]->calibration &&
            node->inputs[0]->calibration->axis == -1)
            node->outputs[0]->calibration = node->inputs[0]->calibration;
        for (int i = 0; i < node->attribute_count; i++) {
            fr_graph *body = fr_body_at(node, i);
            for (int j = 0; body && j < node->capture_count; j++)
                fr_inner_captures(node, body)[j]->calibration = fr_outer_captures(node)[j]->calibration;
            if (body) stamp(choices, otherwise, body);
        }
    }
}

void fr_choices_stamp(const fr_choices *choices, fr_precision otherwise, fr_graph *graph) {
    for (size_t i = 0; choices->values.count && i < graph->inputs.count; i++)
        graph->inputs.items[i]->calibration = fr_choices_calibration(choices, graph->inputs.items[i]);
    stamp(choices, otherwise, graph);
}
