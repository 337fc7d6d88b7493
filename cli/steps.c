#include "steps.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats/file.h"

#define NAME_WIDTH 44
#define BAR_WIDTH 10

typedef int (*step_order)(const void *a, const void *b);

static int by_kind(const void *a, const void *b) {
    const step *x = a, *y = b;
    int order = strcmp(x->kind, y->kind);
    return order ? order : strcmp(x->backend, y->backend);
}

static int by_identity(const void *a, const void *b) {
    const step *x = a, *y = b;
    int order = strcmp(x->segment, y->segment);
    if (!order) order = strcmp(x->name, y->name);
    return order ? order : by_kind(a, b);
}

static int by_position(const void *a, const void *b) {
    const step *x = a, *y = b;
    return (x->position > y->position) - (x->position < y->position);
}

static int longest_first(const void *a, const void *b) {
    const step *x = a, *y = b;
    return x->seconds != y->seconds ? (x->seconds < y->seconds ? 1 : -1) : by_position(a, b);
}

static step_list sorted(step_list steps, step_order order) {
    step_list copy = {keep(steps.count, sizeof(step)), steps.count};
    if (steps.count)
        qsort(memcpy(copy.items, steps.items, steps.count * sizeof(step)), steps.count, sizeof(step), order);
    return copy;
}

static void add_to(step *sum, const step *part) {
    if (part->position < sum->position) sum->position = part->position;
    sum->count += part->count;
    sum->seconds += part->seconds;
    sum->flops += part->flops;
    sum->bytes += part->bytes;
}

// Sums the steps that `order` finds equal.
static step_list merged(step_list steps, step_order order) {
    steps = sorted(steps, order);
    size_t count = 0;
    for (size_t i = 0; i < steps.count; i++) {
        if (count && !order(&steps.items[count - 1], &steps.items[i]))
            add_to(&steps.items[count - 1], &steps.items[i]);
        else
            steps.items[count++] = steps.items[i];
    }
    return (step_list){steps.items, count};
}

static step_list read_trace(const cJSON *trace) {
    step_list steps = {keep((size_t)cJSON_GetArraySize(trace), sizeof(step))};
    const cJSON *event;
    cJSON_ArrayForEach(event, trace) {
        steps.items[steps.count] = (step){
            .segment = json_text(event, "segment"),
            .backend = json_text(event, "backend"),
            .name = json_text(event, "name"),
            .kind = json_text(event, "kind"),
            .position = steps.count,
            .count = 1,
            .seconds = 1e-9 * json_number(event, "duration_ns"),
            .flops = json_number(event, "flops"),
            .bytes = json_number(event, "bytes"),
        };
        steps.count++;
    }
    return merged(steps, by_identity);
}

step_list steps_from_traces(cJSON *const *traces, size_t count) {
    step_list *runs = keep(count, sizeof *runs);
    for (size_t run = 0; run < count; run++) runs[run] = read_trace(traces[run]);
    step_list steps = sorted(runs[count - 1], by_position);
    double *times = keep(count, sizeof *times);
    for (size_t at = 0; at < steps.count; at++) {
        step *each = &steps.items[at];
        size_t found = 0;
        for (size_t run = 0; run < count; run++) {
            const step *same = bsearch(each, runs[run].items, runs[run].count, sizeof(step), by_identity);
            if (same) times[found++] = same->seconds;
        }
        sort_numbers(times, found);
        each->seconds = percentile(times, found, 50);
    }
    return steps;
}

step_list steps_by_kind(step_list steps) {
    step_list kinds = sorted(merged(steps, by_kind), longest_first);
    for (size_t i = 0; i < kinds.count; i++) kinds.items[i].name = kinds.items[i].segment = NULL;
    return kinds;
}

// ---- Showing ----

static double billions_a_second(double amount, const step *each) {
    return each->seconds > 0 ? 1e-9 * amount / each->seconds : 0;
}

// Returns the larger of the step's shares of peak compute and peak memory bandwidth, and sets `limit` to which that is.
static double share_of_limit(const step *each, machine_limits limits, const char **limit) {
    double compute = limits.gflops > 0 ? billions_a_second(each->flops, each) / limits.gflops : 0;
    double memory = limits.gbytes > 0 ? billions_a_second(each->bytes, each) / limits.gbytes : 0;
    *limit = compute >= memory ? "compute" : "memory";
    return fmax(compute, memory);
}

static step total_of(step_list steps) {
    step total = {0};
    for (size_t i = 0; i < steps.count; i++) add_to(&total, &steps.items[i]);
    return total;
}

static const char *rate_text(double rate) {
    return rate > 0 ? text_of("%.1f", rate) : "";
}

#define FIGURE_ALIGNMENT "rrrrrll"
#define FIGURE_TITLES "time|share|GFLOP/s|GB/s|of limit||"

static void add_figures(table *rows, const step *each, double total_seconds, double longest, machine_limits limits) {
    const char *limit;
    double share = share_of_limit(each, limits, &limit);
    table_add(rows, STYLE_PLAIN, "%s", duration_text(each->seconds));
    table_add(rows, STYLE_PLAIN, "%.1f%%", total_seconds > 0 ? 100 * each->seconds / total_seconds : 0);
    table_add(rows, STYLE_PLAIN, "%s", rate_text(billions_a_second(each->flops, each)));
    table_add(rows, STYLE_PLAIN, "%s", rate_text(billions_a_second(each->bytes, each)));
    table_add(rows, STYLE_PLAIN, "%s", share > 0 ? text_of("%.0f%%", 100 * share) : "");
    table_add(rows, STYLE_DIM, "%s", share > 0 ? limit : "");
    table_add(rows, STYLE_GOOD, "%s", longest > 0 ? bar_text(each->seconds / longest, BAR_WIDTH) : "");
}

