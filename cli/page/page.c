#include "page/page.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats/file.h"
#include "page/html.h"
#include "page/layout.h"
#include "page/precision.h"

// In pixels.
#define ROW_HEIGHT 22.0
#define LANE_WIDTH 14.0
#define MOST_LANES_WIDTH 300.0
#define BAR_WIDTH 70.0
#define TIMES_WIDTH 150.0

#define SHADES 3
#define SLOWEST_SHOWN 10
#define OVERVIEW_LINKS 200

static const unsigned char style_sheet[] = {
#include "page_css.inc"
};

typedef struct page {
    const char *title, *measured;
    const cJSON *report;
    page_layout layout;
    double longest; // of the nodes' times
} page;

// ---- Small parts ----

// The classes that give an element its segment's colour.
static const char *colour(const page_segment *segment) {
    return segment ? text_of("c d%zu t%zu", segment->device, segment->ordinal % SHADES) : "c runtime";
}

static const char *value_type(const cJSON *value) {
    const cJSON *shape = json_member(value, "shape"), *size;
    if (!cJSON_IsArray(shape)) return json_text(value, "type");
    int64_t dims[MAX_RANK];
    int rank = 0;
    cJSON_ArrayForEach(size, shape) dims[rank++] = (int64_t)size->valuedouble;
    return text_of("%s %s", json_text(value, "type"), shape_text(dims, NULL, rank));
}

static const cJSON *first_result(const page_row *row) {
    const cJSON *number;
    cJSON_ArrayForEach(number, json_member(row->facts, "outputs")) {
        if (number->valueint >= 0) return row->values[number->valueint];
    }
    return NULL;
}

static void write_time(FILE *out, double seconds, double whole) {
    html_write(out, "<span class=time><span class=bar style='width:%fpx'></span>%s</span>",
               whole > 0 ? BAR_WIDTH * seconds / whole : 0, duration_text(seconds));
}

static void write_failures(FILE *out, const cJSON *segment) {
    const cJSON *failure;
    cJSON_ArrayForEach(failure, json_member(segment, "failures")) {
        html_write(out, "<div class=why>%s could not build it: %s</div>", json_text(failure, "device"),
                   json_text(failure, "reason"));
    }
    if (*json_text(segment, "dry_run")) html_write(out, "<i>dry run: %s</i>", json_text(segment, "dry_run"));
}

// ---- The head and the tables ----

static double lane_width(const page_layout *layout) {
    return fmin(LANE_WIDTH, MOST_LANES_WIDTH / (double)(layout->lane_count + 1));
}

static double lane_x(const page_layout *layout, size_t lane) {
    return LANE_WIDTH + (double)lane * lane_width(layout);
}

static size_t longest_name(const page_layout *layout) {
    size_t longest = 0;
    for (size_t i = 0; i < layout->row_count; i++) {
        size_t length = strlen(json_text(layout->rows[i].facts, "name"));
        if (length > longest) longest = length;
    }
    return longest;
}

// `others` counts the devices so far that have no hue of their own.
static size_t device_hue(const char *device, size_t *others) {
    enum { AMBER = 70, BLUE = 255, GREEN = 150, PURPLE = 310, TEAL = 195, PINK = 355, OLIVE = 115 };
    static const size_t hues[] = {GREEN, PURPLE, TEAL, PINK, OLIVE};
    if (!strcmp(device, "reference")) return AMBER;
    return strcmp(device, "cpu") ? hues[(*others)++ % FR_COUNT_OF(hues)] : BLUE;
}

static void write_head(FILE *out, const page *facts) {
    const page_layout *layout = &facts->layout;
    html_write(out,
               "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n"
               "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
               "<title>%s: what runs where</title>\n<style>\n",
               facts->title);
    fwrite(style_sheet, 1, sizeof style_sheet, out);
    for (size_t i = 0, others = 0; i < layout->device_count; i++)
        html_write(out, ".d%z { --hue: %z; --chroma: .14; }\n", i, device_hue(layout->devices[i], &others));
    html_write(out, "#graph { --names: %zch; --row: %fpx; --lanes: %fpx; --times: %fpx; }\n</style>\n<h1>%s</h1>\n",
               longest_name(layout) + 1, ROW_HEIGHT, lane_x(layout, layout->lane_count) + 4,
               facts->measured ? TIMES_WIDTH : 0, facts->title);
    html_write(out, "<p>%s in %s. %f%% of the nodes are converted.</p>\n",
               plural(json_number(facts->report, "node_count"), "node"),
               plural(cJSON_GetArraySize(json_member(facts->report, "segments")), "segment"),
               100 * json_number(facts->report, "node_share"));
    if (facts->measured)
        html_write(out, "<p>The steps of one run take %s. %s</p>\n", duration_text(layout->seconds), facts->measured);
}

