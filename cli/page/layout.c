#include "page/layout.h"

#include <stdlib.h>
#include <string.h>

// Row numbers are stored plus one in the tables below, so that zero means none.
typedef struct graph_tables {
    const cJSON **values, **nodes;
    size_t *value_rows, *node_rows;
    bool *is_input, *is_output;
} graph_tables;

static const cJSON **indexed(const cJSON *array) {
    const cJSON **items = keep((size_t)cJSON_GetArraySize(array), sizeof *items), *item;
    size_t count = 0;
    cJSON_ArrayForEach(item, array) items[count++] = item;
    return items;
}

static bool *marked(const cJSON *numbers, size_t count) {
    bool *marks = keep(count, sizeof *marks);
    const cJSON *number;
    cJSON_ArrayForEach(number, numbers) marks[number->valueint] = true;
    return marks;
}

// ---- Segments ----

static size_t device_number(page_layout *layout, const char *name) {
    for (size_t i = 0; i < layout->device_count; i++)
        if (!strcmp(layout->devices[i], name)) return i;
    APPEND(layout->devices, layout->device_count, name);
    return layout->device_count - 1;
}

static int segment_named(const void *name, const void *segment) {
    return strcmp(name, json_text(((const page_segment *)segment)->facts, "name"));
}

static int by_segment_name(const void *a, const void *b) {
    return segment_named(json_text(((const page_segment *)a)->facts, "name"), b);
}

static void list_segments(page_layout *layout, const cJSON *report) {
    const cJSON *segments = json_member(report, "segments"), *facts;
    size_t count = (size_t)cJSON_GetArraySize(segments), *on_device = keep(count, sizeof *on_device);
    layout->segments = keep(count, sizeof *layout->segments);
    cJSON_ArrayForEach(facts, segments) {
        size_t device = device_number(layout, json_text(facts, "device"));
        layout->segments[layout->segment_count++] = (page_segment){facts, device, on_device[device]++};
    }
    qsort(layout->segments, count, sizeof *layout->segments, by_segment_name);
}

static page_segment *find_segment(const page_layout *layout, const char *name) {
    return bsearch(name, layout->segments, layout->segment_count, sizeof *layout->segments, segment_named);
}

// ---- Rows ----

static size_t add_row(page_layout *layout, page_row row) {
    row.last_reader = layout->row_count;
    APPEND(layout->rows, layout->row_count, row);
    return row.last_reader;
}

static void connect_rows(page_layout *layout, size_t source, size_t reader) {
    page_row *row = &layout->rows[reader];
    if (layout->rows[source].last_reader == reader) return;
    layout->rows[source].last_reader = reader;
    APPEND(row->sources, row->source_count, source);
}

// An input's row comes just before its first reader, so that fewer lanes are in use at once.
static void show_input(page_layout *layout, const graph_tables *graph, int value, const page_segment *segment) {
    if (value < 0 || !graph->is_input[value] || graph->value_rows[value]) return;
    graph->value_rows[value] = 1 + add_row(layout, (page_row){ROW_INPUT, graph->values[value], .segment = segment});
}

static void show_output(page_layout *layout, const graph_tables *graph, int value, const page_segment *segment) {
    if (!graph->is_output[value]) return;
    graph->is_output[value] = false;
    size_t row = add_row(layout, (page_row){ROW_OUTPUT, graph->values[value], .segment = segment});
    if (graph->value_rows[value]) connect_rows(layout, graph->value_rows[value] - 1, row);
}

static void show_node(page_layout *layout, const graph_tables *graph, int number, const page_segment *segment) {
    if (graph->node_rows[number]) {
        layout->rows[graph->node_rows[number] - 1].repeated = true;
        return;
    }
    const cJSON *node = graph->nodes[number], *inputs = json_member(node, "inputs"), *value;
    cJSON_ArrayForEach(value, inputs) show_input(layout, graph, value->valueint, segment);
    size_t row = add_row(layout, (page_row){ROW_NODE, node, graph->values, segment});
    graph->node_rows[number] = row + 1;
    cJSON_ArrayForEach(value, inputs) {
        if (value->valueint >= 0 && graph->value_rows[value->valueint])
            connect_rows(layout, graph->value_rows[value->valueint] - 1, row);
    }
    cJSON_ArrayForEach(value, json_member(node, "outputs")) {
        if (value->valueint < 0) continue;
        graph->value_rows[value->valueint] = row + 1;
        show_output(layout, graph, value->valueint, segment);
    }
}

