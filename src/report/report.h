// What runs where and why, as a document that ferrule_session_report prints and ferrule_session_summary lays out.
#ifndef FR_REPORT_REPORT_H
#define FR_REPORT_REPORT_H

#include "base/json.h"
#include "base/text.h"
#include "session/session.h"

// `report` starts empty, and is left so on failure.
fr_status fr_report_create(ferrule_session *session, fr_json *report);
// Adds the member "skipping" to the open object.
fr_status fr_report_add_skipping(fr_json *out, const fr_edition *edition);
// Adds the member "precision" to the open object.
fr_status fr_report_add_precision(fr_json *out, const fr_edition *edition);
// Lays that member out for reading.
void fr_summary_add_precision(fr_text *text, const cJSON *precision);
// Adds the name, type and shape to the open object.
void fr_report_describe_edge(fr_json *out, const fr_edge *edge);

#endif