static void write_segments(FILE *out, const page *facts) {
    const page_layout *layout = &facts->layout;
    double flops = json_number(facts->report, "flops");
    html_write(out, "<section><h2>Segments</h2>\n<div class=list><table id=segments><tr><th>Segment<th>Device"
                    "<th class=number>Nodes<th class=number>Arithmetic");
    html_write(out, facts->measured ? "<th>Time<th>\n" : "<th>\n");
    for (size_t i = 0; i < layout->row_count; i++) {
        if (layout->rows[i].kind != ROW_SEGMENT) continue;
        const page_segment *segment = layout->rows[i].segment;
        html_write(out, "<tr class='%s'><td><a href='#r%z'>%s</a><td><span class=tag>%s</span>", colour(segment), i,
                   json_text(segment->facts, "name"), layout->devices[segment->device]);
        html_write(out, "<td class=number>%s<td class=number>%f%%<td>",
                   count_text(json_number(segment->facts, "node_count")),
                   flops > 0 ? 100 * json_number(segment->facts, "flops") / flops : 0);
        if (facts->measured) {
            write_time(out, segment->seconds, layout->seconds);
            html_write(out, "<td>");
        }
        write_failures(out, segment->facts);
        html_write(out, "\n");
    }
    html_write(out, "</table></div></section>\n");
}

static int by_cause(const page_refusal *x, const page_refusal *y) {
    int order = strcmp(x->device, y->device);
    if (!order) order = strcmp(x->op, y->op);
    return order ? order : strcmp(x->reason, y->reason);
}

static int by_cause_then_row(const void *a, const void *b) {
    const page_refusal *x = *(page_refusal *const *)a, *y = *(page_refusal *const *)b;
    int order = by_cause(x, y);
    return order ? order : (x->row > y->row) - (x->row < y->row);
}

static void write_refusals(FILE *out, const page_layout *layout) {
    if (!layout->refusal_count) {
        html_write(out, "<section><h2>Refusals</h2>\n<p>There are none.</p></section>\n");
        return;
    }
    page_refusal **all = layout->refusals;
    qsort((void *)all, layout->refusal_count, sizeof *all, by_cause_then_row);
    html_write(out, "<section><h2>Refusals</h2>\n<div class=list><table "
                    "id=refusals><tr><th>Device<th>Operator<th>Reason<th>Nodes\n");
    for (size_t first = 0, end = 0; first < layout->refusal_count; first = end) {
        while (end < layout->refusal_count && !by_cause(all[first], all[end])) end++;
        html_write(out,
                   "<tr><td>%s<td class=wraps>%s<td class='why wraps'>%s<td class=wraps><details><summary>%s</summary>",
                   all[first]->device, all[first]->op, all[first]->reason, plural((double)(end - first), "node"));
        for (size_t i = first; i < end; i++)
            html_write(out, "<a href='#r%z'>%s</a>", all[i]->row, json_text(layout->rows[all[i]->row].facts, "name"));
        html_write(out, "</details>\n");
    }
    html_write(out, "</table></div></section>\n");
}

static void write_skipping(FILE *out, const cJSON *findings) {
    if (!cJSON_GetArraySize(findings)) return;
    html_write(out, "<section><h2>Skipping</h2>\n<div class=list><table id=skipping><tr><th>Work<th>Verdict<th>Why\n");
    const cJSON *finding;
    cJSON_ArrayForEach(finding, findings) {
        const char *verdict = json_text(finding, "verdict");
        html_write(out, "<tr><td>%s<td>%s<td class='wraps%s'>", json_text(finding, "work"), verdict,
                   strcmp(verdict, "prevented") ? "" : " why");
        if (*json_text(finding, "node"))
            html_write(out, "<b>%s</b> (%s) ", json_text(finding, "node"), json_text(finding, "op"));
        html_write(out, "%s\n", json_text(finding, "text"));
    }
    html_write(out, "</table></div></section>\n");
}

static int slowest_first(const void *a, const void *b) {
    const page_row *x = *(const page_row *const *)a, *y = *(const page_row *const *)b;
    return (x->seconds < y->seconds) - (x->seconds > y->seconds);
}