static void add_refusal(page_layout *layout, const graph_tables *graph, const cJSON *facts) {
    size_t number = graph->node_rows[(size_t)json_number(facts, "node")];
    if (!number) return;
    page_row *row = &layout->rows[number - 1];
    page_refusal *refusal = keep(1, sizeof *refusal);
    *refusal = (page_refusal){number - 1, json_text(row->facts, "op"), json_text(facts, "device"),
                              json_text(facts, "reason"), row->refusals};
    row->refusals = refusal;
    APPEND(layout->refusals, layout->refusal_count, refusal);
}

static void show_graph(page_layout *layout, const cJSON *facts) {
    const cJSON *values = json_member(facts, "values"), *nodes = json_member(facts, "nodes"), *part, *item;
    size_t value_count = (size_t)cJSON_GetArraySize(values);
    graph_tables graph = {
        .values = indexed(values),
        .nodes = indexed(nodes),
        .value_rows = keep(value_count, sizeof(size_t)),
        .node_rows = keep((size_t)cJSON_GetArraySize(nodes), sizeof(size_t)),
        .is_input = marked(json_member(facts, "inputs"), value_count),
        .is_output = marked(json_member(facts, "outputs"), value_count),
    };
    if (*json_text(facts, "role")) add_row(layout, (page_row){ROW_BODY, facts});
    cJSON_ArrayForEach(part, json_member(facts, "parts")) {
        page_segment *segment = find_segment(layout, json_text(part, "segment"));
        if (segment) segment->row = add_row(layout, (page_row){ROW_SEGMENT, segment->facts, .segment = segment});
        cJSON_ArrayForEach(item, json_member(part, "nodes")) show_node(layout, &graph, item->valueint, segment);
    }
    cJSON_ArrayForEach(item, json_member(facts, "inputs")) show_input(layout, &graph, item->valueint, NULL);
    cJSON_ArrayForEach(item, json_member(facts, "outputs")) show_output(layout, &graph, item->valueint, NULL);
    cJSON_ArrayForEach(item, json_member(facts, "refusals")) add_refusal(layout, &graph, item);
}

// Gives each row the first free lane. That may be the lane of a value that this row is the last to read.
static void assign_lanes(page_layout *layout) {
    size_t *busy_until = keep(layout->row_count, sizeof *busy_until);
    for (size_t i = 0; i < layout->row_count; i++) {
        page_row *row = &layout->rows[i];
        if (row->kind == ROW_BODY || row->kind == ROW_SEGMENT) continue;
        while (busy_until[row->lane] > i) row->lane++;
        busy_until[row->lane] = row->last_reader;
        if (row->lane >= layout->lane_count) layout->lane_count = row->lane + 1;
    }
}

// ---- Times ----

static int by_place(const void *a, const void *b) {
    const step *x = a, *y = b;
    int order = strcmp(x->segment, y->segment);
    return order ? order : strcmp(x->name, y->name);
}

// Several steps may be named after one node. Their times are summed, and the row shows the kind of the longest.
static void add_times(page_layout *layout, step_list steps) {
    step *places = keep(steps.count, sizeof *places);
    if (steps.count)
        qsort(memcpy(places, steps.items, steps.count * sizeof(step)), steps.count, sizeof(step), by_place);
    size_t count = 0;
    for (size_t i = 0; i < steps.count; i++) {
        step each = places[i];
        page_segment *segment = find_segment(layout, each.segment);
        if (segment) segment->seconds += each.seconds;
        layout->seconds += each.seconds;
        if (count && !by_place(&places[count - 1], &each)) {
            const step *sum = &places[--count];
            if (sum->seconds > each.seconds) each.kind = sum->kind;
            each.seconds += sum->seconds;
        }
        places[count++] = each;
    }
    for (size_t i = 0; i < layout->row_count; i++) {
        page_row *row = &layout->rows[i];
        if (row->kind != ROW_NODE || !row->segment) continue;
        step wanted = {.segment = json_text(row->segment->facts, "name"), .name = json_text(row->facts, "name")};
        step *found = bsearch(&wanted, places, count, sizeof *places, by_place);
        if (!found || !found->count) continue;
        row->step = found->kind;
        row->seconds = found->seconds;
        found->count = 0; // so that another node of the same name does not get the time too
    }
}

page_layout layout_create(const cJSON *graphs, const cJSON *report, step_list steps) {
    page_layout layout = {0};
    list_segments(&layout, report);
    const cJSON *graph;
    cJSON_ArrayForEach(graph, json_member(graphs, "graphs")) show_graph(&layout, graph);
    assign_lanes(&layout);
    add_times(&layout, steps);
    return layout;
}
