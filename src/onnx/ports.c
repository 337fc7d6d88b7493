#include "onnx/ports.h"

#include <string.h>

#include "base/suggest.h"

#define MOST_PORTS_LISTED 16

const ferrule_port *fr_input_port(const fr_model *model, size_t index) {
    size_t required = model->inputs.count;
    return index < required ? &model->inputs.items[index] : &model->default_inputs.items[index - required];
}

static bool find_port(const fr_port_list *ports, const char *name, size_t likely, size_t *index) {
    for (size_t i = 0; i < ports->count; i++) {
        *index = likely < ports->count - i ? likely + i : (likely + i) % ports->count;
        if (!strcmp(ports->items[*index].name, name)) return true;
    }
    return false;
}

static fr_status unknown_port(const char *role, const char *name, const fr_port_list *ports, const fr_port_list *more) {
    fr_suggestion suggestion = {.wanted = name};
    for (size_t i = 0; i < ports->count; i++) fr_suggest(&suggestion, ports->items[i].name);
    for (size_t i = 0; more && i < more->count; i++) fr_suggest(&suggestion, more->items[i].name);
    fr_text text = {0};
    fr_text_add(&text, "the model has no %s '%s'", role, name);
    fr_text_add_suggestion(&text, &suggestion);
    fr_text_add(&text, ports->count ? "; its %ss are " : "; it needs no %ss", role);
    for (size_t i = 0; i < ports->count && i < MOST_PORTS_LISTED; i++) {
        fr_text_add(&text, "%s'%s'", i ? ", " : "", ports->items[i].name);
    }
    if (ports->count > MOST_PORTS_LISTED) fr_text_add(&text, " and %zu more", ports->count - MOST_PORTS_LISTED);
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

fr_status fr_find_input(const fr_model *model, const char *name, size_t likely, size_t *index) {
    if (!name) return fr_error(FERRULE_INVALID_ARGUMENT, "an input's name is NULL");
    size_t required = model->inputs.count;
    if (find_port(&model->inputs, name, likely, index)) return NULL;
    if (!find_port(&model->default_inputs, name, likely > required ? likely - required : 0, index)) {
        return unknown_port("input", name, &model->inputs, &model->default_inputs);
    }
    *index += required;
    return NULL;
}

fr_status fr_find_output(const fr_model *model, const char *name, size_t likely, size_t *index) {
    if (!name) return fr_error(FERRULE_INVALID_ARGUMENT, "an output's name is NULL");
    return find_port(&model->outputs, name, likely, index) ? NULL : unknown_port("output", name, &model->outputs, NULL);
}

static bool has_type(const ferrule_value *value, const fr_type *type) {
    if (!type || (type->kind == FERRULE_TENSOR && !type->dtype)) return true;
    if (type->kind == FERRULE_OPTIONAL && value->kind != FERRULE_OPTIONAL) return has_type(value, type->item);
    if (value->kind != type->kind) return false;
    if (value->kind == FERRULE_TENSOR) return value->tensor.dtype == type->dtype;
    if (value->kind == FERRULE_MAP)
        return value->items[0]->tensor.dtype == type->dtype && has_type(value->items[1], type->item);
    for (size_t i = 0; i < value->item_count; i++) {
        if (!has_type(value->items[i], type->item)) return false;
    }
    return true;
}

// As in ONNX Runtime, an input that is declared a scalar takes any shape, and keeps it. Some exporters write an unknown
// shape that way, and many clients feed a scalar as [1].
static bool has_shape(const fr_shape *shape, const ferrule_port *port) {
    if (port->rank <= 0) return true;
    if (shape->rank != port->rank) return false;
    for (int axis = 0; axis < port->rank; axis++) {
        if (port->dims[axis] >= 0 && port->dims[axis] != shape->dims[axis]) return false;
    }
    return true;
}

static void describe_port(fr_text *text, const ferrule_port *port) {
    bool is_tensor = port->kind == FERRULE_TENSOR;
    fr_text_add(text, "%s", is_tensor && port->dtype ? ferrule_dtype_name(port->dtype) : port->type);
    if (!is_tensor || port->rank < 0) return;
    fr_text_add(text, " [");
    for (int axis = 0; axis < port->rank; axis++) {
        const char *name = port->dim_names && port->dim_names[axis] ? port->dim_names[axis] : "?";
        if (axis) fr_text_add(text, ", ");
        if (port->dims[axis] >= 0) fr_text_add(text, "%lld", (long long)port->dims[axis]);
        if (port->dims[axis] < 0) fr_text_add(text, "%s", name);
    }
    fr_text_add(text, "]");
}

// Of a container, it describes the first item that does not have the type.
static void describe_value(fr_text *text, const ferrule_value *value, const fr_type *type) {
    static const char *const kinds[] = {
        [FERRULE_SEQUENCE] = "a sequence", [FERRULE_MAP] = "a map", [FERRULE_OPTIONAL] = "an optional"};
    if (value->kind == FERRULE_TENSOR) {
        fr_text_add(text, "%s %s", ferrule_dtype_name(value->tensor.dtype), fr_shape_text(&value->tensor.shape).chars);
        return;
    }
    fr_text_add(text, "%s", kinds[value->kind]);
    if (value->kind == FERRULE_MAP) {
        fr_text_add(text, " from %s to %s", ferrule_dtype_name(value->items[0]->tensor.dtype),
                    ferrule_dtype_name(value->items[1]->tensor.dtype));
        return;
    }
    for (size_t i = 0; type->item && i < value->item_count; i++) {
        if (has_type(value->items[i], type->item)) continue;
        fr_text_add(text, " whose item %zu is ", i);
        describe_value(text, value->items[i], type->item);
        return;
    }
}

fr_status fr_check_input(const fr_model *model, size_t index, const ferrule_value *value) {
    if (index < model->inputs.count && fr_value_is_none(value)) return NULL;
    const ferrule_port *port = fr_input_port(model, index);
    fr_type of_default = {.dtype = port->dtype};
    const fr_type *type = index < model->inputs.count ? &model->graph->inputs.items[index]->type : &of_default;
    bool typed = has_type(value, type);
    if (typed && (port->kind != FERRULE_TENSOR || has_shape(&value->tensor.shape, port))) return NULL;
    fr_text text = {0};
    fr_text_add(&text, "input '%s' has the wrong %s: expected ", port->name, typed ? "shape" : "type");
    describe_port(&text, port);
    fr_text_add(&text, ", got ");
    describe_value(&text, value, type);
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

fr_status fr_missing_inputs(const fr_model *model, ferrule_value *const *inputs) {
    fr_text text = {0};
    size_t missing = 0, fed = 0;
    for (size_t i = 0; i < model->inputs.count; i++) {
        const ferrule_port *port = &model->inputs.items[i];
        if (inputs[i] || port->kind == FERRULE_OPTIONAL || missing++ >= MOST_PORTS_LISTED) continue;
        fr_text_add(&text, "%s'%s' (", missing > 1 ? ", " : "missing input ", port->name);
        describe_port(&text, port);
        fr_text_add(&text, ")");
    }
    if (missing > MOST_PORTS_LISTED) fr_text_add(&text, " and %zu more", missing - MOST_PORTS_LISTED);
    for (size_t i = 0; i < model->inputs.count && fed < MOST_PORTS_LISTED; i++) {
        if (inputs[i]) fr_text_add(&text, "%s'%s'", fed++ ? ", " : "; got ", model->inputs.items[i].name);
    }
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

fr_status fr_keep_outputs(fr_model *model, const fr_name_list *names) {
    if (!names->count) return NULL;
    fr_port_list ports = {0};
    fr_edge_list edges = {0};
    for (size_t i = 0, index = 0; i < names->count; i++) {
        FR_TRY(fr_find_output(model, names->items[i], i, &index));
        for (size_t earlier = 0; earlier < i; earlier++) {
            if (!strcmp(names->items[earlier], names->items[i]))
                return fr_error(FERRULE_INVALID_ARGUMENT, "output '%s' is named twice", names->items[i]);
        }
        FR_NEED(FR_PUSH(&model->arena, ports, model->outputs.items[index]));
        FR_NEED(FR_PUSH(&model->graph->arena, edges, model->graph->outputs.items[index]));
    }
    model->outputs = ports;
    model->graph->outputs = edges;
    return fr_graph_tidy(model->graph);
}
