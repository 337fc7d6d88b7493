// The report, laid out for reading. Whatever may come from the model is escaped.
#include <stdlib.h>
#include <string.h>

#include "backend/device.h"
#include "base/map.h"
#include "base/text.h"
#include "graph/json_numbers.h"
#include "report/report.h"

#define MOST_LISTED 6
#define MOST_FINDINGS 3
#define NOTABLE_SHARE 0.1

static const char *string_of(const cJSON *object, const char *name) {
    return cJSON_GetStringValue(fr_json_member(object, name));
}

static double number_of(const cJSON *object, const char *name) {
    return cJSON_GetNumberValue(fr_json_member(object, name));
}

static void add_count(fr_text *text, double count, const char *noun) {
    fr_text_add(text, "%.0f %s%s", count, noun, count == 1 ? "" : "s");
}

static void add_edges(fr_text *text, const char *label, const cJSON *edges) {
    int index = 0;
    const cJSON *edge, *size;
    cJSON_ArrayForEach(edge, edges) {
        if (index == MOST_LISTED) {
            fr_text_add(text, "  %-10s and %d more\n", "", cJSON_GetArraySize(edges) - index);
            return;
        }
        fr_text_add(text, "  %-10s ", index++ ? "" : label);
        fr_text_add_escaped(text, string_of(edge, "name"));
        fr_text_add(text, ": %s", string_of(edge, "type"));
        const cJSON *shape = fr_json_member(edge, "shape");
        if (cJSON_IsArray(shape)) fr_text_add(text, " [");
        cJSON_ArrayForEach(size, shape) {
            if (size->valuedouble < 0) fr_text_add(text, "?");
            if (size->valuedouble >= 0) fr_text_add(text, "%.0f", size->valuedouble);
            if (size->next) fr_text_add(text, ", ");
        }
        if (cJSON_IsArray(shape)) fr_text_add(text, "]");
        if (string_of(edge, "run_time")) {
            fr_text_add(text, " (%s at run time)\n", string_of(edge, "run_time"));
        } else {
            fr_text_add(text, cJSON_IsTrue(fr_json_member(edge, "keyed")) ? " (decides shapes)\n" : "\n");
        }
    }
}

static int commonest_first(const void *a, const void *b) {
    const cJSON *x = *(const cJSON *const *)a, *y = *(const cJSON *const *)b;
    if (x->valuedouble != y->valuedouble) return x->valuedouble > y->valuedouble ? -1 : 1;
    return strcmp(x->string, y->string);
}

static void add_operators(fr_text *text, const cJSON *operators) {
    const cJSON **sorted = fr_alloc((size_t)cJSON_GetArraySize(operators), sizeof *sorted), *item;
    text->failed |= !sorted;
    if (!sorted) return;
    size_t count = 0;
    cJSON_ArrayForEach(item, operators) sorted[count++] = item;
    qsort(sorted, count, sizeof *sorted, commonest_first);
    fr_text_add(text, "  %-10s ", "operators");
    for (size_t i = 0, line_start = text->length; i < count; i++) {
        bool wraps = text->length - line_start > 72;
        if (i) fr_text_add(text, wraps ? ",\n             " : ", ");
        if (wraps) line_start = text->length;
        fr_text_add_escaped(text, sorted[i]->string);
        fr_text_add(text, " x%.0f", sorted[i]->valuedouble);
    }
    fr_text_add(text, "\n");
    fr_free(sorted);
}

static void add_segment(fr_text *text, const cJSON *segment) {
    const char *backend = string_of(segment, "backend"), *device = string_of(segment, "device");
    fr_text_add_escaped(text, string_of(segment, "name"));
    fr_text_add(text, " on %s", backend);
    if (strcmp(backend, device) != 0) fr_text_add(text, " (%s)", device);
    fr_text_add(text, ": ");
    add_count(text, number_of(segment, "node_count"), "node");
    fr_text_add(text, ", ");
    add_count(text, cJSON_GetArraySize(fr_json_member(segment, "inputs")), "input");
    fr_text_add(text, ", ");
    add_count(text, cJSON_GetArraySize(fr_json_member(segment, "outputs")), "output");
    fr_text_add(text, "\n");
    add_edges(text, "inputs", fr_json_member(segment, "inputs"));
    add_edges(text, "outputs", fr_json_member(segment, "outputs"));
    add_operators(text, fr_json_member(segment, "operators"));
    if (string_of(segment, "dry_run")) {
        fr_text_add(text, "  %-10s ", "dry run");
        fr_text_add_escaped(text, string_of(segment, "dry_run"));
        fr_text_add(text, "\n");
    }
    const cJSON *failure;
    cJSON_ArrayForEach(failure, fr_json_member(segment, "failures")) {
        fr_text_add(text, "  %-10s %s could not build it: ", "failure", string_of(failure, "device"));
        fr_text_add_escaped(text, string_of(failure, "reason"));
        fr_text_add(text, "\n");
    }
    fr_text_add(text, "\n");
}

