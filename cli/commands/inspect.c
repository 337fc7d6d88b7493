#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"

#define MAX_DEFAULTS_SHOWN 10
#define MAX_VALUE_WIDTH 80

static const struct port_list {
    const char *title, *key;
    size_t (*count)(const ferrule_session *session);
    const ferrule_port *(*at)(const ferrule_session *session, size_t index);
    size_t most_shown;
} port_lists[] = {
    {"Inputs", "inputs", ferrule_session_input_count, ferrule_session_input, SIZE_MAX},
    {"Inputs with a default", "default_inputs", ferrule_session_default_input_count, ferrule_session_default_input,
     MAX_DEFAULTS_SHOWN},
    {"Outputs", "outputs", ferrule_session_output_count, ferrule_session_output, SIZE_MAX},
};

static cJSON *port_json(const ferrule_port *port) {
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "name", port->name);
    cJSON_AddStringToObject(json, "type", port->type);
    cJSON *shape = port->rank < 0 ? cJSON_AddNullToObject(json, "shape") : cJSON_AddArrayToObject(json, "shape");
    for (int axis = 0; axis < port->rank; axis++) {
        const char *name = port->dim_names ? port->dim_names[axis] : NULL;
        if (port->dims[axis] >= 0)
            cJSON_AddItemToArray(shape, cJSON_CreateNumber((double)port->dims[axis]));
        else
            cJSON_AddItemToArray(shape, name ? cJSON_CreateString(name) : cJSON_CreateNull());
    }
    return json;
}

static void print_ports(const ferrule_session *session, const struct port_list *list) {
    size_t count = list->count(session);
    if (!count) return;
    print_heading(list->title);
    table rows = {"lll"};
    for (size_t i = 0; i < count && i < list->most_shown; i++) {
        const ferrule_port *port = list->at(session, i);
        bool is_tensor = port->kind == FERRULE_TENSOR;
        table_add(&rows, STYLE_NAME, "%s", port->name);
        table_add(&rows, STYLE_PLAIN, "%s", is_tensor ? ferrule_dtype_name(port->dtype) : port->type);
        table_add(&rows, STYLE_PLAIN, "%s", is_tensor ? shape_text(port->dims, port->dim_names, port->rank) : "");
    }
    table_print(&rows);
    if (count > list->most_shown) print(STYLE_DIM, "  and %zu more\n", count - list->most_shown);
}

static void add_fact(table *rows, const char *label, const char *value) {
    if (!value[strspn(value, " ")]) return;
    table_add(rows, STYLE_DIM, "%s", shortened(label, MAX_VALUE_WIDTH / 2));
    table_add(rows, STYLE_PLAIN, "%s", shortened(value, MAX_VALUE_WIDTH));
}

static void print_facts(const cJSON *facts) {
    const char *opsets = "";
    const cJSON *each;
    cJSON_ArrayForEach(each, json_member(facts, "opsets")) {
        opsets = text_of("%s, %s %.0f", opsets, *each->string ? each->string : "opset", each->valuedouble);
    }
    table rows = {"ll"};
    add_fact(&rows, "graph", json_text(facts, "graph_name"));
    add_fact(&rows, "producer",
             text_of("%s %s", json_text(facts, "producer_name"), json_text(facts, "producer_version")));
    add_fact(&rows, "description", json_text(facts, "description"));
    add_fact(&rows, "format", text_of("IR %.0f%s", json_number(facts, "ir_version"), opsets));
    add_fact(&rows, "nodes", count_text(json_number(facts, "nodes")));
    add_fact(&rows, "weights",
             text_of("%s in %s", bytes_text(json_number(facts, "weight_bytes")),
                     plural(json_number(facts, "weight_count"), "tensor")));
    cJSON_ArrayForEach(each, json_member(facts, "custom")) {
        if (cJSON_IsString(each)) add_fact(&rows, each->string, each->valuestring);
    }
    table_print(&rows);
}

static int compare_counts(const void *a, const void *b) {
    const cJSON *x = *(const cJSON *const *)a, *y = *(const cJSON *const *)b;
    return x->valueint != y->valueint ? (x->valueint < y->valueint ? 1 : -1) : strcmp(x->string, y->string);
}

// Lists the operators in three columns, commonest first.
static void print_operators(const cJSON *operators) {
    const cJSON **sorted = NULL, *each;
    size_t count = 0;
    cJSON_ArrayForEach(each, operators) APPEND(sorted, count, each);
    if (!count) return;
    qsort(sorted, count, sizeof *sorted, compare_counts);
    print_heading("Operators");
    table rows = {"rlrlrl"};
    size_t height = (count + 2) / 3;
    for (size_t i = 0; i < 3 * height; i++) {
        size_t index = i % 3 * height + i / 3;
        const char *gap = i % 3 ? "  " : "";
        table_add(&rows, STYLE_PLAIN, "%s", index < count ? text_of("%s%d", gap, sorted[index]->valueint) : "");
        table_add(&rows, STYLE_NAME, "%s", index < count ? sorted[index]->string : "");
    }
    table_print(&rows);
}

static exit_code inspect(const arguments *args) {
    ferrule_session *session = open_model(args);
    char *json = NULL;
    cJSON *facts = json_take(ferrule_session_metadata(session, &json), &json);
    if (flag_value(args, "json")) {
        for (const struct port_list *list = port_lists; list < port_lists + FR_COUNT_OF(port_lists); list++) {
            cJSON *ports = cJSON_AddArrayToObject(facts, list->key);
            for (size_t i = 0; i < list->count(session); i++)
                cJSON_AddItemToArray(ports, port_json(list->at(session, i)));
        }
        print_json(facts);
    } else {
        print_heading(printable(args->operands[0]));
        print_facts(facts);
        for (size_t i = 0; i < FR_COUNT_OF(port_lists); i++) print_ports(session, &port_lists[i]);
        print_operators(json_member(facts, "operators"));
        cJSON_Delete(facts);
    }
    ferrule_session_release(session);
    return EXIT_OK;
}

const command inspect_command = {
    .name = "inspect",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Show a model's inputs, outputs, operators and weights",
    .description = "Shows what an ONNX model or a bundle declares, and what it is made of. Nothing is compiled or run.",
    .flags = (const flag[]){{"json", 0, NULL, "Print JSON"}, {0}},
    .options = " plugins ",
    .examples = "ferrule inspect model.onnx",
    .run = inspect,
};
