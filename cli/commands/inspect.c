#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"
#include "graph/tensor.h"

#define MAX_DEFAULTS_SHOWN 10
#define MAX_VALUE_WIDTH 80

// Returns NULL if the type is not a tensor's.
static const char *element_name(const char *type) {
    for (ferrule_dtype dtype = 0; dtype < FR_DTYPE_COUNT; dtype++)
        if (!strcmp(type, text_of("tensor(%s)", fr_dtype_onnx_name(dtype)))) return ferrule_dtype_name(dtype);
    return NULL;
}

static void print_port(table *rows, const cJSON *port) {
    const cJSON *shape = json_member(port, "shape"), *size;
    int64_t dims[MAX_RANK];
    const char *names[MAX_RANK];
    int rank = 0;
    cJSON_ArrayForEach(size, shape) {
        dims[rank] = cJSON_IsNumber(size) ? (int64_t)size->valuedouble : -1;
        names[rank++] = cJSON_GetStringValue(size);
    }
    const char *element = element_name(json_text(port, "type"));
    table_add(rows, STYLE_NAME, "%s", json_text(port, "name"));
    table_add(rows, STYLE_PLAIN, "%s", element ? element : json_text(port, "type"));
    table_add(rows, STYLE_PLAIN, "%s", element ? shape_text(dims, names, cJSON_IsArray(shape) ? rank : -1) : "");
}

static void print_ports(const char *title, const cJSON *ports, int most_shown) {
    int count = cJSON_GetArraySize(ports), shown = 0;
    if (!count) return;
    print_heading(title);
    table rows = {"lll"};
    for (const cJSON *port = ports->child; port && shown++ < most_shown; port = port->next) print_port(&rows, port);
    table_print(&rows);
    if (count > most_shown) print(STYLE_DIM, "  and %d more\n", count - most_shown);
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

// A model that does not open is described from its file, and `obstacle` gets the reason.
static cJSON *read_facts(const arguments *args, ferrule_status **obstacle) {
    ferrule_session *session = NULL;
    char *json = NULL;
    *obstacle = ferrule_session_open(NULL, args->operands[0], args->options, &session);
    if (ferrule_status_code(*obstacle) == FERRULE_UNSUPPORTED) session = open_unsupported(args);
    ferrule_status *failure =
        session ? ferrule_session_metadata(session, &json) : ferrule_model_metadata(args->operands[0], &json);
    ferrule_session_release(session);
    if (failure) check(*obstacle);
    return json_take(failure, &json);
}

static exit_code inspect(const arguments *args) {
    ferrule_status *obstacle;
    cJSON *facts = read_facts(args, &obstacle);
    if (flag_value(args, "json")) {
        if (obstacle) cJSON_AddStringToObject(facts, "cannot_run", ferrule_status_message(obstacle));
        print_json(facts);
    } else {
        print_heading(printable(args->operands[0]));
        print_facts(facts);
        print_ports("Inputs", json_member(facts, "inputs"), INT_MAX);
        print_ports("Inputs with a default", json_member(facts, "default_inputs"), MAX_DEFAULTS_SHOWN);
        print_ports("Outputs", json_member(facts, "outputs"), INT_MAX);
        print_operators(json_member(facts, "operators"));
        cJSON_Delete(facts);
        if (obstacle) print_heading("It cannot run");
        if (obstacle) print(STYLE_PLAIN, "  %s\n", ferrule_status_message(obstacle));
    }
    ferrule_status_free(obstacle);
    return EXIT_OK;
}

const command inspect_command = {
    .name = "inspect",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Show a model's inputs, outputs, operators and weights",
    .description = "Shows what an ONNX model or a bundle declares, and what it is made of. Nothing is compiled or run, "
                   "and a model that cannot run is shown too.",
    .flags = (const flag[]){{"json", 0, NULL, "Print JSON"}, {0}},
    .options = " plugins ",
    .examples = "ferrule inspect model.onnx",
    .run = inspect,
};