static void add_control_flow(fr_text *text, const cJSON *control) {
    fr_text_add(text, "%s '", string_of(control, "op"));
    fr_text_add_escaped(text, string_of(control, "node"));
    fr_text_add(text, "' is run by the runtime");
    const cJSON *segments = fr_json_member(control, "segments"), *name;
    cJSON_ArrayForEach(name, segments) {
        fr_text_add(text, name == segments->child ? ", with " : ", ");
        fr_text_add_escaped(text, name->valuestring);
    }
    fr_text_add(text, control->next ? "\n" : "\n\n");
}

static bool has_work_on_reference(const cJSON *report) {
    const cJSON *segment;
    cJSON_ArrayForEach(segment, fr_json_member(report, "segments")) {
        bool is_light = cJSON_IsTrue(fr_json_member(segment, "light"));
        if (!is_light && !strcmp(string_of(segment, "backend"), FR_REFERENCE_BACKEND)) return true;
    }
    return false;
}

// Names the operators that took the most time in plain loops.
static void add_plain_time(fr_text *text, const cJSON *plain) {
    fr_text_add(text, "Plain loops took %.0f%% of the time of the runs so far:", 100 * number_of(plain, "time_share"));
    const char *separator = " ";
    const cJSON *op;
    cJSON_ArrayForEach(op, fr_json_member(plain, "operators")) {
        if (op->valuedouble < NOTABLE_SHARE / 10) continue;
        fr_text_add(text, "%s%s %.0f%%", separator, op->string, 100 * op->valuedouble);
        separator = ", ";
    }
    fr_text_add(text, ".\n");
}

// A share of the arithmetic would mislead where plain loops take most of the time, or where it rounds to the whole
// although some nodes are left to them. Only a run shows whether `cpu` has plain steps.
static void add_totals(fr_text *text, const cJSON *report) {
    const cJSON *plain = fr_json_member(report, "plain_loops");
    double plain_share = cJSON_IsObject(plain) ? number_of(plain, "time_share") : 0;
    bool is_whole = cJSON_IsObject(plain) && number_of(report, "converted_nodes") == number_of(report, "node_count");
    add_count(text, cJSON_GetArraySize(fr_json_member(report, "segments")), "segment");
    fr_text_add(text, ", ");
    add_count(text, number_of(report, "engines"), "engine");
    fr_text_add(text, " built. Converted: %.0f of %.0f nodes (%.1f%%)", number_of(report, "converted_nodes"),
                number_of(report, "node_count"), 100 * number_of(report, "node_share"));
    if (plain_share < 0.5 && (is_whole || number_of(report, "flop_share") < 0.999))
        fr_text_add(text, ", %.1f%% of the arithmetic", 100 * number_of(report, "flop_share"));
    fr_text_add(text, ".\n");
    if (plain_share >= NOTABLE_SHARE)
        add_plain_time(text, plain);
    else if (!cJSON_IsObject(plain) && has_work_on_reference(report))
        fr_text_add(text, "Nodes on reference run in plain loops, which may take most of the time.\n");
    const cJSON *batch = fr_json_member(report, "batch_split");
    if (cJSON_IsTrue(fr_json_member(batch, "splits"))) {
        fr_text_add(text, "Batches are split into at most %.0f parts.\n", number_of(batch, "parts"));
    } else if (cJSON_IsObject(batch)) {
        fr_text_add(text, "Batches are not split: ");
        fr_text_add_escaped(text, string_of(batch, "reason"));
        fr_text_add(text, "\n");
    }
}

