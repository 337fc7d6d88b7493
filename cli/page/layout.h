// Lays the graph out like `git log --graph`: one row for each node, in the order of the run, and beside the rows a
// vertical line (a "lane") for each value that is still needed. Unlike a layered drawing, this has no overlaps, and
// stays readable however large the graph is.
#ifndef FR_CLI_LAYOUT_H
#define FR_CLI_LAYOUT_H

#include "steps.h"

typedef struct page_segment {
    const cJSON *facts; // from the report
    size_t device;      // its index in the layout's `devices`
    size_t ordinal;     // among that device's segments
    size_t row;         // the row of its heading
    double seconds;
} page_segment;

typedef enum row_kind { ROW_BODY, ROW_SEGMENT, ROW_INPUT, ROW_NODE, ROW_OUTPUT } row_kind;

typedef struct page_refusal {
    size_t row;
    const char *op, *device, *reason;
    const struct page_refusal *next; // of the same node
} page_refusal;

typedef struct page_row {
    row_kind kind;
    const cJSON *facts;          // the graph, the segment, the node or the value
    const cJSON *const *values;  // of its graph, by number
    const page_segment *segment; // NULL where the runtime does the work
    const page_refusal *refusals;
    bool repeated;    // later segments compute this node again
    const char *step; // the kind of the measured step that bears the node's name, or NULL
    double seconds;
    size_t *sources, source_count; // earlier rows that it reads
    size_t last_reader;            // the last row that reads it, or its own index if none does
    size_t lane;
} page_row;

typedef struct page_layout {
    page_row *rows;
    page_segment *segments;
    page_refusal **refusals;
    const char **devices;
    size_t row_count, segment_count, refusal_count, device_count, lane_count;
    double seconds; // of all steps
} page_layout;

// `graphs` and `report` are the library's, and must outlive the result. `steps` may be empty.
page_layout layout_create(const cJSON *graphs, const cJSON *report, step_list steps);

#endif