static void write_slowest(FILE *out, const page *facts) {
    const page_layout *layout = &facts->layout;
    const page_row **timed = NULL;
    size_t count = 0;
    for (size_t i = 0; i < layout->row_count; i++)
        if (layout->rows[i].step) APPEND(timed, count, &layout->rows[i]);
    if (!count) return;
    qsort((void *)timed, count, sizeof *timed, slowest_first);
    html_write(out,
               "<section><h2>The longest steps</h2>\n<div class=list><table id=slowest><tr><th>Node<th>Step<th>Time\n");
    for (size_t i = 0; i < count && i < SLOWEST_SHOWN; i++) {
        html_write(out, "<tr class='%s'><td class=wraps><a href='#r%z'>%s</a><td>%s<td>", colour(timed[i]->segment),
                   (size_t)(timed[i] - layout->rows), json_text(timed[i]->facts, "name"), timed[i]->step);
        write_time(out, timed[i]->seconds, facts->longest);
    }
    html_write(out, "</table></div></section>\n");
}

// ---- The graph ----

static void write_value_lines(FILE *out, const page_row *row, const char *member, const char *label) {
    const cJSON *number;
    cJSON_ArrayForEach(number, json_member(row->facts, member)) {
        if (number->valueint < 0) continue;
        const cJSON *value = row->values[number->valueint];
        html_write(out, "&#10;%s %s: %s", cJSON_IsTrue(json_member(value, "constant")) ? "constant" : label,
                   json_text(value, "name"), value_type(value));
    }
}

static void write_node(FILE *out, const page *facts, size_t number) {
    const page_row *row = &facts->layout.rows[number];
    const char *name = json_text(row->facts, "name"), *op = json_text(row->facts, "op");
    const char *domain = json_text(row->facts, "domain");
    html_write(out, "<div id=r%z class='row node %s%s' title='%s (%s%s%s)", number, colour(row->segment),
               row->refusals ? " refused" : "", name, domain, *domain ? "." : "", op);
    write_value_lines(out, row, "inputs", "input");
    write_value_lines(out, row, "outputs", "output");
    for (const page_refusal *each = row->refusals; each; each = each->next)
        html_write(out, "&#10;%s: %s", each->device, each->reason);
    html_write(out, "'><b>%s</b><span>%s</span><i>%s</i><span>", op, name, value_type(first_result(row)));
    for (const page_refusal *each = row->refusals; each; each = each->next)
        html_write(out, "<span class=why>%s: %s</span> ", each->device, each->reason);
    if (!row->segment) html_write(out, "<i>run by the runtime; its bodies are below</i>");
    if (*json_text(row->facts, "precision"))
        html_write(out, "<span class=tag>%s</span> ", json_text(row->facts, "precision"));
    if (row->repeated) html_write(out, "<i>repeated in later segments</i> ");
    if (row->step && strcmp(row->step, op) != 0) html_write(out, "<i>%s</i>", row->step);
    html_write(out, "</span>");
    if (row->step) write_time(out, row->seconds, facts->longest);
    html_write(out, "</div>\n");
}

static void write_row(FILE *out, const page *facts, size_t number) {
    const page_row *row = &facts->layout.rows[number];
    switch (row->kind) {
    case ROW_NODE: write_node(out, facts, number); return;
    case ROW_BODY:
        html_write(out, "<div id=r%z class='row heading c runtime'><b>%s of %s</b>", number,
                   json_text(row->facts, "role"), json_text(row->facts, "owner"));
        break;
    case ROW_SEGMENT:
        html_write(out, "<div id=r%z class='row heading %s'><span><span class=tag>%s</span> %s <i>%s</i></span>",
                   number, colour(row->segment), json_text(row->facts, "device"), json_text(row->facts, "name"),
                   plural(json_number(row->facts, "node_count"), "node"));
        if (facts->measured) html_write(out, "<b class=number>%s</b>", duration_text(row->segment->seconds));
        break;
    case ROW_INPUT:
    case ROW_OUTPUT:
        html_write(out, "<div id=r%z class='row %s'><i>%s</i><span>%s</span><i>%s</i>", number, colour(row->segment),
                   row->kind == ROW_INPUT ? "input" : "output", json_text(row->facts, "name"), value_type(row->facts));
        break;
    }
    html_write(out, "</div>\n");
}

static double row_y(size_t number) {
    return ((double)number + 0.5) * ROW_HEIGHT;
}

