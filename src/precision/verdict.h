// What a calibration or a search found, as JSON and as a table.
#ifndef FR_PRECISION_VERDICT_H
#define FR_PRECISION_VERDICT_H

#include "graph/precision.h"
#include "precision/errors.h"

// Layers that were chosen together have equal shares of their group's times and squared error.
typedef struct fr_layer_verdict {
    const char *name, *op_type;
    fr_precision precision;
    double error; // that it alone causes in the outputs
    double float32_seconds, seconds;
} fr_layer_verdict;

typedef struct fr_output_verdict {
    const ferrule_port *port;
    fr_difference difference; // the largest error, and the counts of all samples together
} fr_output_verdict;

// Names and ports are the model's. A zeroed struct is empty.
typedef struct fr_verdict {
    fr_arena arena;
    size_t given, distinct, compared, held_back, calibration_samples; // counts of samples
    size_t unmeasured;                                                // to bound memory and time
    unsigned calibrated;                                              // fr_calibrated_kind flags
    double error, held_back_error;                                    // the largest; NAN if none was measured

    // The rest is zero for a calibration alone.
    double max_error;
    size_t incomparable;             // samples
    bool is_too_tight;               // there are faster methods, and none keeps the budget
    double float32_seconds, seconds; // of a run
    fr_layer_verdict *layers;
    fr_output_verdict *outputs;
    size_t layer_count, output_count;
} fr_verdict;

fr_status fr_verdict_json(const fr_verdict *verdict, char **json);
fr_status fr_verdict_text(const fr_verdict *verdict, char **text);

#endif