// The backend is named only where there are several.
static const char *kind_text(step_list steps, const step *each) {
    for (size_t i = 0; i < steps.count; i++)
        if (strcmp(steps.items[i].backend, each->backend) != 0) return text_of("%s (%s)", each->kind, each->backend);
    return each->kind;
}

void steps_print(step_list steps, size_t most, machine_limits limits) {
    if (!most || !steps.count) return;
    double total = total_of(steps).seconds;
    step_list longest = sorted(steps, longest_first), shown = steps;
    if (most < steps.count) shown = (step_list){longest.items, most};
    table rows = {"ll" FIGURE_ALIGNMENT};
    table_add_titles(&rows, "step|kind|" FIGURE_TITLES);
    for (size_t at = 0; at < shown.count; at++) {
        const step *each = &shown.items[at];
        const char *trips = each->count > 1 ? text_of(" x%zu", each->count) : "";
        table_add(&rows, STYLE_NAME, "%s%s", shortened(*each->name ? each->name : each->segment, NAME_WIDTH), trips);
        table_add(&rows, STYLE_PLAIN, "%s", kind_text(steps, each));
        add_figures(&rows, each, total, longest.items[0].seconds, limits);
    }
    print_heading(most < steps.count ? text_of("Longest steps (%zu of %zu)", most, steps.count) : "Steps, in order");
    table_print(&rows);
}

void kinds_print(step_list kinds, machine_limits limits) {
    if (!kinds.count) return;
    step total = total_of(kinds);
    table rows = {"lr" FIGURE_ALIGNMENT};
    table_add_titles(&rows, "kind|steps|" FIGURE_TITLES);
    for (size_t at = 0; at < kinds.count; at++) {
        const step *each = &kinds.items[at];
        table_add(&rows, STYLE_NAME, "%s", kind_text(kinds, each));
        table_add(&rows, STYLE_PLAIN, "%zu", each->count);
        add_figures(&rows, each, total.seconds, kinds.items[0].seconds, limits);
    }
    table_add(&rows, STYLE_BOLD, "total");
    table_add(&rows, STYLE_PLAIN, "%zu", total.count);
    add_figures(&rows, &total, total.seconds, 0, limits);
    print_heading("By kind of step");
    table_print(&rows);
}

cJSON *steps_json(step_list steps, machine_limits limits) {
    cJSON *list = cJSON_CreateArray();
    for (size_t at = 0; at < steps.count; at++) {
        const step *each = &steps.items[at];
        cJSON *json = cJSON_CreateObject();
        const char *limit;
        if (each->name) cJSON_AddStringToObject(json, "name", each->name);
        if (each->segment) cJSON_AddStringToObject(json, "segment", each->segment);
        cJSON_AddStringToObject(json, "kind", each->kind);
        cJSON_AddStringToObject(json, "backend", each->backend);
        cJSON_AddNumberToObject(json, "count", (double)each->count);
        cJSON_AddNumberToObject(json, "ms", 1e3 * each->seconds);
        cJSON_AddNumberToObject(json, "flops", each->flops);
        cJSON_AddNumberToObject(json, "bytes", each->bytes);
        cJSON_AddNumberToObject(json, "gflops", billions_a_second(each->flops, each));
        cJSON_AddNumberToObject(json, "share_of_limit", share_of_limit(each, limits, &limit));
        cJSON_AddStringToObject(json, "limit", limit);
        cJSON_AddItemToArray(list, json);
    }
    return list;
}

// ---- The trace file ----

static cJSON *add_event(cJSON *events, const char *phase, const char *name, size_t track) {
    cJSON *event = cJSON_CreateObject();
    cJSON_AddStringToObject(event, "ph", phase);
    cJSON_AddStringToObject(event, "name", printable(name));
    cJSON_AddNumberToObject(event, "pid", 1);
    cJSON_AddNumberToObject(event, "tid", (double)track + 1);
    cJSON_AddItemToArray(events, event);
    return event;
}

void trace_save(const char *path, const cJSON *trace, const char *title) {
    cJSON *file = cJSON_CreateObject(), *events = cJSON_AddArrayToObject(file, "traceEvents");
    cJSON_AddStringToObject(file, "displayTimeUnit", "ns");
    cJSON_AddStringToObject(cJSON_AddObjectToObject(add_event(events, "M", "process_name", 0), "args"), "name",
                            printable(title));
    // Steps overlap in time when a batch is split. Events on one track may not overlap, so each takes the first free
    // track.
    double *track_ends = NULL;
    size_t track_count = 0;
    const cJSON *each;
    cJSON_ArrayForEach(each, trace) {
        double start = json_number(each, "start_ns"), duration = json_number(each, "duration_ns");
        size_t track = 0;
        while (track < track_count && track_ends[track] > start) track++;
        if (track == track_count) APPEND(track_ends, track_count, 0);
        track_ends[track] = start + duration;
        cJSON *event = add_event(events, "X", json_text(each, "kind"), track);
        cJSON_AddStringToObject(event, "cat", json_text(each, "backend"));
        cJSON_AddNumberToObject(event, "ts", start / 1e3);
        cJSON_AddNumberToObject(event, "dur", duration / 1e3);
        cJSON *details = cJSON_AddObjectToObject(event, "args");
        cJSON_AddStringToObject(details, "step", printable(json_text(each, "name")));
        cJSON_AddStringToObject(details, "segment", json_text(each, "segment"));
        cJSON_AddNumberToObject(details, "flops", json_number(each, "flops"));
        cJSON_AddNumberToObject(details, "bytes", json_number(each, "bytes"));
    }
    char *text = cJSON_PrintUnformatted(file);
    check(text ? file_write_text(path, text) : out_of_memory());
    cJSON_free(text);
    cJSON_Delete(file);
}