static bool is_like(const cJSON *finding, const cJSON *other) {
    return other && !strcmp(string_of(finding, "work"), string_of(other, "work")) &&
           !strcmp(string_of(finding, "verdict"), string_of(other, "verdict"));
}

static void add_finding(fr_text *text, const cJSON *finding) {
    fr_text_add(text, "  %-12s ", string_of(finding, "work"));
    if (!strcmp(string_of(finding, "verdict"), "prevented")) fr_text_add(text, "prevented: ");
    if (string_of(finding, "node")) {
        fr_text_add(text, "'");
        fr_text_add_escaped(text, string_of(finding, "node"));
        fr_text_add(text, "' (");
        fr_text_add_escaped(text, string_of(finding, "op"));
        fr_text_add(text, ") ");
    }
    fr_text_add_escaped(text, string_of(finding, "text"));
    fr_text_add(text, "\n");
}

// Only the first few of a run of like findings are listed.
static void add_skipping(fr_text *text, const cJSON *findings) {
    if (cJSON_GetArraySize(findings)) fr_text_add(text, "\nSkipping:\n");
    int run = 0;
    const cJSON *finding;
    cJSON_ArrayForEach(finding, findings) {
        if (++run <= MOST_FINDINGS) add_finding(text, finding);
        if (is_like(finding, finding->next)) continue;
        if (run > MOST_FINDINGS) fr_text_add(text, "  %-12s and %d more\n", "", run - MOST_FINDINGS);
        run = 0;
    }
}

// Refusals that differ only in the node's name share a line.
typedef FR_LIST(const cJSON *) refusal_group;

static void add_refusal_group(fr_text *text, const refusal_group *group) {
    const cJSON *first = group->items[0];
    fr_text_add(text, "  %s does not take ", string_of(first, "device"));
    fr_text_add_escaped(text, string_of(first, "op"));
    for (size_t i = 0; i < group->count && i < MOST_LISTED; i++) {
        fr_text_add(text, i ? ", '" : " '");
        fr_text_add_escaped(text, string_of(group->items[i], "node"));
        fr_text_add(text, "'");
    }
    if (group->count > MOST_LISTED) fr_text_add(text, " and %zu more", group->count - MOST_LISTED);
    fr_text_add(text, ": ");
    fr_text_add_escaped(text, string_of(first, "reason"));
    fr_text_add(text, "\n");
}

static bool add_refusals(fr_text *text, const cJSON *refusals, fr_arena *arena, fr_map *by_cause) {
    FR_LIST(refusal_group *) groups = {0};
    const cJSON *refusal;
    cJSON_ArrayForEach(refusal, refusals) {
        fr_key cause = fr_key_string(fr_name_key(string_of(refusal, "device")), string_of(refusal, "op"));
        cause = fr_key_string(cause, string_of(refusal, "reason"));
        refusal_group *group = fr_map_get(by_cause, cause);
        if (!group) {
            group = fr_arena_alloc(arena, 1, sizeof *group);
            if (!group || !fr_map_put(by_cause, cause, group) || !FR_PUSH(arena, groups, group)) return false;
        }
        if (!FR_PUSH(arena, *group, refusal)) return false;
    }
    if (groups.count) fr_text_add(text, "\nRefusals:\n");
    for (size_t i = 0; i < groups.count; i++) add_refusal_group(text, groups.items[i]);
    return true;
}

ferrule_status *ferrule_session_summary(ferrule_session *session, char **text) {
    if (!session || !text) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    *text = NULL;
    fr_json report = {0};
    FR_TRY(fr_report_create(session, &report));
    fr_text out = {0};
    const cJSON *item;
    cJSON_ArrayForEach(item, fr_json_member(report.root, "segments")) add_segment(&out, item);
    cJSON_ArrayForEach(item, fr_json_member(report.root, "control_flow")) add_control_flow(&out, item);
    add_totals(&out, report.root);
    fr_summary_add_precision(&out, fr_json_member(report.root, "precision"));
    add_skipping(&out, fr_json_member(report.root, "skipping"));
    fr_arena arena = {0};
    fr_map by_cause = {0};
    if (!add_refusals(&out, fr_json_member(report.root, "refusals"), &arena, &by_cause)) out.failed = true;
    fr_map_free(&by_cause);
    fr_arena_free(&arena);
    fr_json_free(&report);
    return fr_text_finish(&out, text);
}