// One group for each row's result: a line down its lane, and a curve into each reader.
static void write_edges(FILE *out, const page_layout *layout) {
    struct {
        size_t *rows, count;
    } *readers = keep(layout->row_count, sizeof *readers);
    for (size_t i = 0; i < layout->row_count; i++) {
        for (size_t s = 0; s < layout->rows[i].source_count; s++)
            APPEND(readers[layout->rows[i].sources[s]].rows, readers[layout->rows[i].sources[s]].count, i);
    }
    for (size_t i = 0; i < layout->row_count; i++) {
        const page_row *row = &layout->rows[i];
        if (!readers[i].count) continue;
        double x = lane_x(layout, row->lane);
        html_write(out, "<g class='%s'><title>from %s</title><path d='M%f %fV%f", colour(row->segment),
                   json_text(row->facts, "name"), x, row_y(i), row_y(row->last_reader - 1));
        for (size_t r = 0; r < readers[i].count; r++) {
            double y = row_y(readers[i].rows[r]), to = lane_x(layout, layout->rows[readers[i].rows[r]].lane);
            html_write(out, "M%f %fC%f %f %f %f %f %f", x, y - ROW_HEIGHT, x, y - ROW_HEIGHT / 3, to,
                       y - 2 * ROW_HEIGHT / 3, to, y);
        }
        html_write(out, "'/></g>\n");
    }
}

static void write_graph(FILE *out, const page *facts) {
    const page_layout *layout = &facts->layout;
    html_write(out,
               "<h2>The graph</h2>\n<p>Nodes in the order of the run. Point at a row for its inputs and weights, or "
               "at a line to follow it. The strip on the right is the whole graph: click it to go there.");
    if (facts->measured) html_write(out, " Nodes that are fused have one time between them.");
    html_write(out, "</p>\n<div id=graph>\n<svg id=lanes width=%f height=%f>\n", lane_x(layout, layout->lane_count),
               (double)layout->row_count * ROW_HEIGHT);
    write_edges(out, layout);
    for (size_t i = 0; i < layout->row_count; i++) {
        const page_row *row = &layout->rows[i];
        if (row->kind == ROW_BODY || row->kind == ROW_SEGMENT) continue;
        html_write(out, "<circle class='%s%s%s' cx=%f cy=%f r=4.5 />\n", colour(row->segment),
                   row->kind == ROW_NODE ? "" : " port", row->refusals ? " refused" : "", lane_x(layout, row->lane),
                   row_y(i));
    }
    html_write(out, "</svg>\n");
    for (size_t i = 0; i < layout->row_count; i++) write_row(out, facts, i);
    html_write(out, "</div>\n");
}

// Draws a minimap of all rows, as tall as the window, with refusals on the left, segments in the middle and times on
// the right.
static void write_overview(FILE *out, const page *facts) {
    const page_row *rows = facts->layout.rows;
    size_t count = facts->layout.row_count, most = count / OVERVIEW_LINKS + 1;
    html_write(out, "<svg id=overview viewBox='0 0 52 %z' preserveAspectRatio=none>\n", count);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && end - first < most && rows[end].segment == rows[first].segment) end++;
        html_write(out, "<a href='#r%z'><rect class='%s' x=10 y=%z width=18 height=%z /></a>\n", first,
                   colour(rows[first].segment), first, end - first);
    }
    for (size_t i = 0; i < count; i++) {
        if (rows[i].refusals) html_write(out, "<a href='#r%z'><path class=refused d='M0 %z.5h8'/></a>\n", i, i);
        if (rows[i].seconds > 0)
            html_write(out, "<a href='#r%z'><path d='M30 %z.5h%f'/></a>\n", i, i,
                       22 * rows[i].seconds / facts->longest);
    }
    html_write(out, "</svg>\n");
}

static ferrule_status *write_page(FILE *out, const void *context) {
    const page *facts = context;
    write_head(out, facts);
    html_write(out, "<div id=tables>\n");
    write_segments(out, facts);
    write_slowest(out, facts);
    page_write_precision(out, json_member(facts->report, "precision"));
    write_skipping(out, json_member(facts->report, "skipping"));
    write_refusals(out, &facts->layout);
    html_write(out, "</div>\n");
    write_graph(out, facts);
    write_overview(out, facts);
    return NULL;
}

void page_save(const char *path, const char *title, ferrule_session *session, step_list steps, const char *measured) {
    char *json = NULL;
    cJSON *graphs = json_take(ferrule_session_graph(session, &json), &json);
    cJSON *report = json_take(ferrule_session_report(session, &json), &json);
    page facts = {title, measured, report, layout_create(graphs, report, steps)};
    for (size_t i = 0; i < facts.layout.row_count; i++)
        facts.longest = fmax(facts.longest, facts.layout.rows[i].seconds);
    check(file_write(path, write_page, &facts));
    cJSON_Delete(report);
    cJSON_Delete(graphs);
}
