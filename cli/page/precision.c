#include "page/precision.h"

#include "page/html.h"

static void write_outcome(FILE *out, const cJSON *precision) {
    const cJSON *outcome = json_member(precision, "outcome");
    if (cJSON_IsObject(outcome)) {
        html_write(out, "<p>The budget is %s. On %s the error was %s, at %s times the speed of float32.",
                   text_of("%g", json_number(outcome, "max_error")), plural(json_number(outcome, "samples"), "sample"),
                   text_of("%.2g", json_number(outcome, "error")), text_of("%.2f", json_number(outcome, "gain")));
    } else {
        html_write(out, "<p>It is %s, unless a layer has its own.", json_text(precision, "option"));
    }
    double calibrated = json_number(precision, "calibrated_values");
    if (calibrated > 0) html_write(out, " Calibrated: %s.", plural(calibrated, "value"));
    html_write(out, "</p>\n");
}

void page_write_precision(FILE *out, const cJSON *precision) {
    if (!cJSON_IsObject(precision)) return;
    html_write(out, "<section><h2>Precision</h2>\n");
    write_outcome(out, precision);
    html_write(out, "<div class=list><table id=precision><tr><th>Layer<th>Operator<th>At least<th>Computed in\n");
    const cJSON *layer, *each;
    cJSON_ArrayForEach(layer, json_member(precision, "layers")) {
        const cJSON *used = json_member(layer, "used");
        html_write(out, "<tr><td class=wraps>%s<td>%s<td>%s<td>", json_text(layer, "name"), json_text(layer, "op"),
                   json_text(layer, "precision"));
        cJSON_ArrayForEach(each, used) html_write(out, each->next ? "%s or " : "%s", each->valuestring);
        html_write(out, used->child ? "\n" : "<i>not yet compiled on cpu, or fused</i>\n");
    }
    html_write(out, "</table></div></section>\n");
}
