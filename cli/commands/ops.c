#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"

// One converter's declaration for one operator.
typedef struct declaration {
    const char *op; // with its domain, unless that is ONNX's
    const char *backend;
    bool foreign;
    int min_opset, max_opset; // 0 for no bound
    const cJSON *row;
} declaration;

typedef struct support {
    declaration *items; // sorted by operator
    size_t count;
    const char **backends;
    size_t backend_count;
} support;

static int compare_declarations(const void *a, const void *b) {
    const declaration *x = a, *y = b;
    int order = x->foreign != y->foreign ? x->foreign - y->foreign : strcasecmp(x->op, y->op);
    if (!order) order = strcmp(x->backend, y->backend);
    return order ? order : x->min_opset - y->min_opset;
}

static support index_rows(const cJSON *rows) {
    support all = {0};
    const cJSON *row;
    cJSON_ArrayForEach(row, rows) {
        const char *domain = json_text(row, "domain"), *op = json_text(row, "op"), *backend = json_text(row, "backend");
        declaration item = {
            *domain ? text_of("%s.%s", domain, op) : op, backend, *domain != 0, (int)json_number(row, "min_opset"),
            (int)json_number(row, "max_opset"),          row};
        APPEND(all.items, all.count, item);
        size_t known = 0;
        while (known < all.backend_count && strcmp(all.backends[known], backend) != 0) known++;
        if (known == all.backend_count) APPEND(all.backends, all.backend_count, backend);
    }
    if (all.count) qsort(all.items, all.count, sizeof *all.items, compare_declarations);
    return all;
}

static const char *opsets_text(int min, int max) {
    if (!max) return min > 1 ? text_of("%d+", min) : "all";
    return min == max ? text_of("%d", min) : text_of("%d-%d", min ? min : 1, max);
}

// ---- Every operator against every backend ----

// The opsets that the backend serves among the `count` declarations of one operator, with neighbouring ranges joined.
static const char *coverage_text(const declaration *items, size_t count, const char *backend) {
    const char *earlier = "";
    int min = -1, max = 0;
    for (size_t at = 0; at < count; at++) {
        const declaration *item = &items[at];
        if (strcmp(item->backend, backend) != 0) continue;
        if (min >= 0 && (!max || item->min_opset <= max + 1)) {
            if (max && (!item->max_opset || item->max_opset > max)) max = item->max_opset;
            continue;
        }
        if (min >= 0) earlier = text_of("%s%s, ", earlier, opsets_text(min, max));
        min = item->min_opset;
        max = item->max_opset;
    }
    return min < 0 ? "-" : text_of("%s%s", earlier, opsets_text(min, max));
}

static table make_matrix(const support *all) {
    char *alignment = keep(all->backend_count + 2, 1);
    table rows = {memset(alignment, 'l', all->backend_count + 1)};
    table_add(&rows, STYLE_BOLD, "Operator");
    for (size_t b = 0; b < all->backend_count; b++) table_add(&rows, STYLE_BOLD, "%s", all->backends[b]);
    for (size_t first = 0, end = 0; first < all->count; first = end) {
        while (end < all->count && !strcmp(all->items[end].op, all->items[first].op)) end++;
        table_add(&rows, STYLE_NAME, "%s", all->items[first].op);
        for (size_t b = 0; b < all->backend_count; b++)
            table_add(&rows, STYLE_PLAIN, "%s", coverage_text(all->items + first, end - first, all->backends[b]));
    }
    return rows;
}

static void print_markdown(const table *rows) {
    size_t columns = strlen(rows->alignment);
    for (size_t i = 0; i < rows->count; i++) {
        print(STYLE_PLAIN, "| %s %s", rows->cells[i].text, (i + 1) % columns ? "" : "|\n");
        for (size_t column = 0; i + 1 == columns && column <= columns; column++)
            print(STYLE_PLAIN, "%s", column < columns ? "|---" : "|\n");
    }
}

// ---- The declarations for some operators ----

static const char *list_text(const cJSON *list) {
    const char *text = "";
    const cJSON *item;
    cJSON_ArrayForEach(item, list) {
        const char *word = cJSON_IsString(item) ? item->valuestring : text_of("%d", item->valueint);
        text = text_of("%s%s%s", text, *text ? ", " : "", word);
    }
    return text;
}

