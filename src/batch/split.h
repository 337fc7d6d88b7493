// Decides how a run's batch is cut into parts, and remembers the decision for each set of input shapes.
#ifndef FR_BATCH_SPLIT_H
#define FR_BATCH_SPLIT_H

#include "batch/axes.h"

typedef struct fr_splitter fr_splitter;

// Checks the batch options, and gives NULL if `batch_split` is off. `model` and `settings` outlive the splitter, which
// the caller frees even on failure.
fr_status fr_splitter_create(const fr_model *model, const fr_settings *settings, fr_splitter **splitter);
void fr_splitter_free(fr_splitter *splitter);

// `graph` is a normalised form of the model, and `values` are its inputs. The arrays of `split` come from `arena`.
fr_status fr_splitter_decide(fr_splitter *splitter, const fr_graph *graph, ferrule_value *const *values,
                             fr_arena *arena, fr_split *split);

// Narrows a range of the model's inputs, in place, to the range of the parts that its batches are cut into.
fr_status fr_splitter_narrow_range(const fr_splitter *splitter, const fr_graph *graph, fr_tensor *min, fr_tensor *opt,
                                   fr_tensor *max);

typedef struct fr_batch_state {
    bool splits;                 // whether the last batch of several rows was split; before any has run, a prediction
    char reason[FR_REASON_SIZE]; // why not
    int64_t split_runs;
} fr_batch_state;

fr_status fr_splitter_inspect(fr_splitter *splitter, const fr_graph *graph, fr_batch_state *state);

#endif
