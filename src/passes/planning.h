// What the stages that follow `specialise` are given, and how they tell `ferrule explain` what they did.
#ifndef FR_PASSES_PLANNING_H
#define FR_PASSES_PLANNING_H

#include "base/settings.h"
#include "graph/graph.h"

typedef enum fr_finding_kind {
    FR_SKIPPED, // work that the engine leaves out
    FR_STOPPED, // a node that keeps the stage from leaving out more
    FR_ADVICE,  // what the user could change so that it does
} fr_finding_kind;

typedef struct fr_finding {
    const char *stage;
    fr_finding_kind kind;
    const char *node, *op_type; // the node that it is about, or NULL; its name is text from the model
    const char *text;           // goes on from the node's name: "reads 1 of 197 positions along axis 1"
    double flops;               // that are saved, or 0 if that is not known
} fr_finding;

// A zeroed struct is empty. The arena holds the list and copies of the strings, so findings outlive their graph.
typedef struct fr_findings {
    fr_arena arena;
    const char *stage; // that is running now; set by the pipeline
    FR_LIST(fr_finding) list;
} fr_findings;

typedef struct fr_planning {
    const ferrule_device *device;
    const fr_settings *settings;
    bool is_quick; // a request is waiting, and the engine may be used only once
    // The graph is a body that goes with a prelude (see prelude.h). The shapes of caches, and of the masks and tables
    // that only ferrule.Attention reads, are then a sample's, and differ from run to run.
    bool has_prelude;
    bool gives_final_outputs; // nothing in the model reads the graph's outputs, so the option `padding` applies to them
    // Runs a graph without inputs on the device, and gives references to its outputs, in host memory. It is NULL for a
    // report, whose graph is never run.
    fr_status (*compute)(const ferrule_device *device, const fr_graph *graph, ferrule_value **outputs);
    fr_findings *findings; // NULL unless a report wants them
} fr_planning;

// Adds a finding, unless `planning->findings` is NULL. If `node` is NULL, the text stands alone.
fr_status fr_note_finding(const fr_planning *planning, fr_finding_kind kind, const fr_node *node, double flops,
                          const char *format, ...) FR_PRINTF(5, 6);

#endif