static const char *with_condition(const char *text, const char *label, const char *value) {
    return *value ? text_of("%s%s%s%s", text, *text ? "; " : "", label, value) : text;
}

static const char *conditions_text(const cJSON *row) {
    const char *text = with_condition("", "", list_text(json_member(row, "dtypes")));
    text = with_condition(text, "rank ", list_text(json_member(row, "ranks")));
    text = with_condition(text, "dynamic dimensions ", list_text(json_member(row, "dynamic_dims")));
    text = with_condition(text, "constant inputs ", list_text(json_member(row, "constant_inputs")));
    text = with_condition(text, "library from ", json_text(row, "min_version"));
    text = with_condition(text, "library up to ", json_text(row, "max_version"));
    double priority = json_number(row, "priority");
    text = with_condition(text, "priority ", priority != 0 ? text_of("%.0f", priority) : "");
    return with_condition(text, "", cJSON_IsTrue(json_member(row, "checked")) ? "checks each node" : "");
}

static bool is_named(const declaration *item, const char *name) {
    return !strcasecmp(item->op, name) || !strcasecmp(json_text(item->row, "op"), name);
}

static void require_known(const support *all, const char *name) {
    const char **names = keep(all->count, sizeof *names);
    for (size_t i = 0; i < all->count; i++) {
        if (is_named(&all->items[i], name)) return;
        names[i] = json_text(all->items[i].row, "op");
    }
    fail(EXIT_UNSUPPORTED, "no backend declares an operator '%s'%s", name, suggest(name, "", names, all->count));
}

static support select_operators(const support *all, const arguments *args) {
    support chosen = {.backends = all->backends, .backend_count = all->backend_count};
    for (size_t n = 0; n < args->operand_count; n++) require_known(all, args->operands[n]);
    for (size_t i = 0; i < all->count; i++) {
        bool named = !args->operand_count;
        for (size_t n = 0; n < args->operand_count; n++) named |= is_named(&all->items[i], args->operands[n]);
        if (named) APPEND(chosen.items, chosen.count, all->items[i]);
    }
    return chosen;
}

static void print_declarations(const support *chosen) {
    table rows = {"llll"};
    table_add_titles(&rows, "operator|backend|opsets|conditions");
    for (size_t at = 0; at < chosen->count; at++) {
        const declaration *item = &chosen->items[at];
        table_add(&rows, STYLE_NAME, "%s", item->op);
        table_add(&rows, STYLE_PLAIN, "%s", item->backend);
        table_add(&rows, STYLE_PLAIN, "%s", opsets_text(item->min_opset, item->max_opset));
        table_add(&rows, STYLE_PLAIN, "%s", conditions_text(item->row));
    }
    table_print(&rows);
}

static exit_code list_operators(const arguments *args) {
    char *json = NULL;
    cJSON *rows = json_take(ferrule_runtime_operators(NULL, args->options, &json), &json);
    support all = index_rows(rows), chosen = select_operators(&all, args);
    table matrix = make_matrix(&chosen);
    if (flag_value(args, "json")) {
        cJSON *list = cJSON_CreateArray();
        for (size_t i = 0; i < chosen.count; i++)
            cJSON_AddItemToArray(list, cJSON_Duplicate(chosen.items[i].row, true));
        print_json(list);
    } else if (flag_value(args, "markdown")) {
        print_markdown(&matrix);
    } else if (args->operand_count) {
        print_declarations(&chosen);
    } else {
        table_print(&matrix);
        print(STYLE_DIM, "\nCells give the opsets served. 'ferrule ops NAME' shows the types and other conditions.\n");
    }
    cJSON_Delete(rows);
    return EXIT_OK;
}

const command ops_command = {
    .name = "ops",
    .operands = "[OPERATOR ...]",
    .max_operands = SIZE_MAX,
    .summary = "Show which operators each backend supports",
    .description = "Shows the opsets in which each backend serves each operator. For the operators that are named, it "
                   "shows every converter's declaration: types, ranks, constant inputs and library versions.",
    .flags =
        (const flag[]){
            {"markdown", 0, NULL, "Print the table as Markdown"},
            {"json", 0, NULL, "Print the declarations as JSON"},
            {0},
        },
    .options = " backends plugins ",
    .examples = "ferrule ops --backends cpu,reference\n"
                "ferrule ops Conv MatMul",
    .run = list_operators,
};
